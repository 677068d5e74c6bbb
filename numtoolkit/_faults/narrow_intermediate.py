"""The kernel rounds an input, or a step other than a running sum, to a narrower type."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._floats.arrays import same_value
from numtoolkit._floats.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FORMATS, TF32, Format
from numtoolkit._floats.rounding import round_to, spacing
from numtoolkit._graph import build, rewrites
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._graph.nodes import Node, Origin, apply
from numtoolkit._graph.primitives import ELEMENTWISE
from numtoolkit._graph.structure import is_held_by
from numtoolkit._hypotheses import healthy_variants, narrow_operands, precision
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, Edit, at, with_operand
from numtoolkit._hypotheses.programs.roundings import held_in, rounded_to
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import exponential_sums, tile_maxima, tiles_within
from numtoolkit._hypotheses.programs.words import as_written
from numtoolkit._hypotheses.recovery import lone_wrong_sum, recover
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._results.hypothesis import Hypothesis

_FLOAT8 = (FORMATS["float8_e4m3fn"], FORMATS["float8_e5m2"])
_SMALLEST_COMPLEMENT = 1e-5  # of a decay rate; smaller constants are epsilons
_LEAST_USE = 0.3  # of the budget of a rounding that is really there


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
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


def _all_narrow(problem: Problem, formula: FormulaNode, fmt: Format) -> FormulaNode:
    return precision.narrowed(problem, formula, precision.roundable(problem, formula, fmt), fmt)


def _other_forms(sampled: SampledProblem) -> dict[FormulaNode, str]:
    """Forms that do no harm on these inputs until one of their steps is narrow."""
    in_base_two = sampled.formula.rewrite(
        lambda _, node: rewrites.in_base_two(node) if node.op == "exp" else node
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
    sampled: SampledProblem, forms: dict[FormulaNode, str], fmt: Format, rarity: float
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
    sampled: SampledProblem, fmt: Format, everything: FormulaNode, best: FormulaNode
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


def _narrow_for_each_row(sampled: SampledProblem, fmt: Format) -> FormulaNode | None:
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
        among: list[FormulaNode] = precision.roundable(problem, problem.formula, fmt)
        among = [node for node in among if node.op == "input"] if fmt is TF32 else among
        what = "TF32 inputs" if fmt is TF32 else f"every step rounded to {fmt}"
        yield Hypothesis(what, precision.narrowed(problem, problem.formula, among, fmt))


def _changes(sampled: SampledOutput) -> Iterator[Change]:
    if sampled.is_gross:
        return
    storage = sampled.problem.storage
    narrow = [BFLOAT16, FLOAT16] if storage is None else [storage, BFLOAT16]
    narrow += [FLOAT32] * (sampled.problem.working is FLOAT64)
    steps = [s for s in sampled.nodes if sampled.computes(s) and _rounds(s)]
    # Where a type's range is the trouble, the cause is an overflow.
    unrounded = [s for s in steps if all(one.kind != "convert" for one in sampled.readers[s])]
    narrow = [fmt for fmt in narrow if not any(sampled.overflows(s, fmt) for s in unrounded)]
    for fmt in dict.fromkeys(narrow):
        rarity = 2 + (storage not in (None, fmt))
        for group in sampled.sites(partial(_may_be_rounded, sampled, fmt)):
            yield at(
                group,
                rounded_to(fmt),
                f"{as_written(group[0])} is rounded to {fmt}",
                rarity,
            )
        statistics = [s for s in steps if any(s.size < r.size for r in _users(sampled, s))]
        for words, group in {"every step": steps, "each row's statistic": statistics}.items():
            if len(group) > 1:
                change = at(group, rounded_to(fmt), f"{words} is rounded to {fmt}", rarity)
                change = replace(change, origin=_only({stage.origin for stage in group}))
                yield change
                loose = dict.fromkeys(group, held_in(fmt))
                yield replace(change, edits=loose, least_use=_LEAST_USE)
    for fmt in dict.fromkeys([*narrow, FLOAT32]):
        yield from _constants(sampled, fmt)
    for fmt in _FLOAT8:
        for tensor in (one for one in sampled.tensors if _may_be_rounded(sampled, fmt, one)):
            edits, origin = {tensor: rounded_to(fmt)}, sampled.first_use(tensor)
            yield Change(f"`{tensor.name}` is rounded to {fmt}", edits, 3, origin)
    products = [stage for stage in steps if stage.kind == "contract"]
    groups = [[product] for product in products[:4]] + [products] * (len(products) > 1)
    for group in groups:
        for fmt in dict.fromkeys([TF32, *narrow, *_FLOAT8]):
            yield from _operands(sampled, group, fmt)
    for total, weights, shifted in exponential_sums(sampled):
        for fmt in (*_FLOAT8, *narrow):
            yield from _weights(total, weights, shifted, fmt)


def _only(origins: set[Origin | None]) -> Origin | None:
    return origins.pop() if len(origins) == 1 else None


def _users(sampled: SampledOutput, stage: Node) -> Iterator[Node]:
    for reader in sampled.readers[stage]:
        yield from _users(sampled, reader) if reader.kind in ("cast", "permute") else [reader]


def _constants(sampled: SampledOutput, fmt: Format) -> Iterator[Change]:
    def rounded(value: float) -> float:
        return float(round_to(np.asarray(value), fmt))

    numbers = [s for s in sampled.nodes if s.kind == "number" and s in sampled.carries_data]
    numbers = [stage for stage in numbers if rounded(stage.value) != stage.value]
    for stage in numbers[:12] if fmt is not FLOAT32 else ():
        detail = f"the constant {as_written(stage)} is rounded to {fmt}"
        yield at([stage], rounded_to(fmt), detail, 2.5)
    small = [stage for stage in numbers if _SMALLEST_COMPLEMENT <= stage.value < 0.5]
    for group in [[stage] for stage in small[:12]] + [small] * (len(small) > 1):
        detail = f"{as_written(group[0])} is taken as 1 less a number that was rounded to {fmt}"
        yield at(group, lambda s: s.but(value=1 - rounded(1 - s.value)), detail, 2.5)


def _rounds(stage: Node) -> bool:
    return (
        ELEMENTWISE[stage.op].rounds if stage.kind == "map" else stage.op in ("sum", "dot", "prod")
    )


def _may_be_rounded(sampled: SampledOutput, fmt: Format, stage: Node) -> bool:
    if stage.args:
        return sampled.computes(stage) and _rounds(stage)
    return stage in sampled.tensors and stage not in sampled.whole and not is_held_by(stage, fmt)


def _operands(sampled: SampledOutput, group: list[Node], fmt: Format) -> Iterator[Change]:
    if all(is_held_by(arg, fmt) for product in group for arg in product.args):
        return
    what = as_written(group[0]) if len(group) == 1 else "each product"
    fix = "Switch TF32 off (allow_tf32=False, or input_precision='ieee')." if fmt is TF32 else ""
    rarity, both = 1 if fmt is TF32 else 2.5, f"the operands of {what} are rounded to {fmt}"
    for mode in ("toward_zero", "nearest_away", "") if fmt is TF32 else ("",):
        yield at(
            group,
            partial(_on_operands, (0, 1), rounded_to(fmt, mode)),
            both,
            rarity,
            fix=fix,
        )
    if fmt not in _FLOAT8:  # whose budget would hold many another fault
        edit = partial(_on_operands, (0, 1), held_in(fmt))
        yield at(group, edit, both, rarity, fix=fix, least_use=_LEAST_USE)
    for side in (0, 1) if fmt is not TF32 and len(group) == 1 else ():
        detail = f"{as_written(group[0].args[side])} is rounded to {fmt} as an operand"
        yield at(group, partial(_on_operands, (side,), rounded_to(fmt)), detail, 3)


def _on_operands(sides: tuple[int, ...], edit: Edit, product: Node) -> Node:
    for side in sides:
        product = with_operand(product, side, edit(product.args[side]))
    return product


def _weights(total: Node, weights: Node, shifted: Node, fmt: Format) -> Iterator[Change]:
    """An online softmax rounds each tile's weights against the maximum so far."""
    axis, scores = total.axis, shifted.args[0]
    for tile in (scores.shape[axis], *tiles_within(scores.shape[axis])[:4]):
        so_far = apply(
            "finite", tile_maxima(scores, axis, tile, lambda m: build.scan("max", m, axis))
        )
        back = apply("exp", apply("minimum", so_far - shifted.args[1], 0))
        rounded = rounded_to(fmt)(apply("exp", scores - so_far)) * back
        edits: dict[Node, Edit] = {weights: lambda _, s=rounded: s}
        detail = f"the softmax's weights are rounded to {fmt}"
        yield Change(detail, edits | {total: lambda _: total}, 2, total.origin)
        yield Change(f"{detail} before they are summed", edits, 3, total.origin)


FAULT = Fault(
    "narrow_intermediate",
    "imprecise",
    "Keep every step in {working}, and round once, when storing.",
    fix_in_a_function="Keep that step in {working}; or, if the rounding is meant, cast it so in "
    "the function too.",
    changes=_changes,
    replays=_replays,
    typical=_typical,
    long_shots=_long_shots,
    resembles=("narrow_accumulator",),
    is_mistakable=lambda model: any(node.reduces and node.held_in for node in model.formula.nodes),
    can_hide=True,
)
