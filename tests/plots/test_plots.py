import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
from support.displays import BAD, awkward_cases, dropped_tail, drops_the_tail, one_bad_element

import numtoolkit as nt
from numtoolkit._engine.boxes import slices
from numtoolkit._engine.evaluation import HOST
from numtoolkit._engine.plans import Room
from numtoolkit._measure.elements import MEASURES, ULPS, Elements
from numtoolkit._measure.pooling import Grid, Layer, View

plt.switch_backend("agg")

AWKWARD = awkward_cases()


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def pixels(ax):
    """Those of the plot itself, as signed integers."""
    ax.figure.canvas.draw()
    picture = np.asarray(ax.figure.canvas.buffer_rgba())[::-1].astype(int)
    (left, bottom), (right, top) = ax.get_window_extent().get_points().astype(int)
    return picture[bottom:top, left:right][::-1]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize("seed", range(24))
def test_each_cell_holds_the_worst_of_its_elements(seed, monkeypatch):
    monkeypatch.setitem(vars(HOST), "room", Room(97, 200))
    monkeypatch.setattr("numtoolkit._measure.pooling._POOLED", 97)
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice([1, 2, 7, 11], rng.integers(2, 5)).tolist())
    size = int(np.prod(shape))
    # Integer errors are exact, and no two have the same size.
    errors = (rng.permutation(size) * rng.choice([-1, 1], size)).reshape(shape).astype(np.int32)
    x = rng.integers(-9, 9, (*shape[:1], 3, *shape[1:]), dtype=np.int32)
    case = nt.Case("sum", {"x": x}, x.sum(1, dtype=np.int32) + errors, axis=1)
    elements = Elements(nt.check(case).comparison)
    layer = Layer(elements.held() if seed % 2 else elements, ULPS)
    starts = [int(rng.integers(n // 2 + 1)) for n in shape]
    box = tuple(range(start, n) for start, n in zip(starts, shape, strict=True))
    down, across = rng.permutation(len(shape))[:2].tolist()

    pool = layer.pool(View(box, down, across), (3, 4))

    seen = np.moveaxis(errors[slices(box)], (down, across), (0, 1))
    tall, wide = pool.steps[down], pool.steps[across]
    expected = [
        [max(seen[i : i + tall, j : j + wide].flat, key=abs) for j in range(0, seen.shape[1], wide)]
        for i in range(0, len(seen), tall)
    ]
    assert pool.worst.tolist() == expected
    ranked = layer.worst(box, 5)
    assert [e for _, e in ranked] == sorted(filter(None, seen.flat), key=abs)[::-1][:5]
    assert all(errors[index] == error for index, error in ranked)


@pytest.mark.parametrize("inches", [(7, 4), (2.5, 1.5)])
def test_one_bad_element_among_millions_is_seen_where_it_is(inches):
    comparison = nt.check(one_bad_element((1500, 2000), (1203, 501))).comparison
    _, ax = plt.subplots(figsize=inches)
    assert nt.plots.heatmap(comparison, ax=ax) is ax
    ax.lines[0].remove()  # the ring
    picture = pixels(ax)
    red = np.argwhere(picture[..., 0] - picture[..., 2] > 100)
    assert len(red) >= 4
    assert red.mean(0) / picture.shape[:2] == pytest.approx([1203 / 1500, 501 / 2000], abs=0.03)


def test_nan_and_infinity_have_marks_of_their_own():
    reference = np.ones((4, 6), np.float32)
    actual = reference.copy()
    actual[1, 2], actual[3, 5] = np.nan, -np.inf
    actual[0, 0] = reference[0, 0] = np.nan  # agrees, so has no mark
    ax = nt.plots.heatmap(nt.compare(actual, reference))
    marks = {drawn.get_marker(): drawn.get_xydata().tolist() for drawn in ax.lines}
    assert (marks["x"], marks["^"]) == ([[2, 1]], [[5, 3]])
    assert legend(ax)[:2] == ["NaN", "infinite"]


def test_any_two_axes_can_be_shown():
    checked = nt.check(one_bad_element((3, 4, 5, 6, 7), (2, 1, 4, 0, 3)))
    ax = nt.plots.heatmap(checked, axes=(-1, 0))
    assert (ax.get_ylabel(), ax.get_xlabel()) == ("axis 4", "axis 0")
    assert np.argwhere(ax.images[0].get_array()[..., 3] > 200).tolist() == [[3, 2]]


def test_measures():
    case = one_bad_element()
    elements, root = Elements(nt.check(case).comparison), np.sqrt(case.inputs["x"][BAD])
    expected = {"ulps": 4096, "absolute": 0.5, "relative": 0.5 / root, "budget": 4096 / 0.5}
    for name, value in expected.items():
        found = Layer(elements, MEASURES[name]).worst((range(300), range(500)), 2)
        assert found == [(BAD, pytest.approx(value, rel=2**-20))]  # a key keeps 21 bits


def test_little_is_left_after_a_replay_that_fits():
    found = nt.investigate(dropped_tail())
    strength = [
        nt.plots.heatmap(found, measure=measure).images[0].get_array()[..., 3]
        for measure in ("ulps", "residual")
    ]
    assert strength[0].min() > 200 > 128 > strength[1].max()


def test_histogram_bins_include_their_upper_end():
    errors = np.array([0, 0.5, -0.5, 0.75, 1, 1.5, 2, -3, -4, -4.5, np.inf, np.nan, np.nan])
    actual = np.where(np.isfinite(errors), 1500, errors).astype(np.float16)  # where a ULP is 1
    reference = 1500 - np.where(np.isfinite(errors), errors, 0)
    ax = nt.plots.histogram(nt.compare(actual, reference))
    bars = [(round(b.get_center()[0], 3), round(b.get_y() + b.get_height())) for b in ax.patches]
    ticks = {label.get_text(): round(label.get_position()[0], 3) for label in ax.get_xticklabels()}
    assert bars == [(-4, 1), (-3, 2), (0, 3), (1, 2), (2, 2), (ticks["∞"], 1), (ticks["NaN"], 2)]
    assert (ticks["2"], ticks["−8"]) == (2.5, -4.5)


def test_error_along_an_axis():
    errors = np.array([[1, -8, 3], [5, 2, -3]], np.int16)
    ax = nt.plots.error_along_axis(nt.compare(errors, errors * 0), axis=1)
    worst, mean = (drawn.get_ydata().tolist() for drawn in ax.lines[:2])
    assert (worst, mean) == ([5, 8, 3], [3, 5, 3])


def test_error_by_magnitude_sets_apart_what_is_outside_the_budget():
    case = one_bad_element()
    ax = nt.plots.error_by_magnitude(nt.check(case))
    assert legend(ax)[:2] == ["within the budget", "outside the budget"]
    ((size, ulps),) = ax.collections[1].get_offsets()
    # A dot stands for up to half a binade.
    assert (size, ulps) == pytest.approx((case.actual[BAD], 4096), rel=0.42)


def test_expected_values_are_measured_against_the_reference_too():
    exact = np.float32([2, 3, 5])
    case = nt.Case("sqrt", {"x": exact**2}, exact, expected=exact + 3 * np.spacing(exact))
    kernel, expected = nt.plots.against_expected(nt.check(case)).containers
    assert [round(bar.get_center()[0]) for bar in (*kernel, *expected)] == [0, 3]


def test_bisection_falls_to_the_smallest_case():
    smallest = nt.bisect(dropped_tail(), drops_the_tail, progress=False)
    heights = nt.plots.bisection(smallest).lines[-1].get_ydata()
    assert (heights[0], heights[-1]) == (2400, smallest.case.inputs["x"].size)


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_cases_are_drawn_without_touching_the_style(name):
    checked, before = nt.check(AWKWARD[name]), dict(plt.rcParams)
    figure, axes = plt.subplots(2, 2)
    plots = ("heatmap", "histogram", "error_by_magnitude", "error_along_axis")
    for plot, ax in zip(plots, axes.flat, strict=True):
        getattr(nt.plots, plot)(checked, ax=ax)
        has_message = any(text.get_text() and text.xy == (0.5, 0.5) for text in ax.texts)
        assert ax.get_xlabel() or has_message
    figure.canvas.draw()
    assert dict(plt.rcParams) == before


@pytest.mark.parametrize(
    ("plot", "options", "message"),
    [
        ("heatmap", {"measure": "ulp"}, "Did you mean 'ulps'"),
        ("heatmap", {"measure": "budget"}, r"nt\.check"),
        ("heatmap", {"measure": "residual"}, "needs an investigation"),
        ("heatmap", {"axes": (0, -2)}, "two different axes"),
        ("heatmap", {"axes": 1}, "two different axes"),
        ("error_along_axis", {"axis": 2}, "Use -2 to 1"),
        ("against_expected", {}, "no expected values"),
        ("bisection", {}, r"nt\.bisect"),
    ],
)
def test_bad_options_are_refused_before_a_figure_is_made(plot, options, message):
    with pytest.raises(nt.InputError, match=message):
        getattr(nt.plots, plot)(nt.compare(np.ones((2, 3)), np.ones((2, 3))), **options)
    assert not plt.get_fignums()


def test_a_case_is_not_a_result():
    with pytest.raises(nt.InputError, match="nothing to plot in a Case"):
        nt.plots.histogram(dropped_tail())


def test_a_report_needs_neither_matplotlib_nor_widgets(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMTOOLKIT_DEVICE", raising=False)
    script = (
        "import sys, numpy as np, numtoolkit as nt\n"
        "nt.compare(np.ones(3), np.zeros(3)).save(sys.argv[1])\n"
        "print([name for name in ('matplotlib', 'ipywidgets', 'jax') if name in sys.modules])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "r.html"])
    assert printed.strip() == b"[]"


@pytest.mark.parametrize("width", [7, 300])
def test_a_cell_holds_the_largest_of_its_elements_however_tiles_cut_it(width):
    values = np.random.default_rng(0).integers(1 << 30, size=(50, width), dtype=np.uint32)
    grid = Grid(View.of(values.shape), (10, width), np.maximum, np.uint32)
    for rows in (range(13), range(13, 14), range(14, 50)):
        grid.add((rows, range(width)), values[rows])
    np.testing.assert_array_equal(grid.cells, values.reshape(10, 5, width).max(1))
