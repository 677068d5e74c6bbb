"""Run the steps of a tile as one XLA program, which other tiles and later cases share."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from numtoolkit._engine.memo import Keyed
from numtoolkit._engine.programs import boxes
from numtoolkit._engine.programs.boxes import Box
from numtoolkit._graph.nodes import Node, walk
from numtoolkit._graph.structure import unviewed

# XLA takes minutes over an unrolled loop, or overflows its stack. Step by step, each turn reuses
# the kernels of the first.
_MOST_NODES = 500


def can_compile(todo: Collection[Node], whole: Collection[Node]) -> bool:
    """Not if a step looks at its values to decide what to do."""

    def is_fixed(node: Node) -> bool:
        if node.kind != "gather":
            adds_integers = node in whole and node.kind in ("reduce", "contract", "scan")
            return not adds_integers and node.kind not in ("argsort", "scatter")
        index, length = unviewed(node.args[1]), node.args[0].shape[node.axis]
        if index.kind == "constant" and isinstance(index.value, np.ndarray):
            return bool(((index.value >= 0) & (index.value < length)).all())
        return index.kind == "positions" and 0 <= index.value <= length - index.size

    return len(todo) <= _MOST_NODES and all(map(is_fixed, todo))


def run_compiled(run: Callable[..., Any], key: Hashable, *args: Any) -> Any:
    """`run(*args)`. `key` must cover all that it does, but for what it reads from `args`."""
    from numtoolkit._engine.gpu import executables

    with closing(Keyed(key, run)) as steps:
        return executables.run(Keyed.__call__, steps, *args)


def structure(order: Mapping[Node, int]) -> Hashable:
    """Of numbered nodes. It leaves out their tensors, and where their positions start."""
    numbers = tuple(repr(node.value) for node in order if node.kind == "number")
    return numbers, tuple(
        (s.kind, s.op, s.axes, s.shape, s.format, *(order[arg] for arg in s.args)) for s in order
    )


def numbered(roots: Iterable[Node]) -> dict[Node, int]:
    return {node: place for place, node in enumerate(walk(roots))}


def described(asked: Mapping[Node, Box], given: Collection[Node]) -> Hashable:
    """The same for any tile that is made by the same steps from the values of `given`."""
    order = numbered(asked)
    return structure(order), tuple(
        (order[node], boxes.lengths(box), node in given or _reads(node, box, asked, order))
        for node, box in asked.items()
    )


def _reads(
    node: Node, box: Box, asked: Mapping[Node, Box], order: Mapping[Node, int]
) -> tuple[Any, ...]:
    """Where a node finds its operands. Tiles that differ only in their place mostly agree."""
    parts = boxes.operand_boxes(node, box) if node.args and boxes.volume(box) else []
    found: list[Any] = [
        (order[arg], *((s.start, s.stop) for s in boxes.slices(part, asked[arg])))
        for arg, part in parts
    ]
    if parts and node.kind == "reshape":
        picks = boxes.reshape_picks(node, box, parts[0][1]).values()
        found += [wanted is not None and wanted.tobytes() for _, wanted in picks]
    if parts and node.kind == "scan":
        found += [box[node.axis]]
    return tuple(found)
