"""A case whose op is a function, traced to a program."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from numtoolkit._case.case import Case, FixedDict, checked_output
from numtoolkit._case.destination import Destination
from numtoolkit._case.parameters import checked_accumulator, checked_causes
from numtoolkit._engine.programs.problem import ProgramProblem
from numtoolkit._engine.tensors import as_tensor
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import format_of
from numtoolkit._importers.function import Function, as_function
from numtoolkit._importers.tracing import GRAD_OUTPUT, Tracing, named_leaves, with_leaves
from numtoolkit._program.program import SINGLE
from numtoolkit._wording import listing

_OURS = ("allow", "accumulate")  # every other keyword goes to the function


class FunctionCase(Case):
    """What `Case(function, ...)` makes. `_outputs` has the tensors of `actual` by name."""

    def __init__(
        self,
        /,
        op: Any,
        inputs: Mapping[str, Array],
        actual: Any = None,
        *,
        expected: Any = None,
        tolerance: tuple[float, float] | str | None = None,
        indices: None = None,
        destination: Destination | Mapping[str, Any] | None = None,
        note: str | None = None,
        **params: Any,
    ) -> None:
        if indices is not None:
            raise InputError(
                "`indices` go with the built-in selections. Have the function return its values "
                "and indices, and pass both as `actual`."
            )
        if isinstance(inputs, Mapping) and GRAD_OUTPUT in inputs:
            seeds = named_leaves(inputs[GRAD_OUTPUT], GRAD_OUTPUT)
            inputs = {n: t for n, t in inputs.items() if n != GRAD_OUTPUT} | dict(seeds)
        function = as_function(op)
        self._take(function.name, inputs, actual, expected, tolerance, None, destination, note)
        self._definition = None
        ours = {"allow": checked_causes(params.pop("allow", None))}
        ours["accumulate"] = checked_accumulator(params.pop("accumulate", None))  # type: ignore[assignment]
        self.params = FixedDict(params | {name: value for name, value in ours.items() if value})
        function = function._for(inputs.values())
        self._trace = function._trace(self._call_of(function, inputs))
        self._function, self._program = replace(function, _earlier=self._trace), self._trace.program
        self._outputs = self._matched("actual", self.actual)
        self._expected = self._matched("expected", self.expected)

    @staticmethod
    def _as_output(given: Any, name: str, destination: Destination | None = None) -> Any:
        """The same structure, of arrays that are ours to read."""
        if destination is not None or not isinstance(given, Mapping | tuple | list):
            return checked_output(given, name, destination)
        if isinstance(given, Mapping):
            items = ((k, FunctionCase._as_output(t, f"{name}[{k!r}]")) for k, t in given.items())
            return FixedDict(items)
        return tuple(FunctionCase._as_output(t, f"{name}[{i}]") for i, t in enumerate(given))

    def _call_of(self, function: Function, given: Mapping[str, Any]) -> Tracing:
        absent = {name: None for name, tensor in given.items() if tensor is None}
        devices = {n: t.device for n, t in given.items() if hasattr(t, "is_cuda")}
        if function._earlier is not None:  # a case keeps neither, so a copy of one lacks them
            call = function._earlier.call
            absent |= {n: None for n, v in call.params.items() if v is None and n not in given}
            devices = {**call.devices, **devices}
        params = absent | {name: value for name, value in self.params.items() if name not in _OURS}
        gradients = self._wanted_gradients(function) if function._is_backward else None
        return Tracing(function._code, self.inputs, params, gradients, devices)

    def _wanted_gradients(self, function: Function) -> list[str]:
        floats = [
            name
            for name, tensor in self.inputs.items()
            if not (format_of(tensor.dtype).is_integer or name.split(".")[0] == GRAD_OUTPUT)
        ]
        if self.actual is None:
            return floats if function._earlier is None else list(function._earlier.program.outputs)
        if not isinstance(self.actual, Mapping):
            raise InputError(
                "For a backward pass, `actual` must say whose gradient each tensor is, as in "
                f"{{{(floats or ['x'])[0]!r}: gradient}}."
            )
        return [name for name, _ in named_leaves(self.actual)]

    def _matched(self, role: str, given: Any) -> dict[str, Array]:
        """The tensors of a structure, by the names of the program's outputs."""
        tensors, outputs = dict(named_leaves(given)), self._program.outputs
        if len(tensors) == len(outputs) == 1 and {*tensors, *outputs} == {SINGLE, "0"}:
            tensors = dict(zip(outputs, tensors.values(), strict=True))
        if given is not None and not tensors:
            raise InputError(f"`{role}` holds no tensor. Pass at least one of the outputs.")
        for name, tensor in tensors.items():
            label = f"`{role}`" if name == SINGLE else f"`{role}[{name!r}]`"
            if name not in outputs:
                returned = listing([repr(one) for one in outputs], 12)
                raise InputError(
                    f"{label} matches no output: {self.op} returns "
                    f"{'one tensor' if SINGLE in outputs else f'the outputs {returned}'}. "
                    f"Give `{role}` the same structure, with None for an output to leave out."
                )
            if tuple(tensor.shape) != outputs[name].shape:
                raise InputError(
                    f"{label} has shape {tuple(tensor.shape)}, but {self.op} gives "
                    f"{outputs[name].shape}. Check whether it was captured flat, transposed or "
                    "with padding."
                )
        return {name: as_tensor(tensor, role) for name, tensor in tensors.items()}

    @cached_property
    def _problem(self) -> ProgramProblem:
        inputs = {name: as_tensor(tensor, name) for name, tensor in self.inputs.items()}
        accumulate = self.params.get("accumulate")
        working = None if accumulate is None else format_of(accumulate)
        return ProgramProblem(self._program, inputs, self._outputs, working)

    def _replace(self, **changes: Any) -> Case:
        return self._from_arguments(self._arguments | {"op": self._function} | changes)

    def _structured(self, tensors: Mapping[str, Any]) -> Any:
        """Tensors by output name, in the structure that the op returns; None for any left out."""
        if self._function._is_backward:
            return dict(tensors)
        return with_leaves(self._trace.call.structure, lambda name, _: tensors.get(name))

    def _shown_outputs(self) -> dict[str, Array]:
        return self._outputs
