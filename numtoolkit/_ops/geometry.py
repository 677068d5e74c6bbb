"""How a case's tensors line up with one another."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Shape
from numtoolkit._graph.nodes import Node
from numtoolkit._graph.rows import Rows
from numtoolkit._ops.definition import Definition
from numtoolkit._ops.template import ROW, Template


@dataclass(frozen=True)
class Geometry(Rows):
    """A frame and its rows, with every tensor laid along some of the frame's axes."""

    places: Mapping[str, Shape]  # for each input, where in `shape` each of its own axes lies
    output_axes: Shape  # the same for an output that drops the reduced axes

    @property
    def output_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.output_axes)

    def place_output(self, name: str, given: Shape) -> Shape:
        """Return where in `shape` each axis of an output lies."""
        if given == self.output_shape:
            return self.output_axes
        full = tuple(n if a in self.output_axes else 1 for a, n in enumerate(self.shape))
        # An output can keep reduced axes at length 1 only if some input has every axis.
        may_keep = any(len(own) == len(self.shape) for own in self.places.values())
        if (given == full and may_keep) or (given == (1,) and not self.output_axes and full):
            return tuple(range(len(given)))
        kept = f" or {full}" if full != self.output_shape and may_keep else ""
        advice = "the axis, and whether it was" if self.axes else "whether it was"
        raise InputError(
            f"`{name}` has shape {given}, but these inputs give {self.output_shape}{kept}. "
            f"Check {advice} captured flat, transposed or with padding."
        )


def line_up(
    definition: Definition, formula: Template, inputs: Mapping[str, Node], axis: Any
) -> Geometry:
    shapes = {name: x.shape for name, x in inputs.items() if name in definition.inputs}
    if formula.find("dot"):
        return _line_up_matrices(definition.name, formula, shapes)
    special = definition.along_axis + definition.per_row
    main = {name: shape for name, shape in shapes.items() if name not in special} or shapes
    shape = _common_shape(definition.name, main, definition.broadcast)
    every = tuple(range(len(shape)))
    axes = normalise_axes(axis, shape) if formula.uses_axis else ()
    kept = tuple(axis for axis in every if axis not in axes)
    places = {name: every[len(shape) - len(own) :] for name, own in main.items()}
    for name in shapes.keys() - main.keys():
        along = axes if name in definition.along_axis else kept
        places[name] = _place_along(name, shapes[name], shape, along)
    geometry = Geometry(shape, axes, places, every if formula.root.shape == ROW else kept)
    if definition.scaled and "prior" in inputs:
        places["prior"] = geometry.place_output("prior", inputs["prior"].shape)
    return geometry


def _common_shape(op: str, shapes: Mapping[str, Shape], broadcast: bool) -> Shape:
    listing = " but ".join(f"`{name}` has shape {shape}" for name, shape in shapes.items())
    if broadcast:
        try:
            return np.broadcast_shapes(*shapes.values())
        except ValueError:
            raise InputError(f"{listing}. {op} needs them to broadcast. Reshape one.") from None
    if len(set(shapes.values())) > 1:
        raise InputError(
            f"{listing}. {op} needs them to match. "
            "Check whether one was captured flat, transposed or with padding."
        )
    return next(iter(shapes.values()))


def checked_axis(axis: Any) -> Shape | None:
    listed = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if axis is not None and not all(isinstance(a, int) and not isinstance(a, bool) for a in listed):
        raise InputError(f"axis={axis!r} must be a whole number or a tuple of them, as in (0, 2).")
    return None if axis is None else listed


def normalise_axes(axis: Any, shape: Shape) -> Shape:
    rank = len(shape)
    if (listed := checked_axis(axis)) is None:
        return tuple(range(rank))
    if rank == 0 and listed in ((0,), (-1,)):
        return ()  # a scalar is a row of one
    for one in listed:
        if not -rank <= one < rank:
            raise InputError(
                f"axis {one} is out of range for shape {shape}. Use {-rank} to {rank - 1}."
            )
    if len(axes := {one % rank for one in listed}) < len(listed):
        raise InputError(f"axis={axis} repeats an axis of shape {shape}. Name each axis once.")
    return tuple(sorted(axes))


def _place_along(name: str, own: Shape, shape: Shape, along: Shape) -> Shape:
    wanted = tuple(shape[axis] for axis in along)
    if own == tuple(size if axis in along else 1 for axis, size in enumerate(shape)):
        return tuple(range(len(shape)))
    pairs = zip(reversed(own), reversed(wanted), strict=False)
    if len(own) <= len(wanted) and all(have in (1, want) for have, want in pairs):
        return along[len(along) - len(own) :]
    raise InputError(
        f"`{name}` has shape {own}, but must have shape {wanted} to lie along axes {along} of "
        f"{shape}. Check the axis, or reshape it."
    )


def _line_up_matrices(op: str, formula: Template, shapes: Mapping[str, Shape]) -> Geometry:
    """As (..., M, N, K). Inputs outside the product broadcast against its result."""
    left, right = formula.sides
    a, b = (_common_shape(op, {n: shapes[n] for n in sorted(s)}, False) for s in (left, right))
    sides = f"`{min(left)}` has shape {a} and `{min(right)}` has shape {b}"
    if not a or not b or a[-1] != b[max(len(b) - 2, 0)]:
        raise InputError(f"{sides}, but {op} needs (..., M, K) and (..., K, N). Transpose one?")
    batch = _common_shape(op, {f"{min(left)}'s batch": a[:-2], f"{min(right)}'s": b[:-2]}, True)
    m, n, k = range(len(batch), len(batch) + 3)
    shape = (*batch, a[-2] if len(a) > 1 else 1, b[-1] if len(b) > 1 else 1, a[-1])
    output = (*range(m), *[m][: len(a) - 1], *[n][: len(b) - 1])
    places = dict.fromkeys(left, (*range(m), m, k)[-len(a) :])
    places |= dict.fromkeys(right, (*range(m), k, n)[-len(b) :] if len(b) > 1 else (k,))
    for name in shapes.keys() - places.keys():
        places[name] = _place_along(name, shapes[name], shape, output)
    return Geometry(shape, (k,), places, output)
