"""How fast the explorer answers on 2**24 elements, and what a report costs.

    python benchmarks/explorer.py

A gesture is timed in Python, from its message to the new picture and element panel. The peer is
matplotlib drawing the same errors with imshow, as a zoom in a notebook would.
"""

import io
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from ipywidgets import Button
from matplotlib.figure import Figure

import numtoolkit as nt

SHAPES = [(4096, 4096), (16, 16, 256, 256), (1 << 22, 4), (1 << 24,)]
REPEATS = 7


def timed(action, *arguments):
    start = time.perf_counter()
    result = action(*arguments)
    return time.perf_counter() - start, result


def planted(shape):
    """A float32 softmax with one bad element."""
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    actual = np.exp(x)
    actual /= actual.sum(-1, keepdims=True, dtype=np.float64)
    actual.flat[actual.size // 3] *= 1.5
    return nt.investigate(nt.Case("softmax", {"x": x}, actual), seconds=0)


def descendants(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from descendants(child)


def gestures(explorer):
    """The median seconds of each, and the most bytes that one sends."""
    _, heatmap, status, _ = explorer.children
    buttons = {w.description: w for w in descendants(explorer) if isinstance(w, Button)}
    _, bottom, _, right = heatmap.canvas.extent
    points = np.random.default_rng(1).integers((bottom, right), size=(REPEATS, 2)).tolist()
    times, sent = {}, 0
    for point in points:
        buttons["Show all"].click()
        click = {"action": "pick", "at": point}
        drag = {"action": "frame", "at": [1, 0], "to": [bottom, right - 2]}  # the dearest zoom
        for name, action, *arguments in (
            ("click", heatmap.canvas._handle_custom_msg, click, []),
            ("drag", heatmap.canvas._handle_custom_msg, drag, []),
            ("zoom in", buttons["Zoom in"].click),
        ):
            times.setdefault(name, []).append(timed(action, *arguments)[0])
            sent = max(sent, len(heatmap.canvas.picture) + len(heatmap.detail.value))
            assert not status.value, status.value
    return {name: statistics.median(seconds) for name, seconds in times.items()}, sent


def imshow(errors):
    figure = Figure((8.2, 3))
    figure.subplots().imshow(errors, aspect="auto")
    figure.savefig(io.BytesIO(), format="png")


def main():
    print(f"{'shape':<20}{'open':>8}{'click':>9}{'drag':>9}{'zoom in':>9}{'sent':>8}{'report':>8}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.html")
        for shape in SHAPES:
            found = planted(shape)
            opening, explorer = timed(found.explore)
            times, sent = gestures(explorer)
            answers = "".join(f"{1000 * seconds:>6.0f} ms" for seconds in times.values())
            saving, _ = timed(found.save, path)
            print(f"{shape!s:<20}{opening:>6.1f} s{answers}{sent / 1000:>5.0f} kB{saving:>6.1f} s")
        errors = planted(SHAPES[0]).comparison.ulps
        seconds = statistics.median(timed(imshow, errors)[0] for _ in range(3))
        print(f"imshow of {SHAPES[0]}: {1000 * seconds:.0f} ms")

        case = nt.Case.load(Path(__file__).parents[1] / "data/log_softmax_grad_miopen.safetensors")
        found = nt.investigate(case)
        seconds = statistics.median(timed(found.save, path)[0] for _ in range(3))
        print(f"report of {case}: {seconds:.2f} s, {path.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
