"""External programs that read and write raw files, as kernels."""

import math
import numbers
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from keyword import iskeyword
from pathlib import Path
from typing import Any

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, Target
from numtoolkit._errors import InputError
from numtoolkit._ops.definition import definition_of
from numtoolkit._ops.geometry import uses_axis
from numtoolkit.kernels._placeholders import facts_of, fill, names_in
from numtoolkit.kernels._wrapping import Adapter

_TAIL = 2000  # bytes of a failed program's messages that are passed on
_VIEW = ("output.strides", "output.offset")


def from_program(command: Sequence[str | os.PathLike[str]], *, timeout: float = 60.0) -> Kernel:
    """A kernel that runs a program, without a shell, on raw row-major files.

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
    if "output" not in names_in(arguments):
        raise InputError(
            f"The command {[program, *arguments]} has no {{output}} placeholder. "
            "Add it where the program takes the path to write its result to."
        )
    return Program(os.path.abspath(found), arguments, float(timeout))


class Program(Adapter):
    def __init__(self, path: str, template: list[str], timeout: float) -> None:
        self._path, self._template, self._timeout = path, template, timeout
        placeholders = names_in(template)
        self._gives_indices = "indices" in placeholders
        self._writes_view = any(name in placeholders for name in _VIEW)
        asked = [name for name in placeholders if name.isidentifier() and not iskeyword(name)]
        names = ["op", "axis", "to", *asked, *["destination"] * self._writes_view]
        super().__init__(self._run, names, f"from_program({[path, *template]})")

    def _command(self, case: Case, settings: dict[str, Any], view: Any) -> list[str]:
        """With `{folder}` still to fill in. `view` has the output's `strides` and `offset`."""
        problem = case._plan.problem
        facts = settings | {"rows": problem.row_count, "length": problem.row_length}
        if "axis" in facts:
            facts["axis"] = problem.axes
        for name, tensor in case.inputs.items():
            facts |= facts_of(name, tuple(tensor.shape), tensor.dtype)
        facts |= facts_of("output", case._plan.geometry.output_shape, settings["to"])
        if view is not None:
            facts |= dict(zip(_VIEW, (view.strides, view.offset), strict=True))
        path = self._path.replace("{", "{{").replace("}", "}}")
        return [path, *fill(self._template, [*case.inputs, "output", "indices"], facts)]

    def _run(self, *, op: str, destination: Target | None = None, **arguments: Any) -> Any:
        inputs = {name: a for name, a in arguments.items() if isinstance(a, np.ndarray)}
        settings = {name: a for name, a in arguments.items() if name not in inputs}
        definition = definition_of(op)
        has_axis = uses_axis(definition.trace(list(definition.inputs), {}))
        axis = {"axis": settings.get("axis", definition.axis)} if has_axis else {}
        case = Case(op, inputs, to=settings.get("to"), **axis)
        dtype, shape = case._plan.problem.store.format.dtype, case._plan.shape
        command = self._command(case, settings | axis | {"op": op, "to": dtype}, destination)
        with tempfile.TemporaryDirectory(prefix="numtoolkit-") as folder:
            output = Path(folder, "output.bin")
            for name, tensor in inputs.items():
                Path(folder, f"{name}.bin").write_bytes(tensor.tobytes())
            if destination is not None:
                output.write_bytes(destination.buffer.tobytes())
            _execute([argument.format(folder=folder) for argument in command], self._timeout)
            if destination is not None:
                destination.buffer[...] = _read(output, destination.buffer.shape, dtype)
                return None
            values = _read(output, shape, dtype)
            if self._gives_indices:
                return values, _read(Path(folder, "indices.bin"), shape, np.int32, np.int64)
            return values


def _execute(command: list[str], timeout: float) -> None:
    with tempfile.TemporaryFile() as log:
        # In a session of its own, so that a time-out also ends what a wrapper script started.
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if process.returncode is None:
                _kill(process)
        if status == 0:
            return
        log.seek(max(log.seek(0, os.SEEK_END) - _TAIL, 0))
        said = log.read().decode(errors="replace").strip()
    if status is None:
        outcome = f"timed out after {timeout:g} s"
    elif status < 0:
        outcome = f"crashed ({signal.strsignal(-status)})"
    else:
        outcome = f"exited with status {status}"
    raise InputError(f"{Path(command[0]).name} {outcome}{f': {said}' if said else '.'}")


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


def _read(path: Path, shape: tuple[int, ...], *dtypes: Any) -> np.ndarray:
    """In the first of `dtypes` that fits the file's size."""
    if not path.is_file():
        raise InputError(f"The program wrote no file at {{{path.stem}}}. Check its arguments.")
    size, count = path.stat().st_size, math.prod(shape)
    for dtype in map(np.dtype, dtypes):
        if size == count * dtype.itemsize:
            return np.frombuffer(path.read_bytes(), dtype).reshape(shape).copy()
    first = np.dtype(dtypes[0])
    raise InputError(
        f"The program wrote {size} bytes to {{{path.stem}}}, but {first} of shape {shape} takes "
        f"{count * first.itemsize}. Check the type that it writes, or give the case `to=`."
    )
