"""The kernel rounds in another direction, or breaks ties another way."""

from collections.abc import Iterator
from functools import partial

from numtoolkit._hypotheses.programs.change import Change, Edit, ProgramFault, at, with_operand
from numtoolkit._hypotheses.programs.paths import followed, paths_from
from numtoolkit._hypotheses.programs.roundings import rounded_to
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.words import formula
from numtoolkit._program.stages import (
    Stage,
    apply,
)

_MODES = ("toward_zero", "nearest_away", "toward_negative", "toward_positive")
_WHOLE = {"floor": "down", "ceil": "up", "trunc": "toward zero", "rint": "to nearest"}


def _propose(sampled: SampledOutput) -> Iterator[Change]:
    fmt = sampled.format
    for mode in () if fmt.is_integer else _MODES:
        words = mode.replace("_", " ")
        yield at([sampled.root], rounded_to(fmt, mode), f"the output is rounded {words}", 2)
        for group in sampled.sites(lambda s: s.kind == "convert" and s not in sampled.whole):
            detail = f"the cast to {group[0].format} rounds {words}"
            yield at(group, lambda s, mode=mode: s.but(step=mode), detail, 2)
    for group in sampled.sites(lambda s: s.kind == "declare" and s not in sampled.whole):
        detail = f"the cast to {group[0].format} truncates"
        yield at(group, lambda s: s.but(kind="convert", step="toward_zero"), detail, 3)
    if (storage := sampled.problem.storage) is not None:
        truncated = rounded_to(storage, "toward_zero")
        for group in sampled.sites(lambda s: s.kind == "contract"):
            detail = f"the operands of {formula(group[0])} are truncated to {storage}"
            yield at(group, lambda s: s.but(args=tuple(map(truncated, s.args))), detail, 3)
    for group in sampled.sites(lambda s: s.is_map(*_WHOLE) or _truncates(sampled, s)):
        first = group[0]
        is_exponent = any(followed(first, path)[-1].is_map("log2") for path in paths_from(first, 2))
        rule = ", which is the other rule for a block's scale" * is_exponent
        for step in _WHOLE.keys() - {first.step}:
            detail = f"{formula(first.args[0])} is rounded {_WHOLE[step]}{rule}"
            yield at(group, partial(_made_whole, partial(apply, step)), detail, 1.5)
        detail = f"{formula(first.args[0])} is rounded with ties"
        yield at(group, partial(_made_whole, _ties_away), f"{detail} away from zero", 1.5)
        yield at(group, partial(_made_whole, lambda x: apply("floor", x + 0.5)), f"{detail} up", 2)


def _truncates(sampled: SampledOutput, stage: Stage) -> bool:
    return stage.kind == "convert" and stage in sampled.whole and stage.args[0] not in sampled.whole


def _made_whole(rounding: Edit, stage: Stage) -> Stage:
    return with_operand(stage, 0, rounding(stage.args[0]))


def _ties_away(x: Stage) -> Stage:
    return apply("trunc", x + 0.5 * apply("sign", x))


FAULT = ProgramFault(
    "rounding_mode",
    "convention",
    "Round as that step does; or, if the kernel's way is meant, write it into the function.",
    _propose,
)
