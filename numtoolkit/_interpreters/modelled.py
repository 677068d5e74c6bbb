"""The arithmetic that gives a kernel's very bits. On NumPy it is the replay; on JAX, the kernel.

Every step is computed in float64 and then rounded by the package's own rounder. For formats of up
to 24 bits that equals the native operation, and it leaves a compiler nothing to fuse or widen.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FLOAT64, INT64, Format, format_of
from numtoolkit._floats.rounding import RoundingMode, round_to
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._graph.primitives import ELEMENTWISE, FUNCTIONS, IDENTITY, SELECTIONS
from numtoolkit._interpreters import accumulate, exact
from numtoolkit._interpreters.evaluate import Frame
from numtoolkit._interpreters.multiply_add import add_to_odd, fma_float64

_LONG_LOOP = 16  # turns past which NumPy's own loop is worth a conversion


@dataclass(frozen=True)
class Modelled:
    formula: FormulaNode
    working: Format
    carrier: np.dtype[Any]  # float64, unless the data are integers that need all 64 bits
    xp: Any = np
    runtime_zero: Array | None = None  # under jit: an int64 that the compiler cannot see is 0

    @cached_property
    def _converts_inputs(self) -> bool:
        return any(node.rounds for node in self.formula.nodes)

    def _opaque(self, value: Array, tied_to: Array | None = None) -> Array:
        """`value`, hidden from algebraic rewrites; with `tied_to`, not even seen as a broadcast."""
        if self.runtime_zero is None or value.dtype != np.float64:
            return value
        zero = self.runtime_zero if tied_to is None else tied_to.view(np.int64) & self.runtime_zero
        return (value.view(np.int64) ^ zero).view(np.float64)

    def _hold(self, value: Array, fmt: Format, mode: RoundingMode = "nearest_even") -> Array:
        if fmt.is_integer:
            return value
        if (
            self.xp is not np
            and fmt.min_exponent == FLOAT64.min_exponent
            and mode == "nearest_even"
        ):
            import jax

            # With float64's own range, only the digits need rounding. One op compiles far sooner.
            return jax.lax.reduce_precision(self._opaque(value), 11, fmt.precision - 1)
        return round_to(self._opaque(value), fmt, mode)

    def _result(self, node: FormulaNode, value: Array, rounds: bool) -> Array:
        if rounds or node.held_in:
            return self._hold(value, node.held_in or self.working, node.rounding_mode)
        return value

    def _multiply_add(self, a: Array, b: Array, c: Array, fmt: Format) -> Array:
        """`a * b + c`, in such a way that rounding it to `fmt` is its only rounding."""
        if self.carrier != np.float64:
            return a * b + c
        if FLOAT64 in (fmt, self.working):
            return fma_float64(a, b, c, self._opaque)
        return add_to_odd(a * b, c) if fmt.precision > 11 or self.xp is not np else a * b + c

    def leaf(self, node: FormulaNode, array: Array) -> Array:
        if node.op == "constant" and self.carrier.kind != "f":
            limits = np.iinfo(self.carrier)
            array = self.carrier.type(min(max(node.value, limits.min), limits.max))
        value = self._opaque(self.xp.asarray(array).astype(self.carrier))
        if node.op != "input":
            return self._result(node, value, node.op == "constant" and not node.is_index)
        fits = self.working.holds(format_of(array.dtype))
        return self._result(node, value, self._converts_inputs and not fits)

    def apply(self, node: FormulaNode, args: list[Array]) -> Array:
        if node.op == "fma":
            value = self._multiply_add(*args, node.held_in or self.working)  # type: ignore[call-arg]
        elif node.op == "div":
            # XLA would multiply by the reciprocal of a broadcast divisor.
            value = args[0] / self._opaque(args[1], tied_to=args[0])
        elif node.op == "rsqrt":
            value = 1 / self._opaque(self.xp.sqrt(args[0]))
        elif node.op == "abs" and self.carrier == np.int64:
            value = abs(self.xp.maximum(args[0], -INT64.largest))  # the lowest would wrap
        else:
            value = ELEMENTWISE[node.op].compute(self.xp, *args)
        if (
            node.op in FUNCTIONS
            and node.held_in
            and node.held_in.precision < self.working.precision
        ):
            value = self._hold(value, self.working)  # a narrow exp is the usual one, rounded again
        return self._result(node, value, node.rounds)

    def fold(
        self, node: FormulaNode, args: list[Array], frame: Frame, carry: Array | None
    ) -> Array:
        if node.op in SELECTIONS:
            return exact.select(node, args[0], frame.axes, carry)
        if node.order is not None:
            return self._fold_in_order(node, args, frame, carry)
        if node.op == "prod":
            return args[0].prod(frame.axes, keepdims=True) * (1 if carry is None else carry)
        if node.op == "dot":
            part = exact.contract(args[0], args[1], frame.axes)
        else:
            part = args[0].sum(frame.axes, keepdims=True)
        return part if carry is None else carry + part

    def _fold_in_order(
        self, node: FormulaNode, args: list[Array], frame: Frame, carry: Array | None
    ) -> Array:
        """Each lane's running total."""
        assert node.order is not None
        xp, order, identity = self.xp, node.order, IDENTITY[node.op]
        fmt = self.working if order.wide == "lanes" else node.accumulator or self.working
        rows = [accumulate.rows_last(arg, frame.axes) for arg in args]
        turns = [accumulate.deal(row, order, frame.start, identity) for row in rows]
        if carry is None:
            lanes = np.broadcast_shapes(*(turn.shape[1:-1] for turn in turns))
            carry = xp.full(lanes, identity, self.carrier)
        if xp is np and len(args) == 1 and order.chunk == 1 and len(turns[0]) > _LONG_LOOP:
            totals = _native_scan(node.op, carry, turns[0][..., 0], fmt)
            if totals is not None:
                return totals

        def take(totals: Array, *operands: Array) -> Array:
            if order.chunk > 1:
                terms = operands if node.op == "dot" else (*operands, xp.ones(order.chunk))
                joined = totals + xp.einsum("...k,...k->...", *terms)
            elif node.op != "dot":
                joined = _join(node, totals, operands[0][..., 0])
            elif node.fused:
                joined = self._multiply_add(operands[0][..., 0], operands[1][..., 0], totals, fmt)
            else:
                products = operands[0][..., 0] * operands[1][..., 0]
                joined = totals + self._hold(products, node.products_in or fmt)
            return self._hold(joined, fmt, node.rounding_mode)

        return accumulate.scan(take, carry, *turns)

    def finish(self, node: FormulaNode, carry: Array, frame: Frame) -> Array:
        if node.op in SELECTIONS:
            return self._result(node, carry, rounds=False)
        fmt = node.accumulator or self.working
        if node.order is None:
            return self._result(node, self._hold(carry, fmt, node.rounding_mode), rounds=False)

        if node.order.wide == "lanes":
            carry = self._hold(carry, fmt, node.rounding_mode)
        elif node.order.wide == "combining":
            fmt = self.working

        def join(a: Array, b: Array) -> Array:
            return self._hold(_join(node, a, b), fmt, node.rounding_mode)

        joined = accumulate.combine_lanes(carry, node.order, join, IDENTITY[node.op])
        return self._result(node, self.xp.expand_dims(joined, frame.axes), rounds=False)


def _join(node: FormulaNode, a: Array, b: Array) -> Array:
    return a * b if node.op == "prod" else a + b


def _native_scan(step: str, totals: Array, turns: Array, fmt: Format) -> Array | None:
    """The running totals by NumPy's own loop in `fmt`, if the terms are numbers of `fmt`."""
    if fmt.precision != format_of(fmt.dtype).precision:
        return None
    if fmt.is_integer or not format_of(fmt.dtype).has_infinity:
        return None
    narrow = turns.astype(fmt.dtype)
    if not np.array_equal(narrow.astype(turns.dtype), turns, equal_nan=True):
        return None
    sequence = np.concatenate([totals.astype(fmt.dtype)[None], narrow])
    ufunc = np.multiply if step == "prod" else np.add
    ends = ufunc.accumulate(sequence, axis=0, dtype=fmt.dtype)[-1].astype(turns.dtype)
    has_own_range = fmt.largest == format_of(fmt.dtype).largest
    return ends if has_own_range or np.isfinite(ends).all() else None
