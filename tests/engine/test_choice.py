"""Which device a pass runs on, and what it costs to get there."""

import subprocess
import sys

import numpy as np
import pytest

import numtoolkit as nt
from numtoolkit._engine import passes, placement
from numtoolkit._engine.tensors import has_gpu


def softmax(rows, length=100, dtype=np.float32):
    x = np.random.default_rng(rows).normal(size=(rows, length)).astype(dtype)
    return nt.Case("softmax", {"x": x}, np.exp(x) / np.exp(x).sum(-1, keepdims=True))


def test_small_host_tensors_never_import_jax(monkeypatch):
    monkeypatch.delenv("NUMTOOLKIT_DEVICE", raising=False)
    script = """if True:
        import sys, numpy as np, numtoolkit as nt
        x = np.ones((300, 1000), np.float32)
        nt.compare(x, x), nt.check(nt.Case("softmax", {"x": x}, x / 1000))
        print(sorted({"jax", "tqdm"} & set(sys.modules)))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_a_device_that_is_not_there_is_refused(monkeypatch):
    monkeypatch.setattr(placement, "has_gpu", lambda: False)
    for value, message in (("tpu", "names no device"), ("GPU", "finds no GPU")):
        monkeypatch.setenv("NUMTOOLKIT_DEVICE", value)
        for case in (softmax(2), nt.Case(lambda x: x, {"x": np.ones(2)}, np.ones(2))):
            with pytest.raises(nt.InputError, match=message):
                nt.check(case)
    monkeypatch.setenv("NUMTOOLKIT_DEVICE", "cpu")
    assert nt.check(softmax(2)).passed


def test_a_repeated_check_moves_to_the_gpu_once_that_pays(monkeypatch):
    monkeypatch.delenv("NUMTOOLKIT_DEVICE", raising=False)
    monkeypatch.setattr(placement, "has_gpu", lambda: True)
    monkeypatch.setattr(placement, "_jax_has_plugin", lambda: True)
    monkeypatch.setattr(placement, "_regret", {})

    def choices(*shape):
        x = np.broadcast_to(np.float16(1), shape)
        problem = nt.Case("softmax", {"x": x}, np.broadcast_to(np.float16(0), shape))._problem_of(
            ""
        )
        return [placement.belongs_on_gpu(problem) for _ in range(1000)]

    assert not any(choices(10, 100))
    assert all(choices(1 << 20, 1 << 12))
    middling = choices(1 << 12, 1 << 12)
    assert (middling[0], middling[-1]) == (False, True)
    assert middling == sorted(middling)


def test_what_the_device_cannot_judge_exactly_stays_on_the_host(on_path, monkeypatch):
    large, huge = np.array([2**62 + 1, 5]), np.array([3e200, 4e200])
    on_host = passes.summarise_on_host
    with on_path("xla", 256), monkeypatch.context() as patch:
        patch.setattr(passes, "summarise_on_host", on_host)
        assert nt.compare(large, large - 1).mean_ulp == 1
        assert nt.compare(np.ones((0, 3)), np.ones((0, 3))).size == 0
        assert nt.compare(2 * huge, huge)._summary.error_norm == pytest.approx(5e200)


@pytest.mark.parametrize("output", ["bfloat16", "float8_e4m3fn"])
def test_pytorch_tensors_are_judged_on_their_gpu(output, on_path, assert_same, monkeypatch):
    torch = pytest.importorskip("torch")
    if not (torch.cuda.is_available() and has_gpu()):
        pytest.skip("there is no GPU")
    monkeypatch.delenv("NUMTOOLKIT_DEVICE", raising=False)
    x = torch.randn(1501, 3001, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    weight = np.linspace(1, 2, 3001, dtype=np.float32)  # on the host
    actual = torch.rms_norm(x, (3001,), torch.from_numpy(weight).cuda(), 1e-5)
    actual[700, 5] += 1
    case = nt.Case("rms_norm", {"x": x, "weight": weight}, actual.to(getattr(torch, output)))
    with on_path("numpy"):
        want = nt.check(case)
    monkeypatch.setattr(passes, "summarise_on_host", None)
    got = nt.check(case)
    assert_same(got, want)
    assert got.outside == 1
