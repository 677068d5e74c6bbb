"""The kernel rounds an input, or a step other than a running sum, to a narrower type."""

import functools
from collections.abc import Iterator

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._floats.arrays import same_value
from numtoolkit._floats.formats import FLOAT32, TF32, Format
from numtoolkit._floats.rounding import round_to, spacing
from numtoolkit._hypotheses import healthy_variants, narrow_operands, precision
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.recovery import lone_wrong_sum, recover
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._program import rewrites
from numtoolkit._program.nodes import Node
from numtoolkit._results.hypothesis import Hypothesis


def _propose(sampled: SampledProblem) -> Iterator[Hypothesis]:
    if not sampled.formula.args:
        return  # a bare conversion through a third type is double rounding
    yield from narrow_operands.inputs(sampled)
    yield from narrow_operands.products(sampled)
    forms = {sampled.formula: ""}
    for form, formula in sampled.forms.items():
        if form.fix is None:
            forms.setdefault(formula, form.description if form.has_more_steps else "")
    for rank, fmt in enumerate(precision.narrow_formats(sampled.problem)):
        worst = [_all_narrow(sampled.problem, form, fmt) for form in sampled.healthy_forms]
        if not sampled.might_err_like(sampled.formula, *worst, margin=6):
            continue  # far worse than this type could do
        best = _search(sampled, forms, fmt, rarity=4 + rank)
        if any(node.held_in is fmt for node in best.formula.nodes):
            yield best
            if sampled.is_reproduced_by(best.formula):
                return
        yield from _by_size(sampled, fmt, worst[0], best.formula)


def _all_narrow(problem: Problem, formula: Node, fmt: Format) -> Node:
    return precision.narrowed(problem, formula, precision.roundable(problem, formula, fmt), fmt)


def _other_forms(sampled: SampledProblem) -> dict[Node, str]:
    """Forms that do no harm on these inputs until one of their steps is narrow."""
    in_base_two = sampled.formula.rewrite(
        lambda _, node: rewrites.in_base_two(node) if node.step == "exp" else node
    )
    harmless = (
        form
        for form in (in_base_two, *sampled.forms.values())
        if form not in sampled.healthy_forms
        and not (abs(sampled.predict(form) - sampled.truth) > 2 * sampled.resolution).any()
    )
    return {form: f"{form}" for form in harmless}


def _long_shots(sampled: SampledProblem) -> Iterator[Hypothesis]:
    if np.isfinite(sampled.actual[sampled.failing]).all() and (forms := _other_forms(sampled)):
        for fmt in precision.stored_formats(sampled.problem):
            best = _search(sampled, forms, fmt, rarity=6)
            if any(node.held_in for node in best.formula.nodes):
                yield best


def _search(
    sampled: SampledProblem, forms: dict[Node, str], fmt: Format, rarity: float
) -> Hypothesis:
    """`forms` has the words for each form that needs any."""
    found = []
    for form, words in forms.items():
        for base in (
            s
            for r in healthy_variants.with_reciprocals(form)
            for s in healthy_variants.fusions(r)[:3]
        ):
            among = precision.roundable(sampled.problem, base, fmt)
            build = functools.cache(
                functools.partial(precision.narrowed, sampled.problem, base, fmt=fmt)
            )
            starts = [among, *([node] for node in among)]
            starts += [[n for n in among if n in cut.nodes] for cut in among if cut.args]
            starts += [among[first:] for first, cut in enumerate(among) if cut.reduces]
            start = min(map(frozenset, starts), key=lambda nodes: sampled.cost(build(nodes)))
            for nodes in dict.fromkeys([start, frozenset(among)]):
                found.append((sampled.cost(build(nodes)), nodes, base, among, build, words))
    found.sort(key=lambda entry: entry[0])
    refined = []
    for _, start, base, among, build, words in found[:6]:
        narrow = precision.refine(sampled, build, start, among)
        detail = precision.rounded_words(narrow, among, base, fmt)
        detail += f", in the form {words}" if words else ""
        refined.append(Hypothesis(detail, build(narrow), rarity + len(narrow) / 4))
        if sampled.is_reproduced_by(build(narrow)):
            break
    return min(refined, key=lambda hypothesis: sampled.cost(hypothesis.formula))


def _by_size(
    sampled: SampledProblem, fmt: Format, everything: Node, best: Node
) -> Iterator[Hypothesis]:
    """For steps that no model has, such as a narrow exp that is not correctly rounded."""
    is_stored = fmt in precision.stored_formats(sampled.problem)
    is_on_grid = (
        same_value(round_to(sampled.actual, fmt), sampled.actual).all() and sampled.actual.any()
    )
    is_nearer = sampled.cost(best) < sampled.cost(sampled.formula) - sampled.actual.size / 2 - 16
    if is_on_grid and fmt.precision < sampled.output.precision:
        sign = f"Every output is a {fmt} number"
    elif is_on_grid and is_stored:
        sign = f"Only their size points to it: the data are {fmt}"
    elif (node := _narrow_for_each_row(sampled, fmt)) is not None:
        sign = f"The values of {node} that the outputs imply are {fmt} numbers"
    # Where each row has just one error, some model comes nearer to a few rows by chance.
    elif is_nearer and lone_wrong_sum(sampled) is None:
        sign = f"A model with {fmt} steps predicts part of each error"
    else:
        return
    if sampled.errs_like(best, everything) and sampled.errs_like(everything, margin=4):
        yield Hypothesis(
            f"some steps are rounded to {fmt}, in a way that no model replays",
            everything,
            rarity=6 if is_stored or is_on_grid else 8,
            fingerprint=f"{sign}, and the errors are as large as such steps make them.",
        )


def _narrow_for_each_row(sampled: SampledProblem, fmt: Format) -> Node | None:
    for node in reversed(sampled.formula.nodes) if sampled.formula.varies else ():
        if node.rounds and not node.varies and any(node.find("input")):
            value, _, noise = recover(sampled, node)
            gap = spacing(value, fmt)
            on_grid = (abs(round_to(value, fmt) - value) <= 4 * noise) & (64 * noise < gap)
            if len(value) >= 4 and on_grid.all():
                return node
    return None


def _typical(problem: Problem) -> Iterator[Hypothesis]:
    is_product = problem.is_contraction and problem.working is FLOAT32
    for fmt in precision.stored_formats(problem)[:1] or precision.narrow_formats(problem)[:1]:
        fmt = TF32 if is_product and not precision.stored_formats(problem) else fmt
        among: list[Node] = precision.roundable(problem, problem.formula, fmt)
        among = [node for node in among if node.step == "input"] if fmt is TF32 else among
        what = "TF32 inputs" if fmt is TF32 else f"every step rounded to {fmt}"
        yield Hypothesis(what, precision.narrowed(problem, problem.formula, among, fmt))


FAULT = Fault(
    "narrow_intermediate",
    "imprecise",
    "Keep every step in {working}, and round once, when storing.",
    _propose,
    _typical,
    _long_shots,
    resembles=("narrow_accumulator",),  # which may round a total just once, by chance
    is_mistakable=lambda model: any(node.reduces and node.held_in for node in model.formula.nodes),
    can_hide=True,
)
