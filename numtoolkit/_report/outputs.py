"""The tables of a case's outputs, and of the levels of one's budget."""

from collections.abc import Mapping

from numtoolkit._graph.program import INDICES
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.plausibility import admits_zeros
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import Comparison
from numtoolkit._wording import share

_MOST_LISTED = 16


def name_of(check: Check) -> str:
    """Of the output that the check is about."""
    noun = "gradient of" if check.case._is_backward else "output"
    return "indices" if check._output == INDICES else f"{noun} {check._output}".strip()


def by_gravity(check: Check) -> list[Check]:
    """One for each output: the check's own, then those that fail, then the rest."""
    outputs = check._outputs
    names = sorted(outputs, key=lambda name: (name != check._output, not outputs[name].outside))
    return [check._about(name) for name in names]


def outcome_of(check: Check) -> str:
    own = check._own
    if own.outside or (own.unit and own.unit.cause) or check._output in check._wrong_types:
        return "failed"
    return "inconclusive" if own.inconclusive else "passed"


def outputs_table(check: Check) -> list[list[str]]:
    """A header and a row for each; nothing where there is only one."""
    if len(check._outputs) < 2:
        return []
    rows = [
        [
            name_of(one),
            outcome_of(one),
            f"{one.comparison._summary.outside:,} of {one.comparison.size:,}",
            share(one.comparison.correctly_rounded) if one.comparison.size else "",
        ]
        for one in by_gravity(check)
    ]
    if rest := rows[_MOST_LISTED:]:
        failed = sum(row[1] == "failed" for row in rest)
        rows[_MOST_LISTED:] = [[f"{len(rest):,} more", f"{failed:,} failed", "", ""]]
    return [["output", "check", "outside the budget", "correctly rounded"], *rows]


def level_text(check: Check, level: Level) -> str:
    """What a kernel rounds at this level."""
    if level is Level.WORKING:
        return f"nothing below {check.comparison._problem.working}"
    problem = check.case._problem
    return {
        Level.OPERANDS: f"also the operands of products, to {problem.storage}",
        Level.SCALED_OPERANDS: f"also a scaled operand, to {problem.storage}",
        Level.DECLARED: "also what the function holds in a narrow type",
    }[level]


def levels_table(check: Check, levels: Mapping[Level, Comparison]) -> list[list[str]]:
    def remark(level: Level, errors: Comparison) -> str:
        is_lax = level is not Level.WORKING and errors.size > 0 and admits_zeros(errors)
        remarks = ["judged here"] * (level is check._own.level)
        return "; ".join(remarks + ["zeros would pass"] * is_lax)

    rows = [
        [level_text(check, n), f"{errors._summary.outside:,} of {errors.size:,}", remark(n, errors)]
        for n, errors in levels.items()
    ]
    return [["if a kernel may round", "outside the budget", ""], *rows]


def levels_summary(check: Check, levels: Mapping[Level, Comparison]) -> str:
    own, is_met = (
        check._own,
        any(not e._summary.outside for e in levels.values()),
    )
    if len(levels) == 1:
        return "This output has one level: nothing on the way to it may be rounded any further."
    if not own.outside:
        return "A correct kernel may work at any of these levels."
    if is_met:
        return (
            "A wider level would pass it, but many of its rows meet a tighter one, and a kernel "
            "has one precision throughout."
        )
    return "No rounding that a correct kernel may do accounts for these errors."
