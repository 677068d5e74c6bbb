"""Locate the faults of a JAX function, by running its equations one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._floats.formats import format_of
from numtoolkit._graph.nodes import Node, Origin, given, number
from numtoolkit._importers.jaxpr import equations
from numtoolkit._importers.tracing import Tracing
from numtoolkit._models.graphs import GraphOp, Run
from numtoolkit._models.judging import Judge

_AS_A_WHOLE = "One at a time, its equations are right. This is seen when the function is called."
_FURTHER = 2  # how many times the equations' error the function's own may be


def examine(function: Callable[..., Any], judge: Judge, args: Any, kwargs: Any) -> None:
    leaves, tree = jax.tree_util.tree_flatten_with_path((args, kwargs))
    arrays = {n: x for n, (_, x) in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)}

    def flat(*tensors: Any) -> list[Any]:
        now = dict(zip(arrays, tensors, strict=True))
        filled = [now.get(n, x) for n, (_, x) in enumerate(leaves)]
        positional, keywords = jax.tree.unflatten(tree, filled)
        return jax.tree.leaves(function(*positional, **keywords))

    if not arrays:
        raise InputError(
            "No input is a JAX or NumPy array. Wrap a PyTorch function in a torch.nn.Module, or "
            "judge it whole with nt.Case."
        )
    runner, inputs = _Runner(function), []
    for n, array in arrays.items():
        path = jax.tree_util.keystr(leaves[n][0][1:], simple=True, separator=".")
        name = path if path[:1].isalpha() else f"args.{path}"
        inputs += [runner.keep(jax.numpy.array(array), name)]
    outputs = [x.name for x in runner.trace(flat, inputs, (), None)]
    run = Run(runner.ops, runner.tensors)
    run.judge(judge, outputs)
    # Compiled as a whole, it may be fused, and then rounds in other places.
    whole = zip(outputs, flat(*(x.array for x in inputs)), strict=True)
    seen = {name: np.asarray(x) for name, x in whole if name in run.tensors}
    if any(run.error_of(n, x) > _FURTHER * run.error_of(n) for n, x in seen.items()):
        stored = {n: x for n, x in run.tensors.items() if n not in run.made}
        run.judge_fused(judge, stored | seen, _AS_A_WHOLE)
        judge.notes.append(
            "Called as a whole, the function is further off, so it was judged so too."
        )


@dataclass(frozen=True)
class _Value:
    array: Any
    name: str = ""  # in the run's tensors
    node: Node | None = None  # None for what is no tensor of numbers, such as a random key


@dataclass
class _Runner:
    function: Callable[..., Any]
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    ops: list[GraphOp] = field(default_factory=list)

    def keep(self, array: Any, name: str) -> _Value:
        try:
            fmt = format_of(array.dtype)
        except (InputError, AttributeError, TypeError):
            return _Value(array)
        name = name if name not in self.tensors else f"{name}{len(self.tensors)}"
        self.tensors[name] = np.asarray(array)
        return _Value(array, name, given(name, array.shape, fmt))

    def _read(self, atom: Any, known: dict[Any, _Value]) -> _Value:
        if not equations.is_literal(atom):
            return known[atom]
        if np.ndim(atom.val):
            return self.keep(np.asarray(atom.val), "constant")
        return _Value(atom.val, node=number(np.asarray(atom.val).item()))

    def run(
        self, jaxpr: Any, operands: Sequence[_Value], scope: tuple[str, ...], at: Origin | None
    ) -> list[_Value]:
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        values = [*(self.keep(const, "constant") for const in consts), *operands]
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), values, strict=True))
        for equation in jaxpr.eqns:
            inner = (*scope, *filter(None, [str(equation.source_info.name_stack)]))
            operands = [self._read(atom, known) for atom in equation.invars]
            origin = equations.origin_of(equation, at)
            if equation.primitive.name in equations.CALLS:
                results = self.run(next(equations.inner_jaxprs(equation)), operands, inner, origin)
            elif equation.primitive.name == "scan" and equation.params["length"]:
                results = self._scan(equation, operands, inner, origin)
            else:
                results = self._equation(equation, operands, inner, origin)
            known.update(zip(equation.outvars, results, strict=True))
        return [self._read(atom, known) for atom in jaxpr.outvars]

    def _scan(
        self, equation: Any, operands: list[_Value], scope: tuple[str, ...], at: Origin | None
    ) -> list[_Value]:
        """Return its results, unrolled, since it often runs a model's layers."""
        consts, carry, xs = equations.scan_operands(equation, operands)
        iterations, rows = range(equation.params["length"]), {}
        for n in reversed(iterations) if equation.params["reverse"] else iterations:
            inner = (*scope, f"scan[{n}]")
            now = self.trace(lambda *xs, n=n: [x[n] for x in xs], xs, inner, at)
            results = self.run(equation.params["jaxpr"], [*consts, *carry, *now], inner, at)
            carry, rows[n] = results[: len(carry)], results[len(carry) :]
        columns = zip(*(rows[n] for n in iterations), strict=True)
        stacked = (self.trace(lambda *ys: jax.numpy.stack(ys), ys, scope, at) for ys in columns)
        return [*carry, *(y for (y,) in stacked)]

    def trace(self, code: Callable[..., Any], operands: Sequence[_Value], *at: Any) -> list[_Value]:
        return self.run(jax.make_jaxpr(code)(*(x.array for x in operands)), operands, *at)

    def _equation(
        self, equation: Any, operands: list[_Value], scope: tuple[str, ...], origin: Origin | None
    ) -> list[_Value]:
        primitive, params = equation.primitive, equation.primitive.get_bind_params(equation.params)
        functions, params = params if isinstance(params, tuple) else ((), params)
        with equation.ctx.manager:
            found = primitive.bind(*functions, *(x.array for x in operands), **params)
        arrays = found if primitive.multiple_results else [found]
        results = [self.keep(array, primitive.name) for array in arrays]
        line = f" ({Path(origin.file).name}:{origin.line})" if origin and origin.line else ""
        name = "/".join([*scope, primitive.name]) + line
        try:
            if any(x.node is None for x in (*operands, *results)):
                raise InputError("It is random, or not about tensors of numbers.")
            reader = equations.JaxprReader(Tracing(self.function, self.tensors, {}))
            nodes = reader.equation(equation, [x.node for x in operands if x.node], origin)
            outputs = {x.name: node for x, node in zip(results, nodes, strict=True)}
            self.ops.append(GraphOp(name, primitive.name, outputs))
        except InputError as error:
            self.ops.append(GraphOp(name, primitive.name, {}, str(error)))
        return results
