"""Bare rows of numbers: CSV, TSV, columns of a log, one value a line.

Titles are told from damaged rows with care, since skipping one of those would lose values.
"""

import math
import re
from dataclasses import dataclass, field
from itertools import chain, dropwhile

from numtoolkit._errors import InputError
from numtoolkit._files.text.cells import (
    SPACE,
    Line,
    is_damaged_value,
    is_value,
    split_lines,
    with_decimal_points,
)
from numtoolkit._files.text.declarations import ABOUT_SHAPE, ABOVE_TABLE, BELOW_TABLE, of_statement
from numtoolkit._files.text.indexed import PAGE, by_index, by_signposts, has_subscript, is_signpost
from numtoolkit._files.text.numbers import ELIDED, Declared, Printout, is_whole
from numtoolkit._floats.formats import Format

_INDEX_HEADINGS = ("", "i", "idx", "index", "row", "unnamed: 0")
_EMPTY_CELL = "A cell is empty. Fill it in, or write nan."
_is_unix_time = re.compile(r"[12]\d{9}\.\d{3,9}").fullmatch
_SHAPE = re.compile(r"\W*\d+(?: ?[x×] ?\d+)+\W*")
_TWO_DECIMALS = re.compile(r"(?<![\w.])\d*\.\d+(?:[eE][-+]?\d+)?[\s,;|]+[-+]?\d*\.\d")
_IN_BRACKETS = re.compile(r"[\[(][^][()]*[\])]")


@dataclass
class _Table:
    name: str
    above: list[Line]  # titles, a header and rows of empty cells
    rows: list[Line]  # and the signposts among them
    empties: list[Line] = field(default_factory=list)  # after the first row
    declared: Declared = field(default_factory=Declared)


def find_tables(text: str, fmt: Format | None, shape: tuple[int, ...] | None) -> list[Printout]:
    """The tables in `text`. One with a single row or column is one-dimensional."""
    tables = _grouped(list(split_lines(text, fmt, shape)))
    # Above a real table, a lone labelled number is a setting, such as "seed: 42".
    tables = list(dropwhile(_is_setting, tables)) or tables
    if len(tables) == 1 and has_subscript(tables[0].rows[0]):
        tables[0].name = ""  # so it takes the file's
    return [_printout(table, shape) for table in tables]


def _grouped(lines: list[Line]) -> list[_Table]:
    """Split at each label or title. Labels that differ only in digits name rows of one table."""
    tables: list[_Table] = []
    by_subscripted_name: dict[str, _Table] = {}
    above: list[Line] = []
    has_bare_rows = any(line.values and not line.label for line in lines)
    for line, following in zip(lines, [*lines[1:], None], strict=False):
        table = tables[-1] if tables and not above else None
        if line.is_empty:
            (table.empties if table else above).append(line)
        elif table and (statement := BELOW_TABLE.search(line.text)):
            table.declared, above = of_statement(statement), [line._replace(text="")]
        elif not is_signpost(line) and (
            not line.values or (not tables and has_bare_rows and is_title(line, following))
        ):
            refuse_if_data(line, table.rows[-1] if table else None, following)
            above.append(line)
        elif lost_a_value(line, [following, table.rows[-1] if table else None]):
            raise not_a_number(line)
        elif has_subscript(line):  # threads interleave the lines of several tensors
            name = re.sub(r"(?<![\w])(?<!operand )[0-9]+|(?<!operand) +", "", line.label)
            if name not in by_subscripted_name:
                tables.append(by_subscripted_name.setdefault(name, _opened(line, above)))
            by_subscripted_name[name].rows.append(line)
            above = []
        else:
            if not (table and _continues(table, line)):
                tables.append(_opened(line, above))
            tables[-1].rows.append(line)
            above = []
    return tables


def _opened(line: Line, above: list[Line]) -> _Table:
    headings = [heading for heading in above if not heading.is_empty]
    if line.values and not line.label:
        refuse_damaged_rows(headings, line)
    statement = ABOVE_TABLE.search(headings[-1].text) if headings else None
    page = PAGE.fullmatch(line.text)
    names = [heading.text for heading in headings[-2 if statement else -1 :]]
    names += [line.label, page["name"] if page else ""]
    names = [name.strip(" \t:=,;") for name in names]
    if line.label:
        names = re.findall(r"(?:^|\) )(\w+)(?:\[[^]]*\])*$", names[-2])
    name = next((name for name in reversed(names) if name.isidentifier()), "")
    return _Table(name, above, [], [], of_statement(statement) if statement else Declared())


def _continues(table: _Table, line: Line) -> bool:
    page = PAGE.fullmatch(line.text)
    if page and page["name"]:
        return page["name"] == table.name
    return not line.label or line.form == table.rows[0].form


def _is_setting(table: _Table) -> bool:
    row = table.rows[0]
    is_element = re.search(r"\w\[[-\d\s,]+\]\s*[:=]?$", row.label)
    return len(table.rows) == len(row.values) == 1 and bool(row.label) and not is_element


def _printout(table: _Table, shape: tuple[int, ...] | None) -> Printout:
    decimals = None
    if any(map(is_signpost, table.rows)):
        tokens, found, decimals = by_signposts(table.rows)
        found = (len(tokens),) if len(found) == 2 and 1 in found else found
    else:
        tokens, found = _arranged(table, shape)
    stated = found if table.declared.shape is None else table.declared.shape
    if [length for length in found if length != 1] != [length for length in stated if length != 1]:
        raise table.rows[0].refusal(
            f"The shape is given as {stated}, but the rows have the "
            f"shape {found}. Copy all of them."
        )
    return Printout(table.name, tokens, stated, table.declared, decimals)


def _arranged(table: _Table, shape: tuple[int, ...] | None) -> tuple[list[str], tuple[int, ...]]:
    rows, header = _below_header(table)
    width, height = rows[0].width, sum(row.height for row in rows)
    tokens = list(chain.from_iterable(row.values for row in rows))
    is_confirmed = shape is not None and math.prod(shape) == len(tokens)
    ragged = [row for row in rows if row.width != width]
    has_all_cells = ragged and len(ragged[0].cells) == len(rows[0].cells)
    if has_all_cells and not (is_confirmed or rows[0].label):
        raise min(rows[0], ragged[0], key=lambda row: row.width).refusal(_EMPTY_CELL)
    # A flat list that was wrapped ends in a short line, but so does a cut file: the shape decides.
    if ragged and not (ragged == rows[-1:] and ragged[0].height == 1 and is_confirmed):
        raise ragged[0].refusal(
            f"The rows are ragged: this one has {ragged[0].width} "
            f"values, but line {rows[0].number} has {width}. Mend the row, or give shape= if a "
            "flat list was only wrapped."
        )
    _refuse_empty_cells(rows, header)
    if not is_confirmed:
        _refuse_empty_rows(table, rows[-1], header)
        if width > 1 and all(map(_is_unix_time, tokens[::width])) and not _is_unix_time(tokens[1]):
            raise rows[0].refusal(
                f"{tokens[0]} is ambiguous: a time in seconds since 1970, "
                "or a value. Delete that column, or give shape= to keep it."
            )
    indexed: tuple[int, ...] = ()
    if not ragged:
        if header and _is_index(header, rows[0], tokens[::width]):
            del tokens[::width]
            width -= 1
        tokens, indexed = by_index(rows, tokens)
    tokens = with_decimal_points(tokens)
    found = (*(indexed or [height]), width)
    if len(indexed) > 1:
        return tokens, indexed if width == 1 else found
    return tokens, (len(tokens),) if ragged or 1 in found else found


def _below_header(table: _Table) -> tuple[list[Line], Line | None]:
    """The rows and the line above them, which may be a data frame's column numbers."""
    top, *rest = table.rows
    if rest and top.values == _counting(0, top.width) and top.label.lower() in _INDEX_HEADINGS:
        if top.delimiter == SPACE:
            is_header = top.text[0] == SPACE and rest[0].width == top.width + 1
        else:
            has_corner = top.cells[0].lower() in _INDEX_HEADINGS and rest[0].cells[0] != ""
            has_whole = any(is_whole(value) for row in rest for value in row.values)
            is_header = has_corner or (top.width > 1 and top.delimiter != "|" and not has_whole)
        if is_header:
            return rest, top
    return table.rows, next((line for line in table.above[::-1] if not line.is_empty), None)


def _is_index(header: Line, row: Line, column: list[str]) -> bool:
    """Whether the first column is a data frame's index: it counts, and is so named or unnamed."""
    is_unnamed = header.text.startswith(SPACE) and len(header.cells) == len(row.cells) - 1
    is_named = len(header.cells) > 1 and header.cells[0].lower() in _INDEX_HEADINGS
    if not (is_unnamed or is_named) or row.width == 1 or row.cells[0] != column[0]:
        return False
    if is_named and not header.cells[0] and len(header.cells) == len(row.cells):
        return all(map(is_whole, column))  # the frame may have been sorted or filtered
    return column in (_counting(0, len(column)), _counting(1, len(column)))


def _refuse_empty_cells(rows: list[Line], header: Line | None) -> None:
    """Empty cells may stand around a table, but not in it or under its header."""
    first = rows[0]
    margin = 0 if first.label else first.cells.index(first.values[0])
    is_headed = header and len(header.cells) == len(first.cells) and all(header.cells)
    for row in rows:
        is_shifted = not (row.label or first.label or row.cells[margin : margin + 1] != [""])
        has_gap = row.height == 1 and "" in row.values
        if has_gap or is_shifted or (is_headed and not row.label and "" in row.cells):
            raise row.refusal(_EMPTY_CELL)


def _refuse_empty_rows(table: _Table, last: Line, header: Line | None) -> None:
    """A data frame writes a row of NaN as empty cells, and a spreadsheet a blank row."""
    is_header = header is None or all(header.cells[1:])
    start = header.number if header else 0
    is_spaced = any(e.is_empty and (e.number < start or not is_header) for e in table.above)
    for line in (*table.above, *table.empties):
        is_around = is_spaced and not table.rows[0].number < line.number < last.number
        if line.is_empty and len(line.cells) == len(last.cells) and not is_around:
            raise line.refusal(
                "The cells are all empty, which is ambiguous: a blank row, or "
                "missing values. Delete the line, write nan, or give shape= to pass over it."
            )


def _counting(start: int, count: int) -> list[str]:
    return [str(number) for number in range(start, start + count)]


def is_title(line: Line, following: Line | None) -> bool:
    """Whether words and then numbers are a title, such as "Run 3", and not a labelled first row."""
    if not (line.label and line.values and following):
        return False
    is_above_rows = bool(following.values) and not following.label
    are_whole = all(map(is_whole, line.values))
    if are_whole and ABOUT_SHAPE.search(line.label):
        return True
    if has_subscript(line) and line.width == following.width:
        return False
    if not is_above_rows or line.width != following.width:
        return are_whole or line.width == 1
    if line.width > 1:
        return are_whole and not all(map(is_whole, following.values))
    is_apart = following.follows_blank or following.text.startswith("  ")
    if not (are_whole or is_apart or re.match(r"[A-Z]|.*[:=]$", line.label)):
        raise not_a_number(line)  # "about 1.5" is no version, like "CUDA 12.4", and no setting
    decimals = [len(row.values[0].partition(".")[2]) for row in (line, following)]
    is_alike = not are_whole and decimals[0] == decimals[1] and line.label[-1] in ":="
    return not is_alike and (are_whole or not following.text.startswith("  "))


def lost_a_value(line: Line, neighbours: list[Line | None]) -> bool:
    """Whether a label stands where the rows around it have a number."""
    could_be_cell = line.label and line.label[-1] not in ":=" and line.cells[0] not in line.values
    return bool(could_be_cell) and any(
        row and not row.label and row.width == line.width + 1 for row in neighbours
    )


def refuse_if_data(line: Line, last_row: Line | None, following: Line | None) -> None:
    """`last_row` is that of the table which this line would end."""
    cells = line.filled
    if line.values or _SHAPE.fullmatch(line.text) or ABOVE_TABLE.search(line.text):
        return
    counted = sum(map(_is_like_value, cells))
    measured = sum(_is_like_value(cell) and not is_whole(cell) for cell in cells)
    is_row = 2 * measured >= len(cells) and _is_like_value(cells[0])
    is_row |= len(cells) > 2 and counted >= len(cells) - 1
    is_row |= bool(_TWO_DECIMALS.search(_IN_BRACKETS.sub("", line.text)))
    is_row |= any(row and line.is_numbered_like(row) for row in (last_row, following))
    if last_row and not (line.follows_blank or line.text.rstrip().endswith((":", "="))):
        is_row |= counted > 0 or last_row.width in (1, len(cells))
    if is_row:
        raise not_a_number(line)


def refuse_damaged_rows(titles: list[Line], row: Line) -> None:
    """A line with as many cells as the first row, half of them like numbers, is a row too."""
    for line in titles:
        cells = line.filled
        is_worded = re.search(r"[A-Za-z]{2}", line.label) and all(map(is_whole, line.values))
        is_named = is_worded or line.label.endswith((":", "="))
        is_like_row = len(cells) == row.width <= 2 * sum(map(_is_like_value, cells))
        if is_like_row and not (is_named or _SHAPE.fullmatch(line.text)):
            raise not_a_number(line)


def _is_like_value(cell: str) -> bool:
    has_slip = re.fullmatch(r"[-+]?\d+[^\d\s.x×]\d*", cell)
    return bool(is_value(cell) or is_damaged_value(cell) or has_slip)


def not_a_number(line: Line) -> InputError:
    if "..." in line.text:
        return line.refusal(ELIDED)
    word = next((cell for cell in line.filled if not is_value(cell)), line.text)
    advice = "Correct it or delete the line; write nan for a value that is not there."
    return line.refusal(f"{word[:40]!r} is not a number. {advice}")
