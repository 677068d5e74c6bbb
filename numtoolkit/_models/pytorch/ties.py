"""A mixture of experts sorts its tokens by expert, and then puts them back."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from numtoolkit._engine.programs.tiling import Evaluator
from numtoolkit._graph.nodes import Node, constant
from numtoolkit._graph.program import Program
from numtoolkit._graph.structure import integer_nodes

_NEARER = 4  # how many times nearer an output must be to one order than the other order is


def with_settled_ties(
    program: Program, inputs: Mapping[str, np.ndarray], actual: Mapping[str, np.ndarray]
) -> Program:
    """Equal integers in PyTorch's order, if the order is of no effect or the kernel used it.

    Otherwise a sort leaves every element in doubt, and nothing after it can be judged.
    """
    whole = integer_nodes(program.nodes)
    sorts = {
        s for s in program.nodes if s.kind == "argsort" and s.op == "any" and s.args[0] in whole
    }
    if not sorts:
        return program

    value = Evaluator(inputs)

    def ordered(sort: Callable[[torch.Tensor, int], torch.Tensor]) -> dict[str, Node]:
        def change(old: Node, new: Node) -> Node:
            if old not in sorts:
                return new
            order = sort(torch.tensor(value(new.args[0]).value).long(), new.axis)
            return constant(order.narrow(new.axis, 0, new.shape[new.axis]).numpy())

        return dict(program.rewritten(change).outputs)

    def holds(name: str, node: Node) -> bool:
        one, other = value(node).value, value(backwards[name]).value
        off, apart = (np.linalg.norm(x.astype(float) - one) for x in (actual[name], other))
        return bool(np.allclose(one, other, 1e-9, 1e-12) or _NEARER * off < apart)

    backwards = ordered(
        lambda x, axis: x.argsort(dim=axis, descending=True, stable=True).flip(axis)
    )
    for stable in (True, False):  # as on a GPU, and as on a CPU
        outputs = ordered(partial(_argsort, stable))
        if all(holds(name, node) for name, node in outputs.items()):
            return replace(program, outputs=outputs, follows_values=True)
    return program


def _argsort(stable: bool, keys: torch.Tensor, axis: int) -> torch.Tensor:
    return keys.argsort(dim=axis, stable=stable)
