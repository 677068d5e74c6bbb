"""From one case of a function to the cases of a hunt: the same, at other lengths."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.function_case import FunctionCase
from numtoolkit._case.truth import true_outputs
from numtoolkit._engine.tensors import native
from numtoolkit._floats.arrays import Shape
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._floats.rounding import encode, round_to
from numtoolkit._graph.program import Program
from numtoolkit._hunting.correct import correct_output
from numtoolkit._hunting.families import FAMILIES, Draw
from numtoolkit._hunting.shapes import LENGTHS
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.check import check_case
from numtoolkit._shrinking.programs.axes import Axes, seeded_outputs, shape_of
from numtoolkit._shrinking.programs.retracing import with_blank_outputs, with_inputs

EXAMPLE = "example"  # the family of the example's own values
_COUNTS = (1, 2, 3, 7)  # for batches, heads and the like
_TILED = tuple(sorted({*LENGTHS, 15, 16, 17}))
_HELD = 128  # at most, and a power of two, so that only the length that varies has a partial tile
_LARGEST_NODE = 1 << 22  # elements


@dataclass(frozen=True)
class Trial:
    family: str
    format: Format | None
    factor: int | None = None  # None for the example's own shapes
    length: int = 0


class Variations:
    """Iterating gives a case for each trial, or None where the function does not take it."""

    def __init__(
        self,
        example: FunctionCase,
        formats: Sequence[Format | None],
        families: Sequence[str],
        seed: int,
    ) -> None:
        self._axes, self._seed = Axes.of(example), seed
        self._inputs = {name: native(tensor) for name, tensor in example.inputs.items()}
        self._floats = [n for n, t in self._inputs.items() if not format_of(t.dtype).is_integer]
        self._apart = self._axes.independent(list(example._program.outputs)[:1])
        free = self._axes.free
        changes = sorted((n, f) for f in free for n in (_TILED if self._is_tiled(f) else _COUNTS))
        self._trials = [
            Trial(family, fmt, factor, length)
            for family in families
            for fmt in formats
            for length, factor in (*changes, (0, None))
        ]
        self._held = [self._holding(count) for count in (2, 1)]
        self.varied: dict[str, tuple[str, int]] = {}  # by a case's name: which axis, and its length

    def __len__(self) -> int:
        return len(self._trials)

    def __iter__(self) -> Iterator[Case | None]:
        return map(self._case, self._trials)

    def _is_tiled(self, factor: int) -> bool:
        """Kernels tile what they combine along, and the last two axes."""
        last = {f for axes in self._axes.inputs.values() for axis in axes[-2:] for f in axis}
        _, length = self._axes.shown(factor, self._axes.lengths)
        return length > 3 and (factor in last or factor not in self._apart)

    def _holding(self, count: int) -> dict[int, int]:
        """The lengths that do not vary, kept short as far as the function takes them."""
        held: dict[int, int] = {}
        for factor in self._axes.free:
            most = length = self._axes.lengths[factor]
            if self._is_tiled(factor):
                most = min(1 << length.bit_length() - 1, _HELD)
            elif factor in self._apart:
                most = count
            if length > most:
                shorter = held | {factor: most}
                held = shorter if self._axes.program_at(self._axes.changed(shorter)) else held
        return held

    def _sized(self, trial: Trial) -> tuple[Shape, Program] | None:
        axes = self._axes
        if trial.factor is None:
            return (axes.lengths, program) if (program := axes.program_at(axes.lengths)) else None
        for held in self._held:
            lengths = axes.changed(held | {trial.factor: trial.length})
            limit = max(_LARGEST_NODE, 2 * self._largest_input(axes.changed(held)))
            if self._largest_input(lengths) <= limit and (program := axes.program_at(lengths)):
                made = (node.size for node in program.nodes if node.kind in ("map", "contract"))
                if max(made, default=0) <= limit:
                    return lengths, program
        return None

    def _largest_input(self, lengths: Shape) -> int:
        return max(map(math.prod, self._axes.shapes(lengths).values()))

    def _case(self, trial: Trial) -> Case | None:
        if (sized := self._sized(trial)) is None:
            return None
        (lengths, forward), example = sized, self._axes.case
        shown = None if trial.factor is None else self._axes.shown(trial.factor, lengths)
        where = "its own shapes" if shown is None else f"{shown[0]} at {shown[1]}"
        name = ", ".join(str(part) for part in (trial.family, trial.format, where) if part)
        # Seeded by what it is, so that a case stays the same when a hunt is narrowed.
        rng = np.random.default_rng([self._seed, zlib.crc32(name.encode())])
        inputs = {n: self._resized(n, lengths, rng) for n in self._inputs}
        for seed, node in seeded_outputs(example, forward).items():
            if inputs[seed].ndim == node.ndim and inputs[seed].shape != node.shape:
                inputs[seed] = rng.choice(self._inputs[seed].ravel(), node.shape)
        drawn = self._drawn(inputs, trial, rng)
        if drawn is None or (case := with_inputs(example, drawn)) is None:
            return None
        if not _is_fair(case, trial.family):
            return None
        if shown:
            self.varied[name] = shown
        blank = with_blank_outputs(case, example)
        blank.note = name
        return blank

    def _resized(self, name: str, lengths: Shape, rng: np.random.Generator) -> np.ndarray:
        """The example's beginning, and past its end values from elsewhere along that factor."""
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

    def _drawn(
        self, inputs: Mapping[str, np.ndarray], trial: Trial, rng: np.random.Generator
    ) -> dict[str, np.ndarray] | None:
        """In the trial's type, which replaces the first float input's, and with its values."""
        drawn, family = dict(inputs), FAMILIES.get(trial.family)
        for place, name in enumerate(self._floats):
            tensor, fmt = inputs[name], format_of(inputs[name].dtype)
            if trial.format is not None and tensor.dtype == inputs[self._floats[0]].dtype:
                fmt = trial.format
            values = tensor.astype(np.float64)
            if family is not None and tensor.ndim and not (family.one_input and place):
                rows = tensor.size // tensor.shape[-1], tensor.shape[-1]
                if (filled := family.fill(Draw(rng, rows, name, fmt, fmt, None, 1))) is None:
                    return None
                values = filled.reshape(tensor.shape)
            finite = np.where(np.isfinite(values), round_to(values, fmt, saturate=True), values)
            drawn[name] = np.asarray(encode(finite, fmt))
        return drawn


def _is_fair(case: FunctionCase, family: str) -> bool:
    """Whether the answers are in range, and a correct kernel finds them as the function stands."""
    formats = {name: case._returned_format(name) for name in case._program.outputs}
    gives_nan = family != EXAMPLE and FAMILIES[family].gives_nan
    for name, value in true_outputs(case).items():
        in_range = abs(value.astype(np.float64)) <= float(formats[name].largest)
        if not (formats[name].is_integer or (in_range | (np.isnan(value) & gives_nan)).all()):
            return False
    if family == EXAMPLE:
        return True
    outputs = {name: correct_output(case, name, Level.DECLARED) for name in formats}
    return check_case(case._replace(actual=case._structured(outputs))).passed
