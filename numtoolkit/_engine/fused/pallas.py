"""Pallas kernels derived from a formula. Every float64 of an element stays in registers."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from numtoolkit._arithmetic.budget import Estimate, Partial
from numtoolkit._arithmetic.evaluate import evaluate
from numtoolkit._arithmetic.nodes import Node
from numtoolkit._engine.fused.blocks import Blocks, Shape, merge_axes
from numtoolkit._engine.fused.nearest import judge_nearest
from numtoolkit._engine.fused.place import Place, unravel
from numtoolkit._engine.fused.record import Candidates, record
from numtoolkit._engine.fused.tally import MOST_GROUPS, Tally, tally
from numtoolkit._engine.fused.windows import (
    TritonNumpy,
    Window,
    WindowBudget,
    along_rows,
    merge_along,
    one_term,
    without_padding,
)
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.arrays import Array

Fetched = tuple[list[Array], list[Array]]  # a block's position in the grid, and its data

_FEWEST_TERMS = 32  # that a lane adds up, so that the lanes' totals are small beside the input


class _Kernel:
    """Evaluates `roots` over `shape`, block by block. It does the reductions not `known`."""

    def __init__(
        self,
        problem: Problem,
        roots: tuple[Node, ...],
        shape: Shape,
        window: Window,
        tensors: Mapping[str, Array],
        known: Mapping[Node, Estimate],
    ) -> None:
        self.problem, self.count = problem, window.count
        needed = _needed(problem.formula, roots, known)
        self.given = [node for node in needed if node in known]
        names = [node.name for node in needed if node.step == "input"]
        judges = roots == (problem.formula,)
        names += [ACTUAL] if judges else []
        start = window.start if any(node.step == "position" for node in needed) else None
        used = {name: tensors[name] for name in names}, [known[n] for n in self.given], start
        arrays, self.structure = jax.tree.flatten(used)
        self.operands = [jnp.ravel(array) for array in arrays]
        shapes = [jnp.shape(array) or (1,) * len(shape) for array in arrays]
        runs = merge_axes(shape, problem.axes, shapes)
        shape, *self.shapes = (
            tuple(math.prod(sizes[axis] for axis in run) for run in runs)
            for sizes in (shape, *shapes)
        )
        axes = tuple(axis for axis, run in enumerate(runs) if run and run[0] in problem.axes)
        reduces = any(node.reduces and node not in known for node in needed)
        self.blocks = Blocks.of(
            shape, axes, "rows" if reduces else "elements" if judges else "terms"
        )
        self.budget = WindowBudget(
            problem.formula,
            problem.working,
            problem.carrier,
            TritonNumpy(),
            "likely",
            problem.uncertainty,
        )

    def load(self, refs: list[Any], place: Place) -> list[Array]:
        return list(map(place.load, refs, self.shapes))

    def window(self, loaded: list[Array], place: Place) -> tuple[Window, dict[Node, Estimate]]:
        blocks = self.blocks
        tensors, totals, start = jax.tree.unflatten(self.structure, loaded)
        row = [size if axis in blocks.axes else 1 for axis, size in enumerate(blocks.shape)]
        window = Window(
            along_rows(self.problem.formula, tensors, place.shape, place.axes),
            place.shape,
            place.axes,
            self.count,
            in_row=place.inside(blocks.axes),
            position=None
            if start is None
            else jnp.broadcast_to(place.offset(row) + start, place.shape),
        )
        return window, dict(zip(self.given, totals, strict=True))

    def call(self, kernel: Callable[..., None], grid: Shape, outputs: Any, *more: Array) -> Any:
        return pl.pallas_call(
            kernel,
            out_shape=outputs,
            grid=grid,
            compiler_params=triton.CompilerParams(num_warps=1, num_stages=1),
            interpret=jax.default_backend() != "gpu",
        )(self.operands, *more)


def _needed(formula: Node, roots: tuple[Node, ...], known: Mapping[Node, Estimate]) -> list[Node]:
    """The nodes that are left to evaluate, and the known ones that they use."""
    needed = set(roots)
    for node in reversed(formula.nodes):
        if node in needed and node not in known:
            needed.update(node.args)
    return [node for node in formula.nodes if node in needed]


def reduce_by_pallas(
    problem: Problem,
    node: Node,
    window: Window,
    tensors: Mapping[str, Array],
    known: Mapping[Node, Estimate],
) -> Partial:
    """Each element of a block is a lane that runs along part of a row. XLA merges the lanes."""
    kernel = _Kernel(problem, node.args, problem.shape, window, tensors, known)
    blocks, budget = kernel.blocks, kernel.budget
    along = [count if axis in blocks.axes else 1 for axis, count in enumerate(blocks.grid)]
    across = [1 if axis in blocks.axes else count for axis, count in enumerate(blocks.grid)]
    length, groups, size = math.prod(along), math.prod(across), math.prod(blocks.block)
    steps = max(blocks.steps(length, groups), _FEWEST_TERMS)
    splits = -(-length // steps)

    def terms(refs: list[Any], group: Array, step: Array) -> Partial:
        place = Place(blocks, list(map(jnp.add, unravel(group, across), unravel(step, along))))
        window, totals = kernel.window(kernel.load(refs, place), place)
        args = [evaluate(arg, budget, window, totals) for arg in node.args]
        term = one_term(budget, node, without_padding(node, args, window.in_row))
        return Partial(*jax.tree.map(place.flat, term))

    def reduce_lanes(refs: list[Any], *outputs: Any) -> None:
        group, split = pl.program_id(0), pl.program_id(1)
        first, last = split * steps, jnp.minimum(split * steps + steps, length)
        lanes = jax.lax.fori_loop(
            first + 1,
            last,
            lambda step, lanes: budget.merge(node, lanes, terms(refs, group, step)),
            terms(refs, group, first),
        )
        for output, part in zip(outputs, jax.tree.leaves(lanes), strict=True):
            output[split, group, :] = part

    def any_term() -> Partial:
        scratch = dict(known)
        return one_term(budget, node, [evaluate(arg, budget, window, scratch) for arg in node.args])

    leaves, structure = jax.tree.flatten(jax.eval_shape(any_term))
    outputs = [jax.ShapeDtypeStruct((splits, groups, size), np.float64) for _ in leaves]
    written = kernel.call(reduce_lanes, (groups, splits), outputs)
    lanes = jax.tree.unflatten(
        structure, [part.reshape(splits, *across, *blocks.block) for part in written]
    )
    merged = merge_along(node, lanes, (0, *(1 + len(across) + axis for axis in blocks.axes)))
    shape = [1 if axis in problem.axes else size for axis, size in enumerate(problem.shape)]
    return Partial(
        *jax.tree.map(lambda part: _joined(part[0], blocks.shape).reshape(shape), merged)
    )


def _joined(blocks: Array, limits: Shape) -> Array:
    """An array of blocks, with the grid's axes first, as one array without the overhang."""
    rank = len(limits)
    paired = blocks.transpose([axis + half for axis in range(rank) for half in (0, rank)])
    joined = paired.reshape([blocks.shape[a] * blocks.shape[a + rank] for a in range(rank)])
    return joined[tuple(map(slice, limits))]


def record_by_pallas(
    problem: Problem,
    window: Window,
    tensors: Mapping[str, Array],
    known: Mapping[Node, Estimate],
    finite: bool,
) -> Array:
    """One kernel tallies every block. Another goes over the worst programs' blocks again."""
    kernel = _Kernel(problem, (problem.formula,), problem.output_shape, window, tensors, known)
    blocks = kernel.blocks
    count, size = math.prod(blocks.grid), math.prod(blocks.block)
    steps = min(blocks.steps(count), MOST_GROUPS)
    programs = -(-count // steps)

    def fetch(refs: list[Any], number: Array) -> Fetched:
        position = unravel(jnp.minimum(number, count - 1), blocks.grid)
        return position, kernel.load(refs, Place(blocks, position))

    def judge_block(position: list[Array], loaded: list[Array]) -> tuple[Judged, Array, Array]:
        place = Place(blocks, position)
        window, totals = kernel.window(loaded, place)
        estimate = evaluate(problem.formula, kernel.budget, window, totals)
        if (inside := place.inside(range(len(blocks.shape)))) is not None:
            estimate = estimate._replace(value=jnp.where(inside, estimate.value, 0.0))
        whole = estimate, window.inputs[ACTUAL], place.offset(blocks.shape)
        estimate, stored, index = jax.tree.map(place.flat, whole)
        return judge_nearest(problem, estimate, stored, finite), index, place.first

    def tally_blocks(refs: list[Any], *outputs: Any) -> None:
        def step(number: Array, state: tuple[Tally, Fetched]) -> tuple[Tally, Fetched]:
            so_far, block = state
            upcoming = fetch(refs, number + 1)  # it arrives during the arithmetic
            return tally(so_far, *judge_block(*block), problem.store.format, finite), upcoming

        program = pl.program_id(0)
        first = program * steps
        start = Tally.empty(size), fetch(refs, first)
        total, _ = jax.lax.fori_loop(first, jnp.minimum(first + steps, count), step, start)
        for output, statistics in zip(outputs, total.totalled(), strict=True):
            if isinstance(statistics, tuple):
                for row, statistic in enumerate(statistics):
                    output[np.int32(row), program] = statistic
            else:
                output[program] = statistics

    def examine_block(refs: list[Any], chosen: Any, *outputs: Any) -> None:
        turn, step = pl.program_id(0), pl.program_id(1)
        number = chosen[turn] * steps + step
        judged, index, _ = judge_block(*fetch(refs, number))
        ulps = jnp.where(number < count, judged.ulps, 0.0)
        fields = Candidates(index, judged.actual, judged.reference, ulps)
        for output, field in zip(outputs, fields, strict=True):
            output[turn, step, :] = field

    def examine(chosen: Array) -> Candidates:
        grid, dtypes = (chosen.size, steps), (np.int32, np.float64, np.float64, np.float64)
        outputs = [jax.ShapeDtypeStruct((*grid, size), dtype) for dtype in dtypes]
        return Candidates(*kernel.call(examine_block, grid, outputs, chosen))

    one = jax.eval_shape(lambda: [jnp.asarray(field) for field in Tally.empty(size).totalled()])
    outputs = [jax.ShapeDtypeStruct((*field.shape, programs), field.dtype) for field in one]
    return record(Tally(*kernel.call(tally_blocks, (programs,), outputs)), examine)
