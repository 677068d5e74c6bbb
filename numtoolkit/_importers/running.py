"""Run a reference function itself, untraced."""

from importlib import import_module

import numpy as np

from numtoolkit._engine.tensors import as_tensor, native
from numtoolkit._importers.tracing import Tracing, named_leaves
from numtoolkit._process import exclusive, silenced

_RUNNERS = {"jax": "jaxpr", "torch": "pytorch.untraced"}  # each has `run(call)`


def own_outputs(library: str, call: Tracing) -> dict[str, np.ndarray]:
    """Return the outputs by name; none where the library has no way to compute them.

    The inputs must be NumPy arrays that the function may overwrite.
    """
    outputs = {}
    with exclusive(), silenced(), np.errstate(all="ignore"):
        if library in _RUNNERS:
            outputs = import_module(f"numtoolkit._importers.{_RUNNERS[library]}").run(call)
        elif library == "numpy" and call.gradients is None:
            outputs = dict(named_leaves(call.call(call.inputs)))
    return {n: np.array(native(as_tensor(x, n))) for n, x in outputs.items() if hasattr(x, "dtype")}
