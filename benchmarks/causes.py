"""How often the right cause comes first, on faults planted in the tests' own NumPy kernels."""

import sys
from collections import Counter
from pathlib import Path

import numtoolkit as nt

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import planted

FAULTY_SEEDS = range(100, 102)  # none that the tests use
HEALTHY_SEEDS = range(100, 160)


def cause_found(op, fault, seed):
    kernel, inputs = planted.draw(op, fault, seed)
    params = {} if op == "matmul" else {"axis": -1}
    return nt.investigate(nt.Case(op, inputs, kernel(op, **inputs), **params)).cause


def main():
    outcomes = Counter()
    for fault, (ops, causes) in planted.FAULTS.items():
        for found in (cause_found(op, fault, seed) for op in ops for seed in FAULTY_SEEDS):
            other = {None: "called rounding", "unexplained": "unexplained"}.get(found, "misnamed")
            outcomes["right" if found in causes else other] += 1
    print(f"{outcomes.total()} planted faults: {dict(outcomes)}")
    ops = (*planted.ADDING, *planted.SELECTIONS)
    healthy = [cause_found(op, None, seed) for op in ops for seed in HEALTHY_SEEDS]
    print(f"{len(healthy)} healthy kernels: {sum(map(bool, healthy))} false alarms")


if __name__ == "__main__":
    main()
