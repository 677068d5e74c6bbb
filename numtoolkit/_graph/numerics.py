"""How a particular kernel computes a node: its types, its rounding and its order of adding."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import RoundingMode

Combine: TypeAlias = Literal["halving", "adjacent", "serial"]
Phase: TypeAlias = Literal["lanes", "combining"]

_COMBINE_WORDS = {"halving": "a tree", "adjacent": "a tree of neighbours", "serial": "in order"}


@dataclass(frozen=True)
class Order:
    """Lanes each keep a running total of some of the elements, and then the lanes are combined."""

    lanes: int = 1  # 0 gives every element its own lane
    vector: int = 1  # neighbouring elements that a lane takes before the next lane's turn
    block: int = 0  # if set, each lane takes this many neighbours and no more: lanes as needed
    chunk: int = 1  # neighbours added exactly before they join the total, as in a tensor core
    warp: int = 0  # if set, lanes are combined in groups of this many first
    combine: Combine = "halving"
    across: Combine = "halving"  # how the warps are then combined
    wide: Phase | None = None  # a phase that keeps the working precision, whatever the accumulator

    @property
    def streams(self) -> bool:
        """Whether a row can be fed in pieces: true when the number of lanes is fixed."""
        return self.lanes > 0 and not self.block and self.chunk == 1

    def layout(self, length: int) -> tuple[int, int]:
        """The lanes and the neighbours per turn, for a row of `length` elements."""
        if self.block:
            return max(1, -(-length // self.block)), self.block
        return self.lanes or max(1, length), self.vector

    def turns(self, length: int) -> int:
        """How many additions follow one another in a lane."""
        lanes, vector = self.layout(length)
        return -(-length // (lanes * vector * self.chunk)) * vector

    def __str__(self) -> str:
        then = _COMBINE_WORDS[self.combine]
        loads = f" of {self.vector} elements a load" if self.vector > 1 else ""
        if self.wide == "lanes":
            return f"only while {self.lanes} strided lanes{loads} are combined"
        if self.wide == "combining":
            parts = f"parts of {self.chunk:,} terms" if self.chunk > 1 else f"strided lanes{loads}"
            return f"in {self.lanes} {parts}, but not while they are combined"
        if self.warp:
            then += f" in each warp of {self.warp} and {_COMBINE_WORDS[self.across]} across warps"
        if self.block:
            return f"in blocks of {self.block} and then {then}"
        if self.chunk > 1 and self.lanes > 1:
            return f"in {self.lanes} parts of {self.chunk:,} terms and then {then}"
        if self.chunk > 1:
            return f"in order, {self.chunk} terms at a time"
        if self.lanes <= 1:
            return "in order" if self.lanes else f"in {then}"
        return f"in {self.lanes} strided lanes{loads} and then {then}"


SERIAL = Order(lanes=1)
TREE = Order(lanes=0)


class Numerics(NamedTuple):
    """The defaults describe a kernel that does everything in the working precision."""

    format: Format | None = None  # what the result is rounded to
    rounding_mode: RoundingMode = "nearest_even"  # into `format`, and into `accumulator`
    accumulator: Format | None = None  # a scan without one adds exactly
    order: Order | None = None  # of a reduction or contraction; None adds exactly, rounds once
    fused: bool = False  # a contraction that does not round its products
    products: Format | None = None  # what one rounds them to, if not its accumulator
    skips_nan: bool = False  # a max or min that ignores NaN
    slack: float = 0.0  # further relative error that a budget allows a rough function
    truncates: bool = False  # a contraction that may run on a matrix unit
    narrow_run: int = 0  # float8 products that such a unit may sum in 14 bits before it promotes
    narrow_share: float = 1.0  # how much of the budget for that is granted


USUAL = Numerics()
