"""The kernel rounds a step to a narrow type, where the function does not."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from numtoolkit._floats.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FORMATS, TF32, Format
from numtoolkit._hypotheses.programs.change import Change, Edit, ProgramFault, at, with_operand
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import exponential_sums, tile_maxima, tiles_within
from numtoolkit._hypotheses.programs.words import formula
from numtoolkit._program import build
from numtoolkit._program.stages import Stage, apply
from numtoolkit._program.steps import ELEMENTWISE
from numtoolkit._program.structure import is_held_by

_FLOAT8 = (FORMATS["float8_e4m3fn"], FORMATS["float8_e5m2"])
_LEAST_USE = 0.3  # of the budget of a rounding that is really there


def _propose(sampled: SampledOutput) -> Iterator[Change]:
    if sampled.is_gross:
        return
    storage = sampled.problem.storage
    narrow = [BFLOAT16, FLOAT16] if storage is None else [storage, BFLOAT16]
    narrow += [FLOAT32] * (sampled.problem.working is FLOAT64)
    steps = [s for s in sampled.stages if sampled.computes(s) and _rounds(s)]
    for fmt in dict.fromkeys(narrow):
        rarity = 2 + (storage not in (None, fmt))
        for group in sampled.sites(lambda s, fmt=fmt: s in steps or _is_finer(sampled, s, fmt)):
            yield at(
                group,
                partial(_rounded, fmt, ""),
                f"{formula(group[0])} is rounded to {fmt}",
                rarity,
            )
        if len(steps) > 1:
            detail = f"every step is rounded to {fmt}"
            change = Change(detail, dict.fromkeys(steps, partial(_rounded, fmt, "")), rarity)
            yield change
            loose = dict.fromkeys(steps, partial(_held, fmt))
            yield replace(change, edits=loose, least_use=_LEAST_USE)
    products = [stage for stage in steps if stage.kind == "contract"]
    groups = [[product] for product in products[:4]] + [products] * (len(products) > 1)
    for group in groups:
        for fmt in dict.fromkeys([TF32, *narrow, *_FLOAT8]):
            yield from _operands(sampled, group, fmt)
    for total, weights, shifted in exponential_sums(sampled):
        for fmt in (*_FLOAT8, *narrow):
            yield from _weights(total, weights, shifted, fmt)


def _rounds(stage: Stage) -> bool:
    return (
        ELEMENTWISE[stage.step].rounds
        if stage.kind == "map"
        else stage.step in ("sum", "dot", "prod")
    )


def _is_finer(sampled: SampledOutput, stage: Stage, fmt: Format) -> bool:
    return stage in sampled.tensors and stage not in sampled.whole and not is_held_by(stage, fmt)


def _rounded(fmt: Format, mode: str, stage: Stage) -> Stage:
    return Stage("convert", (stage,), stage.shape, mode, format=fmt)


def _held(fmt: Format, stage: Stage) -> Stage:
    """Rounded somehow: this widens the budget, and leaves the value."""
    return Stage("declare", (stage,), stage.shape, "held", format=fmt)


def _operands(sampled: SampledOutput, group: list[Stage], fmt: Format) -> Iterator[Change]:
    if all(is_held_by(arg, fmt) for product in group for arg in product.args):
        return
    what = formula(group[0]) if len(group) == 1 else "each product"
    fix = "Switch TF32 off (allow_tf32=False, or input_precision='ieee')." if fmt is TF32 else ""
    rarity, both = 1 if fmt is TF32 else 2.5, f"the operands of {what} are rounded to {fmt}"
    for mode in ("toward_zero", "nearest_away", "") if fmt is TF32 else ("",):
        yield at(
            group,
            partial(_on_operands, (0, 1), partial(_rounded, fmt, mode)),
            both,
            rarity,
            fix=fix,
        )
    if fmt not in _FLOAT8:  # whose budget would hold many another fault
        edit = partial(_on_operands, (0, 1), partial(_held, fmt))
        yield at(group, edit, both, rarity, fix=fix, least_use=_LEAST_USE)
    for side in (0, 1) if fmt is not TF32 and len(group) == 1 else ():
        detail = f"{formula(group[0].args[side])} is rounded to {fmt} as an operand"
        yield at(group, partial(_on_operands, (side,), partial(_rounded, fmt, "")), detail, 3)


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
        rounded = _rounded(fmt, "", apply("exp", scores - so_far)) * back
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
