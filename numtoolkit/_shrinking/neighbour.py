"""The nearest input that passes."""

from collections.abc import Iterator

import numpy as np

from numtoolkit._floats.formats import format_of
from numtoolkit._results.bisection import Neighbour
from numtoolkit._shrinking.candidate import Candidate, bits_of
from numtoolkit._shrinking.cuts import by_importance
from numtoolkit._shrinking.shrinker import Shrinker
from numtoolkit._wording import subscript


def nearest_passing(shrinker: Shrinker) -> Neighbour | None:
    sample = shrinker.smallest
    for candidate, description in (*_shorter(sample), *_altered(sample)):
        if (case := shrinker.passing(candidate)) is not None:
            return Neighbour(description, case)
    return None


def _shorter(sample: Candidate) -> Iterator[tuple[Candidate, str]]:
    long = [axis for axis, length in enumerate(sample.shape) if length > 1]
    for axis in sorted(long, key=lambda axis: -sample.shape[axis]):
        length, which = sample.shape[axis], f" of axis {axis}" if len(long) > 1 else ""
        shorter = sample.take(axis, np.sort(by_importance(sample, axis)[:-1]))
        yield shorter, f"fails at length {length}{which}, passes at {length - 1}"


def _altered(sample: Candidate) -> Iterator[tuple[Candidate, str]]:
    """With an input's last non-zero value moved by one step either way, or zeroed."""
    for name, tensor in sample.inputs.items():
        for position in np.flatnonzero(tensor)[-1:]:
            pattern = int(bits_of(tensor).flat[position])
            patterns = 1 << format_of(tensor.dtype).bits
            element = name + subscript(np.unravel_index(position, tensor.shape))
            for other in ((pattern - 1) % patterns, (pattern + 1) % patterns, 0):
                altered = tensor.copy()
                bits_of(altered).flat[position] = other
                old, new = tensor.flat[position], altered.flat[position]
                description = f"fails with {element} = {old!s}, passes with {new!s}"
                yield sample.with_input(name, altered), description
