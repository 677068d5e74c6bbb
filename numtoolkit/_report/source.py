"""A function's source, with the step at fault marked.

It comes from the case alone. A case file may name any path, so no file is read.
"""

import re
import textwrap
from typing import NamedTuple

from numtoolkit._graph.nodes import Origin
from numtoolkit._graph.program import Listing
from numtoolkit._private_paths import CELL, file_names, without_folders
from numtoolkit._results.investigation import Investigation

_MOST_LINES, _FEW_LINES, _LONGEST_LINE = 60, 12, 240


class SourceLine(NamedTuple):
    number: int
    before: str
    marked: str = ""
    after: str = ""


class Excerpt(NamedTuple):
    caption: str
    lines: list[SourceLine]


def excerpts(
    listing: Listing | None, step: Origin | None, most: int = _MOST_LINES
) -> list[Excerpt]:
    """Return at most `most` lines of the listing; then the step, if it stands elsewhere."""
    found = [] if listing is None else [_of_listing(listing, step, most)]
    if step is not None and step.line and not (listing and _holds(listing, step)):
        where = f"{_place(step.file)}{', outside the function above' if found else ''}"
        found += [Excerpt(f"{where}. {_blame(step)}", [_cut(SourceLine(step.line, "", step.text))])]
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


def _texts(listing: Listing) -> list[str]:
    # Not `splitlines`, which also breaks where Python counts no new line.
    return textwrap.dedent(listing.text.expandtabs(4)).rstrip().split("\n")


def _holds(listing: Listing, step: Origin) -> bool:
    return step.file == listing.file and 0 <= step.line - listing.first_line < len(_texts(listing))


def _of_listing(listing: Listing, step: Origin | None, most: int) -> Excerpt:
    texts, caption, at = _texts(listing), _place(listing.file), 0
    lines = [SourceLine(number, text) for number, text in enumerate(texts, listing.first_line)]
    blame = ""
    if step is not None and _holds(listing, step):
        at, blame = step.line - listing.first_line, f" {_blame(step)}"
        for place, (start, stop) in enumerate(_spans(texts[at:], step.text), at):
            text = texts[place]
            parts = text[:start], text[start:stop], text[stop:]
            lines[place] = SourceLine(lines[place].number, *parts)
    start = max(min(at - most // 2, len(lines) - most), 0)
    shown = lines[start : start + most]
    caption += f", {most} of the function’s {len(lines):,} lines" if len(lines) > most else ""
    return Excerpt(f"{caption}.{blame}", list(map(_cut, shown)))


def _spans(texts: list[str], step: str) -> list[tuple[int, int]]:
    """Return the step's columns on each line: all of the first, unless it starts there once."""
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


def _cut(line: SourceLine) -> SourceLine:
    texts = map(without_folders, line[1:])
    return SourceLine(
        line.number, *(t[:_LONGEST_LINE] + ("…" if t[_LONGEST_LINE:] else "") for t in texts)
    )


def _place(file: str) -> str:
    name = file_names([file])[file]
    return "In a notebook’s cell" if name.startswith(CELL) else f"In {name[:_LONGEST_LINE]}"


def _blame(step: Origin) -> str:
    return f"The finding is about {'the gradient of ' if step.is_gradient else ''}the marked step."
