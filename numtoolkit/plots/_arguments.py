"""Check what the plotting functions are given."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

from numtoolkit._errors import InputError, unknown
from numtoolkit._measure.elements import Elements, whole
from numtoolkit._measure.measures import MEASURES, Measure, after_replay
from numtoolkit._measure.pooling import View
from numtoolkit._results.bisection import Bisection
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation

Result: TypeAlias = Comparison | Check | Investigation


def elements_of(result: Result, needs_expected: bool = False) -> Elements:
    if not isinstance(result, Result):
        raise InputError(
            f"There is nothing to plot in a {type(result).__name__}. "
            "Pass what nt.compare, nt.check or nt.investigate returns."
        )
    if not isinstance(result, Comparison):
        result.case._require_unchanged()
    if not needs_expected:
        return Elements(result if isinstance(result, Comparison) else result.comparison)
    check = result._check if isinstance(result, Investigation) else result
    if isinstance(check, Comparison) or check._expected is None:
        raise InputError(
            "This result has no expected values. "
            "Check or investigate an nt.Case(..., expected=what_the_test_compared_with)."
        )
    return Elements(check.comparison, check._expected)


def measured(result: Result, name: str) -> tuple[Elements, Measure]:
    if not isinstance(name, str) or name not in MEASURES:
        raise unknown("measure", name, MEASURES)
    elements = elements_of(result)
    if name == "budget" and not elements.has_budget:
        raise InputError("Two bare tensors have no error budget. Plot nt.check(case) instead.")
    if name == "residual":
        if not isinstance(result, Investigation) or result._model is None:
            raise InputError(
                "measure='residual' needs an investigation in which a model was replayed, "
                "and this result has none. Try measure='ulps'."
            )
        elements = after_replay(result)
    return elements, MEASURES[name]


def axis_of(shape: tuple[int, ...], axis: Any) -> int:
    rank = len(shape)
    if not (isinstance(axis, numbers.Integral) and -rank <= int(axis) < rank):
        raise InputError(f"axis {axis!r} is not one of shape {shape}. Use {-rank} to {rank - 1}.")
    return int(axis) % rank


def view_of(shape: tuple[int, ...], axes: Sequence[int] | None) -> View:
    if axes is None:
        return View.of(shape)
    chosen = [axis_of(shape, axis) for axis in axes] if isinstance(axes, tuple | list) else []
    if len(chosen) != 2 or chosen[0] == chosen[1]:
        raise InputError(f"axes={axes!r} must be two different axes, down and across: (0, -1).")
    return View(whole(shape), *chosen)


def bisected(result: object) -> Bisection:
    if not isinstance(result, Bisection):
        raise InputError(f"A {type(result).__name__} has no steps. Pass what nt.bisect returns.")
    return result
