"""The kernel reduces over other axes."""

import itertools
from collections.abc import Iterator
from functools import partial

from numtoolkit._engine.passes import evaluated
from numtoolkit._floats.arrays import Shape
from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import Node, broadcast, number
from numtoolkit._graph.rows import Rows, resized
from numtoolkit._graph.structure import softmaxes, subtracted_max
from numtoolkit._hypotheses import Family, Proposals, Sample, as_written, at, fault
from numtoolkit._hypotheses.hypothesis import Site
from numtoolkit._hypotheses.variants import adds_in_blocks
from numtoolkit._interpreters.values import Values

_EVERY_SUBSET_UP_TO = 6  # axes; beyond that, only neighbouring ones are tried together
_LONGEST_NEW_ROW = 1 << 22


@fault(
    "wrong",
    "Check what the kernel means by `axis`: some flatten everything from it onwards. If its "
    "meaning is the intended one, give the case those axes.",
    fix_in_a_function="Make the kernel and the function agree on the axes: for each row, group or"
    " whole tensor.",
    is_about_places=True,
)
def wrong_axis(sample: Sample) -> Proposals:
    if sample.rows is not None and sample.reductions and not adds_in_blocks(sample):
        yield from _other_rows(sample, sample.rows)
        yield Family(4, _one_maximum(sample))
    totals = [node for node in sample.nodes if node.kind == "reduce" and sample.computes(node)]
    for shape, axes in dict.fromkeys((total.args[0].shape, total.axes) for total in totals):
        site = Site(t for t in totals if (t.args[0].shape, t.axes) == (shape, axes))
        others = tuple(axis for axis in _long_axes(shape) if axis not in axes)
        what = site if len(site) == 1 else "each reduction"
        for extra in dict.fromkeys([*zip(others), others] if others else []):
            yield at(site, partial(_widened, extra), f"{what} also runs along {_words(extra)}", 6.5)
    for found in softmaxes(sample.nodes) if sample.rows is None else ():
        for axis in (a for a in _long_axes(found.scores.shape) if a != found.total.axis):
            other = composites.softmax(found.scores, axis, guarded=True)
            yield at([found.result], other, f"the softmax runs along axis {axis}", 6.5)
    for site in sample.sites(lambda node: node.kind == "scan"):
        for axis in (axis for axis in range(site[0].ndim) if axis != site[0].axis):
            yield at(site, partial(Node.but, axes=(axis,)), f"{site} runs along axis {axis}", 6.5)


def _long_axes(shape: Shape) -> Shape:
    return tuple(axis for axis, length in enumerate(shape) if length > 1)


def _words(axes: Shape) -> str:
    return f"axis {axes[0]}" if len(axes) == 1 else f"axes {axes}"


def _subsets(axes: Shape) -> Iterator[Shape]:
    for count in range(1, len(axes) + 1):
        if len(axes) <= _EVERY_SUBSET_UP_TO:
            yield from itertools.combinations(axes, count)
        else:
            yield from (axes[i : i + count] for i in range(len(axes) - count + 1))


def _other_rows(sample: Sample, rows: Rows) -> Proposals:
    root, long = sample.root, _long_axes(rows.shape)
    is_reduced, origin = not rows.varies(root), sample.reductions[-1].origin

    def moved(other: Rows, _: Node) -> Node:
        shape = other.reduced_shape if is_reduced else other.shape

        def place(x: Node) -> Node:
            is_like_output = is_reduced and x.shape == root.shape
            return build.reshape(x, shape) if is_like_output else x

        return build.reshape(broadcast(resized(root, other, place), shape), root.shape)

    expected = f"where the case says {_words(rows.axes)}"
    for axes in (axes for axes in _subsets(long) if set(axes) != set(rows.axes) & set(long)):
        other = Rows(rows.shape, axes)
        is_same_size = not is_reduced or other.count == rows.count
        if is_same_size and other.length <= max(_LONGEST_NEW_ROW, rows.length):
            detail = f"the kernel reduces over {_words(axes)}, {expected}"
            yield at([root], partial(moved, other), detail, 3, origin=origin)


def _one_maximum(sample: Sample) -> Proposals:
    """A maximum over the whole tensor serves as each row's, until a low row underflows."""
    for top in (top for top in map(subtracted_max, sample.nodes) if top and top.size > 1):
        whole = evaluated(sample.problem, build.reduce("max", top.args[0]), Values())
        detail = f"{as_written(top)} is taken over the whole tensor, not over each row"
        yield at([top], number(whole.value.item()), detail, 4)


def _widened(extra: Shape, total: Node) -> Node:
    """A sum stays a mean of as many terms, as the kernel would divide by its own count."""
    if total.op == "sum":
        return composites.mean(total, extra)
    return build.reduce(total.op, total, extra)  # type: ignore[arg-type]
