"""`nt.check` of PyTorch's 4096³ products on a GPU. The floor is one float64 product."""

from typing import Any

import numtoolkit as nt
from benchmarks.gpu import gpu_seconds, torch_on_gpu
from benchmarks.timing import fails, print_heading, print_row

SIDE = 4096


def product(torch: Any, dtype: str) -> None:
    a, b = (torch.randn(SIDE, SIDE, device="cuda").to(getattr(torch, dtype)) for _ in "ab")
    actual, wide_a, wide_b = a @ b, a.double(), b.double()
    case = nt.Case("matmul", {"a": a, "b": b}, actual)
    if not (result := nt.check(case)).passed:
        raise RuntimeError(f"A healthy product raised an alarm: {result}")

    def peer() -> None:
        reference = (a.double() @ b.double()).to(actual.dtype)
        fails(torch.testing.assert_close, actual, reference, rtol=0, atol=0)

    times = (
        gpu_seconds(torch, w, 9) for w in (lambda: nt.check(case), peer, lambda: wide_a @ wide_b)
    )
    print_row(f"check, healthy {dtype} matmul (passes)", *times, "ours/floor ≤ 4")


def main() -> None:
    if torch := torch_on_gpu():
        settings = torch.backends.cuda.matmul
        settings.allow_fp16_reduced_precision_reduction = False
        settings.allow_bf16_reduced_precision_reduction = False
        print_heading()
        for dtype in ("float32", "float16", "bfloat16"):
            product(torch, dtype)
