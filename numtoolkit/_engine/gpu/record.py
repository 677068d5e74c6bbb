"""Summarise on a device: one small table there, and from it a `Summary` on the host."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._engine import boxes
from numtoolkit._engine.evaluation import Tile
from numtoolkit._engine.gpu.backend import unpadded
from numtoolkit._engine.gpu.families import sweep
from numtoolkit._engine.gpu.verdicts import Entry, Outputs, Ratio, Statistics, in_groups, tally
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.summary import (
    SUSPECTS_KEPT,
    WORST_KEPT,
    Contribution,
    Element,
    Summary,
    relocated,
)
from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.arrays import Array, Shape, widen
from numtoolkit._floats.formats import Format
from numtoolkit._graph.nodes import LENGTH, Node, walk
from numtoolkit._interpreters.values import Estimate

# A group of elements is reduced together, and examined together if one of them is among the worst.
# It is several runs that lie far apart: XLA gives a thread 16 elements of each run, and only then
# has threads merge their totals, which costs as much as judging those 16.
_RUNS, _RUN = 8, 512
_RANKED = 1024  # numbers, up to which each is compared with every other
_SHUFFLE = 0x9E3779B1  # odd, so that a product with it can be undone

_Elements = tuple[list[Estimate], Array, Array]  # operands, the output, and False in the padding


def summarise_on_device(problem: Problem) -> Summary:
    """Return the statistics of an output that is not empty, and whose carrier is float64."""
    parts = []
    for box, shape, _, table in sweep(problem, _record):
        size = math.prod(min(len(span), n - span[0]) for span, n in zip(box, shape, strict=True))
        parts.append(relocated(_read(table, size), box, shape))
    return sum(parts[1:], parts[0])


def _record(problem: Problem, tile: Tile) -> Array:
    """Return one table, for one download. A statistic has a column for each batch of groups."""
    (box,), interpreter = tile.parts, tile.evaluator.interpreter
    shape, stored = boxes.lengths(box) or (1,), tile.stored(problem.output)
    run = min(_RUN, -(-math.prod(shape) // _RUNS))

    def is_last(node: Node) -> bool:
        """These are computed inside the reduction, or XLA would store their result."""
        is_own = node.kind == "map" and node.shape == problem.shape
        return problem.is_bounded and is_own and node in tile.plan.operands

    nodes = walk([problem.root], stop=lambda node: not is_last(node))
    numbers = [node for node in nodes if node.kind == "number" and node.name != LENGTH]
    starts = [node for node in nodes if not (is_last(node) or node in numbers)]

    def operand(node: Node, pick: Callable[[Array], Array]) -> Estimate:
        own = tuple(span if n > 1 else range(1) for span, n in zip(box, node.shape, strict=True))
        part = Tile(tile.evaluator, (node,), (own,))
        if problem.is_bounded and not (node.args or node in tile.plan.known):
            return interpreter.leaf(node, pick(part.stored(node)))  # type: ignore[no-any-return]
        return part.estimate().each(pick)

    def grouped(array: Array) -> Array:
        return in_groups(jnp.broadcast_to(array, shape), _RUNS * run).reshape(_RUNS, -1, run)

    def elements(pick: Callable[[Array], Array]) -> _Elements:
        actual = widen(pick(stored), problem.carrier)
        return [operand(node, pick) for node in starts], actual, pick(unpadded(tile))

    def judged(operands: list[Estimate], actual: Array, inside: Array) -> Judged:
        done = dict(zip(starts, operands, strict=True))
        for node in numbers:
            done[node] = interpreter.estimate(interpreter.leaf(node, jnp.float64(node.value)))
        for node in filter(is_last, nodes):
            done[node] = interpreter.apply(node, [done[arg] for arg in node.args])
        return Outputs.of(done[problem.root], actual, inside).judged(problem)

    def measure(element: tuple[_Elements, Array]) -> Statistics:
        return _statistics(judged(*element[0]), element[1], problem.store.format)

    def indices(groups: Array) -> Array:
        runs, within = (jnp.arange(n, dtype=np.uint32) for n in (_RUNS, run))
        return (runs[:, None, None] * count + groups.astype(np.uint32)[:, None]) * run + within

    groups = elements(grouped)
    count = groups[1].shape[1]
    totals, (*maxima, worst) = tally(measure, (groups, ~indices(jnp.arange(count))), (0, 2))
    batches = jax.tree.map(lambda x: in_groups(x, -(-count // SUSPECTS_KEPT)), (totals, maxima))
    totals, (error, relative, suspect) = tally(lambda batch: batch, batches, (1,))
    # The worst ten are all in the ten groups whose own worst are worst. These are judged again.
    index = indices(_top(worst)).ravel()
    again = judged(*elements(lambda array: _at(array, shape, index)))
    places = _top(Entry(abs(again.ulps), ~index))
    examined = (field[places] for field in (index, again.actual, again.reference, again.ulps))
    rows = *totals, error, relative.value, suspect, *examined
    return jnp.stack([jnp.pad(row, (0, SUSPECTS_KEPT - row.size)) for row in rows], dtype=float)


def _at(array: Array, shape: Shape, index: Array) -> Array:
    """At flat indices into the `shape` that `array` broadcasts to; zero past its end."""
    sizes = (1,) * (len(shape) - array.ndim) + array.shape
    own = zip(jnp.unravel_index(index.astype(np.int32), shape), sizes, strict=True)
    found = array.reshape(sizes)[tuple(place if size > 1 else 0 for place, size in own)]
    return jnp.where(index < math.prod(shape), found, array.dtype.type(0))


def _statistics(judged: Judged, earliness: Array, fmt: Format) -> Statistics:
    """`earliness` is the index with its bits inverted. Shuffled, it picks a suspect at random."""
    flags, ulps, error, reference = Contribution.of(judged, fmt)
    sums = [*map(jnp.int32, flags), abs(ulps), ulps, error * error, reference * reference]
    suspect = jnp.where(judged.outside, earliness * np.uint32(_SHUFFLE), 0)
    worst = Entry(abs(judged.ulps), earliness)
    return sums, [error, Ratio.of(error, reference), suspect, worst]


def _top(entries: Entry) -> Array:
    """The places of the largest few, in order. No two are equal. Sorting is much slower."""
    if (count := entries.error.size) > _RANKED:
        length = max(math.isqrt(count // WORST_KEPT), 2)
        rows = jax.tree.map(lambda array: in_groups(array, length), entries)
        chosen = _top(tally(lambda entry: ([], [entry]), rows, (1,))[1][0])
        inner = _top(jax.tree.map(lambda array: array[chosen].ravel(), rows))
        return chosen[inner // length] * length + inner % length
    ranks = entries.is_ahead(jax.tree.map(lambda array: array[:, None], entries)).sum(1, np.int32)
    wanted = jnp.arange(min(WORST_KEPT, count), dtype=np.int32)[:, None]
    return jnp.where(ranks == wanted, jnp.arange(count, dtype=np.int32), 0).max(1)


def _read(table: np.ndarray, size: int) -> Summary:
    """The summary of a tile with `size` elements, less its padding."""
    *counts, absolute, signed, error_squares, reference_squares = table[:-7].sum(1).tolist()
    largest_error, largest_relative = table[-7:-5].max(1).tolist()
    shuffled, examined = table[-5].astype(np.uint32), table[-4:, :WORST_KEPT].T.tolist()
    suspects = ~(shuffled[shuffled > 0] * np.uint32(pow(_SHUFFLE, -1, 1 << 32)))
    worst = (Element(int(i), np.float64(a), np.float64(r), ulps) for i, a, r, ulps in examined)
    return Summary.counting(
        size,
        counts,
        absolute_ulp_sum=absolute,
        signed_ulp_sum=signed,
        max_absolute_error=largest_error,
        max_relative_error=largest_relative,
        error_norm=math.sqrt(error_squares),
        reference_norm=math.sqrt(reference_squares),
        worst=tuple(element for element in worst if element.ulps),
        suspects=tuple(sorted(suspects.tolist())),
    )
