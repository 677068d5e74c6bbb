"""Passes that make the tensors smaller."""

from collections.abc import Iterator

import numpy as np

from numtoolkit._floats.arrays import Shape
from numtoolkit._results.comparison import Comparison
from numtoolkit._shrinking.candidate import Candidate, Selection, standing_out
from numtoolkit._shrinking.halving import least, remove_runs
from numtoolkit._shrinking.shrinker import Shrinker

_ROWS_TRIED = 8


def isolate_row(shrinker: Shrinker) -> None:
    """Keep one of the rows that are known to be wrong."""
    whole, check = shrinker.smallest, shrinker.best.check
    errors = check._outputs[check._failing].comparison
    rows = dict.fromkeys(whole.row_of(index, errors) for index in _wrong_elements(errors))
    for positions in list(rows)[:_ROWS_TRIED]:
        row = whole
        for axis, position in zip(whole.independent, positions, strict=True):
            row = row.take(axis, slice(position, position + 1))
        if shrinker.consider(row, f"kept only {row.as_row()}"):
            return


def _wrong_elements(errors: Comparison) -> Iterator[Shape]:
    worst = [element.flat_index for element in errors._summary.worst]
    for flat in (*worst[:2], *errors._summary.suspects, *worst[2:]):
        yield tuple(map(int, np.unravel_index(flat, errors._problem.output_shape)))


def shorten(shrinker: Shrinker, axis: int) -> None:
    """Keep the shortest beginning of the axis."""
    whole = shrinker.smallest
    least(whole.shape[axis], lambda n: _keep(shrinker, whole, axis, slice(n)))


def thin(shrinker: Shrinker, axis: int) -> None:
    """Take runs out of the axis."""

    def remove(run: slice) -> bool:
        rest = np.delete(np.arange(shrinker.smallest.shape[axis]), run)
        return bool(rest.size) and _keep(shrinker, shrinker.smallest, axis, rest)

    remove_runs(lambda: shrinker.smallest.shape[axis], remove)


def squeeze(shrinker: Shrinker, axis: int) -> None:
    """Take out positions that hold only filler, and move the others to the front."""
    whole = shrinker.smallest
    order = by_importance(whole, axis)
    least(len(order), lambda n: _keep(shrinker, whole, axis, np.sort(order[:n])))
    packed = shrinker.smallest.take(axis, by_importance(shrinker.smallest, axis))
    shrinker.consider(packed, f"moved what matters to the front of {whole.shown(axis)[0]}")


def drop_odd_tiles(shrinker: Shrinker, axis: int) -> None:
    """Cut tiles such as 96 or 320 off the front, which runs of a power of two never match."""
    powers = range(3, shrinker.smallest.shape[axis].bit_length())
    for tile in sorted((odd << power for odd in (3, 5) for power in powers), reverse=True):
        if tile < shrinker.smallest.shape[axis]:
            _keep(shrinker, shrinker.smallest, axis, slice(tile, None))


def flatten(shrinker: Shrinker) -> None:
    """Lay several axes end to end, which frees the length from being their product."""
    for axes in (shrinker.smallest.reduced, shrinker.smallest.independent):
        if (flat := shrinker.smallest.merge(axes)) is None:
            continue
        axis = max(axes, key=flat.shape.__getitem__)
        # Flattening alone makes nothing smaller, so it goes with a cut.
        order = by_importance(flat, axis)
        for selection in (np.sort(order[:-1]), slice(1, None)):
            if shrinker.consider(flat.take(axis, selection), f"laid axes {axes} end to end"):
                break


def by_importance(candidate: Candidate, axis: int) -> np.ndarray:
    """The positions along the axis: those where some input stands out, and then the rest."""
    matters = np.zeros(candidate.shape[axis], bool)
    for name, given in candidate.inputs.items():
        tensor = candidate.unfolded(name, given)
        if (own := candidate.own_axis(name, tensor, axis)) is not None:
            others = tuple(other for other in range(tensor.ndim) if other != own)
            matters |= (standing_out(tensor) & tensor.astype(bool)).any(others)
    return np.argsort(~matters, kind="stable")


def _keep(shrinker: Shrinker, whole: Candidate, axis: int, selection: Selection) -> bool:
    return shrinker.consider(whole.take(axis, selection), f"cut {whole.shown(axis)[0]}")
