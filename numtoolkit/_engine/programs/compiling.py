"""Run the steps of a tile as one XLA program, which other tiles and later cases share."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numtoolkit._arithmetic.variance import Spread
from numtoolkit._engine.programs import boxes
from numtoolkit._engine.programs.boxes import Box
from numtoolkit._program.stages import Stage, walk
from numtoolkit._program.structure import unviewed


@dataclass(unsafe_hash=True)
class _Steps:
    key: Hashable  # all that the steps depend on, but for the tensors
    run: Callable[[list[Spread]], Spread] | None = field(compare=False)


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

    return all(map(is_fixed, todo))


def run_compiled(
    run: Callable[[list[Spread]], Spread],
    asked: Mapping[Stage, Box],
    given: Mapping[Stage, Spread],
    settings: Hashable,
) -> Spread:
    """`run` takes the values of `given`, and makes the last stage of `asked` from them."""
    from numtoolkit._engine.gpu import executables

    steps = _Steps((settings, *_description(asked, given)), run)
    try:
        return executables.run(_apply, steps, list(given.values()))  # type: ignore[no-any-return]
    finally:
        steps.run = None  # the cache must not keep the user's tensors


def _apply(steps: _Steps, given: list[Spread]) -> Spread:
    assert steps.run is not None
    return steps.run(given)


def _description(asked: Mapping[Stage, Box], given: Collection[Stage]) -> tuple[Hashable, ...]:
    order = {stage: place for place, stage in enumerate(walk([list(asked)[-1]]))}
    numbers = tuple(repr(stage.value) for stage in order if stage.kind == "number")
    program = tuple(
        (s.kind, s.step, s.axes, s.shape, s.format, *(order[arg] for arg in s.args)) for s in order
    )
    tile = tuple(
        (order[stage], boxes.lengths(box), stage in given or _reads(stage, box, asked, order))
        for stage, box in asked.items()
    )
    return program, numbers, tile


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
    if parts and stage.kind in ("gather", "scan"):
        found += [box[stage.axis], parts[0][1][stage.axis]]
    return tuple(found)
