"""The passes, which suggest smaller tensors and plainer values."""

from collections.abc import Callable, Iterator

import numpy as np

from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import format_of
from numtoolkit._floats.rounding import encode, round_to
from numtoolkit._shrinking.candidate import Candidate, Positions, bits_of, standing_out, widened
from numtoolkit._shrinking.shrinker import Shrinker

_ROWS_TRIED = 8
_PIECES = 16  # if none of this many pieces can go, finer ones are not worth their calls
_FEW = 8  # distinct values, which are then worth simplifying one by one


def run_all(shrinker: Shrinker) -> None:
    """Try the cheap cuts first, and go round again until nothing helps."""
    factors = (*shrinker.smallest.independent, *shrinker.smallest.mixed)
    names, before = shrinker.smallest.simplifiable, None
    isolate_row(shrinker)
    while shrinker.best is not before:
        before = shrinker.best
        for factor in factors:
            shorten(shrinker, factor)
            thin(shrinker, factor)
        for name in names:
            _fill(shrinker, name, 0.0)
        for name in names:
            _level(shrinker, name)
        _flatten(shrinker)
        for factor in factors:
            _squeeze(shrinker, factor)
            _drop_odd_tiles(shrinker, factor)
        for name in names:
            _simplify_each(shrinker, name)


def isolate_row(shrinker: Shrinker) -> None:
    """Keep one of the rows that are known to be wrong."""
    whole = shrinker.smallest
    tried: list[dict[int, range]] = []
    errors = shrinker.best.check._outputs[whole.output].comparison
    axes = whole.axes.outputs[whole.output]
    worst = [one.flat_index for one in errors._summary.worst]
    for flat in (*worst[:2], *errors._summary.suspects, *worst[2:]):
        index = tuple(map(int, np.unravel_index(flat, errors.shape)))
        along = {f: at for part in map(whole.factored, axes, index) for f, at in part.items()}
        row = {f: range(along[f], along[f] + 1) for f in whole.independent}
        if row and row not in tried and len(tried) < _ROWS_TRIED:
            tried.append(row)
            source = zip(axes, whole.source_of(axes, index), strict=True)
            shown = ", ".join(str(at) if row.keys() >= set(axis) else ":" for axis, at in source)
            if shrinker.consider(whole.take(row), f"kept only what [{shown}] needs"):
                return


def shorten(shrinker: Shrinker, factor: int) -> None:
    """Keep the shortest beginning."""
    whole = shrinker.smallest
    _least(whole.lengths[factor], lambda n: _keep(shrinker, whole, factor, range(n)))


def thin(shrinker: Shrinker, factor: int) -> None:
    """Take runs out."""

    def remove(run: slice) -> bool:
        rest = np.delete(np.arange(shrinker.smallest.lengths[factor]), run)
        return bool(rest.size) and _keep(shrinker, shrinker.smallest, factor, rest)

    _remove_runs(lambda: shrinker.smallest.lengths[factor], remove)


def _squeeze(shrinker: Shrinker, factor: int) -> None:
    """Take out positions that hold only filler, and move the others to the front."""
    whole = shrinker.smallest
    order = by_importance(whole, factor)
    _least(len(order), lambda n: _keep(shrinker, whole, factor, np.sort(order[:n])))
    packed = shrinker.smallest.take({factor: by_importance(shrinker.smallest, factor)})
    name, _ = whole.axes.shown(factor, whole.lengths)
    shrinker.consider(packed, f"moved what matters to the front of {name}")


def _drop_odd_tiles(shrinker: Shrinker, factor: int) -> None:
    """Cut tiles such as 96 or 320 off the front, which runs of a power of two never match."""
    powers = range(3, shrinker.smallest.lengths[factor].bit_length())
    for tile in sorted((odd << power for odd in (3, 5) for power in powers), reverse=True):
        if tile < (length := shrinker.smallest.lengths[factor]):
            _keep(shrinker, shrinker.smallest, factor, range(tile, length))


def _flatten(shrinker: Shrinker) -> None:
    """Lay several axes end to end, which frees the length from being their product."""
    for factors in (shrinker.smallest.mixed, shrinker.smallest.independent):
        if (flat := shrinker.smallest.merge(factors)) is not None:
            # Flattening alone makes nothing smaller, so it goes with a cut.
            order = by_importance(flat, factor := flat.merged[-1])
            for rest in (np.sort(order[:-1]), range(1, len(order))):
                if shrinker.consider(flat.take({factor: rest}), "laid several axes end to end"):
                    break


def by_importance(candidate: Candidate, factor: int) -> np.ndarray:
    """Return the positions along a factor: those where some input stands out, then the rest."""
    matters = np.zeros(candidate.lengths[factor], bool)
    for factors, tensor in map(candidate.unfolded, candidate.inputs):
        if factor in factors:
            others = tuple(axis for axis in range(tensor.ndim) if axis != factors.index(factor))
            matters |= (standing_out(tensor) & tensor.astype(bool)).any(others)
    return np.argsort(~matters, kind="stable")


def _keep(shrinker: Shrinker, whole: Candidate, factor: int, positions: Positions) -> bool:
    name, _ = whole.axes.shown(factor, whole.lengths)
    return shrinker.consider(whole.take({factor: positions}), f"cut {name}")


def _level(shrinker: Shrinker, name: str) -> None:
    """Where zero changes the answer, as in a product or a minimum, fill with something else."""
    values = widened(shrinker.smallest.inputs[name])
    finite = values[np.isfinite(values)]
    for filler in (1.0, np.floor(finite.min(initial=0)), np.ceil(finite.max(initial=0))):
        if len(_distinct(shrinker, name)) > _FEW:
            _fill(shrinker, name, float(filler))


def _set(shrinker: Shrinker, name: str, places: Array, values: Array, description: str) -> bool:
    """Offer the input with the nearest that it holds to these values, at some flat places."""
    tensor = shrinker.smallest.inputs[name].copy()
    fmt = format_of(tensor.dtype)
    tensor.reshape(-1)[places] = encode(round_to(np.asarray(values), fmt), fmt)
    return shrinker.consider(shrinker.smallest.with_input(name, tensor), description)


def _fill(shrinker: Shrinker, name: str, filler: float) -> None:
    start = widened(shrinker.smallest.inputs[name])
    left = np.flatnonzero((start != 0) & (start != filler))

    def remove(run: slice) -> bool:
        nonlocal left
        if is_set := _set(shrinker, name, left[run], filler, f"set values of {name} to {filler:g}"):
            left = np.delete(left, run)
        return is_set

    _remove_runs(lambda: len(left), remove)


def _simplify_each(shrinker: Shrinker, name: str) -> None:
    """Bring values near 1 and to few bits: all together, and then each if they are few."""
    _simplify(shrinker, name, slice(None))
    distinct = _distinct(shrinker, name)
    for pattern in distinct if 1 < len(distinct) <= _FEW else ():
        _simplify(shrinker, name, bits_of(shrinker.smallest.inputs[name]).ravel() == pattern)


def _simplify(shrinker: Shrinker, name: str, places: Array) -> None:
    def offer(values: np.ndarray) -> bool:
        return _set(shrinker, name, places, values, f"simplified the values of {name}")

    def current() -> np.ndarray:
        return widened(shrinker.smallest.inputs[name].ravel()[places])

    for change in _CHANGES:
        offer(change(current()))
    values = current()
    precision = format_of(shrinker.smallest.inputs[name].dtype).precision
    _least(precision, lambda bits: any(map(offer, _shortened(values, bits))))


def _near_one(values: np.ndarray) -> np.ndarray:
    largest = abs(values[np.isfinite(values)]).max(initial=0)
    with np.errstate(under="ignore"):
        return np.ldexp(values, 1 - np.frexp(largest)[1])


def _up_from_one(values: np.ndarray) -> np.ndarray:
    """Return them with their differences kept, for a fault that needs values close together."""
    with np.errstate(all="ignore"):
        return np.where(values == 0, 0, values - values.min(where=values != 0, initial=np.inf) + 1)


_CHANGES = (lambda values: 1.0 * (values != 0), np.sign, np.abs, _near_one, _up_from_one)


def _shortened(values: np.ndarray, bits: int) -> Iterator[np.ndarray]:
    """Yield the values with so many significant bits: rounded down in size, and then up."""
    fraction, exponent = np.frexp(values)
    for to_integer in (np.floor, np.ceil):
        with np.errstate(all="ignore"):
            sizes = np.ldexp(to_integer(np.ldexp(abs(fraction), bits)), exponent - bits)
        yield np.copysign(sizes, values)


def _distinct(shrinker: Shrinker, name: str) -> np.ndarray:
    tensor = shrinker.smallest.inputs[name]
    return np.unique(bits_of(tensor)[tensor.astype(bool)])


def _remove_runs(count: Callable[[], int], remove: Callable[[slice], bool]) -> None:
    """Offer ever smaller runs of `count()` things for removal.

    Runs are aligned powers of two, so what follows a removed run keeps its lane and its place in
    a tile.
    """
    size = 1 << max(count() - 1, 0).bit_length()
    while size:
        start, before = 0, count()
        while start < count():
            if not remove(slice(start, start + size)):
                start += size
        if count() == before and before >= _PIECES * size:
            return
        size //= 2


def _least(upper: int, works: Callable[[int], bool]) -> None:
    """Look for the least number that works, given that `upper` does.

    Kernels fail just past a tile's end and pass again at the next, so halving from the top would
    stall at a late tile. Go up through 1, 2, 3, 5, 9, 17... first, and halve only the last gap.
    """
    lower = 0  # does not work
    for number in (1, *((1 << power) + 1 for power in range(upper.bit_length()))):
        if number >= upper:
            break
        if works(number):
            upper = number
            break
        lower = number
    if upper - 1 <= lower or not works(upper - 1):
        return
    upper -= 1
    while upper - lower > 1:
        middle = (lower + upper) // 2
        lower, upper = (lower, middle) if works(middle) else (middle, upper)
