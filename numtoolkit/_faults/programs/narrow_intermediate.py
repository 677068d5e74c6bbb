"""The kernel rounds a step to a narrow type, where the function does not."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from numtoolkit._floats.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FORMATS, TF32, Format
from numtoolkit._floats.rounding import round_to
from numtoolkit._hypotheses.programs.change import Change, Edit, ProgramFault, at, with_operand
from numtoolkit._hypotheses.programs.roundings import held_in, rounded_to
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import exponential_sums, tile_maxima, tiles_within
from numtoolkit._hypotheses.programs.words import formula
from numtoolkit._program import build
from numtoolkit._program.stages import Origin, Stage, apply
from numtoolkit._program.steps import ELEMENTWISE
from numtoolkit._program.structure import is_held_by

_FLOAT8 = (FORMATS["float8_e4m3fn"], FORMATS["float8_e5m2"])
_SMALLEST_COMPLEMENT = 1e-5  # of a decay rate; smaller constants are epsilons
_LEAST_USE = 0.3  # of the budget of a rounding that is really there


def _propose(sampled: SampledOutput) -> Iterator[Change]:
    if sampled.is_gross:
        return
    storage = sampled.problem.storage
    narrow = [BFLOAT16, FLOAT16] if storage is None else [storage, BFLOAT16]
    narrow += [FLOAT32] * (sampled.problem.working is FLOAT64)
    steps = [s for s in sampled.stages if sampled.computes(s) and _rounds(s)]
    # Where a type's range is the trouble, the cause is an overflow.
    unrounded = [s for s in steps if all(one.kind != "convert" for one in sampled.readers[s])]
    narrow = [fmt for fmt in narrow if not any(sampled.overflows(s, fmt) for s in unrounded)]
    for fmt in dict.fromkeys(narrow):
        rarity = 2 + (storage not in (None, fmt))
        for group in sampled.sites(partial(_may_be_rounded, sampled, fmt)):
            yield at(
                group,
                rounded_to(fmt),
                f"{formula(group[0])} is rounded to {fmt}",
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


def _users(sampled: SampledOutput, stage: Stage) -> Iterator[Stage]:
    for reader in sampled.readers[stage]:
        yield from _users(sampled, reader) if reader.kind in ("declare", "arrange") else [reader]


def _constants(sampled: SampledOutput, fmt: Format) -> Iterator[Change]:
    def rounded(value: float) -> float:
        return float(round_to(np.asarray(value), fmt))

    numbers = [s for s in sampled.stages if s.kind == "number" and s in sampled.carries_data]
    numbers = [stage for stage in numbers if rounded(stage.value) != stage.value]
    for stage in numbers[:12] if fmt is not FLOAT32 else ():
        detail = f"the constant {formula(stage)} is rounded to {fmt}"
        yield at([stage], rounded_to(fmt), detail, 2.5)
    small = [stage for stage in numbers if _SMALLEST_COMPLEMENT <= stage.value < 0.5]
    for group in [[stage] for stage in small[:12]] + [small] * (len(small) > 1):
        detail = f"{formula(group[0])} is taken as 1 less a number that was rounded to {fmt}"
        yield at(group, lambda s: s.but(value=1 - rounded(1 - s.value)), detail, 2.5)


def _rounds(stage: Stage) -> bool:
    return (
        ELEMENTWISE[stage.step].rounds
        if stage.kind == "map"
        else stage.step in ("sum", "dot", "prod")
    )


def _may_be_rounded(sampled: SampledOutput, fmt: Format, stage: Stage) -> bool:
    if stage.args:
        return sampled.computes(stage) and _rounds(stage)
    return stage in sampled.tensors and stage not in sampled.whole and not is_held_by(stage, fmt)


def _operands(sampled: SampledOutput, group: list[Stage], fmt: Format) -> Iterator[Change]:
    if all(is_held_by(arg, fmt) for product in group for arg in product.args):
        return
    what = formula(group[0]) if len(group) == 1 else "each product"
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
        detail = f"{formula(group[0].args[side])} is rounded to {fmt} as an operand"
        yield at(group, partial(_on_operands, (side,), rounded_to(fmt)), detail, 3)


def _on_operands(sides: tuple[int, ...], edit: Edit, product: Stage) -> Stage:
    for side in sides:
        product = with_operand(product, side, edit(product.args[side]))
    return product


def _weights(total: Stage, weights: Stage, shifted: Stage, fmt: Format) -> Iterator[Change]:
    """An online softmax rounds each tile's weights against the maximum so far."""
    axis, scores = total.axis, shifted.args[0]
    for tile in (scores.shape[axis], *tiles_within(scores.shape[axis])[:4]):
        so_far = apply(
            "finite", tile_maxima(scores, axis, tile, lambda m: build.scan("max", m, axis))
        )
        back = apply("exp", apply("minimum", so_far - shifted.args[1], 0))
        rounded = rounded_to(fmt)(apply("exp", scores - so_far)) * back
        edits: dict[Stage, Edit] = {weights: lambda _, s=rounded: s}
        detail = f"the softmax's weights are rounded to {fmt}"
        yield Change(detail, edits | {total: lambda _: total}, 2, total.origin)
        yield Change(f"{detail} before they are summed", edits, 3, total.origin)


FAULT = ProgramFault(
    "narrow_intermediate",
    "imprecise",
    "Keep that step in float32; or, if the rounding is meant, cast it so in the function too.",
    _propose,
)
