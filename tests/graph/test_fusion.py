"""A function that is fused into one formula still computes what NumPy gets by calling it."""

import inspect

import numpy as np
import pytest
from support.as_functions import FUNCTIONS

import numtoolkit as nt
from numtoolkit._case.plan import fused_plan
from numtoolkit._measure.check import check_case


def fused(function, inputs):
    truth = function(**inputs)
    case = nt.Case(function, inputs, truth if truth.dtype.kind == "i" else truth.astype("float32"))
    (output,) = case._program.outputs
    plan = fused_plan(case._problem, output)
    return plan and check_case(case._with_plans({output: plan})).comparison


@pytest.mark.parametrize("op", FUNCTIONS)
def test_fusing_keeps_the_values_at_any_shape(op):
    rng = np.random.default_rng(list(op.encode()))
    for _ in range(4):
        shape = (*rng.integers(1, 4, rng.integers(1, 3)), rng.integers(2, 40))
        shapes = {"weight": shape[-1:], "bias": shape[-1:], "b": (shape[-1], 3)}
        inputs = {
            name: rng.normal(size=shapes.get(name, shape)).astype(np.float32)
            for name in inspect.signature(FUNCTIONS[op]).parameters
        }
        assert fused(FUNCTIONS[op], inputs).correctly_rounded == 1, shape


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x - x.sum(0) - x.sum(1, keepdims=True), id="two kinds of row"),
        pytest.param(lambda x: x + x.T, id="one tensor in two places"),
        pytest.param(lambda x: x.sum(1) + x, id="a row's sum along the row"),
        pytest.param(lambda x: x.cumsum(1), id="a scan"),
    ],
)
def test_what_takes_more_than_one_shape_is_not_fused(function):
    assert fused(function, {"x": np.arange(9, dtype=np.float32).reshape(3, 3)}) is None
