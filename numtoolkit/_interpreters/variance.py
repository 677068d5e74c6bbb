"""The arithmetic that carries a variance beside each float64 value of a program.

docs/budget.md derives every constant here.
"""

import enum
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from numtoolkit._floats.arrays import Array, Shape, total
from numtoolkit._floats.formats import FLOAT32, FLOAT64, TF32, Format
from numtoolkit._floats.printed import Uncertainty
from numtoolkit._floats.rounding import spacing
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.primitives import ELEMENTWISE, on_arrays
from numtoolkit._graph.products import operand_format, terms_after_a_bias
from numtoolkit._graph.structure import is_held_by, subtracted_max
from numtoolkit._interpreters.propagation import moved_by
from numtoolkit._interpreters.tensor_values import (
    contracted,
    converted,
    reduced,
    scanned,
    scattered,
    value_of,
)

DEVIATIONS = 6.0  # how far from the true value a correct kernel may be
UNKNOWN = 1e100  # the variance of a value that could be anything
SETTLED = "@settled"  # the name of a choice that a kernel is taken to make as we do
_JUMP = 3.5  # deviations in a jump that may go either way; a sum of a few stays within the limit
_WORST_SHIFT = 2.0**-10  # of a softmax's scores, from rounding a number as large as their maximum
# Their slope at the value can be zero, so the steepest within reach of it is taken.
_FLAT_IN_PLACES = ("relu", "maximum", "minimum", "abs", "square")
_LONGEST_DRIFT = 256  # equal terms that one accumulator of a parallel sum may add in a row


class Level(enum.IntEnum):
    """What a kernel rounds to a narrow type. Each level includes those before it."""

    WORKING = 0  # nothing
    OPERANDS = 1  # each product's operands
    SCALED_OPERANDS = 2  # an operand, after multiplying it by the product's scale
    DECLARED = 3  # what the function, as written, holds in a narrow type


class Spread(NamedTuple):
    value: Array
    variance: Array | None = None  # None where a correct kernel has exactly `value`
    # One signed deviation of the errors that neighbours have in common, as from a row's divisor.
    # `variance` includes them; a sum needs them apart, since they do not average out.
    shared: Array | None = None

    def each(self, change: Callable[[Array], Array]) -> "Spread":
        return Spread(*(None if part is None else change(part) for part in self))


@dataclass(frozen=True)
class Precision:
    working: Format
    storage: Format | None  # the case's 16-bit type, if it has one
    level: Level = Level.WORKING
    float8_loss: float = 1.0  # of a narrow matrix unit; 1 is that of a sum promoted in time


@dataclass(frozen=True, eq=False)
class Values:
    """The arithmetic that carries values alone."""

    xp: Any = np

    def leaf(self, node: Node, value: Array) -> Spread:
        return Spread(value)

    def compute(self, node: Node, args: list[Spread]) -> Spread:
        return Spread(value_of(self.xp, node, [arg.value for arg in args]))


@dataclass(frozen=True, eq=False)
class Variances:
    precision: Precision
    whole: Collection[Node]  # those that are integers
    scaled: Collection[Node]  # the products whose result is then scaled
    xp: Any = np
    printed: Mapping[str, Uncertainty] = field(default_factory=dict)  # inputs that lost digits

    def key(self, nodes: Iterable[Node]) -> tuple[Any, ...]:
        """All that the steps of these nodes depend on, beside the nodes themselves."""
        marks = tuple((node in self.scaled, node.name == SETTLED) for node in nodes)
        return type(self), self.precision, marks

    @cached_property
    def _unit(self) -> float:
        """In float64 the reference errs as much as the kernel."""
        working = self.precision.working
        return working.unit_roundoff * (2 if working is FLOAT64 else 1)

    def leaf(self, node: Node, value: Array) -> Spread:
        working = self.precision.working
        if node.kind == "input" and (lost := self.printed.get(node.name)):
            return Spread(value, self._sane(lost.around(value.astype(float)) ** 2 / 3))
        if node in self.whole or is_held_by(node, working):
            return Spread(value)
        return Spread(value, self._sane(self._rounding(value.astype(float), working)))

    def compute(self, node: Node, args: list[Spread]) -> Spread:
        value = value_of(self.xp, node, [arg.value for arg in args])
        if node.name == SETTLED:
            return Spread(value)
        result: Spread = getattr(self, f"_{node.kind}")(node, value, *args)
        if result.variance is None or (self.xp is np and np.isfinite(result.variance.sum())):
            return result
        return self._mended(result)

    def _sane(self, variance: Array) -> Array:
        return self.xp.where(self.xp.isfinite(variance), variance, 0.0)

    def _mended(self, result: Spread) -> Spread:
        """An infinite value is sure, and so is a finite one that met it only as 0 * inf."""
        xp, variance = self.xp, result.variance
        is_unknown = (variance == np.inf) & xp.isfinite(result.value)
        shared = None if result.shared is None else self._sane(result.shared)
        return Spread(result.value, xp.where(is_unknown, UNKNOWN, self._sane(variance)), shared)

    def _rounding(self, value: Array, fmt: Format) -> Array:
        """The variance of one rounding. Among subnormals it stays, until the value is smaller."""
        deviation = value * (fmt.epsilon / 4)
        if fmt.smallest_normal > FLOAT32.smallest_normal:
            least = self.xp.minimum(abs(value), fmt.smallest_subnormal / 3)
            deviation = self.xp.maximum(abs(deviation), least)
        return deviation * deviation

    def _held(self, x: Spread, fmt: Format) -> Spread:
        return x._replace(variance=total(x.variance, self._rounding(x.value, fmt)))

    def _cast(self, node: Node, value: Array, x: Spread) -> Spread:
        fmt = node.format
        assert fmt is not None
        # A hypothesis marks what it says that the kernel does round, at any level.
        applies = self.precision.level >= Level.DECLARED or node.op == "held"
        if not applies or fmt.holds(self.precision.working) or is_held_by(node, fmt):
            return x
        if node in self.whole:
            is_long = abs(value) > 2.0**fmt.precision
            return x._replace(variance=total(x.variance, is_long * self._rounding(value, fmt)))
        return self._held(x, fmt)

    def _convert(self, node: Node, value: Array, x: Spread) -> Spread:
        if x.variance is None or node.format is None:
            return Spread(value)
        reach = DEVIATIONS * self.xp.sqrt(x.variance)
        low, high = (converted(x.value + r, node.format, node.op) for r in (-reach, reach))
        jump = (self.xp.fmax(abs(low - value), abs(high - value)) / _JUMP) ** 2
        if node.format.is_integer:  # which may wrap
            return Spread(value, jump)
        # An error of several steps passes through, with that of two roundings beside it.
        passed_on = x.variance + spacing(abs(x.value) + reach, node.format) ** 2 / 6
        return Spread(value, self.xp.where(jump < np.inf, self.xp.minimum(jump, passed_on), jump))

    def _opaque(self, node: Node, value: Array, _: Spread, deviation: Spread) -> Spread:
        return Spread(value, deviation.value**2)

    def _map(self, node: Node, value: Array, *args: Spread) -> Spread:
        xp, step, values = self.xp, ELEMENTWISE[node.op], [arg.value for arg in args]
        if node.op == "where":
            return self._where(value, *args)
        if subtracted_max(node) is not None:  # whatever is subtracted cancels later
            args = args[0], Spread(values[1])
        variance = shared = None
        if any(arg.variance is not None for arg in args):
            if step.jumps or node.op == "same":
                variance = (self._jump(node, value, args) / _JUMP) ** 2
            else:
                variance, shared = self._inherited(node, value, args)
        if self._rounds(node):
            variance = total(variance, self._own_deviation(node, value, args) ** 2)
        parts = (None if p is None else xp.broadcast_to(p, value.shape) for p in (variance, shared))
        return Spread(value, *parts)

    def _rounds(self, node: Node) -> bool:
        return ELEMENTWISE[node.op].rounds and node not in self.whole

    def _jump(self, node: Node, value: Array, args: Sequence[Spread]) -> Array:
        """How far the result may be from `value`, where an operand is within reach of a jump."""
        values = [arg.value for arg in args]
        reaches = [None if a.variance is None else DEVIATIONS * a.variance**0.5 for a in args]
        if node.op != "same":
            return moved_by(self.xp, node.op, value, values, reaches)
        gap = abs(values[0] - values[1])  # values that are equal are one and the same, as a rule
        return (gap > 0) & (gap <= total(*reaches))

    def _inherited(self, node: Node, value: Array, args: Sequence[Spread]) -> tuple[Any, Any]:
        """The variance and the shared deviation that a step's operands pass on."""
        xp, values, name = self.xp, [arg.value for arg in args], node.op
        if name == "mul" and node.args[0] is node.args[1]:
            name, values = "square", values[:1]
        variance = shared = None
        for place, derivative in enumerate(ELEMENTWISE[name].derivatives):
            if (arg := args[place]).variance is None:
                continue
            factor = derivative(on_arrays(xp), value, *values)
            if name in _FLAT_IN_PLACES:
                reach = DEVIATIONS * total(*(one.variance for one in args[: len(values)])) ** 0.5
                for end in (arg.value - reach, arg.value + reach):
                    there = derivative(
                        on_arrays(xp), value, *values[:place], end, *values[place + 1 :]
                    )
                    factor = xp.where(abs(there) > abs(factor), there, factor)
            common = arg.variance**0.5 if node.args[place].size < node.size else arg.shared
            is_one = type(factor) is float  # NumPy's scalars are floats too
            variance = total(variance, arg.variance if is_one else arg.variance * factor**2)
            shared = shared if common is None else total(shared, common * factor)
        first, last = args[0].variance, args[-1].variance
        if name == "mul" and first is not None and last is not None:  # both may be near zero
            variance = total(variance, _JUMP**2 * first * last)
        return variance, shared

    def _own_deviation(self, node: Node, value: Array, args: Sequence[Spread]) -> Array:
        xp, values, unit = self.xp, [arg.value for arg in args], self._unit
        if node.op in ("add", "sub"):
            b = abs(values[1])
            if subtracted_max(node) is not None:  # a kernel may go by way of the row's logsumexp
                return abs(value) * (unit / 2) + xp.minimum(b * (unit / 2), _WORST_SHIFT)
            # The terms may be added in another order, but no more than one of them can be lost.
            a = abs(values[0])
            deviation = xp.minimum((a + b) * unit, xp.minimum(a, b))
            if count := terms_after_a_bias(node):  # each is then rounded at the bias's size
                return deviation + b * (count**0.5 * unit / 2)
            return deviation
        if node.format is not None and self.precision.level >= Level.DECLARED:
            unit = node.format.unit_roundoff / 4
        deviation = ELEMENTWISE[node.op].allowance(value, *values) * (unit / 2)  # type: ignore[misc]
        if node.op in ("exp", "exp2"):  # these flush what is subnormal
            return deviation + self.precision.working.smallest_normal
        is_of_a_count = node.op == "mul" and any(arg in self.whole for arg in node.args)
        is_sure = all(arg.variance is None for arg in args) and unit <= FLOAT32.unit_roundoff
        if is_of_a_count and is_sure:  # half of a length is exact
            return deviation * (value != value.astype(np.float32))
        return deviation

    def _where(self, value: Array, condition: Spread, a: Spread, b: Spread) -> Spread:
        xp = self.xp

        def chosen(x: Array | None, y: Array | None) -> Array | None:
            if x is None and y is None:
                return None
            sides = (0.0 if part is None else part for part in (x, y))
            return xp.broadcast_to(xp.where(condition.value != 0, *sides), value.shape)

        variance = chosen(a.variance, b.variance)
        if condition.variance is not None:
            gap = xp.minimum((a.value - b.value) ** 2, UNKNOWN)
            variance = total(variance, xp.where(condition.variance > 0, gap / _JUMP**2, 0.0))
        return Spread(value, variance, chosen(a.shared, b.shared))

    def _summation(self, node: Node, count: Any, value: Array, magnitude: Array) -> Array:
        """The variance that adding `count` terms adds; `magnitude` sums their sizes."""
        unit = self._unit
        run = count if node.kind == "scan" else np.minimum(count, _LONGEST_DRIFT)
        return (count * (unit / 4) ** 2) * magnitude**2 + (run * (unit / 16) * value) ** 2

    def _narrow_total(self, fmt: Format, count: Any, value: Array, squares: Array) -> Array:
        """Of rounding a running total after each term. `squares` sums the terms' squares."""
        return (count * (fmt.epsilon / 4) ** 2) * (squares / 2 + value**2 / 3)

    def _combined(
        self, node: Node, value: Array, x: Spread, count: Any, over: Callable[[str, Array], Array]
    ) -> Spread:
        """A reduction, scan or scatter. `over(step, terms)` combines terms as the node does."""
        xp = self.xp
        if node.op in ("max", "min"):
            if x.variance is None:
                return Spread(value)
            reach = xp.sqrt(x.variance) * (DEVIATIONS if node.op == "max" else -DEVIATIONS)
            return Spread(value, ((over(node.op, x.value + reach) - value) / DEVIATIONS) ** 2)
        if node.op == "prod":
            relative = 0 if x.variance is None else over("sum", self._sane(x.variance / x.value**2))
            return Spread(value, (relative + count * self._unit**2) * value**2)
        inherited = None if x.variance is None else over("sum", x.variance)
        common = None if x.shared is None else over("sum", x.shared) ** 2
        if node in self.whole and not bool((abs(value) > 1 / self._unit).any()):
            return Spread(value, total(inherited, common))
        own = self._summation(node, count, value, over("sum", abs(x.value)))
        if node.format is not None:
            own = own + self._narrow_total(node.format, count, value, over("sum", x.value**2))
        return Spread(value, total(inherited, common, own, self._aligned(node.args[0], value)))

    def _aligned(self, terms: Node, value: Array) -> Array | None:
        """Equal terms all round the same way, which moves their sum by up to one roundoff."""
        while terms.kind in ("permute", "reshape"):
            terms = terms.args[0]
        is_held = self.precision.level >= Level.DECLARED and terms.kind == "cast"
        if not is_held or terms.format is None or is_held_by(terms, terms.format):
            return None
        return (value * (terms.format.unit_roundoff / 5)) ** 2

    def _reduce(self, node: Node, value: Array, x: Spread) -> Spread:
        count = math.prod(x.value.shape[axis] for axis in node.axes)
        return self._combined(node, value, x, count, lambda s, t: reduced(s, t, node.axes))

    def _scan(self, node: Node, value: Array, x: Spread) -> Spread:
        shape = [-1 if axis == node.axis else 1 for axis in range(value.ndim)]
        counts = np.arange(1, value.shape[node.axis] + 1).reshape(shape)
        return self._combined(node, value, x, counts, lambda s, t: scanned(s, t, node.axis))

    def _scatter(self, node: Node, value: Array, x: Spread, index: Spread) -> Spread:
        def over(step: str, terms: Array) -> Array:
            return scattered(step, terms, index.value, node.axis, value.shape[node.axis])

        counts = np.asarray(over("sum", self.xp.ones(index.value.shape)))
        result = self._combined(node, value, x, np.maximum(counts - 1, 0), over)
        if index.variance is None:
            return result
        doubt = UNKNOWN * (index.variance > 0).any(node.axis, keepdims=True)
        return Spread(value, self.xp.broadcast_to(total(result.variance, doubt), value.shape))

    def _argsort(self, node: Node, value: Array, x: Spread) -> Spread:
        """A position is in doubt if its value could trade places with a neighbour in the order."""
        xp, axis = self.xp, node.axis
        if x.variance is None and node.op == "first":
            return Spread(value)
        order = xp.argsort(x.value, axis, stable=True)
        ranked = x.each(lambda part: xp.moveaxis(xp.take_along_axis(part, order, axis), axis, -1))
        gaps, variance = xp.diff(ranked.value), ranked.variance
        reach = (
            0 if variance is None else DEVIATIONS * (variance[..., 1:] + variance[..., :-1]) ** 0.5
        )
        is_close = (gaps <= reach) & ((gaps > 0) | (node.op != "first"))
        edge = xp.zeros((*gaps.shape[:-1], 1), bool)
        doubt = xp.concatenate([edge, is_close], -1) | xp.concatenate([is_close, edge], -1)
        doubt = xp.moveaxis(doubt[..., : value.shape[axis]], -1, axis)
        return Spread(value, UNKNOWN * doubt if doubt.any() else None)

    def _from_operands(self, node: Node, value: Array, a: Spread, b: Spread) -> list[Array]:
        """The variances that a product gets from its operands, and from rounding them."""
        storage, level = self.precision.storage, self.precision.level
        operands, parts, roundings = [a, b], [], 0
        if storage is not None and level >= Level.OPERANDS and node not in self.whole:
            for side, source in enumerate(node.args):
                if not is_held_by(source, storage) or (
                    level >= Level.SCALED_OPERANDS and node in self.scaled and not roundings
                ):
                    operands[side], roundings = self._held(operands[side], storage), roundings + 1
            if roundings:
                parts.append((value * (roundings * storage.unit_roundoff / 5)) ** 2)
        a, b = operands
        if a.variance is not None:
            parts.append(self._summed_squares(a.variance, b.value**2, node.axes))
        if b.variance is not None:
            parts.append(self._summed_squares(a.value**2, b.variance, node.axes))
        return parts

    def _summed_squares(self, a: Array, b: Array, axes: Shape) -> Array:
        return contracted(a, b, axes)

    def _contract(self, node: Node, value: Array, a: Spread, b: Spread) -> Spread:
        def over(left: Array, right: Array) -> Array:
            return contracted(left, right, node.axes)

        storage, parts = self.precision.storage, self._from_operands(node, value, a, b)
        count = math.prod(a.value.shape[axis] for axis in node.axes)
        if a.shared is not None:
            parts.append(over(a.shared, b.value) ** 2)
        if b.shared is not None:
            parts.append(over(a.value, b.shared) ** 2)
        if node not in self.whole or bool((abs(value) > 1 / self._unit).any()):
            magnitude = over(abs(a.value), abs(b.value))
            parts.append(self._summation(node, count + 1, value, magnitude))
            operand_type = operand_format(node)
            if storage is not None or (operand_type and TF32.holds(operand_type)):
                parts.append((value * (count * self._unit / 8)) ** 2)  # tensor cores truncate
            if operand_type is not None and operand_type.dtype.itemsize == 1:
                kept = 2.0**-12 * self.precision.float8_loss  # and keep few bits of float8 sums
                parts.append((magnitude * kept) ** 2)
        if node.format is not None:
            parts.append(
                self._narrow_total(node.format, count, value, over(a.value**2, b.value**2))
            )
        return Spread(value, total(*parts))
