"""Reading an MIOpenDriver command line."""

import math
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from numtoolkit._errors import InputError, unknown
from numtoolkit._floats.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format
from numtoolkit._vendors.generators import MIOPEN_SEED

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


@dataclass(frozen=True)
class DriverLine:
    family: str  # "reduce" or "softmax"
    format: Format
    flags: Mapping[str, str]  # every flag, by its long name
    seed: int

    @classmethod
    def parse(cls, command: str) -> "DriverLine":
        """Anything before the driver's name and after a pipe or redirection is passed over."""
        name, *words = _words(command)
        if name.lower() not in _COMMANDS:
            raise unknown("MIOpenDriver command", name, _COMMANDS)
        family, fmt = _COMMANDS[name.lower()]
        table = [flag.split(":") for flag in _FLAGS[family].split()]
        flags = {long: default for _, long, default in table}
        spellings = {f"-{short}": long for short, long, _ in table}
        spellings |= {f"--{long}": long for long in flags}
        while words:
            flag, equals, value = words.pop(0).partition("=")
            if flag not in spellings:
                raise unknown(f"flag of MIOpenDriver {name}:", flag, spellings)
            if not equals and (not words or words[0] in spellings):
                raise InputError(f"The flag {flag} has no value. Copy the whole line.")
            flags[spellings[flag]] = value if equals else words.pop(0)
        seed = re.search(r"MIOPEN_DEBUG_DRIVER_PRNG_SEED=(\d{1,20})", command)
        return cls(family, fmt, flags, int(seed[1]) if seed else MIOPEN_SEED)

    def integers(self, flag: str, *, least: int) -> tuple[int, ...]:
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
        try:
            value = float(self.flags[flag])
        except ValueError:
            value = math.nan
        if not abs(value) <= FLOAT32.largest:
            raise InputError(
                f"--{flag} is {self.flags[flag]!r}. Give a finite number, such as 0.5."
            )
        return value


def _words(command: object) -> list[str]:
    """The driver's arguments, starting with the command's name."""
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
