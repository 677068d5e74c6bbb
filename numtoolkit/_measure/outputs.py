"""Hold each output of a function to the tightest level of its budget that it meets."""

from dataclasses import replace

import numpy as np

from numtoolkit._arithmetic.variance import Level, Spread
from numtoolkit._engine.host.passes import collect, summarise_on_host
from numtoolkit._engine.main_pass import summarise_problem
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.programs.boxes import Box, around
from numtoolkit._engine.programs.choices import following_orders, with_empty_rows_as_zeros
from numtoolkit._engine.programs.problem import ProgramProblem, work_of
from numtoolkit._engine.tensors import native
from numtoolkit._floats.formats import FLOAT32
from numtoolkit._measure.compare import measure
from numtoolkit._measure.program_products import replayed_product
from numtoolkit._program.stages import Stage
from numtoolkit._results.check import OutputCheck
from numtoolkit._results.comparison import Comparison

_SAMPLE = 1 << 12  # elements, on which a large output's level is picked
_FEW_TELLING = 0.1  # the share of non-zero elements at which a useless budget still rejects zero
_RUINED = 0.25  # a row's error, relative to its size
_MANY_ROWS = 0.25  # the share of rows that shows at which level a kernel works


def check_outputs(problem: ProgramProblem) -> dict[str, OutputCheck]:
    problem = following_orders(problem if problem.is_on_gpu else problem.on_host)
    found: dict[str, OutputCheck] = {}

    def work(output: str) -> int:
        return (
            work_of(stage := problem.stage_of(output), _sample(stage))
            if problem.actual[output].size
            else 0
        )

    for output in sorted(problem.actual, key=work):
        # A kernel has one precision throughout, so what one output needed is not tried again.
        least = max((one.level for one in found.values() if not one.outside), default=Level.WORKING)
        found[output] = check_output(problem, output, least)
    return {output: found[output] for output in problem.actual}


def check_output(problem: ProgramProblem, output: str, least: Level = Level.WORKING) -> OutputCheck:
    # No budget tells a float8 sum that is promoted in time from one that never is.
    unit = replayed_product(problem, output, any_type=False)
    held = problem.but(float8_loss=0.0) if unit and unit.cause else problem
    return replace(_at_tightest_level(held, output, least), unit=unit)


def _at_tightest_level(problem: ProgramProblem, output: str, least: Level) -> OutputCheck:
    stage = problem.stage_of(output)
    levels = problem.levels(stage)
    open_levels = levels[sum(level <= least for level in levels) - 1 :]
    for level in open_levels[_first_likely(problem, output, stage, open_levels) :]:
        errors = compare_at(problem, output, stage, level)
        if not errors._summary.outside:
            break
    else:
        return OutputCheck(level, errors)
    if level is not Level.WORKING and (ruined := _ruined_rows(errors)).any():
        # A kernel has one precision throughout, so it cannot plead this level for a few rows.
        for lower in levels[: levels.index(level)]:
            tighter = compare_at(problem, output, stage, lower)
            if (
                _share_of_rows_inside(tighter) >= _MANY_ROWS
                and _rows_outside(tighter)[ruined].any()
            ):
                return OutputCheck(lower, tighter)
    is_tight = level is Level.WORKING and problem.working.precision >= FLOAT32.precision
    is_unjudged = bool(errors.size) and errors.size == errors.unjudged
    is_empty = is_unjudged or (not is_tight and zeros_would_pass(errors._problem))
    return OutputCheck(level, errors, is_empty and not _meets_float32(problem, output, errors))


def _sample(stage: Stage) -> Box:
    return around(stage.shape, [length // 2 for length in stage.shape], _SAMPLE)


def _first_likely(problem: ProgramProblem, output: str, stage: Stage, levels: list[Level]) -> int:
    """A level that a sample fails is not worth a whole pass."""
    if stage.size <= 4 * _SAMPLE:
        return 0
    box = _sample(stage)
    for place, level in enumerate(levels[:-1]):
        sample = problem.as_formula(output, problem.spread(stage, level, box), box)
        if not summarise_on_host(sample.on_host()).outside:
            return place
    return len(levels) - 1


def compare_at(problem: ProgramProblem, output: str, stage: Stage, level: Level) -> Comparison:
    spread = problem.spread(stage, level)
    errors = measure(problem.as_formula(output, spread), stage.shape)
    if not errors.nan_mismatches or (guarded := with_empty_rows_as_zeros(stage)) is stage:
        return errors
    plain, other = spread.each(np.asarray), problem.spread(guarded, level).each(np.asarray)
    is_guarded = np.isnan(plain.value) & ~np.isnan(native(problem.actual[output]))
    pairs = zip(other[:2], plain[:2], strict=True)
    either = Spread(*(np.where(is_guarded, a, b) for a, b in pairs))
    return measure(problem.as_formula(output, either), stage.shape)


def _meets_float32(problem: ProgramProblem, output: str, errors: Comparison) -> bool:
    if problem.accumulate is None or errors.unjudged:
        return False
    exact = problem.but(accumulate=None)
    return not compare_at(exact, output, exact.stage_of(output), Level.WORKING)._summary.outside


def zeros_would_pass(problem: Problem) -> bool:
    zero = np.zeros((), problem.store.format.dtype)
    zeros = summarise_problem(problem.but(actual=np.broadcast_to(zero, problem.output_shape)))
    return zeros.outside <= _FEW_TELLING * (zeros.size - zeros.correctly_rounded)


def _rows(errors: Comparison, field: str, dtype: type) -> np.ndarray:
    found = collect(errors._problem, lambda judged: getattr(judged, field), dtype)
    return found.reshape(-1, errors.shape[-1] if errors.shape else 1)


def _rows_outside(errors: Comparison) -> np.ndarray:
    return np.asarray(_rows(errors, "outside", bool).any(1))


def _share_of_rows_inside(errors: Comparison) -> float:
    is_telling = _rows(errors, "reference", np.float64).any(1)
    return float(np.mean(~_rows_outside(errors)[is_telling])) if is_telling.any() else 0.0


def _ruined_rows(errors: Comparison) -> np.ndarray:
    typical = errors._summary.reference_norm / max(errors.size, 1) ** 0.5
    if errors.max_absolute_error <= _RUINED * typical:
        return np.zeros(1, bool)
    actual, value = (_rows(errors, field, np.float64) for field in ("actual", "reference"))
    with np.errstate(invalid="ignore"):
        size = np.maximum(np.mean(value**2, 1), typical**2)
        return np.asarray(np.mean((actual - value) ** 2, 1) > _RUINED**2 * size)
