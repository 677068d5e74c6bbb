"""A fault in a tail, an edge or a few rows, where the rest of the output is right."""

import numpy as np
import pytest
from support.planted import F16, F32, Kernel, truncate

import numtoolkit as nt

X = F32(np.random.default_rng(0).normal(size=(21, 300)))


def truncating_cast(where):
    actual = F16(X)
    where(actual)[...] = where(truncate(X, F16))
    return nt.Case("cast", {"x": X}, actual)


@pytest.mark.parametrize(
    ("where", "said"),
    [
        (lambda x: x[:, 296:], "indices 296 to 299 on axis 1"),
        (lambda x: x[16:], "indices 16 to 20 on axis 0"),
        (lambda x: x[:, 1::2], "indices 1 to 299 in steps of 2 on axis 1"),
        (lambda x: x.ravel()[5250:], "flat indices 5,25"),
    ],
)
def test_the_cause_is_named_with_its_place(where, said):
    found = nt.investigate(truncating_cast(where))
    assert (found.cause, found.support, found.replay) == ("rounding_mode", "replayed", 1)
    assert f"but only at {said}" in found.detail
    assert "that part alone" in found.evidence


@pytest.mark.parametrize("keepdims", [False, True])
def test_the_place_is_given_in_the_outputs_own_axes(keepdims):
    x = X.T.reshape(300, 1, 21)
    actual = x.sum(0, keepdims=keepdims)
    actual[..., 16:] = x[:256, :, 16:].sum(0)
    found = nt.investigate(nt.Case("sum", {"x": x}, actual, axis=0))
    assert found.cause == "dropped_elements"
    assert found.detail.endswith(f"indices 16 to 20 on axis {1 + keepdims}")


def test_the_edge_tile_of_a_matrix_product():
    a, b = X[:, :72], X[:, 100:172].T
    actual = a @ b
    actual[16:] = a[16:, :64] @ b[:64]
    found = nt.investigate(nt.Case("matmul", {"a": a, "b": b}, actual))
    assert found.cause == "dropped_elements"
    assert "the last 8 of 72" in found.detail


@pytest.mark.parametrize("seed", range(8))
def test_a_few_elements_one_step_off_prove_nothing(seed):
    rng, actual = np.random.default_rng(seed), F16(X)
    start = rng.integers(actual.size - 3)
    actual.view(np.int16).ravel()[start : start + rng.integers(1, 4)] -= 1
    assert nt.investigate(nt.Case("cast", {"x": X}, actual)).cause == "unexplained"


def test_it_is_bisected_and_reported(tmp_path):
    def kernel(x):
        whole = len(x) // 8 * 8
        narrow = Kernel("narrow_steps")("softmax", x=x[whole:]) if len(x) > whole else x[:0]
        return np.concatenate([Kernel()("softmax", x=x)[:whole], narrow])

    case = nt.Case("softmax", {"x": X[:, :40]}, kernel(X[:, :40]))
    nt.investigate(case).save(tmp_path / "report.html")
    assert nt.investigate(nt.Case.load(tmp_path / "report.html")).cause == "narrow_intermediate"
    small = nt.bisect(case, kernel)
    assert (small.cause, small.case.inputs["x"].size <= 4) == ("narrow_intermediate", True)
