"""What a fault may look at: a failing output, and a box of it on which a model is quick to try."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from numtoolkit._engine import boxes, passes
from numtoolkit._engine.boxes import Box
from numtoolkit._engine.evaluation import HOST, Backend, Evaluator
from numtoolkit._engine.plans import Room, work_of
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.summary import Summary
from numtoolkit._engine.verdicts import Judged, judge
from numtoolkit._engine.views import read
from numtoolkit._floats.arrays import same_value
from numtoolkit._floats.formats import FLOAT64, Format
from numtoolkit._floats.rounding import spacing
from numtoolkit._graph.nodes import Node, Origin
from numtoolkit._graph.structure import integer_nodes
from numtoolkit._hypotheses.choosing import LONGEST_WHOLE_ROW, QUICK, sample_box
from numtoolkit._hypotheses.forms import Form, forms_of
from numtoolkit._hypotheses.hypothesis import Site
from numtoolkit._interpreters.bound import Outlook
from numtoolkit._interpreters.emulation import SharingLanes
from numtoolkit._interpreters.values import Estimate, Values
from numtoolkit._interpreters.variance import DEVIATIONS
from numtoolkit._measure.elements import FailurePattern, find_pattern

FAR = 1e20  # deviations; where NaN is from a number
_COSTLY = 4  # times the sample's own work
_MOST_REMEMBERED = 1 << 26  # elements of the graph's own values
_MOST_VARIED = 1 << 24  # and of its variants'
_MOST_TRIED_SINGLY = 12  # nodes of one line; more are the iterations of a loop


class OutOfTime(Exception):
    """The search's time is up."""


def steps_apart(actual: np.ndarray, predicted: np.ndarray, fmt: Format) -> np.ndarray:
    """Return the distance in ULPs, up to the number of bit patterns, which means "unrelated"."""
    if fmt.precision <= FLOAT64.precision:  # long doubles are slow, and add nothing here
        actual, predicted = np.asarray(actual, float), np.asarray(predicted, float)
    apart = np.abs(actual - predicted) / spacing(np.maximum(abs(actual), abs(predicted)), fmt)
    unrelated = 2.0 ** (8 * fmt.dtype.itemsize)
    return np.where(same_value(actual, predicted), 0.0, np.fmin(apart, unrelated)).astype(float)


def correction_bits(apart: np.ndarray) -> float:
    """Return the bits needed to correct a model's output into the kernel's."""
    return float(np.count_nonzero(apart) + np.log2(1 + apart).sum())


def alone_and_together(nodes: Iterable[Node], most: int | None = None) -> list[Site]:
    """Return each of the first `most` nodes as a site of its own, and then all as one."""
    every = Site(nodes)
    return [site for site in dict.fromkeys([*map(Site, zip(every[:most])), every]) if site]


@dataclass(eq=False)
class Sample:
    """Its arrays are (rows, outputs a row). In a graph without rows, each element counts as one."""

    problem: Problem
    summary: Summary
    shape: tuple[int, ...]  # of the output, as the user has it
    own_forms: Sequence[Form] = ()  # other ways to write the op, as its author gave them
    before: Node | None = None  # what the output's buffer held before the kernel ran, if known
    extra: Sequence[int] = ()  # flat indices of outputs that it must include
    region: Box | None = None  # the part of the output to search, if not all
    deadline: float = math.inf
    cache: dict[Any, Any] = field(default_factory=dict, init=False)  # for what faults work out

    def __post_init__(self) -> None:
        problem, summary = self.problem, self.summary
        self.root, self.nodes, self.rows = problem.root, problem.nodes, problem.rows
        self.reductions, self.axes = problem.reductions, () if self.rows is None else self.rows.axes
        self.working, self.format = problem.working, problem.store.format
        worst = [element.flat_index for element in summary.worst]
        failing = summary.suspects
        ranked = [*failing[:1], *worst[:1], *failing[1:], *worst[1:]]
        self.suspects = list(failing) if failing and self.rows is None else ranked
        self.box = sample_box(problem, self.suspects, self.extra, self.region)
        self._work = work_of(self.root, self.box)
        self._is_small = all(node.size <= QUICK for node in self.nodes)
        is_kept = self.rows is None and self._work <= _MOST_REMEMBERED
        self._backend = Backend(Room(_MOST_REMEMBERED, _MOST_REMEMBERED)) if is_kept else HOST
        self._emulators: dict[Any, Evaluator[Estimate]] = {}
        self._costs: dict[int, float] = {}
        self.observed = problem.output  # for a fingerprint to take what it cannot predict
        self.stored = self.read(self.observed)
        self.actual = self.stored.astype(problem.carrier)
        self.judged = self.judge(problem.outlook)
        self.failing = self.judged.outside  # the search may widen this, inside the budget

    def including(self, outputs: Iterable[int]) -> "Sample":
        return replace(self, extra=[*outputs, *self.extra])

    def keep_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime

    # The graph.

    @cached_property
    def tensors(self) -> list[Node]:
        """The inputs and weights."""
        named = (node for node in self.nodes if node.kind in ("input", "constant") and node.name)
        return [node for node in named if node.name != ACTUAL]

    @cached_property
    def integers(self) -> set[Node]:
        return integer_nodes(self.nodes)

    @cached_property
    def readers(self) -> dict[Node, list[Node]]:
        found: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for arg in dict.fromkeys(node.args):
                found[arg].append(node)
        return found

    def first_use(self, node: Node) -> Origin | None:
        """Return the first step that reads a node, through any views."""
        while readers := self.readers[node]:
            if (node := readers[0]).origin is not None:
                break
        return node.origin

    @cached_property
    def carries_data(self) -> set[Node]:
        """The nodes that reach the output otherwise than as a condition or an index."""
        found = {self.root}
        for node in reversed(self.nodes):
            if node in found:
                is_indexed = node.kind in ("gather", "scatter")
                found |= set(node.args[node.is_map("where") : 1 if is_indexed else None])
        return found

    def computes(self, node: Node) -> bool:
        """Whether it is arithmetic on the data, and not on positions or truth values."""
        return node.kind in ("map", "reduce", "contract", "scan", "scatter") and (
            node not in self.integers or self.format.is_integer or node in self.carries_data
        )

    def sites(self, wanted: Callable[[Node], object]) -> Iterator[Site]:
        """Yield the wanted nodes singly, and together those that one line makes, as in a loop.

        A site is in order. Its last node is the typical one: a first may start from zeros.
        """
        groups = defaultdict(list)
        for node in filter(wanted, self.nodes):
            groups[node.origin or node, node.kind, node.op].append(node)
        for group in groups.values():
            yield from alone_and_together(group, 0 if len(group) > _MOST_TRIED_SINGLY else None)

    @cached_property
    def forms(self) -> list[Form]:
        """The other ways in which kernels write the graph."""
        return [*self.own_forms, *forms_of(self.root)]

    # Values on the sample.

    @property
    def has_whole_rows(self) -> bool:
        """If not, it is a window on one row, and each new reduction costs a pass over the row."""
        return self.rows is None or self.rows.length <= LONGEST_WHOLE_ROW

    def box_of(self, node: Node) -> Box:
        """Return the sample's part of a node that has the output's shape, or lies in its frame."""
        pairs = zip(node.shape, self.root.shape, self.box, strict=True)
        return tuple(span if n == own > 1 else range(n) for n, own, span in pairs)

    def by_row(self, array: np.ndarray) -> np.ndarray:
        """Return the sample's part of a node as (rows, length), or (rows, 1) if it has no more."""
        axes, lengths = self.axes, boxes.lengths(self.box)
        shape = [array.shape[a] if a in axes else n for a, n in enumerate(lengths)]
        if array.shape != tuple(shape):
            array = np.broadcast_to(array, shape)
        if axes and axes[0] != array.ndim - len(axes):
            array = np.moveaxis(array, axes, range(-len(axes), 0))
        length = math.prod(shape[axis] for axis in axes)
        return array.reshape(math.prod(n for a, n in enumerate(shape) if a not in axes), length)

    def read(self, stored: Node) -> np.ndarray:
        """Return a leaf, or a view of leaves, in its own type."""
        return self.by_row(read(stored, self.box_of(stored), self.problem.inputs))

    @cached_property
    def flat_indices(self) -> np.ndarray:
        """Of each sampled element, into the output."""
        local = np.arange(boxes.volume(self.box))
        flat = boxes.flat_indices(self.box, local, self.root.shape)
        return self.by_row(flat.reshape(boxes.lengths(self.box)))

    @cached_property
    def unbiased(self) -> np.ndarray:
        """The rows that were not picked for their errors, and so show what is usual."""
        is_picked = np.isin(self.flat_indices, self.suspects).any(1)
        is_all = boxes.volume(self.box) == self.root.size or is_picked.all()
        return np.asarray(~is_picked | is_all)

    @cached_property
    def _exact(self) -> Evaluator[Estimate]:
        if self.rows is None:
            return self._emulator(self.problem)
        values = Values(carrier=self.problem.carrier)
        return Evaluator(self.problem.inputs, values, self._backend, memo={})

    def exact(self, node: Node) -> np.ndarray:
        """Return a node's true values."""
        self.keep_time()
        return self.by_row(self._exact(node, self.box_of(node)).value)

    def output_given(self, node: Node, values: np.ndarray) -> np.ndarray:
        """Return the true output if one node had these values, and other reductions their own."""
        self.keep_time()
        lengths, axes = boxes.lengths(self.box), self.axes
        kept = [n for a, n in enumerate(lengths) if a not in axes]
        along = [1 if values.shape[1] == 1 else lengths[a] for a in axes]
        placed = np.moveaxis(values.reshape(kept + along), range(-len(axes), 0), axes)
        known = {n: (self.box_of(n), self._exact(n, self.box_of(n))) for n in self.reductions}
        known[node] = self.box_of(node), Estimate(placed)
        return self.by_row(self._exact.but(known=known, memo=None)(self.root, self.box).value)

    def value(self, node: Node) -> np.ndarray:
        """Return the true values of all that the sample needs of any node; none if too many."""
        found = self._own_values.get(node.key)
        return np.asarray(found[1].value if found else ()).astype(np.float64)

    @cached_property
    def _own_values(self) -> dict[int, tuple[Box, Estimate]]:
        self._exact(self.root, self.box)
        return dict(self._exact.memo or {})

    def overflows(self, node: Node, fmt: Format) -> bool:
        values = self.value(node)
        return bool((abs(values[np.isfinite(values)]) > fmt.largest).any())

    def estimate(self, problem: Problem, node: Node | None = None) -> Estimate:
        """Return the true values and the budget of a problem's root, or of a node of it."""
        self.keep_time()
        node, budget = node or problem.root, problem.budget()
        result = Evaluator(problem.inputs, budget)(node, self.box_of(node))
        return budget.estimate(result).each(self.by_row)

    def judge(self, outlook: Outlook) -> Judged:
        estimate = self.estimate(self.problem.but(outlook=outlook))
        return judge(self.problem, estimate, self.stored)

    @cached_property
    def truth(self) -> np.ndarray:
        """The reference, as a correct kernel would store it."""
        return np.asarray(self.problem.store.round(self.judged.reference))

    @cached_property
    def unusual(self) -> np.ndarray:
        """The elements that are further off than rounding makes them on unsorted terms."""
        return np.asarray(self.judge("typical").outside)

    @cached_property
    def resolution(self) -> np.ndarray:
        """How far a healthy kernel's stored output may be from the reference."""
        gap = spacing(self.judged.reference, self.format) / 2
        return np.asarray(gap if self.judged.bound is None else gap + self.judged.bound)

    # Models on the sample.

    def _emulator(self, model: Problem) -> Evaluator[Estimate]:
        emulation = model.emulation()
        key = emulation.key(()), emulation.carrier
        if key not in self._emulators:
            sharing = SharingLanes(**vars(emulation))
            self._emulators[key] = Evaluator(model.inputs, sharing, self._backend, memo={})
        return self._emulators[key]

    def emulate(self, model: Problem) -> np.ndarray:
        """Return what a model computes before it stores. Models share their common nodes."""
        self.keep_time()
        evaluator = self._emulator(model)
        memo = evaluator.memo or {}
        if (len(memo) - len(self.nodes)) * max(self._work // len(self.nodes), 1) > _MOST_VARIED:
            for key in memo.keys() - {node.key for node in self.nodes}:
                del memo[key]
        value = evaluator(model.root, self.box_of(model.root)).value
        carrier = model.carrier if model.store.format.is_integer else value.dtype
        return self.by_row(value).astype(carrier, copy=False)

    def predict(self, root: Node) -> np.ndarray:
        """Return the stored output of the kernel that a graph's numerics describe."""
        return np.asarray(self.problem.store.round(self.emulate(self.problem.but(root=root))))

    def cost(self, root: Node) -> float:
        """Return the bits that a model's output leaves to correct: 0 if it gives the sample."""
        if root.key not in self._costs:
            apart = steps_apart(self.actual, self.predict(root), self.format)
            if self.judged.unjudged is not None:
                apart[self.judged.unjudged] = 0
            self._costs[root.key] = correction_bits(apart)
        return self._costs[root.key]

    def is_negligible(self, cost: float) -> bool:
        """Whether a model leaves so little that searching on is pointless."""
        return cost <= 0.01 * self.failures

    @property
    def models_tried(self) -> int:
        return len(self._costs)

    def is_costly(self, model: Problem) -> bool:
        """Whether trying it reads far more than the sample does, as when rows become columns."""
        if self._is_small:
            return False
        plan = self._emulator(model).plan({model.root: self.box})
        return plan.work > _COSTLY * max(self._work, QUICK)

    def deviation_of(self, bound: np.ndarray | None) -> np.ndarray:
        """Return the size of a healthy kernel's error under a bound, its last rounding included."""
        step = spacing(np.nan_to_num(self.actual, posinf=0, neginf=0), self.format)
        # A bound is a worst case, which real errors come nearer to than to six deviations.
        spread = 0 if bound is None else bound / (3 if self.problem.is_bounded else DEVIATIONS)
        rounding = step / math.sqrt(100 if self.format.is_integer else 12)
        return np.asarray(np.hypot(np.nan_to_num(spread, posinf=FAR), rounding), float)

    @cached_property
    def deviation(self) -> np.ndarray:
        """The scale on which every model's errors are measured."""
        own, truth = self.deviation_of(self.judged.bound), self.judged.reference
        finite = np.isfinite(truth) & np.isfinite(self.actual)
        if not finite.any() or self.format.is_integer:
            return own
        # Where the kernel computes something else, its rounding errors are not the function's.
        usual, size = np.median(own[finite]), np.mean(abs(truth[finite]))
        moved = np.where(finite, abs(self.actual - truth), 0)
        grown = np.hypot(own, moved * min(usual / size if size else 0, 0.02))
        return np.asarray(np.where(truth == 0, np.maximum(grown, usual), grown), float)

    def residuals(self, value: np.ndarray, deviation: np.ndarray | None = None) -> np.ndarray:
        """Return the kernel's distance from a model's unrounded values, in deviations."""
        scale = self.deviation if deviation is None else deviation
        apart = np.clip((self.actual - value) / scale, -FAR, FAR)
        if not (is_finite := np.isfinite(self.actual)).all():
            alike = self.problem.store.matches(self.actual, value)
            apart = np.where(is_finite, apart, np.where(alike, 0, FAR))
        return np.asarray(np.nan_to_num(apart, nan=FAR), float)

    # The failures.

    @property
    def failures(self) -> int:
        """How many of the sampled elements are to be explained."""
        return int(np.count_nonzero(self.failing))

    @property
    def variety(self) -> int:
        """How many different values they have. Many faults give all zeros, or all NaN."""
        return len(np.unique(self.actual[self.failing]))

    @property
    def is_blank(self) -> bool:
        """Whether they are all zero or NaN."""
        return not np.nan_to_num(self.actual[self.failing], nan=0).any()

    @cached_property
    def is_gross(self) -> bool:
        """Whether their errors are too large for any rounding."""
        truth = self.judged.reference
        error, size = abs(self.actual - truth)[self.failing], abs(truth[self.failing])
        return error.size > 0 and not np.median(error) < 0.5 * max(size.mean(), abs(truth).mean())

    @cached_property
    def pattern(self) -> FailurePattern:
        """Where in the whole output they lie. It takes a pass."""
        return find_pattern(self.problem, self.shape)

    @cached_property
    def all_failing(self) -> np.ndarray:
        """For each element of the whole output. It takes a pass, as `all_true` does."""
        return passes.collect(self.problem, lambda judged: judged.outside, bool)

    @cached_property
    def all_true(self) -> np.ndarray:
        return passes.reference_of(self.problem)

    @cached_property
    def all_actual(self) -> np.ndarray:
        return read(self.observed, boxes.whole(self.root.shape), self.problem.inputs)
