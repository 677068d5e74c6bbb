"""Which matrix unit gives a product's output, and what to say of it."""

from dataclasses import dataclass
from typing import Literal

from numtoolkit._floats.formats import FLOAT32
from numtoolkit._interpreters.matrix_units import Unit
from numtoolkit._interpreters.schedules import HEALTHY_RUN, Schedule
from numtoolkit._wording import counted, share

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
_LOADED = {
    "toward_zero": "truncated to TF32",
    "nearest_away": "rounded to TF32",
    "nearest_even": "rounded to TF32",
}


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
            return "narrow_intermediate", f"the operands are {_LOADED[schedule.loading]}", TF32_FIX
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
        """A clause with no full stop, for a finding's detail."""
        if not self.fits:
            return "no model of a matrix unit gives the output"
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
