"""Investigate every case in a folder, and index them by op and cause.

Exit status: 0 if every case is rounding, 1 if one is not or was skipped, 2 for bad input.
"""

import argparse

from numtoolkit._cli import options, printing
from numtoolkit._triage.folder import triage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="searched for .safetensors, at any depth")
    parser.add_argument(
        "--output", metavar="FOLDER", help="for the index and reports (default: FOLDER/triage)"
    )
    parser.add_argument("--workers", type=int, help="local processes (default: one a core, to 8)")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster instead")
    parser.add_argument("--seconds", type=float, help="limit each search for a cause")
    options.add_import_argument(parser)
    printing.add_values_argument(parser)
    printing.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    names = ("output", "workers", "scheduler", "imports", "seconds", "values")
    result = triage(args.folder, **{name: getattr(args, name) for name in names})
    printing.show(result, args)
    return int(set(result._counts) != {"rounding"})
