"""Large arrays whose arithmetic PyTorch shares among its threads.

Threads of our own take turns at Python's lock between NumPy calls, so a pass of a few milliseconds
gains little from them. PyTorch's never take it.
"""

import os
import sys
from functools import cache
from typing import Any

import numpy as np

LARGE = 1 << 16  # elements, from which an array repays waking the threads

# These mean the same in both libraries, under the same names.
_UFUNCS = {
    *(np.add, np.subtract, np.multiply, np.divide, np.negative, np.absolute, np.square),
    *(np.exp, np.log, np.tanh, np.sqrt, np.maximum, np.minimum, np.matmul, np.bitwise_and),
    *(np.greater, np.greater_equal, np.less, np.less_equal, np.not_equal),
}
_REDUCTIONS: dict[np.ufunc, str] = {np.add: "sum", np.maximum: "amax", np.minimum: "amin"}
_WIDE = {np.dtype(name) for name in ("float64", "float32", "int64", "int32")}
_PROCESS = os.getpid()


def has_threads() -> bool:
    """Only if the user has loaded PyTorch. Its threads do not survive a fork."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.get_num_threads() > 1 and os.getpid() == _PROCESS


def threaded(array: np.ndarray) -> np.ndarray:
    """Smaller ones are marked too, as a product or a broadcast of them may be large."""
    return array.view(_Threaded) if array.size >= LARGE // 16 and array.ndim else array


class _Threaded(np.ndarray):
    """Whatever PyTorch might do otherwise than NumPy is left to NumPy."""

    def astype(self, dtype: Any, order: Any = "K", *rest: Any, copy: bool = True) -> Any:  # type: ignore[override]
        is_float = self.dtype.type.__name__ in ("float64", "float32", "float16", "bfloat16")
        is_suited = (is_float or self.dtype == bool) and self.size >= LARGE and _is_shareable(self)
        if rest or not is_suited or np.dtype(dtype).char not in "df":
            return threaded(_plain(self).astype(dtype, order, *rest, copy=copy))
        if self.dtype == dtype and not copy and order == "K":
            return self
        result = np.empty_like(self, dtype, order)
        _tensor(result).copy_(_tensor(self))
        return result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        args = tuple(map(_plain, args))
        if "out" in options:
            options["out"] = tuple(map(_plain, options["out"]))
        result = None
        if method == "__call__" and ufunc in _UFUNCS:
            result = _called(ufunc, args, **options)
        elif method == "reduce" and ufunc in _REDUCTIONS:
            result = _reduced(ufunc, *args, **options)
        result = getattr(ufunc, method)(*args, **options) if result is None else result
        return threaded(result) if isinstance(result, np.ndarray) else result

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.where and len(args) == 3 and (chosen := _where(*args)) is not None:
            return threaded(chosen)
        result = super().__array_function__(function, types, args, options)
        return threaded(result) if function is np.broadcast_to else result  # which unmarks


def _called(
    ufunc: np.ufunc, args: tuple[Any, ...], out: Any = None, dtype: Any = None, **options: Any
) -> Any:
    arrays = list(map(np.asarray, args))
    if options or _work(ufunc, arrays) < LARGE:
        return None
    types = (type(arg) if type(arg) in (int, float) else np.asarray(arg).dtype for arg in args)
    *loop, dtype = ufunc.resolve_dtypes((*types, None), signature=(*[None] * len(args), dtype))
    if not (_WIDE.issuperset(loop) and all(map(_is_shareable, [*arrays, *(out or ())]))):
        return None
    operands = [
        array if array.dtype == each else threaded(array).astype(each)
        for array, each in zip(arrays, loop, strict=True)
    ]
    # With `out`, the user's autocast does not apply. An empty one is resized.
    torch, tensors = sys.modules["torch"], list(map(_tensor, operands))
    result = _tensor(out[0]) if out else tensors[0].new_empty(0, dtype=_type(dtype))
    return getattr(torch, ufunc.__name__)(*tensors, out=result).numpy()


def _work(ufunc: np.ufunc, arrays: list[np.ndarray]) -> int:
    if ufunc is not np.matmul:
        return np.broadcast(*arrays).size
    a, b = arrays
    return a.size * b.shape[-1] // 16 if min(a.ndim, b.ndim) > 1 else 0


def _where(*args: Any) -> np.ndarray | None:
    condition, *sides = arrays = list(map(np.asarray, args))
    is_plain = condition.dtype == bool and all(side.dtype == np.float64 for side in sides)
    if not (is_plain and np.broadcast(*arrays).size >= LARGE and all(map(_is_shareable, arrays))):
        return None
    return sys.modules["torch"].where(*map(_tensor, arrays)).numpy()  # type: ignore[no-any-return]


def _reduced(ufunc: np.ufunc, array: np.ndarray, **options: Any) -> Any:
    axes, initial = options.get("axis"), options.get("initial")
    is_plain = options.get("keepdims") and options.get("where", True) is True
    is_plain = is_plain and options.get("dtype") is None and "out" not in options
    is_suited = array.dtype == np.float64 and array.size >= LARGE and _is_shareable(array)
    if not (is_plain and axes and is_suited):
        return None
    result = getattr(_tensor(array), _REDUCTIONS[ufunc])(axes, keepdim=True).numpy()
    return result if initial is None else ufunc(result, initial)


def _plain(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, _Threaded) else value


def _is_shareable(array: np.ndarray) -> bool:
    return array.size > 0 and array.flags.aligned and min(array.strides, default=0) >= 0


@cache
def _type(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


def _tensor(array: np.ndarray) -> Any:
    """The same memory. DLPack takes what is read-only, but no bfloat16."""
    bits = array.view(f"i{array.itemsize}", np.ndarray)
    return sys.modules["torch"].from_dlpack(bits).view(_type(array.dtype))
