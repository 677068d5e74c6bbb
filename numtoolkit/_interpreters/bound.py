"""The interpreter that carries, beside each true value, a bound on a correct kernel's error.

Bounds grow with every op, so they suit short graphs alone. docs/budget.md derives every constant.
"""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from numtoolkit._floats.arrays import Array, Shape, Uncertainty, total, widen
from numtoolkit._floats.formats import FLOAT32, FLOAT64, Format
from numtoolkit._floats.rounding import is_exact_in, round_to, spacing
from numtoolkit._graph.nodes import Node, walk
from numtoolkit._graph.patterns import bare
from numtoolkit._graph.primitives import ELEMENTWISE, IDENTITY, SELECTIONS
from numtoolkit._graph.structure import (
    integer_nodes,
    is_exact_where_whole,
    masks_of,
    subtracted_max,
)
from numtoolkit._interpreters import exact
from numtoolkit._interpreters.values import (
    FLOAT64_CARRIER,
    Estimate,
    Interpreter,
    combined,
    is_surely_whole,
    moved_by,
    selected,
    value_of,
)

# The error allowed to sums: in any order, in all but freak cases, or on unsorted terms.
Outlook = Literal["worst", "likely", "typical"]

# What maths libraries promise of a function on its own, in ULPs of the working precision.
LIBRARY_ULPS = {"exp": 4.0, "log": 4.0, "rsqrt": 4.0, "tanh": 5.0}
_MAY_UNDERFLOW = ("mul", "div", "fma", "exp", "exp2", "tanh", "rsqrt")
_NARROW_STEP = 2.0**-13  # the last bit that a float8 tensor core keeps, beside its largest term
_CANCELLED = 2.0**-20  # a float64 sum this small a part of its terms has lost digits that matter


class Partial(NamedTuple):
    """A reduction over part of a row."""

    value: Array
    inherited: Array | None = None  # the terms' own errors, brought to the result
    magnitude: Array | None = None  # the sum of the terms' absolute values, if not `value` itself
    squares: Array | None = None  # the sum of their squares, for the typical bound alone
    rest: Array | None = None  # what the carrier's own rounding has left out of a sum's `value`
    exponent: Array | None = None  # a product is `value` times two to this


@dataclass(frozen=True, eq=False)
class Bound(Interpreter[Estimate]):
    working: Format
    last: Node | None = None  # the op whose result is stored
    stands_alone: bool = False  # whether that is one elementwise op on the inputs, as `sqrt` is
    converts_inputs: bool = True  # to the working precision, as any arithmetic on them does
    outlook: Outlook = "likely"
    printed: Mapping[str, Uncertainty] = field(default_factory=dict)  # inputs that lost digits
    xp: Any = np
    carrier: np.dtype[Any] = FLOAT64_CARRIER

    def key(self, nodes: Iterable[Node]) -> Hashable:
        settings = self.working, self.stands_alone, self.converts_inputs, self.outlook
        return type(self), settings, *self.printed.items(), *(node is self.last for node in nodes)

    def _unit(self, fmt: Format | None) -> float:
        unit = (fmt or self.working).unit_roundoff
        # Where nothing wider than float64 exists, the reference errs as much as the kernel.
        return 2 * unit if unit == np.finfo(self.carrier).eps / 2 else unit

    def _length(self, node: Node) -> Array:
        return node.length

    def leaf(self, node: Node, array: Array) -> Estimate:
        value, held = widen(array, self.carrier), node.numerics.format
        printed = self.printed.get(node.name) if node.kind == "input" else None
        bound = printed.around(value) if printed else None
        if node.format is not None:
            is_rounded = self.converts_inputs and not self.working.holds(node.format)
        else:
            is_exact = node.is_index or not np.isfinite(node.value)
            is_rounded = not (is_exact or is_exact_in(np.asarray(node.value), self.working))
        if is_rounded or held:
            error = self._unit(held) * abs(value)
            if node.format is not None and node.format.is_integer:  # small ones convert exactly
                is_small = abs(value) <= 2.0 ** (held or self.working).precision
                error = self.xp.where(is_small, 0.0, error)
            bound = total(bound, error)
        return Estimate(value, bound)

    def _map(self, node: Node, *args: Estimate) -> Estimate:
        xp, values, held = self.xp, [arg.value for arg in args], node.numerics.format
        op, value = node.op, self._value(node, values)
        bound = _inherited_error(xp, node, value, values, self._bounds(node, args))
        if node.numerics.slack:
            bound = total(bound, node.numerics.slack * abs(value))
        if self.stands_alone and node is self.last and node.rounds and not held:
            return self._on_its_own(node, value, values, bound)
        if node.rounds or held:
            bound = total(bound, self._own_error(node, value, values))
        if op in ("add", "sub") and node.rounds and not (node is self.last or subtracted_max(node)):
            # A kernel may add in another order, or multiply each term by what follows.
            bound = bound + 2 * self._unit(None) * (abs(values[0]) + abs(values[1]))
        if bound is not None and op in _MAY_UNDERFLOW:
            least = 4 * (held or self.working).smallest_subnormal
            if any(bare(one).is_map("exp", "exp2") for one in (node, *node.args)):  # they flush
                least = max(least, min(self.working.smallest_normal, FLOAT32.smallest_normal))
            # fmax also clears the NaN of 0 * inf, which arises where the value itself is sure.
            bound = xp.fmax(bound, least)
        elif bound is not None and op in ("sqrt", "maximum", "minimum", "finite"):
            bound = xp.fmax(bound, 0.0)
        return Estimate(value, None if bound is None else xp.broadcast_to(bound, value.shape))

    _cast = _map

    def _own_error(self, node: Node, value: Array, operands: list[Array]) -> Array:
        """Return what an op inside a kernel may add; for an exact op, what holding it does."""
        allowance = ELEMENTWISE[node.op or "copy"].allowance
        roundings = abs(value) if allowance is None else allowance(value, *operands)
        return self._unit(node.numerics.format) * roundings

    def _bounds(self, node: Node, args: Sequence[Estimate]) -> list[Array | None]:
        bounds = [arg.bound for arg in args]
        for place, mask in enumerate(() if self.printed else masks_of(node)):
            value, bound, _ = args[place]
            if bound is not None and is_exact_where_whole(mask, integer_nodes(walk([mask]))):
                bounds[place] = self.xp.where(is_surely_whole(value, bound), 0.0, bound)
        return bounds

    def _value(self, node: Node, values: list[Array]) -> Array:
        return value_of(self.xp, node, values)

    def _convert(self, node: Node, x: Estimate) -> Estimate:
        value = value_of(self.xp, node, [x.value])
        return Estimate(value, moved_by(self.xp, node, value, [x.value], [x.bound]))

    def _scan(self, node: Node, x: Estimate) -> Estimate:
        """Only a hypothesis brings one, so the worst case will do."""
        value = value_of(self.xp, node, [x.value])
        if node.op in SELECTIONS:
            return Estimate(value, None if x.bound is None else combined(node, "max", x.bound))
        sizes = abs(value) if node.op == "prod" else combined(node, "sum", abs(x.value))
        inherited = None if x.bound is None else combined(node, "sum", x.bound)
        own = node.length * self._unit(node.numerics.accumulator) * sizes
        return Estimate(value, total(inherited, own))

    def _on_its_own(
        self, node: Node, value: Array, values: list[Array], bound: Array | None
    ) -> Estimate:
        """An op on its own is held to what IEEE 754 or a maths library promises."""
        xp = self.xp
        if node.op in LIBRARY_ULPS:
            bound = total(bound, LIBRARY_ULPS[node.op] * spacing(value, self.working))
        elif bound is not None and any(arg.kind == "number" for arg in node.args):
            bound = bound + self._own_error(node, value, values)
        if bound is not None:
            return Estimate(value, xp.broadcast_to(xp.fmax(bound, 0.0), value.shape))
        compute = ELEMENTWISE[node.op].compute
        if self.working is not FLOAT64:
            loaded = compute(xp, *(round_to(operand, self.working) for operand in values))
            return Estimate(value, also=tuple(round_to(v, self.working) for v in (value, loaded)))
        native = compute(xp, *(v.astype(np.float64) for v in values)).astype(self.carrier)
        if self.carrier.itemsize > 8:
            # Rounded twice, a result can land on a float64 midpoint and then go the wrong way.
            on_midpoint = 2 * abs(value - native) == spacing(value, FLOAT64)
            value = np.where(on_midpoint, np.nextafter(value, native), value)
        return Estimate(value, also=(native,))

    def merge(self, node: Node, earlier: Partial, later: Partial) -> Partial:
        if node.op in SELECTIONS:
            ends = zip(earlier, later, strict=True)
            return Partial(*(b if a is None else exact.extreme_of(node, a, b) for a, b in ends))
        if node.op == "prod":
            fraction, carried = self.xp.frexp(earlier.value * later.value)
            inherited = total(earlier.inherited, later.inherited)
            exponent = total(earlier.exponent, later.exponent, carried)
            return Partial(fraction, inherited, exponent=exponent)
        merged = Partial(*map(total, earlier, later))
        if merged.rest is None:
            return merged
        return merged._replace(rest=merged.rest + exact.two_sum(earlier.value, later.value)[1])

    def partial(self, node: Node, args: list[Estimate]) -> Partial:
        xp, axes = self.xp, node.axes
        terms, error, _ = args[0]
        if node.op in SELECTIONS:
            if error is None:
                return Partial(selected(node, terms))
            # Here `inherited` is the furthest that the selected value could reach.
            reach = xp.fmax(error, 0.0) * (1 if node.op == "max" else -1)
            furthest = xp.where(xp.isfinite(terms), terms + reach, terms)
            return Partial(selected(node, terms), selected(node, furthest))
        if node.op == "prod":
            relative = None if error is None else xp.fmax(error / abs(terms), 0.0)
            fraction, exponent = exact.scaled_product(terms, axes)
            return Partial(fraction, self._add_errors(relative, axes), exponent=exponent)
        if node.op == "dot":
            return self._partial_dot(args[0], args[1], axes)
        value, rest = terms.sum(axes, keepdims=True), None
        magnitude = abs(terms).sum(axes, keepdims=True) if may_cancel(node) else None
        # A piece of a row cannot tell whether the other pieces will cancel it.
        cannot_tell = xp is not np or terms.size < value.size * node.length
        is_lost = magnitude is not None and (
            cannot_tell or (abs(value) < _CANCELLED * magnitude).any()
        )
        if is_lost or self.working is FLOAT64:
            size = value if magnitude is None else magnitude
            value, rest = exact.compensated_sum(terms, size, axes)
        squares = (terms * terms).sum(axes, keepdims=True) if self.outlook == "typical" else None
        return Partial(value, self._add_errors(error, axes), magnitude, squares, rest)

    def _partial_dot(self, a: Estimate, b: Estimate, axes: Shape) -> Partial:
        inherited = None
        if a.bound is not None:
            inherited = exact.contracted(a.bound, total(abs(b.value), b.bound), axes)
        if b.bound is not None:
            inherited = total(inherited, exact.contracted(abs(a.value), b.bound, axes))
        magnitude = exact.contracted(abs(a.value), abs(b.value), axes)
        typical = self.outlook == "typical"
        squares = exact.contracted(a.value**2, b.value**2, axes) if typical else None
        return Partial(exact.contracted(a.value, b.value, axes), inherited, magnitude, squares)

    def _add_errors(self, errors: Array | None, axes: Shape) -> Array | None:
        if errors is None:
            return None
        aligned = errors.sum(axes, keepdims=True)
        if self.outlook != "typical":
            return aligned
        return self.xp.minimum(aligned, 4 * (errors * errors).sum(axes, keepdims=True) ** 0.5)

    def finish(self, node: Node, carry: Partial) -> Estimate:
        xp, value, count, numerics = self.xp, carry.value, self._length(node), node.numerics
        if node.op in SELECTIONS:
            bound = None if carry.inherited is None else xp.fmax(abs(carry.inherited - value), 0.0)
            # Skipping every element leaves NaN in some libraries and the identity in others.
            emptied = (xp.where(value != value, IDENTITY[node.op], value),)
            return Estimate(value, bound, emptied if numerics.skips_nan else ())
        if carry.rest is not None:
            value = xp.where(xp.isfinite(carry.rest), value + carry.rest, value)
            carry = carry._replace(value=value)
        fmt = numerics.accumulator or self.working
        unit = self._unit(fmt)
        if node.op == "prod":
            value = xp.ldexp(value, xp.clip(carry.exponent, -(1 << 15), 1 << 15).astype(np.int32))
            relative = xp.expm1(total(carry.inherited, xp.maximum(count - 1, 0) * unit))
            bound = xp.fmax(relative * abs(value), count * fmt.smallest_subnormal)
        else:
            bound = total(carry.inherited, unit * self._summation_error(node, carry, count))
        if node.op == "dot":
            bound = bound + count * fmt.smallest_subnormal
        if numerics.narrow_run:
            run = xp.minimum(numerics.narrow_run, count)
            lost = narrow_error(run, value, carry.magnitude, self.outlook)
            bound = bound + numerics.narrow_share * lost
        if numerics.format:
            bound = bound + self._unit(numerics.format) * abs(value)
        return Estimate(value, bound)

    def _summation_error(self, node: Node, carry: Partial, count: int) -> Array:
        """In unit roundoffs."""
        size, additions = abs(carry.value), self.xp.maximum(count - 1, 0)
        root = self.xp.sqrt(count)  # under JAX, the count too may be known only at run time
        largest_partial = size if carry.magnitude is None else (carry.magnitude + size) / 2
        if self.outlook == "worst":
            error = additions * largest_partial * (2 if node.numerics.truncates else 1)
        else:
            error = self.xp.minimum(additions, 2 * root) * largest_partial
        if carry.squares is not None:
            # A truncated total drifts as its partial sums wander, even if they end near zero.
            norm, drift = self.xp.sqrt(carry.squares), count / 16 if node.numerics.truncates else 0
            error = self.xp.minimum(error, 1.5 * root * size + (1.5 * root + drift) * norm)
        if node.op == "dot":
            error = error + carry.magnitude  # each product may be rounded
        if node.numerics.truncates:
            error = error + (count / 2 + 4) * size
        # Kernels distribute an inner sum over a product, which rounds it twice more.
        return error if node is self.last else error + 2 * size


def narrow_error(run: int, value: Array, magnitude: Array, outlook: Outlook = "likely") -> Array:
    """What a float8 tensor core may lose, if it promotes its sum every `run` products."""
    if outlook == "worst":  # a step for each term, and two for each block of 16
        return _NARROW_STEP * (run * 9 / 8 + 2) * magnitude
    return _NARROW_STEP * ((run / 2 + 4) * abs(value) + 4 * magnitude)


def may_cancel(node: Node) -> bool:
    """Whether the terms of a sum can differ in sign."""
    return bare(node.args[0]).op not in ("exp", "abs", "square")


def _inherited_error(
    xp: Any, node: Node, value: Array, operands: list[Array], errors: list[Any]
) -> Array | None:
    """Return how far the exact op moves when each operand moves by its error."""
    if all(error is None for error in errors):
        return None
    x, error = operands[0], errors[0]

    def least(place: int) -> Array:
        return xp.maximum(abs(operands[place]) - errors[place], 0.0)

    match node.op:
        case "" | "add" | "sub" | "neg" | "abs" | "copy" | "flush" | "mod":
            return total(*errors)
        case "mul" | "fma":
            first = None if error is None else error * total(abs(operands[1]), errors[1])
            return total(first, None if errors[1] is None else errors[1] * abs(x), *errors[2:])
        case "div" if errors[1] is None:
            return error / abs(operands[1])
        case "div":  # a divisor that a whole row shares is inverted once
            moved, divisor = total(error, abs(value) * errors[1]), least(1)
            return moved * (1 / divisor) if divisor.size < moved.size else moved / divisor
        case "equal" | "less":  # 1 where the comparison could go either way
            return (abs(x - operands[1]) < total(*errors)).astype(value.dtype)
        case "where":
            doubt, if_true, if_false = (0.0 if one is None else one for one in errors)
            chosen = xp.where(x != 0, if_true, if_false)
            either = abs(operands[1] - operands[2]) + if_true + if_false
            return xp.where((doubt > 0) & (doubt >= abs(x)), either, chosen)
        case "maximum" | "minimum":
            return functools.reduce(xp.fmax, [one for one in errors if one is not None])
        case "finite":
            return xp.where(xp.isfinite(x), error, 0.0)
        case "square":
            return (2 * abs(x) + error) * error
        case "exp" | "exp2":
            return value * (error * (1 + error))
        case "tanh":
            return error * xp.minimum(1 - value * value + error, 1.0)
        case "sqrt":
            return xp.fmin(error / (value + xp.sqrt(least(0))), xp.sqrt(error))
        case "rsqrt":
            return value * error / (2 * least(0))
        case "log" | "log2":
            return error / least(0) / (np.log(2) if node.op == "log2" else 1)
    return moved_by(xp, node, value, operands, errors)
