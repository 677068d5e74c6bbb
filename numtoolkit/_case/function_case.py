"""A case whose op is a function, traced to a program."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from numtoolkit._case.case import Case, FixedDict, checked_output
from numtoolkit._case.destination import Destination
from numtoolkit._case.integers import refuse_long_integers
from numtoolkit._case.overlap import refuse_overwritten
from numtoolkit._case.parameters import (
    CASE_PARAMETERS,
    checked_accumulator,
    checked_causes,
    checked_parameters,
)
from numtoolkit._case.plan import check_inputs
from numtoolkit._engine.programs.problem import ProgramProblem
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._graph.program import SINGLE
from numtoolkit._importers.function import Absent, Function, as_function
from numtoolkit._importers.own_ops import differ_by_ones
from numtoolkit._importers.tracing import GRAD_OUTPUT, Tracing, named_leaves, with_leaves
from numtoolkit._ops.definition import OpName
from numtoolkit._wording import listing


class FunctionCase(Case):
    """What `Case` makes of an op that is more than one formula."""

    _is_traced = True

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
        self._take(inputs, actual, expected, tolerance, None, destination, note)
        self._definition, self._name = None, function.name
        if isinstance(op, OpName):
            inputs = {name: None for name in op.absent if name not in params} | dict(inputs)
        self._absent = {name: None for name, tensor in inputs.items() if tensor is None}
        self.params = FixedDict(self._checked_parameters(function, params))
        function = function._for(inputs.values())
        self._trace = function._trace(self._call_of(function, inputs))
        self._function, self._program = replace(function, _earlier=self._trace), self._trace.program
        self._has_code = not isinstance(function._code, Absent)
        self._is_backward, self._plans = function._is_backward, {}
        self._outputs = self._matched("actual", self.actual)
        self._expected = self._matched("expected", self.expected)
        if not self._is_derived and not self._is_backward:
            refuse_missing(self._outputs_left_unsaid(self.actual), "`actual`", self._name)
        # A part of a model is judged on recorded tensors, of which equal ones may be shared.
        if (self._has_code or isinstance(op, OpName)) and (
            written := self._written(dict(named_leaves(actual)))
        ):
            refuse_overwritten(self._program, inputs, written)

    def _outputs_left_unsaid(self, given: Any) -> list[str]:
        """Return the names of the outputs for which a structure has neither a tensor nor None."""
        names = list(self._program.outputs)
        return [name for name in names if not _mentions(given, name)] if names[1:] else []

    @cached_property
    def _problem(self) -> ProgramProblem:
        refuse_long_integers(problem := self._problem_for(self._outputs))
        return problem

    @staticmethod
    def _as_output(given: Any, name: str, destination: Destination | None = None) -> Any:
        """The same structure, of arrays that are ours to read."""
        if destination is not None or not isinstance(given, Mapping | tuple | list):
            return checked_output(given, name, destination)
        if isinstance(given, Mapping):
            items = ((k, FunctionCase._as_output(t, f"{name}[{k!r}]")) for k, t in given.items())
            return FixedDict(items)
        return tuple(FunctionCase._as_output(t, f"{name}[{i}]") for i, t in enumerate(given))

    def _checked_parameters(self, function: Function, params: dict[str, Any]) -> dict[str, Any]:
        if (definition := function._definition) is None:
            ours = {
                "allow": checked_causes(params.pop("allow", None)),
                "accumulate": checked_accumulator(params.pop("accumulate", None)),
            }
            return params | {name: value for name, value in ours.items() if value}
        params = checked_parameters(definition, params, has_indices=False)
        names = [n for n in self.inputs if not (function._is_backward and n == GRAD_OUTPUT)]
        check_inputs(definition, names, params)
        for name in ("rounding", "clamp", "to")[: 2 + function._is_backward]:
            if params.get(name):
                raise InputError(
                    f"{function.name} is judged as a program, which takes no {name}=. Leave it "
                    "out: each output is judged in its own type, rounded to nearest."
                )
        return params

    def _call_of(self, function: Function, given: Mapping[str, Any]) -> Tracing:
        devices = {n: t.device for n, t in given.items() if hasattr(t, "is_cuda")}
        strides = {(n, tuple(given[n].shape)): given[n].stride() for n in devices}
        if function._earlier is not None:  # a case's own tensors no longer say
            devices = {**function._earlier.call.devices, **devices}
            strides = {**function._earlier.call.strides, **strides}
        params = self._absent | {n: v for n, v in self.params.items() if n not in CASE_PARAMETERS}
        if function._definition is not None:
            params |= {n: v for n, v in self.params.items() if n in function._definition.parameters}
        gradients = self._wanted_gradients(function) if function._is_backward else None
        return Tracing(function._code, self.inputs, params, gradients, devices, strides)

    def _wanted_gradients(self, function: Function) -> list[str]:
        if not any(name.split(".")[0] == GRAD_OUTPUT for name in self.inputs):
            raise InputError(
                f"A backward pass needs the input {GRAD_OUTPUT!r}, the gradient that the kernel "
                "was given. Add it to `inputs` under that name."
            )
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
            if self._function._definition and differ_by_ones(tensor.shape, outputs[name].shape):
                tensors[name] = tensor.reshape(outputs[name].shape)
            elif tuple(tensor.shape) != outputs[name].shape:
                raise InputError(
                    f"{label} has shape {tuple(tensor.shape)}, but {self.op} gives "
                    f"{outputs[name].shape}. Check whether it was captured flat, transposed or "
                    "with padding."
                )
        return tensors

    @property
    def _arguments(self) -> dict[str, Any]:
        return super()._arguments | {"inputs": self.inputs | self._absent}

    def _replace(self, **changes: Any) -> Self:
        inputs = changes.pop("inputs", self.inputs)
        absent = {} if "op" in changes else {n: None for n in self._absent if n not in inputs}
        return super()._replace(inputs={**inputs, **absent}, **changes)

    @property
    def _op(self) -> Function:
        return self._function

    @property
    def _own_parameters(self) -> Collection[str]:
        return () if self._function._definition is None else self._function._definition.parameters

    def _structured(self, tensors: Mapping[str, Any]) -> Any:
        """Tensors by output name, in the structure that the op returns; None for any left out."""
        if self._function._is_backward:
            return dict(tensors)
        return with_leaves(self._trace.call.structure, lambda name, _: tensors.get(name))

    def _tensors(self) -> list[Array]:
        tables = (node.value for node in self._program.nodes if node.kind == "constant")
        return [*super()._tensors(), *tables]

    def _type_of(self, output: str) -> tuple[Shape, Format]:
        """As the kernel gave it, or else as the function returns it."""
        given = self._outputs.get(output)
        fmt = self._returned_format(output) if given is None else format_of(given.dtype)
        return self._program.outputs[output].shape, fmt


def refuse_missing(names: list[str], what: str, op: str) -> None:
    if names:
        raise InputError(
            f"{what} has nothing for {listing([repr(name) for name in names], 12)} among the "
            f"outputs of {op}. Give it the same structure, with None for an output to leave out."
        )


def _mentions(tree: Any, name: str) -> bool:
    if not isinstance(tree, Mapping | tuple | list):
        return True
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return any(
        name == str(key) or (name.startswith(f"{key}.") and _mentions(item, name[len(f"{key}.") :]))
        for key, item in items
    )
