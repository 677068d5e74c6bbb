"""Audit a test's tolerance and expected values against what correct and faulty kernels do."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from decimal import ROUND_UP, Context
from functools import cached_property, partial
from itertools import starmap
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._engine import boxes
from numtoolkit._engine.boxes import Box
from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._engine.passes import over_verdicts, summarise_problem
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.tensors import as_tensor
from numtoolkit._engine.verdicts import Judged, judge
from numtoolkit._engine.views import read
from numtoolkit._faults import FAULTS
from numtoolkit._floats.arrays import Array, with_uncertainty
from numtoolkit._floats.formats import Format, format_of
from numtoolkit._floats.rounding import encode, round_to
from numtoolkit._graph import build, rewrites
from numtoolkit._graph.nodes import Node, constant
from numtoolkit._graph.numerics import SERIAL, TREE, Order
from numtoolkit._graph.program import SINGLE
from numtoolkit._graph.rows import Rows, resized
from numtoolkit._graph.structure import integer_nodes
from numtoolkit._hypotheses.choosing import LONGEST_WHOLE_ROW, portion
from numtoolkit._hypotheses.hypothesis import rounded_to
from numtoolkit._hypotheses.variants import is_matrix_product
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.check import check_instead, compare_at
from numtoolkit._measure.choices import following_orders
from numtoolkit._measure.compare import measure
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Audit, ExpectedReview
from numtoolkit._tolerance.rules import Rule, RuleTally, pair_rule, rule_for
from numtoolkit._wording import amount, counted, listing

_Pair: TypeAlias = tuple[float, float]  # rtol and atol

_PLANTED_IN_ROWS = 1 << 18  # elements, or eight times as many where a row gives one output
_PLANTED_OUTPUTS = 1 << 14  # of any other graph
_LARGEST_KEPT = 1 << 22  # outputs, for each planted fault
_LONGEST_SERIAL = 4096


def review_expected(check: Check) -> ExpectedReview | None:
    """Return the review of the output that the check is about, if the test expected one."""
    case, kernel, problem = check.case, check.comparison, check.comparison._problem
    if (expected := check._expected) is None:
        return None
    fmt, printed = problem.store.format, getattr(expected, "uncertainty", None)
    stored = expected
    if format_of(expected.dtype).dtype != fmt.dtype:  # judged once rounded as the output is
        wide = np.asarray(expected).astype(problem.carrier)
        stored = encode(round_to(wide, fmt, problem.store.rounding_mode), fmt)
        if printed:  # it may have tipped that rounding too
            relative = printed.relative + (0 if fmt.is_integer else fmt.epsilon)
            stored = with_uncertainty(stored, replace(printed, relative=relative))
    # The test's own indices say how it broke ties.
    tensors = {**case._values, **case._expected}.items()
    given = {n: t for n, t in tensors if format_of(t.dtype).is_integer} | {check._output: stored}
    own = check_instead(case, given)._outputs[check._output]
    errors, outside = own.comparison, own.outside
    if stored is not expected:
        errors = measure(problem.but(actual=_laid_as(expected, problem)), kernel.shape)

    if (printed or problem.printed) and not (outside or check.outside):
        summary = "The printed digits cannot tell whether the test's expected values are closer to "
        summary += "the truth than the kernel's output. Both are inside the budget."
        return ExpectedReview("neither", False, errors.max_ulp, summary)

    ours, theirs = ((e._summary.histogram[-1], e.mean_ulp) for e in (kernel, errors))
    closer: Literal["actual", "expected", "neither"]
    closer = "actual" if ours < theirs else "expected" if theirs < ours else "neither"
    relation = {"actual": "further from", "expected": "closer to", "neither": "as close to"}[closer]
    summary = (
        f"The test's expected values are {relation} the truth "
        f"{'as' if closer == 'neither' else 'than'} the kernel's output "
        f"({amount(errors.max_ulp)} ULP at worst, against the kernel's {amount(kernel.max_ulp)})."
    )
    if outside:
        blame = "They are at fault too" if check.outside else "They are the ones at fault"
        summary += f" {blame}, with {counted(outside, 'element')} outside the budget."
    if outside or closer == "actual":
        summary += " Compute them in float64."
    return ExpectedReview(closer, bool(outside), errors.max_ulp, summary)


def _laid_as(expected: Array, problem: Problem) -> Node:
    return build.reshape(constant(as_tensor(expected, "expected")), problem.shape)


def correct_kernel(problem: Problem, level: Level, order: Order | None = None) -> Problem:
    """Return a model that rounds every node as a kernel of this level does, and sums in `order`.

    A matrix product is summed exactly, and rounded once.
    """
    integers, storage, working = integer_nodes(problem.nodes), problem.storage, problem.working

    def change(node: Node) -> Node:
        if node.kind == "contract" and storage and level >= Level.OPERANDS:
            node = node.but(args=tuple(map(rounded_to(storage), node.args)))
        if node.kind in ("reduce", "contract") and not is_matrix_product(node):
            is_quick = node.length <= (_LONGEST_SERIAL if order == SERIAL else LONGEST_WHOLE_ROW)
            node = node.using(order=order if is_quick else None, accumulator=working)
        return node if problem.rows else node.using(format=working)

    root = rewrites.each(problem.root, lambda node: node.rounds and node not in integers, change)
    return problem.but(root=rewrites.as_declared(root) if level is Level.DECLARED else root)


def _where_to_plant(whole: Problem) -> tuple[Problem, Box]:
    """Return the problem and a box of it, or else the start of one huge row, as a row itself."""
    rows = whole.rows
    room = _PLANTED_IN_ROWS if rows and rows.shape == whole.shape else 8 * _PLANTED_IN_ROWS
    box = portion(whole, room if rows else _PLANTED_OUTPUTS)
    if not rows or boxes.volume(box) <= _LARGEST_KEPT:
        return whole, box
    box = boxes.around(whole.shape, [span[0] for span in box], LONGEST_WHOLE_ROW)

    def cropped(stored: Node) -> Node:
        for axis, part in enumerate(boxes.slices(box)):
            stored = stored if stored.shape[axis] == 1 else build.sliced(stored, axis, part)
        return stored

    start = Rows(boxes.lengths(box), rows.axes)
    return whole.but(root=resized(whole.root, start, cropped), rows=start), boxes.whole(start.shape)


class _Part(NamedTuple):
    """Some outputs, each with the lowest and highest that a correct kernel may store."""

    truth: np.ndarray  # the reference, rounded to the output's type
    low: np.ndarray
    high: np.ndarray

    @property
    def allowed(self) -> np.ndarray:
        reach = np.fmax(self.high - self.truth, self.truth - self.low)
        return np.asarray(np.where(np.isfinite(self.truth), reach, 0), float)


def _part(problem: Problem, judged: Judged) -> _Part:
    reference, bound, store = judged.reference, judged.bound, problem.store
    if bound is None:  # a scaled cast may also round its product to the working precision
        is_scaled = problem.last.op == "mul"
        bound = abs(reference) * problem.working.unit_roundoff * is_scaled
    bound = np.where(np.isfinite(reference), bound, 0)
    if judged.unjudged is not None:
        bound = np.where(judged.unjudged, 0, bound)
    return _Part(*(store.round(np.asarray(reference + side * bound)) for side in (0, -1, 1)))


def _added(tiles: Iterable[tuple[RuleTally, ...]], count: int) -> list[RuleTally]:
    return [RuleTally.of(column) for column in zip([RuleTally()] * count, *tiles, strict=True)]


def _round_up(value: float) -> float:
    """Return it rounded up to two digits."""
    return float(Context(2, ROUND_UP).create_decimal(str(value))) if value < 1e300 else value


def _assertion(rtol: float, atol: float, fmt: Format, is_torch: bool) -> str:
    limits = pair_rule(rtol, atol).words
    if not is_torch:
        return f"np.testing.assert_allclose(actual, expected, {limits})"
    # PyTorch takes no tolerance for one-byte floats.
    cast = ".float()" if fmt.dtype.itemsize == 1 and not fmt.is_integer else ""
    return f"torch.testing.assert_close(actual{cast}, expected{cast}, {limits}, equal_nan=True)"


class Auditor:
    """Plants each everyday fault once, so that any number of tolerances can then be tried."""

    @np.errstate(all="ignore")
    def __init__(self, case: Case, output: str = SINGLE) -> None:
        """Of several outputs, it is about the one named."""
        self._case, self._output, given = case, output, case._problems[output]
        self._takes_any_tie = any(node.name == ACTUAL for node in given.nodes)
        whole = following_orders(case._problems, case._program)[output]
        whole = whole.but(root=case._bound(output).root) if self._takes_any_tie else whole
        # The test itself sees every bit, so lost digits must not loosen what it is told to use.
        whole = whole.but(printed={}, level=whole.levels[-1]).on_host
        # A variance costs too much to work out for each question.
        tiles = [] if whole.is_bounded else list(over_verdicts(whole, lambda *tile: tile))
        if any(np.isnan(judged.reference).any() for _, judged in tiles):  # it may be an empty row
            whole, tiles = compare_at(whole, whole.shape, whole.level)._problem, []
        self._whole, self._tiles = whole, tiles
        printed = {name: one for name, one in given.printed.items() if name != ACTUAL}
        self._blurred = whole.but(printed=printed) if printed else None
        expected = case._expected.get(output)
        self._expected = None if expected is None else _laid_as(expected, whole)
        self._printed_expected = lost = getattr(expected, "uncertainty", None)
        self._printed_outputs = [one for one in (given.printed.get(ACTUAL), lost) if one]
        # Kernels are modelled on a box of a problem, whose truth is worked out once.
        self._modelled, self._box = problem, box = _where_to_plant(whole)
        budget = problem.budget()
        estimate = budget.estimate(Evaluator(problem.inputs, budget)(problem.root, box))
        self._judge = partial(judge, problem, estimate)
        judged = self._judge(np.zeros(boxes.lengths(box)))
        self._some = some = _part(problem, judged)
        self._is_judged = ... if judged.unjudged is None else ~judged.unjudged
        self._target = self._faced(box, some) if problem is whole else some.truth
        self.is_sampled = boxes.volume(box) < whole.root.size
        self.scope = "a sample of these rows" if self.is_sampled else "these inputs"

    def _over(self, visit: Callable[[Box, Judged], Any]) -> Iterable[Any]:
        return starmap(visit, self._tiles) if self._tiles else over_verdicts(self._whole, visit)

    def _expected_on(self, box: Box, part: _Part) -> np.ndarray:
        return part.truth if self._expected is None else read(self._expected, box, {})

    def _faced(self, box: Box, part: _Part) -> np.ndarray:
        """Return what a model is compared with: the expected values, unless digits were lost."""
        is_printed = self._blurred or self._printed_expected
        return part.truth if is_printed else self._expected_on(box, part)

    # Models of correct and faulty kernels.

    def _output_of(self, model: Problem) -> np.ndarray:
        value = Evaluator(model.inputs, model.emulation())(model.root, self._box).value
        values = np.broadcast_to(np.asarray(value, model.carrier), boxes.lengths(self._box))
        return np.asarray(model.store.round(values))

    @cached_property
    @np.errstate(all="ignore")
    def planted(self) -> dict[str, np.ndarray]:
        """The output under each everyday fault that takes it outside the budget, by its name."""
        typical = (one for fault in FAULTS.values() for one in fault.typical(self._modelled))
        outputs = ((one.detail, self._output_of(one.applied_to(self._modelled))) for one in typical)
        return {name: output for name, output in outputs if self._judge(output).outside.any()}

    @cached_property
    @np.errstate(all="ignore")
    def _correct(self) -> list[np.ndarray]:
        """An output for each level of the budget, and in rows for each usual order of adding."""
        problem = self._modelled
        orders = (None, TREE, Order(32), SERIAL) if problem.rows else (None,)
        models = (correct_kernel(problem, level, o) for level in problem.levels for o in orders)
        outputs = map(self._output_of, {model.root.key: model for model in models}.values())
        return [output for output in outputs if not self._judge(output).outside.any()]

    def _passes(self, rule: Rule, output: np.ndarray, target: np.ndarray) -> bool:
        """Return whether it passes wherever there is a right answer."""
        return rule.passes(output[self._is_judged], np.asarray(target)[self._is_judged])

    def passing(self, rule: Rule, target: np.ndarray | None = None) -> tuple[str, ...]:
        """Return the planted faults that `rule` lets through, quickly whatever the case's size."""
        target = self._target if target is None else target
        return tuple(name for name, out in self.planted.items() if self._passes(rule, out, target))

    def passes_when_healthy(self, rule: Rule) -> bool:
        return all(self._passes(rule, output, self._target) for output in self._correct)

    # The audit, which takes passes over the whole output.

    @np.errstate(all="ignore")
    def audit(self, tolerance: _Pair | str | None) -> Audit:
        pair, has_gaps = self._suggested()
        missed = self.passing(pair_rule(*pair), self._some.truth) if pair else ()
        line = pair and _assertion(*pair, self._whole.store.format, tolerance == "torch")
        advice = tuple(self._advice(pair, has_gaps, missed))
        if tolerance is None:
            return Audit(None, None, None, (), pair, line, missed, advice)
        rule = rule_for(tolerance, self._case, self._output)
        (tally, too_tight), through = self._on_whole(rule), self.passing(rule)
        passes, outcome = self._outcome(rule, tally)
        summary = (outcome, *self._review(rule, too_tight, through), *advice)
        return Audit(rule.words, passes, too_tight, through, pair, line, missed, summary)

    def _suggested(self) -> tuple[_Pair | None, bool]:
        """Return the pair that best hugs the elements' budgets, and whether any has none."""
        if self._takes_any_tie:
            return None, False
        whole, allowed = self._whole, self._some.allowed.ravel()
        truth = np.asarray(self._some.truth, float).ravel()
        size, fmt = abs(np.nan_to_num(truth, posinf=0, neginf=0)), whole.store.format
        relative = (allowed[size > 0] / size[size > 0])[np.isfinite(allowed[size > 0])]
        # Even the least budget can reach the next number, and an ULP is at most epsilon.
        is_exact = not whole.computes or (whole.stands_alone and not allowed.any())
        least = 0.0 if is_exact or fmt.is_integer else fmt.epsilon
        candidates = [least]
        if relative.size:
            candidates += np.quantile(relative, [0.1, 0.5, 0.9, 0.99, 1], method="higher").tolist()

        def looseness(rtol: float) -> float:
            atol = max(0.0, (allowed - rtol * size).max(initial=0))
            return float(np.log(atol + rtol * size + 1e-300).sum())

        rtol = _round_up(min((rtol for rtol in candidates if rtol >= least), key=looseness))

        def shortfall(_: Box, judged: Judged) -> tuple[float, bool]:
            part = _part(whole, judged)
            most = np.fmax(part.allowed - rtol * abs(part.truth), 0).max(initial=0)
            return float(most), bool(np.any(judged.unjudged))

        tiles = list(self._over(shortfall))
        atol = _round_up(max((most for most, _ in tiles), default=0.0))
        pair = (rtol, atol) if math.isfinite(rtol + atol) else None
        return pair, any(has_gaps for _, has_gaps in tiles)

    def _on_whole(self, rule: Rule) -> tuple[RuleTally, bool]:
        """Return how the output does, and whether the edge of the budget would fail."""

        def visit(box: Box, judged: Judged) -> tuple[RuleTally, ...]:
            part = _part(self._whole, judged)
            ends = (rule.tally(end, self._faced(box, part)) for end in part[1:])
            return rule.tally(judged.actual, self._expected_on(box, part)), *ends

        tallies, given = _added(self._over(visit), 3), self._case._problems[self._output]
        if self._takes_any_tie and not summarise_problem(given).outside:
            tallies[1] = tallies[0]  # the output is itself one that a correct kernel gives
        return tallies[0], not all(map(rule.accepts, tallies[1:]))

    def _at_best_and_worst(self, rule: Rule) -> list[RuleTally]:
        """Return how the values behind the printed digits may have done."""
        whole = self._blurred or self._whole

        def visit(box: Box, judged: Judged) -> tuple[RuleTally, ...]:
            part, actual = _part(whole, judged), judged.actual
            target = self._expected_on(box, part).astype(actual.dtype)
            size = np.fmax(abs(actual), abs(target))
            doubt = sum(printed.around(size) for printed in self._printed_outputs)
            doubt += part.allowed if self._expected is None and self._blurred else 0
            error = actual - target
            reaches = np.maximum(abs(error) - doubt, 0), abs(error) + doubt
            moved = (target + np.copysign(reach, error) for reach in reaches)
            return tuple(rule.tally(np.where(np.isfinite(error), m, actual), target) for m in moved)

        return _added(over_verdicts(whole, visit), 2)

    def _outcome(self, rule: Rule, tally: RuleTally) -> tuple[bool | None, str]:
        target = "the reference" if self._expected is None else "the expected values"
        is_printed = self._printed_outputs or self._blurred
        best, worst = self._at_best_and_worst(rule) if is_printed else (tally, tally)
        if (passes := rule.accepts(best)) and not rule.accepts(worst):
            return None, (
                f"The printed digits cannot tell whether the output passes {rule.words} against "
                f"{target}. Save the tensors with np.save or torch.save."
            )
        count = f"{'no fewer than ' if best.failures < worst.failures else ''}{best.failures:,}"
        where = f" at {count} of {best.size:,} elements" if best.failures else ""
        outcome = "passes" if passes else "fails"
        return passes, f"Against {target}, the output {outcome} {rule.words}{where}."

    def _review(self, rule: Rule, too_tight: bool, through: tuple[str, ...]) -> Iterator[str]:
        if not self.passes_when_healthy(rule):
            if not rule.nan_passes and np.isnan(self._some.truth).any():
                yield "It is too tight: it fails NaN even where NaN is right."
            else:
                yield "It is too tight: it fails a correct kernel's model."
        elif too_tight:
            yield "Our models of correct kernels pass it, but the budget allows one that does not."
        if through:
            yield f"On {self.scope} it lets through {listing(through, most=12)}."
        elif self.planted:
            yield f"On {self.scope} it catches all {len(self.planted)} faults that we planted."

    def _advice(self, pair: _Pair | None, has_gaps: bool, missed: Sequence[str]) -> Iterator[str]:
        if pair is None:
            yield "No (rtol, atol) covers every right answer here. Use nt.assert_accurate."
            return
        words = pair_rule(*pair).words
        yield f"The budget suggests {words}, against a float64 reference cast to the output's type."
        if has_gaps:
            yield "First mask out the elements with no right answer, which no tolerance covers."
        if missed:
            yield (
                f"Even that lets through {listing(missed, most=12)}, on {self.scope}: one (rtol, "
                "atol) that covers the budget cannot separate correct from faulty there. "
                "nt.assert_accurate can."
            )
