"""Split the final error among the parts whose own errors make it up.

The reference, with every part's own error added where it arose, gives the model's output. A
part's share is how far its error moves the output along the final error.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

_ADDS_UP = 0.15  # how far the sum of the derivatives may be from what they are to explain
_MOST_MENDED = 3
_WORTH_MENDING = 0.04  # a share


@dataclass(frozen=True)
class Shares:
    error: float | None = None  # the output's, relative to the reference's norm
    by_name: dict[str, float] = field(default_factory=dict)
    remaining: dict[str, float] = field(default_factory=dict)  # without this and those before it
    notes: tuple[str, ...] = ()


def split(
    error: float,
    own: Mapping[str, float],
    derivatives: Callable[[Collection[str]], Mapping[str, float]],
    outcome: Callable[[Collection[str]], tuple[float, float]],
    noise: float,
) -> Shares:
    """`own` has each part's relative error, in the order of the run.

    Both functions take the parts whose errors are added. `derivatives` gives their shares as a backward
    pass estimates them. `outcome` gives the share that they have together, and the final error.
    `noise` is the error that the reference's own rounding may cause.
    """
    shares = dict.fromkeys(own, 0.0)
    if not math.isfinite(error):
        first = next((name for name, size in own.items() if not math.isfinite(size)), None)
        return Shares(error, shares | ({} if first is None else {first: 1.0}))
    active = [name for name, size in own.items() if size]
    if not error or not active:
        return Shares(error, shares)
    if error <= noise:
        note = "The error is too small to split. That takes a reference in a wider type."
        return Shares(error, shares, notes=(note,))
    left, notes = 1.0, []
    for mended in range(_MOST_MENDED + 1):
        estimates = {n: s if math.isfinite(s) else 0.0 for n, s in derivatives(active).items()}
        shares |= estimates
        if abs(sum(estimates.values()) - left) <= _ADDS_UP:
            break
        if mended == _MOST_MENDED or len(active) == 1:
            notes.append(
                f"The shares add up to {sum(shares.values()):.0%}, so they are rough: the model is "
                "far from linear here, or a step of it has no gradient."
            )
            break
        # An error too large for a slope to follow is measured, by running without it.
        active.remove(top := max(active, key=lambda name: (abs(estimates[name]), own[name])))
        rest = outcome(active)[0]
        shares[top], left = left - rest, rest
    remaining: dict[str, float] = {}
    for name in sorted(own, key=lambda name: -shares[name])[:_MOST_MENDED]:
        if shares[name] >= _WORTH_MENDING:
            after = outcome([other for other in own if other not in (name, *remaining)])[1]
            # Where errors cancel, mending one of them does not help.
            if after <= (1 - _WORTH_MENDING / 2) * min(remaining.values(), default=error):
                remaining[name] = after
    return Shares(error, shares, remaining, tuple(notes))
