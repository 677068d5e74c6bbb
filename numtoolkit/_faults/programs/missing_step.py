"""The kernel leaves out a step or a term."""

from collections.abc import Iterator
from functools import partial

from numtoolkit._hypotheses.programs.change import Change, ProgramFault, at
from numtoolkit._hypotheses.programs.paths import Path, followed, paths_from, side_operands
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.words import formula
from numtoolkit._program.stages import (
    Stage,
)
from numtoolkit._program.structure import (
    number_in,
    softmaxes,
    steadied,
)

_LONGEST = 4  # steps in a row; a soft cap has three


def _propose(sampled: SampledOutput) -> Iterator[Change]:
    for group in sampled.sites(lambda s: sampled.computes(s) or s.kind == "convert"):
        first = group[0]
        if first.kind == "scan":
            yield at(group, lambda s: s.args[0], f"{formula(first)} is left out", 5)
        if first.is_map("where", "copy") or steadied(first):  # the first is a mask
            continue
        for path in paths_from(first, _LONGEST):
            chain = followed(first, path)
            sides = side_operands(chain, path)
            is_scaling = all(s.is_map("mul", "div", "add", "sub") for s in chain[:-1])
            if is_scaling and all(number_in(side) is not None for side in sides):
                continue  # a wrong constant
            if chain[-2].is_map("where"):
                continue
            rarity = 1 + 0.6 * len(path) + 2 * (chain[-1].size < first.size)
            detail = f"the kernel has {formula(chain[-1])} where the function has {formula(first)}"
            yield at(group, partial(_shortened, path), detail, rarity)
        if first.is_map("sub") and number_in(first.args[0]) is None:
            detail = f"{formula(first.args[0])} is left out of {formula(first)}"
            yield at(group, lambda s: -s.args[1], detail, 3)
    for found in softmaxes(sampled.stages):
        yield at([found.result], lambda _, s=found: s.scores, "the softmax is left out", 5)


def _shortened(path: Path, stage: Stage) -> Stage:
    return followed(stage, path)[-1]


FAULT = ProgramFault(
    "missing_step",
    "wrong",
    "Add that step to the kernel, or check that its flag or tensor reaches the kernel.",
    _propose,
)
