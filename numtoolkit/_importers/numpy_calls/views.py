"""Views of a traced array, and what its brackets read and write."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import index
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from numtoolkit._floats.formats import format_of
from numtoolkit._graph import build, composites, indexing
from numtoolkit._graph.nodes import Node, apply, as_node, broadcast, constant, permute
from numtoolkit._importers.numpy_calls import rules
from numtoolkit._importers.numpy_calls.arrays import (
    TracedArray,
    as_array,
    is_array,
    leaves,
    mapped,
    snapshot,
)
from numtoolkit._importers.slots import Merge, Show, Slot, written_through
from numtoolkit._importers.tracing import current_origin, refusal

Key = Sequence[Any]


def read(x: Node, key: Key) -> Node:
    basic, indices = _basic_and_indices(x, key)
    shown = _sliced(x, basic)
    return indexing.indexed(shown, indices) if indices else shown


def written(x: Node, key: Key, values: Node, op: str | None = None) -> Node:
    basic, indices = _basic_and_indices(x, key)
    shown = _sliced(x, basic)
    shape = (indexing.indexed(shown, indices) if indices else shown).shape
    values = broadcast(build.squeeze(values, range(max(values.ndim - len(shape), 0))), shape)
    part = indexing.assigned(shown, indices, values, op) if indices else values
    return _merged(x, basic, part, 0)


def _basic_and_indices(x: Node, key: Key) -> tuple[list[Any], list[Node | None]]:
    """A key that makes a view, and the indices to take from that view, if there are any."""
    key = list(key)
    spare = x.ndim - sum(item is not None and item is not ... for item in key)
    if spare < 0:
        raise IndexError(f"too many indices for an array of {x.ndim} dimensions")
    if ... in key:
        key[key.index(...) : key.index(...) + 1] = [slice(None)] * spare
    if not any(isinstance(item, Node) for item in key):
        return key, []
    indices = [as_node(item) if isinstance(item, Node | int) else None for item in key]
    return [slice(None) if i else item for item, i in zip(key, indices, strict=True)], indices


def _sliced(x: Node, key: Key, axis: int = 0) -> Node:
    for item in key:
        if item is None:
            x = build.unsqueeze(x, axis)
        else:
            x = (build.sliced if isinstance(item, slice) else build.selected)(x, axis, item)  # type: ignore[operator]
        axis += not isinstance(item, int)
    return x


def _merged(x: Node, key: Key, part: Node, axis: int) -> Node:
    if not key:
        return part
    item, is_dropped = key[0], isinstance(key[0], int)
    part = _merged(_sliced(x, [item], axis), key[1:], part, axis + (not is_dropped))
    if item is None:
        return build.squeeze(part, axis)
    picked: Any = range(x.shape[axis])[item]
    if is_dropped:
        return indexing.spliced(x, build.unsqueeze(part, axis), axis, picked)
    if picked.step == 1:
        return indexing.spliced(x, part, axis, picked.start)
    return indexing.assigned(x, [*[None] * axis, constant(np.array(picked, np.int64))], part)


def _view(x: TracedArray, layout: np.ndarray, show: Show, merge: Merge | None = None) -> Any:
    """`layout` is what NumPy made of `x.layout`, which may be a copy."""
    if not np.may_share_memory(layout, x.layout):
        if x.is_constant:
            return x.tracer.constant(layout)
        return x.tracer.array(show(x.read()), x.dtype, layout)
    parent, merge = x.slot.read(), merge or partial(written_through, show)
    slot = Slot(show(parent), x.slot, show, merge, parent)
    return TracedArray(x.tracer, x.dtype, x.memory, slot, layout)


def shown(func: Any, args: Any, kwargs: dict[str, Any], compute: Callable[..., Any]) -> Any:
    """Return what `compute` makes of a call, as a view of its one array if NumPy's result is."""
    arrays = [x for x in leaves((args, kwargs)) if isinstance(x, TracedArray | np.ndarray)]
    if len(arrays) != 1 or "dtype" in kwargs:
        return compute(func, args, kwargs)
    x: Any = arrays[0]

    def call(one: Any, by: Callable[..., Any]) -> Any:
        return by(func, *mapped(lambda given: one if given is x else given, (args, kwargs)))

    layout = call(x.layout, lambda f, given, named: f(*given, **named))
    if not np.may_share_memory(layout, x.layout):
        return compute(func, args, kwargs)
    return _view(x, layout, lambda whole: call(x.tracer.array(whole, float), compute).read())


def moved(func: Any, x: TracedArray, *args: Any, **kwargs: Any) -> Any:
    """Return the arrays of a function that only picks elements of `x`, or zeros."""
    has_others = args and func.__name__.startswith("atleast")
    if has_others or any(type(leaf) is TracedArray for leaf in leaves((args, kwargs))):
        return NotImplemented
    places = np.empty_like(x.layout, np.int64)
    places[...] = np.arange(1, x.size + 1).reshape(x.shape)
    layouts = leaves(func(x.layout, *args, **kwargs))
    found = func(places, *args, **kwargs)
    return mapped(lambda one: _view(x, next(layouts), partial(indexing.moved, picks=one)), found)


def forbid_writes(view: TracedArray, base: TracedArray) -> TracedArray:
    """Return `view`, which has no rule, made to refuse once it or `base` is written to."""

    def refuse(*_: Node) -> Node:
        advice = "Copy that view, or make it by slicing."
        raise refusal("writes to memory that has a view with no rule", current_origin(), advice)

    def show(_: Node) -> Node:
        return snapshot(view.layout) if base.is_constant else refuse()

    view.slot, view.memory = Slot(view.read(), base.slot, show, refuse, base.read()), base.memory
    return view


def _reinterpreted(func: Any, x: TracedArray, dtype: Any) -> Any:
    """Return a view of the bits. They are read as they are on these inputs."""
    tracer, dtype = x.tracer, x.dtype if dtype is np.ndarray else np.dtype(dtype)
    if dtype == x.dtype:
        return x[...]

    def bits(old: np.dtype, new: np.dtype, node: Node) -> Node:
        if tracer.tracing.gradients is not None and not format_of(new).is_integer:
            advice = "Its gradient is not known here. Write that step in plainer operations."
            raise refusal("makes floats from bits", current_origin(), advice)
        return constant(tracer.values(tracer.array(node, old)).copy().view(new))

    show, parent = partial(bits, x.dtype, dtype), x.read()
    slot = Slot(show(parent), x.slot, show, lambda _, part: bits(dtype, x.dtype, part), parent)
    is_alike = dtype.itemsize == x.itemsize
    layout = x.layout.view(dtype) if x.is_constant else x.layout if is_alike else None
    return TracedArray(tracer, dtype, x.memory, slot, layout)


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


def _reshaped(func: Any, x: TracedArray, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(order, str) and order != "C" for order in (*args, *kwargs.values())):
        return moved(func, x, *args, **kwargs)
    layout = func(x.layout, *args, **kwargs)
    show = partial(build.reshape, shape=layout.shape)
    return _view(x, layout, show, lambda whole, part: build.reshape(part, whole.shape))


def _transposed(func: Any, x: TracedArray, *args: Any, **kwargs: Any) -> Any:
    order = func(np.empty(range(x.ndim)), *args, **kwargs).shape  # each length names its axis
    back = np.argsort(order).tolist()
    return _view(
        x, x.layout.transpose(order), partial(permute, axes=order), lambda _, y: permute(y, back)
    )


def _flipped(_: Any, x: TracedArray, axis: Any = None) -> Any:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if one in axes else 1) for one in range(x.ndim))]


def _split(func: Any, x: TracedArray, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    parts = func(np.arange(x.shape[axis]), np.array(indices_or_sections, int).tolist())
    ends = ((part[0], part[-1] + 1) if part.size else (0, 0) for part in parts)
    return [x[(*[slice(None)] * (axis % x.ndim), slice(*both))] for both in ends]


def _item(_: Any, x: TracedArray, key: Any) -> Any:
    items = key if type(key) is tuple else (key,)
    is_basic = all(
        i is None or i is ... or type(i) in (slice, int) or isinstance(i, np.integer) for i in items
    )
    if not is_basic or type(layout := x.layout[key]) is not np.ndarray:
        return NotImplemented
    plain = plain_key(x, key)
    show = partial(read, key=plain)
    return _view(x, layout, show, lambda whole, part: written(whole, plain, part))


def plain_key(x: TracedArray, key: Any) -> Key:
    """Return the key as integers, slices, None, ... and nodes."""
    found: list[Any] = []
    for item in key if type(key) is tuple else (key,):
        if type(item) is slice:
            ends = (item.start, item.stop, item.step)
            found.append(slice(*(None if end is None else index(end) for end in ends)))
        elif item is None or item is ...:
            found.append(item)
        elif (array := as_array(item)).dtype == bool:
            found += map(constant, np.nonzero(x.tracer.values(array)))
        elif array.dtype.kind not in "iu" and array.size:
            raise IndexError("arrays used as indices must be of integer or boolean type")
        else:
            is_plain = type(array) is not TracedArray and not array.ndim
            found.append(int(array) if is_plain else x.tracer.node_of(array))
    return found


def writable(x: Any) -> TracedArray:
    if type(x) is not TracedArray:
        advice = "Make it in the function, by np.zeros or np.zeros_like, or write x = x + y."
        raise refusal("writes a traced value to an ordinary array", current_origin(), advice)
    return x


def _assign(x: TracedArray, key: Any, values: Any) -> None:
    node = writable(x).tracer.converted(values, x.dtype)
    if is_array(key) and key.dtype == bool and node.size == 1:  # with no values read
        mask = build.reshape(x.tracer.node_of(key), key.shape + (1,) * (x.ndim - key.ndim))
        x.write(apply("where", mask, build.reshape(node, ()), x.read()))
    else:
        x.write(written(x.read(), plain_key(x, key), node))


def combine_at(
    ufunc: np.ufunc, op: str | None, x: TracedArray, key: Any, values: Any = None
) -> None:
    if op is None:
        advice = "Write that step with np.add.at, np.multiply.at, np.maximum.at or np.minimum.at."
        raise refusal(f"uses {ufunc.__name__}.at, which cannot be judged", current_origin(), advice)
    plain = plain_key(writable(x), key)
    if any(isinstance(item, Node) for item in plain):
        changed = written(x.read(), plain, x.tracer.converted(values, x.dtype), op)
        fmt = format_of(x.dtype)
        x.write(rules.wrapped(changed, fmt) if fmt.is_integer else composites.held(changed, fmt))
    else:
        x[key] = ufunc(x[key], values)


def _put_along_axis(arr: TracedArray, indices: Any, values: Any, axis: int) -> None:
    places = list(np.indices(arr.shape, sparse=True))
    places[axis] = indices
    _assign(arr, tuple(places), values)


def _copy_to(dst: TracedArray, src: Any, casting: str = "", where: Any = True) -> None:
    _assign(dst, ..., src if where is True else np.where(where, src, dst))


# These take NumPy's function first. They may return NotImplemented.
VIEWS: dict[str, Any] = {
    **dict.fromkeys(("reshape", "ravel", "squeeze", "expand_dims"), _reshaped),
    **dict.fromkeys(
        ("transpose", "swapaxes", "moveaxis", "rollaxis", "matrix_transpose"), _transposed
    ),
    **dict.fromkeys(("split", "array_split"), _split),
    "flip": _flipped,
    "getitem": _item,
    **dict.fromkeys(("diag", "diagonal", "diagflat", "rot90", "fliplr", "flipud"), moved),
    **dict.fromkeys(("delete", "resize", "hsplit", "vsplit", "dsplit", "unstack"), moved),
    **dict.fromkeys(("atleast_1d", "atleast_2d", "atleast_3d"), moved),
    "view": _reinterpreted,
    "real": lambda _, x: x,
    "copy": lambda _, x, order="K", subok=False: x[...].copy(order),
    "astype": lambda _, x, dtype, copy=True, device=None: x.astype(dtype, copy=copy),
    "nan_to_num": _cleaned,
}
# These have rules, and may give views.
SHOWN = ("einsum", "broadcast_to", "sliding_window_view")
WRITES: dict[str, Callable[..., None]] = {
    "setitem": _assign,
    "put_along_axis": _put_along_axis,
    "copyto": _copy_to,
    "fill_diagonal": lambda a, val: _assign(a, (np.arange(min(a.shape)),) * a.ndim, val),
}
