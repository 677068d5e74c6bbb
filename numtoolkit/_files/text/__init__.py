"""Numbers as text: printouts, source code and tables. Nothing is ever evaluated.

Every number is used, or is passed over by a rule that docs/files.md states, or the text is refused.
"""

import json
import re
from collections import Counter
from functools import partial
from itertools import islice, pairwise

from numtoolkit._errors import InputError
from numtoolkit._files.buffers import Tensors
from numtoolkit._files.text.arrays import INDEXED_ROWS, Bracketed, find_arrays
from numtoolkit._files.text.cleaning import CONTROLS, PLAIN, cleaned
from numtoolkit._files.text.numbers import NUMBER, Declared
from numtoolkit._files.text.tables import find_tables
from numtoolkit._floats.formats import Format

MAX_TEXT_BYTES = 64 << 20
MAX_ROWS = 4_200_000  # lines and brackets, each of which costs far more memory than a value

_LONGEST_PATH = 1024
_FILE_NAME = re.compile(r"\D\.[A-Za-z]\w*$|\.[A-Za-z]{2}\w*$|^[^=]*[/\\][^()]*$")
_OPENS_ARRAY = re.compile(r"\(\s*\[|[\[{].*[,.\s].*[\]}]")
_ONE_LINE = re.compile(
    rf"[\[{{(].*[\]}});,]|[\[{{(]\s*(?:{NUMBER})[\s,]|[\]:=]\s*(?:{NUMBER})$"
    rf"|(?:^|[\s,])(?:{NUMBER})(?:[\s,;]+(?:{NUMBER}))+[,;]?$|^(?!\d+$)(?:{NUMBER})$"
)
_SEPARATOR = r'[ \t,;"]'
_BARE_ROW = re.compile(rf'^[ \t"]*+(?:(?:{NUMBER})(?:{_SEPARATOR}++|$))++$', re.MULTILINE)
_STRAY_NUMBERS = re.compile(  # two at the end of a line, or one beside an array, which shows as <>
    rf"(?:\.\d++(?:[eE][-+]?\d+)?{_SEPARATOR}|<>){_SEPARATOR}*+(?:{NUMBER}){_SEPARATOR}*+$"
    rf"|^[ \t]*+(?:{NUMBER}){_SEPARATOR}*+<>",
    re.MULTILINE,
)


def is_printout(string: str) -> bool:
    """Whether a string that names no file is meant as numbers, and is not a mistyped path."""
    line = string.strip()
    if len(line) > _LONGEST_PATH or "\n" in line or "\r" in line:
        return True
    if _FILE_NAME.search(line) and not _OPENS_ARRAY.search(line):
        return False
    return string.endswith("\n") or bool(_ONE_LINE.search(line.translate(PLAIN)))


def recognises(data: memoryview) -> bool:
    head = decoded(data[:4096])
    has_mark = bytes(data[:2]) in (b"\xff\xfe", b"\xfe\xff") or 0 not in data[:4]
    is_mostly_ascii = sum(map(str.isascii, head.translate(PLAIN))) > 0.9 * len(head)
    return has_mark and is_mostly_ascii and not any(control in head for control in CONTROLS)


def decoded(data: memoryview) -> str:
    _check_size(len(data), MAX_TEXT_BYTES, "bytes")
    return str(data, json.detect_encoding(bytes(data[:4])), "replace")


def read(text: str, *, fmt: Format | None, shape: tuple[int, ...] | None) -> Tensors:
    """Several tensors are named by their labels, or else by position."""
    _check_size(len(text), MAX_TEXT_BYTES, "characters")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    rows = sum(text.count(opener) for opener in "\n[{(" if opener in text)
    _check_size(rows, MAX_ROWS, "lines and brackets")
    text = cleaned(text)
    bracketed = find_arrays(text)
    arrays = [array for array in bracketed if not array.is_remark]
    found = find_tables(text, fmt, shape) if not arrays or _are_titles(arrays, text) else []
    found = found or [(array.name, partial(array.read, fmt)) for array in arrays or bracketed]
    if not found:
        raise InputError(
            f"No array or row of numbers was found in {text.strip()[:60]!r}. Give the numbers "
            "themselves, in brackets or in rows; code is never run."
        )
    counts = Counter(name for name, _ in found)
    return {
        name if counts[name] == 1 and (name or len(found) == 1) else str(position): fetch
        for position, (name, fetch) in enumerate(found)
    }


def _are_titles(arrays: list[Bracketed], text: str) -> bool:
    """Whether the brackets belong to a heading, as in "range [-1.0, 1.0]", above bare rows."""
    edges = [0, *(edge for array in arrays for edge in (array.start, array.end)), len(text)]
    pieces = [text[start:end] for start, end in pairwise(edges)]
    pieces[1::2] = ["<>" + "\n<>" * array.count("\n") for array in pieces[1::2]]
    outside, below = "".join(pieces), pieces[-1]
    is_short = all(a.end - a.start < 40 and a.declared == Declared() for a in arrays)
    if is_short and len([*islice(_BARE_ROW.finditer(below), 2)]) == 2:
        return True
    # Whole numbers above an array are its size, or the like.
    rows = (
        row
        for row in _BARE_ROW.finditer(outside)
        if row.start() >= len(outside) - len(below) or not re.fullmatch(r"[\d\s]+", row[0])
    )
    row = next(rows, None) or _STRAY_NUMBERS.search(outside) or INDEXED_ROWS.search(outside)
    if row is None:
        return False
    above = outside.count("\n", 0, row.start())
    line = text.split("\n", above + 1)[above].strip()
    raise InputError(
        f"line {above + 1}: It has both an array in brackets and the bare row {line[:60]!r}. "
        "Delete the one that is not the tensor."
    )


def _check_size(size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise InputError(f"It has {size:,} {unit}; the limit is {limit:,}. Save a binary file.")
