"""Functions that are written out before PyTorch sees them, so that their steps show."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from numtoolkit._importers.pytorch.dispatch import Tracer
from numtoolkit._importers.tracing import current_origin, is_random


class WrittenOut(TorchFunctionMode):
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
    tracer = next(mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Tracer))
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
