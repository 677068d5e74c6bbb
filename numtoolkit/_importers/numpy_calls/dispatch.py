"""Turn each call that NumPy hands over into stages."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from numtoolkit._floats.formats import FLOAT32, format_of
from numtoolkit._floats.rounding import round_to
from numtoolkit._importers.array_types import compared, is_long_product, stored, with_sentinels_in
from numtoolkit._importers.numpy_calls import integers, unruled, views
from numtoolkit._importers.numpy_calls.arrays import (
    Memory,
    Traced,
    as_array,
    is_array,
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
    STORED,
    UFUNCS,
)
from numtoolkit._importers.slots import Slot
from numtoolkit._importers.tracing import Tracing, current_origin
from numtoolkit._program import build, composites
from numtoolkit._program.stages import Stage, apply, broadcast, compact, number, table, written_at

_STORING = ("maximum", "minimum", "fmax", "fmin", *integers.DIVISIONS)
_OF_NUMBERS = ("add", "subtract", "multiply", "divide", "power", "negative", "absolute")
_OF_SHAPE = ("shape", "ndim", "size", "result_type", "iscomplexobj", "isrealobj", "can_cast")
_GIVE_ARRAYS = ("where", "full", "full_like", "zeros_like", "ones_like", "empty_like")
_KEEP_ORDER = (*_GIVE_ARRAYS, "clip", "round", "around", "sort", "roll", "cumsum")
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
        if (stage := x.read()).kind == "table" and stage.value.dtype == x.dtype:
            return stage.value  # which may have more bits than float64
        found = np.asarray(self.tracing.estimate(stage).value)
        return np.asarray(
            round_to(found, format_of(x.dtype)) if x.dtype.itemsize < 4 else found
        ).astype(x.dtype)

    def can_leave(self, x: Traced) -> bool:
        if not format_of(x.dtype).is_integer and (x.shape or self.tracing.gradients is not None):
            return False
        variance = self.tracing.estimate(x.read()).variance
        return variance is None or not variance.any()

    def converted(self, x: Any, dtype: Any) -> Stage:
        stage, old, new = self.stage_of(x), format_of(as_array(x).dtype), format_of(dtype)
        if compact(stage).kind == "number" and not new.is_bool:
            return stored(stage, new)
        if stage.kind == "table" and old.is_integer and new.is_integer and old is not new:
            return table(stage.value.astype(dtype))
        if not (new.is_integer or new.holds(old)):
            stage = with_sentinels_in(stage, new)
        return composites.converted(stage, old, new)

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
        if method == "reduce" and step is not None:
            return self._function(getattr(np, step), args, {"axis": 0} | kwargs)
        if method == "accumulate" and step is not None:
            dtype = _type_of(ufunc.accumulate, args, kwargs)
            scanned = build.scan(step, self.converted(args[0], dtype), kwargs.get("axis", 0))
            return self._typed(f"cum{step}", scanned, dtype)
        if method != "__call__" or name not in UFUNCS:
            return NotImplemented
        dtype = _type_of(ufunc, args, kwargs)
        is_test = dtype.kind == "b" and not name.startswith(("logical", "add", "multiply"))
        fitting = [1 if type(x) is int else x for x in args]  # any integer can be compared
        common = _type_of(np.add, fitting, {}) if is_test and len(args) == 2 else dtype
        operands = [
            self.converted(x, dtype)
            if "dtype" in kwargs and is_array(x) and not is_test
            else self._operand(x, common, is_stored=is_test or name in _STORING)
            for x in args
        ]
        if is_test or name in integers.DIVISIONS:
            operands = list(map(compared, operands))
        if format_of(dtype).is_integer:
            result = integers.ufunc(self.tracing, name, operands, format_of(dtype))
        else:
            result = UFUNCS[name](*operands)
        result = self._typed(name, result, dtype)
        if name in _OF_NUMBERS and all(map(_is_number, args)):
            result.is_number = True
        return result

    def _operand(self, x: Any, dtype: np.dtype, is_stored: bool) -> Stage:
        """NumPy rounds a Python number to the type of the array that it meets.

        In arithmetic a kernel need not, unless the number overflows.
        """
        stage, fmt = self.stage_of(x), format_of(dtype)
        if fmt.is_integer or not _is_number(x):
            return stage
        if stage.kind == "number" and (is_stored or abs(stage.value) > fmt.largest):
            return stored(stage, fmt)
        if stage.kind == "number" and FLOAT32.holds(fmt) and abs(stage.value) > 2**24:
            stage = composites.rounded(stage, FLOAT32)  # a mask's, to be compared with later
        return composites.held(stage, fmt)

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
        if name in ("mean", "var", "std") and format_of(dtype).is_integer:
            return NotImplemented

        def stage(key: str, x: Any) -> Stage:
            if name == "clip":  # whose ends may lie beyond an integer type's
                return self._operand(x, dtype, is_stored=True)
            is_stored = key in STORED or (name == "where" and key != "condition")
            is_cast = is_stored or given.get("dtype") is not None
            return self.converted(x, dtype) if is_cast else self.stage_of(x)

        for key, value in given.items():
            if key in SEQUENCES:
                given[key] = tuple(stage(key, x) for x in value)
            elif key in (*OPERANDS, *STORED) and value is not None:
                given[key] = stage(key, value)
            else:
                given[key] = mapped(lambda x: x.__array__() if type(x) is Traced else x, value)
        return self._typed(name, rule(*bound.args, **bound.kwargs), dtype)  # type: ignore[misc]

    def _typed(self, name: str, result: Any, dtype: np.dtype) -> Any:
        fmt = format_of(dtype)
        if result is NotImplemented or (fmt.is_integer and is_long_product(result)):
            return NotImplemented
        if fmt.is_integer and name in integers.MAY_WRAP:
            result = integers.wrapped(result, fmt)
        return self.array(composites.held(result, fmt), dtype)


def _is_number(x: Any) -> bool:
    return x.is_number if type(x) is Traced else type(x) in (int, float)


def _hollow(x: Any) -> Any:
    return np.broadcast_to(np.zeros((), x.dtype), x.shape) if type(x) is Traced else x


def _type_of(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> np.dtype:
    def single(x: Any) -> Any:
        if type(x) is Traced and x.is_number:
            return 1.0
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
