"""What the commands take: tensors in files, an op, and the case that they make up."""

import argparse
import ast
import inspect
import os
import re
import sys
from fractions import Fraction
from typing import Any

import numpy as np

import numtoolkit as nt
from numtoolkit._errors import InputError, unknown
from numtoolkit._files import load
from numtoolkit._files.buffers import MAPPED_FROM_BYTES

HELP = (
    "Describe a FILE after its path: dump.pt:name=dy, or out.bin:dtype=bf16:shape=8,512. "
    "A view inside a buffer also takes :strides= and :offset=, in elements."
)
_KEYS = ("name", "dtype", "shape", "strides", "offset")
# Only a known key starts a field, so paths and tensor names may hold colons and commas.
_FIELD = re.compile(rf"[:,]\s*({'|'.join(_KEYS)})\s*=", re.IGNORECASE)
_OUTPUTS = ("actual", "expected")
_LIBRARIES = ("torch", "jax", "numpy")
_PROGRAM = "a program on raw files, as one quoted line: './sum -n {length} {x} {output}'"
_NO_VALUES = "leave values, and numbers fitted to them, out of saved files"
_NAMED = re.compile(r"\w[\w.]*=")
_WORDS = {"true": True, "false": False, "none": None}

_SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
_REPEATED: dict[str, Any] = {"action": "append", "default": []}
_GROUPED: dict[str, Any] = {"nargs": "+", "action": "append"}


def _option(usage: str, text: str, **traits: Any) -> tuple[str, dict[str, Any]]:
    """Return the name and traits of an argument that is used as `CASE` or `--report FILE`."""
    name, _, value = usage.partition(" ")
    text += "; may be repeated" if traits.get("action") == "append" else ""
    metavar = name if name.isupper() else value
    return name.lower(), {"help": text, **traits} | ({"metavar": metavar} if metavar else {})


_JSON = _option("--json", "print JSON and nothing else", action="store_true")
_SEARCH = (
    _JSON,
    _option("--no-values", _NO_VALUES, dest="values", action="store_false"),
    _option("--seconds SECONDS", "limit each search for a cause", type=float),
)
_IMPORT = _option("--import MODULE", "run a module of @nt.op ops", dest="imports", **_REPEATED)
_CASE = (  # which `case_from` reads
    _option("CASE", "a saved case, an HTML report or an ONNX test folder", nargs="?"),
    _option("--op OP", "such as softmax, or a function: reference.py:attention"),
    _option("--backward", "judge the gradients of --op", action="store_true"),
    _option("--library", "that the function is written in", choices=_LIBRARIES),
    _option("--input NAME=FILE", "the op's inputs", **_SEVERAL),
    _option("--actual [NAME=]FILE", "the kernel's output (default: our kernel's)", **_GROUPED),
    _option("--expected [NAME=]FILE", "what the failing test compared it with", **_GROUPED),
    _option("--indices FILE", "that go with min, max or absmax's values"),
    _option("--param KEY=VALUE", "such as axis=0,2", **_SEVERAL),
    _option("--tolerance RTOL,ATOL", "the failing test's rule, or its name: torch"),
    _IMPORT,
)
OF_COMMAND = {
    "investigate": (*_CASE, *_SEARCH, _option("--report FILE", "save as .html, .md or .json")),
    "compare": (
        _option("ACTUAL", "the FILE with the kernel's output"),
        _option("REFERENCE", "the FILE to measure it against"),
        _option("--max-ulp ULPS", "the largest error that passes (0.5)", type=float, default=0.5),
        _JSON,
    ),
    "bisect": (
        *_CASE,
        _option("--out SMALL", "where to save the case", required=True),
        _option("--reproducer FILE", "also write a test (.py) or C++ (.h, .cpp)", **_REPEATED),
        _option("--calls CALLS", "limit the kernel's runs (1000)", type=int, default=1000),
        _option("--seconds SECONDS", "limit the search (300)", type=float, default=300.0),
        _option("--timeout SECONDS", "limit one --command run (60)", type=float, default=60.0),
        _option("--kernel MODULE:FUNCTION", "a module's name or .py file"),
        _option("--command ARGUMENT", _PROGRAM, dest="program", nargs="+"),
    ),
    "triage": (
        _option("FOLDER", "searched for .safetensors, at any depth"),
        _option("--output FOLDER", "for the index and reports (default: FOLDER/triage)"),
        _option("--workers WORKERS", "local processes (default: one a core, to 8)", type=int),
        _option("--scheduler ADDRESS", "run on this Dask cluster instead"),
        *_SEARCH,
        _IMPORT,
    ),
    "locate": (
        _option("MODEL", "an .onnx file"),
        _option("--input NAME=FILE", "the model's inputs", **_SEVERAL),
        _option("--provider NAME", "such as CUDAExecutionProvider", action="append"),
        _option("--allow CAUSE", "one that any node may have", action="append"),
        _option("--report FILE", "save as .html or .json"),
        *_SEARCH,
    ),
}


def case_from(args: argparse.Namespace) -> "nt.Case":
    # Here, so that `numtoolkit compare` starts without them.
    from numtoolkit._case.op_imports import import_ops, open_case
    from numtoolkit._importers.tracing import with_leaves

    for module in args.imports:
        import_ops(module)
    separate_case(args)
    outputs = {role: _output_files(args, role) for role in _OUTPUTS} | {"indices": args.indices}
    if args.case is None and args.op is None:
        raise InputError("Give a CASE file, or --op with --input NAME=FILE and --actual FILE.")
    if args.op is None and (args.backward or args.library):
        raise InputError("--backward and --library describe --op. Give that too.")
    ops = [] if args.op is None else _ops_named(args.op, args.library, args.backward)
    given = {role: files for role, files in outputs.items() if files is not None}
    changes = with_leaves(given, lambda _, file: load_tensor(file))
    if args.tolerance is not None:
        changes["tolerance"] = _value(args.tolerance)
    inputs = inputs_from(args)
    params = {key: _value(text) for key, text in _pairs("--param", args.param, "axis=0").items()}

    changes |= {"inputs": inputs, "params": params}
    if args.case is None:
        unset = dict.fromkeys((*outputs, "tolerance", "destination", "note"))
        return _first_that_fits(ops, unset | {"origin": {}} | changes)
    case = nt.Case.from_onnx(args.case) if os.path.isdir(args.case) else open_case(args.case)
    if not (ops or inputs or params or len(changes) > 2):
        return case
    if "actual" in changes:
        changes["destination"] = None
    changes |= {key: case._arguments[key] | changes[key] for key in ("inputs", "params")}
    return _first_that_fits(ops or [case._op], case._arguments | changes)


def inputs_from(args: argparse.Namespace, any_name: bool = False) -> dict[str, np.ndarray]:
    files = _pairs("--input", args.input, "x=x.npy", any_name)
    return {name: load_tensor(file) for name, file in files.items()}


def _first_that_fits(ops: list[Any], arguments: dict[str, Any]) -> "nt.Case":
    errors = []
    for op in ops:
        try:
            return nt.Case._from_arguments(arguments | {"op": op})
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
    """Return one file, or several by name."""
    groups = getattr(args, role) or []
    words = [word for group in groups for word in group]
    if any(map(_is_named, words)) or len(words) > len(groups):
        return _pairs(f"--{role}", words, "q=dq.npy k=dk.npy")
    return words[-1] if words else None


def _pairs(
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
    """Return a Python literal, a fraction such as 1/127, or else the text itself."""
    try:
        return float(Fraction(text)) if "/" in text else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, ArithmeticError):
        return _WORDS.get(text.lower(), text)


def _ops_named(name: str, library: str | None, is_backward: bool) -> list[Any]:
    """Return the ops to try, in order. Files do not say which library a function is in."""
    from numtoolkit._case.op_imports import import_named
    from numtoolkit._importers.function import Function, as_function
    from numtoolkit._ops.definition import Op

    found: Any = import_named("--op", name) if ":" in name else as_function(name)
    if isinstance(found, str | Op) or (isinstance(found, Function) and found._library):
        ops = [found]
    elif callable(found) or isinstance(found, Function):
        libraries = [library] if library else _libraries_near(found)
        ops = [nt.function(found, one) for one in libraries]
    else:
        raise InputError(f"--op {name} is a {type(found).__name__}. Name a function.")
    return [nt.backward(op) for op in ops] if is_backward else ops


def _libraries_near(found: Any) -> list[str]:
    """Return those that its module imports, and NumPy. Any that it names comes first."""
    code = getattr(found, "_code", found)
    code = getattr(code, "func", code)
    names = getattr(code, "__globals__", None) or vars(sys.modules[type(code).__module__])
    own = getattr(getattr(code, "__code__", None), "co_names", ())
    values = [code, *(names[name] for name in own if name in names), *list(names.values())]
    modules = (inspect.getmodule(value) or inspect.getmodule(type(value)) for value in values)
    packages = (m.__name__.partition(".")[0].replace("jaxlib", "jax") for m in modules if m)
    return [p for p in dict.fromkeys((*packages, "numpy")) if p in _LIBRARIES]


def load_tensor(argument: str) -> np.ndarray:
    path, *fields = [argument] if os.path.exists(argument) else _FIELD.split(argument)
    path = os.path.expanduser(path)
    options: dict[str, Any] = {}
    for key, text in zip(map(str.lower, fields[::2]), fields[1::2], strict=True):
        if key in options:
            raise InputError(f"{argument} gives {key}= twice. Keep one.")
        options[key] = text if key in ("name", "dtype") else _numbers(key, text)
    file, _, rest = path.partition(":")
    if not os.path.exists(path) and os.path.isfile(file):
        if "=" in rest:
            raise unknown(f"description of {file}:", rest.partition("=")[0], _KEYS)
        raise InputError(f"There is no file {path}. To pick a tensor, write {file}:name={rest}.")
    try:
        is_large = os.path.isfile(path) and os.path.getsize(path) >= MAPPED_FROM_BYTES
        return load(path, mmap=is_large, **options)
    except InputError as error:
        if any(f"{key}=" in str(error) for key in _KEYS):
            raise InputError(f"{error}\n{HELP}") from None
        raise


def _numbers(key: str, text: str) -> int | tuple[int, ...]:
    parts = re.split(r"[,x×\s]+", text.lower().strip("()[], "))
    try:
        return int(text, 0) if key == "offset" else tuple(int(part) for part in parts if part)
    except ValueError:
        example = "7" if key == "offset" else "8,512"
        raise InputError(f"{key}={text} must be whole numbers, as in {key}={example}.") from None
