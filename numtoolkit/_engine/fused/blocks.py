"""Cut a slab into the blocks of a Pallas kernel, whose sides must be powers of two."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Shape = tuple[int, ...]
# Judge whole rows, judge elements whose rows' totals are known, or take terms into such totals.
Work = Literal["rows", "elements", "terms"]

# A block belongs to one warp, whose threads reduce without barriers. More elements for each
# thread would take so many registers that too few warps fit to hide the memory's latency.
WARP = 32
SMALL_BLOCK = 2 * WARP
LARGE_BLOCK = 4 * WARP
_PROGRAMS = 16384  # enough to keep a large GPU evenly busy


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def merge_axes(shape: Shape, axes: Shape, operands: Sequence[Shape]) -> list[Shape]:
    """The runs of neighbouring axes that every operand treats alike, without those of length 1."""

    def role(axis: int) -> tuple[bool, ...]:
        return (axis in axes, *(operand[axis] == 1 for operand in operands))

    long = [axis for axis, size in enumerate(shape) if size > 1]
    return [tuple(run) for _, run in itertools.groupby(long, role)] or [()]


@dataclass(frozen=True)
class Blocks:
    shape: Shape
    axes: Shape  # that rows run along
    block: Shape

    @classmethod
    def of(cls, shape: Shape, axes: Shape, work: Work) -> "Blocks":
        block = [
            power_of_two(n) if work == "rows" and a in axes else 1 for a, n in enumerate(shape)
        ]
        last = len(shape) - 1
        # Where rows run across memory, a thread keeps to one row and reuses its totals.
        across = work == "elements" and bool(axes) and last not in axes
        elements = SMALL_BLOCK if work == "elements" and not across else LARGE_BLOCK
        for axis in reversed(range(len(shape))):
            if block[axis] == 1:
                room = max(elements // math.prod(block), 1)
                block[axis] = _side(shape[axis], WARP if across and axis == last else room)
        return cls(shape, axes, tuple(block))

    @property
    def grid(self) -> Shape:
        return tuple(-(-size // side) for size, side in zip(self.shape, self.block, strict=True))

    def steps(self, count: int, groups: int = 1) -> int:
        """How many of `count` blocks one program takes, in each of `groups` such runs."""
        return max(1, min(count, count * groups // _PROGRAMS))


def _side(size: int, limit: int) -> int:
    """The longest side up to `limit` that overhangs by little."""
    side = min(power_of_two(size), limit)
    while side > WARP and -size % side > size // 8:
        side //= 2
    return side


def holds_rows(shape: Shape, axes: Shape) -> bool:
    """Whether a block can have whole rows, and enough of them side by side to read well."""
    length = math.prod(power_of_two(shape[axis]) for axis in axes)
    across = any(size > 1 for size in shape[max(axes, default=len(shape)) + 1 :])
    return length * (WARP if across else 1) <= LARGE_BLOCK


def is_plain_rows(shape: Shape, axes: Shape) -> bool:
    """Whether each row is consecutive in memory."""
    return all(axis in axes or shape[axis] == 1 for axis in range(min(axes, default=0), len(shape)))
