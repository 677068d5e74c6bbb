"""Rows that say where they belong: by an index, or under a heading for a page or some columns.

GPU threads print in any order, so the places decide, and they must cover the tensor.
"""

import math
import re
from decimal import Decimal

import numpy as np

from numtoolkit._files.buffers import MAX_RANK
from numtoolkit._files.text.cells import COLUMNS, Line, with_decimal_points

# One matrix of a larger array: `[:, :, 2] =`, `y(:,:,2) =` or `(2,.,.) =`.
PAGE = re.compile(
    r"\s*(?P<name>\w*)[\[(](?P<page>:, ?:(?:, ?\d{1,9})+|(?:\d{1,9},)+\.,\.)[\])] =\s*"
)
SCALE = re.compile(r"\s*(1(?:\.0*)?e[-+]\d{1,3}|10*|0\.0*1)\s+\*\s*")  # of all the values below it
_GROUP = r"[\[(][\d\s,]*\d[\d\s,]*[\])]"
_SUBSCRIPT = re.compile(rf"(?:{_GROUP})+(?!.*{_GROUP})")

Shape = tuple[int, ...]


def has_subscript(line: Line) -> bool:
    return _SUBSCRIPT.search(line.label) is not None


def by_index(rows: list[Line], tokens: list[str]) -> tuple[list[str], Shape]:
    """The values in the order of their labels' numbers, and the shape that these fill, or ().

    The index is the subscript. Where that is not enough, other numbers that vary come before it:
    a program's, a block's or a thread's. Unless they count in ones, they are only names.
    """
    label = rows[0].label
    if any(not row.label for row in rows) or not (places := [*re.finditer("[0-9]{1,18}", label)]):
        return tokens, ()
    numbers = np.concatenate([row.label_numbers for row in rows])
    varies = (numbers != numbers[0]).any(axis=0)
    subscript = _SUBSCRIPT.search(label)
    is_subscript = np.array([_within(place, subscript) for place in places])
    is_named = np.array([bool(re.search(r"[:=]\s*-?$", label[: p.start()])) for p in places])
    if not varies.any():
        is_element = len(tokens) == 1 and numbers[0, is_subscript].any()
        if re.match(r"\s*\d+:\d", rows[0].text):
            raise rows[0].refusal(
                f"{rows[0].text.split()[0][:40]!r} is ambiguous: a time, or "
                "a label and a value. Delete the time, or put a space after the label."
            )
        if is_element or numbers[0, is_named].any():
            raise rows[0].refusal(
                f"{rows[0].text.strip()[:60]!r} is not a whole tensor. "
                "Print every element once, or delete all but the values."
            )
        return tokens, ()
    if (varies & is_subscript).any():
        if not _are_distinct(numbers[:, is_subscript]):
            is_subscript |= varies
        return _in_order(numbers[:, is_subscript], tokens, rows[0])
    index = numbers[:, varies]
    if subscript or is_named[varies].any():
        return _in_order(index, tokens, rows[0])
    counts = [(np.diff(np.unique(column)) == 1).any() for column in index.T]
    if not any(counts) and _are_distinct(index):
        return tokens, ()
    if all(counts) and (index == index[:, :1]).all():
        index = index[:, :1]
    return _in_order(index - index.min(axis=0), tokens, rows[0])


def _within(inner: re.Match[str], outer: re.Match[str] | None) -> bool:
    return outer is not None and outer.start() <= inner.start() < outer.end()


def _are_distinct(index: np.ndarray) -> bool:
    ordered = index[np.lexsort(index.T)]
    return bool((ordered[1:] != ordered[:-1]).any(axis=1).all())


def _in_order(index: np.ndarray, tokens: list[str], line: Line) -> tuple[list[str], Shape]:
    """Each row of `index` places as many tokens. A place may be printed twice, with one value."""
    first = min(1, int(index.min()))  # Fortran, Julia and MATLAB count from 1
    shape = tuple(int(largest) + 1 - first for largest in index.max(axis=0))
    if math.prod(shape) <= len(index) and len(shape) < MAX_RANK:
        places = np.ravel_multi_index(tuple((index - first).T), shape)
        if np.array_equal(places, np.arange(math.prod(shape))):
            return tokens, shape
        rows = np.array(tokens, object).reshape(len(index), -1)
        placed = np.full((math.prod(shape), rows.shape[1]), "", object)
        placed[places] = rows
        if (placed != "").all() and (placed[places] == rows).all():
            return placed.ravel().tolist(), shape
    raise line.refusal(
        f"The indices span the shape {shape}, but the {len(index)} given leave gaps "
        "or disagree. Print every element once."
    )


def is_signpost(line: Line) -> bool:
    return any(pattern.fullmatch(line.text) for pattern in (PAGE, COLUMNS, SCALE))


def by_signposts(lines: list[Line]) -> tuple[list[str], Shape, int | None]:
    """The values of rows under pages, columns and scales, their shape, and the decimals kept."""
    tokens: list[str] = []
    places: list[np.ndarray] = []
    kept: list[int] = []
    page, columns, power, row = [":", ":"], range(0), 0, 1
    for line in lines:
        if heading := PAGE.fullmatch(line.text):
            page, columns, power, row = re.findall(r"\d+|[:.]", heading["page"]), range(0), 0, 1
        elif heading := COLUMNS.fullmatch(line.text):
            columns, row = range(int(heading[1]), int(heading[2] or heading[1]) + 1), 1
        elif heading := SCALE.fullmatch(line.text):
            power = Decimal(heading[1]).adjusted()
        elif line.label or "" in line.values or line.width != len(columns or range(line.width)):
            raise line.refusal(
                f"The row {line.text.strip()[:60]!r} does not suit the heading "
                "above it. Copy all of the printout, unchanged."
            )
        else:
            within = np.indices((line.height, line.width)).reshape(2, -1)
            free = iter(within + np.array([[row], [columns.start or 1]]))
            parts = [int(part) if part.isdecimal() else next(free) for part in page]
            places.append(np.stack(np.broadcast_arrays(*parts), axis=1))
            values = with_decimal_points(line.values)
            if power:
                kept += {len(value.partition(".")[2]) - power for value in values if "." in value}
            tokens += [_scaled(value, power, line) for value in values] if power else values
            row += line.height
    headings = {line.text.strip() for line in lines if COLUMNS.fullmatch(line.text)}
    if len(headings) == 1 or not lines[-1].values or len({part.shape[1] for part in places}) > 1:
        raise lines[-1].refusal("The printout is cut short. Copy all of it.")
    return *_in_order(np.concatenate(places), tokens, lines[0]), min(kept, default=None)


def _scaled(value: str, power: int, line: Line) -> str:
    if re.fullmatch(r"[-+]?\d+\.?\d*", value):
        return f"{value}e{power}"
    if re.fullmatch(r"(?i)[-+]?(?:nan|inf)", value):
        return value
    raise line.refusal(f"{value[:40]!r} cannot stand under a scale. Remove one.")
