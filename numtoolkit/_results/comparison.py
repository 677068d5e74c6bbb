"""How far one tensor is from another, in ULPs."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from numtoolkit._engine.passes import collect
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.summary import Summary
from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import hex_bits
from numtoolkit._results import Explorable
from numtoolkit._wording import Figure, amount, as_json, counted, share


@dataclass(frozen=True)
class WorstElement:
    index: tuple[int, ...]
    ulps: float
    actual: float | int
    reference: float | int
    actual_bits: str
    reference_bits: str  # of the reference, correctly rounded to the output's type


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Explorable):
    """How far a tensor is from its reference, in ULPs of its own type.

    Means and absolute or relative maxima leave out the elements whose error is infinite.
    """

    shape: tuple[int, ...]
    dtype: str
    max_ulp: float
    mean_ulp: float
    bias: float  # the mean signed error, in ULPs
    histogram: dict[str, int]  # of the errors' sizes; each bin includes its upper end
    correctly_rounded: float  # a share of the elements judged
    max_absolute_error: float
    max_relative_error: float
    nan_mismatches: int
    infinity_mismatches: int
    signed_zero_mismatches: int
    flushed: int  # zero where a subnormal belongs
    unjudged: int  # with no right answer, such as a float outside an integer's range
    _problem: Problem = field(kw_only=True)
    _summary: Summary = field(kw_only=True)

    @property
    def size(self) -> int:
        return self._summary.size

    @cached_property
    @np.errstate(all="ignore")
    def worst(self) -> tuple[WorstElement, ...]:
        """Up to ten elements, none of them exact."""
        store = self._problem.store
        return tuple(
            WorstElement(
                index_in(self.shape, element.flat_index),
                element.ulps,
                plain_number(element.actual, store.format),
                plain_number(element.reference, store.format),
                hex_bits(element.actual, store.format),
                hex_bits(store.round(np.asarray(element.reference)), store.format),
            )
            for element in self._summary.worst
        )

    @property
    def worst_index(self) -> tuple[int, ...] | None:
        """The first element with the largest error; None for an empty tensor."""
        place = worst[0].flat_index if (worst := self._summary.worst) else 0
        return index_in(self.shape, place) if self.size else None

    @cached_property
    def ulps(self) -> np.ndarray:
        """The signed error of every element, in float64. Computed when first asked for."""
        return collect(self._problem, lambda judged: judged.ulps, np.float64).reshape(self.shape)

    def to_dict(self) -> dict[str, Any]:
        more = {"size": self.size, "worst_index": self.worst_index, "worst": self.worst}
        return as_json(self, more)

    def _title(self) -> str:
        return f"{counted(self.size, 'element')} of {self.dtype}, shape {self.shape}"

    def _figures(self) -> dict[str, Figure]:
        """Return the figures worth a line, by label."""
        if not self.size:
            return {}
        where = f"at {self.worst_index}" if self.worst and self.shape else ""
        facts = {
            "max error": Figure(f"{amount(self.max_ulp)} ULP", where),
            "mean error": Figure(f"{amount(self.mean_ulp)} ULP", f"bias {self.bias:+.3g}", ", "),
            "correctly rounded": Figure(share(self.correctly_rounded)),
            "max absolute error": Figure(f"{self.max_absolute_error:.3g}"),
            "max relative error": Figure(f"{self.max_relative_error:.3g}"),
        }
        counts = {
            "NaN mismatches": self.nan_mismatches,
            "infinity mismatches": self.infinity_mismatches,
            "zeros of the other sign": self.signed_zero_mismatches,
            "flushed to zero": self.flushed,
            "not judged": self.unjudged,
        }
        return facts | {label: Figure(f"{count:,}") for label, count in counts.items() if count}

    def __repr__(self) -> str:
        lines = [self._title(), *(f"  {name:<24}{one}" for name, one in self._figures().items())]
        lines += [
            f"  {e.index}: {e.actual!r} ({e.actual_bits}) for {e.reference!r} "
            f"({e.reference_bits}), {e.ulps:+.3g} ULP"
            for e in self.worst[:3]
        ]
        return "\n".join(lines)


def index_in(shape: tuple[int, ...], flat_index: int) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(flat_index, shape))


def plain_number(value: Any, fmt: Format) -> float | int:
    """Return an int where the format and the value are integers, and else a float."""
    is_integer = fmt.is_integer and math.isfinite(value) and value == int(value)
    return int(value) if is_integer else float(value)
