"""Threads and Ctrl-C leave what the process shares as it was."""

import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import numtoolkit as nt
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
    nt.compare(np.ones(1), np.ones(1))

    @contextmanager
    def change():
        signal.raise_signal(signal.SIGINT)
        try:
            yield
        finally:
            signal.raise_signal(signal.SIGINT)
            done.append("undone")

    with pytest.raises(KeyboardInterrupt), exclusive(), change():
        done.append(nt.compare(np.ones(1), np.ones(1)))
    with pytest.raises(KeyboardInterrupt), exclusive():
        done.append(signal.raise_signal(signal.SIGINT))
    assert done == ["undone"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def libraries():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    return torch, lambda: (
        (torch.backends.cuda.flash_sdp_enabled(), torch.backends.mkldnn.enabled),
        (torch.is_grad_enabled(), torch._C._is_multithreading_enabled()),
        (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        (np.geterr(), jax.config.jax_enable_x64, signal.getsignal(signal.SIGINT)),
    )


def test_another_thread_sees_nothing_of_a_trace():
    torch, state = libraries()
    x, seen = torch.randn(8, 8), []

    def watched(x):
        seen.append(in_another_thread(state))
        with pytest.raises(UserWarning):
            in_another_thread(warnings.warn, "a bystander's")
        return x.tanh()

    nt.assert_accurate(x.tanh(), watched, {"x": x})
    assert [one[:3] for one in seen] == [state()[:3]]


@pytest.mark.parametrize("work", ["attention", "locate"])
def test_ctrl_c_as_any_context_is_entered_or_left(work):
    torch, state = libraries()
    x, layer = torch.randn(3, 1, 4), torch.nn.MultiheadAttention(4, 1).requires_grad_(False)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    weight, names = model[0].weight, list(vars(model))

    def attention(x):
        return layer(x, x, x, need_weights=False)[0]

    out, seen = attention(x), []

    def is_interrupted(at):
        def count(frame, *_):
            if frame.f_code.co_name in ("__enter__", "__exit__"):
                seen.append(frame.f_code)
                if len(seen) - 1 == at:
                    signal.raise_signal(signal.SIGINT)

        seen.clear()
        tracer = sys.gettrace()
        sys.settrace(count)
        try:
            if work == "locate":
                return nt.locate(model, (x,), progress=False).interrupted
            return bool(nt.assert_accurate(out, attention, {"x": x}))
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(tracer)

    assert not any(map(is_interrupted, [None, None]))
    before, filters = state(), list(warnings.filters)
    ends = {
        at
        for code in set(seen)
        for at in (seen.index(code), len(seen) - 1 - seen[::-1].index(code))
    }
    for at in ends:
        assert is_interrupted(at)
        assert (state(), warnings.filters) == (before, filters)
        assert (model[0].weight is weight, list(vars(model))) == (True, names)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_fused_attention_is_written_out_however_it_is_reached():
    torch, state = libraries()
    x, before = torch.randn(1, 2, 8, 16), state()
    attention = torch.ops.aten.scaled_dot_product_attention
    for function in (attention, torch.jit.trace(lambda *qkv: attention(*qkv), (x, x, x))):
        op = nt.backward(lambda x, function=function: function(x, x, x))
        gradient = torch.func.vjp(lambda x: attention(x, x, x), x)[1](x)[0]
        nt.assert_accurate({"x": gradient}, op, {"x": x, "grad_output": x})
    assert state() == before
