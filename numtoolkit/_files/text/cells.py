"""Splitting bare rows into a label and cells: what separates them, and what marks decimals."""

import csv
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files.text.cleaning import CLOCK
from numtoolkit._files.text.numbers import NUMBER, is_number
from numtoolkit._floats.formats import Format

SPACE = " "
# A heading over some columns of a wide matrix. PyTorch's C++ puts no line break after it.
COLUMNS = re.compile(r"\s*Columns? (\d{1,9})(?: (?:through|to|and) (\d{1,9}))?:?(?=[\s-]|$)")

_DELIMITERS = (";", "\t", "|", ",", SPACE)
_SAMPLE = 20  # rows at each end
_RULE = re.compile(r" *+|(?=.*[-=+_*])[-=+|:_* \t]{3,}+")  # a line with nothing to say
_COMMA_DECIMAL = r"[-+]?(?:\d{1,3}(?:[. ']\d{3})+|\d*),\d+(?:[eE][-+]?\d{1,5})?"
_GROUPED = r"[-+]?[1-9]\d{0,2}(?:%s\d{3})+"
is_value = re.compile(rf"{NUMBER}|(?a:{_COMMA_DECIMAL}|{_GROUPED % ','}(?:\.\d*)?)").fullmatch
_is_integer_pair = re.compile(
    r"\s*[-+]?\d+(,\d+([eE][-+]?\d+)?)?\s*|\s*-?(?i:nan|inf)\s*"
).fullmatch
_has_thousands = re.compile(rf"\s*(?:{_GROUPED % ','}|[-+]?\d{{1,3}})\.\d+\s*").fullmatch
_LABEL = re.compile(r'.*[:=\])]"?')
# What no label holds: a value, a time, or a number that is neither named nor an index from 0.
_NOT_A_LABEL = re.compile(
    rf"(?<![\w.])\d*\.\d|\.\.\.|\[-\d|{CLOCK}|^\s*[-+]?\d+[\s,;|]+[^\s:=]"
    r"|\d[\s,;]+[-+]?\d[^][()]*(?:[\[(]|$)|\][^][]*[:=]\s*[-+]?\d"
)
# The commonest spelling comes first, for speed.
_VALUE = rf"(?:-?+[0-9]++\.?+[0-9]*+(?:[eE][-+]?+[0-9]{{1,5}}+)?+|{NUMBER})"
_RUN_AFTER = 1000  # characters of like lines, read one by one before the rest are read together
_RUN_LINES = 1 << 15


class Line(NamedTuple):
    """One line, or a run of lines of the same form, of which `text` and `cells` are the first."""

    number: int
    text: str
    cells: list[str]  # after any label that ends in a colon, an equals sign or a bracket
    label: str  # all that is before the values
    values: list[str]  # none unless the line is values only, after any label
    follows_blank: bool
    delimiter: str
    run_numbers: np.ndarray | None = None  # the whole numbers in each label of a run

    @property
    def height(self) -> int:
        return 1 if self.run_numbers is None else len(self.run_numbers)

    @property
    def width(self) -> int:
        return len(self.values) // self.height

    @property
    def label_numbers(self) -> np.ndarray:
        if self.run_numbers is not None:
            return self.run_numbers
        return np.array([re.findall(r"[0-9]{1,18}", self.label)], np.int64)

    @property
    def form(self) -> str:
        """The label, whatever its numbers and their padding."""
        return _form(self.label)

    def is_numbered_like(self, row: "Line") -> bool:
        return "0" in row.form and _form(self.text).startswith(row.form)

    @property
    def is_empty(self) -> bool:
        return not (self.label or any(self.cells))

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    def refusal(self, message: str) -> InputError:
        return InputError(f"line {self.number}: {message}")


def _form(text: str) -> str:
    return re.sub(r"[0-9]{1,18}", "0", text).replace(" ", "")


def split_lines(text: str, fmt: Format | None, shape: tuple[int, ...] | None) -> Iterator[Line]:
    delimiter = _delimiter(text, fmt, shape)
    position = number = previous = alike = 0
    form = None
    while position < len(text):
        end = text.find("\n", position) % (len(text) + 1)
        row, position, number = text[position:end], end + 1, number + 1
        if heading := COLUMNS.match(row):
            yield Line(number, heading[0], [heading[0]], "", [], False, delimiter)
            row, previous = row[heading.end() :], number
        if _RULE.fullmatch(row):
            continue
        line = Line(number, row, *_split(row, delimiter), number > previous + 1, delimiter)
        yield line
        was, form = form, (line.form, line.width)
        alike = alike + len(row) if line.values and form == was else 0
        if alike > _RUN_AFTER:
            while found := _run_like(line._replace(number=number + 1), text, position):
                run, position = found
                number += run.height
                yield run
            alike = 0
        previous = number


def _run_like(line: Line, text: str, start: int) -> tuple[Line, int] | None:
    """The lines from `start` that differ from `line` only in their numbers, and where they end."""
    words = (re.escape(word) for word in re.findall(r"[0-9]{1,18}|[^0-9\s]", line.label))
    label = "".join(r" *+([0-9]{1,18}+)" if w.isdecimal() else f" *+{w}" for w in words)
    gap = r"[ \t]++" if line.delimiter == SPACE else f" *+{re.escape(line.delimiter)} *+"
    is_closed = line.delimiter != SPACE and not line.cells[-1]  # by a last delimiter
    if line.delimiter != SPACE and len(line.cells) != line.width + is_closed:
        return None
    row = rf" *+{_VALUE}(?:{gap}{_VALUE}){{{line.width - 1}}}{gap if is_closed else ''} *+\n"
    after = "(?=[ \t])" if line.label[-1:].isalnum() else ""
    rows = f"(?:{label.replace('([', '(?:[')}{after}{row}){{1,{_RUN_LINES}}}+"
    if not (run := re.compile(rows).match(text, start)):
        return None
    body = run[0]
    numbers = np.empty((body.count("\n"), line.label_numbers.size), np.int64)
    if label:
        pieces, step = re.split(f"(?m)^{label}", body), numbers.shape[1] + 1
        for column in range(numbers.shape[1]):
            numbers[:, column] = list(map(int, pieces[column + 1 :: step]))
        body = "".join(pieces[::step])
    values = body.replace(line.delimiter, " ").split()
    return line._replace(values=values, follows_blank=False, run_numbers=numbers), run.end()


def _delimiter(text: str, fmt: Format | None, shape: tuple[int, ...] | None) -> str:
    head, tail = text.split("\n", 10 * _SAMPLE), text.rsplit("\n", 10 * _SAMPLE)
    ends = _filled(head[: 10 * _SAMPLE])[:_SAMPLE] + _filled(tail[1:] or tail)[-_SAMPLE:]
    sample = [row if len(row) < 500 else row[:500].rstrip("-+.eE") for row in ends]
    delimiter = max(_DELIMITERS, key=lambda delimiter: _fit(sample, delimiter))
    could_be_one = delimiter == "," and all(row.count(",") < 2 for row in sample[-2:])
    could_be_one |= delimiter == "," and bool(_has_thousands(sample[-1]))
    if could_be_one and _is_one_column(_filled(text.split("\n")), fmt, shape):
        return ";"
    return delimiter


def _filled(rows: list[str]) -> list[str]:
    return [row for row in rows if row.strip('-=+|:_* \t,;"')]


def _fit(rows: list[str], delimiter: str) -> tuple[int, int]:
    """How well `delimiter` explains the rows: by the text it makes values, then by their count."""
    split = [(row, *_split(row, delimiter)) for row in rows]
    score = sum(len(row) - len(label) for row, _, label, values in split if values)
    return score, sum(bool(is_value(c)) for _, cells, *_ in split for c in cells if cells[1:])


def _split(row: str, delimiter: str) -> tuple[list[str], str, list[str]]:
    """The cells, the label and the values. There are no values if words come after a number."""
    marked = _LABEL.match(row)
    for label in (marked[0], "") if marked else ("",):
        cells = _cells(row[len(label) :], delimiter)
        if not label and all(map(is_value, cells)):
            return cells, "", cells
        filled = [index for index, cell in enumerate(cells) if cell]
        numbers = [index for index in filled if is_value(cells[index])]
        if numbers and numbers == filled[len(filled) - len(numbers) :]:
            words = [cell for cell in cells[: numbers[0]] if cell]
            label = " ".join([label, *words]).strip()
            if not (_NOT_A_LABEL.search(label) or any(map(is_damaged_value, words))):
                return cells, label, cells[numbers[0] : numbers[-1] + 1]
    return cells, "", []


def is_damaged_value(cell: str) -> bool:
    """Whether a cell is a decimal with a slip in it, or a stand-in for a missing value."""
    is_heading = re.search(r"[A-Za-z]{3}|^\[,\d+\]$", cell)  # R heads a column with [,1]
    is_decimal = re.match(r"\W{0,2}[A-Za-z]?\d*[.,]\d|\W?\d+\.+\w", cell) and not is_heading
    return bool(is_decimal or re.fullmatch(r"(?i)#?n/?a|#\S+|null|none|missing|\.\.\.", cell))


def _cells(row: str, delimiter: str) -> list[str]:
    if delimiter == SPACE:
        return [cell.strip('"').rstrip(",;") for cell in row.split()]
    if '"' not in row:
        return [cell.strip() for cell in row.split(delimiter)]
    try:
        cells = next(csv.reader([row], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return [row]
    return [cell.strip() for cell in cells]


def _is_one_column(rows: list[str], fmt: Format | None, shape: tuple[int, ...] | None) -> bool:
    """Whether rows like `1,5` or `1,234.5` are one number each, and not two."""
    is_worded = re.compile(r"(?i)[a-z]{2}|^\W*[a-z]").search
    body = [row for row in rows if not is_worded(row) or _is_integer_pair(row)]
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
    if "," not in "".join(values):
        return values
    with_comma = [value for value in values if "," in value]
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
