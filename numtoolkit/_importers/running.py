"""Run a reference function itself, untraced."""

from typing import Any

import numpy as np

from numtoolkit._engine.device import load_jax
from numtoolkit._engine.tensors import as_tensor, native
from numtoolkit._importers.tracing import Tracing, named_leaves
from numtoolkit._process import exclusive, silenced


def own_outputs(library: str, call: Tracing) -> dict[str, np.ndarray]:
    """Return the outputs by name; none where the library has no way to compute them.

    The inputs must be NumPy arrays that the function may overwrite.
    """
    with exclusive(), silenced(), np.errstate(all="ignore"):
        outputs = _RUNNERS[library](call) if library in _RUNNERS else {}
    arrays = {name: x for name, x in outputs.items() if hasattr(x, "dtype")}
    return {name: np.array(native(as_tensor(x, name))) for name, x in arrays.items()}


def _in_numpy(call: Tracing) -> dict[str, Any]:
    return dict(named_leaves(call.call(call.inputs))) if call.gradients is None else {}


def _in_jax(call: Tracing) -> dict[str, Any]:
    jax = load_jax()
    from numtoolkit._importers.jaxpr import _backward, _forward

    is_double = any(tensor.dtype == np.float64 for tensor in call.inputs.values())
    with (
        jax.enable_x64(is_double or jax.config.jax_enable_x64),
        jax.default_matmul_precision("highest"),
    ):
        given = {name: jax.numpy.asarray(tensor) for name, tensor in call.inputs.items()}
        return (_forward if call.gradients is None else _backward)(call, given)


def _in_torch(call: Tracing) -> dict[str, Any]:
    from numtoolkit._importers.pytorch.untraced import run

    return run(call)


_RUNNERS = {"numpy": _in_numpy, "jax": _in_jax, "torch": _in_torch}
