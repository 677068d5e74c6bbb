"""From a whole model to the part at fault."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from numtoolkit._case.parameters import checked_causes
from numtoolkit._engine.tensors import load_jax
from numtoolkit._engine.threads import progress_bar, showing_progress
from numtoolkit._errors import InputError, checked_seconds
from numtoolkit._files.buffers import checked_path
from numtoolkit._importers.function import Function
from numtoolkit._models.judging import Judge
from numtoolkit._process import interruptible
from numtoolkit._results.located import Located


@interruptible
def locate(
    model: Any,
    inputs: Mapping[str, Any] | tuple[Any, ...],
    *,
    reference: Any = None,
    backward: bool = False,
    providers: Sequence[Any] | None = None,
    allow: Sequence[str] | None = None,
    seconds: float | None = None,
    progress: bool = True,
) -> Located:
    """Run a model once, and judge each part on the inputs that it really got.

    `model` is a PyTorch module, a JAX function, or the path of an ONNX model, which ONNX Runtime
    runs with `providers`. `inputs` is a dict of keyword arguments or a tuple of positional ones.
    For a module, `reference` is what it should compute, with the same module names, and by default
    its own code and weights; `backward` also judges its gradients.
    `allow` lists causes that any part may have, and `seconds` limits the search for each culprit's.
    An interrupt gives what was found so far.
    """
    if not isinstance(inputs, Mapping | tuple | list):
        raise InputError(
            f"`inputs` is a {type(inputs).__name__}, but must be a dict of keyword arguments or a "
            "tuple of positional ones, such as (x,)."
        )
    args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    seconds = None if seconds is None else checked_seconds(seconds)
    title, examine = _examination(model, reference, backward, providers)
    with progress_bar(progress, None, "part") as bar, showing_progress(False):
        judge, is_interrupted = Judge(checked_causes(allow) or (), seconds, bar), True
        with suppress(KeyboardInterrupt):
            examine(judge, args, kwargs)
            is_interrupted = False
        located = judge.located(title, is_interrupted)
        judge.expect(len(located.culprits))
        with suppress(KeyboardInterrupt):  # a finding that is not made now is made when it is read
            for culprit in () if is_interrupted else located.culprits:
                judge.advance(f"{culprit.name}: {culprit.finding.cause}")
    return located


def _examination(
    model: Any, reference: Any, backward: bool, providers: Sequence[Any] | None
) -> tuple[str, Callable[[Judge, Any, Any], None]]:
    """Return a title, and what judges the model on its positional and keyword arguments."""
    torch, is_file = sys.modules.get("torch"), isinstance(model, str | os.PathLike)
    if providers is not None and not is_file:
        raise InputError("`providers` are for the path of an ONNX model. Leave them out.")
    if torch and isinstance(model, torch.nn.Module):
        from numtoolkit._models.pytorch import parts

        return type(model).__name__, partial(parts.examine, model, reference, backward)
    if not (is_file or callable(model)):
        raise InputError(
            f"`model` is a {type(model).__name__}, but must be a torch.nn.Module, a JAX function "
            "or the path of an ONNX model."
        )
    if reference is not None or backward:
        raise InputError(
            "`reference` and `backward` are for PyTorch modules. A graph is held to its own steps; "
            "for a JAX function's gradient, locate jax.grad(function)."
        )
    if is_file:
        from numtoolkit._models import onnx_runtime

        path = Path(checked_path(model))
        return path.name, partial(onnx_runtime.examine, path, providers)
    load_jax()
    from numtoolkit._models import jax_function

    return Function(model).name, partial(jax_function.examine, model)
