"""A finding accounts for every element, and its verdict follows the damage."""

import itertools
import json
import re

import ml_dtypes
import numpy as np
import pytest
from support.planted import BF16, F16, F32

import numtoolkit as nt

A = np.random.default_rng(0).standard_normal((256, 256), F32)
HALF = F32(F16(A))
SLIM, SLIM_HALF = A[:, :64].copy(), HALF[:, :64].copy()  # short rows are quicker to search


def investigate(op, inputs, actual, **params):
    return nt.investigate(nt.Case(op, inputs, actual, **params), seconds=120)


def through(dtype, values):
    return F32(values.astype(dtype))


def rms_norm_rounded_before_its_weight(x, weight):
    wide = F32(x)
    return (wide / np.sqrt((wide * wide).mean(1, keepdims=True) + 1e-5)).astype(x.dtype) * weight


IMPRECISE = {
    "matmul": ({"a": SLIM, "b": A[:64]}, lambda: SLIM_HALF @ HALF[:64]),
    "exp": ({"x": A}, lambda: through(BF16, np.exp(A))),
    "tanh": ({"x": A}, lambda: through(F16, np.tanh(A))),
    "softmax": ({"x": SLIM}, lambda: np.exp(SLIM_HALF) / np.exp(SLIM_HALF).sum(1, keepdims=True)),
}
DAMAGE = {
    "a tile of zeros": (np.s_[-16:, -16:], 0),
    "a quarter of zeros": (np.s_[-64:], 0),
    "two rows of NaN": (np.s_[40:42], np.nan),
    "one wild element": (np.s_[7, 9], 1000),
}


@pytest.mark.parametrize("op", IMPRECISE)
def test_a_small_cause_alone_is_the_only_one(op):
    inputs, kernel = IMPRECISE[op]
    assert investigate(op, inputs, kernel()).causes == ("narrow_intermediate",)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("op", IMPRECISE)
def test_a_small_cause_does_not_hide_a_gross_error(op, damage):
    (inputs, kernel), (where, value) = IMPRECISE[op], DAMAGE[damage]
    actual = kernel()
    actual[where] = value
    found = investigate(op, inputs, actual)
    assert found.verdict == "wrong"
    assert found.causes == (found.cause, "narrow_intermediate")
    assert found.cause == ("unexplained" if value == 1000 else "unwritten_output")
    assert found.to_dict()["causes"] == list(found.causes)


def test_a_dropped_tail_is_named_beside_a_rounded_sum():
    x = np.random.default_rng(0).standard_normal((16, 4096)).astype(BF16)
    weights = np.exp(F32(x) - F32(x).max(1, keepdims=True))
    total = through(BF16, weights[:, :-64].sum(1, keepdims=True))
    found = investigate("softmax", {"x": x}, (weights / total).astype(BF16))
    assert (found.verdict, found.causes) == ("wrong", ("dropped_elements", "narrow_intermediate"))
    assert "last 64" in found.detail


def test_a_dropped_tail_is_named_beside_narrow_operands():
    found = investigate("matmul", {"a": A, "b": A}, HALF[:, :-32] @ HALF[:-32])
    assert found.causes == ("dropped_elements", "narrow_intermediate")


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "norm2"])
def test_a_narrow_step_that_overflows_is_wrong(op):
    x = F16(A if op == "rms_norm" else SLIM[:32])
    x[3, 5] = 300
    with np.errstate(over="ignore"):
        centred = x - x.mean(1, keepdims=True) if op == "layer_norm" else x
        squares = centred * centred
        normed = centred / np.sqrt(squares.mean(1, keepdims=True) + F16(1e-5))
        actual = np.sqrt(F32(squares).sum(1)).astype(F16) if op == "norm2" else normed
    found = investigate(op, {"x": x}, actual, axis=1, allow="narrow_intermediate")
    assert (found.verdict, found.cause) == ("wrong", "intermediate_overflow")


def test_the_reciprocal_of_a_subnormal_sum_overflows():
    x = SLIM[:16] - 98
    with np.errstate(all="ignore"):
        actual = np.exp(x) * (1 / np.exp(x).sum(1, keepdims=True))
    found = investigate("softmax", {"x": x}, actual)
    assert "intermediate_overflow" in [found.cause, *(other.cause for other in found.alternatives)]


@pytest.mark.parametrize("op", ["tanh", "exp"])
def test_a_few_random_values_are_wrong_however_small_their_norm(op):
    x = A.astype(BF16)
    actual = getattr(np, op)(F32(x)).astype(BF16)
    actual[9, :64] = np.random.default_rng(1).uniform(-1, 1, 64)
    assert investigate(op, {"x": x}, actual).verdict == "wrong"


@pytest.mark.parametrize("output", ["negated", "zeros", "noise"])
@pytest.mark.parametrize("op", ["matmul", "sum"])
def test_a_budget_that_anything_passes_is_inconclusive(op, output):
    rng = np.random.default_rng(0)
    a, b = (
        rng.standard_normal((32, 4096)).astype(BF16),
        rng.standard_normal((4096, 32)).astype(BF16),
    )
    inputs, params = ({"a": a, "b": b}, {}) if op == "matmul" else ({"x": a}, {"axis": 1})
    truth = F32(a) @ F32(b) if op == "matmul" else F32(a).sum(1)
    wrong = {"negated": -truth, "zeros": 0 * truth, "noise": rng.normal(0, 64, truth.shape)}[output]
    case = nt.Case(op, inputs, wrong.astype(BF16), accumulate="bfloat16", **params)
    found = nt.investigate(case)
    if found.support == "replayed":  # bit for bit, which needs no budget
        assert (output, found.verdict, found.cause) == ("negated", "wrong", "wrong_scale")
    else:
        assert (found.verdict, found.cause, found.causes) == ("inconclusive", None, ())
        assert "accumulate" in found.fix
    check = nt.check(case)
    assert (check.inconclusive, check.passed) == (True, False)
    assert nt.check(nt.Case(op, inputs, truth.astype(BF16), **case.params))


def test_a_true_zero_is_not_inconclusive():
    x = np.concatenate([HALF, -HALF], 1).astype(F16)
    nt.assert_accurate(np.zeros(256, F16), "sum", {"x": x}, axis=1, accumulate="float16")


@nt.op
def masked_softmax_of_sum(m, x, mask):
    weights = m.exp(x + mask - m.max(x + mask))
    return weights / m.sum(weights)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_swamped_row_passes_only_near_the_truth(dtype):
    x, mask = SLIM[:8].astype(dtype), np.zeros((8, 64), dtype)
    mask[2] = ml_dtypes.finfo(dtype).min
    total = F32(x) + F32(mask)
    weights = np.exp(total - total.max(1, keepdims=True))
    actual = (weights / weights.sum(1, keepdims=True)).astype(dtype)
    found = investigate(masked_softmax_of_sum, {"x": x, "mask": mask}, actual)
    assert (found.verdict, found.comparison.unjudged) == ("rounding", 64)
    assert "Not judged: 64" in repr(found)
    for broken in (1e4, 0.5):
        actual[2] = broken
        with pytest.raises(AssertionError, match="64 elements could not be judged"):
            nt.assert_accurate(actual, masked_softmax_of_sum, {"x": x, "mask": mask})
    for broken in (np.inf, np.nan):
        actual[2] = broken
        assert investigate(masked_softmax_of_sum, {"x": x, "mask": mask}, actual).verdict == "wrong"


def test_a_known_rounding_can_be_allowed(tmp_path):
    inputs = {"x": SLIM.astype(BF16), "weight": SLIM[0].astype(BF16)}
    actual = rms_norm_rounded_before_its_weight(**inputs)
    assert "allow=['narrow_intermediate']" in investigate("rms_norm", inputs, actual).fix
    nt.Case("rms_norm", inputs, actual, allow=["narrow_intermediate"]).save(tmp_path / "case")
    case = nt.Case.load(tmp_path / "case")
    found = nt.investigate(case)
    assert (found.verdict, found.allowed) == ("rounding", ("narrow_intermediate",))
    assert "allowed narrow_intermediate" in found.detail
    assert nt.check(case).passed
    nt.assert_accurate(actual, "rms_norm", inputs, allow=case.allow, seconds=30)


@pytest.mark.parametrize("damage", ["scale", "tile", "noise"])
def test_allowing_a_cause_does_not_widen_the_budget(damage):
    inputs = {"x": A.astype(BF16), "weight": A[0].astype(BF16)}
    actual = F32(rms_norm_rounded_before_its_weight(**inputs))
    if damage == "tile":
        actual[-8:, -8:] = 0
    else:
        actual *= 1.008 if damage == "scale" else np.random.default_rng(1).normal(1, 4e-3, A.shape)
    case = nt.Case("rms_norm", inputs, actual.astype(BF16), allow=["narrow_intermediate"])
    found = nt.investigate(case)
    assert found.verdict == ("imprecise" if damage == "noise" else "wrong")
    assert "pass allow=" not in found.fix


def test_allowing_a_cause_of_the_values_does_not_excuse_the_indices():
    x = A[:64]
    values, indices = HALF[:64].max(1), x.argmax(1)
    options = {"axis": 1, "allow": "narrow_intermediate"}
    assert investigate("max", {"x": x}, values, indices=indices, **options).verdict == "rounding"
    found = investigate("max", {"x": x}, values, indices=indices + 1, **options)
    assert (found.verdict, found.cause) == ("wrong", "wrong_layout")


def test_a_formula_keeps_its_own_allow_and_seconds():
    @nt.op
    def with_own_names(m, x, *, allow=1.0, seconds=1.0):
        return x * allow + seconds

    nt.assert_accurate(A * 2 + 3, with_own_names, {"x": A}, allow=2.0, seconds=3.0)
    with pytest.raises(nt.InputError, match="Did you mean 'narrow_intermediate'"):
        nt.Case("exp", {"x": A}, allow=["narow_intermediate"])


@pytest.mark.parametrize("op", ["sum", "max", "mean"])
def test_one_wrong_element_proves_no_cause(op):
    actual = getattr(A, op)(1)
    actual[7] += 1
    found = investigate(op, {"x": A}, actual, axis=1)
    assert (found.cause, found.support) == ("unexplained", None)


def test_the_type_of_the_output_is_not_offered_as_evidence():
    x = A.astype(BF16)
    noisy = F32(x).sum(1) + np.random.default_rng(1).normal(0, 0.3, 256)
    assert (
        "bfloat16 numbers" not in investigate("sum", {"x": x}, noisy.astype(BF16), axis=1).evidence
    )


@pytest.mark.parametrize("divisor", [3, 7, 11])
def test_a_reciprocal_is_not_taken_for_a_rounding_mode(divisor):
    found = investigate("div", {"x": abs(A), "y": F32(divisor)}, abs(A) * F32(1 / divisor))
    assert found.cause == "approximate_function"


def test_a_right_fix_does_not_read_as_a_failure():
    # Each row all but cancels, so a float32 sum in any order is many of the total's ULPs off.
    x = np.concatenate([A[:32], -A[:32, ::-1] * F32(1.0001)], 1)
    found = investigate("sum", {"x": x}, through(F16, x).sum(1), axis=1)
    assert found.cause == "narrow_intermediate"
    assert found.max_ulp_after_fix > 100
    assert "within the budget" in found.fix
    assert "ULP" not in found.fix


@pytest.mark.parametrize("op", ["cast", "matmul", "softmax", "cast of a dump"])
def test_a_view_with_gaps_read_as_contiguous(op):
    view, misread = A[:, :192], A.ravel()[: 256 * 192].reshape(256, 192)
    if op == "matmul":
        found = investigate(op, {"a": view, "b": A[:192]}, misread @ A[:192])
    elif op == "softmax":
        found = investigate(op, {"x": view}, np.exp(misread) / np.exp(misread).sum(1)[:, None])
    else:
        found = investigate("cast", {"x": view if op == "cast" else view.copy()}, F16(misread))
    assert found.cause == "wrong_layout"
    assert "contiguous" in found.detail


@pytest.mark.parametrize("suffix", ["html", "md", "json"])
def test_a_report_without_values_gives_no_significand_away(suffix, tmp_path):
    x = np.full((8, 64), 1.2345678, F32)
    actual = x.copy()
    actual[5:, 48:] = 0
    found = investigate("cast", {"x": x}, actual, expected=actual)
    significand = re.compile(r"10,?356,?30|1\.04e\+07|970,?90|9\.71e\+05")
    for values in (True, False):
        found.save(tmp_path / f"report.{suffix}", values=values)
        text = (tmp_path / f"report.{suffix}").read_text()
        assert bool(significand.search(text)) == values
        assert "indices 5 to 7 on axis 0 and indices 48 to 63 on axis 1" in text
    if suffix == "json":
        assert json.loads(text)["comparison"]["max_ulp"] == 2**24
    else:
        assert "8.39e+06 to 1.68e+07" in text


QUOTING = {  # faults whose sentences hold a value of the tensors
    "runner_up": ("max", np.sort(A[:16])[:, -2]),
    "bad_identity": ("max", np.maximum(A[:16].max(1), F32(2.8125))),
    "unwritten_output": ("cast", np.where(np.arange(256) < 192, A[:16], F32(77.125))),
}


@pytest.mark.parametrize("cause", QUOTING)
def test_the_marks_around_a_value_reach_no_reader(cause, tmp_path):
    op, actual = QUOTING[cause]
    params = {"axis": 1} if op == "max" else {}
    case = nt.Case(op, {"x": A[:16]}, actual, expected=actual, tolerance="torch", **params)
    found = nt.investigate(case)
    assert found.cause == cause
    texts = [repr(found), found._repr_html_(), json.dumps(found.to_dict(), ensure_ascii=False)]
    texts += [repr(nt.sweep([case])), repr(nt.bisect(case, calls=5))]
    for suffix, values in itertools.product(["html", "md", "json"], [True, False]):
        found.save(path := tmp_path / f"report.{suffix}", values=values)
        texts.append(path.read_text("utf-8"))
        assert ("a value left out" in texts[-1]) != values
    assert not re.search(r"[\ufdd0\ufdd1]|\\ufdd[01]", "".join(texts))


def test_an_unwritten_tile_is_found_beside_tf32_under_a_relu():
    rng = np.random.default_rng(0)
    x, w, bias = (rng.standard_normal(s, np.float32) for s in ((40, 200), (200, 48), 48))

    def layer(x, w, bias):
        return np.maximum(x @ w + bias, 0)

    actual = layer(*((a.view(np.int32) & -8192).view(np.float32) for a in (x, w)), bias)
    actual[:, 32:] = 0
    found = nt.investigate(nt.Case(layer, {"x": x, "w": w, "bias": bias}, actual))
    assert found.causes == ("unwritten_output", "narrow_intermediate")


def test_a_truncating_store_blames_the_last_step():
    x = np.random.default_rng(1).standard_normal((16, 100)).astype(np.float16)

    def centred(x):
        wide = x.astype(np.float32)
        return (wide - wide.mean(-1, keepdims=True)).astype(x.dtype)

    truncated = (centred(x.astype(np.float32)).view(np.int32) & -8192).view(np.float32)
    found = nt.investigate(nt.Case(centred, {"x": x}, truncated.astype(np.float16)))
    assert (found.cause, found.step.text) == (
        "rounding_mode",
        "wide - wide.mean(-1, keepdims=True)",
    )
