"""Hold a case's output to its error budget."""

from dataclasses import replace

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.destination import Destination
from numtoolkit._case.plan import Plan
from numtoolkit._engine.main_pass import bias_if_usual, has_unbounded, summarise_problem
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.summary import Summary
from numtoolkit._floats.formats import FLOAT32
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._graph.program import INDICES
from numtoolkit._interpreters.budget import Outlook
from numtoolkit._interpreters.schedules import HEALTHY_RUN
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.compare import measure
from numtoolkit._measure.output_type import wrong_types
from numtoolkit._measure.outputs import check_outputs
from numtoolkit._measure.plausibility import FEW_TELLING
from numtoolkit._measure.products import Products
from numtoolkit._results.check import Check, OutputCheck
from numtoolkit._results.unit_match import UnitMatch

_MARGIN = 2  # over the largest error in a sample


def check_case(case: Case) -> Check:
    """The case must have an `actual`."""
    products = Products.of(case._plan.problem) if case._plans else None
    if products is None or not products.may_be_narrow:
        return check_budget(case)
    match = products.replay()
    check = _check_float8(case, products, match)
    if (
        check.outside
        and match is not None
        and match.is_healthy
        and match.is_exact
        and products.gives_the_worst(match.schedule, check.comparison._summary)
    ):
        check = check_as_replayed(case, products, match)
    return replace(check, _outputs={check._output: replace(check._own, unit=match)})


def _check_float8(case: Case, products: Products, match: UnitMatch | None) -> Check:
    """A narrow unit's budget is far wider than float32's, so an output must show that it is one."""
    narrow = _on_units(case, HEALTHY_RUN)
    if match is not None:
        is_replayed = match.fits and match.is_telling and match.schedule.unit.is_narrow
        if is_replayed or match.errors == "alike":
            return check_budget(narrow)
    strict = check_budget(case)
    if not strict.outside or (match is not None and match.errors == "smaller"):
        return strict
    lenient = check_budget(narrow)
    if lenient.outside or match is None:
        return lenient
    # The output fails. Its fault is best sought with just enough room for a narrow unit's errors.
    snug = check_budget(
        _on_units(case, HEALTHY_RUN, share=min(_MARGIN * products.narrow_share(), 1))
    )
    return snug if snug.outside else strict


def check_as_replayed(case: Case, products: Products, match: UnitMatch) -> Check:
    """Against the budget of the unit that gives the output, and if that unit also gives the
    elements outside it, against the worst that the unit could do.
    """
    run = match.run if match.schedule.unit.is_narrow else 0
    check = check_budget(_on_units(case, run))
    if check.outside and products.gives_the_worst(match.schedule, check.comparison._summary):
        return check_budget(_on_units(case, run, "worst"))
    return check


def _on_units(case: Case, narrow_run: int, outlook: Outlook = "likely", share: float = 1.0) -> Case:
    """The same case, with a budget for products that stay so long in a narrow unit."""

    def marked(formula: FormulaNode) -> FormulaNode:
        marks = {"narrow_run": narrow_run, "narrow_share": share}
        return formula.rewrite(lambda _, n: n.but(**marks) if n.op == "dot" else n)

    def changed(plan: Plan) -> Plan:
        return replace(
            plan,
            problem=plan.problem.but(formula=marked(plan.problem.formula), outlook=outlook),
            forms={form: marked(formula) for form, formula in plan.forms.items()},
            strict=marked(plan.strict),
        )

    return case._with_plans({name: changed(plan) for name, plan in case._plans.items()})


def check_budget(case: Case) -> Check:
    """A formula's budget is a bound, and that of a program's nodes comes from variances."""
    outputs = {name: _check_formula(plan) for name, plan in case._plans.items()}
    outputs = outputs or check_outputs(case._problem)
    values = {name: one for name, one in outputs.items() if name != INDICES}
    mistyped = wrong_types(case)

    def gravity(name: str) -> tuple[bool, float, bool, int]:
        one = values[name]
        return (
            name in mistyped,
            one.outside / max(one.comparison.size, 1),
            one.inconclusive,
            one.level,
        )

    worst, outside = max(values, key=gravity), sum(one.outside for one in values.values())
    return Check(
        case,
        outputs[worst].comparison,
        outside,
        sum(one.outside for one in outputs.values()) - outside,
        _stray_writes(case),
        inconclusive=not (outside or mistyped) and outputs[worst].inconclusive,
        _outputs=outputs,
        _output=worst,
        _wrong_types=mistyped,
    )


def _check_formula(plan: Plan) -> OutputCheck:
    errors = measure(plan.problem, plan.shape)
    is_empty = not errors._summary.outside and _proves_nothing(plan.problem, errors._summary)
    return OutputCheck(Level.WORKING, errors, is_empty)


def _stray_writes(case: Case) -> int:
    return 0 if case.destination is None else len(stray_addresses(case.destination))


def _proves_nothing(problem: Problem, summary: Summary) -> bool:
    """Whether an output that is inside its budget could as well have been zeros."""
    if summary.size == summary.unjudged:
        return bool(summary.size and problem.store.format.has_nan)
    if has_unbounded(problem, summary) and bias_if_usual(problem, by_row=False) is None:
        return True  # the screen holds such elements to a bound that is finite
    if problem.working.precision >= FLOAT32.precision:
        return False
    zero = np.zeros((), problem.store.format.dtype)
    zeros = summarise_problem(problem.but(actual=np.broadcast_to(zero, problem.output_shape)))
    if zeros.outside > FEW_TELLING * (zeros.size - zeros.correctly_rounded):
        return False
    return bool(summarise_problem(problem.but(working=FLOAT32)).outside)


def stray_addresses(destination: Destination) -> np.ndarray:
    """The flat indices of the buffer whose bits changed outside the view."""
    bits = f"u{destination.after.itemsize}"
    changed = (destination.before.view(bits) != destination.after.view(bits)).reshape(-1)
    destination._view(changed)[...] = False
    return np.flatnonzero(changed)
