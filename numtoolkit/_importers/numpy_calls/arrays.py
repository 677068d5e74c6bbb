"""An array that holds a node. It hands whatever is done with it to its tracer."""

import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from numtoolkit._floats.formats import format_of
from numtoolkit._graph.nodes import Node, broadcast, constant, written_at
from numtoolkit._importers.slots import Slot
from numtoolkit._importers.tracing import current_origin, refusal

_METHODS = (
    *("sum", "prod", "max", "min", "mean", "var", "std", "any", "all", "argmax", "argmin", "dot"),
    *("cumsum", "cumprod", "argsort", "argpartition", "round", "take", "repeat", "squeeze"),
    *("swapaxes", "ravel", "diagonal", "trace", "nonzero", "searchsorted"),
)


@dataclass(eq=False)
class Memory:
    """What an array and its views share."""

    slot: Slot
    # An array that the function makes stays an ordinary one, until a traced value is written to it.
    values: np.ndarray | None = None
    is_stale: bool = False  # whether `values` has changed since `slot` was filled


class TracedArray(NDArrayOperatorsMixin):
    def __init__(
        self, tracer: Any, dtype: np.dtype, memory: Memory, slot: Slot, layout: np.ndarray | None
    ) -> None:
        self.tracer, self.dtype, self.memory, self.slot = tracer, dtype, memory, slot
        self._layout = layout
        self.is_scalar = False  # as NumPy's are, which `+=` replaces and does not change
        self.is_number = False  # as a Python float, which takes the type of the array that it meets

    shape = property(lambda self: self.slot.node.shape)
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: self.slot.node.size)
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    real = property(lambda self: self)
    T = property(np.transpose)
    mT = property(lambda self: np.swapaxes(self, -1, -2))
    device = "cpu"

    @property
    def is_constant(self) -> bool:
        return self.memory.values is not None

    @property
    def layout(self) -> np.ndarray:
        """The values of a constant. Otherwise untouched memory, which shows what is a view."""
        if self._layout is None:
            self._layout = np.empty(self.shape, bool)
        return self._layout

    def lay_out_like(self, operands: Any, order: Any = "K") -> None:
        """Order a new array's axes in memory as NumPy does for an elementwise result."""
        known = (x._layout if type(x) is TracedArray else x for x in leaves(operands))
        layouts = [x for x in known if isinstance(x, np.ndarray)]
        if order == "F" or (order != "C" and not all(x.flags.c_contiguous for x in layouts)):
            layouts = [getattr(x, "layout", x) for x in leaves(operands) if is_array(x)]
            with suppress(ValueError):  # it has other lengths than its operands
                types = [*(x.dtype for x in layouts), bool]
                self._layout = np.nditer(
                    [*layouts, None], op_dtypes=types, order=order or "K", itershape=self.shape
                ).operands[-1]

    def read(self) -> Node:
        if self.memory.values is not None and self.memory.is_stale:
            self.memory.slot.node, self.memory.is_stale = snapshot(self.memory.values), False
        return self.slot.read()

    def write(self, node: Node) -> None:
        self.read()
        self.memory.values = None
        self.slot.write(broadcast(node, self.shape))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.ufunc(ufunc, method, args, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.tracer.function(func, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self.tracer.function(operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, values: Any) -> None:
        self.tracer.function(operator.setitem, (self, key, values), {})

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return partial(getattr(np, name), self)
        if name.startswith("_") or not self.is_constant:
            raise AttributeError(f"a traced array has no `{name}`")
        return getattr(self.__array__(), name)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        is_listed = len(axes) == 1 and (axes[0] is None or np.ndim(axes[0]))
        return np.transpose(self, axes[0] if is_listed else axes or None)

    def flatten(self, order: Any = "C") -> Any:
        return np.ravel(self, order).copy()

    def clip(self, min: Any = None, max: Any = None, **kwargs: Any) -> Any:
        return np.clip(self, min, max, **kwargs)

    def copy(self, order: Any = "C") -> Any:
        return self.astype(self.dtype, order)

    def conj(self) -> Any:
        return self

    conjugate = conj

    def astype(self, dtype: Any, order: Any = "K", *_: Any, copy: bool = True, **__: Any) -> Any:
        is_in_order = order not in ("C", "F") or self.layout.flags[order]
        if self.dtype == dtype and is_in_order and not copy:
            return self
        if self.is_constant:
            return self.tracer.constant(self.layout.astype(dtype, order or "K"))
        with written_at(current_origin()):
            made = self.tracer.array(self.tracer.converted(self, np.dtype(dtype)), dtype)
        made.is_scalar = self.is_scalar
        made.lay_out_like(self, order)
        return made

    def view(self, dtype: Any = None) -> Any:
        wanted = self.dtype if dtype is None else dtype
        return self.tracer.function(np.ndarray.view, (self, wanted), {})

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1, **kwargs: Any) -> None:
        self[...] = np.sort(self, axis, **kwargs)

    def item(self) -> Any:
        if self.is_constant or format_of(self.dtype).is_integer:
            return self.tracer.values(self).item()
        element = self.reshape(())[()]
        element.is_number = True
        return element

    def tolist(self) -> Any:
        return self.__array__().tolist()

    def __deepcopy__(self, _: Any = None) -> Any:
        return self.copy("K")

    __copy__ = __deepcopy__

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.tracer.values(self))

    def __int__(self) -> int:
        return int(self.tracer.values(self))

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError("only one integer can be used as an index or a length")
        return int(self)

    def __float__(self) -> float:
        return float(self.__array__())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Only values that carry no rounding error and no gradient can leave."""
        if not (self.is_constant or self.tracer.can_leave(self)):
            raise refusal(
                "turns a traced value into an ordinary array or number",
                current_origin(),
                "Keep to NumPy's functions, not `math` or another library's. Change types by "
                ".astype, join by np.stack, and write results to an array from np.zeros. If the "
                'function is in another library, say so: nt.function(f, "jax").',
            )
        values: np.ndarray = self.tracer.values(self).astype(self.dtype if dtype is None else dtype)
        values.flags.writeable = bool(copy)  # writing to it would not reach this array
        return values

    def __repr__(self) -> str:
        return f"array(traced, shape={self.shape}, dtype={self.dtype})"

    def __format__(self, _: str) -> str:
        return repr(self)


def hollow_like(x: Any) -> np.ndarray | None:
    """Return untouched memory with the strides of an input, or None if that is contiguous."""
    if not isinstance(x, np.ndarray) or x.flags.c_contiguous:
        return None
    strides = [stride // x.itemsize for stride in x.strides]
    spans = [stride * (length - 1) for stride, length in zip(strides, x.shape, strict=True)]
    memory = np.empty(sum(map(abs, spans)) + 1, bool)
    return np.ndarray(x.shape, bool, memory, -sum(min(span, 0) for span in spans), strides)


def snapshot(values: np.ndarray) -> Node:
    """The node for an array that may change later."""
    if values.size and (values == values.flat[0]).all() and not is_long(values):
        return broadcast(float(values.flat[0]), values.shape)
    return constant(values.copy())


def is_long(values: np.ndarray) -> bool:
    """Return whether these are integers with more bits than a node's arithmetic keeps."""
    return values.dtype.kind in "iu" and bool((abs(values.astype(float)) >= 2**53).any())


def leaves(tree: Any) -> Iterator[Any]:
    if type(tree) in (list, tuple, dict):
        for item in tree.values() if type(tree) is dict else tree:
            yield from leaves(item)
    else:
        yield tree


def mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) is dict:
        return {key: mapped(change, item) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(mapped(change, item) for item in tree)
    return change(tree)


def as_array(x: Any) -> Any:
    """As `np.asarray`, but traced values stay so."""
    if type(x) is TracedArray or not any(type(leaf) is TracedArray for leaf in leaves(x)):
        return x if type(x) is TracedArray else np.asarray(x)
    return np.stack([as_array(item) for item in x])


def is_array(x: Any) -> bool:
    return isinstance(x, TracedArray | np.ndarray | np.generic)
