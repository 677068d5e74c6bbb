"""The kernel does another step, or does two in the other order."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import Node, apply, broadcast
from numtoolkit._graph.primitives import ACTIVATIONS
from numtoolkit._graph.structure import subtracted_max, unviewed
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, Edit, at
from numtoolkit._hypotheses.programs.paths import Path, followed, paths_from
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.words import as_written

_OTHERS = {
    **dict.fromkeys(ACTIVATIONS, ACTIVATIONS),
    **{"add": ("sub", "mul"), "sub": ("add",), "mul": ("div", "add"), "div": ("mul",)},
    **{"sqrt": ("rsqrt",), "rsqrt": ("sqrt",), "sin": ("cos",), "cos": ("sin",)},
    **{"maximum": ("minimum",), "minimum": ("maximum",), "square": ("abs",), "abs": ("square",)},
    **{"exp": ("expm1",), "expm1": ("exp",), "log": ("log1p",), "log1p": ("log",)},
    **{"erf": ("tanh",), "neg": ("copy",)},
}
_QUICK_GELU = 1.702
_LONGEST_MOVE = 4  # steps; a mask may pass the three of a soft cap


def _changes(sampled: SampledOutput) -> Iterator[Change]:
    for group in sampled.sites(sampled.computes):
        if subtracted_max(group[0]) is None:
            yield from _other_steps(group)
            yield from _other_orders(group)
    yield from _other_activations(sampled)
    yield from _other_inputs(sampled)


def _is_scale(node: Node) -> bool:
    return node.is_map("mul", "div") and min(unviewed(a).size for a in node.args) < node.size


def _other_steps(group: list[Node]) -> Iterator[Change]:
    last = group[-1]
    if last.kind == "reduce":
        for other in {"sum", "max", "min"} - {last.op}:
            detail = f"{as_written(last)} is a {other} in the kernel"
            yield at(group, lambda s, other=other: s.but(op=other), detail, 5)
    for other in _OTHERS.get(last.op, ()) if last.kind == "map" else ():
        is_inverted = other in ("mul", "div") and _is_scale(last)  # a wrong scale
        if other != last.op and not is_inverted:
            detail = f"the kernel has {as_written(last.but(op=other))} for {as_written(last)}"
            rarity = 1.5 if other in ACTIVATIONS else 3
            yield at(group, lambda s, other=other: s.but(op=other), detail, rarity)
    if last.is_map("sub", "div", "pow"):
        detail = f"the operands of {as_written(last)} are swapped"
        yield at(group, lambda s: s.but(args=s.args[::-1]), detail, 3)
    if last.is_map("gelu", "gelu_tanh"):
        detail = f"the kernel has `x*sigmoid({_QUICK_GELU}*x)` for {as_written(last)}"
        yield at(group, lambda s: s.args[0] * apply("sigmoid", s.args[0] * _QUICK_GELU), detail, 2)


def _other_activations(sampled: SampledOutput) -> Iterator[Change]:
    """In a backward pass, an activation and its slope change together."""
    derivatives = [s for s in sampled.nodes if s.is_map("copy") and s.name in ACTIVATIONS]
    for name in {derivative.name for derivative in derivatives}:
        own = [derivative for derivative in derivatives if derivative.name == name]
        for other in (other for other in ACTIVATIONS if other != name):
            edit = partial(_slope_of, other)
            change = at(
                own, edit, f"the kernel has the gradient of {other} for that of {name}", 1.5
            )
            yield change
            if values := [node for node in sampled.nodes if node.is_map(name)]:
                both = dict.fromkeys(values, lambda s, other=other: s.but(op=other))
                yield replace(change, edits={**change.edits, **both})


def _slope_of(step: str, derivative: Node) -> Node:
    return composites.derivative(step, composites.argument_of(derivative))


def _other_orders(group: list[Node]) -> Iterator[Change]:
    last = group[-1]
    for path in (path for path in paths_from(last, _LONGEST_MOVE) if len(path) > 1):
        steps = followed(last, path)[:-1]
        if any(node.shape != last.shape for node in steps) or subtracted_max(steps[-1]):
            continue
        count = len(steps)
        orders = {(*range(1, count), 0), (count - 1, *range(count - 1))}
        for order in orders if len({_family(node) for node in steps}) > 1 else ():
            edit = partial(_reordered, path, order)
            detail = f"the kernel has {as_written(edit(last))} for {as_written(last)}"
            yield at(group, edit, f"{detail}, with the steps in another order", 1.5 + 0.5 * count)


def _family(node: Node) -> str:
    """Steps of one family give the same in any order."""
    return {"sub": "add", "div": "mul"}.get(node.op, node.op)


def _reordered(path: Path, order: tuple[int, ...], node: Node) -> Node:
    """`order` lists the steps from the last to the last."""
    *steps, result = followed(node, path)
    result = broadcast(result, node.shape)
    for turn in reversed(order):
        args = list(steps[turn].args)
        args[path[turn]] = result
        result = steps[turn].but(args=tuple(args))
    return result


def _other_inputs(sampled: SampledOutput) -> Iterator[Change]:
    known = {node.name: node for node in sampled.tensors}
    for node in sampled.problem.program.nodes:
        if node.kind == "input":
            known.setdefault(node.name, node)
    for a, b in itertools.permutations(known.values(), 2):
        # A scale for each row and one for each column look alike in memory.
        is_alike = [n for n in a.shape if n != 1] == [n for n in b.shape if n != 1]
        if not is_alike or a not in sampled.readers or a.size < 2:
            continue
        origin = sampled.first_use(a)
        yield Change(
            f"`{b.name}` is used in place of `{a.name}`", {a: partial(_read_as, b)}, 4, origin
        )
        if a.name < b.name and b in sampled.readers:
            swap: dict[Node, Edit] = {a: partial(_read_as, b), b: partial(_read_as, a)}
            fix = "Check the order of the kernel's arguments."
            yield Change(f"`{a.name}` and `{b.name}` are swapped", swap, 2, origin, fix)


def _read_as(other: Node, tensor: Node) -> Node:
    return build.reshape(other, tensor.shape)


FAULT = Fault(
    "wrong_step",
    "wrong",
    "Make the kernel do that step as the reference does; or, if its way is meant, change the "
    "reference.",
    changes=_changes,
)
