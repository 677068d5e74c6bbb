"""A case's inputs in a form that can be cut, and made a case again with an output."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, with_output_of, with_outputs
from numtoolkit._case.outputs import Destination
from numtoolkit._engine import boxes
from numtoolkit._engine.boxes import offset_of
from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._engine.passes import replay
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.tensors import elements_at, is_resident, native
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._floats.formats import format_of
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import LENGTH, Node, broadcast, compact, walk
from numtoolkit._graph.program import INDICES
from numtoolkit._graph.rows import in_rows, resized
from numtoolkit._graph.structure import unviewed
from numtoolkit._shrinking.axes import Axes, Factors, Pointer, shape_of

Positions = range | np.ndarray  # a range costs nothing on a huge axis
LARGEST_COPIED = 1 << 23  # input elements; more stay in the dump's file, and are not rerun
Tensors = Mapping[str, np.ndarray]
_SAME = 1e-11  # of the largest value: two float64 results that differ only in the order of sums


@dataclass(frozen=True, eq=False)
class Candidate:
    """Cutting a factor cuts every tensor that has it. Inputs keep the shapes a kernel takes."""

    axes: Axes
    output: str  # the one that fails
    inputs: Mapping[str, Array]  # on their device until the first cut
    independent: Shape  # the factors along which each part of the output needs only its own inputs
    mixed: Shape  # the others that may be cut, the longest first
    kept: tuple[Positions, ...]  # of each factor: where they were in the original, or in `unmerged`
    is_recorded: bool = True  # whether its output is still a part of the dump's
    merged: Shape = ()  # the factors of `unmerged` that were laid end to end along the last of them
    unmerged: "Candidate | None" = None

    @classmethod
    def of(cls, case: Case, output: str) -> "Candidate":
        axes = Axes(case)
        # Without the code, the one program must serve for every output that a kernel returns.
        is_alone = case._has_code or case._is_backward
        apart = axes.independent([output] if is_alone else case._program.outputs)
        mixed = [factor for factor in axes.free if case._has_code and factor not in apart]
        mixed.sort(key=lambda factor: -axes.lengths[factor])
        return cls(axes, output, case.inputs, apart, tuple(mixed), tuple(map(range, axes.lengths)))

    @cached_property
    def lengths(self) -> Shape:
        return tuple(map(len, self.kept))

    @property
    def has_rows(self) -> bool:
        return self.axes.case._problems[self.output].rows is not None

    @property
    def simplifiable(self) -> list[str]:
        """The inputs whose values may change. Outside rows, integers may be unseen offsets."""
        axes, follows_values = self.axes, self.axes.case._program.follows_values
        if self.has_rows and not follows_values:
            return [name for name in self.inputs if name not in axes.pointers]
        return [] if follows_values and not axes.case._has_code else axes.floats

    @property
    def elements(self) -> int:
        return sum(tensor.size for tensor in self.inputs.values())

    @cached_property
    def nonzero(self) -> int:
        return sum(int(np.count_nonzero(native(tensor))) for tensor in self.inputs.values())

    def unfolded(self, name: str) -> tuple[Factors, np.ndarray]:
        """Return an input's factors, if they fit its shape, and it with an axis for each."""
        axes, tensor = self.axes.inputs[name], self.inputs[name]
        if shape_of(axes, self.lengths) != tensor.shape:
            return (), tensor
        return (factors := sum(axes, ())), tensor.reshape([self.lengths[f] for f in factors])

    def take(self, cuts: Mapping[int, Positions]) -> "Candidate":
        """Return it with only these positions along some factors."""
        lengths, axes = self.lengths, self.axes
        chosen = [cuts.get(factor, range(length)) for factor, length in enumerate(lengths)]
        inputs = {n: part_of(t, axes.inputs[n], chosen, lengths) for n, t in self.inputs.items()}
        for name, pointer in axes.pointers.items():
            if cuts.keys() & pointer.axis:
                left = np.asarray(positions_along(pointer.axis, chosen, lengths))
                (length,) = shape_of([pointer.axis], lengths)
                inputs[name] = _followed(inputs[name], pointer, left, length)
        # An output's length may be no product of the inputs', as a convolution's is not.
        if axes.case._has_code and len(axes.spanned(inputs)) > len(axes.spanned(axes.arguments)):
            for name, node in axes.seeded(axes.forward(inputs)).items():
                if inputs[name].ndim == node.ndim:
                    inputs[name] = np.asarray(inputs[name][tuple(map(slice, node.shape))])
        kept = [_picked(own, cuts[f]) if f in cuts else own for f, own in enumerate(self.kept)]
        return replace(self, inputs=inputs, kept=tuple(kept))

    def merge(self, factors: Shape) -> "Candidate | None":
        """Return it with the factors laid end to end, or None if an input has only some of them."""
        long = sorted(factor for factor in factors if self.lengths[factor] > 1)
        if len(long) < 2 or not self.has_rows or not self.elements or self.axes.pointers:
            return None
        lengths = [1 if factor in long else n for factor, n in enumerate(self.lengths)]
        lengths[long[-1]] = math.prod(self.lengths[factor] for factor in long)
        inputs = dict(self.inputs)
        for name in inputs:
            own, tensor = self.unfolded(name)
            if places := [place for f in long for place, one in enumerate(own) if one == f]:
                if [own[place] for place in places] != long:
                    return None
                ends = range(-len(long), 0)
                moved = np.moveaxis(tensor, places, ends)
                laid = moved.reshape(*moved.shape[: -len(long)], *(lengths[f] for f in long))
                shape = shape_of(self.axes.inputs[name], tuple(lengths))
                inputs[name] = np.moveaxis(laid, ends, places).reshape(shape)
        kept = tuple(map(range, lengths))
        return replace(self, inputs=inputs, kept=kept, merged=tuple(long), unmerged=self)

    def with_input(self, name: str, tensor: np.ndarray) -> "Candidate":
        return replace(self, inputs={**self.inputs, name: tensor})

    def factored(self, axis: Factors, position: int) -> dict[int, int]:
        """Return a position on an axis as one along each of its factors."""
        places = np.unravel_index(position, [self.lengths[factor] for factor in axis])
        return dict(zip(axis, map(int, places), strict=True))

    def source_of(self, axes: Sequence[Factors], index: Shape) -> Shape:
        """Return where an element of a tensor with these axes was in the original."""
        parts = list(map(self.factored, axes, index))
        whole = {factor: at for part in parts for factor, at in part.items()}
        # A square mask has one factor on two axes, at different positions.
        return tuple(map(self._source, axes, (whole | part for part in parts)))

    def _source(self, axis: Factors, along: Mapping[int, int]) -> int:
        uncut = {f: int(own[along.get(f, 0)]) for f, own in enumerate(self.kept) if len(own)}
        if (earlier := self.unmerged) is not None:
            apart = earlier.factored(self.merged, uncut[self.merged[-1]])
            return earlier._source(axis, uncut | apart)
        lengths = [self.axes.lengths[factor] for factor in axis]
        return offset_of(tuple(lengths), [uncut[factor] for factor in axis])

    def is_simpler_than(self, other: "Candidate") -> bool:
        """Return whether it is earlier in an order with no endless descent, so shrinking ends."""
        if self.elements != other.elements:
            return self.elements < other.elements
        if self.nonzero != other.nonzero:
            return self.nonzero < other.nonzero
        return self._intricacy < other._intricacy

    @cached_property
    def _intricacy(self) -> tuple[int, ...]:
        """Significant bits, then distance from 1, then minus signs, then distance from index 0."""
        totals = np.zeros(4, np.int64)
        for tensor in map(native, self.inputs.values()):
            positions = np.flatnonzero(tensor)
            values = widened(tensor.flat[positions])
            # NaN and the infinities count as more intricate than any number.
            fraction, exponent = np.frexp(np.where(np.isfinite(values), values, 2.0**1023 / 3))
            digits = np.ldexp(abs(fraction), 53).astype(np.int64)
            bits = 53 - np.bitwise_count((digits & -digits) - 1).astype(np.int64)
            totals += [bits.sum(), abs(exponent - 1).sum(), (values < 0).sum(), positions.sum()]
        return tuple(totals.tolist())

    def digest(self) -> bytes:
        summary = hashlib.sha256(repr(self.lengths).encode())
        for tensor in self.inputs.values():
            summary.update(np.ascontiguousarray(bits_of(tensor)).data)
        for own in self.kept if self.is_recorded else ():
            summary.update(repr(own).encode() if isinstance(own, range) else own.tobytes())
        return summary.digest()


def _picked(old: Positions, picks: Positions) -> Positions:
    if isinstance(picks, range):
        return old[picks.start : picks.stop]
    return old.start + picks if isinstance(old, range) else old[picks]


def positions_along(axis: Factors, kept: Sequence[Positions], lengths: Shape) -> Positions:
    """Return the positions on an axis that those along its factors make."""
    found = kept[axis[0]] if axis else range(1)
    for factor in axis[1:]:
        found = np.add.outer(np.multiply(found, lengths[factor]), kept[factor]).ravel()
    return found


def part_of(
    tensor: Array, axes: Sequence[Factors], kept: Sequence[Positions], lengths: Shape
) -> np.ndarray:
    """Return what is kept of a tensor, as a view if it can be. An axis that fits no more stays."""
    sizes = zip(axes, shape_of(axes, lengths), tensor.shape, strict=True)
    picks = [positions_along(a, kept, lengths) if n == own else range(own) for a, n, own in sizes]
    if is_resident(tensor):
        return elements_at(tensor, np.ix_(*picks))
    runs = (slice(p.start, p.stop) if isinstance(p, range) else slice(None) for p in picks)
    tensor = tensor[*runs, ...]
    for place, own in enumerate(picks):
        tensor = tensor if isinstance(own, range) else tensor.take(own, place)
    return tensor  # type: ignore[no-any-return]


def _followed(values: np.ndarray, pointer: Pointer, kept: np.ndarray, length: int) -> np.ndarray:
    """Return each index moved with its position, or else to the next. Markers like -100 stay."""
    order = np.argsort(kept)
    wide = values.astype(np.int64)
    before = np.searchsorted(kept[order], wide)
    if pointer.is_count:
        moved = np.maximum(before, wide > 0)
    else:
        moved = order[np.minimum(before, len(kept) - 1)]
    is_inside = (wide >= 0) & (wide < length + pointer.is_count)
    return np.where(is_inside, moved, wide).astype(values.dtype)


def widened(tensor: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return tensor.astype(np.float64)


def bits_of(tensor: np.ndarray) -> np.ndarray:
    return native(tensor).view(f"u{tensor.itemsize}")


def standing_out(tensor: np.ndarray) -> np.ndarray:
    """Return where a tensor differs from a value that fills most of it; everywhere if none does."""
    bits = bits_of(tensor)
    if not bits.size:
        return np.ones(bits.shape, bool)
    # A value that fills more than half of a tensor is its median.
    differs = np.asarray(bits != np.partition(bits, bits.size // 2, axis=None)[bits.size // 2])
    return differs if 2 * np.count_nonzero(differs) < bits.size else np.ones(bits.shape, bool)


def _remade(
    axes: Axes, inputs: Tensors, lengths: Shape, output: str, outputs: Tensors, expected: Tensors
) -> Case | None:
    """Return the case with other tensors, or None if its op does not take them."""
    case, op = axes.case, axes.case._op
    if not case._has_code:
        call = replace(case._trace.call, inputs=inputs)
        trace = replace(case._trace, program=axes.resized(output, lengths), call=call)
        op = replace(case._function, _earlier=trace)
    try:
        made = case._replace(
            op=op,
            inputs={**case._absent, **inputs},
            actual=case._structured(outputs) if outputs else None,
            indices=outputs.get(INDICES),
            expected=case._structured(expected) if expected else None,
            destination=None,
        )
        return made if _has_valid_indices(made) else None
    except InputError:
        return None


def _has_valid_indices(case: Case) -> bool:
    """Return whether they are in range: a kernel on a GPU does not survive a stray one."""
    for node in case._program.nodes:
        if node.kind in ("gather", "scatter") and node.args[1].size:
            kinds = {one.kind for one in walk([node.args[1]])}
            if "input" in kinds and "argsort" not in kinds:
                length = (node.args[0] if node.kind == "gather" else node).shape[node.axis]
                index: Array = Evaluator(case._plain_inputs)(node.args[1]).value
                if not 0 <= index.min() <= index.max() < length:
                    return False
    return True


def awaiting_output(axes: Axes, inputs: Tensors, lengths: Shape, output: str = "") -> Case | None:
    """Return the case for other inputs, with zeros that say which outputs it has, in what types."""
    case, inputs = axes.case, {name: tensor.copy() for name, tensor in inputs.items()}
    names = [output] if case._is_backward and not case._has_code else case._outputs

    def made(shapes: Mapping[str, Shape]) -> Case | None:
        blanks = {name: np.zeros(shapes[name], case._outputs[name].dtype) for name in shapes}
        return _remade(axes, inputs, lengths, output, blanks, {})

    # The factors seldom miss an output's shape. Where they do, only a new trace has it.
    found = made({name: shape_of(axes.outputs[name], lengths) for name in names})
    if found is None and names and (bare := made({})):
        return made({name: bare._program.outputs[name].shape for name in names})
    return found


def recorded(candidate: Candidate) -> Case | None:
    """Return it with its part of the dump's output, or None unless that part stands alone."""
    axes, output, kept = candidate.axes, candidate.output, candidate.kept
    case, is_small = axes.case, candidate.elements <= LARGEST_COPIED

    def own(tensor: np.ndarray) -> np.ndarray:
        return tensor.copy() if is_small else tensor

    def cut(tensors: Tensors) -> Tensors:
        names = [name for name in tensors if name == output or INDICES in case._outputs]
        return {n: own(part_of(tensors[n], axes.outputs[n], kept, axes.lengths)) for n in names}

    inputs = {name: own(tensor) for name, tensor in candidate.inputs.items()}
    made = _remade(axes, inputs, candidate.lengths, output, cut(case._outputs), cut(case._expected))
    if made is None or (candidate.has_rows and _are_alike(made, case, output)):
        return made
    box = tuple(boxes.span_of(positions_along(a, kept, axes.lengths)) for a in axes.outputs[output])
    before: Array = Evaluator(case._plain_inputs)(case._program.outputs[output], box).value
    now: Array = Evaluator(made._plain_inputs)(made._program.outputs[output]).value
    size = np.abs(before).max(initial=0, where=np.isfinite(before))
    return made if np.allclose(now, before, 0, _SAME * size, equal_nan=True) else None


def _are_alike(a: Case, b: Case, output: str) -> bool:
    """Return whether two graphs have the same numbers and constants, which lengths may change."""

    def numbers(case: Case) -> set[object]:
        nodes = (n for n in case._problems[output].nodes if n.kind in ("number", "constant"))
        return {n.name or (n if n.format else repr(n.value)) for n in nodes if n.name != LENGTH}

    return numbers(a) == numbers(b)


def live(kernel: Kernel, candidate: Candidate) -> Case | None:
    axes, original = candidate.axes, candidate.axes.case
    if not (case := awaiting_output(axes, candidate.inputs, candidate.lengths, candidate.output)):
        return None
    if (view := original.destination) is not None:
        (shape,) = (blank.shape for blank in case._values.values())
        smaller = Destination(view.before, view.before, shape, view.strides, view.offset)
        case = case._replace(actual=None, destination=smaller)
    case = with_output_of(kernel, case)
    for name in case._values.keys() & original._values.keys():
        before, now = (format_of(one._values[name].dtype) for one in (original, case))
        if now != before:
            raise InputError(f"The kernel gave {now} on {case}, but {before} on the original.")
    return case


def modelled(model: Problem, candidate: Candidate) -> Case | None:
    """Return it with the output of a portable model, or None if that cannot follow it there."""
    axes, output = candidate.axes, candidate.output
    if not (case := awaiting_output(axes, candidate.inputs, candidate.lengths, output)):
        return None
    new = case._problems[output]
    views = {unviewed(view).name: view for view in _views(new.root)}
    has_all = all(unviewed(view).name in views for view in _views(model.root))
    if new.rows is None or not (has_all and _are_alike(case, axes.case, output)):
        return None

    def place(view: Node) -> Node:
        name, numerics = unviewed(view).name, unviewed(view).numerics
        return rewrites.each(views[name], lambda n: not n.args, lambda n: n.but(numerics=numerics))

    root = broadcast(resized(model.root, new.rows, place), new.shape)
    actual = replay(new.but(root=root, store=model.store)).reshape(case._type_of(output)[0])
    case = with_outputs(case, case._structured({output: actual}))
    return case._replace(origin=case.origin | {"actual": "model"})


def is_portable(model: Problem, problem: Problem) -> bool:
    """Return whether a model predicts other inputs: it must read each tensor as the op does."""
    if problem.rows is None or model.actual is not problem.actual or not in_rows(model.root):
        return False

    def layouts(root: Node) -> set[tuple[object, ...]]:
        return {tuple((n.name, n.axes, n.shape) for n in walk([view])) for view in _views(root)}

    own, names = layouts(problem.root), {unviewed(view).name for view in _views(problem.root)}
    positions = {view.shape for view in _views(model.root, ("positions",))}
    is_along_rows = positions <= {problem.rows.positions().shape}
    return layouts(model.root) <= own and len(own) == len(names) and is_along_rows


def _views(root: Node, kinds: tuple[str, ...] = ("input", "constant")) -> list[Node]:
    """Return the leaves of some kinds, as they lie in the frame of a normal form."""
    nodes = walk([root], stop=lambda node: node.is_stored)
    return [compact(node) for node in nodes if node.is_stored and unviewed(node).kind in kinds]
