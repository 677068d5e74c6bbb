"""A case's tensors in a form that can be cut, whatever the op."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._engine.main_pass import is_diagnosed_on_gpu
from numtoolkit._engine.sources import part_of
from numtoolkit._engine.tensors import native
from numtoolkit._floats.arrays import Shape
from numtoolkit._results.comparison import Comparison

Selection = slice | np.ndarray
LARGEST_COPIED = 1 << 23  # input elements; more stay in the dump's file, and are not rerun
_OUTPUTS = ("actual", "expected", "indices")


@dataclass(frozen=True, eq=False)
class Origin:
    """Where each position of the common shape was in the original."""

    kept: tuple[range | np.ndarray, ...]  # along each axis; a range costs nothing on a huge one
    merged: Shape = ()  # the axes of `earlier` that were laid end to end along the last of them
    earlier: "Origin | None" = None

    def of(self, index: Sequence[int]) -> Shape:
        uncut = [int(kept[i]) if len(kept) else 0 for kept, i in zip(self.kept, index, strict=True)]
        if self.earlier is None:
            return tuple(uncut)
        lengths = [len(self.earlier.kept[axis]) for axis in self.merged]
        parts = np.unravel_index(uncut[self.merged[-1]], lengths)
        for axis, part in zip(self.merged, parts, strict=True):
            uncut[axis] = int(part)
        return self.earlier.of(uncut)

    def take(self, axis: int, selection: Selection) -> "Origin":
        kept, old = list(self.kept), self.kept[axis]
        if isinstance(old, range) and not isinstance(selection, slice):
            kept[axis] = old.start + selection
        else:
            kept[axis] = old[selection]  # type: ignore[index, assignment]
        return replace(self, kept=tuple(kept))


@dataclass(frozen=True, eq=False)
class Candidate:
    """Every tensor lies along some axes of one shape, so cutting an axis cuts them all."""

    case: Case  # the original
    inputs: Mapping[str, np.ndarray]
    outputs: Mapping[str, np.ndarray]  # as recorded, while only whole rows have been cut
    places: Mapping[str, Shape]
    independent: Shape  # the axes along which each part of the output needs only its own inputs
    reduced: Shape  # the others that may be cut
    origin: Origin

    @classmethod
    def of(cls, case: Case) -> "Candidate":
        geometry = case._plan.geometry
        outputs = {name: t for name in _OUTPUTS if (t := getattr(case, name)) is not None}
        shaped_as_output = {**outputs, **case.inputs}.items()
        places = {
            name: geometry.places[name]
            if name in geometry.places
            else geometry.place_output(name, tensor).axes
            for name, tensor in shaped_as_output
        }
        origin = Origin(tuple(map(range, geometry.shape)))
        apart = tuple(axis for axis in range(len(geometry.shape)) if axis not in geometry.axes)
        tensors = _at_hand(case.inputs, case), _at_hand(outputs, case)
        return cls(case, *tensors, places, apart, geometry.axes, origin)

    def as_recorded(self) -> Case | None:
        """With its part of the dump's output. None if that part does not stand alone."""

        def own(tensor: np.ndarray) -> np.ndarray:
            return tensor.copy() if self.elements <= LARGEST_COPIED else tensor

        inputs = {name: own(tensor) for name, tensor in self.inputs.items()}
        outputs = {name: own(tensor) for name, tensor in self.outputs.items()}
        return self.case._replace(inputs=inputs, destination=None, **outputs)

    def awaiting_output(self) -> Case | None:
        """With zeros that say only each output's type and shape. None if the op refuses it."""

        def blank(name: str) -> np.ndarray | None:
            if (tensor := getattr(self.case, name)) is None:
                return None
            lengths = zip(self.places[name], tensor.shape, strict=True)
            return np.zeros([self.shape[axis] if n > 1 else n for axis, n in lengths], tensor.dtype)

        inputs = {name: tensor.copy() for name, tensor in self.inputs.items()}
        blanks = {"actual": blank("actual"), "indices": blank("indices"), "expected": None}
        return self.case._replace(inputs=inputs, destination=None, **blanks)

    @property
    def perhaps_independent(self) -> Shape:
        """Those of `reduced` along which a part of the recorded output may stand alone."""
        return ()

    def for_running(self) -> "Candidate":
        """Without the recorded outputs, and with printed inputs taken as exact."""
        return replace(self, inputs={n: native(t) for n, t in self.inputs.items()}, outputs={})

    @property
    def shape(self) -> Shape:
        return tuple(map(len, self.origin.kept))

    @property
    def simplifiable(self) -> list[str]:
        """The inputs whose values may be changed."""
        return list(self.inputs)

    @property
    def elements(self) -> int:
        return sum(tensor.size for tensor in self.inputs.values())

    @cached_property
    def nonzero(self) -> int:
        return sum(int(np.count_nonzero(tensor)) for tensor in self.inputs.values())

    def own_axis(self, name: str, tensor: np.ndarray, axis: int) -> int | None:
        """Which axis of the tensor runs along `axis`; None if it is broadcast there."""
        places = self.places[name]
        runs_along = axis in places and tensor.shape[places.index(axis)] == self.shape[axis]
        return places.index(axis) if runs_along else None

    def unfolded(self, name: str, tensor: np.ndarray) -> np.ndarray:
        """With one axis for each of its `places`."""
        return tensor

    def shown(self, axis: int) -> tuple[str, int]:
        """An axis in words, and its length as the user sees it."""
        return f"axis {axis}", self.shape[axis]

    def take(self, axis: int, selection: Selection) -> "Candidate":
        cut = partial(self._cut, axis=axis, selection=selection)
        return self._map(cut, self.origin.take(axis, selection))

    def _cut(self, name: str, tensor: np.ndarray, axis: int, selection: Selection) -> np.ndarray:
        for own, along in enumerate(self.places[name]):  # twice, for a square mask
            if along == axis and tensor.shape[own] == self.shape[axis]:
                tensor = part_of(tensor, (*[slice(None)] * own, selection))
        return tensor

    def row_of(self, index: Shape, errors: Comparison) -> Shape:
        """Where an element of the output is along the independent axes."""
        return tuple(index[axis] for axis in errors._problem.kept_axes)

    def as_row(self) -> str:
        """Which one this is, once the independent axes are cut to one position."""
        first = self.origin.of([0] * len(self.shape))
        shown = (str(at) if axis in self.independent else ":" for axis, at in enumerate(first))
        return f"[{', '.join(shown)}]"

    def source_of(self, name: str, index: Shape) -> Shape:
        """Where an input's element was in the original, but for axes that it is broadcast along."""
        along = dict(zip(self.places[name], index, strict=True))
        place = self.origin.of([along.get(axis, 0) for axis in range(len(self.shape))])
        return tuple(place[axis] for axis in self.places[name])

    def merge(self, axes: Shape) -> "Candidate | None":
        """With `axes` laid end to end along the last of them; None if a tensor spans only some."""
        long = [axis for axis in axes if self.shape[axis] > 1]
        spans = {
            name: [own for axis in long if (own := self.own_axis(name, tensor, axis)) is not None]
            for name, tensor in {**self.inputs, **self.outputs}.items()
        }
        is_partial = any(0 < len(own) < len(long) for own in spans.values())
        if len(long) < 2 or is_partial or 0 in self.shape:
            return None

        def lay(name: str, tensor: np.ndarray) -> np.ndarray:
            if not (own := spans[name]):
                return tensor
            ends = range(-len(own), 0)
            moved = np.moveaxis(tensor, own, ends)
            laid = moved.reshape(*moved.shape[: -len(own)], *[1] * (len(own) - 1), -1)
            return np.moveaxis(laid, ends, own)

        shape = [1 if axis in long else length for axis, length in enumerate(self.shape)]
        shape[long[-1]] = math.prod(self.shape[axis] for axis in long)
        return self._map(lay, Origin(tuple(map(range, shape)), tuple(long), self.origin))

    def _map(self, change: Callable[[str, np.ndarray], np.ndarray], origin: Origin) -> "Candidate":
        inputs = {name: change(name, tensor) for name, tensor in self.inputs.items()}
        outputs = {name: change(name, tensor) for name, tensor in self.outputs.items()}
        return replace(self, inputs=_on_host(inputs), outputs=_on_host(outputs), origin=origin)

    def with_input(self, name: str, tensor: np.ndarray) -> "Candidate":
        return replace(self, inputs={**self.inputs, name: tensor})

    def is_simpler_than(self, other: "Candidate") -> bool:
        """A strict order with no endless descent, so that shrinking ends."""
        if self.elements != other.elements:
            return self.elements < other.elements
        if self.nonzero != other.nonzero:
            return self.nonzero < other.nonzero
        return self._intricacy < other._intricacy

    @cached_property
    def _intricacy(self) -> tuple[int, ...]:
        """Significant bits, then distance from 1, then minus signs, then distance from index 0."""
        totals = np.zeros(4, np.int64)
        for tensor in _on_host(self.inputs).values():
            positions = np.flatnonzero(tensor)
            values = widened(tensor.flat[positions])
            # NaN and the infinities count as more intricate than any number.
            fraction, exponent = np.frexp(np.where(np.isfinite(values), values, 2.0**1023 / 3))
            whole = np.ldexp(abs(fraction), 53).astype(np.int64)
            bits = 53 - np.bitwise_count((whole & -whole) - 1).astype(np.int64)
            totals += [bits.sum(), abs(exponent - 1).sum(), (values < 0).sum(), positions.sum()]
        return tuple(totals.tolist())

    def digest(self) -> bytes:
        summary = hashlib.sha256(repr(self.shape).encode())
        for tensor in (*self.inputs.values(), *self.outputs.values()):
            summary.update(np.ascontiguousarray(bits_of(tensor)).data)
        return summary.digest()


def _on_host(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: t if isinstance(t, np.ndarray) else native(t) for name, t in tensors.items()}


def _at_hand(tensors: Mapping[str, np.ndarray], case: Case) -> dict[str, np.ndarray]:
    """Large ones stay on their device until the first cut, which keeps a row."""
    is_large = is_diagnosed_on_gpu(case._plan.problem)
    return dict(tensors) if is_large else _on_host(tensors)


def widened(tensor: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return tensor.astype(np.float64)


def bits_of(tensor: np.ndarray) -> np.ndarray:
    return native(tensor).view(f"u{tensor.itemsize}")


def standing_out(tensor: np.ndarray) -> np.ndarray:
    """Where the tensor differs from a value that fills most of it; everywhere if none does."""
    bits = bits_of(tensor)
    if not bits.size:
        return np.ones(bits.shape, bool)
    # A value that fills more than half of a tensor is its median.
    differs = np.asarray(bits != np.partition(bits, bits.size // 2, axis=None)[bits.size // 2])
    return differs if 2 * np.count_nonzero(differs) < bits.size else np.ones(bits.shape, bool)
