"""The kernel leaves out a step or a term."""

import math

from numtoolkit._graph.nodes import Node, number
from numtoolkit._graph.structure import number_in, softmaxes, subtracted_max, unviewed
from numtoolkit._hypotheses import Proposals, Sample, as_written, at, fault
from numtoolkit._hypotheses.paths import followed, paths_from, steps_in, where_alike

_LONGEST = 4  # steps in a row; a soft cap has three


@fault("wrong", "Add that step to the kernel, or check that its flag or tensor reaches the kernel.")
def missing_step(sample: Sample) -> Proposals:
    for site in steps_in(sample, lambda node: sample.computes(node) or node.kind == "convert"):
        last = site[-1]
        if last.kind == "scan":
            yield at(site, lambda node: node.args[0], f"{as_written(last)} is left out", 9)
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
            edit = where_alike(last, path, lambda node, path=path: followed(node, path)[-1])
            yield at(site, edit, _words(chain, sides), prior)
        if last.is_map("sub") and number_in(last.args[0]) is None:
            detail = f"{as_written(last.args[0])} is left out of {as_written(last)}"
            yield at(site, lambda node: -node.args[1], detail, 6.5)
    for found in softmaxes(sample.nodes):
        yield at([found.result], found.scores, "the softmax is left out", 9)
    for tensor in (tensor for tensor in sample.tensors if tensor in sample.carries_data):
        for nothing in map(number, (0, 1, -math.inf)):  # to a sum, a product and a softmax
            detail = f"`{tensor.name}` is not used"
            yield at([tensor], nothing, detail, 7, origin=sample.first_use(tensor))


def _is_a_constant(node: Node) -> bool:
    """Whether it is a number, or a term that a parameter can switch off, as beta does."""
    factors = map(unviewed, node.args if node.is_map("mul") else ())
    return number_in(node) is not None or any(x.kind == "number" and x.name for x in factors)


def _words(chain: list[Node], sides: list[Node]) -> str:
    last = chain[0]
    if len(chain) > 2:
        return f"the kernel has {as_written(chain[-1])} where the function has {as_written(last)}"
    if last.is_map("add", "sub", "mul", "div"):
        role = {"mul": "factor", "div": "divisor"}.get(last.op, "term")
        return f"the {role} {as_written(sides[0])} is left out"
    return f"the {last.op or 'cast'} in {as_written(last)} is left out"
