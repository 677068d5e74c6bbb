"""A function's source, with the step at fault marked.

It comes from the case alone. A case file may name any path, so no file is read.
"""

import re
import textwrap
from typing import NamedTuple

from numtoolkit._case.case import Case
from numtoolkit._graph.nodes import Origin
from numtoolkit._graph.program import Listing
from numtoolkit._private_paths import CELL, file_names, without_folders
from numtoolkit._results.investigation import Investigation

_MOST_LINES, _FEW_LINES, _LONGEST_LINE = 60, 12, 240


class Line(NamedTuple):
    number: int
    before: str
    marked: str = ""
    after: str = ""


class Excerpt(NamedTuple):
    caption: str
    lines: list[Line]


def listing_of(case: Case) -> Listing | None:
    return case._program.listing if case._is_traced else None


def excerpts(
    listing: Listing | None, step: Origin | None, most: int = _MOST_LINES
) -> list[Excerpt]:
    """At most `most` lines of the listing; then the step by itself, if it stands elsewhere."""
    found = [] if listing is None else [_of_listing(listing, step, most)]
    if step is not None and step.line and not (listing and _holds(listing, step)):
        where = f"{_place(step.file)}{', outside the function above' * bool(found)}"
        found += [Excerpt(f"{where}. {_blame(step)}", [_cut(Line(step.line, "", step.text))])]
    return found


def at_fault(finding: Investigation, values: bool = True) -> list[Excerpt]:
    """A few lines around the step; nothing if no line is blamed."""
    step, listing = finding.step, listing_of(finding.case) if values else None
    return excerpts(listing, step, _FEW_LINES) if step and step.line else []


def as_text(excerpt: Excerpt) -> str:
    """With carets under the step, as in a traceback."""
    width, rows = len(str(excerpt.lines[-1].number)), []
    for number, before, marked, after in excerpt.lines:
        rows += [f"{number:>{width}}  {before}{marked}{after}".rstrip()]
        rows += [" " * (width + 2 + len(before)) + "^" * len(marked)] * bool(marked)
    return "\n".join(rows)


def _texts(listing: Listing) -> list[str]:
    # Not `splitlines`, which also breaks where Python counts no new line.
    return textwrap.dedent(listing.text.expandtabs(4)).rstrip().split("\n")


def _holds(listing: Listing, step: Origin) -> bool:
    return step.file == listing.file and 0 <= step.line - listing.first_line < len(_texts(listing))


def _of_listing(listing: Listing, step: Origin | None, most: int) -> Excerpt:
    texts, caption, at = _texts(listing), _place(listing.file), 0
    lines = [Line(number, text) for number, text in enumerate(texts, listing.first_line)]
    blame = ""
    if step is not None and _holds(listing, step):
        at, blame = step.line - listing.first_line, f" {_blame(step)}"
        for place, (start, stop) in enumerate(_spans(texts[at:], step.text), at):
            text = texts[place]
            lines[place] = Line(lines[place].number, text[:start], text[start:stop], text[stop:])
    start = max(min(at - most // 2, len(lines) - most), 0)
    shown = lines[start : start + most]
    caption += f", {most} of the function’s {len(lines):,} lines" * (len(lines) > most)
    return Excerpt(f"{caption}.{blame}", list(map(_cut, shown)))


def _spans(texts: list[str], step: str) -> list[tuple[int, int]]:
    """The step's columns on each of its lines. All of the first, unless it starts there once."""
    pattern = r"\s+".join(map(re.escape, step.split()))
    matches = re.finditer(rf"(?<![\w.]){pattern}(?!\w)", source := "\n".join(texts))
    spans = [match.span() for match in matches if match.start() < len(texts[0])]
    start, stop = spans[0] if len(spans) == 1 else (0, len(texts[0]))
    parts = source[:stop].split("\n")
    starts = [start, *[0] * (len(parts) - 1)]
    return [
        (max(least, len(part) - len(part.lstrip())), len(part))
        for least, part in zip(starts, parts, strict=True)
    ]


def _cut(line: Line) -> Line:
    def ending(text: str) -> str:
        text = without_folders(text)
        return text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}…"

    return Line(line.number, *map(ending, line[1:]))  # type: ignore[arg-type]


def _place(file: str) -> str:
    name = file_names([file])[file]
    return "In a notebook’s cell" if name.startswith(CELL) else f"In {name[:_LONGEST_LINE]}"


def _blame(step: Origin) -> str:
    return f"The finding is about {'the gradient of ' * step.is_gradient}the marked step."
