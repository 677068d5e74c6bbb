"""Trace a PyTorch function or module, by running it on tensors that hold nodes and no values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from numtoolkit._errors import InputError, unknown
from numtoolkit._floats.formats import format_of
from numtoolkit._graph.nodes import Node, broadcast
from numtoolkit._importers.pytorch.dispatch import TorchTracer
from numtoolkit._importers.pytorch.untraced import restored
from numtoolkit._importers.tracing import Tracing, current_origin, is_random, named_leaves
from numtoolkit._process import exclusive, silenced


def trace(tracing: Tracing) -> dict[str, Node]:
    with exclusive():
        with suppress(_FusedError):
            return _traced_somehow(tracing, is_unfused=False)
        with unfused():  # for calls that `WrittenOut` does not see, as in TorchScript
            return _traced_somehow(tracing, is_unfused=True)


class _FusedError(Exception):
    """The function must be traced again, with fused operators off."""


def _traced_somehow(tracing: Tracing, is_unfused: bool) -> dict[str, Node]:
    try:
        return _traced(tracing, is_unfused, with_autograd=tracing.gradients is not None)
    except InputError as error:
        if tracing.gradients is not None or "grad" not in str(error.__cause__):
            raise
    return _traced(tracing, is_unfused, with_autograd=True)  # it runs a backward pass of its own


def _traced(tracing: Tracing, is_unfused: bool, with_autograd: bool) -> dict[str, Node]:
    module = tracing.function if isinstance(tracing.function, torch.nn.Module) else None
    weights = {} if module is None else dict((*module.named_parameters(), *module.named_buffers()))
    tracer = TorchTracer(tracing, weights)
    tracer.refuses_fused = not is_unfused
    try:
        with (
            silenced(),
            torch.inference_mode(False),  # which also undoes the two that follow
            torch.set_grad_enabled(with_autograd),
            torch.autograd.set_multithreading_enabled(False),
            restored(module),
            tracer.undo,
        ):
            outputs = _run(tracing, tracer, weights)
    except Exception as error:
        if not tracer.has_met_fused:
            raise tracing.failure(error, "PyTorch") from error
    if tracer.has_met_fused:  # however the function passed the refusal on, or if it caught it
        raise _FusedError
    tracing.formats = {name: format_of(tensor.dtype) for name, tensor in outputs.items()}
    return {name: tracer.node_of(tensor) for name, tensor in outputs.items()}


def _run(
    tracing: Tracing, tracer: TorchTracer, weights: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    wanted = tracing.gradients or ()
    leaves = {name: tracer.given(name) for name in tracing.arguments}
    sources = {**weights, **leaves}
    for name in wanted:
        if name not in sources:
            raise unknown("input for a gradient:", name, sources)
        if not (
            sources[name].is_floating_point() if name in leaves else sources[name].requires_grad
        ):
            raise InputError(f"{name!r} can have no gradient. Leave it out of `actual`.")
        sources[name].requires_grad_()
    with tracer, WrittenOut():
        # A copy, since autograd does not let a function change a leaf in place.
        arguments = {name: x.clone() if name in wanted else x for name, x in leaves.items()}
        result = tracing.call(arguments)
    outputs = {name: x for name, x in named_leaves(result) if isinstance(x, torch.Tensor)}
    if tracing.gradients is None or not outputs:
        return outputs
    seeds = {n: seed for n, seed in tracing.seeds(outputs).items() if outputs[n].requires_grad}
    found: Any = [None] * len(wanted)
    if seeds:
        flowing = [tracer.like(outputs[name], seed) for name, seed in seeds.items()]
        with tracer:
            ends, starts = [outputs[name] for name in seeds], [sources[name] for name in wanted]
            found = torch.autograd.grad(ends, starts, flowing, allow_unused=True)
    return {
        name: tracer.like(sources[name], broadcast(0, sources[name].shape)) if x is None else x
        for name, x in zip(wanted, found, strict=True)
    }


class WrittenOut(TorchFunctionMode):
    """Write some functions out before PyTorch sees them, so that their steps show."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.nn.functional.multi_head_attention_forward, torch.lstm):
            with unfused():
                return func(*args, **(kwargs or {}))
        if func is torch.nn.functional.scaled_dot_product_attention:
            func = _attention
        elif func in (torch.tensor, torch.as_tensor) and args and type(args[0]) in (list, tuple):
            func = _from_elements if any(map(torch.is_tensor, tree_leaves(args[0]))) else func
        elif func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            return _rebind(*args)
        return func(*args, **(kwargs or {}))


def _rebind(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """An assignment to `.data` reaches no operator."""
    tracer = next(
        mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, TorchTracer)
    )
    with _disable_current_modes():
        tracer.rebind(tensor, source)


@contextmanager
def unfused() -> Iterator[None]:
    """Turn off the operators whose steps do not show. This reaches every thread, so be brief."""
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(False, None, None, None):
        yield


def _from_elements(data: Any, dtype: Any = None, device: Any = None, **_: Any) -> torch.Tensor:
    """PyTorch would read their memory."""
    if type(data) not in (list, tuple):
        return torch.as_tensor(data).detach().reshape(()).to(device, dtype)
    return torch.stack([_from_elements(item, dtype, device) for item in data])


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if dropout_p:
        raise is_random("attention with dropout", current_origin())
    q, k, v = (x if x.dtype == torch.float64 else x.float() for x in (query, key, value))
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        queries, keys = (torch.arange(length, device=q.device) for length in scores.shape[-2:])
        scores = scores.masked_fill(keys > queries[:, None], -torch.inf)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    weights: torch.Tensor = torch.ops.aten._safe_softmax(scores, -1)
    return (weights @ v).to(query.dtype)
