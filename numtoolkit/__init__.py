"""Find out why a GPU kernel's numerical test failed: rounding or a fault, and which.

PYTEST_DONT_REWRITE
"""

from importlib import import_module as _import
from typing import TYPE_CHECKING as _TYPE_CHECKING

from numtoolkit._results import Shown as _Shown

# Pytest imports this package for its plugin in every run, so names are loaded on first use.
_HOMES = {
    "_api.emulating": ("emulate_matmul",),
    "_api.hunting": ("bisect", "flakiness", "hunt", "sweep"),
    "_api.judging": (
        *("assert_accurate", "check", "compare", "compare_builds"),
        *("investigate", "reference", "run"),
    ),
    "_api.locating": ("locate",),
    "_case.case": ("Case",),
    "_case.outputs": ("Destination",),
    "_errors": ("InputError",),
    "_files": ("load", "load_all"),
    "_importers.function": ("backward", "function"),
    "_results.located": ("Culprit", "Located"),
    "_ops.definition": ("op",),
    "_results.bisection": ("Bisection",),
    "_results.check": ("Check",),
    "_results.comparison": ("Comparison",),
    "_results.investigation": ("BuildComparison", "Investigation"),
    "_results.sweep": ("Flakiness", "Sweep"),
    "_triage.folder": ("triage",),
    "_results.triage": ("Triage",),
}
_SUBMODULES = ("kernels", "plots", "quantised", "suites")

if _TYPE_CHECKING:
    from numtoolkit import kernels, plots, quantised, suites  # noqa: F401
    from numtoolkit._api.emulating import emulate_matmul
    from numtoolkit._api.hunting import bisect, flakiness, hunt, sweep
    from numtoolkit._api.judging import (
        assert_accurate,
        check,
        compare,
        compare_builds,
        investigate,
        reference,
        run,
    )
    from numtoolkit._api.locating import locate
    from numtoolkit._case.case import Case
    from numtoolkit._case.outputs import Destination
    from numtoolkit._errors import InputError
    from numtoolkit._files import load, load_all
    from numtoolkit._importers.function import backward, function
    from numtoolkit._ops.definition import op
    from numtoolkit._results import Display as _Display
    from numtoolkit._results.bisection import Bisection
    from numtoolkit._results.check import Check
    from numtoolkit._results.comparison import Comparison
    from numtoolkit._results.investigation import BuildComparison, Investigation
    from numtoolkit._results.located import Culprit, Located
    from numtoolkit._results.sweep import Flakiness, Sweep
    from numtoolkit._results.triage import Triage
    from numtoolkit._triage.folder import triage

__all__ = [
    "Bisection",
    "BuildComparison",
    "Case",
    "Check",
    "Comparison",
    "Culprit",
    "Destination",
    "Flakiness",
    "InputError",
    "Investigation",
    "Located",
    "Sweep",
    "Triage",
    "assert_accurate",
    "backward",
    "bisect",
    "check",
    "compare",
    "compare_builds",
    "emulate_matmul",
    "flakiness",
    "function",
    "hunt",
    "investigate",
    "load",
    "load_all",
    "locate",
    "op",
    "reference",
    "run",
    "sweep",
    "triage",
]


def _display() -> "_Display":
    from numtoolkit._api import showing

    return showing


_Shown._display = _display


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return _import(f"numtoolkit.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(_import(f"numtoolkit.{home}"), name))
    raise AttributeError(f"module 'numtoolkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
