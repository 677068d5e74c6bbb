"""The interpreter that carries, beside each true value, the variance of a correct kernel's error.

docs/budget.md derives every constant here.
"""

import enum
import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from numtoolkit._floats.arrays import Array, Shape, Uncertainty, namespace, total
from numtoolkit._floats.formats import BFLOAT16, FLOAT32, FLOAT64, TF32, Format
from numtoolkit._floats.rounding import spacing
from numtoolkit._graph.nodes import REDUCTIONS, Node
from numtoolkit._graph.primitives import ELEMENTWISE, SELECTIONS, on_arrays
from numtoolkit._graph.structure import (
    is_exact_where_whole,
    is_held_by,
    masks_of,
    operand_format,
    ranked_by,
    sources_of,
    subtracted_max,
    terms_after_a_bias,
    unviewed,
)
from numtoolkit._interpreters.exact import contracted
from numtoolkit._interpreters.values import (
    Estimate,
    Interpreter,
    combined,
    is_surely_whole,
    joined,
    moved_by,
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
_LARGEST_FACTOR = 2.0**44  # so that no sum of products overflows float32
_LEAST_SUM = 2.0**-100  # below which its subnormal terms may count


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

    @property
    def reach(self) -> Array | None:
        """How far from `value` a correct kernel may be."""
        variance = self.variance
        return None if variance is None else DEVIATIONS * namespace(variance).sqrt(variance)

    def plus(self, variance: Array | None) -> "Spread":
        return self._replace(variance=total(self.variance, variance))


class Sums(NamedTuple):
    """What a reduction, scan or scatter has combined. All but the first two are added up."""

    value: Array
    furthest: Array = None  # that a maximum or minimum could reach
    inherited: Array = None  # the terms' variances; of a product, relative ones
    shared: Array = None  # their shared deviations; of a contraction, the left operand's
    shared_right: Array = None
    magnitude: Array = None  # their sizes
    squares: Array = None


@dataclass(frozen=True, eq=False)
class Variance(Interpreter[Spread]):
    working: Format
    storage: Format | None  # the case's 16-bit type, if it has one
    level: Level = Level.WORKING
    integers: Collection[Node] = ()
    scaled: Collection[Node] = ()  # the products whose result is then scaled
    float8_loss: float = 1.0  # of a narrow matrix unit; 1 is that of a sum promoted in time
    printed: Mapping[str, Uncertainty] = field(default_factory=dict)  # inputs that lost digits
    xp: Any = np
    keeps_integers: bool = False  # whether they stay in an integer type, as the output's does

    def key(self, nodes: Iterable[Node]) -> Hashable:
        settings = self.working, self.storage, self.level, self.float8_loss, *self.printed.items()
        marks = ((node in self.scaled, node.name == SETTLED) for node in nodes)
        return type(self), settings, self.keeps_integers, *marks

    @functools.cached_property
    def _unit(self) -> float:
        """In float64 the reference errs as much as the kernel."""
        return self.working.unit_roundoff * (2 if self.working is FLOAT64 else 1)

    def leaf(self, node: Node, array: Array) -> Spread:
        if node.kind == "input" and (lost := self.printed.get(node.name)):
            return Spread(array, self._sane(lost.around(array.astype(float)) ** 2 / 3))
        fmt = node.numerics.format or self.working
        if node in self.integers or is_held_by(node, fmt):
            return Spread(array)
        return Spread(array, self._sane(self._rounding(array.astype(float), fmt)))

    def apply(self, node: Node, args: list[Spread]) -> Spread:
        if node.kind in REDUCTIONS:
            return super().apply(node, args)
        value = value_of(self.xp, node, [arg.value for arg in args])
        if node.name == SETTLED:
            return Spread(value)
        return self._settled(node, getattr(self, f"_{node.kind}")(node, value, *args))

    def _settled(self, node: Node, result: Spread) -> Spread:
        """Return it with what the node's numerics add, and with no NaN in its variance."""
        if (fmt := node.numerics.format) is not None:
            result = self._held(result, fmt)
        if slack := node.numerics.slack:
            result = result.plus((result.value * slack / 3) ** 2)
        xp, (value, variance, shared) = self.xp, result
        if variance is None or (xp is np and np.isfinite(variance.sum())):
            return result
        # An infinite value is sure, and so is a finite one that met it only as 0 * inf.
        mended = xp.where((variance == np.inf) & xp.isfinite(value), UNKNOWN, self._sane(variance))
        return Spread(value, mended, None if shared is None else self._sane(shared))

    def estimate(self, result: Spread) -> Estimate:
        """The bound is infinite where nothing can be said."""
        if (bound := result.reach) is None:
            return Estimate(result.value)
        # A doubt stays enormous, whatever ordinary factors it has met since.
        is_unknown = bound > UNKNOWN**0.25 * (1 + abs(result.value))
        return Estimate(result.value, self.xp.where(is_unknown, np.inf, bound))

    def gathered(self, node: Node, picked: Spread, index: Spread) -> Spread:
        if index.variance is None:
            return picked
        # Values that trade places in their own order are equal, or nearly.
        order = unviewed(node.args[1])
        if order.kind == "argsort" and sources_of(ranked_by(order)) == sources_of(node.args[0]):
            return picked
        return picked.plus(self.xp.broadcast_to(UNKNOWN * (index.variance > 0), picked.value.shape))

    def _sane(self, variance: Array) -> Array:
        return self.xp.where(self.xp.isfinite(variance), variance, 0.0)

    def _rounding(self, value: Array, fmt: Format) -> Array:
        """The variance of one rounding. Among subnormals it stays, until the value is smaller."""
        deviation = value * (fmt.epsilon / 4)
        if fmt.smallest_normal > FLOAT32.smallest_normal:
            least = self.xp.minimum(abs(value), fmt.smallest_subnormal / 3)
            deviation = self.xp.maximum(abs(deviation), least)
        return deviation * deviation

    def _held(self, x: Spread, fmt: Format) -> Spread:
        return x.plus(self._rounding(x.value, fmt))

    def _cast(self, node: Node, value: Array, x: Spread) -> Spread:
        fmt = node.format
        assert fmt is not None
        if self.level < Level.DECLARED or fmt.holds(self.working) or is_held_by(node, fmt):
            return x
        if node in self.integers:
            return x.plus((abs(value) > 2.0**fmt.precision) * self._rounding(value, fmt))
        return self._held(x, fmt)

    def _convert(self, node: Node, value: Array, x: Spread) -> Spread:
        if (reach := x.reach) is None or node.format is None:
            return Spread(value)
        jump = (moved_by(self.xp, node, value, [x.value], [reach]) / _JUMP) ** 2
        if node.format.is_integer:  # which may wrap
            return Spread(value, jump)
        # An error of several steps passes through, with that of two roundings beside it.
        passed_on = x.variance + spacing(abs(x.value) + reach, node.format) ** 2 / 6
        return Spread(value, self.xp.where(jump < np.inf, self.xp.minimum(jump, passed_on), jump))

    def _opaque(self, node: Node, value: Array, _: Spread, deviation: Spread) -> Spread:
        return Spread(value, deviation.value**2)

    def _as_mask(self, node: Node, x: Spread) -> Spread:
        if x.variance is None or self.printed or not is_exact_where_whole(node, self.integers):
            return x
        is_sure = is_surely_whole(x.value, x.reach)
        return x.each(lambda part: self.xp.where(is_sure, 0.0, part))._replace(value=x.value)

    def _map(self, node: Node, value: Array, *args: Spread) -> Spread:
        if masks := masks_of(node):
            args = *map(self._as_mask, masks, args), *args[len(masks) :]
        if node.op == "where":
            return self._where(value, *args)
        if subtracted_max(node) is not None:  # whatever is subtracted cancels later
            args = args[0], Spread(args[1].value)
        if all(arg.variance is None for arg in args):
            variance = shared = None
        elif _jumps(node):
            variance, shared = (self._jump(node, value, args) / _JUMP) ** 2, None
        else:
            variance, shared = self._inherited(node, value, args)
        if self._rounds(node):
            variance = total(variance, self._own_deviation(node, value, args) ** 2)
        return Spread(value, variance, shared).each(lambda x: self.xp.broadcast_to(x, value.shape))

    def _rounds(self, node: Node) -> bool:
        return ELEMENTWISE[node.op].rounds and node not in self.integers

    def _jump(self, node: Node, value: Array, args: Sequence[Spread]) -> Array:
        """How far the result may be from `value`, where an operand is within reach of a jump."""
        values, reaches = [arg.value for arg in args], [arg.reach for arg in args]
        if node.op != "same":
            return moved_by(self.xp, node, value, values, reaches)
        gap = abs(values[0] - values[1])  # values that are equal are one and the same, as a rule
        return (gap > 0) & (gap <= total(*reaches))

    def _inherited(self, node: Node, value: Array, args: Sequence[Spread]) -> tuple[Any, Any]:
        """The variance and the shared deviation that an op's operands pass on."""
        xp, values, name = self.xp, [arg.value for arg in args], node.op
        if name == "mul" and node.args[0] is node.args[1]:
            name, values = "square", values[:1]
        variance = shared = None
        for place, derivative in enumerate(ELEMENTWISE[name].derivatives):
            if (arg := args[place]).variance is None:
                continue
            slope_at = functools.partial(derivative, on_arrays(xp), value)
            factor = slope_at(*values)
            if name in _FLAT_IN_PLACES:
                reach = DEVIATIONS * total(*(one.variance for one in args[: len(values)])) ** 0.5
                for end in (arg.value - reach, arg.value + reach):
                    there = slope_at(*values[:place], end, *values[place + 1 :])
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
        if node.format is not None and self.level >= Level.DECLARED:
            unit = node.format.unit_roundoff / 4
        deviation = ELEMENTWISE[node.op].allowance(value, *values) * (unit / 2)  # type: ignore[misc]
        if node.op in ("exp", "exp2"):  # these flush what is subnormal
            return deviation + self.working.smallest_normal
        is_of_a_count = node.op == "mul" and any(arg in self.integers for arg in node.args)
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
        if (reach := condition.reach) is not None:
            gap = xp.minimum((a.value - b.value) ** 2, UNKNOWN)
            is_in_doubt = (reach > 0) & (reach >= abs(condition.value))
            variance = total(variance, xp.where(is_in_doubt, gap / _JUMP**2, 0.0))
        return Spread(value, variance, chosen(a.shared, b.shared))

    def _sums(self, node: Node, value: Array, x: Spread, index: Array = None) -> Sums:
        def over(op: str, terms: Array) -> Array:
            return None if terms is None else combined(node, op, terms, index)

        if node.op == "sum":
            return Sums(value, None, *(over("sum", terms) for terms in self._terms(node, x)))
        if x.variance is None:
            return Sums(value)
        if node.op == "prod":
            return Sums(value, inherited=over("sum", self._sane(x.variance / x.value**2)))
        reach: Array = x.reach
        return Sums(value, over(node.op, x.value + (reach if node.op == "max" else -reach)))

    def _terms(self, node: Node, x: Spread) -> tuple[Array, ...]:
        """Return what a sum adds up for the fields of `Sums`, from `inherited` on."""
        squares = x.value**2 if node.numerics.accumulator else None
        return x.variance, x.shared, None, abs(x.value), squares

    def _spread_of(self, node: Node, sums: Sums, count: Any) -> Spread:
        value = sums.value
        if node.op in SELECTIONS:
            reach = None if sums.furthest is None else sums.furthest - value
            return Spread(value, None if reach is None else (reach / DEVIATIONS) ** 2)
        if node.op == "prod":
            own = 0 if self.keeps_integers and node in self.integers else count * self._unit**2
            return Spread(value, total(sums.inherited, own) * value**2)
        common = (part**2 for part in (sums.shared, sums.shared_right) if part is not None)
        own = None if sums.magnitude is None else self._own_variance(node, sums, count)
        if node not in self.integers:
            own = total(own, self._aligned(node, value))
        elif self.keeps_integers:
            own = None
        elif own is not None:  # integers add exactly in a float, until they outgrow it
            is_long = abs(value) > 1 / self._unit
            own = None if self.xp is np and not is_long.any() else own * is_long
        return Spread(value, total(sums.inherited, *common, own))

    def _own_variance(self, node: Node, sums: Sums, count: Any) -> Array:
        """Return the variance that adding `count` terms adds."""
        is_product, value, unit = node.kind == "contract", sums.value, self._unit
        roundings = count + is_product
        run = roundings if node.kind == "scan" else np.minimum(roundings, _LONGEST_DRIFT)
        parts = [roundings * (unit / 4) ** 2 * sums.magnitude**2, (run * (unit / 16) * value) ** 2]
        if fmt := node.numerics.accumulator:  # which rounds the running total after each term
            parts.append(count * (fmt.epsilon / 4) ** 2 * (sums.squares / 2 + value**2 / 3))
        operands = operand_format(node) if is_product else None
        if is_product and (self.storage is not None or (operands and TF32.holds(operands))):
            parts.append((value * (count * unit / 8)) ** 2)  # tensor cores truncate
        if operands is not None and operands.dtype.itemsize == 1:
            kept = 2.0**-12 * self.float8_loss  # and keep few bits of float8 sums
            parts.append((sums.magnitude * kept) ** 2)
        return total(*parts)

    def _aligned(self, node: Node, value: Array) -> Array | None:
        """Equal terms all round the same way, which moves their sum by up to one roundoff."""
        if node.kind == "contract":
            roundings = len(self._rounded_operands(node))
            unit = 0 if self.storage is None else self.storage.unit_roundoff
            return (value * (roundings * unit / 5)) ** 2 if roundings else None
        terms = node.args[0]
        while terms.kind in ("permute", "reshape"):
            terms = terms.args[0]
        is_held = self.level >= Level.DECLARED and terms.kind == "cast"
        if not is_held or terms.format is None or is_held_by(terms, terms.format):
            return None
        return (value * (terms.format.unit_roundoff / 5)) ** 2

    def partial(self, node: Node, args: list[Spread]) -> Sums:
        if node.kind == "contract":
            return self._products(node, *args)
        return self._sums(node, value_of(self.xp, node, [args[0].value]), args[0])

    def merge(self, node: Node, earlier: Sums, later: Sums) -> Sums:
        def join(a: Array | None, b: Array | None) -> Array:
            return b if a is None else a if b is None else joined(node.op, a, b)

        return Sums(*map(join, earlier[:2], later[:2]), *map(total, earlier[2:], later[2:]))

    def finish(self, node: Node, carry: Sums) -> Spread:
        if node.name == SETTLED:
            return Spread(carry.value)
        return self._settled(node, self._spread_of(node, carry, node.length))

    def _scan(self, node: Node, value: Array, x: Spread) -> Spread:
        shape = [-1 if axis == node.axis else 1 for axis in range(value.ndim)]
        counts = np.arange(1, node.length + 1).reshape(shape)
        return self._spread_of(node, self._sums(node, value, x), counts)

    def _scatter(self, node: Node, value: Array, x: Spread, index: Spread) -> Spread:
        counts = np.asarray(combined(node, "sum", self.xp.ones(index.value.shape), index.value))
        sums = self._sums(node, value, x, index.value)
        result = self._spread_of(node, sums, np.maximum(counts - 1, 0))
        if index.variance is None:
            return result
        doubt = UNKNOWN * (index.variance > 0).any(node.axis, keepdims=True)
        return result.plus(self.xp.broadcast_to(doubt, value.shape))

    def _argsort(self, node: Node, value: Array, x: Spread) -> Spread:
        """A position is in doubt if its value could trade places with a neighbour in the order."""
        xp, axis = self.xp, node.axis
        if x.variance is None and node.op == "first":
            return Spread(value)
        order = xp.argsort(x.value, axis, stable=True)
        ranked = x.each(lambda part: xp.moveaxis(xp.take_along_axis(part, order, axis), axis, -1))
        gaps, near = xp.diff(ranked.value), ranked.variance
        reach = 0 if near is None else DEVIATIONS * (near[..., 1:] + near[..., :-1]) ** 0.5
        is_close = (gaps <= reach) & ((gaps > 0) | (node.op != "first"))
        edge = xp.zeros((*gaps.shape[:-1], 1), bool)
        doubt = xp.concatenate([edge, is_close], -1) | xp.concatenate([is_close, edge], -1)
        doubt = xp.moveaxis(doubt[..., : value.shape[axis]], -1, axis)
        return Spread(value, UNKNOWN * doubt if doubt.any() else None)

    def _rounded_operands(self, product: Node) -> list[int]:
        """Return the sides that a kernel rounds to the storage type before it multiplies."""
        if self.storage is None or self.level < Level.OPERANDS or product in self.integers:
            return []
        sides = [side for side, x in enumerate(product.args) if not is_held_by(x, self.storage)]
        is_scaled = self.level >= Level.SCALED_OPERANDS and product in self.scaled
        return sorted({*sides, 0}) if is_scaled else sides

    def _inherited_by_product(self, node: Node, a: Spread, b: Spread) -> Array | None:
        sides, storage = self._rounded_operands(node), self.storage or self.working
        a, b = (self._held(x, storage) if side in sides else x for side, x in enumerate((a, b)))
        return total(
            None if a.variance is None else self._summed_squares(a.variance, b.value**2, node.axes),
            None if b.variance is None else self._summed_squares(a.value**2, b.variance, node.axes),
        )

    def _summed_squares(self, a: Array, b: Array, axes: Shape) -> Array:
        return contracted(a, b, axes)

    def _products(self, node: Node, a: Spread, b: Spread) -> Sums:
        def over(left: Array | None, right: Array | None) -> Array | None:
            return None if left is None or right is None else contracted(left, right, node.axes)

        return Sums(
            over(a.value, b.value),
            None,
            self._inherited_by_product(node, a, b),
            over(a.shared, b.value),
            over(a.value, b.shared),
            over(abs(a.value), abs(b.value)),
            over(a.value**2, b.value**2) if node.numerics.accumulator else None,
        )


class LowerVariance(Variance):
    """The same values as `Variance`, and cheaply, a variance that its own is sure to reach.

    Every rule grows with its operands' variances, so leaving terms out can only lower it. Only the
    roundings to narrow types are kept. They dwarf the rest, and what precedes them costs nothing.
    """

    def leaf(self, node: Node, array: Array) -> Spread:
        return Spread(array)

    def apply(self, node: Node, args: list[Spread]) -> Spread:
        if _jumps(node) or node.kind in ("convert", "argsort"):
            return Spread(value_of(self.xp, node, [arg.value for arg in args]))
        # Shared errors have signs, so a part of them may be larger than the whole.
        return super().apply(node, args)._replace(shared=None)

    def _rounds(self, node: Node) -> bool:
        is_narrow = node.format is not None and self.level >= Level.DECLARED
        return is_narrow and super()._rounds(node)

    def _terms(self, node: Node, x: Spread) -> tuple[Array, ...]:
        return (x.variance,)

    def _products(self, node: Node, a: Spread, b: Spread) -> Sums:
        value = contracted(a.value, b.value, node.axes)
        return Sums(value, inherited=self._inherited_by_product(node, a, b))

    def _summed_squares(self, a: Array, b: Array, axes: Shape) -> Array:
        """On a device, by tensor cores, less all that their roundings could add."""
        if (xp := self.xp) is np:
            return contracted(a, b, axes)

        def narrow(x: Array) -> Array:
            normal = xp.where(x > BFLOAT16.smallest_normal, xp.minimum(x, _LARGEST_FACTOR), 0.0)
            return normal.astype(np.float32).astype(BFLOAT16.dtype)

        matmul = functools.partial(xp.matmul, preferred_element_type=np.float32)
        rough = contracted(narrow(a), narrow(b), axes, matmul).astype(float)
        count = math.prod(a.shape[axis] for axis in axes)
        growth = (1 + 2 * BFLOAT16.epsilon) * (1 + FLOAT32.epsilon) ** count
        return xp.where(rough > _LEAST_SUM, rough * (1 / growth), 0.0)


def _jumps(node: Node) -> bool:
    return node.kind == "map" and (ELEMENTWISE[node.op].jumps or node.op == "same")
