"""Hold a case's outputs to the tightest budgets that they meet, and to their declared types."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.integers import sizes_of
from numtoolkit._engine import boxes
from numtoolkit._engine.passes import collect, reference_of, summarise_problem
from numtoolkit._engine.plans import work_of
from numtoolkit._engine.problem import Problem
from numtoolkit._floats.arrays import Shape
from numtoolkit._floats.formats import FLOAT32, FLOAT64, Format, format_of
from numtoolkit._floats.rounding import Store, is_exact_in
from numtoolkit._graph import build, rewrites
from numtoolkit._graph.nodes import Node, apply, constant
from numtoolkit._graph.program import INDICES
from numtoolkit._graph.structure import softmaxes
from numtoolkit._interpreters.block_sums import HEALTHY_RUN
from numtoolkit._interpreters.bound import Outlook
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure import screen
from numtoolkit._measure.choices import following_orders, with_our_choices
from numtoolkit._measure.compare import measure
from numtoolkit._measure.products import Products
from numtoolkit._measure.screen import bias_if_usual, surely_passes
from numtoolkit._results.check import Check, OutputCheck, UnitMatch
from numtoolkit._results.comparison import Comparison

_SAMPLE = 1 << 12  # elements, on which a large output's level is picked
_MARGIN = 2  # over the largest error of a narrow unit in a sample


def check_output(problem: Problem, shape: Shape, least: Level = Level.WORKING) -> OutputCheck:
    """Return the check at the tightest level, from `least` on, that holds, or else the widest."""
    levels = problem.levels
    for level in levels[sum(level <= least for level in levels) - 1 :]:
        may_skip = level is not levels[-1] and problem.root.size > 4 * _SAMPLE
        if may_skip and summarise_problem(problem.but(level=level), _middle(problem)).outside:
            continue  # a level that a sample does not meet is not worth a whole pass
        if not (errors := compare_at(problem, shape, level))._summary.outside:
            break
    else:
        return OutputCheck(errors)
    if level is not Level.WORKING and (ruined := screen.ruined_rows(errors)).any():
        # A kernel has one precision throughout, so it cannot plead this level for a few rows.
        for lower in levels[: levels.index(level)]:
            tighter = compare_at(problem, shape, lower)
            if tighter._summary.outside and screen.shows_the_level(tighter, ruined):
                return OutputCheck(tighter)
    found = OutputCheck(errors, _proves_nothing(errors))
    return check_output(problem, shape) if found.inconclusive and least else found


def _middle(problem: Problem) -> boxes.Box:
    return boxes.around(problem.shape, [length // 2 for length in problem.shape], _SAMPLE)


def compare_at(problem: Problem, shape: Shape, level: Level) -> Comparison:
    """Return the errors at one level. A row that is masked throughout may be NaN or zeros."""
    problem = problem if level is problem.level else problem.but(level=level)
    errors = measure(problem, shape)
    guarded = _with_empty_rows_as_zeros(problem.root) if errors.nan_mismatches else problem.root
    if guarded is problem.root:
        return errors
    is_filled = collect(
        problem, lambda j: (j.reference != j.reference) & (j.actual == j.actual), bool
    )
    if not is_filled.any():
        return errors
    if not (errors := measure(problem.but(root=guarded), shape)).nan_mismatches:
        return errors
    either = apply("where", constant(is_filled.view(np.int8)), guarded, problem.root)
    return measure(problem.but(root=either), shape)


def _with_empty_rows_as_zeros(root: Node) -> Node:
    def guarded(node: Node) -> Node:
        (softmax,) = softmaxes([node])
        top = build.reduce("max", softmax.scores, softmax.total.axes)
        return apply("where", apply("same", top, -np.inf), 0, node)

    return rewrites.each(root, lambda node: any(softmaxes([node])), guarded)


def _proves_nothing(errors: Comparison) -> bool:
    """Return whether an output inside its budget could as well have been zeros, or anything."""
    problem = errors._problem
    if errors.size == errors.unjudged:
        return errors.size > 0 and (problem.store.format.has_nan or not problem.is_bounded)
    if screen.has_unbounded(errors):
        # The screen holds such elements to a bound that is finite.
        return not problem.is_bounded or bias_if_usual(problem, by_row=False) is None
    if problem.working.precision >= FLOAT32.precision:
        return problem.level is not Level.WORKING and screen.admits_zeros(errors)
    if not screen.admits_zeros(errors):
        return False
    single = compare_at(problem.but(working=FLOAT32), errors.shape, Level.WORKING)
    return single._summary.outside > 0


def at_each_level(check: Check) -> dict[Level, Comparison]:
    """Return the errors of the output that the check is about, the tightest level first."""
    own, problem = check.comparison, check.comparison._problem
    return {
        level: own if level is problem.level else compare_at(problem, own.shape, level)
        for level in problem.levels
    }


def check_with_units(problem: Problem, shape: Shape, least: Level) -> OutputCheck:
    """Return the check of any output. A float8 product's is chosen by a replay, which it keeps."""
    if (products := Products.of(problem)) is None or not products.may_be_narrow:
        return check_output(problem, shape, least)
    match = products.replay()
    if not problem.is_bounded:
        # No variance tells a sum that is promoted in time from one that never is.
        problem = problem.but(float8_loss=0.0) if match and match.cause else problem
        return replace(check_output(problem, shape, least), unit=match)
    found = _under_a_bound(problem, shape, products, match)
    is_exact = match and match.is_healthy and match.is_exact
    if found.outside and match and is_exact and products.gives_the_worst(match, found.comparison):
        found = check_as_replayed(found.comparison, products, match)
    return replace(found, unit=match)


def _under_a_bound(
    problem: Problem, shape: Shape, products: Products, match: UnitMatch | None
) -> OutputCheck:
    """Return the check, against a narrow unit's far wider bound only if the output shows one."""
    narrow = on_units(problem, HEALTHY_RUN)
    is_replayed = match and match.fits and match.is_telling and match.schedule.unit.is_narrow
    if is_replayed or (match and match.errors == "alike"):
        return check_output(narrow, shape)
    strict = check_output(problem, shape)
    if not strict.outside or (match and match.errors == "smaller"):
        return strict
    if (lenient := check_output(narrow, shape)).outside or match is None:
        return lenient
    # The output fails. Its fault is best sought with just enough room for a narrow unit's errors.
    share = min(_MARGIN * products.narrow_share(), 1)
    snug = check_output(on_units(problem, HEALTHY_RUN, share=share), shape)
    return snug if snug.outside else strict


def check_as_replayed(errors: Comparison, products: Products, match: UnitMatch) -> OutputCheck:
    """Return the check against the budget of the unit that gives the output.

    If that unit also gives the elements outside it, the budget is the worst that it could do.
    """
    problem, run = errors._problem, match.run if match.schedule.unit.is_narrow else 0
    found = check_output(on_units(problem, run), errors.shape)
    if found.outside and problem.is_bounded and products.gives_the_worst(match, found.comparison):
        return check_output(on_units(problem, run, "worst"), errors.shape)
    return found


def on_units(problem: Problem, run: int, outlook: Outlook = "likely", share: float = 1) -> Problem:
    """Return the problem with a budget for `run` products in a narrow unit's own total."""
    if not problem.is_bounded:
        return problem.but(float8_loss=max(run / HEALTHY_RUN, 1))
    root = rewrites.each(
        problem.root,
        lambda node: node.kind == "contract",
        lambda node: node.using(narrow_run=run, narrow_share=share),
    )
    return problem.but(root=root, outlook=outlook)


def check_case(case: Case) -> Check:
    """Return the check of a case that has an `actual`."""
    problems = following_orders(case._problems, case._program)
    found: dict[str, OutputCheck] = {}

    def work(name: str) -> int:
        problem = problems[name]
        has_levels = len(problem.levels) > 1 and problem.root.size
        return work_of(problem.root, _middle(problem)) if has_levels else 0

    for name in sorted(problems, key=work) if len(problems) > 1 else problems:
        # A kernel has one precision throughout, so what one output needed is not tried again.
        least = max((one.level for one in found.values() if not one.outside), default=Level.WORKING)
        found[name] = check_with_units(problems[name], tuple(case._outputs[name].shape), least)
    return assembled(case, {name: found[name] for name in problems})


def check_instead(case: Case, outputs: Mapping[str, np.ndarray]) -> Check:
    """Return the check of other outputs for the same inputs."""
    actual = case._structured(outputs)
    return check_case(case._replace(actual=actual, expected=None, destination=None))


def assembled(case: Case, outputs: Mapping[str, OutputCheck]) -> Check:
    """Return the check of a case, which is about the worst of its outputs."""
    values = {name: one for name, one in outputs.items() if name != INDICES}
    mistyped = _wrong_types(case)

    def gravity(name: str) -> tuple[bool, float, bool, int]:
        one = values[name]
        share = one.outside / max(one.comparison.size, 1)
        return name in mistyped, share, one.inconclusive, one.level

    worst, outside = max(values, key=gravity), sum(one.outside for one in values.values())
    return Check(
        case,
        outputs[worst].comparison,
        outside,
        sum(one.outside for one in outputs.values()) - outside,
        len(stray_addresses(case)),
        inconclusive=not (outside or mistyped) and outputs[worst].inconclusive,
        _outputs=outputs,
        _output=worst,
        _wrong_types=mistyped,
    )


def stray_addresses(case: Case) -> np.ndarray:
    """Return the flat indices of the destination's buffer whose bits changed outside the view."""
    if (destination := case.destination) is None:
        return np.zeros(0, np.intp)
    bits = f"u{destination.after.itemsize}"
    changed = (destination.before.view(bits) != destination.after.view(bits)).reshape(-1)
    destination._view(changed)[...] = False
    return np.flatnonzero(changed)


def is_plainly_accurate(case: Case) -> bool:
    """Return whether an investigation is sure to say `rounding`. If not, it still may."""
    if len(stray_addresses(case)) or _wrong_types(case):
        return False
    return surely_passes(list(with_our_choices(case._problems, case._program).values()))


def _wrong_types(case: Case) -> dict[str, str]:
    """Return what is wrong with each output's type, by name. Our own ops take any type."""
    typed = () if case._function._library == "own" else case._outputs
    return {name: why for name in typed if (why := _objection(case, name))}


def _objection(case: Case, output: str) -> str | None:
    """Return what is wrong with an output's type. A coarse one would choose its own tolerance."""
    given, returned = format_of(case._outputs[output].dtype), case._program.formats.get(output)
    if returned is None or given.holds(returned):
        return None
    start = f"{f'output `{output}`' if output else 'the output'} is {given}"
    problem = case._problems[output]
    truth = cache(lambda: reference_of(problem.but(store=Store(FLOAT64))))
    if returned.is_integer:
        top, node = min(given.largest, 2**given.precision), case._program.outputs[output]
        if sizes_of([node], problem.inputs)[node] <= min(top, -given.lowest):
            return None
    elif given.is_integer:
        return f"{start}, where the function returns {returned}"
    else:
        top, floats = given.largest, _float_inputs(case)
        if any(map(given.holds, floats)):
            return None
        # Codes that are unpacked with no loss, as MXFP4's are into 16 bits, have no float input.
        if not floats and truth().any() and is_exact_in(truth(), given):
            return None
        if all(given.precision < fmt.precision for fmt in (returned, *floats)):
            return f"{start}, narrower than the function's {returned} and than any float input"
    values = truth()
    least, most = (end(values, initial=0, where=np.isfinite(values)) for end in (np.min, np.max))
    is_lost = not returned.is_integer and 0 < max(most, -least) < given.smallest_normal
    if max(given.lowest, -top - 1) <= least and most <= top and not is_lost:
        return None
    return f"{start}, which cannot hold the values that the function returns in {returned}"


def _float_inputs(case: Case) -> list[Format]:
    """Return their types, with those of a module's weights. A scale in E8M0 has no digits."""
    weights = (n.value for n in case._program.nodes if n.kind == "constant" and n.name)
    formats = (format_of(tensor.dtype) for tensor in (*case.inputs.values(), *weights))
    return [fmt for fmt in formats if not fmt.is_integer and fmt.has_zero]
