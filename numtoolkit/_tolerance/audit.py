"""Audit a test's tolerance against what correct and faulty kernels do on its inputs."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.parameters import checked_tolerance
from numtoolkit._engine.host.passes import collect, over_verdicts
from numtoolkit._engine.main_pass import summarise_problem
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.sources import Box, read
from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.formats import Format
from numtoolkit._graph.program import SINGLE
from numtoolkit._results.investigation import Audit
from numtoolkit._tolerance.formula_models import EXPECTED, FormulaModels
from numtoolkit._tolerance.program_models import ProgramModels
from numtoolkit._tolerance.rules import Rule, Tally, pair_rule, rule_for
from numtoolkit._wording import listing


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
        is_scaled = problem.formula.op == "mul"
        bound = abs(reference) * problem.working.unit_roundoff * is_scaled
    bound = np.where(np.isfinite(reference), bound, 0)
    if judged.unjudged is not None:
        bound = np.where(judged.unjudged, 0, bound)
    return _Part(*(store.round(np.asarray(reference + side * bound)) for side in (0, -1, 1)))


def _is_unjudged(judged: Judged) -> np.ndarray:
    return np.asarray(judged.unjudged is not None and judged.unjudged)


def _added(parts: Iterable[tuple[Tally, ...]], count: int) -> list[Tally]:
    tallies = [Tally()] * count
    for part in parts:
        tallies = [so_far.plus(one) for so_far, one in zip(tallies, part, strict=True)]
    return tallies


def _round_up(value: float) -> float:
    """To two digits."""
    if not 0 < value < 1e300:
        return value
    digits, exponent = f"{value:.1e}".split("e")
    nearest = float(f"{digits}e{exponent}")
    return nearest if nearest >= value else float(f"{float(digits) + 0.1:.1f}e{exponent}")


def _assertion(rtol: float, atol: float, fmt: Format, is_torch: bool) -> str:
    limits = f"rtol={rtol:g}, atol={atol:g}"
    if not is_torch:
        return f"np.testing.assert_allclose(actual, expected, {limits})"
    # PyTorch takes no tolerance for one-byte floats.
    cast = ".float()" * (fmt.dtype.itemsize == 1 and not fmt.is_integer)
    return f"torch.testing.assert_close(actual{cast}, expected{cast}, {limits}, equal_nan=True)"


class Auditor:
    """Plants each everyday fault once, so that any number of tolerances can then be tried."""

    def __init__(self, case: Case, output: str = SINGLE) -> None:
        """Of several outputs, it is about the one named."""
        self._case, self._output = case, output
        models = (FormulaModels if case._plans else ProgramModels)(case, output)
        self._models = models
        self._whole, self._some = models.whole, models.some
        printed = getattr(models.expected, "uncertainty", None)
        self._printed_outputs = [one for one in (models.printed_actual, printed) if one]
        # Our models of kernels can be held to the expected values only if all is exact.
        self._models_face_expected = models.expected is not None and not (models.blurred or printed)

    @functools.cached_property
    def _truth(self) -> np.ndarray:
        store = self._some.store
        return collect(self._some, lambda judged: store.round(judged.reference), np.longdouble)

    @functools.cached_property
    def _target(self) -> np.ndarray:
        if self._models_face_expected:
            return np.asarray(self._some.inputs[EXPECTED])
        return self._truth.astype(self._some.carrier)

    @functools.cached_property
    def _planted(self) -> dict[str, np.ndarray]:
        """The output under each everyday fault that takes it outside the budget."""
        return {name: output for name, output in self._models.faulty() if self._is_outside(output)}

    @functools.cached_property
    def _healthy(self) -> list[np.ndarray]:
        return [output for output in self._models.correct() if not self._is_outside(output)]

    def _is_outside(self, output: np.ndarray) -> bool:
        return bool(summarise_problem(self._some.but(actual=output)).outside)

    @functools.cached_property
    def _unjudged(self) -> np.ndarray:
        return collect(self._some, _is_unjudged, bool)

    def _passes(self, rule: Rule, output: np.ndarray, target: np.ndarray) -> bool:
        """Where there is no right answer, a model's choice counts neither for nor against it."""
        if self._unjudged.any():
            output, target = (side[~self._unjudged] for side in np.broadcast_arrays(output, target))
        return rule.passes(output, target)

    @property
    def is_sampled(self) -> bool:
        return self._some is not self._whole

    @property
    def scope(self) -> str:
        """What the faults are planted in."""
        return "a sample of these rows" if self.is_sampled else "these inputs"

    @property
    def planted(self) -> int:
        return len(self._planted)

    @functools.cached_property
    def _suggested(self) -> tuple[tuple[float, float] | None, bool]:
        """The pair that hugs every element's budget most closely, and whether some have none."""
        if self._models.takes_any_tie:
            return None, False
        some = self._some
        allowed = collect(some, lambda judged: _part(some, judged).allowed, float).ravel()
        size = np.abs(np.nan_to_num(self._truth.astype(float).ravel(), posinf=0, neginf=0))
        relative = (allowed[size > 0] / size[size > 0])[np.isfinite(allowed[size > 0])]
        # Even the least budget can reach the next number, and a step is at most epsilon.
        fmt, models = some.store.format, self._models
        is_exact = not models.computes or (models.is_one_step and not allowed.any())
        least = 0.0 if is_exact or fmt.is_integer else fmt.epsilon
        candidates = [least]
        if relative.size:
            candidates += np.quantile(relative, [0.1, 0.5, 0.9, 0.99, 1], method="higher").tolist()

        def looseness(rtol: float) -> float:
            atol = max(0.0, (allowed - rtol * size).max(initial=0))
            return float(np.log(atol + rtol * size + 1e-300).sum())

        rtol = _round_up(min((rtol for rtol in candidates if rtol >= least), key=looseness))

        def shortfall(_: Box, judged: Judged) -> tuple[float, bool]:
            part = _part(self._whole, judged)
            most = np.fmax(part.allowed - rtol * abs(part.truth), 0).max(initial=0)
            return float(most), bool(_is_unjudged(judged).any())

        tiles = list(over_verdicts(self._whole, shortfall))
        atol = _round_up(max((most for most, _ in tiles), default=0.0))
        pair = (rtol, atol) if math.isfinite(rtol + atol) else None
        return pair, any(has_unjudged for _, has_unjudged in tiles)

    def _on_whole(self, rule: Rule) -> tuple[Tally, bool]:
        """How the output does, and whether the edge of the budget would fail."""
        whole = self._whole

        def visit(box: Box, judged: Judged) -> tuple[Tally, ...]:
            part, given = _part(whole, judged), whole.inputs.get(EXPECTED)
            target = part.truth if given is None else read(given, box)
            faced = target if self._models_face_expected else part.truth
            return rule.tally(judged.actual, target), *(rule.tally(end, faced) for end in part[1:])

        tallies = _added(over_verdicts(whole, visit), 3)
        if (
            self._models.takes_any_tie
            and not summarise_problem(self._case._plans[self._output].problem).outside
        ):
            tallies[1] = tallies[0]  # the output is itself one that a correct kernel gives
        return tallies[0], not all(map(rule.accepts, tallies[1:]))

    def _at_best_and_worst(self, rule: Rule) -> list[Tally]:
        """How the values behind the printed digits may have done."""
        whole = self._models.blurred or self._whole

        def visit(box: Box, judged: Judged) -> tuple[Tally, ...]:
            part, given, actual = _part(whole, judged), whole.inputs.get(EXPECTED), judged.actual
            target = part.truth if given is None else read(given, box).astype(actual.dtype)
            size = np.fmax(abs(actual), abs(target))
            doubt = sum(printed.around(size) for printed in self._printed_outputs)
            doubt += part.allowed if given is None and self._models.blurred else 0
            error = actual - target
            reaches = np.maximum(abs(error) - doubt, 0), abs(error) + doubt
            moved = (target + np.copysign(reach, error) for reach in reaches)
            return tuple(rule.tally(np.where(np.isfinite(error), m, actual), target) for m in moved)

        return _added(over_verdicts(whole, visit), 2)

    def passing(self, rule: Rule, target: np.ndarray | None = None) -> tuple[str, ...]:
        """The planted faults that `rule` lets through. Quick, whatever the case's size."""
        target = self._target if target is None else target
        return tuple(name for name, out in self._planted.items() if self._passes(rule, out, target))

    def passes_when_healthy(self, rule: Rule) -> bool:
        return all(self._passes(rule, output, self._target) for output in self._healthy)

    def audit(self, tolerance: tuple[float, float] | str | None) -> Audit:
        with np.errstate(all="ignore"):
            return self._audit(checked_tolerance(tolerance))

    def _audit(self, tolerance: tuple[float, float] | str | None) -> Audit:
        suggested, line = self._suggested[0], None
        missed = self.passing(pair_rule(*suggested), self._truth) if suggested else ()
        if suggested:
            line = _assertion(*suggested, self._whole.store.format, tolerance == "torch")
        advice = tuple(self._advice(suggested, missed))
        if tolerance is None:
            return Audit(None, None, None, (), suggested, line, missed, advice)
        rule = rule_for(tolerance, self._case, self._output)
        (tally, too_tight), through = self._on_whole(rule), self.passing(rule)
        passes, outcome = self._outcome(rule, tally)
        summary = (outcome, *self._review(rule, too_tight, through), *advice)
        return Audit(rule.words, passes, too_tight, through, suggested, line, missed, summary)

    def _outcome(self, rule: Rule, tally: Tally) -> tuple[bool | None, str]:
        target = "the reference" if self._models.expected is None else "the expected values"
        is_printed = self._printed_outputs or self._models.blurred
        best, worst = self._at_best_and_worst(rule) if is_printed else (tally, tally)
        if (passes := rule.accepts(best)) and not rule.accepts(worst):
            return None, (
                f"The printed digits cannot tell whether the output passes {rule.words} against "
                f"{target}. Save the tensors with np.save or torch.save."
            )
        count = f"{'no fewer than ' * (best.failures < worst.failures)}{best.failures:,}"
        where = f" at {count} of {best.size:,} elements" if best.failures else ""
        outcome = "passes" if passes else "fails"
        return passes, f"Against {target}, the output {outcome} {rule.words}{where}."

    def _review(self, rule: Rule, too_tight: bool, through: tuple[str, ...]) -> Iterator[str]:
        if not self.passes_when_healthy(rule):
            fails_nan = not rule.nan_passes and np.isnan(self._truth).any()
            why = (
                "fails NaN even where NaN is right"
                if fails_nan
                else "fails a correct kernel's model"
            )
            yield f"It is too tight: it {why}."
        elif too_tight:
            yield "Our models of correct kernels pass it, but the budget allows one that does not."
        if through:
            yield f"On {self.scope} it lets through {listing(through, most=12)}."
        elif self._planted:
            yield f"On {self.scope} it catches all {len(self._planted)} faults that we planted."

    def _advice(self, pair: tuple[float, float] | None, missed: tuple[str, ...]) -> Iterator[str]:
        if pair is None:
            yield "No (rtol, atol) covers every right answer here. Use nt.assert_accurate."
            return
        words = f"rtol={pair[0]:g}, atol={pair[1]:g}"
        yield f"The budget suggests {words}, against a float64 reference cast to the output's type."
        if self._suggested[1]:
            yield "First mask out the elements with no right answer, which no tolerance covers."
        if missed:
            yield (
                f"Even that lets through {listing(missed, most=12)}, on {self.scope}: one (rtol, "
                "atol) that covers the budget cannot separate correct from faulty there. "
                "nt.assert_accurate can."
            )
