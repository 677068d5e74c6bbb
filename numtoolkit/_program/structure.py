"""What can be told about stages without running them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from numtoolkit._floats.arrays import same_value
from numtoolkit._floats.formats import FLOAT64, Format
from numtoolkit._floats.rounding import round_to
from numtoolkit._program.stages import VIEWS, Stage, walk
from numtoolkit._program.steps import ELEMENTWISE


def undeclared(stage: Stage) -> Stage:
    while stage.kind == "declare" or stage.is_map("copy"):
        stage = stage.args[0]
    return stage


def unviewed(stage: Stage) -> Stage:
    """The stage whose elements this one only shows, picks from or holds."""
    while stage.kind in ("declare", "arrange", "reshape", "gather") or stage.is_map("copy"):
        stage = stage.args[0]
    return stage


def number_in(stage: Stage) -> float | None:
    return found.value if (found := unviewed(stage)).kind == "number" else None


def passed_on(stage: Stage) -> Sequence[Stage]:
    """The operands of which each element is a copy, but for its sign. Empty if it computes."""
    if stage.kind == "gather" or stage.step in ("max", "min"):
        return stage.args[:1]
    if stage.is_map("where"):
        return stage.args[1:]
    copies = stage.is_map("copy", "neg", "abs", "relu", "maximum", "minimum", "finite")
    return stage.args if copies or stage.kind in (*VIEWS, "declare") else ()


def sources_of(stage: Stage) -> list[Stage]:
    """The leaves and computed stages that its elements are copies of."""
    found, pending = {}, [stage]
    while pending:
        if (one := pending.pop()) not in found:
            found[one] = passed_on(one)
            pending += found[one]
    return [one for one, further in found.items() if not further]


def is_held_by(stage: Stage, fmt: Format) -> bool:
    """Whether rounding to `fmt` is sure to leave every element as it is."""

    def holds(source: Stage) -> bool:
        if source.kind == "number":
            return bool(
                same_value(round_to(np.asarray(source.value), fmt), np.asarray(source.value))
            )
        if source.kind in ("input", "table", "convert"):
            return source.format is not None and fmt.holds(source.format)
        return source.is_map("less", "less_equal", "equal", "same", "not", "sign")

    return all(map(holds, sources_of(stage)))


def is_typed_as(stage: Stage, fmt: Format) -> bool:
    """Whether every element is a copy of one that the function already holds in `fmt`."""
    pending, seen = [stage], set()
    while pending:
        if (one := pending.pop()) in seen:
            continue
        seen.add(one)
        if one.kind == "declare" and one.format is not None and fmt.holds(one.format):
            continue
        if not (further := passed_on(one)) and not is_held_by(one, fmt):
            return False
        pending += further
    return True


def whole_numbers(stages: Iterable[Stage]) -> set[Stage]:
    """Those that are integers, and so add and multiply exactly. Operands must come first."""
    whole: set[Stage] = set()
    for stage in stages:
        if stage.kind in ("input", "table", "convert"):
            is_whole = stage.format is not None and stage.format.is_integer
        elif stage.kind == "number":
            is_whole = stage.value.is_integer()
        elif stage.kind in ("positions", "rank") or stage.is_map(*_GIVE_INTEGERS):
            is_whole = True
        elif stage.kind == "map" and stage.step not in _KEEP_INTEGERS:
            is_whole = False
        else:
            is_whole = stage.kind != "opaque" and whole.issuperset(passed_on(stage) or stage.args)
        if is_whole:
            whole.add(stage)
    return whole


_GIVE_INTEGERS = [name for name, step in ELEMENTWISE.items() if not step.slopes]
_KEEP_INTEGERS = [
    "add",
    "sub",
    "mul",
    "square",
    *(n for n, s in ELEMENTWISE.items() if not s.rounds),
]


def ranked_by(rank: Stage) -> Stage:
    """Return a rank's keys, without the steps by which `composites.nan_first` moves NaN."""
    keys = rank.args[0].args[0] if rank.args[0].kind == "arrange" else rank.args[0]
    if not (keys.is_map("where") and number_in(keys.args[2]) == -np.inf):
        return keys
    is_number, signed = keys.args[:2]
    if signed.is_map("maximum") and number_in(signed.args[1]) == FLOAT64.lowest:
        signed = signed.args[0]
    x = signed.args[0] if signed.is_map("neg") and is_number.args[:1] != (signed,) else signed
    return signed if is_number.is_map("same") and is_number.args == (x, x) else keys


def steadied(stage: Stage) -> Stage | None:
    """If this is `x - max(x)`, the maximum."""
    if not stage.is_map("sub"):
        return None
    top = unviewed(stage.args[1])
    while top.is_map("finite", "maximum", "where"):  # guards for an empty row
        inner = [arg for arg in passed_on(top) if number_in(arg) is None]
        if len(inner) != 1:
            return None
        top = unviewed(inner[0])
    is_own = top.kind == "reduce" and unviewed(top.args[0]) is unviewed(stage.args[0])
    return top if is_own and top.step == "max" else None


@dataclass(frozen=True)
class Softmax:
    scores: Stage
    shifted: Stage  # the scores, less their maximum
    weights: Stage  # before they are divided
    total: Stage
    result: Stage


def softmaxes(stages: Iterable[Stage]) -> Iterator[Softmax]:
    """Each softmax, whether a library's or written out."""
    for result in stages:
        if not (result.is_map("div") and (weights := undeclared(result.args[0])).is_map("exp")):
            continue
        shifted = undeclared(weights.args[0])
        scores = shifted if steadied(shifted) is None else shifted.args[0]
        totals = [one for one in sources_of(result.args[1]) if one.kind != "number"]
        if [(total.kind, total.step) for total in totals] != [("reduce", "sum")]:
            continue
        is_own = undeclared(totals[0].args[0]) is weights and scores.shape == result.shape
        if is_own and totals[0].shape == result.args[1].shape:
            yield Softmax(scores, shifted, weights, totals[0], result)


def inputs_of(stage: Stage) -> list[str]:
    """The names of the inputs and named tables that it depends on."""
    leaves = (one for one in walk([stage]) if one.kind in ("input", "table") and one.name)
    return list(dict.fromkeys(leaf.name for leaf in leaves))
