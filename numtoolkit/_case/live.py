"""Call a user's kernel on a case's inputs."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.outputs import Destination, refuse_missing
from numtoolkit._case.parameters import Text
from numtoolkit._engine.tensors import as_tensor, native
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import Format
from numtoolkit._graph.program import INDICES, SINGLE
from numtoolkit._importers.tracing import GRAD_OUTPUT, named_leaves, parameters_in, with_leaves
from numtoolkit._ops.definition import SCALING

Kernel: TypeAlias = Callable[..., Any]

_GUARD = 64  # elements on each side of an output for which the case has no buffer
_ABOUT_OUTPUT = ("actual", "bisected_for")  # facts of origin that a new output makes stale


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
        arguments["destination"] = Target(
            buffer, destination._view(buffer), destination.strides, destination.offset
        )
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
        values = _copied(values, "the kernel's output")
        indices = None if indices is None else _copied(indices, "the kernel's indices")
        return with_outputs(case, values, indices)
    except InputError as error:
        raise InputError(f"The kernel's output does not fit {case}: {error}") from None


def _judged_part(case: Case, output: Any) -> Any:
    """Return copies, with None for the outputs that the case leaves out."""
    known = {*case._program.outputs, *(case.inputs if case._is_backward else ())}
    left_out = known - set(case._outputs or case._program.outputs)
    if not any(named_leaves(output)):
        raise InputError("It holds no tensor. Does the kernel return its result?")

    def copied(name: str, tensor: Any) -> np.ndarray | None:
        return None if name in left_out else _copied(tensor, name or "the kernel's output")

    copies = with_leaves(output, copied)
    if not case._is_backward and len(case._program.outputs) > 1:
        refuse_missing(
            (n for n in case._program.outputs if n not in left_out), output, "It", case.op
        )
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


def _copied(tensor: object, name: str) -> np.ndarray:
    """A kernel may reuse its output's memory in the next call."""
    return np.array(native(as_tensor(tensor, name)))


def _fresh_destination(case: Case) -> Destination:
    if (given := case.destination) is not None:
        return replace(given, after=given.before.copy(order="C"))
    shape, fmt = _only_output(case)
    before = untouched(math.prod(shape) + 2 * _GUARD, fmt)
    return Destination(before, before.copy(), shape, offset=_GUARD)


def untouched(size: int, fmt: Format) -> np.ndarray:
    """Return a buffer of a value that kernels seldom write, so that a write to it shows."""
    return np.full(size, min(104, fmt.largest), fmt.dtype)
