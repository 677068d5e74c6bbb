"""The case itself."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, NoReturn, Self, cast

import numpy as np

from numtoolkit._case.destination import Destination
from numtoolkit._case.file import Undefined, read_case, to_record
from numtoolkit._case.overlap import any_overlap, refuse_overwritten
from numtoolkit._case.parameters import (
    as_text,
    checked_parameters,
    checked_tolerance,
    is_plain,
    plain,
)
from numtoolkit._case.plan import Plan, make_plan
from numtoolkit._causes import CAUSES
from numtoolkit._engine.programs.problem import ProgramProblem
from numtoolkit._engine.tensors import as_tensor, native
from numtoolkit._errors import InputError
from numtoolkit._files.paths import checked_path
from numtoolkit._files.safetensors import safetensors_bytes, write_safetensors
from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._floats.printed import PrintedArray, Uncertainty, with_uncertainty
from numtoolkit._importers.formula import needs_program
from numtoolkit._importers.function import Function, is_function
from numtoolkit._importers.tracing import named_leaves
from numtoolkit._ops.definition import REGISTRY, Definition, Op, OpName, definition_of
from numtoolkit._program.program import INDICES, SINGLE, Program

_UNCHANGEABLE = (
    "A case is checked when it is made, and cannot be changed. Make another: "
    "nt.Case(case.op, case.inputs, actual, **case.params)."
)


class FixedDict(dict[str, Any]):
    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(_UNCHANGEABLE)

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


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
    _is_traced = False  # whether the op is a function, whose steps have source lines
    _is_backward = False
    _absent: dict[str, Any] = FixedDict()  # the inputs of a function that are None
    _is_derived = False  # whether it came from a file or another case, and not from a test
    _is_copy = _is_kept = False  # whether its tensors are its own, and whether it has failed
    _has_changed: Callable[[], bool] | None = None  # for one that has failed, and is no copy

    def __new__(cls, /, op: object = None, inputs: Any = None, *_: Any, **params: Any) -> "Case":
        from numtoolkit._case.function_case import FunctionCase

        return super().__new__(FunctionCase if _is_program(op, inputs, params) else cls)

    def __init__(
        self,
        /,
        op: str | Op | Function | Callable[..., Any],
        inputs: Mapping[str, Array],
        actual: Array | None = None,
        *,
        expected: Array | None = None,
        tolerance: tuple[float, float] | str | None = None,
        indices: Array | None = None,
        destination: Destination | Mapping[str, Any] | None = None,
        note: str | None = None,
        **params: Any,
    ) -> None:
        definition = definition_of(op)
        self._take(inputs, actual, expected, tolerance, indices, destination, note)
        self._name = definition.name
        self._definition: Definition | None = definition
        if indices is not None and definition.index_twin is None:
            raise InputError(
                f"`indices` go with the values of min, max or absmax, not with {self.op}. "
                "For an op that gives indices alone, pass them as `actual`."
            )
        checked = checked_parameters(definition, params, indices is not None)
        self.params: dict[str, Any] = FixedDict(checked)
        geometry = self._plan.geometry
        if self.expected is not None:
            geometry.place_output("expected", self.expected)
        if written := self._written({SINGLE: actual, INDICES: indices}):
            given = {name: inputs[name] for name in self.inputs}
            if any_overlap(given, written):  # only then is the program worth making
                refuse_overwritten(self._program, given, written)

    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]  # the signature that help shows

    def _take(
        self,
        inputs: Mapping[str, Array],
        actual: Array | None,
        expected: Array | None,
        tolerance: object,
        indices: Array | None,
        destination: Destination | Mapping[str, Any] | None,
        note: str | None,
    ) -> None:
        if not isinstance(inputs, Mapping):
            raise InputError(
                f"`inputs` is a {type(inputs).__name__}, but must name each tensor: {{'x': x}}."
            )
        if not isinstance(note, str | None):
            raise InputError(f"note={note!r} must be a string.")
        given = {name: _tensor(value, name) for name, value in inputs.items() if value is not None}
        self.inputs: dict[str, Array] = FixedDict(given)
        self.destination = _destination(destination)
        self.actual = self._as_output(actual, "actual", self.destination)
        self.expected = self._as_output(expected, "expected")
        self.indices = None if indices is None else as_tensor(indices, "indices")
        self.tolerance = checked_tolerance(tolerance)
        self.note = note
        self.origin: dict[str, str] = {}

    def _written(self, given: Mapping[str, Any]) -> dict[str, Array]:
        """Return the test's own tensors that the kernel wrote, by the names of the outputs."""
        if self._is_derived or (
            self.destination and self.destination.before is self.destination.after
        ):
            return {}
        return {n: t if given.get(n) is None else given[n] for n, t in self._outputs.items()}

    @property
    def op(self) -> str:
        """The op's name. Given to `Case`, it stands for the op itself."""
        if isinstance(op := self._op, Undefined):
            return op.name
        name = OpName(op.name)
        name.op, name.absent = op, tuple(self._absent)
        return name

    def _require_unchanged(self) -> None:
        if self._has_changed is not None and self._has_changed():
            raise InputError(
                f"The tensors of {self} have changed since it failed, as when a buffer is used "
                "again. Make the case of clones, or make a new one for the new values."
            )

    @staticmethod
    def _as_output(given: Any, name: str, destination: Destination | None = None) -> Any:
        return checked_output(given, name, destination)

    def __setattr__(self, name: str, value: Any) -> None:
        if (name in vars(self) or name == "op") and name not in ("note", "origin"):
            raise AttributeError(_UNCHANGEABLE)
        super().__setattr__(name, value)

    @cached_property
    def _outputs(self) -> dict[str, Array]:
        """The kernel's tensors, by the names of the program's outputs."""
        tensors = {SINGLE: self.actual, INDICES: self.indices}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    @cached_property
    def _expected(self) -> dict[str, Array]:
        return {} if self.expected is None else {SINGLE: self.expected}

    @cached_property
    def _plans(self) -> dict[str, Plan]:
        """For each output that is judged as one formula."""
        definition = self._defined
        plans = {SINGLE: self._plan_for(definition, self.actual, "actual")}
        if self.indices is not None:
            twin = definition_of(definition.index_twin)
            plans[INDICES] = self._plan_for(twin, self.indices, "indices", to=None, clamp=False)
        return plans

    @property
    def _plan(self) -> Plan:
        return next(iter(self._plans.values()))

    @property
    def _defined(self) -> Definition:
        if self._definition is None:
            raise InputError(_undefined(self.op))
        return self._definition

    def _plan_for(self, definition: Definition, actual: Array, name: str, **changes: Any) -> Plan:
        inputs = {n: t for n, t in self.inputs.items() if n != "prior" or name != "indices"}
        printed = _uncertainties({**self.inputs, "actual": actual})
        inputs = {n: np.asarray(t) if isinstance(t, PrintedArray) else t for n, t in inputs.items()}
        actual = np.asarray(actual) if isinstance(actual, PrintedArray) else actual
        return make_plan(definition, inputs, actual, self.params | changes, printed, name)

    @cached_property
    def _program(self) -> Program:
        outputs = {name: plan.lowered(self.inputs) for name, plan in self._plans.items()}
        formats = {name: plan.problem.store.format for name, plan in self._plans.items()}
        return Program(outputs, formats=formats)

    @cached_property
    def _problem(self) -> ProgramProblem:
        return self._problem_for(self._outputs)

    def _problem_for(self, outputs: Mapping[str, Array]) -> ProgramProblem:
        given = self.inputs, outputs
        inputs, actual = ({n: as_tensor(t, n) for n, t in tensors.items()} for tensors in given)
        accumulate = self.params.get("accumulate")
        working = None if accumulate is None else format_of(accumulate)
        return ProgramProblem(self._program, inputs, actual, working).but(
            printed_inputs=_uncertainties(self.inputs), printed_outputs=_uncertainties(outputs)
        )

    @property
    def _arguments(self) -> dict[str, Any]:
        names = ("inputs", "actual", "expected", "tolerance", "indices", "destination", "note")
        return {"op": self._op} | {n: getattr(self, n) for n in (*names, "params", "origin")}

    @property
    def _op(self) -> Op | Function | Undefined:
        return Undefined(self._name) if self._definition is None else Op(self._definition)

    @classmethod
    def _from_arguments(cls, arguments: Mapping[str, Any], is_derived: bool = True) -> "Case":
        rest = dict(arguments)
        params, origin = rest.pop("params"), rest.pop("origin")
        for name in params.keys() & rest.keys():
            raise InputError(f"{name!r} cannot be a parameter: it is a part of the case itself.")
        if not isinstance(rest["op"], Undefined):
            case = Case.__new__(Case, **rest, **params)
            case._is_derived = is_derived
            case.__init__(**rest, **params)  # type: ignore[misc]
        else:
            case = object.__new__(Case)
            case._name = rest.pop("op").name
            case._take(**rest)
            case._definition, case.params = (
                None,
                FixedDict({k: plain(v) for k, v in params.items()}),
            )
        case.origin = {str(key): str(value) for key, value in origin.items()}
        return case

    def _replace(self, **changes: Any) -> Self:
        """A copy with other arguments. `params` and `origin` are each replaced as a whole."""
        return cast(Self, self._from_arguments(self._arguments | changes))

    def _with_plans(self, plans: Mapping[str, Plan]) -> Self:
        """A copy that is judged by these, or without any by its program's stages.

        It saves, and is cut down, as this one is.
        """
        other = object.__new__(type(self))
        vars(other).update(vars(self), _plans=dict(plans))
        if not plans:  # from which it is made
            vars(other)["_program"] = self._program
        return other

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
        return () if self._definition is None else self._definition.parameters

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
        try:
            case = cls._from_arguments(arguments)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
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
        """The case in an ONNX test folder, with the stored output as `expected`."""
        from numtoolkit._vendors.onnx_folder import case_arguments

        return cls(**case_arguments(checked_path(folder)))

    @classmethod
    def from_miopen(cls, command: str, dumps: str | os.PathLike[str] | None = None) -> "Case":
        """The case that an MIOpenDriver line runs, from its dump files or from its generator."""
        from numtoolkit._vendors.miopen import case_arguments

        return cls(**case_arguments(command, None if dumps is None else checked_path(dumps)))

    def __repr__(self) -> str:
        def show(tensor: Array) -> str:
            return f"{format_of(tensor.dtype)}[{', '.join(map(str, tensor.shape))}]"

        parts = [f"{name}: {show(tensor)}" for name, tensor in self.inputs.items()]
        parts += [f"{n}={v if is_plain(v) else as_text(v)!r}" for n, v in self.params.items()]
        outputs = self._values.items()
        results = ", ".join(f"{name}: {show(t)}" if name else show(t) for name, t in outputs)
        return f"{self.op}({', '.join(parts)}){' -> ' * bool(results)}{results}"

    def _tensors(self) -> list[Array]:
        """Those that its file would hold."""
        buffer = self.destination and self.destination.after
        parts = self.inputs, self.actual, self.expected, self.indices, buffer
        return [tensor for _, tensor in named_leaves(parts)]

    def _type_of(self, output: str) -> tuple[Shape, Format]:
        plan = self._plans[output]
        return plan.shape, plan.problem.store.format

    def _returned_format(self, output: str) -> Format:
        return self._program.formats.get(output) or self._problem.working

    def _structured(self, tensors: Mapping[str, Any]) -> Any:
        """Tensors by output name, as `actual` holds them."""
        return tensors.get(SINGLE)

    @property
    def _values(self) -> dict[str, Array]:
        """The outputs that `actual` holds."""
        return {name: tensor for name, tensor in self._outputs.items() if name != INDICES}


def _uncertainties(tensors: Mapping[str, Array]) -> dict[str, Uncertainty]:
    return {n: t.uncertainty for n, t in tensors.items() if getattr(t, "uncertainty", None)}


def _is_program(op: object, inputs: object, params: Mapping[str, Any]) -> bool:
    if is_function(op):
        return True
    definition = definition_of(op)
    if definition.is_built_in or not isinstance(inputs, Mapping):
        return False
    own = {name: value for name, value in params.items() if name in definition.parameters}
    own = checked_parameters(definition, own, has_indices=False)
    given = [n for n, needed in definition.inputs.items() if needed or inputs.get(n) is not None]
    return needs_program(definition.trace(given, own))


def _from_bytes(data: bytes) -> Case:
    return Case._from_arguments(read_case(data))


def _tensor(value: object, name: str) -> Array:
    tensor = as_tensor(value, name)
    printed = value.uncertainty if isinstance(value, PrintedArray) else None
    return with_uncertainty(tensor, printed) if printed else tensor


def _destination(given: object) -> Destination | None:
    if isinstance(given, Destination | None):
        return given
    try:
        return Destination(**given)  # type: ignore[arg-type]
    except TypeError:
        raise InputError(
            f"`destination` is a {type(given).__name__} that does not describe a view. "
            "Pass nt.Destination(before, after, shape, strides, offset)."
        ) from None


def checked_output(tensor: Array | None, name: str, destination: Destination | None) -> Array:
    given = None if tensor is None else _tensor(tensor, name)
    if destination is None:
        return given
    view = destination._view(destination.after)
    if given is not None and (given.shape, native(given).tobytes()) != (view.shape, view.tobytes()):
        raise InputError(
            "`actual` is not what the destination's view holds afterwards. "
            "Leave `actual` out, or check the view's shape, strides and offset."
        )
    return view


def _undefined(op: str) -> str:
    return (
        f"The op {op!r} is not defined here, and its file holds only its name. Define it with "
        "@nt.op and load the case again. Until then, nt.compare can still take its tensors."
    )
