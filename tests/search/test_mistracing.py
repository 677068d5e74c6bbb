"""A kernel is not blamed where the function itself is far from the truth traced from it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import numtoolkit as nt
from numtoolkit._search import causes

X = np.random.default_rng(0).standard_normal((8, 16), np.float32)
LIBRARIES = pytest.mark.parametrize("make", [np.array, jnp.array, torch.tensor])


def is_traced(x):
    is_real = isinstance(x, np.ndarray | jax.Array) or type(x) is torch.Tensor
    return not is_real or isinstance(x, jax.core.Tracer)


def two_faced(x):
    return x * (2 if is_traced(x) else 3)


@LIBRARIES
def test_the_kernel_is_not_blamed_for_the_trace(make, tmp_path):
    found = nt.investigate(nt.Case(two_faced, {"x": make(X)}, 3 * X, tolerance="numpy"))
    assert (found.verdict, found.cause) == ("inconclusive", None)
    found.save(tmp_path / "report.html")
    assert "own result is far" in (tmp_path / "report.html").read_text()
    with pytest.raises(AssertionError, match="inconclusive"):
        nt.assert_accurate(3 * X, two_faced, {"x": make(X)})


def test_a_gradient_is_run_too():
    inputs = {"x": torch.tensor(X), "grad_output": torch.tensor(X)}
    found = nt.investigate(nt.Case(nt.backward(two_faced), inputs, {"x": 3 * X}))
    assert found.verdict == "inconclusive"


@LIBRARIES
def test_a_fault_in_a_truly_traced_output_is_still_named(make):
    case = nt.Case(lambda x: (two_faced(x), x * x), {"x": make(X)}, (3 * X, 2 * X * X))
    found = nt.investigate(case)
    assert (found.causes, found.output) == (("wrong_scale",), "1")


@pytest.mark.parametrize("function", [lambda x: x.cumsum(-1), lambda x: x.T.copy().sum(0)])
def test_a_reference_that_only_rounds_badly_excuses_nothing(function):
    x = np.random.default_rng(0).random((4, 6000)).astype(np.float16)
    truth = function(np.float64(x))
    assert abs(function(x) / truth - 1).max() > 0.2
    assert nt.investigate(nt.Case(function, {"x": x}, np.float16(2 * truth))).verdict == "wrong"


def test_the_finding_stands_if_the_function_cannot_be_run(monkeypatch, tmp_path):
    def fragile(x):
        assert is_traced(x)
        return 2 * x

    assert nt.investigate(nt.Case(fragile, {"x": X}, 3 * X)).cause == "wrong_scale"
    nt.Case(two_faced, {"x": X}, 3 * X).save(tmp_path / "case.safetensors")
    assert nt.investigate(nt.Case.load(tmp_path / "case.safetensors")).cause == "wrong_scale"
    monkeypatch.setattr(causes, "_MOST_RUN", X.size)
    assert nt.investigate(nt.Case(two_faced, {"x": X}, 3 * X)).cause == "wrong_scale"


@pytest.mark.parametrize("is_closed_over", [False, True])
def test_the_run_leaves_tensors_and_modules_alone(is_closed_over):
    cache = torch.zeros(2, 8, 16)

    class Stateful(torch.nn.BatchNorm1d):
        def forward(self, x):
            cache[0].copy_(x.mul_(2))
            return two_faced(super().forward(cache.sum(0)))

    module, x = Stateful(16), torch.tensor(X)
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    function = (lambda x: module(x)) if is_closed_over else module
    assert nt.investigate(nt.Case(function, {"x": x}, X * 0)).verdict == "inconclusive"
    assert np.array_equal(x, X)
    assert not cache.any()
    assert all(torch.equal(before[name], t) for name, t in module.state_dict().items())
