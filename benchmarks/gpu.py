"""Tensors of 2^28 elements that PyTorch holds on a GPU, against PyTorch's own check.

Times include Python and the download of the result. The floor is a device copy that moves as
many bytes as the tensors have, half of them read and half written. A check's peer computes the
reference in float64 and asserts against that.
"""

import importlib.util
import os
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numtoolkit as nt
from benchmarks.timing import MIB, fails, median_seconds, print_heading, print_row

ELEMENTS = 1 << 28
SHAPES = {
    "rows of 50,257": ((ELEMENTS // 50257, 50257), -1),
    "rows of 151,936": ((ELEMENTS // 151936, 151936), -1),
    "rows of 128": ((ELEMENTS // 128, 128), -1),
    "first axis of 16,384²": ((16384, 16384), 0),
    "everything": ((ELEMENTS,), 0),
}


def torch_on_gpu() -> Any:
    """PyTorch, or None with a word on why."""
    if importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            import jax

            print(
                f"{torch.cuda.get_device_name()}, JAX {jax.__version__}, torch {torch.__version__}"
            )
            torch.manual_seed(0)
            return torch
    print("Skipped: this needs PyTorch and a GPU.")
    return None


def gpu_seconds(torch: Any, work: Callable[[], object], repeats: int = 21) -> float:
    return median_seconds(lambda: (work(), torch.cuda.synchronize()), repeats)


def floor_of(torch: Any, *tensors: Any) -> float:
    half = sum(tensor.nbytes for tensor in tensors) // 2
    source = torch.randint(256, (half,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return gpu_seconds(torch, lambda: target.copy_(source))


def time_check(
    torch: Any,
    work: str,
    op: str,
    inputs: dict[str, Any],
    actual: Any,
    formula: Callable[..., Any],
    target: str,
    **params: Any,
) -> Callable[[], None]:
    """Print a row for an output with one element off, and return the peer."""
    actual.view(-1)[actual.numel() // 3] += 1e9 if op == "sum" else 1

    def peer() -> None:
        reference = formula(*(tensor.double() for tensor in inputs.values()))
        fails(
            torch.testing.assert_close, actual, reference, check_dtype=False, rtol=1e-3, atol=1e-5
        )

    case = nt.Case(op, inputs, actual, **params)
    if nt.check(case).passed:
        raise RuntimeError(f"{work}: the planted error was missed.")
    ours = gpu_seconds(torch, lambda: nt.check(case))
    floor = floor_of(torch, *inputs.values(), actual)
    print_row(work, ours, gpu_seconds(torch, peer, 3), floor, target)
    return peer


def gradient(torch: Any) -> None:
    import jax

    dy = torch.randn(ELEMENTS // 4096, 4096, device="cuda").half()
    y = torch.randn_like(dy).log_softmax(-1)

    def formula(dy: Any, y: Any) -> Any:
        return dy - y.exp() * dy.sum(-1, keepdim=True)

    actual, inputs = formula(dy.float(), y.float()).half(), {"dy": dy, "y": y}
    work, op = "check, float16 log-softmax gradient, rows of 4,096", "log_softmax_grad"
    peer = time_check(torch, work, op, inputs, actual, formula, "peer/ours ≥ 15")
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    peer()
    theirs = torch.cuda.max_memory_allocated() - held
    ours = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    print(f"  extra memory: {ours / MIB:.0f} MiB against {theirs / MIB:.0f} MiB; target a tenth")

    def rounding_first() -> None:
        fails(torch.testing.assert_close, actual, formula(dy.double(), y.double()).half())

    quicker = gpu_seconds(torch, rounding_first, 3)
    print(f"  the peer, if it rounds its reference to float16 first: {1e3 * quicker:.2f} ms")
    whole = gpu_seconds(torch, lambda: nt.check(nt.Case(op, inputs, actual)))
    print(f"  with the making of the nt.Case: {1e3 * whole:.2f} ms")


def compare(torch: Any) -> None:
    reference = torch.randn(ELEMENTS, device="cuda")
    actual = reference * (1 + 1e-5 * torch.randn_like(reference))
    start = time.perf_counter()
    nt.compare(actual, reference)
    first = time.perf_counter() - start

    def row(work: str, target: str) -> None:
        ours = gpu_seconds(torch, lambda: nt.compare(actual, reference))
        peer = gpu_seconds(torch, lambda: fails(torch.testing.assert_close, actual, reference), 5)
        print_row(work, ours, peer, floor_of(torch, actual, reference), target)

    row("compare, float32", "peer/ours ≥ 8; aim ours/floor 1.5")
    print(f"  the first call, which compiles: {first:.1f} s")
    actual[12345] = torch.nan
    row("compare, float32, with a NaN", "none")


def shapes(torch: Any) -> None:
    for op, target in (("softmax", "ours/floor ≤ 4"), ("sum", "ours/floor ≤ 2")):
        for name, (shape, axis) in SHAPES.items():

            def formula(x: Any, op: str = op, axis: int = axis) -> Any:
                return getattr(x, op)(axis)

            x = torch.randn(shape, device="cuda")
            work = f"check, float32 {op}, {name}"
            time_check(torch, work, op, {"x": x}, formula(x), formula, target, axis=axis)
    x = torch.randn(SHAPES["rows of 50,257"][0], device="cuda")
    work = "check, cast of float32 to float16"
    time_check(torch, work, "cast", {"x": x}, x.half(), lambda x: x, "ours/floor ≤ 4")


def from_host(torch: Any) -> None:
    """The peer here is our own CPU pass, and the floor a plain upload."""
    x = torch.randn(ELEMENTS // 4096, 4096, device="cuda")
    tensors = x.cpu(), x.softmax(-1).cpu()
    case = nt.Case("softmax", {"x": tensors[0]}, tensors[1])

    def seconds_on(device: str, warm_ups: int) -> float:
        with mock.patch.dict(os.environ, NUMTOOLKIT_DEVICE=device):
            return median_seconds(lambda: nt.check(case), 3, warm_ups)

    upload = gpu_seconds(torch, lambda: [tensor.cuda() for tensor in tensors], 3)
    work = "check, softmax from the host; peer is our CPU pass"
    print_row(work, seconds_on("gpu", 1), seconds_on("cpu", 0), upload, "none")


def main() -> None:
    if torch := torch_on_gpu():
        print_heading()
        gradient(torch)  # first, because JAX's peak of memory cannot be reset
        compare(torch)
        shapes(torch)
        from_host(torch)
