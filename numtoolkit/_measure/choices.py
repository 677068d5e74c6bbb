"""Where a function has several right answers, take the kernel's if it is one of them.

An element behind a choice in doubt passes only if valid choices are found that give it. If all were
tried in vain it fails, and if there are too many to try it is left unjudged.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from numtoolkit._engine.boxes import whole
from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._engine.passes import evaluated
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.tensors import native
from numtoolkit._engine.verdicts import judge
from numtoolkit._floats.arrays import same_value
from numtoolkit._floats.rounding import round_to
from numtoolkit._graph.build import positions, reshape
from numtoolkit._graph.nodes import Node, apply, broadcast, constant, rewrite, substitute, walk
from numtoolkit._graph.program import Program
from numtoolkit._graph.rows import only_adds_ones
from numtoolkit._graph.structure import unviewed
from numtoolkit._interpreters.values import Estimate, Values
from numtoolkit._interpreters.variance import SETTLED, UNKNOWN, Level, Spread
from numtoolkit._measure import alternatives
from numtoolkit._measure.alternatives import Jumps, Orders, as_lines, choices_in, from_lines

Problems: TypeAlias = Mapping[str, Problem]  # of one case, by output

# Work is counted in elements, so that the verdict does not depend on the machine.
_MOST_WORK = 1 << 27  # for one pass over one choice
_PER_NODE, _PER_LINE = 1 << 12, 1 << 10  # what Python adds to a trial
_NONE, _SEVERAL = -1, -2  # in place of the line that an element depends on
_WORST_MISFIT = 1e12  # of a NaN or an infinity


def following_orders(problems: Problems, program: Program) -> Problems:
    """Return the problems with the kernel's choices, wherever they are valid and can be found."""
    ours = with_our_choices(problems, program)
    is_open = any(n.name == SETTLED for problem in ours.values() for n in problem.nodes)
    return {**ours, **_with_the_kernels_choices(_choosing(ours))} if is_open else ours


def with_our_choices(problems: Problems, program: Program) -> Problems:
    """Return the problems with no choice in doubt. What passes them is right; what fails may be."""
    if not (given := dict(_choosing(problems))):
        return problems
    sibling = next(iter(given.values()))
    for name, one in problems.items():
        if one.rows and one.gives_positions and one.actual:  # others share its order as written
            root = program.outputs[name]
            actual = reshape(one.actual, root.shape)
            given[name] = sibling.but(
                root=root, inputs=one.inputs, actual=actual, store=one.store, rows=None
            )
    ours = _with_given_orders(given)
    if choices := choices_in([problem.root for problem in ours.values()]):
        ours = _rewritten(ours, lambda old, new: new.but(name=SETTLED) if old in choices else new)
    return {**problems, **ours}


def _choosing(problems: Problems) -> Problems:
    """Return those that may have choices. Only a variance can say which are in doubt."""
    return {
        name: problem.but(is_bounded=False) if problem.is_bounded else problem
        for name, problem in problems.items()
        if problem.rows is None or any(n.rounds for n in walk(choices_in([problem.root])))
    }


def _with_given_orders(problems: Problems) -> Problems:
    """Return them with each order that is an output fixed, so later nodes follow its ties."""
    for output in list(problems):
        problem = problems[output]
        order = problem.root
        while _keeps_order(order):
            order = order.args[0]
        rank = order
        while _is_slice(rank) and rank.args[0].axes == rank.axes:  # as in `argsort(x)[..., -k:]`
            rank = rank.args[0]
        if rank.kind == "argsort" and order.size and problem.store.format.is_integer:
            given = native(problem.inputs[ACTUAL]).astype(np.int64).reshape(order.shape)
            chosen = constant(_valid_or_ours(problem, rank, order, given))
            problems = _rewritten(problems, lambda old, new: chosen if old is order else new)  # noqa: B023
    return problems


def _is_slice(node: Node) -> bool:
    is_fixed = node.kind == "gather" and unviewed(node.args[1]).kind in ("positions", "constant")
    return is_fixed and node.args[1].size == node.shape[node.axis]


def _keeps_order(node: Node) -> bool:
    return node.kind in ("reshape", "convert") or only_adds_ones(node)


@np.errstate(invalid="ignore")
def _valid_or_ours(problem: Problem, order: Node, part: Node, given: np.ndarray) -> np.ndarray:
    """Return a slice of an order: as it is given in the lines where that is valid, else ours."""
    keys, axis = order.args[0], order.axis
    take = partial(np.take_along_axis, axis=axis)
    ranks = broadcast(positions(order.shape[axis], axis, order.ndim), order.shape)
    places = np.asarray(Evaluator({})(substitute([part], {order: ranks})[0]).value, np.int64)
    spread = evaluated(problem, keys, problem.but(level=Level.DECLARED).budget())
    value, reach = spread.value, spread.reach
    ours = take(np.argsort(value, axis, stable=True), places)
    if order.op == "first" and reach is None:
        return ours
    picked = np.clip(given, 0, keys.shape[axis] - 1)
    is_distinct = (np.diff(np.sort(picked, axis), axis=axis) > 0).all(axis, keepdims=True)
    is_possible = is_distinct & (picked == given).all(axis, keepdims=True)
    if order.op == "unordered":
        picked = take(picked, np.argsort(take(value, picked), axis))
    a, b = take(value, ours), take(value, picked)
    room = 0 if reach is None else np.hypot(take(reach, ours), take(reach, picked))
    is_tied = same_value(a, b) | (abs(a - b) <= room)
    return np.where(is_possible & is_tied.all(axis, keepdims=True), given, ours)


class _AsWritten(Values):
    def apply(self, node: Node, args: list[Estimate]) -> Estimate:
        if node.kind == "cast" and node.format is not None:
            return Estimate(round_to(args[0].value, node.format))
        return super().apply(node, args)


class _Search:
    """The search for one choice. Earlier ones are fixed, and later ones are made our way."""

    def __init__(
        self, problems: list[Problem], exact: Evaluator[Spread], choice: Node, ways: Orders | Jumps
    ) -> None:
        self.problems, self.choice, self.ways = problems, choice, ways
        self.roots = [problem.root for problem in problems]
        self.best = ways.ours.copy()  # (lines, length)
        self.doubtful: np.ndarray = np.flatnonzero(ways.in_doubt())
        self.exhausted: list[int] = []  # the lines that are sure to be wrong
        self._hit: np.ndarray | None = None  # the last form that fitted a line
        self._evaluator, after = exact.but(known=(known := dict(exact.known))), {choice}
        for node in walk(self.roots):  # what the choice does not change is computed once
            if node is not choice and after.intersection(node.args):
                after.add(node)
                for arg in node.args:
                    if arg not in after and arg.args and arg.kind != "permute":
                        known[arg] = whole(arg.shape), self._evaluator(arg)
        plan = self.given(self.best).plan({root: whole(root.shape) for root in self.roots})
        self._cost = plan.work + _PER_NODE * len(plan.boxes)

    def given(self, lines: np.ndarray) -> Evaluator[Spread]:
        """Return the evaluator in which the choice is made in this way."""
        made = whole(self.choice.shape), Spread(from_lines(self.choice, lines))
        return self._evaluator.but(known={**self._evaluator.known, self.choice: made}, _folds={})

    def misfits(self, lines: np.ndarray) -> np.ndarray:
        """Return each output element's squared error, or zero where it is inside its budget."""
        evaluator, found = self.given(lines), []
        for problem, root in zip(self.problems, self.roots, strict=True):
            spread = evaluator.interpreter.estimate(evaluator(root))
            judged = judge(problem, spread, problem.inputs[ACTUAL].reshape(root.shape))
            typical = np.square(judged.actual[np.isfinite(judged.actual)]).sum() / max(root.size, 1)
            error = np.fmin((judged.actual - spread.value) ** 2 / (typical or 1), _WORST_MISFIT)
            found.append(np.where(judged.outside & ~np.isnan(spread.value), error + 1e-12, 0))
        return np.concatenate(found, None, dtype=float)

    def reached(self, lines: np.ndarray, labels: np.ndarray | float = 1.0) -> np.ndarray:
        """Return the largest label of these lines that each output element depends on, or 0."""
        marks = np.zeros((len(self.best), 1))
        marks[lines, 0] = labels
        labelled = constant(from_lines(self.choice, marks))
        roots = alternatives.dependence(self.roots, self.choice, labelled)
        evaluator = self.given(self.best).but(interpreter=Values())
        return np.concatenate([evaluator(root).value for root in roots], None).astype(np.int64)

    def owners(self, lines: np.ndarray) -> np.ndarray:
        """Return the one of these lines that each output element depends on, or else a mark."""
        count = len(self.best)
        last, first = self.reached(lines, lines + 1) - 1, count - self.reached(lines, count - lines)
        return np.where(last > first, _SEVERAL, last)

    def run(self, is_alone: bool, is_thorough: bool) -> np.ndarray:
        """Return the misfits that are left, with the choice fixed at the best that was found."""
        if not (misfits := self.misfits(self.best)).any():
            return misfits
        owners, count = self.owners(self.doubtful), len(self.best)
        is_lost = is_alone and misfits[owners == _NONE].any()  # it fails whatever is found
        budget = (1 + len(self._hints)) * (self._cost + _PER_LINE * len(self.doubtful))
        if is_thorough and not is_lost:
            budget = max(_MOST_WORK, 2 * budget)
        ended = self._at_once(misfits, owners, budget)
        self.exhausted = ended if is_alone and not is_lost else []
        if not (misfits := self.misfits(self.best))[owners == _SEVERAL].any():
            return misfits
        # Tokens that were mixed on the way, as by a dispatch, usually end in their own rows again.
        rows = [
            np.arange(r.size) * count // r.size if r.shape[:1] == self.choice.shape[:1] else -1
            for r in self.roots
        ]
        guess = np.concatenate([*map(np.resize, rows, (root.size for root in self.roots))])
        before = self.best.copy()
        self._at_once(misfits, guess, budget)
        if self.misfits(self.best).sum() > misfits.sum():
            self.best[:] = before
        if not self.exhausted:
            self._in_turn(budget)
        return self.misfits(self.best)

    def _at_once(self, misfits: np.ndarray, owners: np.ndarray, budget: int) -> list[int]:
        """Try a form of each line in one trial. Return the lines that no form of theirs fits."""

        def losses(misfits: np.ndarray) -> np.ndarray:
            return np.bincount(owners[owners >= 0], misfits[owners >= 0], len(self.best))

        least, ended = losses(misfits), []
        pending = {line: self._proposals(line) for line in self.doubtful[least[self.doubtful] > 0]}
        while pending and budget > 0:
            trial, budget = self.best.copy(), budget - self._cost - _PER_LINE * len(pending)
            for line in list(pending):
                if (form := next(pending[line], None)) is not None:
                    trial[line] = form
                elif pending.pop(line) and self.ways.every(line) is not None:
                    ended.append(line)
            loss = losses(self.misfits(trial))
            for line in [line for line in pending if loss[line] < least[line]]:
                self.best[line], least[line] = trial[line], loss[line]
                if not loss[line]:
                    self._hit = trial[line]
                    del pending[line]
        return ended

    def _in_turn(self, budget: int) -> None:
        """Lower the total misfit, by one rule for all lines and then by changing one at a time."""

        def trials() -> Iterator[np.ndarray]:
            for forms in zip(*map(self._guesses, self.doubtful), strict=True):
                yield self._with(dict(zip(self.doubtful, forms, strict=True)))
            before = np.inf
            while least < before:
                before = least
                for line in self.doubtful:
                    forms = self.ways.near(line, self.best[line])
                    yield from (self._with({line: form}) for form in forms)

        least = self.misfits(self.best).sum()
        for trial in itertools.islice(trials(), budget // self._cost):
            if not least:
                break
            if (trial != self.best).any() and (loss := self.misfits(trial).sum()) < least:
                self.best[:], least = trial, loss

    def _with(self, forms: Mapping[int, np.ndarray]) -> np.ndarray:
        """Return the best lines, with those of these forms that are valid."""
        trial = self.best.copy()
        for line, form in forms.items():
            trial[line] = form if self.ways.is_valid(line, form) else trial[line]
        return trial

    def _proposals(self, line: int) -> Iterator[np.ndarray]:
        """Yield valid forms of a line, each once. A kernel tends to break like ties alike."""
        seen = {self.best[line, : self.ways.count].tobytes()}
        for own in self._forms(line):
            for form in (own,) if self._hit is None else (self._hit, own):
                key = form[: self.ways.count].tobytes()
                if key not in seen and self.ways.is_valid(line, form):
                    seen.add(key)
                    yield form

    def _forms(self, line: int) -> Iterator[np.ndarray]:
        """Yield guesses, then small changes for as long as they help, and then every form."""
        yield from self._guesses(line)
        before = None
        while not np.array_equal(before, self.best[line]):  # type: ignore[arg-type]
            before = self.best[line].copy()
            yield from self.ways.near(line, self.best[line])
        yield from self.ways.every(line) or ()

    def _guesses(self, line: int) -> Iterator[np.ndarray]:
        yield self.ways.as_written[line]
        yield from (self.ways.guided(line, hint[line]) for hint in self._hints)

    @cached_property
    def _hints(self) -> list[np.ndarray]:
        """A kernel may favour the first or the last. An output like the keys shows what it kept."""
        shape = self.choice.args[0].shape if self.choice.kind == "argsort" else self.choice.shape
        hints = [np.broadcast_to(np.arange(self.best.shape[1]) + 1.0, self.best.shape)]
        for actual in (problem.inputs[ACTUAL] for problem in self.problems):
            if actual.size == self.best.size:
                x = as_lines(self.choice, np.asarray(actual).astype(float).reshape(shape))
                is_kept = (x != 0) & (abs(x) < alternatives.LEAST_MASK)
                hints += [np.where(is_kept, 1.0, -1.0), abs(x) + 1]
        return [sign * hint for hint in hints for sign in (1, -1)]


def _searched(
    problems: list[Problem], choices: Sequence[Node], thorough: Sequence[Node]
) -> tuple[dict[Node, _Search], np.ndarray]:
    """Return a search for each choice in doubt until all fits, and the elements still outside."""
    first = min(problems, key=lambda problem: problem.store.format.is_integer)
    budget = first.but(level=Level.DECLARED).budget(others=[problem.root for problem in problems])
    exact, searches, misfits = Evaluator(first.inputs, budget), {}, np.zeros(0)
    for choice in choices:
        narrow = exact.but(interpreter=_AsWritten())
        args, rounded = [*map(exact, choice.args)], [narrow(arg).value for arg in choice.args]
        if (ways := alternatives.alternatives(choice, args, rounded)).in_doubt().any():
            search = searches[choice] = _Search(problems, exact, choice, ways)
            misfits = search.run(len(choices) == 1, choice in thorough)
            made = search.given(search.best).known[choice]
            exact = exact.but(known={**exact.known, choice: made})
            if not misfits.any():
                break
    return searches, misfits > 0


def _rewritten(problems: Problems, change: Callable[[Node, Node], Node]) -> Problems:
    """Return the problems with one `rewrite` of all their graphs, which may share nodes."""
    roots = rewrite([problem.root for problem in problems.values()], change)
    pairs = zip(problems.items(), roots, strict=True)
    return {name: problem.but(root=root, rows=None) for (name, problem), root in pairs}


@np.errstate(all="ignore")
def _with_the_kernels_choices(problems: Problems) -> Problems:
    """Return problems whose settled choices are the kernel's, where they can be found."""
    host = [
        problem.but(inputs={name: native(tensor) for name, tensor in problem.inputs.items()})
        for problem in problems.values()
    ]
    roots = [problem.root for problem in host]
    choices = [node for node in walk(roots) if node.name == SETTLED and node.args]
    # At first the earlier choices get only guesses, since the misfit may be due to the last.
    searches, is_outside = _searched(host, choices, thorough=choices[-1:])
    if is_outside.any() and len(choices) > 1:
        searches, is_outside = _searched(host, choices, thorough=choices)
    if not searches:
        return problems
    unjudged, unsettled = np.zeros_like(is_outside), {}
    for choice, search in searches.items() if is_outside.any() else ():
        lines = np.setdiff1d(search.doubtful, search.exhausted).astype(np.int64)
        if _SEVERAL not in (blamed := search.owners(lines)[is_outside]):
            lines = np.intersect1d(lines, blamed)
        unsettled[choice] = lines
        unjudged |= search.reached(lines) > 0

    def change(old: Node, new: Node) -> Node:
        """Lines that need no constant keep their nodes, so that a fault can be sought in them."""
        if (search := searches.get(old)) is None:
            return new
        is_open = np.isin(np.arange(len(search.best)), unsettled.get(old, ()))
        is_changed = (search.best != search.ways.ours).any(1)
        found, doubted = constant(from_lines(old, search.best).astype(np.int64)), new.but(name="")
        for lines, node in ((is_changed, found), (is_open, doubted)):
            if lines.any():
                mask = from_lines(old, lines[:, None]).astype(np.int8)
                new = apply("where", constant(mask), node, new)
        return new

    ends = list(itertools.accumulate(root.size for root in roots))
    parts = zip(_rewritten(problems, change).items(), np.split(unjudged, ends[:-1]), strict=True)
    return {name: _unjudged_at(problem, mask) for (name, problem), mask in parts}


def _unjudged_at(problem: Problem, mask: np.ndarray) -> Problem:
    """Return the problem with an infinite budget where a flat mask is true."""
    if not mask.any():
        return problem
    root = problem.root
    deviation = broadcast(UNKNOWN**0.5, root.shape)
    anything = Node("opaque", (root, deviation), root.shape, name="a choice")
    is_open = constant(mask.reshape(root.shape).view(np.int8))
    return problem.but(root=apply("where", is_open, anything, root))
