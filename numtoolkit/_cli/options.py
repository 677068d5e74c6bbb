"""What several commands take."""

import argparse
import ast
import os
import re
from fractions import Fraction
from typing import Any

from numtoolkit._case.case import Case
from numtoolkit._case.op_imports import import_ops, open_case
from numtoolkit._cli import function_ops, tensor_files
from numtoolkit._errors import InputError
from numtoolkit._importers.tracing import with_leaves

_OUTPUTS = {
    "actual": "the kernel's output, or each by name; without one, the package's own kernel runs",
    "expected": "what the failing test compared it with",
}
_NAMED = re.compile(r"\w[\w.]*=")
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
    group.add_argument("--op", help="such as softmax, or a function: reference.py:attention")
    group.add_argument("--backward", action="store_true", help="judge the gradients of --op")
    group.add_argument(
        "--library", choices=("torch", "jax", "numpy"), help="that the function is written in"
    )
    group.add_argument("--input", metavar="NAME=FILE", help="the op's inputs", **several)
    for name, text in _OUTPUTS.items():
        group.add_argument(
            f"--{name}", metavar="[NAME=]FILE", help=text, nargs="+", action="append"
        )
    group.add_argument("--indices", metavar="FILE", help="that go with min, max or absmax's values")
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


def case_from(args: argparse.Namespace) -> Case:
    for module in args.imports:
        import_ops(module)
    separate_case(args)
    outputs = {role: _output_files(args, role) for role in _OUTPUTS} | {"indices": args.indices}
    if args.case is None and args.op is None:
        raise InputError("Give a CASE file, or --op with --input NAME=FILE and --actual FILE.")
    if args.op is None and (args.backward or args.library):
        raise InputError("--backward and --library describe --op. Give that too.")
    ops = [] if args.op is None else function_ops.readings_of(args.op, args.library, args.backward)
    changes = {
        role: with_leaves(files, lambda _, file: tensor_files.load_tensor(file))
        for role, files in outputs.items()
        if files is not None
    }
    if args.tolerance is not None:
        changes["tolerance"] = _value(args.tolerance)
    files = pairs("--input", args.input, "x=x.npy")
    inputs = {name: tensor_files.load_tensor(file) for name, file in files.items()}
    params = {key: _value(text) for key, text in pairs("--param", args.param, "axis=0").items()}

    changes |= {"inputs": inputs, "params": params}
    if args.case is None:
        unset = dict.fromkeys((*outputs, "tolerance", "destination", "note"))
        return _first_that_fits(ops, unset | {"origin": {}} | changes)
    case = Case.from_onnx(args.case) if os.path.isdir(args.case) else open_case(args.case)
    if not (ops or inputs or params or len(changes) > 2):
        return case
    if "actual" in changes:
        changes["destination"] = None
    changes |= {key: case._arguments[key] | changes[key] for key in ("inputs", "params")}
    return _first_that_fits(ops or [case._op], case._arguments | changes)


def _first_that_fits(ops: list[Any], arguments: dict[str, Any]) -> Case:
    errors = []
    for op in ops:
        try:
            return Case._from_arguments(arguments | {"op": op})
        except InputError as error:
            errors.append(error)
    # One that the function itself did not raise comes from the library that it is written in.
    told = min(errors, key=lambda error: error.__cause__ is not None)
    raise InputError(str(told).replace('nt.function(f, "torch")', "--library torch"))


def separate_case(args: argparse.Namespace) -> None:
    """In `--actual FILE CASE`, the parser takes both words for the option's."""
    for group in (group for role in _OUTPUTS for group in getattr(args, role) or []):
        if args.case is None and len(group) > 1 and not _is_named(group[-1]):
            args.case = group.pop()


def _is_named(word: str) -> bool:
    return bool(_NAMED.match(word)) and not os.path.exists(word.partition(":")[0])


def _output_files(args: argparse.Namespace, role: str) -> str | dict[str, str] | None:
    """One file, or several by name."""
    groups = getattr(args, role) or []
    words = [word for group in groups for word in group]
    if any(map(_is_named, words)) or len(words) > len(groups):
        return pairs(f"--{role}", words, "q=dq.npy k=dk.npy")
    return words[-1] if words else None


def pairs(
    option: str, arguments: list[str], example: str, any_name: bool = False
) -> dict[str, str]:
    found = {}
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not (_NAMED.match(argument) or (any_name and name and equals)):
            raise InputError(f"{option} {argument} has no name. Write it like {option} {example}.")
        if name in found:
            raise InputError(f"{option} gives {name} twice. Keep one.")
        found[name] = text
    return found


def _value(text: str) -> Any:
    """A Python literal, a fraction such as 1/127, or else the text itself."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return float(Fraction(text)) if "/" in text else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, ArithmeticError):
        return text
