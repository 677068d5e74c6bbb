"""The arithmetic that carries, beside each exact value, how far a correct kernel may be from it.

docs/budget.md derives every constant here.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from numtoolkit._floats.arrays import Array, total, widen
from numtoolkit._floats.formats import FLOAT64, Format, format_of
from numtoolkit._floats.printed import Uncertainty
from numtoolkit._floats.rounding import round_to, spacing
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._graph.primitives import ELEMENTWISE, IDENTITY, SELECTIONS
from numtoolkit._interpreters import exact
from numtoolkit._interpreters.evaluate import Frame
from numtoolkit._interpreters.propagation import inherited_error, own_error

# The error allowed to sums: in any order, in all but freak cases, or on unsorted terms.
Outlook = Literal["worst", "likely", "typical"]

# What maths libraries promise of a function on its own, in ULPs of the working precision.
LIBRARY_ULPS = {"exp": 4.0, "log": 4.0, "rsqrt": 4.0, "tanh": 5.0}
_MAY_UNDERFLOW = ("mul", "div", "fma", "exp", "exp2", "tanh", "rsqrt")
_NARROW_STEP = 2.0**-13  # the last bit that a float8 tensor core keeps, beside its largest term
_CANCELLED = 2.0**-20  # a float64 sum this small a part of its terms has lost digits that matter


class Estimate(NamedTuple):
    value: Array
    bound: Array | None = None  # None where a correct kernel has exactly `value`
    also: tuple[Array, ...] = ()  # other right answers, where there are only a few

    @property
    def is_unbounded(self) -> bool:
        return self.bound is not None and not self.bound.max(initial=0) < np.inf

    @property
    def bounds_any(self) -> Array:
        """Whether some element is not free to be anything."""
        return self.bound is None or ((self.bound < np.inf) | ~(abs(self.value) < np.inf)).any()


class Partial(NamedTuple):
    """A reduction over part of a row."""

    value: Array
    inherited: Array | None = None  # the terms' own errors, brought to the result
    magnitude: Array | None = None  # the sum of the terms' absolute values, if not `value` itself
    squares: Array | None = None  # the sum of their squares, for the typical bound alone
    rest: Array | None = None  # what the carrier's own rounding has left out of a sum's `value`
    exponent: Array | None = None  # a product is `value` times two to this


@dataclass(frozen=True)
class Budget:
    formula: FormulaNode
    working: Format
    carrier: np.dtype[Any]
    xp: Any = np
    outlook: Outlook = "likely"
    uncertainty: Mapping[str, Uncertainty] = field(default_factory=dict)

    @classmethod
    def of(cls, budget: "Budget") -> Self:
        """The same budget, worked out in a subclass's way."""
        return cls(*(getattr(budget, each.name) for each in fields(budget)))

    @cached_property
    def _converts_inputs(self) -> bool:
        return not self.formula.stands_alone and any(node.rounds for node in self.formula.nodes)

    def _unit(self, fmt: Format | None) -> float:
        unit = (fmt or self.working).unit_roundoff
        # Where nothing wider than float64 exists, the reference errs as much as the kernel.
        return 2 * unit if unit == np.finfo(self.carrier).eps / 2 else unit

    def leaf(self, node: FormulaNode, array: Array) -> Estimate:
        value = widen(array if node.op == "input" else self.xp.asarray(array), self.carrier)
        printed = self.uncertainty.get(node.name) if node.op == "input" else None
        bound = printed.around(value) if printed else None
        if node.op == "input":
            rounded = self._converts_inputs and not self.working.holds(format_of(array.dtype))
        else:
            rounded = node.op == "constant" and not _is_number_of(self.working, node.value)
        if rounded or node.held_in:
            error = self._unit(node.held_in) * abs(value)
            if node.op == "input" and array.dtype.kind in "iu":  # small ones convert exactly
                is_small = abs(value) <= 2.0 ** (node.held_in or self.working).precision
                error = self.xp.where(is_small, 0.0, error)
            bound = total(bound, error)
        return Estimate(value, bound)

    def apply(self, node: FormulaNode, args: list[Estimate]) -> Estimate:
        xp, values = self.xp, [arg.value for arg in args]
        if node.op == "within":
            return Estimate(*values)
        value = self._value(node, values)
        bound = inherited_error(xp, node.op, value, values, self._bounds(node, args))
        if node.slack:
            bound = total(bound, node.slack * abs(value))
        if node is self.formula and node.stands_alone and node.rounds and not node.held_in:
            return self._on_its_own(node, value, values, bound)
        if node.rounds or node.held_in:
            bound = total(bound, own_error(node.op, value, values, self._unit(node.held_in)))
        if bound is not None and node.op in _MAY_UNDERFLOW:
            # fmax also clears the NaN of 0 * inf, which arises where the value itself is sure.
            bound = xp.fmax(bound, 4 * (node.held_in or self.working).smallest_subnormal)
        elif bound is not None and node.op in ("sqrt", "maximum", "minimum", "finite"):
            bound = xp.fmax(bound, 0.0)
        return Estimate(value, bound)

    def _bounds(self, node: FormulaNode, args: list[Estimate]) -> list[Array | None]:
        return [arg.bound for arg in args]

    def _value(self, node: FormulaNode, values: list[Array]) -> Array:
        return ELEMENTWISE[node.op].compute(self.xp, *values)

    def _on_its_own(
        self, node: FormulaNode, value: Array, values: list[Array], bound: Array | None
    ) -> Estimate:
        """An op of one step is held to what IEEE 754 or a maths library promises."""
        xp = self.xp
        if node.op in LIBRARY_ULPS:
            bound = total(bound, LIBRARY_ULPS[node.op] * spacing(value, self.working))
        if bound is not None:
            return Estimate(value, xp.fmax(bound, 0.0))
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

    def fold(
        self, node: FormulaNode, args: list[Estimate], frame: Frame, carry: Partial | None
    ) -> Partial:
        return self.merge(node, carry, self._partial(node, args, frame))

    def merge(self, node: FormulaNode, earlier: Partial | None, later: Partial) -> Partial:
        if earlier is None:
            return later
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
        return merged._replace(rest=merged.rest + exact.lost_in_sum(earlier.value, later.value))

    def _partial(self, node: FormulaNode, args: list[Estimate], frame: Frame) -> Partial:
        xp, axes = self.xp, frame.axes
        terms, error, _ = args[0]
        if node.op in SELECTIONS:
            extreme = exact.select(node, terms, axes, None)
            if error is None:
                return Partial(extreme)
            # Here `inherited` is the furthest that the selected value could reach.
            reach = xp.fmax(error, 0.0) * (1 if node.op == "max" else -1)
            furthest = xp.where(xp.isfinite(terms), terms + reach, terms)
            return Partial(extreme, exact.select(node, furthest, axes, None))
        if node.op == "prod":
            relative = None if error is None else xp.fmax(error / abs(terms), 0.0)
            fraction, exponent = exact.scaled_product(terms, axes)
            return Partial(fraction, self._add_errors(relative, axes), exponent=exponent)
        if node.op == "dot":
            return self._partial_dot(args[0], args[1], axes)
        value, rest = terms.sum(axes, keepdims=True), None
        magnitude = abs(terms).sum(axes, keepdims=True) if may_cancel(node) else None
        if self.working is FLOAT64 or self._may_have_cancelled(value, magnitude, frame):
            size = value if magnitude is None else magnitude
            value, rest = exact.compensated_sum(terms, size, axes)
        squares = (terms * terms).sum(axes, keepdims=True) if self.outlook == "typical" else None
        return Partial(value, self._add_errors(error, axes), magnitude, squares, rest)

    def _may_have_cancelled(self, value: Array, magnitude: Array | None, frame: Frame) -> bool:
        if magnitude is None:
            return False
        # A piece of a row cannot tell whether the other pieces will cancel it.
        if self.xp is not np or frame.length < frame.count:
            return True
        return bool((abs(value) < _CANCELLED * magnitude).any())

    def _partial_dot(self, a: Estimate, b: Estimate, axes: tuple[int, ...]) -> Partial:
        inherited = None
        if a.bound is not None:
            inherited = exact.contract(a.bound, total(abs(b.value), b.bound), axes)
        if b.bound is not None:
            inherited = total(inherited, exact.contract(abs(a.value), b.bound, axes))
        magnitude = exact.contract(abs(a.value), abs(b.value), axes)
        typical = self.outlook == "typical"
        squares = exact.contract(a.value**2, b.value**2, axes) if typical else None
        return Partial(exact.contract(a.value, b.value, axes), inherited, magnitude, squares)

    def _add_errors(self, errors: Array | None, axes: tuple[int, ...]) -> Array | None:
        if errors is None:
            return None
        aligned = errors.sum(axes, keepdims=True)
        if self.outlook != "typical":
            return aligned
        return self.xp.minimum(aligned, 4 * (errors * errors).sum(axes, keepdims=True) ** 0.5)

    def finish(self, node: FormulaNode, carry: Partial, frame: Frame) -> Estimate:
        xp, value, count = self.xp, carry.value, frame.count
        if node.op in SELECTIONS:
            bound = None if carry.inherited is None else xp.fmax(abs(carry.inherited - value), 0.0)
            # Skipping every element leaves NaN in some libraries and the identity in others.
            emptied = (xp.where(value != value, IDENTITY[node.op], value),)
            return Estimate(value, bound, emptied if node.skips_nan else ())
        if carry.rest is not None:
            value = xp.where(xp.isfinite(carry.rest), value + carry.rest, value)
            carry = carry._replace(value=value)
        fmt = node.accumulator or self.working
        unit = self._unit(fmt)
        if node.op == "prod":
            value = xp.ldexp(value, xp.clip(carry.exponent, -(1 << 15), 1 << 15).astype(np.int32))
            relative = xp.expm1(total(carry.inherited, xp.maximum(count - 1, 0) * unit))
            bound = xp.fmax(relative * abs(value), count * fmt.smallest_subnormal)
        else:
            bound = total(carry.inherited, unit * self._summation_error(node, carry, count))
        if node.op == "dot":
            bound = bound + count * fmt.smallest_subnormal
        if node.narrow_run:
            lost = narrow_error(
                xp.minimum(node.narrow_run, count), value, carry.magnitude, self.outlook
            )
            bound = bound + node.narrow_share * lost
        if node.held_in:
            bound = bound + self._unit(node.held_in) * abs(value)
        return Estimate(value, bound)

    def _summation_error(self, node: FormulaNode, carry: Partial, count: int) -> Array:
        """In unit roundoffs."""
        size, additions = abs(carry.value), self.xp.maximum(count - 1, 0)
        root = self.xp.sqrt(count)  # under JAX, the count too may be known only at run time
        largest_partial = size if carry.magnitude is None else (carry.magnitude + size) / 2
        if self.outlook == "worst":
            error = additions * largest_partial * (2 if node.truncates else 1)
        else:
            error = self.xp.minimum(additions, 2 * root) * largest_partial
        if carry.squares is not None:
            # A truncated total drifts as its partial sums wander, even if they end near zero.
            norm, drift = self.xp.sqrt(carry.squares), count / 16 if node.truncates else 0
            error = self.xp.minimum(error, 1.5 * root * size + (1.5 * root + drift) * norm)
        if node.op == "dot":
            error = error + carry.magnitude  # each product may be rounded
        if node.truncates:
            error = error + (count / 2 + 4) * size
        # Kernels distribute an inner sum over a product, which rounds it twice more.
        return error if node is self.formula else error + 2 * size


def narrow_error(run: int, value: Array, magnitude: Array, outlook: Outlook = "likely") -> Array:
    """What a float8 tensor core may lose, if it promotes its sum every `run` products."""
    if outlook == "worst":  # a step for each term, and two for each block of 16
        return _NARROW_STEP * (run * 9 / 8 + 2) * magnitude
    return _NARROW_STEP * ((run / 2 + 4) * abs(value) + 4 * magnitude)


def may_cancel(node: FormulaNode) -> bool:
    """Whether the terms of a sum can differ in sign."""
    return node.args[0].op not in ("exp", "abs", "square")


def _is_number_of(fmt: Format, value: float) -> bool:
    return not math.isfinite(value) or bool(round_to(np.asarray(value), fmt) == value)
