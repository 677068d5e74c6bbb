"""`numtoolkit compare` on two small files, as a whole process.

The peer is a script that loads them and calls `assert_allclose`. The floor imports NumPy.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import median_seconds, print_heading, print_row

OURS = "import sys; from numtoolkit._cli import main; sys.exit(main())"  # the console script
PEER = "import sys, numpy as np; np.testing.assert_allclose(*map(np.load, sys.argv[1:]))"


def seconds(script: str, arguments: list[str], says: str) -> float:
    def run() -> None:
        command = [sys.executable, "-c", script, *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        if says not in done.stdout + done.stderr:
            raise RuntimeError(f"Expected {says!r} from {command}, but got: {done.stderr}")

    return median_seconds(run, 7)


def main() -> None:
    reference = np.random.default_rng(0).standard_normal((64, 1000))
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, name)) for name in ("actual.npy", "reference.npy")]
        np.save(files[0], reference.astype(np.float16))
        np.save(files[1], reference)
        ours = seconds(OURS, ["compare", *files], "ULP")
        peer, floor = seconds(PEER, files, "Mismatched"), seconds("import numpy", [], "")
    print_heading()
    print_row("numtoolkit compare, 64,000 elements", ours, peer, floor, "under 1000 ms")
