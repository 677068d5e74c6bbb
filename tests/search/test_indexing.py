"""Faults of indexing and of formula get one name, however the op is spelt."""

import numpy as np
import pytest
import torch
from support.planted import BF16, F16, F32

import numtoolkit as nt

RNG = np.random.default_rng(3)
A, B = F16(RNG.normal(size=(24, 48))), F16(RNG.normal(size=(48, 32)))
SPELLINGS = {
    "op": "matmul",
    "function": lambda a, b: a @ b,
    "in halves": lambda a, b: F16(1) * np.concatenate([a[:12] @ b, a[12:] @ b]),
}


def product(a=A, b=B):
    return F16(F32(a) @ F32(b))


def with_tail(values):
    out = product()
    out[16:] = values
    return out


KERNELS = {
    "as if it were column-major": ("wrong_layout", lambda: product(b=B.reshape(32, 48).T)),
    "written column-major": ("wrong_layout", lambda: product().T.reshape(24, 32)),
    "offset off by +3": ("wrong_layout", lambda: product(np.roll(A, -3))),
    "backwards": ("wrong_layout", lambda: product(b=B[::-1])),
    "at index 0 for every index": ("wrong_layout", lambda: product(A[[0] * 24])),
    "read as bfloat16": ("wrong_format", lambda: product(b=B.view(BF16))),
    "holds bfloat16 bits": ("wrong_format", lambda: (F32(A) @ F32(B)).astype(BF16).view(F16)),
    "16 to 23 on axis 0": ("unwritten_output", lambda: with_tail(0)),
    "256 elements": ("unwritten_output", lambda: with_tail(RNG.uniform(1e3, 1e4, (8, 32)))),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("said", KERNELS)
def test_a_product(said, spelling):
    cause, kernel = KERNELS[said]
    found = nt.investigate(nt.Case(SPELLINGS[spelling], {"a": A, "b": B}, kernel()), seconds=300)
    assert found.cause == cause, found
    assert said in found.detail


X = F32(RNG.normal(size=(40, 40)))


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def without_keepdims(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1)


SOFTMAXES = {
    "broadcast along axis 1": ("wrong_layout", lambda: without_keepdims(X)),
    "divisor": ("missing_step", lambda: np.exp(X - X.max(-1, keepdims=True))),
    "exp2": ("wrong_scale", lambda: softmax(X * F32(np.log(2)))),
    "multiplied by 0.37": ("wrong_scale", lambda: softmax(X * F32(0.37))),
    "read as float16": ("wrong_format", lambda: softmax(F32(X.view(F16).reshape(-1, 40)[:40]))),
}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("op", ["softmax", softmax], ids=["op", "function"])
@pytest.mark.parametrize("said", SOFTMAXES)
def test_a_softmax(said, op):
    cause, kernel = SOFTMAXES[said]
    found = nt.investigate(nt.Case(op, {"x": X}, kernel()), seconds=300)
    assert found.cause == cause, found
    assert said in found.detail


@pytest.mark.parametrize("op", ["exp", lambda x: np.exp(x) + 0], ids=["op", "function"])
def test_a_dump_of_padded_rows_that_were_read_as_packed(op):
    buffer = F32(RNG.normal(size=(12, 64)))
    actual = F32(np.exp(np.float64(buffer.ravel()[: 12 * 50]))).reshape(12, 50)
    found = nt.investigate(nt.Case(op, {"x": buffer[:, :50].copy()}, actual), seconds=300)
    assert found.cause == "wrong_layout", found
    assert "lie 64 apart" in found.detail


@pytest.mark.parametrize(
    "order", [lambda: torch.arange(6).flip(0), lambda: torch.arange(6).view(2, 3).T.flatten()]
)
def test_an_index_that_rearranges_a_range_is_no_slice(order):
    x = torch.arange(12.0).view(6, 2)
    assert nt.check(nt.Case(lambda x: x[order()], {"x": x}, x[order()])).passed
    assert not nt.check(nt.Case(lambda x: x[order()], {"x": x}, x.clone())).passed
