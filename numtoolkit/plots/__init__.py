"""Matplotlib pictures of a comparison, a check or an investigation.

Each function draws on `ax`, or else on a new figure, and returns the axes. Each makes one pass
over the tensor, in tiles.
"""

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from numtoolkit._errors import InputError, unknown
from numtoolkit._measure.elements import MEASURES, Elements, Measure, after_replay
from numtoolkit._measure.pooling import ByMagnitude, Histogram, Profile, View, WorstGrid
from numtoolkit._results.bisection import Bisection
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation
from numtoolkit.plots import _charts
from numtoolkit.plots._chart import Chart

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Result: TypeAlias = Comparison | Check | Investigation
__all__ = [
    "against_expected",
    "bisection",
    "error_along_axis",
    "error_by_magnitude",
    "heatmap",
    "histogram",
]


def heatmap(
    result: Result,
    *,
    measure: str = "ulps",
    axes: Sequence[int] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot where the errors are. Elements that share a cell show as their worst.

    `measure` is "ulps", "absolute", "relative", "budget" (error over budget) or "residual" (what
    is left after an investigation's replay). `axes` are the tensor's axes to lay down and across;
    the others are pooled.
    """
    from numtoolkit.plots import _matplotlib

    elements, chosen = _measured(result, measure)
    view = _view_of(elements.shape, axes)
    ax = ax or _matplotlib.new_axes(is_wide=True, is_strip=view.rows is None)
    elements.survey(pool := WorstGrid(view, chosen, _matplotlib.room_in(ax)))
    ring = _charts.worst_ring(elements.errors) if chosen.is_signed else None
    title = "What the model leaves unexplained" if measure == "residual" else _charts.TITLE
    return _matplotlib.draw(_charts.heatmap_chart(pool, ring, title=title), ax)


def histogram(result: Result, *, ax: "Axes | None" = None) -> "Axes":
    """Plot how many elements have each signed error, in bins that double in width."""
    elements = _elements_of(result)
    elements.survey(counts := Histogram())
    return _draw(_charts.histogram_chart(counts, elements.has_budget), ax)


def error_by_magnitude(result: Result, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the error against the reference's size: cancellation and flushing show at the left."""
    elements = _elements_of(result)
    elements.survey(spread := ByMagnitude())
    return _draw(_charts.magnitude_chart(spread, elements.has_budget), ax)


def error_along_axis(result: Result, *, axis: int = -1, ax: "Axes | None" = None) -> "Axes":
    """Plot the worst and mean error at each index of one axis: a bad tail or tile stands out."""
    elements = _elements_of(result)
    profile = Profile(elements.shape, _axis_of(elements.shape, axis))
    elements.survey(profile)
    return _draw(_charts.profile_chart(profile, elements.errors.size), ax)


def against_expected(result: Result, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the kernel's errors beside those of the test's `expected` values."""
    elements = _elements_of(result, needs_expected=True)
    kernel, expected = Histogram(), Histogram(of_expected=True)
    elements.survey(kernel, expected)
    return _draw(_charts.expected_chart(kernel, expected), ax)


def bisection(result: Bisection, *, ax: "Axes | None" = None) -> "Axes":
    """Plot how the input shrank, call by call. `result` is what `nt.bisect` returns."""
    if not isinstance(result, Bisection):
        raise InputError(f"A {type(result).__name__} has no steps. Pass what nt.bisect returns.")
    return _draw(_charts.bisection_chart(result), ax)


def _elements_of(result: Result, needs_expected: bool = False) -> Elements:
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


def _measured(result: Result, name: str) -> tuple[Elements, Measure]:
    if not isinstance(name, str) or name not in MEASURES:
        raise unknown("measure", name, MEASURES)
    elements = _elements_of(result)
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


def _axis_of(shape: tuple[int, ...], axis: Any) -> int:
    rank = len(shape)
    if not (isinstance(axis, numbers.Integral) and -rank <= int(axis) < rank):
        raise InputError(f"axis {axis!r} is not one of shape {shape}. Use {-rank} to {rank - 1}.")
    return int(axis) % rank


def _view_of(shape: tuple[int, ...], axes: Sequence[int] | None) -> View:
    if axes is None:
        return View.of(shape)
    chosen = [_axis_of(shape, axis) for axis in axes] if isinstance(axes, tuple | list) else []
    if len(chosen) != 2 or chosen[0] == chosen[1]:
        raise InputError(f"axes={axes!r} must be two different axes, down and across: (0, -1).")
    return View.over(shape, chosen[0], chosen[1])


def _draw(chart: Chart, ax: "Axes | None") -> "Axes":
    from numtoolkit.plots import _matplotlib

    return _matplotlib.draw(chart, ax or _matplotlib.new_axes())


def __dir__() -> list[str]:
    return __all__
