"""An RMS norm in Triton, whose sum of squares can leave out the end of each row."""

from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def _kernel(x, weight, out, eps, summed, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    row = tl.load(x + tl.program_id(0) * WIDTH + columns).to(tl.float32)
    mean = tl.sum(tl.where(columns < summed, row * row, 0.0), axis=0) / WIDTH
    result = row * tl.rsqrt(mean + eps) * tl.load(weight + columns).to(tl.float32)
    tl.store(out + tl.program_id(0) * WIDTH + columns, result.to(tl.bfloat16))


def forward_of(module: Any, dropped: int) -> Any:
    def forward(x: torch.Tensor) -> torch.Tensor:
        out, width = torch.empty_like(x), x.shape[-1]
        arguments = x, module.weight, out, module.variance_epsilon, width - dropped
        _kernel[(x.numel() // width,)](*arguments, WIDTH=width)
        return out

    return forward
