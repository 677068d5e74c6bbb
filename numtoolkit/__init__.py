"""Find out why a GPU kernel's numerical test failed: rounding or a fault, and which."""

from numtoolkit._api.asserting import assert_accurate
from numtoolkit._api.bisecting import Bisection, bisect
from numtoolkit._api.builds import compare_builds
from numtoolkit._api.hunting import Flakiness, Sweep, flakiness, hunt, sweep
from numtoolkit._api.judging import check, compare, investigate, reference, run
from numtoolkit._api.results import BuildComparison, Check, Comparison, Investigation
from numtoolkit._case.case import Case
from numtoolkit._case.destination import Destination
from numtoolkit._errors import InputError
from numtoolkit._files import load, load_all
from numtoolkit._ops.definition import op
from numtoolkit._triage.folder import triage
from numtoolkit._triage.result import Triage

__all__ = [
    "Bisection",
    "BuildComparison",
    "Case",
    "Check",
    "Comparison",
    "Destination",
    "Flakiness",
    "InputError",
    "Investigation",
    "Sweep",
    "Triage",
    "assert_accurate",
    "bisect",
    "check",
    "compare",
    "compare_builds",
    "flakiness",
    "hunt",
    "investigate",
    "load",
    "load_all",
    "op",
    "reference",
    "run",
    "sweep",
    "triage",
]


def __getattr__(name: str) -> object:
    """The submodules that `import numtoolkit` does not need."""
    if name not in ("kernels", "plots", "suites"):
        raise AttributeError(f"module 'numtoolkit' has no attribute {name!r}")
    from importlib import import_module

    return import_module(f"numtoolkit.{name}")
