"""Judge a model's parts one by one, and gather what is found. Nothing here knows a library."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._engine.host.passes import summarise_on_host
from numtoolkit._engine.programs.boxes import around
from numtoolkit._engine.programs.choices import with_our_choices
from numtoolkit._engine.programs.problem import ProgramProblem
from numtoolkit._errors import InputError
from numtoolkit._floats.formats import format_of
from numtoolkit._graph.nodes import Node, walk
from numtoolkit._graph.program import SINGLE, Program
from numtoolkit._importers.function import Absent, Function
from numtoolkit._importers.trace import Trace
from numtoolkit._importers.tracing import Tracing, named_leaves
from numtoolkit._models.result import Culprit, Located, Row
from numtoolkit._models.shares import Shares
from numtoolkit._search.diagnosis import DEFAULT_SECONDS
from numtoolkit._search.investigate import check_allowing
from numtoolkit._wording import sentence

OUTPUT, GRADIENT = "output", "gradient"
_JUDGED_WHOLE = 1 << 21  # elements over all nodes; a part with more is sampled first
_PRODUCTS_PER_ELEMENT = 256  # multiply-adds that take as long as one element of a node
_RUN = 512  # elements in each run of a sample
_SECONDS_FOR_CAUSES = 40.0  # shared among the culprits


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
    overflow: str | None = None  # says so, if a true result is beyond its type and that matters
    about: str = OUTPUT

    def overflowing(self, outputs: Sequence[str]) -> "Part":
        """Infinity is the right rounding of too large a number. In float32, it is plainly wrong."""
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
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    shares: Shares = field(default_factory=Shares)
    unjudged: dict[str, str] = field(default_factory=dict)
    has_nan_output: bool = False
    _culprits: dict[tuple[str, str], Culprit] = field(default_factory=dict)
    _judged: int = 0
    _sampled: int = 0

    @property
    def blamed(self) -> set[str]:
        return {name for name, _ in self._culprits}

    def expect(self, more: int) -> None:
        self.bar.total = (self.bar.total or 0) + more

    def advance(self, doing: str) -> None:
        self.bar.set_description_str(doing, refresh=False)
        self.bar.update()

    def passes(self, part: Part) -> bool:
        """True also if that cannot be told, which is then noted."""
        try:
            if part.overflow is None and _passes_in_a_sample(part):
                self._sampled += 1
                return True
            check = check_allowing(case_of(part, self.allow))
        except InputError as error:
            self.skip(part.name, str(error))
            return True
        if check.inconclusive and check.comparison.unjudged:
            self.skip(part.name, check._headline())
        elif check.inconclusive:
            self.skip(part.name, "its budget is so wide on these inputs that zeros would pass too")
        return check.passed or check.inconclusive

    def record(self, part: Part, is_right: bool) -> None:
        self._judged += 1
        if not is_right:
            case = case_of(part, self.allow)
            self.blame(Culprit(part.name, case, part.about, part.kind, part.notes, part.overflow))
        elif self.has_nan_output and _makes_nan(part):
            self.skip(part.name, "it makes a NaN, but so does exact arithmetic on its inputs")

    def blame(self, culprit: Culprit) -> None:
        """Of the calls of one part, the first that fails stands for all."""
        first = self._culprits.setdefault((culprit.name, culprit.about), culprit)
        if first is not culprit:
            self._culprits[first.name, first.about] = replace(first, _calls=first._calls + 1)

    def skip(self, name: str, reason: str) -> None:
        self.unjudged.setdefault(name, reason if reason.endswith(".") else sentence(reason))

    def located(self, title: str, is_interrupted: bool) -> Located:
        seconds = self.seconds
        if seconds is None:
            seconds = float(
                np.clip(_SECONDS_FOR_CAUSES / (len(self._culprits) or 1), 1, DEFAULT_SECONDS)
            )
        culprits = tuple(replace(one, _seconds=seconds) for one in self._culprits.values())
        return Located(
            culprits,
            self.shares.by_name,
            self.unjudged,
            self.shares.error,
            self.shares.remaining,
            (*self.notes, *self.shares.notes),
            is_interrupted,
            _title=title,
            _rows=tuple(self.rows),
            _judged=self._judged,
            _sampled=self._sampled,
        )


def case_of(part: Part, allow: Sequence[str] = ()) -> Case:
    """With the program and not the code, so that it keeps no model alive."""
    program, code = part.program, Absent(part.kind, inspect.Signature())
    actual: Any = dict(part.actual)
    structure: Any = dict.fromkeys(actual, True)
    if part.about != GRADIENT and list(actual) == [OUTPUT]:
        program = replace(program, outputs={SINGLE: program.outputs[OUTPUT]})
        actual, structure = actual[OUTPUT], True
    formats = {name: format_of(tensor.dtype) for name, tensor in named_leaves(actual)}
    trace = Trace(
        replace(program, formats=formats), Tracing(code, part.inputs, {}, structure=structure)
    )
    function = Function(code, "numpy", part.about == GRADIENT, trace)
    return Case(function, part.inputs, actual, allow=allow)


def _makes_nan(part: Part) -> bool:
    return any(
        np.isnan(part.actual[name]).any()
        and not any(np.isnan(part.inputs[read]).any() for read in inputs_of([node]))
        for name, node in part.program.outputs.items()
    )


def _passes_in_a_sample(part: Part) -> bool:
    """False also for a part that is small enough to judge whole, or has no suspects."""
    if not part.suspects or sum(map(_cost, part.program.nodes)) <= _JUDGED_WHOLE:
        return False
    problem = with_our_choices(ProgramProblem(part.program, part.inputs, part.actual))
    return all(
        _holds(problem, output, index)
        for output, tensor in part.actual.items()
        for index in _sampled(tensor.shape, part.suspects.get(output, ()))
    )


def _cost(node: Node) -> int:
    if node.kind == "contract":
        terms = math.prod(node.args[0].shape[axis] for axis in node.axes)
        return node.size * (1 + terms // _PRODUCTS_PER_ELEMENT)
    return node.size if node.args and node.kind not in ("permute", "reshape") else 0


def _sampled(
    shape: Sequence[int], suspects: Sequence[tuple[int, ...]]
) -> Iterator[tuple[int, ...]]:
    """Faults gather in the last tile, and in the first row of a causal model."""
    if math.prod(shape):
        yield from dict.fromkeys([*suspects, (0,) * len(shape), tuple(n - 1 for n in shape)])


def _holds(problem: ProgramProblem, output: str, index: tuple[int, ...]) -> bool:
    node = problem.node_of(output)
    box = around(node.shape, index, _RUN)
    spread = problem.spread(node, problem.levels(node)[-1], box)
    summary = summarise_on_host(problem.as_formula(output, spread, box))
    return not (summary.outside or summary.unjudged)


def inputs_of(nodes: Sequence[Node]) -> list[str]:
    return [node.name for node in walk(nodes) if node.kind == "input"]
