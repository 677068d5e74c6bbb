"""The truth is exactly what PyTorch computes, where its types and its memory decide that."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import numtoolkit as nt
from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._importers.pytorch import promotion

X = torch.linspace(-2, 2, 24).reshape(4, 6).mul(8).round() / 8
ODD = torch.tensor([1, torch.inf, torch.nan, -torch.inf, 2])
KEYS = torch.tensor([4000000001, 123456789, -77777777777])


def assert_is_the_truth(function, x):
    case = nt.Case(lambda x: function(x), {"x": x})
    (node,) = case._program.outputs.values()
    truth, own = Evaluator(case.inputs)(node).value, function(x.clone()).detach()
    np.testing.assert_array_equal(truth, own.double().numpy())
    assert nt.check(nt.Case(lambda x: function(x), {"x": x}, own)).passed


STORES = {
    "where": lambda x, s: torch.where(x < 0, s, x),
    "where of a tensor": lambda x, s: torch.where(x < 0, torch.tensor(s, dtype=torch.float64), x),
    "masked_fill": lambda x, s: x.masked_fill(x < 0, s),
    "maximum of a mask": lambda x, s: x.masked_fill(x < 0, s).amax(1),
    "pad": lambda x, s: functional.pad(x, (1, 1), value=s),
    "full": lambda x, s: torch.full_like(x, s),
    "scatter": lambda x, s: x.scatter(1, torch.tensor([[2], [0]]), s),
    "index_fill": lambda x, s: x.index_fill(1, torch.tensor([2]), s),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sentinel", [-1e30, 0.1])
@pytest.mark.parametrize("name", STORES)
def test_a_sentinel_equals_itself(name, sentinel, dtype):
    assert_is_the_truth(lambda x: STORES[name](x, sentinel) == sentinel, X.to(dtype))


VALUES = {
    "additive mask": (lambda x: x + (x < 0) * -1e30 == -1e30, X),
    "threshold": (lambda x: functional.threshold(x, 0, -1e30) == -1e30, X),
    "bound": (lambda x: x.clamp(max=0.1) == 0.1, X),
    "16-bit bound": (lambda x: x.clamp(max=0.1) == 0.1, X.half()),
    "sort of copies": (lambda x: x[0].expand(2, 6).floor().sort(descending=True)[0], X),
    "0-d threshold": (lambda x: x > torch.tensor(0.1), torch.tensor([0.1, 0.2]).bfloat16()),
    "integer beside a float": (
        lambda x: x == torch.tensor([2048, 3]).half(),
        torch.tensor([2049, 3]),
    ),
    "remainder": (lambda x: x % 0.1, X.abs().bfloat16()),
    "top-k": (lambda x: x.topk(3)[1], ODD),
    "descending": (lambda x: x.sort(descending=True)[0], ODD),
    "argmax": (lambda x: x.argmax(), ODD),
    "argmin": (lambda x: (-x).argmin(), ODD),
    "sign": (torch.sign, ODD),
    "32-bit hash": (lambda x: x * x * 1103515245 + 12345, KEYS.int()),
    "64-bit hash": (lambda x: ((x * 2654435761) ^ x) & 0xFFFFFFFF, KEYS),
    "64-bit generator": (lambda x: (x * 1103515245 + 12345) % 2**31, KEYS),
    "negated": (lambda x: (-x.long()).to(torch.uint8), KEYS.to(torch.uint8)),
    "scalar out of range": (lambda x: x ^ 0x80, KEYS.char()),
    "product": (lambda x: x.outer(x) @ x, KEYS.char()),
    "shifted truths": (lambda x: (x > 0) << 3, X),
    "sum in a type": (lambda x: (x * 50).cumsum(1, dtype=torch.int8), X),
    "sum into a type": (lambda x: torch.sum(x, 0, out=torch.empty(6, dtype=torch.int32)), X),
    "float8": (lambda x: (x * 512).to(torch.float8_e4m3fn).float(), X),
    "float8 without saturation": (lambda x: (x * 512).to(torch.float8_e4m3fnuz).float(), X),
    "nearest": (lambda x: functional.interpolate(x[None, :, :2], size=82), X),
    "kept length": (lambda x: functional.interpolate(x[None], None, 1.1, "linear"), X),
}


@pytest.mark.parametrize("name", VALUES)
def test_values(name):
    assert_is_the_truth(*VALUES[name])


def test_float8_overflows_to_nan_where_pytorch_does_not_saturate(monkeypatch):
    monkeypatch.setattr(promotion, "_saturates", lambda _: False)
    actual = torch.tensor([torch.nan, 1]).to(torch.float8_e4m3fn)
    case = nt.Case(lambda x: x.to(actual.dtype), {"x": torch.tensor([500.0, 1])}, actual)
    assert nt.check(case).passed


def test_nan_where_the_function_saturates_is_an_overflow_policy():
    x = torch.randn(256, generator=torch.Generator().manual_seed(0)) * 400
    actual = x.where(x.abs() <= 464, torch.nan).to(torch.float8_e4m3fn)
    case = nt.Case(lambda x: x.clamp(-448, 448).to(actual.dtype), {"x": x}, actual)
    assert nt.investigate(case).cause == "overflow_policy"


def to_the_bits(x):
    x[1:].view(torch.int32).bitwise_and_(-(2**22))
    return x


def behind_the_bits(x):
    bits = x.view(torch.int16)
    x.neg_()
    return bits


def to_data(x):
    row = x[0]
    x.data = x.double() * 2
    row.zero_()
    return x + row


def to_a_contiguous_copy(x):
    x.contiguous().zero_()
    x.T.contiguous().mul_(2)
    return x


def to_part_of_an_expansion(x):
    x.expand(2, *x.shape)[0].mul_(2)
    return x


def to_a_list(x):
    torch._foreach_mul_([x[0], x[2]], 2)
    return x


@pytest.mark.parametrize("x", [X, X.T.contiguous().T], ids=["contiguous", "transposed"])
@pytest.mark.parametrize(
    "write", [to_the_bits, to_data, to_a_contiguous_copy, to_part_of_an_expansion, to_a_list]
)
def test_a_write_reaches_every_alias_and_no_copy(write, x):
    assert_is_the_truth(write, x)


def test_the_bits_follow_a_write():
    assert_is_the_truth(behind_the_bits, X)


def test_outer_tensors_on_one_storage_see_each_others_writes():
    pool = torch.ones(3, 6)
    row, column = pool[0], pool[:, 1]

    def cached(x):
        pool.fill_(3)
        row.copy_(x[0])
        column.mul_(2)
        return pool + row

    nt.Case(cached, {"x": X})
    assert pool.eq(1).all()
    assert_is_the_truth(cached, X)


def test_assignment_to_a_weights_data_is_followed_but_not_made():
    weight = torch.nn.Parameter(torch.ones(6))

    def scaled(x):
        weight.data = x[0] * 2
        return x * weight

    nt.Case(scaled, {"x": X})
    assert weight.eq(1).all()
    assert_is_the_truth(scaled, X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.where(x > 1, 0.3, x) * x,
        lambda x: x.masked_fill(x > 1, 1.7) * x,
        lambda x: x * torch.full_like(x, 0.3),
    ],
)
def test_a_kernel_may_keep_a_stored_scalar_wide(function):
    x = 2 * torch.randn(4096, generator=torch.Generator().manual_seed(0)).bfloat16()
    nt.assert_accurate(function(x), function, {"x": x})
    nt.assert_accurate(function(x.float()).bfloat16(), function, {"x": x})


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("to_float", [torch.Tensor.float, lambda x: x * 1.0, torch.Tensor.double])
def test_a_long_integer_loses_the_digits_that_its_float_cannot_hold(to_float, dtype):
    x = torch.tensor([2**24 + 1, -(2**25) - 3, 5], dtype=dtype)
    assert_is_the_truth(lambda x: to_float(x).to(dtype) + 1, x)
