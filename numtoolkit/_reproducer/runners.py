"""The part of a reproducer that runs the kernel."""

import sys
import textwrap
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, input_names, parameters_of, settings_for
from numtoolkit._importers.tracing import GRAD_OUTPUT, named_leaves, with_leaves
from numtoolkit._private_paths import without_folders
from numtoolkit._reproducer.literals import comment, indented, is_name, nested, python_dtype, quoted
from numtoolkit._reproducer.sources import NotCopied, copy_of, home_of, literal_of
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

# For each adapter: its library, and how an array is given to that.
_LIBRARIES = {
    None: (None, "{}.copy()"),
    "from_jax": ("jax", "jax.numpy.array({})"),
    "from_torch": ("torch", "upload({})"),
}
_MODULES = {"np": "numpy", "jax": "jax", "torch": "torch", "ml_dtypes": "ml_dtypes"}


@dataclass(frozen=True)
class Runner:
    code: list[str]  # blocks, of which the last defines `name`
    imports: list[str] = field(default_factory=list)
    name: str = "kernel"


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
        lines += comment(
            "#", f"It should compute {textwrap.shorten(formula, 400, placeholder=' ...')}"
        )
    elif case.destination is None:
        observed = [nested(case.actual, iter(observed))]
    lines += [f"return {', '.join(observed)}"]
    are_names = all(is_name(name) and not name.endswith("OBSERVED") for name in case.inputs)
    parameters = ", ".join(case.inputs) if are_names else "**inputs"
    return Runner([f"def kernel({parameters}):\n" + indented("\n".join(lines))])


def _of_function(case: Case, kernel: Kernel, taken: Collection[str]) -> Runner:
    adapter, function = None, kernel
    if isinstance(kernel, Adapter) and kernel.adapts:
        adapter, function = kernel.adapts
    if case.destination is not None and "destination" not in parameters_of(function):
        raise NotCopied("it does not write to a `destination`")
    imports, code, bound = _fetched(function, taken)
    library, _ = _LIBRARIES[adapter]
    imports += [f"import {library}"] if library else []
    imports += (
        ["from types import SimpleNamespace"] if "destination" in parameters_of(kernel) else []
    )
    name = "kernel"
    while name in bound:
        name = f"run_{name}"
    call = f"def {name}(**inputs):\n" + indented("\n".join(_call(case, function, adapter)))
    return Runner([*code, *([_UPLOAD] if library == "torch" else []), call], imports, name)


def _fetched(function: Kernel, taken: Collection[str]) -> tuple[list[str], list[str], list[str]]:
    """Return the imports and code that give `under_test`, and the names that they bind.

    The owner's module comes first, so that the test follows their fix.
    """
    home = home_of(function)
    original = home and f"from {home} import {function.__name__} as under_test"
    try:
        copy = copy_of(function)
        for name, value in copy.bound.items():
            if name in taken or _MODULES.get(name) not in (None, getattr(value, "__name__", "")):
                raise NotCopied(f"it uses the name `{name}`, as this file does")
    except NotCopied:
        if not original:
            raise
        return [], [original], []
    if not copy.definitions:
        return [], [str(original)], []
    code = [f"# A copy of the kernel's source.\n{copy.definitions[0]}", *copy.definitions[1:]]
    chosen = f"under_test = {copy.name}"
    if original:
        notice = 'print(f"{error}, so this tests the copy above.")'
        handler = f"except ModuleNotFoundError as error:\n    {notice}\n    {chosen}"
        code += [f"try:\n    {original}\n{handler}"]
    elif copy.name != "under_test":
        code += [chosen]
    return copy.imports, code, list(copy.bound)


def _call(case: Case, function: Kernel, adapter: str | None) -> list[str]:
    """Return the body that calls it as the package did."""
    library, given = _LIBRARIES[adapter]
    settings = settings_for(function, case)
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
    by_name = adapter is None or takes_names(function, names)
    arguments = ["**arrays"] if by_name else [f"arrays[{quoted(name)}]" for name in names]
    for name, value in settings.items():
        text = _literal(name, value, library)
        arguments += [f"{name}={text}" if is_name(name) else f"**{{{name!r}: {text}}}"]
    if "destination" in parameters_of(function):
        view = (
            "buffer.as_strided(SHAPE, STRIDES, OFFSET)"
            if library == "torch"
            else "np.lib.stride_tricks.as_strided(bits[OFFSET:], SHAPE, steps).view(BEFORE.dtype)"
        )
        lines += [f"buffer = {given.format('BEFORE')}"]
        if library is None:
            lines += ['bits = buffer.view(f"u{buffer.itemsize}")']
            lines += ["steps = [stride * buffer.itemsize for stride in STRIDES]"]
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


def _literal(name: str, value: Any, library: str | None) -> str:
    if library == "torch" and type(value).__name__ == "dtype":
        return str(value)
    if not isinstance(value, np.dtype):
        return literal_of(name, value.item() if isinstance(value, np.generic) else value)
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
