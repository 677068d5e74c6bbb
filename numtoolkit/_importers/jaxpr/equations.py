"""Read a jaxpr's equations one by one. Calls are inlined, and loops unrolled."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend import core

from numtoolkit._engine.tensors import as_tensor
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._floats.rounding import round_to
from numtoolkit._importers.array_types import compared, is_long_product, stored
from numtoolkit._importers.jaxpr import unruled
from numtoolkit._importers.jaxpr.rules import RULES, SAME, select
from numtoolkit._importers.jaxpr.whole_forms import whole_form
from numtoolkit._importers.tracing import Tracing, is_random, is_users, origin_in, refusal
from numtoolkit._program import build, composites
from numtoolkit._program.extents import wrapped_to
from numtoolkit._program.stages import (
    Origin,
    Stage,
    broadcast,
    compact,
    number,
    table,
    walk,
    written_at,
)

CALLS = ("jit", "pjit", "call", "closed_call", "remat2", "remat3", "checkpoint")
CALLS += ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")  # type: ignore[assignment]
_RANDOM = ("random_", "rng_", "threefry", "philox")
_MAY_WRAP = (
    *("add", "sub", "mul", "neg", "abs", "not", "shift_left", "integer_pow", "square"),
    *("reduce_sum", "reduce_prod", "cumsum", "cumprod", "dot_general", "conv_general_dilated"),
    *("reduce_window_sum", "scatter-add", "scatter-sub", "scatter-mul"),
)
_COMPARING = ("eq", "ne", "lt", "le", "gt", "ge", "rem")
_STORING = ("select_n", "max", "min", "clamp", "pad", "concatenate", "stack", "scatter")
_MOST_STEPS = 500_000  # that unrolled loops may take


class Reader:
    def __init__(self, tracing: Tracing, unrounded: Collection[float] = ()) -> None:
        self._tracing, self._unrounded = tracing, unrounded
        self._is_fixed: dict[Stage, bool] = {}
        self._tables: dict[int, tuple[Any, Stage]] = {}
        self._steps = 0

    def run(self, jaxpr: Any, operands: Sequence[Stage], at: Origin | None = None) -> list[Stage]:
        """The outputs of a jaxpr, open or closed, that the user's step `at` calls."""
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        given = [*map(self._constant, consts), *operands]
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))

        def read(atoms: Sequence[Any], origin: Origin | None) -> list[Stage]:
            with written_at(origin):
                return [self._literal(a) if is_literal(a) else known[a] for a in atoms]

        for equation in _needed(jaxpr):
            origin = origin_of(equation, at)
            results = self.equation(equation, read(equation.invars, origin), origin)
            known.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars, at)

    def equation(self, equation: Any, operands: list[Stage], origin: Origin | None) -> list[Stage]:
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
            types = unruled.formats(equation, origin)
            rule = RULES.get(name, lambda *_, **__: NotImplemented)
            if name in (*_STORING, *_COMPARING, "dynamic_update_slice"):
                operands = list(map(_as_stored, operands, types))
            if name in _COMPARING:
                operands = list(map(compared, operands))
            found = rule(*operands, **params, types=types[: len(operands)])
            if found is NotImplemented or (
                types[-1].is_integer and type(found) is Stage and is_long_product(found)
            ):
                found = unruled.opaque(self._tracing, equation, operands, origin)
            results = found if isinstance(found, list | tuple) else [found]
            return [
                self._typed(name, broadcast(result, variable.aval.shape), fmt)
                for result, variable, fmt in zip(
                    results, equation.outvars, types[len(operands) :], strict=True
                )
            ]

    def _typed(self, name: str, result: Stage, fmt: Format) -> Stage:
        if not fmt.is_integer:
            return composites.held(whole_form(result, fmt), fmt)
        if name in _MAY_WRAP and not (fmt.is_bool and name == "not"):
            result = composites.truth(result) if fmt.is_bool else wrapped_to(result, fmt)
        return self._folded(result)

    def _folded(self, x: Stage) -> Stage:
        """A loop's counter, and whatever else is one integer that no input moves, as a number."""
        if x.size != 1 or x.kind == "number":
            return x
        for one in walk([x], lambda stage: stage in self._is_fixed):
            if one not in self._is_fixed:
                is_given = one.kind in ("input", "opaque")
                self._is_fixed[one] = not is_given and all(self._is_fixed[a] for a in one.args)
        return number(self._tracing.estimate(x).value.item(), x.ndim) if self._is_fixed[x] else x

    def _count(self, steps: int, origin: Origin | None) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            advice = "Check a shorter sequence, or write the loop's work on whole arrays."
            raise refusal(f"takes more than {_MOST_STEPS:,} steps", origin, advice)

    def _literal(self, literal: Any) -> Stage:
        stage, dtype = self._constant(literal.val), literal.aval.dtype
        if stage.kind != "number" or dtype.itemsize != 2 or stage.value in self._unrounded:
            return stage
        fmt = format_of(dtype)
        meant = [n for n in self._unrounded if round_to(np.asarray(n), fmt) == stage.value]
        is_clear = len(meant) == 1 and math.isfinite(stage.value) and not fmt.is_integer
        return build.cast(number(meant[0]), fmt) if is_clear else stage

    def _constant(self, value: Any) -> Stage:
        if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
            return number(math.nan)  # whatever uses it is refused
        if not np.ndim(value):
            return number(np.asarray(value).item())
        if id(value) not in self._tables:
            array = value if isinstance(value, jax.Array) else np.asarray(value)
            found = table(as_tensor(array, "an array that the function uses"))
            self._tables[id(value)] = value, found
        return self._tables[id(value)][1]

    def _scan(self, equation: Any, operands: list[Stage], at: Origin | None) -> list[Stage]:
        params, body = equation.params, equation.params["jaxpr"]
        consts, carry, xs = scan_operands(equation, operands)
        carried = len(carry)
        turns, rows = range(params["length"]), {}
        self._count(len(turns) * len(body.eqns), at)
        self._steps -= len(turns) * len(body.eqns)  # they are counted as they are read
        for turn in reversed(turns) if params["reverse"] else turns:
            now = [build.selected(x, 0, turn) for x in xs]
            results = self.run(body, [*consts, *carry, *now], at)
            carry, rows[turn] = results[:carried], results[carried:]
        if not turns:
            return [*carry, *(broadcast(0, y.aval.shape) for y in equation.outvars[carried:])]
        columns = zip(*(rows[turn] for turn in turns), strict=True)
        return [*carry, *(composites.stacked(column, 0) for column in columns)]

    def _while(self, equation: Any, operands: list[Stage], at: Origin | None) -> list[Stage]:
        params = equation.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = operands[second:]
        while True:
            (goes_on,) = self.run(params["cond_jaxpr"], [*operands[:first], *carry], at)
            self._count(len(walk([goes_on])), at)
            going = np.asarray(self._tracing.estimate(goes_on).value) != 0
            if not going.any():
                return carry
            results = self.run(params["body_jaxpr"], [*operands[first:second], *carry], at)
            if going.all():
                carry = results
                continue
            # Under vmap, some of a batch have finished.
            masks = (
                table(going.reshape(going.shape + (1,) * (x.ndim - going.ndim))) for x in carry
            )
            carry = [select(*each) for each in zip(masks, carry, results, strict=True)]

    def _cond(self, equation: Any, operands: list[Stage], at: Origin | None) -> list[Stage]:
        (which, *given), branches = operands, equation.params["branches"]
        if platforms := equation.params.get("branches_platforms"):
            plain = next(p for p, names in enumerate(platforms) if not names or "cpu" in names)
            which = number(plain)
        if which.kind == "number":
            return self.run(branches[int(which.value)], given, at)
        results = [self.run(branch, given, at) for branch in branches]
        return [select(which, *cases) for cases in zip(*results, strict=True)]


def _as_stored(x: Stage, fmt: Format) -> Stage:
    inner = compact(x)
    if inner.kind == "declare" and inner.format is fmt:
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
