"""Bind a graph to tensors. The graph alone decides its normal form and its kind of budget."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from numtoolkit._engine.memo import Memo
from numtoolkit._engine.problem import ACTUAL, Problem, is_narrow
from numtoolkit._floats.arrays import Array, Uncertainty
from numtoolkit._floats.formats import INT64, Format, format_of
from numtoolkit._floats.rounding import Store
from numtoolkit._graph import build, rewrites
from numtoolkit._graph.nodes import REDUCTIONS, Node, given, walk
from numtoolkit._graph.primitives import COMPARISONS, FUNCTIONS
from numtoolkit._graph.rows import accepting, in_rows, takes_any_tie
from numtoolkit._graph.structure import quantised_source, unviewed
from numtoolkit._interpreters.bound import LIBRARY_ULPS

_IEEE_OPS = ("add", "sub", "mul", "div", "square", "sqrt")
# Those for which `Bound` has a rule that is tight enough.
_BOUNDED_OPS = {
    *(*_IEEE_OPS, *FUNCTIONS, *COMPARISONS),
    *("neg", "abs", "copy", "not", "where", "finite", "maximum", "minimum", "relu"),
}

_given = lru_cache(256)(given)  # the same node each time, so that its plans are found again
_recall = Memo(256)


def bind(
    root: Node,
    inputs: Mapping[str, Array],
    actual: Array | None,
    store: Store,
    working: Format,
    storage: Format | None = None,
    printed: Mapping[str, Uncertainty] | None = None,
    *,
    is_declared: bool = False,
) -> Problem:
    """Return the problem of storing `root`, which has as many elements as `actual`.

    Arithmetic from integers to integers is exact, unless the working precision `is_declared`.
    """
    root, store = _before_storing(root, store)
    form = _form_of(root, working, storage)
    if store.format.is_integer:
        if not (form.is_bounded or is_declared) and _is_of_integers(walk([root])):
            form = exact if _is_exact(exact := _form_of(root, INT64, None)) else form
        if _is_exact(form) and not (is_declared and form.computes):
            working = INT64
    settings = store, working, storage, form.rows, form.is_bounded
    problem = Problem(form.root, inputs, None, *settings, printed=printed or {})
    if actual is None:
        return problem
    stored = input_for(ACTUAL, actual)
    placed = stored if stored.shape == problem.shape else build.reshape(stored, problem.shape)
    problem = problem.but(inputs={**inputs, ACTUAL: actual}, actual=placed)
    return accepting_any_tie(problem) if takes_any_tie(problem.root) else problem


def input_for(name: str, tensor: Array) -> Node:
    return _given(name, tensor.shape, format_of(tensor.dtype))


def accepting_any_tie(problem: Problem) -> Problem:
    """Return an argmax in normal form that takes any of the equal extremes for right."""
    return problem.but(root=accepting(problem.root, _as_labels(problem.output)))


def _before_storing(root: Node, store: Store) -> tuple[Node, Store]:
    """A last rounding to the output's own type is the store, which every budget allows for."""
    if root.kind in ("permute", "reshape"):
        inner, store = _before_storing(root.args[0], store)
        return root if inner is root.args[0] else root.but(args=(inner,)), store
    fmt = store.format
    if root.kind not in ("cast", "convert") or root.format is not fmt or root.op or fmt.is_bool:
        return root, store
    if fmt.is_integer:
        if not _form_of(root.args[0], INT64, None).is_bounded:
            return root, store
        store = Store(fmt, "toward_zero", "wrap" if _is_of_integers(walk([root])) else "default")
    return root.args[0], store


def _is_of_integers(nodes: list[Node]) -> bool:
    return all(node.format.is_integer for node in nodes if node.format and not node.args)


def _is_exact(form: Problem) -> bool:
    """Return whether it is held to a bound, and makes integers from integers at every step."""
    return form.is_bounded and _is_of_integers(form.nodes) and all(map(_keeps_whole, form.nodes))


def _form_of(root: Node, working: Format, storage: Format | None) -> Problem:
    return _recall.of_graph([root], (root, working, storage), lambda: _form(root, working, storage))


def _form(root: Node, working: Format, storage: Format | None) -> Problem:
    """Return the problem without its tensors: in normal form and with a bound, if it can be."""

    def is_idle(node: Node) -> bool:
        is_copy = node.is_map("copy") and not node.name
        return is_copy or (node.kind == "cast" and not is_narrow(node, working))

    form = Problem(root, {}, None, Store(working), working, storage)
    if (found := in_rows(root)) is None:
        return form
    form = form.but(root=rewrites.each(found[0], is_idle, lambda n: n.args[0]), rows=found[1])
    if not _suits_a_bound(form):
        return form
    return form.but(root=rewrites.on_matrix_units(_with_labels(form.root)), is_bounded=True)


def _suits_a_bound(problem: Problem) -> bool:
    """A bound is the tighter, and holds a kernel to the ops as they are written.

    Kernels do keep to those around a row's sums, and where there is only one. They rearrange a
    longer elementwise formula freely, and only a variance leaves room for that.
    """
    maps = [node for node in problem.nodes if node.kind == "map" and not node.is_index]
    is_known = all(node.op in _BOUNDED_OPS for node in maps)
    if not is_known or len(problem.levels) > 1 or any(n.kind == "convert" for n in problem.nodes):
        return False
    if any(map(_is_dequantised, problem.nodes)):
        return False  # a kernel multiplies the stored values, and scales their sum
    if not problem.computes or any(node.kind in REDUCTIONS for node in problem.nodes):
        return True
    if problem.working.is_integer and _is_of_integers(problem.nodes):
        return all(map(_keeps_whole, problem.nodes))  # exact, however it is arranged
    last = problem.last
    is_by_a_number = last.op == "div" and last.args[1].kind == "number"  # taken as its reciprocal
    is_promised = problem.stands_alone and last.op in (*_IEEE_OPS, *LIBRARY_ULPS)
    return is_promised and not (is_by_a_number or last.has_constants)  # which it may compute anew


def _is_dequantised(node: Node) -> bool:
    operands = node.args if node.kind == "contract" else ()
    sources = (quantised_source(operand) for operand in operands if not operand.is_stored)
    return any(source and source.format and source.format.dtype.itemsize == 1 for source in sources)


def _keeps_whole(node: Node) -> bool:
    if node.kind == "number":
        return node.is_index or bool(np.isinf(node.value))
    return node.op not in FUNCTIONS


def _with_labels(root: Node) -> Node:
    """Integer tensors that are only compared with positions are never rounded."""
    nodes = walk([root])
    labels = {node for node in nodes if node.format and node.format.is_integer and not node.args}
    for node in nodes:
        is_compared = node.op in COMPARISONS and any(arg.is_index for arg in node.args)
        if not (is_compared or node.is_stored):
            labels -= {unviewed(arg) for arg in node.args}
    return rewrites.each(root, (labels - {unviewed(root)}).__contains__, _as_labels)


def _as_labels(stored: Node) -> Node:
    return rewrites.each(stored, lambda node: not node.args, lambda n: n.using(format=n.format))
