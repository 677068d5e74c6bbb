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
    failing = shrinker.smallest
    for candidate, description in (*_shorter(failing), *_altered(failing)):
        if (case := shrinker.passing(candidate)) is not None:
            return Neighbour(description, case)
    return None


def _shorter(failing: Candidate) -> Iterator[tuple[Candidate, str]]:
    long = [
        axis for axis in sorted(failing.independent + failing.reduced) if failing.shape[axis] > 1
    ]
    for axis in sorted(long, key=lambda axis: -failing.shape[axis]):
        shorter = failing.take(axis, np.sort(by_importance(failing, axis)[:-1]))
        (name, length), (_, less) = failing.shown(axis), shorter.shown(axis)
        which = f" of {name}" if len(long) > 1 or name != f"axis {axis}" else ""
        yield shorter, f"fails at length {length}{which}, passes at {less}"


def _altered(failing: Candidate) -> Iterator[tuple[Candidate, str]]:
    """With an input's last non-zero value moved by one step either way, or zeroed."""
    for name in failing.simplifiable:
        tensor = failing.inputs[name]
        for position in np.flatnonzero(tensor)[-1:]:
            pattern = int(bits_of(tensor).flat[position])
            patterns = 1 << format_of(tensor.dtype).bits
            element = name + subscript(np.unravel_index(position, tensor.shape))
            for other in ((pattern - 1) % patterns, (pattern + 1) % patterns, 0):
                altered = tensor.copy()
                bits_of(altered).flat[position] = other
                old, new = tensor.flat[position], altered.flat[position]
                description = f"fails with {element} = {old!s}, passes with {new!s}"
                yield failing.with_input(name, altered), description
