"""An op of the user's own gets a reference, a budget and a kernel from its formula."""

import math

import numpy as np
import pytest

import numtoolkit as nt

RNG = np.random.default_rng(0)
LOGITS = RNG.standard_normal((6, 3000)).astype(np.float32)
LABELS = np.array([0, 7, 257, 2049, 2999, 1234])


@nt.op(per_row="label")
def loss_gradient(m, logits, label, *, scale=1.0):
    weights = m.exp(logits - m.max(logits))
    return (weights / m.sum(weights) - (m.position() == label)) * scale


def loss_gradient_in(dtype, scale=1.0):
    weights = np.exp(LOGITS.astype(dtype) - LOGITS.max(1, keepdims=True))
    gradient = weights / weights.sum(1, keepdims=True)
    gradient[np.arange(6), LABELS] -= 1
    return gradient * dtype(scale)


def test_the_formula_gives_reference_budget_and_kernel():
    inputs = {"logits": LOGITS, "label": LABELS}
    case = nt.Case(loss_gradient, inputs, scale=0.5)
    np.testing.assert_allclose(nt.reference(case), loss_gradient_in(np.float64, 0.5), 1e-13)
    assert nt.check(case).passed
    assert nt.check(nt.Case("loss_gradient", inputs, loss_gradient_in(np.float32))).passed
    assert not nt.check(nt.Case("loss_gradient", inputs, loss_gradient_in(np.float32, 2))).passed


def test_a_label_is_exact_however_narrow_the_arithmetic():
    inputs = {"logits": LOGITS, "label": LABELS}
    output = nt.run(nt.Case(loss_gradient, inputs), steps="bfloat16")
    assert output.argmin(1).tolist() == LABELS.tolist()
    spoilt = loss_gradient_in(np.float32)
    spoilt[np.arange(6), LABELS] = -0.9
    assert nt.check(nt.Case(loss_gradient, inputs, spoilt)).outside == 6


def test_inputs_along_the_axis_and_optional_ones():
    @nt.op(axis=0, along_axis="weight")
    def weighted_total(m, x, weight, offset=None):
        return m.sum(x * weight if offset is None else x * weight + offset)

    x, weight = LOGITS[:, :4], LOGITS[:, 5]
    right = weight.astype(np.float64) @ x
    for extra, added in [({}, 0), ({"offset": np.ones_like(x)}, 6)]:
        case = nt.Case(weighted_total, {"x": x, "weight": weight} | extra)
        np.testing.assert_allclose(nt.reference(case), right + added, 1e-13)
        assert nt.check(case).passed


def test_a_fused_matrix_product():
    @nt.op
    def linear_relu(m, a, b, bias):
        return m.maximum(a @ b + bias, 0)

    a, b, bias = LOGITS[:, :50], LOGITS[:4, 50:100].T, LOGITS[0, :4]
    case = nt.Case(linear_relu, {"a": a, "b": b, "bias": bias})
    np.testing.assert_allclose(nt.reference(case), (a.astype(float) @ b + bias).clip(0), 1e-13)
    assert nt.check(case).passed
    assert nt.check(nt.Case(linear_relu, case.inputs, (a @ b + bias).clip(0))).passed


def defined(formula):
    def trial(m, x):
        return formula(m, x)

    return nt.op(trial)


@pytest.mark.parametrize(
    ("formula", "right"),
    [
        (lambda m, x: np.float32(2) * -x + 1, lambda x: 1 - 2 * x),
        (lambda m, x: x**3 - abs(x) ** -0.5 + x**-2, lambda x: x**3 - abs(x) ** -0.5 + x**-2),
        (lambda m, x: m.where(x >= 0.5, x, 0.1 * x), lambda x: np.where(x >= 0.5, x, 0.1 * x)),
        (lambda m, x: m.where(x != x, 9, x), lambda x: np.nan_to_num(x, nan=9)),
        (lambda m, x: m.sum(x == x) / m.count(), lambda x: 0.75),
        (lambda m, x: m.max(x, skip_nan=True), np.nanmax),
    ],
)
def test_operators_mean_what_they_do_in_numpy(formula, right):
    x = np.array([-2, 0.5, 3, np.nan], np.float32)
    case = nt.Case(defined(formula), {"x": x})
    np.testing.assert_allclose(nt.reference(case), right(x.astype(np.float64)), 1e-15)
    assert nt.check(case).passed


@pytest.mark.parametrize(
    ("formula", "named"),
    [
        (lambda m, x: m.gamma(x), "m.gamma"),
        (lambda m, x: m.sin(x, x), "m.sin with 2"),
        (lambda m, x: np.exp(x), "numpy.exp"),
        (lambda m, x: np.sum(x), "numpy.sum"),
        (lambda m, x: math.exp(x), "math module"),
        (lambda m, x: x.sum(), ".sum"),
        (lambda m, x: x[0], "indexing"),
        (lambda m, x: x if x > 0 else -x, "m.where"),
        (lambda m, x: ~x, "x == 0"),
        (lambda m, x: x * np.ones(3), "ndarray"),
        (lambda m, x: m.sum(x, axis=1), "axis"),
        (lambda m, x: m.sum(m.sum(x)), "nothing left to reduce"),
        (lambda x, y: x + y, "first argument as a tensor"),
    ],
)
def test_what_is_unsupported_is_named_beside_the_steps_that_exist(formula, named):
    with pytest.raises(nt.InputError, match=r"sum, mean, prod.*where") as refusal:
        defined(formula)
    assert named in str(refusal.value)


@pytest.mark.parametrize("formula", [lambda m, x: None, lambda m, x: (x, x), lambda m, x: 1.0])
def test_an_op_returns_one_value(formula):
    with pytest.raises(nt.InputError, match="one value computed from its inputs"):
        defined(formula)


def test_signatures_that_cannot_work():
    def softmax(m, x): ...
    def reserved(m, x, axis=0): ...
    def open_ended(m, *tensors): ...
    def no_input(x): ...
    def no_default(m, x, *, scale): ...

    for function, message in [
        (softmax, "another name"),
        (reserved, "'axis'"),
        (open_ended, "Name each input"),
        (no_input, r"no_input\(m, x\)"),
        (no_default, "'scale'"),
        (lambda m, x: x, "made with def"),
    ]:
        with pytest.raises(nt.InputError, match=message):
            nt.op(function)


def test_a_role_must_name_an_input():
    def shifted(m, x, shift): ...

    with pytest.raises(nt.InputError, match="Did you mean 'shift'"):
        nt.op(per_row="shifts")(shifted)


def test_defining_a_name_again_leaves_earlier_cases_alone():
    x = {"x": np.array([3.0])}
    earlier = nt.Case(defined(lambda m, x: x + 1), x)
    defined(lambda m, x: x + 2)
    assert (nt.reference(earlier), nt.reference(nt.Case("trial", x))) == (4, 5)
    assert nt.check(earlier).case.actual == 4


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_length_that_is_also_a_divisor_masks_exactly(dtype):
    @nt.op(per_row="length")
    def masked_mean(m, x, length):
        return m.sum(m.where(m.position() < length, x, 0)) / length

    length = np.array([3, 50, 7, 100, 12, 999], dtype)
    for extra, passes in ((0, True), (1, False)):
        totals = np.where(np.arange(3000) < length[:, None] + extra, LOGITS, 0).sum(1)
        case = nt.Case(masked_mean, {"x": LOGITS, "length": length}, np.float32(totals / length))
        assert nt.check(case).passed == passes


def test_an_elementwise_formula_of_integers_is_exact():
    @nt.op
    def polynomial(m, x):
        return x * x + x - 3

    x = np.int64([2**30 + 1, -(2**29) - 7, 5])
    assert np.array_equal(nt.run(nt.Case(polynomial, {"x": x})), x * x + x - 3)
    assert nt.check(nt.Case(polynomial, {"x": x}, x * x + x - 3)).passed
    assert not nt.check(nt.Case(polynomial, {"x": x}, x * x + x - [2, 3, 3])).passed


def test_a_kernel_is_told_every_axis_where_the_case_says_none():
    x, seen = np.zeros((2, 2), np.float32), []

    def kernel(x, axis):
        seen.append(axis)
        return x + 0.25

    assert nt.investigate(nt.Case("softmax", {"x": x}, axis=None), kernel).verdict == "rounding"
    assert seen[0] == (0, 1)


def test_a_parameter_named_as_a_selections_takes_the_ops_own_values():
    @nt.op
    def rank_of_first(m, x, *, ties="average"):
        return m.sum(x < 2) + (m.sum(x == 2) / 2 if ties == "average" else 0)

    x = {"x": np.float32([2, 1, 2])}
    assert nt.reference(nt.Case(rank_of_first, x, ties="average")) == 2
    assert nt.reference(nt.Case(rank_of_first, x, ties="lowest")) == 1
