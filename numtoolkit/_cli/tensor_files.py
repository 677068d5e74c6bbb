"""A tensor on the command line: a file, and what `nt.load` should be told about it."""

import os
import re
from typing import Any

import numpy as np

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
