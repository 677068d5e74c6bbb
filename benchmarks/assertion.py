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
from contextlib import nullcontext
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import numtoolkit as nt
from benchmarks.gpu import torch_on_gpu
from benchmarks.timing import MIB, median_seconds, print_heading, print_row
from numtoolkit._engine.tensors import load_jax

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


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    places = torch.arange(q.shape[-2], device=q.device)
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(wide) @ k.to(wide).mT * q.shape[-1] ** -0.5
    return scores.masked_fill(places > places[:, None], -torch.inf).softmax(-1) @ v.to(wide)


def attention_rows(shape: tuple[int, ...], device: str, *targets: str) -> None:
    """PyTorch's kernel against that function. The peer takes one batch at a time."""
    *leaves, grad = (torch.randn(shape, device=device).bfloat16().requires_grad_() for _ in "qkvg")
    # On the CPU the fused kernel sums its gradients in bfloat16, and would fail.
    with sdpa_kernel(SDPBackend.MATH) if device == "cpu" else nullcontext():
        out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True)
    gradients = torch.autograd.grad(out, leaves, grad)
    inputs = dict(zip("qkv", leaves, strict=True))

    def peer(is_backward: bool) -> None:
        for batch in range(len(out)):
            wide = [x[batch].detach().double().requires_grad_(is_backward) for x in leaves]
            truths = [attention(*wide)]
            if is_backward:
                truths = list(torch.autograd.grad(truths, wide, grad[batch].double()))
            for actual, truth in zip(gradients if is_backward else [out], truths, strict=True):
                torch.testing.assert_close(actual[batch], truth.bfloat16(), rtol=5e-2, atol=5e-2)

    backward = dict(zip("qkv", gradients, strict=True)), nt.backward(attention)
    ours = {
        "attention": partial(nt.assert_accurate, out, attention, inputs),
        "its gradients": partial(nt.assert_accurate, *backward, inputs | {"grad_output": grad}),
    }
    for is_backward, (name, work) in enumerate(ours.items()):
        times = (median_seconds(one, 7, 1) for one in (work, partial(peer, bool(is_backward))))
        print_row(f"{device}: {name}, {shape}", *times, None, targets[is_backward])
        if device == "cuda":
            peak = load_jax().devices()[0].memory_stats()["peak_bytes_in_use"]
            print(f"  JAX's peak so far: {peak / MIB:,.0f} MiB; the target is 2,048")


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
    attention_rows((1, 8, 512, 64), "cpu", "ours/peer ≤ 8", "none")


def on_gpu() -> None:
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    row("softmax", (8, 128), "cuda", "1.5 ms")
    row("softmax", (1024, 1024), "cuda", "2 ms")
    row("softmax", (4096, 4096), "cuda", "2 ms")
    row("softmax", (65536, 4096), "cuda", "peer/ours ≥ 2")
    row("matmul", (4096, 4096), "cuda", "ours/peer ≤ 2")
    attention_rows((4, 32, 4096, 128), "cuda", "ours/peer ≤ 1", "ours/peer ≤ 1")
    in_new_processes(first_call, "first call", ("none", "2.5 s"))
    in_new_processes(new_shapes, f"{SHAPES} shapes of softmax", ("15 s", "none"))


def main() -> None:
    on_cpu()
    if torch_on_gpu():
        on_gpu()
