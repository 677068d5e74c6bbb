"""One failing output of a program, with a part of it on which a change is quick to try."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from numtoolkit._engine.host.passes import collect
from numtoolkit._engine.programs import boxes
from numtoolkit._engine.programs.boxes import Box
from numtoolkit._engine.programs.problem import VALUE, ProgramProblem, work_of
from numtoolkit._engine.programs.tiling import Evaluator
from numtoolkit._floats.arrays import same_value
from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import spacing
from numtoolkit._graph.nodes import Node, Origin, walk
from numtoolkit._graph.structure import integer_nodes
from numtoolkit._hypotheses.programs.change import Change
from numtoolkit._interpreters.variance import DEVIATIONS, Level, Spread, Values
from numtoolkit._measure.pattern import Pattern, find_pattern
from numtoolkit._results.comparison import Comparison

_SIZES = (2048, 1024, 512, 256, 128)  # of the sample, in elements of the output
_QUICK = 1 << 19  # elements over all nodes, beyond which a smaller sample is worth having
_COSTLY = 4  # times the sample's own work
_MOST_REMEMBERED = 1 << 26
_MOST_TRIED_SINGLY = 12  # nodes of one line; more are the turns of a loop
FEWEST_TELLING = 4  # failing elements; fewer have many explanations, however well they match
FAR = 1e20  # deviations; where NaN is from a number


class Part:
    """A box of an output, and the scale on which a model's errors there are measured."""

    def __init__(self, problem: ProgramProblem, output: str, level: Level, box: Box) -> None:
        self.box, self.format = box, problem.format_of(output)
        self.actual = np.asarray(problem.actual[output][boxes.slices(box)]).astype(np.float64)
        spread = problem.spread(problem.node_of(output), level, box)
        self.truth = spread.value
        self.deviation = self.deviation_of(spread)
        self.failing = abs(self.residuals(self.truth)) > 4
        # Where the kernel computes something else, its rounding errors are not the function's.
        finite = np.isfinite(self.truth) & np.isfinite(self.actual)
        if finite.any() and not self.format.is_integer:
            own, size = np.median(self.deviation[finite]), np.mean(abs(self.truth[finite]))
            moved = np.where(finite, abs(self.actual - self.truth), 0)
            grown = np.hypot(self.deviation, moved * min(own / size if size else 0, 0.02))
            self.deviation = np.where(self.truth == 0, np.maximum(grown, own), grown)
        self.unchanged = self.residuals(self.truth)
        self.is_blank = not np.nan_to_num(self.actual[self.failing], nan=0).any()

    def deviation_of(self, spread: Spread) -> np.ndarray:
        """With the output's own rounding."""
        step = spacing(np.nan_to_num(self.actual, posinf=0, neginf=0), self.format)
        variance = 0 if spread.variance is None else spread.variance
        return np.asarray(np.sqrt(variance + step**2 / (100 if self.format.is_integer else 12)))

    def residuals(self, value: np.ndarray, deviation: np.ndarray | None = None) -> np.ndarray:
        """The kernel's distance from a model's values, in deviations."""
        scale = self.deviation if deviation is None else deviation
        apart = np.clip((self.actual - value) / scale, -FAR, FAR)
        if not (is_finite := np.isfinite(self.actual)).all():
            overflows = np.sign(value) * np.where(abs(value) > self.format.largest, np.inf, 1)
            alike = same_value(self.actual, overflows if self.format.has_infinity else value)
            apart = np.where(is_finite, apart, np.where(alike, 0, FAR))
        return np.asarray(np.nan_to_num(apart, nan=FAR))


class SampledOutput:
    def __init__(
        self,
        problem: ProgramProblem,
        output: str,
        level: Level,
        errors: Comparison,
        on_device: ProgramProblem | None = None,
    ) -> None:
        self.problem, self.output, self.level, self.errors = problem, output, level, errors
        self.on_device = on_device or problem  # for passes over the whole
        self.root = problem.node_of(output)
        self.nodes = walk([self.root])
        self.whole = integer_nodes(self.nodes)
        self.format = problem.format_of(output)
        evaluator = Evaluator(problem.inputs, Values())
        works = {n: work_of(self.root, self._box_around(self._typical_failure, n)) for n in _SIZES}
        affordable = max(_QUICK, 1.3 * min(works.values()))
        self._size, work = next(item for item in works.items() if item[1] <= affordable)
        box = self._box_around(self._typical_failure, self._size)
        self.part = Part(problem, output, level, box)
        self._work = max(work, _QUICK)
        remembers = work <= _MOST_REMEMBERED
        self._evaluator = evaluator.remembering(self.root, box) if remembers else evaluator

    def changed_to(self, root: Node, errors: Comparison) -> "SampledOutput":
        """The same output, as a failure of a changed program."""
        program = replace(self.problem.program, outputs={self.output: root})
        problem = self.problem.but(program=program)
        return SampledOutput(problem, self.output, self.level, errors, self.on_device)

    @cached_property
    def _typical_failure(self) -> int:
        """Of those that the check kept, one with many neighbours."""
        suspects = np.array(sorted(self.errors._summary.suspects))
        return int(suspects[(abs(suspects[:, None] - suspects) < _SIZES[1]).sum(1).argmax()])

    def _box_around(self, flat_index: int, size: int) -> Box:
        index = [int(i) for i in np.unravel_index(flat_index, self.root.shape)]
        return boxes.around(self.root.shape, index, size)

    @cached_property
    def other_parts(self) -> list[Part]:
        """At the first and last failures, and at both ends of the output."""
        suspects = self.errors._summary.suspects
        places = min(suspects), max(suspects), 0, self.root.size - 1
        found = dict.fromkeys(self._box_around(place, self._size) for place in places)
        return [Part(self.problem, self.output, self.level, b) for b in found if b != self.part.box]

    def predict(self, root: Node, part: Part | None = None) -> np.ndarray:
        return np.asarray(self._evaluator(root, (part or self.part).box).value)

    def is_costly(self, change: Change) -> bool:
        """Whether trying it reads far more than the sample does, as when a weight is transposed."""
        if max(node.size for node in change.edits) <= _QUICK:
            return False
        return work_of(change.applied_to(self.root), self.part.box) > _COSTLY * self._work

    def value(self, node: Node) -> np.ndarray:
        """The true values of what the sample needs of a node; none if those were not kept."""
        known = self._evaluator.known.get(node)
        return np.zeros(0) if known is None else np.asarray(known[1].value).astype(np.float64)

    def overflows(self, node: Node, fmt: Format) -> bool:
        values = self.value(node)
        return bool((abs(values[np.isfinite(values)]) > fmt.largest).any())

    def sites(self, wanted: Callable[[Node], bool]) -> Iterator[list[Node]]:
        """The wanted nodes singly, and together those that one line makes, as in a loop.

        A group is in order. Its last node is the typical one: a first turn may start from zeros.
        """
        groups = defaultdict(list)
        for node in filter(wanted, self.nodes):
            groups[node.origin, node.kind, node.op].append(node)
        for group in groups.values():
            if len(group) <= _MOST_TRIED_SINGLY:
                yield from ([node] for node in group)
            if len(group) > 1:
                yield group

    def computes(self, node: Node) -> bool:
        """Whether it is arithmetic on the data, and not on positions or truth values."""
        return node.kind in ("map", "reduce", "contract", "scan", "scatter") and (
            node not in self.whole or self.format.is_integer or node in self.carries_data
        )

    @cached_property
    def readers(self) -> dict[Node, list[Node]]:
        found: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for arg in set(node.args):
                found[arg].append(node)
        return found

    def first_use(self, node: Node) -> Origin | None:
        return next((reader.origin for reader in self.readers[node]), None)

    @cached_property
    def carries_data(self) -> set[Node]:
        """The nodes that reach the output otherwise than as a condition or an index."""
        found = {self.root}
        for node in reversed(self.nodes):
            if node in found:
                is_indexed = node.kind in ("gather", "scatter")
                found |= set(node.args[node.is_map("where") : 1 if is_indexed else None])
        return found

    @cached_property
    def tensors(self) -> list[Node]:
        """The inputs and weights."""
        return [s for s in self.nodes if s.kind == "input" or (s.kind == "constant" and s.name)]

    @cached_property
    def is_gross(self) -> bool:
        """Whether the errors are too large for any rounding."""
        part = self.part
        error, size = abs(part.actual - part.truth)[part.failing], abs(part.truth[part.failing])
        return bool(
            error.size and not np.median(error) < 0.5 * max(size.mean(), np.mean(abs(part.truth)))
        )

    @property
    def is_imprecise_throughout(self) -> bool:
        """Whether more than a few odd elements say that the errors are too large."""
        typical = np.mean(np.minimum(self.part.unchanged**2, DEVIATIONS**2))
        return bool(self.errors._summary.outside >= FEWEST_TELLING or typical > 2)

    @cached_property
    def pattern(self) -> Pattern:
        return find_pattern(self.errors._problem, self.root.shape)

    @cached_property
    def outside(self) -> np.ndarray:
        """Which elements of the whole output fail."""
        found = collect(self.errors._problem, lambda judged: judged.outside, bool)
        return found.reshape(self.root.shape)

    @cached_property
    def actual(self) -> np.ndarray:
        return np.asarray(self.problem.actual[self.output])

    @cached_property
    def truth(self) -> np.ndarray:
        """The whole output's."""
        return part_of_formula(self.errors, VALUE)


def part_of_formula(errors: Comparison, name: str) -> np.ndarray:
    """The values or the bounds that an output was judged by."""
    return errors._problem.inputs[name].on_host()  # type: ignore[union-attr]
