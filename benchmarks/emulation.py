"""`nt.emulate_matmul` of 256×256×4096. Its peer only forms and sums the same products, in NumPy.

The floor is a float64 matrix product.
"""

import ml_dtypes
import numpy as np

import numtoolkit as nt
from benchmarks.cpu import extra_memory
from benchmarks.timing import median_seconds, print_heading, print_row

SIDE, DEPTH = 256, 4096
UNITS = (
    ("H100", np.float16),
    ("H100", ml_dtypes.float8_e4m3fn),
    ("A100", np.float32),
    ("V100", np.float16),
    ("MI300X", ml_dtypes.bfloat16),
)


def main() -> None:
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(SIDE, DEPTH)), rng.normal(size=(DEPTH, SIDE))
    peer = median_seconds(lambda: [(row[:, None] * b).sum(axis=0) for row in a], 3)
    floor = median_seconds(lambda: a @ b, 5)
    print_heading()
    for gpu, dtype in UNITS:

        def ours(gpu: str = gpu, dtype: type = dtype) -> np.ndarray:
            return nt.emulate_matmul(a.astype(dtype), b.astype(dtype), gpu=gpu)

        work = f"emulate_matmul, {gpu}, {dtype.__name__}"
        print_row(work, median_seconds(ours, 1, 0), peer, floor, "under 10 s and 500 MiB")
        print(f"  extra memory: {extra_memory(ours):.0f} MiB")
