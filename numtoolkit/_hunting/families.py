"""Families of values. Each fills (rows, length) in float64, before rounding to the input's type."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from numtoolkit._floats.formats import BFLOAT16, FLOAT16, Format
from numtoolkit._floats.rounding import round_to, spacing
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.structure import inputs_of


@dataclass(frozen=True)
class Draw:
    rng: np.random.Generator
    shape: tuple[int, int]
    name: str  # of the input
    format: Format
    output: Format
    nodes: list[Node]  # of the op
    spread: float  # from 1 downward: the share of a family's full range that is used

    def normal(self) -> np.ndarray:
        return self.rng.standard_normal(self.shape)

    def signs(self) -> np.ndarray:
        return self.rng.choice([-1.0, 1.0], self.shape)

    def powers_of_two(self, lowest: float, highest: float) -> np.ndarray:
        return np.exp2(self.rng.uniform(lowest, highest, self.shape))

    @property
    def reach(self) -> float:
        """In binades from 1. Products of three such values still fit in float32."""
        return self.spread * min(20, math.log2(self.format.largest) - 1)


@dataclass(frozen=True)
class Family:
    fill: Callable[[Draw], np.ndarray | None]  # None where it does not apply
    one_input: bool = False  # the other inputs are then normal
    gives_nan: bool = False  # whether NaN is a right answer worth testing


def _cancelling(draw: Draw) -> np.ndarray:
    """Return pairs of opposite values, scattered along the row, with small ones between."""
    values = draw.normal() / 64
    pairs = draw.shape[1] // 3
    values[:, :pairs] *= 64 * 2 ** (draw.reach / 4)
    values[:, pairs : 2 * pairs] = -values[:, :pairs]
    return draw.rng.permuted(values, axis=1)


def _spike(draw: Draw) -> np.ndarray:
    """Return one value that decides each row: at the end of the first, and anywhere in others."""
    rows, length = draw.shape
    values, places = draw.normal() / 4, draw.rng.integers(length, size=rows)
    places[0] = length - 1
    values[np.arange(rows), places] = 4 * draw.signs()[:, 0]
    return values


def _masked(draw: Draw) -> np.ndarray | None:
    """Return left padding in the first row and a causal mask in the second.

    The others have holes, or nothing but -inf where the op has an answer for that.
    """
    if not draw.format.has_infinity:
        return None
    length = draw.shape[1]
    hidden = draw.rng.random(draw.shape) < 0.5
    hidden[:, draw.rng.integers(length)] = False
    hidden[:1] = np.arange(length) < 3 * length // 4
    hidden[1:2] = np.arange(length) >= (length + 3) // 4
    hidden[2:3] |= draw.spread == 1
    return np.where(hidden, -np.inf, draw.normal())


def _nan(draw: Draw) -> np.ndarray | None:
    """Return a NaN in every other row."""
    if not draw.format.has_nan:
        return None
    values = draw.normal()
    rows = np.arange(0, len(values), 2)
    values[rows, draw.rng.integers(draw.shape[1], size=len(rows))] = np.nan
    return values


def _subnormal(draw: Draw) -> np.ndarray | None:
    if draw.format.is_integer:
        return None
    # Near the top of the subnormals, where an average or a product with them is not yet zero.
    return draw.signs() * draw.powers_of_two(-3, -0.5) * draw.format.smallest_normal


def _ties(draw: Draw) -> np.ndarray:
    """Return a few small integers, with zero among them where the op allows it."""
    return draw.rng.choice([-2.0, -1.0, float(draw.spread < 1), 1.0, 2.0], draw.shape)


def _near_ties(draw: Draw) -> np.ndarray | None:
    """Return values a few ULPs apart, for ops that only compare."""
    if draw.format.is_integer or any(node.rounds for node in draw.nodes):
        return None
    return 1 + draw.rng.integers(16, size=draw.shape) * draw.format.epsilon


def _midpoints(draw: Draw) -> np.ndarray | None:
    """Return values halfway between two numbers of a narrower type, or one ULP to either side."""
    fmt = draw.format
    narrower = [f for f in (FLOAT16, BFLOAT16) if f.precision < fmt.precision]
    if draw.output.is_integer or draw.output.precision < fmt.precision:
        narrower = [draw.output]
    if fmt.is_integer or not narrower:
        return None
    target = narrower[draw.rng.integers(len(narrower))]
    below = round_to(abs(draw.normal()) * (8 if target.is_integer else 1), target, saturate=True)
    middle = below + spacing(below, target) / 2
    return np.asarray(
        draw.signs() * (middle + draw.rng.integers(-1, 2, draw.shape) * spacing(middle, fmt))
    )


def _small_divisors(draw: Draw) -> np.ndarray | None:
    divisors = (node.args[-1] for node in draw.nodes if node.is_map("div", "rsqrt"))
    if draw.format.is_integer or all(draw.name not in inputs_of(x) for x in divisors):
        return None
    return draw.signs() * draw.powers_of_two(-draw.reach, -draw.reach / 4)


FAMILIES = {
    "uniform": Family(lambda d: d.rng.random(d.shape)),
    "normal": Family(Draw.normal),
    "negative": Family(lambda d: -1 - d.rng.random(d.shape)),
    "offset": Family(lambda d: 128 * d.spread**2 + d.normal(), one_input=True),
    "cancelling": Family(_cancelling, one_input=True),
    "wide": Family(lambda d: d.signs() * d.powers_of_two(-d.reach, d.reach)),
    "spike": Family(_spike),
    "masked": Family(_masked, one_input=True),
    "nan": Family(_nan, one_input=True, gives_nan=True),
    "subnormal": Family(_subnormal, one_input=True),
    "ties": Family(_ties),
    "near_ties": Family(_near_ties),
    "midpoints": Family(_midpoints),
    "small_divisors": Family(_small_divisors, one_input=True),
}
