"""Tracing NumPy or JAX leaves the process as it was, whatever threads and Ctrl-C do."""

import itertools
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core
from numpy import zeros
from support.references import draw

import numtoolkit as nt

LIBRARIES = pytest.mark.parametrize("xp", [np, jnp], ids=["numpy", "jax"])


def state():
    return {
        "modules": (type(np), type(np.random), np.zeros, zeros),
        "filters": list(warnings.filters),
        "errors": np.geterr(),
        "jax": (dict(jax.config.values), core.get_opaque_trace_state()),
        "handler": signal.getsignal(signal.SIGINT),
    }


def test_another_thread_gets_numpy_itself():
    seen = []

    def bystander():
        seen.extend([np.zeros(2), zeros(2), np.random.permutation(1), read("empty")(2)])
        warnings.warn("elsewhere", stacklevel=1)

    def function(x):
        nonlocal read
        read = np.__getattribute__
        with ThreadPoolExecutor(1) as pool:
            pool.submit(bystander).result()
        return x + zeros(8)

    read = None
    with pytest.warns(UserWarning, match="elsewhere"):
        nt.Case(function, {"x": draw(8)})
    assert {type(x) for x in seen} == {np.ndarray}
    assert read("float32") is np.float32  # as for a thread that was paused while it looked this up


@LIBRARIES
def test_threads_that_trace_at_once(xp):
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def trace(arrived, awaited):
        nt.Case(lambda x: (arrived.set(), awaited.wait(0.2), x * 2)[-1], {"x": xp.ones(3)})

    trace(threading.Event(), threading.Event())
    before = state()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(trace, first_in, second_in)
        first_in.wait()
        second = pool.submit(trace, second_in, first_out)
        first.result()
        first_out.set()
        second.result()
    assert state() == before


@LIBRARIES
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in a finaliser
def test_ctrl_c_at_any_call(xp):
    x = xp.asarray(draw(4))

    def trace(point):
        calls = itertools.count()
        sys.settrace(
            lambda *_: signal.raise_signal(signal.SIGINT) if next(calls) == point else None
        )
        try:
            nt.Case(lambda x: xp.tanh(x) + zeros(4, "f4"), {"x": x})
        finally:
            sys.settrace(tracer)
        return next(calls)

    tracer, handler = sys.gettrace(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        trace(None)
        before, count = state(), trace(None)
        for point in range(0, count, count // 300 + 1):
            with suppress(KeyboardInterrupt):
                trace(point)
            assert state() == before, point
    finally:
        signal.signal(signal.SIGINT, handler)
