"""Bare rows of numbers: CSV, TSV, columns of a log, one value a line, indexed lines.

Titles are told from damaged rows with care, since skipping one of those would lose values.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import partial
from itertools import chain, dropwhile

import numpy as np

from numtoolkit._files.buffers import MAX_RANK
from numtoolkit._files.text import numbers
from numtoolkit._files.text.lines import COLUMNS, Line, form_of, is_like_value, is_value, read_lines
from numtoolkit._files.text.numbers import Declared, is_whole
from numtoolkit._floats.arrays import Shape
from numtoolkit._floats.formats import Format

_TYPE_ABOVE = re.compile(  # Julia and MATLAB
    r"(?i)(?<![\w.])(?P<lengths>\d++(?:[×x]\d++)++|\d++(?=-element))(?:-element)? "
    r"(?:[^{\n]{0,40}\{|(?=\w+ .*(?:matrix|vector|array)\s*$))(?P<dtype>\w+)"
)
_TYPE_BELOW = re.compile(r"(?i)\[ (?:CPU|CUDA|XPU|MPS)(?P<dtype>\w+)Type\{(?P<lengths>[\d,]*)\} \]")
# One matrix of a larger array: `[:, :, 2] =`, `y(:,:,2) =` or `(2,.,.) =`.
_PAGE = re.compile(r"\s*(\w*)[\[(](:, ?:(?:, ?\d{1,9})+|(?:\d{1,9},)+\.,\.)[\])] =\s*")
_SCALE = re.compile(r"\s*(1(?:\.0*)?[eE][-+]\d{1,3}|10*|0\.0*1)\s+\*\s*")  # of the values below
_GROUP = r"[\[(][\d\s,]*\d[\d\s,]*[\])]"
_SUBSCRIPT = re.compile(rf"(?:{_GROUP})+(?!.*{_GROUP})")
_SHAPE = re.compile(r"\W*\d+(?: ?[xX×] ?\d+)+\W*")
_INDEX_HEADINGS = ("", "i", "idx", "index", "row", "unnamed: 0")
_TWO_DECIMALS = re.compile(r"(?<![\w.])\d*\.\d+(?:[eE][-+]?\d+)?[\s,;|]+[-+]?\d*\.\d")
_ONLY_DIGITS = bytes(byte if byte in b"0123456789" else ord(" ") for byte in range(256))
_is_unix_time = re.compile(r"[12]\d{9}\.\d{3,9}").fullmatch


@dataclass
class _Table:
    name: str
    above: list[Line]  # titles, a header and rows of empty cells
    declared: Declared
    rows: list[Line] = field(default_factory=list)  # and the signposts among them
    empties: list[Line] = field(default_factory=list)  # after the first row

    def read(self, fmt: Format | None, shape: Shape | None) -> np.ndarray:
        if any(map(_is_signpost, self.rows)):
            tokens, found, decimals = _by_signposts(self.rows)
        else:
            (tokens, found), decimals = _arranged(self, shape), None
        stated = found if self.declared.shape is None else self.declared.shape
        if [n for n in found if n != 1] != [n for n in stated if n != 1] or len(stated) > MAX_RANK:
            misfit = f"The shape is given as {stated}, but the rows have the shape {found}"
            raise self.rows[0].refusal(f"{misfit}. Copy all of them.")
        declared = replace(self.declared, decimals=decimals)
        return numbers.to_array(tokens, declared, fmt).reshape(stated)


def find_tables(
    text: str, fmt: Format | None, shape: Shape | None
) -> list[tuple[str, Callable[[], np.ndarray]]]:
    """Return each table's name and reader. One with a single row or column is one-dimensional."""
    tables = _grouped(list(read_lines(text, fmt, shape)))
    tables = list(dropwhile(_is_setting, tables)) or tables
    if len(tables) == 1 and _SUBSCRIPT.search(tables[0].rows[0].label):
        tables[0].name = ""  # so it takes the file's
    return [(table.name, partial(table.read, fmt, shape)) for table in tables]


def _grouped(lines: list[Line]) -> list[_Table]:
    """Split at each label or title. Labels that differ only in digits name rows of one table."""
    tables: dict[object, _Table] = {}
    table: _Table | None = None  # the one that the last line was in
    above: list[Line] = []
    has_bare_rows = any(line.is_bare for line in lines)
    numbered = tuple({line.form for line in lines if "0" in line.form})
    for line, following in zip(lines, [*lines[1:], None], strict=False):
        is_title = has_bare_rows and not tables and _is_title(line, following)
        last_row = table.rows[-1] if table else None
        if line.is_empty:
            (table.empties if table else above).append(line)
        elif table and (statement := _TYPE_BELOW.search(line.text)):
            table.declared, table = numbers.stated(statement), None
        elif not _is_signpost(line) and (is_title or not line.values):
            if _is_damaged(line, last_row, numbered):
                raise line.not_a_number()
            above.append(line)
            table = None
        elif _lost_a_value(line, last_row) or _lost_a_value(line, following):
            raise line.not_a_number()
        else:
            key: object = line.number
            if _SUBSCRIPT.search(line.label):  # threads interleave the lines of several tensors
                key = re.sub(r"(?<![\w])(?<!operand )[0-9]+|(?<!operand) +", "", line.label)
                table = tables.get(key)
            if not (table and _continues(table, line)):
                table = tables[key] = _opened(line, above)
            table.rows.append(line)
            above = []
    return list(tables.values())


def _opened(line: Line, above: list[Line]) -> _Table:
    titles = [title for title in above if not title.is_empty]
    for title in titles if line.is_bare else ():
        cells = title.filled
        is_worded = re.search(r"[A-Za-z]{2}", title.label) and all(map(is_whole, title.values))
        is_named = is_worded or title.has_colon or _states_shape(title)
        if not is_named and len(cells) == line.width <= 2 * sum(map(is_like_value, cells)):
            raise title.not_a_number()
    statement = _TYPE_ABOVE.search(titles[-1].text) if titles else None
    names = [title.text for title in titles[-2 if statement else -1 :]]
    if line.label:
        names = re.findall(r"(?:^|\) )(\w+)(?:\[[^]]*\])*[ :=]*$", line.label)
    names = [name.strip(" \t:=,;") for name in (*names, _page_name(line))]
    name = next(filter(str.isidentifier, reversed(names)), "")
    return _Table(name, above, numbers.stated(statement) if statement else Declared())


def _page_name(line: Line) -> str:
    return page[1] if (page := _PAGE.fullmatch(line.text)) else ""


def _continues(table: _Table, line: Line) -> bool:
    is_alike = not line.label or line.form == table.rows[0].form
    return is_alike and _page_name(line) in ("", table.name)


def _is_signpost(line: Line) -> bool:
    return any(pattern.fullmatch(line.text) for pattern in (_PAGE, COLUMNS, _SCALE))


def _states_shape(line: Line) -> bool:
    return bool(_SHAPE.fullmatch(line.text) or _TYPE_ABOVE.search(line.text))


def _is_setting(table: _Table) -> bool:
    """Whether it is a lone labelled number, such as "seed: 42" above the real table."""
    row = table.rows[0]
    is_element = re.search(r"\w\[[-\d\s,]+\]\s*[:=]?$", row.label)
    return len(table.rows) == len(row.values) == 1 and bool(row.label) and not is_element


def _is_title(line: Line, following: Line | None) -> bool:
    """Whether words and then numbers are a title, such as "Run 3", and not a labelled first row."""
    if not (line.label and line.values and following):
        return False
    are_whole, is_as_wide = all(map(is_whole, line.values)), line.width == following.width
    if are_whole and numbers.ABOUT_SHAPE.search(line.label):
        return True
    if not (is_as_wide and following.is_bare):
        return are_whole or line.width == 1
    if line.width > 1:
        return are_whole and not all(map(is_whole, following.values))
    if are_whole or following.text.startswith("  "):
        return are_whole
    if not (line.has_colon or line.label[0].isupper() or following.follows_blank):
        raise line.not_a_number()  # "about 1.5" is no version, like "CUDA 12.4", and no setting
    decimals = {len(row.values[0].partition(".")[2]) for row in (line, following)}
    return len(decimals) > 1 or not line.has_colon


def _lost_a_value(line: Line, row: Line | None) -> bool:
    """Whether a label stands where the bare row next to it has a number."""
    could_be_cell = line.label and not line.has_colon and line.cells[0] not in line.values
    return bool(could_be_cell and row and row.is_bare and row.width == line.width + 1)


def _is_damaged(line: Line, last_row: Line | None, numbered: tuple[str, ...]) -> bool:
    """Whether a line that is not all values was meant to be.

    It would end the table of `last_row`. `numbered` are the forms of labels such as `out[3] =`.
    """
    if line.values or _states_shape(line):
        return False
    cells = line.filled
    like = [cell for cell in cells if is_like_value(cell)]
    is_row = cells[:1] == like[:1] and 2 * sum(not is_whole(cell) for cell in like) >= len(cells)
    is_row &= cells == like or any(map(is_value, cells))  # or it is a title, like "0.5B model"
    is_row |= len(cells) > 2 and len(like) >= len(cells) - 1
    is_row |= bool(_TWO_DECIMALS.search(re.sub(r"[\[(][^][()]*[\])]", "", line.text)))
    is_row |= form_of(line.text).startswith(numbered)
    if last_row and not (line.follows_blank or line.text.rstrip().endswith((":", "="))):
        is_row |= bool(like) or last_row.width in (1, len(cells))
    return is_row


def _arranged(table: _Table, shape: Shape | None) -> tuple[list[str], Shape]:
    header, rows = _split_header(table)
    first, width = rows[0], rows[0].width
    tokens = list(chain.from_iterable(row.values for row in rows))
    is_confirmed = shape is not None and math.prod(shape) == len(tokens)
    if not is_confirmed or "" in tokens:
        _refuse_empty_cells(table, header, rows)
    if ragged := [row for row in rows if row.width != width]:
        # A flat list that was wrapped ends in a short line, but so does a cut file.
        if ragged == rows[-1:] and ragged[0].height == 1 and is_confirmed:
            return tokens, (len(tokens),)
        raise ragged[0].refusal(
            f"The rows are ragged: this one has {ragged[0].width} values, but line {first.number} "
            f"has {width}. Mend the row, or give shape= if a flat list was only wrapped."
        )
    has_times = width > 1 and all(map(_is_unix_time, tokens[::width]))
    if has_times and not (is_confirmed or _is_unix_time(tokens[1])):
        raise first.refusal(
            f"{tokens[0]} is ambiguous: a time in seconds since 1970, or a value. Delete that "
            "column, or give shape= to keep it."
        )
    if header and width > 1 and _is_index(header, first, tokens[::width]):
        del tokens[::width]
        width -= 1
    outer: Shape = (len(tokens) // width,)
    if (index := _index_in_labels(rows)) is not None:
        tokens, outer = _in_order(index, tokens, first)
    return tokens, outer if width == 1 else _squeezed((*outer, width))


def _squeezed(shape: Shape) -> Shape:
    return (math.prod(shape),) if len(shape) == 2 and 1 in shape else shape


def _split_header(table: _Table) -> tuple[Line | None, list[Line]]:
    """Return the line above the rows, which may be a data frame's column numbers, and the rows."""
    top, *rest = table.rows
    if rest and top.values == _counting(0, top.width) and top.label.lower() in _INDEX_HEADINGS:
        if top.delimiter == " ":
            is_header = top.text[0] == " " and rest[0].width == top.width + 1
        else:
            has_corner = top.cells[0].lower() in _INDEX_HEADINGS and rest[0].cells[0] != ""
            has_whole = any(is_whole(value) for row in rest for value in row.values)
            is_header = has_corner or (top.width > 1 and top.delimiter != "|" and not has_whole)
        if is_header:
            return top, rest
    return next((line for line in table.above[::-1] if not line.is_empty), None), table.rows


def _is_index(header: Line, row: Line, column: list[str]) -> bool:
    """Whether the first column is a data frame's index: it counts, and is so named or unnamed."""
    is_unnamed = header.text.startswith(" ") and len(header.cells) == len(row.cells) - 1
    is_named = len(header.cells) > 1 and header.cells[0].lower() in _INDEX_HEADINGS
    if not (is_unnamed or is_named) or row.cells[0] != column[0]:
        return False
    if not header.cells[0] and len(header.cells) == len(row.cells):
        return all(map(is_whole, column))  # the frame may have been sorted or filtered
    return column in (_counting(0, len(column)), _counting(1, len(column)))


def _counting(start: int, count: int) -> list[str]:
    return [str(number) for number in range(start, start + count)]


def _refuse_empty_cells(table: _Table, header: Line | None, rows: list[Line]) -> None:
    """Empty cells may stand around a table, but not in it or under its header."""
    count = len(rows[0].cells)
    grid = [*rows, header] if header and all(header.cells) else rows
    grid = [line for line in grid if len(line.cells) == count and not line.label]
    used = sum(map(any, zip(*(line.cells for line in grid), strict=True)))
    for row in rows:
        if "" in row.values or (len(row.cells) == count and row.is_bare and row.width < used):
            raise row.refusal("A cell is empty. Fill it in, or write nan.")
    # A data frame writes a row of NaN as empty cells, and a spreadsheet a blank row.
    is_header = header is None or all(header.cells[1:])
    start = header.number if header else 0
    is_spaced = any(e.is_empty and (e.number < start or not is_header) for e in table.above)
    for line in (*table.above, *table.empties):
        is_around = is_spaced and not rows[0].number < line.number < rows[-1].number
        if line.is_empty and len(line.cells) == count and not is_around:
            raise line.refusal(
                "The cells are all empty, which is ambiguous: a blank row, or missing values. "
                "Delete the line, write nan, or give shape= to pass over it."
            )


def _index_in_labels(rows: list[Line]) -> np.ndarray | None:
    """Return each line's place, if its label gives one: GPU threads print in any order.

    The index is the subscript. Where that is not enough, other numbers that vary come before it:
    a program's, a block's or a thread's. Unless they count in ones, they are only names.
    """
    first, label = rows[0], rows[0].label
    starts = [number.start() for number in re.finditer("[0-9]+", label)]
    if not starts or any(row.is_bare for row in rows):
        return None
    digits = " ".join(row.labels for row in rows).encode().translate(_ONLY_DIGITS)
    found = np.fromstring(digits, np.int64, sep=" ").reshape(-1, len(starts))
    varies = (found != found[0]).any(axis=0)
    subscript = _SUBSCRIPT.search(label)
    is_subscript = np.isin(starts, range(*subscript.span()) if subscript else [])
    is_named = np.array([bool(re.search(r"[:=]\s*-?$", label[:start])) for start in starts])
    if (varies & is_subscript).any():
        is_enough = _are_distinct(found[:, is_subscript])
        return found[:, is_subscript if is_enough else is_subscript | varies]
    index = found[:, varies]
    if not varies.any():
        is_element = first.width == len(found) == 1 and found[0, is_subscript].any()
        if is_element or found[0, is_named].any() or re.match(r"\s*\d+:\d", first.text):
            raise first.refusal(
                f"{first.text.strip()[:60]!r} is not a whole tensor, or starts with a time. Print "
                "every element once, or delete all but the values."
            )
        return None
    if subscript or is_named[varies].any():
        return index
    counts = [(np.diff(np.unique(column)) == 1).any() for column in index.T]
    if not any(counts) and _are_distinct(index):
        return None
    if (index == index[:, :1]).all():
        index = index[:, :1]
    return index - index.min(axis=0)


def _are_distinct(index: np.ndarray) -> bool:
    return bool(np.diff(index[np.lexsort(index.T)], axis=0).any(axis=1).all())


def _in_order(index: np.ndarray, tokens: list[str], line: Line) -> tuple[list[str], Shape]:
    """Each row of `index` places as many tokens. A place may be printed twice, with one value."""
    first = min(1, int(index.min()))  # Fortran, Julia and MATLAB count from 1
    shape = tuple(int(largest) + 1 - first for largest in index.max(axis=0))
    if math.prod(shape) <= len(index) and len(shape) < MAX_RANK:
        places = np.ravel_multi_index(tuple((index - first).T), shape)
        rows = np.array(tokens, object).reshape(len(index), -1)
        placed = np.full((math.prod(shape), rows.shape[1]), "", object)
        placed[places] = rows
        if placed.all() and (placed[places] == rows).all():
            return placed.ravel().tolist(), shape
    raise line.refusal(
        f"The indices span the shape {shape}, but the {len(index)} given leave gaps or disagree. "
        "Print every element once."
    )


def _by_signposts(lines: list[Line]) -> tuple[list[str], Shape, int | None]:
    """Return the values under pages, columns and scales, their shape, and the decimals kept."""
    tokens: list[str] = []
    places: list[np.ndarray] = []
    kept: list[int] = []
    page, columns, power, row = [":", ":"], range(0), 0, 1
    for line in lines:
        if heading := _PAGE.fullmatch(line.text):
            page, columns, power, row = re.findall(r"\d+|[:.]", heading[2]), range(0), 0, 1
        elif heading := COLUMNS.fullmatch(line.text):
            columns, row = range(int(heading[1]), int(heading[2] or heading[1]) + 1), 1
        elif heading := _SCALE.fullmatch(line.text):
            power = Decimal(heading[1]).adjusted()
        else:
            values = numbers.with_points(line.values)
            if power:
                kept += {len(value.partition(".")[2]) - power for value in values if "." in value}
                values = [re.sub(r"(?<=[\d.])$", f"e{power}", value) for value in values]
            is_as_wide = not columns or line.width == len(columns)
            if line.label or not (is_as_wide and all(map(numbers.is_number, values))):
                raise line.refusal("The row does not suit its heading. Copy it all, unchanged.")
            within = np.indices((line.height, line.width)).reshape(2, -1)
            free = iter(within + np.array([[row], [columns.start or 1]]))
            parts = [int(part) if part.isdecimal() else next(free) for part in page]
            places.append(np.stack(np.broadcast_arrays(*parts), axis=1))
            tokens += values
            row += line.height
    headings = {line.text.strip() for line in lines if COLUMNS.fullmatch(line.text)}
    if len(headings) == 1 or not lines[-1].values or len({part.shape[1] for part in places}) > 1:
        raise lines[-1].refusal("The printout is cut short. Copy all of it.")
    tokens, shape = _in_order(np.concatenate(places), tokens, lines[0])
    return tokens, _squeezed(shape), min(kept, default=None)
