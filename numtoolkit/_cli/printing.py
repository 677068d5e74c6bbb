"""What the commands print."""

import argparse
import json
import os
import sys
from typing import Any

from numtoolkit._errors import InputError


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON and nothing else")


def add_values_argument(parser: argparse.ArgumentParser) -> None:
    text = "leave values, and numbers fitted to them, out of saved files"
    parser.add_argument("--no-values", dest="values", action="store_false", help=text)


def check_values(args: argparse.Namespace) -> None:
    if args.report is None and not args.values:
        raise InputError("--no-values is for a report, not for what is printed. Add --report FILE.")


def show(result: Any, args: argparse.Namespace) -> None:
    say(json.dumps(result.to_dict(), indent=2) if args.json else result)


def say(text: object) -> None:
    try:
        print(text, flush=True)
    except OSError as error:
        # Or Python would try again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # after `| head`, the status is still wanted
            raise InputError(f"Cannot write to standard output: {error.strerror}.") from None
