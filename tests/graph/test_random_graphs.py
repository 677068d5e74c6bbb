"""What must hold of any graph. Each is a random NumPy function, so NumPy gives its true values."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import numtoolkit as nt
from numtoolkit._engine import passes
from numtoolkit._engine.evaluation import Backend, Evaluator
from numtoolkit._engine.plans import Room
from numtoolkit._graph import rewrites
from numtoolkit._graph.numerics import SERIAL, TREE, Order

seeded = settings(max_examples=60, derandomize=True, database=None, deadline=None)


def total(x, axis):
    return x.sum(axis, keepdims=True)


# Each takes the value so far, an earlier one of the same shape, and an axis.
STEPS = {
    "add": lambda x, y, axis: x + y,
    "mul": lambda x, y, axis: x * y,
    "scale": lambda x, y, axis: 0.3 * x - 1,
    "tanh": lambda x, y, axis: np.tanh(x),
    "exp": lambda x, y, axis: np.exp(-abs(x)),
    "ratio": lambda x, y, axis: x / (1 + y * y),
    "maximum": lambda x, y, axis: np.maximum(x, y),
    "centre": lambda x, y, axis: x - y.mean(axis, keepdims=True),
    "shift": lambda x, y, axis: x - x.max(axis, keepdims=True),
    "normalise": lambda x, y, axis: x / np.sqrt(total(y * y, axis) + 1),
    "scan": lambda x, y, axis: np.cumsum(x, axis),
    "roll": lambda x, y, axis: np.roll(x, 1, axis),
    "product": lambda x, y, axis: (x @ np.tanh(y).T) @ y / x.size,
    "scramble": lambda x, y, axis: x.T.reshape(x.shape),
}
steps = st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 4), st.sampled_from([1, 1, 0]))


@st.composite
def problems(draw):
    """Return a function and its float32 inputs."""
    recipe, is_summed = draw(st.lists(steps, min_size=1, max_size=4)), draw(st.booleans())

    def function(a, b):
        values = [b, a]
        for name, earlier, axis in recipe:
            values.append(STEPS[name](values[-1], values[earlier % len(values)], axis))
        return values[-1].sum(-1) if is_summed else values[-1]

    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    shape = draw(st.integers(1, 9)), draw(st.integers(1, 70))
    return function, {name: rng.standard_normal(shape, np.float32) for name in "ab"}


def bound_to(function, inputs):
    (problem,) = nt.Case(function, inputs, function(**inputs))._problems.values()
    return problem


def estimate(problem, interpreter, backend=None):
    evaluator = Evaluator(problem.inputs, interpreter, backend or Backend())
    value, bound, _ = interpreter.estimate(evaluator(problem.root))
    return value, np.zeros(problem.shape) if bound is None else bound


@seeded
@given(problems())
def test_tiles_give_what_the_whole_does(drawn):
    function, inputs = drawn
    problem = bound_to(*drawn)
    truth = function(**{name: x.astype(np.float64) for name, x in inputs.items()})
    _, bound = estimate(problem, problem.budget())
    value, in_tiles = estimate(problem, problem.budget(), Backend(Room(16, 32)))
    np.testing.assert_allclose(value.reshape(truth.shape), truth, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(*np.broadcast_arrays(in_tiles, bound), rtol=1e-3)


@seeded
@given(problems())
def test_the_bound_of_the_screen_is_under_the_budget(drawn):
    problem = bound_to(*drawn)
    _, lower = estimate(problem, problem.budget(lower=True))
    assert (lower <= estimate(problem, problem.budget())[1] * (1 + 1e-6)).all()


@seeded
@given(problems(), st.sampled_from([SERIAL, TREE, Order(lanes=8), Order(block=4)]))
def test_an_emulated_kernel_is_within_the_budget_in_any_order(drawn, order):
    function, inputs = drawn
    problem = bound_to(*drawn)
    emulated = passes.replay(problem.but(root=rewrites.accumulated(problem.root, order)))
    assert nt.check(nt.Case(function, inputs, emulated.reshape(function(**inputs).shape))).passed


@seeded
@given(problems())
def test_numpy_in_float32_is_within_the_budget(drawn):
    function, inputs = drawn
    nt.assert_accurate(function(**inputs), function, inputs)


@seeded
@given(problems(), st.integers(-24, -12))
def test_a_reshape_changes_no_verdict(drawn, exponent):
    """The errors straddle the budget, so that any change to it would change the count."""
    function, inputs = drawn
    healthy, shape = function(**inputs), inputs["a"].shape
    noise = np.random.default_rng(0).standard_normal(healthy.shape, np.float32)
    actual = healthy * (1 + noise * np.float32(2.0**exponent))

    def reshaping(a, b):
        return function(a.reshape(shape), b.reshape(-1).reshape(shape)).reshape(1, -1)

    flat = {"a": inputs["a"].reshape(-1), "b": inputs["b"]}
    plain = nt.check(nt.Case(function, inputs, actual))
    reshaped = nt.check(nt.Case(reshaping, flat, actual.reshape(1, -1)))
    assert reshaped.outside == plain.outside
