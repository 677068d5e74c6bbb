"""Whether a correct kernel could have produced an output, and on which matrix unit."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from numtoolkit._case.case import Case
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FLOAT32
from numtoolkit._graph.program import INDICES
from numtoolkit._interpreters.block_sums import HEALTHY_RUN, Schedule
from numtoolkit._interpreters.matrix_units import Unit
from numtoolkit._interpreters.variance import Level
from numtoolkit._results import Shown
from numtoolkit._results.comparison import Comparison
from numtoolkit._wording import counted, listing, share

TF32_FIX = (
    "Switch TF32 off for this product (`allow_tf32` in PyTorch, `input_precision` in Triton), or "
    "keep it on purpose and test against a tolerance that allows for it."
)
_PROMOTION_FIX = (
    f"Add the partial sum to a float32 total every {HEALTHY_RUN} products. In cuBLAS, switch fast "
    "accumulation off (`use_fast_accum=False` in `torch._scaled_mm`). In Triton, give `tl.dot` "
    f"`max_num_imprecise_acc={HEALTHY_RUN}`, or the tile's length along K if that is less."
)
_FLOAT16_FIX = (
    "Accumulate in float32: `allow_fp16_accumulation = False` in PyTorch, CUBLAS_COMPUTE_32F in "
    "cuBLAS, `out_dtype=tl.float32` in Triton."
)


@dataclass(frozen=True)
class UnitMatch:
    """The schedule that comes nearest to an output. It says something only if it `fits`."""

    schedule: Schedule
    units: tuple[Unit, ...]  # the schedule's own, and any others that give the same bits here
    depth: int  # K
    compared: int  # elements
    share: float  # of those, reproduced bit for bit
    healthy_share: float  # the same for the usual healthy model
    fits: bool  # whether it gives nearly every element's error, if not always to the last bit
    is_telling: bool  # whether those errors are too many to have matched by chance
    cuts_operands: bool  # whether float32 operands lose bits as TF32
    # For float8: the errors beside those of a narrow unit promoted in time. None if both are 0.
    errors: Literal["smaller", "alike", "larger"] | None

    @property
    def is_exact(self) -> bool:
        return self.share == 1

    @property
    def run(self) -> int:
        return self.schedule.run(self.depth)

    @property
    def _fault(self) -> tuple[str, str, str] | None:
        """What is amiss in the schedule: the cause, its particulars and its fix."""
        schedule, unit = self.schedule, self.schedule.unit
        if schedule.accumulator is not FLOAT32:
            return "narrow_accumulator", f"the sum is held in {schedule.accumulator}", _FLOAT16_FIX
        if unit.is_narrow and self.run > HEALTHY_RUN:
            when = f"promoted to float32 only after {self.run:,}"
            when = when if self.run < self.depth else "never promoted to float32"
            held = f"the sum of {self.depth:,} float8 products is held in {unit.precision} bits"
            return "narrow_accumulator", f"{held}, and {when}", _PROMOTION_FIX
        if self.cuts_operands:
            how = "truncated" if schedule.loading == "toward_zero" else "rounded"
            return "narrow_intermediate", f"the operands are {how} to TF32", TF32_FIX
        return None

    @property
    def is_healthy(self) -> bool:
        return self.fits and self._fault is None

    @property
    def cause(self) -> str | None:
        """None unless the output shows a fault beyond chance."""
        return self._fault[0] if self._fault and self.fits and self.is_telling else None

    @property
    def fix(self) -> str | None:
        return self._fault[2] if self._fault and self.fits else None

    @property
    def hardware(self) -> str:
        """As in "a Hopper or Blackwell tensor core"."""
        families = dict.fromkeys(family for unit in self.units for family in unit.families)
        *others, last = (family.name for family in families)
        names = " or ".join(filter(None, [", ".join(others), last]))
        kinds = {family.unit_name for family in families}
        kind = kinds.pop() if len(kinds) == 1 else "matrix unit"
        return f"{'an' if names.startswith('A') else 'a'} {names} {kind}"

    @property
    def likeness(self) -> str:
        """As in "bit for bit what a Hopper tensor core gives, with K split in 4"."""
        schedule, ways = self.schedule, []
        if schedule.parts > 1:
            is_in_turns = schedule.turn < schedule.part_length(self.depth)
            how = f"{'that take turns ' if is_in_turns else ''}of {schedule.turn:,}"
            ways.append(f"K split in {schedule.parts} parts {how}")
        if schedule.promote_every:
            ways.append(f"the sum promoted to float32 every {schedule.promote_every} products")
        if schedule.first_tile:
            ways.append("the short tile of K taken first")
        manner = f", with {' and '.join(ways)}" if ways else ""
        return f"{'bit for bit' if self.is_exact else 'nearly'} what {self.hardware} gives{manner}"

    @property
    def sentence(self) -> str:
        """A clause with no full stop, for the detail of a finding on a match that fits."""
        # Any unit gives nearly what TF32 or float16 loses, so only every bit can name one.
        names_unit = self.is_exact or self.schedule.unit.is_narrow
        told = [self._fault[1]] if self._fault else []
        told += [f"the output is {self.likeness}"] if names_unit or not told else []
        return ": ".join(told)

    def evidence(self, size: int) -> str:
        """Return the evidence in words, for an output of `size` elements."""
        whole = "the output" if size == 1 else f"the {size:,} elements"
        some = whole if self.compared >= size else counted(self.compared, "sampled element")
        said = [f"A model of {self.hardware} reproduces {share(self.share)} of {some} bit for bit."]
        if not self.is_telling:
            said.append("Few of them show how they were summed, so other hardware may agree too.")
        if not any(unit.confirmed for unit in self.units):
            said.append("The model is a published one, which no recorded result has confirmed.")
        return " ".join(said)


@dataclass(frozen=True, eq=False)
class OutputCheck:
    """One output, at the tightest level that holds it, or else the widest."""

    comparison: Comparison
    inconclusive: bool = False
    unit: UnitMatch | None = None  # for a float8 product

    @property
    def level(self) -> Level:
        return self.comparison._problem.level

    @property
    def outside(self) -> int:
        return self.comparison._summary.outside


@dataclass(frozen=True, eq=False, repr=False)
class Check(Shown):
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
        """Return the same check, with `comparison` about another output."""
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
        if any(node.numerics.narrow_run for node in problem.nodes):
            budget = "the error budget of float8 tensor cores"
        right, wrong = f"within {budget}", f"outside {budget}"
        if not all(one._problem.is_bounded for one in comparisons):
            right, wrong = "within the function's error budget", "outside the error budget"
        elif problem.working.is_integer or not any(one._problem.computes for one in comparisons):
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
            if judged < size:
                return f"{counted(judged, 'element')} {right}, and {size - judged:,} not judged"
            return f"all {size:,} elements {right}" if size > 1 else f"1 element {right}"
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
