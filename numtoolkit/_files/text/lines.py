"""Splitting lines into a label and cells: what separates them, and what marks decimals."""

import csv
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from numtoolkit._errors import InputError
from numtoolkit._files.text.cleaning import CLOCK
from numtoolkit._files.text.numbers import COMMA_DECIMAL, ELIDED, NUMBER, THOUSANDS
from numtoolkit._floats.arrays import Shape
from numtoolkit._floats.formats import Format

# A heading over some columns of a wide matrix. PyTorch's C++ puts no line break after it.
COLUMNS = re.compile(r"(?i)\s*Columns? (\d{1,9})(?: (?:through|to|and) (\d{1,9}))?:?(?=[\s-]|$)")

_DELIMITERS = ";\t|, "
_SAMPLE = 20  # rows at each end
_RULE = re.compile(r" *+|(?=.*[-=+_*])[-=+|:_* \t]{3,}+")  # a line with nothing to say
is_value = re.compile(rf"{NUMBER}|(?a:{COMMA_DECIMAL}|{THOUSANDS})").fullmatch
# A decimal with a slip in it, or a stand-in for a missing value; not v1.2, nor R's heading [,1].
_is_damaged_value = re.compile(
    r"(?!.*[A-Za-z]{3}|[vV]\d+\.\d|\[,\d+\]$)(?:\W{0,2}[A-Za-z]?\d*[.,]\d|\W?\d+\.+\w)"
    r"|(?i:#?n/?a|#\S+|null|none|missing|\.\.\.)$"
).match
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
    delimiter: str
    follows_blank: bool = False
    form: str = ""  # of the label
    labels: str = ""  # of all the lines
    height: int = 1

    @property
    def width(self) -> int:
        return len(self.values) // self.height

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def is_empty(self) -> bool:
        return not (self.label or any(self.cells))

    @property
    def is_bare(self) -> bool:
        return bool(self.values) and not self.label

    @property
    def has_colon(self) -> bool:
        return self.label.endswith((":", "="))

    def refusal(self, message: str) -> InputError:
        return InputError(f"line {self.number}: {message}")

    def not_a_number(self) -> InputError:
        word = next((cell for cell in self.filled if not is_value(cell)), self.text)
        advice = "Correct it or delete the line; write nan for a value that is not there."
        slip = f"{word[:40]!r} is not a number. {advice}"
        return self.refusal(ELIDED if "..." in self.text else slip)


def form_of(text: str) -> str:
    """Return the text, whatever its numbers and their padding."""
    return re.sub("[0-9]+", "0", text).replace(" ", "")


def is_like_value(cell: str) -> bool:
    has_slip = re.fullmatch(r"[-+]?\d+[^\d\s.xX×]\d*", cell)
    return bool(is_value(cell) or _is_damaged_value(cell) or has_slip)


def read_lines(text: str, fmt: Format | None, shape: Shape | None) -> Iterator[Line]:
    """Yield the lines that are not blank. Like lines come in runs, as there may be millions."""
    delimiter = _delimiter(text, fmt, shape)
    start, number, follows_blank = 0, 1, False
    kind, alike = ("", 0), 0  # the last line's form and width, and the length of those like it
    while start < len(text):
        end = text.find("\n", start) % (len(text) + 1)
        if heading := COLUMNS.match(text, start, end):
            yield Line(number, heading[0], [heading[0]], "", [], delimiter)
            start = heading.end()
        row = text[start:end]
        if _RULE.fullmatch(row):
            start, number, follows_blank = end + 1, number + 1, True
            continue
        cells, label, values = _split(row, delimiter)
        previous, kind = kind, (form_of(label), len(values))
        line = Line(number, row, cells, label, values, delimiter, follows_blank, kind[0], label)
        alike = alike + len(row) if values and kind == previous else 0
        if alike > _RUN_AFTER:
            line, end = _run_like(line, text, start) or (line, end)
            alike = alike if line.height > 1 else 0
        yield line
        start, number, follows_blank = end + 1, number + line.height, False


def _run_like(line: Line, text: str, start: int) -> tuple[Line, int] | None:
    """Return `line` with those after it that differ only in their numbers, and where they end."""
    label = "".join(f" *+{re.escape(sign)}" for sign in line.form).replace("0", "[0-9]++")
    label += "(?=[ \t])" if line.label[-1:].isalnum() else ""
    gap = r"[ \t]++" if line.delimiter == " " else f" *+{re.escape(line.delimiter)} *+"
    closing = "" if line.cells[-1] else gap
    row = rf"{label} *+{_VALUE}(?:{gap}{_VALUE}){{{line.width - 1}}}{closing} *+\n"
    if not (run := re.compile(f"(?:{row}){{1,{_RUN_LINES}}}+").match(text, start)):
        return None
    pieces = re.split(f"(?m)^({label})", run[0]) if label else [run[0]]
    values = "".join(pieces[::2]).replace(line.delimiter, " ").split()
    labels, height = " ".join(pieces[1::2]), len(values) // line.width
    return line._replace(values=values, labels=labels, height=height), run.end() - 1


def _split(row: str, delimiter: str) -> tuple[list[str], str, list[str]]:
    """Return the cells, the label and the values. There are no values if words follow a number."""
    marked = re.match(r'.*[:=\])]"?', row)
    for label in (marked[0], "") if marked else ("",):
        cells = _cells(row[len(label) :], delimiter)
        if not label and all(map(is_value, cells)):
            return cells, "", cells
        filled = [index for index, cell in enumerate(cells) if cell]
        numbers = [index for index in filled if is_value(cells[index])]
        if numbers and numbers == filled[len(filled) - len(numbers) :]:
            words = [cell for cell in cells[: numbers[0]] if cell]
            label = " ".join([label, *words]).strip()
            if not (_NOT_A_LABEL.search(label) or any(map(_is_damaged_value, words))):
                return cells, label, cells[numbers[0] : numbers[-1] + 1]
    return cells, "", []


def _cells(row: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return [cell.strip('"').rstrip(",;") for cell in row.split()]
    cells = row.split(delimiter)
    if '"' in row and len(row) < csv.field_size_limit():
        cells = next(csv.reader([row], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _delimiter(text: str, fmt: Format | None, shape: Shape | None) -> str:
    """Return the one that makes the most text into values, and then the most values."""
    head, tail = text.split("\n", 10 * _SAMPLE), text.rsplit("\n", 10 * _SAMPLE)
    ends = _filled(head[: 10 * _SAMPLE])[:_SAMPLE] + _filled(tail[1:] or tail)[-_SAMPLE:]
    sample = [row if len(row) < 500 else row[:500].rstrip("-+.eE") for row in ends]

    def fit(delimiter: str) -> tuple[int, int]:
        split = [(row, *_split(row, delimiter)) for row in sample]
        length = sum(len(row) - len(label) for row, _, label, values in split if values)
        return length, sum(bool(is_value(c)) for _, cells, *_ in split for c in cells if cells[1:])

    delimiter = max(_DELIMITERS, key=fit)
    could_be_one = delimiter == "," and any(is_value(row.strip()) for row in sample[-2:])
    return ";" if could_be_one and _is_one_column(text, fmt, shape) else delimiter


def _filled(rows: list[str]) -> list[str]:
    return [row for row in rows if row.strip('-=+|:_* \t,;"')]


def _is_one_column(text: str, fmt: Format | None, shape: Shape | None) -> bool:
    """Whether rows like `1,5` or `1,234.5` are one number each, and not two."""
    rows = [row.strip() for row in _filled(text.split("\n"))]
    body = [row for row in rows if is_value(row) or not re.search(r"(?i)[a-z]{2}|^\W*[a-z]", row)]
    example = next((row for row in body if "," in row), None)
    spellings = (r"[-+]?(\d+(,\d+(e[-+]?\d+)?)?|nan|inf)", r"[-+]?\d{1,3}(,\d{3})*\.\d+")
    is_one_number = any(all(map(re.compile(s, re.I).fullmatch, body)) for s in spellings)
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
