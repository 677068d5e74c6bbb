"""External programs that read and write raw files, as kernels."""

import math
import numbers
import os
import shutil
import signal
import string
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from keyword import iskeyword
from pathlib import Path
from typing import Any

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, Target
from numtoolkit._errors import InputError, unknown
from numtoolkit._graph.program import SINGLE
from numtoolkit._importers.function import as_function
from numtoolkit.kernels._functions import Adapter, split

_TAIL = 2000  # bytes of a failed program's messages that are passed on
_VIEW = ("output.strides", "output.offset")


def from_program(command: Sequence[str | os.PathLike[str]], *, timeout: float = 60.0) -> Kernel:
    """Return a kernel that runs a program, without a shell, on raw row-major files.

    In the arguments, `{x}` is the path of the input `x` and `{output}` the path to write.
    `{x.shape}`, `{x.shape[0]}`, `{x.size}`, `{x.dtype}`, `{rows}`, `{length}`, `{op}` and each
    parameter, such as `{axis}`, are filled in too. A run is killed after `timeout` seconds.
    """
    if not (isinstance(command, list | tuple) and command):
        raise InputError(
            f"command={command!r} must be a list of arguments, since no shell splits it: "
            "['./kernel', '{x}', '{output}']. shlex.split makes one from a line."
        )
    if not (isinstance(timeout, numbers.Real) and 0 < timeout < math.inf):
        raise InputError(f"timeout={timeout!r} must be a positive number of seconds.")
    program, *arguments = map(str, command)
    if (found := shutil.which(os.path.expanduser(program))) is None:
        raise InputError(
            f"Cannot run {program!r}: no such program, or it is not executable. "
            "Give its path, such as './kernel'."
        )
    if "output" not in _names_in(arguments):
        raise InputError(
            f"The command {[program, *arguments]} has no {{output}} placeholder. "
            "Add it where the program takes the path to write its result to."
        )
    return Executable(os.path.abspath(found), arguments, float(timeout))


class Executable(Adapter):
    def __init__(self, path: str, template: list[str], timeout: float) -> None:
        self._path, self._template, self._timeout = path, template, timeout
        self._placeholders = placeholders = _names_in(template)
        asked = [name for name in placeholders if name.isidentifier() and not iskeyword(name)]
        asked += ["destination"] if any(name in placeholders for name in _VIEW) else []
        super().__init__(
            self._run, ["op", "axis", "to", *asked], f"from_program({[path, *template]})"
        )

    def _filled(self, case: Case, settings: dict[str, Any], view: Any, folder: str) -> list[str]:
        """Return the command, with its files in `folder`. `view` has `strides` and `offset`."""
        if (rows := case._trace.geometry) is None:
            raise _no_rows(case.op)
        facts = settings | {"rows": rows.count, "length": rows.length}
        if "axis" in facts:
            facts["axis"] = rows.axes
        for name, tensor in case.inputs.items():
            facts |= _facts_of(name, tuple(tensor.shape), tensor.dtype)
        facts |= _facts_of("output", rows.output_shape, settings["to"])
        if view is not None:
            facts |= dict(zip(_VIEW, (view.strides, view.offset), strict=True))
        facts |= {name: f"{folder}/{name}.bin" for name in (*case.inputs, "output", "indices")}
        if strangers := [name for name in self._placeholders if name not in facts]:
            raise unknown("placeholder", strangers[0], facts)
        return [self._path, *(_Placeholders().vformat(one, (), facts) for one in self._template)]

    def _command(self, case: Case, settings: dict[str, Any], view: Any) -> list[str]:
        """Return it with only `{folder}` left to fill in, by `str.format`."""
        escapes = str.maketrans({"{": "{{", "}": "}}", "\0": "{folder}"})  # no argument has a NUL
        return [
            argument.translate(escapes) for argument in self._filled(case, settings, view, "\0")
        ]

    def _run(self, *, op: str, destination: Target | None = None, **arguments: Any) -> Any:
        inputs, settings = split(arguments)
        if (definition := as_function(op)._formula) is None:
            raise _no_rows(op)
        has_axis = definition.trace(definition.inputs, {}).uses_axis
        axis = {"axis": settings.get("axis", definition.axis)} if has_axis else {}
        case = Case(op, inputs, to=settings.get("to"), **axis)
        shape, fmt = case._type_of(SINGLE)
        settings |= axis | {"op": op, "to": (dtype := fmt.dtype)}
        with tempfile.TemporaryDirectory(prefix="numtoolkit-") as folder:
            output = Path(folder, "output.bin")
            for name, tensor in inputs.items():
                Path(folder, f"{name}.bin").write_bytes(tensor.tobytes())
            if destination is not None:
                output.write_bytes(destination.buffer.tobytes())
            _execute(self._filled(case, settings, destination, folder), self._timeout)
            if destination is not None:
                destination.buffer[...] = _read(output, destination.buffer.shape, dtype)
                return None
            values = _read(output, shape, dtype)
            if "indices" in self._placeholders:
                return values, _read(Path(folder, "indices.bin"), shape, np.int32, np.int64)
            return values


def _no_rows(op: str) -> InputError:
    return InputError(f"{op} has no rows to hand to a program. Call it from Python.")


def _execute(command: list[str], timeout: float) -> None:
    with tempfile.TemporaryFile() as log:
        # In a session of its own, so that a time-out also ends what a wrapper script started.
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            status = process.wait(timeout)
            outcome = f"exited with status {status}"
            outcome = f"crashed ({signal.strsignal(-status)})" if status < 0 else outcome
        except subprocess.TimeoutExpired:
            status, outcome = 1, f"timed out after {timeout:g} s"
        finally:
            if process.returncode is None:
                _kill(process)
        if status:
            log.seek(max(log.seek(0, os.SEEK_END) - _TAIL, 0))
            said = log.read().decode(errors="replace").strip()
            raise InputError(f"{Path(command[0]).name} {outcome}{f': {said}' if said else '.'}")


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


def _read(path: Path, shape: tuple[int, ...], *dtypes: Any) -> np.ndarray:
    """Return the file in the first of `dtypes` that fits the file's size."""
    if not path.is_file():
        raise InputError(f"The program wrote no file at {{{path.stem}}}. Check its arguments.")
    size, count = path.stat().st_size, math.prod(shape)
    for dtype in map(np.dtype, dtypes):
        if size == count * dtype.itemsize:
            return np.fromfile(path, dtype).reshape(shape)
    first = np.dtype(dtypes[0])
    raise InputError(
        f"The program wrote {size} bytes to {{{path.stem}}}, but {first} of shape {shape} takes "
        f"{count * first.itemsize}. Check the type that it writes, or give the case `to=`."
    )


def _names_in(template: Sequence[str]) -> list[str]:
    try:
        parts = [part for argument in template for part in string.Formatter().parse(argument)]
    except ValueError as error:
        raise InputError(
            f"Cannot read the placeholders in {list(template)}: {error}. "
            "Write {{ and }} for braces that are meant for the program."
        ) from None
    for _, name, spec, conversion in parts:
        if spec or conversion:
            raise InputError(
                f"The placeholder for {name!r} has a format after its name, and none is taken. "
                "Leave it out, or write {{ and }} for braces that are meant for the program."
            )
    return [name for _, name, _, _ in parts if name is not None]


def _facts_of(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> dict[str, Any]:
    lengths = {f"{name}.shape[{axis}]": shape[axis] for axis in range(-len(shape), len(shape))}
    whole = {"shape": shape, "size": math.prod(shape), "dtype": dtype}
    return {f"{name}.{fact}": value for fact, value in whole.items()} | lengths


class _Placeholders(string.Formatter):
    """A name is looked up whole, so that it reaches no attribute of a value."""

    def get_field(self, field_name: str, args: Any, kwargs: Mapping[str, Any]) -> tuple[str, str]:
        values = value if isinstance(value := kwargs[field_name], tuple) else (value,)
        return ",".join(str(int(x) if isinstance(x, bool) else x) for x in values), field_name
