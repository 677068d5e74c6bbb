"""Checks of the budgets that long searches take, and their progress bar."""

import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numtoolkit._engine.progress import showing_progress
from numtoolkit._errors import InputError


def checked_count(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name}={value!r} must be a whole number, {least} or more.")
    return int(value)


def checked_seconds(value: object) -> float:
    if not (isinstance(value, numbers.Real) and float(value) >= 0):
        raise InputError(f"seconds={value!r} must be a number that is not negative.")
    return float(value)


@contextmanager
def progress_bar(shown: bool, total: int | None, unit: str) -> Iterator[Any]:
    """It appears after a second, in a terminal or a notebook, and leaves nothing behind."""
    from tqdm.auto import tqdm

    bar = tqdm(total=total, unit=unit, disable=None if shown else True, delay=1, leave=False)
    with bar, showing_progress(shown):
        yield bar
