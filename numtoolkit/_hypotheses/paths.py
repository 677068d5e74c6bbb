"""Find steps in a graph: chains of elementwise ops, selections, and meetings with NaN."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._graph.nodes import LENGTH, Node, Operand, apply, compact, number, walk
from numtoolkit._graph.primitives import SELECTIONS
from numtoolkit._graph.rows import Rows
from numtoolkit._graph.structure import inputs_of, number_in, uncast, unviewed
from numtoolkit._hypotheses.hypothesis import Edit, Site
from numtoolkit._hypotheses.sample import Sample

Path = tuple[int, ...]  # which operand to take at each step


def followed(node: Node, path: Path) -> list[Node]:
    """Return `node`, and each one on the way, whatever types they are held in."""
    chain = [node]
    for place in path:
        chain.append(uncast(chain[-1].args[place]))
    return chain


def where_alike(typical: Node, path: Path, edit: Edit) -> Edit:
    """Return `edit`, for those nodes of a line that have the typical one's ops along a path."""

    def checked(node: Node) -> Node:
        here = node
        for own, place in zip(followed(typical, path), path, strict=False):
            if (here.kind, here.op) != (own.kind, own.op):
                return node
            here = uncast(here.args[place])
        return edit(node)

    return checked


def paths_from(node: Node, longest: int) -> list[Path]:
    """Return the path to each ancestor that elementwise ops lead from, and that is no number."""
    is_step = longest and node.kind in ("map", "convert")
    places = range(node.is_map("where"), len(node.args) if is_step else 0)
    operands = {p: uncast(node.args[p]) for p in places if number_in(node.args[p]) is None}
    paths = ((p, *rest) for p, x in operands.items() for rest in [(), *paths_from(x, longest - 1)])
    return sorted(paths, key=len)


def steps_in(sample: Sample, wanted: Callable[[Node], object]) -> Iterator[Site]:
    """Yield the sample's sites, but for those by which an argmax is written as reductions."""
    is_search = sample.problem.gives_positions and bool(sample.reductions)
    own = set(walk(sample.reductions) if is_search else sample.nodes)
    return sample.sites(lambda node: node in own and wanted(node))


def means_in(nodes: Sequence[Node]) -> list[Node]:
    """Return the divisions by a row's length, or by a number made from it, such as n - 1."""
    divisions = (node for node in nodes if node.is_map("div") and not inputs_of(node.args[1]))
    return [node for node in divisions if any(n.name == LENGTH for n in walk(node.args[1:]))]


def lone_selection(problem: Problem) -> Node | None:
    """Return the one reduction along the rows, if it is a maximum or a minimum."""
    reductions = problem.reductions
    return reductions[0] if len(reductions) == 1 and reductions[0].op in SELECTIONS else None


def is_extreme(selection: Node) -> Node:
    return apply("equal", selection.args[0], selection)


def position_of(sample: Sample, extreme: Node) -> np.ndarray:
    """Return where the extreme lies in each sampled row; infinite if nowhere."""
    return sample.exact(Rows.of(extreme).first(is_extreme(extreme)))[:, 0]


def or_else(index: Node, other: Operand) -> Node:
    """Return an argmax that gives `other` where no element of the row equals the extreme."""
    return apply("where", apply("equal", apply("finite", index), index), index, other)


def holding(sample: Sample, value: float, *, in_the_row: bool) -> Node:
    """Return 1 where any input holds `value`, or where its row does. The graph must be in rows."""
    stored = (n for n in walk([sample.root], stop=lambda n: n.is_stored) if n.is_stored)
    tensors = (n for n in stored if unviewed(n).format and unviewed(n).name != ACTUAL)
    flags = [apply("equal", compact(tensor), value) for tensor in tensors]
    if in_the_row and sample.reductions:
        flags = [sample.problem.frame.reduce("max", flag) for flag in flags]
    return functools.reduce(functools.partial(apply, "maximum"), flags, number(0, sample.root.ndim))
