"""What can be said of errors that no model explains."""

import math
from collections.abc import Iterator

import numpy as np

from numtoolkit._engine.programs.boxes import demands
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._hypotheses.programs.terms import TILES
from numtoolkit._search.programs.search import Search
from numtoolkit._wording import listing, share

_UNEVEN = 4  # times the median, from which an index stands out


def described(search: Search) -> Iterator[str]:
    sampled = search.sampled
    if sampled.root.size > 1:
        yield f"The failing elements {sampled.pattern.words()}."
        yield from _along_axes(sampled)
        yield from _inputs_read(sampled)
    yield from _size(sampled)
    if (nearest := search.nearest) is not None:
        origin = f" ({nearest.change.origin})" if nearest.change.origin else ""
        yield (
            f"The nearest model, which does not account for every element or rests on too few, is "
            f"{nearest.fault.cause}: {nearest.change.detail}{origin}."
        )
    if search.tried and not search.timed_out:
        yield f"Ruled out, in the forms that are known: {listing(sorted(search.tried), 20)}."


def _along_axes(sampled: SampledOutput) -> Iterator[str]:
    outside = sampled.outside
    for axis, hit in sampled.pattern.hit.items():
        length = outside.shape[axis]
        tile = next((t for t in sorted(TILES, reverse=True) if hit[0] % t == 0 and t > 4), None)
        if hit[0] and tile and len(hit) > 1:
            yield f"Along axis {axis} they start at {hit[0]:,}, the edge of a tile of {tile}."
        elif len(hit) == length > 1:
            rates = outside.mean(tuple(other for other in range(outside.ndim) if other != axis))
            if rates.max() > _UNEVEN * np.median(rates):
                yield (
                    f"Along axis {axis} they are densest at index {rates.argmax():,}: "
                    f"{share(rates.max())} fail there, and typically {share(np.median(rates))}."
                )


def _inputs_read(sampled: SampledOutput) -> Iterator[str]:
    box = tuple(range(int(hit[0]), int(hit[-1]) + 1) for hit in sampled.pattern.hit.values())
    if len(box) < sampled.root.ndim:
        return
    asked, parts = demands(sampled.root, box, lambda *_: False), []
    for tensor in (tensor for tensor in sampled.tensors if tensor in asked):
        spans = zip(asked[tensor], tensor.shape, strict=True)
        index = [":" if len(p) == n else f"{p.start}:{p.stop}" for p, n in spans]
        parts.append(f"`{tensor.name}{f'[{chr(44).join(index)}]' * (set(index) - {':'} != set())}`")
    if parts:
        yield f"Those elements depend on {listing(parts, 8)}."


def _size(sampled: SampledOutput) -> Iterator[str]:
    actual, truth = sampled.actual[sampled.outside].astype(float), sampled.truth[sampled.outside]
    is_finite = np.isfinite(actual) & np.isfinite(truth)
    if not is_finite.all():
        yield f"In {share(1 - is_finite.mean())} of them, the output or the truth is not finite."
    actual, truth = actual[is_finite], truth[is_finite]
    if (size := np.sum(truth**2)) and len(truth) > 3:
        error = math.sqrt(np.sum((actual - truth) ** 2) / size)
        yield f"There the errors are about {error:.2g} times the true values."
