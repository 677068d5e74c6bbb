"""NumPy tensors of 2^25 elements, against NumPy's own check.

The floor is a copy that moves as many bytes as the tensors have, half read and half written.
"""

import os
import tracemalloc
from collections.abc import Callable

import numpy as np

import numtoolkit as nt
from benchmarks.timing import MIB, fails, median_seconds, print_heading, print_row

SHAPE = (8192, 4096)


def extra_memory(work: Callable[[], object]) -> float:
    """In MiB, of all that NumPy and Python allocate."""
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / MIB


def row(
    work: str, ours: Callable[[], object], peer: Callable[[], object], size: int, target: str
) -> None:
    source, copy = np.ones(size // 2, np.uint8), np.ones(size // 2, np.uint8)
    floor = median_seconds(lambda: np.copyto(copy, source), 5)
    print_row(work, median_seconds(ours, 7), median_seconds(peer, 3), floor, target)
    print(f"  extra memory: {extra_memory(ours):.0f} MiB against {extra_memory(peer):.0f} MiB")


def compare(rng: np.random.Generator) -> None:
    reference = rng.standard_normal(SHAPE, np.float32)
    actual = reference * (1 + 1e-5 * rng.standard_normal(SHAPE, np.float32))
    row(
        "compare, float32",
        lambda: nt.compare(actual, reference),
        lambda: fails(np.testing.assert_allclose, actual, reference, rtol=1e-5),
        2 * actual.nbytes,
        "peer/ours ≥ 8, within 256 MiB",
    )


def gradient(rng: np.random.Generator) -> None:
    def formula(dtype: type) -> np.ndarray:
        wide = dy.astype(dtype)
        return wide - np.exp(y.astype(dtype)) * wide.sum(-1, keepdims=True)

    dy = rng.standard_normal(SHAPE, np.float32).astype(np.float16)
    x = rng.standard_normal(SHAPE, np.float32)
    y = (x - np.log(np.exp(x).sum(-1, keepdims=True))).astype(np.float16)
    actual = formula(np.float32).astype(np.float16)
    actual[SHAPE[0] // 3, 5] += 1
    case = nt.Case("log_softmax_grad", {"dy": dy, "y": y}, actual)
    row(
        "check, float16 log-softmax gradient",
        lambda: nt.check(case),
        lambda: fails(
            np.testing.assert_allclose, actual, formula(np.float64), rtol=1e-3, atol=1e-5
        ),
        3 * actual.nbytes,
        "peer/ours ≥ 4",
    )


def main() -> None:
    os.environ["NUMTOOLKIT_DEVICE"] = "cpu"
    print(f"{os.cpu_count()} cores, NumPy {np.__version__}")
    print_heading()
    compare(np.random.default_rng(0))
    gradient(np.random.default_rng(0))
