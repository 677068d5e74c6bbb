"""Bare rows of numbers: CSV, TSV, columns of a log, one value a line."""

import math
import re
from dataclasses import dataclass
from itertools import dropwhile

from numtoolkit._errors import InputError
from numtoolkit._files.text.cells import Line, split_lines, with_decimal_points
from numtoolkit._files.text.declarations import ABOUT_SHAPE
from numtoolkit._files.text.indexed import in_index_order
from numtoolkit._files.text.numbers import Printout, is_whole
from numtoolkit._floats.formats import Format

_INDEX_HEADINGS = ("", "i", "idx", "index", "row", "unnamed: 0")
_MISSING = re.compile(r"(?i)#?n/?a|#\S+[!?]|null|none|\.\.\.|[-+]?\d*\.\d\S*")


@dataclass
class _Table:
    name: str
    heading: Line | None
    rows: list[Line]


def find_tables(text: str, fmt: Format | None, shape: tuple[int, ...] | None) -> list[Printout]:
    """The tables in `text`. One with a single row or column is one-dimensional."""
    lines = split_lines(text, fmt, shape)
    return [_printout(table, shape) for table in _grouped(lines)]


def _grouped(lines: list[Line]) -> list[_Table]:
    """Split at each label or title. Labels that differ only in digits name rows of one table."""
    tables: list[_Table] = []
    heading = None
    has_bare_rows = any(line.values and not line.label for line in lines)
    for line, following in zip(lines, [*lines[1:], None], strict=False):
        is_title = not tables and has_bare_rows and _is_title(line, following)
        if not line.values or is_title:
            _refuse_if_data(line, is_inside=bool(tables) and heading is None)
            heading = line
        elif line.label and _lost_a_value(
            line, [following, *(tables[-1].rows[-1:] if tables else [])]
        ):
            raise _not_a_number(line)
        elif tables and heading is None and _continues(tables[-1], line):
            tables[-1].rows.append(line)
        else:
            name = (line.label or (heading.text if heading else "")).strip(" \t:=,;")
            tables.append(_Table(name if name.isidentifier() else "", heading, [line]))
            heading = None
    # Above a real table, a lone labelled number is a setting, such as "seed: 42".
    return list(dropwhile(_is_one_number, tables)) or tables


def _is_one_number(table: _Table) -> bool:
    return len(table.rows) == len(table.rows[0].values) == 1 and bool(table.rows[0].label)


def _is_title(line: Line, following: Line | None) -> bool:
    """Whether words and then numbers are a title, such as "Run 3", and not a labelled first row."""
    if not (line.label and line.values and following):
        return False
    is_above_rows = bool(following.values) and not following.label
    are_whole = all(map(is_whole, line.values))
    if are_whole and ABOUT_SHAPE.search(line.label):
        return True
    if not is_above_rows or len(line.values) != len(following.values):
        return are_whole or len(line.values) == 1
    if len(line.values) > 1:
        return are_whole and not all(map(is_whole, following.values))
    decimals = [len(row.values[0].partition(".")[2]) for row in (line, following)]
    is_alike = not are_whole and decimals[0] == decimals[1] and line.label[-1] in ":="
    return not is_alike and (are_whole or not following.text.startswith("  "))


def _lost_a_value(line: Line, neighbours: list[Line | None]) -> bool:
    """Whether a label stands where the rows around it have a number."""
    return any(
        row and not row.label and len(row.values) == len(line.values) + 1 for row in neighbours
    )


def _continues(table: _Table, line: Line) -> bool:
    first = table.rows[0].label
    return not line.label or (bool(first) and _without_digits(line.label) == _without_digits(first))


def _without_digits(label: str) -> str:
    return re.sub(r"[\d\s]+", "", label)


def _refuse_if_data(line: Line, is_inside: bool) -> None:
    """Skipping a damaged row as if it were a title would lose values silently."""
    if line.values:
        return
    cells = [cell for cell in line.cells if cell]
    measured = sum(Line.is_value(cell) and not is_whole(cell) for cell in cells)
    counted = sum(map(Line.is_value, cells))
    is_damaged_row = 2 * measured >= len(cells) and Line.is_value(cells[0])
    is_damaged_row |= (
        len(cells) > 2 and counted >= len(cells) - 1 and "x" not in cells
    )  # as in 3 x 4
    is_damaged_row |= len(cells) == 1 and bool(_MISSING.fullmatch(cells[0]))
    is_label = line.follows_blank or line.text.rstrip().endswith((":", "="))
    if is_damaged_row or (is_inside and not is_label):
        raise _not_a_number(line)


def _not_a_number(line: Line) -> InputError:
    if "..." in line.text:
        return InputError(
            f"line {line.number}: The printout is elided with '...', so values are missing. Print "
            "it in full, or save the tensor to a file."
        )
    return InputError(
        f"line {line.number}: {line.first_non_number()[:40]!r} is not a number. Correct it or "
        "delete the line; write nan for a value that is not there."
    )


def _printout(table: _Table, shape: tuple[int, ...] | None) -> Printout:
    lines, indexed = in_index_order(_without_numbering(table))
    width = len(lines[0].values)
    count = sum(len(line.values) for line in lines)
    ragged = [line for line in lines if len(line.values) != width]
    # A flat list that was wrapped ends in a short line, but so does a cut file: the shape decides.
    is_wrapped = ragged == lines[-1:] and shape is not None and math.prod(shape) == count
    if ragged and not is_wrapped:
        raise InputError(
            f"line {ragged[0].number}: The rows are ragged: this one has {len(ragged[0].values)} "
            f"values, but line {lines[0].number} has {width}. Mend the row, or give shape= if a "
            "flat list was only wrapped."
        )
    margin = lines[0].cells.index(lines[0].values[0]) if not lines[0].label else None
    for line in lines:
        if "" in line.values or (margin is not None and line.cells[margin : margin + 1] == [""]):
            raise InputError(f"line {line.number}: A cell is empty. Fill it in, or write nan.")
    tokens = with_decimal_points([value for line in lines for value in line.values])
    if len(indexed) > 1 and not ragged:
        return Printout(table.name, tokens, indexed if width == 1 else (*indexed, width))
    is_flat = is_wrapped or 1 in (width, len(lines))
    return Printout(table.name, tokens, (count,) if is_flat else (len(lines), width))


def _without_numbering(table: _Table) -> list[Line]:
    """The rows, less the column numbers and the index column that data frames write."""
    rows, heading = table.rows, table.heading
    top = rows[0].values
    if len(rows) > 1 and top == _counting(0, len(top)) and not rows[0].label:
        has_corner = rows[0].cells[0] == "" and rows[1].cells[0] != ""
        are_floats = not any(is_whole(value) for row in rows[1:] for value in row.values)
        if has_corner or (len(top) > 1 and are_floats):
            heading, rows = rows[0], rows[1:]
    if heading is None or heading.cells[0].lower() not in _INDEX_HEADINGS:
        return rows
    column = [row.cells[0] for row in rows]
    is_index = column in (_counting(0, len(rows)), _counting(1, len(rows)))
    if is_index and len(heading.cells) > 1 and all(len(row.values) > 1 for row in rows):
        return [row._replace(label=row.cells[0], values=row.values[1:]) for row in rows]
    return rows


def _counting(start: int, count: int) -> list[str]:
    return [str(number) for number in range(start, start + count)]
