"""Run a formula in an arithmetic, on whole rows or on rows that arrive in pieces."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from numtoolkit._floats.arrays import Array
from numtoolkit._graph.formulas import FormulaNode

Value = TypeVar("Value")


@dataclass(frozen=True)
class Frame:
    """A box of the inputs. All have the same rank, and length 1 where they are broadcast."""

    inputs: Mapping[str, Array]
    shape: tuple[int, ...]
    axes: tuple[int, ...]  # that rows run along, in row-major order
    count: int  # the length of a whole row
    start: Any = 0  # the position in its row of the box's first element

    @property
    def length(self) -> int:
        """How much of each row is in the box."""
        return math.prod(self.shape[axis] for axis in self.axes)

    def positions(self, xp: Any) -> Array:
        shape = [size if axis in self.axes else 1 for axis, size in enumerate(self.shape)]
        return xp.arange(self.length).reshape(shape) + self.start


class Arithmetic(Protocol[Value]):
    @property
    def formula(self) -> FormulaNode: ...

    @property
    def xp(self) -> Any: ...

    def leaf(self, node: FormulaNode, array: Array) -> Value: ...

    def apply(self, node: FormulaNode, args: list[Value]) -> Value: ...

    def fold(self, node: FormulaNode, args: list[Value], frame: Frame, carry: Any) -> Any:
        """Take the next piece of each row into a reduction. `carry` is None at the first."""

    def finish(self, node: FormulaNode, carry: Any, frame: Frame) -> Value: ...


def evaluate(
    node: FormulaNode, arithmetic: Arithmetic[Value], frame: Frame, known: dict[FormulaNode, Value]
) -> Value:
    """The value of `node`. Reductions not in `known` need whole rows; `known` gains each step."""
    if node in known:
        return known[node]
    args = [evaluate(arg, arithmetic, frame, known) for arg in node.args]
    if node.reduces:
        value = arithmetic.finish(node, arithmetic.fold(node, args, frame, None), frame)
    elif args:
        value = arithmetic.apply(node, args)
    elif node.op == "input":
        value = arithmetic.leaf(node, frame.inputs[node.name])
    elif node.op == "position":
        value = arithmetic.leaf(node, frame.positions(arithmetic.xp))
    else:
        value = arithmetic.leaf(node, frame.count if node.op == "count" else node.value)
    known[node] = value
    return value


def reduce_in_pieces(
    formula: FormulaNode, arithmetic: Arithmetic[Value], pieces: Callable[[], Iterable[Frame]]
) -> dict[FormulaNode, Value]:
    """Every reduction of `formula`, with one pass over `pieces()` for each level of nesting."""
    known: dict[FormulaNode, Value] = {}
    for depth in range(1, formula.depth + 1):
        carries = {node: None for node in formula.nodes if node.reduces and node.depth == depth}
        for frame in pieces():
            scratch = dict(known)
            for node, carry in carries.items():
                args = [evaluate(arg, arithmetic, frame, scratch) for arg in node.args]
                carries[node] = arithmetic.fold(node, args, frame, carry)
        known |= {node: arithmetic.finish(node, carry, frame) for node, carry in carries.items()}
    return known
