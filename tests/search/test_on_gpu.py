"""Real libraries on a real GPU, with the tensors left there."""

import pytest

import numtoolkit as nt

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

DTYPES = ["float32", "float16", "bfloat16"]


@pytest.fixture(autouse=True)
def full_precision_products(monkeypatch):
    for flag in ("tf32", "fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction"):
        monkeypatch.setattr(torch.backends.cuda.matmul, f"allow_{flag}", False)
    torch.manual_seed(0)


def product_case(draw, dtype, m, k, n):
    a, b = (draw(*shape, device="cuda").to(getattr(torch, dtype)) for shape in ((m, k), (k, n)))
    return nt.Case("matmul", {"a": a, "b": b}, a @ b)


@pytest.mark.parametrize("draw", ["randn", "rand"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [(33, 70, 17), (64, 16384, 64), (4096, 4096, 4096)], ids=str)
def test_healthy_products_raise_no_false_alarm(size, dtype, draw):
    found = nt.investigate(product_case(getattr(torch, draw), dtype, *size))
    assert found.verdict == "rounding", found


@pytest.mark.parametrize("draw", ["randn", "rand"])
@pytest.mark.parametrize("size", [256, 4096])
def test_tf32_is_named_when_switched_on(size, draw, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    found = nt.investigate(product_case(getattr(torch, draw), "float32", size, size, size))
    assert (found.cause, "TF32" in found.detail) == ("narrow_intermediate", True), found


CALLS = {
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "sum": lambda x: x.sum(-1),
    "var": lambda x: x.var(-1, correction=0),
    "layer_norm": lambda x: torch.nn.functional.layer_norm(x, x.shape[-1:]),
}


@pytest.mark.parametrize("op", CALLS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_healthy_row_kernels_raise_no_false_alarm(op, dtype):
    x = (torch.randn(64, 3000, device="cuda") * 3 + 1).to(getattr(torch, dtype))
    found = nt.investigate(nt.Case(op, {"x": x}, CALLS[op](x), axis=-1))
    assert found.verdict == "rounding", found
