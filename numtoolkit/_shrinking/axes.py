"""The lengths of a case's inputs that can change, and which must change together."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._floats.formats import format_of
from numtoolkit._graph.nodes import Node, broadcast, compact, walk
from numtoolkit._graph.program import Program
from numtoolkit._importers.tracing import GRAD_OUTPUT, seed_name
from numtoolkit._shrinking.ties import Axis, Pointer, Ties
from numtoolkit._wording import listing

_LEAST_NAMED = 16  # a parameter that equals a shorter length is likelier a coincidence


class Axes:
    """Every tensor of a case in terms of one list of factors."""

    def __init__(self, case: Case) -> None:
        self.case, self.arguments = case, case._trace.call.arguments
        self.floats = [n for n, t in case.inputs.items() if not format_of(t.dtype).is_integer]
        self._ties = ties = Ties()
        for name, tensor in case.inputs.items():
            ties.of_input(name, tensor.shape)
        ties.follow(case._program.outputs.values())
        for name, node in case._program.outputs.items():
            ties.outputs[name] = ties.nodes.get(node) or list(map(ties.new, node.shape))
        if case._is_backward:
            self._tie_gradients()
        self._tie_twins()
        self._settle()
        if case._has_code:
            self._tie_by_tracing()
            self._settle()

    def _settle(self) -> None:
        """Read the ties so far. `free` has the factors that are worth trying at other lengths."""
        case, ties = self.case, self._ties
        self.lengths = tuple(ties.lengths)
        self.inputs = {name: list(map(ties.factors, own)) for name, own in ties.inputs.items()}
        self.outputs = {name: list(map(ties.factors, own)) for name, own in ties.outputs.items()}
        self.pointers = {
            n: Pointer(ties.factors(p.axis), p.is_count) for n, p in ties.pointers.items()
        }
        fixed = set(ties.factors(ties.fixed))
        unread = [name for name in self.arguments if name not in (*self.floats, *self.pointers)]
        if case._program.follows_values and unread:
            # They may be offsets that it slices by, which a shorter tensor would put out of range.
            fixed |= self._mixed(case._program.outputs) | set(self.spanned(unread))
        named = [n for n in case.params.values() if isinstance(n, int) and n >= _LEAST_NAMED]
        loose = (f for f in self.spanned(self.arguments) if self.lengths[f] not in (0, *named))
        self.free = tuple(factor for factor in loose if factor not in fixed)

    def spanned(self, names: Iterable[str]) -> Shape:
        return tuple(dict.fromkeys(f for n in names for axis in self.inputs[n] for f in axis))

    def _mixed(self, outputs: Iterable[str]) -> set[int]:
        nodes = walk(self.case._program.outputs[name] for name in outputs)
        return set(self._ties.factors(f for node in nodes for f in self._ties.mixed.get(node, ())))

    def independent(self, outputs: Collection[str]) -> Shape:
        """Return the free factors along which each part of the outputs has inputs of its own."""
        every = [self.outputs[name] for name in outputs]
        if not self.case._has_code:
            # A mean over the batch leaves its length in the gradient, as a plain number.
            every += [axes for name, axes in self.inputs.items() if name not in self.arguments]
        mixed = self._mixed(outputs)
        shared = (f for f in self.free if all(f in sum(axes, ()) for axes in every))
        return tuple(factor for factor in shared if factor not in mixed)

    def changed(self, lengths: Mapping[int, int]) -> Shape:
        return tuple(lengths.get(factor, own) for factor, own in enumerate(self.lengths))

    def shown(self, factor: int, lengths: Shape) -> tuple[str, int]:
        """Return the axis of the inputs that shows a factor best, in words, and its length."""
        spots = [
            (n, *at) for n in self.arguments for at in enumerate(self.inputs[n]) if factor in at[1]
        ]
        _, place, axis = min(spots, key=lambda spot: len(spot[2]))
        names = [name for name, *at in spots if at == [place, axis]]
        return f"axis {place} of {listing(names, 4)}", shape_of([axis], lengths)[0]

    def forward(self, inputs: Mapping[str, Array]) -> Program | None:
        """Return the forward pass for other inputs, or None if the op refuses them."""
        call, arguments = self.case._trace.call, {name: inputs[name] for name in self.arguments}
        call = replace(call, inputs=arguments, gradients=None, follows_values=False, formats={})
        try:
            return replace(self.case._function, _earlier=None)._trace(call).program
        except InputError:
            return None

    def forward_at(self, lengths: Shape) -> Program | None:
        zeros = ((name, np.zeros((), tensor.dtype)) for name, tensor in self.case.inputs.items())
        return self.forward(
            {n: np.broadcast_to(z, shape_of(self.inputs[n], lengths)) for n, z in zeros}
        )

    def seeded(self, forward: Program | None) -> dict[str, Node]:
        """Return a forward pass's outputs, by the names of the inputs that are their gradients."""
        if forward is None or not self.case._is_backward:
            return {}
        if GRAD_OUTPUT in self.case.inputs:
            return {GRAD_OUTPUT: next(iter(forward.outputs.values()))}
        seeds = {seed_name(name): node for name, node in forward.outputs.items()}
        return {name: node for name, node in seeds.items() if name in self.case.inputs}

    def resized(self, output: str, lengths: Shape) -> Program:
        """Return the program for other lengths of its independent factors, with no new trace."""
        program, tied = self.case._program, self._ties.nodes
        if self.case._is_backward:
            program = replace(program, outputs={output: program.outputs[output]})

        def change(old: Node, new: Node) -> Node:
            if old not in tied:
                return new
            shape = shape_of(map(self._ties.factors, tied[old]), lengths)

            def fitted(before: Node, arg: Node) -> Node:
                # A constant does not vary along what is cut, but may have been broadcast along it.
                if before in tied:
                    return arg
                sizes = enumerate(zip(arg.shape, shape, strict=True))
                return broadcast(
                    compact(arg), [n if p in old.axes else min(n, m) for p, (n, m) in sizes]
                )

            return new.but(shape=shape, args=tuple(map(fitted, old.args, new.args)))

        return program.rewritten(change)

    def _tie_gradients(self) -> None:
        """Follow the forward pass too, since a gradient need not read every input."""
        ties, forward = self._ties, self.forward(self.case.inputs) if self.case._has_code else None
        ties.follow(forward.outputs.values() if forward else ())
        for name, node in {**self.case._program.outputs, **self.seeded(forward)}.items():
            if name in ties.inputs and node in ties.nodes:
                long = (filter(None, axes) for axes in (ties.inputs[name], ties.nodes[node]))
                for a, b in zip(*long, strict=True):
                    ties.join(a, b)

    def _tie_twins(self) -> None:
        """Tie equal lengths that always stand in the same place, as queries' and keys' do.

        The op would take unequal ones, but a kernel may read just one of them.
        """
        ties = self._ties
        places: dict[int, list[tuple[int, int] | None]] = defaultdict(list)
        for axes in (ties.inputs[name] for name in self.arguments):
            for place, axis in enumerate(map(ties.factors, axes)):
                for factor in axis:
                    places[factor].append((place, place - len(axes)) if len(axis) == 1 else None)
        first: dict[tuple[int, int], int] = {}
        for factor, spots in places.items():
            for counted_from in zip(*filter(None, spots), strict=True) if all(spots) else ():
                if len(set(counted_from)) == 1:
                    twin = first.setdefault((ties.lengths[factor], counted_from[0]), factor)
                    ties.join([twin], [factor])

    def _tie_by_tracing(self) -> None:
        """Tie equal lengths that the op lets change only together, as logits and shifted labels."""
        equal: dict[int, list[int]] = defaultdict(list)
        for factor in self.free:
            equal[self.lengths[factor]].append(factor)

        def takes_half(factors: list[int]) -> bool:
            halves = {factor: (self.lengths[factor] + 1) // 2 for factor in factors}
            return self.forward_at(self.changed(halves)) is not None

        stuck = [[f for f in same if not takes_half([f])] for same in equal.values() if same[1:]]
        for first, *rest in [same for same in stuck if same[1:] and takes_half(same)]:
            for factor in rest:
                self._ties.join([first], [factor])


def shape_of(axes: Iterable[Axis], lengths: Shape) -> Shape:
    return tuple(math.prod(lengths[factor] for factor in axis) for axis in axes)
