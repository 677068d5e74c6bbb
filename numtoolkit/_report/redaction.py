"""A result without its tensors' values.

Where an output is 0, its error in ULPs is the reference's significand. So large errors become
ranges, from one power of two to the next.
"""

from dataclasses import replace

import numpy as np

from numtoolkit._floats.arrays import Array, namespace
from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import binade
from numtoolkit._results.comparison import Comparison
from numtoolkit._results.investigation import Investigation

_EXACT_BELOW = 16  # ULPs


class Range(float):
    """As a number it is the end that is further from zero."""

    def __format__(self, spec: str) -> str:
        return f"{float(self) / 2:{spec}} to {float(self):{spec.lstrip('+')}}"


def coarsened(ulps: Array, fmt: Format) -> Array:
    """Each large error, rounded away from zero to a power of two."""
    exact_below = 2 if fmt.is_integer else min(_EXACT_BELOW, 2 ** (fmt.precision - 2))
    with np.errstate(all="ignore"):
        return namespace(ulps).where(abs(ulps) < exact_below, ulps, _next_power(ulps))


def _next_power(values: Array) -> Array:
    xp = namespace(values)
    return xp.copysign(xp.fmin(2 * binade(values), abs(values) * 2), values)


def _as_range(ulps: float, fmt: Format) -> float:
    end = float(coarsened(np.asarray(ulps, float), fmt))
    return ulps if end == ulps else Range(end)


def comparison_without_values(errors: Comparison) -> Comparison:
    fmt, summary = errors._problem.store.format, errors._summary
    worst = tuple(replace(element, ulps=_as_range(element.ulps, fmt)) for element in summary.worst)
    figures = {"max_ulp": _as_range(errors.max_ulp, fmt)}
    if any(isinstance(element.ulps, Range) for element in worst):  # one error may be the whole mean
        means = {"mean_ulp": errors.mean_ulp, "bias": errors.bias}
        figures |= {n: Range(_next_power(np.asarray(v))) for n, v in means.items() if v}
    return replace(errors, **figures, _summary=replace(summary, worst=worst))  # type: ignore[arg-type]


def finding_without_values(finding: Investigation) -> Investigation:
    fmt = finding.comparison._problem.store.format
    finding = replace(finding, **finding._without_values)
    review, after_fix = finding.expected, finding.max_ulp_after_fix
    outputs = {
        name: replace(one, comparison=comparison_without_values(one.comparison))
        for name, one in finding._check._outputs.items()
    }
    errors = comparison_without_values(finding.comparison)
    return replace(
        finding,
        expected=review and replace(review, max_ulp=_as_range(review.max_ulp, fmt)),
        max_ulp_after_fix=after_fix and _as_range(after_fix, fmt),
        _check=replace(finding._check, comparison=errors, _outputs=outputs),
    )
