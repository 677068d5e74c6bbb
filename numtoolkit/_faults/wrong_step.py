"""The kernel does another step, or does two in the other order."""

import itertools
from functools import partial

from numtoolkit._engine.problem import ACTUAL
from numtoolkit._floats.formats import format_of
from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import Node, apply, broadcast, given
from numtoolkit._graph.primitives import ACTIVATIONS
from numtoolkit._graph.structure import subtracted_max, unviewed
from numtoolkit._hypotheses import Family, Hypothesis, Proposals, Sample, as_written, at, fault
from numtoolkit._hypotheses.hypothesis import Site
from numtoolkit._hypotheses.paths import Path, followed, paths_from, steps_in, where_alike

_OTHERS = {
    **dict.fromkeys(ACTIVATIONS, ACTIVATIONS),
    **{"add": ("sub", "mul"), "sub": ("add",), "mul": ("div", "add"), "div": ("mul",)},
    **{"sqrt": ("rsqrt",), "rsqrt": ("sqrt",), "sin": ("cos",), "cos": ("sin",)},
    **{"maximum": ("minimum",), "minimum": ("maximum",), "square": ("abs",), "abs": ("square",)},
    **{"exp": ("expm1",), "expm1": ("exp",), "log": ("log1p",), "log1p": ("log",)},
    **{"erf": ("tanh",), "neg": ("copy",)},
}
_COMMUTES_AS = {"sub": "add", "div": "mul"}  # steps of one kind give the same in any order
_QUICK_GELU = 1.702
_LONGEST_MOVE = 4  # steps; a mask may pass the three of a soft cap


@fault(
    "wrong",
    "Make the kernel do that step as the reference does; or, if its way is meant, change the "
    "reference.",
)
def wrong_step(sample: Sample) -> Proposals:
    for site in steps_in(sample, sample.computes):
        if subtracted_max(site[0]) is None:
            yield Family(4, _other_steps(site))
            yield Family(5.5, _other_orders(site))
    yield from _other_activations(sample)
    yield from _other_inputs(sample)


def _other_steps(site: Site) -> Proposals:
    last = site[-1]
    if last.kind == "reduce":
        for other in (other for other in ("sum", "max", "min") if other != last.op):
            detail = f"{as_written(last)} is a {other} in the kernel"
            yield at(site, partial(Node.but, op=other), detail, 9)
    for other in _OTHERS.get(last.op, ()) if last.kind == "map" else ():
        is_stretched = any(unviewed(arg).size < last.size for arg in last.args)
        is_wrong_scale = is_stretched and {other, last.op} == {"mul", "div"}
        if other != last.op and not is_wrong_scale:
            detail = f"the kernel has {as_written(last.but(op=other))} for {as_written(last)}"
            prior = 4 if other in ACTIVATIONS else 6.5
            yield at(site, partial(Node.but, op=other), detail, prior)
    if last.is_map("sub", "div", "pow"):
        detail = f"the operands of {as_written(last)} are swapped"
        yield at(site, lambda node: node.but(args=node.args[::-1]), detail, 6.5)
    if last.is_map("gelu", "gelu_tanh"):
        detail = f"the kernel has `x*sigmoid({_QUICK_GELU}*x)` for {as_written(last)}"
        yield at(site, lambda n: n.args[0] * apply("sigmoid", n.args[0] * _QUICK_GELU), detail, 5)


def _other_activations(sample: Sample) -> Proposals:
    """In a backward pass, an activation and its derivative change together."""
    for name in ACTIVATIONS:
        own = [node for node in sample.nodes if node.is_map("copy") and node.name == name]
        for other in (other for other in ACTIVATIONS if own and other != name):
            detail = f"the kernel has the gradient of {other} for that of {name}"
            yield (alone := at(own, partial(_derivative_of, other), detail, 4))
            if values := [node for node in sample.nodes if node.is_map(name)]:
                yield alone.also(dict.fromkeys(values, partial(Node.but, op=other)))


def _derivative_of(op: str, derivative: Node) -> Node:
    return composites.derivative(op, composites.argument_of(derivative))


def _other_orders(site: Site) -> Proposals:
    last = site[-1]
    for path in (path for path in paths_from(last, _LONGEST_MOVE) if len(path) > 1):
        steps = followed(last, path)[:-1]
        if any(node.shape != last.shape for node in steps) or subtracted_max(steps[-1]):
            continue
        count = len(steps)
        orders = {(*range(1, count), 0), (count - 1, *range(count - 1))}
        for order in orders if len({_COMMUTES_AS.get(s.op, s.op) for s in steps}) > 1 else ():
            edit = where_alike(last, path, partial(_reordered, path, order))
            detail = f"the kernel has {as_written(edit(last))} for {as_written(last)}"
            yield at(site, edit, f"{detail}, with the steps in another order", 4.2 + 0.7 * count)


def _reordered(path: Path, order: tuple[int, ...], node: Node) -> Node:
    """`order` lists the steps from the last to the first."""
    *steps, result = followed(node, path)
    result = broadcast(result, node.shape)
    for place in reversed(order):
        args = list(steps[place].args)
        args[path[place]] = result
        result = steps[place].but(args=tuple(args))
    return result


def _other_inputs(sample: Sample) -> Proposals:
    known = {node.name: node for node in sample.tensors}
    for name, tensor in sample.problem.inputs.items():
        if not name.startswith(ACTUAL):
            known.setdefault(name, given(name, tensor.shape, format_of(tensor.dtype)))
    for a, b in itertools.permutations(known.values(), 2):
        # A scale for each row and one for each column look alike in memory.
        is_alike = [n for n in a.shape if n != 1] == [n for n in b.shape if n != 1]
        if not is_alike or a not in sample.readers or a.size < 2:
            continue
        origin, detail = sample.first_use(a), f"`{b.name}` is used in place of `{a.name}`"
        yield (one := Hypothesis(detail, {a: build.reshape(b, a.shape)}, 8, origin))
        if a.name < b.name and b in sample.readers:
            detail = f"`{a.name}` and `{b.name}` are swapped"
            fix = "Check the order of the kernel's arguments."
            yield one.also({b: build.reshape(a, b.shape)}, detail=detail, prior=5, fix=fix)
