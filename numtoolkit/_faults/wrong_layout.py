"""The kernel reads or writes the right values in the wrong places."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

import numtoolkit._hypotheses.readings as readings
from numtoolkit._engine.views import tensor_of
from numtoolkit._floats.arrays import Shape, row_major_strides
from numtoolkit._floats.rounding import spacing
from numtoolkit._graph import build
from numtoolkit._graph.composites import flipped
from numtoolkit._graph.nodes import NEW, Node, apply, constant
from numtoolkit._graph.structure import number_in, unviewed
from numtoolkit._hypotheses import Family, Hypothesis, Proposals, Sample, as_written, at, fault
from numtoolkit._hypotheses.hypothesis import Edit, Site, names_of, on_operand, with_operand
from numtoolkit._hypotheses.readings import Reading, in_shape, picking
from numtoolkit._hypotheses.sample import alone_and_together
from numtoolkit._hypotheses.tiles import powers_of_two

_Ways = Callable[[Shape], Iterable[Reading]]
_LARGEST_SEARCHED = 1 << 22  # elements, for looking the output's values up in the reference
_RUN = 8  # values that are looked up together
_FEWEST_MOVED = 4  # different values
_AWQ = (0, 2, 4, 6, 1, 3, 5, 7)
_MOST_CHUNKS = 6
_LONGEST_WORD = 16  # values packed in one integer


@fault(
    "wrong",
    "Pass the tensor's real strides and offset to the kernel, or make it contiguous first, and "
    "check the kernel's index arithmetic.",
    is_about_places=True,
)
def wrong_layout(sample: Sample) -> Proposals:
    pads = (node for node in sample.nodes if node.kind == "concatenate")
    shifts = {1} | {a.shape[pad.axis] for pad in pads for a in pad.args if number_in(a) is not None}

    def slips(shape: Shape) -> Iterator[Reading]:
        return itertools.chain(readings.along_axes(shape, shifts), readings.across_axes(shape))

    # There are hundreds of these, and they seldom give small errors. But a row that is read from
    # another offset has nearly the right sum.
    is_slight = not sample.is_gross
    gives_sums = bool(sample.axes) and sample.actual.shape[1] == 1
    yield Family(3, _loads(sample, readings.transposed))
    yield Family(3, _views(sample))
    yield Family(4, _stores(sample))
    yield Family(5, _loads(sample, slips), is_long_shot=is_slight)
    strides = _loads(sample, readings.with_other_strides)
    yield Family(6.5, strides, is_long_shot=is_slight and not gives_sums)
    yield Family(6.5, _misplaced_output(sample, slips), is_long_shot=is_slight)
    for find in (_repeats, _pairings, _packings, _chunks, _broadcasts, _indices, _index_origins):
        yield Family(4, find(sample))
    if sample.root.size <= _LARGEST_SEARCHED:
        yield Family(9, _loads(sample, partial(_looked_up, sample)), is_long_shot=True)
        yield Family(10, _shuffled(sample), is_long_shot=True)


def _misread(sample: Sample, edits: dict[Node, Edit], way: Reading) -> Hypothesis:
    words, _, prior, is_unknown = way
    detail, origin = f"{names_of([*edits])} read {words}", sample.first_use(next(iter(edits)))
    return Hypothesis(detail, edits, prior, origin, reads_unknown_memory=is_unknown)


def _loads(sample: Sample, ways: _Ways) -> Proposals:
    """Tensors of one shape often share their index arithmetic, as do keys and values."""
    for shape in dict.fromkeys(tensor.shape for tensor in sample.tensors if tensor.size > 1):
        alike = tuple(tensor for tensor in sample.tensors if tensor.shape == shape)
        groups = alone_and_together(alike) + ([alike[1:]] if len(alike) == 3 else [])
        for way, site in itertools.product(ways(shape), groups):
            yield _misread(sample, dict.fromkeys(site, way.edit), way)


def _views(sample: Sample) -> Proposals:
    alike: dict[str, dict[Node, Reading]] = {}
    for tensor in sample.tensors:
        if isinstance(values := tensor_of(tensor, sample.problem.inputs), np.ndarray):
            for way in readings.without_gaps(values):
                alike.setdefault(way.words, {})[tensor] = way
    for ways in alike.values():
        for site in alone_and_together(ways):
            yield _misread(sample, {tensor: ways[tensor].edit for tensor in site}, ways[site[0]])


def _output_shapes(sample: Sample) -> list[Shape]:
    """Return the user's shape, and the graph's if that groups the elements otherwise."""
    own, users = ([n for n in shape if n > 1] for shape in (sample.root.shape, sample.shape))
    return [sample.shape] if own == users else [sample.shape, sample.root.shape]


def _stores(sample: Sample) -> Proposals:
    """These can be undone, which is cheaper than to compute other elements."""

    def undone(detail: str, shape: Shape, undo: Edit, prior: float) -> Hypothesis:
        return Hypothesis(detail, {}, prior, actual=in_shape(shape, undo)(sample.observed))

    for shape in _output_shapes(sample):
        for order, words, prior in readings.axis_orders(shape):
            detail, back = f"the output is written {words}", tuple(np.argsort(order).tolist())
            yield undone(detail, shape, partial(readings.read_in, order), prior + 1)
            if order != back or shape != tuple(shape[axis] for axis in order):
                detail = f"the output is the true one, read as if it were {words}"
                yield undone(detail, shape, partial(readings.stored_in, order), prior + 4)
        rows, columns = (1, 1, *(length for length in shape if length > 1))[-2:]
        for side in (side for side in (8, 16, 32, 64, 128) if rows % side == columns % side == 0):
            detail = f"each {side}×{side} tile of the output is transposed"
            tiles = -1, side, columns // side, side
            yield undone(detail, tiles, partial(build.transpose, first=1, second=3), 7)
    for width in (width for width in (2, 4, 8, 16) if sample.root.size % width == 0):
        detail = f"each {width} neighbours, as packed in one word, are stored in reverse"
        yield undone(detail, (-1, width), picking(np.flip, -1), 6)


def _misplaced_output(sample: Sample, ways: _Ways) -> Proposals:
    for shape in _output_shapes(sample):
        for words, edit, prior, is_unknown in ways(shape):
            detail = f"the output is the true one, read {words}"
            edits = {sample.root: in_shape(shape, edit)}
            yield Hypothesis(detail, edits, prior + 1.5, reads_unknown_memory=is_unknown)


def _looked_up(sample: Sample, shape: Shape) -> Iterator[Reading]:
    """For an elementwise graph: find where in the right answer the output's values lie."""
    if sample.rows is None or sample.axes or shape != sample.root.shape or shape[-1] < 3:
        return
    truth, actual = sample.all_true.ravel(), sample.all_actual
    allowed = spacing(truth, sample.format) * (1 if sample.format.is_integer else 4)

    def address(index: Shape) -> int | None:
        run = actual[index][:_RUN].astype(float)
        starts = np.arange(len(truth) - len(run) + 1)
        for offset, value in enumerate(run):
            starts = starts[abs(truth[starts + offset] - value) <= allowed[starts + offset]]
        return int(starts[0]) if len(starts) else None

    origin, packed = (0,) * (len(shape) - 1), row_major_strides(shape)
    if (offset := address(origin)) is not None:
        steps = [(*origin[:a], min(1, shape[a] - 1), *origin[a + 1 :]) for a in range(len(origin))]
        found = zip(map(address, steps), packed, strict=False)
        strides = (*(usual if place is None else place - offset for place, usual in found), 1)
        words = f"with strides {strides} and offset {offset}, not {packed} and 0"
        yield readings.strided(f"with its offset off by {offset:+}", packed, offset, 9)
        yield readings.strided(words, strides, offset, 10)


def _shuffled(sample: Sample) -> Proposals:
    # Sorting also averages noise away, which a variance's wide budget would take for a match.
    is_telling = sample.variety >= _FEWEST_MOVED and (sample.is_gross or sample.problem.is_bounded)
    if is_telling and not sample.problem.gives_positions:
        values = sample.all_actual.ravel()
        ranked = np.empty_like(values)
        ranked[np.argsort(sample.all_true, axis=None)] = values[np.argsort(values.astype(float))]
        where = sample.pattern.words()
        yield Hypothesis(
            f"the output has the right values in the wrong places; the failing elements {where}",
            {},
            8,
            fix="Check the index arithmetic of the loads and the stores.",
            actual=constant(ranked.reshape(sample.root.shape)),
            fingerprint="Put in the order of the true values, every output is right.",
        )


def _broadcasts(sample: Sample) -> Proposals:
    """A vector, such as a weight or a divisor, is stretched along another axis of its length."""
    for site in sample.sites(lambda node: node.kind == "map" and len(node.args) == 2):
        last = site[-1]
        for place, (vector, other) in enumerate(itertools.permutations(last.args)):
            if other.shape == last.shape and vector.size == max(vector.shape, default=0) > 1:
                own = vector.shape.index(vector.size)
                for axis in (a for a, n in enumerate(last.shape) if n == vector.size and a != own):
                    detail = f"is broadcast along axis {axis}, and not along axis {own}"
                    edit = partial(_with_vector_turned, place, own, axis)
                    alike = [node for node in site if node.shape == last.shape]
                    yield at(alike, edit, f"{as_written(vector)} {detail}", 5)


def _with_vector_turned(place: int, own: int, axis: int, node: Node) -> Node:
    args = (build.transpose(x, own, axis) if p == place else x for p, x in enumerate(node.args))
    return apply(node.op, *args)


def _repeats(sample: Sample) -> Proposals:
    def is_repeat(node: Node) -> bool:
        is_merged = any(reader.kind == "reshape" for reader in sample.readers[node])
        return node.kind == "permute" and node.size > node.args[0].size > 1 and is_merged

    fix = "Check the index: i // copies gives groups, and i % count gives turns."
    for site in alone_and_together(filter(is_repeat, sample.nodes), 8):
        for side, wrong, right in ((-1, "in turn", "in groups"), (1, "in groups", "in turn")):
            detail = f"{names_of(site)} repeated {wrong}, where the function repeats {right}"
            if all(0 <= _copying_axis(node) + side < node.ndim for node in site):
                yield at(site, partial(_repeated_otherwise, side), detail, 4, fix=fix)


def _copying_axis(repeat: Node) -> int:
    return next(p for p, a in enumerate(repeat.axes) if a == NEW and repeat.shape[p] > 1)


def _repeated_otherwise(side: int, repeat: Node) -> Node:
    axis = _copying_axis(repeat)
    return build.reshape(build.transpose(repeat, axis, axis + side), repeat.shape)


def _pairings(sample: Sample) -> Proposals:
    """The kernel pairs other elements along an axis, and so is right for a shuffled tensor."""
    shape = sample.shape
    if (cut := next((n for n in sample.nodes if n.kind in ("gather", "reshape")), None)) is None:
        return
    for axis in (axis for axis in range(-len(shape), 0) if 2 < shape[axis] <= _LARGEST_SEARCHED):
        length = shape[axis]
        lengths = {t: t.shape[axis] for t in sample.tensors if t.ndim >= -axis}
        shorter = {n for n in lengths.values() if 1 < n < length}
        # Only the first part of the axis may be paired, as in a partial rotation.
        parts = {length} | {n * k for n in shorter for k in (1, 2) if n * k < length and axis == -1}
        ways = [(length, n, "groups are taken in turn, not in runs") for n in shorter]
        for part in (part for part in parts if part > 2):
            ways += [(part, 2, "neighbours are paired, not halves")]
            ways += [(part, part // 2, "halves are paired, not neighbours")]
        for part, hands, words in (way for way in ways if way[0] % way[1] == 0):
            order = np.r_[readings.dealt(hands, np.arange(part)), part:length]
            along = tuple(tensor for tensor, n in lengths.items() if n in (part, length))
            full = tuple(tensor for tensor in along if tensor.shape == shape)
            for site in filter(None, dict.fromkeys([along, full])):
                edits = dict.fromkeys(site, picking(order.take, axis))
                edits[sample.root] = in_shape(shape, picking(np.argsort(order).take, axis))
                yield Hypothesis(f"along axis {axis}, {words}", edits, 5.5, cut.origin)


def _packings(sample: Sample) -> Proposals:
    def is_unpacked(node: Node) -> bool:
        is_merged = node.kind == "reshape" and node.args[0].ndim > node.ndim
        return is_merged and 1 < node.args[0].shape[-1] <= _LONGEST_WORD

    sites = [(site, site[0].args[0].shape) for site in sample.sites(is_unpacked)]
    if is_unpacked(build.reshape(sample.root, sample.shape)) and sample.root.kind != "reshape":
        sites.append((Site([sample.root]), sample.root.shape))
    fix = "Check which value the kernel takes from the low bits of each word."
    for site, shape in sites:
        count, values = shape[-1], f"the {shape[-1]} values of each word"
        orders = {"in the opposite order": np.arange(count)[::-1]}
        if count == len(_AWQ):
            orders |= {"in AWQ's order": np.array(_AWQ), "as if in AWQ's order": np.argsort(_AWQ)}
            orders["with each byte's nibbles swapped"] = np.arange(count) ^ 1
        site = Site(node for node in site if node.size == math.prod(shape))
        for words, order in orders.items():
            edit = in_shape(shape, picking(order.take, -1))
            yield at(site, edit, f"{values} come {words}", 4, fix=fix)
        detail = f"{values} go to {count} blocks, not to neighbours"
        yield at(site, in_shape(shape, build.transpose), detail, 6.5, fix=fix)
    for site in sample.sites(lambda node: node.kind == "concatenate" and len(node.args) == 2):
        yield at(site, lambda n: n.but(args=n.args[::-1]), "the two parts change places", 5.5)


def _chunks(sample: Sample) -> Proposals:
    """The kernel takes the equal parts of a tensor, such as a cell's gates, in another order."""
    gathers = (node for node in sample.nodes if node.kind == "gather")
    slices = [node for node in gathers if unviewed(node.args[1]).kind == "positions"]
    for source in dict.fromkeys(node.args[0] for node in slices):
        parts = [node for node in slices if node.args[0] is source]
        for a, b in itertools.combinations(parts, 2) if len(parts) <= _MOST_CHUNKS else ():
            if a.shape == b.shape and a.axis == b.axis:
                starts = tuple(sorted(unviewed(part.args[1]).value for part in (a, b)))
                where = f"from {starts[0]} and {starts[1]}"
                detail = f"the parts of {as_written(source)} {where} change places"
                swap = {a: on_operand(1, b.args[1]), b: on_operand(1, a.args[1])}
                yield Hypothesis(detail, swap, 6.5, a.origin, habits=(starts,))


def _indices(sample: Sample) -> Proposals:
    for node in sample.nodes:
        is_data = node in sample.carries_data
        is_index = node.kind == "input" and node in sample.integers and not is_data
        is_position = node.kind == "positions" and is_data
        for shift, side in ((1, "high"), (-1, "low")) if is_index or is_position else ():
            detail = f"{as_written(node)} is one too {side}"
            yield at([node], partial(apply, "add", shift), detail, 6.5)
        if is_position and node.value:
            detail = f"positions count from 0, not from {node.value:,}"
            yield at([node], node.but(value=0), detail, 5.5)
        if is_index and node.ndim:
            detail = f"`{node.name}` is ignored, and elements are taken in their stored order"
            yield at([node], build.flat_positions(node.shape), detail, 6.5)
            yield at([node], build.positions(node.shape[-1]), detail, 7)
    for site in sample.sites(lambda node: node.kind == "scan"):
        yield at(site, _scanned_backwards, f"{site} runs from the other end", 6.5)


def _scanned_backwards(scan: Node) -> Node:
    return flipped(with_operand(scan, 0, flipped(scan.args[0], scan.axis)), scan.axis)


def _index_origins(sample: Sample) -> Proposals:
    """The right element is found, but its index is counted from elsewhere."""
    if not sample.problem.gives_positions:
        return
    counts = partial(at, [sample.root], fix="Count the index from the start of the row.")
    yield counts(lambda index: index + 1, "the index counts from 1", 4)
    if (rows := sample.rows) is None:
        return
    for tile in powers_of_two(16, rows.length):
        detail = f"the index counts from the start of its tile of {tile}"
        yield counts(lambda index, n=tile: apply("mod", index, n), detail, 7)
    if len(rows.axes) == 1:
        packed = row_major_strides(rows.shape)
        start, stride = readings.addresses(sample.root.shape, packed), packed[rows.axes[0]]
        yield counts(lambda i: start + i * stride, "the index counts from the tensor's start", 4)
