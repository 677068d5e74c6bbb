"""An array that holds a node, its views, and what its brackets read and write."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import getitem, index, setitem
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from numtoolkit._floats.formats import format_of
from numtoolkit._graph import build, indexing
from numtoolkit._graph.nodes import Node, apply, as_node, broadcast, constant, written_at
from numtoolkit._importers.elementwise import typed
from numtoolkit._importers.tracing import current_origin, leaves, mapped, refusal
from numtoolkit._importers.views import Aliasing, Slot, picked, refuse_write, strided

_METHODS = (
    *("sum", "prod", "max", "min", "mean", "var", "std", "any", "all", "argmax", "argmin", "dot"),
    *("cumsum", "cumprod", "argsort", "argpartition", "round", "take", "repeat", "squeeze"),
    *("swapaxes", "ravel", "diagonal", "trace", "nonzero", "searchsorted"),
)


@dataclass(eq=False)
class Buffer(Slot):
    """An array that the function makes stays ordinary until a traced value is written to it."""

    values: np.ndarray | None = None
    is_stale: bool = True  # whether `values` may have changed since `node` was made

    def read(self) -> Node:
        if self.values is not None and self.is_stale:
            self.node, self.is_stale = snapshot(self.values), False
        return self.node

    def write(self, node: Node) -> None:
        self.node, self.values = node, None


class TracedArray(NDArrayOperatorsMixin):
    """It hands whatever is done with it to its tracer."""

    def __init__(self, tracer: Any, dtype: np.dtype, slot: Slot, layout: np.ndarray | None) -> None:
        self.tracer, self.dtype, self.slot = tracer, dtype, slot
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
        return type(root := self.slot.root) is Buffer and root.values is not None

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
        return self.slot.read()

    def write(self, node: Node) -> None:
        self.slot.write(broadcast(node, self.shape))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.ufunc(ufunc, method, args, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.tracer.function(func, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self.tracer.function(getitem, (self, key), {})

    def __setitem__(self, key: Any, values: Any) -> None:
        self.tracer.function(setitem, (self, key, values), {})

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


def traced_in(tree: Any) -> list[TracedArray]:
    return [leaf for leaf in leaves(tree) if type(leaf) is TracedArray]


def as_array(x: Any) -> Any:
    """As `np.asarray`, but traced values stay so."""
    if type(x) is TracedArray:
        return x
    return np.stack([as_array(item) for item in x]) if traced_in(x) else np.asarray(x)


def is_array(x: Any) -> bool:
    return isinstance(x, TracedArray | np.ndarray | np.generic)


def moved(func: Any, x: TracedArray, /, *args: Any, **kwargs: Any) -> Any:
    """Return the arrays of a function that only picks elements of `x`, or zeros."""
    args, kwargs = mapped(np.asarray, (args, kwargs), TracedArray)
    rows = np.empty(x.shape, bool)
    parts = list(leaves(func(rows, *args, **kwargs)))
    has_order = any(isinstance(one, str) and one != "C" for one in (*args, *kwargs.values()))
    if not has_order and all(np.may_share_memory(part, rows) or not part.size for part in parts):
        start = rows.ctypes.data
        views = (strided(x.shape, y.shape, y.strides, y.ctypes.data - start) for y in parts)
    else:
        numbers = np.empty_like(x.layout, np.int64)
        numbers[...] = np.arange(1, x.size + 1).reshape(x.shape)
        views = (picked(picks) for picks in leaves(func(numbers, *args, **kwargs)))

    def traced(layout: np.ndarray) -> Any:
        view = next(views)
        if np.may_share_memory(layout, x.layout):
            return TracedArray(x.tracer, x.dtype, x.slot.through(view), layout)
        if x.is_constant:
            return x.tracer.constant(layout)
        return x.tracer.array(view.show(x.read()), x.dtype, layout)

    return mapped(traced, func(x.layout, *args, **kwargs))


def forbid_writes(view: TracedArray, base: TracedArray) -> TracedArray:
    """Return `view`, which has no rule, made to refuse once it or `base` is written to."""

    def show(_: Node) -> Node:
        return snapshot(view.layout) if base.is_constant else refuse_write()

    view.slot = Slot(view.read(), base.slot, Aliasing(show, refuse_write), base.read())
    return view


def _reinterpreted(func: Any, x: TracedArray, dtype: Any) -> Any:
    """Return a view of the bits. They are read as they are on these inputs."""
    tracer, dtype = x.tracer, x.dtype if dtype is np.ndarray else np.dtype(dtype)
    if dtype == x.dtype:
        return x[...]

    def read_as(node: Node, old: np.dtype, new: np.dtype) -> Node:
        if tracer.tracing.gradients is not None and not format_of(new).is_integer:
            advice = "Its gradient is not known here. Write that step in plainer operations."
            raise refusal("makes floats from bits", advice)
        return constant(tracer.values(tracer.array(node, old)).copy().view(new))

    is_alike = dtype.itemsize == x.itemsize
    layout = x.layout.view(dtype) if x.is_constant else x.layout if is_alike else None
    return TracedArray(tracer, dtype, x.slot.bits(read_as, x.dtype, dtype), layout)


def _cleaned(
    _: Any, x: TracedArray, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> TracedArray:
    x = x.copy("K") if copy else x
    if np.issubdtype(x.dtype, np.floating):  # NumPy leaves bfloat16 and float8 as they are
        top = np.finfo(x.dtype).max
        values = (nan, top if posinf is None else posinf, -top if neginf is None else neginf)
        for mask, value in zip((x != x, x == np.inf, x == -np.inf), values, strict=True):
            x[mask] = value
    return x


def _einsum(func: Any, subscripts: Any, x: Any, *others: Any, **kwargs: Any) -> Any:
    may_be_view = type(x) is TracedArray and not others and kwargs.keys() <= {"optimize"}
    if may_be_view and np.may_share_memory(func(subscripts, x.layout, **kwargs), x.layout):
        return moved(partial(func, subscripts), x)
    return NotImplemented


def _at_least(func: Any, x: TracedArray, *others: Any) -> Any:
    return tuple(map(func, (x, *others))) if others else moved(func, x)


def _item(_: Any, x: TracedArray, key: Any) -> Any:
    items = key if type(key) is tuple else (key,)
    is_basic = all(
        i is None or i is ... or type(i) in (slice, int) or isinstance(i, np.integer) for i in items
    )
    is_view = is_basic and type(x.layout[key]) is np.ndarray
    return moved(getitem, x, key) if is_view else NotImplemented


def _located(x: TracedArray, key: Any) -> tuple[TracedArray, list[Node | None]]:
    """Return the view that a key's slices make, and the indices into it, if the key has arrays."""
    items: list[Any] = []
    for item in key if type(key) is tuple else (key,):
        if item is None or item is ... or type(item) is slice:
            items.append(item)
        elif (array := as_array(item)).dtype == bool:
            items += map(constant, np.nonzero(x.tracer.values(array)))
        elif array.dtype.kind not in "iu" and array.size:
            raise IndexError("arrays used as indices must be of integer or boolean type")
        else:
            is_plain = type(array) is not TracedArray and not array.ndim
            items.append(index(array) if is_plain else x.tracer.node_of(array))
    if ... in items:
        spare = x.ndim - sum(item is not None and item is not ... for item in items)
        items[items.index(...) : items.index(...) + 1] = [slice(None)] * spare
    if not any(isinstance(item, Node) for item in items):
        return moved(getitem, x, (*items, ...)), []
    indices = [as_node(item) if isinstance(item, Node | int) else None for item in items]
    basic = (slice(None) if i else item for item, i in zip(items, indices, strict=True))
    return moved(getitem, x, tuple(basic)), indices


def _read(x: TracedArray, key: Any) -> TracedArray:
    view, indices = _located(x, key)
    node = indexing.indexed(view.read(), indices) if indices else view.read()
    return x.tracer.array(node, x.dtype)


def writable(x: Any) -> TracedArray:
    if type(x) is not TracedArray:
        advice = "Make it in the function, by np.zeros or np.zeros_like, or write x = x + y."
        raise refusal("writes a traced value to an ordinary array", advice)
    return x


def _assign(x: TracedArray, key: Any, values: Any) -> None:
    node = writable(x).tracer.converted(values, x.dtype)
    if is_array(key) and key.dtype == bool and node.size == 1:  # with no values read
        mask = build.reshape(x.tracer.node_of(key), key.shape + (1,) * (x.ndim - key.ndim))
        return x.write(apply("where", mask, build.reshape(node, ()), x.read()))
    view, indices = _located(x, key)
    ndim = (indexing.indexed(view.read(), indices) if indices else view).ndim
    node = build.squeeze(node, range(max(node.ndim - ndim, 0)))
    view.write(indexing.assigned(view.read(), indices, node) if indices else node)


def combine_at(
    ufunc: np.ufunc, op: str | None, x: TracedArray, key: Any, values: Any = None
) -> None:
    if op is None:
        advice = "Write that step with np.add.at, np.multiply.at, np.maximum.at or np.minimum.at."
        raise refusal(f"uses {ufunc.__name__}.at, which cannot be judged", advice)
    view, indices = _located(writable(x), key)
    if indices:
        changed = indexing.assigned(view.read(), indices, x.tracer.converted(values, x.dtype), op)
        view.write(typed(changed, format_of(x.dtype), may_wrap=True))
    else:
        view[...] = ufunc(view, values)


def _put_along_axis(arr: TracedArray, indices: Any, values: Any, axis: int) -> None:
    places = list(np.indices(arr.shape, sparse=True))
    places[axis] = indices
    _assign(arr, tuple(places), values)


def _copy_to(dst: TracedArray, src: Any, casting: str = "", where: Any = True) -> None:
    _assign(dst, ..., src if where is True else np.where(where, src, dst))


_MOVES = (
    *("reshape", "ravel", "squeeze", "expand_dims", "broadcast_to", "delete", "resize"),
    *("transpose", "swapaxes", "moveaxis", "rollaxis", "matrix_transpose", "rot90"),
    *("flip", "fliplr", "flipud", "diag", "diagonal", "diagflat", "sliding_window_view"),
    *("split", "array_split", "hsplit", "vsplit", "dsplit", "unstack"),
)
# These take NumPy's function first. They may return NotImplemented.
VIEWS: dict[str, Any] = {
    **dict.fromkeys(_MOVES, moved),
    **dict.fromkeys(("atleast_1d", "atleast_2d", "atleast_3d"), _at_least),
    "getitem": _item,
    "einsum": _einsum,
    "view": _reinterpreted,
    "real": lambda _, x: x,
    "copy": lambda _, x, order="K", subok=False: x[...].copy(order),
    "astype": lambda _, x, dtype, copy=True, device=None: x.astype(dtype, copy=copy),
    "nan_to_num": _cleaned,
}
INDEXING: dict[str, Callable[..., Any]] = {
    "getitem": _read,
    "setitem": _assign,
    "put_along_axis": _put_along_axis,
    "copyto": _copy_to,
    "fill_diagonal": lambda a, val: _assign(a, (np.arange(min(a.shape)),) * a.ndim, val),
}
