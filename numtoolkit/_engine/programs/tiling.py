"""Evaluate a part of a node, cut into tiles so that no intermediate is held whole."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from numtoolkit._engine.host.threaded import threaded
from numtoolkit._engine.programs import boxes
from numtoolkit._engine.programs.boxes import Box, volume
from numtoolkit._engine.programs.compiling import can_compile, described, run_compiled
from numtoolkit._engine.programs.views import viewed
from numtoolkit._engine.threads import host_workers, in_order
from numtoolkit._floats.arrays import Array, widen
from numtoolkit._graph.nodes import VIEWS, Node
from numtoolkit._interpreters.variance import Spread, Values, Variances

_HOST_TILE, _DEVICE_TILE = 1 << 18, 1 << 25  # elements; on the host, what stays in a cache
_LARGEST_UNCUT = 1 << 20  # up to which a long row is held whole, and not computed again
_FEWEST_ROWS = 64  # of a tile of a product, below which BLAS only waits for memory
_FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True, eq=False)
class Evaluator:
    inputs: Mapping[str, Array]
    arithmetic: Values | Variances = field(default_factory=Values)
    known: dict[Node, tuple[Box, Spread]] = field(default_factory=dict)
    tile: int | None = None
    is_outermost: bool = True  # only one loop over tiles is shared among threads
    is_threaded: bool = False  # whether PyTorch's threads share each step

    @property
    def _limit(self) -> int:
        return self.tile or (_HOST_TILE if self.arithmetic.xp is np else _DEVICE_TILE)

    def __call__(self, node: Node, box: Box | None = None) -> Spread:
        """The float64 value, and what else the arithmetic carries."""
        box = boxes.whole(node.shape) if box is None else box
        with np.errstate(all="ignore"):
            return _wide(self._evaluate(node, box))

    def remembering(self, node: Node, box: Box) -> "Evaluator":
        """One that knows every node that this box needs, so that a variant is quick to try."""
        known = dict(self.known)
        with np.errstate(all="ignore"):
            self._run(asked := self.demands(node, box), known, asked)
        return replace(self, known=known)

    def together(self, wanted: Mapping[Node, Box]) -> dict[Node, Spread]:
        """Boxes of several nodes in one piece, so that what they share is made once."""
        done = dict(self.known)
        self._run(boxes.joint_demands(wanted, self._is_known), done, wanted)
        return {node: _wide(_part(*done[node], box)) for node, box in wanted.items()}

    def demands(self, node: Node, box: Box) -> dict[Node, Box]:
        return boxes.demands(node, box, self._is_known)

    def _is_known(self, node: Node, box: Box) -> bool:
        return node in self.known and boxes.contains(self.known[node][0], box)

    def _sizes(self, asked: Mapping[Node, Box]) -> dict[Node, int]:
        """Of the nodes that would have to be made. A view of what exists is free."""
        sizes: dict[Node, int] = {}
        for node, box in asked.items():
            is_free = node.kind == "permute" or self._is_known(node, box)
            sizes[node] = 0 if is_free else volume(box)
        return sizes

    def _evaluate(self, root: Node, box: Box) -> Spread:
        if not volume(box):
            return Spread(self.arithmetic.xp.zeros(boxes.lengths(box)))
        asked = self.demands(root, box)
        if (largest := max(self._sizes(asked).values())) > self._limit and root.args:
            cuts = [self._cut(root, asked, axis) for axis in range(len(box)) if len(box[axis]) > 1]
            if useful := [cut for cut in cuts if cut.tiles > 1]:
                return self._in_tiles(root, box, min(useful, key=lambda cut: cut.repeated))
        if largest > (self.tile or max(self._limit, _LARGEST_UNCUT)) and root.args:
            # Nothing gets smaller with the output, so tile what it reduces.
            small = self._worth_keeping(asked, set(asked) - {root})
            if (ahead := self._with(small or self._operands(root, asked), asked)) is not self:
                return ahead._evaluate(root, box)
        if isinstance(self.arithmetic, Variances) and self.arithmetic.xp is not np:
            return self._on_device(asked, self.arithmetic)
        return self._run(asked, dict(self.known))

    def _on_device(self, asked: Mapping[Node, Box], arithmetic: Variances) -> Spread:
        given = {
            node: self._run({node: box}, dict(self.known))
            for node, box in asked.items()
            if self._is_known(node, box) or not (node.args or node.kind == "number")
        }

        def run(values: list[Spread]) -> Spread:
            known = {node: (asked[node], x) for node, x in zip(given, values, strict=True)}
            return replace(self, known=known)._run(asked, dict(known))

        todo = [node for node in asked if node not in given]
        if not (given and todo and can_compile(todo, arithmetic.whole)):
            return run(list(given.values()))
        key = arithmetic.key(asked), described(asked, given)
        return run_compiled(run, key, list(given.values()))

    def _operands(self, root: Node, asked: Mapping[Node, Box]) -> list[Node]:
        return [arg for arg in root.args if arg in asked and arg.args]

    def _worth_keeping(self, asked: Mapping[Node, Box], fixed: set[Node]) -> list[Node]:
        """The reductions of large operands among `fixed`, such as each row's maximum."""
        return [
            node
            for node, box in asked.items()
            if node in fixed
            and node.kind in ("reduce", "contract")
            and not self._is_known(node, box)
            and max(volume(asked[arg]) for arg in node.args) > max(8 * volume(box), self._limit)
        ]

    def _cut(self, root: Node, asked: Mapping[Node, Box], axis: int) -> "_Cut":
        box = asked[root]
        middle = len(box[axis]) // 2
        halves = [boxes.with_part(box, axis, p) for p in (box[axis][:middle], box[axis][middle:])]

        def fixed_for(evaluator: Evaluator) -> tuple[dict[Node, Box], set[Node]]:
            entire = evaluator.demands(root, box)
            a, b = (evaluator.demands(root, half) for half in halves)
            return entire, {s for s, part in entire.items() if a.get(s) == part == b.get(s)}

        entire, fixed = fixed_for(self)
        ahead = self
        if reductions := self._worth_keeping(entire, fixed):
            promised = {node: (entire[node], Spread(None)) for node in reductions}
            ahead = replace(self, known=self.known | promised)
            entire, fixed = fixed_for(ahead)
        sizes = ahead._sizes(entire)
        used = {arg for node in entire if node not in fixed for arg in node.args}
        shared = [node for node in entire if node in fixed and node in used]
        tiles = math.ceil(max(n for s, n in sizes.items() if s not in fixed) / self._limit)
        products = {
            arg for s in entire if s.kind == "contract" and s not in fixed for arg in s.args
        }
        held = max((volume(entire[node]) for node in shared if node in products), default=0)
        most = len(box[axis]) // (_FEWEST_ROWS if held > self._limit else 1)
        repeated = sum(volume(entire[node]) for node in shared if node.size > 1)
        boxes_of = {node: asked[node] for node in reductions} | {s: entire[s] for s in shared}
        return _Cut(axis, min(tiles, most), boxes_of, repeated)

    def _with(self, nodes: list[Node], asked: Mapping[Node, Box]) -> "Evaluator":
        ahead = self
        for node in nodes:
            if not ahead._is_known(node, asked[node]):
                found = asked[node], _wide(ahead._evaluate(node, asked[node]))
                ahead = replace(ahead, known=ahead.known | {node: found})
        return ahead

    def _in_tiles(self, root: Node, box: Box, cut: "_Cut") -> Spread:
        ahead, along = self._with(list(cut.shared), cut.shared), box[cut.axis]
        step = math.ceil(len(along) / cut.tiles)
        starts = range(0, len(along), step)
        tiles = [boxes.with_part(box, cut.axis, along[start : start + step]) for start in starts]
        is_shared = self.is_outermost and self.arithmetic.xp is np and not self.is_threaded
        workers = host_workers() if is_shared else 1
        inner = replace(ahead, is_outermost=self.is_outermost and len(tiles) < 3)
        parts = list(in_order(lambda tile: inner._evaluate(root, tile), tiles, workers))
        joined = Node("concatenate", (), root.shape, axes=(cut.axis,))
        return viewed(self.arithmetic.xp, joined, box, parts, [])

    def _run(
        self,
        asked: Mapping[Node, Box],
        done: dict[Node, tuple[Box, Spread]],
        kept: Collection[Node] = (),
    ) -> Spread:
        todo = [node for node, box in asked.items() if not self._is_known(node, box)]
        readers = Counter(arg for node in todo for arg in set(node.args))
        for node in todo:
            box = asked[node]
            if not volume(box):
                done[node] = box, Spread(self.arithmetic.xp.zeros(boxes.lengths(box)))
                continue
            wanted = boxes.operand_boxes(node, box) if node.args else []
            args = [_part(*done[arg], part) for arg, part in wanted]
            done[node] = box, self._make(node, box, args, [part for _, part in wanted])
            readers.subtract(set(node.args))
            for arg in node.args:
                if not readers[arg] and arg not in kept:
                    done.pop(arg, None)
        last = list(asked)[-1]
        return _part(*done[last], asked[last])

    def _make(self, node: Node, box: Box, args: list[Spread], held: list[Box]) -> Spread:
        xp = self.arithmetic.xp
        if node.kind in VIEWS:
            return viewed(xp, node, box, args, held)
        if node.args:
            args = [arg.each(threaded) for arg in args] if self.is_threaded else args
            result = self.arithmetic.compute(node, [_wide(arg) for arg in args])
            if node.kind not in ("scan", "scatter", "argsort"):
                return result
            made = boxes.with_part(box, node.axis, range(node.shape[node.axis]))
            return result.each(lambda part: part[boxes.slices(box, made)])
        if node.kind == "number":
            value = xp.full(node.shape, node.value)
        elif node.kind == "positions":
            value = xp.arange(len(box[0]), dtype=float) + (node.value + box[0].start)
        else:
            value = xp.asarray(tensor_of(node, self.inputs)[boxes.slices(box)])
        return self.arithmetic.leaf(node, value)


@dataclass(frozen=True)
class _Cut:
    """A way to cut a box into tiles along one axis."""

    axis: int
    tiles: int
    shared: Mapping[Node, Box]  # what every tile needs, and so is made once
    repeated: int  # the elements that every tile reads again


def tensor_of(leaf: Node, inputs: Mapping[str, Array]) -> Array:
    if leaf.kind == "positions":
        return np.arange(leaf.size, dtype=float) + leaf.value
    return inputs[leaf.name] if leaf.kind == "input" else leaf.value


def _part(held: Box, found: Spread, box: Box) -> Spread:
    return found if held == box else found.each(lambda a: a[boxes.slices(box, held)])


def _wide(x: Spread) -> Spread:
    """Tensors stay in their own type until a step reads them, as most of a table is never read."""
    return x if x.value.dtype == _FLOAT64 else x._replace(value=widen(x.value, _FLOAT64))
