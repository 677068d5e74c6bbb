"""Read a jaxpr's equations one by one. Calls are inlined, and loops unrolled."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend import core

from numtoolkit._engine.tensors import as_tensor, own_jax_settings
from numtoolkit._errors import InputError
from numtoolkit._floats.formats import FLOAT32, Format, format_of
from numtoolkit._floats.rounding import round_to
from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import (
    Node,
    Origin,
    apply,
    broadcast,
    compact,
    constant,
    number,
    walk,
    written_at,
)
from numtoolkit._graph.structure import number_in, softmaxes, uncast
from numtoolkit._importers.elementwise import compared, is_long_product, stored, typed
from numtoolkit._importers.jaxpr.rules import RULES, SAME, Types, select
from numtoolkit._importers.tracing import (
    Tracing,
    cannot_judge,
    is_random,
    is_users,
    origin_in,
    refusal,
)

CALLS = {"jit", "pjit", "call", "closed_call", "remat2", "remat3", "checkpoint"}
CALLS |= {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}
_READ_BITS = ("bitcast_convert_type", "nextafter")
_FOREIGN = ("pallas_call", "ffi_call", "pure_callback", "io_callback")
_RANDOM = ("random_", "rng_", "threefry", "philox")
_MAY_WRAP = (
    *("add", "sub", "mul", "neg", "abs", "not", "shift_left", "integer_pow", "square"),
    *("reduce_sum", "reduce_prod", "cumsum", "cumprod", "dot_general", "conv_general_dilated"),
    *("reduce_window_sum", "scatter-add", "scatter-sub", "scatter-mul"),
)
_COMPARING = ("eq", "ne", "lt", "le", "gt", "ge", "rem")
_STORING = ("select_n", "max", "min", "clamp", "pad", "concatenate", "stack", "scatter")
_MOST_STEPS = 500_000  # that unrolled loops may take

# A pattern is a number, a name for any node, or an op with the patterns of its operands.
Names = dict[str, Node]
_CUBIC = ("add", "x", ("mul", 0.044715, ("pow", "x", 3)))
_TANH = ("tanh", ("mul", math.sqrt(2 / math.pi), _CUBIC))
_ACTIVATIONS = {
    "sigmoid": ("sigmoid", "x"),  # which XLA takes apart itself
    "silu": ("mul", "x", ("sigmoid", "x")),
    "gelu": ("mul", ("mul", 0.5, "x"), ("erfc", ("mul", ("neg", "x"), math.sqrt(0.5)))),
    "gelu_tanh": ("mul", "x", ("mul", 0.5, ("add", 1, _TANH))),
}
_OF_TOTAL = ("neg", ("sum", ("mul", ("mul", "grad", ("div", 1, ("square", "total"))), "weights")))
_SOFTMAX_GRADIENT = ("mul", ("add", ("div", "grad", "total"), _OF_TOTAL), "weights")
_TERMS = ("mul", "y", "grad")
_CUSTOM_SOFTMAX_GRADIENT = ("add", _TERMS, ("mul", "y", ("sum", ("neg", _TERMS))))


def _whole_form(node: Node, fmt: Format) -> Node:
    """`node`, which JAX computes in `fmt`, or the same as fewer steps."""
    if not node.is_map("add", "mul", "sigmoid"):
        return node
    for op, pattern in _ACTIVATIONS.items():
        for names in _matches(pattern, node, {}, fmt):
            whole = apply(op, names["x"])
            if whole.kind == "map" and whole.shape == node.shape:
                return whole if fmt.holds(FLOAT32) else whole.but(format=fmt)
    for names in _matches(_SOFTMAX_GRADIENT, node, {}, fmt):
        for found in softmaxes([names["weights"] / names["total"]]):
            if found.total.axes == names["sum"].axes and found.result.shape == node.shape:
                return _through_softmax(composites.held(found.result, fmt), names, fmt)
    for names in _matches(_CUSTOM_SOFTMAX_GRADIENT, node, {}, fmt):
        return _through_softmax(names["y"], names, fmt)
    return node


def _through_softmax(y: Node, names: Names, fmt: Format) -> Node:
    average = build.reduce("sum", composites.held(names["grad"] * y, fmt), names["sum"].axes)
    return apply("mul", y, composites.held(names["grad"] - composites.held(average, fmt), fmt))


def _matches(pattern: Any, node: Node, names: Names, fmt: Format) -> Iterator[Names]:
    if isinstance(pattern, str):
        if uncast(names.get(pattern, node)) is uncast(node):
            yield {pattern: node} | names
    elif not isinstance(pattern, tuple):
        if (value := number_in(node)) and math.isclose(value, pattern, rel_tol=fmt.epsilon):
            yield names
    elif (inner := uncast(node)).op == pattern[0] and inner.kind in ("map", "reduce"):
        for args in {inner.args, inner.args[::-1]} if inner.is_map("add", "mul") else [inner.args]:
            for first in _matches(pattern[1], args[0], {inner.op: inner} | names, fmt):
                yield from _matches(pattern[2], args[1], first, fmt) if args[1:] else [first]


class JaxprReader:
    def __init__(self, tracing: Tracing, unrounded: Collection[float] = ()) -> None:
        self._tracing, self._unrounded = tracing, unrounded
        self._is_fixed: dict[Node, bool] = {}
        self._constants: dict[int, tuple[Any, Node]] = {}
        self._steps = 0

    def run(self, jaxpr: Any, operands: Sequence[Node], at: Origin | None = None) -> list[Node]:
        """The outputs of a jaxpr, open or closed, that the user's step `at` calls."""
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        given = [*map(self._constant, consts), *operands]
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))

        def read(atoms: Sequence[Any], origin: Origin | None) -> list[Node]:
            with written_at(origin):
                return [self._literal(a) if is_literal(a) else known[a] for a in atoms]

        for equation in _needed(jaxpr):
            origin = origin_of(equation, at)
            results = self.equation(equation, read(equation.invars, origin), origin)
            known.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars, at)

    def equation(self, equation: Any, operands: list[Node], origin: Origin | None) -> list[Node]:
        name, params = equation.primitive.name, equation.params
        if name.startswith(_RANDOM):
            raise is_random(name, origin)
        self._count(1, origin)
        with written_at(origin):
            if name in CALLS:
                return self.run(next(inner_jaxprs(equation)), operands, origin)
            if name in ("scan", "while", "cond"):
                return list(getattr(self, f"_{name}")(equation, operands, origin))
            if name in SAME:
                return operands[: len(equation.outvars)]
            try:
                types = [format_of(x.aval.dtype) for x in (*equation.invars, *equation.outvars)]
            except (InputError, AttributeError) as error:
                raise cannot_judge(name, "JAX", error, origin) from None
            types, result_types = types[: len(operands)], types[len(operands) :]
            rule = RULES.get(name, lambda *_, **__: NotImplemented)
            if name in (*_STORING, *_COMPARING, "dynamic_update_slice"):
                operands = list(map(_as_stored, operands, types))
            if name in _COMPARING:
                operands = list(map(compared, operands))
            found = rule(*operands, **params, types=types)
            is_long = result_types[-1].is_integer and type(found) is Node and is_long_product(found)
            if found is NotImplemented or is_long:
                found = self._opaque(equation, operands, types, origin)
            results = found if isinstance(found, list | tuple) else [found]
            made = zip(results, equation.outvars, result_types, strict=True)
            return [self._typed(name, broadcast(x, y.aval.shape), fmt) for x, y, fmt in made]

    def _opaque(self, equation: Any, operands: list[Node], types: Types, at: Origin | None) -> Any:
        """Return the results of a primitive that has no rule, which is left to JAX to run."""
        primitive = equation.primitive
        if primitive.name in _FOREIGN:
            advice = "Write the reference in JAX's own operations; a kernel cannot be its own."
            raise refusal(f"hands its arrays to other code, by {primitive.name}", advice, at)

        def run(dtype: Any, *values: np.ndarray) -> list[np.ndarray]:
            given = [
                round_to(x, fmt).astype(fmt.dtype)
                if fmt.is_integer or not dtype
                else x.astype(dtype)
                for x, fmt in zip(values, types, strict=True)
            ]
            params = dict(equation.params)
            if params.get("preferred_element_type") and not types[0].is_integer:
                params["preferred_element_type"] = np.dtype(dtype)
            with own_jax_settings():
                results = primitive.bind(*map(jax.numpy.asarray, given), **params)
                return [
                    np.asarray(x) for x in (results if primitive.multiple_results else [results])
                ]

        try:
            return self._tracing.opaque(primitive.name, run, operands, primitive.name in _READ_BITS)
        except Exception as error:
            raise cannot_judge(primitive.name, "JAX", error, at) from None

    def _typed(self, name: str, result: Node, fmt: Format) -> Node:
        if fmt.is_integer:
            return self._folded(typed(result, fmt, name in _MAY_WRAP))
        return composites.held(_whole_form(result, fmt), fmt)

    def _folded(self, x: Node) -> Node:
        """A loop's counter, and whatever else is one integer that no input moves, as a number."""
        if x.size != 1 or x.kind == "number":
            return x
        for one in walk([x], lambda node: node in self._is_fixed):
            if one not in self._is_fixed:
                is_given = one.kind in ("input", "opaque")
                self._is_fixed[one] = not is_given and all(self._is_fixed[a] for a in one.args)
        return number(self._tracing.values(x).item(), x.ndim) if self._is_fixed[x] else x

    def _count(self, steps: int, origin: Origin | None) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            advice = "Check a shorter sequence, or write the loop's work on whole arrays."
            raise refusal(f"takes more than {_MOST_STEPS:,} steps", advice, origin)

    def _literal(self, literal: Any) -> Node:
        node, dtype = self._constant(literal.val), literal.aval.dtype
        if node.kind != "number" or dtype.itemsize != 2 or node.value in self._unrounded:
            return node
        fmt = format_of(dtype)
        meant = [n for n in self._unrounded if round_to(np.asarray(n), fmt) == node.value]
        is_clear = len(meant) == 1 and math.isfinite(node.value) and not fmt.is_integer
        return build.cast(number(meant[0]), fmt) if is_clear else node

    def _constant(self, value: Any) -> Node:
        if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
            return number(math.nan)  # whatever uses it is refused
        if not np.ndim(value):
            return number(np.asarray(value).item())
        if id(value) not in self._constants:
            array = value if isinstance(value, jax.Array) else np.asarray(value)
            found = constant(as_tensor(array, "an array that the function uses"))
            self._constants[id(value)] = value, found
        return self._constants[id(value)][1]

    def _scan(self, equation: Any, operands: list[Node], at: Origin | None) -> list[Node]:
        params, body = equation.params, equation.params["jaxpr"]
        consts, carry, xs = scan_operands(equation, operands)
        carried = len(carry)
        iterations, rows = range(params["length"]), {}
        self._count(len(iterations) * len(body.eqns), at)
        self._steps -= len(iterations) * len(body.eqns)  # they are counted as they are read
        for iteration in reversed(iterations) if params["reverse"] else iterations:
            now = [build.selected(x, 0, iteration) for x in xs]
            results = self.run(body, [*consts, *carry, *now], at)
            carry, rows[iteration] = results[:carried], results[carried:]
        if not iterations:
            return [*carry, *(broadcast(0, y.aval.shape) for y in equation.outvars[carried:])]
        columns = zip(*(rows[iteration] for iteration in iterations), strict=True)
        return [*carry, *(composites.stacked(column, 0) for column in columns)]

    def _while(self, equation: Any, operands: list[Node], at: Origin | None) -> list[Node]:
        params = equation.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = operands[second:]
        while True:
            (goes_on,) = self.run(params["cond_jaxpr"], [*operands[:first], *carry], at)
            self._count(len(walk([goes_on])), at)
            going = self._tracing.values(goes_on) != 0
            if not going.any():
                return carry
            results = self.run(params["body_jaxpr"], [*operands[first:second], *carry], at)
            if going.all():
                carry = results
                continue
            # Under vmap, some of a batch have finished.
            masks = (constant(np.expand_dims(going, [*range(going.ndim, x.ndim)])) for x in carry)
            carry = [select(*each) for each in zip(masks, carry, results, strict=True)]

    def _cond(self, equation: Any, operands: list[Node], at: Origin | None) -> list[Node]:
        (which, *given), branches = operands, equation.params["branches"]
        if platforms := equation.params.get("branches_platforms"):
            plain = next(p for p, names in enumerate(platforms) if not names or "cpu" in names)
            which = number(plain)
        if which.kind == "number":
            return self.run(branches[int(which.value)], given, at)
        results = [self.run(branch, given, at) for branch in branches]
        return [select(which, *cases) for cases in zip(*results, strict=True)]


def _as_stored(x: Node, fmt: Format) -> Node:
    inner = compact(x)
    if inner.kind == "cast" and inner.format is fmt:
        inner = inner.args[0]
    is_plain = inner.kind == "number" and not fmt.is_integer
    return broadcast(stored(inner, fmt), x.shape) if is_plain else x


def scan_operands(equation: Any, operands: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The constants, the carry, and what is scanned over."""
    body = equation.params["jaxpr"]
    # What is scanned over has one more axis than the body sees.
    carried, kept = (
        sum(len(outer.aval.shape) == len(inner.shape) for outer, inner in zip(*p, strict=True))
        for p in ((equation.outvars, body.out_avals), (equation.invars, body.in_avals))
    )
    return (operands[: kept - carried], operands[kept - carried : kept], operands[kept:])


def origin_of(equation: Any, outer: Origin | None = None) -> Origin | None:
    """The user's step that an equation comes from, within the step `outer` that holds it."""
    source, found = equation.source_info, outer
    frames = source.traceback.raw_frames() if source.traceback else ((), ())
    for code, instruction in zip(*frames, strict=True):
        # JAX caches what it traces, so frames further out may be those of an earlier call.
        if code is Tracing.call.__code__ or code.co_name.startswith("trace_to_jaxpr"):
            break
        if is_users(code.co_filename):
            found = origin_in(code, instruction)
            break
    found = found or Origin(equation.primitive.name, "", 0)
    is_gradient = "transpose(" in str(source.name_stack) or bool(outer and outer.is_gradient)
    return replace(found, is_gradient=is_gradient)


def float_literals(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        for atom in filter(is_literal, equation.invars):
            if not atom.aval.shape and jax.dtypes.issubdtype(atom.aval.dtype, np.floating):
                yield atom
        for inner in inner_jaxprs(equation):
            yield from float_literals(inner)


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def inner_jaxprs(equation: Any) -> Iterator[Any]:
    for value in equation.params.values():
        yield from (x for x in (value if type(value) is tuple else [value]) if hasattr(x, "eqns"))


def _needed(jaxpr: Any) -> list[Any]:
    live, needed = {id(atom) for atom in jaxpr.outvars}, []
    for equation in reversed(jaxpr.eqns):
        if any(id(variable) in live for variable in equation.outvars):
            live.update(map(id, equation.invars))
            needed.append(equation)
    return needed[::-1]
