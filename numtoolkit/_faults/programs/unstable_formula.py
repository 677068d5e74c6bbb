"""The kernel takes a variance as the mean square less the squared mean."""

from collections.abc import Iterator

from numtoolkit._hypotheses.programs.change import Change, ProgramFault, at, with_operand
from numtoolkit._hypotheses.programs.paths import operand
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._program.stages import (
    Stage,
)

_LEAST_USE = 0.02  # the budget of a sum is a generous one


def _propose(sampled: SampledOutput) -> Iterator[Change]:
    for total in (s for s in sampled.stages if s.kind == "reduce" and s.step == "sum"):
        squares = operand(total, 0)
        is_square = squares.is_map("square", "mul") and len(set(squares.args)) == 1
        centred = operand(squares, 0) if is_square else total
        if centred.is_map("sub") and centred.args[1].shape == total.shape:
            detail = "the variance is taken as mean(x*x) - mean(x)**2, which cancels"
            yield at([total], _in_one_pass, detail, 2, least_use=_LEAST_USE)


def _in_one_pass(total: Stage) -> Stage:
    x, mean = operand(operand(total, 0), 0).args
    result: Stage = with_operand(total, 0, x * x) - mean * mean * (x.size // total.size)
    return result


FAULT = ProgramFault(
    "unstable_formula",
    "imprecise",
    "Subtract the mean before squaring, or use Welford's method.",
    _propose,
)
