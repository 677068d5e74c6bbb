"""Run a long pass: on threads, and behind a progress bar."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_WORKERS = 4  # beyond this, they only queue for the interpreter's lock
PATIENCE = 2.0  # seconds
_WANTED = ContextVar("progress", default=True)


def host_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_WORKERS)


def in_order(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """`work(item)` for each item, with floating-point warnings off."""

    def quietly(item: Item) -> Result:
        with np.errstate(all="ignore"):
            return work(item)

    _keep_freed_memory()
    items = iter(items)
    first = list(islice(items, 3))
    if workers == 1 or len(first) < 3:
        yield from map(quietly, chain(first, items))
        return
    pool = ThreadPoolExecutor(workers)
    try:
        running: deque[Future[Result]] = deque()
        for item in chain(first, items):
            running.append(pool.submit(quietly, item))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def _keep_freed_memory() -> None:
    """Once glibc has freed a block this large, it stops returning smaller ones to the system.

    Otherwise each tile's arrays are faulted in afresh, which takes longer than the arithmetic.
    """
    np.empty(30 << 20, np.uint8)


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
