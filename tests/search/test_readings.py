"""An op shows the same cause whether it is named, or written as a function."""

import numpy as np
import pytest
from support import planted
from support.as_functions import FUNCTIONS

import numtoolkit as nt

X = np.random.default_rng(0).normal(size=(24, 300)).astype(np.float16)
WEIGHT, BIAS = np.random.default_rng(1).normal(size=(2, 300)).astype(np.float16)
INPUTS = {"x": X, "weight": WEIGHT, "bias": BIAS}


@pytest.mark.parametrize(
    ("fault", "op"),
    [
        ("narrow_sum", "var"),
        ("rough_exp", "softmax"),
        ("textbook", "var"),
        ("lane", "log_softmax"),
        ("no_maximum", "softmax"),
        ("skips_nan", "argmax"),
        ("offset", "norm2"),
    ],
)
def test_a_function_is_given_the_cause_that_was_planted_and_not_an_imitation(fault, op):
    kernel, inputs = planted.draw(op, fault, 101)
    case = nt.Case(FUNCTIONS[op], inputs, kernel(op, **inputs))
    found = nt.investigate(case, seconds=120)
    assert found.cause in planted.FAULTS[fault][1]
    assert found.case is case


def normalised(x):
    centred = x.astype(np.float32) - x.astype(np.float32).mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + np.float32(1e-5))


def without_bias(x, weight, bias):
    return (normalised(x) * weight).astype(np.float16)


def bias_first(x, weight, bias):
    return ((normalised(x) + bias) * weight).astype(np.float16)


@pytest.mark.parametrize("op", ["layer_norm", FUNCTIONS["layer_norm"]], ids=["named", "function"])
def test_steps_in_another_order_are_named_however_the_op_is_written(op):
    found = nt.investigate(nt.Case(op, INPUTS, bias_first(**INPUTS)), seconds=120)
    assert (found.cause, found.support) == ("wrong_step", "replayed")
    assert "bias" in str(found.step)


def test_an_op_that_lacks_a_step_is_bisected_to_a_case_that_still_shows_it():
    small = nt.bisect(nt.Case("layer_norm", INPUTS), without_bias)
    assert small.case.inputs["x"].size <= 3
    assert small.cause == nt.investigate(small.case, seconds=120).cause == "missing_step"


def test_a_function_gets_the_order_of_its_sum_and_its_line():
    kernel, inputs = planted.draw("sum", "narrow_sum", 101)
    actual = kernel("sum", **inputs)
    named = nt.investigate(nt.Case("sum", inputs, actual, axis=-1))
    written = nt.investigate(nt.Case(FUNCTIONS["sum"], inputs, actual))
    assert (written.cause, written.replay) == ("narrow_accumulator", 1)
    assert written.detail == f"{named.detail} ({written.step})"
    assert "sum(-1)" in str(written.step)


def test_an_output_of_nothing_but_nan_is_wrong_in_both():
    blank = np.full(X.shape, np.nan, np.float16)
    named, written = (
        nt.investigate(nt.Case(op, {"x": X}, blank)) for op in ("softmax", FUNCTIONS["softmax"])
    )
    assert (written.verdict, written.cause) == (named.verdict, named.cause)
    assert named.verdict == "wrong"


def test_a_cause_that_only_a_replay_names_in_a_function_can_be_allowed_and_bisected():
    kernel, inputs = planted.draw("var", "narrow_sum", 101)
    actual, function = kernel("var", **inputs), FUNCTIONS["var"]
    nt.assert_accurate(actual, function, inputs, allow=["narrow_accumulator"])
    small = nt.bisect(nt.Case(function, inputs, actual), lambda x: kernel("var", x=x), calls=40)
    assert small.case.inputs["x"].size < inputs["x"].shape[1]
    assert nt.investigate(small.case, seconds=120).cause == "narrow_accumulator"

    actual[3] *= 2
    with pytest.raises(AssertionError, match="wrong"):
        nt.assert_accurate(actual, function, inputs, allow=["narrow_accumulator"])


@pytest.mark.parametrize(
    "mean",
    [lambda x: x.mean(-1, keepdims=True), lambda x: x.sum(-1, keepdims=True) * np.float32(1 / 48)],
    ids=["alone", "tied with a factor of zero"],
)
def test_a_term_that_is_left_out_is_not_called_a_sum_that_lost_every_element(mean):
    def kernel(x, weight, bias):
        x = x.astype(np.float32)
        return (x - x.max(-1, keepdims=True)) * weight + bias

    def function(x, weight, bias):
        return kernel(x, weight, bias) - mean(x.astype(np.float32))

    inputs = {name: x[..., :48].astype(np.float32) for name, x in INPUTS.items()}
    assert nt.investigate(nt.Case(function, inputs, kernel(**inputs))).cause == "missing_step"
