"""The part of a reproducer that runs the kernel, with a copy of its source if it can be made."""

import ast
import builtins
import inspect
import symtable
import sys
import sysconfig
import textwrap
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, input_names, parameters_of, settings_for
from numtoolkit._importers.tracing import GRAD_OUTPUT, named_leaves, with_leaves
from numtoolkit._private_paths import without_folders
from numtoolkit._reproducer.literals import comment, indented, is_name, nested, python_dtype, quoted
from numtoolkit.kernels._functions import Adapter, takes_names
from numtoolkit.kernels._program import Executable

_UPLOAD = """\
def upload(array):
    bits = torch.from_numpy(array.view(f"i{array.itemsize}").copy())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return bits.to(device).view(getattr(torch, array.dtype.name))"""

_FOUND = """\
def found(name):
    # Under the current folder, or beside this file. Any other program must be on the PATH.
    places = name, os.path.join(os.path.dirname(globals().get("__file__", "")), name)
    path = next(map(os.path.abspath, filter(os.path.exists, places)), name)
    return path.replace("{", "{{").replace("}", "}}")"""

# How an array is given to each library.
_GIVEN = {"numpy": "{}.copy()", "jax": "jax.numpy.array({})", "torch": "upload({})"}
_MODULES = {"np": "numpy", "jax": "jax", "torch": "torch", "ml_dtypes": "ml_dtypes"}
_MOST_LINES = 400
_INSTALLED = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")}


class NotCopied(Exception):
    """Why a function cannot be copied, as a clause."""


@dataclass
class Runner:
    code: list[str] = field(default_factory=list)  # blocks, each after those that it needs
    imports: list[str] = field(default_factory=list)
    name: str = "kernel"  # of the function to call
    bound: dict[str, object] = field(default_factory=dict)  # what each copied name stands for


def runner_for(
    case: Case, kernel: Kernel | None, prefixes: Collection[str], taken: Collection[str]
) -> Runner:
    """Return it. `prefixes` start each output's names, and the script defines those in `taken`."""
    if kernel is None:
        return _stand_in(case, prefixes, "No kernel was given.")
    if isinstance(kernel, Executable):
        return _of_program(case, kernel, prefixes)
    try:
        return _of_function(case, kernel, {*taken, "upload", "SimpleNamespace"})
    except NotCopied as reason:
        return _stand_in(case, prefixes, f"The kernel could not be copied here: {reason}.")


def _stand_in(case: Case, prefixes: Collection[str], why: str) -> Runner:
    advice = f"{why} Replace this with a call of it."
    if case.destination is not None:
        advice += " Let it write into a copy of BEFORE, and return that whole."
    lines, observed = comment("#", advice), [f"{prefix}OBSERVED" for prefix in prefixes]
    if (definition := case._function._definition) and not case._is_function:
        formula = str(definition.trace(list(case.inputs), case.params))
        formula = textwrap.shorten(formula, 400, placeholder=" ...")
        lines += comment("#", f"It should compute {formula}")
    elif case.destination is None:
        observed = [nested(case.actual, iter(observed))]
    lines += [f"return {', '.join(observed)}"]
    are_names = all(is_name(name) and not name.endswith("OBSERVED") for name in case.inputs)
    parameters = ", ".join(case.inputs) if are_names else "**inputs"
    return Runner([f"def kernel({parameters}):\n" + indented("\n".join(lines))])


def _of_function(case: Case, kernel: Kernel, taken: Collection[str]) -> Runner:
    adapts = kernel.adapts if isinstance(kernel, Adapter) else None
    adapter, function = adapts or ("from_numpy", kernel)
    if case.destination is not None and "destination" not in parameters_of(function):
        raise NotCopied("it does not write to a `destination`")
    runner, library = _fetched(function, taken), adapter.removeprefix("from_")
    if library != "numpy":
        runner.imports.append(f"import {library}")
    if library == "torch":
        runner.code.append(_UPLOAD)
    if "destination" in parameters_of(kernel):
        runner.imports.append("from types import SimpleNamespace")
    while runner.name in runner.bound:
        runner.name = f"run_{runner.name}"
    body = "\n".join(_call(case, function, library))
    runner.code.append(f"def {runner.name}(**inputs):\n{indented(body)}")
    return runner


def _fetched(function: Kernel, taken: Collection[str]) -> Runner:
    """Return what defines `under_test`: its own module first, so that the test follows a fix."""
    home, name = _home_of(function), getattr(function, "__name__", "")
    name = name if name.isidentifier() else "under_test"
    original = f"from {home} import {name} as under_test"
    try:
        copy = _copied(name, function, taken)
    except NotCopied:
        if not home:
            raise
        copy = Runner()
    if not copy.code:
        return Runner([original])
    copy.code[0] = f"# A copy of the kernel's source.\n{copy.code[0]}"
    chosen = f"under_test = {name}"
    if home:
        notice = 'print(f"{error}, so this tests the copy above.")'
        handler = f"except ModuleNotFoundError as error:\n    {notice}\n    {chosen}"
        copy.code.append(f"try:\n    {original}\n{handler}")
    elif name != "under_test":
        copy.code.append(chosen)
    return copy


def _call(case: Case, function: Kernel, library: str) -> list[str]:
    """Return the body that calls it as the package did."""
    given, settings = _GIVEN[library], settings_for(function, case)
    lines = [f"arrays = {{name: {given.format('array')} for name, array in inputs.items()}}"]
    names = input_names(case)
    seeds = [name for name in names if name.startswith(f"{GRAD_OUTPUT}.")]
    if seeds and case._is_backward:
        tree = with_leaves(
            case._trace.call.structure, lambda n, _: n if n in seeds else None, GRAD_OUTPUT
        )
        taken = (f"arrays.pop({quoted(name)})" for name, _ in named_leaves(tree, GRAD_OUTPUT))
        lines += [f'arrays["{GRAD_OUTPUT}"] = {nested(tree, taken)}']
        names = [*(name for name in names if name not in seeds), GRAD_OUTPUT]
    by_name = library == "numpy" or takes_names(function, names)
    arguments = ["**arrays"] if by_name else [f"arrays[{quoted(name)}]" for name in names]
    for name, value in settings.items():
        text = _literal(name, value, library)
        arguments += [f"{name}={text}" if is_name(name) else f"**{{{name!r}: {text}}}"]
    if "destination" in parameters_of(function):
        lines += [f"buffer = {given.format('BEFORE')}"]
        view = "buffer.as_strided(SHAPE, STRIDES, OFFSET)"
        if library != "torch":
            lines += ['bits = buffer.view(f"u{buffer.itemsize}")']
            lines += ["steps = [stride * buffer.itemsize for stride in STRIDES]"]
            view = "np.lib.stride_tricks.as_strided(bits[OFFSET:], SHAPE, steps).view(BEFORE.dtype)"
        return [
            *lines,
            f"view = {view}",
            "target = SimpleNamespace(buffer=buffer, view=view, strides=STRIDES, offset=OFFSET)",
            f"under_test({', '.join(arguments)}, destination=target)",
            "return buffer",
        ]
    lines += [f"return under_test({', '.join(arguments)})"]
    kinds = [tensor.dtype for tensor in case.inputs.values()] + list(settings.values())
    if library == "jax" and any(getattr(kind, "itemsize", 0) == 8 for kind in kinds):
        return ["with jax.enable_x64(True):", *map(indented, lines)]
    return lines


def _literal(name: str, value: Any, library: str) -> str:
    if library == "torch" and type(value).__name__ == "dtype":
        return str(value)
    if not isinstance(value, np.dtype):
        return _literal_of(name, value.item() if isinstance(value, np.generic) else value)
    return f"torch.{value.name}" if library == "torch" else f"np.dtype({python_dtype(value)})"


def _of_program(case: Case, program: Executable, prefixes: Collection[str]) -> Runner:
    command = program._command(case, settings_for(program, case), case.destination)
    files = zip(("output", "indices"), prefixes, strict=False)
    reads = [
        f'np.fromfile(f"{{folder}}/{name}.bin", {prefix}RIGHT.dtype)' for name, prefix in files
    ]
    lines = [
        "for name, values in inputs.items():",
        '    values.tofile(f"{folder}/{name}.bin")',
        *(['BEFORE.tofile(f"{folder}/output.bin")'] if case.destination else []),
        "arguments = [argument.format(folder=folder) for argument in COMMAND]",
        f"subprocess.run(arguments, check=True, timeout={program._timeout:g})",
        f"return {', '.join(reads)}",
    ]
    start = "def kernel(**inputs):\n    with tempfile.TemporaryDirectory() as folder:\n"
    listed = f"COMMAND = [{', '.join(map(_argument, command))}]"
    code = [_FOUND, listed, start + indented(indented("\n".join(lines)))]
    return Runner(code, [f"import {name}" for name in ("os", "subprocess", "sys", "tempfile")])


def _argument(text: str) -> str:
    """Return the source of a command's argument, with no absolute path in it."""
    if text == sys.executable:
        return "sys.executable"
    path = Path(text.replace("{{", "{").replace("}}", "}"))
    if not (path.is_absolute() and path.exists()) or text.startswith("/dev/"):
        return repr(without_folders(text))
    is_near = path.is_relative_to(here := Path.cwd()) and here != here.parent
    return f"found({str(path.relative_to(here)) if is_near else path.name!r})"


def _copied(name: str, function: object, taken: Collection[str]) -> Runner:
    """Return the source of a function, or of what decorators made of one.

    What comes from an installed library is imported. The user's own functions and plain
    constants are written out. Anything else raises NotCopied.
    """
    _bind(copy := Runner(), name, function)
    if sum(text.count("\n") + 1 for text in copy.code) > _MOST_LINES:
        raise NotCopied(f"it and what it calls are over {_MOST_LINES} lines long")
    if without_folders(copy.code) != tuple(copy.code):
        raise NotCopied("it holds an absolute path")
    for used, value in copy.bound.items():
        if used in taken or _MODULES.get(used) not in (None, getattr(value, "__name__", "")):
            raise NotCopied(f"it uses the name `{used}`, as this file does")
    return copy


def _home_of(value: object) -> str | None:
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
    return is_ours_or_pythons or bool(file and _INSTALLED & set(Path(file).parents))


def _bind(copy: Runner, name: str, value: Any, function: object = None) -> None:
    if name in copy.bound:
        if copy.bound[name] is not value:
            raise NotCopied(f"`{name}` means two things in it")
        return
    copy.bound[name] = value
    if isinstance(value, ModuleType):
        copy.imports.append(f"import {_renamed(value.__name__, name)}")
    elif (home := _home_of(value)) and _is_installed(home):
        copy.imports.append(f"from {home} import {_renamed(value.__name__, name)}")
    elif function or callable(value):
        _define(copy, name, value, function or _undecorated(value))
    else:
        copy.code.append(f"{name} = {_literal_of(name, value)}")


def _renamed(own: str, name: str) -> str:
    return own if own == name else f"{own} as {name}"


def _literal_of(name: str, value: object) -> str:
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


def _define(copy: Runner, name: str, value: object, function: object) -> None:
    if not isinstance(function, FunctionType):
        raise NotCopied(f"`{name}` is a {type(value).__name__}, and not a function")
    text, node = _source(function)
    if (value is not function) != bool(getattr(node, "decorator_list", ())):
        raise NotCopied(f"`{name}` is not wrapped as its source says")
    if isinstance(node, ast.Lambda):
        text = f"{name} = {text}"
    elif name != node.name:
        _bind(copy, node.name, value, function)
        copy.code.append(f"{name} = {node.name}")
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
    copy.code.append(text)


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
