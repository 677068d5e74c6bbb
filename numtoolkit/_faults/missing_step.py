"""The kernel leaves out a step or a term."""

import math
from collections.abc import Iterator
from functools import partial

from numtoolkit._graph.nodes import (
    Node,
    number,
)
from numtoolkit._graph.structure import (
    number_in,
    softmaxes,
    subtracted_max,
)
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, Edit, at
from numtoolkit._hypotheses.programs.paths import Path, followed, paths_from, side_operands
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.words import as_written

_LONGEST = 4  # steps in a row; a soft cap has three


def _changes(sampled: SampledOutput) -> Iterator[Change]:
    for group in sampled.sites(lambda s: sampled.computes(s) or s.kind == "convert"):
        last = group[-1]
        if last.kind == "scan":
            yield at(group, lambda s: s.args[0], f"{as_written(last)} is left out", 5)
        if last.is_map("where", "copy") or subtracted_max(last):  # `where` is a mask
            continue
        for path in paths_from(last, _LONGEST):
            chain = followed(last, path)
            sides = side_operands(chain, path)
            is_scaling = all(s.is_map("mul", "div", "add", "sub") for s in chain[:-1])
            if is_scaling and all(number_in(side) is not None for side in sides):
                continue  # a wrong constant
            if chain[-2].is_map("where"):
                continue
            rarity = 1 + 0.6 * len(path) + 2 * (chain[-1].size < last.size)
            detail = _words(chain, sides)
            yield at(group, partial(_shortened, path), detail, rarity)
        if last.is_map("sub") and number_in(last.args[0]) is None:
            detail = f"{as_written(last.args[0])} is left out of {as_written(last)}"
            yield at(group, lambda s: -s.args[1], detail, 3)
    for found in softmaxes(sampled.nodes):
        yield at([found.result], lambda _, s=found: s.scores, "the softmax is left out", 5)
    for tensor in (tensor for tensor in sampled.tensors if tensor in sampled.carries_data):
        for nothing in (0, 1, -math.inf):  # to a sum, a product and a softmax
            edits: dict[Node, Edit] = {tensor: lambda _, value=nothing: number(value)}
            yield Change(f"`{tensor.name}` is not used", edits, 3.5, sampled.first_use(tensor))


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
    changes=_changes,
)
