"""Lets one piece of code pool a tile on the host, or on a device and then download the result."""

from collections.abc import Callable
from contextvars import ContextVar

import numpy as np

from numtoolkit._floats.arrays import Array, namespace

Delivery = tuple[Callable[[np.ndarray], object], Array]
AWAITED: ContextVar[list[Delivery]] = ContextVar("deliveries")


def deliver(take: Callable[[np.ndarray], object], array: Array) -> None:
    """`take(array)`: at once, or if JAX is tracing the array, when it has been computed."""
    if namespace(array) is np:
        take(array)
    else:
        AWAITED.get().append((take, array))
