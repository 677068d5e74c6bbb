"""A user's function as source that runs on its own, with all that it refers to."""

import ast
import builtins
import inspect
import symtable
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from numtoolkit._private_paths import without_folders

_MOST_LINES = 400
_LIBRARIES = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")}


class NotCopied(Exception):
    """Why a function cannot be copied, as a clause."""


@dataclass
class Copy:
    name: str = ""  # of the function in the copy
    imports: list[str] = field(default_factory=list)
    definitions: list[str] = field(default_factory=list)  # each after those that it needs
    bound: dict[str, object] = field(default_factory=dict)


def copy_of(value: object) -> Copy:
    """Return the source of a function, or of what decorators made of one.

    What comes from an installed library is imported. The user's own functions and plain
    constants are written out. Anything else raises NotCopied.
    """
    name = getattr(value, "__name__", "")
    copy = Copy(name if name.isidentifier() else "under_test")
    _bind(copy, copy.name, value)
    if sum(text.count("\n") + 1 for text in copy.definitions) > _MOST_LINES:
        raise NotCopied(f"it and what it calls are over {_MOST_LINES} lines long")
    if without_folders(copy.definitions) != tuple(copy.definitions):
        raise NotCopied("it holds an absolute path")
    return copy


def home_of(value: object) -> str | None:
    """Return the module that another program could import it from, under its own name."""
    home, name = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
    if getattr(sys.modules.get(home), name, None) is not value:
        return None
    home = home.removeprefix("_numtoolkit_ops_")  # a file named on the command line
    is_name = home != "__main__" and all(part.isidentifier() for part in (*home.split("."), name))
    return home if is_name else None


def _is_installed(module: str) -> bool:
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    is_ours_or_pythons = package == "numtoolkit" or package in sys.stdlib_module_names
    return is_ours_or_pythons or bool(file and _LIBRARIES & set(Path(file).parents))


def _bind(copy: Copy, name: str, value: Any, function: object = None) -> None:
    if name in copy.bound:
        if copy.bound[name] is not value:
            raise NotCopied(f"`{name}` means two things in it")
        return
    copy.bound[name] = value
    if isinstance(value, ModuleType):
        copy.imports.append(f"import {_renamed(value.__name__, name)}")
    elif (home := home_of(value)) and _is_installed(home):
        copy.imports.append(f"from {home} import {_renamed(value.__name__, name)}")
    elif function or callable(value):
        _define(copy, name, value, function or _undecorated(value))
    else:
        copy.definitions.append(f"{name} = {literal_of(name, value)}")


def _renamed(own: str, name: str) -> str:
    return own if own == name else f"{own} as {name}"


def literal_of(name: str, value: object) -> str:
    with suppress(ValueError, SyntaxError):
        if type(value) is float and value * 0 != 0:
            return f'float("{value}")'
        if type(ast.literal_eval(text := repr(value))) is type(value):
            if without_folders(text) != text:
                raise NotCopied(f"`{name}` holds an absolute path")
            return text
    raise NotCopied(f"it uses `{name}`, a {type(value).__name__}")


def _undecorated(value: Any) -> object:
    value = inspect.unwrap(value)
    return _undecorated(value.fn) if hasattr(value, "fn") else value  # as Triton keeps it


def _define(copy: Copy, name: str, value: object, function: object) -> None:
    if not isinstance(function, FunctionType):
        raise NotCopied(f"`{name}` is a {type(value).__name__}, and not a function")
    text, node = _source(function)
    if (value is not function) != bool(getattr(node, "decorator_list", ())):
        raise NotCopied(f"`{name}` is not wrapped as its source says")
    if isinstance(node, ast.Lambda):
        text = f"{name} = {text}"
    elif name != node.name:
        _bind(copy, node.name, value, function)
        copy.definitions.append(f"{name} = {node.name}")
        return
    scope = dict(function.__globals__)
    for free, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet set
            scope[free] = cell.cell_contents
    try:
        table = symtable.symtable(text, name, "exec")
    except SyntaxError as error:
        raise NotCopied(f"`{name}` cannot stand alone ({error.msg})") from None
    for used in dict.fromkeys(_globals_in(table)):
        if used in scope and used != name:
            _bind(copy, used, scope[used])
        elif used != name and not hasattr(builtins, used):
            raise NotCopied(f"it uses `{used}`, which is gone")
    copy.definitions.append(text)


def _source(function: FunctionType) -> tuple[str, ast.FunctionDef | ast.Lambda]:
    code = function.__code__
    try:
        lines, _ = inspect.findsource(code)
        nodes = ast.walk(ast.parse(whole := "".join(lines)))
    except (OSError, SyntaxError):
        raise NotCopied(f"the source of `{code.co_name}` cannot be read") from None
    found = [
        node
        for node in nodes
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))
        == code.co_firstlineno
    ]
    if len(found) != 1:
        raise NotCopied(f"the source of `{code.co_name}` cannot be told from its neighbours")
    if isinstance(node := found[0], ast.Lambda):
        return ast.unparse(node), node
    text = "".join(whole.splitlines(keepends=True)[code.co_firstlineno - 1 : node.end_lineno])
    return textwrap.dedent(text).rstrip(), node


def _globals_in(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced())
    for inner in table.get_children():
        yield from _globals_in(inner)
