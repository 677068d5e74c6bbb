"""The kernel wraps, saturates or gives NaN where the case says otherwise."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from numtoolkit._floats.formats import FORMATS
from numtoolkit._graph.formulas import step
from numtoolkit._hypotheses import selections
from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.sampled_problem import SampledProblem
from numtoolkit._results.hypothesis import Hypothesis


def _replays(sampled: SampledProblem) -> Iterator[Hypothesis]:
    store, fmt, formula = sampled.problem.store, sampled.output, sampled.formula
    # Past the end of the range, or on its one value that has no negative.
    too_low = step("less", formula, max(fmt.lowest, -fmt.largest))
    beyond = step("maximum", too_low, step("less", fmt.largest, formula))
    yield from _saturating_early(sampled)
    yield from _not_saturating(sampled)
    is_beyond = sampled.exact(beyond) > 0
    if not is_beyond.any():
        return
    # A reduction whose true value is infinite has not overflowed: suspect its start value first.
    is_overflow = not sampled.reductions or (is_beyond & np.isfinite(sampled.exact(formula))).any()
    rarity = 1 if is_overflow else 5
    natural = "become infinite" if fmt.has_infinity else "become NaN"
    words = {"clamp": "saturate", "wrap": "wrap around", "default": natural}
    unclamped = replace(store, overflow="wrap" if fmt.is_integer else "default")
    clamped = replace(store, overflow="clamp")
    loose, instead = (
        words[unclamped.overflow],
        f"where the case says that they {words[store.overflow]}",
    )
    kept = step("where", step("equal", step("abs", formula), float("inf")), formula, 0)
    ways = [
        (loose, formula, unclamped),
        ("saturate", formula, clamped),
        (f"saturate above but {loose} below", step("minimum", formula, fmt.largest), unclamped),
        (f"saturate below but {loose} above", step("maximum", formula, fmt.lowest), unclamped),
        (f"saturate at ±{fmt.largest:g}", step("maximum", formula, -fmt.largest), clamped),
    ]
    if fmt.is_integer:
        ways.append((f"become {fmt.lowest}", step("where", beyond, fmt.lowest, formula), clamped))
    else:
        finite = step("maximum", step("minimum", formula, fmt.largest), fmt.lowest)
        ways.append(("saturate unless infinite", step("where", kept, kept, finite), unclamped))
    subject = f"values outside {fmt}'s range"
    for rank, (what, variant, other) in enumerate(ways):
        detail = f"{subject} {what}, {instead}"
        yield Hypothesis(detail, variant, rarity=rarity + rank / 4, changes={"store": other})
    yield Hypothesis(
        f"{subject} are stored in some other way, {instead}",
        step("where", beyond, sampled.observed, formula),
        rarity=rarity + 1,
        changes={"store": clamped if fmt.is_integer else unclamped},
        fingerprint="Only the elements whose true value is out of range are wrong.",
    )


def _not_saturating(sampled: SampledProblem) -> Iterator[Hypothesis]:
    """Yield NaN for overflow, where a function clamps to a float8's range as it casts."""
    fmt, inner = sampled.output, sampled.formula
    while inner.op in ("minimum", "maximum") and abs(inner.args[1].value) == fmt.largest:
        inner = inner.args[0]
    if inner is not sampled.formula and fmt.has_nan and not fmt.has_infinity:
        detail = f"values outside {fmt}'s range become NaN, where the function saturates"
        yield Hypothesis(detail, inner, rarity=1)


def _saturating_early(sampled: SampledProblem) -> Iterator[Hypothesis]:
    """At another type's limit, such as 240 for 448 among the float8s."""
    limits = np.unique(abs(sampled.actual[sampled.failing]))
    if not sampled.reductions and len(limits) == 1 and 1 < limits[0] < sampled.output.largest:
        limit = float(limits[0])
        for fmt in FORMATS.values():
            if limit == fmt.largest:
                yield Hypothesis(
                    f"values saturate at ±{limit:g}, the end of {fmt}'s range and not of "
                    f"{sampled.output}'s",
                    step("maximum", step("minimum", sampled.formula, limit), -limit),
                    rarity=4,
                    fix=f"Clamp to {sampled.output}'s own range.",
                )


FAULT = Fault(
    "overflow_policy",
    "convention",
    "Treat both ends of the range as the case says; or, if this way is meant, set `clamp=`.",
    fix_in_a_function="Treat both ends of the range as the function does; or, if the kernel's way"
    " is meant, clamp there too.",
    replays=_replays,
    applies_to=selections.gives_values,
)
