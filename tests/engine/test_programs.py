"""Programs of nodes, in tiles, against mpmath and against themselves untiled."""

import mpmath
import numpy as np
import pytest

from numtoolkit._engine.binding import bind
from numtoolkit._engine.evaluation import HOST, Backend, Evaluator
from numtoolkit._engine.plans import Room
from numtoolkit._engine.tensors import load_jax, own_jax_settings
from numtoolkit._floats.formats import FLOAT16, FLOAT32
from numtoolkit._floats.rounding import Store
from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import apply, given
from numtoolkit._interpreters.values import reduced
from numtoolkit._interpreters.variance import Level, Variance
from numtoolkit._measure.check import check_output

SHAPES = {"q": (2, 9, 4), "k": (2, 4, 11), "v": (2, 11, 3)}
RANDOM = np.random.default_rng(0)
INPUTS = {name: RANDOM.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
Q, K, V = (given(name, shape, FLOAT32) for name, shape in SHAPES.items())
ATTENTION = composites.matmul(composites.softmax(composites.matmul(Q, K), -1), V)


def in_tiles(inputs, tile):
    return Evaluator(inputs, backend=Backend(Room(tile, tile)) if tile else HOST)


def outside(root, inputs, actual):
    problem = bind(root, inputs, actual, Store(FLOAT32), FLOAT32)
    return check_output(problem, actual.shape).outside


def by_mpmath():
    out = np.zeros(ATTENTION.shape)
    with mpmath.workdps(40):
        for batch in range(2):
            q, k, v = (mpmath.matrix(INPUTS[name][batch].tolist()) for name in "qkv")
            weights = (q * k).apply(mpmath.exp)
            for row in range(weights.rows):
                out[batch, row] = list(weights[row, :] * v / mpmath.fsum(weights[row, :]))
    return out


@pytest.mark.parametrize("tile", [None, 60, 12])
def test_product_softmax_product_in_tiles(tile):
    value = in_tiles(INPUTS, tile)(ATTENTION).value
    np.testing.assert_allclose(value, by_mpmath(), rtol=1e-13, atol=1e-15)


@pytest.mark.parametrize("path", ["numpy", "xla"])
def test_a_hand_built_program_is_judged_in_tiles(path, on_path):
    right = by_mpmath().astype(np.float32)
    wrong = right.copy()
    wrong[1, 8, 2] += 1e-4
    with on_path(path, 50):
        assert [outside(ATTENTION, INPUTS, actual) for actual in (right, wrong)] == [0, 1]


@pytest.mark.parametrize("path", ["numpy", "xla"])
def test_a_chain_of_ten_thousand_steps(path, on_path):
    x = node = given("x", (3,), FLOAT32)
    for _ in range(5000):
        node = -(node + x)
    values = np.float32([1, 2, 3])
    with on_path(path):
        assert not outside(node + x, {"x": values}, 2 * values)


def random_views(random):
    """A node made by a few views and sums, and the same in NumPy."""
    array = random.standard_normal((4, 6, 5)).astype(np.float32)
    node, value = given("x", array.shape, FLOAT32), array.astype(np.float64)
    for _ in range(5):
        axis = int(random.integers(value.ndim))
        picks, ends = random.integers(value.shape[axis], size=4), [(0, 0)] * value.ndim
        ends[axis] = 1, 2
        node, value = [
            (build.transpose(node, axis, -1), value.swapaxes(axis, -1)),
            (build.reshape(node, value.shape[::-1]), value.reshape(value.shape[::-1])),
            (build.take(node, picks, axis), value.take(picks, axis)),
            (build.pad(node, axis, 1, 2), np.pad(value, ends)),
            (build.scan("sum", node, axis), value.cumsum(axis)),
            (node - build.reduce("max", node, axis), value - value.max(axis, keepdims=True)),
        ][random.integers(6)]
    return array, node, value


@pytest.mark.parametrize("seed", range(40))
def test_any_box_in_any_tiles_is_that_part_of_the_whole(seed):
    random = np.random.default_rng(seed)
    array, node, value = random_views(random)
    starts = [int(random.integers(length)) for length in value.shape]
    box = tuple(range(start, length) for start, length in zip(starts, value.shape, strict=True))
    found = in_tiles({"x": array}, int(random.integers(4, 60)))(node, box).value
    np.testing.assert_allclose(found, value[np.ix_(*box)], rtol=1e-12, atol=1e-12)


def test_compiled_tiles_give_the_hosts_values_and_variances():
    xp, settings = load_jax().numpy, (FLOAT32, FLOAT16, Level.OPERANDS)
    from numtoolkit._engine.gpu.backend import Device

    for factor in (2, 3):  # the second must not get the first's compiled program
        causal = apply("where", build.positions(11) > build.positions(9, 0, 2), -np.inf, 0)
        scores = composites.matmul(Q, K) * factor + causal
        node = composites.matmul(composites.softmax(scores, -1), V)
        host = Evaluator(INPUTS, Variance(*settings))(node)
        device = Evaluator(INPUTS, Variance(*settings, xp=xp), Device(Room(99, 99)))
        found = device(node).each(np.asarray)
        np.testing.assert_allclose(found.value, host.value, rtol=1e-12)
        np.testing.assert_allclose(found.variance, host.variance, rtol=1e-9)


@pytest.mark.parametrize("step", ["max", "min"])
def test_xla_keeps_a_nan_on_the_way_to_a_long_rows_extreme(step):
    x = np.random.default_rng(0).standard_normal((3, 5000))
    x[1, 4321] = np.nan
    with own_jax_settings():
        found = load_jax().jit(lambda x: reduced(step, x, (1,)))(x)
    np.testing.assert_array_equal(found, getattr(x, step)(1, keepdims=True))
