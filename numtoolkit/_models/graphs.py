"""Judge a graph of small ops whose every tensor is known, as for ONNX and JAX."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._errors import InputError
from numtoolkit._floats.formats import FLOAT16, FLOAT32, format_of
from numtoolkit._graph import build
from numtoolkit._graph.gradient import gradients
from numtoolkit._graph.nodes import Node, constant, given, rewrite, walk
from numtoolkit._graph.program import Program
from numtoolkit._models.judging import OUTPUT, Judge, Part, Shares, inputs_of, split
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
        return list(dict.fromkeys(inputs_of(list(self.outputs.values()))))


@dataclass
class Run:
    ops: Sequence[GraphOp]
    tensors: Tensors  # as the library computed them, with the inputs and weights
    _errors: dict[str, np.ndarray] = field(default_factory=dict)  # each tensor's own

    @cached_property
    def exact(self) -> Tensors:
        return self._with_errors({})

    @cached_property
    def made(self) -> set[str]:
        return {name for op in self.ops for name in op.outputs}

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
        return _size(self.tensors[name] if tensor is None else tensor, self.exact[name])

    def _is_wrecked(self, name: str) -> bool:
        return math.isinf(self.error_of(name))

    def judge(self, judge: Judge, outputs: Sequence[str]) -> None:
        """Judge each op, and split the error of the first of the `outputs` that has floats."""
        judge.expect(len(self.ops) + 1)
        floats = (n for n in outputs if n in self.tensors and _is_float(self.tensors[n]))
        final = next(floats, None)
        judge.has_nan_output = final is not None and bool(np.isnan(self.tensors[final]).any())
        own: dict[str, float] = {}
        for op in self.ops:
            truths = self._judge_op(judge, op, final is not None and self._is_wrecked(final))
            sizes = [0.0, *(_size(self.tensors[name], truth) for name, truth in truths.items())]
            own[op.name] = max(own.get(op.name, 0.0), *sizes)
            for name in (name for name in truths if _is_float(self.tensors[name])):
                self._errors[name] = _error(self.tensors[name], truths[name]).astype(np.float32)
                judge.rows.append(CallError(op.name, max(sizes), self.error_of(name)))
            judge.advance(op.name)
        judge.shares = Shares() if final is None else self._shares(final, own)
        judge.advance("shares")

    def judge_fused(self, judge: Judge, tensors: Tensors, note: str) -> None:
        """Judge a run of which fewer tensors are known: the ops between them are one part."""
        other, blamed = Run(self.ops, tensors), judge.blamed | judge.unjudged.keys()
        other.exact = self.exact
        regions = [one for one in self._regions(tensors) if not blamed.intersection(one[1])]
        judge.expect(len(regions))
        for op, names in regions:
            held = f"This part holds the steps {listing([f'`{n}`' for n in names], 12)}."
            is_same = all(tensors[n].tobytes() == self.tensors[n].tobytes() for n in op.outputs)
            if names[1:] or not is_same:
                notes = (note, held) if names[1:] else (note,)
                other._judge_op(judge, replace(op, notes=notes), False)
            judge.advance(op.name)

    def _regions(self, known: Collection[str]) -> Iterator[tuple[GraphOp, list[str]]]:
        hidden: dict[str, tuple[Node, dict[str, None]]] = {}

        def inlined(_: Node, node: Node) -> Node:
            if node.kind != "input" or node.name in known:
                return node
            name = node.name
            return hidden[name][0] if name in hidden else constant(self.tensors[name])

        for op in self.ops:
            names = {
                inner: None for read in op.reads if read in hidden for inner in hidden[read][1]
            }
            names[op.name] = None
            nodes = dict(zip(op.outputs, rewrite([*op.outputs.values()], inlined), strict=True))
            hidden |= {n: (node, names) for n, node in nodes.items() if n not in known}
            if shown := {name: node for name, node in nodes.items() if name in known}:
                yield replace(op, outputs=shown), list(names)

    def _judge_op(self, judge: Judge, op: GraphOp, is_output_wrecked: bool) -> Tensors:
        """Return the op's true outputs on the inputs that it got."""
        if op.refusal or any(map(self._is_wrecked, op.reads)):
            judge.skip(op.name, op.refusal or "its inputs already hold NaN or infinity")
            return {}
        truths = {n: _value_of(node, self.tensors) for n, node in op.outputs.items()}
        actual = {name: self.tensors[name] for name in truths}
        with np.errstate(all="ignore"):
            is_exact = all(
                np.array_equal(actual[n].astype(float), t, True) for n, t in truths.items()
            )
            # A sum with a mask overflows downwards and does no harm.
            beyond = [
                name
                for name, truth in truths.items()
                if _is_float(actual[name])
                and (limit := format_of(actual[name].dtype).largest) < 2.0**127
                and (np.isinf(actual[name]) & np.isfinite(truth))[
                    (abs(truth) if is_output_wrecked else truth) > limit
                ].any()
            ]
        # One output needs no name of its own.
        names = {name: name if len(truths) > 1 else OUTPUT for name in truths}
        part = Part(
            op.name,
            op.kind,
            Program({names[n]: node for n, node in op.outputs.items()}).tidied(),
            {name: self.tensors[name] for name in op.reads},
            {names[name]: tensor for name, tensor in actual.items()},
            {names[name]: _suspects(_error(actual[name], t), t) for name, t in truths.items()},
            op.notes,
        ).overflowing([names[name] for name in beyond])
        is_right = is_exact or judge.passes(part)
        if not is_right and not beyond and (loose := self._with_unrounded_inputs(part)):
            is_right = judge.passes(loose)
        judge.record(part, is_right)
        return truths

    def _with_unrounded_inputs(self, part: Part) -> Part | None:
        """Return the part as a library runs it that shows 16-bit tensors and goes on unrounded."""
        narrow = {n for n, x in part.inputs.items() if _is_float(x) and x.itemsize == 2} & self.made

        def unrounded(_: Node, node: Node) -> Node:
            if node.kind != "input" or node.name not in narrow or node.format is None:
                return node
            return build.cast(given(node.name, node.shape, FLOAT32), node.format)

        return replace(part, program=part.program.rewritten(unrounded)) if narrow else None

    def _shares(self, final: str, own: Mapping[str, float]) -> Shares:
        truth = self.exact[final]
        error = _error(self.tensors[final], truth)
        with np.errstate(all="ignore"):
            direction = error / np.sum(error**2)

        def derivatives(names: Collection[str]) -> Mapping[str, float]:
            values, flowing = self._with_errors(dict.fromkeys(names, 0.5)), {final: direction}
            found = dict.fromkeys(names, 0.0)
            for op in reversed(self.ops):
                seeds = {name: flowing.pop(name) for name in op.outputs if name in flowing}
                for name in seeds.keys() & self._errors.keys() if op.name in found else ():
                    found[op.name] += float(np.vdot(seeds[name], self._errors[name]))
                for name, gradient in self._pulled(op, seeds, values):
                    flowing[name] = flowing.get(name, 0) + gradient
            return found

        def outcome(names: Collection[str]) -> tuple[float, float]:
            output = self._with_errors(dict.fromkeys(names, 1.0))[final]
            return float(np.vdot(_error(output, truth), direction)), _size(output, truth)

        noise = float(np.finfo(np.float64).eps) * len(own)
        return split(_size(self.tensors[final], truth), own, derivatives, outcome, noise)

    def _pulled(
        self, op: GraphOp, seeds: Tensors, values: Tensors
    ) -> Iterator[tuple[str, np.ndarray]]:
        ends = {op.outputs[name]: constant(seed) for name, seed in seeds.items()}
        sources = [s for s in walk(ends) if s.kind == "input" and s.name in self._errors]
        try:
            pulled = gradients(ends, sources)
        except InputError:  # the shares then do not add up, which is noted
            return
        for source, node in zip(sources, pulled, strict=True):
            yield source.name, np.nan_to_num(_value_of(node, values), posinf=0, neginf=0)


def _value_of(node: Node, tensors: Tensors) -> np.ndarray:
    evaluator: Evaluator[Any] = Evaluator(tensors)
    return np.asarray(evaluator(node).value)


def _is_float(tensor: np.ndarray) -> bool:
    return not format_of(tensor.dtype).is_integer


def _error(actual: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the difference, or zero where the truth is not finite or a mask has overflowed."""
    with np.errstate(all="ignore"):
        actual, truth = actual.astype(np.float64), truth.astype(np.float64, copy=False)
        is_mask = (actual == -np.inf) & (truth <= FLOAT16.lowest)
        return np.where(np.isfinite(truth) & ~is_mask, actual - truth, 0)


def _size(actual: np.ndarray, truth: np.ndarray) -> float:
    """Return the error's size, relative to the truth's norm. NaN counts as infinite."""
    if actual is truth:
        return 0.0
    with np.errstate(all="ignore"):
        error = float(np.linalg.norm(_error(actual, truth)))
        scale = float(np.linalg.norm(np.nan_to_num(truth.astype(float), posinf=0, neginf=0)))
    return math.inf if math.isnan(error) else error / (scale or 1)


def _suspects(error: np.ndarray, truth: np.ndarray) -> list[tuple[int, ...]]:
    """Return the elements furthest off: outright, and for their own size."""
    if not error.size:
        return []
    with np.errstate(all="ignore"):
        size = np.nan_to_num(abs(truth), posinf=0)
        places = (np.argmax(abs(x)) for x in (error, error / (size + size.mean() / 4)))
        return [tuple(map(int, np.unravel_index(place, error.shape))) for place in places]
