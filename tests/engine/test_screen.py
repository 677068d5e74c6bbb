"""The screen of a passing assertion never passes what the full budget or the search would not."""

import ml_dtypes
import numpy as np
import pytest
from support.ordinary import FORMULAS, ordinary_kernel

import numtoolkit as nt
from numtoolkit._api import judging
from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._engine.host import screen as host_screen
from numtoolkit._engine.passes import collect
from numtoolkit._engine.tensors import has_gpu
from numtoolkit._floats.formats import format_of
from numtoolkit._interpreters import lazy_bound
from numtoolkit._measure.screen import bias_if_usual

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32
NAMES = {
    "softmax_grad": ("dy", "y"),
    "log_softmax_grad": ("dy", "y"),
    "div": ("x", "y"),
    "matmul": ("a", "b"),
}
ELEMENTWISE = ("cast", "sqrt", "rsqrt", "exp", "log", "tanh", "div", "matmul")


def drawn(op, seed, dtype=None, shape=None):
    """Inputs of all scales and offsets, now and then with a mask or a NaN, and a healthy output."""
    rng = np.random.default_rng(seed)
    dtype = dtype or (F32, F16, BF16)[seed % 3]
    shape = shape or tuple(rng.integers(1, (60, 200)))
    scale, offset = 10.0 ** rng.choice([-22, -3, 0, 0, 0, 1]), rng.choice([0, 0, 3, 300])
    shapes = (shape, shape[::-1] if op == "matmul" else shape)
    inputs = {}
    for name, own in zip(NAMES.get(op, ("x",)), shapes, strict=False):
        values = scale * (rng.normal(size=own) + offset)
        values.flat[rng.integers(values.size)] = rng.choice([0, 0, 1, -np.inf, np.nan])
        inputs[name] = values.astype(dtype)
    axis = 0 if seed % 4 == 3 else -1
    actual = ordinary_kernel(op, axis, np.int64 if "arg" in op else dtype, **inputs)
    return nt.Case(op, inputs, actual, **({} if op in ELEMENTWISE else {"axis": axis}))


def typical(case):
    return case._problem_of("").but(outlook="typical")


def near_the_limit(case, seed, beyond):
    """With one element moved to about the end of its budget, on either side of it."""
    rng = np.random.default_rng(seed)
    value = collect(typical(case), lambda j: j.reference, float).ravel()
    bound = collect(typical(case), lambda j: 0 if j.bound is None else j.bound, float).ravel()
    actual, at = case.actual.copy(), rng.integers(value.size)
    step = 1 if "arg" in case.op else abs(value[at]) * float(ml_dtypes.finfo(actual.dtype).eps)
    with np.errstate(all="ignore"):
        reach = bound[at] * rng.choice([0.9, 0.99, 1.01]) + step * beyond
        actual.flat[at] = value[at] + rng.choice([-1, 1]) * reach
    return nt.Case(case.op, case.inputs, actual, **case.params)


def assert_screened_as_judged(case, by_row=True):
    problem = case._problem_of("")
    bias = bias_if_usual(problem, by_row)
    outside = collect(typical(case), lambda j: j.outside, bool)
    unjudged = collect(problem, lambda j: j.unjudged is not None and j.unjudged, bool)
    if unjudged.any():
        assert bias is None or not (outside.any() or unjudged.all()), case
        return None
    assert (bias is None) == outside.any(), case
    if bias is not None:
        ulps = collect(problem, lambda j: j.ulps, float)
        sign = collect(problem, lambda j: np.where(np.signbit(j.reference), -1, 1), float)
        leans = (np.sign(ulps) * sign * (abs(ulps) > 0.5 + 2**-16)).sum(problem.rows.axes)
        leans = leans if by_row else 0
        # A sum that cancels has fewer digits in the screen, which does not compensate it.
        assert bias.leaning_rows == pytest.approx(np.count_nonzero(leans), abs=1), case
        assert bias.net_lean == pytest.approx(np.sign(leans).sum(), abs=2), case
        least, most = (abs(ulps)[abs(ulps) > edge].sum() for edge in (0.501, 0))
        assert 0.999 * least - 1e-3 <= bias.absolute_ulp_sum <= 1.001 * most + 1e-3, case
    return bias is not None


@pytest.mark.parametrize("path", ["numpy", "torch"])
@pytest.mark.parametrize("op", FORMULAS)
def test_the_screen_passes_just_what_the_budget_does(op, path, on_path):
    outcomes = set()
    for seed in range(6):
        with on_path(path, (None, 2000)[seed // 4]):
            case = drawn(op, seed)
            for beyond in (0, 1):
                outcomes.add(assert_screened_as_judged(near_the_limit(case, seed, beyond)))
    assert outcomes >= {True, False}


@pytest.mark.parametrize("op", FORMULAS)
def test_so_does_the_screen_on_a_device(op, on_path):
    if op not in ("softmax", "cast", "sum", "argmax", "matmul") and not has_gpu():
        pytest.skip("this op runs where there is a GPU")
    dtype, outcomes = (F32, F16, BF16)[len(op) % 3], set()
    # Each tile size costs a compilation, and the smaller one cuts the rows.
    for seed in range(12 if has_gpu() or op == "softmax" else 3):
        with on_path("xla", 128 if seed > 8 else None):
            case = drawn(op, seed, dtype, (3, 150) if seed > 8 else (50, 60))
            for beyond in (0, 1):
                moved = near_the_limit(case, seed, beyond)
                # Rows that are longer than a real tile are too few for their leans to count.
                outcomes.add(assert_screened_as_judged(moved, by_row=seed <= 8))
    assert outcomes >= {True, False}


@pytest.mark.parametrize("dtype", [F16, BF16, ml_dtypes.float8_e5m2])
def test_no_misrounded_element_hides_among_correctly_rounded_ones(dtype):
    """Beside every midpoint, the neighbour that it does not round to; and a wrong sign or NaN."""
    unsigned = f"u{np.dtype(dtype).itemsize}"
    bits = np.arange(np.array(np.inf, dtype).view(unsigned), dtype=unsigned)
    below, above = (b.view(dtype).astype(np.float64) for b in (bits, bits + 1))
    above[-1] = 2 * below[-1] - below[-2]  # where the next number would be, but for overflow
    middle = (below + above) / 2
    value = [np.nextafter(middle, 0), middle, np.nextafter(middle, np.inf), -below[1:]]
    wrong = np.concatenate([bits + 1, bits + 1 - bits % 2, bits, bits[1:]]).view(dtype)
    value = np.concatenate([*value, [np.nan, np.nan, np.inf, 1]])
    wrong = np.concatenate([wrong, np.array([1, np.inf, np.nan, np.nan], dtype)])
    filler = np.ones(10 * wrong.size, dtype)
    for sign in (np.positive, np.negative):
        stored, exact = (sign(np.concatenate([each, filler])) for each in (wrong, value))
        with np.errstate(all="ignore"):
            places = np.flatnonzero(host_screen._may_be_misrounded(format_of(dtype), stored, exact))
        np.testing.assert_array_equal(places, np.arange(wrong.size))


@pytest.mark.parametrize("path", ["numpy", "xla"])
@pytest.mark.parametrize("wrong", [False, True])
def test_more_doubtful_rows_than_are_listed_are_all_judged(path, wrong, on_path, monkeypatch):
    monkeypatch.setattr(host_screen, "_MOST_REJUDGED", 5)
    case = nt.Case("mean", {"x": np.ones((1000, 16), F32)}, np.ones(1000, F32), axis=1)
    bound = collect(typical(case), lambda j: j.bound, float).ravel()
    # With no lower bound, every row is in doubt.
    monkeypatch.setattr(lazy_bound.LowerBound, "_unit", lambda *_: 0.0)
    steps = np.floor(bound / 2.0**-23)
    steps[500] += 2 * wrong
    case = nt.Case("mean", case.inputs, F32(1 + steps * 2.0**-23), axis=1)
    with on_path(path, 1 << 15):
        bias = bias_if_usual(case._problem_of(""), True)
    assert (bias is None) == wrong


@pytest.mark.parametrize("op", [op for op in FORMULAS if "arg" not in op])
def test_a_lower_bound_is_never_above_the_budget(op):
    for seed in range(4):
        problem = typical(drawn(op, seed))
        lower = problem.budget(lower=True)
        whole, least = (
            Evaluator(problem.inputs, b)(problem.root) for b in (problem.budget(), lower)
        )
        with np.errstate(all="ignore"):
            for bound in (lower.estimate(least).bound, lower.rough_bound(least)):
                if bound is not None:
                    assert not (np.isfinite(whole.value) & (bound > 1.001 * whole.bound)).any()


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize("op", ["softmax", "layer_norm", "log_softmax_grad", "sum", "matmul"])
def test_a_healthy_kernel_passes_with_no_investigation(op, dtype, monkeypatch):
    monkeypatch.setattr(judging, "investigate_case", None)
    rng = np.random.default_rng(0)
    inputs = {name: rng.normal(size=(150, 150)).astype(dtype) for name in NAMES.get(op, ("x",))}
    params = {} if op == "matmul" else {"axis": -1}
    assert (
        nt.assert_accurate(ordinary_kernel(op, -1, dtype, **inputs), op, inputs, **params) is None
    )


def test_so_does_a_long_product_from_tensor_cores(monkeypatch):
    monkeypatch.setattr(judging, "investigate_case", None)
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(24, 8192)).astype(BF16), rng.normal(size=(8192, 24)).astype(BF16)
    a, b = np.hstack([a, a]), np.vstack([b, -b])  # every total wanders, and ends at zero
    actual = nt.emulate_matmul(a, b, gpu="H100")
    assert nt.assert_accurate(actual, "matmul", {"a": a, "b": b}) is None


def truncated(values):
    rounded = values.astype(F32)
    return np.where(abs(rounded) > abs(values), np.nextafter(rounded, F32(0)), rounded)


def test_a_fault_that_shows_only_as_a_bias_is_still_caught():
    x = np.random.default_rng(0).normal(size=(500, 64)).astype(F32)
    actual = truncated(np.exp(x.astype(np.float64)))
    assert bias_if_usual(nt.Case("exp", {"x": x}, actual)._problem_of(""), by_row=True)
    with pytest.raises(AssertionError, match="rounding_mode"):
        nt.assert_accurate(actual, "exp", {"x": x})


@pytest.mark.parametrize("path", ["numpy", "xla"])
def test_an_output_that_nothing_bounds_does_not_pass(path, on_path):
    x = (1e7 + np.random.default_rng(0).integers(2, size=(4, 1000))).astype(F32)
    actual = nt.reference(nt.Case("layer_norm", {"x": x})).astype(F32)
    with on_path(path):
        assert bias_if_usual(nt.Case("layer_norm", {"x": x}, actual)._problem_of(""), True) is None
    with pytest.raises(AssertionError, match="inconclusive"):
        nt.assert_accurate(actual, "layer_norm", {"x": x})


def test_a_changed_closure_is_seen():
    factor = [2.0]

    @nt.op
    def screen_scaled(m, x):
        return x * factor[0] - m.sum(x)

    x = np.random.default_rng(0).normal(size=(4, 30)).astype(F32)
    actual = x * 2 - x.sum(-1, keepdims=True)
    nt.assert_accurate(actual, screen_scaled, {"x": x})
    factor[0] = 3.0
    with pytest.raises(AssertionError):
        nt.assert_accurate(actual, screen_scaled, {"x": x})
