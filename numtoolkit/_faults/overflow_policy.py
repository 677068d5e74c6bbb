"""The kernel wraps, saturates or gives NaN where the case says otherwise."""

import math
from dataclasses import replace

import numpy as np

from numtoolkit._floats.formats import FORMATS
from numtoolkit._graph.nodes import apply
from numtoolkit._graph.patterns import bare
from numtoolkit._graph.structure import clamped, number_in
from numtoolkit._hypotheses import Hypothesis, Proposals, Sample, at, fault


@fault(
    "convention",
    "Treat both ends of the range as the case says; or, if this way is meant, set `clamp=`.",
    fix_in_a_function="Treat both ends of the range as the function does; or, if the kernel's way"
    " is meant, clamp there too.",
    leaves_blanks=True,
)
def overflow_policy(sample: Sample) -> Proposals:
    if not sample.problem.gives_positions:
        yield from _saturating_early(sample)
        yield from _not_saturating(sample)
        yield from _beyond_the_range(sample)


def _beyond_the_range(sample: Sample) -> Proposals:
    store, fmt, root = sample.problem.store, sample.format, sample.root
    # Past the end of the range, or on its one value that has no negative.
    beyond = apply("maximum", root < max(fmt.lowest, -fmt.largest), root > fmt.largest)
    if not (is_beyond := sample.exact(beyond) > 0).any():
        return
    # A reduction whose true value is infinite has not overflowed: suspect its start value first.
    is_overflow = not sample.reductions or (is_beyond & np.isfinite(sample.exact(root))).any()
    prior = 1 if is_overflow else 5
    natural = "become infinite" if fmt.has_infinity else "become NaN"
    words = {"clamp": "saturate", "wrap": "wrap around", "default": natural}
    plain = replace(store, overflow="wrap" if fmt.is_integer else "default")
    saturating, loose = replace(store, overflow="clamp"), words[plain.overflow]
    ways = [
        (loose, root, plain),
        ("saturate", root, saturating),
        (f"saturate above but {loose} below", apply("minimum", root, fmt.largest), plain),
        (f"saturate below but {loose} above", apply("maximum", root, fmt.lowest), plain),
        (f"saturate at ±{fmt.largest:g}", apply("maximum", root, -fmt.largest), saturating),
    ]
    if fmt.is_integer:
        ways.append((f"become {fmt.lowest}", apply("where", beyond, fmt.lowest, root), saturating))
    else:
        is_infinite = apply("equal", apply("abs", root), math.inf)
        kept = apply("where", is_infinite, root, clamped(root, fmt.lowest, fmt.largest))
        ways.append(("saturate unless infinite", kept, plain))
    subject = f"values outside {fmt}'s range"
    expected = f"where the case says that they {words[store.overflow]}"
    for rank, (what, model, other) in enumerate(ways):
        detail = f"{subject} {what}, {expected}"
        yield Hypothesis(detail, {root: model}, prior + rank / 4, store=other)
    yield Hypothesis(
        f"{subject} are stored in some other way, {expected}",
        {root: apply("where", beyond, sample.observed, root)},
        prior + 1,
        store=saturating if fmt.is_integer else plain,
        fingerprint="Only the elements whose true value is out of range are wrong.",
    )


def _not_saturating(sample: Sample) -> Proposals:
    """Yield NaN for overflow, where a function clamps to a float8's range as it casts."""
    fmt, last = sample.format, bare(sample.problem.last)
    inner = last
    while inner.is_map("minimum", "maximum") and abs(number_in(inner.args[1]) or 0) == fmt.largest:
        inner = bare(inner.args[0])
    if inner is not last and fmt.has_nan and not fmt.has_infinity:
        detail = f"values outside {fmt}'s range become NaN, where the function saturates"
        yield at([last], inner, detail, 1)


def _saturating_early(sample: Sample) -> Proposals:
    """Yield a clamp at another type's limit, such as 240 for 448 among the float8s."""
    limits, own = np.unique(abs(sample.actual[sample.failing])).tolist(), sample.format
    for fmt in FORMATS.values() if not sample.reductions else ():
        if limits == [limit := fmt.largest] and 1 < limit < own.largest:
            detail = f"values saturate at ±{limit:g}, the end of {fmt}'s range and not of {own}'s"
            model = clamped(sample.root, -limit, limit)
            yield Hypothesis(detail, {sample.root: model}, 4, fix=f"Clamp to {own}'s own range.")
