"""Bare rows of numbers: CSV, TSV, columns of a log, one value a line."""

import math
import re
from dataclasses import dataclass, field
from itertools import chain, dropwhile

from numtoolkit._errors import InputError
from numtoolkit._files.text import titles
from numtoolkit._files.text.cells import SPACE, Line, split_lines, with_decimal_points
from numtoolkit._files.text.declarations import ABOVE_TABLE, BELOW_TABLE, Declared, of_statement
from numtoolkit._files.text.indexed import PAGE, by_index, by_signposts, has_subscript, is_signpost
from numtoolkit._files.text.numbers import Printout, is_whole
from numtoolkit._floats.formats import Format

_INDEX_HEADINGS = ("", "i", "idx", "index", "row", "unnamed: 0")
_is_unix_time = re.compile(r"[12]\d{9}\.\d{3,9}").fullmatch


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
            not line.values or (not tables and has_bare_rows and titles.is_title(line, following))
        ):
            titles.refuse_if_data(line, table.rows[-1] if table else None, following)
            above.append(line)
        elif titles.lost_a_value(line, [following, table.rows[-1] if table else None]):
            raise titles.not_a_number(line)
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
        titles.refuse_damaged_rows(headings, line)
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
        raise InputError(
            f"line {table.rows[0].number}: The shape is given as {stated}, but the rows have the "
            f"shape {found}. Copy all of them."
        )
    return Printout(table.name, tokens, stated, dtypes=table.declared.dtypes, decimals=decimals)


def _arranged(table: _Table, shape: tuple[int, ...] | None) -> tuple[list[str], tuple[int, ...]]:
    rows, header = _below_header(table)
    width, height = rows[0].width, sum(row.height for row in rows)
    tokens = list(chain.from_iterable(row.values for row in rows))
    is_confirmed = shape is not None and math.prod(shape) == len(tokens)
    ragged = [row for row in rows if row.width != width]
    if (
        ragged
        and len(ragged[0].cells) == len(rows[0].cells)
        and not (is_confirmed or rows[0].label)
    ):
        raise _empty_cell(min(rows[0], ragged[0], key=lambda row: row.width))
    # A flat list that was wrapped ends in a short line, but so does a cut file: the shape decides.
    if ragged and not (ragged == rows[-1:] and ragged[0].height == 1 and is_confirmed):
        raise InputError(
            f"line {ragged[0].number}: The rows are ragged: this one has {ragged[0].width} "
            f"values, but line {rows[0].number} has {width}. Mend the row, or give shape= if a "
            "flat list was only wrapped."
        )
    _refuse_empty_cells(rows, header)
    if not is_confirmed:
        _refuse_empty_rows(table, rows[-1], header)
        if width > 1 and all(map(_is_unix_time, tokens[::width])) and not _is_unix_time(tokens[1]):
            raise InputError(
                f"line {rows[0].number}: {tokens[0]} is ambiguous: a time in seconds since 1970, "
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
            raise _empty_cell(row)


def _empty_cell(row: Line) -> InputError:
    return InputError(f"line {row.number}: A cell is empty. Fill it in, or write nan.")


def _refuse_empty_rows(table: _Table, last: Line, header: Line | None) -> None:
    """A data frame writes a row of NaN as empty cells, and a spreadsheet a blank row."""
    is_header = header is None or all(header.cells[1:])
    start = header.number if header else 0
    is_spaced = any(e.is_empty and (e.number < start or not is_header) for e in table.above)
    for line in (*table.above, *table.empties):
        is_around = is_spaced and not table.rows[0].number < line.number < last.number
        if line.is_empty and len(line.cells) == len(last.cells) and not is_around:
            raise InputError(
                f"line {line.number}: The cells are all empty, which is ambiguous: a blank row, or "
                "missing values. Delete the line, write nan, or give shape= to pass over it."
            )


def _counting(start: int, count: int) -> list[str]:
    return [str(number) for number in range(start, start + count)]
