"""The kernel rounds an input, or a step other than a running sum, to a narrower type."""

from functools import partial

import numpy as np

import numtoolkit._hypotheses.precision as precision
import numtoolkit._hypotheses.variants as variants
from numtoolkit._engine.problem import Problem
from numtoolkit._floats.formats import BFLOAT16, FLOAT32, FORMATS, TF32, Format
from numtoolkit._floats.rounding import RoundingMode, is_exact_in, round_to
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import REDUCTIONS, VIEWS, Node, apply, walk
from numtoolkit._graph.numerics import SERIAL
from numtoolkit._graph.structure import inputs_of, is_held_by, unviewed
from numtoolkit._hypotheses import Family, Hypothesis, Proposals, Sample, as_written, at, fault
from numtoolkit._hypotheses.hypothesis import Edit, Site, names_of, on_operand, rounded_to
from numtoolkit._hypotheses.precision import Narrowing, could_lose, only_origin, stored_formats
from numtoolkit._hypotheses.recovery import lone_wrong_sum, recover
from numtoolkit._hypotheses.sample import alone_and_together
from numtoolkit._hypotheses.tiles import ExpSum, exp_sums, so_far, tiles_within
from numtoolkit._results.check import TF32_FIX

_FLOAT8 = (FORMATS["float8_e4m3fn"], FORMATS["float8_e5m2"])
_SMALLEST_COMPLEMENT = 1e-5  # of a decay rate; smaller constants are epsilons
_MOST_COMBINED = 40  # ops, among which any set may be the narrow one
_LEAST_USE = 0.3
_LOADINGS: dict[RoundingMode, str] = {
    "nearest_even": "rounded",
    "nearest_away": "rounded",
    "toward_zero": "truncated",
}


def _typical(problem: Problem) -> Proposals:
    products = [node for node in problem.nodes if node.kind == "contract"]
    if products and problem.working is FLOAT32 and not stored_formats(problem):
        yield at(products, partial(_on_both_operands, rounded_to(TF32)), "TF32 inputs", 4)
        return
    for fmt in precision.narrow_formats(problem)[:1]:
        model = _all_narrow(problem.root, fmt)
        yield Hypothesis(f"every step rounded to {fmt}", {problem.root: model}, 4)


@fault(
    "imprecise",
    "Keep every step in {working}, and round once, when storing.",
    fix_in_a_function="Keep that step in {working}; or, if the rounding is meant, cast it so in "
    "the function too.",
    typical=_typical,
    can_hide=True,
)
def narrow_intermediate(sample: Sample) -> Proposals:
    if sample.problem.last.is_stored:
        return  # a bare conversion through a third type is double rounding
    if sample.rows is not None and sum(node.rounds for node in sample.nodes) <= _MOST_COMBINED:
        search = precision.in_each_type(sample, _extremes, _any_set)
        yield Family(precision.SEARCH_BITS + 0.5, search)
        yield Family(6, _in_other_forms(sample), is_long_shot=True)
    if sample.problem.is_bounded or not sample.is_gross:
        yield Family(3.4, _at_sites(sample))


def _at_sites(sample: Sample) -> Proposals:
    """Yield the usual places of a rounding, each with nothing else narrow."""
    ops = [node for node in sample.nodes if node.rounds and sample.computes(node)]
    tensors = [tensor for tensor in sample.tensors if tensor not in sample.integers]
    # Where a type's range is the trouble, the cause is an overflow.
    unrounded = [op for op in ops if all(one.kind != "convert" for one in sample.readers[op])]
    narrow = precision.narrow_formats(sample.problem)
    narrow = [fmt for fmt in narrow if not any(sample.overflows(op, fmt) for op in unrounded)]
    for rank, fmt in enumerate(narrow if sample.has_whole_rows else ()):
        yield from _results(sample, {*ops, *tensors}, fmt, 4.9 + rank)
    for fmt in dict.fromkeys([*narrow, FLOAT32]):
        yield from _constants(sample, fmt)
    for fmt in _FLOAT8:
        for tensor in (tensor for tensor in tensors if could_lose(tensor, fmt)):
            detail = f"{names_of([tensor])} rounded to {fmt}"
            yield at([tensor], rounded_to(fmt), detail, 6.3, origin=sample.first_use(tensor))
    products = [op for op in ops if op.kind == "contract"]
    for site in alone_and_together(products, 4):
        for fmt in dict.fromkeys([TF32, *narrow, *_FLOAT8]):
            if not all(is_held_by(arg, fmt) for product in site for arg in product.args):
                yield from _operands(sample, site, fmt)
    if sample.rows is not None:
        yield from _products(sample, products) if products else _loaded(tensors)
    for found in exp_sums(sample.nodes) if sample.has_whole_rows else ():
        yield Family(4.9, _weights(found, [*_FLOAT8, *narrow]))


def _results(sample: Sample, nodes: set[Node], fmt: Format, prior: float) -> Proposals:
    edit = partial(Node.using, format=fmt)
    for site in sample.sites(lambda node: node in nodes and could_lose(node, fmt)):
        origin = site[0].origin if site[0].args else sample.first_use(site[0])
        yield at(site, edit, f"{names_of(site[:1])} rounded to {fmt}", prior, origin=origin)
    ops = [node for node in sample.nodes if node in nodes and node.args]
    uses = ((unviewed(x), n) for n in sample.nodes if n.kind not in VIEWS for x in n.args)
    stretched = {operand for operand, user in uses if operand.size < user.size}
    statistics = [op for op in ops if op in stretched]
    for words, group in {"every step": ops, "each row's statistic": statistics}.items():
        if len(group) > 1:
            detail = f"{words} is rounded to {fmt}"
            yield (one := at(group, edit, detail, prior, origin=only_origin(group)))
            if not sample.problem.is_bounded:
                yield precision.by_size(one, _LEAST_USE)


def _constants(sample: Sample, fmt: Format) -> Proposals:
    def complemented(node: Node) -> Node:
        return node.but(value=1 - float(round_to(np.asarray(1 - node.value), fmt)))

    numbers = [n for n in sample.nodes if n.kind == "number" and n in sample.carries_data]
    numbers = [node for node in numbers if not is_held_by(node, fmt)]
    for node in numbers[:12] if fmt is not FLOAT32 else ():
        detail = f"the constant {as_written(node)} is rounded to {fmt}"
        yield at([node], rounded_to(fmt), detail, 5.6)
    small = [node for node in numbers if _SMALLEST_COMPLEMENT <= node.value < 0.5]
    for site in alone_and_together(small, 12):
        detail = f"{site} is taken as 1 less a number that was rounded to {fmt}"
        yield at(site, complemented, detail, 5.6)


def _operands(sample: Sample, site: Site, fmt: Format) -> Proposals:
    what = site if len(site) == 1 else "each product"
    prior, fix, name = (3.4, TF32_FIX, "TF32") if fmt is TF32 else (5.6, "", fmt.name)
    for mode, verb in _LOADINGS.items() if fmt is TF32 else [("nearest_even", "rounded")]:
        edit = partial(_on_both_operands, rounded_to(fmt, mode))  # type: ignore[arg-type]
        one = at(site, edit, f"the operands of {what} are {verb} to {name}", prior, fix=fix)
        yield one
        if sample.problem.is_bounded and not sample.working.is_integer:
            yield Family(prior + 2, _with_truncated_totals(sample, one))
        elif mode == "nearest_even" and fmt not in _FLOAT8:  # whose budget holds other faults too
            yield precision.by_size(one, _LEAST_USE)
    for side in (0, 1) if fmt is not TF32 and len(site) == 1 else ():
        detail = f"{as_written(site[0].args[side])} is rounded to {fmt} as an operand"
        yield at(site, on_operand(side, rounded_to(fmt)), detail, 6.3)


def _on_both_operands(edit: Edit, product: Node) -> Node:
    return product.but(args=tuple(map(edit, product.args))).using(truncates=True)


def _with_truncated_totals(sample: Sample, rounded: Hypothesis) -> Proposals:
    """Over many terms of one sign, a tensor core's truncation outweighs the operands' rounding."""
    root, length = rounded.edited(sample.root), next(iter(rounded.edits)).length
    bias = float(np.median(1 - sample.actual / sample.predict(root)))
    if 4 < bias / sample.working.unit_roundoff <= length / 2:
        detail = f"{rounded.detail}, and tensor cores truncate as they add"
        yield rounded.but(detail=detail, edits={sample.root: root * (1 - bias)}, fitted=2)


def _products(sample: Sample, products: list[Node]) -> Proposals:
    """In C++, `float total += a[k] * b[k]` multiplies in the operands' own type."""
    for fmt in stored_formats(sample.problem):
        edit = partial(Node.using, products=fmt, order=SERIAL, truncates=False)
        one = at(products, edit, f"each product is rounded to {fmt} before it is added", 5)
        if variants.is_affordable(sample, one.edited(sample.root)):
            yield one


def _loaded(tensors: list[Node]) -> Proposals:
    """A kernel may take its inputs as a matrix unit does, although it has no product."""
    for fmt, fix, name in ((TF32, TF32_FIX, "TF32"), (BFLOAT16, "", BFLOAT16.name)):
        wide = [tensor for tensor in tensors if could_lose(tensor, fmt)]
        for mode, verb in _LOADINGS.items() if wide else ():
            yield at(wide, rounded_to(fmt, mode), f"{names_of(wide)} {verb} to {name}", 8, fix=fix)


def _weights(found: ExpSum, formats: list[Format]) -> Proposals:
    """An online softmax rounds each tile's weights against the maximum so far."""
    total, weights, scores, top = found
    for tile in (scores.shape[total.axis], *tiles_within(scores.shape[total.axis])[:4]):
        running = apply("finite", found.maxima(tile, so_far))
        own, back = apply("exp", scores - running), apply("exp", apply("minimum", running - top, 0))
        for fmt in formats:
            edits = {weights: rounded_to(fmt)(own) * back}
            detail = f"the softmax's weights are rounded to {fmt}"
            yield Hypothesis(detail, edits | {total: total}, 4.9, total.origin)
            yield Hypothesis(f"{detail} before they are summed", edits, 6.3, total.origin)


def _all_narrow(root: Node, fmt: Format) -> Node:
    return rewrites.on_matrix_units(precision.all_held(root, fmt))


def _extremes(sample: Sample, fmt: Format) -> list[Node]:
    return [sample.root, *(_all_narrow(form, fmt) for form in variants.healthy_forms(sample))]


def _any_set(sample: Sample, fmt: Format, rank: int) -> Proposals:
    """Yield the set of narrow nodes that comes nearest. The graph is in rows."""
    forms = dict.fromkeys(variants.healthy_forms(sample), "")
    forms |= {f.root: f.description for f in sample.forms if f.root in forms and f.has_more_steps}
    yield from (found := _nearest(sample, forms, fmt, 4 + rank))
    if sample.problem.is_bounded:
        yield from _by_size(sample, fmt, found[0].edited(sample.root) if found else sample.root)


def _in_other_forms(sample: Sample) -> Proposals:
    """Some forms do no harm on these inputs until one of their ops is narrow."""
    if not np.isfinite(sample.actual[sample.failing]).all():
        return
    in_base_two = rewrites.each(sample.root, lambda n: n.is_map("exp"), rewrites.in_base_two)
    others = [in_base_two, *(form.root for form in sample.forms if form.fix)]
    forms = {
        root: as_written(root)
        for root in variants.distinct([sample.root, *others])[1:]
        if not (abs(sample.predict(root) - sample.truth) > 2 * sample.resolution).any()
    }
    for fmt in stored_formats(sample.problem) if forms else ():
        yield from _nearest(sample, forms, fmt, 6)


def _starts(sample: Sample, model: Narrowing) -> list[Narrowing]:
    """Return the model all narrow, and the nearest that is so at, up to or from one node."""
    among = model.candidates()
    sets = [among, *([node] for node in among)]
    sets += [[node for node in walk([cut]) if node in among] for cut in among if cut.args]
    sets += [among[place:] for place, cut in enumerate(among) if cut.kind in REDUCTIONS]
    return [precision.ranked(sample, map(model.at, sets))[0], model.at(among)]


def _nearest(sample: Sample, forms: dict[Node, str], fmt: Format, prior: float) -> list[Hypothesis]:
    """Return the nearest model, if any of its nodes is narrow. Forms map to their words."""
    bases = {b: forms[form] for form in forms for b in variants.with_reciprocals(sample, [form])}
    starts = (start for base in bases for start in _starts(sample, Narrowing(base, fmt)))
    model, root = precision.nearest(sample, starts)
    if not model.nodes:
        return []
    detail = model.words() + (f", in the form {words}" if (words := bases[model.base]) else "")
    edits, origin = {sample.root: rewrites.on_matrix_units(root)}, only_origin(model.nodes)
    return [Hypothesis(detail, edits, prior + len(model.nodes) / 4, origin)]


def _by_size(sample: Sample, fmt: Format, best: Node) -> Proposals:
    """Yield evidence of ops that no model has, such as a narrow exp that is not well rounded."""
    actual, is_stored = sample.actual, fmt in stored_formats(sample.problem)
    is_on_grid = is_exact_in(sample.actual, fmt) and actual.any()
    is_nearer = sample.cost(best) < sample.cost(sample.root) - actual.size / 2 - 16
    if is_on_grid and fmt.precision < sample.format.precision:
        sign = f"Every output is a {fmt} number"
    elif is_on_grid and is_stored:
        sign = f"Only their size points to it: the data are {fmt}"
    elif (node := _narrow_for_each_row(sample, fmt)) is not None:
        sign = f"The values of {as_written(node)} that the outputs imply are {fmt} numbers"
    # Where each row has just one error, some model comes nearer to a few rows by chance.
    elif is_nearer and lone_wrong_sum(sample) is None:
        sign = f"A model with {fmt} steps predicts part of each error"
    else:
        return
    everything, errs_like = _all_narrow(sample.root, fmt), partial(precision.errs_like, sample)
    if errs_like(best, everything) and errs_like(everything, margin=4):
        detail = f"some steps are rounded to {fmt}, in a way that no model replays"
        seen = f"{sign}, and the errors are as large as such steps make them."
        prior = 6 if is_stored or is_on_grid else 8
        yield Hypothesis(detail, {sample.root: everything}, prior, fingerprint=seen)


def _narrow_for_each_row(sample: Sample, fmt: Format) -> Node | None:
    rows = sample.rows
    for node in reversed(sample.nodes) if rows and rows.varies(sample.root) else ():
        if rows and node.rounds and node.shape == rows.reduced_shape and inputs_of(node):
            found = recover(sample, node)
            if len(found.value) >= 4 and (found.on_grid(fmt) & found.resolves(fmt, 64)).all():
                return node
    return None
