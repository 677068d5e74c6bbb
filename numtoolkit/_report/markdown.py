"""The Markdown report, which fits in a pull request's comment."""

import re
from collections.abc import Iterable, Sequence

from numtoolkit._report.contents import TOO_LONG, Contents
from numtoolkit._report.source import as_text

_LONGEST_SCRIPT = 20_000  # GitHub takes 65,536 characters in all
_WORST_SHOWN = 5


def markdown(contents: Contents) -> str:
    finding, shrunk = contents.finding, contents.shrunk
    blocks = [f"### {finding.verdict}: {contents.title}" if finding else f"### {contents.title}"]
    blocks += [_fenced("\n".join(filter(None, [contents.file, contents.subject])))]
    blocks += _labelled(contents.sections)
    for excerpt in contents.source:
        blocks += [_prose(excerpt.caption), _fenced(as_text(excerpt), "python")]
    blocks += [_fenced(contents.note)] if contents.note else []
    blocks += _table(contents.outputs)
    figures = ((label, str(figure)) for label, figure in contents.figures.items())
    blocks += _table([("figure", contents.output or "value"), *figures])
    blocks += _folded("Worst elements", _table(contents.worst[: _WORST_SHOWN + 1]))
    if levels := contents.levels:
        blocks += _folded("Levels of rounding", [*_table(levels[0]), _prose(levels[1])])
    if audit := contents.audit:
        line = [_fenced(audit.suggested_line)] if audit.suggested_line else []
        blocks += _folded("Tolerance", [*map(_prose, audit.summary), *line])
    if shrunk:
        script, why_not = contents.reproducer
        fits = 0 < len(script) <= _LONGEST_SCRIPT
        code = _fenced(script, "python") if fits else _prose(why_not or TOO_LONG)
        blocks += _folded("Smallest failing case", [*_labelled(shrunk._sections()), code])
    for heading, facts in contents.environments.items():
        blocks += _folded(heading, [_fenced("\n".join(f"{k}: {v}" for k, v in facts.items()))])
    return "\n\n".join(blocks) + "\n"


def _prose(text: str) -> str:
    """Return one line in which only `code` is markup."""

    def escape(found: re.Match[str]) -> str:
        return found[0] if found[1] else f"\\{found[0]}"

    # Renderers differ on where code ends, so none may hold a tag or the end of a table's cell.
    return re.sub(
        r"(`(?:[^`|<]|<[ =])+`)|[\\`*<|~$&#@]|(?<=\])\(|\b_|_\b", escape, " ".join(text.split())
    )


def _fenced(text: str, language: str = "text") -> str:
    """Return a block in which nothing is markup, a link or a mention."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _labelled(sections: Iterable[tuple[str, str]]) -> list[str]:
    return [f"**{label}:** {_prose(text)}" for label, text in sections]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    if len(rows) < 2:
        return []
    header, *body = (f"| {' | '.join(map(_prose, row))} |" for row in rows)
    return ["\n".join([header, "|---" * len(rows[0]) + "|", *body])]


def _folded(summary: str, blocks: list[str]) -> list[str]:
    return [f"<details><summary>{summary}</summary>", *blocks, "</details>"] if blocks else []
