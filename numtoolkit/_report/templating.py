"""The templates. Whatever they are given is escaped, unless it is `Markup`."""

import re
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from numtoolkit._wording import amount, counted, sentence

# Each is dark enough for white text, and light enough to stand out on a dark page.
_VERDICT_COLOURS = {
    **dict.fromkeys(("rounding", "passed"), "#15805f"),
    **dict.fromkeys(("wrong", "failed"), "#c62839"),
    "imprecise": "#b45f06",
    "convention": "#2b6cc4",
    "inconclusive": "#7451b8",
}
_TEMPLATES = Environment(
    loader=PackageLoader("numtoolkit._report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


def _prose(text: str) -> Markup:
    """Return the text escaped, with `names` set as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


_TEMPLATES.filters |= {"prose": _prose, "literal": repr, "amount": amount, "sentence": sentence}
_TEMPLATES.filters["counted"] = counted
_TEMPLATES.filters["colour"] = lambda verdict: _VERDICT_COLOURS.get(verdict, "#6b7280")
_TEMPLATES.globals["verdicts"] = _VERDICT_COLOURS


def render(template: str, **values: Any) -> Markup:
    return Markup(_TEMPLATES.get_template(template).render(values))
