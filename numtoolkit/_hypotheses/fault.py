"""The interface that each fault's file fills in."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from numtoolkit._engine.problem import Problem
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._results.hypothesis import Hypothesis


@dataclass(frozen=True)
class Fault:
    cause: str
    verdict: Literal["imprecise", "convention", "wrong"]
    fix: str  # a template, in which {working} is the working precision
    # The ways in which this fault could have made the output. They are only suggestions:
    # the search tests each, so a bad one cannot become a finding.
    propose: Callable[[SampledProblem], Iterable[Hypothesis]]
    # Everyday instances, which a tolerance ought to catch.
    typical: Callable[[Problem], Iterable[Hypothesis]] = lambda problem: ()
    # Costly proposals, made only if no fault's first ones have explained the output.
    long_shots: Callable[[SampledProblem], Iterable[Hypothesis]] = lambda sampled: ()
    resembles: tuple[str, ...] = ()  # causes that must be tried before this one is believed
    # False for a model of it that they could not mimic, if it leaves nothing unexplained.
    is_mistakable: Callable[[Hypothesis], bool] = lambda hypothesis: True
    is_in_the_formula: bool = False  # whether the op's own formula has it, on some inputs
    can_hide: bool = False  # whether it is worth looking for inside the budget
    is_about_places: bool = False  # if so, it cannot be looked for in a part of the tensor
    only_in: Literal["values", "indices"] | None = None  # the one kind of output that can have it

    def applies_to(self, problem: Problem) -> bool:
        return self.only_in in (None, "indices" if problem.returns_indices else "values")
