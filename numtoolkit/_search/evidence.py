"""Put a diagnosis into words, and say no more than was measured."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._engine import boxes, passes
from numtoolkit._engine.plans import demands
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.replaying import Replay, Tally
from numtoolkit._floats.formats import FLOAT64
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import Origin
from numtoolkit._graph.numerics import Order
from numtoolkit._graph.program import INDICES, SINGLE
from numtoolkit._hypotheses.choosing import portion
from numtoolkit._hypotheses.hypothesis import reduction_words
from numtoolkit._hypotheses.recovery import lone_wrong_sum, recover
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._hypotheses.variants import adds_in_blocks
from numtoolkit._interpreters.variance import Level
from numtoolkit._measure.screen import has_gross_errors
from numtoolkit._results.check import Check
from numtoolkit._results.comparison import index_in
from numtoolkit._results.investigation import Alternative, Investigation
from numtoolkit._search.diagnosis import DESCRIBED
from numtoolkit._search.findings import about
from numtoolkit._search.score import REPLAYED, Trial
from numtoolkit._search.search import FITTED, Diagnosis
from numtoolkit._wording import amount, counted, listing, share

_MOST_TELLING = 0.9  # of the failing elements, that a replay must give
_PLAINLY_SMALL = 4  # ULPs
_UNEVEN = 4  # times the median, from which an index stands out
_LARGEST_COUNTED = 1 << 24  # elements, for counting the failures at each index
_TILES = tuple(2**power for power in range(12, 2, -1))


def within_a_level(check: Check) -> Investigation:
    problem, outputs = check.comparison._problem, check._outputs.values()
    kernel = {
        Level.WORKING: f"works in {problem.working} throughout",
        Level.OPERANDS: f"rounds only the operands of its products to {problem.storage}",
        Level.SCALED_OPERANDS: f"rounds a product's operands to {problem.storage}, once scaled",
        Level.DECLARED: "rounds to a narrow type wherever your reference does",
    }[max(one.level for one in outputs)]
    size = sum(one.comparison.size for one in outputs)
    exact = sum(one.comparison.correctly_rounded * one.comparison.size for one in outputs)
    return about(
        check,
        observations=tuple(_about_opaque_steps(check.case)),
        evidence=f"This is consistent with a kernel that {kernel}.",
        replay=exact / size if size else 1.0,
        healthy_replay=exact / size if size else 1.0,
    )


def finding_of(check: Check, diagnosis: Diagnosis, is_first: bool) -> Investigation:
    """Return the finding of the output's first cause, or of one in what the others leave."""
    sample, summary = diagnosis.sample, diagnosis.sample.summary
    is_of_the_output = check._output != INDICES and is_first and not diagnosis.region
    model = sample.problem.but(root=diagnosis.healthy)
    healthy = _replayed(sample, model)
    part = "" if healthy.size == summary.size else f" of {healthy.size:,} sampled elements"
    finding = about(
        check,
        replay=healthy.replay,
        healthy_replay=healthy.replay,
        evidence=f"The nearest healthy model reproduces {share(healthy.replay)}{part} bit for bit.",
        observations=tuple(_caveats(check.case, diagnosis, is_first)),
        timed_out=diagnosis.timed_out,
        _model=model if is_of_the_output and sample.rows else None,
    )
    if diagnosis.explanations:
        return _named(finding, diagnosis, is_of_the_output)
    return _unexplained(finding, diagnosis, is_first) if summary.outside else finding


def _replayed(sample: Sample, model: Problem) -> Tally:
    """Return the bits that a model reproduces, of a portion of a large output."""
    if sample.rows is None and model.root is sample.root:
        return Tally(sample.summary.size, sample.summary.correctly_rounded, sample.summary.unjudged)
    box = sample.region or portion(model, DESCRIBED)
    return Replay(model, sample.problem).tally(box, negligible=1.0)


# A cause that is named.


def _named(healthy: Investigation, diagnosis: Diagnosis, is_of_the_output: bool) -> Investigation:
    check, sample = healthy._check, diagnosis.sample
    best, *others = diagnosis.explanations
    tally = best.tally
    # A model that reads the output would reproduce it trivially.
    if tally is None and sample.rows and all(node.name != ACTUAL for node in best.model.nodes):
        tally = _replayed(sample, best.model)
    after_fix, outlook = _after_fix(sample)
    fix = best.hypothesis.fix or best.fault.advice(sample.working, check.case._is_function)
    return replace(
        healthy,
        verdict=best.fault.verdict,
        cause=best.fault.cause,
        detail=_detail(check, best, diagnosis.region),
        support=_support(diagnosis),
        replay=(tally or healthy).replay,
        evidence=" ".join([*_claim(diagnosis), healthy.evidence, *_limits(diagnosis)]),
        fix=f"{fix} {outlook}".strip(),
        max_ulp_after_fix=after_fix,
        alternatives=tuple(Alternative(t.fault.cause, _detail(check, t)) for t in others),
        step=best.hypothesis.origin or _only_step(sample),
        _is_fingerprint=bool(best.hypothesis.fingerprint),
        _model=best.model if tally and is_of_the_output else healthy._model,
    )


def _support(diagnosis: Diagnosis) -> Literal["replayed", "fits", "tied"]:
    best, *others = diagnosis.explanations
    is_replayed = best.whole_replay >= REPLAYED and best.telling_replay >= _MOST_TELLING
    is_sure = not (diagnosis.could_be_chance(best) or diagnosis.is_partial)
    return "tied" if others else "replayed" if is_replayed and is_sure else "fits"


def _detail(check: Check, trial: Trial, region: str = "") -> str:
    detail, origin = trial.hypothesis.detail, trial.hypothesis.origin
    detail += f", but only at {region}" if region else ""
    if origin and (origin.line or check.case._is_function):  # a formula's step is in the detail
        detail += f" ({origin})"
    if check._output == INDICES:
        return f"{'for the indices,' if check.outside else 'the values are right, but'} {detail}"
    is_one_of_several = len(check.case._values) > 1
    return f"in {_label(check.case, check._output)}, {detail}" if is_one_of_several else detail


def _only_step(sample: Sample) -> Origin | None:
    """A model of the whole graph can blame a step only if there is no other."""
    first, *others = {node.origin for node in sample.nodes if not node.is_stored} or {None}
    return None if others else first


def _label(case: Case, output: str) -> str:
    if case._is_backward:
        return f"the gradient of `{output}`"
    return "the output" if output == SINGLE else f"output `{output}`"


def _after_fix(sample: Sample) -> tuple[float | None, str]:
    """Return the largest error of a healthy kernel on these inputs, and the sentence for it."""
    problem = sample.problem
    if not problem.is_bounded or not sample.has_whole_rows:
        return None, ""
    box = portion(problem, DESCRIBED)
    order = None if adds_in_blocks(sample) else Order(256)
    model = problem.but(root=rewrites.accumulated(problem.root, order))
    fixed = passes.summarise_model(problem, model, box)
    if fixed.outside:  # the working precision lacks the range, so a fix must add some
        fixed = passes.summarise_model(problem, model.but(working=FLOAT64), box)
    if fixed.outside:
        return None, ""
    worst = abs(fixed.worst[0].ulps) if fixed.worst else 0.0
    if not worst:
        return worst, "The output would then be exact."
    scope = "" if boxes.lengths(box) == problem.shape else " on a sample of rows"
    if worst > _PLAINLY_SMALL:  # only where terms cancel, and then for every correct kernel
        return worst, f"A model of the mended kernel is within the budget{scope}."
    right = share(fixed.correctly_rounded / (fixed.size - fixed.unjudged))
    return worst, (
        f"A model of the mended kernel is{scope} at most {amount(worst)} ULP off, "
        f"and {right} correctly rounded."
    )


def _claim(diagnosis: Diagnosis) -> Iterator[str]:
    best, size = diagnosis.explanations[0], diagnosis.sample.summary.size
    if (tally := best.tally) is None:
        yield f"Not replayed; it only fits. {best.hypothesis.fingerprint}"
        return
    known = tally.size - tally.unknown
    whole = f"the {known:,} elements" if known > 1 else "the output"
    of = f"of {whole if known == size else f'{known:,} of the elements'} bit for bit"
    if diagnosis.together is not None:
        yield (
            f"With the other cause, a model of this reproduces {share(diagnosis.together)} {of}, "
            "and is within rounding of the rest."
        )
    elif diagnosis.is_partial:
        times = amount(2**best.gain)
        yield f"A model of this makes the typical failing element's error {times} times smaller."
    else:
        left = f" but {tally.unexplained:,}" if tally.unexplained else ""
        rest = f", and is within rounding of all the others{left}"
        rest = rest if tally.replay < REPLAYED else ""
        yield f"A model of this reproduces {share(tally.replay)} {of}{rest}."
        if tally.unexplained and tally.replay >= REPLAYED:
            yield f"It leaves {counted(tally.unexplained, 'element')} unexplained."
        if diagnosis.telling < size / 10 and diagnosis.sample.problem.is_bounded:
            yield (
                f"Only {diagnosis.telling:,} can tell it from a healthy kernel, and it gives "
                f"{share(best.telling_replay)} of those sampled."
            )
        if tally.unknown and best.hypothesis.reads_unknown_memory:
            yield f"The other {tally.unknown:,} depend on memory outside the dump."


def _limits(diagnosis: Diagnosis) -> Iterator[str]:
    (best, *others), sample = diagnosis.explanations, diagnosis.sample
    is_ordered = best.tally and any(node.numerics.accumulator for node in best.model.nodes)
    if diagnosis.region:
        yield "Those figures are of that part alone; the rest is within the budget."
    if not sample.summary.outside:
        yield "The error is inside the budget, but no healthy model comes near it."
    if diagnosis.could_be_chance(best):
        little = f"That is little data for {diagnosis.tried:,} models"
        yield f"{little}, so it could be chance: a larger dump would tell."
    elif is_ordered and sample.rows and sample.rows.count < 4:
        yield "With so few rows, other orders may give the same totals."
    if others:
        yield "These data cannot tell it from what follows; a live kernel may."


# Notes on any finding.


def _caveats(case: Case, diagnosis: Diagnosis, is_first: bool) -> Iterator[str]:
    sample, best = diagnosis.sample, diagnosis.best
    if best and diagnosis.explanations[1:] and best.fault.cause == case._bisected_for:
        yield f"The larger case that this was cut from showed {best.fault.cause}."
    # A bound on a sum is statistical, so say whether any order could give a slight error.
    is_slight = is_first and (best is None or best.fault.verdict == "imprecise")
    has_sums = sample.problem.is_bounded and any(map(rewrites.accumulates, sample.nodes))
    if is_slight and has_sums and sample.summary.outside and not sample.working.is_integer:
        order = f"order of {sample.working} additions could give an error this large"
        if sample.judge("worst").outside.any():
            yield f"No {order}."
        elif best is None or _support(diagnosis) != "replayed":
            leaning = "but only one whose roundings nearly all lean the same way"
            yield f"On the rows sampled, some {order}, {leaning}."


def context(check: Check) -> Iterator[str]:
    """Yield which outputs are wrong, and what could not be searched."""
    case = check.case
    if len(case._values) > 1:
        wrong = [_label(case, name) for name in case._values if check._outputs[name].outside]
        right = [_label(case, name) for name in case._values if not check._outputs[name].outside]
        yield f"Wrong: {listing(wrong)}." + (f" Right: {listing(right)}." if right else "")
    yield from _about_opaque_steps(case)


def _about_opaque_steps(case: Case) -> Iterator[str]:
    if names := sorted({node.name for node in case._program.nodes if node.kind == "opaque"}):
        yield (
            f"There is no rule for {listing(names)}: the library computed it in float64, its "
            "budget comes from perturbing its inputs, and no cause is sought in or before it."
        )


# An error that is unexplained.


def _unexplained(healthy: Investigation, diagnosis: Diagnosis, is_first: bool) -> Investigation:
    check, summary = healthy._check, diagnosis.sample.summary
    detail, evidence = healthy.detail, f"None of {counted(diagnosis.tried, 'model')} fits."
    if not is_first:
        detail = f"no cause explains {counted(summary.outside, 'element')} that the others leave"
    elif len(check.case._values) > 1:
        elements = f"{summary.outside:,} of {counted(summary.size, 'element')}"
        detail = f"{elements} of {_label(check.case, check._output)} outside the error budget"
    return replace(
        healthy,
        verdict="wrong" if has_gross_errors(diagnosis.sample.problem) else "imprecise",
        cause="unexplained",
        detail=detail,
        evidence=f"{evidence} {healthy.evidence}" if is_first else evidence,
        fix="Bisect the case with the live kernel: the smallest failing input often shows why.",
        observations=(*_symptoms(diagnosis), *healthy.observations),
    )


def _symptoms(diagnosis: Diagnosis) -> Iterator[str]:
    """Yield where an unexplained output fails, and how."""
    sample = diagnosis.sample
    pattern, errors = sample.pattern, sample.summary
    if pattern.count == 1:
        yield f"The one failing element is at index {index_in(pattern.shape, pattern.first)}."
    else:
        yield f"The failing elements {pattern.words()}."
        yield from _along_axes(sample)
    yield from _inputs_read(sample)
    if errors.nan_mismatches or errors.infinity_mismatches:
        yield (
            f"{errors.nan_mismatches:,} differ in being NaN, and "
            f"{errors.infinity_mismatches:,} in being infinite."
        )
    yield from _size_and_sign(sample)
    yield from _wrong_sum(sample)
    misses = (t for t in diagnosis.near_misses if t.hypothesis.fitted <= FITTED)
    if miss := next((t for t in misses if t.left_over < 0.5), None):
        origin = f", {miss.hypothesis.origin}" if miss.hypothesis.origin else ""
        yield (
            f"The nearest miss is {miss.fault.cause} ({miss.hypothesis.detail}{origin}). It "
            "explains only part of the output, so there may be a second fault."
        )
    if diagnosis.causes_tried and not diagnosis.timed_out:
        causes = listing(sorted(diagnosis.causes_tried), 30)
        yield f"Models of these causes were tried, and none fits: {causes}."


def _along_axes(sample: Sample) -> Iterator[str]:
    for axis, hit in sample.pattern.hit.items():
        tile = next((tile for tile in _TILES if hit[0] % tile == 0), None)
        if hit[0] and tile and len(hit) > 1:
            yield f"Along axis {axis} they start at {hit[0]:,}, the edge of a tile of {tile}."
        elif len(hit) == sample.shape[axis] > 1 and sample.root.size <= _LARGEST_COUNTED:
            failing = sample.all_failing.reshape(sample.shape)
            rates = failing.mean(tuple(other for other in range(failing.ndim) if other != axis))
            if rates.max() > _UNEVEN * np.median(rates):
                yield (
                    f"Along axis {axis} they are densest at index {rates.argmax():,}: "
                    f"{share(rates.max())} fail there, and typically {share(np.median(rates))}."
                )


def _inputs_read(sample: Sample) -> Iterator[str]:
    box = tuple(range(int(hit[0]), int(hit[-1]) + 1) for hit in sample.pattern.hit.values())
    if len(box) < len(sample.shape) or not sample.shape:
        return
    asked, parts = demands(sample.problem.reshaped(sample.shape).root, box), []
    for tensor in (tensor for tensor in sample.tensors if tensor in asked):
        spans = zip(asked[tensor], tensor.shape, strict=True)
        index = [":" if len(span) == n else f"{span[0]}:{span[-1] + 1}" for span, n in spans]
        parts.append(
            f"`{tensor.name}[{','.join(index)}]`" if {*index} - {":"} else f"`{tensor.name}`"
        )
    if any("[" in part for part in parts):
        yield f"Those elements depend on {listing(parts, 8)}."


def _size_and_sign(sample: Sample) -> Iterator[str]:
    truth = sample.judged.reference[sample.failing]
    error = sample.actual[sample.failing] - truth
    truth, error = truth[np.isfinite(error)], error[np.isfinite(error)]
    if len(truth) > 3 and (size := np.sum(truth**2)):
        ratio = math.sqrt(np.sum(error**2) / size)
        yield f"There the errors are about {ratio:.2g} times the true values."
    for signs, (above, below) in (
        (np.sign(error), ("too high", "too low")),
        (np.sign(error * np.sign(truth)), ("too large in size", "too small in size")),
    ):
        if len(signs) >= 8 and abs(signs.mean()) > 0.8:
            most = share(float((1 + abs(signs.mean())) / 2))
            side = above if signs.mean() > 0 else below
            yield f"They are biased: {most} of those sampled are {side}."
            return


def _wrong_sum(sample: Sample) -> Iterator[str]:
    if (total := lone_wrong_sum(sample)) is None:
        return
    found = recover(sample, total)
    percentages = (100 * found.excess / abs(found.value - found.excess))[sample.failing.any(1)]
    ends = dict.fromkeys(f"{amount(end)}%" for end in (percentages.min(), percentages.max()))
    yield (
        f"Each sampled row is right but for one number, as if {reduction_words([total])} were off "
        f"by {' to '.join(ends)}. Look at that sum, and at what is done with it once for each row."
    )
