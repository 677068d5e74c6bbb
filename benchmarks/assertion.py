"""A passing `nt.assert_accurate` of PyTorch's bfloat16 tensors, on the CPU and on a GPU.

The peer is a float64 reference in PyTorch and a passing `assert_close`.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch

import numtoolkit as nt
from benchmarks.gpu import torch_on_gpu
from benchmarks.timing import median_seconds, print_heading, print_row

Work = Callable[[], object]
FORMULAS = {"softmax": lambda x: x.softmax(-1), "matmul": lambda a, b: a @ b}
SHAPES = 200


def ours_and_peer(op: str, shape: tuple[int, int], device: str) -> tuple[Work, Work]:
    names, formula = "ab" if op == "matmul" else "x", FORMULAS[op]
    inputs = {name: torch.randn(shape, device=device).bfloat16() for name in names}
    actual = formula(*inputs.values())

    def peer() -> None:
        reference = formula(*(tensor.double() for tensor in inputs.values()))
        torch.testing.assert_close(actual, reference.bfloat16(), rtol=2e-2, atol=1e-2)

    if device == "cuda":
        torch.cuda.synchronize()
    return partial(nt.assert_accurate, actual, op, inputs), peer


def row(op: str, shape: tuple[int, int], device: str, target: str) -> None:
    times = (median_seconds(work, 41, 3) for work in ours_and_peer(op, shape, device))
    print_row(f"{device}: {op} of {shape[0]:,} by {shape[1]:,}", *times, None, target)


def once(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def first_call() -> None:
    print(*map(once, ours_and_peer("softmax", (1024, 1024), "cuda")))


def new_shapes() -> None:
    rng = random.Random(0)
    shapes = [(rng.randint(1, 4096), rng.randint(1, 4096)) for _ in range(SHAPES)]
    times = [list(map(once, ours_and_peer("softmax", shape, "cuda"))) for shape in shapes]
    print(*map(sum, zip(*times, strict=True)))


def in_new_processes(work: Work, label: str, targets: tuple[str, str]) -> None:
    """The first finds the cache of compiled programs empty."""
    script = f"from benchmarks.assertion import {work.__name__} as work; work()"
    with tempfile.TemporaryDirectory() as cache:
        for which, target in zip(("first", "second"), targets, strict=True):
            environment = os.environ | {"XDG_CACHE_HOME": cache}
            said = subprocess.check_output([sys.executable, "-c", script], env=environment)
            print_row(f"cuda: {label}, {which} process", *map(float, said.split()), None, target)


def on_cpu() -> None:
    print(f"PyTorch has {torch.get_num_threads()} threads")
    print_heading()
    row("softmax", (8, 128), "cpu", "3 ms")
    row("softmax", (1024, 1024), "cpu", "ours/peer ≤ 3")
    row("matmul", (512, 512), "cpu", "ours/peer ≤ 3")


def on_gpu() -> None:
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    row("softmax", (8, 128), "cuda", "1.5 ms")
    row("softmax", (1024, 1024), "cuda", "2 ms")
    row("softmax", (4096, 4096), "cuda", "2 ms")
    row("softmax", (65536, 4096), "cuda", "peer/ours ≥ 2")
    row("matmul", (4096, 4096), "cuda", "ours/peer ≤ 2")
    in_new_processes(first_call, "first call", ("none", "2.5 s"))
    in_new_processes(new_shapes, f"{SHAPES} shapes of softmax", ("15 s", "none"))


def main() -> None:
    on_cpu()
    if torch_on_gpu():
        on_gpu()
