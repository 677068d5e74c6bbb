"""The case itself."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np

from numtoolkit._case import outputs, parameters
from numtoolkit._case.file import Undefined, read_case, to_record
from numtoolkit._case.integers import refuse_long_integers
from numtoolkit._case.outputs import UNCHANGEABLE, Destination, FixedDict
from numtoolkit._case.parameters import CASE_PARAMETERS, as_text, is_plain, parameters_for, plain
from numtoolkit._causes import CAUSES
from numtoolkit._engine.binding import bind
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.tensors import as_tensor
from numtoolkit._errors import InputError
from numtoolkit._files.buffers import checked_path, naming
from numtoolkit._files.safetensors import safetensors_bytes, write_safetensors
from numtoolkit._floats.arrays import Array, PrintedArray, Shape
from numtoolkit._floats.formats import FLOAT32, FLOAT64, Format, format_of
from numtoolkit._floats.rounding import Store
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.program import INDICES, SINGLE, Program
from numtoolkit._graph.structure import unviewed
from numtoolkit._importers.formula import Formula, along_rows, with_parameters_in
from numtoolkit._importers.function import Absent, Function, OpName, Trace, as_function, type_text
from numtoolkit._importers.tracing import GRAD_OUTPUT, Tracing, named_leaves, with_leaves
from numtoolkit._ops.definition import REGISTRY, Op


class Case:
    """An op, its inputs, and what a kernel made of them.

    The op is a PyTorch, JAX or NumPy function, a built-in op's name, or an `op`. For a function,
    `actual` has the structure that it returns, with None for an output to leave out.
    `expected` and `tolerance` are the failing test's. `indices` go with a selection's values.
    `destination` is the buffer around a strided output, which then stands in for `actual`.
    `allow` lists causes that the kernel is meant to have.
    Other keywords are the op's parameters. Tensors stay on their device, and are not copied
    unless the case is investigated.
    """

    __module__ = "numtoolkit"
    _file_name: str | None = None  # of the file that it was loaded from
    _has_code = True  # if not, it came from a file, and its program holds only for these shapes
    _is_function = False  # or a formula that is more than rows of one shape, or a gradient
    _undefined: Undefined | None = None
    _is_backward = False
    _absent: dict[str, Any] = FixedDict()  # the inputs of a function that are None
    _outputs: dict[str, Array]  # the kernel's tensors, by the names of the program's outputs
    _expected: dict[str, Array] = FixedDict()
    _is_derived = False  # whether it came from a file or another case, and not from a test
    _is_copy = _is_kept = False  # whether its tensors are its own, and whether it has failed
    _has_changed: Callable[[], bool] | None = None  # for one that has failed, and is no copy

    def __init__(
        self,
        /,
        op: str | Op | Function | Callable[..., Any],
        inputs: Mapping[str, Array],
        actual: Any = None,
        *,
        expected: Any = None,
        tolerance: tuple[float, float] | str | None = None,
        indices: Array | None = None,
        destination: Destination | Mapping[str, Any] | None = None,
        note: str | None = None,
        **params: Any,
    ) -> None:
        function = None if isinstance(op, Undefined) else as_function(op)
        is_structured = function is not None and not function._formula
        if not isinstance(inputs, Mapping):
            raise InputError(
                f"`inputs` is a {type(inputs).__name__}, but must name each tensor: {{'x': x}}."
            )
        if not isinstance(note, str | None):
            raise InputError(f"note={note!r} must be a string.")
        if is_structured and GRAD_OUTPUT in inputs:
            seeds = named_leaves(inputs[GRAD_OUTPUT], GRAD_OUTPUT)
            inputs = {n: t for n, t in inputs.items() if n != GRAD_OUTPUT} | dict(seeds)
        if isinstance(op, OpName):
            inputs = {name: None for name in op.absent if name not in params} | dict(inputs)
        given = {n: outputs.checked_tensor(t, n) for n, t in inputs.items() if t is not None}
        self.inputs: dict[str, Array] = FixedDict(given)
        self.destination = view = outputs.checked_destination(destination)
        self.actual = outputs.checked_output(actual, "actual", is_structured, view)
        self.expected = outputs.checked_output(expected, "expected", is_structured)
        self.indices = None if indices is None else as_tensor(indices, "indices")
        self.tolerance, self.note = parameters.checked_tolerance(tolerance), note
        self.origin: dict[str, str] = {}
        if function is None:
            self._undefined = op  # type: ignore[assignment]
            self.params: dict[str, Any] = FixedDict({k: plain(v) for k, v in params.items()})
            self._outputs = dict(named_leaves({SINGLE: self.actual, INDICES: self.indices}))
            return
        self.params = FixedDict(parameters_for(function, inputs, params, indices is not None))
        self._trace_with(function._for(inputs.values()), inputs)
        if self._is_derived:
            return
        if self._is_function and not self._is_backward and len(self._program.outputs) > 1:
            outputs.refuse_missing(self._program.outputs, actual, "`actual`", self.op)
        # A part of a model is judged on recorded tensors, of which equal ones may be shared.
        if (self._has_code or isinstance(op, OpName)) and not (view and view.before is view.after):
            own = dict(named_leaves(actual)) | {INDICES: indices}
            written = {n: t if own.get(n) is None else own[n] for n, t in self._outputs.items()}
            outputs.refuse_overwritten(self._program, inputs, written)

    def _trace_with(self, function: Function, given: Mapping[str, Any]) -> None:
        """Make the program, and match the kernel's tensors with its outputs."""
        definition = function._definition
        if definition is not None and definition.index_twin:
            function = replace(function, _code=Formula(definition, self.indices is not None))
        devices = {n: t.device for n, t in given.items() if hasattr(t, "is_cuda")}
        strides = {(n, tuple(given[n].shape)): given[n].stride() for n in devices}
        if earlier := function._earlier:  # a case's own tensors no longer say
            devices = {**earlier.call.devices, **devices}
            strides = {**earlier.call.strides, **strides}
        absent = {name: None for name, tensor in given.items() if tensor is None}
        own = definition.parameters if definition else ()
        params = {n: v for n, v in self.params.items() if n not in CASE_PARAMETERS or n in own}
        wanted = outputs.wanted_gradients(function, self.inputs, self.actual)
        call = Tracing(function._code, self.inputs, absent | params, wanted, devices, strides)
        self._function = function = replace(function, _earlier=function._trace(call))
        self._is_function, self._is_backward = not self._trace.geometry, function._is_backward
        self._has_code = not isinstance(function._code, Absent)
        self._absent = absent if self._is_function else {}
        indices = None if self.indices is None else {INDICES: self.indices}
        values = outputs.matched(function, "actual", self.actual)
        self._outputs = values | outputs.matched(function, "indices", indices)
        expected = outputs.matched(function, "expected", self.expected).items()
        self._expected = {n: t.reshape(self._program.outputs[n].shape) for n, t in expected}
        if function._formula:
            types = {name: self._type_of(name)[1] for name in self._program.outputs}
            outputs.check_types(function._formula, self._trace, types, self.params.get("to"))

    @cached_property
    def _function(self) -> Function:
        """The op, traced. It is set when the case is made, unless the op is not defined."""
        raise InputError(_undefined(self.op))

    @property
    def _trace(self) -> Trace:
        return cast(Trace, self._function._earlier)

    @cached_property
    def _program(self) -> Program:
        program, given = self._trace.program, self._outputs.items()
        shapes = [(n, tuple(t.shape)) for n, t in given if t.shape != program.outputs[n].shape]
        return outputs.in_shapes(program, tuple(shapes)) if shapes else program

    @property
    def op(self) -> str:
        """The op's name. Given to `Case`, it stands for the op itself."""
        if isinstance(op := self._op, Undefined):
            return op.name
        name = OpName(op.name)
        name.function, name.absent = op, tuple(self._absent)
        return name

    def _require_unchanged(self) -> None:
        if self._has_changed is not None and self._has_changed():
            raise InputError(
                f"The tensors of {self} have changed since it failed, as when a buffer is used "
                "again. Make the case of clones, or make a new one for the new values."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if (name in vars(self) or name == "op") and name not in ("note", "origin"):
            raise AttributeError(UNCHANGEABLE)
        super().__setattr__(name, value)

    @cached_property
    def _plain_inputs(self) -> dict[str, Array]:
        inputs = {name: _plain(tensor) for name, tensor in self.inputs.items()}
        if self._is_function:
            refuse_long_integers(self._program, inputs)
        return inputs

    @cached_property
    def _float_formats(self) -> set[Format]:
        """Those of its tensors, and of a function's weights."""
        tensors = (*self.inputs.values(), *self._outputs.values())
        weights = (n.format for n in self._program.nodes if n.kind == "constant" and n.name)
        formats = (*(format_of(tensor.dtype) for tensor in tensors), *weights)
        return {fmt for fmt in formats if fmt is not None and not fmt.is_integer}

    @cached_property
    def _working(self) -> Format:
        """A formula works in float64 if any tensor is, and a function if nothing is narrower."""
        if declared := self.params.get("accumulate"):
            return format_of(declared)
        if self._is_function:
            casts = {node.format for node in self._program.nodes if node.kind == "cast"}
            return FLOAT64 if {*self._float_formats, *casts} == {FLOAT64} else FLOAT32
        return FLOAT64 if FLOAT64 in (*self._float_formats, self._type_of(SINGLE)[1]) else FLOAT32

    def _problem_of(self, output: str, actual: Array = None) -> Problem:
        """Return the problem of an output, with another tensor if one is given."""
        return self._bound(output, None, self._outputs.get(output) if actual is None else actual)

    def _bound(self, output: str, root: Node | None = None, actual: Array = None) -> Problem:
        """Return the same with no tensor but the one given, and so with no tie taken from it."""
        root, fmt = root or self._program.outputs[output], self._type_of(output, actual)[1]
        settings: Mapping[str, Any] = {}
        if self._function._definition is not None:
            root = with_parameters_in(root, self._working)
            settings = {} if output == INDICES else self.params
        source = unviewed(root).format if root.is_stored and not self._is_function else None
        overflow: Any = "wrap" if fmt.is_integer and source and source.is_integer else "default"
        mode = settings.get("rounding", "toward_zero" if fmt.is_integer else "nearest_even")
        store = Store(fmt, mode, "clamp" if settings.get("clamp") else overflow)
        # A formula says every rounding that it allows. A function's kernel may keep 16-bit steps.
        narrow = (f for f in self._float_formats if f.dtype.itemsize == 2 and self._is_function)
        storage = min(narrow, key=lambda one: one.precision, default=None)
        tensors = {**self.inputs, ACTUAL: actual}.items()
        printed = {n: t.uncertainty for n, t in tensors if getattr(t, "uncertainty", None)}
        given = self._plain_inputs, _plain(actual), store, self._working, storage, printed
        problem = bind(root, *given, is_declared="accumulate" in self.params)
        problem.refuse_unrepresentable()
        return problem

    @cached_property
    def _problems(self) -> dict[str, Problem]:
        """For each output that was given, or else for all."""
        return {name: self._problem_of(name) for name in self._outputs or self._program.outputs}

    @cached_property
    def _other_forms(self) -> list[tuple[str, Node, str | None, bool]]:
        """A user's `.form`s: the description, normal form, fix and whether it has more steps."""
        geometry, definition = self._trace.geometry, self._function._definition
        if geometry is None or definition is None:
            return []
        found = []
        for form in definition.forms:
            formula = definition.trace(self.inputs, self.params, form)
            if not formula.is_program:
                root = along_rows(formula, geometry)
                if (root := self._bound(SINGLE, root).root).shape == self._bound(SINGLE).shape:
                    found.append((form.description, root, form.fix, form.has_more_steps))
        return found

    @property
    def _arguments(self) -> dict[str, Any]:
        names = ("actual", "expected", "tolerance", "indices", "destination", "note")
        given = {name: getattr(self, name) for name in (*names, "params", "origin")}
        return {"op": self._op, "inputs": {**self.inputs, **self._absent}} | given

    @property
    def _op(self) -> Function | Undefined:
        """With its program, unless it is a formula in one shape."""
        if self._undefined or self._is_function:
            return self._undefined or self._function
        return replace(self._function, _earlier=None)

    @classmethod
    def _from_arguments(cls, arguments: Mapping[str, Any], is_derived: bool = True) -> Self:
        rest = dict(arguments)
        params, origin = rest.pop("params"), rest.pop("origin")
        for name in params.keys() & rest.keys():
            raise InputError(f"{name!r} cannot be a parameter: it is a part of the case itself.")
        case = object.__new__(cls)
        case._is_derived = is_derived
        cls.__init__(case, **rest, **params)
        case.origin = {str(key): str(value) for key, value in origin.items()}
        return case

    def _replace(self, **changes: Any) -> Self:
        """Return a copy with other arguments. `params` and `origin` are replaced as a whole."""
        inputs = changes.pop("inputs", self.inputs)
        absent = {} if "op" in changes else {n: None for n in self._absent if n not in inputs}
        return self._from_arguments(self._arguments | changes | {"inputs": {**inputs, **absent}})

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_bytes, (self._to_bytes(),)

    def _to_bytes(self) -> bytes:
        self._require_unchanged()
        return safetensors_bytes(*to_record(self._arguments))

    @property
    def allow(self) -> tuple[str, ...]:
        """The causes that the kernel is meant to have."""
        return () if "allow" in self._own_parameters else tuple(self.params.get("allow", ()))

    @property
    def _own_parameters(self) -> Collection[str]:
        """The op's, which shadow any of the same name that a case has."""
        definition = None if self._undefined else self._function._definition
        return () if definition is None else definition.parameters

    @property
    def _bisected_for(self) -> str | None:
        """The cause that a larger case showed, if this one was cut from it."""
        return cause if (cause := self.origin.get("bisected_for")) in CAUSES else None

    @property
    def _is_modelled(self) -> bool:
        """Whether `actual` came from a model of the kernel."""
        return self.origin.get("actual") == "model"

    def save(
        self, path: str | os.PathLike[str], *, origin: Mapping[str, str] | None = None
    ) -> None:
        """Write one safetensors file, atomically. `origin` adds facts such as a test's name."""
        self._require_unchanged()
        facts = self.origin | {str(key): str(value) for key, value in (origin or {}).items()}
        write_safetensors(checked_path(path), *to_record(self._arguments | {"origin": facts}))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Case":
        """Open a saved case, or the one in an HTML report. Large tensors are memory-mapped."""
        arguments = read_case(checked_path(path))
        with naming(path):
            case = cls._from_arguments(arguments)
        if isinstance(op := case._op, Undefined):
            warnings.warn(_undefined(case.op), stacklevel=2)
        elif op._definition and op._definition.is_stored and op._definition.name in REGISTRY:
            warnings.warn(
                f"{path} holds another formula for {op._definition.name!r} than the op that is "
                "defined here, and is judged by its own. For yours, make a case of its tensors.",
                stacklevel=2,
            )
        case._file_name = os.path.basename(path)
        return case

    @classmethod
    def from_onnx(cls, folder: str | os.PathLike[str]) -> "Case":
        """Return the case in an ONNX test folder, with the stored output as `expected`."""
        from numtoolkit._vendors.onnx_folder import case_arguments

        return cls(**case_arguments(checked_path(folder)))

    @classmethod
    def from_miopen(cls, command: str, dumps: str | os.PathLike[str] | None = None) -> "Case":
        """Return the case that an MIOpenDriver line runs, from its dumps or from its generator."""
        from numtoolkit._vendors.miopen import case_arguments

        return cls(**case_arguments(command, None if dumps is None else checked_path(dumps)))

    def __repr__(self) -> str:
        parts = [f"{name}: {type_text(tensor)}" for name, tensor in self.inputs.items()]
        parts += [f"{n}={v if is_plain(v) else as_text(v)!r}" for n, v in self.params.items()]
        values = self._values.items()
        results = ", ".join(
            f"{name}: {type_text(t)}" if name else type_text(t) for name, t in values
        )
        return f"{self.op}({', '.join(parts)}){f' -> {results}' if results else ''}"

    def _tensors(self) -> list[Array]:
        """Return those that its file would hold."""
        buffer = self.destination and self.destination.after
        parts = self.inputs, self.actual, self.expected, self.indices, buffer
        nodes = () if self._undefined else self._program.nodes
        constants = [node.value for node in nodes if node.kind == "constant"]
        return [tensor for _, tensor in named_leaves((parts, constants))]

    def _type_of(self, output: str, given: Array = None) -> tuple[Shape, Format]:
        """Return the shape and type that the kernel gave, or else that the op returns."""
        fmt = self._program.formats.get(output)
        given = self._outputs.get(output) if given is None else given
        if given is not None and not (fmt and fmt.dtype == format_of(given.dtype).dtype):
            fmt = format_of(given.dtype)
        return self._program.outputs[output].shape, fmt or self._working

    def _structured(self, tensors: Mapping[str, Any]) -> Any:
        """Return tensors in the structure that the op returns, with None for any left out."""
        if self._is_backward:
            return dict(tensors)
        return with_leaves(self._trace.call.structure, lambda name, _: tensors.get(name))

    @property
    def _values(self) -> dict[str, Array]:
        """The outputs that `actual` holds."""
        return {name: tensor for name, tensor in self._outputs.items() if name != INDICES}


def _plain(tensor: Array) -> Array:
    return np.asarray(tensor) if isinstance(tensor, PrintedArray) else tensor


def _from_bytes(data: bytes) -> Case:
    return Case._from_arguments(read_case(data))


def _undefined(op: str) -> str:
    return (
        f"The op {op!r} is not defined here, and its file holds only its name. Define it with "
        "@nt.op and load the case again. Until then, nt.compare can still take its tensors."
    )
