"""Outputs of the wrong type, structure or memory, and integers too long to carry."""

import json

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numtoolkit as nt

torch = pytest.importorskip("torch")

X = np.random.default_rng(0).standard_normal((8, 8), np.float32)
LIBRARIES = pytest.mark.parametrize("make", [np.array, jnp.array, torch.tensor])
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=40)


def squared(x):
    return x * x


def moments(x):
    return x.sum(-1), {"first": x.mean(-1), "second": (x * x).mean(-1)}


def assert_wrong_type(actual, function, inputs):
    with pytest.raises(AssertionError, match="wrong: wrong_format"):
        nt.assert_accurate(actual, function, inputs, seconds=0.2)
    assert not nt.check(nt.Case(function, inputs, actual)).passed


@LIBRARIES
@pytest.mark.parametrize("dtype", [np.int32, bool, np.float16, ml_dtypes.float8_e5m2])
def test_a_coarser_type_fails_until_the_function_casts(make, dtype):
    assert_wrong_type((X * X).astype(dtype), squared, {"x": make(X)})
    nt.assert_accurate((X * X).astype(dtype), lambda x: (x * x).astype(dtype), {"x": X})


def test_a_type_may_be_wider_or_an_inputs_or_a_weights():
    half = X.astype(np.float16)
    nt.assert_accurate(np.float64(X) ** 2, squared, {"x": X})
    nt.assert_accurate(half * half, lambda x: squared(x.astype(np.float32)), {"x": half})
    nt.assert_accurate(np.exp(np.float64(X)).astype(np.float16), "exp", {"x": X})
    table, ids = torch.nn.Embedding(4, 4).half(), torch.arange(4)
    table.register_forward_hook(lambda _, __, out: out.float())
    nt.assert_accurate(table(ids).half(), table, {"input": ids})


def test_gradients_and_saved_cases_are_held_to_their_types(tmp_path):
    x = torch.tensor(X)
    case = nt.Case(nt.backward(squared), {"x": x, "grad_output": x}, {"x": (2 * x * x).half()})
    case.save(tmp_path / "case.safetensors")
    found = nt.investigate(loaded := nt.Case.load(tmp_path / "case.safetensors"))
    assert (found.verdict, found.cause, found.output) == ("wrong", "wrong_format", "x")
    assert nt.bisect(loaded, progress=False).cause == "wrong_format"
    found.save(tmp_path / "report.html")
    assert "narrower than" in (tmp_path / "report.html").read_text()


def test_another_type_must_hold_the_true_values():
    def count(x):
        return (x > -9).sum(-1) * 41

    nt.assert_accurate(np.full(8, 328, np.int16), count, {"x": X})
    nt.assert_accurate(X.argmax(-1).astype(np.uint8), lambda x: x.argmax(-1), {"x": X})
    for garbage in (np.ones(8, bool), np.zeros(8, np.int8), np.full(8, 328, ml_dtypes.bfloat16)):
        assert_wrong_type(garbage, count, {"x": X})
    tiny = torch.tensor(X * 1e-12).bfloat16()
    assert_wrong_type(torch.zeros(8, 8).half(), squared, {"x": tiny})


@LIBRARIES
def test_an_output_is_left_out_only_by_none(make):
    inputs = {"x": make(X)}
    total, rest = moments(X)
    for short in ((total,), [total, {"first": rest["first"]}], (total, {})):
        with pytest.raises(nt.InputError, match=r"nothing for .*'1.second'"):
            nt.Case(moments, inputs, short)
    with pytest.raises(nt.InputError, match="nothing for"):
        nt.compare_builds(nt.Case(moments, inputs), (total,), (total,))
    nt.assert_accurate((total, None), moments, inputs)
    nt.assert_accurate((None, rest | {"second": None}), moments, inputs)


def test_a_live_kernel_returns_every_output_that_is_judged():
    with pytest.raises(nt.InputError, match="nothing for"):
        nt.investigate(nt.Case(moments, {"x": X}), lambda x: (x.sum(-1),))
    case = nt.Case(moments, {"x": X}, (2 * X.sum(-1), None))
    assert nt.bisect(case, lambda x: (2 * x.sum(-1),), calls=5, progress=False).cause


def test_a_saved_case_with_a_short_tuple_still_opens(tmp_path):
    nt.Case(moments, {"x": X})._replace(actual=(X.sum(-1),)).save(tmp_path / "old.safetensors")
    assert nt.check(nt.Case.load(tmp_path / "old.safetensors")).passed


@LIBRARIES
@pytest.mark.parametrize(
    "op", [squared, "sqrt", lambda x: x.T, lambda x: x[np.arange(8)[::-1].copy()]]
)
def test_the_wiped_input_is_refused(make, op):
    x = make(X * 0)
    with pytest.raises(nt.InputError, match="shares memory with `x`"):
        nt.assert_accurate(x, op, {"x": x})
    nt.assert_accurate(x * 0, op, {"x": x})


def test_memory_is_followed_across_libraries_and_into_weights():
    x, w = torch.zeros(8, 8), torch.zeros(8, 8)
    for actual, op in ((x.numpy()[:, 0], lambda x: x.sum(0)), (w, lambda x: w - x)):
        with pytest.raises(nt.InputError, match="shares memory"):
            nt.Case(op, {"x": x}, actual)
    with pytest.raises(nt.InputError, match="shares memory with `grad_output`"):
        nt.Case(nt.backward("tanh"), {"x": x, "grad_output": w}, {"x": w})


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_harmless_sharing_passes(make):
    x, out = make(X), make(X * X)
    nt.assert_accurate(x, "cast", {"x": x})
    nt.assert_accurate((x.T[1:], x * x), lambda x: (x.T[1:], x * x), {"x": x})
    nt.assert_accurate(out, lambda x, out: x * x, {"x": x, "out": out})


@SEEDED
@given(*[st.integers(0, 5), st.integers(1, 4)] * 2)
def test_slices_of_one_buffer_are_refused_only_if_they_meet(start, step, other, stride):
    a, b = slice(start, start + 3 * step, step), slice(other, other + 3 * stride, stride)
    buffer = torch.zeros(20)
    if set(range(20)[a]) & set(range(20)[b]):
        with pytest.raises(nt.InputError, match="shares memory"):
            nt.Case("sqrt", {"x": buffer[a]}, buffer[b])
    else:
        assert nt.check(nt.Case("sqrt", {"x": buffer[a]}, buffer[b])).passed


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_integers_that_float64_cannot_hold_are_refused(make):
    long, i = make(np.arange(4) + 2**60), make(np.arange(4) + 2**30)
    for function, x in [
        (lambda x: x + 0, long),
        (lambda x: (x - x[0]) * 1.0, long),
        (lambda x: long[x % 4], i),
        (lambda x: x * x % 7, i),
        (lambda x: (x[None] @ x[:, None]) > 0, i),
        (lambda x: x + 2**60, i),
    ]:
        with pytest.raises(nt.InputError, match=r"reaches 2\*\*53"):
            nt.assert_accurate(function(x), function, {"x": x})


def test_sentinels_and_large_floats_are_not_long_integers():
    i = torch.tensor([3, 2**40, 1])
    for function in (
        lambda i: i.masked_fill(i == 1, 2**63 - 1).min(),
        lambda i: ((i > 2) * -1e30).argmax(),
        lambda i: i.float() * i.float(),
        lambda i: i * i.flip(0).roll(1),
    ):
        nt.assert_accurate(function(i), function, {"i": i})


@SEEDED
@given(st.integers(-(2**31), 2**31), st.integers(-(2**31), 2**31))
def test_a_product_is_exact_or_refused(a, b):
    inputs = {"a": np.array([a, 1]), "b": np.array([1, b])}
    case = nt.Case(lambda a, b: a * b[::-1] % 1000, inputs, np.array([a * b % 1000, 1]))
    if abs(a * b) < 2**53:
        assert nt.check(case).passed
    else:
        with pytest.raises(nt.InputError, match=r"reaches 2\*\*53"):
            nt.check(case)


def test_a_long_integer_on_the_way_to_a_float_is_refused():
    def low_bit(x):
        return ((x << 30) + 1 & 1) * 1.0

    with pytest.raises(nt.InputError, match=r"reaches 2\*\*53"):
        nt.assert_accurate(torch.ones(1), low_bit, {"x": torch.tensor([2**30])})


def test_a_gradient_may_be_a_view_of_the_gradient_of_the_output():
    x, upstream = torch.arange(5.0, requires_grad=True), torch.arange(25.0).reshape(5, 5)
    (gradient,) = torch.autograd.grad(torch.diag(x), x, upstream)
    assert gradient.data_ptr() == upstream.data_ptr()
    inputs = {"x": x, "grad_output": upstream}
    nt.assert_accurate({"x": gradient}, nt.backward(lambda x: torch.diag(x)), inputs)


def test_a_finding_with_a_tensor_for_a_keyword_is_plain_data():
    x = np.float32([1, 2, 3])
    found = nt.investigate(nt.Case(lambda x, w: x * w, {"x": x}, x * x, w=x.copy()))
    assert json.loads(json.dumps(found.to_dict()))["params"] == {"w": "float32[3]"}


@pytest.mark.parametrize(("scale", "verdict"), [(0.25, "rounding"), (0.3, "wrong")])
def test_codes_may_be_unpacked_into_a_narrower_type_that_loses_nothing(scale, verdict):
    def unpack(codes):
        return codes.float() * scale

    codes = torch.arange(256, dtype=torch.uint8)
    assert (
        nt.investigate(nt.Case(unpack, {"codes": codes}, unpack(codes).half())).verdict == verdict
    )
