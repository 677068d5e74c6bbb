"""The case that an MIOpenDriver `reduce` or `softmax` line runs, with the inputs that it draws."""

import math
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from numtoolkit._errors import InputError, unknown
from numtoolkit._files.buffers import contents, naming
from numtoolkit._files.layout import Layout, read_raw
from numtoolkit._files.loading import load
from numtoolkit._floats.arrays import Array, Shape
from numtoolkit._floats.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format
from numtoolkit._floats.rounding import encode, round_to

MAX_GENERATED = 2**30
_SEED, _MULTIPLIER, _INCREMENT, _MODULUS = 12345678, 1103515245, 12345, 2**31
_BLOCK = 1 << 16
_MAX_RANK = 6
REDUCTIONS = dict(enumerate(("sum", "prod", "min", "max", "absmax", "mean", "norm1", "norm2")))
_SELECTIONS = ("min", "max", "absmax")
Meaning = TypeVar("Meaning")

# Each flag's short name, long name and default.
_COMMON = "V:verify:1 t:time:0 w:wall:0 A:alpha:1 B:beta:0"
_FLAGS = {
    "reduce": f"{_COMMON} D:DimLengths:100,60,16,240 R:DimsToReduce:0,2 O:ReduceOp:0 C:CompType:1 "
    "N:NanPropagation:0 I:IndicesUsed:0 F:forw:1 i:iter:1 o:dump_output:0 d:in_data:",
    "softmax": f"{_COMMON} n:batchsize:100 c:in_channels:3 H:in_h:32 W:in_w:32 a:algorithm:1 "
    "m:mode:1 F:forw:0 i:iter:10 L:layout:NCHW",
}
_COMMANDS = {
    "reduce": ("reduce", FLOAT32),
    "reducefp": ("reduce", FLOAT32),  # as MIOpen's log names it
    "reducefp16": ("reduce", FLOAT16),
    "reducefp64": ("reduce", FLOAT64),
    "softmax": ("softmax", FLOAT32),
    "softmaxfp16": ("softmax", FLOAT16),
    "softmaxbfp16": ("softmax", BFLOAT16),
}


class DriverLine:
    """A command's family, format and seed, and every flag by its long name."""

    def __init__(self, command: str) -> None:
        name, *words = _words(command)
        if name.lower() not in _COMMANDS:
            raise unknown("MIOpenDriver command", name, _COMMANDS)
        self.family, self.format = _COMMANDS[name.lower()]
        table = [flag.split(":") for flag in _FLAGS[self.family].split()]
        self.flags = {long: default for _, long, default in table}
        spellings = {f"-{short}": long for short, long, _ in table}
        spellings |= {f"--{long}": long for long in self.flags}
        while words:
            flag, equals, value = words.pop(0).partition("=")
            if flag not in spellings:
                raise unknown(f"flag of MIOpenDriver {name}:", flag, spellings)
            if not equals and (not words or words[0] in spellings):
                raise InputError(f"The flag {flag} has no value. Copy the whole line.")
            self.flags[spellings[flag]] = value if equals else words.pop(0)
        seed = re.search(r"MIOPEN_DEBUG_DRIVER_PRNG_SEED=(\d{1,20})", command)
        self.seed = int(seed[1]) if seed else _SEED

    def integers(self, flag: str, *, least: int) -> Shape:
        parts = self.flags[flag].split(",")
        if not all(re.fullmatch(r"\d{1,18}", part) and int(part) >= least for part in parts):
            raise InputError(
                f"--{flag} is {self.flags[flag]!r}. Give whole numbers from {least} up, with "
                "commas and no spaces between them."
            )
        return tuple(map(int, parts))

    def choice(self, flag: str, meanings: Mapping[Any, Meaning]) -> Meaning:
        by_text = {str(code): meaning for code, meaning in meanings.items()}
        if self.flags[flag] not in by_text:
            options = ", ".join(f"{code} ({meaning})" for code, meaning in meanings.items())
            raise InputError(f"--{flag} is {self.flags[flag]!r}. Choose from: {options}.")
        return by_text[self.flags[flag]]

    def real(self, flag: str) -> float:
        with suppress(ValueError):
            if abs(value := float(self.flags[flag])) <= FLOAT32.largest:
                return value
        raise InputError(f"--{flag} is {self.flags[flag]!r}. Give a finite number, such as 0.5.")


def _words(command: object) -> list[str]:
    """Return the words after the driver's name, up to any pipe or redirection."""
    example = "Give a line such as 'MIOpenDriver reduce -D 64,3,280,81 -R 0 -O 3'."
    if not isinstance(command, str):
        raise InputError(f"The command is a {type(command).__name__}, not text. {example}")
    tail = re.split(r"(?i)MIOpenDriver(?:\.exe)?[\"']?\s", re.sub(r"\\\r?\n", " ", command))
    if len(tail) > 2:
        raise InputError(f"There are {len(tail) - 1} MIOpenDriver lines. Give one at a time.")
    try:
        words = shlex.split(re.split(r"\s\d?>|[|;&#`]", tail[-1])[0])
    except ValueError as error:
        raise InputError(f"Cannot split {command!r}: {error}. {example}") from None
    if not words:
        raise InputError(f"There is no command in {command!r}. {example}")
    return words


def case_arguments(command: str, dumps: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """Return the arguments of `Case`. `dumps` is the folder where a run with `-o 1` wrote."""
    line = DriverLine(command)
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
    op = line.choice("ReduceOp", REDUCTIONS)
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


def _reduce_input(line: DriverLine, dumps: Path | None, shape: Shape) -> np.ndarray:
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
        flat = read_raw(contents(file), line.format, Layout())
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
        arguments["remarks"] = ["(the forward pass)"] if direction == "both" else []
    _add_blending(arguments, line, shape, old=0.0 if direction == "backward" else y)
    return arguments


def _centred(uniform: np.ndarray, limit: float, fmt: Format) -> np.ndarray:
    """Return values within `limit` of 0: scaled in float32, and then shifted in `fmt`."""
    limit = float(_held(limit, fmt))
    return _held(_held(uniform * np.float32(2 * limit), fmt).astype(np.float64) - limit, fmt)


def _add_blending(arguments: dict[str, Any], line: DriverLine, shape: Shape, old: Array) -> None:
    """Add alpha, beta and what the output held before. The driver passes each through float32."""
    alpha, beta = (float(_held(line.real(flag), FLOAT32)) for flag in ("alpha", "beta"))
    if alpha != 1:
        arguments["alpha"] = alpha
    if beta != 0:
        arguments["beta"] = beta
        arguments["inputs"]["prior"] = np.full(shape, _held(_held(old, FLOAT32), line.format))


def _uniform(line: DriverLine, shape: Shape, fmt: Format) -> np.ndarray:
    """Return the first values in [0, 1] of the driver's linear congruential generator.

    Types narrower than float32 are rounded through it, as the driver's are.
    """
    if line.seed == 0:
        raise InputError("The seed 0 makes the driver's inputs random. Rerun it with another.")
    if (count := math.prod(shape)) > MAX_GENERATED:
        raise InputError(
            f"The line draws {count} values; the limit is {MAX_GENERATED}. Use smaller lengths."
        )
    # k steps are one affine map: s -> a^k s + c (1 + a + ... + a^(k-1)). Wrapping at 2^32 does no
    # harm, as the modulus divides that.
    powers = np.cumprod(np.full(_BLOCK, _MULTIPLIER), dtype=np.uint32)
    shifts = (np.cumsum(powers, dtype=np.uint32) - powers + 1) * _INCREMENT
    values = np.empty(count, fmt.dtype)
    state = line.seed % _MODULUS
    for start in range(0, count, _BLOCK):
        states = (powers * state + shifts)[: count - start] % _MODULUS
        state = int(states[-1])
        uniform = round_to(states / _MODULUS, FLOAT32 if FLOAT32.holds(fmt) else fmt)
        values[start : start + _BLOCK] = _held(uniform, fmt)
    return values.reshape(shape)


def _held(values: float | np.ndarray, fmt: Format) -> np.ndarray:
    return encode(round_to(np.asarray(values, np.float64), fmt), fmt)
