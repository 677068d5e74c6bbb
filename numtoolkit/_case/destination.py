"""A strided output's buffer, before and after the kernel ran."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from numtoolkit._engine.tensors import as_tensor, native
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array, row_major_strides


@dataclass(frozen=True, init=False, eq=False)
class Destination:
    """The whole buffer that a kernel wrote a view of. Strides and offset count elements.

    A buffer of several axes is taken in row-major order. Strides default to a packed view's.
    """

    before: np.ndarray
    after: np.ndarray
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def __init__(
        self,
        before: Array,
        after: Array,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        offset: int = 0,
    ) -> None:
        try:
            shape = tuple(map(operator.index, shape))
            strides = row_major_strides(shape) if strides is None else strides
            view = shape, tuple(map(operator.index, strides)), operator.index(offset)
        except TypeError:
            raise InputError(
                f"A destination's shape {shape!r}, strides {strides!r} and offset {offset!r} must "
                "be whole numbers, counted in elements."
            ) from None
        buffers = native(as_tensor(before, "before")), native(as_tensor(after, "after"))
        for field, value in zip(fields(self), (*buffers, *view), strict=True):
            object.__setattr__(self, field.name, value)
        self._validate()

    def _validate(self) -> None:
        before, after = self.before, self.after
        if (before.shape, before.dtype) != (after.shape, after.dtype):
            raise InputError(
                f"The destination is {before.dtype} {before.shape} before, but {after.dtype} "
                f"{after.shape} after. Capture the same buffer both times."
            )
        if len(self.strides) != len(self.shape) or min(self.shape, default=0) < 0:
            raise InputError(
                f"The destination's shape {self.shape} and strides {self.strides} do not describe "
                "a view. Give one length and one stride for each axis."
            )
        spans = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        first = self.offset + sum(span for span in spans if span < 0)
        last = self.offset + sum(span for span in spans if span > 0)
        if 0 not in self.shape and (first < 0 or last >= after.size):
            raise InputError(
                f"The destination's view reaches elements {first} to {last}, but the buffer has "
                f"{after.size}. Strides and offset count elements, not bytes."
            )

    def _view(self, buffer: np.ndarray) -> np.ndarray:
        """The view into `buffer`, which is as large as the destination."""
        flat = np.ascontiguousarray(buffer).reshape(-1)
        strides = [stride * flat.itemsize for stride in self.strides]
        bits = flat.view(f"u{flat.itemsize}")[self.offset :]
        return np.lib.stride_tricks.as_strided(bits, self.shape, strides).view(flat.dtype)
