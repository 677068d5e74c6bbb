"""How long a cause takes to find, beside the check that only says that something is wrong."""

import time
from pathlib import Path

import numpy as np

import numtoolkit as nt

FLAGSHIP = Path(__file__).parents[1] / "data" / "log_softmax_grad_miopen.safetensors"


def float16_kernel(dy, y):
    """A float16 sum in 256 lanes and a tree, a float16 exp, and a fused multiply-add."""
    lanes = np.zeros((len(dy), 256), np.float16)
    for start in range(0, dy.shape[1], 256):
        lanes += dy[:, start : start + 256]
    while (half := lanes.shape[1] // 2) > 0:
        lanes = lanes[:, :half] + lanes[:, half:]
    return np.float16(dy - np.float64(np.float16(np.exp(np.float32(y)))) * lanes)


def large_case(rows=1 << 15, length=1 << 11):
    rng = np.random.default_rng(0)
    dy, y = (np.float16(rng.random((rows, length), np.float32) * 2 - 1) for _ in range(2))
    parts = [float16_kernel(dy[i : i + 256], y[i : i + 256]) for i in range(0, rows, 256)]
    return nt.Case("log_softmax_grad", {"dy": dy, "y": y}, np.concatenate(parts))


def timed(work, case):
    """The best of three, and the last result."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = work(case)
        times.append(time.perf_counter() - start)
    return min(times), result


def main():
    cases = {"MIOpen's dump, with the audit": nt.Case.load(FLAGSHIP), "2^26 elements": large_case()}
    for name, case in cases.items():
        (check, _), (search, found) = timed(nt.check, case), timed(nt.investigate, case)
        print(
            f"{name}: nt.investigate {search:.2f} s, nt.check {check:.3f} s "
            f"({search / check:.1f} times); {found.cause}, replay {found.replay:.5f}"
        )


if __name__ == "__main__":
    main()
