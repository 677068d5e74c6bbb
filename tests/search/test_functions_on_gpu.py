"""PyTorch's own kernels at full size, judged against their reference functions."""

import math

import pytest

import numtoolkit as nt
from numtoolkit._engine.tensors import has_gpu

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and has_gpu()), reason="needs PyTorch and JAX on a GPU"
)


def attention(q, k, v):
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    places = torch.arange(q.shape[-2], device=q.device)
    scores = scores.masked_fill(places > places[:, None], -math.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


def drawn(dtype):
    random = torch.Generator("cuda").manual_seed(0)
    tensors = torch.randn(4, 2, 16, 4096, 128, device="cuda", generator=random).to(dtype)
    return dict(zip("qkv", tensors, strict=False)), tensors[3]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_each_attention_back_end_passes_forward_and_backward(dtype):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    inputs, grad = drawn(getattr(torch, dtype))
    for name in ("FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"):
        leaves = [x.clone().requires_grad_() for x in inputs.values()]
        with sdpa_kernel(getattr(SDPBackend, name)):
            out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True)
            gradients = dict(zip("qkv", torch.autograd.grad(out, leaves, grad), strict=True))
        nt.assert_accurate(out, attention, inputs)
        nt.assert_accurate(gradients, nt.backward(attention), inputs | {"grad_output": grad})


def test_a_mask_that_is_off_by_one_is_named():
    inputs, _ = drawn(torch.bfloat16)
    mask = torch.ones(4096, 4096, dtype=torch.bool, device="cuda").tril(1)
    out = torch.nn.functional.scaled_dot_product_attention(*inputs.values(), attn_mask=mask)
    found = nt.investigate(nt.Case(attention, inputs, out))
    assert (found.cause, found.step.text) == ("wrong_mask", "places > places[:, None]")


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize(("fast", "cause"), [(False, None), (True, "narrow_accumulator")])
def test_float8_products(per_row, fast, cause):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("fast accumulation loses bits on Hopper")
    random = torch.Generator("cuda").manual_seed(0)
    a, b = torch.randn(2, 4096, 4096, device="cuda", generator=random).to(torch.float8_e4m3fn)
    shapes = ((4096, 1), (1, 4096)) if per_row else ((1, 1), (1, 1))
    a_scale, b_scale = (0.5 + torch.rand(s, device="cuda", generator=random) for s in shapes)
    out = torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=torch.bfloat16, use_fast_accum=fast)
    inputs = {"a": a, "b": b.T, "a_scale": a_scale, "b_scale": b_scale}
    assert nt.investigate(nt.Case("scaled_matmul", inputs, out)).cause == cause
