"""Numbers, lists and sentences as findings state them."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple, SupportsIndex


class Figure(NamedTuple):
    """A value, and what is said after it in smaller print."""

    value: str
    remark: str = ""
    joint: str = " "

    def __str__(self) -> str:
        return self.joint.join(filter(None, (self.value, self.remark)))


def share(fraction: float) -> str:
    """Return a percentage that is never rounded to 0% or 100% unless it is."""
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    digits = 0
    while digits < 12 and round(100 * fraction, digits) in (0, 100):
        digits += 1
    return f"{100 * fraction:.{max(digits, int(fraction > 0.9 or fraction < 0.1))}f}%"


def amount(value: float) -> str:
    """Return three digits, without an exponent up to a million."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.3g}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def public_fields(record: Any) -> dict[str, Any]:
    return {one.name: getattr(record, one.name) for one in fields(record) if one.name[0] != "_"}


def _plain(value: Any) -> Any:
    """Return plain JSON, with the strings "nan", "inf" and "-inf" for what is not finite."""
    value = public_fields(value) if is_dataclass(value) else value
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def as_json(*parts: Any) -> dict[str, Any]:
    """Return what a result's `to_dict` does: its layout's version, and the items of each part."""
    return {"version": 1} | {key: item for part in parts for key, item in _plain(part).items()}


def listing(items: Sequence[str], most: int = 6) -> str:
    shown = [*items[: most - 1], f"{len(items) - most + 1} more"] if len(items) > most else items
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def ordinal(number: int) -> str:
    special = {} if 10 <= number % 100 <= 20 else {1: "st", 2: "nd", 3: "rd"}
    return f"{number:,}{special.get(number % 10, 'th')}"


def sentence(clause: str) -> str:
    """Capitalise a clause that starts with a word, and end it. Formulas keep their case."""
    first, second, *_ = f"{clause}  ".split(" ")
    is_name = not first.isalpha() or second in ("and", "is", "are", "-", "+", "overflows")
    return f"{clause if is_name else clause[0].upper() + clause[1:]}."


def subscript(index: Iterable[SupportsIndex]) -> str:
    listed = ", ".join(str(i) for i in index)
    return f"[{listed}]" if listed else ""


def aligned(table: Sequence[Sequence[str]]) -> str:
    """Return the rows of a table as lines, with each column padded to one width."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def labelled_lines(sections: Iterable[tuple[str, str]]) -> list[str]:
    """Return sentences wrapped beside their labels. A label is not repeated."""
    lines, last = [], ""
    for label, text in sections:
        lead = f"{'' if label == last else label:<11}"
        lines += textwrap.wrap(
            text, 100, initial_indent=lead, subsequent_indent=" " * 11, break_on_hyphens=False
        )
        last = label
    return lines
