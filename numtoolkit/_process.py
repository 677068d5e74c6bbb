"""Change what the whole process shares, and put it back whatever threads and Ctrl-C do."""

import re
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

_LOCK = threading.RLock()
_ENTERING_OR_LEAVING = {"__enter__", "__exit__", "enter_context"}
_PATIENCE = 1.0  # seconds, after which another Ctrl-C gets through to what may be stuck


@contextmanager
def exclusive() -> Iterator[None]:
    """Run a block in one thread at a time, in which Ctrl-C cuts no `with` statement in half.

    Put it first, and make each change by a context manager or after `ExitStack.callback`.
    """
    with _whole_contexts(), _LOCK:
        yield


@contextmanager
def silenced(message: str = "") -> Iterator[None]:
    """Ignore this thread's warnings that match. `catch_warnings` would ignore every thread's."""
    pattern = _PatternOfOneThread()
    pattern.match = re.compile(message).match
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    with _whole_contexts():
        filters.insert(0, ours := ("ignore", pattern, Warning, None, 0))
        try:
            yield
        finally:
            del pattern.match  # another thread may have copied the filters
            with suppress(ValueError):  # or reset them
                filters.remove(ours)


class _PatternOfOneThread(threading.local):
    match = re.compile("(?!)").match


@contextmanager
def _whole_contexts() -> Iterator[None]:
    """Put off until the block's end a Ctrl-C that comes as any context is entered or left."""
    before = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(before):
        yield
        return
    put_off: list[float] = []

    def handler(number: int, frame: FrameType | None) -> None:
        put_off.append(time.monotonic())
        running = {one.f_code.co_name for one, _ in traceback.walk_stack(frame)}
        if running.isdisjoint(_ENTERING_OR_LEAVING) or put_off[-1] - put_off[0] > _PATIENCE:
            put_off.clear()
            before(number, frame)

    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        if put_off:
            signal.raise_signal(signal.SIGINT)
