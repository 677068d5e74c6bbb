"""What every importer uses to follow its library's types, against NumPy's own arithmetic."""

import numpy as np
import pytest

from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._floats.formats import format_of
from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import apply, constant
from numtoolkit._graph.structure import wrapped_to

INTEGERS = [np.int8, np.uint8, np.int16, np.int32, np.uint32]
STEPS = {"mul": np.multiply, "sub": np.subtract, "xor": np.bitwise_xor}


def value(node):
    return Evaluator({})(node).value


def draw(dtype, seed):
    ends = np.iinfo(dtype)
    drawn = np.random.default_rng(seed).integers(ends.min, ends.max, 200)
    return np.array([ends.min, ends.max, *drawn], dtype)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("step", STEPS)
def test_integers_wrap(step, dtype):
    a, b = draw(dtype, 0), draw(dtype, 1)
    found = wrapped_to(apply(step, constant(a), constant(b)), format_of(dtype))
    np.testing.assert_array_equal(value(found), STEPS[step](a, b))


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("exponent", [2, 3, 4, 13])
def test_powers_wrap(exponent, dtype):
    a = draw(dtype, 0)
    found = wrapped_to(composites.power(constant(a), exponent), format_of(dtype))
    np.testing.assert_array_equal(value(found), a**exponent)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8, np.uint8, np.int64, bool])
@pytest.mark.parametrize("number", [np.int64(2049), np.int64(-3), np.float64(0.1)], ids=str)
def test_rounding_to_a_type(number, dtype):
    for operand in (number.item(), constant(np.array([number]))):
        assert value(composites.rounded(operand, format_of(dtype))) == number.astype(dtype)


@pytest.mark.parametrize(("descending", "order"), [(True, [3, 1, 2, 0]), (False, [3, 0, 2, 1])])
def test_nan_ranks_ahead_of_infinity(descending, order):
    keys = composites.nan_first(constant(np.array([-np.inf, np.inf, 1, np.nan])), descending)
    assert value(build.argsort(keys, 0)).tolist() == order
