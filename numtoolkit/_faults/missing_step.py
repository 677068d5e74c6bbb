"""The kernel leaves out a step or a term."""

import math
from collections.abc import Iterator
from functools import partial

from numtoolkit._graph.nodes import Node, number
from numtoolkit._graph.structure import number_in, softmaxes, subtracted_max, unviewed
from numtoolkit._hypotheses.hypothesis import Edit, Fault, Hypothesis, at
from numtoolkit._hypotheses.paths import Path, followed, paths_from, steps_in, where_alike
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._hypotheses.words import as_written

_LONGEST = 4  # steps in a row; a soft cap has three


def _propose(sample: Sample) -> Iterator[Hypothesis]:
    for group in steps_in(sample, lambda node: sample.computes(node) or node.kind == "convert"):
        last = group[-1]
        if last.kind == "scan":
            yield at(group, lambda node: node.args[0], f"{as_written(last)} is left out", 9)
        if last.is_map("where", "copy") or subtracted_max(last):  # `where` is a mask
            continue
        for path in paths_from(last, _LONGEST):
            chain = followed(last, path)
            pairs = zip(chain, path, strict=False)
            sides = [arg for node, kept in pairs for p, arg in enumerate(node.args) if p != kept]
            is_scaling = all(node.is_map("mul", "div", "add", "sub") for node in chain[:-1])
            if (is_scaling and all(map(_is_a_constant, sides))) or chain[-2].is_map("where"):
                continue  # a wrong scale, or a wrong mask
            prior = 3.4 + 0.9 * len(path) + (3 if chain[-1].size < last.size else 0)
            edit = where_alike(last, path, partial(_shortened, path))
            yield at(group, edit, _words(chain, sides), prior)
        if last.is_map("sub") and number_in(last.args[0]) is None:
            detail = f"{as_written(last.args[0])} is left out of {as_written(last)}"
            yield at(group, lambda node: -node.args[1], detail, 6.5)
    for found in softmaxes(sample.nodes):
        yield at(
            [found.result], lambda _, scores=found.scores: scores, "the softmax is left out", 9
        )
    for tensor in (tensor for tensor in sample.tensors if tensor in sample.carries_data):
        for nothing in (0, 1, -math.inf):  # to a sum, a product and a softmax
            edits: dict[Node, Edit] = {tensor: lambda _, value=nothing: number(value)}
            yield Hypothesis(f"`{tensor.name}` is not used", edits, 7, sample.first_use(tensor))


def _is_a_constant(node: Node) -> bool:
    """Whether it is a number, or a term that a parameter can switch off, as beta does."""
    factors = map(unviewed, node.args if node.is_map("mul") else ())
    return number_in(node) is not None or any(x.kind == "number" and x.name for x in factors)


def _words(chain: list[Node], sides: list[Node]) -> str:
    if len(chain) > 2:
        return (
            f"the kernel has {as_written(chain[-1])} where the function has {as_written(chain[0])}"
        )
    if chain[0].is_map("add", "sub", "mul", "div"):
        role = {"mul": "factor", "div": "divisor"}.get(chain[0].op, "term")
        return f"the {role} {as_written(sides[0])} is left out"
    return f"the {chain[0].op or 'cast'} in {as_written(chain[0])} is left out"


def _shortened(path: Path, node: Node) -> Node:
    return followed(node, path)[-1]


FAULT = Fault(
    "missing_step",
    "wrong",
    "Add that step to the kernel, or check that its flag or tensor reaches the kernel.",
    _propose,
)
