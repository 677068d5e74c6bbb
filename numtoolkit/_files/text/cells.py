"""Splitting bare rows into cells: which character separates them, and which marks decimals."""

import csv
import math
import re
from typing import NamedTuple

from numtoolkit._errors import InputError
from numtoolkit._files.text.numbers import NUMBER, is_number
from numtoolkit._floats.formats import Format

_SPACE = " "
_DELIMITERS = (";", "\t", "|", ",", _SPACE)
_SAMPLE = 50
_RULE = re.compile(r"""[\s,;|"]*+|[-=+|:_* \t]{3,}+""")  # a line with nothing to say
_COMMA_DECIMAL = r"[-+]?(?:\d{1,3}(?:[. ']\d{3})+|\d*),\d+(?:[eE][-+]?\d{1,5})?"
_GROUPED = r"[-+]?[1-9]\d{0,2}(?:%s\d{3})+"
_is_value = re.compile(rf"{NUMBER}|(?a:{_COMMA_DECIMAL}|{_GROUPED % ','}(?:\.\d*)?)").fullmatch
_is_integer_pair = re.compile(
    r"\s*[-+]?\d+(,\d+([eE][-+]?\d+)?)?\s*|\s*-?(?i:nan|inf)\s*"
).fullmatch


_has_thousands = re.compile(rf"\s*(?:{_GROUPED % ','}|[-+]?\d{{1,3}})\.\d+\s*").fullmatch


class Line(NamedTuple):
    number: int
    text: str
    cells: list[str]
    label: str  # the words before the values
    values: list[str]  # none unless the line is values only, after any label
    follows_blank: bool

    @staticmethod
    def is_value(cell: str) -> bool:
        return _is_value(cell) is not None

    def first_non_number(self) -> str:
        return next((cell for cell in self.cells if cell and not _is_value(cell)), self.text)


def split_lines(text: str, fmt: Format | None, shape: tuple[int, ...] | None) -> list[Line]:
    numbered = [
        (n, line) for n, line in enumerate(text.split("\n"), 1) if not _RULE.fullmatch(line)
    ]
    rows = [line for _, line in numbered]
    sample = [row[:4000] for row in rows[:_SAMPLE] + rows[_SAMPLE:][-_SAMPLE:]]
    delimiter = max(_DELIMITERS, key=lambda delimiter: _fit(sample, delimiter))
    if delimiter == "," and _is_one_column(rows, fmt, shape):
        delimiter = ";"
    lines, previous = [], 0
    for number, row in numbered:
        cells = _cells(row, delimiter)
        lines.append(Line(number, row, cells, *_labelled(cells), number > previous + 1))
        previous = number
    return lines


def _fit(rows: list[str], delimiter: str) -> tuple[int, int]:
    """How well `delimiter` explains the rows: by the text it makes values, then by their count."""
    split = [_cells(row, delimiter) for row in rows]
    found = zip(rows, map(_labelled, split), strict=True)
    score = sum(len(row) - len(label) for row, (label, values) in found if values)
    return score, sum(Line.is_value(cell) for cells in split for cell in cells if len(cells) > 1)


def _cells(row: str, delimiter: str) -> list[str]:
    if delimiter == _SPACE:
        return [cell.strip('"').rstrip(",;") for cell in re.sub(r"(?<=[:=])", " ", row).split()]
    if '"' not in row:
        return [cell.strip() for cell in row.split(delimiter)]
    try:
        cells = next(csv.reader([row], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return [row]
    return [cell.strip() for cell in cells]


def _labelled(cells: list[str]) -> tuple[str, list[str]]:
    """The label and the values of a line, or no values if words come after a number."""
    if all(map(_is_value, cells)):
        return "", cells
    filled = [index for index, cell in enumerate(cells) if cell]
    numbers = [index for index in filled if _is_value(cells[index])]
    if not numbers or numbers != filled[len(filled) - len(numbers) :]:
        return "", []
    words = [cell for cell in cells[: numbers[0]] if cell]
    if any(
        re.match(r"[-+]?\d*[.,]\d|#|\.\.\.", word) or re.search(r"\s[-+]?\d*\.\d", word)
        for word in words
    ):
        return "", []  # a damaged or wrongly split value, not a label
    return " ".join(words), cells[numbers[0] : numbers[-1] + 1]


def _is_one_column(rows: list[str], fmt: Format | None, shape: tuple[int, ...] | None) -> bool:
    """Whether rows like `1,5` or `1,234.5` are one number each, and not two."""
    body = [
        row
        for row in rows
        if not re.search(r"(?i)[a-z]{2}|^\W*[a-z]", row) or _is_integer_pair(row)
    ]
    example = next((row.strip() for row in body if "," in row), None)
    is_one_number = all(map(_is_integer_pair, body)) or all(map(_has_thousands, body))
    if not example or not is_one_number or (fmt and fmt.is_integer):
        return False
    if any(re.search(r",0\d|-0,", row) for row in body):
        return True
    if shape is not None and math.prod(shape) in (len(body), 2 * len(body)):
        return math.prod(shape) == len(body)
    if rows[0] != body[0] and rows[rows.index(body[0]) - 1].count(",") == 1:
        return False  # under two headings
    raise InputError(
        f"The row {example!r} is ambiguous: one number with a comma in it, or two numbers"
        f"{'' if all(',' in row for row in body) else ' in ragged rows'}. Give shape= to say which."
    )


def with_decimal_points(values: list[str]) -> list[str]:
    """The values with a point for decimals and no separators of thousands."""
    with_comma = [value for value in values if "," in value]
    if not with_comma:
        return values
    with_point = [value for value in values if "." in value and "," not in value]
    could_be_thousands = re.compile(_GROUPED % "," + r"(?:\.\d*)?").fullmatch
    if all(map(could_be_thousands, with_comma)):
        if with_point or any("." in value or value.count(",") > 1 for value in with_comma):
            return [value.replace(",", "") for value in values]
        raise InputError(
            f"The comma in {with_comma[0]!r} is ambiguous: it may mark decimals or thousands. "
            "Save the numbers with a decimal point and no separator of thousands."
        )
    plain = [re.sub(r"[. ']", "", value).replace(",", ".") for value in values]
    odd = [value for value in with_point if not re.fullmatch(_GROUPED % r"\.", value)]
    odd += [value for value in with_comma if not re.fullmatch(_COMMA_DECIMAL, value)]
    if odd or not all(map(is_number, plain)):
        raise InputError(
            f"Decimals are marked in two ways, as in {with_comma[0]!r} and {(odd or values)[0]!r}. "
            "Use a point throughout."
        )
    return plain
