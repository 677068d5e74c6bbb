"""Moving a view over a tensor. A point is (row, column) on the two axes shown."""

from collections.abc import Sequence

from numtoolkit._measure.pooling import View

Index = tuple[int, ...]


def _centred(middle: int, length: int, size: int) -> slice:
    length = min(max(length, 1), size)
    start = min(max(middle - length // 2, 0), size - length)
    return slice(start, start + length)


def on_axes(view: View, point: Sequence[int]) -> dict[int, int]:
    """The point's place on each axis shown, kept inside the view."""
    pairs = zip(view.shown, point[-len(view.shown) :], strict=True)
    return {a: min(max(int(i), view.box[a].start), view.box[a].stop - 1) for a, i in pairs}


def zoomed(view: View, shape: Index, middle: dict[int, int], factor: float) -> View:
    """Above 1, `factor` closes in: first on the axis that is too long to show its elements."""
    lengths = {axis: view.box[axis].stop - view.box[axis].start for axis in view.shown}
    longest = max(lengths.values()) / factor
    for axis, length in lengths.items():
        wanted = min(length, max(length / factor, longest / 2)) if factor > 1 else length / factor
        view = view.along(axis, _centred(middle[axis], round(wanted), shape[axis]))
    return view


def framed(view: View, one: Sequence[int], other: Sequence[int]) -> View:
    first, second = on_axes(view, one), on_axes(view, other)
    for axis in view.shown:
        low, high = sorted((first[axis], second[axis]))
        view = view.along(axis, slice(low, high + 1))
    return view


def showing(view: View, shape: Index, index: Index) -> View:
    """The view, moved only if it must be to hold `index`."""
    for axis, (part, i) in enumerate(zip(view.box, index, strict=True)):
        if not part.start <= i < part.stop:
            view = view.along(axis, _centred(i, part.stop - part.start, shape[axis]))
    return view


def cells_around(view: View, steps: Sequence[int], point: Sequence[int], reach: int) -> View:
    """The cell under a point, and `reach` more on every side."""
    for axis, i in on_axes(view, point).items():
        part, step = view.box[axis], steps[axis]
        first = part.start + ((i - part.start) // step - reach) * step
        end = first + (2 * reach + 1) * step
        view = view.along(axis, slice(max(first, part.start), min(end, part.stop)))
    return view
