"""Matplotlib pictures of a comparison, a check or an investigation.

Each function draws on `ax`, or else on a new figure, and returns the axes. Each makes one pass
over the tensor, in tiles.
"""

from typing import TYPE_CHECKING

from numtoolkit._measure import distributions as _distributions
from numtoolkit._measure import pooling as _pooling
from numtoolkit.plots import _arguments, _heatmap, _spreads

if TYPE_CHECKING:
    from collections.abc import Sequence

    from matplotlib.axes import Axes

    from numtoolkit._results.bisection import Bisection
    from numtoolkit.plots._arguments import Result
    from numtoolkit.plots._chart import Chart

__all__ = [
    "against_expected",
    "bisection",
    "error_along_axis",
    "error_by_magnitude",
    "heatmap",
    "histogram",
]


def heatmap(
    result: "Result",
    *,
    measure: str = "ulps",
    axes: "Sequence[int] | None" = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Where the errors are. Elements that share a cell show as their worst.

    `measure` is "ulps", "absolute", "relative", "budget" (error over budget) or "residual" (what
    is left after an investigation's replay). `axes` are the tensor's axes to lay down and across;
    the others are pooled.
    """
    from numtoolkit.plots import _matplotlib

    elements, chosen = _arguments.measured(result, measure)
    view = _arguments.view_of(elements.shape, axes)
    ax = ax or _matplotlib.new_axes(is_wide=True, is_strip=view.rows is None)
    elements.survey(pool := _pooling.Pool(view, chosen, _matplotlib.room_in(ax)))
    ring = _heatmap.worst_ring(elements.errors) if chosen.is_signed else None
    title = "What the model leaves unexplained" if measure == "residual" else _heatmap.TITLE
    return _matplotlib.draw(_heatmap.heatmap_chart(pool, ring, title=title), ax)


def histogram(result: "Result", *, ax: "Axes | None" = None) -> "Axes":
    """How many elements have each signed error, in bins that double in width."""
    elements = _arguments.elements_of(result)
    elements.survey(counts := _distributions.Histogram())
    return _draw(_spreads.histogram_chart(counts, elements.has_budget), ax)


def error_by_magnitude(result: "Result", *, ax: "Axes | None" = None) -> "Axes":
    """The error against the size of the reference: cancellation and flushing show at the left."""
    elements = _arguments.elements_of(result)
    elements.survey(spread := _distributions.ByMagnitude())
    return _draw(_spreads.magnitude_chart(spread, elements.has_budget), ax)


def error_along_axis(result: "Result", *, axis: int = -1, ax: "Axes | None" = None) -> "Axes":
    """The worst and the mean error at each index of one axis: a bad tail or tile stands out."""
    elements = _arguments.elements_of(result)
    profile = _distributions.Profile(elements.shape, _arguments.axis_of(elements.shape, axis))
    elements.survey(profile)
    return _draw(_spreads.profile_chart(profile, elements.errors.size), ax)


def against_expected(result: "Result", *, ax: "Axes | None" = None) -> "Axes":
    """The kernel's errors beside those of the test's `expected` values: which side is off?"""
    elements = _arguments.elements_of(result, needs_expected=True)
    kernel, expected = _distributions.Histogram(), _distributions.Histogram(of_expected=True)
    elements.survey(kernel, expected)
    return _draw(_spreads.expected_chart(kernel, expected), ax)


def bisection(result: "Bisection", *, ax: "Axes | None" = None) -> "Axes":
    """How the input shrank, call by call. `result` is what `nt.bisect` returns."""
    return _draw(_spreads.bisection_chart(_arguments.bisected(result)), ax)


def _draw(chart: "Chart", ax: "Axes | None") -> "Axes":
    from numtoolkit.plots import _matplotlib

    return _matplotlib.draw(chart, ax or _matplotlib.new_axes())


def __dir__() -> list[str]:
    return __all__
