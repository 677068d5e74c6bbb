"""A progress bar for passes that turn out to be long."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

PATIENCE = 2.0  # seconds
_WANTED = ContextVar("progress", default=True)


@contextmanager
def showing_progress(wanted: bool) -> Iterator[None]:
    token = _WANTED.set(wanted and _WANTED.get())
    try:
        yield
    finally:
        _WANTED.reset(token)


class Progress:
    """It shows in a terminal or a notebook, never in a log, and is cleared at the end."""

    def __init__(self) -> None:
        self._done = 0.0
        self._started: float | None = None
        self._bar: Any = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._done, self._started = 0.0, time.monotonic() if _WANTED.get() else None
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if self._bar is not None:
                self._bar.close()
            self._bar = self._started = None

    def advance(self, amount: float) -> None:
        """`amount` is a share of the whole pass."""
        with self._lock:
            amount = min(amount, 1 - self._done)
            self._done += amount
            if self._bar is not None:
                self._bar.update(amount)
            elif self._started is not None and time.monotonic() - self._started >= PATIENCE:
                from tqdm.auto import tqdm

                self._bar = tqdm(
                    desc="numtoolkit",
                    total=1,
                    initial=self._done,
                    bar_format="{l_bar}{bar}| {remaining} left",
                    leave=False,
                    disable=None,
                )


@contextmanager
def progress_bar(shown: bool, total: int | None, unit: str) -> Iterator[Any]:
    """It appears after a second, in a terminal or a notebook, and leaves nothing behind."""
    from tqdm.auto import tqdm

    bar = tqdm(total=total, unit=unit, disable=None if shown else True, delay=1, leave=False)
    with bar, showing_progress(shown):
        yield bar
