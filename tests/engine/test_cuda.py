"""What only a CUDA device can show: its streams, its checksums and its generators."""

import numpy as np
import pytest

import numtoolkit as nt
from numtoolkit._case import owning
from numtoolkit._engine.tensors import as_tensor, has_gpu

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and has_gpu()), reason="needs PyTorch and JAX on a GPU"
)


def doubled_late(x):
    """A kernel on a side stream, which has not written its output when it returns."""
    out, stream = torch.zeros_like(x), torch.cuda.Stream()
    torch.mul(x, 0, out=out)  # loading a kernel would wait for the device
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1 << 31)
        torch.mul(x, 2, out=out)
    assert not stream.query()
    return out


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_kernel_on_a_side_stream_is_waited_for(device, monkeypatch):
    monkeypatch.setenv("NUMTOOLKIT_DEVICE", device)
    x = torch.rand(64, 64, device="cuda") + 1
    right = 2 * x
    for judge in (
        lambda out: nt.compare(out, right).max_ulp == 0,
        lambda out: nt.check(nt.Case("cast", {"x": right}, out)).passed,
    ):
        assert judge(right.clone())  # so that no compiling gives the kernel time
        assert judge(doubled_late(x))
    kernel = nt.kernels.from_torch(doubled_late, device="cuda")
    np.testing.assert_array_equal(kernel(x=x.cpu().numpy()), right.cpu().numpy())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "int32"])
def test_a_checksum_sees_a_tensor_change_in_place(dtype):
    x = (torch.arange(1 << 20, device="cuda") % 7).to(getattr(torch, dtype))
    held = as_tensor(x, "x")
    before = owning._checksums([held])
    assert owning._checksums([as_tensor(x.clone(), "x")]) == before
    x[-2:] = x[-2:].float().flip(0).to(x.dtype)
    torch.cuda.synchronize()
    assert owning._checksums([held]) != before


def test_locating_leaves_the_cuda_generator_as_it_was():
    class Noisy(torch.nn.Linear):
        def forward(self, x):
            drawn.append(torch.rand(1, device="cuda").item())
            return super().forward(x)

    drawn, model, x = [], Noisy(8, 8).cuda(), torch.randn(4, 8, device="cuda")
    before = torch.cuda.get_rng_state()
    nt.locate(torch.nn.Sequential(model), (x,), progress=False)
    assert drawn
    assert torch.equal(torch.cuda.get_rng_state(), before)
