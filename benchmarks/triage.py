"""Time `nt.triage` on 200 small cases, beside a plain loop that does the same work.

    python benchmarks/triage.py

Three cases in four have a planted fault. Both ways investigate each case and save its HTML report.
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np

import numtoolkit as nt

CASES = 200


def softmax(x, total):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / total(weights)[:, None]


def log_softmax_grad(dy, y, total):
    return dy - np.exp(y) * total(dy)[:, None]


KERNELS = {
    "softmax": (("x",), softmax),
    "log_softmax_grad": (("dy", "y"), log_softmax_grad),
    "sum": (("x",), lambda x, total: total(x)),
    "norm2": (("x",), lambda x, total: np.sqrt(total(x * x))),
    "mean": (("x",), lambda x, total: total(x) / np.float32(x.shape[-1])),
}
TOTALS = {
    "healthy": lambda terms: terms.sum(-1),
    "half_accumulator": lambda terms: terms.astype(np.float16).cumsum(-1)[:, -1].astype(np.float32),
    "dropped_tail": lambda terms: terms[:, : terms.shape[-1] // 64 * 64].sum(-1),
    "counted_twice": lambda terms: terms.sum(-1) + terms[:, 0],
}


def save_cases(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for number in range(CASES):
        op, flaw = list(KERNELS)[number % len(KERNELS)], list(TOTALS)[number % len(TOTALS)]
        names, kernel = KERNELS[op]
        shape = (16, 64 * int(rng.integers(2, 9)) + int(rng.integers(1, 64)))
        inputs = {name: rng.standard_normal(shape, np.float32) for name in names}
        case = nt.Case(op, inputs, kernel(**inputs, total=TOTALS[flaw]), axis=-1)
        test = f"tests/test_kernels.py::test_{op}[{flaw}-{shape[1]}]"
        case.save(folder / f"{number:03}.safetensors", origin={"test": test})


def in_a_loop(folder: Path) -> None:
    for path in sorted(folder.glob("*.safetensors")):
        nt.investigate(nt.Case.load(path)).save(path.with_suffix(".html"))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_cases(folder)
        print(f"{CASES} float32 cases of 16 rows by 129 to 575, on {os.cpu_count()} cores")
        ways = {"a loop": in_a_loop, "nt.triage": nt.triage, "nt.triage again": nt.triage}
        for label, way in ways.items():
            start = time.perf_counter()
            result = way(folder)
            print(f"  {label:<18}{time.perf_counter() - start:7.1f} s", flush=True)
        print(repr(result).partition("\n")[0])


if __name__ == "__main__":
    main()
