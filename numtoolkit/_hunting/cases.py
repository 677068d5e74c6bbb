"""The cases of a hunt, at lengths around tile boundaries: of an op, or of a function's example."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, parameters_of
from numtoolkit._case.parameters import checked_parameters
from numtoolkit._engine.tensors import native
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Shape
from numtoolkit._floats.formats import Format
from numtoolkit._graph.program import Program
from numtoolkit._hunting.families import FAMILIES, filled, is_in_range, stored_as
from numtoolkit._importers.formula import checked_axis, normalise_axes
from numtoolkit._ops.definition import Definition, Op
from numtoolkit._ops.template import ROW, Template
from numtoolkit._shrinking.axes import Axes, shape_of
from numtoolkit._shrinking.candidate import awaiting_output

Trial = Callable[[], Case | None]  # None where the op does not take those values or lengths

# Warps, blocks and the lengths at which libraries change kernels, from both sides.
_TILES = (32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
LENGTHS = tuple(sorted((1, 2, 3, 7, 96, 1500, *(t + d for t in _TILES for d in (-1, 0, 1)))))
_ROWS = 7  # enough for one wrong output a row to show its cause
_MANY_ROWS = (33, 129, 1025)
_MATRIX_SIDES = (3, 16, 17, 33, 65, 129)
_LARGEST = 1 << 26  # elements of one shape
EXAMPLE = "example"  # the family of the example's own values
_COUNTS = (1, 2, 3, 7)  # for batches, heads and the like
_TILED = tuple(sorted({*LENGTHS, 15, 16, 17}))
_HELD = 128  # at most, and a power of two, so that only the length that varies has a partial tile
_LARGEST_NODE = 1 << 22  # elements


def trials_of(
    definition: Definition,
    kernel: Kernel,
    formats: Sequence[Format],
    shapes: Sequence[Shape] | None,
    families: Sequence[str],
    seed: int,
    params: Mapping[str, Any],
) -> list[Trial]:
    """Return one for each family, type and shape."""
    params, named = checked_parameters(definition, params, False), parameters_of(kernel)
    names = [name for name, needed in definition.inputs.items() if needed or name in named]
    names += ["prior"] if definition.scaled and params.get("beta") else []
    formula = definition.trace(names, params)
    if formula.uses_axis and "axis" in named and definition.axis is None:
        params.setdefault("axis", -1)
    axes = checked_axis(params.get("axis", definition.axis) if formula.uses_axis else -1)

    def blank(shape: Shape, fmt: Format) -> Case:
        own = _input_shapes(definition, formula, names, shape, axes).items()
        inputs = {name: np.broadcast_to(np.zeros((), fmt.dtype), one) for name, one in own}
        return Case(Op(definition), inputs, **params, note=f"{fmt.dtype.name}{list(shape)}")

    def drawn(case: Case, family: str) -> Case | None:
        rng = _generator_for(label := f"{family}, {case.note}", seed)
        order = rng.permutation(names).tolist() if FAMILIES[family].one_input else names
        return filled(case._replace(note=label), order, FAMILIES[family], rng, "normal")

    blanks = [blank(shape, fmt) for fmt in formats for shape in shapes or _shapes(formula, axes)]
    return [partial(drawn, case, name) for name in families for case in blanks]


def _generator_for(label: str, seed: int) -> np.random.Generator:
    """Return one seeded by what a case is, so that it stays the same when a hunt is narrowed."""
    return np.random.default_rng([seed, zlib.crc32(label.encode())])


def _shapes(formula: Template, axes: Shape | None) -> Iterator[Shape]:
    """Yield the usual ones, which for a matrix product are (M, N, K). No axis means one row."""
    if formula.find("dot"):
        for place, length in enumerate(LENGTHS):
            side = _MATRIX_SIDES[place % len(_MATRIX_SIDES)]
            yield (side, 5, length) if place // len(_MATRIX_SIDES) % 2 else (5, side, length)
        return
    if axes is None:
        yield from ((1, length) for length in LENGTHS)
        return
    # Enough for the axes counted from the front and those counted from the back not to meet.
    rank = max(max((0, *(a + 1 for a in axes))) - min((0, *axes)), 2)
    reduced = sorted(a % rank for a in axes)
    kept = [a for a in range(rank) if a not in reduced]
    for length, rows in (*((n, _ROWS) for n in LENGTHS), *((5, n) for n in _MANY_ROWS if kept)):
        sizes = dict.fromkeys(kept[:1], rows) | dict.fromkeys(reduced[-1:], length)
        yield tuple(sizes.get(a, 2) for a in range(rank))


def _input_shapes(
    definition: Definition, formula: Template, names: list[str], shape: Shape, axes: Shape | None
) -> dict[str, Shape]:
    if formula.find("dot"):
        if len(shape) < 3:
            raise InputError(f"The shape {shape} is too short for a product. Give (M, N, K).")
        (*batch, m, n, k), (left, right) = shape, formula.sides
        sides = dict.fromkeys(left, (*batch, m, k)) | dict.fromkeys(right, (*batch, k, n))
        return {name: sides.get(name, (n,)) for name in names}
    if math.prod(shape) > _LARGEST:
        raise InputError(f"The shape {shape} is over {_LARGEST:,} elements. Hunt with smaller.")
    axes = normalise_axes(axes, shape) if formula.uses_axis else ()
    along = tuple(shape[axis] for axis in axes)
    across = tuple(length for axis, length in enumerate(shape) if axis not in axes)
    special = dict.fromkeys(definition.along_axis, along)
    special |= dict.fromkeys(definition.per_row, across)
    special["prior"] = shape if formula.root.shape == ROW else across
    return {name: special.get(name, shape) for name in names}


class Variations:
    """An example with one length changed at a time."""

    def __init__(self, example: Case, seed: int) -> None:
        self._axes, self._seed = Axes(example), seed
        self._inputs = {name: native(tensor) for name, tensor in example.inputs.items()}
        self._apart = self._axes.independent(list(example._program.outputs)[:1])
        self._held = [self._holding(count) for count in (2, 1)]
        self.varied: dict[str, tuple[str, int]] = {}  # by a case's name: which axis, and its length

    def trials(self, formats: Sequence[Format | None], families: Sequence[str]) -> list[Trial]:
        free = self._axes.free
        changes = sorted((n, f) for f in free for n in (_TILED if self._is_tiled(f) else _COUNTS))
        choices = itertools.product(families, formats, [*changes, (0, None)])
        return [partial(self._case, family, fmt, *change) for family, fmt, change in choices]

    def _is_tiled(self, factor: int) -> bool:
        """Return whether kernels tile it: as they do what they combine along, and the last two."""
        last = {f for axes in self._axes.inputs.values() for axis in axes[-2:] for f in axis}
        _, length = self._axes.shown(factor, self._axes.lengths)
        return length > 3 and (factor in last or factor not in self._apart)

    def _holding(self, count: int) -> dict[int, int]:
        """Return the lengths that do not vary, kept short as far as the function takes them."""
        held: dict[int, int] = {}
        for factor in self._axes.free:
            most = length = self._axes.lengths[factor]
            if self._is_tiled(factor):
                most = min(1 << length.bit_length() - 1, _HELD)
            elif factor in self._apart:
                most = count
            if length > most:
                shorter = held | {factor: most}
                held = shorter if self._axes.forward_at(self._axes.changed(shorter)) else held
        return held

    def _sized(self, factor: int | None, length: int) -> tuple[Shape, Program] | None:
        axes = self._axes
        if factor is None:
            return (axes.lengths, program) if (program := axes.forward_at(axes.lengths)) else None
        for held in self._held:
            lengths = axes.changed(held | {factor: length})
            limit = max(_LARGEST_NODE, 2 * self._largest_input(axes.changed(held)))
            if self._largest_input(lengths) <= limit and (program := axes.forward_at(lengths)):
                made = (node.size for node in program.nodes if node.kind in ("map", "contract"))
                if max(made, default=0) <= limit:
                    return lengths, program
        return None

    def _largest_input(self, lengths: Shape) -> int:
        return max(math.prod(shape_of(own, lengths)) for own in self._axes.inputs.values())

    def _case(
        self, family: str, fmt: Format | None, length: int, factor: int | None
    ) -> Case | None:
        if (sized := self._sized(factor, length)) is None:
            return None
        (lengths, forward), axes = sized, self._axes
        shown = None if factor is None else axes.shown(factor, lengths)
        where = "its own shapes" if shown is None else f"{shown[0]} at {shown[1]}"
        name = ", ".join(str(part) for part in (family, fmt, where) if part)
        rng = _generator_for(name, self._seed)
        inputs = {n: self._resized(n, lengths, rng) for n in self._inputs}
        for seed, node in axes.seeded(forward).items():
            if inputs[seed].ndim == node.ndim and inputs[seed].shape != node.shape:
                inputs[seed] = rng.choice(self._inputs[seed].ravel(), node.shape)
        if fmt is not None:  # it replaces the first float input's type
            alike = [n for n in axes.floats if inputs[n].dtype == inputs[axes.floats[0]].dtype]
            inputs |= {n: stored_as(inputs[n].astype(np.float64), fmt) for n in alike}
        if (case := awaiting_output(axes, inputs, lengths)) is None:
            return None
        case.note = name
        if shown:
            self.varied[name] = shown
        if family == EXAMPLE:
            return case if is_in_range(case) else None
        return filled(case, [n for n in axes.floats if inputs[n].ndim], FAMILIES[family], rng)

    def _resized(self, name: str, lengths: Shape, rng: np.random.Generator) -> np.ndarray:
        """Return the example's start, and past its end values from elsewhere along that factor."""
        axes, before = self._axes.inputs[name], self._axes.lengths
        factors = sum(axes, ())
        tensor = self._inputs[name].reshape([before[factor] for factor in factors])
        tensor = np.asarray(tensor[tuple(slice(lengths[factor]) for factor in factors)])
        for place, factor in enumerate(factors):
            if (extra := lengths[factor] - before[factor]) > 0:
                # Fixed parts stay alike, as the two halves of a table of cosines must.
                sizes = zip(factors, tensor.shape, strict=True)
                shape = [n if own in self._axes.free else 1 for own, n in sizes]
                shape[place] = extra
                more = np.take_along_axis(tensor, rng.integers(before[factor], size=shape), place)
                tensor = np.concatenate([tensor, more], place)
        tensor = tensor.reshape(shape_of(axes, lengths)).copy()
        if (pointer := self._axes.pointers.get(name)) is not None:
            old, new = (shape_of([pointer.axis], each)[0] for each in (before, lengths))
            if old != new:
                is_inside = (tensor >= 0) & (tensor.astype(np.int64) < old + pointer.is_count)
                drawn = rng.integers(new, size=tensor.shape)
                drawn.flat[:1] = new - 1  # in the last tile
                tensor[is_inside] = (drawn + pointer.is_count)[is_inside]
        return tensor
