"""Measure one tensor against another, in ULPs of the first one's type.

Exit status: 0 if no error is above --max-ulp, 1 if one is, 2 for bad input.
"""

import argparse

from numtoolkit._cli import printing, tensor_files
from numtoolkit._errors import InputError
from numtoolkit._measure.compare import compare_tensors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = tensor_files.HELP
    parser.add_argument("actual", metavar="ACTUAL", help="the FILE with the kernel's output")
    parser.add_argument("reference", metavar="REFERENCE", help="the FILE to measure it against")
    parser.add_argument(
        "--max-ulp",
        type=float,
        default=0.5,
        metavar="ULPS",
        help="the largest error that exits with 0 (default: 0.5, that of correct rounding)",
    )
    printing.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    if not args.max_ulp >= 0:
        raise InputError(f"--max-ulp {args.max_ulp} must be a number that is not negative.")
    errors = compare_tensors(*map(tensor_files.load_tensor, (args.actual, args.reference)))
    printing.show(errors, args)
    return int(errors.max_ulp > args.max_ulp)
