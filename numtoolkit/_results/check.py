"""Whether a correct kernel could have produced an output."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from numtoolkit._arithmetic.variance import Level
from numtoolkit._case.case import Case
from numtoolkit._floats.arrays import Array
from numtoolkit._program.program import INDICES
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.unit_match import UnitMatch
from numtoolkit._wording import counted, listing


@dataclass(frozen=True, eq=False)
class OutputCheck:
    """One output, at the tightest level that holds it, or else the widest."""

    level: Level
    comparison: Comparison
    inconclusive: bool = False
    unit: UnitMatch | None = None  # for a float8 product

    @property
    def outside(self) -> int:
        return self.comparison._summary.outside


@dataclass(frozen=True, eq=False, repr=False)
class Check:
    """Whether every element is within its error budget: `passed`, and the `comparison`."""

    case: Case
    comparison: Comparison
    outside: int  # elements outside their error budget
    wrong_indices: int  # of a selection that also gave indices
    stray_writes: int  # elements of the destination that changed outside its view
    # Whether the output is only inside a budget so wide that zeros would pass too, or infinite.
    inconclusive: bool = field(default=False, kw_only=True)
    _allowed: tuple[str, ...] = field(default=(), kw_only=True)  # causes that explain all errors
    # All the outputs, and the name of the one that `comparison` is about.
    _outputs: Mapping[str, OutputCheck] = field(kw_only=True)
    _output: str = field(kw_only=True)
    _wrong_types: Mapping[str, str] = field(default_factory=dict, kw_only=True)  # each in words

    @property
    def passed(self) -> bool:
        is_right = bool(self._allowed) or not (self._has_errors or self._wrong_types)
        return is_right and not self.inconclusive

    def _about(self, output: str) -> "Check":
        """The same check, with `comparison` about another output."""
        return replace(self, comparison=self._outputs[output].comparison, _output=output)

    @property
    def _expected(self) -> Array | None:
        """The test's values for the output that `comparison` is about."""
        return self.case._expected.get(self._output)

    @property
    def _own(self) -> OutputCheck:
        return self._outputs[self._output]

    @property
    def _failing(self) -> str:
        """The output to look at: the check's own, unless only another fails."""
        names = (self._output, *self._outputs)
        return next((name for name in names if self._outputs[name].outside), self._output)

    @property
    def _has_errors(self) -> bool:
        return bool(self.outside or self.wrong_indices or self.stray_writes or self._unpromoted)

    @property
    def _unpromoted(self) -> str:
        """The one fault that no budget tells from a healthy kernel, in words, if it is there."""
        unit = self._own.unit
        return unit.sentence if unit and unit.cause and unit.schedule.unit.is_narrow else ""

    def __bool__(self) -> bool:
        return self.passed

    def _headline(self) -> str:
        comparisons = [one.comparison for name, one in self._outputs.items() if name != INDICES]
        size, problem = sum(one.size for one in comparisons), self.comparison._problem
        budget = f"the error budget of {problem.working} arithmetic"
        if any(node.narrow_run for node in problem.formula.nodes):
            budget = "the error budget of float8 tensor cores"
        right, wrong = f"within {budget}", f"outside {budget}"
        if not self.case._plans:
            right, wrong = "within the function's error budget", "outside the error budget"
        elif problem.working.is_integer or not any(node.rounds for node in problem.formula.nodes):
            right, wrong = "exactly right", "not exactly right"
        if self.inconclusive and (count := self.comparison.unjudged):
            return f"no fault was found, but {counted(count, 'element')} could not be judged"
        if self._allowed:
            return f"the only error beyond rounding is the allowed {listing(self._allowed)}"
        if self.inconclusive:
            return f"the output is {right}, but that is so wide here that zeros would pass too"
        if self.passed:
            judged = size - sum(one.unjudged for one in comparisons)
            if not judged:
                return "there is no element to judge"
            rest = f", and {size - judged:,} not judged" * (judged < size)
            return f"{'all ' * (judged > 1 and not rest)}{counted(judged, 'element')} {right}{rest}"
        faults = {
            f"{self.outside:,} of {counted(size, 'element')} {wrong}": self.outside,
            f"{self.wrong_indices:,} of {size:,} indices wrong": self.wrong_indices,
            f"{counted(self.stray_writes, 'element')} changed outside the view": self.stray_writes,
            self._unpromoted: len(self._unpromoted),
            **dict.fromkeys(self._wrong_types.values(), 1),
        }
        return "; ".join(text for text, count in faults.items() if count)

    def __repr__(self) -> str:
        outcome = "passed" if self.passed else "INCONCLUSIVE" if self.inconclusive else "FAILED"
        return f"{outcome}: {self._headline()}\n{self.case}\n{self.comparison}"

    def _repr_html_(self) -> str:
        from numtoolkit._report.notebook import check_card

        return check_card(self)
