"""Run the steps of a tile as one XLA program, which other tiles and later cases share."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from numtoolkit._engine.memo import Keyed
from numtoolkit._engine.programs import boxes
from numtoolkit._engine.programs.boxes import Box
from numtoolkit._program.stages import Stage, walk
from numtoolkit._program.structure import unviewed

# XLA takes minutes over an unrolled loop, or overflows its stack. Step by step, each turn reuses
# the kernels of the first.
_MOST_STAGES = 500


def can_compile(todo: Collection[Stage], whole: Collection[Stage]) -> bool:
    """Not if a step looks at its values to decide what to do."""

    def is_fixed(stage: Stage) -> bool:
        if stage.kind != "gather":
            adds_integers = stage in whole and stage.kind in ("reduce", "contract", "scan")
            return not adds_integers and stage.kind not in ("rank", "scatter")
        index, length = unviewed(stage.args[1]), stage.args[0].shape[stage.axis]
        if index.kind == "table" and isinstance(index.value, np.ndarray):
            return bool(((index.value >= 0) & (index.value < length)).all())
        return index.kind == "positions" and 0 <= index.value <= length - index.size

    return len(todo) <= _MOST_STAGES and all(map(is_fixed, todo))


def run_compiled(run: Callable[..., Any], key: Hashable, *args: Any) -> Any:
    """`run(*args)`. `key` must cover all that it does, but for what it reads from `args`."""
    from numtoolkit._engine.gpu import executables

    with closing(Keyed(key, run)) as steps:
        return executables.run(Keyed.__call__, steps, *args)


def structure(order: Mapping[Stage, int]) -> Hashable:
    """Of numbered stages. It leaves out their tensors, and where their positions start."""
    numbers = tuple(repr(stage.value) for stage in order if stage.kind == "number")
    return numbers, tuple(
        (s.kind, s.step, s.axes, s.shape, s.format, *(order[arg] for arg in s.args)) for s in order
    )


def numbered(roots: Iterable[Stage]) -> dict[Stage, int]:
    return {stage: place for place, stage in enumerate(walk(roots))}


def described(asked: Mapping[Stage, Box], given: Collection[Stage]) -> Hashable:
    """The same for any tile that is made by the same steps from the values of `given`."""
    order = numbered(asked)
    return structure(order), tuple(
        (order[stage], boxes.lengths(box), stage in given or _reads(stage, box, asked, order))
        for stage, box in asked.items()
    )


def _reads(
    stage: Stage, box: Box, asked: Mapping[Stage, Box], order: Mapping[Stage, int]
) -> tuple[Any, ...]:
    """Where a stage finds its operands. Tiles that differ only in their place mostly agree."""
    parts = boxes.operand_boxes(stage, box) if stage.args and boxes.volume(box) else []
    found: list[Any] = [
        (order[arg], *((s.start, s.stop) for s in boxes.slices(part, asked[arg])))
        for arg, part in parts
    ]
    if parts and stage.kind == "reshape":
        picks = boxes.reshape_picks(stage, box, parts[0][1]).values()
        found += [wanted is not None and wanted.tobytes() for _, wanted in picks]
    if parts and stage.kind == "scan":
        found += [box[stage.axis]]
    return tuple(found)
