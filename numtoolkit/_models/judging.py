"""Judge a model's parts one by one, and split its error among them, whatever its library."""

import inspect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._engine.boxes import around
from numtoolkit._engine.passes import summarise_problem
from numtoolkit._errors import InputError
from numtoolkit._faults import FAULTS
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import format_of
from numtoolkit._graph.nodes import Node, walk
from numtoolkit._graph.program import SINGLE, Program
from numtoolkit._importers.function import Absent, Function, Trace
from numtoolkit._importers.tracing import Tracing, named_leaves, with_leaves
from numtoolkit._measure.choices import with_our_choices
from numtoolkit._results.investigation import Investigation
from numtoolkit._results.located import CallError, Culprit, Located
from numtoolkit._search.causes import DEFAULT_SECONDS
from numtoolkit._search.investigate import check_allowing, investigate_case
from numtoolkit._wording import sentence

OUTPUT, GRADIENT = "output", "gradient"
_JUDGED_WHOLE = 1 << 21  # elements over all nodes; a part with more is sampled first
_PRODUCTS_PER_ELEMENT = 256  # multiply-adds that take as long as one element of a node
_RUN = 512  # elements in each run of a sample
_SECONDS_FOR_CAUSES = 40.0  # shared among the culprits
_ADDS_UP = 0.15  # how far the sum of the derivatives may be from what they are to explain
_MOST_MENDED = 3
_WORTH_MENDING = 0.04  # a share
_TOO_WIDE = "its budget is so wide on these inputs that zeros would pass too"


class Shares(NamedTuple):
    error: float | None = None  # the output's, relative to the reference's norm
    by_name: Mapping[str, float] = {}
    remaining: Mapping[str, float] = {}  # the error without this part and those before it
    notes: tuple[str, ...] = ()


class Difference(NamedTuple):
    """A tensor's error and its truth. Both are zero at masks, and where that is not finite."""

    error: Array
    truth: Array
    xp: Any = np  # their library

    @property
    def size(self) -> float:
        """Relative to the truth's norm, or to 1 if that is zero. NaN counts as infinite."""
        error, truth = self.norm(self.error), self.norm(self.truth)
        return math.inf if math.isnan(error) else error / (truth or 1)

    @np.errstate(all="ignore")
    def norm(self, x: Array) -> float:
        if math.isinf(found := float(self.xp.linalg.norm(x))):  # the squares may have overflowed
            return float(self.xp.linalg.norm(self.xp.asarray(x, dtype=self.xp.float64)))
        return found

    @np.errstate(all="ignore")
    def suspects(self) -> list[tuple[int, ...]]:
        """Return the elements furthest off: outright, and for their own size and their row's."""
        if not self.error.shape or 0 in self.error.shape:
            return []
        error, size = self.xp.nan_to_num(abs(self.error), nan=math.inf), abs(self.truth)
        scale = size + size.mean(-1, keepdims=True) / 4 + self.xp.finfo(size.dtype).tiny
        places = (int(x.argmax()) for x in (error, error / scale))
        return [tuple(map(int, np.unravel_index(place, error.shape))) for place in places]


def split(
    final: Difference,
    calls: Iterable[tuple[str, float]],
    derivatives: Callable[[Collection[str], Array], Mapping[str, float]],
    rerun: Callable[[Collection[str]], Difference],
    noise: float,
) -> Shares:
    """Return each part's share: how far its own error moves the output along the final error.

    The reference, with every part's own error added where it arose, gives the model's output.
    `calls` has those errors' relative sizes, in the order of the run. Both functions take the parts
    whose errors are added. `derivatives` says how fast each moves the output along a direction.
    `noise` is the error that the reference's own rounding may cause.
    """
    own: dict[str, float] = {}
    for name, size in calls:
        own[name] = max(own.get(name, 0.0), size)
    error, shares = final.size, dict.fromkeys(own, 0.0)
    if not math.isfinite(error):
        broken = [name for name, size in own.items() if not math.isfinite(size)]
        return Shares(error, shares | dict.fromkeys(broken[:1], 1.0))
    active = [name for name, size in own.items() if size]
    if not error or not active:
        return Shares(error, shares)
    if error <= noise:
        note = "The error is too small to split. That takes a reference in a wider type."
        return Shares(error, shares, notes=(note,))
    length = final.norm(final.error)
    direction, left, notes = final.error / length / length, 1.0, []
    for mended in range(_MOST_MENDED + 1):
        rates = derivatives(active, direction).items()
        estimates = {name: rate if math.isfinite(rate) else 0.0 for name, rate in rates}
        shares |= estimates
        if abs(sum(estimates.values()) - left) <= _ADDS_UP:
            break
        if mended == _MOST_MENDED or len(active) == 1:
            notes.append(
                f"The shares add up to {sum(shares.values()):.0%}, so they are rough: the model is "
                "far from linear here, or a step of it has no gradient."
            )
            break
        # An error too large for a derivative to follow is measured, by running without it.
        active.remove(top := max(active, key=lambda name: (abs(estimates[name]), own[name])))
        rest = float((rerun(active).error * direction).sum())
        shares[top], left = left - rest, rest
    remaining: dict[str, float] = {}
    for name in sorted(own, key=lambda name: -shares[name])[:_MOST_MENDED]:
        if shares[name] >= _WORTH_MENDING:
            after = rerun([other for other in own if other not in (name, *remaining)]).size
            # Where errors cancel, mending one of them does not help.
            if after <= (1 - _WORTH_MENDING / 2) * min(remaining.values(), default=error):
                remaining[name] = after
    return Shares(error, shares, remaining, tuple(notes))


@dataclass(frozen=True, eq=False)
class Part:
    """One call's own code as a program, with what it got and gave."""

    name: str
    kind: str  # its class, or its operator
    program: Program
    inputs: Mapping[str, np.ndarray]
    actual: Mapping[str, np.ndarray]
    # By output: the elements furthest from a wider run of the same code, which a sample must hold.
    suspects: Mapping[str, Sequence[tuple[int, ...]]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    overflow: str = ""  # says so, if a true result is beyond its type and that matters
    about: str = OUTPUT

    def overflowing(self, outputs: Sequence[str]) -> "Part":
        """Return these outputs in float32, where infinity is no longer the right rounding."""
        if not outputs:
            return self
        wider = {name: self.actual[name].astype(np.float32) for name in outputs}
        said = f"`{outputs[0]}` overflows {self.actual[outputs[0]].dtype}"
        notes = *self.notes, "The case holds the output in float32, whose range the true one fits."
        return replace(self, actual={**self.actual, **wider}, overflow=said, notes=notes)


@dataclass
class Judge:
    allow: Sequence[str] = ()
    seconds: float | None = None
    bar: Any = None
    rows: list[CallError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    shares: Shares = field(default_factory=Shares)
    unjudged: dict[str, str] = field(default_factory=dict)
    has_nan_output: bool = False
    _failed: dict[tuple[str, str], tuple[Part, Case]] = field(default_factory=dict)
    _calls: Counter[tuple[str, str]] = field(default_factory=Counter)  # that fail
    _judged: int = 0
    _sampled: int = 0

    @property
    def settled(self) -> set[str]:
        """The parts that are blamed, or cannot be judged."""
        return {name for name, _ in self._failed} | self.unjudged.keys()

    def expect(self, more: int) -> None:
        self.bar.total = (self.bar.total or 0) + more

    def advance(self, doing: str) -> None:
        self.bar.set_description_str(doing, refresh=False)
        self.bar.update()

    def passes(self, part: Part) -> bool:
        """Return True also if that cannot be told, which is then noted."""
        try:
            if _passes_in_a_sample(part, case := _case_of(part, self.allow)):
                self._sampled += 1
                return True
            check = check_allowing(case)
        except InputError as error:
            self.skip(part.name, str(error))
            return True
        if check.inconclusive:
            self.skip(part.name, check._headline() if check.comparison.unjudged else _TOO_WIDE)
        return check.passed or check.inconclusive

    def record(self, part: Part, is_right: bool) -> None:
        self._judged += 1
        if not is_right:
            self.blame(part, self.allow)
        elif self.has_nan_output and _makes_nan(part):
            self.skip(part.name, "it makes a NaN, but so does exact arithmetic on its inputs")

    def blame(self, part: Part, allow: Sequence[str] = ()) -> None:
        """Of the calls of one part, the first that fails stands for all."""
        self._failed.setdefault((part.name, part.about), (part, _case_of(part, allow)))
        self._calls[part.name, part.about] += 1

    def skip(self, name: str, reason: str) -> None:
        self.unjudged.setdefault(name, reason if reason.endswith(".") else sentence(reason))

    def located(self, title: str, is_interrupted: bool) -> Located:
        each = min(max(_SECONDS_FOR_CAUSES / (len(self._failed) or 1), 1), DEFAULT_SECONDS)
        seconds, culprits = each if self.seconds is None else self.seconds, []
        for key, (part, case) in self._failed.items():
            calls = f"{self._calls[key]:,} of its calls fail. This is the first."
            notes = (*part.notes, calls) if self._calls[key] > 1 else part.notes
            find = partial(_finding, case, seconds, notes, part.overflow)
            culprits.append(Culprit(part.name, case, part.about, part.kind, find))
        return Located(
            tuple(culprits),
            dict(self.shares.by_name),
            self.unjudged,
            self.shares.error,
            dict(self.shares.remaining),
            (*self.notes, *self.shares.notes),
            is_interrupted,
            _title=title,
            _rows=tuple(self.rows),
            _judged=self._judged,
            _sampled=self._sampled,
        )


def _finding(case: Case, seconds: float, notes: Sequence[str], overflow: str) -> Investigation:
    found, fault = investigate_case(case, None, seconds), FAULTS["intermediate_overflow"]
    if overflow and fault.cause not in found.causes:
        seen = "Seen directly: a wider run on the same inputs is finite there."
        named = Investigation(fault.verdict, fault.cause, overflow, "fits", _check=found._check)
        found = replace(named, evidence=seen, fix=fault.fix)
    return replace(found, observations=(*notes, *found.observations))


def _case_of(part: Part, allow: Sequence[str]) -> Case:
    """Return a case with the program and not the code, so that it keeps no model alive."""
    is_single = part.about != GRADIENT and list(part.actual) == [OUTPUT]
    actual = part.actual[OUTPUT] if is_single else dict(part.actual)
    outputs = {SINGLE: part.program.outputs[OUTPUT]} if is_single else part.program.outputs
    formats = {name: format_of(tensor.dtype) for name, tensor in named_leaves(actual)}
    code = Absent(part.kind, inspect.Signature())
    call = Tracing(code, part.inputs, {}, structure=with_leaves(actual, lambda *_: True))
    trace = Trace(replace(part.program, outputs=outputs, formats=formats), call)
    function = Function(code, "numpy", part.about == GRADIENT, trace)
    return Case(function, part.inputs, actual, allow=allow)


def _makes_nan(part: Part) -> bool:
    return any(
        np.isnan(part.actual[name]).any()
        and not any(np.isnan(part.inputs[read]).any() for read in inputs_of(node))
        for name, node in part.program.outputs.items()
    )


def _passes_in_a_sample(part: Part, case: Case) -> bool:
    """Return False also for a part that is small enough to judge whole, or has no suspects."""
    if part.overflow or not part.suspects or sum(map(_cost, part.program.nodes)) <= _JUDGED_WHOLE:
        return False
    problems = with_our_choices(case._problems, case._program).values()
    for problem, (name, tensor) in zip(problems, part.actual.items(), strict=True):
        shape, widest = tensor.shape, problem.but(level=problem.levels[-1]).reshaped(tensor.shape)
        # Faults gather in the last tile, and in the first row of a causal model.
        ends = (0,) * len(shape), tuple(length - 1 for length in shape)
        for index in {*part.suspects.get(name, ()), *ends} if tensor.size else ():
            summary = summarise_problem(widest, around(shape, index, _RUN))
            if summary.outside or summary.unjudged:
                return False
    return True


def _cost(node: Node) -> int:
    if node.kind == "contract":
        return node.size * (1 + node.length // _PRODUCTS_PER_ELEMENT)
    return node.size if node.args and node.kind not in ("permute", "reshape") else 0


def inputs_of(*nodes: Node) -> list[str]:
    return [node.name for node in walk(nodes) if node.kind == "input"]


def numbered(names: Sequence[str]) -> list[str]:
    """Return the names, with "#2" and so on after a name that came before."""
    counts = {name: itertools.count(1) for name in names}
    return [name if (n := next(counts[name])) == 1 else f"{name}#{n}" for name in names]
