"""Replay a function's one product of stored operands on GPUs' matrix units."""

from typing import NamedTuple

import numpy as np

from numtoolkit._engine.programs import boxes
from numtoolkit._engine.programs.boxes import Box
from numtoolkit._engine.programs.problem import ProgramProblem
from numtoolkit._engine.programs.tiling import Evaluator
from numtoolkit._engine.tensors import native
from numtoolkit._floats.formats import FLOAT32, Format
from numtoolkit._floats.rounding import round_to
from numtoolkit._graph.nodes import Node, broadcast, rewrite, substitute, walk
from numtoolkit._graph.products import operand_format, quantised_source
from numtoolkit._interpreters.variance import Spread, Values
from numtoolkit._measure.unit_replay import replay_on_units
from numtoolkit._results.unit_match import UnitMatch

_SIDE = 96  # rows and columns of the sample


class _Operand(NamedTuple):
    values: np.ndarray  # as stored, in (lines, K)
    scales: np.ndarray  # one for each line
    format: Format


def the_product(output: Node) -> Node | None:
    """The only one, if the output has no other sum."""
    sums = [node for node in walk([output]) if node.op in ("dot", "sum")]
    return sums[0] if [node.kind for node in sums] == ["contract"] else None


def replayed_product(problem: ProgramProblem, output: str, any_type: bool) -> UnitMatch | None:
    """None unless the operands are float8, or `any_type`, and have no scales that vary along K."""
    root = problem.node_of(output)
    product = the_product(root) if root.ndim > 1 and root.size else None
    fmt = None if product is None else operand_format(product)
    if product is None or fmt is None or not (any_type or fmt.dtype.itemsize == 1):
        return None
    box = (*(range(1) for _ in root.shape[2:]), *(range(min(n, _SIDE)) for n in root.shape[-2:]))
    evaluator = Evaluator(problem.inputs, Values())
    needed = evaluator.demands(root, box).get(product)
    if needed is None or boxes.volume(needed) != boxes.volume(box):
        return None
    one_row = evaluator.demands(root, boxes.with_part(box, root.ndim - 2, range(1)))[product]
    operands = boxes.operand_boxes(product, needed)
    is_swapped = operands[0] == boxes.operand_boxes(product, one_row)[0] and len(box[-2]) > 1
    a, b = (_stored(evaluator, product, *operand) for operand in operands[:: 1 - 2 * is_swapped])
    shape = boxes.lengths(box)[-2:]
    if a is None or b is None or (len(a.values), len(b.values)) != shape:
        return None
    varying = [axis for axis, part in enumerate(needed) if len(part) > 1]
    is_turned = len(varying) == 2 and len(one_row[varying[0]]) > 1

    def epilogue(root: Node, totals: np.ndarray) -> np.ndarray:
        placed = (totals.T if is_turned else totals).reshape(boxes.lengths(needed))
        given = Evaluator(problem.inputs, Values(), {product: (needed, Spread(placed))})
        return np.asarray(given(root, box).value).reshape(shape)

    # Kernels apply two scales one after the other, in either order, or as one float32 factor.
    scales, stepwise = a.scales * b.scales.T, _in_float32(root, product)
    offset = epilogue(root, 0 * scales)
    factor = _single(epilogue(root, scales) - offset)
    epilogues = (
        lambda totals: epilogue(root, totals * scales),
        lambda totals: totals * factor + offset,
        lambda totals: epilogue(stepwise, _single(_single(totals * a.scales) * b.scales.T)),
        lambda totals: epilogue(stepwise, _single(_single(totals * b.scales.T) * a.scales)),
    )
    actual = native(problem.actual[output][boxes.slices(box)]).reshape(shape)
    formats, stored = (a.format, b.format), problem.format_of(output)
    return replay_on_units(a.values, b.values.T, formats, actual, stored, *epilogues)


def _single(values: np.ndarray) -> np.ndarray:
    return np.asarray(round_to(values, FLOAT32))


def _in_float32(root: Node, product: Node) -> Node:
    """With each step after the product rounded."""
    before = set(walk([product]))

    def change(old: Node, new: Node) -> Node:
        is_after = old.kind == "map" and old not in before
        return Node("convert", (new,), new.shape, format=FLOAT32) if is_after else new

    return rewrite([root], change)[0]


def _stored(evaluator: Evaluator, product: Node, operand: Node, box: Box) -> _Operand | None:
    """None if its scales vary along K."""
    source = quantised_source(operand)
    assert source is not None
    assert source.format is not None
    (ones,) = substitute([operand], {source: broadcast(1, source.shape)})

    def lines(node: Node) -> np.ndarray:
        ends = range(-len(product.axes), 0)
        values = np.moveaxis(evaluator(node, box).value, product.axes, ends)
        return values.reshape(-1, np.prod(values.shape[ends[0] :]))

    scales = lines(ones)
    if (scales != scales[:, :1]).any():
        return None
    with np.errstate(all="ignore"):
        values = round_to(np.where(scales == 0, 0, lines(operand) / scales), source.format)
    return _Operand(values, scales[:, :1], source.format)
