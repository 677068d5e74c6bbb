"""Whether an output deserves to pass: at a glance, or inside a wide budget.

A cheap lower bound on the budget settles most elements, and only the rest get the whole of it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from numtoolkit._engine import boxes, passes, plans
from numtoolkit._engine.boxes import Box
from numtoolkit._engine.evaluation import Backend, Evaluator, Reducer, Tile
from numtoolkit._engine.host.screen import screen_on_host, soonest_host
from numtoolkit._engine.placement import PATIENCE_OF_A_TEST, belongs_on_gpu
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.verdicts import Bias, Judged, rows_wanted
from numtoolkit._floats.arrays import Array, namespace, widen
from numtoolkit._floats.formats import FLOAT32, FLOAT64
from numtoolkit._floats.rounding import Store
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import Node, walk
from numtoolkit._graph.structure import scaled_products
from numtoolkit._interpreters.lazy_bound import GUARD
from numtoolkit._interpreters.values import Estimate, Values
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.products import Products
from numtoolkit._results.comparison import Comparison

FEW_TELLING = 0.1  # the share of non-zero elements at which a useless budget still rejects zero
RUINED = 0.25  # a row's error, relative to its size
_MANY_ROWS = 0.25  # the share of rows that shows at which level a kernel works
_FIRST_ROWS = 2  # of the doubtful ones, which are enough to show most faults
_FEWEST_ROWS = 16  # that can show a bias
_WORST_ROWS = 10  # which a sample adds to those that it draws, and which are likely to lean
# Both are a little below what the search asks of its sample, which may stray from the whole.
_DEVIATIONS = 3
_ONE_SIDED = 0.85
_LARGE = 1.5  # ULPs an element: the search's 2, less the half that the sums may leave out


def admits_zeros(errors: Comparison) -> bool:
    """Return whether the budget is so wide that it would take zero for nearly every element."""
    least = errors._problem.store.format.smallest_subnormal / 2

    def count(_: Box, judged: Judged) -> tuple[int, int]:
        size, bound = abs(judged.reference), 0 if judged.bound is None else judged.bound
        return (size > bound + least).sum(), (size > least).sum()

    counts = np.zeros(2)
    for more in passes.over_verdicts(errors._problem, count):
        counts += more
        if counts[0] > FEW_TELLING * errors.size:
            break
    return bool(counts[0] <= FEW_TELLING * counts[1])


def has_unbounded(errors: Comparison) -> bool:
    """Return whether some element that has a right answer has an infinite budget."""
    problem, fmt = errors._problem, errors._problem.store.format
    if not errors.unjudged or (fmt.has_nan and fmt.has_zero):
        return errors.unjudged > 0
    return any(passes.over_verdicts(problem, lambda _, judged: np.any(judged.bound == np.inf)))


def _by_row(errors: Comparison, pick: Callable[[Judged], Array], dtype: type) -> np.ndarray:
    length = errors.shape[-1] if errors.shape else 1
    return passes.collect(errors._problem, pick, dtype).reshape(-1, length)


def ruined_rows(errors: Comparison) -> np.ndarray:
    """Return whether each row's error is a good part of its size, or of the typical row's."""
    typical = errors._summary.reference_norm / max(errors.size, 1) ** 0.5
    if errors.max_absolute_error <= RUINED * typical:
        return np.zeros(1, bool)
    size = _by_row(errors, lambda judged: judged.reference**2, float).mean(1)
    error = _by_row(errors, lambda judged: (judged.actual - judged.reference) ** 2, float).mean(1)
    return np.asarray(error > RUINED**2 * np.maximum(size, typical**2))


def shows_the_level(tighter: Comparison, ruined: np.ndarray) -> bool:
    """Return whether many rows meet this tighter budget, while a ruined one does not."""
    fails = _by_row(tighter, lambda judged: judged.outside, bool).any(1)
    is_telling = _by_row(tighter, lambda judged: judged.reference != 0, bool).any(1)
    is_met = (~fails & is_telling).sum() >= _MANY_ROWS * is_telling.sum() > 0
    return bool(is_met and np.any(fails & ruined))


def gross_errors(problem: Problem, judged: Judged) -> Array:
    """Return where failing elements have lost half their digits. A wrong index has none to keep.

    An element near zero, where cancellation may have put it, is measured against its neighbours.
    """
    xp = namespace(judged.outside)
    if problem.gives_positions or (xp is np and not judged.outside.any()):
        return xp.asarray(judged.outside)
    size = xp.nan_to_num(abs(judged.reference), posinf=0)
    limit = math.sqrt(problem.store.format.epsilon) * xp.maximum(size, size.mean())
    return xp.asarray(judged.outside & ~(abs(judged.actual - judged.reference) < limit))


def has_gross_errors(problem: Problem) -> bool:
    marks = passes.over_verdicts(problem, lambda _, found: np.asarray(gross_errors(problem, found)))
    return any(map(np.any, marks))


# A row cannot be ruined if each squared error is within half of `RUINED`² times the sum of its
# value's square and the typical one.
_UNRUINED = GUARD * RUINED**2 / 2
_TELLING = 0.92  # the share of a tile at which an ordinary budget rejects zeros
_TRIAL = 3  # tiles, on which a lower bound must show that it is of use


def surely_passes(problems: Sequence[Problem]) -> bool:
    """Whether an investigation is sure to say `rounding`. If not, it still may."""
    if not all(map(_can_be_screened, problems)):
        return False
    bounded = (problem for problem in problems if problem.is_bounded)
    others = [problem for problem in problems if not problem.is_bounded]
    return all(map(_is_unbiased, bounded)) and all(map(_meets_a_level, _groups(others)))


def _can_be_screened(problem: Problem) -> bool:
    if not all(node.size for node in problem.nodes):
        return False
    operands = (arg for node in problem.nodes if node.kind == "contract" for arg in node.args)
    leaves = (leaf.format for leaf in walk(operands) if leaf.format)
    has_bytes = any(fmt.dtype.itemsize == 1 for fmt in leaves)
    if has_bytes and (products := Products.of(problem)) and products.may_be_narrow:
        return False  # only a replay tells whether a float8 sum is promoted
    if problem.is_bounded:  # a narrower budget may be too wide to prove anything
        return problem.working.precision >= FLOAT32.precision
    return problem.working is not FLOAT64 and not problem.printed  # no finer than our own sums


def _is_unbiased(problem: Problem) -> bool:
    """A fault can hide inside a bound, so errors must also be of the usual size, and even."""
    if any(node.numerics.truncates for node in problem.nodes):  # tensor cores have a bias
        return bias_if_usual(problem, by_row=False) is not None
    count = problem.frame.count
    sampled = min(rows_wanted(problem), count)
    if (bias := bias_if_usual(problem, by_row=sampled > _FEWEST_ROWS)) is None:
        return False
    leaning = bias.leaning_rows
    seen = min(leaning, leaning * sampled / count + _WORST_ROWS)
    if abs(bias.net_lean) * math.sqrt(seen) > _DEVIATIONS * leaning:
        return False
    is_large = bias.absolute_ulp_sum > _LARGE * problem.root.size
    is_one_sided = abs(bias.signed_ulp_sum) > _ONE_SIDED * bias.absolute_ulp_sum
    return not (count >= _FEWEST_ROWS and is_large and is_one_sided)


def bias_if_usual(problem: Problem, by_row: bool) -> Bias | None:
    """Return None unless every element is sure to be inside the bound for unsorted terms.

    The rows that lean are counted only with `by_row`.
    """
    typical = problem.but(outlook="typical")
    if belongs_on_gpu(typical, PATIENCE_OF_A_TEST):
        from numtoolkit._engine.gpu.verdicts import screen_on_device

        screening = screen_on_device(typical)
    else:
        screening = screen_on_host(typical, by_row)
    if screening is None:
        return None
    rows, fmt = screening.doubtful_rows, problem.store.format
    rest = _box_of(problem, rows[_FIRST_ROWS:]) if screening.is_complete else None
    for box in (_box_of(problem, rows[:_FIRST_ROWS]), rest):
        if box is None or boxes.volume(box):
            found = passes.summarise_problem(typical, box)
            if found.outside or (found.unjudged and fmt.has_nan and fmt.has_zero):
                return None
    return screening.bias if by_row else replace(screening.bias, leaning_rows=0, net_lean=0)


def _box_of(problem: Problem, rows: np.ndarray) -> Box:
    """Return the smallest box of the output that holds these rows."""
    if not (rows.size and problem.shape):
        return () if rows.size else (range(0),)
    places = enumerate(np.unravel_index(rows, problem.frame.reduced_shape))
    whole = boxes.whole(problem.shape)
    return tuple(whole[a] if a in problem.frame.axes else boxes.span_of(at) for a, at in places)


class _Tally(NamedTuple):
    doubtful: Array  # elements that may be outside the budget, or are not finite
    zeros: Array  # elements whose true value is zero
    telling: Array  # those at which the budget is sure to reject a zero
    squares: Array  # the sum of the values' squares
    excess: Array  # the largest squared error, less what its own value excuses


def _tallies(problems: list[Problem]) -> Reducer[Array]:
    """Return the reducer that gives a `_Tally`'s numbers for each output, whose place names it."""
    stores = tuple(problem.store for problem in problems)
    actuals = [
        rewrites.each(one.output, lambda n: not n.args, partial(Node.but, name=f"{ACTUAL}{place}"))
        for place, one in enumerate(problems)
    ]

    def reduce(tile: Tile) -> Array:
        interpreter, rows = tile.evaluator.interpreter, []
        for place, result in enumerate(tile.results()):
            if boxes.volume(tile.parts[place]):
                actual = widen(tile.stored(actuals[place], place), interpreter.carrier)
                rows.append(_tally(stores[place], actual, interpreter.estimate(result)))
            else:
                rows.append(interpreter.xp.zeros(len(_Tally._fields)))
        return interpreter.xp.stack(rows)

    return Reducer(reduce, (_tally, stores), tuple((x, place) for place, x in enumerate(actuals)))


def _tally(store: Store, actual: Array, truth: Estimate) -> Array:
    xp, value, fmt = namespace(actual), truth.value, store.format
    bound = 0.0 if truth.bound is None else xp.floor(truth.bound) if fmt.is_integer else truth.bound
    reach, square, error = GUARD * bound, value * value, (actual - value) ** 2
    is_inside = store.round(xp.clip(actual, value - reach, value + reach)) == actual
    # Twice the bound, since errors that are shared may partly cancel at the widest level.
    is_telling = abs(value) > 2 * bound + fmt.smallest_subnormal
    if (is_unjudged := store.has_no_answer(value, 2 * bound)) is not None:
        is_telling &= ~is_unjudged
    tally = _Tally(
        xp.count_nonzero(~(is_inside & (error + square + bound < np.inf))),
        xp.count_nonzero(value == 0),
        xp.count_nonzero(is_telling),
        xp.minimum(square, actual * actual).sum(),
        (error - _UNRUINED * square).max(),
    )
    return xp.asarray(tally, float)


def _groups(problems: list[Problem]) -> list[list[Problem]]:
    """Return together the outputs that may share nodes, if one interpreter suits them all."""
    scaled = scaled_products(walk(problem.root for problem in problems))
    groups: dict[Any, list[Problem]] = {}
    for one in problems:
        is_alone = one.rows or scaled.intersection(one.nodes) != scaled_products(one.nodes)
        kind = one if is_alone else (one.levels[-1], one.store.format.is_integer)
        groups.setdefault(kind, []).append(one)
    return list(groups.values())


def _meets_a_level(problems: list[Problem]) -> bool:
    """Each level includes those before it, so no level need be found.

    It is enough that the outputs are inside the widest, that no row is ruined, and that the widest
    rejects zeros. Some tiles get the whole budget, to show that, and the rest a lower bound.
    """
    backend: Backend = soonest_host(1 << 19)
    if any(map(belongs_on_gpu, problems)):
        from numtoolkit._engine.gpu.backend import Device

        backend = Device()
    else:
        problems = [problem.on_host for problem in problems]
    first, roots = problems[0], tuple(problem.root for problem in problems)
    whole = tuple(boxes.whole(root.shape) for root in roots)
    inputs = {x.name: p.inputs[x.name] for p in problems for x in p.leaves if x.kind == "input"}
    inputs |= {f"{ACTUAL}{place}": p.inputs[ACTUAL] for place, p in enumerate(problems)}
    reduce, plain = _tallies(problems), Evaluator(inputs, Values(), backend)
    pending = plans.tiles_of(roots, whole, backend.room, plain.plan)
    fits = Tile(plain, roots, pending[0]).plan.largest <= backend.room.most
    if not fits and len(problems) > 1:
        return all(_meets_a_level([problem]) for problem in problems)
    levels = sorted({level for problem in problems for level in problem.levels})
    sizes, count = np.array([root.size for root in roots]), len(pending)
    tallies = np.zeros((0, len(roots), len(_Tally._fields)))

    def doubtful(panels: list[tuple[Box, ...]], level: Level, lower: bool) -> list[tuple[Box, ...]]:
        nonlocal tallies
        if not panels:
            return []
        budget = first.but(level=level).budget(backend.xp, lower=lower, others=roots[1:])
        evaluator = Evaluator(inputs, budget, backend)
        if fits:
            tiles = [Tile(evaluator, roots, panel) for panel in panels]
            found = np.array(list(backend.map(reduce, tiles)))
        else:
            found = np.array(
                [_joined(backend.map(reduce, evaluator.tiles(roots, p))) for p in panels]
            )
        is_sure = ~_Tally(*found.T).doubtful.any(0)
        tallies = np.concatenate([tallies, found[is_sure]])
        return [panel for panel, sure in zip(panels, is_sure, strict=True) if not sure]

    def shortfall() -> float:
        """Return the share of an output that has yet to reject zeros."""
        total = _Tally(*tallies.sum(0).T)
        return float(((FEW_TELLING * (sizes - total.zeros) + 0.5 - total.telling) / sizes).max())

    while (share := shortfall()) > 0:
        wanted = math.ceil(share / _TELLING * count)
        if not pending or doubtful(pending[:wanted], levels[-1], lower=False):
            return False
        pending = pending[wanted:]
    for level in levels[1:]:
        left, rest = doubtful(pending[:_TRIAL], level, lower=True), pending[_TRIAL:]
        pending = left + (doubtful(rest, level, lower=True) if len(left) < _TRIAL else rest)
    if doubtful(pending, levels[-1], lower=False):
        return False
    total = _Tally(*_joined(tallies).T)
    return bool((total.excess <= _UNRUINED * total.squares / sizes).all())


def _joined(tallies: Iterable[np.ndarray]) -> np.ndarray:
    stacked = np.array(list(tallies))
    return np.concatenate([stacked[..., :-1].sum(0), stacked[..., -1:].max(0)], -1)
