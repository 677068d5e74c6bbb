"""A Triton kernel with a planted fault. Importing this needs Triton."""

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
