"""Triton kernels, each with a planted fault. Importing this needs Triton."""

import torch
import triton
import triton.language as tl


@triton.jit
def _sum_of_one_block(x, out, length, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * length + lanes, mask=lanes < length, other=0.0)
    tl.store(out + row, tl.sum(values.to(tl.float32), axis=0))


def sum_of_one_block(x):
    """It has no loop, so it never reads past a row's first 256 elements."""
    out = torch.empty(len(x), dtype=torch.float32, device=x.device)
    _sum_of_one_block[(len(x),)](x, out, x.shape[1], BLOCK=256)
    return out.to(x.dtype)


@triton.jit(do_not_specialize=["length"])
def _attention(q, k, v, out, length, scale, DIM: tl.constexpr, TILE: tl.constexpr):
    head = tl.program_id(1) * length * DIM
    lanes, dims = tl.arange(0, TILE), tl.arange(0, DIM)
    rows = tl.program_id(0) * TILE + lanes
    at = head + rows[:, None] * DIM + dims[None, :]
    queries = tl.load(q + at, mask=rows[:, None] < length, other=0.0)
    top = tl.full([TILE], float("-inf"), tl.float32)
    total, sums = tl.zeros([TILE], tl.float32), tl.zeros([TILE, DIM], tl.float32)
    for tile in range(tl.maximum(length // TILE, 1)):  # the fault: this should round up
        keys = tile * TILE + lanes
        there, is_key = head + keys[:, None] * DIM + dims[None, :], keys[:, None] < length
        scores = tl.dot(queries, tl.trans(tl.load(k + there, mask=is_key, other=0.0))) * scale
        scores = tl.where(keys[None, :] < length, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        values = tl.load(v + there, mask=is_key, other=0.0)
        sums = sums * fading[:, None] + tl.dot(weights.to(values.dtype), values)
        total, top = total * fading + tl.sum(weights, 1), higher
    result = (sums / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + at, result, mask=rows[:, None] < length)


def attention_without_tail(q, k, v):
    """It leaves out the last, partial tile of 64 keys."""
    batch, heads, length, dim = q.shape
    assert dim in (16, 32, 64, 128)
    out, grid = torch.empty_like(q), (triton.cdiv(length, 64), batch * heads)
    _attention[grid](q, k, v, out, length, dim**-0.5, DIM=dim, TILE=64)
    return out
