"""The ways to measure an element's error.

Each gives NaN where exactly one side is NaN, and an infinity for any other non-finite mismatch.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from numtoolkit._engine.passes import replay
from numtoolkit._floats.arrays import Array, namespace, same_value
from numtoolkit._floats.rounding import spacing
from numtoolkit._measure.compare import compare_tensors
from numtoolkit._measure.elements import Elements, Verdicts
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation

_LARGEST = np.finfo(np.float64).max
_JUST_OVER = np.nextafter(1.0, 2.0)


@dataclass(frozen=True)
class Measure:
    label: str
    of: Callable[[Verdicts], np.ndarray]
    is_signed: bool = False
    harmless: float | None = None  # the size up to which there is nothing to see


def _marked(values: Array, tile: Verdicts) -> Array:
    """Return `values`, with the marks of the elements where either side is not finite."""
    xp = namespace(values)
    finite = xp.isfinite(tile.actual) & xp.isfinite(tile.reference)
    values = xp.clip(values, -_LARGEST, _LARGEST).astype(np.float64, copy=False)
    if xp is np and finite.all():
        return values
    is_nan = (xp.isnan(tile.actual) | xp.isnan(tile.reference)) & (tile.ulps != 0)
    return xp.where(finite, values, xp.where(is_nan, np.nan, tile.ulps))


def _absolute(tile: Verdicts) -> Array:
    return abs(_marked(tile.actual - tile.reference, tile))


def _relative(tile: Verdicts) -> Array:
    # Against a reference of zero, the smallest step of the format stands in.
    scale = namespace(tile.reference).where(tile.reference == 0, _spacing(tile), tile.reference)
    return abs(_marked((tile.actual - tile.reference) / scale, tile))


def _spacing(tile: Verdicts) -> Array:
    return spacing(tile.reference, tile.store.format)


def budget_in_ulps(tile: Verdicts) -> Array:
    """Return the error allowed: the bound on the arithmetic, and the last rounding."""
    last_rounding = 0.5 if tile.store.rounding_mode.startswith("nearest") else 1.0
    return (tile.bound / _spacing(tile) + last_rounding).astype(np.float64, copy=False)


def _over_budget(tile: Verdicts) -> Array:
    # The verdict rounds both ends of the budget, so near 1 it overrules this ratio.
    xp, ratio = namespace(tile.ulps), abs(_marked(tile.ulps / budget_in_ulps(tile), tile))
    return xp.where(tile.outside, xp.maximum(ratio, _JUST_OVER), xp.fmin(ratio, 1))


def over_tolerance(rtol: float, atol: float) -> Measure:
    """Return what is above 1 where |actual - expected| > atol + rtol |expected|. NaNs are equal."""

    def of(tile: Verdicts) -> np.ndarray:
        actual, expected = tile.actual, tile.expected
        error = np.abs(actual - expected)
        ratio = np.fmin(error / (atol + rtol * np.abs(expected)), _LARGEST)
        ratio = np.where(np.isfinite(error), ratio, error)
        return np.where(same_value(actual, expected), 0.0, ratio).astype(np.float64, copy=False)

    return Measure("error ÷ tolerance", of, harmless=1.0)


ULPS = Measure("error (ULP)", lambda tile: _marked(tile.ulps, tile), True, 0.5)
MEASURES = {
    "ulps": ULPS,
    "absolute": Measure("absolute error", _absolute),
    "relative": Measure("relative error", _relative),
    "budget": Measure("error ÷ budget", _over_budget, harmless=1.0),
    "residual": Measure("left after replay (ULP)", ULPS.of, True, 0.5),
}


def telling(errors: Comparison) -> Measure:
    """Return the measure in which a fault shows best.

    A long graph's sums cancel, so even a correct kernel is many ULPs off wherever they give little.
    """
    problem = errors._problem
    may_cancel = not (problem.is_bounded or problem.store.format.is_integer)
    return MEASURES["budget"] if may_cancel else ULPS


def after_replay(finding: Investigation) -> Elements:
    """Return the output against that of the finding's model, which it must have."""
    assert finding._model is not None
    output = Elements(finding.comparison)
    modelled = replay(finding._model.on_host)
    actual = output.actual.reshape(finding.comparison.shape)
    same_bits = modelled.view(output.problem.store.format.dtype).reshape(actual.shape)
    return Elements(compare_tensors(actual, same_bits))
