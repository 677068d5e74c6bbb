"""Clocks, and the table that they fill."""

import statistics
import time
from collections.abc import Callable
from typing import Any

MIB = 1 << 20


def median_seconds(work: Callable[[], object], repeats: int, warm_ups: int = 1) -> float:
    """By the wall clock. `work` must wait for its own result."""
    times = []
    for _ in range(warm_ups + repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_ups:])


def fails(assertion: Callable[..., None], *tensors: Any, **options: Any) -> None:
    """A peer is timed on a failure, because only then does it say how large the error is."""
    try:
        assertion(*tensors, **options)
    except AssertionError:
        return
    raise RuntimeError("The peer's assertion passed, so it did less work than is being compared.")


def print_heading() -> None:
    print(f"{'work':<52}{'ours, ms':>10}{'peer':>10}{'floor':>8}{'peer/ours':>11}", end="")
    print(f"{'ours/floor':>12}  target")


def print_row(work: str, ours: float, peer: float, floor: float | None, target: str) -> None:
    least, floors = ("", "") if floor is None else (f"{1e3 * floor:.2f}", f"{ours / floor:.1f}")
    times = f"{1e3 * ours:>10.2f}{1e3 * peer:>10.2f}{least:>8}"
    print(f"{work:<52}{times}{peer / ours:>11.2f}{floors:>12}  {target}")
