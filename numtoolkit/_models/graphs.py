"""Judge a graph of small ops whose every tensor is known, as for ONNX and JAX."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._errors import InputError
from numtoolkit._floats.formats import FLOAT16, FLOAT32, format_of
from numtoolkit._graph import build
from numtoolkit._graph.gradient import gradients
from numtoolkit._graph.nodes import Node, constant, given, rewrite, walk
from numtoolkit._graph.program import Program
from numtoolkit._models.judging import OUTPUT, Difference, Judge, Part, inputs_of, numbered, split
from numtoolkit._results.located import CallError
from numtoolkit._wording import listing

Tensors = Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class GraphOp:
    """An ONNX node or a JAX equation. Its nodes read the graph's tensors as inputs."""

    name: str
    kind: str
    outputs: Mapping[str, Node]  # by the tensor's name
    refusal: str | None = None  # why it has no nodes
    notes: tuple[str, ...] = ()

    @cached_property
    def reads(self) -> list[str]:
        return list(dict.fromkeys(inputs_of(*self.outputs.values())))


class Run:
    def __init__(self, ops: Sequence[GraphOp], tensors: Tensors) -> None:
        """`tensors` are as the library computed them, with the inputs and weights."""
        names = numbered([op.name for op in ops])
        self.ops = [replace(op, name=name) for op, name in zip(ops, names, strict=True)]
        self.tensors, self.made = tensors, {name for op in ops for name in op.outputs}
        self._errors: dict[str, np.ndarray] = {}  # each tensor's own

    @cached_property
    def exact(self) -> Tensors:
        return self._with_errors({})

    def _with_errors(self, factors: Mapping[str, float]) -> dict[str, np.ndarray]:
        """Return every tensor in float64, with a multiple of each named op's own error added."""
        values = dict(self.tensors)
        for op in self.ops:
            for name, node in op.outputs.items():
                values[name] = _value_of(node, values)
                if op.name in factors and name in self._errors:
                    values[name] = values[name] + factors[op.name] * self._errors[name]
        return values

    def error_of(self, name: str, tensor: np.ndarray | None = None) -> float:
        """Return what a tensor has carried so far: this run's, or another's of the same name."""
        tensor, truth = self.tensors[name] if tensor is None else tensor, self.exact[name]
        return 0.0 if tensor is truth else _difference(tensor, truth).size

    def judge(self, judge: Judge, outputs: Sequence[str]) -> None:
        """Judge each op, and split the error of the first of the `outputs` that has floats."""
        judge.expect(len(self.ops) + 1)
        final = next((n for n in outputs if n in self.tensors and _is_float(self.tensors[n])), None)
        judge.has_nan_output = final is not None and bool(np.isnan(self.tensors[final]).any())
        is_wrecked, own = final is not None and math.isinf(self.error_of(final)), []
        for op in self.ops:
            differences = self._judge_op(judge, op, is_wrecked)
            own.append((op.name, size := max((d.size for d in differences.values()), default=0.0)))
            for name in (name for name in differences if _is_float(self.tensors[name])):
                self._errors[name] = differences[name].error.astype(np.float32)
                judge.rows.append(CallError(op.name, size, self.error_of(name)))
            judge.advance(op.name)
        if final is not None:
            error = _difference(self.tensors[final], self.exact[final])
            ways = partial(self._derivatives, final), partial(self._rerun, final)
            judge.shares = split(error, own, *ways, noise=math.ulp(1.0) * len(own))
        judge.advance("shares")

    def judge_fused(self, judge: Judge, tensors: Tensors, note: str) -> None:
        """Judge a run of which fewer tensors are known: the ops between them are one part."""
        other, settled = Run(self.ops, tensors), judge.settled
        other.exact = self.exact
        regions = [one for one in self._regions(tensors) if settled.isdisjoint(one[1])]
        judge.expect(len(regions))
        for op, names in regions:
            held = f"This part holds the steps {listing([f'`{n}`' for n in names], 12)}."
            is_same = all(tensors[n].tobytes() == self.tensors[n].tobytes() for n in op.outputs)
            if names[1:] or not is_same:
                notes = (note, held) if names[1:] else (note,)
                other._judge_op(judge, replace(op, notes=notes), False)
            judge.advance(op.name)

    def _regions(self, known: Collection[str]) -> Iterator[tuple[GraphOp, list[str]]]:
        hidden: dict[str, tuple[Node, list[str]]] = {}  # with the ops that it comes from

        def inlined(_: Node, node: Node) -> Node:
            if node.kind != "input" or (name := node.name) in known:
                return node
            return hidden[name][0] if name in hidden else constant(self.tensors[name])

        for op in self.ops:
            earlier = (name for read in op.reads if read in hidden for name in hidden[read][1])
            names = list(dict.fromkeys([*earlier, op.name]))
            nodes = dict(zip(op.outputs, rewrite([*op.outputs.values()], inlined), strict=True))
            hidden |= {n: (node, names) for n, node in nodes.items() if n not in known}
            if shown := {name: node for name, node in nodes.items() if name in known}:
                yield replace(op, outputs=shown), names

    def _judge_op(self, judge: Judge, op: GraphOp, is_wrecked: bool) -> dict[str, Difference]:
        """Return the op's own errors. `is_wrecked` is of the graph's output."""
        if op.refusal or math.inf in map(self.error_of, op.reads):
            judge.skip(op.name, op.refusal or "its inputs already hold NaN or infinity")
            return {}
        is_single = len(op.outputs) == 1  # and needs no name of its own
        nodes = {OUTPUT if is_single else name: node for name, node in op.outputs.items()}
        actual = {OUTPUT if is_single else name: self.tensors[name] for name in op.outputs}
        pairs = {n: (actual[n], _value_of(node, self.tensors)) for n, node in nodes.items()}
        differences = {name: _difference(*pair) for name, pair in pairs.items()}
        with np.errstate(all="ignore"):
            is_exact = all(np.array_equal(x.astype(float), t, True) for x, t in pairs.values())
            beyond = [name for name, pair in pairs.items() if _overflows(*pair, is_wrecked)]
        inputs = {name: self.tensors[name] for name in op.reads}
        suspects = {name: difference.suspects() for name, difference in differences.items()}
        part = Part(op.name, op.kind, Program(nodes).tidied(), inputs, actual, suspects, op.notes)
        part = part.overflowing(beyond)
        is_right = is_exact or judge.passes(part)
        if not is_right and not beyond and (loose := self._with_unrounded_inputs(part)):
            is_right = judge.passes(loose)
        judge.record(part, is_right)
        return dict(zip(op.outputs, differences.values(), strict=True))

    def _with_unrounded_inputs(self, part: Part) -> Part | None:
        """Return the part as a library runs it that shows 16-bit tensors and goes on unrounded."""
        narrow = {n for n, x in part.inputs.items() if _is_float(x) and x.itemsize == 2} & self.made

        def unrounded(_: Node, node: Node) -> Node:
            if node.kind != "input" or node.name not in narrow or node.format is None:
                return node
            return build.cast(given(node.name, node.shape, FLOAT32), node.format)

        return replace(part, program=part.program.rewritten(unrounded)) if narrow else None

    def _rerun(self, final: str, names: Collection[str]) -> Difference:
        return _difference(self._with_errors(dict.fromkeys(names, 1.0))[final], self.exact[final])

    def _derivatives(self, final: str, names: Collection[str], along: Any) -> dict[str, float]:
        """Return how fast each named op's own error moves an output along a direction."""
        values, flowing = self._with_errors(dict.fromkeys(names, 0.5)), {final: along}
        found = dict.fromkeys(names, 0.0)
        for op in reversed(self.ops):
            seeds = {name: flowing.pop(name) for name in op.outputs if name in flowing}
            for name in seeds.keys() & self._errors.keys() if op.name in found else ():
                found[op.name] += float(np.vdot(seeds[name], self._errors[name]))
            ends = {op.outputs[name]: constant(seed) for name, seed in seeds.items()}
            sources = [s for s in walk(ends) if s.kind == "input" and s.name in self._errors]
            with suppress(InputError):  # the shares then do not add up, which is noted
                for source, node in zip(sources, gradients(ends, sources), strict=True):
                    gradient = np.nan_to_num(_value_of(node, values), posinf=0, neginf=0)
                    flowing[source.name] = flowing.get(source.name, 0) + gradient
        return found


def _value_of(node: Node, tensors: Tensors) -> np.ndarray:
    return np.asarray(Evaluator[Any](tensors)(node).value)


def _is_float(tensor: np.ndarray) -> bool:
    return not format_of(tensor.dtype).is_integer


@np.errstate(all="ignore")
def _difference(actual: np.ndarray, truth: np.ndarray) -> Difference:
    actual, truth = actual.astype(np.float64), truth.astype(np.float64, copy=False)
    is_idle = ((actual == -np.inf) & (truth <= FLOAT16.lowest)) | ~np.isfinite(truth)
    return Difference(np.where(is_idle, 0, actual - truth), np.where(is_idle, 0, truth))


def _overflows(actual: np.ndarray, truth: np.ndarray, downwards_too: bool) -> bool:
    """A sum with a mask overflows downwards, and does no harm unless the output shows it."""
    if not _is_float(actual) or (limit := format_of(actual.dtype).largest) >= 2.0**127:
        return False
    beyond = truth[np.isinf(actual) & np.isfinite(truth)]
    return bool(((abs(beyond) if downwards_too else beyond) > limit).any())
