"""A progress bar for passes that turn out to be long."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

PATIENCE = 2.0  # seconds
_WANTED = ContextVar("progress", default=True)


@contextmanager
def showing_progress(wanted: bool) -> Iterator[None]:
    token = _WANTED.set(wanted and _WANTED.get())
    try:
        yield
    finally:
        _WANTED.reset(token)


class Progress(ExitStack):
    """The bar of one pass. A short pass never imports tqdm."""

    def __init__(self) -> None:
        super().__init__()
        self._due = time.monotonic() + (PATIENCE if _WANTED.get() else math.inf)
        self._done = 0.0
        self._bar: Any = None

    def advance(self, share: float) -> None:
        share = min(share, 1 - self._done)
        self._done += share
        if self._bar is not None:
            self._bar.update(share)
        elif time.monotonic() >= self._due:
            layout = "{l_bar}{bar}| {remaining} left"
            bar = _bar(desc="numtoolkit", total=1, initial=self._done, bar_format=layout)
            self._bar = self.enter_context(bar)


@contextmanager
def progress_bar(shown: bool, total: int | None, unit: str) -> Iterator[Any]:
    """Yield a bar that appears after a second. Unless it is `shown`, no pass shows its own."""
    with _bar(shown, total=total, unit=unit, delay=1) as bar, showing_progress(shown):
        yield bar


def _bar(shown: bool = True, **options: Any) -> Any:
    """Return one that shows in a terminal or a notebook, never in a log, and is cleared after."""
    from tqdm.auto import tqdm

    return tqdm(disable=None if shown else True, leave=False, **options)
