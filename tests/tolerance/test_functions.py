"""The audit, the review of expected values and two builds, for an op that is a function."""

import ml_dtypes
import numpy as np
import pytest

import numtoolkit as nt

RNG = np.random.default_rng(0)
QKV = {name: RNG.standard_normal((1, 2, 96, 16)).astype(ml_dtypes.bfloat16) for name in "qkv"}
X = RNG.random((8, 512), np.float32)


def flash(q, k, v, diagonal=0):
    """Rounds the weights before the second product, as a fused kernel does."""
    q, k, v = (x.astype(np.float32) for x in (q, k, v))
    scores = np.where(np.tri(96, k=diagonal), q @ k.swapaxes(-1, -2) / 4, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    rounded = weights.astype(ml_dtypes.bfloat16).astype(np.float32)
    return (rounded @ v / weights.sum(-1, keepdims=True)).astype(ml_dtypes.bfloat16)


def audit_of(tolerance, **options):
    case = nt.Case("attention", QKV, flash(**QKV, **options), causal=True, tolerance=tolerance)
    return nt.investigate(case, seconds=0).audit


def test_a_default_tolerance_is_too_tight_for_attention_and_the_suggested_one_is_not():
    audit = audit_of("torch")
    assert (audit.passes, audit.too_tight, audit.lets_through) == (
        False,
        True,
        ("every output 1% too large",),
    )
    assert "It is too tight" in " ".join(audit.summary)
    again = audit_of(audit.suggested)
    assert (again.passes, again.too_tight) == (True, False)
    rtol, atol = audit.suggested
    truth = nt.run(nt.Case("attention", QKV, causal=True)).astype(float)
    assert np.allclose(flash(**QKV).astype(float), truth, rtol, atol)
    assert not audit_of(audit.suggested, diagonal=1).passes


def test_a_loose_tolerance_lets_planted_faults_through():
    assert {"a mask off by one", "an all-zero output"} <= set(audit_of((0, 10)).lets_through)
    assert "an all-zero output" not in audit_of((0.1, 0.1)).lets_through


def moments(x):
    return {"mean": x.mean(1), "square": (x * x).sum(1)}


def test_both_reviews_are_about_the_output_at_fault():
    right = moments(X)
    wrong = right | {"square": right["square"] * np.float32(1.001)}
    found = nt.investigate(nt.Case(moments, {"x": X}, wrong, expected=right, tolerance=(1e-2, 0)))
    assert (found.output, found.expected.closer, found.audit.passes) == ("square", "expected", True)
    assert "TF32 inputs" not in found.audit.lets_through
    assert not nt.investigate(found.case._replace(tolerance=(1e-4, 0))).audit.passes
    assert nt.investigate(found.case._replace(expected={"mean": right["mean"]})).expected is None


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_expected_values_that_are_at_fault_are_named(dtype):
    narrow = X.astype(np.float16).cumsum(1)[:, -1].astype(dtype)
    found = nt.investigate(nt.Case(lambda x: x.sum(1), {"x": X}, X.sum(1), expected=narrow))
    assert (found.verdict, found.expected.closer) == ("rounding", "actual")
    assert "They are the ones at fault" in found.expected.summary


def test_two_builds_are_compared_in_every_output():
    case, before = nt.Case(moments, {"x": X}), moments(X)
    change = nt.compare_builds(case, before, before | {"square": before["square"] * 2})
    assert (change.changed, change.before.cause, change.after.cause) == (8, None, "wrong_scale")
    assert "8 of 16 elements changed, in `square`" in repr(change)
    assert nt.compare_builds(case, before, before).changed == 0
    with pytest.raises(nt.InputError, match=r"Only one of .* 'square'"):
        nt.compare_builds(case, before, before | {"square": None})
