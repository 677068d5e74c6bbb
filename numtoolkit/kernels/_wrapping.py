"""What the adapters of Python functions share."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from numtoolkit._case.live import Kernel, parameters_of
from numtoolkit._importers.tracing import GRAD_OUTPUT


class Adapter:
    """A kernel that asks for `names`, as a function does in its signature."""

    adapts: tuple[str, Kernel] | None = None  # the adapter's name, and the user's function

    def __init__(self, call: Callable[..., Any], names: Iterable[str], description: str) -> None:
        self._call, self._description = call, description
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in dict.fromkeys(names)]
        )

    def __call__(self, **arguments: Any) -> Any:
        return self._call(**arguments)

    def __repr__(self) -> str:
        return self._description


def adapt(function: Kernel, call: Callable[..., Any], adapter: str) -> Kernel:
    name = getattr(function, "__name__", type(function).__name__)
    kernel = Adapter(call, parameters_of(function), f"{adapter}({name})")
    kernel.adapts = adapter, function
    return kernel


def takes_names(function: Kernel, inputs: Collection[str]) -> bool:
    """A library's function has its own names for the inputs, so it gets them in the op's order."""
    return any(
        parameter.kind is parameter.VAR_KEYWORD
        or (name in inputs and parameter.kind is not parameter.POSITIONAL_ONLY)
        for name, parameter in parameters_of(function).items()
    )


def split(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs and the settings. The gradients of several outputs are one input."""
    inputs = {n: a for n, a in arguments.items() if isinstance(a, np.ndarray) or n == GRAD_OUTPUT}
    return inputs, {name: value for name, value in arguments.items() if name not in inputs}


def call_with(function: Kernel, inputs: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
    if takes_names(function, inputs):
        return function(**inputs, **settings)
    return function(*inputs.values(), **settings)
