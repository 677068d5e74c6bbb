"""The charts of one element's row."""

from collections.abc import Mapping

import numpy as np

from numtoolkit._measure.pooling import Pool
from numtoolkit._measure.rows import Row
from numtoolkit.plots._chart import Axis, Chart, Series
from numtoolkit.plots._colours import BLUE, GREEN, GREY, ORANGE


def _line(pool: Pool) -> tuple[np.ndarray, np.ndarray]:
    """With NaN, a gap, for whatever is not finite."""
    values = pool.worst[0]
    return pool.middles, np.where(np.isfinite(values), values, np.nan)


def _near_top(y: Axis) -> float:
    return 0.95 * y.end + 0.05 * y.start


def _broken(places: np.ndarray, values: np.ndarray, y: Axis) -> Series:
    where = places[np.isnan(values)]
    where = where[:: len(where) // 60 + 1]
    return Series("cross", "NaN or infinite", None, where, np.full(len(where), _near_top(y)))


def row_chart(row: Row, has_budget: bool) -> Chart:
    axis = row.errors.view.columns
    places, errors = _line(row.errors)
    finite = np.nan_to_num(errors)
    y = Axis.linear(row.errors.measure.label, min(finite.min(), -1), max(finite.max(), 1))
    x = Axis.indices(f"axis {axis}", row.errors.view.box[axis], 8)
    height = row.error if np.isfinite(row.error) else _near_top(y)
    ends = np.array([x.start, x.end])
    series = [Series("band", "budget", GREY, ends, np.ones(2), -np.ones(2))] * has_budget
    series += [
        Series("line", "error", BLUE, places, errors),
        _broken(places, errors, y),
        Series("ring", "this element", None, np.array([row.position]), np.array([height])),
    ]
    step = row.errors.steps[axis]
    note = f"Its row, showing the worst of every {step:,} elements." if step > 1 else "Its row."
    return Chart("", x, y, tuple(series), note=note)


def terms_chart(inputs: Mapping[str, tuple[Pool, int]]) -> Chart:
    pool, size = next(iter(inputs.values()))
    part, step = pool.view.box[0], pool.steps[0]
    if not size:
        return Chart.blank("", "It has no terms.")
    lines = {name: _line(terms) for name, (terms, _) in inputs.items()}
    values = np.nan_to_num(np.concatenate([values for _, values in lines.values()]))
    y = Axis.linear("value", float(values.min()), float(values.max()))
    colours = (BLUE, ORANGE, GREEN, GREY)
    series = [
        Series("dots" if step > 1 else "line", n, c, *line)
        for (n, line), c in zip(lines.items(), colours, strict=False)
    ]
    series += [_broken(pool.middles, np.sum([0 * v for _, v in lines.values()], axis=0), y)]
    note = "Its terms" if part.stop == size else f"Its first {part.stop:,} terms"
    note += f", showing the largest of every {step:,}." if step > 1 else "."
    return Chart("", Axis.indices("position", part, 8), y, tuple(series), note=note)
