"""A million printed values. The peer is `np.loadtxt`, and the floor decodes the file."""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import numtoolkit as nt
from benchmarks.timing import median_seconds, print_heading, print_row


def row(work: str, path: Path, target: str, **options: object) -> None:
    ours = median_seconds(partial(nt.load, path, dtype="float32"), 3)
    peer = median_seconds(partial(np.loadtxt, path, np.float32, **options), 3)
    print_row(work, ours, peer, median_seconds(path.read_text, 3), target)


def main() -> None:
    warnings.filterwarnings("ignore", ".*printed digits")
    x = np.random.default_rng(0).standard_normal((1000, 1000), np.float32)
    print_heading()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "x.txt")
        for style in ("%.6f", "%.18e"):
            np.savetxt(path, x, style, delimiter=",")
            row(f"CSV, {style}", path, "3 times the peer", delimiter=",")
        path.write_text("".join(f"out[{i}] = {value:.6f}\n" for i, value in enumerate(x.flat)))
        row("out[i] = v", path, "5 s", usecols=2)
