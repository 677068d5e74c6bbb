"""How often the right cause comes first in reference functions, on faults planted in kernels."""

from collections import Counter
from itertools import cycle

import torch

import numtoolkit as nt

from .fused import layers, quantised, sequences

SUBJECTS = sequences.SUBJECTS | layers.SUBJECTS | quantised.SUBJECTS
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
HEALTHY_SEEDS = (1, 2)
SECONDS = 120  # so that a busy machine gives the same figures


def faults():
    """The faults take the types in turn, but a narrow step is planted where float32 shows it."""
    dtypes = cycle(DTYPES)
    for name, subject in SUBJECTS.items():
        for fault in subject.faults:
            yield name, fault, torch.float32 if fault.startswith("narrow") else next(dtypes)


def investigate(name, fault, dtype, seed=0):
    inputs, actual = SUBJECTS[name].run(fault, dtype, seed)
    return nt.investigate(nt.Case(SUBJECTS[name].reference, inputs, actual), seconds=SECONDS)


def main():
    outcomes = Counter()
    for name, fault, dtype in faults():
        found = investigate(name, fault, dtype)
        other = {None: "missed", "unexplained": "unexplained"}.get(found.cause, "another cause")
        outcome = "right" if found.cause in SUBJECTS[name].faults[fault].split() else other
        outcomes[outcome] += 1
        print(f"{outcome}: {name}, {fault}, {dtype}\n    {found.cause}: {found.detail}")
    print(f"{outcomes.total()} planted faults in {len(SUBJECTS)} functions: {dict(outcomes)}")

    runs = [(name, dtype, seed) for name in SUBJECTS for dtype in DTYPES for seed in HEALTHY_SEEDS]
    alarms = 0
    for name, dtype, seed in runs:
        found = investigate(name, None, dtype, seed)
        if found.verdict != "rounding":
            alarms += 1
            print(f"false alarm: {name}, {dtype}, seed {seed}\n    {found.cause}: {found.detail}")
    print(f"{len(runs)} healthy kernels: {alarms} false alarms")


if __name__ == "__main__":
    main()
