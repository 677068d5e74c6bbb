"""The lengths of a case's inputs that can change, and which must change together.

An axis is a product of factors, the outermost first. So heads in groups are two factors, of which
the keys have only one, and the halves of a rotary embedding are a fixed 2 and a free factor.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._engine.boxes import axis_groups
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._floats.formats import format_of
from numtoolkit._graph.nodes import NEW, Node, broadcast, compact, walk
from numtoolkit._graph.program import Program
from numtoolkit._graph.structure import number_in, passed_on, unviewed
from numtoolkit._importers.tracing import GRAD_OUTPUT, seed_name
from numtoolkit._wording import listing

Factors: TypeAlias = tuple[int, ...]  # factors; an axis of length 1 has none
_LEAST_NAMED = 16  # a parameter that equals a shorter length is likelier a coincidence


@dataclass(frozen=True)
class Pointer:
    """What the values of an integer input mean: positions along an axis, or how many of them."""

    axis: Factors
    is_count: bool = False


class Ties:
    """Nodes that depend on no input tie nothing, since a function builds them to fit."""

    def __init__(self, inputs: Mapping[str, Array]) -> None:
        self.lengths: list[int] = []
        self.inputs = {name: list(map(self.new, tensor.shape)) for name, tensor in inputs.items()}
        self.nodes: dict[Node, list[Factors]] = {}
        self.pointers: dict[str, Pointer] = {}
        self.fixed: list[int] = []
        # The factors along which a node combines, moves or tells apart its elements.
        self.mixed: dict[Node, list[int]] = defaultdict(list)
        self._parts: dict[int, Factors] = {}

    def new(self, length: int) -> Factors:
        if length == 1:
            return ()
        self.lengths.append(length)
        return (len(self.lengths) - 1,)

    def factors(self, axis: Iterable[int]) -> Factors:
        """Return the factors of an axis, as far as they have been split and joined by now."""
        found, pending = [], list(axis)[::-1]
        while pending:
            if (factor := pending.pop()) in self._parts:
                pending += self._parts[factor][::-1]
            else:
                found.append(factor)
        return tuple(found)

    def join(self, a: Iterable[int], b: Iterable[int]) -> Factors:
        """Make two axes of one length the same, and return the factors that do not line up."""
        a, b = self.factors(a), self.factors(b)
        for end in (0, -1):
            while a and b:
                small, large = sorted((a[end], b[end]), key=lambda f: (self.lengths[f], f))
                if small == large:
                    a, b = (a[:-1], b[:-1]) if end else (a[1:], b[1:])
                    continue
                if not self.lengths[small] or self.lengths[large] % self.lengths[small]:
                    break
                rest = self.new(self.lengths[large] // self.lengths[small])
                self._parts[large] = (*rest, small) if end else (small, *rest)
                a, b = self.factors(a), self.factors(b)
        return (*a, *b)

    def follow(self, roots: Iterable[Node]) -> None:
        for node in walk(roots):
            if node.kind == "input":
                self.nodes[node] = self.inputs[node.name]
            elif node not in self.nodes and any(arg in self.nodes for arg in node.args):
                self.nodes[node] = self._axes_of(node)

    def _axes_of(self, node: Node) -> list[Factors]:
        if node.kind == "permute":
            pairs = zip(node.axes, node.shape, strict=True)
            return [self.new(n) if a == NEW else self.nodes[node.args[0]][a] for a, n in pairs]
        axes = [self.new(length) for length in node.shape]
        if node.kind == "reshape":
            given = self.nodes[node.args[0]]
            for old, new in axis_groups(node.args[0].shape, node.shape):
                self._tie(node, sum(given[old], ()), sum(axes[new], ()))
            return axes
        for place, axis in enumerate(axes):
            if place in node.axes:
                self._along(node, place, axis)
                continue
            for arg in node.args:
                if arg in self.nodes:
                    self._tie(node, self.nodes[arg][place], axis)
                elif compact(arg).shape[place] > 1:
                    self.mixed[node] += axis
        if node.is_map("less", "less_equal", "equal"):
            self._compared(node, axes)
        return axes

    def _tie(self, node: Node, *axes: Factors) -> None:
        for axis in axes[1:]:
            self.mixed[node] += self.join(axes[0], axis) if axes[0] and axis else ()

    def _along(self, node: Node, place: int, axis: Factors) -> None:
        """Tie the axis that a node sums, scans, sorts, picks or joins along."""
        given = [self.nodes[arg][place] if arg in self.nodes else () for arg in node.args]
        if node.kind == "gather":
            self._tie(node, axis, given[1])
            self._gathered(node, given[0], axis)
            self.mixed[node] += given[0] + (() if given[1] else axis)
            return
        self.mixed[node] += sum(given, axis)
        given, lengths = list(filter(None, given)), {arg.shape[place] for arg in node.args}
        if node.kind != "concatenate":
            is_kept = node.kind in ("scan", "argsort") and lengths == {node.shape[place]}
            self._tie(node, *given, axis if is_kept else ())
        elif given and len(lengths) == 1:
            self._tie(node, *given)
            self._tie(node, axis, self._fixed(len(node.args)) + given[0])
        if node.kind == "scatter":
            self._point(node.args[1], axis)

    def _gathered(self, node: Node, source: Factors, axis: Factors) -> None:
        """Tie one of several equal chunks, every n-th element, or what an input picks."""
        index, length = unviewed(node.args[1]), node.args[0].shape[node.axis]
        count = node.shape[node.axis]
        if node.args[1] in self.nodes:
            self._point(node.args[1], source)
        elif count > 1 and index.shape == (count,) and not length % count:
            stride = length // count
            if index.kind == "positions" and not index.value % count:
                self._tie(node, source, self._fixed(stride) + axis)
            elif index.kind == "constant" and (np.diff(index.value) == stride).all():
                self._tie(node, source, axis + self._fixed(stride))

    def _fixed(self, length: int) -> Factors:
        self.fixed += (axis := self.new(length))
        return axis

    def _point(self, index: Node, axis: Factors) -> None:
        """Note the inputs that point at an axis. `row * width + column` splits it in two."""
        terms = list(_terms(index))
        strides = sorted({stride for _, stride in terms} | {1}, reverse=True)
        length = math.prod(self.lengths[factor] for factor in axis)
        spans = list(zip([length, *strides], strides, strict=False))
        if length > 1 and not any(outer % stride for outer, stride in spans):
            parts = {stride: self.new(outer // stride) for outer, stride in spans}
            self.join(axis, sum(parts.values(), ()))
            for term, stride in terms:
                if term.kind == "input":
                    self.pointers.setdefault(term.name, Pointer(parts[stride]))

    def _compared(self, node: Node, axes: list[Factors]) -> None:
        """Note an input that is compared with positions: lengths that mask, or a one-hot target."""
        for side, (positions, other) in enumerate((node.args, node.args[::-1])):
            long = [place for place, length in enumerate(positions.shape) if length > 1]
            if len(long) == 1 and [_counts_up(term) for term, _ in _terms(positions)] == [True]:
                is_count = node.op == ("less", "less_equal")[side]
                for term, stride in _terms(other):
                    if term.kind == "input" and stride == 1:
                        self.pointers.setdefault(term.name, Pointer(axes[long[0]], is_count))


def _terms(index: Node) -> Iterator[tuple[Node, int]]:
    """Yield the integer leaves that an index adds up, each with its multiplier."""
    pending, seen = [(index, 1)], set()
    while pending:
        if (term := pending.pop()) in seen:
            continue
        seen.add(term)
        node, stride = term
        fmt = None if node.args else node.format
        numbers = [number_in(arg) or 0.0 for arg in node.args] if node.is_map("mul") else [0.0]
        if (times := max(numbers)) >= 1 and times.is_integer():
            pending.append((node.args[1 - numbers.index(times)], stride * int(times)))
        elif node.kind == "convert" or node.is_map("add"):
            pending += [(arg, stride) for arg in node.args]
        elif node.kind == "positions" or (fmt and fmt.is_integer and not fmt.is_bool):
            yield node, stride
        else:
            pending += [(arg, stride) for arg in passed_on(node)]


def _counts_up(term: Node) -> bool:
    is_range = term.kind == "constant" and np.array_equal(np.ravel(term.value), range(term.size))
    return is_range or term.kind == "positions"


class Axes:
    """Every tensor of a case in terms of one list of factors."""

    def __init__(self, case: Case) -> None:
        self.case, self.arguments = case, case._trace.call.arguments
        self.floats = [n for n, t in case.inputs.items() if not format_of(t.dtype).is_integer]
        self._ties = Ties(case.inputs)
        self._ties.follow(case._program.outputs.values())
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
        self.inputs = {name: list(map(ties.factors, own)) for name, own in ties.inputs.items()}
        self.outputs = {
            name: list(map(ties.factors, ties.nodes.get(node) or map(ties.new, node.shape)))
            for name, node in case._program.outputs.items()
        }
        self.lengths = tuple(ties.lengths)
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


def shape_of(axes: Iterable[Factors], lengths: Shape) -> Shape:
    return tuple(math.prod(lengths[factor] for factor in axis) for axis in axes)
