"""The kernel uses a function that is good to about eleven bits, such as tanh.approx."""

from collections.abc import Iterator

from numtoolkit._floats.formats import TF32
from numtoolkit._hypotheses.programs.change import Change, ProgramFault, at
from numtoolkit._hypotheses.programs.roundings import held_in
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.words import formula
from numtoolkit._program.stages import (
    Stage,
    broadcast,
)
from numtoolkit._program.steps import ACTIVATIONS

_LEAST_USE = 0.01  # fast functions are mostly better than they promise


def _propose(sampled: SampledOutput) -> Iterator[Change]:
    for group in () if sampled.is_gross else sampled.sites(lambda s: s.is_map(*ACTIVATIONS[1:])):
        detail = f"{formula(group[0])} is an approximation, good to eleven bits or more"
        yield at(group, _roughly, detail, 4, least_use=_LEAST_USE)


def _roughly(stage: Stage) -> Stage:
    """Each of these is built on a tanh, whose error does not shrink in the tails."""
    noise = held_in(TF32)(broadcast(1 + 2**-20, stage.shape))
    reach = stage.args[0] if stage.step in ("gelu", "gelu_tanh", "silu") else 1
    result: Stage = stage + (noise - (1 + 2**-20)) * reach
    return result


FAULT = ProgramFault(
    "approximate_function",
    "imprecise",
    "Use the precise function: no fast-math flag or approximate instruction.",
    _propose,
)
