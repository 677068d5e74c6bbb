"""Fit the one number of a family of hypotheses to an output."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import numpy as np

from numtoolkit._hypotheses.hypothesis import Family, Hypothesis
from numtoolkit._hypotheses.sample import FAR, Sample

_MOST_STEPS = 8
_LEAST_GAIN = 0.2  # the share of the squared error that a first step must promise to remove
_NEAR = 0.15  # of the way from the right value, within which a usual mistake is worth a try
_BITS_A_DIGIT = 3.3
_BITS_OF_AN_EXPONENT = 4


def fitted(
    sample: Sample,
    make: Callable[[float], Hypothesis],
    start: float,
    usual: Collection[float],
    prior: float,
    tries_all: bool = False,
) -> Family:
    """Return the usual mistakes near the best number, and that number to more and more digits.

    `make(start)` changes nothing.
    """

    def residuals(value: float) -> np.ndarray:
        found = sample.emulate(make(value).applied_to(smooth))
        return sample.residuals(smooth.store.confine(found)).ravel()

    def priced(value: float, digits: int = 0) -> Hypothesis:
        bits = _BITS_OF_AN_EXPONENT + _BITS_A_DIGIT * digits if digits else 0
        return replace(make(value), prior=prior, fitted=bits)

    def members() -> Iterator[Hypothesis]:
        best = _least_squares(residuals, start)
        # A gross mistake can be out of a fit's reach, or make NaN of everything on the way.
        for value in (value for value in usual if value != start):
            is_near = best is not None and abs(value - best) <= _NEAR * abs(value - start)
            if tries_all or is_near or (value in (0, 1, -start) and start not in (0, 1)):
                yield priced(value)
        if best:
            rounded = {1 / float(f"{1 / best:.{n}g}"): n for n in (4, 3, 2, 1)}
            rounded |= {float(f"{best:.{n}g}"): n for n in (17, 9, 6, 5, 4, 3, 2, 1)}
            yield from (priced(value, n) for value, n in rounded.items() if value != start)

    smooth = sample.problem.but(rows=None, is_bounded=False)  # whose emulation rounds nothing
    return Family(prior, members)


def _least_squares(residuals: Callable[[float], np.ndarray], start: float) -> float | None:
    """Return the best number by Gauss and Newton's method, or None if none does much good."""
    value, here = start, residuals(start)
    first = _loss(here)
    for iteration in range(_MOST_STEPS):
        nudge = 1e-4 * (abs(value) or 1)
        nudged = residuals(value + nudge)
        usable = (abs(here) < FAR) & (abs(nudged) < FAR)
        derivative, errors = (nudged - here)[usable] / nudge, here[usable]
        along, length = derivative @ errors, derivative @ derivative
        if not length or (not iteration and along**2 < _LEAST_GAIN * length * (errors @ errors)):
            return None
        if along**2 < 0.01 * length:  # a step would gain far less than one deviation
            break
        step = float(-along / length)
        for _ in range(4):
            if _loss(there := residuals(value + step)) < _loss(here):
                value, here = value + step, there
                break
            step /= 2
        else:
            break
    return value if _loss(here) < (first[0], first[1] / 2) else None


def _loss(errors: np.ndarray) -> tuple[int, float]:
    """Return how many elements are not even near, and then the squared error of the rest."""
    is_far = abs(errors) >= FAR
    return int(is_far.sum()), float(np.sum(errors[~is_far] ** 2))
