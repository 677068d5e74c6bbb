"""The kernel wraps, saturates or gives NaN where the case says otherwise."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from numtoolkit._floats.formats import FORMATS
from numtoolkit._graph.nodes import Node, apply
from numtoolkit._graph.patterns import bare
from numtoolkit._graph.structure import number_in
from numtoolkit._hypotheses.hypothesis import Fault, Hypothesis, at, instead
from numtoolkit._hypotheses.sample import Sample


def _propose(sample: Sample) -> Iterator[Hypothesis]:
    if not sample.problem.gives_positions:
        yield from _saturating_early(sample)
        yield from _not_saturating(sample)
        yield from _beyond_the_range(sample)


def _clamped(x: Node, lowest: float, largest: float) -> Node:
    return apply("maximum", apply("minimum", x, largest), lowest)


def _beyond_the_range(sample: Sample) -> Iterator[Hypothesis]:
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
    unclamped = replace(store, overflow="wrap" if fmt.is_integer else "default")
    clamped, loose = replace(store, overflow="clamp"), words[unclamped.overflow]
    ways = [
        (loose, root, unclamped),
        ("saturate", root, clamped),
        (f"saturate above but {loose} below", apply("minimum", root, fmt.largest), unclamped),
        (f"saturate below but {loose} above", apply("maximum", root, fmt.lowest), unclamped),
        (f"saturate at ±{fmt.largest:g}", apply("maximum", root, -fmt.largest), clamped),
    ]
    if fmt.is_integer:
        ways.append((f"become {fmt.lowest}", apply("where", beyond, fmt.lowest, root), clamped))
    else:
        is_infinite = apply("equal", apply("abs", root), math.inf)
        kept = apply("where", is_infinite, root, _clamped(root, fmt.lowest, fmt.largest))
        ways.append(("saturate unless infinite", kept, unclamped))
    subject = f"values outside {fmt}'s range"
    expected = f"where the case says that they {words[store.overflow]}"
    for rank, (what, model, other) in enumerate(ways):
        yield instead(root, model, f"{subject} {what}, {expected}", prior + rank / 4, store=other)
    yield instead(
        root,
        apply("where", beyond, sample.observed, root),
        f"{subject} are stored in some other way, {expected}",
        prior + 1,
        store=clamped if fmt.is_integer else unclamped,
        fingerprint="Only the elements whose true value is out of range are wrong.",
    )


def _not_saturating(sample: Sample) -> Iterator[Hypothesis]:
    """Yield NaN for overflow, where a function clamps to a float8's range as it casts."""
    fmt, last = sample.format, bare(sample.problem.last)
    inner = last
    while inner.is_map("minimum", "maximum") and abs(number_in(inner.args[1]) or 0) == fmt.largest:
        inner = bare(inner.args[0])
    if inner is not last and fmt.has_nan and not fmt.has_infinity:
        detail = f"values outside {fmt}'s range become NaN, where the function saturates"
        yield at([last], lambda _: inner, detail, 1)


def _saturating_early(sample: Sample) -> Iterator[Hypothesis]:
    """Yield a clamp at another type's limit, such as 240 for 448 among the float8s."""
    limits, output = np.unique(abs(sample.actual[sample.failing])), sample.format
    if (
        sample.reductions
        or len(limits) != 1
        or not 1 < (limit := float(limits[0])) < output.largest
    ):
        return
    for fmt in (fmt for fmt in FORMATS.values() if fmt.largest == limit):
        yield instead(
            sample.root,
            _clamped(sample.root, -limit, limit),
            f"values saturate at ±{limit:g}, the end of {fmt}'s range and not of {output}'s",
            4,
            fix=f"Clamp to {output}'s own range.",
        )


FAULT = Fault(
    "overflow_policy",
    "convention",
    "Treat both ends of the range as the case says; or, if this way is meant, set `clamp=`.",
    _propose,
    fix_in_a_function="Treat both ends of the range as the function does; or, if the kernel's way"
    " is meant, clamp there too.",
    leaves_blanks=True,
)
