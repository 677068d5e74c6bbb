"""Run the benchmarks, each in a process of its own so that none inherits another's memory."""

import argparse
import subprocess
import sys
from pathlib import Path

NAMES = (
    "assertion",
    "gpu",
    "cpu",
    "emulation",
    "dump",
    "text",
    "command",
    "triage",
    "investigation",
    "model",
    "explorer",
    "causes",
    "functions",
    "miopen_lines",
)


def main() -> int:
    folder = Path(__file__).parent
    present = [name for name in NAMES if (folder / f"{name}.py").exists()]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(present)} (default: all)")
    names = parser.parse_args().names or present
    if unknown := [name for name in names if name not in present]:
        parser.error(f"there is no benchmark {unknown[0]!r}. Choose from: {', '.join(present)}.")
    failed = False
    for name in names:
        print(f"\n## {name}\n", flush=True)
        command = [sys.executable, "-u", "-c", f"from benchmarks.{name} import main; main()"]
        failed |= subprocess.run(command, cwd=folder.parent).returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
