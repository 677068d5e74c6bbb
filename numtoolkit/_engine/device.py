"""JAX, imported when first needed."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numtoolkit._floats.formats import Format

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@functools.cache
def load_jax() -> Any:
    """JAX with its back end started. If we start it, it takes GPU memory only as needed."""
    import jax

    ours = _PREALLOCATE not in os.environ
    try:
        os.environ.setdefault(_PREALLOCATE, "false")
        jax.devices()
    finally:
        if ours:
            os.environ.pop(_PREALLOCATE, None)  # another thread may have done so
    return jax


def has_gpu() -> bool:
    return bool(load_jax().default_backend() == "gpu")


def suits_xla(fmt: Format) -> bool:
    """XLA has no six-bit types, and reaches E8M0's least number only through a subnormal."""
    return fmt.bits != 6 and fmt.has_zero


@contextmanager
def own_jax_settings() -> Iterator[None]:
    """64-bit types, and none of the user's strictness, which is not meant for this code."""
    jax = load_jax()
    with (
        jax.enable_x64(True),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield
