"""Functions that have no rule, and so are left to NumPy to run."""

from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._floats.formats import format_of
from numtoolkit._graph import composites
from numtoolkit._graph.nodes import constant
from numtoolkit._importers.numpy_calls import views
from numtoolkit._importers.numpy_calls.arrays import Traced, is_long, leaves, mapped
from numtoolkit._importers.tracing import cannot_judge, current_origin

_READ_BITS = ("nextafter", "spacing", "frexp", "signbit")


def opaque(tracer: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, arrays = func.__name__, [x for x in leaves((args, kwargs)) if type(x) is Traced]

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
        before = [tracer.values(x) for x in arrays]
        own = call(after := [x.copy() for x in before])
        if own is None or any(
            a.tobytes() != b.tobytes() for a, b in zip(before, after, strict=True)
        ):
            raise InputError("It changes an array in place")
        results = [np.asarray(x) for x in leaves(own)]
        is_whole = [format_of(x.dtype).is_integer for x in results]
        moves = any(not (x.is_constant or format_of(x.dtype).is_integer) for x in arrays)
        if moves and not all(is_whole) and tracer.tracing.gradients is not None:
            raise InputError("Its gradient is not known here, as it would be in PyTorch or JAX")
        if name in _READ_BITS or all(is_whole):
            nodes = [constant(x) for x in results]
        else:
            nodes = tracer.tracing.opaque(name, run, [x.read() for x in arrays])
    except Exception as error:
        raise cannot_judge(name, current_origin(), "NumPy", error) from None
    pending = iter(nodes)

    def traced(part: Any) -> Any:
        x = np.asarray(part)
        made = tracer.array(composites.held(next(pending), format_of(x.dtype)), x.dtype)
        made = tracer.constant(x) if is_long(x) else made
        made.is_scalar = x is not part
        for base, values in zip(arrays, after, strict=True):
            if not base.is_constant and np.may_share_memory(x, values):
                views.forbid_writes(made, base)
        return made

    return mapped(traced, own)
