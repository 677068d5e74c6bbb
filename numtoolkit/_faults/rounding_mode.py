"""The kernel truncates, or breaks ties another way."""

from dataclasses import replace
from functools import partial

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._floats.arrays import Uncertainty
from numtoolkit._floats.formats import FLOAT64
from numtoolkit._floats.rounding import RoundingMode, spacing
from numtoolkit._graph.nodes import Node, apply
from numtoolkit._graph.patterns import bare
from numtoolkit._hypotheses import Hypothesis, Proposals, Sample, as_written, at, fault
from numtoolkit._hypotheses.hypothesis import Edit, on_operand, rounded_to
from numtoolkit._hypotheses.precision import is_conversion

_WORDS: dict[RoundingMode, str] = {  # the commonest first
    "toward_zero": "toward zero",
    "nearest_even": "to nearest, ties to even",
    "nearest_away": "to nearest, ties away from zero",
    "toward_negative": "down",
    "toward_positive": "up",
}
_TO_INTEGERS = {"floor": "down", "ceil": "up", "trunc": "toward zero", "rint": "to nearest"}
_IEEE_FIX = "Use the instruction that rounds to nearest, as IEEE 754 asks."


def _typical(problem: Problem) -> Proposals:
    if problem.store.rounding_mode == "nearest_even" and not problem.gives_positions:
        truncating = replace(problem.store, rounding_mode="toward_zero")
        yield Hypothesis("a truncating store", {}, 2, store=truncating)


@fault(
    "convention",
    "Convert with the rounding that the case names; or, if this one is meant, pass `rounding=`.",
    fix_in_a_function="Round as the function does; or, if the kernel's way is meant, write it "
    "into the function.",
    typical=_typical,
    can_hide=True,
)
def rounding_mode(sample: Sample) -> Proposals:
    if not sample.problem.gives_positions:
        yield from _stores(sample)
        yield from _casts(sample)
        yield from _to_integers(sample)


def _stores(sample: Sample) -> Proposals:
    problem, fmt = sample.problem, sample.format
    store, last, storing = problem.store, problem.last, partial(replace, problem.store)
    instead = f"where the case says {_WORDS[store.rounding_mode]}"
    # These have no parameter for their rounding, and a fast version can mimic a directed one.
    is_ieee = problem.stands_alone and last.op in ("sqrt", "div")
    # Where the output is in the working precision, the last op is what rounds.
    ways: list[dict[Node, Edit]] = [{}]
    if last.rounds and sample.rows:
        ways.append({last: partial(Node.using, format=FLOAT64)})
    for rank, (mode, words) in enumerate(_WORDS.items()):
        detail, other = f"the result is rounded {words}, {instead}", storing(rounding_mode=mode)
        prior, fix = (5, _IEEE_FIX) if is_ieee else (2 if rank < 3 else 5, "")
        for edits in ways if other != store else ():
            yield Hypothesis(detail, edits, prior, last.origin, fix=fix, store=other)
    halves: dict[RoundingMode, str] = {"toward_negative": "floor", "toward_zero": "truncation"}
    for mode, words in halves.items() if fmt.is_integer else ():
        detail = f"the result is the {words} of x + 0.5, {instead}"
        yield at([last], lambda x: x + 0.5, detail, 4, store=storing(rounding_mode=mode))
    if is_conversion(problem) and sample.summary.outside > 1 and _looks_stochastic(sample):
        step = (1.0, 0.0) if fmt.is_integer else (fmt.smallest_subnormal, fmt.epsilon)
        detail = f"the result is rounded by no fixed rule, as in stochastic rounding, {instead}"
        seen = "Every output is one of the true value's two neighbours."
        yield Hypothesis(detail, {}, 8, noise=Uncertainty(*step), fingerprint=seen)


def _looks_stochastic(sample: Sample) -> bool:
    """Each value then takes the farther neighbour as often as it is near it, on either side."""
    reference = sample.judged.reference
    chances = np.nan_to_num(abs(sample.truth - reference) / spacing(reference, sample.format))
    expected = chances[sample.unbiased].mean() * sample.summary.size
    outward = (abs(sample.actual) > abs(reference))[sample.failing]
    is_one_sided = len(outward) >= 8 and outward.mean() in (0, 1)
    is_common = sample.summary.outside > expected / 2
    return bool(abs(sample.judged.ulps).max() < 1 and is_common and not is_one_sided)


def _casts(sample: Sample) -> Proposals:
    """Yield other ways to make the roundings on the way to the result."""
    for site in sample.sites(lambda n: n.kind in ("cast", "convert") and n not in sample.integers):
        first = site[0]
        if first.kind == "cast":
            edit = partial(Node.using, format=first.format, rounding_mode="toward_zero")
            yield at(site, edit, f"the cast to {first.format} truncates", 6.3)
        for mode, words in _WORDS.items() if first.kind == "convert" else ():
            if mode != (first.op or "nearest_even"):
                detail = f"the cast to {first.format} rounds {words}"
                yield at(site, partial(Node.but, op=mode), detail, 4.9)
    if (storage := sample.problem.storage) is not None and not sample.problem.is_bounded:
        truncated = rounded_to(storage, "toward_zero")
        for site in sample.sites(lambda node: node.kind == "contract"):
            detail = f"the operands of {site} are truncated to {storage}"
            yield at(site, lambda n: n.but(args=tuple(map(truncated, n.args))), detail, 6.3)


def _to_integers(sample: Sample) -> Proposals:
    def truncates(node: Node) -> bool:
        is_integer = node.kind == "convert" and node in sample.integers
        return is_integer and node.args[0] not in sample.integers

    for site in sample.sites(lambda node: node.is_map(*_TO_INTEGERS) or truncates(node)):
        x = bare(site[0].args[0])
        is_exponent = any(bare(node).is_map("log2") for node in (x, *x.args))
        rule = ", which is the other rule for a block's scale" if is_exponent else ""
        what = f"{as_written(x)} is rounded"
        for other, words in _TO_INTEGERS.items():
            if other != site[0].op:
                yield at(site, on_operand(0, partial(apply, other)), f"{what} {words}{rule}", 4.2)
        away = on_operand(0, lambda x: apply("trunc", x + 0.5 * apply("sign", x)))
        yield at(site, away, f"{what} with ties away from zero", 4.2)
        yield at(
            site, on_operand(0, lambda x: apply("floor", x + 0.5)), f"{what} with ties up", 4.9
        )
