"""A function's source, with the step at fault marked.

It comes from the case alone. A case file may name any path, so no file is read.
"""

import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from numtoolkit._graph.nodes import Origin
from numtoolkit._graph.program import Listing
from numtoolkit._private_paths import CELL, file_names, without_folders
from numtoolkit._results.investigation import Investigation

_MOST_LINES, _FEW_LINES, _LONGEST_LINE = 60, 12, 240


class SourceLine(NamedTuple):
    number: int
    before: str
    marked: str
    after: str


class Excerpt(NamedTuple):
    caption: str
    lines: list[SourceLine]


def excerpts(
    listing: Listing | None, step: Origin | None, most: int = _MOST_LINES
) -> list[Excerpt]:
    """Return at most `most` lines of the listing; then the step, if it stands elsewhere."""
    found, is_marked = [], False
    noun = "the gradient of the marked step" if step and step.is_gradient else "the marked step"
    blame = f" The finding is about {noun}."
    if listing is not None:
        # Not `splitlines`, which also breaks where Python counts no new line.
        texts = textwrap.dedent(listing.text.expandtabs(4)).rstrip().split("\n")
        parts, at = [(text, "", "") for text in texts], 0
        if step and step.file == listing.file and 0 <= step.line - listing.first_line < len(texts):
            at, is_marked = step.line - listing.first_line, True
            parts[at:] = _marked(texts[at:], step.text)
        start = max(min(at - most // 2, len(texts) - most), 0)
        lines = list(enumerate(parts, listing.first_line))[start : start + most]
        cut = f", {most} of the function’s {len(texts):,} lines" if len(texts) > most else ""
        caption = f"{_place(listing.file)}{cut}.{blame if is_marked else ''}"
        found += [Excerpt(caption, [_line(number, *part) for number, part in lines])]
    if step and step.line and not is_marked:
        caption = f"{_place(step.file)}{', outside the function above' if found else ''}.{blame}"
        found += [Excerpt(caption, [_line(step.line, "", step.text, "")])]
    return found


def source_of(finding: Investigation, values: bool, most: int = _MOST_LINES) -> list[Excerpt]:
    """Return the source, or without values only the step: a function may spell out a tensor."""
    return excerpts(finding.case._program.listing if values else None, finding.step, most)


def at_fault(finding: Investigation, values: bool = True) -> list[Excerpt]:
    """Return a few lines around the step; nothing if no line is blamed."""
    return source_of(finding, values, _FEW_LINES) if finding.step and finding.step.line else []


def as_text(excerpt: Excerpt) -> str:
    """Return the lines with carets under the step, as in a traceback."""
    width, rows = len(str(excerpt.lines[-1].number)), []
    for number, before, marked, after in excerpt.lines:
        rows += [f"{number:>{width}}  {before}{marked}{after}".rstrip()]
        rows += [" " * (width + 2 + len(before)) + "^" * len(marked)] if marked else []
    return "\n".join(rows)


def _marked(texts: list[str], step: str) -> Iterator[tuple[str, str, str]]:
    """Yield each line cut around the step: all of the first line, unless it starts there once."""
    pattern = r"\s+".join(map(re.escape, step.split()))
    matches = re.finditer(rf"(?<![\w.]){pattern}(?!\w)", "\n".join(texts))
    spans = [match.span() for match in matches if match.start() < len(texts[0])]
    start, stop = spans[0] if len(spans) == 1 else (0, len(texts[0]))
    for text in texts:
        first = max(start, len(text) - len(text.lstrip()))
        yield (text[:first], text[first:stop], text[stop:]) if first < stop else (text, "", "")
        start, stop = 0, stop - len(text) - 1


def _line(number: int, *parts: str) -> SourceLine:
    texts = map(without_folders, parts)
    return SourceLine(number, *(f"{t[:_LONGEST_LINE]}…" if t[_LONGEST_LINE:] else t for t in texts))


def _place(file: str) -> str:
    name = file_names([file])[file]
    return "In a notebook’s cell" if name.startswith(CELL) else f"In {name[:_LONGEST_LINE]}"
