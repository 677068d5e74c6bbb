"""Fill a case's inputs from a family of values, such that a correct kernel can get them right.

A family fills (rows, length) in float64, before rounding to the input's type.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._engine.passes import reference_of, replay
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Shape
from numtoolkit._floats.formats import BFLOAT16, FLOAT16, Format, format_of
from numtoolkit._floats.rounding import encode, round_to, spacing
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.structure import inputs_of, unviewed
from numtoolkit._hypotheses.forms import Form, forms_of
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.check import check_case
from numtoolkit._shrinking.axes import Axes
from numtoolkit._tolerance.audit import correct_kernel

_SPREADS = (1, 1 / 2, 1 / 4, 1 / 8)
_INTEGER_SCALE = 16  # families lie around 1, where integers are too few
_PRODUCT_REACH = 60  # binades that any partial product may move from 1, in whatever order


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
class Filling:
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
    "uniform": Filling(lambda d: d.rng.random(d.shape)),
    "normal": Filling(Draw.normal),
    "negative": Filling(lambda d: -1 - d.rng.random(d.shape)),
    "offset": Filling(lambda d: 128 * d.spread**2 + d.normal(), one_input=True),
    "cancelling": Filling(_cancelling, one_input=True),
    "wide": Filling(lambda d: d.signs() * d.powers_of_two(-d.reach, d.reach)),
    "spike": Filling(_spike),
    "masked": Filling(_masked, one_input=True),
    "nan": Filling(_nan, one_input=True, gives_nan=True),
    "subnormal": Filling(_subnormal, one_input=True),
    "ties": Filling(_ties),
    "near_ties": Filling(_near_ties),
    "midpoints": Filling(_midpoints),
    "small_divisors": Filling(_small_divisors, one_input=True),
}


def filled(
    case: Case, names: Sequence[str], family: Filling, rng: np.random.Generator, others: str = ""
) -> Case | None:
    """Return the case with some inputs drawn, or None where the family does not suit it.

    A family for one input takes the first that suits. The rest come from `others`, or else stay.
    """
    along = _row_axes(case)
    for chosen in [[name] for name in names] if family.one_input else [names]:
        sources = {n: family if n in chosen else FAMILIES.get(others) for n in case.inputs}
        for spread in _SPREADS:
            drawn = {
                name: _input(case, name, along[name], source, rng, spread)
                for name, source in sources.items()
                if source
            }
            if any(tensor is None for tensor in drawn.values()):
                break
            with suppress(InputError):  # from a function that refuses such values
                made = case._replace(inputs={**case.inputs, **drawn})
                if is_in_range(made, family.gives_nan) and _is_computable(made):
                    return made
    return None


def _row_axes(case: Case) -> dict[str, Shape]:
    """Return the axes of each input along which rows run. Without rows, that is the last."""
    output, problem = next(iter(case._problems.items()))
    if problem.rows is None:
        return {name: tuple(range(tensor.ndim))[-1:] for name, tensor in case.inputs.items()}
    apart = set((axes := Axes(case)).independent([output]))
    return {
        name: tuple(place for place, axis in enumerate(own) if not apart.issuperset(axis))
        for name, own in axes.inputs.items()
    }


def _input(
    case: Case, name: str, along: Shape, family: Filling, rng: np.random.Generator, spread: float
) -> np.ndarray | None:
    problem, like = next(iter(case._problems.values())), case.inputs[name]
    fmt, ends = format_of(like.dtype), range(-len(along), 0)
    length = math.prod(like.shape[own] for own in along)
    output = fmt if problem.gives_positions else problem.store.format
    nodes = case._program.nodes
    values = family.fill(Draw(rng, (like.size // length, length), name, fmt, output, nodes, spread))
    if values is None:
        return None
    readers = {node.op for node in nodes if node.args and unviewed(node.args[0]).name == name}
    if fmt.is_integer:
        values = values * _INTEGER_SCALE * spread
    if fmt.lowest == 0 or readers & {"sqrt", "rsqrt", "log"}:
        values = abs(values)
    if "prod" in readers:
        values = _multipliable(values, spread)
    by_rows = stored_as(values, fmt).reshape(np.moveaxis(like, along, ends).shape)
    return np.asarray(np.moveaxis(by_rows, ends, along), order="C")


def stored_as(values: np.ndarray, fmt: Format) -> np.ndarray:
    """Return them in a type, with a finite value that is too large for it made its largest."""
    finite = np.where(np.isfinite(values), round_to(values, fmt, saturate=True), values)
    return np.asarray(encode(finite, fmt))


def _multipliable(values: np.ndarray, spread: float) -> np.ndarray:
    """Return them moved toward ±1 until no order of multiplying a row can overflow or underflow."""
    is_ordinary = np.isfinite(values) & (values != 0)
    logarithms = np.log2(abs(np.where(is_ordinary, values, 1)))
    travel = abs(logarithms).sum(axis=1, keepdims=True)
    scaled = logarithms * (_PRODUCT_REACH * spread / np.maximum(travel, _PRODUCT_REACH * spread))
    return np.where(is_ordinary, np.copysign(np.exp2(scaled), values), values)


def is_in_range(case: Case, gives_nan: bool = False) -> bool:
    """Return whether every answer fits its type. An infinite input may give an infinite one."""
    is_finite = all(np.isfinite(t.astype(np.float64)).all() for t in case.inputs.values())
    for problem in map(case._bound, case._problems):
        truth, fmt = reference_of(problem), problem.store.format
        fits = (truth >= float(fmt.lowest)) & (truth <= float(fmt.largest))
        fits |= np.isinf(truth) & (fmt.has_infinity and not is_finite)
        if not (fits | (np.isnan(truth) & (gives_nan and fmt.has_nan))).all():
            return False
    return True


def _is_computable(case: Case) -> bool:
    """Return whether each healthy form of the op finds the answers as it stands."""
    for name in case._problems:
        problem = case._bound(name)
        forms = [*(Form(*form) for form in case._other_forms), *forms_of(problem.root)]
        for root in (problem.root, *(form.root for form in forms if form.fix is None)):
            output = replay(correct_kernel(problem.but(root=root), Level.DECLARED))
            actual = case._structured({name: output.reshape(case._type_of(name)[0])})
            if not check_case(case._replace(actual=actual)):
                return False
    return True
