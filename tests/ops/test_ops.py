"""Every op's reference, against its textbook formula in mpmath, and its default kernel."""

import itertools
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from support.rationals import dtype_of, numbers_of, rounded, spacing_at, stored

import numtoolkit as nt

mp = mpmath.mp.clone()
mp.prec = 200
exp, log, sqrt, tanh = (np.frompyfunc(f, 1, 1) for f in (mp.exp, mp.log, mp.sqrt, mp.tanh))


def total(x, axis):
    return x.sum(axis, keepdims=True)


def mean(x, axis):
    return total(x, axis) / (x.size // total(x, axis).size)


def var(x, axis, ddof=0):
    return total((x - mean(x, axis)) ** 2, axis) / (x.size // total(x, axis).size - ddof)


# For each op, the names of its inputs and its formula on arrays of mpmath's numbers.
ROWWISE = {
    "softmax": ("x", lambda x, axis: exp(x) / total(exp(x), axis)),
    "log_softmax": ("x", lambda x, axis: x - log(total(exp(x), axis))),
    "softmax_grad": ("dy y", lambda dy, y, axis: y * (dy - total(dy * y, axis))),
    "log_softmax_grad": ("dy y", lambda dy, y, axis: dy - exp(y) * total(dy, axis)),
}
REDUCTIONS = {
    "sum": ("x", total),
    "prod": ("x", lambda x, axis: x.prod(axis, keepdims=True)),
    "mean": ("x", mean),
    "norm1": ("x", lambda x, axis: total(abs(x), axis)),
    "norm2": ("x", lambda x, axis: sqrt(total(x * x, axis))),
    "min": ("x", lambda x, axis: x.min(axis, keepdims=True)),
    "max": ("x", lambda x, axis: x.max(axis, keepdims=True)),
    "absmax": ("x", lambda x, axis: abs(x).max(axis, keepdims=True)),
    "var": ("x", var),
    "logsumexp": ("x", lambda x, axis: log(total(exp(x), axis))),
}
NORMS = {
    "layer_norm": ("x", lambda x, axis: (x - mean(x, axis)) / sqrt(var(x, axis) + EPS)),
    "rms_norm": ("x", lambda x, axis: x / sqrt(mean(x * x, axis) + EPS)),
}
ELEMENTWISE = {
    "sqrt": ("x", sqrt),
    "rsqrt": ("x", lambda x: 1 / sqrt(x)),
    "exp": ("x", exp),
    "log": ("x", log),
    "tanh": ("x", tanh),
    "div": ("x y", lambda x, y: x / y),
}
WITH_AXIS = ROWWISE | REDUCTIONS | NORMS
EVERY_OP = WITH_AXIS | ELEMENTWISE | {"matmul": ("a b", lambda a, b: a @ b)}
EPS = 2.0**-10  # exact in every working precision


def exact(array):
    return np.array([mp.mpf(value) for value in numbers_of(array)]).reshape(array.shape)


def draw(op, shape, dtype="float32"):
    rng = np.random.default_rng(len(op))
    positive = op in ("sqrt", "rsqrt", "log")
    values = {name: 2 * rng.standard_normal(shape) for name in EVERY_OP[op][0].split()}
    return {n: (abs(v) if positive else v).astype(dtype_of(dtype)) for n, v in values.items()}


def parameters(op, axis=-1):
    return ({"axis": axis} if op in WITH_AXIS else {}) | ({"eps": EPS} if op in NORMS else {})


def truth(op, inputs, axis=-1):
    tensors = map(exact, inputs.values())
    return EVERY_OP[op][1](*tensors, **({"axis": axis} if op in WITH_AXIS else {}))


def assert_close(found, right):
    """A few hundred float64 roundings of the largest value: far below any float32 kernel's."""
    right = np.array(right, np.float64)
    assert found.dtype == np.float64
    np.testing.assert_allclose(
        found, right.reshape(found.shape), 0, 1e-13 * abs(right).max(initial=1)
    )


@pytest.mark.parametrize("op", WITH_AXIS)
def test_any_set_of_axes(op):
    shape = (2, 3, 1, 4)
    inputs = draw(op, shape)
    subsets = (axes for size in range(1, 5) for axes in itertools.combinations(range(4), size))
    for axis in [*subsets, (-1, 0), -3]:
        right = truth(op, inputs, axis)
        found = nt.reference(nt.Case(op, inputs, **parameters(op, axis)))
        assert found.shape == (np.zeros(shape).sum(axis).shape if op in REDUCTIONS else shape)
        assert_close(found, right)
        for output_shape in {right.shape, found.shape}:
            output = right.astype(np.float32).reshape(output_shape)
            assert nt.check(nt.Case(op, inputs, output, **parameters(op, axis))).passed


@pytest.mark.parametrize("op", WITH_AXIS)
def test_the_default_axis(op):
    inputs = draw(op, (3, 4))
    found = nt.reference(nt.Case(op, inputs, **({"eps": EPS} if op in NORMS else {})))
    assert_close(found, truth(op, inputs, None if op in REDUCTIONS else -1))


@pytest.mark.parametrize("op", EVERY_OP)
def test_the_reference_can_judge_a_float64_kernel(op):
    if np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("this platform has no type wider than float64")
    inputs = draw(op, (24, 24), "float64")
    right = truth(op, inputs)
    output = right.astype(np.float64)
    result = nt.check(nt.Case(op, inputs, output, **parameters(op)))
    assert result.passed
    # With 11 bits to spare, only cancellation in the last step can cost a fraction of a ULP.
    gaps = [float(spacing_at(value, "float64")) for value in output.ravel().tolist()]
    true_ulps = ((exact(output) - right).ravel() / gaps).astype(np.float64)
    assert np.quantile(abs(result.comparison.ulps.ravel() - true_ulps), 0.9) < 0.02
    spoilt = nt.check(nt.Case(op, inputs, output * (1 + 1e-11), **parameters(op)))
    assert spoilt.outside > 0.9 * output.size


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_reference_of_a_sum_survives_cancellation(dtype):
    rng = np.random.default_rng(0)
    large = (rng.standard_normal(3000) * 1e9).astype(dtype)
    x = rng.permutation(np.r_[large, -large, rng.standard_normal(10).astype(dtype)])
    assert nt.reference(nt.Case("sum", {"x": x})) == pytest.approx(math.fsum(x), rel=1e-14)


@pytest.mark.parametrize("op", ROWWISE | REDUCTIONS)
def test_alpha_beta_and_prior(op):
    inputs = draw(op, (3, 5))
    right = truth(op, inputs)
    prior = np.random.default_rng(1).standard_normal(right.shape).astype(np.float32)
    case = nt.Case(op, inputs | {"prior": prior}, axis=-1, alpha=0.3, beta=-2)
    assert_close(nt.reference(case), float(np.float32(0.3)) * right - 2 * exact(prior))
    unread = nt.Case(op, inputs | {"prior": prior * np.nan}, axis=-1, alpha=2)
    assert_close(nt.reference(unread), 2 * right)


def test_variance_with_ddof():
    inputs = draw("var", (3, 5))
    found = nt.reference(nt.Case("var", inputs, axis=0, ddof=1))
    assert_close(found, var(exact(inputs["x"]), 0, 1))


@pytest.mark.parametrize(("axis", "shape"), [(-1, (4,)), ((1, 2), (3, 4)), (1, (1, 3, 1))])
def test_norms_take_a_weight_and_a_bias(axis, shape):
    x = draw("sum", (2, 3, 4))
    weight, bias = draw("div", shape).values()
    case = nt.Case("layer_norm", x | {"weight": weight, "bias": bias}, axis=axis, eps=EPS)
    assert_close(nt.reference(case), truth("layer_norm", x, axis) * exact(weight) + exact(bias))
    case = nt.Case("layer_norm", x | {"weight": None, "bias": bias}, axis=axis, eps=EPS)
    assert_close(nt.reference(case), truth("layer_norm", x, axis) + exact(bias))
    case = nt.Case("rms_norm", x | {"weight": weight}, axis=axis, eps=EPS)
    assert_close(nt.reference(case), truth("rms_norm", x, axis) * exact(weight))


@pytest.mark.parametrize(
    ("op", "first", "second"),
    [
        ("matmul", (2, 1, 3, 5), (4, 5, 2)),
        ("matmul", (5,), (2, 5, 3)),
        ("matmul", (2, 3, 5), (5,)),
        ("matmul", (5,), (5,)),
        ("matmul", (3, 0), (0, 2)),
        ("div", (2, 1, 3), (4, 1)),
        ("div", (3,), ()),
    ],
)
def test_shapes_follow_numpy(op, first, second):
    names = EVERY_OP[op][0].split()
    inputs = {n: draw(op, shape)[n] for n, shape in zip(names, (first, second), strict=True)}
    right = np.array(truth(op, inputs), np.float64)
    case = nt.Case(op, inputs)
    assert nt.reference(case).shape == nt.run(case).shape == right.shape
    assert_close(nt.reference(case), right)
    assert nt.check(case).passed


def test_a_large_matmul_needs_no_array_of_all_its_products():
    inputs = draw("matmul", (1100, 1100))  # the products would take 10 GB
    assert nt.check(nt.Case("matmul", inputs, inputs["a"] @ inputs["b"])).passed


def test_int8_softmax_truncates():
    x = np.random.default_rng(0).integers(-5, 5, (6, 9), np.int8)
    case = nt.Case("softmax", {"x": x, "prior": x}, alpha=100, beta=2)
    right = (100 * truth("softmax", {"x": x}) + 2 * exact(x)).astype(np.float64)
    np.testing.assert_array_equal(nt.run(case), right.astype(np.int8), strict=True)
    for output, passes in [(np.trunc(right), True), (np.rint(right), False)]:
        case = nt.Case("softmax", case.inputs, output.astype(np.int8), **case.params)
        assert nt.check(case).passed == passes


def test_integer_sums_are_exact():
    x = np.array([2**62, 1, -(2**40), 5])
    assert nt.run(nt.Case("sum", {"x": x})) == sum(x.tolist())
    assert nt.check(nt.Case("sum", {"x": x}, x.sum())).passed
    assert nt.check(nt.Case("sum", {"x": x}, x.sum() + 1)).comparison.max_ulp == 1


IDENTITIES = {"sum": 0, "prod": 1, "norm1": 0, "norm2": 0, "absmax": 0, "min": np.inf}
IDENTITIES |= {"max": -np.inf, "logsumexp": -np.inf, "mean": np.nan, "var": np.nan}


@pytest.mark.parametrize("op", REDUCTIONS)
def test_reducing_nothing_gives_the_identity(op):
    case = nt.Case(op, {"x": np.zeros((2, 0), np.float32)}, axis=1)
    for output in (nt.reference(case), nt.run(case)):
        np.testing.assert_array_equal(output, [IDENTITIES[op]] * 2)
    assert nt.check(case).passed
    assert not nt.check(nt.Case(op, case.inputs, np.full(2, 7, np.float32), axis=1)).passed


def test_reducing_over_no_axis_keeps_each_element():
    x = np.array([[1, -2], [3, -4]], np.float32)
    for op, right in {"sum": x, "norm2": abs(x), "argmax": 0 * x}.items():
        case = nt.Case(op, {"x": x}, axis=())
        assert nt.reference(case).tolist() == nt.run(case).tolist() == right.tolist()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", ["sqrt", "div"])
def test_sqrt_and_div_must_be_correctly_rounded(op, dtype):
    inputs = draw(op, (40, 40), dtype)
    inputs["y" if op == "div" else "x"] = inputs["y"][:1, :1] if op == "div" else inputs["x"]
    right = np.sqrt(inputs["x"]) if op == "sqrt" else inputs["x"] / inputs["y"]
    np.testing.assert_array_equal(nt.run(nt.Case(op, inputs)), right)
    assert nt.check(nt.Case(op, inputs, right)).passed
    assert nt.check(nt.Case(op, inputs, np.nextafter(right, 0))).outside == right.size


def test_subnormals_and_nan_reach_the_reference():
    x = np.array([[1e-45, 3e-42], [np.nan, 1]], np.float32)
    found = nt.reference(nt.Case("sum", {"x": x}, axis=1))
    np.testing.assert_array_equal(found, [float(x[0, 0]) + float(x[0, 1]), np.nan])
    assert nt.reference(nt.Case("absmax", {"x": np.array([-5e-324, 0])})) == 5e-324


def test_accumulate_declares_the_working_precision():
    x = np.random.default_rng(0).random((8, 200)).astype(np.float16)
    in_float16 = np.add.accumulate(x, axis=1)[:, -1]
    assert not nt.check(nt.Case("sum", {"x": x}, in_float16, axis=1)).passed
    assert nt.check(nt.Case("sum", {"x": x}, in_float16, axis=1, accumulate="half")).passed
    right = stored([rounded(sum(map(Fraction, row)), "float32") for row in x.tolist()], "float32")
    case = nt.Case("sum", {"x": x}, axis=1, accumulate="float64", to="float32")
    np.testing.assert_array_equal(nt.run(case), right)


def extreme_rows(dtype):
    """Each row is a trap: huge, tiny, masked, constant, cancelling or not finite."""
    top = float(np.finfo(dtype).max)
    # The tiny values and their products stay normal, since XLA flushes subnormals on a CPU.
    tiny = float(np.finfo(dtype).smallest_normal) ** 0.3
    rows = np.random.default_rng(0).uniform(0.5, 1, (12, 12))
    rows[:5] *= np.array([top / 2, top**0.6, -(top**0.6), tiny, 80])[:, None]
    rows[0, 6:] *= -1
    rows[5], rows[6], rows[7] = 0, 3.3, rows[7] + 1000
    rows[8, ::2], rows[9], rows[10, 3], rows[11, 4] = -np.inf, -np.inf, np.inf, np.nan
    return rows.astype(dtype)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("op", EVERY_OP)
def test_the_default_kernel_passes_its_own_check(op, dtype):
    inputs = draw(op, (12, 12), dtype)
    extremes = extreme_rows(dtype)
    if (op, dtype) == ("matmul", "float64"):
        extremes[0] /= 1000  # the products themselves must fit float64
    for tensors in (inputs, inputs | {next(iter(inputs)): extremes}):
        result = nt.check(nt.Case(op, tensors, **parameters(op)))
        assert result.outside == result.comparison.flushed, result
        assert result.case.actual.dtype == dtype


@pytest.mark.parametrize(
    ("op", "x", "right"),
    [
        ("norm2", np.array([3, 4]) * 2.0**700, 5 * 2.0**700),
        ("norm2", np.array([3, 0, 4]) * 2.0**-700, 5 * 2.0**-700),
        ("mean", np.full(3, 1.5 * 2.0**1023), 1.5 * 2.0**1023),
        ("sum", np.full(2, 1e308), np.inf),
        ("prod", np.tile(np.float32([2, 0.5]), 3000), 1),
    ],
)
def test_only_the_default_kernels_result_can_overflow(op, x, right):
    assert nt.run(nt.Case(op, {"x": x})) == right
