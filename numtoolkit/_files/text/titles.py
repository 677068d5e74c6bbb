"""Telling a table's titles from its damaged rows. Skipping one of those would lose values."""

import re

from numtoolkit._errors import InputError
from numtoolkit._files.text.cells import Line, is_damaged_value, is_value
from numtoolkit._files.text.declarations import ABOUT_SHAPE, ABOVE_TABLE
from numtoolkit._files.text.indexed import has_subscript
from numtoolkit._files.text.numbers import is_whole

_SHAPE = re.compile(r"\W*\d+(?: ?[x×] ?\d+)+\W*")
_TWO_DECIMALS = re.compile(r"(?<![\w.])\d*\.\d+(?:[eE][-+]?\d+)?[\s,;|]+[-+]?\d*\.\d")
_IN_BRACKETS = re.compile(r"[\[(][^][()]*[\])]")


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
    cells = [cell for cell in line.cells if cell]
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
        cells = [cell for cell in line.cells if cell]
        is_worded = re.search(r"[A-Za-z]{2}", line.label) and all(map(is_whole, line.values))
        is_named = is_worded or line.label.endswith((":", "="))
        is_like_row = len(cells) == row.width <= 2 * sum(map(_is_like_value, cells))
        if is_like_row and not (is_named or _SHAPE.fullmatch(line.text)):
            raise not_a_number(line)


def _is_like_value(cell: str) -> bool:
    has_slip = re.fullmatch(r"[-+]?\d+[^\d\s.x×]\d*", cell)
    return is_value(cell) or is_damaged_value(cell) or has_slip is not None


def not_a_number(line: Line) -> InputError:
    if "..." in line.text:
        return InputError(
            f"line {line.number}: The printout is elided with '...', so values are missing. Print "
            "it in full, or save the tensor to a file."
        )
    return InputError(
        f"line {line.number}: {line.first_non_number()[:40]!r} is not a number. Correct it or "
        "delete the line; write nan for a value that is not there."
    )
