"""What one pass keeps of a tensor's errors: small, and the same whichever way it was tiled."""

import math
from dataclasses import dataclass, field, fields

import numpy as np

from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.formats import Format

# The histogram's bins of |ULP error| end at these, inclusive. Two more follow: larger, infinite.
HISTOGRAM_EDGES = (0.5, 1.0, 2.0, 4.0, 16.0, 256.0, 65536.0)
WORST_KEPT = 10
SUSPECTS_KEPT = 64


@dataclass(frozen=True)
class Element:
    flat_index: int  # into the output, row-major
    actual: np.generic  # in the carrier, like the reference
    reference: np.generic
    ulps: float


@dataclass(frozen=True)
class Summary:
    size: int = 0
    unjudged: int = 0
    outside: int = 0
    correctly_rounded: int = 0
    nan_mismatches: int = 0
    infinity_mismatches: int = 0
    signed_zero_mismatches: int = 0
    flushed: int = 0
    # Sums and maxima leave out the elements whose error is infinite.
    absolute_ulp_sum: float = 0.0
    signed_ulp_sum: float = 0.0
    max_absolute_error: float = 0.0
    max_relative_error: float = 0.0
    error_norm: float = 0.0
    reference_norm: float = 0.0
    histogram: tuple[int, ...] = field(default=(0,) * (len(HISTOGRAM_EDGES) + 2))
    worst: tuple[Element, ...] = ()  # by |ULP error|, then by index
    suspects: tuple[int, ...] = ()  # flat indices of some elements outside the budget, far apart

    def __add__(self, other: "Summary") -> "Summary":
        merged = {f.name: getattr(self, f.name) + getattr(other, f.name) for f in fields(self)}
        for name in ("max_absolute_error", "max_relative_error"):
            merged[name] = max(getattr(self, name), getattr(other, name))
        for name in ("error_norm", "reference_norm"):
            merged[name] = math.hypot(getattr(self, name), getattr(other, name))
        merged["histogram"] = tuple(map(sum, zip(self.histogram, other.histogram, strict=True)))
        ranked = sorted(merged["worst"], key=lambda e: (-abs(e.ulps), e.flat_index))
        merged["worst"] = tuple(ranked[:WORST_KEPT])
        merged["suspects"] = tuple(sorted(merged["suspects"], key=_scatter)[:SUSPECTS_KEPT])
        return Summary(**merged)


def _scatter(index: int) -> int:
    """A fixed shuffle, so that the suspects kept come from all over the tensor."""
    return (index + 1) * 0x9E3779B97F4A7C15 % (1 << 64)


def _norm(values: np.ndarray) -> float:
    largest = np.abs(values).max(initial=0)
    return float(largest * np.sqrt(np.square(values / largest).sum())) if largest else 0.0


def summarise(judged: Judged, fmt: Format) -> Summary:
    """Summarise one NumPy tile. Indices are flat within the tile."""
    actual, reference, ulps = (np.ravel(a) for a in (judged.actual, judged.reference, judged.ulps))
    size = np.abs(ulps)
    unjudged = 0 if judged.unjudged is None else np.count_nonzero(judged.unjudged)
    above = [np.count_nonzero(size > edge) for edge in HISTOGRAM_EDGES]
    above = [size.size - unjudged, *above, np.count_nonzero(size == np.inf), 0]

    cut = np.partition(size, -WORST_KEPT)[-WORST_KEPT] if size.size > WORST_KEPT else 0
    ranked = [*np.flatnonzero(size > cut), *np.flatnonzero(size == cut)[:WORST_KEPT]]
    worst = [Element(int(i), actual[i], reference[i], float(ulps[i])) for i in ranked if size[i]]
    outside = np.flatnonzero(judged.outside)

    broken = size == np.inf
    is_nan = broken & (np.isnan(actual) | np.isnan(reference))
    is_infinite = broken & ~is_nan & (np.isinf(actual) | np.isinf(reference))
    zero = (actual == 0) & (not fmt.is_integer)
    right = np.ravel(judged.correctly_rounded)
    other_sign = (np.signbit(actual) != np.signbit(reference)) & fmt.has_negative_zero
    finite = np.isfinite(actual) & np.isfinite(reference)
    error, reference = np.abs(actual - reference)[finite], reference[finite]
    return Summary(
        size=size.size,
        unjudged=int(unjudged),
        outside=outside.size,
        correctly_rounded=int(np.count_nonzero(right)),
        nan_mismatches=int(np.count_nonzero(is_nan)),
        infinity_mismatches=int(np.count_nonzero(is_infinite)),
        signed_zero_mismatches=int(np.count_nonzero(zero & right & other_sign)),
        flushed=int(
            np.count_nonzero((zero & ~right)[finite] & (abs(reference) < fmt.smallest_normal))
        ),
        absolute_ulp_sum=float(size[~broken].sum()),
        signed_ulp_sum=float(ulps[~broken].sum()),
        max_absolute_error=float(error.max(initial=0)),
        max_relative_error=float((error / abs(reference)).max(initial=0, where=reference != 0)),
        error_norm=_norm(error),
        reference_norm=_norm(reference),
        histogram=tuple(int(count) for count in -np.diff(above)),
        worst=tuple(worst),
        suspects=tuple(outside[:: max(1, outside.size // 32)].tolist()),
    )
