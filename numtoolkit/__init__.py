"""Find out why a GPU kernel's numerical test failed: rounding or a fault, and which."""

from numtoolkit._api.asserting import assert_accurate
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
    "assert_accurate",
    "check",
    "compare",
    "investigate",
    "load",
    "load_all",
    "op",
    "reference",
    "run",
]


def __getattr__(name: str) -> object:
    """The submodules that `import numtoolkit` does not need."""
    if name not in ("kernels", "plots"):
        raise AttributeError(f"module 'numtoolkit' has no attribute {name!r}")
    from importlib import import_module

    return import_module(f"numtoolkit.{name}")
