"""Passes over a problem. Each hands every tile to a reducer, and keeps only what that returns."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from numtoolkit._engine import boxes
from numtoolkit._engine.boxes import Box
from numtoolkit._engine.evaluation import HOST, Backend, Evaluator, Tile
from numtoolkit._engine.host.summary import summarise, summarise_finite
from numtoolkit._engine.placement import belongs_on_gpu, is_diagnosed_on_gpu
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.summary import Summary, relocated
from numtoolkit._engine.tensors import download, own_jax_settings
from numtoolkit._engine.threads import Progress
from numtoolkit._engine.verdicts import Judged, judge
from numtoolkit._floats.formats import FLOAT32
from numtoolkit._floats.rounding import encode
from numtoolkit._graph.nodes import Node, constant
from numtoolkit._interpreters.bound import Bound
from numtoolkit._interpreters.lazy_bound import DeferredBound, resolved
from numtoolkit._interpreters.values import Interpreter, Value, Values
from numtoolkit._interpreters.variance import DEVIATIONS

Result = TypeVar("Result")


def sweep(
    problem: Problem,
    interpreter: Interpreter[Any],
    reduce: Callable[[Tile], Result],
    box: Box | None = None,
    backend: Backend = HOST,
) -> Iterator[tuple[Box, Result]]:
    """Yield each tile's box of the output, or of a box of it, and what `reduce` makes of it."""
    if box is None:
        problem, box = problem.on_host if backend.xp is np else problem, boxes.whole(problem.shape)
    started: deque[Box] = deque()

    def start(tile: Tile) -> Tile:
        started.append(tile.parts[0])
        return tile

    with Progress() as progress:
        evaluator = Evaluator(problem.inputs, interpreter, backend, advance=progress.advance)
        tiles = evaluator.tiles((problem.root,), (box,)) if boxes.volume(box) else ()
        for result in backend.map(reduce, map(start, tiles)):
            yield started.popleft(), result


def over_verdicts(
    problem: Problem, visit: Callable[[Box, Judged], Result], box: Box | None = None
) -> Iterator[Result]:
    """Yield `visit(box, judged)` for each tile, from several threads or with a GPU's arrays."""
    if box is None and is_diagnosed_on_gpu(problem):
        from numtoolkit._engine.gpu.verdicts import verdicts_on_device

        return verdicts_on_device(problem, visit)
    problem = problem.on_host if box is None else problem

    def reduce(tile: Tile) -> Result:
        return visit(tile.parts[0], judge(problem, tile.estimate(), tile.stored(problem.output)))

    return (result for _, result in sweep(problem, problem.budget(), reduce, box))


def collect(problem: Problem, pick: Callable[[Judged], np.ndarray], dtype: Any) -> np.ndarray:
    """Return one value for each element of the output."""
    found: np.ndarray = np.empty(problem.shape, dtype)
    list(over_verdicts(problem, lambda box, one: found.__setitem__(boxes.slices(box), pick(one))))
    return found


def summarise_problem(problem: Problem, box: Box | None = None) -> Summary:
    """Return the statistics of the output, or of a box of it, from one pass."""
    if box is None and belongs_on_gpu(problem):
        from numtoolkit._engine.gpu.record import summarise_on_device

        summary = summarise_on_device(problem)
        # The device adds plain squares, which leave float64's range at about 1e±154.
        in_range = summary.error_norm < np.inf and summary.reference_norm < np.inf
        if in_range and not 0 < summary.max_absolute_error < 1e-140:
            return summary
    return summarise_on_host(problem, box)


def summarise_on_host(problem: Problem, box: Box | None = None) -> Summary:
    problem = problem.on_host if box is None else problem
    budget, so_far = _quickest_budget(problem), Summary()

    def reduce(tile: Tile) -> Summary:
        stored, (part,), found = tile.stored(problem.output), tile.parts, None
        result = tile.results()[0] if isinstance(budget, Bound) else tile.estimate()
        if problem.rounds_plainly:
            first = boxes.offset_of(problem.shape, [span[0] for span in part])
            found = summarise_finite(problem.store, result, stored, so_far, first)
        if found is None:
            whole = resolved(result)
            whole = whole._replace(value=np.asarray(whole.value, problem.carrier))
            found = summarise(judge(problem, whole, stored), problem.store.format)
        return relocated(found, part, problem.shape)

    for _, summary in sweep(problem, budget, reduce, box):
        so_far += summary
    return so_far


def _quickest_budget(problem: Problem) -> Interpreter[Any]:
    budget, last = problem.budget(), problem.last
    if not (isinstance(budget, Bound) and problem.rounds_plainly):
        return budget
    is_copy = not (last.args or last.numerics.format or problem.printed)
    if is_copy and last.format is not None and FLOAT32.holds(last.format):
        return Values(carrier=np.dtype(np.float32))  # which need not be widened to be exact
    # In the working precision, few outputs are correctly rounded, and every bound is needed.
    is_narrow = problem.store.format.precision < problem.working.precision
    return DeferredBound(**vars(budget)) if is_narrow else budget


def evaluated(problem: Problem, node: Node, interpreter: Interpreter[Value]) -> Value:
    """Return the whole of a node on the host. If the tensors stay on a GPU, it is made there."""
    if not is_diagnosed_on_gpu(problem):
        return Evaluator(problem.inputs, interpreter)(node)
    from numtoolkit._engine.gpu.backend import Device

    there = replace(interpreter, xp=Device.xp)  # type: ignore[type-var]
    with own_jax_settings():
        return Evaluator(problem.inputs, there, Device())(node).each(download)  # type: ignore[no-any-return]


def downloaded(problem: Problem) -> Problem:
    """Return the problem on the host. A long graph that needs its GPU gives way to its estimate."""
    if problem.is_bounded or not is_diagnosed_on_gpu(problem):
        return problem.on_host
    budget = problem.budget()
    value, bound, _ = budget.estimate(evaluated(problem, problem.root, budget))
    deviation = np.zeros([1] * value.ndim) if bound is None else bound / DEVIATIONS
    root = Node("opaque", (constant(value), constant(deviation)), problem.shape)
    return problem.but(root=root, rows=None).on_host


def reference_of(problem: Problem, as_output: bool = False) -> np.ndarray:
    """Return the true values in float64, or with `as_output` as a correct kernel stores them."""
    problem = downloaded(problem)
    return _values(problem, problem.budget() if problem.is_bounded else Values(), as_output)


def replay(problem: Problem) -> np.ndarray:
    """Return the output of the kernel that the graph's numerics describe."""
    return _values(problem, problem.emulation(), as_output=True)


def _values(problem: Problem, interpreter: Interpreter[Any], as_output: bool) -> np.ndarray:
    store = problem.store
    found = np.empty(problem.shape, store.format.dtype if as_output else np.float64)

    def write(tile: Tile) -> None:
        value = np.asarray(tile.results()[0].value, problem.carrier)
        kept = encode(store.round(value), store.format) if as_output else store.confine(value)
        found[boxes.slices(tile.parts[0])] = kept

    list(sweep(problem, interpreter, write))
    return found


def summarise_model(problem: Problem, model: Problem, box: Box) -> Summary:
    """Return the statistics of a model's output on a box, as if a kernel had given it."""
    budget, store = problem.budget(), problem.store
    value = Evaluator(model.inputs, model.emulation())(model.root, box).value
    estimate = budget.estimate(Evaluator(problem.inputs, budget)(problem.root, box))
    with np.errstate(all="ignore"):
        stored = store.round(np.asarray(value, problem.carrier))
        return summarise(judge(problem, estimate, stored), store.format)
