"""Numbers as text: printouts, source code and tables. Nothing is ever evaluated."""

import json
import re
from collections import Counter
from functools import partial

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files.buffers import Tensors
from numtoolkit._files.text.literals import Literal, find_literals
from numtoolkit._files.text.numbers import NUMBER, Printout, to_array
from numtoolkit._files.text.tables import find_tables
from numtoolkit._floats.formats import Format

MAX_TEXT_BYTES = 64 << 20
MAX_ROWS = 4_200_000  # lines and brackets, each of which costs far more memory than a value

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_PLAIN = str.maketrans({"−": "-", "–": "-", "\xa0": " ", "\u202f": " ", "\u2009": " "})
_PLAIN |= str.maketrans({"…": "...", "∞": "inf", "\ufeff": "", "\u200b": "", "\x1a": ""})
_NOISE = re.compile(
    r"""
    \x1b\[[\d;]*m                               # a terminal's colours
    | /\*(?:[^*/]|\*(?!/)|/(?!\*))*+\*/ | (?<!:)//.*
    | ^[ \t]*\#(?!N/A|[A-Z/0]+[!?]).*           # a comment, but not a spreadsheet's #DIV/0!
    | (?<=[ \t,])\#[ \t].*
    | ^[ \t]*```\w* | ^E(?=[ ]{3}) | ^>+(?=[ ])  # a code fence, pytest's margin, a quotation
    """,
    re.VERBOSE | re.MULTILINE,
)
_RANK = re.compile(r"^\[(?:rank|default)\d+\]:", re.MULTILINE)  # as torchrun starts each line
_LONGEST_PATH = 1024
_FILE_NAME = re.compile(r"\D\.[A-Za-z]\w*$|\.[A-Za-z]{2}\w*$|^[^=]*[/\\][^()]*$")
_OPENS_ARRAY = re.compile(r"\(\s*\[|[\[{].*[,.\s].*[\]}]")
_ONE_LINE = re.compile(
    rf"[\[{{(].*[\]}});,]|[\[{{(]\s*(?:{NUMBER})[\s,]|[\]:=]\s*(?:{NUMBER})$"
    rf"|(?:^|[\s,])(?:{NUMBER})(?:[\s,;]+(?:{NUMBER}))+[,;]?$|^(?!\d+$)(?:{NUMBER})$"
)


def is_printout(string: str) -> bool:
    """Whether a string that names no file is meant as numbers, and is not a mistyped path."""
    line = string.strip()
    if len(line) > _LONGEST_PATH or "\n" in line or "\r" in line:
        return True
    if _FILE_NAME.search(line) and not _OPENS_ARRAY.search(line):
        return False
    return string.endswith("\n") or bool(_ONE_LINE.search(line.translate(_PLAIN)))


def recognises(data: memoryview) -> bool:
    head = decoded(data[:4096])
    has_mark = bytes(data[:2]) in (b"\xff\xfe", b"\xfe\xff") or 0 not in data[:4]
    return has_mark and not _CONTROL.search(head) and sum(map(str.isascii, head)) > 0.9 * len(head)


def decoded(data: memoryview) -> str:
    _check_size(len(data))
    return str(data, json.detect_encoding(bytes(data[:4])), "replace")


def read(text: str, *, fmt: Format | None, shape: tuple[int, ...] | None) -> Tensors:
    """Several tensors are named by their labels, or else by position."""
    _check_size(len(text))
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if (rows := sum(map(text.count, "\n[{("))) > MAX_ROWS:
        raise InputError(
            f"The text has {rows} lines and brackets; the limit is {MAX_ROWS}. Save the tensor in "
            "a binary format."
        )
    if len(set(_RANK.findall(text))) == 1:  # the lines of several ranks could be interleaved
        text = _RANK.sub("", text)
    text = _NOISE.sub(lambda noise: "\n" * noise[0].count("\n"), text.translate(_PLAIN))
    if _CONTROL.search(text):
        raise InputError(
            "It holds binary data, not text. If these are raw elements, give the file the "
            "suffix .bin and say their dtype."
        )
    literals = find_literals(text)
    arrays = [literal for literal in literals if not literal.is_remark]
    tables = find_tables(text, fmt, shape) if not arrays or _are_titles(arrays, text) else []
    found: list[Literal | Printout] = [*tables] or [*(arrays or literals)]
    if not found:
        raise InputError(
            f"No array or row of numbers was found in {text.strip()[:60]!r}. Give the numbers "
            "themselves, in brackets or in rows; code is never run."
        )
    counts = Counter(item.name for item in found)
    return {
        item.name if counts[item.name] == 1 and (item.name or len(found) == 1) else str(index): (
            partial(_array, item, fmt)
        )
        for index, item in enumerate(found)
    }


def _array(item: Literal | Printout, fmt: Format | None) -> np.ndarray:
    return to_array(item.parse() if isinstance(item, Literal) else item, fmt)


def _are_titles(arrays: list[Literal], text: str) -> bool:
    """Whether the brackets belong to a heading, as in "range [-1.0, 1.0]", above bare rows."""
    edges = [0, *(edge for array in arrays for edge in (array.start, array.end)), len(text)]
    outside = "[]".join(text[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True))
    row = re.compile(rf'^[ \t"]*+(?:(?:{NUMBER})(?:[ \t,;"]++|$))++$', re.MULTILINE)
    first = row.search(outside)
    if first is None:
        return False
    below = text[arrays[-1].end :]
    is_short = all(array.end - array.start < 40 and not array.is_declared for array in arrays)
    if is_short and len(row.findall(below)) >= 2:
        return True
    if not row.search(below) and re.fullmatch(r"[\d\s]+", "".join(row.findall(outside))):
        return False  # whole numbers above an array, such as its size
    raise InputError(
        f"It has both an array in brackets and the bare row {first[0].strip()[:60]!r}. Delete the "
        "one that is not the tensor."
    )


def _check_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise InputError(
            f"The text is {size} bytes long; the limit is {MAX_TEXT_BYTES >> 20} MiB. Save the "
            "tensor in a binary format."
        )
