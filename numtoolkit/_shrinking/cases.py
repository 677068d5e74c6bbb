"""Make a candidate a case, with an output: the dump's, a model's, or the kernel's."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, with_output_of, with_outputs
from numtoolkit._case.outputs import Destination
from numtoolkit._engine import boxes
from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._engine.passes import replay
from numtoolkit._engine.problem import Problem
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._floats.formats import format_of
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import LENGTH, Node, broadcast, compact, walk
from numtoolkit._graph.program import INDICES
from numtoolkit._graph.rows import in_rows, resized
from numtoolkit._graph.structure import unviewed
from numtoolkit._shrinking.axes import Axes, shape_of
from numtoolkit._shrinking.candidate import LARGEST_COPIED, Candidate, part_of, positions_along

Tensors = Mapping[str, np.ndarray]
_SAME = 1e-11  # of the largest value: two float64 results that differ only in the order of sums


def _remade(
    axes: Axes, inputs: Tensors, lengths: Shape, output: str, outputs: Tensors, expected: Tensors
) -> Case | None:
    """Return the case with other tensors, or None if its op does not take them."""
    case, op = axes.case, axes.case._op
    if not case._has_code:
        call = replace(case._trace.call, inputs=inputs)
        trace = replace(case._trace, program=axes.resized(output, lengths), call=call)
        op = replace(case._function, _earlier=trace)
    try:
        made = case._replace(
            op=op,
            inputs={**case._absent, **inputs},
            actual=case._structured(outputs) if outputs else None,
            indices=outputs.get(INDICES),
            expected=case._structured(expected) if expected else None,
            destination=None,
        )
        return made if _has_valid_indices(made) else None
    except InputError:
        return None


def _has_valid_indices(case: Case) -> bool:
    """Return whether they are in range: a kernel on a GPU does not survive a stray one."""
    for node in case._program.nodes:
        if node.kind in ("gather", "scatter") and node.args[1].size:
            kinds = {one.kind for one in walk([node.args[1]])}
            if "input" in kinds and "argsort" not in kinds:
                length = (node.args[0] if node.kind == "gather" else node).shape[node.axis]
                index: Array = Evaluator(case._plain_inputs)(node.args[1]).value
                if not 0 <= index.min() <= index.max() < length:
                    return False
    return True


def awaiting_output(axes: Axes, inputs: Tensors, lengths: Shape, output: str = "") -> Case | None:
    """Return the case for other inputs, with zeros that say which outputs it has, in what types."""
    case, inputs = axes.case, {name: tensor.copy() for name, tensor in inputs.items()}
    names = [output] if case._is_backward and not case._has_code else case._outputs

    def made(shapes: Mapping[str, Shape]) -> Case | None:
        blanks = {name: np.zeros(shapes[name], case._outputs[name].dtype) for name in shapes}
        return _remade(axes, inputs, lengths, output, blanks, {})

    # The factors seldom miss an output's shape. Where they do, only a new trace has it.
    found = made({name: shape_of(axes.outputs[name], lengths) for name in names})
    if found is None and names and (bare := made({})):
        return made({name: bare._program.outputs[name].shape for name in names})
    return found


def recorded(candidate: Candidate) -> Case | None:
    """Return it with its part of the dump's output, or None unless that part stands alone."""
    axes, output, kept = candidate.axes, candidate.output, candidate.kept
    case, is_small = axes.case, candidate.elements <= LARGEST_COPIED

    def own(tensor: np.ndarray) -> np.ndarray:
        return tensor.copy() if is_small else tensor

    def cut(tensors: Tensors) -> Tensors:
        names = [name for name in tensors if name == output or INDICES in case._outputs]
        return {n: own(part_of(tensors[n], axes.outputs[n], kept, axes.lengths)) for n in names}

    inputs = {name: own(tensor) for name, tensor in candidate.inputs.items()}
    made = _remade(axes, inputs, candidate.lengths, output, cut(case._outputs), cut(case._expected))
    if made is None or (candidate.has_rows and _are_alike(made, case, output)):
        return made
    box = tuple(boxes.span_of(positions_along(a, kept, axes.lengths)) for a in axes.outputs[output])
    before: Array = Evaluator(case._plain_inputs)(case._program.outputs[output], box).value
    now: Array = Evaluator(made._plain_inputs)(made._program.outputs[output]).value
    size = np.abs(before).max(initial=0, where=np.isfinite(before))
    return made if np.allclose(now, before, 0, _SAME * size, equal_nan=True) else None


def _are_alike(a: Case, b: Case, output: str) -> bool:
    """Return whether two graphs have the same numbers and constants, which lengths may change."""

    def numbers(case: Case) -> set[object]:
        nodes = (n for n in case._problems[output].nodes if n.kind in ("number", "constant"))
        return {n.name or (n if n.format else repr(n.value)) for n in nodes if n.name != LENGTH}

    return numbers(a) == numbers(b)


def live(kernel: Kernel, candidate: Candidate) -> Case | None:
    axes, original = candidate.axes, candidate.axes.case
    if not (case := awaiting_output(axes, candidate.inputs, candidate.lengths, candidate.output)):
        return None
    if (view := original.destination) is not None:
        (shape,) = (blank.shape for blank in case._values.values())
        smaller = Destination(view.before, view.before, shape, view.strides, view.offset)
        case = case._replace(actual=None, destination=smaller)
    case = with_output_of(kernel, case)
    for name in case._values.keys() & original._values.keys():
        before, now = (format_of(one._values[name].dtype) for one in (original, case))
        if now != before:
            raise InputError(f"The kernel gave {now} on {case}, but {before} on the original.")
    return case


def modelled(model: Problem, candidate: Candidate) -> Case | None:
    """Return it with the output of a portable model, or None if that cannot follow it there."""
    axes, output = candidate.axes, candidate.output
    if not (case := awaiting_output(axes, candidate.inputs, candidate.lengths, output)):
        return None
    new = case._problems[output]
    views = {unviewed(view).name: view for view in _views(new.root)}
    has_all = all(unviewed(view).name in views for view in _views(model.root))
    if new.rows is None or not (has_all and _are_alike(case, axes.case, output)):
        return None

    def place(view: Node) -> Node:
        name, numerics = unviewed(view).name, unviewed(view).numerics
        return rewrites.each(views[name], lambda n: not n.args, lambda n: n.but(numerics=numerics))

    root = broadcast(resized(model.root, new.rows, place), new.shape)
    actual = replay(new.but(root=root, store=model.store)).reshape(case._type_of(output)[0])
    case = with_outputs(case, case._structured({output: actual}))
    return case._replace(origin=case.origin | {"actual": "model"})


def is_portable(model: Problem, problem: Problem) -> bool:
    """Return whether a model predicts other inputs: it must read each tensor as the op does."""
    if problem.rows is None or model.actual is not problem.actual or not in_rows(model.root):
        return False

    def layouts(root: Node) -> set[tuple[object, ...]]:
        return {tuple((n.name, n.axes, n.shape) for n in walk([view])) for view in _views(root)}

    own, names = layouts(problem.root), {unviewed(view).name for view in _views(problem.root)}
    positions = {view.shape for view in _views(model.root, ("positions",))}
    is_along_rows = positions <= {problem.rows.positions().shape}
    return layouts(model.root) <= own and len(own) == len(names) and is_along_rows


def _views(root: Node, kinds: tuple[str, ...] = ("input", "constant")) -> list[Node]:
    """Return the leaves of some kinds, as they lie in the frame of a normal form."""
    nodes = walk([root], stop=lambda node: node.is_stored)
    return [compact(node) for node in nodes if node.is_stored and unviewed(node).kind in kinds]
