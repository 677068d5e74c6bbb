"""Threads and Ctrl-C leave what the process shares as it was."""

import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from numtoolkit._process import exclusive, silenced


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def in_another_thread(work, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work, *args).result()


def test_only_this_threads_matching_warnings_are_silenced():
    with warnings.catch_warnings(record=True, action="always") as seen:
        before = list(warnings.filters)
        with silenced("ours"):
            warnings.warn("ours", stacklevel=1)
            warnings.warn("another", stacklevel=1)
            in_another_thread(warnings.warn, "ours, elsewhere")
        warnings.warn("ours, later", stacklevel=1)
        assert warnings.filters == before
    assert [str(one.message) for one in seen] == ["another", "ours, elsewhere", "ours, later"]


def test_ctrl_c_is_put_off_only_as_a_context_is_entered_or_left():
    done = []

    @contextmanager
    def change():
        signal.raise_signal(signal.SIGINT)
        try:
            yield
        finally:
            signal.raise_signal(signal.SIGINT)
            done.append("undone")

    with pytest.raises(KeyboardInterrupt), exclusive(), change():
        (lambda: done.append("ran on"))()
    with pytest.raises(KeyboardInterrupt), exclusive():
        done.append(signal.raise_signal(signal.SIGINT))
    assert done == ["undone"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
