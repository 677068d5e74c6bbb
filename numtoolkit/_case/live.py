"""Give a case its output: from the user's kernel, from the package's own, or the true one."""

import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.outputs import Destination, refuse_missing
from numtoolkit._case.parameters import Text, checked_float
from numtoolkit._engine.jax_kernel import run_on_jax
from numtoolkit._engine.passes import reference_of
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.tensors import as_tensor, native
from numtoolkit._errors import InputError, unknown
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FLOAT64, Format, format_of
from numtoolkit._floats.rounding import Store
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.numerics import SERIAL, TREE, Order
from numtoolkit._graph.program import INDICES, SINGLE
from numtoolkit._importers.tracing import GRAD_OUTPUT, named_leaves, parameters_in, with_leaves
from numtoolkit._interpreters.values import converted
from numtoolkit._ops.definition import SCALING

Kernel: TypeAlias = Callable[..., Any]

_GUARD = 64  # elements on each side of an output for which the case has no buffer
_ABOUT_OUTPUT = ("actual", "bisected_for")  # facts of origin that a new output makes stale
ORDERS = ("serial", "tree", "strided")
_DEFAULT_LANES = 256
_MOST_LANES = 1 << 16
_MOST_RUNNING_TOTALS = 1 << 28  # of a matrix product: M * N * lanes


@dataclass(frozen=True, eq=False)
class Target:
    """Where a kernel that names `destination` writes: `view`, inside the flat `buffer`.

    `strides` and `offset` count elements.
    """

    buffer: Array
    view: Array
    strides: tuple[int, ...]
    offset: int


def require_kernel(kernel: object) -> Kernel:
    if not callable(kernel):
        raise InputError(
            f"The kernel {kernel!r} is not callable. Pass a function of the inputs, or make one "
            "with an adapter from nt.kernels."
        )
    return kernel


def parameters_of(kernel: Kernel) -> Mapping[str, inspect.Parameter]:
    return parameters_in(require_kernel(kernel))


def settings_for(kernel: Kernel, case: Case) -> dict[str, Any]:
    """Return what the kernel asks for by name, beside the inputs, with defaults filled in."""
    function, geometry = case._function, case._trace.geometry
    settings: dict[str, Any] = {"op": case.op, "accumulate": case._working.name}
    settings |= function._defaults | dict(case._trace.call.params)
    if geometry and (definition := function._definition):
        problem = case._bound(SINGLE)
        usual: dict[str, Any] = {"rounding": problem.store.rounding_mode, "clamp": False}
        usual |= SCALING if definition.scaled else {}
        usual |= {"ties": "first"} if definition.index_twin else {}
        settings = usual | settings | {"accumulate": problem.working.name}
        settings["axis"] = geometry.axes if settings["axis"] is None else settings["axis"]
    if (geometry or len(case._program.outputs) == 1) and "to" not in function._signature:
        settings["to"] = _only_output(case)[1].dtype
    asked = parameters_of(kernel).keys() - case.inputs.keys()
    return {n: value for n, value in settings.items() if n in asked and not isinstance(value, Text)}


def _only_output(case: Case) -> tuple[tuple[int, ...], Format]:
    name, *others = (name for name in case._program.outputs if name != INDICES)
    if others:
        raise InputError(
            f"{case.op} has several outputs, so its kernel cannot write to one `destination`. "
            "Have it return them."
        )
    return case._type_of(name)


def input_names(case: Case) -> list[str]:
    """Return them in the order of the op's arguments."""
    order = [*case._function._signature, *case.inputs]
    return [name for name in dict.fromkeys(order) if name in case.inputs]


def _packed_inputs(case: Case) -> dict[str, Any]:
    arrays = {name: np.array(native(case.inputs[name]), order="C") for name in input_names(case)}
    seeds = {n: arrays.pop(n) for n in list(arrays) if n.startswith(f"{GRAD_OUTPUT}.")}
    if seeds:
        structure = case._trace.call.structure
        arrays[GRAD_OUTPUT] = with_leaves(structure, lambda name, _: seeds.get(name), GRAD_OUTPUT)
    return arrays


def with_output_of(kernel: Kernel, case: Case) -> Case:
    """Return the case with the kernel's output as `actual`. It gets packed copies of the inputs.

    A selection may return (values, indices), and a function's kernel returns what the function
    does. One that names `destination` writes there instead. Any failure is an InputError with the
    kernel's words.
    """
    arguments = settings_for(kernel, case) | _packed_inputs(case)
    destination = None
    if "destination" in parameters_of(kernel):
        destination = _fresh_destination(case)
        buffer = destination.after.reshape(-1)
        view = destination._view(buffer)
        arguments["destination"] = Target(buffer, view, destination.strides, destination.offset)
    try:
        output = kernel(**arguments)
    except (Exception, SystemExit) as error:
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        raise InputError(f"The kernel failed on {case}: {kind}{error}") from error
    if destination is not None:
        return with_outputs(case, None, destination=destination)
    values, indices = output if isinstance(output, tuple) and len(output) == 2 else (output, None)
    try:
        if case._is_function:
            return with_outputs(case, _judged_part(case, output))
        indices = None if indices is None else _copied(indices, "the kernel's indices")
        return with_outputs(case, _copied(values), indices)
    except InputError as error:
        raise InputError(f"The kernel's output does not fit {case}: {error}") from None


def _judged_part(case: Case, output: Any) -> Any:
    """Return copies, with None for the outputs that the case leaves out."""
    outputs = case._program.outputs
    judged = case._outputs or outputs
    left_out = {*outputs, *(case.inputs if case._is_backward else ())} - {*judged}
    if not any(named_leaves(output)):
        raise InputError("It holds no tensor. Does the kernel return its result?")
    copies = with_leaves(output, lambda name, x: None if name in left_out else _copied(x, name))
    if not case._is_backward and len(outputs) > 1:
        refuse_missing(judged, output, "It", case.op)
    return copies


def with_outputs(
    case: Case,
    actual: Any,
    indices: np.ndarray | None = None,
    destination: Destination | None = None,
) -> Case:
    """Return the case with these outputs alone. A rule for ties goes when the indices do."""
    loses_indices = case.indices is not None and indices is None
    params = {k: value for k, value in case.params.items() if not (k == "ties" and loses_indices)}
    origin = {key: fact for key, fact in case.origin.items() if key not in _ABOUT_OUTPUT}
    outputs = {"actual": actual, "indices": indices, "destination": destination}
    return case._replace(**outputs, params=params, origin=origin)


def awaits_output(case: Case) -> bool:
    """A destination given the same buffer as `before` and `after` has not been written yet."""
    view = case.destination
    return case.actual is None or (view is not None and view.before is view.after)


def _copied(tensor: object, name: str = SINGLE) -> np.ndarray:
    """A kernel may reuse its output's memory in the next call."""
    return np.array(native(as_tensor(tensor, name or "the kernel's output")))


def _fresh_destination(case: Case) -> Destination:
    if (given := case.destination) is not None:
        return replace(given, after=given.before.copy(order="C"))
    shape, fmt = _only_output(case)
    before = untouched(math.prod(shape) + 2 * _GUARD, fmt)
    return Destination(before, before.copy(), shape, offset=_GUARD)


def untouched(size: int, fmt: Format) -> np.ndarray:
    """Return a buffer of a value that kernels seldom write, so that a write to it shows."""
    return np.full(size, min(104, fmt.largest), fmt.dtype)


def true_outputs(case: Case) -> dict[str, np.ndarray]:
    """Return them in float64, but for indices, casts between integers and a function's integers."""
    if case._is_function:
        integers = {name: fmt for name, fmt in case._program.formats.items() if fmt.is_integer}
        return rounded_outputs(case, {n: integers.get(n, FLOAT64) for n in case._program.outputs})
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
    true = {name: reference_of(Problem(case._program.outputs[name], *rest)) for name in formats}
    with np.errstate(all="ignore"):
        return {n: np.asarray(converted(true[n], f)).astype(f.dtype) for n, f in formats.items()}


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
        formats = {n: case._program.formats.get(n, case._working) for n in case._program.outputs}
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
        usual = problem.working
        totals = usual if accumulator is None else checked_float("accumulator", accumulator)
        working = usual if steps is None else checked_float("steps", steps)
        working = FLOAT64 if working.is_integer else working
    root = rewrites.fused(problem.root) if fused else problem.root
    root = rewrites.accumulated(root, chosen, totals)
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
