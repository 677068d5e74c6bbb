"""Checks of the budgets that long searches take."""

import numbers

from numtoolkit._errors import InputError


def checked_count(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name}={value!r} must be a whole number, {least} or more.")
    return int(value)


def checked_seconds(value: object) -> float:
    if not (isinstance(value, numbers.Real) and float(value) >= 0):
        raise InputError(f"seconds={value!r} must be a number that is not negative.")
    return float(value)
