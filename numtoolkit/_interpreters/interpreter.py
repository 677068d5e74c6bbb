"""What the evaluation loop asks of an interpreter."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from numtoolkit._floats.arrays import Array
from numtoolkit._graph.nodes import REDUCTIONS, Kind, Node

# What an interpreter carries for a node. It has the array `value`, and `each(change)`, which
# returns it with a view applied to all its arrays.
Value = TypeVar("Value", bound=Any)
FLOAT64_CARRIER = np.dtype(np.float64)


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
    """A rule for each kind of node that computes. The loop itself handles views.

    A reduction is `fold`ed, a piece of its rows at a time, and then `finish`ed.
    """

    RULES: ClassVar[Mapping[Kind, Callable[..., Any]]]
    xp: Any
    carrier: np.dtype[Any] = FLOAT64_CARRIER  # the type that operands are widened to
    merges = True  # whether pieces can be folded apart, in any order, and merged afterwards

    def leaf(self, node: Node, array: Array) -> Value:
        raise NotImplementedError

    def apply(self, node: Node, args: list[Value]) -> Value:
        if node.kind in REDUCTIONS:
            return self.finish(node, self.fold(node, args, 0, None))
        return self.RULES[node.kind](self, node, *args)  # type: ignore[no-any-return]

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
