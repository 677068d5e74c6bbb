import numpy as np
import pytest

import numtoolkit as nt

X = np.random.default_rng(0).uniform(0, 1, (4, 500)).astype("f4")


def test_ordinary_rounding_passes():
    assert nt.assert_accurate(X.sum(1), "sum", {"x": X}, axis=1) is None


def test_the_failure_message_is_the_finding():
    short = X[:, :-20].sum(1)
    with pytest.raises(AssertionError) as failure:
        nt.assert_accurate(short, "sum", {"x": X}, axis=1)
    assert str(failure.value) == repr(nt.investigate(nt.Case("sum", {"x": X}, short, axis=1)))
    assert str(failure.value).startswith(("wrong", "imprecise"))


def test_indices_are_judged_too():
    nt.assert_accurate(X.max(1), "max", {"x": X}, axis=1, indices=X.argmax(1))
    with pytest.raises(AssertionError):
        nt.assert_accurate(X.max(1), "max", {"x": X}, axis=1, indices=X.argmin(1))


def test_pytorch_tensors_that_track_gradients():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, dtype=torch.bfloat16, requires_grad=True)
    nt.assert_accurate(x.softmax(-1), "softmax", {"x": x})
    with pytest.raises(AssertionError):
        nt.assert_accurate(x.softmax(0), "softmax", {"x": x})


@pytest.mark.parametrize("actual", [None, X.sum(0)])
def test_a_mistake_in_the_test_is_not_a_verdict(actual):
    with pytest.raises(nt.InputError, match="actual"):
        nt.assert_accurate(actual, "sum", {"x": X}, axis=1)
