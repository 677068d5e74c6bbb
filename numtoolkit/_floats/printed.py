"""Values read from text whose digits do not pin down their bits."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numtoolkit._floats.arrays import Array


@dataclass(frozen=True)
class Uncertainty:
    """The true value lies within `absolute + relative * |shown|` of the one shown."""

    absolute: float = 0.0
    relative: float = 0.0

    def around(self, shown: Array) -> Array:
        return self.absolute + self.relative * abs(shown)


class PrintedArray(np.ndarray):
    """An array that remembers how coarsely it was printed, through views, copies and casts."""

    uncertainty: Uncertainty | None = None

    def __array_finalize__(self, source: Any) -> None:
        self.uncertainty = getattr(source, "uncertainty", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # Arithmetic makes new values, to which the printed digits say nothing.
        return array[()] if return_scalar else np.asarray(array)


def with_uncertainty(values: np.ndarray, uncertainty: Uncertainty) -> PrintedArray:
    printed = values.view(PrintedArray)
    printed.uncertainty = uncertainty
    return printed
