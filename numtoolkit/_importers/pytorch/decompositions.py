"""Operators and functions written in plainer ones, where PyTorch's own way would not do."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from numtoolkit._importers.tracing import is_random

INTERPOLATIONS = [f"upsample_{n}" for n in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")]


def ahead_of_rules(name: str, func: Any, args: Any) -> Any:
    """Return a decomposition, if this is a call that the operator's rule does not take."""
    if name.endswith("shift__") and args[0].dtype == torch.bool != torch.result_type(*args):
        return lambda a, b: func(a.to(torch.result_type(a, b)), b)
    if name in ("index", "index_put", "_index_put_impl") and any(map(_is_mask, args[1])):
        return partial(_by_mask, func)
    return None


def find(name: str, func: Any) -> Any:
    """Return the code that writes an operator in others. It may give NotImplemented."""
    if name.endswith("_copy") and torch.Tag.view_copy in func.tags:
        return getattr(torch.ops.aten, name.removesuffix("_copy"))
    # A primitive runs as the ATen operator that may have been decomposed to it.
    code = decomposition_table.get(func) or getattr(func, "impl_aten", func.decompose)
    return partial(_interpolated, name, code) if name in INTERPOLATIONS else _OURS.get(name, code)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _by_mask(func: Any, x: Tensor, indices: Any, *rest: Any) -> Any:
    if rest and len(indices) == 1 and rest[0].numel() == 1 and not any(rest[1:2]):
        mask = indices[0].reshape(indices[0].shape + (1,) * (x.ndim - indices[0].ndim))
        return torch.where(mask.bool(), rest[0].reshape(()), x)
    spread = [index.nonzero().unbind(1) if _is_mask(index) else [index] for index in indices]
    return func(x, [index for group in spread for index in group], *rest)


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


def _written_to(view: Any, whole: Tensor, part: Tensor, *args: Any) -> Tensor:
    view(whole := whole.clone(), *args).copy_(part)
    return whole


def _grouped_product(
    a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """Each group of rows times its expert's matrix."""
    if (a.ndim, b.ndim) != (2, 3) or offs is None or bias is not None or out_dtype is not None:
        return NotImplemented
    ends = [0, *offs.tolist()]
    products = [a[ends[n] : ends[n + 1]] @ b[n] for n in range(len(b)) if ends[n] < ends[n + 1]]
    return torch.cat([*products, a.new_zeros(len(a) - ends[-1], b.shape[-1])])


def _interpolated(name: str, code: Any, x: Tensor, size: Any, corners: bool, *scales: Any) -> Any:
    """Return what `code` gives, with no scale for an axis that PyTorch's kernel copies."""
    is_kept = [old == new for old, new in zip(x.shape[2:], size or (), strict=False)]
    if x.is_cuda:
        is_kept = [all(is_kept)] * len(is_kept)
    if size and (x.is_cuda or "cubic" not in name):
        scales = tuple(None if kept else s for kept, s in zip(is_kept, scales, strict=False))
    return code(x, size, corners, *scales)


_OURS = {
    "masked_select": _masked_select,
    "slice_scatter": partial(_written_to, torch.ops.aten.slice),
    "select_scatter": partial(_written_to, torch.select),
    "_grouped_mm": _grouped_product,
}


def from_elements(data: Any, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    """Return `torch.tensor` of tensors, whose memory PyTorch would read."""
    if type(data) not in (list, tuple):
        return torch.as_tensor(data).detach().reshape(()).to(device, dtype)
    return torch.stack([from_elements(item, dtype, device) for item in data])


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise is_random("attention with dropout")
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
    weights: Tensor = torch.ops.aten._safe_softmax(scores, -1)
    return (weights @ v).to(query.dtype)
