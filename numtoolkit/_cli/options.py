"""What several commands take and print."""

import argparse
import ast
import json
import os
import sys
from fractions import Fraction
from typing import Any

from numtoolkit._case.case import Case
from numtoolkit._case.op_imports import import_ops, open_case
from numtoolkit._cli import tensor_files
from numtoolkit._errors import InputError
from numtoolkit._ops.definition import definition_of

_OUTPUTS = {
    "actual": "the kernel's output; without one, the package's own kernel runs",
    "expected": "what the failing test compared it with",
    "indices": "the indices that go with the values of min, max or absmax",
}
_WORDS = {"true": True, "false": False, "none": None}


def add_case_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments that `case_from` reads."""
    parser.add_argument(
        "case",
        nargs="?",
        metavar="CASE",
        help="a saved case, an HTML report or an ONNX test folder",
    )
    group = parser.add_argument_group("the case, or changes to CASE", tensor_files.HELP)
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    group.add_argument("--op", help="such as softmax or sum")
    group.add_argument("--input", metavar="NAME=FILE", help="the op's inputs", **several)
    for name, text in _OUTPUTS.items():
        group.add_argument(f"--{name}", metavar="FILE", help=text)
    group.add_argument("--param", metavar="KEY=VALUE", help="such as axis=0,2", **several)
    group.add_argument(
        "--tolerance", metavar="RTOL,ATOL", help="the failing test's rule, or its name: torch"
    )
    add_import_argument(parser)


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        metavar="MODULE",
        action="append",
        default=[],
        help="run a module or .py file that defines ops with @nt.op; may be repeated",
    )


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON and nothing else")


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


def case_from(args: argparse.Namespace) -> Case:
    for module in args.imports:
        import_ops(module)
    if args.case is None and args.op is None:
        raise InputError("Give a CASE file, or --op with --input NAME=FILE and --actual FILE.")
    changes: dict[str, Any] = {} if args.op is None else {"op": definition_of(args.op).name}
    for name in _OUTPUTS:
        if (file := getattr(args, name)) is not None:
            changes[name] = tensor_files.load_tensor(file)
    if args.tolerance is not None:
        changes["tolerance"] = _value(args.tolerance)
    files = _pairs("--input", args.input, "x=x.npy")
    inputs = {name: tensor_files.load_tensor(file) for name, file in files.items()}
    params = {key: _value(text) for key, text in _pairs("--param", args.param, "axis=0").items()}

    if args.case is None:
        given = {"inputs": inputs, "params": params, "origin": {}}
        unset = dict.fromkeys((*_OUTPUTS, "tolerance", "destination", "note"))
        return Case._from_arguments(unset | given | changes)
    case = Case.from_onnx(args.case) if os.path.isdir(args.case) else open_case(args.case)
    if not (changes or inputs or params):
        return case
    if "actual" in changes:
        changes["destination"] = None
    return case._replace(inputs=case.inputs | inputs, params=case.params | params, **changes)


def _pairs(option: str, arguments: list[str], example: str) -> dict[str, str]:
    pairs = {}
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not (equals and name.isidentifier()):
            raise InputError(f"{option} {argument} has no name. Write it like {option} {example}.")
        if name in pairs:
            raise InputError(f"{option} gives {name} twice. Keep one.")
        pairs[name] = text
    return pairs


def _value(text: str) -> Any:
    """A Python literal, a fraction such as 1/127, or else the text itself."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return float(Fraction(text)) if "/" in text else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, ArithmeticError):
        return text
