"""The gradient of stages, as stages, for functions whose library has none of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from numtoolkit._errors import InputError
from numtoolkit._program import build
from numtoolkit._program.stages import (
    NEW,
    Stage,
    apply,
    arrange,
    broadcast,
    walk,
    written_at,
)
from numtoolkit._program.steps import ELEMENTWISE
from numtoolkit._program.structure import softmaxes, steadied

_REVERSED = slice(None, None, -1)


def gradients(seeds: Mapping[Stage, Stage], sources: Sequence[Stage]) -> list[Stage]:
    """`seeds` gives the gradient of each output. A source that none depends on gets zeros."""
    stages, moving = walk(seeds), set(sources)
    for stage in stages:
        if any(arg in moving for arg in stage.args):
            moving.add(stage)
    flowing, whole = dict(seeds), {found.result: found for found in softmaxes(stages)}
    for stage in reversed(stages):
        if stage not in flowing or stage in sources:
            continue
        with written_at(stage.origin and replace(stage.origin, is_gradient=True)):
            grad = flowing[stage]
            parts: list[tuple[Stage, Stage | None]]
            if found := whole.get(stage):  # as kernels write it, with no path through the maximum
                average = build.reduce("sum", grad * stage, found.total.axes)
                parts = [(found.scores, stage * (grad - average))]
            elif pair := _through_logsumexp(stage, grad):
                parts = [pair]
            else:
                wanted = (one for one in enumerate(stage.args) if one[1] in moving)
                parts = [(arg, _pulled(stage, place, grad)) for place, arg in wanted]
            for arg, part in parts:
                if part is not None and arg in moving:
                    part = _summed_to(part, arg)
                    flowing[arg] = flowing[arg] + part if arg in flowing else part
    return [flowing.get(source) or broadcast(0, source.shape) for source in sources]


def _through_logsumexp(stage: Stage, grad: Stage) -> tuple[Stage, Stage] | None:
    """The gradient of a log-softmax or log-sum-exp as kernels form it: from its own result."""
    log = stage.args[-1] if stage.is_map("add", "sub") else stage
    if log is stage or not log.is_map("log") or (total := log.args[0]).kind != "reduce":
        return None
    if total.step != "sum" or not total.args[0].is_map("exp"):
        return None
    shifted = total.args[0].args[0]
    if (top := steadied(shifted)) is None or top.shape != total.shape:
        return None
    x, shift = shifted.args
    if stage.step == "sub" and stage.args[0] is shifted:
        return x, grad - apply("exp", stage) * build.reduce("sum", grad, total.axes)
    is_total = stage.step == "add" and stage.args[0] is shift
    return (x, grad * apply("exp", x - stage)) if is_total else None


def _summed_to(part: Stage, arg: Stage) -> Stage:
    stretched = [axis for axis, length in enumerate(arg.shape) if length == 1]
    return broadcast(build.reduce("sum", part, stretched), arg.shape)


def _pulled(stage: Stage, place: int, grad: Stage) -> Stage | None:
    """The gradient of one operand, before it is summed over the axes that it broadcasts along."""
    arg = stage.args[place]
    match stage.kind:
        case "map":
            return _through_step(stage, place, grad)
        case "declare" | "convert":
            assert stage.format is not None
            return None if stage.format.is_integer else build.cast(grad, stage.format)
        case "reshape":
            return build.reshape(grad, arg.shape)
        case "arrange":
            grad = build.reduce("sum", grad, [p for p, a in enumerate(stage.axes) if a == NEW])
            order = (stage.axes.index(a) if a in stage.axes else NEW for a in range(arg.ndim))
            return arrange(grad, list(order))
        case "concatenate":
            start = sum(part.shape[stage.axis] for part in stage.args[:place])
            return build.sliced(grad, stage.axis, slice(start, start + arg.shape[stage.axis]))
        case "contract":
            other = stage.args[1 - place]
            over = [axis for axis in range(arg.ndim) if arg.shape[axis] == 1 != grad.shape[axis]]
            return build.contract(grad, other, over) if over else grad * other
        case "gather" if place == 0:
            return _scattered(stage, grad)
        case "scatter" if place == 0 and stage.step == "sum":
            return build.gather(grad, stage.args[1], stage.axis)
        case "reduce" if stage.step == "sum":
            return broadcast(grad, arg.shape)
        case "reduce" if stage.step == "prod":
            return grad * _product_of_others(arg, stage.axes)
        case "reduce":
            is_extreme = apply("same", arg, stage)
            return grad * is_extreme / build.reduce("sum", is_extreme, stage.axes)
        case "scan" if stage.step == "sum":
            backwards = build.scan("sum", build.sliced(grad, stage.axis, _REVERSED), stage.axis)
            return build.sliced(backwards, stage.axis, _REVERSED)
        case "rank" | "gather" | "scatter" if stage.kind == "rank" or place == 1:
            return None
    raise InputError(
        f"The gradient of {stage.step or stage.name} ({stage.origin}) is not known here. "
        "Write the function in PyTorch or JAX, which differentiate it themselves."
    )


def _through_step(stage: Stage, place: int, grad: Stage) -> Stage | None:
    slopes = ELEMENTWISE[stage.step].slopes
    if stage.step == "where":  # a product with zero would keep the other side's NaN
        sides = (grad, 0) if place == 1 else (0, grad)
        return apply("where", stage.args[0], *sides) if place else None
    if place >= len(slopes):
        return None
    slope = slopes[place](apply, stage, *stage.args)
    return grad * slope if isinstance(slope, Stage) else grad if slope == 1 else -grad


def _product_of_others(x: Stage, axes: Sequence[int]) -> Stage:
    is_zero = apply("same", x, 0)
    factors = apply("where", is_zero, 1, x)
    no_other_zero = apply("same", build.reduce("sum", is_zero, axes), is_zero)
    return apply("where", no_other_zero, build.reduce("prod", factors, axes) / factors, 0)


def _scattered(stage: Stage, grad: Stage) -> Stage:
    """Axes that only the index has are joined to the one that it picks along."""
    (x, index), axis = stage.args, stage.axis
    extra = [a for a in range(x.ndim) if a != axis and x.shape[a] == 1 != index.shape[a]]
    others = [a for a in range(x.ndim) if a != axis and a not in extra]

    def joined(part: Stage) -> Stage:
        moved = arrange(part, [*others, axis, *extra])
        return build.reshape(moved, (*moved.shape[: len(others)], -1))

    sums = build.scatter("sum", joined(grad), joined(index), -1, x.shape[axis])
    order = [*others, axis]
    return arrange(sums, [order.index(a) if a in order else NEW for a in range(x.ndim)])
