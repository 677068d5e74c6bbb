"""Whether an output is so plainly healthy that no search is made."""

from numtoolkit._case.case import Case
from numtoolkit._measure.check import stray_addresses
from numtoolkit._measure.choices import with_our_choices
from numtoolkit._measure.output_type import wrong_types
from numtoolkit._measure.screen import surely_passes


def is_plainly_accurate(case: Case) -> bool:
    """Whether an investigation is sure to say `rounding`. If not, it still may."""
    if len(stray_addresses(case)) or wrong_types(case):
        return False
    return surely_passes(list(with_our_choices(case._problems, case._program).values()))
