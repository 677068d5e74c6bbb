"""A function's tensors in a form that can be cut: along factors of their axes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.function_case import FunctionCase
from numtoolkit._engine.programs.tiling import Evaluator
from numtoolkit._engine.tensors import native
from numtoolkit._floats.arrays import Shape
from numtoolkit._floats.formats import format_of
from numtoolkit._results.comparison import Comparison
from numtoolkit._shrinking.candidate import Candidate, Origin, Selection
from numtoolkit._shrinking.programs.axes import Axes, seeded_outputs
from numtoolkit._shrinking.programs.resizing import resized
from numtoolkit._shrinking.programs.retracing import (
    forward_program,
    with_blank_outputs,
    with_inputs,
)
from numtoolkit._shrinking.programs.ties import Axis, Pointer

# The names of the failing output and of its true values, which no input can have.
ACTUAL, TRUE = "@actual", "@true"
_SAME = 1e-11  # of the largest value: two float64 results that differ only in the order of sums


@dataclass(frozen=True, eq=False)
class FunctionCandidate(Candidate):
    """The common shape is that of the factors, and tensors keep the shapes that a kernel takes."""

    axes: Axes
    output: str

    @classmethod
    def failing(cls, case: FunctionCase, output: str, is_dump: bool) -> "FunctionCandidate":
        axes = Axes.of(case)
        # Without the code, the one program must serve for every output that a kernel returns.
        is_alone = case._has_code or case._is_backward
        apart = axes.independent([output] if is_alone else case._program.outputs)
        others = [factor for factor in axes.free if factor not in apart] * case._has_code
        inputs = {name: native(tensor) for name, tensor in case.inputs.items()}
        outputs = {ACTUAL: native(case._outputs[output])}
        outputs |= {TRUE: _true_values(case, output)} if is_dump else {}
        places = {name: sum(own, ()) for name, own in axes.inputs.items()}
        places |= dict.fromkeys(outputs, sum(axes.outputs[output], ()))
        longest_first = tuple(sorted(others, key=lambda factor: -axes.lengths[factor]))
        origin = Origin(tuple(map(range, axes.lengths)))
        return cls(case, inputs, outputs, places, apart, longest_first, origin, axes, output)

    def as_recorded(self) -> Case | None:
        if (case := self._without_output()) is None:
            return None
        node, actual = case._program.outputs.get(self.output), self.outputs[ACTUAL]
        if node is None or node.shape != actual.shape:
            return None
        made = case._replace(actual=case._structured({self.output: actual.copy()}))
        before, now = self.outputs[TRUE], _true_values(made, self.output)
        size = np.abs(before).max(initial=0, where=np.isfinite(before))
        return made if np.allclose(now, before, 0, _SAME * size, equal_nan=True) else None

    def awaiting_output(self) -> Case | None:
        case = self._without_output()
        return None if case is None else with_blank_outputs(case, self.case)

    def _without_output(self) -> FunctionCase | None:
        inputs = {name: tensor.copy() for name, tensor in self.inputs.items()}
        program = None if self.case._has_code else resized(self.axes, self.output, self.shape)
        return with_inputs(self.axes.case, inputs, program)

    @property
    def perhaps_independent(self) -> Shape:
        """Structure does not show every independent part, such as a causal mask's first rows."""
        return tuple(axis for axis in self.reduced if axis in self.places[ACTUAL])

    @property
    def simplifiable(self) -> list[str]:
        """Integers may be indices or offsets, of which only the function knows the rules."""
        is_bound = self.axes.case._program.follows_values and not self.axes.case._has_code
        floats = [n for n, t in self.inputs.items() if not format_of(t.dtype).is_integer]
        return [] if is_bound else floats

    def _axes_of(self, name: str) -> list[Axis]:
        return self.axes.inputs[name] if name in self.inputs else self.axes.outputs[self.output]

    def _split(self, name: str, shape: Shape) -> list[list[int]]:
        """Each axis in its factors' lengths. One that is tied to no input counts as a whole."""
        split = []
        for axis, length in zip(self._axes_of(name), shape, strict=True):
            lengths = [self.shape[factor] for factor in axis]
            is_tied = math.prod(lengths) == length
            split.append(lengths if is_tied else [length, *[1] * (len(axis) - 1)])
        return split

    def unfolded(self, name: str, tensor: np.ndarray) -> np.ndarray:
        return tensor.reshape([n for axis in self._split(name, tensor.shape) for n in axis])

    def _cut(self, name: str, tensor: np.ndarray, axis: int, selection: Selection) -> np.ndarray:
        if axis not in self.places[name]:
            return tensor
        cut = super()._cut(name, self.unfolded(name, tensor), axis, selection)
        lengths, split = iter(cut.shape), self._split(name, tensor.shape)
        return cut.reshape([math.prod(next(lengths) for _ in own) for own in split])

    def take(self, axis: int, selection: Selection) -> Candidate:
        taken = super().take(axis, selection)
        for name, pointer in self.axes.pointers.items():
            if axis in pointer.axis:
                lengths = [self.shape[factor] for factor in pointer.axis]
                everywhere = np.arange(math.prod(lengths)).reshape(lengths)
                kept = everywhere[(*[slice(None)] * pointer.axis.index(axis), selection)].ravel()
                moved = _followed(taken.inputs[name], pointer, kept, everywhere.size)
                taken = taken.with_input(name, moved)
        return self._with_seeds_to_fit(taken)

    def _with_seeds_to_fit(self, taken: Candidate) -> Candidate:
        """For an output whose length is no product of the inputs', as a convolution's."""
        case = self.axes.case
        arguments = case._trace.call.arguments
        tied = {factor for name in arguments for factor in self.places[name]}
        if not case._has_code or all(tied.issuperset(self.places[n]) for n in self.inputs):
            return taken
        forward = forward_program(case, taken.inputs)
        for name, output in seeded_outputs(case, forward).items() if forward else ():
            if (seed := taken.inputs[name]).ndim == output.ndim:
                taken = taken.with_input(name, np.asarray(seed[tuple(map(slice, output.shape))]))
        return taken

    def merge(self, axes: Shape) -> None:
        """A function gives each axis a meaning of its own."""

    def shown(self, axis: int) -> tuple[str, int]:
        return self.axes.shown(axis, self.shape)

    def row_of(self, index: Shape, errors: Comparison) -> Shape:
        along = dict(self._factored(ACTUAL, errors.shape, index))
        return tuple(along[factor] for factor in self.independent)

    def as_row(self) -> str:
        axes = self.axes.outputs[self.output]
        first = self._source(axes, dict.fromkeys(self.places[ACTUAL], 0))
        pairs = zip(axes, first, strict=True)
        shown = (str(at) if set(axis) <= set(self.independent) else ":" for axis, at in pairs)
        return f"what [{', '.join(shown)}] needs"

    def source_of(self, name: str, index: Shape) -> Shape:
        along, axes = self._factored(name, self.inputs[name].shape, index), self._axes_of(name)
        return tuple(self._source([a], dict(next(along) for _ in a))[0] for a in axes)

    def _factored(self, name: str, shape: Shape, index: Shape) -> Iterator[tuple[int, int]]:
        """Each factor of a tensor, with an element's position along it."""
        split = zip(index, self._split(name, shape), strict=True)
        places = (int(p) for at, lengths in split if lengths for p in np.unravel_index(at, lengths))
        return zip(self.places[name], places, strict=True)

    def _source(self, axes: list[Axis], along: Mapping[int, int]) -> Shape:
        def uncut(axis: Axis) -> int:
            index = 0
            for factor in axis:
                index = index * self.axes.lengths[factor] + self.origin.kept[factor][along[factor]]
            return int(index)

        return tuple(map(uncut, axes))


def _true_values(case: FunctionCase, output: str) -> np.ndarray:
    problem = case._problem.on_host
    return np.asarray(Evaluator(problem.inputs)(problem.node_of(output)).value)


def _followed(values: np.ndarray, pointer: Pointer, kept: np.ndarray, length: int) -> np.ndarray:
    """An index goes with its position, or else to the next. Markers such as -100 stay."""
    order = np.argsort(kept)
    wide = values.astype(np.int64)
    before = np.searchsorted(kept[order], wide)
    if pointer.is_count:
        moved = np.maximum(before, wide > 0)
    else:
        moved = order[np.minimum(before, len(kept) - 1)]
    is_inside = (wide >= 0) & (wide < length + pointer.is_count)
    return np.where(is_inside, moved, wide).astype(values.dtype)
