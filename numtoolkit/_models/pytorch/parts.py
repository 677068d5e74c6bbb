"""Each call of a module, and each weight that differs from the reference's, as a part to judge."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._errors import InputError
from numtoolkit._graph.nodes import Node, constant
from numtoolkit._graph.program import Program
from numtoolkit._graph.structure import integer_nodes
from numtoolkit._importers.function import Function
from numtoolkit._importers.tracing import Tracing, seed_name
from numtoolkit._models.judging import GRADIENT, Part, inputs_of
from numtoolkit._models.pytorch.own_code import OwnCode
from numtoolkit._models.pytorch.reference import ROOT, Reference, Visit
from numtoolkit._models.pytorch.tensors import Kept
from numtoolkit._models.pytorch.weights import Weights
from numtoolkit._wording import listing

_NEARER = 4  # how many times nearer an output must be to one order than the other order is


@dataclass
class Parts:
    reference: Reference
    weights: Weights
    relaid: set[str] = field(default_factory=set)  # modules whose weights differ on purpose
    _programs: dict[tuple[Any, ...] | None, Program] = field(default_factory=dict)

    def of(self, visit: Visit, as_meant: bool = False) -> tuple[Part | None, str | None]:
        """Return the part, if it computes anything, and why some of its outputs cannot be judged.

        `as_meant` takes the reference's weights.
        """
        code = OwnCode(visit, self.reference, self.weights, as_meant)
        if not code.outputs:
            return None, "it returns no tensor"
        program, outputs, reason = self._traced(code), {}, None
        for name, node in program.outputs.items():
            used = inputs_of([node])
            if any(code.inputs[one] in self.reference.wrecked for one in used):
                reason = "its inputs already hold NaN or infinity"
            elif lacking := code.absent.intersection(used):
                reason = f"it uses {listing(sorted(lacking))}, which the model does not return"
            elif not _only_passes_on(node, code.inputs, code.outputs[name].actual):
                outputs[name] = node
        if not outputs:
            return None, reason
        inputs = {name: code.inputs[name].array() for name in inputs_of(list(outputs.values()))}
        actual = {name: code.outputs[name].actual.array() for name in outputs}
        # A sum with a mask overflows downwards and does no harm.
        is_wrecked = math.isinf(self.reference.carried[ROOT])
        beyond = [n for n in outputs if any(code.outputs[n].overflows[: 1 + is_wrecked])]
        part = Part(
            visit.key[0],
            type(code.__wrapped__).__name__,
            _with_settled_ties(replace(program, outputs=outputs), inputs, actual),
            inputs,
            actual,
            {name: code.outputs[name].suspects for name in outputs},
            tuple(_notes(visit)),
        )
        return part.overflowing(beyond), reason

    def gradient_of(self, visit: Visit) -> Part | None:
        """Return None if no gradient passes through its own code. Raise if that is not known."""
        code = OwnCode(visit, self.reference, self.weights, visit.key[0] in self.relaid)
        arrived, results = code.gradients()
        forward = self._traced(code).outputs
        used = inputs_of(list(forward.values()))
        if not arrived and any(name in results for name in used):
            raise InputError("The model's output here has none, although an input asks for one.")
        seeds = {name: kept for name, kept in arrived.items() if kept is not None}
        if lacking := seeds.keys() - forward.keys():
            raise InputError(f"The reference has no {listing(sorted(lacking))}.")
        wanted = [name for name in inputs_of([forward[one] for one in seeds]) if name in results]
        if not wanted:
            return None
        given = code.inputs | {seed_name(name): kept for name, kept in seeds.items()}
        program = Function(code, "torch")._trace(Tracing(code, given, {}, wanted)).program
        outputs = {
            n: s for n, s in program.outputs.items() if not _only_passes_on(s, given, results[n])
        }
        if not outputs:
            return None
        inputs = {name: given[name].array() for name in inputs_of(list(outputs.values()))}
        if not all(kept.fetch().isfinite().all() for kept in seeds.values()):
            raise InputError("The gradient that it got already holds NaN or infinity.")
        actual = {name: np.zeros(given[name].shape, given[name].dtype) for name in outputs}
        actual |= {name: kept.array() for name in outputs if (kept := results[name])}
        beyond = [n for n, x in actual.items() if x.dtype == np.float16 and np.isinf(x).any()]
        kind, program = type(code.__wrapped__).__name__, replace(program, outputs=outputs)
        return Part(visit.key[0], kind, program, inputs, actual, about=GRADIENT).overflowing(beyond)

    def _traced(self, code: OwnCode) -> Program:
        fingerprint = code.fingerprint()
        if fingerprint not in self._programs:
            program = Function(code, "torch")._trace(Tracing(code, code.inputs, {})).program
            if fingerprint is None or program.follows_values:
                return program
            self._programs[fingerprint] = program
        return self._programs[fingerprint]


def _only_passes_on(node: Node, inputs: Mapping[str, Kept], actual: Kept | None) -> bool:
    return node.kind == "input" and inputs[node.name] is actual


def _notes(visit: Visit) -> Iterator[str]:
    if lacking := [f"`{p}`" for p in visit.arguments.ports() if p not in visit.ports]:
        yield (
            f"It was judged with the reference's {listing(lacking)}, since the model passes none "
            "of that shape and kind. If it should have, its caller is at fault."
        )
    for child in visit.children:
        if changed := [f"`{path}`" for path in child.call.written if path not in child.written]:
            yield f"`{child.key[0]}` overwrites its {listing(changed)}; the reference's does not."


def _with_settled_ties(
    program: Program, inputs: Mapping[str, np.ndarray], actual: Mapping[str, np.ndarray]
) -> Program:
    """Return equal integers in PyTorch's order, if that is of no effect or the kernel used it.

    A mixture of experts sorts its tokens by expert, which would leave every element in doubt.
    """
    integers = integer_nodes(program.nodes)
    sorts = {
        s for s in program.nodes if s.kind == "argsort" and s.op == "any" and s.args[0] in integers
    }
    if not sorts:
        return program

    value: Evaluator[Any] = Evaluator(inputs)

    def ordered(sort: Callable[..., torch.Tensor]) -> dict[str, Node]:
        def change(old: Node, new: Node) -> Node:
            if old not in sorts:
                return new
            order = sort(torch.tensor(value(new.args[0]).value).long(), dim=new.axis)
            return constant(order.narrow(new.axis, 0, new.shape[new.axis]).numpy())

        return dict(program.rewritten(change).outputs)

    def holds(name: str, node: Node) -> bool:
        one, other = value(node).value, value(backwards[name]).value
        off, apart = (np.linalg.norm(x.astype(float) - one) for x in (actual[name], other))
        return bool(np.allclose(one, other, 1e-9, 1e-12) or _NEARER * off < apart)

    backwards = ordered(lambda x, dim: x.argsort(dim=dim, descending=True, stable=True).flip(dim))
    for stable in (True, False):  # as on a GPU, and as on a CPU
        outputs = ordered(partial(torch.argsort, stable=stable))
        if all(holds(name, node) for name, node in outputs.items()):
            return replace(program, outputs=outputs, follows_values=True)
    return program
