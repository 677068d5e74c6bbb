"""Arrays that PyTorch computes with give NumPy's results, whatever their layout and its modes."""

import ml_dtypes
import numpy as np
import pytest

import numtoolkit as nt
from numtoolkit._api import judging
from numtoolkit._engine.host import threaded

torch = pytest.importorskip("torch")

F32, BF16 = np.float32, ml_dtypes.bfloat16
LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "unaligned": lambda x: np.frombuffer(b"0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
}
EXACT = [
    lambda x: x.astype(np.float64),
    lambda x: x.astype(np.float64).astype(F32, order="C").view(np.int32) - (1 << 30) >= 5,
    lambda x: abs(3 - x.astype(F32) / 3) * np.float64(0.1),
    lambda x: np.subtract(x, x[:1], out=np.empty(x.shape, F32), dtype=np.float64),
    lambda x: np.max(x.astype(np.float64), (1,), keepdims=True, initial=1.5),
    lambda x: np.rint(x.astype(np.float64)).clip(-9, 9).sum((0,), keepdims=True),
    lambda x: np.where(x.astype(F32)[:1] != x.astype(F32), -np.inf, x.astype(np.float64)),
    lambda x: np.minimum(np.maximum(x.astype(np.float64), -1), x.astype(np.float64).T),
    lambda x: (x.astype(np.float64)[:, :1] <= x.astype(np.float64)[:1]).astype(np.float64),
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float64, F32, np.float16, BF16, np.int8])
def test_exact_steps_give_the_same_values_and_types(dtype, layout, monkeypatch):
    monkeypatch.setattr(threaded, "LARGE", 8)
    x = 3 * np.random.default_rng(0).normal(size=(40, 40))
    x[0, :6] = np.nan, np.inf, -np.inf, 1e-40, 1e-7, 1e300
    with np.errstate(all="ignore"):
        x = LAYOUTS[layout](x.astype(dtype))
        for compute in EXACT:
            got = np.asarray(compute(threaded.threaded(x)))
            np.testing.assert_array_equal(got, compute(x), strict=True)


def test_a_large_assertion_is_shared_out_whatever_mode_pytorch_is_in(monkeypatch):
    monkeypatch.setenv("NUMTOOLKIT_DEVICE", "cpu")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(judging, "investigate_case", None)
    types, matmul = [], torch.matmul
    monkeypatch.setattr(
        torch, "matmul", lambda *a, out: types.append(out.dtype) or matmul(*a, out=out)
    )
    a, b = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    actual = (a.float() @ b.float()).bfloat16()
    with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
        nt.assert_accurate(actual, "matmul", {"a": a, "b": b})
    assert types == [torch.float64, torch.float32]


def test_a_softmax_among_products_is_shared_out_too(monkeypatch):
    monkeypatch.setenv("NUMTOOLKIT_DEVICE", "cpu")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    sizes, exp = [], torch.exp
    monkeypatch.setattr(torch, "exp", lambda x, out: sizes.append(x.numel()) or exp(x, out=out))

    def attention(q):
        return (q.float() @ q.float().T * 0.3).softmax(-1) @ q.float()

    q = torch.randn(512, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    nt.assert_accurate(attention(q).bfloat16(), attention, {"q": q})
    assert sum(sizes) >= 512 * 512


def test_a_forked_process_keeps_to_numpy(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert threaded.has_threads()
    monkeypatch.setattr(threaded.os, "getpid", lambda: -1)
    assert not threaded.has_threads()
