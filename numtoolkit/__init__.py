"""Find out why a GPU kernel's numerical test failed: rounding or a fault, and which.

PYTEST_DONT_REWRITE
"""

from importlib import import_module as _import
from typing import TYPE_CHECKING as _TYPE_CHECKING

# Pytest imports this package for its plugin in every run, so names are loaded on first use.
_HOMES = {
    "_api.asserting": ("assert_accurate",),
    "_api.bisecting": ("Bisection", "bisect"),
    "_api.builds": ("compare_builds",),
    "_api.hunting": ("Flakiness", "Sweep", "flakiness", "hunt", "sweep"),
    "_api.judging": ("check", "compare", "investigate", "reference", "run"),
    "_api.results": ("BuildComparison", "Check", "Comparison", "Investigation"),
    "_case.case": ("Case",),
    "_case.destination": ("Destination",),
    "_errors": ("InputError",),
    "_files": ("load", "load_all"),
    "_ops.definition": ("op",),
    "_triage.folder": ("triage",),
    "_triage.result": ("Triage",),
}
_SUBMODULES = ("kernels", "plots", "suites")

if _TYPE_CHECKING:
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
    if name in _SUBMODULES:
        return _import(f"numtoolkit.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(_import(f"numtoolkit.{home}"), name))
    raise AttributeError(f"module 'numtoolkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
