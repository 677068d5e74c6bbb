"""The chart of where the errors are."""

import math

import numpy as np

from numtoolkit._engine.tiles import box_shape
from numtoolkit._measure.pooling import Pool
from numtoolkit._results.comparison import Comparison
from numtoolkit._wording import amount
from numtoolkit.plots._chart import Axis, Cells, Chart, Series
from numtoolkit.plots._colours import Scale

TITLE = "Where the errors are"
_MOST_MARKS = (8, 20)  # shapes down and across, which must not run into one another


def heatmap_chart(
    pool: Pool,
    ring: tuple[str, tuple[int, ...]] | None = None,
    scale: Scale | None = None,
    title: str = TITLE,
) -> Chart:
    """`ring` is the label and index of an element to circle."""
    view = pool.view
    if not math.prod(box_shape(view.box)):
        return Chart.blank(title, "The tensor is empty.")
    values, scale = pool.worst, scale or Scale.of(pool.measure, pool.worst)
    x = Axis.indices(f"axis {view.columns}", view.box[view.columns], 8)
    y = Axis("", 0.5, -0.5)
    if view.rows is not None:
        up = Axis.indices(f"axis {view.rows}", view.box[view.rows])
        y = Axis(up.label, up.end, up.start, up.ticks, is_index=True)
    size = (1 if view.rows is None else pool.steps[view.rows], pool.steps[view.columns])

    def marks(flagged: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = _spread(flagged)
        tops, lefts = y.end + rows * size[0], x.start + columns * size[1]
        across = (lefts + np.minimum(lefts + size[1], x.end)) / 2
        return across, (tops + np.minimum(tops + size[0], y.start)) / 2

    series = [
        Series("cross", "NaN", None, *marks(np.isnan(values))),
        Series("triangle", "infinite", None, *marks(np.isinf(values))),
    ]
    if ring and all(p.start <= i < p.stop for p, i in zip(view.box, ring[1], strict=True)):
        row = 0 if view.rows is None else ring[1][view.rows]
        series += [
            Series("ring", ring[0], None, np.array([ring[1][view.columns]]), np.array([row]))
        ]
    is_clean = pool.measure.harmless is not None and bool((np.abs(values) <= scale.low).all())
    return Chart(
        title,
        x,
        y,
        tuple(series),
        Cells(values, scale, pool.measure.label, size),
        _pooling_note(pool),
        f"Nothing to show: no element is above {scale.low:g}." if is_clean and not ring else "",
    )


def worst_ring(errors: Comparison) -> tuple[str, tuple[int, ...]] | None:
    if errors.max_ulp <= 0.5 or not errors.shape:
        return None
    worst = errors.worst[0]
    size = f", {amount(worst.ulps)} ULP".replace("-", "−") if math.isfinite(worst.ulps) else ""
    return f"worst: {list(worst.index)}{size}", worst.index


def _spread(flagged: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The flagged cells, but only the one nearest the middle of each neighbourhood."""
    cells = np.argwhere(flagged)
    steps = -(-np.array(flagged.shape) // _MOST_MARKS)
    cells = cells[np.argsort(np.abs(cells % steps - steps // 2).sum(axis=1), kind="stable")]
    _, first = np.unique((cells // steps) @ [_MOST_MARKS[1], 1], return_index=True)
    return cells[first, 0], cells[first, 1]


def _pooling_note(pool: Pool) -> str:
    if math.prod(pool.steps) == 1:
        return "One cell is one element."
    shown = [pool.steps[axis] for axis in pool.view.shown]
    hidden = [a for a, step in enumerate(pool.steps) if a not in pool.view.shown and step > 1]
    parts = [f"of {' × '.join(f'{step:,}' for step in shown)} elements"] * (max(shown) > 1)
    parts += [f"over all of ax{'e' if hidden[1:] else 'i'}s {', '.join(map(str, hidden))}"] * bool(
        hidden
    )
    return f"Each cell shows the worst {', '.join(parts)}."
