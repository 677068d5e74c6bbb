"""Change what the whole process shares, and put it back whatever threads and Ctrl-C do."""

import _signal  # type: ignore[import-not-found]  # `signal` is far slower, as it seeks enums
import functools
import inspect
import re
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FrameType
from typing import ParamSpec, TypeVar

_Given = ParamSpec("_Given")
_Result = TypeVar("_Result")

_LOCK = threading.RLock()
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
    vars(pattern)["match"] = re.compile(message).match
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


def interruptible(function: Callable[_Given, _Result]) -> Callable[_Given, _Result]:
    """Return the function such that Ctrl-C leaves no setting, like `np.errstate`, in force."""

    @functools.wraps(function)
    def call(*args: _Given.args, **kwargs: _Given.kwargs) -> _Result:
        __tracebackhide__ = True
        with _whole_contexts():
            return function(*args, **kwargs)

    return call


@contextmanager
def _whole_contexts() -> Iterator[None]:
    """Put off a Ctrl-C that comes while any context is being entered or left."""
    before = _signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(before) or isinstance(before, _Handler):
        yield
        return
    _signal.signal(signal.SIGINT, handler := _Handler(before))
    try:
        yield
    finally:
        if (since := _signal.signal(signal.SIGINT, before)) is not handler:
            _signal.signal(signal.SIGINT, since)  # the user's code has set one of its own
        if handler.forget():
            signal.raise_signal(signal.SIGINT)


@dataclass
class _Handler:
    before: Callable[[int, FrameType | None], object]
    put_off_at: float | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.put_off_at = self.put_off_at or time.monotonic()
        if not _is_entering_or_leaving(frame) or self._is_overdue:
            self.forget()
            self.before(number, frame)
        elif sys.getprofile() is None:
            sys.setprofile(self._retry)

    @property
    def _is_overdue(self) -> bool:
        return self.put_off_at is not None and time.monotonic() - self.put_off_at > _PATIENCE

    def _retry(self, frame: FrameType, event: str, _: object) -> None:
        # Other code, or a generator, may be run by the garbage collector, which would swallow it.
        is_ours = frame.f_globals.get("__name__", "").startswith("numtoolkit")
        is_sure = is_ours and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if event == "call" and (is_sure or self._is_overdue) and not _is_entering_or_leaving(frame):
            self(signal.SIGINT, frame)

    def forget(self) -> bool:
        """Return whether a Ctrl-C was waiting."""
        if sys.getprofile() == self._retry:
            sys.setprofile(None)
        is_due, self.put_off_at = self.put_off_at is not None, None
        return is_due


def _is_entering_or_leaving(frame: FrameType | None) -> bool:
    names = (one.f_code.co_name for one, _ in traceback.walk_stack(frame))
    return any(name in ("__enter__", "__exit__", "enter_context") for name in names)
