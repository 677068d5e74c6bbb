"""What an op is, how one is defined, and the registry of them."""

import functools
import inspect
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, overload

from numtoolkit._engine.memo import Memo
from numtoolkit._errors import InputError, unknown
from numtoolkit._graph.nodes import Node, Origin, written_at
from numtoolkit._ops.template import ONE, Steps, Template, Term, node_of, refuse, scalar, tensor

Function = Callable[..., Any]

# Names that a case gives its own meaning.
RESERVED = (
    *("op", "inputs", "actual", "expected", "tolerance", "indices", "destination", "note"),
    *("axis", "to", "accumulate", "rounding", "clamp", "params", "origin"),
)
SCALING = {"alpha": 1.0, "beta": 0.0}


@dataclass(frozen=True)
class OtherFormula:
    """Another way in which real kernels write an op."""

    function: Function
    description: str
    fix: str | None = None  # None for a healthy form
    has_more_steps: bool = False  # than the op; a finding about its steps then names the form


@dataclass(frozen=True, eq=False)
class Definition:
    name: str
    function: Function
    inputs: Mapping[str, bool]  # whether each is required
    parameters: Mapping[str, Any]  # with their defaults
    axis: int | tuple[int, ...] | None = -1  # the default; None is every axis
    along_axis: tuple[str, ...] = ()
    per_row: tuple[str, ...] = ()
    broadcast: bool = False
    scaled: bool = False  # takes alpha, beta and prior
    index_twin: str | None = None  # the op that gives the indices of this one's values
    returns_indices: bool = False
    is_built_in: bool = False
    is_stored: bool = False  # read from a case file, and so without its code
    forms: list[OtherFormula] = field(default_factory=list)

    def trace(
        self, given: Collection[str], settings: Mapping[str, Any], form: OtherFormula | None = None
    ) -> Template:
        """Return the formula for the inputs in `given` and the parameters in `settings`."""
        trace = functools.partial(self._trace, given, settings, form)
        # A user's op is traced anew, since its closure or globals may have changed.
        return _recall((self, form, *given, repr(settings)), trace) if self.is_built_in else trace()

    def _trace(
        self, given: Collection[str], settings: Mapping[str, Any], form: OtherFormula | None
    ) -> Template:
        arguments: dict[str, Any] = {
            name: Term(tensor(name, name in self.per_row)) if name in given else None
            for name in self.inputs
        }
        for name, default in self.parameters.items():
            value = settings.get(name, default)
            arguments[name] = Term(scalar(value, name)) if isinstance(default, float) else value
        try:
            result = (form.function if form else self.function)(Steps(), **arguments)
        except (TypeError, AttributeError) as error:
            refuse(f"what {self.name!r} does here: {type(error).__name__}: {error}".rstrip("."))
        if not (isinstance(result, Term) and Template(node_of(result)).find("input")):
            raise InputError(
                f"{self.name!r} returns {result!r}, but must return one value computed from its "
                "inputs. Define an op for each output."
            )
        if self.scaled:
            alpha, beta = (settings.get(name, default) for name, default in SCALING.items())
            if alpha != 1:
                result = Term(scalar(alpha, "alpha")) * result
            if beta != 0:  # as in BLAS, a zero beta does not read the prior, even if it is NaN
                prior = tensor("prior", node_of(result).shape == ONE)
                result = result + Term(scalar(beta, "beta")) * Term(prior)
        return Template(node_of(result))


class Op:
    """An op made by `op`. Give it, or its name, to `Case`."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self.name = definition.name
        self.__doc__ = definition.function.__doc__

    def __repr__(self) -> str:
        inputs = self._definition.inputs
        return f"{self.name}({', '.join(inputs)}) = {self._definition.trace(inputs, {})}"

    def form(self, description: str, *, fix: str | None = None) -> Callable[[Function], Function]:
        """Decorate another way to write the op, with the same arguments, for the replay to try.

        With `fix`, the form is one that cancels or underflows, and is an `unstable_formula`.
        """

        def add(function: Function) -> Function:
            definition, form = self._definition, OtherFormula(function, description, fix)
            usual, other = (definition.trace(definition.inputs, {}, f) for f in (None, form))
            is_new = sum(node.rounds for node in other.nodes) > sum(n.rounds for n in usual.nodes)
            definition.forms.append(replace(form, has_more_steps=is_new))
            return function

        return add


REGISTRY: dict[str, Definition] = {}
_recall = Memo(4096)
# The package's ops that make their own nodes. A user's op of the same name shadows one.
PROGRAM_OPS: dict[str, Callable[..., Node]] = {}


def is_program_op(name: str) -> bool:
    return name in PROGRAM_OPS and name not in REGISTRY


def built_in_program(function: Callable[..., Node]) -> Callable[..., Node]:
    """Register a function of nodes. Its inputs come before `*`, and its parameters after."""
    return PROGRAM_OPS.setdefault(function.__name__, function)


def step_named(text: str) -> AbstractContextManager[None]:
    """What a finding calls the nodes made inside."""
    return written_at(Origin(text, "", 0))


def definition_of(name: str) -> Definition:
    if name not in REGISTRY:
        raise unknown("op", name, sorted({*REGISTRY, *PROGRAM_OPS}))
    return REGISTRY[name]


def built_in(**options: Any) -> Callable[..., Op]:
    """`op`, for the package's own ops: they cannot be redefined, and have a few more options."""
    return functools.partial(_define, is_built_in=True, **options)


@overload
def op(function: Function, /) -> Op: ...
@overload
def op(
    *,
    axis: int | tuple[int, ...] | None = -1,
    along_axis: str | Sequence[str] = (),
    per_row: str | Sequence[str] = (),
    broadcast: bool = False,
) -> Callable[[Function], Op]: ...
def op(
    function: Function | None = None,
    /,
    *,
    axis: int | tuple[int, ...] | None = -1,
    along_axis: str | Sequence[str] = (),
    per_row: str | Sequence[str] = (),
    broadcast: bool = False,
) -> Op | Callable[[Function], Op]:
    """Define an op by its formula: `def name(m, inputs..., *, parameters...)`.

    Inputs share one shape, except those named in `along_axis` (shaped like one row, as a weight
    is) and `per_row` (one value a row, as a label is); `broadcast` lets them broadcast instead.
    `axis` is the default for cases, and None means every axis. Defining a name again replaces it.
    """
    define = functools.partial(
        _define, axis=axis, along_axis=along_axis, per_row=per_row, broadcast=broadcast
    )
    return define if function is None else define(function)


def _define(function: Function, name: str | None = None, **options: Any) -> Op:
    name = name or getattr(function, "__name__", "")
    if not (callable(function) and name.isidentifier()):
        raise InputError(f"nt.op decorates a function made with def, not {function!r}.")
    if name in REGISTRY and REGISTRY[name].is_built_in:
        raise InputError(f"{name!r} is one of the package's ops. Give yours another name.")
    inputs, parameters = _read_signature(name, function)
    for role in ("along_axis", "per_row"):
        named = options.get(role, ())
        options[role] = (named,) if isinstance(named, str) else tuple(named)
        for stranger in set(options[role]) - set(inputs):
            raise unknown(f"input in {role}", stranger, inputs)
    definition = Definition(name, function, inputs, parameters, **options)
    definition.trace(inputs, {})
    REGISTRY[name] = definition
    return Op(definition)


def _read_signature(name: str, function: Function) -> tuple[dict[str, bool], dict[str, Any]]:
    inputs, parameters = {}, {}
    for argument in list(inspect.signature(function).parameters.values())[1:]:
        label, default = argument.name, argument.default
        if label in RESERVED:
            raise InputError(
                f"{name!r} cannot have an argument named {label!r}, which a case already uses. "
                "Rename it, or leave it out: reductions follow the case's axis by themselves."
            )
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            raise InputError(f"{name!r} cannot take {argument}. Name each input and parameter.")
        if isinstance(default, numbers.Real | str):
            parameters[label] = default
        elif argument.kind is not argument.KEYWORD_ONLY and default in (argument.empty, None):
            inputs[label] = default is argument.empty
        else:
            raise InputError(f"Give {name!r}'s parameter {label!r} a number or string as default.")
    if not any(inputs.values()):
        raise InputError(f"{name!r} needs the steps and then its inputs: def {name}(m, x).")
    return inputs, parameters
