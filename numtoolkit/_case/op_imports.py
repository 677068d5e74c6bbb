"""Open cases outside the program that made them, where the user's ops must be imported first."""

import functools
import importlib
import importlib.util
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from numtoolkit._case.case import Case
from numtoolkit._case.file import Undefined
from numtoolkit._errors import InputError
from numtoolkit._process import silenced


def import_ops(module: str) -> ModuleType:
    """Import a module, by its name or its file's path, for the ops that it defines."""
    file = Path(module).expanduser().absolute() if module.endswith(".py") else None
    folder = str(file.parent if file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        with redirect_stdout(sys.stderr):  # what it prints would spoil a command's JSON
            return _run_file(file) if file else importlib.import_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Cannot import {module}: {type(error).__name__}: {error}. Give a module's name, or "
            "the path of a .py file, that Python can import."
        ) from error


def import_named(option: str, text: str) -> Any:
    """What `module:name` stands for."""
    module, _, name = text.rpartition(":")
    if not (module and name):
        raise InputError(f"{option} {text} needs two parts, as in kernels.py:row_sum.")
    try:
        return functools.reduce(getattr, name.split("."), import_ops(module))
    except AttributeError:
        raise InputError(f"{module} has no {name!r}. Name a function that it defines.") from None


def _run_file(file: Path) -> ModuleType:
    # Under a name of ours, so that a file such as math.py hides no other module.
    spec = importlib.util.spec_from_file_location(f"_numtoolkit_ops_{file.stem}", file)
    assert spec is not None
    assert spec.loader is not None
    loaded = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def open_case(path: str | os.PathLike[str]) -> Case:
    """`Case.load`, for callers that can do nothing with an op that is not defined."""
    with silenced("The op .* is not defined"):
        case = Case.load(path)
    if isinstance(case._op, Undefined):
        raise InputError(
            f"{path}: the op {case.op!r} is not defined here, and this file holds only its name. "
            "Name the module that defines it with --import, or with imports= in nt.triage."
        )
    return case
