"""Turn each call that NumPy hands over into nodes."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._floats.formats import FLOAT32, format_of
from numtoolkit._floats.rounding import round_to
from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import Node, apply, broadcast, compact, constant, number, written_at
from numtoolkit._importers.elementwise import compared, converted, is_long_product, stored, typed
from numtoolkit._importers.numpy_calls import arrays, rules
from numtoolkit._importers.numpy_calls.arrays import TracedArray, as_array
from numtoolkit._importers.tracing import Tracing, cannot_judge, current_origin, leaves, mapped
from numtoolkit._importers.views import Slot

_STORING = ("maximum", "minimum", "fmax", "fmin", *rules.DIVISIONS)
_OF_NUMBERS = ("add", "subtract", "multiply", "divide", "power", "negative", "absolute")
_OF_SHAPE = ("shape", "ndim", "size", "result_type", "iscomplexobj", "isrealobj", "can_cast")
_GIVE_ARRAYS = ("where", "full", "full_like", "zeros_like", "ones_like", "empty_like")
_KEEP_ORDER = (*_GIVE_ARRAYS, "clip", "round", "around", "sort", "roll", "cumsum")
_signature = cache(inspect.signature)
_READ_BITS = ("nextafter", "spacing", "frexp", "signbit")


class NumpyTracer:
    def __init__(self, tracing: Tracing) -> None:
        self.tracing = tracing
        self._constants: dict[tuple[Any, ...], Node] = {}

    def array(self, node: Node, dtype: Any, layout: np.ndarray | None = None) -> TracedArray:
        return TracedArray(self, np.dtype(dtype), Slot(node), layout)

    def given(self, name: str) -> TracedArray:
        x = self.tracing.inputs[name]
        return self.array(self.tracing.nodes[name], format_of(x.dtype).dtype, arrays.hollow_like(x))

    def constant(self, values: Any) -> Any:
        """An ordinary array as one that can take traced values. Anything else is left as it is."""
        if type(values) is not np.ndarray or values.dtype.kind in "cOSUMm" or values.dtype.names:
            return values
        slot = arrays.Buffer(broadcast(0, values.shape), values=values)
        return TracedArray(self, values.dtype, slot, values)

    def node_of(self, x: Any) -> Node:
        if type(x := as_array(x)) is TracedArray:
            return x.read()
        format_of(x.dtype)
        if not x.ndim:
            return number(float(x))
        key = x.ctypes.data, x.shape, x.strides, x.dtype
        known = self._constants.get(key)
        if known is None or known.kind != "constant" or not np.array_equal(known.value, x):
            known = self._constants[key] = arrays.snapshot(x)
        return known

    def values(self, x: Any) -> Any:
        """Of a traced array, on these inputs."""
        if type(x) is not TracedArray:
            return x
        if x.is_constant:
            return x.layout
        if (node := x.read()).kind == "constant" and node.value.dtype == x.dtype:
            return node.value  # which may have more bits than float64
        found = self.tracing.values(node)
        found = round_to(found, format_of(x.dtype)) if x.dtype.itemsize < 4 else found
        return np.asarray(found).astype(x.dtype)

    def can_leave(self, x: TracedArray) -> bool:
        if not format_of(x.dtype).is_integer and (x.shape or self.tracing.gradients is not None):
            return False
        variance = self.tracing.estimate(x.read()).variance
        return variance is None or not variance.any()

    def converted(self, x: Any, dtype: Any) -> Node:
        node, old, new = self.node_of(x), format_of(as_array(x).dtype), format_of(dtype)
        if compact(node).kind == "number" and not new.is_bool:
            return stored(node, new)
        if node.kind == "constant" and old.is_integer and new.is_integer and old is not new:
            return constant(node.value.astype(dtype))
        return converted(node, old, new)

    def ufunc(self, ufunc: np.ufunc, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
        call = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._dispatch(call, args, kwargs, partial(self._ufunc, ufunc, method))

    def function(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.__name__ in _OF_SHAPE:
            return func(*mapped(_hollow, args, TracedArray), **kwargs)
        is_of_traced = func is np.einsum or (args and type(args[0]) is TracedArray)
        if func.__name__ in arrays.VIEWS and is_of_traced:
            with written_at(current_origin()):
                found = arrays.VIEWS[func.__name__](func, *args, **kwargs)
            if found is not NotImplemented:
                return found
        return self._dispatch(func, args, kwargs, partial(self._function, func))

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any], by_rule: Any) -> Any:
        traced = arrays.traced_in((args, kwargs))
        if all(x.is_constant for x in traced):
            return self._on_constants(func, args, kwargs, traced)
        kwargs = dict(kwargs)
        targets = [x for x in leaves(kwargs.pop("out", None)) if x is not None]
        targets = [x for x in targets if not getattr(x, "is_scalar", False)]
        mask = kwargs.pop("where", True) if isinstance(func, np.ufunc) else True
        with written_at(current_origin()):
            result = by_rule(args, kwargs)
            if result is NotImplemented:
                result = opaque(self, func, (args, kwargs))
            elif type(result) is TracedArray:
                result.is_scalar = not result.shape and func.__name__ not in _GIVE_ARRAYS
                if func.__name__ in _KEEP_ORDER or getattr(func, "signature", "") is None:
                    result.lay_out_like(args, kwargs.get("order", "K"))
            for target, part in zip(targets, leaves(result), strict=False):
                node = self.converted(part, arrays.writable(target).dtype)
                if mask is not True:
                    node = apply("where", self.node_of(mask), node, target.read())
                target.write(node)
        return result if not targets else targets[0] if len(targets) == 1 else tuple(targets)

    def _on_constants(
        self, func: Any, args: Any, kwargs: Any, traced: Sequence[TracedArray]
    ) -> Any:
        def wrapped(x: np.ndarray) -> Any:
            shared = [one for one in traced if np.may_share_memory(one.layout, x)]
            same = [one for one in shared if one.layout is x]
            if same or not shared:
                return same[0] if same else self.constant(x)
            return arrays.forbid_writes(self.constant(x), shared[0]) if type(x) is np.ndarray else x

        for x in traced:
            x.slot.root.is_stale = True  # type: ignore[attr-defined]
        args, kwargs = mapped(self.values, (args, kwargs), TracedArray)
        return mapped(wrapped, func(*args, **kwargs), np.ndarray)

    def _ufunc(self, ufunc: np.ufunc, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
        name, op = ufunc.__name__, rules.COMBINATIONS.get(ufunc.__name__)
        if method == "at":
            return arrays.combine_at(ufunc, op, *args)
        if not {"dtype", "casting", "order"}.issuperset(kwargs) and method in ("__call__", "outer"):
            return NotImplemented
        if method == "outer":
            return ufunc(as_array(args[0])[(..., *[None] * np.ndim(args[1]))], args[1], **kwargs)
        if method == "reduce" and op is not None:
            return self._function(getattr(np, op), args, {"axis": 0} | kwargs)
        if method == "accumulate" and op is not None:
            dtype = _type_of(ufunc.accumulate, args, kwargs)
            scanned = build.scan(op, self.converted(args[0], dtype), kwargs.get("axis", 0))
            return self._typed(f"cum{op}", scanned, dtype)
        if method != "__call__" or name not in rules.UFUNCS:
            return NotImplemented
        dtype = _type_of(ufunc, args, kwargs)
        is_test = dtype.kind == "b" and not name.startswith(("logical", "add", "multiply"))
        fitting = [1 if type(x) is int else x for x in args]  # any integer can be compared
        common = _type_of(np.add, fitting, {}) if is_test and len(args) == 2 else dtype
        operands = [
            self.converted(x, dtype)
            if "dtype" in kwargs and arrays.is_array(x) and not is_test
            else self._operand(x, common, is_stored=is_test or name in _STORING)
            for x in args
        ]
        if is_test or name in rules.DIVISIONS:
            operands = list(map(compared, operands))
        if format_of(dtype).is_integer:
            result = rules.ufunc(self.tracing, name, operands, format_of(dtype))
        else:
            result = rules.UFUNCS[name](*operands)
        result = self._typed(name, result, dtype)
        if name in _OF_NUMBERS and all(map(_is_number, args)):
            result.is_number = True
        return result

    def _operand(self, x: Any, dtype: np.dtype, is_stored: bool) -> Node:
        """NumPy rounds a Python number to the type of the array that it meets.

        In arithmetic a kernel need not, unless the number overflows.
        """
        node, fmt = self.node_of(x), format_of(dtype)
        if fmt.is_integer or not _is_number(x):
            return node
        if node.kind == "number" and (is_stored or abs(node.value) > fmt.largest):
            return stored(node, fmt)
        if node.kind == "number" and FLOAT32.holds(fmt) and abs(node.value) > 2**24:
            node = composites.rounded(node, FLOAT32)  # a mask's, to be compared with later
        return composites.held(node, fmt)

    def _function(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.__name__
        if name in arrays.INDEXING:
            return arrays.INDEXING[name](*args, **kwargs)
        if name == "argpartition":
            return np.argsort(args[0], *args[2:3], **{k: kwargs[k] for k in kwargs if k == "axis"})
        rule = rules.COMPUTING.get(name) or rules.MOVING.get(name)
        try:
            bound = _signature(rule).bind(*args, **kwargs)  # type: ignore[arg-type]
        except TypeError:
            return NotImplemented
        given = bound.arguments
        dtype = _type_of(func, args, kwargs) if name in rules.COMPUTING else _moved_type(given)
        if name in ("mean", "var", "std") and format_of(dtype).is_integer:
            return NotImplemented

        def node(key: str, x: Any) -> Node:
            if name == "clip":  # whose ends may lie beyond an integer type's
                return self._operand(x, dtype, is_stored=True)
            is_stored = key in rules.STORED or (name == "where" and key != "condition")
            is_cast = is_stored or given.get("dtype") is not None
            return self.converted(x, dtype) if is_cast else self.node_of(x)

        for key, value in given.items():
            if key in rules.SEQUENCES:
                given[key] = tuple(node(key, x) for x in value)
            elif key in (*rules.OPERANDS, *rules.STORED) and value is not None:
                given[key] = node(key, value)
            else:
                given[key] = mapped(np.asarray, value, TracedArray)
        return self._typed(name, rule(*bound.args, **bound.kwargs), dtype)  # type: ignore[misc]

    def _typed(self, name: str, result: Any, dtype: np.dtype) -> Any:
        fmt = format_of(dtype)
        if result is NotImplemented or (fmt.is_integer and is_long_product(result)):
            return NotImplemented
        return self.array(typed(result, fmt, name in rules.MAY_WRAP), dtype)


def _is_number(x: Any) -> bool:
    return x.is_number if type(x) is TracedArray else type(x) in (int, float)


def _hollow(x: TracedArray) -> np.ndarray:
    return np.broadcast_to(np.zeros((), x.dtype), x.shape)


def _type_of(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> np.dtype:
    def single(x: Any) -> Any:
        if type(x) is TracedArray and x.is_number:
            return 1.0
        x = as_array(x) if type(x) is list and func is not np.tensordot else x
        return np.ones((1,) * x.ndim, x.dtype) if isinstance(x, TracedArray | np.ndarray) else x

    return np.asarray(func(*map(single, args), **{k: single(x) for k, x in kwargs.items()})).dtype


def _moved_type(given: dict[str, Any]) -> np.dtype:
    if given.get("dtype") is not None:
        return np.dtype(given["dtype"])
    values = [given[name] for name in ("a", "x", "fill_value") if name in given][:1]
    return np.result_type(*(as_array(x).dtype for x in given.get("arrays", values)))


def opaque(tracer: NumpyTracer, func: Any, arguments: tuple[Any, dict[str, Any]]) -> Any:
    """Return the results of a function that has no rule, which is left to NumPy to run."""
    name, operands = func.__name__, arrays.traced_in(arguments)

    def call(values: list[np.ndarray]) -> Any:
        pending = iter(values)
        given, named = mapped(lambda _: next(pending), arguments, TracedArray)
        result = func(*given, **named)
        return tuple(result) if isinstance(result, tuple) else result

    def run(dtype: Any, *values: np.ndarray) -> list[np.ndarray]:
        types = (x.dtype if format_of(x.dtype).is_integer else dtype for x in operands)
        result = call([x.astype(one) for x, one in zip(values, types, strict=True)])
        return [np.asarray(x) for x in leaves(result)]

    try:
        before = [tracer.values(x) for x in operands]
        own = call(after := [x.copy() for x in before])
        if own is None or any(x.tobytes() != after[n].tobytes() for n, x in enumerate(before)):
            raise InputError("It changes an array in place")
        results = [np.asarray(x) for x in leaves(own)]
        is_whole = [format_of(x.dtype).is_integer for x in results]
        moves = any(not (x.is_constant or format_of(x.dtype).is_integer) for x in operands)
        if moves and not all(is_whole) and tracer.tracing.gradients is not None:
            raise InputError("Its gradient is not known here, as it would be in PyTorch or JAX")
        if name in _READ_BITS or all(is_whole):
            nodes = [constant(x) for x in results]
        else:
            nodes = tracer.tracing.opaque(name, run, [x.read() for x in operands], is_exact=False)
    except Exception as error:
        raise cannot_judge(name, "NumPy", error) from None
    pending = iter(nodes)

    def traced(part: Any) -> Any:
        x = np.asarray(part)
        made = tracer.array(composites.held(next(pending), format_of(x.dtype)), x.dtype)
        made = tracer.constant(x) if arrays.is_long(x) else made
        made.is_scalar = x is not part
        for base, values in zip(operands, after, strict=True):
            if not base.is_constant and np.may_share_memory(x, values):
                arrays.forbid_writes(made, base)
        return made

    return mapped(traced, own)
