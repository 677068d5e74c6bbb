"""A formula bound to tensors: all that the engine needs to know."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from numtoolkit._engine.sources import Box, Placed, Source, gather, read
from numtoolkit._engine.tensors import device_number, is_resident
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import EXTENDED
from numtoolkit._floats.formats import FLOAT64, Format, format_of
from numtoolkit._floats.printed import Uncertainty
from numtoolkit._floats.store import Store
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._interpreters.budget import Budget, Outlook
from numtoolkit._interpreters.modelled import Modelled

ACTUAL = "actual"


@dataclass(frozen=True, eq=False)
class Problem:
    """Every source has the rank of `shape`, and along each axis its length or length 1.

    A row is what lies along `axes`. Without them, each element is a row. For a contraction,
    `shape` is (..., M, N, K), and no tensor has all of it.
    """

    formula: FormulaNode
    inputs: Mapping[str, Source]
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    working: Format
    store: Store
    actual: Source | None = None
    uncertainty: Mapping[str, Uncertainty] = field(default_factory=dict)
    is_comparison: bool = False  # the formula is a given reference, so every element has an answer
    outlook: Outlook = "likely"

    def but(self, **changes: Any) -> "Problem":
        return replace(self, **changes)

    @property
    def kept_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.axes)

    @property
    def row_length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.kept_axes)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """With length 1 along the reduced axes, where the output has one value a row."""
        reduced = () if self.formula.varies else self.axes
        return tuple(1 if axis in reduced else size for axis, size in enumerate(self.shape))

    @cached_property
    def is_contraction(self) -> bool:
        """Whether a `dot` pairs each of M rows with each of N columns, as a matrix product does."""
        rank = len(self.shape)
        if rank < 3 or self.axes != (rank - 1,) or self.formula.varies:
            return False

        def is_broadcast(operand: FormulaNode, axis: int) -> bool:
            return all(self.inputs[n.name].shape[axis] == 1 for n in operand.find("input"))

        pairs = (dot.args for dot in self.formula.find("dot"))
        return any(is_broadcast(left, -2) and is_broadcast(right, -3) for left, right in pairs)

    @property
    def elements_held(self) -> int:
        """How many values a step computes. A contraction never holds its single products."""
        return math.prod(self.output_shape if self.is_contraction else self.shape)

    @property
    def has_stored_rows(self) -> bool:
        """Whether rows lie in a tensor, so that a kernel can overrun one or take another axis."""
        return bool(self.axes) and not self.is_contraction

    @property
    def adds_in_blocks(self) -> bool:
        """Whether kernels walk a row block by block, instead of sharing it among threads."""
        return self.is_contraction

    @property
    def is_quick_in_order(self) -> bool:
        """Whether adding in a given order costs about as much as adding in any. BLAS takes none."""
        return not self.is_contraction

    @property
    def everything(self) -> Box:
        return tuple(slice(0, size) for size in self.shape)

    @cached_property
    def sources(self) -> dict[str, Source]:
        """All that a pass reads."""
        used = {node.name: self.inputs[node.name] for node in self.formula.find("input")}
        return used if self.actual is None else used | {ACTUAL: self.actual}

    @cached_property
    def _tensors(self) -> list[Any]:
        return [s.tensor if isinstance(s, Placed) else s for s in self.sources.values()]

    @cached_property
    def is_resident(self) -> bool:
        """Whether the largest tensor is on a GPU."""
        return is_resident(max(self._tensors, key=lambda tensor: math.prod(tensor.shape)))

    @property
    def spans_devices(self) -> bool:
        return len({device_number(tensor) for tensor in self._tensors if is_resident(tensor)}) > 1

    @cached_property
    def _has_long_integers(self) -> bool:
        # A label is held in its own type, and only meets positions, which float64 holds.
        labels = {n.name for n in self.formula.find("input") if n.held_in and n.held_in.is_integer}
        names = (name for name in self.inputs if name.isidentifier() and name not in labels)
        data = [format_of(self.inputs[name].dtype) for name in names]
        formats = data if self.formula.gives_positions else [*data, self.store.format]
        return any(fmt.precision > FLOAT64.precision for fmt in formats)

    @cached_property
    def carrier(self) -> np.dtype[Any]:
        """The dtype of the reference: wider than float64 where float64 would be no better."""
        computes = any(node.rounds for node in self.formula.nodes)
        wide = self._has_long_integers or (computes and self.working is FLOAT64)
        return EXTENDED if wide else np.dtype(np.float64)

    def refuse_unrepresentable(self) -> None:
        """Without a type wider than float64, integers past 2**53 cannot be judged exactly."""
        if EXTENDED.itemsize > 8 or not self._has_long_integers:
            return
        host = self.on_host()
        for name, source in {**host.inputs, ACTUAL: host.actual}.items():
            if isinstance(source, np.ndarray) and source.dtype.kind in "iu":
                largest = max(int(source.max(initial=0)), -int(source.min(initial=0)))
                if largest > 2**53:
                    raise InputError(
                        f"`{name}` reaches {largest} in size, and NumPy on this platform has no "
                        "type that holds that exactly beside fractions. Run this case on Linux."
                    )

    def budget(self) -> Budget:
        return Budget(self.formula, self.working, self.carrier, np, self.outlook, self.uncertainty)

    def model(self) -> Modelled:
        """The NumPy replay of the kernel that the formula's annotations describe."""
        rounds = not self.working.is_integer and any(node.rounds for node in self.formula.nodes)
        return Modelled(
            self.formula, self.working, np.dtype(np.float64) if rounds else self.carrier
        )

    def on_host(self) -> "Problem":
        """The same, with plain NumPy views for sources. Tensors on a device are downloaded."""

        def fetch(source: Any) -> Any:
            return source.on_host() if isinstance(source, Placed) else source

        inputs = {name: fetch(source) for name, source in self.inputs.items()}
        return self.but(inputs=inputs, actual=fetch(self.actual))

    def within(self, box: Box) -> "Problem":
        """The rows that pass through `box`, whole. Host tensors are not copied."""
        box = tuple(self.everything[a] if a in self.axes else part for a, part in enumerate(box))
        shape = tuple(len(range(*p.indices(n))) for p, n in zip(box, self.shape, strict=True))
        inputs = {name: read(source, box) for name, source in self.inputs.items()}
        actual = None if self.actual is None else read(self.actual, box)
        return self.but(inputs=inputs, shape=shape, actual=actual)

    def rows_of(self, outputs: np.ndarray) -> np.ndarray:
        """The number of the row that each flat index into the output belongs to."""
        if not self.kept_axes:
            return np.zeros(len(outputs), np.intp)
        index = np.unravel_index(outputs, self.output_shape)
        kept = self.kept_axes
        return np.ravel_multi_index([index[a] for a in kept], [self.shape[a] for a in kept])

    def gather_rows(self, source: Source, rows: np.ndarray) -> np.ndarray:
        """Some rows of `source`, as (rows, length); (rows, 1) if it has one value a row."""
        grid: dict[int, np.ndarray] = {}
        along = np.arange(self.row_length)[None, :]
        for axes, numbers in ((self.kept_axes, rows[:, None]), (self.axes, along)):
            if axes:
                parts = np.unravel_index(numbers.ravel(), [self.shape[axis] for axis in axes])
                grid |= {
                    a: part.reshape(numbers.shape) for a, part in zip(axes, parts, strict=True)
                }
        picked = np.atleast_2d(gather(source, tuple(grid[axis] for axis in sorted(grid))))
        return np.ascontiguousarray(np.broadcast_to(picked, (len(rows), picked.shape[1])))

    def rows(self, rows: np.ndarray) -> "Problem":
        """A two-dimensional copy of some rows."""
        return self.but(
            inputs={name: self.gather_rows(source, rows) for name, source in self.inputs.items()},
            shape=(len(rows), self.row_length),
            axes=(1,),
            actual=None if self.actual is None else self.gather_rows(self.actual, rows),
        )
