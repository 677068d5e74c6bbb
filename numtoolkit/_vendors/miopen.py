"""The case that an MIOpenDriver `reduce` or `softmax` line runs."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files import raw
from numtoolkit._files.buffers import contents, naming
from numtoolkit._files.layout import Layout
from numtoolkit._files.loading import load
from numtoolkit._floats.formats import FLOAT16, FLOAT32, FLOAT64, Format
from numtoolkit._floats.rounding import encode, round_to
from numtoolkit._vendors.generators import miopen_uniform
from numtoolkit._vendors.miopen_flags import DriverLine

MAX_GENERATED = 2**30

_MAX_RANK = 6
_REDUCTIONS = dict(enumerate(("sum", "prod", "min", "max", "absmax", "mean", "norm1", "norm2")))
_SELECTIONS = ("min", "max", "absmax")


def case_arguments(command: str, dumps: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """The keyword arguments of `Case`. `dumps` is the folder where a run with `-o 1` wrote."""
    line = DriverLine.parse(command)
    if line.family == "reduce":
        arguments = _reduce(line, None if dumps is None else Path(dumps))
    elif dumps is None:
        arguments = _softmax(line)
    else:
        raise InputError("MIOpenDriver's softmax writes no dump files. Leave `dumps` out.")
    note = " ".join([*command.split(), *arguments.pop("remarks", [])])
    return {**arguments, "tolerance": "miopen_driver", "note": note}


def _reduce(line: DriverLine, dumps: Path | None) -> dict[str, Any]:
    shape = line.integers("DimLengths", least=1)
    axes = tuple(sorted(line.integers("DimsToReduce", least=0)))
    if len(shape) > _MAX_RANK:
        raise InputError(f"--DimLengths {shape} has too many lengths. MIOpen takes {_MAX_RANK}.")
    if axes[-1] >= len(shape) or len(set(axes)) < len(axes):
        raise InputError(
            f"--DimsToReduce {axes} does not suit --DimLengths {shape}. Name each axis once, from "
            f"0 to {len(shape) - 1}."
        )
    op = line.choice("ReduceOp", _REDUCTIONS)
    nan = line.choice("NanPropagation", {0: "skip", 1: "propagate"})
    working = line.choice("CompType", {0: FLOAT16, 1: FLOAT32, 6: FLOAT64})
    has_indices = line.choice("IndicesUsed", {0: False, 1: True}) and op in _SELECTIONS
    reduced = tuple(1 if axis in axes else length for axis, length in enumerate(shape))

    x = _reduce_input(line, dumps, shape)
    arguments: dict[str, Any] = {"op": op, "inputs": {"x": x}, "axis": axes}
    if op in _SELECTIONS:
        arguments["nan"] = nan
    if working is not FLOAT32 and line.format is not FLOAT64:
        arguments["accumulate"] = working.name
    if not has_indices:
        _add_blending(arguments, line, reduced, old=0.2)
    if dumps is None:
        return arguments

    arguments["actual"] = load(dumps / "dump_out.bin", dtype=line.format, shape=reduced)
    if (host := dumps / "dump_outhost.bin").exists():
        host_format = FLOAT32 if line.format is FLOAT16 else line.format
        arguments["expected"] = load(host, dtype=host_format, shape=reduced)
    if has_indices:
        arguments["indices"] = load(dumps / "dump_out_indices.bin", dtype="int32", shape=reduced)
        # The driver wants the first of equal numbers but the last of several NaN.
        arguments["ties"] = "any" if nan == "propagate" and np.isnan(x.max()) else "first"
    return arguments


def _reduce_input(line: DriverLine, dumps: Path | None, shape: tuple[int, ...]) -> np.ndarray:
    if dumps is not None:
        if not (dumps / "dump_in.bin").is_file():
            raise InputError(
                f"There is no dump_in.bin in {dumps}. Run the driver with -V 1 -o 1, and give the "
                "folder that it ran in."
            )
        return load(dumps / "dump_in.bin", dtype=line.format, shape=shape)
    if not (file := line.flags["in_data"]):
        return _uniform(line, shape, line.format)
    with naming(file):
        flat = raw.read(contents(file), line.format, Layout())[""]()
        return Layout(shape).apply(flat[: math.prod(shape)].copy())  # the driver ignores any more


def _softmax(line: DriverLine) -> dict[str, Any]:
    lengths = ("batchsize", "in_channels", "in_h", "in_w")
    shape = tuple(line.integers(flag, least=1)[0] for flag in lengths)
    algorithm = line.choice("algorithm", {0: "fast", 1: "accurate", 2: "log"})
    mode = line.choice("mode", {0: "instance", 1: "channel"})
    direction = line.choice("forw", {0: "both", 1: "forward", 2: "backward"})
    op = "log_softmax" if algorithm == "log" else "softmax"
    arguments: dict[str, Any] = {"axis": (1, 2, 3) if mode == "instance" else 1}
    # The driver draws all of x, then dy, then y, each in the order of memory.
    order = line.choice("layout", {"NCHW": (0, 1, 2, 3), "NHWC": (0, 2, 3, 1)})
    needs_y = direction == "backward" or (direction == "both" and line.real("beta") != 0)
    stored = (3 if needs_y else 1, *(shape[axis] for axis in order))
    draws = [draw.transpose(np.argsort(order)) for draw in _uniform(line, stored, FLOAT32)]
    y = _centred(draws[2], 0.6, line.format) if needs_y else 0.0
    if direction == "backward":
        centred = _centred(draws[1], 0.5, line.format).astype(np.float64)
        dy = _held(centred * float(_held(0.001, line.format)), line.format)
        arguments |= {"op": f"{op}_grad", "inputs": {"dy": dy, "y": y}}
        arguments["remarks"] = ["(y is drawn as newer drivers do; those of 2024 leave it zero)"]
    else:
        arguments |= {"op": op, "inputs": {"x": _held(draws[0], line.format)}}
        arguments["remarks"] = ["(the forward pass)"] * (direction == "both")
    _add_blending(arguments, line, shape, old=0.0 if direction == "backward" else y)
    return arguments


def _centred(uniform: np.ndarray, limit: float, fmt: Format) -> np.ndarray:
    """Between -`limit` and `limit`: scaled in float32, and then shifted in the tensor's type."""
    limit = float(_held(limit, fmt))
    return _held(_held(uniform * np.float32(2 * limit), fmt).astype(np.float64) - limit, fmt)


def _add_blending(
    arguments: dict[str, Any], line: DriverLine, shape: tuple[int, ...], old: float | np.ndarray
) -> None:
    """Add alpha, beta and what the output held before. The driver passes each through float32."""
    alpha, beta = (float(_held(line.real(flag), FLOAT32)) for flag in ("alpha", "beta"))
    if alpha != 1:
        arguments["alpha"] = alpha
    if beta != 0:
        arguments["beta"] = beta
        arguments["inputs"]["prior"] = np.full(shape, _held(_held(old, FLOAT32), line.format))


def _uniform(line: DriverLine, shape: tuple[int, ...], fmt: Format) -> np.ndarray:
    if line.seed == 0:
        raise InputError("The seed 0 makes the driver's inputs random. Rerun it with another.")
    if (count := math.prod(shape)) > MAX_GENERATED:
        raise InputError(
            f"The line draws {count} values; the limit is {MAX_GENERATED}. Use smaller lengths."
        )
    return miopen_uniform(count, fmt, seed=line.seed).reshape(shape)


def _held(values: float | np.ndarray, fmt: Format) -> np.ndarray:
    return encode(round_to(np.asarray(values, np.float64), fmt), fmt)
