"""Trace a NumPy function, by running it on arrays that hold nodes and no values.

NumPy lets an array override most functions, but not those that make arrays or draw numbers, so we
answer for these while a function is traced.
"""

import dis
import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._floats.formats import format_of
from numtoolkit._graph.gradient import gradients
from numtoolkit._graph.nodes import Node
from numtoolkit._importers.numpy_calls.arrays import as_array, is_array, traced_in
from numtoolkit._importers.numpy_calls.dispatch import NumpyTracer
from numtoolkit._importers.tracing import Tracing, is_random, is_users, named_leaves
from numtoolkit._process import exclusive, silenced

_CONVERSIONS = ("array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray")
_MAKERS = [name + like for name in ("zeros", "ones", "empty", "full") for like in ("", "_like")]
_SOFTMAXES = ("softmax", "log_softmax", "logsumexp")


def trace(tracing: Tracing) -> dict[str, Node]:
    tracer, wanted = NumpyTracer(tracing), tracing.checked_gradients()
    given = {name: tracer.given(name) for name in tracing.arguments}
    try:
        with exclusive(), silenced(), np.errstate(all="ignore"), intercepting(tracer):
            result = tracing.call(given)
    except Exception as error:
        # NumPy raises an error of its own when it cannot store an element.
        refused = error.__cause__ if isinstance(error.__cause__, InputError) else error
        raise tracing.failure(refused, "NumPy") from error
    arrays = {n: x for n, x in named_leaves(result) if is_array(x)}
    outputs = {name: tracer.node_of(x) for name, x in arrays.items()}
    if tracing.gradients is not None and outputs:
        seeds: dict[Node, Node] = {}
        for name, seed in tracing.seeds(outputs).items():
            seeds[outputs[name]] = seeds[outputs[name]] + seed if outputs[name] in seeds else seed
        found = gradients(seeds, [tracing.nodes[name] for name in wanted])
        arrays, outputs = given, dict(zip(wanted, found, strict=True))
    tracing.formats = {name: format_of(arrays[name].dtype) for name in outputs}
    return outputs


@contextmanager
def intercepting(tracer: NumpyTracer) -> Iterator[None]:
    """The caller holds `exclusive`."""
    draws = [name for name in np.random.__all__ if name.islower() and "state" not in name]
    makers = dict.fromkeys(_MAKERS, functools.partial(_writable, tracer))
    modules: dict[str, dict[str, Any]] = {
        "numpy": makers | dict.fromkeys(_CONVERSIONS, _converted),
        "numpy.random": dict.fromkeys(draws, _drawn),
        "scipy.special": dict.fromkeys(_SOFTMAXES, lambda f, *a, **k: tracer.function(f, a, k)),
    }
    with ExitStack() as undo, _generators_unused(tracer.tracing):
        for name in modules.keys() & sys.modules.keys():
            ours = {id(getattr(sys.modules[name], n)): code for n, code in modules[name].items()}
            _rebind(getattr(tracer.tracing.function, "__globals__", {}), ours, undo)
            _stand_in(sys.modules[name], modules[name], undo)
        yield


def _rebind(names: dict[str, Any], ours: Mapping[int, Callable[..., Any]], undo: ExitStack) -> None:
    """For what the function's own file has imported by name. `ours` is by the originals' ids."""
    thread = threading.get_ident()

    def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return ours[id(original)](original, *args, **kwargs)

    for name, found in list(names.items()):
        if id(found) in ours and is_users(names.get("__file__", "")):
            undo.callback(names.__setitem__, name, found)
            names[name] = functools.partial(call, found)


def _stand_in(module: ModuleType, ours: Mapping[str, Callable[..., Any]], undo: ExitStack) -> None:
    """Each of `ours` is called with the module's own function first."""
    thread = threading.get_ident()

    class Intercepting(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            # Not by `super()`: in another thread, the module may have its own class again by now.
            found = ModuleType.__getattribute__(self, name)
            if name not in ours or threading.get_ident() != thread:
                return found
            frame = sys._getframe(1)
            # Compiled code has no frame of its own, and would crash on anything but a real array.
            is_python = _names_read(frame.f_code).get(frame.f_lasti) == name
            applies = is_python and is_users(frame.f_code.co_filename)
            return functools.partial(ours[name], found) if applies else found

    undo.callback(setattr, module, "__class__", type(module))
    module.__class__ = Intercepting


@functools.lru_cache(1024)
def _names_read(code: CodeType) -> dict[int, str]:
    """By offset. Once an instruction is specialised, a frame may point at the caches after it."""
    return {
        offset: one.argval
        for one, following in itertools.pairwise(dis.get_instructions(code))
        if one.opname in ("LOAD_ATTR", "LOAD_METHOD")
        for offset in range(one.offset, following.offset)
    }


def _converted(
    convert: Callable[..., Any], given: Any, dtype: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if not traced_in(given):
        return convert(given, dtype, *args, **kwargs)
    x, copies = as_array(given), kwargs.get("copy", convert.__name__ == "array") is True
    order = {"ascontiguousarray": "C", "asfortranarray": "F"}.get(convert.__name__)
    extra = kwargs.get("ndmin", 0 if order is None else 1) - x.ndim
    order = order or kwargs.get("order", args[0] if args else "K")
    x = x.astype(x.dtype if dtype is None else dtype, order, copy=copies or x.is_scalar)
    x.is_scalar = False
    return x[(None,) * extra] if extra > 0 else x


def _writable(tracer: NumpyTracer, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """An array that the function may go on to write traced values to."""
    if make.__name__ == "full" and traced_in((args[1:], kwargs)):
        return tracer.function(make, args, kwargs)
    return tracer.constant(getattr(np, make.__name__.replace("empty", "zeros"))(*args, **kwargs))


def _drawn(draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if draw.__name__ == "default_rng" and any(x is not None for x in (*args, *kwargs.values())):
        return draw(*args, **kwargs)  # seeded, and so the same in every call
    raise is_random(f"np.random.{draw.__name__}")


@contextmanager
def _generators_unused(tracing: Tracing) -> Iterator[None]:
    named = dict(tracing.params)
    with suppress(TypeError, ValueError):  # not a plain function
        seen = inspect.getclosurevars(tracing.function)
        named |= {**seen.globals, **seen.nonlocals}
    sources = {n: x.bit_generator for n, x in named.items() if isinstance(x, np.random.Generator)}
    states = {name: source.state for name, source in sources.items()}
    try:
        yield
    finally:
        used = [name for name in sources if repr(sources[name].state) != repr(states[name])]
        for name in used:
            sources[name].state = states[name]
    if used:
        raise is_random(f"the generator `{used[0]}`")
