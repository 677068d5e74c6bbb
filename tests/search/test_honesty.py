"""A finding claims no more than its data show."""

import json

import numpy as np
import pytest
from support.planted import BF16, F16, F32, Kernel

import numtoolkit as nt

X = F32(np.random.default_rng(0).normal(size=(12, 256)))
SOFTMAX = Kernel()("softmax", x=X)


def investigate(actual, **options):
    return nt.investigate(nt.Case("softmax", {"x": X}, F32(actual)), **options)


@pytest.mark.parametrize(("noise", "verdict"), [(3e-5, "imprecise"), (3e-2, "wrong")])
def test_noise_is_unexplained_and_judged_by_size(noise, verdict):
    found = investigate(SOFTMAX * np.random.default_rng(1).normal(1, noise, X.shape))
    assert (found.verdict, found.cause, found.support) == (verdict, "unexplained", None)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_wrong_factor_in_each_row_is_not_blamed_on_a_narrow_type(dtype):
    x = X[:, :64].astype(dtype)
    scaled = Kernel()("softmax", x=F32(x)) * np.random.default_rng(2).uniform(1.1, 1.4, (12, 1))
    assert nt.investigate(nt.Case("softmax", {"x": x}, scaled.astype(dtype))).cause == "unexplained"


@pytest.mark.parametrize(
    ("where", "said"),
    [
        (np.s_[7, 100], "index (7, 100)"),
        (np.s_[3], "index 3 on axis 0"),
        (np.s_[:, 5::32], "5 modulo 32"),
        (np.s_[:, 200:], "200 to 255 on axis 1"),
    ],
)
def test_an_unexplained_error_is_located(where, said):
    actual = SOFTMAX.copy()
    actual[where] *= np.random.default_rng(3).uniform(1.5, 3, actual[where].shape)
    found = investigate(actual)
    assert found.cause == "unexplained"
    assert said in " ".join(found.observations)
    assert ("too high" in " ".join(found.observations)) == (actual[where].size > 1)


def test_a_tie_is_listed_and_a_live_kernel_settles_it():
    def starts_at_zero(x):
        with np.errstate(all="ignore"):
            weights = np.exp(x - np.maximum(x.max(-1, keepdims=True), 0))
            return weights / weights.sum(-1, keepdims=True)

    case = nt.Case("softmax", {"x": X - 200}, starts_at_zero(X - 200))
    tied = nt.investigate(case)
    assert tied.support == "tied"
    assert {tied.cause, *(other.cause for other in tied.alternatives)} >= {
        "bad_identity",
        "intermediate_overflow",
    }
    settled = nt.investigate(case, starts_at_zero)
    assert (settled.cause, settled.alternatives) == ("bad_identity", ())


def test_a_match_on_one_element_is_not_called_a_replay():
    x = F32([2.5])
    found = nt.investigate(nt.Case("cast", {"x": x}, np.int8([3]), rounding="nearest_even"))
    assert found.support != "replayed"
    assert "chance" in found.evidence


def test_the_search_says_when_its_time_ran_out():
    found = investigate(SOFTMAX * np.random.default_rng(1).normal(1, 1e-3, X.shape), seconds=0)
    assert found.timed_out
    assert found.cause == "unexplained"
    assert "ran out" in repr(found)


@pytest.mark.parametrize("op", ["softmax", "sum", "max", "argmax", "var", "sqrt", "cast", "prod"])
@pytest.mark.parametrize("shape", [(), (1,), (0, 3), (3, 10)])
@pytest.mark.parametrize("fill", [np.nan, np.inf, 0.0, 7.0])
def test_degenerate_inputs_and_outputs_end_in_a_finding(op, shape, fill):
    params = {} if op in ("sqrt", "cast") else {"axis": -1}
    case = nt.Case(op, {"x": np.full(shape, fill, F32)}, **params)
    truth = nt.reference(case)
    wrong = np.full(truth.shape, 99 if op == "argmax" else -3, np.int64 if op == "argmax" else F32)
    found = nt.investigate(nt.Case(op, case.inputs, wrong, tolerance="numpy", **params))
    assert (found.verdict == "rounding") == (truth.size == 0)
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["cause"] == found.cause


def test_an_all_nan_output_is_wrong_but_not_guessed_at():
    found = investigate(np.full_like(X, np.nan))
    assert (found.verdict, found.cause) == ("wrong", "unexplained")


def test_a_bisected_case_keeps_the_cause_of_the_whole():
    x = X.astype(F16)

    def kernel(x):
        return Kernel("narrow_sum", "serial")("mean", x=x)

    small = nt.bisect(nt.Case("mean", {"x": x}, axis=-1), kernel).case
    assert small.inputs["x"].size < 8
    assert nt.investigate(small).cause == "narrow_accumulator"


def test_one_unexplained_factor_in_each_row_is_traced_to_its_sum():
    x = X[:6, :64]
    factors = 1 + F32([[1], [3], [2.1], [1.3], [2.7], [1.6]]) / 1000
    actual = x / np.sqrt(factors * (x * x).mean(1, keepdims=True) + 1e-5)
    found = nt.investigate(nt.Case("rms_norm", {"x": x}, actual))
    assert found.cause == "unexplained"
    assert "the sum of `x**2` were off by 0.1% to 0.3%" in " ".join(found.observations)


def test_negative_integers_are_not_taken_for_matching_nans():
    x = np.int64([-5, -70, -900, 4, 60])
    assert nt.investigate(nt.Case("cast", {"x": x}, x - [1, 7, 3, 0, 0])).cause == "unexplained"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("op", ["sum", "max", "argmax", "softmax", "cast", "div", "matmul"])
def test_noise_in_any_type_and_shape_is_never_called_a_replay(op, seed):
    rng = np.random.default_rng([seed, *op.encode()])
    dtype, shape = (F32, BF16, np.int64)[seed], (3, rng.integers(2, 20), 3)

    def draw(*shape):
        return (rng.normal(size=shape) * 30 + 200).astype(dtype)

    inputs, params = {"x": draw(*shape)}, {} if op in ("cast", "div") else {"axis": (1, 2)}
    if op == "sum":
        inputs, params = inputs | {"prior": draw(3)}, params | {"alpha": 3, "beta": 2}
    elif op == "div":
        inputs["y"] = draw(3)
    elif op == "matmul":
        inputs, params = {"a": inputs["x"], "b": draw(3, 4)}, {}
    truth = nt.reference(nt.Case(op, inputs, **params))
    noisy = truth * rng.uniform(1.1, 2, truth.shape) + rng.integers(1, 9, truth.shape)
    actual = noisy.astype(np.int64 if op == "argmax" else dtype)
    found = nt.investigate(nt.Case(op, inputs, actual, **params), seconds=2)
    assert found.verdict != "rounding"
    assert found.support != "replayed"


def test_a_model_in_which_all_values_tie_explains_no_argmax():
    anything = np.random.default_rng(0).integers(16, size=12)
    case = nt.Case(lambda x: x.argmax(1), {"x": X[:, :16].copy()}, anything)
    found = nt.investigate(case)
    assert (found.cause, found.support) == ("runner_up", "fits")
