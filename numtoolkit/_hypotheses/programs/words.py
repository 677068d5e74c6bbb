"""Stages as a finding names them."""

import math
from collections.abc import Sequence

from numtoolkit._program.stages import Origin, Stage
from numtoolkit._program.steps import ELEMENTWISE
from numtoolkit._program.structure import number_in, steadied, unviewed
from numtoolkit._wording import listing, quoted

_LONGEST = 56  # characters
_BINDING = {"add": 1, "sub": 1, "mul": 2, "div": 2, "mod": 2, "neg": 3, "square": 4}


def as_written(stage: Stage) -> str:
    """In backticks: down to the inputs if that is short, or else in the function's own words."""
    own = unviewed(stage).origin
    ways = ((6, None), *((depth, own) for depth in (6, 5, 4, 3, 2)))
    texts = (_formula(stage, depth, line)[0] for depth, line in ways)
    return f"`{next((t for t in texts if len(t) <= _LONGEST), _formula(stage, 1, own)[0])}`"


def _formula(stage: Stage, depth: int, line: Origin | None) -> tuple[str, int]:
    """The text, and how tightly it binds. Given a `line`, what others made is quoted from them."""
    stage = unviewed(stage)
    if stage.kind == "number":
        return number_words(stage.value), 5
    if stage.kind in ("input", "table", "opaque", "positions"):
        return stage.name or ("position" if stage.kind == "positions" else "table"), 5
    origin = stage.origin
    is_quoted = line and origin and origin != line and origin.line and not origin.is_gradient
    if is_quoted and origin and len(origin.text) <= _LONGEST // 2:
        return origin.text, 0 if " " in origin.text.partition("(")[0] else 5
    if not depth:
        return "…", 5
    args = [arg for arg in stage.args if stage.kind != "concatenate" or number_in(arg) is None]
    if steadied(stage) is not None:
        return f"{_formula(args[0], depth - 1, line)[0]} - max", 1
    parts = [_formula(arg, depth - 1, line) for arg in args[:3]]
    binding = 2 if stage.kind == "contract" else _BINDING.get(stage.step, 0)
    texts = [
        f"({text})" if own < binding + (place > 0 and stage.step != "add") else text
        for place, (text, own) in enumerate(parts)
    ]
    if stage.kind == "contract":
        return " @ ".join(texts), 2
    if stage.kind == "map":
        template = ELEMENTWISE[stage.step].template
        return template.format(*texts), binding or (5 if template.endswith(")") else 0)
    if stage.kind == "concatenate":
        return parts[0] if len(parts) == 1 else (f"cat({', '.join(texts)})", 5)
    names = {"scan": f"cum{stage.step}", "convert": str(stage.format), "rank": "argsort"}
    name = names.get(stage.kind, f"scatter_{stage.step}" if stage.kind == "scatter" else stage.step)
    return f"{name}({texts[0]})", 5


def names_of(tensors: Sequence[Stage]) -> str:
    """With the verb that follows."""
    return f"{listing([as_written(one) for one in tensors])} {'are' if tensors[1:] else 'is'}"


def number_words(value: float, usual: str = "") -> str:
    """Quoted, since a program's number may have been read from a tensor, as by `.item()`."""
    text = f"{value:.6g}"
    return usual or (text if abs(value) in (0, 1, math.inf) else quoted(text))
