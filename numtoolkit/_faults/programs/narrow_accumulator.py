"""A running total is held in a narrow type."""

import functools
import math
from collections.abc import Iterator
from functools import partial

from numtoolkit._floats.formats import BFLOAT16, FLOAT16, Format
from numtoolkit._hypotheses.programs.change import Change, ProgramFault, at
from numtoolkit._hypotheses.programs.roundings import rounded_to
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import tiles_within
from numtoolkit._hypotheses.programs.words import formula
from numtoolkit._program import build
from numtoolkit._program.stages import Stage, apply, number

_MOST_TURNS = 384  # of a loop that is replayed
_LEAST_USE = 0.08  # of a serial sum's budget, which blocks of 128 still use


def _propose(sampled: SampledOutput) -> Iterator[Change]:
    def adds(stage: Stage) -> bool:
        return stage.kind != "map" and stage.step in ("sum", "dot") and stage not in sampled.whole

    storage = sampled.problem.storage
    for group in sampled.sites(adds):
        first = group[0]
        for fmt in (BFLOAT16, FLOAT16) if storage is None else (storage,):
            if sampled.overflows(first, fmt) or sampled.overflows(first.args[0], fmt):
                continue
            detail = f"{formula(first)} is accumulated in {fmt}"
            if not sampled.is_gross:
                yield at(group, lambda s, f=fmt: s.but(format=f), detail, 4, least_use=_LEAST_USE)
            if len(group) == len(first.axes) == 1 and first.kind != "scatter":
                yield from _replays(first, fmt, detail)
    for turns in sampled.sites(lambda s: s.is_map("add") and s not in sampled.whole):
        for fmt in (BFLOAT16, FLOAT16) if len(turns) > 3 else ():
            detail = f"the loop's running value is held in {fmt}"
            yield at(turns, rounded_to(fmt), detail, 1.5)


def _replays(total: Stage, fmt: Format, detail: str) -> Iterator[Change]:
    length = total.args[0].shape[total.axis]
    blocks = [1] * (total.kind != "contract") + tiles_within(length)[:6] * (total.kind != "scan")
    for block in (block for block in blocks if length <= _MOST_TURNS * block):
        words = f"{detail}, {'one term' if block == 1 else f'{block} terms'} at a time"
        yield at([total], partial(_in_blocks, fmt, block, False), words, 3.5)
        yield at([total], partial(_in_blocks, fmt, block, True), words, 3.5)
    for count in (2, 4, 8, 16) if total.kind != "scan" else ():
        if length >= 8 * count:
            words = f"{formula(total)} is split in {count} parts, each rounded to {fmt}"
            size = math.ceil(length / count)
            yield at([total], partial(_split, fmt, size), words, 3.5)
            yield at([total], partial(_in_blocks, fmt, size, True), f"{words} and added in it", 3.5)


def _parts(total: Stage, size: int) -> Iterator[Stage]:
    axis = total.axis
    for start in range(0, total.args[0].shape[axis], size):
        args = tuple(build.sliced(arg, axis, slice(start, start + size)) for arg in total.args)
        yield args[0] if size == 1 else total.but(args=args)


def _split(fmt: Format, size: int, total: Stage) -> Stage:
    return functools.reduce(
        partial(apply, "add"), (rounded_to(fmt)(p) for p in _parts(total, size))
    )


def _in_blocks(fmt: Format, size: int, rounds_parts: bool, total: Stage) -> Stage:
    running = [number(0)]
    for part in _parts(total, size):
        running.append(
            rounded_to(fmt)(running[-1] + (rounded_to(fmt)(part) if rounds_parts else part))
        )
    return build.concatenate(running[1:], total.axis) if total.kind == "scan" else running[-1]


FAULT = ProgramFault(
    "narrow_accumulator",
    "imprecise",
    "Accumulate in float32, partial sums included, and round once, when storing.",
    _propose,
)
