"""The package's error, and the checks of plain arguments that raise it."""

import difflib
import numbers
from collections.abc import Iterable


class InputError(ValueError):
    """An input was refused. The message names the value, the cause and the remedy."""

    __module__ = "numtoolkit"


def unknown(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among `choices`, suggesting the nearest."""
    known = list(choices)
    nearest = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listing = f"Choose from: {', '.join(known)}." if known else "None is taken here; leave it out."
    return InputError(f"Unknown {kind} {name!r}.{hint} {listing}")


def checked_count(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name}={value!r} must be a whole number, {least} or more.")
    return int(value)


def checked_seconds(value: object) -> float:
    if not (isinstance(value, numbers.Real) and float(value) >= 0):
        raise InputError(f"seconds={value!r} must be a number that is not negative.")
    return float(value)
