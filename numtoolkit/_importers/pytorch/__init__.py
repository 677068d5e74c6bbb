"""Trace a PyTorch function or module, by running it on tensors that hold nodes and no values."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from numtoolkit._floats.formats import format_of
from numtoolkit._graph.nodes import Node
from numtoolkit._importers.pytorch.decompositions import attention, from_elements
from numtoolkit._importers.pytorch.dispatch import TorchTracer
from numtoolkit._importers.pytorch.untraced import outputs_of, restored, weights_of
from numtoolkit._importers.tracing import Tracing
from numtoolkit._process import exclusive, silenced


def trace(
    tracing: Tracing, with_autograd: bool = False, is_unfused: bool = False
) -> dict[str, Node]:
    """Return the outputs. Each setting is off until the function turns out to need it."""
    with_autograd |= tracing.gradients is not None
    tracer = TorchTracer(tracing, weights_of(tracing.function), refuses_fused=not is_unfused)
    try:
        with (
            exclusive(),
            _unfused() if is_unfused else nullcontext(),
            silenced(),
            torch.inference_mode(False),  # which also undoes the two that follow
            torch.set_grad_enabled(with_autograd),
            torch.autograd.set_multithreading_enabled(False),
            restored(tracing.function if isinstance(tracing.function, torch.nn.Module) else None),
            tracer.undo,
        ):
            given = {name: tracer.given(name) for name in tracing.arguments}
            with tracer, _WrittenOut(tracer):
                outputs = outputs_of(tracing, given, tracer.like)
    except Exception as error:
        if "grad" in str(error) and not with_autograd:  # it runs a backward pass of its own
            return trace(tracing, True, is_unfused)
        if not tracer.has_met_fused:
            raise tracing.failure(error, "PyTorch") from error
    if tracer.has_met_fused:  # in a call that `_WrittenOut` does not see, as in TorchScript
        return trace(tracing, with_autograd, is_unfused=True)
    tracing.formats = {name: format_of(tensor.dtype) for name, tensor in outputs.items()}
    return {name: tracer.node_of(tensor) for name, tensor in outputs.items()}


class _WrittenOut(TorchFunctionMode):
    """Write some functions out before PyTorch sees them, so that their steps show."""

    def __init__(self, tracer: TorchTracer) -> None:
        self._tracer = tracer

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.nn.functional.multi_head_attention_forward, torch.lstm):
            with _unfused():
                return func(*args, **(kwargs or {}))
        if func is torch.nn.functional.scaled_dot_product_attention:
            func = attention
        elif func in (torch.tensor, torch.as_tensor) and args and type(args[0]) in (list, tuple):
            func = from_elements if any(map(torch.is_tensor, tree_leaves(args[0]))) else func
        elif func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            with _disable_current_modes():  # it would reach no operator
                return self._tracer.rebind(*args)
        return func(*args, **(kwargs or {}))


@contextmanager
def _unfused() -> Iterator[None]:
    """Turn off the operators whose steps do not show. This reaches every thread, so be brief."""
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(False, None, None, None):
        yield
