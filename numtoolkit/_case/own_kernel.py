"""The outputs that the package gives for a case: the true ones, and those of its JAX kernel."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import awaits_output
from numtoolkit._case.parameters import checked_float
from numtoolkit._engine.jax_kernel import run_on_jax
from numtoolkit._engine.passes import reference_of
from numtoolkit._engine.problem import Problem
from numtoolkit._errors import InputError, unknown
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FLOAT64, Format, format_of
from numtoolkit._floats.store import Store
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.numerics import SERIAL, TREE, Order
from numtoolkit._graph.program import SINGLE
from numtoolkit._importers.tracing import named_leaves
from numtoolkit._interpreters.values import converted

ORDERS = ("serial", "tree", "strided")
_DEFAULT_LANES = 256
_MOST_LANES = 1 << 16
_MOST_RUNNING_TOTALS = 1 << 28  # of a matrix product: M * N * lanes


def true_outputs(case: Case) -> dict[str, np.ndarray]:
    """Return them in float64, but for indices, casts between integers and a function's integers."""
    if case._is_function:
        formats = {name: case._returned_format(name) for name in case._program.outputs}
        widened = {name: fmt if fmt.is_integer else FLOAT64 for name, fmt in formats.items()}
        return rounded_outputs(case, widened)
    problem = case._bound(SINGLE)
    from_integers = all(format_of(tensor.dtype).is_integer for tensor in case.inputs.values())
    is_integer = problem.gives_positions or (problem.stands_alone and from_integers)
    values = reference_of(problem, is_integer and problem.store.format.is_integer)
    return {SINGLE: values.reshape(case._type_of(SINGLE)[0])}


def rounded_outputs(case: Case, formats: Mapping[str, Format]) -> dict[str, np.ndarray]:
    """Return some outputs, rounded once. A formula's is stored as its case says."""
    if not case._is_function:
        return {SINGLE: reference_of(case._bound(SINGLE), True).reshape(case._type_of(SINGLE)[0])}
    rest = case._plain_inputs, None, Store(FLOAT64), FLOAT64
    roots = case._program.outputs
    return {n: stored(reference_of(Problem(roots[n], *rest)), fmt) for n, fmt in formats.items()}


def stored(value: Array, fmt: Format) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(converted(value, fmt)).astype(fmt.dtype)


def run_kernel(
    case: Case,
    accumulator: object = None,
    steps: object = None,
    order: str | None = None,
    lanes: int | None = None,
    fused: bool = False,
) -> Any:
    if case._is_function:
        if fused or any(choice is not None for choice in (accumulator, steps, order, lanes)):
            raise InputError(
                f"There is no kernel of {case.op} whose roundings can be chosen: nt.run gives its "
                "true result, rounded once. Write the roundings into the function, with casts."
            )
        formats = {name: case._returned_format(name) for name in case._program.outputs}
        return case._structured(rounded_outputs(case, formats))
    if fused not in (True, False):
        raise InputError(f"fused={fused!r} must be True or False.")
    problem = case._bound(SINGLE)
    chosen = _order(order, lanes)
    product = next((node for node in problem.nodes if node.kind == "contract"), None)
    if chosen is None and product is None:
        chosen = TREE
    elif chosen is None and (accumulator is not None or fused):
        chosen = SERIAL
    if product is not None and chosen is not None:
        _refuse_huge(product, chosen)

    unbounded = False
    if accumulator is None and steps is None:
        working, totals = _with_wide_range(problem), None
        unbounded = chosen == TREE and not fused and _may_outgrow_float64(problem)
    else:
        totals = (
            problem.working if accumulator is None else checked_float("accumulator", accumulator)
        )
        working = problem.working if steps is None else checked_float("steps", steps)
        working = FLOAT64 if working.is_integer else working
    root = rewrites.accumulated(
        rewrites.fused(problem.root) if fused else problem.root, chosen, totals
    )
    output = run_on_jax(problem.but(root=root, working=working), unbounded=unbounded)
    return output.reshape(case._type_of(SINGLE)[0])


def with_output(case: Case) -> Case:
    """The case, run through the default kernel if it has no output yet."""
    if not awaits_output(case):
        return case
    actual = run_kernel(case)
    if (unwritten := case.destination) is not None:
        written = replace(unwritten, after=unwritten.before.copy(order="C"))
        written._view(written.after)[...] = next(named_leaves(actual))[1]
        return case._replace(actual=None, destination=written)
    if case.expected is not None and not case._is_function:
        actual = actual.reshape(case.expected.shape)
    return case._replace(actual=actual)


def _with_wide_range(problem: Problem) -> Format:
    """The working precision with float64's range, so that steps do not overflow."""
    working = problem.working
    if working.is_integer or working is FLOAT64 or problem.stands_alone:
        return working
    top = (2 - working.epsilon) * 2.0**1023
    return replace(
        FLOAT64, name=working.name, precision=working.precision, lowest=-top, largest=top
    )


def _may_outgrow_float64(problem: Problem) -> bool:
    if problem.working.is_integer or problem.stands_alone or not problem.computes:
        return False
    return problem.working is FLOAT64 or any(node.op == "prod" for node in problem.nodes)


def _order(name: str | None, lanes: int | None) -> Order | None:
    if name is not None and name not in ORDERS:
        raise unknown("order", name, ORDERS)
    if lanes is None:
        return {"serial": SERIAL, "tree": TREE, "strided": Order(_DEFAULT_LANES)}.get(name or "")
    if name not in (None, "strided"):
        raise InputError(f"lanes={lanes} goes with order='strided', not {name!r}. Drop one.")
    if not (isinstance(lanes, numbers.Integral) and 1 <= int(lanes) <= _MOST_LANES):
        raise InputError(f"lanes={lanes!r} must be a whole number from 1 to {_MOST_LANES}.")
    return Order(int(lanes))


def _refuse_huge(product: Node, order: Order) -> None:
    totals = product.size * order.layout(product.length)[0]
    if order != SERIAL and totals > _MOST_RUNNING_TOTALS:
        raise InputError(
            f"Summing this product {order} keeps {totals:,} running totals, and the limit is "
            f"{_MOST_RUNNING_TOTALS:,}. Use order='serial', fewer lanes or smaller matrices."
        )
