"""`scaled_dot_product_attention`, written out, so that its steps can be told apart."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from numtoolkit._importers.tracing import current_origin, is_random


class WrittenOutAttention(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        is_attention = func is torch.nn.functional.scaled_dot_product_attention
        return (_attention if is_attention else func)(*args, **(kwargs or {}))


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
