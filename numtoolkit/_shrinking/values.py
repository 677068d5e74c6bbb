"""Passes that make the values plainer, at a fixed shape."""

from collections.abc import Callable, Iterator

import numpy as np

from numtoolkit._floats.formats import format_of
from numtoolkit._floats.rounding import encode, round_to
from numtoolkit._shrinking.candidate import bits_of, widened
from numtoolkit._shrinking.halving import least, remove_runs
from numtoolkit._shrinking.shrinker import Shrinker

_FEW = 8  # distinct values, which are then worth simplifying one by one


def zero(shrinker: Shrinker, name: str) -> None:
    _fill(shrinker, name, 0.0)


def level(shrinker: Shrinker, name: str) -> None:
    """Where zero changes the answer, as in a product or a minimum, fill with something else."""
    values = widened(shrinker.smallest.inputs[name])
    finite = values[np.isfinite(values)]
    for filler in (1.0, np.floor(finite.min(initial=0)), np.ceil(finite.max(initial=0))):
        if len(_distinct(shrinker, name)) > _FEW:
            _fill(shrinker, name, float(filler))


def _fill(shrinker: Shrinker, name: str, filler: float) -> None:
    value = _stored(np.asarray(filler), shrinker.smallest.inputs[name])
    start = widened(shrinker.smallest.inputs[name])
    left = np.flatnonzero((start != 0) & (start != filler))

    def remove(run: slice) -> bool:
        nonlocal left
        tensor = shrinker.smallest.inputs[name].copy()
        tensor.flat[left[run]] = value
        description = f"set values of {name} to {filler:g}"
        if accepted := shrinker.consider(shrinker.smallest.with_input(name, tensor), description):
            left = np.delete(left, run)
        return accepted

    remove_runs(lambda: len(left), remove)


def simplify(shrinker: Shrinker, name: str) -> None:
    """Bring values near 1 and to few bits: all together, and then each if they are few."""
    everywhere = np.ones(shrinker.smallest.inputs[name].shape, bool)
    _simplify(shrinker, name, everywhere)
    distinct = _distinct(shrinker, name)
    for pattern in distinct if 1 < len(distinct) <= _FEW else ():
        _simplify(shrinker, name, bits_of(shrinker.smallest.inputs[name]) == pattern)


def _simplify(shrinker: Shrinker, name: str, where: np.ndarray) -> None:
    def offer(values: np.ndarray) -> bool:
        tensor = shrinker.smallest.inputs[name].copy()
        tensor[where] = _stored(values, tensor)
        candidate = shrinker.smallest.with_input(name, tensor)
        return shrinker.consider(candidate, f"simplified the values of {name}")

    def current() -> np.ndarray:
        return widened(shrinker.smallest.inputs[name][where])

    for change in _CHANGES:
        offer(change(current()))
    values = current()
    precision = format_of(shrinker.smallest.inputs[name].dtype).precision
    least(precision, lambda bits: any(map(offer, _shortened(values, bits))))


def _near_one(values: np.ndarray) -> np.ndarray:
    largest = abs(values[np.isfinite(values)]).max(initial=0)
    with np.errstate(under="ignore"):
        return np.ldexp(values, 1 - np.frexp(largest)[1])


def _up_from_one(values: np.ndarray) -> np.ndarray:
    """With their differences kept, for a fault that needs values close together."""
    with np.errstate(all="ignore"):
        return np.where(values == 0, 0, values - values.min(where=values != 0, initial=np.inf) + 1)


_CHANGES: tuple[Callable[[np.ndarray], np.ndarray], ...] = (
    lambda values: (values != 0).astype(np.float64),
    np.sign,
    np.abs,
    _near_one,
    _up_from_one,
)


def _shortened(values: np.ndarray, bits: int) -> Iterator[np.ndarray]:
    """The values with so many significant bits: rounded down in size, and then up."""
    fraction, exponent = np.frexp(values)
    for to_whole in (np.floor, np.ceil):
        with np.errstate(all="ignore"):
            sizes = np.ldexp(to_whole(np.ldexp(abs(fraction), bits)), exponent - bits)
        yield np.copysign(sizes, values)


def _distinct(shrinker: Shrinker, name: str) -> np.ndarray:
    tensor = shrinker.smallest.inputs[name]
    return np.unique(bits_of(tensor)[tensor.astype(bool)])


def _stored(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    fmt = format_of(like.dtype)
    return np.asarray(encode(round_to(values, fmt), fmt))
