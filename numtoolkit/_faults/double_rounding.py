"""The kernel converts its result through a third type."""

from collections.abc import Iterator

from numtoolkit._arithmetic.nodes import step
from numtoolkit._faults.fault import Fault
from numtoolkit._faults.hypothesis import Hypothesis
from numtoolkit._faults.scene import Scene
from numtoolkit._floats.formats import FORMATS


def _propose(scene: Scene) -> Iterator[Hypothesis]:
    is_conversion = scene.formula.stands_alone and scene.formula.step in ("input", "mul")
    for rank, fmt in enumerate(FORMATS.values()):
        is_third = not fmt.is_integer and fmt not in (scene.output, *scene.inputs.values())
        # A very coarse type would explain any zero.
        is_third &= fmt.dtype.itemsize > 1 or scene.variety > 2
        # After arithmetic, a detour that is coarser than the output is a narrow step instead.
        if is_third and (is_conversion or fmt.precision > scene.output.precision):
            rarity = (3 if fmt.dtype.itemsize > 1 else 8) + rank / 8
            detour = step("copy", scene.formula, held_in=fmt)
            yield Hypothesis(
                f"the result is rounded to {fmt} and then again to {scene.output}", detour, rarity
            )
            if is_conversion and fmt.dtype.itemsize > 1:
                detail = f"the result is truncated to {fmt} on its way to {scene.output}"
                yield Hypothesis(detail, detour.but(rounding_mode="toward_zero"), rarity + 3)


FAULT = Fault(
    "double_rounding",
    "imprecise",
    "Convert in one step, or round to odd on the way through the third type.",
    _propose,
)
