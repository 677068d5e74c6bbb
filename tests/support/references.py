"""Help for tests in which a reference function is the op."""

import numpy as np

import numtoolkit as nt
from numtoolkit._graph.nodes import VIEWS


def draw(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def passes(function, inputs, actual, **params):
    return nt.check(nt.Case(function, inputs, actual, **params)).passed


def spoilt(actual, factor=1.01):
    """With the largest element of the first output too large."""
    if isinstance(actual, dict):
        first = next(iter(actual))
        return actual | {first: spoilt(actual[first], factor)}
    changed = np.array(actual.detach().numpy() if hasattr(actual, "detach") else actual, order="C")
    changed.reshape(-1)[abs(changed).argmax()] *= factor
    return changed


def is_judged_rightly(function, inputs, actual, **params):
    assert passes(function, inputs, actual, **params), "a false alarm"
    return not passes(function, inputs, spoilt(actual), **params)


def steps_of(function, inputs):
    nodes = nt.Case(function, inputs)._program.nodes
    return [s.op or s.kind for s in nodes if s.args and s.kind not in (*VIEWS, "cast")]
