"""What the evaluation loop asks of an interpreter, and the one that gives true values."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array, Shape, namespace, total
from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import Store, round_to
from numtoolkit._graph.nodes import REDUCTIONS, Node
from numtoolkit._graph.primitives import ELEMENTWISE, IDENTITY, JOINS, SELECTIONS
from numtoolkit._interpreters.exact import contracted

# What an interpreter carries for a node. It has the array `value`, and `each(change)`, which
# returns it with a view applied to all its arrays.
Value = TypeVar("Value", bound=Any)
FLOAT64_CARRIER = np.dtype(np.float64)
_UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


class Estimate(NamedTuple):
    """True values, and how far from them a correct kernel may be."""

    value: Array
    bound: Array | None = None  # None where a correct kernel has exactly `value`
    also: tuple[Array, ...] = ()  # other right answers, where there are only a few

    def each(self, change: Callable[[Array], Array]) -> "Estimate":
        bound = None if self.bound is None else change(self.bound)
        return Estimate(change(self.value), bound, tuple(map(change, self.also)))

    @property
    def is_unbounded(self) -> bool:
        return self.bound is not None and not self.bound.max(initial=0) < np.inf


class Interpreter(Generic[Value]):
    """A rule for each kind of node that computes, named for it: `_map`, `_scan` and so on.

    The loop itself handles views. A reduction is `fold`ed, in pieces, and then `finish`ed.
    """

    xp: Any
    carrier: np.dtype[Any] = FLOAT64_CARRIER  # the type that operands are widened to
    merges = True  # whether pieces can be folded apart, in any order, and merged afterwards

    def leaf(self, node: Node, array: Array) -> Value:
        raise NotImplementedError

    def apply(self, node: Node, args: list[Value]) -> Value:
        if node.kind in REDUCTIONS:
            return self.finish(node, self.fold(node, args, 0, None))
        return getattr(self, f"_{node.kind}")(node, *args)  # type: ignore[no-any-return]

    def fold(self, node: Node, args: list[Value], start: int, carry: Any) -> Any:
        """Return `carry`, which is None at first, with the terms from position `start` taken in."""
        later = self.partial(node, args)
        return later if carry is None else self.merge(node, carry, later)

    def partial(self, node: Node, args: list[Value]) -> Any:
        raise NotImplementedError

    def merge(self, node: Node, earlier: Any, later: Any) -> Any:
        raise NotImplementedError

    def finish(self, node: Node, carry: Any) -> Any:
        return carry

    def can_fold(self, node: Node) -> bool:
        """Whether a reduction can take its rows in pieces."""
        return True

    def gathered(self, node: Node, picked: Value, index: Value) -> Value:
        """Return what a gather has picked, with any doubt about its index."""
        return picked

    def joined(self, parts: list[Value], join: Callable[[list[Array]], Array]) -> Value:
        """Return the parts as one. An array that only some of them carry is zero in the others."""

        def field(arrays: tuple[Any, ...]) -> Any:
            if all(array is None or isinstance(array, tuple) for array in arrays):
                return None if arrays[0] is None else ()
            pairs = zip(arrays, parts, strict=True)
            filled = (self.xp.zeros(part.value.shape) if a is None else a for a, part in pairs)
            return join([array.astype(self.carrier, copy=False) for array in filled])

        return type(parts[0])(*map(field, zip(*parts, strict=True)))  # type: ignore[no-any-return]

    def estimate(self, result: Value) -> Estimate:
        """Return a result as the verdicts take it."""
        return result  # type: ignore[no-any-return]

    def key(self, nodes: Iterable[Node]) -> Hashable:
        """Return all that its rules depend on for these nodes, beside the nodes themselves."""
        return type(self).__name__


@dataclass(frozen=True, eq=False)
class Values(Interpreter[Estimate]):
    """Tensors stay in their own type until an op reads them, as most of a table is never read."""

    xp: Any = np
    carrier: np.dtype[Any] = FLOAT64_CARRIER

    def leaf(self, node: Node, array: Array) -> Estimate:
        return Estimate(array)

    def apply(self, node: Node, args: list[Estimate]) -> Estimate:
        return Estimate(value_of(self.xp, node, [arg.value for arg in args]))

    partial = apply

    def merge(self, node: Node, earlier: Estimate, later: Estimate) -> Estimate:
        return Estimate(joined(node.op, earlier.value, later.value))


def value_of(xp: Any, node: Node, args: Sequence[Array]) -> Array:
    """Return a node's value. The axes that it works along are whole in its operands."""
    x = args[0]
    match node.kind:
        case "map":
            return ELEMENTWISE[node.op].compute(xp, *args)
        case "convert" if node.format:
            return converted(x, node.format, node.op)
        case "reduce" if node.numerics.skips_nan:
            return reduced(node.op, xp.where(x != x, _identity(node.op, x), x), node.axes)
        case "reduce" | "scan" | "scatter":
            return combined(node, node.op, *args)
        case "contract":
            return contracted(x, args[1], node.axes)
        case "argsort":
            order = xp.argsort(x, node.axis, stable=True)
            return xp.take(order, xp.arange(node.shape[node.axis]), node.axis).astype(x.dtype)
    return x


def moved_by(
    xp: Any, node: Node, value: Array, operands: list[Array], errors: Sequence[Array | None]
) -> Any:
    """Return how far `value` moves as each operand goes to the ends of its error, or None."""

    def at(place: int, offset: Array) -> Array:
        shifted = [*operands[:place], operands[place] + offset, *operands[place + 1 :]]
        return xp.fmax(abs(value_of(xp, node, shifted) - value), 0.0)

    uncertain = ((place, error) for place, error in enumerate(errors) if error is not None)
    return total(*(xp.maximum(at(place, error), at(place, -error)) for place, error in uncertain))


def is_surely_whole(value: Array, error: Array) -> Array:
    """Return where a value is a whole number, and no other lies as near as its error."""
    return (namespace(value).rint(value) == value) & (error < 0.5)


def converted(x: Array, fmt: Format, mode: Any = "") -> Array:
    if not fmt.is_integer:
        return round_to(x, fmt, mode or "nearest_even")
    # A 64-bit integer that float64 holds exactly cannot have wrapped.
    wrap = Store(fmt, "toward_zero", "wrap")
    return namespace(x).trunc(x) if fmt.precision > 53 else wrap.round(x)


def joined(op: str, a: Array, b: Array) -> Array:
    """Return two partial results of a reduction as one."""
    return ELEMENTWISE[JOINS[op]].compute(namespace(a, b), a, b)


def combined(node: Node, op: str, terms: Array, index: Array = None) -> Array:
    """Return the `op` of those terms that a reduction, scan or scatter takes together."""
    if node.kind == "reduce":
        return reduced(op, terms, node.axes)
    if node.kind == "scatter":
        return _scattered(op, terms, index, node.axis, node.shape[node.axis])
    if namespace(terms) is np:
        return _UFUNCS[op].accumulate(terms, node.axis)
    from jax import lax

    return getattr(lax, f"cum{op}")(terms, node.axis)


def reduced(op: str, x: Array, axes: Shape) -> Array:
    if (xp := namespace(x)) is np:
        return _UFUNCS[op].reduce(x, axes, keepdims=True, initial=_identity(op, x))
    from jax import lax

    def extreme(a: Array, b: Array) -> Array:
        return xp.where((a > b if op == "max" else a < b) | (a != a), a, b)

    if op in SELECTIONS:  # XLA's own cannot be trusted with NaN
        result = xp.expand_dims(lax.reduce(x, _identity(op, x), extreme, axes), axes)
    else:
        result = getattr(x, op)(axes, keepdims=True)
    # XLA would make a whole softmax one kernel, which in float64 is slower than three.
    return lax.optimization_barrier(result)


def _identity(op: str, x: Array) -> Any:
    if x.dtype.kind in "iu" and op in SELECTIONS:
        return x.dtype.type(np.iinfo(x.dtype).min if op == "max" else np.iinfo(x.dtype).max)
    return IDENTITY[op]


def selected(node: Node, x: Array) -> Array:
    """Return a max or min. Where NaN is skipped, a row with nothing else still gives NaN."""
    extreme = value_of(xp := namespace(x), node, [x])
    if not (node.numerics.skips_nan and x.size and x.dtype.kind == "f"):
        return extreme
    return xp.where((x == x).any(node.axes, keepdims=True), extreme, np.nan)


def _scattered(op: str, values: Array, index: Array, axis: int, length: int) -> Array:
    xp = namespace(values, index)
    if index.size and not (index.min() >= 0 and index.max() < length):
        raise InputError(f"An index is out of range for a length of {length}. Check the inputs.")
    result = xp.full((*values.shape[:axis], length, *values.shape[axis + 1 :]), IDENTITY[op])
    others = xp.indices(result.shape, sparse=True)
    places = (*others[:axis], index.astype(np.int64), *others[axis + 1 :])
    if xp is not np:
        return getattr(result.at[places], {"sum": "add", "prod": "multiply"}.get(op, op))(values)
    _UFUNCS[op].at(result, places, values)
    return result


def gathered(x: Array, index: Array, axis: int) -> Array:
    xp = namespace(x, index)
    if index.size == index.shape[axis]:
        return xp.take(x, index.reshape(-1).astype(np.int64), axis)
    return xp.take_along_axis(x, index.astype(np.int64), axis)
