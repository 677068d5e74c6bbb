"""Faults planted in kernels written apart from the package, at seeded shapes, types and orders."""

import itertools
from dataclasses import replace

import jax.nn
import jax.numpy as jnp
import numpy as np
import pytest
from support import planted
from support.as_functions import SPELLINGS, as_op

import numtoolkit as nt

OPS = (*planted.ADDING, *planted.SELECTIONS)
# Narrow steps around a narrow sum in a shuffled order. No wrong cause may be named for it.
BEYOND_THE_SEARCH = {("rms_norm", "narrow_everything")}


def drawn_case(op, fault, seed):
    kernel, inputs = planted.draw(op, fault, seed)
    return as_op(op, inputs, kernel(op, **inputs))


def showing(op, fault):
    """Return the first draw on which the fault changes the kernel's output, by its own account."""
    for seed in itertools.count():
        kernel, inputs = planted.draw(op, fault, seed, most_tiles=4)
        actual, healthy = kernel(op, **inputs), replace(kernel, fault=None)(op, **inputs)
        if not np.array_equal(actual.astype(float), healthy.astype(float), equal_nan=True):
            return inputs, actual


@pytest.mark.parametrize("fault", planted.FAULTS)
def test_a_planted_fault_is_named_alike_however_the_op_is_spelt(fault):
    """Faults take turns at every fourth op. `python -m benchmarks causes` runs them all."""
    ops, right = planted.FAULTS[fault]
    for op in list(ops)[list(planted.FAULTS).index(fault) % min(len(ops), 4) :: 4]:
        inputs, actual = showing(op, fault)
        causes = {"unexplained"} if (op, fault) in BEYOND_THE_SEARCH else right
        found, *others = (nt.investigate(s(op, inputs, actual), seconds=120) for s in SPELLINGS)
        # Another cause may come first only where the data cannot tell, and the finding says so.
        assert causes & {found.cause, *(other.cause for other in found.alternatives)}, (op, found)
        if fault == "last_tie":  # a function leaves ties open
            found = nt.investigate(nt.Case(op, inputs, actual, axis=-1, ties="any"))
        for other in others:
            assert (other.verdict, other.causes) == (found.verdict, found.causes), (op, other)
            # Short of a replay, the share of bits depends on which of two equal formulas is given.
            assert (other.support == "replayed") == (found.support == "replayed"), (op, other)


@pytest.mark.parametrize("op", OPS)
def test_healthy_kernels_in_any_order_raise_no_false_alarm(op):
    findings = [nt.investigate(drawn_case(op, None, seed)) for seed in range(25)]
    assert [found for found in findings if found.verdict != "rounding"] == []


LIBRARY_CALLS = {
    "sum": lambda xp, x: xp.sum(x, -1),
    "mean": lambda xp, x: xp.mean(x, -1),
    "prod": lambda xp, x: xp.prod(x, -1),
    "var": lambda xp, x: xp.var(x, -1),
    "norm2": lambda xp, x: xp.linalg.norm(x, axis=-1),
    "argmax": lambda xp, x: xp.argmax(x, -1),
    "softmax": lambda xp, x: jax.nn.softmax(x),
    "log_softmax": lambda xp, x: jax.nn.log_softmax(x),
    "logsumexp": lambda xp, x: jax.nn.logsumexp(x, -1),
}


@pytest.mark.parametrize("op", LIBRARY_CALLS)
def test_numpy_and_jax_raise_no_false_alarm(op):
    rng = np.random.default_rng(list(op.encode()))
    for shape in ((40, 7), (9, 1000), (2, 20011)):
        for x in (rng.normal(size=shape), rng.random(shape), rng.normal(5, 3, shape)):
            x = np.float32(1 + x / 10_000 if op == "prod" else x)
            for xp in (np, jnp):
                found = nt.investigate(nt.Case(op, {"x": x}, LIBRARY_CALLS[op](xp, x), axis=-1))
                assert found.verdict == "rounding", found


@pytest.mark.parametrize("op", ["exp", "log", "tanh"])
def test_numpy_functions_raise_no_false_alarm(op):
    x = np.float32(np.random.default_rng(0).lognormal(-1, 1.5, 20_000).clip(None, 80))
    assert nt.investigate(nt.Case(op, {"x": x}, getattr(np, op)(x))).verdict == "rounding"


# Values whose roundings are not independent, or that a narrow type holds exactly.
ORDERLY = {
    "sorted": lambda rng, shape: np.sort(rng.normal(size=shape)),
    "whole": lambda rng, shape: rng.integers(-5, 6, shape),
    "tenths": lambda rng, shape: rng.integers(0, 10, shape) / 10,
    "constant": lambda rng, shape: np.full(shape, rng.random()),
    "offset": lambda rng, shape: rng.normal(20, 1, shape),
    "sparse": lambda rng, shape: rng.normal(size=shape) * (rng.random(shape) < 0.02),
}


@pytest.mark.parametrize("family", ORDERLY)
def test_orderly_values_raise_no_false_alarm(family):
    rng = np.random.default_rng(list(family.encode()))
    for op in (*planted.SUMS, "softmax", "log_softmax") * 5:
        x = np.float32(ORDERLY[family](rng, (rng.choice([1, 5, 100]), rng.choice([2, 7, 33, 500]))))
        orders = planted.ORDERS if x.shape[1] < 100 else ("numpy", "tree", "lanes", "blocked")
        actual = planted.Kernel(order=rng.choice(orders))(op, x=x)
        found = nt.investigate(nt.Case(op, {"x": x}, actual, axis=-1))
        assert found.verdict == "rounding", found
