"""How often the right cause comes first, on faults planted in the tests' own NumPy kernels.

Each case is spelt three ways: as a built-in op, as a NumPy function, and as one with reshapes.
"""

import sys
from collections import Counter
from pathlib import Path

import numtoolkit as nt

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import as_functions, planted

FAULTY_SEEDS = range(102, 104)  # none that the tests use, or that the search was shaped on
HEALTHY_SEEDS = range(100, 160)


def cause_found(written, op, fault, seed):
    kernel, inputs = planted.draw(op, fault, seed)
    return nt.investigate(written(op, inputs, kernel(op, **inputs))).cause


def main():
    for written in as_functions.SPELLINGS:
        outcomes = Counter()
        for fault, (ops, causes) in planted.FAULTS.items():
            for found in (cause_found(written, o, fault, s) for o in ops for s in FAULTY_SEEDS):
                other = {None: "called rounding", "unexplained": found}.get(found, "misnamed")
                outcomes["right" if found in causes else other] += 1
        print(f"{written.__name__}: {outcomes.total()} planted faults: {dict(outcomes)}")
        ops = (*planted.ADDING, *planted.SELECTIONS)
        healthy = [cause_found(written, op, None, seed) for op in ops for seed in HEALTHY_SEEDS]
        print(f"  {len(healthy)} healthy kernels: {sum(map(bool, healthy))} false alarms")


if __name__ == "__main__":
    main()
