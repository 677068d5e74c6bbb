"""Say whether a kernel's error is rounding or a fault, and which.

Exit status: 0 for rounding, 1 for any other verdict, 2 for bad input.
"""

import argparse
import sys

from numtoolkit._api.judging import investigate
from numtoolkit._cli import options, printing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_case_arguments(parser)
    parser.add_argument("--report", metavar="FILE", help="save a report: .html, .md or .json")
    parser.add_argument("--seconds", type=float, help="limit the search for a cause")
    printing.add_values_argument(parser)
    printing.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    printing.check_values(args)
    case = options.case_from(args)
    if case.actual is None:
        print("numtoolkit: no --actual, so this judges the package's own kernel.", file=sys.stderr)
    found = investigate(case, seconds=args.seconds)
    try:
        printing.show(found, args)
    finally:  # a report is still wanted where standard output is full
        if args.report is not None:
            found.save(args.report, values=args.values)
    if args.report is not None and not args.json:
        print(f"Report: {args.report}", file=sys.stderr)
    return int(found.verdict != "rounding")
