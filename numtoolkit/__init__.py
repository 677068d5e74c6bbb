"""Find out why a GPU kernel's numerical test failed: rounding or a fault, and which."""

from numtoolkit._api.judging import check, compare, investigate, reference, run
from numtoolkit._api.results import Check, Comparison, Investigation
from numtoolkit._case.case import Case
from numtoolkit._case.destination import Destination
from numtoolkit._errors import InputError
from numtoolkit._files import load, load_all
from numtoolkit._ops.definition import op

__all__ = [
    "Case",
    "Check",
    "Comparison",
    "Destination",
    "InputError",
    "Investigation",
    "check",
    "compare",
    "investigate",
    "load",
    "load_all",
    "op",
    "reference",
    "run",
]
