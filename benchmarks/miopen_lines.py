"""Run MIOpenDriver's reduction lines at full size through the JAX kernels, and judge each.

    python benchmarks/miopen_lines.py

The lines are those that MIOpen's float64 reductions were tested with: eight ops, four sets of axes
and three types. The kernels are healthy, so any verdict but `rounding` is a false alarm, with one
exception: XLA on a CPU does flush subnormal products. The exit status is 1 after a false alarm.
"""

import itertools
import time
from collections import Counter
from collections.abc import Iterator

import jax
import numpy as np

import numtoolkit as nt

LENGTHS = {"reducefp64": "64,3,280,81", "reduce": "64,3,280,81", "reducefp16": "4,3,60,50"}
AXES = ("0", "0,1", "0,1,2", "0,1,2,3")
SELECTIONS = (2, 3, 4)


def lines() -> Iterator[str]:
    for (command, lengths), op, axes in itertools.product(LENGTHS.items(), range(8), AXES):
        line = f"bin/MIOpenDriver {command} -D {lengths} -R {axes} -O {op}"
        yield from [f"{line} -N 0 -I 1", f"{line} -N 1 -I 0"] if op in SELECTIONS else [line]


def with_outputs(line: str) -> nt.Case:
    case = nt.Case.from_miopen(line)
    indices = None
    if line.endswith("-I 1"):
        indices = nt.run(nt.Case(f"arg{case.op}", case.inputs, **case.params))
    return nt.Case(case.op, case.inputs, nt.run(case), indices=indices, **case.params)


def is_true_flush(found: nt.Investigation) -> bool:
    """Whether flushing was named, and the output is indeed zero where the truth is subnormal."""
    if found.cause != "flush_to_zero" or jax.default_backend() != "cpu":
        return False
    actual, truth = found.case.actual, np.abs(nt.reference(found.case))
    limits = np.finfo(actual.dtype)
    is_subnormal = (limits.smallest_subnormal <= truth) & (truth < limits.smallest_normal)
    return bool((actual[is_subnormal] == 0).any())


def main() -> int:
    tally: Counter[str] = Counter()
    began = time.perf_counter()
    for line in lines():
        start = time.perf_counter()
        found = nt.investigate(with_outputs(line))
        if found.verdict == "rounding":
            outcome = "rounding"
        else:
            outcome = "true flush" if is_true_flush(found) else "false alarm"
        tally[outcome] += 1
        print(f"{line:<76}{time.perf_counter() - start:5.1f} s  {outcome} {found.cause or ''}")
    print(
        f"{tally.total()} lines on {jax.devices()[0].device_kind} in "
        f"{time.perf_counter() - began:.0f} s: {dict(tally)}"
    )
    return int(tally["false alarm"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
