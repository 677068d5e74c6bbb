"""The kernel has another constant: a factor, an epsilon, a zero point."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from numtoolkit._hypotheses.programs.change import Change, Fit, ProgramFault, at, with_operand
from numtoolkit._hypotheses.programs.paths import operand
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import TILES
from numtoolkit._hypotheses.programs.words import constant, formula
from numtoolkit._program import composites
from numtoolkit._program.stages import Origin, Stage, apply, number, walk
from numtoolkit._program.structure import (
    inputs_of,
    number_in,
    unviewed,
)

_LOG2E = 1 / math.log(2)
_FACTORS = {-1.0: "", 2.0: "", 0.5: "", _LOG2E: "log2(e)", 1 / _LOG2E: "ln(2)"}
_GUARD = 1e-2  # a constant below this is an epsilon, which libraries set differently


def _propose(sampled: SampledOutput) -> Iterator[Change | Fit]:
    numbers = [s for s in sampled.stages if s.kind == "number" and s in sampled.carries_data]
    for value in dict.fromkeys(s.value for s in numbers if math.isfinite(s.value) and s.value):
        same = [stage for stage in numbers if stage.value == value]
        lines = {s.origin: [one for one in same if one.origin == s.origin] for s in same}
        for group in (*lines.values(), *[same] * (len(lines) > 1)):
            yield _constant(sampled, group)
            uses = [use for stage in group for use in sampled.readers[stage]]
            for use in uses if 1 < len(uses) <= 4 else ():
                yield _constant(sampled, group, use)
    kinds = ("reduce", "contract", "scan", "scatter")
    for group in sampled.sites(lambda s: s.kind in kinds and sampled.computes(s)):
        yield _factor(group, formula(group[0]), 4)
    yield _factor([sampled.root], "the output", 3.5)
    for tensor in (one for one in sampled.tensors if one in sampled.carries_data):
        yield _factor([tensor], formula(tensor), 5)
        yield _offset(tensor, sampled.first_use(tensor))
    for group in sampled.sites(lambda s: s.kind == "map" and sampled.computes(s)):
        yield from _misplaced(group)
        yield from _counts(sampled, group)


def _constant(sampled: SampledOutput, group: list[Stage], use: Stage | None = None) -> Fit:
    right = group[0].value
    usual = {1.0: "", 0.0: "", -right: "", right**2: "its square", 1 / right: "its reciprocal"}
    usual |= {right * _LOG2E: "log2(e) times it", right / _LOG2E: "it without log2(e)"}
    usual |= {abs(right) ** 0.5: "its square root", right * 2: "", right / 2: ""}
    for count in (count for count in (right, 1 / right) if abs(count - round(count)) < 1e-6):
        others = {round(count) - 1, round(count) + 1, 1 << int(abs(count)).bit_length()}
        others |= {math.ceil(count / tile) * tile for tile in TILES[:5]}
        usual |= {float(n) if count == right else 1 / n: "" for n in others if n}
    if abs(right) < _GUARD:
        usual |= {10.0**-power: "" for power in range(2, 13)}
    reader = use or sampled.readers[group[0]][0]

    def make(value: float) -> Change:
        name = f", {usual[value]}," if usual.get(value) else ""
        shown = constant(value)
        detail = f"the kernel has {shown}{name} for the {constant(right)} in {formula(reader)}"
        if use is None:
            return replace(at(group, lambda s: s.but(value=value), detail, 0), origin=reader.origin)
        place = next(p for p, arg in enumerate(use.args) if arg in group)
        return at([use], lambda s: with_operand(s, place, number(value)), detail, 0)

    return Fit(make, right, usual, 2 + 0.5 * (use is not None))


def _factor(group: list[Stage], words: str, rarity: float) -> Fit:
    def make(value: float) -> Change:
        shown = constant(value, _FACTORS.get(value, ""))
        return at(group, lambda s: s * value, f"{words} is multiplied by {shown}", 0)

    return Fit(make, 1.0, _FACTORS, rarity)


def _offset(tensor: Stage, origin: Origin | None) -> Fit:
    def make(value: float) -> Change:
        detail = f"{constant(value)} is added to `{tensor.name}`"
        return Change(detail, {tensor: lambda s: s + value}, 0, origin)

    return Fit(make, 0.0, dict.fromkeys((1.0, -1.0, 8.0, -8.0, 128.0, -128.0), ""), 4)


def _misplaced(group: list[Stage]) -> Iterator[Change]:
    first = group[0]
    if first.is_map("exp", "log", "exp2", "log2"):
        other = first.step.removesuffix("2") if "2" in first.step else f"{first.step}2"
        detail = f"{other} stands in for {first.step}, without the factor log2(e)"
        yield at(group, lambda s: s.but(step=other), detail, 1.5)
    if first.is_map("sqrt", "rsqrt") and operand(first, 0).is_map("add"):
        for place in (0, 1):
            if number_in(operand(first, 0).args[place]) is not None:
                detail = "the epsilon is added to the square root, and not under it"
                yield at(group, partial(_outside_the_root, place), detail, 2)
    for place in range(first.is_map("div"), 2) if first.is_map("mul", "div") else ():
        scale = first.args[place]
        if number_in(scale) is None and unviewed(scale).size < first.size:
            for power, words in ((-1, "inverted"), (2, "applied twice")):
                edit = partial(_raised, place, power)
                yield at(group, edit, f"the scale {formula(scale)} is {words}", 2.5)


def _counts(sampled: SampledOutput, group: list[Stage]) -> Iterator[Change]:
    """A mean over some elements is divided by the number of all, masked or padded ones too."""
    if not group[0].is_map("div") or number_in(divisor := group[0].args[1]) is not None:
        return
    if divisor in sampled.whole or not inputs_of(divisor):
        sums = (s for s in walk([divisor]) if s.kind == "reduce")
        counts = {s.args[0].size // s.size for s in sums} | {sampled.value(divisor).max(initial=1)}
        for count in counts:
            detail = f"the kernel divides by {count:g}, not by the count {formula(divisor)}"
            yield at(group, lambda s, n=count: with_operand(s, 1, number(n)), detail, 2.5)


def _outside_the_root(place: int, root: Stage) -> Stage:
    inner = operand(root, 0)
    result: Stage = apply("sqrt", inner.args[1 - place]) + inner.args[place]
    return result if root.step == "sqrt" else apply("div", 1, result)


def _raised(place: int, power: int, stage: Stage) -> Stage:
    return with_operand(stage, place, composites.power(stage.args[place], power))


FAULT = ProgramFault(
    "wrong_scale",
    "wrong",
    "Check the constants and parameters that reach the kernel against that step's.",
    _propose,
)
