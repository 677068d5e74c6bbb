"""Fit the one number of a family of changes to an output."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from numtoolkit._hypotheses.programs.change import Change, Fit
from numtoolkit._hypotheses.programs.sampled_output import FAR, SampledOutput

_MOST_STEPS = 8
_LEAST_GAIN = 0.2  # the share of the squared error that a first step must promise to remove
_NEAR = 0.15  # of the way from the right value, within which a usual mistake is worth a try
_NATS_A_DIGIT = 1.2


def fitted(fit: Fit, sampled: SampledOutput) -> Iterator[Change]:
    """The usual mistakes near the best number, and then that number, to more and more digits."""

    def residuals(value: float) -> np.ndarray:
        return sampled.part.residuals(sampled.predict(fit.make(value).applied_to(sampled.root)))

    best = _least_squares(residuals, fit.start, sampled.part.unchanged)
    # A gross mistake can be out of a fit's reach, or make NaN of everything on the way.
    for value in (value for value in fit.usual if value != fit.start):
        is_near = best is not None and abs(value - best) <= _NEAR * abs(value - fit.start)
        if is_near or (value in (0, 1, -fit.start) and fit.start not in (0, 1)):
            yield replace(fit.make(value), rarity=fit.rarity)
    if best is not None:
        rounded = {float(f"{best:.{digits}g}"): digits for digits in (17, 8, 6, 5, 4, 3, 2, 1)}
        for value, digits in rounded.items():
            if value != fit.start:
                yield replace(fit.make(value), rarity=fit.rarity + 1 + _NATS_A_DIGIT * digits)


def _least_squares(
    residuals: Callable[[float], np.ndarray], start: float, here: np.ndarray
) -> float | None:
    """By Gauss and Newton's method, with steps halved while they do not help."""
    value, first = start, _loss(here)
    for turn in range(_MOST_STEPS):
        nudge = 1e-4 * (abs(value) or 1)
        nudged = residuals(value + nudge)
        usable = (abs(here) < FAR) & (abs(nudged) < FAR)
        derivative, errors = (nudged - here)[usable] / nudge, here[usable]
        along, length = derivative @ errors, derivative @ derivative
        if not length or (not turn and along**2 < _LEAST_GAIN * length * (errors @ errors)):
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
    """How many elements are not even near, and then the squared error of the rest."""
    is_far = abs(errors) >= FAR
    return int(is_far.sum()), float(np.sum(errors[~is_far] ** 2))
