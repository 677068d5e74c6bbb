"""The kernel converts its result through a third type."""

from collections.abc import Iterator

from numtoolkit._floats.formats import FORMATS
from numtoolkit._graph.formulas import step
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._results.hypothesis import Hypothesis


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
    is_conversion = sampled.formula.stands_alone and sampled.formula.op in ("input", "mul")
    for rank, fmt in enumerate(FORMATS.values()):
        is_third = not fmt.is_integer and fmt not in (sampled.output, *sampled.inputs.values())
        is_third &= fmt.has_zero
        # A very coarse type would explain any zero.
        is_third &= fmt.dtype.itemsize > 1 or sampled.variety > 2
        # After arithmetic, a detour that is coarser than the output is a narrow step instead.
        if is_third and (is_conversion or fmt.precision > sampled.output.precision):
            rarity = (3 if fmt.dtype.itemsize > 1 else 8) + rank / 8
            detour = step("copy", sampled.formula, held_in=fmt)
            yield Hypothesis(
                f"the result is rounded to {fmt} and then again to {sampled.output}", detour, rarity
            )
            if is_conversion and fmt.dtype.itemsize > 1:
                detail = f"the result is truncated to {fmt} on its way to {sampled.output}"
                yield Hypothesis(detail, detour.but(rounding_mode="toward_zero"), rarity + 3)


FAULT = Fault(
    "double_rounding",
    "imprecise",
    "Convert in one step, or round to odd on the way through the third type.",
    replays=_replays,
)
