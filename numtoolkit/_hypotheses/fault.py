"""The interface that each fault's file fills in."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from numtoolkit._engine.problem import Problem
from numtoolkit._floats.formats import Format
from numtoolkit._hypotheses.programs.change import Change, Fit
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._results.hypothesis import Hypothesis


def nothing(_: object) -> tuple[()]:
    return ()


@dataclass(frozen=True)
class Fault:
    """A cause, and the ways in which it could have made an output.

    Those are only suggestions: the search tests each, so a bad one cannot become a finding.
    """

    cause: str
    verdict: Literal["imprecise", "convention", "wrong"]
    fix: str  # a template, in which {working} is the working precision
    _: KW_ONLY
    fix_in_a_function: str = ""  # where the usual one speaks of a case's parameters

    # Changes to a program's nodes, which suit any output.
    changes: Callable[[SampledOutput], Iterable[Change | Fit]] = nothing
    leaves_blanks: bool = False  # whether zeros or NaN are its usual symptom

    # Models that give a kernel's very bits, for an output that is one formula.
    replays: Callable[[SampledProblem], Iterable[Hypothesis]] = nothing
    # Everyday instances, which a tolerance ought to catch.
    typical: Callable[[Problem], Iterable[Hypothesis]] = nothing
    # Costly ones, made only if no fault's first ones have explained the output.
    long_shots: Callable[[SampledProblem], Iterable[Hypothesis]] = nothing
    resembles: tuple[str, ...] = ()  # causes that must be tried before this one is believed
    # False for a model of it that they could not mimic, if it leaves nothing unexplained.
    is_mistakable: Callable[[Hypothesis], bool] = lambda hypothesis: True
    is_in_the_formula: bool = False  # whether the op's own formula has it, on some inputs
    can_hide: bool = False  # whether it is worth looking for inside the budget
    is_about_places: bool = False  # if so, it cannot be looked for in a part of the tensor
    applies_to: Callable[[Problem], bool] = lambda problem: True

    def advice(self, working: Format, is_function: bool) -> str:
        return (is_function * self.fix_in_a_function or self.fix).format(working=working.name)
