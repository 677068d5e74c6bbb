"""Work on threads, a bounded way ahead of whoever takes the results."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import chain, islice
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_WORKERS = 4  # beyond this, they only queue for the interpreter's lock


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
