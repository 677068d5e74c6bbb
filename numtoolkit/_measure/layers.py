"""One measure of a tensor's errors, ready to be looked at again and again."""

import threading
from collections.abc import Callable

import numpy as np

from numtoolkit._engine.boxes import Box, flat_indices, slices, whole
from numtoolkit._measure.elements import Elements
from numtoolkit._measure.measures import Measure
from numtoolkit._measure.pooling import Pool, View, from_keys, to_keys

_POOLED = 1 << 20  # elements pooled at a time, which keeps temporary arrays small


class Layer:
    """Keeps each element's key, unless they are too many: then every question is a pass."""

    def __init__(self, elements: Elements, measure: Measure) -> None:
        self.elements, self.measure = elements, measure
        self._keys = keys = np.empty(elements.shape, np.uint32) if elements.is_small else None
        if keys is not None:
            elements.visit(lambda t: keys.__setitem__(slices(t.box), to_keys(measure.of(t))))

    def _feed(self, box: Box, take: Callable[[Box, np.ndarray], object]) -> None:
        if (keys := self._keys) is None:
            self.elements.visit(lambda t: take(t.box, to_keys(self.measure.of(t))), box=box)
        else:
            self.elements.over_tiles(box, lambda part: take(part, keys[slices(part)]), _POOLED)

    def pool(self, view: View, most: tuple[int, int]) -> Pool:
        pool = Pool(view, self.measure, most)
        self._feed(view.box, pool.add)
        return pool

    def count_above(self, size: float) -> int:
        """NaN is above everything."""
        counts, limit = [], to_keys(np.array([-size]))[0]
        self._feed(
            whole(self.elements.shape), lambda _, k: counts.append(np.count_nonzero(k > limit))
        )
        return int(sum(counts))

    def worst(self, box: Box, count: int) -> list[tuple[tuple[int, ...], float]]:
        """The index and error of the worst elements in `box`, none of them exact."""
        shape, lock = self.elements.shape, threading.Lock()
        found: list[tuple[int, int]] = []  # (-key, flat index), in order

        def take(part: Box, keys: np.ndarray) -> None:
            flat = keys.ravel()
            picked = np.flatnonzero(flat >= (-found[-1][0] if len(found) == count else 2))
            if len(picked) > count:
                sizes = flat[picked]
                cut = np.partition(sizes, -count)[-count]
                picked = np.append(picked[sizes > cut], picked[sizes == cut][:count])
            places = flat_indices(part, picked, shape).tolist()
            more = [(-key, i) for key, i in zip(flat[picked].tolist(), places, strict=True)]
            with lock:
                found[:] = sorted(found + more)[:count]

        self._feed(box, take)
        errors = from_keys(np.array([-key for key, _ in found], np.uint32)).tolist()
        indices = [tuple(map(int, np.unravel_index(place, shape))) for _, place in found]
        return list(zip(indices, errors, strict=True))
