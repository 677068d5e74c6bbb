"""Functions that have no rule, and so are left to NumPy to run."""

from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._floats.formats import format_of
from numtoolkit._importers.numpy_calls.arrays import Traced, leaves, mapped
from numtoolkit._importers.tracing import cannot_judge, current_origin
from numtoolkit._program import build, composites
from numtoolkit._program.stages import table

# Each element of the result is one of the first argument's, or zero.
_MOVES = ("diag", "diagonal", "diagflat", "rot90", "fliplr", "flipud", "delete", "resize")
_MOVES += ("reshape", "ravel", "atleast_1d", "atleast_2d", "atleast_3d")  # type: ignore[assignment]
_READ_BITS = ("view", "nextafter", "spacing", "frexp", "signbit")


def opaque(tracer: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, arrays = func.__name__, [x for x in leaves((args, kwargs)) if type(x) is Traced]
    if name in _MOVES and len(arrays) == 1 and arrays[0] is args[0]:
        x = arrays[0]
        picks = func(np.arange(1, x.size + 1).reshape(x.shape), *args[1:], **kwargs)
        flat = build.pad(build.reshape(x.read(), (x.size,)), 0, 1, 0)
        return tracer.array(build.take(flat, picks, 0), x.dtype)

    def call(values: list[np.ndarray]) -> Any:
        pending = iter(values)
        given, named = mapped(lambda x: next(pending) if type(x) is Traced else x, (args, kwargs))
        result = func(*given, **named)
        return tuple(result) if isinstance(result, tuple) else result

    def run(dtype: Any, *values: np.ndarray) -> list[np.ndarray]:
        types = (x.dtype if format_of(x.dtype).is_integer else dtype for x in arrays)
        result = call([x.astype(one) for x, one in zip(values, types, strict=True)])
        return [np.asarray(x) for x in leaves(result)]

    try:
        own = call([tracer.values(x).copy() for x in arrays])
        if own is None:
            raise InputError("It changes an array in place")
        results = [np.asarray(x) for x in leaves(own)]
        is_whole = [format_of(x.dtype).is_integer for x in results]
        moves = any(not (x.is_constant or format_of(x.dtype).is_integer) for x in arrays)
        if moves and not all(is_whole) and tracer.tracing.gradients is not None:
            raise InputError("Its gradient is not known here, as it would be in PyTorch or JAX")
        if name in _READ_BITS or all(is_whole):
            stages = [table(x) for x in results]
        else:
            stages = tracer.tracing.opaque(name, run, [x.read() for x in arrays])
    except Exception as error:
        raise cannot_judge(name, current_origin(), "NumPy", error) from None
    made = (
        tracer.array(composites.held(stage, format_of(x.dtype)), x.dtype)
        for stage, x in zip(stages, results, strict=True)
    )
    return mapped(lambda _: next(made), own)
