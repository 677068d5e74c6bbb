"""Turn each call that NumPy hands over into stages."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from numtoolkit._floats.formats import FLOAT64, format_of
from numtoolkit._floats.rounding import round_to
from numtoolkit._importers.numpy_calls import unruled, views
from numtoolkit._importers.numpy_calls.arrays import (
    Memory,
    Traced,
    as_array,
    leaves,
    mapped,
    snapshot,
)
from numtoolkit._importers.numpy_calls.rules import (
    COMBINATIONS,
    COMPUTING,
    MOVING,
    OPERANDS,
    SEQUENCES,
    UFUNCS,
)
from numtoolkit._importers.slots import Slot
from numtoolkit._importers.tracing import Tracing, current_origin
from numtoolkit._program import build, composites
from numtoolkit._program.extents import is_within, wrapped_to
from numtoolkit._program.stages import Stage, apply, broadcast, number, written_at

_MAY_WRAP = ("add", "subtract", "multiply", "negative", "square", "power", "left_shift", "invert")
_MAY_WRAP += ("matmul", "dot", "einsum", "tensordot", "diff")  # type: ignore[assignment]
_OF_SHAPE = ("shape", "ndim", "size", "result_type", "iscomplexobj", "isrealobj", "can_cast")
_GIVE_ARRAYS = ("where", "full", "full_like", "zeros_like", "ones_like", "empty_like")
_KEEP_ORDER = (*_GIVE_ARRAYS, "clip", "round", "around", "nan_to_num", "sort", "roll", "cumsum")
_signature = cache(inspect.signature)


class Tracer:
    def __init__(self, tracing: Tracing) -> None:
        self.tracing = tracing
        self._tables: dict[tuple[Any, ...], Stage] = {}

    def array(self, stage: Stage, dtype: Any, layout: np.ndarray | None = None) -> Traced:
        slot = Slot(stage)
        return Traced(self, np.dtype(dtype), Memory(slot), slot, layout)

    def constant(self, values: Any) -> Any:
        """An ordinary array as one that can take traced values. Anything else is left as it is."""
        if type(values) is not np.ndarray or values.dtype.kind in "cOSUMm" or values.dtype.names:
            return values
        slot = Slot(broadcast(0, values.shape))
        return Traced(self, values.dtype, Memory(slot, values, is_stale=True), slot, values)

    def stage_of(self, x: Any) -> Stage:
        if type(x := as_array(x)) is Traced:
            return x.read()
        format_of(x.dtype)
        if not x.ndim:
            return number(float(x))
        key = x.ctypes.data, x.shape, x.strides, x.dtype
        known = self._tables.get(key)
        if known is None or known.kind != "table" or not np.array_equal(known.value, x):
            known = self._tables[key] = snapshot(x)
        return known

    def values(self, x: Any) -> Any:
        """Of a traced array, on these inputs."""
        if type(x) is not Traced:
            return x
        if x.is_constant:
            return x.layout
        found = np.asarray(self.tracing.estimate(x.read()).value)
        return np.asarray(
            round_to(found, format_of(x.dtype)) if x.dtype.itemsize < 4 else found
        ).astype(x.dtype)

    def can_leave(self, x: Traced) -> bool:
        if not format_of(x.dtype).is_integer and (x.shape or self.tracing.gradients is not None):
            return False
        variance = self.tracing.estimate(x.read()).variance
        return variance is None or not variance.any()

    def converted(self, x: Any, dtype: Any) -> Stage:
        old = as_array(x).dtype
        return composites.converted(self.stage_of(x), format_of(old), format_of(dtype))

    def ufunc(self, ufunc: np.ufunc, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
        call = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._dispatch(call, args, kwargs, partial(self._ufunc, ufunc, method))

    def function(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.__name__ in _OF_SHAPE:
            return func(*mapped(_hollow, args), **kwargs)
        if func.__name__ in views.VIEWS and type(args[0]) is Traced:
            with written_at(current_origin()):
                found = views.VIEWS[func.__name__](func, *args, **kwargs)
            if found is not NotImplemented:
                return found
        if func.__name__ in views.SHOWN:
            with written_at(current_origin()):
                return views.shown(func, args, kwargs, self._computed)
        return self._computed(func, args, kwargs)

    def _computed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._dispatch(func, args, kwargs, partial(self._function, func))

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any], by_rule: Any) -> Any:
        traced = [x for x in leaves((args, kwargs)) if type(x) is Traced]
        if all(x.is_constant for x in traced):
            return self._on_constants(func, args, kwargs, traced)
        kwargs = dict(kwargs)
        targets = [x for x in leaves(kwargs.pop("out", None)) if x is not None]
        targets = [x for x in targets if not getattr(x, "is_scalar", False)]
        mask = kwargs.pop("where", True) if isinstance(func, np.ufunc) else True
        with written_at(current_origin()):
            result = by_rule(args, kwargs)
            if result is NotImplemented:
                result = unruled.opaque(self, func, args, kwargs)
            elif type(result) is Traced:
                result.is_scalar = not result.shape and func.__name__ not in _GIVE_ARRAYS
                if func.__name__ in _KEEP_ORDER or getattr(func, "signature", "") is None:
                    result.lay_out_like(args, kwargs.get("order", "K"))
            for target, part in zip(targets, leaves(result), strict=False):
                stage = self.converted(part, views.writable(target).dtype)
                if mask is not True:
                    stage = apply("where", self.stage_of(mask), stage, target.read())
                target.write(stage)
        return result if not targets else targets[0] if len(targets) == 1 else tuple(targets)

    def _on_constants(self, func: Any, args: Any, kwargs: Any, traced: Sequence[Traced]) -> Any:
        def wrapped(x: Any) -> Any:
            if type(x) is not np.ndarray:
                return x
            shared = [one for one in traced if np.may_share_memory(one.layout, x)]
            same = [one for one in shared if one.layout is x]
            if same or not shared:
                return same[0] if same else self.constant(x)
            return views.forbid_writes(self.constant(x), shared[0])

        for x in traced:
            x.memory.is_stale = True
        return mapped(wrapped, func(*mapped(self.values, args), **mapped(self.values, kwargs)))

    def _ufunc(self, ufunc: np.ufunc, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
        name, step = ufunc.__name__, COMBINATIONS.get(ufunc.__name__)
        if method == "at":
            return views.combine_at(ufunc, step, *args)
        if not {"dtype", "casting", "order"}.issuperset(kwargs) and method in ("__call__", "outer"):
            return NotImplemented
        if method == "outer":
            return ufunc(as_array(args[0])[(..., *[None] * np.ndim(args[1]))], args[1], **kwargs)
        if method in ("reduce", "accumulate") and step is not None:
            if method == "reduce":
                return self._function(getattr(np, step), args, {"axis": 0} | kwargs)
            scanned = build.scan(step, self.stage_of(args[0]), kwargs.get("axis", 0))
            return self._typed(name, scanned, _type_of(ufunc.accumulate, args, kwargs))
        if method != "__call__" or name not in UFUNCS:
            return NotImplemented
        dtype = _type_of(ufunc, args, kwargs)
        operands = [self._operand(x, args, is_compared=dtype.kind == "b") for x in args]
        if "dtype" in kwargs:
            operands = [self.converted(x, dtype) for x in args]
        is_truth = dtype.kind == "b" and name in ("invert", "add", "matmul")
        rule = UFUNCS[
            {"invert": "logical_not", "add": "logical_or"}.get(name, name) if is_truth else name
        ]
        result = rule(*operands)
        if name == "reciprocal" and dtype.kind in "iu":
            result = apply("trunc", result)
        return self._typed(name, result, dtype)

    def _operand(self, x: Any, others: Sequence[Any], is_compared: bool) -> Stage:
        """NumPy rounds a Python number to the type of the array that it meets. A kernel may."""
        if type(x) is not float:
            return self.stage_of(x)
        fmt = format_of(_type_of(np.add, others, {}))
        return (
            number(float(round_to(np.asarray(x), fmt)))
            if is_compared
            else composites.held(number(x), fmt)
        )

    def _function(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.__name__
        if name in views.WRITES:
            return views.WRITES[name](*args, **kwargs)
        if name == "getitem":
            return self.array(views.picked(*args), args[0].dtype)
        if name == "argpartition":
            return np.argsort(args[0], *args[2:3], **{k: kwargs[k] for k in kwargs if k == "axis"})
        rule = COMPUTING.get(name) or MOVING.get(name)
        try:
            bound = _signature(rule).bind(*args, **kwargs)  # type: ignore[arg-type]
        except TypeError:
            return NotImplemented
        given = bound.arguments
        dtype = _type_of(func, args, kwargs) if name in COMPUTING else _moved_type(given)
        for key, value in given.items():
            if key in SEQUENCES:
                given[key] = tuple(map(self.stage_of, value))
            elif key in OPERANDS and value is not None:
                given[key] = self.stage_of(value)
            else:
                given[key] = mapped(lambda x: x.__array__() if type(x) is Traced else x, value)
        result = rule(*bound.args, **bound.kwargs)  # type: ignore[misc]
        if result is NotImplemented:
            return result
        if name == "nan_to_num" and not (fmt := format_of(dtype)).is_integer:
            result = apply(
                "where",
                apply("same", apply("abs", result), np.inf),
                apply("sign", result) * fmt.largest,
                result,
            )
        if name.startswith("full") and format_of(dtype).is_integer:
            result = composites.converted(result, FLOAT64, format_of(dtype))
        return self._typed(name, result, dtype)

    def _typed(self, name: str, result: Stage, dtype: np.dtype) -> Traced:
        fmt = format_of(dtype)
        if name in _MAY_WRAP and fmt.is_integer and not is_within(result, fmt.lowest, fmt.largest):
            result = composites.truth(result) if fmt.is_bool else wrapped_to(result, fmt)
        return self.array(composites.held(result, fmt), dtype)


def _hollow(x: Any) -> Any:
    return np.broadcast_to(np.zeros((), x.dtype), x.shape) if type(x) is Traced else x


def _type_of(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> np.dtype:
    def single(x: Any) -> Any:
        x = as_array(x) if type(x) is list and func is not np.tensordot else x
        return np.ones((1,) * x.ndim, x.dtype) if isinstance(x, Traced | np.ndarray) else x

    return np.asarray(func(*map(single, args), **{k: single(x) for k, x in kwargs.items()})).dtype


def _moved_type(given: dict[str, Any]) -> np.dtype:
    if given.get("dtype") is not None:
        return np.dtype(given["dtype"])
    values = (
        given["arrays"]
        if "arrays" in given
        else [next(given[n] for n in ("a", "x", "fill_value") if n in given)]
    )
    return np.result_type(*(as_array(x).dtype for x in values))
