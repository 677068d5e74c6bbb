"""Importing every fault takes longer than a passing test does, so it waits for a failure."""

import subprocess
import sys


def test_a_passing_assertion_loads_no_fault():
    script = """
import sys, numpy as np, numtoolkit as nt
x = np.ones(4, np.float32)
nt.assert_accurate(x.copy(), "sqrt", {"x": x})
print("numtoolkit._faults" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False"]
