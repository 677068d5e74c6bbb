"""Find the nodes at fault in an ONNX model, as ONNX Runtime runs it.

Exit status: 0 if every node was judged and is right, 1 otherwise, 2 for bad input.
"""

import argparse
import sys

from numtoolkit._api.locating import locate
from numtoolkit._cli import options, printing, tensor_files
from numtoolkit._report.saving import checked_suffix


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an .onnx file")
    parser.add_argument(
        "--input",
        metavar="NAME=FILE",
        nargs="+",
        action="extend",
        default=[],
        help=tensor_files.HELP,
    )
    parser.add_argument(
        "--provider",
        action="append",
        metavar="NAME",
        help="such as CUDAExecutionProvider; may be repeated",
    )
    parser.add_argument(
        "--allow", action="append", metavar="CAUSE", help="one that any node may have"
    )
    parser.add_argument("--report", metavar="FILE", help="save a report: .html or .json")
    parser.add_argument("--seconds", type=float, help="limit the search for each culprit's cause")
    printing.add_values_argument(parser)
    printing.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    printing.check_values(args)
    if args.report is not None:
        checked_suffix(args.report, is_model=True)
    files = options.pairs("--input", args.input, "x=x.npy", any_name=True)
    inputs = {name: tensor_files.load_tensor(file) for name, file in files.items()}
    located = locate(
        args.model, inputs, providers=args.provider, allow=args.allow, seconds=args.seconds
    )
    try:
        printing.show(located, args)
    finally:
        if args.report is not None:
            located.save(args.report, values=args.values)
    if args.report is not None and not args.json:
        print(f"Report: {args.report}", file=sys.stderr)
    return int(located._verdict != "passed")
