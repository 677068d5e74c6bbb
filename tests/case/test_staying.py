"""A case keeps its op when it is varied, and its tensors once it has failed."""

import pickle

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import numtoolkit as nt
from numtoolkit._case import owning

torch = pytest.importorskip("torch")

X = np.random.default_rng(0).standard_normal((4, 8), np.float32)


def varied(case, actual):
    return nt.Case(case.op, case.inputs, actual, **case.params)


@pytest.mark.parametrize("make", [np.array, jnp.array, torch.tensor])
@pytest.mark.parametrize("name", ["tanh", "attention", "no_such_op"])
def test_a_varied_case_keeps_its_function(make, name, tmp_path):
    def function(x, mask, factor):
        return x * factor

    function.__name__ = name
    case = nt.Case(function, {"x": make(X), "mask": None}, 2 * X, factor=2)
    case.save(tmp_path / "case.safetensors")
    for one in (case, nt.Case.load(tmp_path / "case.safetensors")):
        assert one.op == name
        assert nt.check(varied(one, 2 * X)).passed
        assert not nt.check(varied(one, np.tanh(X))).passed
    nt.assert_accurate(3 * X[0], case.op, {"x": X[0]}, factor=3)
    assert type(pickle.loads(pickle.dumps(case.op))) is str


def test_a_gradient_keeps_its_function():
    def tanh(x):
        return 3 * x

    forward, inputs = nt.Case(tanh, {"x": torch.tensor(X)}), {"x": X, "grad_output": X}
    case = nt.Case(nt.backward(forward.op), inputs, {"x": 3 * X})
    assert nt.check(varied(case, {"x": 3 * X})).passed
    assert not nt.check(varied(case, {"x": 2 * X})).passed


def test_a_formula_outlives_another_of_its_name():
    def define(factor):
        @nt.op
        def staying_scaled(m, x):
            return factor * x

        return staying_scaled

    case = nt.Case(define(2), {"x": X})
    define(3)
    assert nt.check(varied(case, 2 * X)).passed


@pytest.mark.parametrize("make", [np.array, torch.tensor])
@pytest.mark.parametrize("is_function", [False, True])
def test_a_failing_finding_owns_its_tensors(make, is_function, tmp_path):
    x, w, out = make(X), make(X), make(2 * X @ X.T)
    op, inputs = (lambda a: a @ w.T, {"a": x}) if is_function else ("matmul", {"a": x, "b": w.T})
    with pytest.raises(AssertionError) as failure:
        nt.assert_accurate(out, op, inputs)
    found = vars(failure.value)["_numtoolkit_finding"]
    for tensor in (x, w, out):
        tensor[...] = 0
    found.case.save(tmp_path / "case.safetensors")
    loaded = nt.Case.load(tmp_path / "case.safetensors")
    assert np.array_equal(loaded.actual, 2 * X @ X.T)
    assert np.allclose(nt.reference(loaded), X @ X.T, atol=1e-5)
    assert abs(found.comparison.ulps).max() == found.comparison.max_ulp


def test_a_passing_case_goes_on_reading_its_buffers():
    out = np.tanh(X)
    case = nt.Case("tanh", {"x": X}, out)
    assert nt.investigate(case).verdict == "rounding"
    out[...] = 0
    assert nt.investigate(case).verdict == "wrong"


def test_a_finding_too_large_to_copy_refuses_once_it_has_changed(monkeypatch, tmp_path):
    monkeypatch.setattr(owning, "MOST_COPIED", 0)
    out = 2 * np.tanh(X)
    found, check = (judge(nt.Case("tanh", {"x": X}, out)) for judge in (nt.investigate, nt.check))
    found.case.save(tmp_path / "case.safetensors")
    out[0, :2] = out[0, 1::-1].copy()
    for use in (
        lambda: found.case.save(tmp_path / "case.safetensors"),
        lambda: check.case.save(tmp_path / "case.safetensors"),
        lambda: found.save(tmp_path / "report.html"),
        lambda: pickle.dumps(found.case),
        lambda: nt.bisect(found.case),
        lambda: nt.plots.heatmap(found),
        found.explore,
    ):
        with pytest.raises(nt.InputError, match="have changed since it failed"):
            use()


@pytest.mark.parametrize("make", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8, bool])
def test_copies_and_checksums_on_the_host_and_the_device(make, dtype):
    x = np.arange(6).reshape(2, 3).astype(dtype)
    tensors = [make(x), owning._copied(make(x)), make(x[::-1].copy())]
    own, of_copy, of_other = owning._checksums(tensors)
    assert own == of_copy != of_other
