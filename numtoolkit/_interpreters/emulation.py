"""The interpreter that gives a kernel's very bits. On NumPy it is the replay; on JAX, the kernel.

Every op is computed in float64 and then rounded by the package's own rounder. For formats of up
to 24 bits that equals the native operation, and it leaves a compiler nothing to fuse or widen.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FLOAT64, INT64, Format, format_of
from numtoolkit._floats.rounding import RoundingMode, round_to
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.numerics import TREE
from numtoolkit._graph.primitives import FUNCTIONS, IDENTITY, SELECTIONS
from numtoolkit._interpreters import accumulate, exact
from numtoolkit._interpreters.values import (
    FLOAT64_CARRIER,
    Estimate,
    Interpreter,
    joined,
    selected,
    value_of,
)

_LONG_LOOP = 16  # turns past which NumPy's own loop is worth a conversion
_FOLDS_KEPT = 16
_EXPONENT_OF_ZERO = -(1 << 48)  # so low that zero never sets the scale of a sum
_MULTIPLY = Node("input", (), ()) * Node("input", (), ())
_POWERS = {"mul": (1, 1), "div": (1, -1), "square": (2,), "abs": (1,), "neg": (1,)}


@dataclass(frozen=True, eq=False)
class Emulation(Interpreter[Estimate]):
    working: Format
    converts_inputs: bool = True  # to the working precision, as any arithmetic on them does
    xp: Any = np
    carrier: np.dtype[Any] = FLOAT64_CARRIER  # unless the data are integers that need all 64 bits
    runtime_zero: Array | None = None  # under jit: an int64 that the compiler cannot see is 0
    merges = False

    def key(self, nodes: Iterable[Node]) -> Hashable:
        return type(self).__name__, self.working, self.converts_inputs

    def _hidden(self, value: Array, tied_to: Array | None = None) -> Array:
        """`value`, hidden from algebraic rewrites; with `tied_to`, not even seen as a broadcast."""
        if self.runtime_zero is None or value.dtype != np.float64:
            return value
        zero = self.runtime_zero if tied_to is None else tied_to.view(np.int64) & self.runtime_zero
        return (value.view(np.int64) ^ zero).view(np.float64)

    def _hold(self, value: Array, fmt: Format, mode: RoundingMode = "nearest_even") -> Array:
        if fmt.is_integer or (fmt is FLOAT64 and self.xp is np and self.carrier == np.float64):
            return value
        has_full_range = fmt.min_exponent == FLOAT64.min_exponent
        if self.xp is not np and has_full_range and mode == "nearest_even":
            import jax

            # With float64's own range, only the digits need rounding. One op compiles far sooner.
            return jax.lax.reduce_precision(self._hidden(value), 11, fmt.precision - 1)
        return round_to(self._hidden(value), fmt, mode)

    def _result(self, node: Node, value: Array, rounds: bool) -> Estimate:
        numerics = node.numerics
        if rounds or numerics.format:
            value = self._hold(value, numerics.format or self.working, numerics.rounding_mode)
        return Estimate(value)

    def _multiply_add(self, a: Array, b: Array, c: Array, fmt: Format) -> Array:
        """`a * b + c`, in such a way that rounding it to `fmt` is its only rounding."""
        if self.carrier != np.float64:
            return a * b + c
        if FLOAT64 in (fmt, self.working):
            return exact.fma_float64(a, b, c, self._hidden)
        return a * b + c if fmt.precision <= 11 and self.xp is np else exact.add_to_odd(a * b, c)

    def leaf(self, node: Node, array: Array) -> Estimate:
        if node.kind == "number" and self.carrier.kind != "f":
            limits = np.iinfo(self.carrier)
            whole = self.carrier.type(min(max(node.value, limits.min), limits.max))
            array = self.xp.full(node.shape, whole)
        value = self._hidden(array.astype(self.carrier))
        if node.format is None:
            return self._result(node, value, not node.is_index)
        fits = self.working.holds(node.format)
        return self._result(node, value, self.converts_inputs and not fits)

    def _map(self, node: Node, *operands: Estimate) -> Estimate:
        args, held = [operand.value for operand in operands], node.numerics.format
        if node.op == "fma":
            value = self._multiply_add(args[0], args[1], args[2], held or self.working)
        elif node.op == "div":
            # XLA would multiply by the reciprocal of a broadcast divisor.
            value = args[0] / self._hidden(args[1], tied_to=args[0])
        elif node.op == "rsqrt":
            value = 1 / self._hidden(self.xp.sqrt(args[0]))
        elif node.op == "abs" and self.carrier == np.int64:
            value = abs(self.xp.maximum(args[0], -INT64.largest))  # the lowest would wrap
        else:
            value = value_of(self.xp, node, args)
        if node.op in FUNCTIONS and held and held.precision < self.working.precision:
            value = self._hold(value, self.working)  # a narrow exp is the usual one, rounded again
        return self._result(node, value, node.rounds)

    _cast = _convert = _scatter = _argsort = _opaque = _map

    def _scan(self, node: Node, x: Estimate) -> Estimate:
        if (fmt := node.numerics.accumulator) is None:
            return self._map(node, x)
        totals, mode = [self.xp.asarray(IDENTITY[node.op])], node.numerics.rounding_mode
        for term in self.xp.moveaxis(x.value, node.axis, 0):
            totals.append(self._hold(joined(node.op, totals[-1], term), fmt, mode))
        return self._result(node, self.xp.stack(totals[1:], node.axis), rounds=False)

    def can_fold(self, node: Node) -> bool:
        return node.numerics.order is None or node.numerics.order.streams

    def fold(self, node: Node, args: list[Estimate], start: int, carry: Array | None) -> Array:
        values = [arg.value for arg in args]
        if node.op in SELECTIONS:
            extreme = selected(node, values[0])
            return extreme if carry is None else exact.extreme_of(node, carry, extreme)
        if node.numerics.order is not None:
            return self._fold_in_order(node, values, start, carry)
        part = value_of(self.xp, node, values)
        return part if carry is None else joined(node.op, carry, part)

    def _fold_in_order(self, node: Node, args: list[Array], start: int, carry: Array) -> Array:
        """Return each lane's running total."""
        xp, numerics, identity = self.xp, node.numerics, IDENTITY[node.op]
        order = numerics.order
        assert order is not None
        fmt = self.working if order.wide == "lanes" else numerics.accumulator or self.working
        rows = [accumulate.rows_last(arg, node.axes) for arg in args]
        turns = [accumulate.deal(row, order, start, identity) for row in rows]
        if carry is None:
            lanes = np.broadcast_shapes(*(turn.shape[1:-1] for turn in turns))
            carry = xp.full(lanes, identity, self.carrier)
        is_plain = len(args) == 1 and order.chunk == 1 and numerics.rounding_mode == "nearest_even"
        if xp is np and is_plain and len(turns[0]) > _LONG_LOOP:
            totals = _native_scan(node.op, carry, turns[0][..., 0], fmt)
            if totals is not None:
                return totals

        def take(totals: Array, *operands: Array) -> Array:
            if order.chunk > 1:
                terms = operands if node.op == "dot" else (*operands, xp.ones(order.chunk))
                exactly = totals + xp.einsum("...k,...k->...", *terms)
            elif node.op != "dot":
                exactly = joined(node.op, totals, operands[0][..., 0])
            elif numerics.fused:
                exactly = self._multiply_add(operands[0][..., 0], operands[1][..., 0], totals, fmt)
            else:
                products = operands[0][..., 0] * operands[1][..., 0]
                exactly = totals + self._hold(products, numerics.products or fmt)
            return self._hold(exactly, fmt, numerics.rounding_mode)

        return accumulate.scan(take, carry, *turns)

    def finish(self, node: Node, carry: Array) -> Estimate:
        if node.op in SELECTIONS:
            return self._result(node, carry, rounds=False)
        order, mode = node.numerics.order, node.numerics.rounding_mode
        fmt = node.numerics.accumulator or self.working
        if order is None:
            return self._result(node, self._hold(carry, fmt, mode), rounds=False)
        if order.wide == "lanes":
            carry = self._hold(carry, fmt, mode)
        elif order.wide == "combining":
            fmt = self.working

        def join(a: Array, b: Array) -> Array:
            return self._hold(joined(node.op, a, b), fmt, mode)

        result = accumulate.combine_lanes(carry, order, join, IDENTITY[node.op])
        return self._result(node, self.xp.expand_dims(result, node.axes), rounds=False)


@dataclass(frozen=True, eq=False)
class SharingLanes(Emulation):
    """For a search: adds up each lane once, for all the orders that differ only afterwards."""

    recent: dict[Hashable, tuple[Array, list[Estimate]]] = field(default_factory=dict)

    def fold(self, node: Node, args: list[Estimate], start: int, carry: Array | None) -> Array:
        if (order := node.numerics.order) is None or carry is not None:
            return super().fold(node, args, start, carry)
        lanes = replace(order, warp=0, combine="halving", across="halving")
        key = node.op, node.axes, node.numerics._replace(order=lanes), *(id(a.value) for a in args)
        if (found := self.recent.get(key)) is None:
            if len(self.recent) >= _FOLDS_KEPT:
                self.recent.clear()
            # Keeping the operands keeps their ids from being used again.
            found = self.recent[key] = super().fold(node, args, start, None), args
        return found[0]


def _native_scan(op: str, totals: Array, turns: Array, fmt: Format) -> Array | None:
    """Return the last totals of NumPy's own loop in `fmt`, if the terms are numbers of `fmt`."""
    native = format_of(fmt.dtype)
    if fmt.precision != native.precision or fmt.is_integer or not native.has_infinity:
        return None
    narrow = turns.astype(fmt.dtype)
    if not np.array_equal(narrow.astype(turns.dtype), turns, equal_nan=True):
        return None
    sequence = np.concatenate([totals.astype(fmt.dtype)[None], narrow])
    ufunc = np.multiply if op == "prod" else np.add
    ends = ufunc.accumulate(sequence, axis=0, dtype=fmt.dtype)[-1].astype(turns.dtype)
    return ends if fmt.largest == native.largest or np.isfinite(ends).all() else None


class Scaled(NamedTuple):
    value: Array  # the fraction
    exponent: Array

    def each(self, change: Callable[[Array], Array]) -> "Scaled":
        return Scaled(*map(change, self))

    def over(self, exponent: Array) -> Array:
        """The float64 value of this number divided by `2**exponent`."""
        shift = (self.exponent - exponent).clip(-2044, 2046)
        halves = (shift >> 1, shift - (shift >> 1))  # each power of two is then a normal number
        first, second = (((half + 1023) << 52).view(np.float64) for half in halves)
        return self.value * first * second


@dataclass(frozen=True)
class Unbounded:
    """A kernel's arithmetic with no limit on the exponent, so that only its result can overflow.

    Each value is a fraction and a power of two, and scaling by those is exact. Rows come whole, and
    are reduced in a tree. Ops such as exp and matrix products take their operands as float64.
    """

    model: Emulation

    @property
    def xp(self) -> Any:
        return self.model.xp

    def _split(self, value: Array, exponent: Array = 0) -> Scaled:
        own = self.xp.maximum(value.view(np.int64) >> 52 & 0x7FF, 1) - 1023
        fraction = Scaled(value, 0).over(own)
        return Scaled(fraction, self.xp.where(value == 0, _EXPONENT_OF_ZERO, own + exponent))

    def leaf(self, node: Node, array: Array) -> Scaled:
        return self._split(self.model.leaf(node, array).value)

    def apply(self, node: Node, args: list[Scaled]) -> Scaled:
        if node.op == "prod":
            return self._product(args[0], node.axes)
        operands, exponent = [arg.value for arg in args], 0
        if node.op in _POWERS:
            exponent = sum(p * a.exponent for p, a in zip(_POWERS[node.op], args, strict=True))
        elif node.op in ("sqrt", "rsqrt"):
            half = args[0].exponent >> 1
            operands, exponent = [args[0].over(2 * half)], half if node.op == "sqrt" else -half
        else:
            if node.op in ("add", "sub"):
                exponent = self.xp.maximum(args[0].exponent, args[1].exponent)
            elif node.op == "sum":
                exponent = args[0].exponent.max(node.axes, keepdims=True, initial=_EXPONENT_OF_ZERO)
            operands = [arg.over(exponent) for arg in args]
        return self._split(self.model.apply(node, list(map(Estimate, operands))).value, exponent)

    def _product(self, factors: Scaled, axes: tuple[int, ...]) -> Scaled:
        carried = [accumulate.rows_last(factors.exponent, axes)]

        def join(a: Array, b: Array) -> Array:
            product = self._split(self.model.apply(_MULTIPLY, [Estimate(a), Estimate(b)]).value)
            carried.append(product.exponent)
            return product.value

        rows = accumulate.rows_last(factors.value, axes)
        fraction = accumulate.combine_lanes(rows, TREE, join, 1.0)
        exponent = sum(exponents.sum(-1) for exponents in carried)
        return self._split(*(self.xp.expand_dims(part, axes) for part in (fraction, exponent)))
