"""The kernel rounds an input, or a step other than a running sum, to a narrower type."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._floats.formats import BFLOAT16, FLOAT32, FORMATS, TF32, Format
from numtoolkit._floats.rounding import RoundingMode, is_exact_in, round_to, spacing
from numtoolkit._graph import build, rewrites
from numtoolkit._graph.nodes import REDUCTIONS, Node, apply, walk
from numtoolkit._graph.numerics import SERIAL
from numtoolkit._graph.structure import inputs_of, is_held_by
from numtoolkit._hypotheses import precision, variants
from numtoolkit._hypotheses.hypothesis import (
    Edit,
    Family,
    Fault,
    Hypothesis,
    Proposal,
    at,
    instead,
    rounded_to,
    with_operand,
)
from numtoolkit._hypotheses.recovery import lone_wrong_sum, recover
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._hypotheses.terms import exponential_sums, tile_maxima, tiles_within
from numtoolkit._hypotheses.words import as_written, names_of
from numtoolkit._results.unit_match import TF32_FIX

_FLOAT8 = (FORMATS["float8_e4m3fn"], FORMATS["float8_e5m2"])
_SMALLEST_COMPLEMENT = 1e-5  # of a decay rate; smaller constants are epsilons
_MOST_COMBINED = 40  # ops, among which any set may be the narrow one
_BY_SIZE = {"fingerprint": precision.EVEN_ERRORS, "least_use": 0.3}
_LOADINGS: dict[RoundingMode, str] = {
    "nearest_even": "rounded",
    "nearest_away": "rounded",
    "toward_zero": "truncated",
}


def _propose(sample: Sample) -> Iterator[Proposal]:
    if sample.problem.last.is_stored:
        return  # a bare conversion through a third type is double rounding
    if sample.rows is not None and sum(node.rounds for node in sample.nodes) <= _MOST_COMBINED:
        yield Family(5.5, partial(_any_set, sample))  # after the quick faults, as it is slow
        yield Family(6, partial(_in_other_forms, sample), is_long_shot=True)
    if sample.problem.is_bounded or not sample.is_gross:
        yield Family(3.4, partial(_at_sites, sample))


def _at_sites(sample: Sample) -> Iterator[Proposal]:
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
        for tensor in (tensor for tensor in tensors if precision.could_lose(tensor, fmt)):
            detail = f"{names_of([tensor])} rounded to {fmt}"
            yield at([tensor], rounded_to(fmt), detail, 6.3, origin=sample.first_use(tensor))
    products = [op for op in ops if op.kind == "contract"]
    for group in [*([one] for one in products[:4]), *([products] if products[1:] else ())]:
        for fmt in dict.fromkeys([TF32, *narrow, *_FLOAT8]):
            if not all(is_held_by(arg, fmt) for product in group for arg in product.args):
                yield from _operands(sample, group, fmt)
    if sample.rows is not None:
        yield from _products(sample, products) if products else _loaded(tensors)
    for total, weights, shifted in exponential_sums(sample) if sample.has_whole_rows else ():
        yield Family(4.9, partial(_weights, total, weights, shifted, [*_FLOAT8, *narrow]))


def _results(sample: Sample, nodes: set[Node], fmt: Format, prior: float) -> Iterator[Hypothesis]:
    edit = partial(Node.using, format=fmt)
    for group in sample.sites(lambda node: node in nodes and precision.could_lose(node, fmt)):
        origin = group[0].origin if group[0].args else sample.first_use(group[0])
        yield at(group, edit, f"{names_of(group[:1])} rounded to {fmt}", prior, origin=origin)
    ops = [node for node in sample.nodes if node in nodes and node.args]
    statistics = [op for op in ops if any(op.size < user.size for user in _users(sample, op))]
    for words, group in {"every step": ops, "each row's statistic": statistics}.items():
        if len(group) > 1:
            detail = f"{words} is rounded to {fmt}"
            yield (one := at(group, edit, detail, prior, origin=precision.only_origin(group)))
            if not sample.problem.is_bounded:
                yield replace(one, **_BY_SIZE)  # type: ignore[arg-type]


def _users(sample: Sample, node: Node) -> Iterator[Node]:
    for reader in sample.readers[node]:
        yield from _users(sample, reader) if reader.kind in ("cast", "permute") else [reader]


def _constants(sample: Sample, fmt: Format) -> Iterator[Hypothesis]:
    def complemented(node: Node) -> Node:
        return node.but(value=1 - float(round_to(np.asarray(1 - node.value), fmt)))

    numbers = [n for n in sample.nodes if n.kind == "number" and n in sample.carries_data]
    numbers = [node for node in numbers if not is_held_by(node, fmt)]
    for node in numbers[:12] if fmt is not FLOAT32 else ():
        detail = f"the constant {as_written(node)} is rounded to {fmt}"
        yield at([node], rounded_to(fmt), detail, 5.6)
    small = [node for node in numbers if _SMALLEST_COMPLEMENT <= node.value < 0.5]
    for group in [*([node] for node in small[:12]), *([small] if small[1:] else ())]:
        detail = f"{as_written(group[0])} is taken as 1 less a number that was rounded to {fmt}"
        yield at(group, complemented, detail, 5.6)


def _operands(sample: Sample, group: list[Node], fmt: Format) -> Iterator[Proposal]:
    what = as_written(group[0]) if len(group) == 1 else "each product"
    prior, fix, name = (3.4, TF32_FIX, "TF32") if fmt is TF32 else (5.6, "", fmt.name)
    for mode, verb in _LOADINGS.items() if fmt is TF32 else [("nearest_even", "rounded")]:
        edit = partial(_on_operands, (0, 1), rounded_to(fmt, mode))  # type: ignore[arg-type]
        one = at(group, edit, f"the operands of {what} are {verb} to {name}", prior, fix=fix)
        yield one
        if sample.problem.is_bounded and not sample.working.is_integer:
            yield Family(prior + 2, partial(_with_truncated_totals, sample, one))
        elif mode == "nearest_even" and fmt not in _FLOAT8:  # whose budget holds other faults too
            yield replace(one, **_BY_SIZE)  # type: ignore[arg-type]
    for side in (0, 1) if fmt is not TF32 and len(group) == 1 else ():
        detail = f"{as_written(group[0].args[side])} is rounded to {fmt} as an operand"
        yield at(group, partial(_on_operands, (side,), rounded_to(fmt)), detail, 6.3)


def _on_operands(sides: tuple[int, ...], edit: Edit, product: Node) -> Node:
    for side in sides:
        product = with_operand(product, side, edit(product.args[side]))
    return product.using(truncates=True) if len(sides) == 2 else product


def _with_truncated_totals(sample: Sample, rounded: Hypothesis) -> Iterator[Hypothesis]:
    """Over many terms of one sign, a tensor core's truncation outweighs the operands' rounding."""
    root, length = rounded.edited(sample.root), next(iter(rounded.edits)).length
    bias = float(np.median(1 - sample.actual / sample.predict(root)))
    if 4 < bias / sample.working.unit_roundoff <= length / 2:
        detail = f"{rounded.detail}, and tensor cores truncate as they add"
        yield replace(
            rounded, detail=detail, edits={sample.root: lambda _: root * (1 - bias)}, fitted=2
        )


def _products(sample: Sample, products: list[Node]) -> Iterator[Hypothesis]:
    """In C++, `float total += a[k] * b[k]` multiplies in the operands' own type."""
    for fmt in precision.stored_formats(sample.problem):
        edit = partial(Node.using, products=fmt, order=SERIAL, truncates=False)
        one = at(products, edit, f"each product is rounded to {fmt} before it is added", 5)
        if variants.is_affordable(sample, one.edited(sample.root)):
            yield one


def _loaded(tensors: list[Node]) -> Iterator[Hypothesis]:
    """A kernel may take its inputs as a matrix unit does, although it has no product."""
    for fmt, fix, name in ((TF32, TF32_FIX, "TF32"), (BFLOAT16, "", BFLOAT16.name)):
        wide = [tensor for tensor in tensors if precision.could_lose(tensor, fmt)]
        for mode, verb in _LOADINGS.items() if wide else ():
            yield at(wide, rounded_to(fmt, mode), f"{names_of(wide)} {verb} to {name}", 8, fix=fix)


def _weights(
    total: Node, weights: Node, shifted: Node, formats: list[Format]
) -> Iterator[Hypothesis]:
    """An online softmax rounds each tile's weights against the maximum so far."""
    axis, scores = total.axis, shifted.args[0]
    for tile in (scores.shape[axis], *tiles_within(scores.shape[axis])[:4]):
        maxima = tile_maxima(scores, axis, tile, lambda tops: build.scan("max", tops, axis))
        so_far = apply("finite", maxima)
        own = apply("exp", scores - so_far)
        back = apply("exp", apply("minimum", so_far - shifted.args[1], 0))
        for fmt in formats:
            rounded = rounded_to(fmt)(own) * back
            edits: dict[Node, Edit] = {weights: lambda _, rounded=rounded: rounded}
            detail = f"the softmax's weights are rounded to {fmt}"
            yield Hypothesis(detail, edits | {total: lambda _: total}, 4.9, total.origin)
            yield Hypothesis(f"{detail} before they are summed", edits, 6.3, total.origin)


def _narrowed(root: Node, fmt: Format, nodes: precision.Narrow) -> Node:
    return rewrites.on_matrix_units(precision.held(root, nodes, fmt))


def _all_narrow(root: Node, fmt: Format) -> Node:
    return rewrites.on_matrix_units(precision.all_held(root, fmt))


def _any_set(sample: Sample) -> Iterator[Hypothesis]:
    """Yield, for each type, the set of narrow nodes that comes nearest. The graph is in rows."""
    forms = dict.fromkeys(healthy := variants.healthy_forms(sample), "")
    forms |= {f.root: f.description for f in sample.forms if f.root in forms and f.has_more_steps}
    for rank, fmt in enumerate(precision.narrow_formats(sample.problem)):
        worst = [_all_narrow(form, fmt) for form in healthy]
        if not precision.might_err_like(sample, sample.root, *worst, margin=6):
            continue  # far worse than this type could do
        best, found = _search(sample, forms, fmt, 4 + rank)
        yield from found
        if found and sample.is_reproduced_by(best):
            return
        if sample.problem.is_bounded:
            yield from _by_size(sample, fmt, worst[0], best)


def _in_other_forms(sample: Sample) -> Iterator[Hypothesis]:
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
    for fmt in precision.stored_formats(sample.problem) if forms else ():
        yield from _search(sample, forms, fmt, 6)[1]


def _search(
    sample: Sample, forms: dict[Node, str], fmt: Format, prior: float
) -> tuple[Node, list[Hypothesis]]:
    """Return the nearest model, and its hypothesis if any node is narrow. Forms map to words."""

    @functools.cache
    def cost(base: Node, nodes: precision.Narrow) -> float:
        return sample.cost(_narrowed(base, fmt, nodes))

    found = []
    for form, words in forms.items():
        for base in variants.spellings(sample, [form]):
            among = precision.roundable(base, fmt)
            starts = [set(among), *({node} for node in among)]
            starts += [{*among} & {*walk([cut])} for cut in among if cut.args]
            starts += [{*among[n:]} for n, cut in enumerate(among) if cut.kind in REDUCTIONS]
            start = min(map(frozenset, starts), key=partial(cost, base))
            found += [(base, nodes, words) for nodes in dict.fromkeys([start, frozenset(among)])]
    refined = []
    for base, start, words in sorted(found, key=lambda entry: cost(*entry[:2]))[:6]:
        narrow = precision.refine(partial(cost, base), start, precision.roundable(base, fmt))
        refined.append((base, narrow, words))
        if sample.is_reproduced_by(_narrowed(base, fmt, narrow)):
            break
    base, narrow, words = min(refined, key=lambda entry: cost(*entry[:2]))
    root = _narrowed(base, fmt, narrow)
    if not narrow:
        return root, []
    detail = precision.rounded_words(narrow, precision.roundable(base, fmt), fmt)
    detail += f", in the form {words}" if words else ""
    origin = precision.only_origin(narrow)
    return root, [instead(sample.root, root, detail, prior + len(narrow) / 4, origin=origin)]


def _by_size(sample: Sample, fmt: Format, everything: Node, best: Node) -> Iterator[Hypothesis]:
    """Yield evidence of ops that no model has, such as a narrow exp that is not well rounded."""
    actual, is_stored = sample.actual, fmt in precision.stored_formats(sample.problem)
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
    errs_like = partial(precision.errs_like, sample)
    if errs_like(best, everything) and errs_like(everything, margin=4):
        yield instead(
            sample.root,
            everything,
            f"some steps are rounded to {fmt}, in a way that no model replays",
            6 if is_stored or is_on_grid else 8,
            fingerprint=f"{sign}, and the errors are as large as such steps make them.",
        )


def _narrow_for_each_row(sample: Sample, fmt: Format) -> Node | None:
    rows = sample.rows
    for node in reversed(sample.nodes) if rows and rows.varies(sample.root) else ():
        if rows and node.rounds and node.shape == rows.reduced_shape and inputs_of(node):
            value, _, noise, _ = recover(sample, node)
            is_near = abs(round_to(value, fmt) - value) <= 4 * noise
            if len(value) >= 4 and (is_near & (64 * noise < spacing(value, fmt))).all():
                return node
    return None


def _typical(problem: Problem) -> Iterator[Hypothesis]:
    products = [node for node in problem.nodes if node.kind == "contract"]
    if products and problem.working is FLOAT32 and not precision.stored_formats(problem):
        yield at(products, partial(_on_operands, (0, 1), rounded_to(TF32)), "TF32 inputs", 4)
        return
    for fmt in precision.narrow_formats(problem)[:1]:
        yield instead(
            problem.root, _all_narrow(problem.root, fmt), f"every step rounded to {fmt}", 4
        )


FAULT = Fault(
    "narrow_intermediate",
    "imprecise",
    "Keep every step in {working}, and round once, when storing.",
    _propose,
    fix_in_a_function="Keep that step in {working}; or, if the rounding is meant, cast it so in "
    "the function too.",
    typical=_typical,
    can_hide=True,
)
