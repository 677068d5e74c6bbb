"""A function that is put in normal form still computes what NumPy gets by calling it."""

import inspect

import numpy as np
import pytest
from support.as_functions import FUNCTIONS

import numtoolkit as nt


def compared(function, inputs):
    truth = function(**inputs)
    actual = truth if truth.dtype.kind == "i" else truth.astype("float32")
    return nt.check(nt.Case(function, inputs, actual)).comparison


@pytest.mark.parametrize("op", FUNCTIONS)
def test_the_normal_form_keeps_the_values_at_any_shape(op):
    rng = np.random.default_rng(list(op.encode()))
    for _ in range(4):
        shape = (*rng.integers(1, 4, rng.integers(1, 3)), rng.integers(2, 40))
        shapes = {"weight": shape[-1:], "bias": shape[-1:], "b": (shape[-1], 3)}
        inputs = {
            name: rng.normal(size=shapes.get(name, shape)).astype(np.float32)
            for name in inspect.signature(FUNCTIONS[op]).parameters
        }
        errors = compared(FUNCTIONS[op], inputs)
        assert errors._problem.rows is not None
        assert errors.correctly_rounded == 1, shape


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x - x.sum(0) - x.sum(1, keepdims=True), id="two kinds of row"),
        pytest.param(lambda x: x.sum(1) + x, id="a row's sum along the row"),
        pytest.param(lambda x: x.cumsum(1), id="a scan"),
    ],
)
def test_what_takes_more_than_one_kind_of_row_has_none(function):
    errors = compared(function, {"x": np.arange(9, dtype=np.float32).reshape(3, 3)})
    assert (errors._problem.rows, errors.correctly_rounded) == (None, 1)
