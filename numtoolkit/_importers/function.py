"""A reference function, how it becomes a program, and the other calls that this holds for."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from types import CodeType
from typing import Any, NoReturn

from numtoolkit._engine.tensors import native
from numtoolkit._errors import InputError, unknown
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import format_of
from numtoolkit._graph.program import Listing, Program
from numtoolkit._importers.formula import Formula, Geometry
from numtoolkit._importers.tracing import Tracing, is_users, parameters_in
from numtoolkit._ops.definition import PROGRAM_OPS, Definition, Op, definition_of, is_program_op
from numtoolkit._wording import listing

# Each of these modules has `trace(tracing)`, which gives the outputs' nodes by name.
_IMPORTERS = {"torch": "pytorch", "jax": "jaxpr", "numpy": "numpy_calls", "own": "formula"}
_IMPORTERS["onnx"] = "onnx.graph"


@dataclass(frozen=True, eq=False)
class Trace:
    program: Program
    call: Tracing
    geometry: Geometry | None = None  # of a formula along the rows of one shape

    def difference(self, call: Tracing) -> str | None:
        """Why the program says nothing of another call, if it does not."""
        ours = self.call
        if call.inputs.keys() != ours.inputs.keys():
            return f"it was traced for the inputs {listing(list(ours.inputs), 12)}"
        for name, tensor in call.inputs.items():
            if (before := type_text(ours.inputs[name])) != type_text(tensor):
                return f"it was traced for `{name}` as {before}, not {type_text(tensor)}"
        for key in call.strides.keys() & ours.strides.keys():
            if call.strides[key] != ours.strides[key]:
                return f"it was traced for `{key[0]}` with the strides {ours.strides[key]}"
        for name in sorted(call.params.keys() ^ ours.params.keys()):
            return f"it was traced {'with' if name in ours.params else 'without'} `{name}`"
        for name, value in call.params.items():
            if not _is_same_setting(value, ours.params[name]):
                return f"it was traced with {name}={ours.params[name]!r}"
        for name in sorted(set(call.gradients or ()) - self.program.outputs.keys()):
            return f"it holds no gradient of `{name}`"
        if self.program.follows_values and not _have_same_bits(call.inputs, ours.inputs):
            return "the steps that it takes depend on the values that it was traced for"
        return None


def type_text(tensor: Array) -> str:
    return f"{format_of(tensor.dtype)}{list(tensor.shape)}"


def _is_same_setting(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_is_same_setting, a, b))
    return a is b or (isinstance(a, int | float | str) and type(a) is type(b) and a == b)


def _have_same_bits(a: Mapping[str, Array], b: Mapping[str, Array]) -> bool:
    return all(t is b[n] or native(t).tobytes() == native(b[n]).tobytes() for n, t in a.items())


class Absent:
    """In the place of a function whose program came from a case file."""

    def __init__(self, name: str, signature: inspect.Signature) -> None:
        self.__name__, self.__signature__ = name, signature

    def __call__(self, **_: Any) -> NoReturn:
        raise InputError(f"{self.__name__} comes from a case file, which holds no code.")


@dataclass(frozen=True, repr=False)
class Function:
    """An op made by `nt.function` or `nt.backward`. Give it to `Case`."""

    _code: Callable[..., Any]
    _library: str | None = None  # None if the inputs are to say
    _is_backward: bool = False
    _earlier: Trace | None = None  # which stands in for the code wherever it holds

    @property
    def name(self) -> str:
        code = _unwrapped(self._code)
        name = getattr(code, "__name__", type(code).__name__).strip("<>")
        return f"backward({name})" if self._is_backward else name

    def __repr__(self) -> str:
        return self.name

    @property
    def _definition(self) -> Definition | None:
        """Of an op that is a formula."""
        return self._code.definition if isinstance(self._code, Formula) else None

    @property
    def _formula(self) -> Definition | None:
        """The same, but for a formula's gradient."""
        return None if self._is_backward else self._definition

    @property
    def _is_built_in(self) -> bool:
        return self._library == "own" and (self._definition is None or self._definition.is_built_in)

    @property
    def _signature(self) -> Mapping[str, inspect.Parameter]:
        return parameters_in(getattr(self._code, "forward", self._code))

    @property
    def _defaults(self) -> dict[str, Any]:
        return {n: p.default for n, p in self._signature.items() if p.default is not p.empty}

    def _for(self, tensors: Iterable[object]) -> "Function":
        """With the library that these inputs, as the user has them, belong to."""
        if self._library:
            return self
        torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
        given = [self._code, *tensors]
        if torch and any(isinstance(one, torch.Tensor | torch.nn.Module) for one in given):
            found = "torch"
        else:
            found = "jax" if jax and any(isinstance(one, jax.Array) for one in given) else "numpy"
        return replace(self, _library=found)

    def _trace(self, tracing: Tracing) -> Trace:
        is_formula = isinstance(code := self._code, Formula) and tracing.gradients is None
        if is_formula and (found := code.in_one_shape(tracing)):  # type: ignore[attr-defined]
            return Trace(found[0], tracing, found[1])
        if self._earlier is not None:
            if (difference := self._earlier.difference(tracing)) is None:
                program = self._earlier.program
                if tracing.gradients is not None:
                    outputs = {name: program.outputs[name] for name in tracing.gradients}
                    program = replace(program, outputs=outputs)
                return Trace(program, replace(tracing, structure=self._earlier.call.structure))
            if isinstance(self._code, Absent):
                raise InputError(
                    f"{self.name} comes from a case file, which holds its program and not its "
                    f"code, and {difference}. Make a case of the function itself: "
                    "nt.Case(function, case.inputs, case.actual, **case.params)."
                )
        importer = import_module(f"numtoolkit._importers.{_IMPORTERS[str(self._library)]}")
        outputs = importer.trace(tracing)
        if not outputs:
            raise InputError(f"{self.name} returns no tensor. Return what the kernel computes.")
        source = self._code if self._definition is None else self._definition.function
        program = Program(outputs, _listing(source), tracing.follows_values, tracing.formats)
        return Trace(program.tidied(), tracing)


def function(code: Callable[..., Any], library: str) -> Function:
    """Say which library a reference function is written in: "torch", "jax" or "numpy".

    That is needed only where the inputs do not say so, as for dumps, which load as NumPy arrays.
    """
    name = str(library).lower().replace("pytorch", "torch")
    if name not in ("torch", "jax", "numpy"):
        raise unknown("library", library, ("torch", "jax", "numpy"))
    made = as_function(code)
    return made if made._library == "own" else replace(made, _library=name)


def backward(op: object) -> Function:
    """The gradient of a function, an `op`, or a built-in op given by name.

    It takes the same inputs, and `grad_output`. A case's `actual` then maps the names of inputs to
    the gradients that the kernel gave.
    """
    forward = as_function(op)
    if forward._is_backward:
        raise InputError(f"{forward.name} is a gradient already. Second ones are not supported.")
    if isinstance(forward._code, Absent):
        raise InputError(
            f"{forward.name} comes from a case file, which holds no code to differentiate. "
            "Pass the function itself."
        )
    return replace(forward, _is_backward=True, _earlier=None)


class OpName(str):
    """A case's `op`: a name that goes on meaning that op, whatever else is so named."""

    function: Function
    absent: tuple[str, ...]  # the inputs that the case gave as None

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def as_function(op: object) -> Function:
    match op:
        case Function():
            return op
        case OpName():
            return op.function
        case Op():
            return Function(Formula(op._definition), "own")
        case str():
            code = PROGRAM_OPS[op] if is_program_op(op) else Formula(definition_of(op))
            return Function(code, "own")
    if not callable(op):
        raise InputError(f"{op!r} is not a function. Pass the test's reference function itself.")
    return Function(op)


def _unwrapped(code: Any) -> Any:
    while isinstance(code, functools.partial):
        code = code.func
    return inspect.unwrap(code)


@functools.lru_cache(64)
def _source_lines(code: CodeType, _file: str) -> tuple[list[str], int]:
    """Return its lines and the first one's number. Code from two files can compare equal."""
    return inspect.getsourcelines(code)


def _listing(code: Any) -> Listing | None:
    code = _unwrapped(code)
    code = _unwrapped(getattr(code, "forward", code))
    try:
        lines, first = _source_lines(code.__code__, file := code.__code__.co_filename)
        return Listing(file, first, "".join(lines)) if is_users(file) else None
    except (OSError, TypeError, AttributeError):  # built in, or typed at a prompt
        return None
