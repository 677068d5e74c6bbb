"""The lengths of a function's inputs that can change, and which must change together."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from numtoolkit._case.function_case import FunctionCase
from numtoolkit._floats.arrays import Shape
from numtoolkit._floats.formats import format_of
from numtoolkit._graph.nodes import Node, walk
from numtoolkit._graph.program import Program
from numtoolkit._importers.tracing import GRAD_OUTPUT, seed_name
from numtoolkit._shrinking.programs.retracing import forward_program
from numtoolkit._shrinking.programs.ties import Axis, Pointer, Ties
from numtoolkit._wording import listing

_LEAST_NAMED = 16  # a parameter that equals a shorter length is likelier a coincidence


@dataclass(frozen=True, eq=False)
class Axes:
    """Every tensor of a case in terms of one list of factors."""

    case: FunctionCase
    _ties: Ties

    @classmethod
    def of(cls, case: FunctionCase) -> "Axes":
        ties = Ties()
        for name, tensor in case.inputs.items():
            ties.of_input(name, tensor.shape)
        ties.follow(case._program.outputs.values())
        for name, node in case._program.outputs.items():
            ties.outputs[name] = ties.nodes.get(node) or list(map(ties.new, node.shape))
        if case._is_backward:
            _tie_gradients(case, ties)
        _tie_twins(ties, case._trace.call.arguments)
        if case._has_code:
            _tie_by_tracing(cls(case, ties))
        return cls(case, ties)

    @property
    def lengths(self) -> Shape:
        return tuple(self._ties.lengths)

    @cached_property
    def inputs(self) -> dict[str, list[Axis]]:
        return {name: self._resolved(axes) for name, axes in self._ties.inputs.items()}

    @cached_property
    def outputs(self) -> dict[str, list[Axis]]:
        return {name: self._resolved(axes) for name, axes in self._ties.outputs.items()}

    @cached_property
    def pointers(self) -> dict[str, Pointer]:
        pointers = self._ties.pointers.items()
        return {name: Pointer(self._ties.factors(p.axis), p.is_count) for name, p in pointers}

    def of_node(self, node: Node) -> list[Axis] | None:
        """None if it depends on no input."""
        return self._resolved(self._ties.nodes[node]) if node in self._ties.nodes else None

    def _resolved(self, axes: Iterable[Axis]) -> list[Axis]:
        return [self._ties.factors(axis) for axis in axes]

    @cached_property
    def free(self) -> Shape:
        """The factors worth trying at other lengths. The function may still refuse some."""
        case, fixed = self.case, set(self._ties.factors(self._ties.fixed))
        arguments = case._trace.call.arguments
        unread = [n for n in arguments if _is_integer(case, n) and n not in self.pointers]
        if case._program.follows_values and unread:
            # They may be offsets that it slices by, which a shorter tensor would put out of range.
            fixed |= self._mixed(case._program.outputs) | set(self._spanned(unread))
        named = [n for n in case.params.values() if isinstance(n, int) and n >= _LEAST_NAMED]
        lengths = self._ties.lengths
        loose = (f for f in self._spanned(arguments) if lengths[f] not in (0, *named))
        return tuple(factor for factor in loose if factor not in fixed)

    def _spanned(self, names: Iterable[str]) -> Shape:
        return tuple(dict.fromkeys(f for n in names for axis in self.inputs[n] for f in axis))

    def _mixed(self, outputs: Iterable[str]) -> set[int]:
        nodes = walk(self.case._program.outputs[name] for name in outputs)
        return set(self._ties.factors(f for s in nodes for f in self._ties.mixed.get(s, ())))

    def independent(self, outputs: Collection[str]) -> Shape:
        """The free factors along which each part of these outputs needs only its own inputs."""
        every = [self.outputs[name] for name in outputs]
        if not self.case._has_code:
            # A mean over the batch leaves its length in the gradient, as a plain number.
            arguments = self.case._trace.call.arguments
            every += [axes for name, axes in self.inputs.items() if name not in arguments]
        mixed = self._mixed(outputs)
        shared = (f for f in self.free if all(f in sum(axes, ()) for axes in every))
        return tuple(factor for factor in shared if factor not in mixed)

    def shapes(self, lengths: Shape) -> dict[str, Shape]:
        """Of the inputs, with these lengths for the factors."""
        return {name: shape_of(axes, lengths) for name, axes in self.inputs.items()}

    def changed(self, lengths: Mapping[int, int]) -> Shape:
        return tuple(lengths.get(factor, own) for factor, own in enumerate(self.lengths))

    def program_at(self, lengths: Shape) -> Program | None:
        """The forward pass, or None if the function does not take such shapes."""
        shapes, inputs = self.shapes(lengths), self.case.inputs
        blanks = {n: np.broadcast_to(np.zeros((), t.dtype), shapes[n]) for n, t in inputs.items()}
        return forward_program(self.case, blanks)

    def shown(self, factor: int, lengths: Shape) -> tuple[str, int]:
        """The axis of the inputs that shows a factor best, in words, and its length."""
        arguments = self.case._trace.call.arguments
        spots = [(n, *at) for n in arguments for at in enumerate(self.inputs[n]) if factor in at[1]]
        _, place, axis = min(spots, key=lambda spot: len(spot[2]))
        names = [name for name, *at in spots if at == [place, axis]]
        return f"axis {place} of {listing(names, 4)}", shape_of([axis], lengths)[0]


def shape_of(axes: Iterable[Axis], lengths: Shape) -> Shape:
    return tuple(math.prod(lengths[factor] for factor in axis) for axis in axes)


def _is_integer(case: FunctionCase, name: str) -> bool:
    return format_of(case.inputs[name].dtype).is_integer


def _tie_gradients(case: FunctionCase, ties: Ties) -> None:
    """A gradient need not read every input, so the forward pass is followed too."""
    pairs = dict(case._program.outputs)
    if case._has_code and (forward := forward_program(case, case.inputs)) is not None:
        ties.follow(forward.outputs.values())
        pairs |= seeded_outputs(case, forward)
    for name, node in pairs.items():
        if name in ties.inputs and node in ties.nodes:
            long = (filter(None, axes) for axes in (ties.inputs[name], ties.nodes[node]))
            for a, b in zip(*long, strict=True):
                ties.join(a, b)


def seeded_outputs(case: FunctionCase, forward: Program) -> dict[str, Node]:
    """The forward pass's outputs, by the names of the inputs that are their gradients."""
    if not case._is_backward:
        return {}
    if GRAD_OUTPUT in case.inputs:
        return {GRAD_OUTPUT: next(iter(forward.outputs.values()))}
    return {seed_name(n): s for n, s in forward.outputs.items() if seed_name(n) in case.inputs}


def _tie_twins(ties: Ties, arguments: Iterable[str]) -> None:
    """Equal lengths that always stand in the same place, as those of queries and keys do.

    The function would take unequal ones, but a kernel may read just one of them.
    """
    places: dict[int, list[tuple[int, int] | None]] = defaultdict(list)
    for axes in (ties.inputs[name] for name in arguments):
        for place, axis in enumerate(map(ties.factors, axes)):
            for factor in axis:
                places[factor].append((place, place - len(axes)) if len(axis) == 1 else None)
    first: dict[tuple[int, int], int] = {}
    for factor, spots in places.items():
        for counted_from in zip(*filter(None, spots), strict=True) if all(spots) else ():
            if len(set(counted_from)) == 1:
                twin = first.setdefault((ties.lengths[factor], counted_from[0]), factor)
                ties.join([twin], [factor])


def _tie_by_tracing(axes: Axes) -> None:
    """Equal lengths that the function lets change only together, as logits and shifted labels."""
    equal: dict[int, list[int]] = defaultdict(list)
    for factor in axes.free:
        equal[axes.lengths[factor]].append(factor)

    def takes_half(factors: list[int]) -> bool:
        halves = {factor: (axes.lengths[factor] + 1) // 2 for factor in factors}
        return axes.program_at(axes.changed(halves)) is not None

    stuck = [[f for f in same if not takes_half([f])] for same in equal.values() if len(same) > 1]
    for first, *rest in [same for same in stuck if len(same) > 1 and takes_half(same)]:
        for factor in rest:
            axes._ties.join([first], [factor])
