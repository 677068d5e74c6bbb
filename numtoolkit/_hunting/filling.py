"""Fill a case's inputs from a family, with values that a correct kernel can get right."""

import math
import zlib
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._engine.passes import reference_of, replay
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Shape
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._floats.rounding import encode, round_to
from numtoolkit._graph.structure import unviewed
from numtoolkit._hunting.families import FAMILIES, Draw, Family
from numtoolkit._hypotheses.forms import Form, forms_of
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.check import check_case
from numtoolkit._shrinking.axes import Axes
from numtoolkit._tolerance.models import correct_kernel

_SPREADS = (1, 1 / 2, 1 / 4, 1 / 8)
_INTEGER_SCALE = 16  # families lie around 1, where integers are too few
_PRODUCT_REACH = 60  # binades that any partial product may move from 1, in whatever order


def generator_for(label: str, seed: int) -> np.random.Generator:
    """Return one seeded by what a case is, so that it stays the same when a hunt is narrowed."""
    return np.random.default_rng([seed, zlib.crc32(label.encode())])


def filled(
    case: Case, names: Sequence[str], family: Family, rng: np.random.Generator, others: str = ""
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
    case: Case, name: str, along: Shape, family: Family, rng: np.random.Generator, spread: float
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
