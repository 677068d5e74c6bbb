"""From a memory-mapped case file to an HTML report, at 8 GiB and at a tenth of that.

Memory is the process's peak of anonymous pages, which leaves out the file's mapping. The floor
copies the file through a small buffer. The peer is NumPy's float64 reference and its assertion,
run on a far smaller file because it needs fourteen times the file's size in memory.
"""

import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import numtoolkit as nt
from benchmarks.timing import MIB, fails, median_seconds

ROW = 4096
STATUS = Path("/proc/self/status")


def write_case(path: Path, size: int) -> None:
    """A float32 softmax of about `size` bytes, whose kernel drops the last 32 terms of each sum."""
    x = np.random.default_rng(0).standard_normal((256, ROW), np.float32)
    actual = np.exp(x) / np.exp(x[:, :-32]).sum(-1, keepdims=True)
    shape = (size // (2 * x.nbytes), *x.shape)
    nt.Case("softmax", {"x": np.broadcast_to(x, shape)}, np.broadcast_to(actual, shape)).save(path)


def anonymous_bytes() -> int:
    line = next(line for line in STATUS.read_text().splitlines() if line.startswith("RssAnon"))
    return 1024 * int(line.split()[1])


def watched(work: Callable[[Path], str], path: Path) -> tuple[float, int, str]:
    peak, done = anonymous_bytes(), threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.01):
            peak = max(peak, anonymous_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    outcome = work(path)
    done.set()
    return time.perf_counter() - start, peak, outcome


def to_report(path: Path) -> str:
    start = time.perf_counter()
    found = nt.investigate(nt.Case.load(path))
    diagnosed = time.perf_counter() - start
    found.save(path.with_suffix(".html"))
    return f"{found.cause} after {diagnosed:.1f} s"


def with_numpy(path: Path) -> str:
    case = nt.Case.load(path)
    x = case.inputs["x"].astype(np.float64)
    weights = np.exp(x - x.max(-1, keepdims=True))
    fails(np.testing.assert_allclose, case.actual, weights / weights.sum(-1, keepdims=True), 1e-5)
    return "no cause, no report"


def copy_through_buffer(path: Path) -> None:
    buffer = bytearray(MIB)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def row(name: str, work: Callable[[Path], str], path: Path) -> float:
    floor = median_seconds(lambda: copy_through_buffer(path), 1)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        seconds, peak, outcome = fresh.submit(watched, work, path).result()
    size = path.stat().st_size / 2**30
    print(f"{name:<14}{size:>6.1f}{seconds:>10.1f}{floor:>10.2f}{peak / MIB:>13.0f}  {outcome}")
    return seconds


def main(size: int = 8 << 30) -> None:
    if not STATUS.exists():
        print("Skipped: this reads its memory from Linux's /proc.")
        return
    os.environ["NUMTOOLKIT_DEVICE"] = "cpu"
    print(f"{'':<14}{'GiB':>6}{'seconds':>10}{'floor':>10}{'memory, MiB':>13}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.safetensors")
        write_case(path, size // 80)
        row("peer", with_numpy, path)
        write_case(path, size // 10)
        small = row("to a report", to_report, path)
        write_case(path, size)
        large = row("to a report", to_report, path)
    print(f"Ten times the size took {large / small:.1f} times as long. Targets: 12, and 1024 MiB.")
