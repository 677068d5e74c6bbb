"""Tensors of 2^28 elements that PyTorch holds on a GPU, against PyTorch's own check.

Times include Python and the download of the result. The floor is a device copy that moves as
many bytes as the tensors have, half of them read and half written. A check's peer computes the
reference in float64 and asserts against that.
"""

import importlib.util
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numtoolkit as nt
from benchmarks.timing import MIB, fails, median_seconds, print_heading, print_row

ELEMENTS = 1 << 28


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
    actual.view(-1)[actual.numel() // 3] += 1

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
    peer = time_check(torch, work, op, inputs, actual, formula, "none")
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    peer()
    theirs = torch.cuda.max_memory_allocated() - held
    ours = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    print(f"  extra memory: {ours / MIB:.0f} MiB against {theirs / MIB:.0f} MiB")


def compare(torch: Any) -> None:
    reference = torch.randn(ELEMENTS, device="cuda")
    actual = reference * (1 + 1e-5 * torch.randn_like(reference))
    ours = gpu_seconds(torch, lambda: nt.compare(actual, reference))
    peer = gpu_seconds(torch, lambda: fails(torch.testing.assert_close, actual, reference), 5)
    print_row("compare, float32", ours, peer, floor_of(torch, actual, reference), "2.2 ms")


def diagnosis(torch: Any) -> None:
    """The peer says only that the test failed."""
    x = torch.randn(ELEMENTS // 4096, 4096, device="cuda").bfloat16()
    weights = (x.float() - x.float().amax(-1, keepdim=True)).exp()
    actual = (weights / weights[:, :-64].sum(-1, keepdim=True)).bfloat16()
    case = nt.Case("softmax", {"x": x}, actual)

    def peer() -> None:
        fails(torch.testing.assert_close, actual, x.double().softmax(-1).bfloat16())

    theirs, found = gpu_seconds(torch, peer, 3), []
    with tempfile.TemporaryDirectory() as folder:
        for work, label in (
            (lambda: found.append(nt.investigate(case)), "investigate, a softmax's dropped tail"),
            (lambda: found.pop().save(Path(folder, "report.html")), "its report"),
        ):
            print_row(f"{label}, first time", median_seconds(work, 1, 0), theirs, None, "none")
            print_row(label, median_seconds(work, 1, 0), theirs, None, "2 s")
            if found:
                print(f"  {found[0].cause}, replay {found[0].replay:.5f}")


def main() -> None:
    if torch := torch_on_gpu():
        print_heading()
        gradient(torch)  # first, because JAX's peak of memory cannot be reset
        compare(torch)
        diagnosis(torch)
