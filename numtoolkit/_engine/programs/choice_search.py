"""Search the choices in doubt for those that the kernel made.

An element behind such a choice passes only if valid choices are found that give it. If all were
tried in vain it fails, and if there are too many to try it is left unjudged.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from numtoolkit._arithmetic.budget import Estimate
from numtoolkit._arithmetic.variance import SETTLED, Level, Spread, Values
from numtoolkit._engine.programs import alternatives
from numtoolkit._engine.programs.alternatives import Jumps, Orders, as_lines, from_lines
from numtoolkit._engine.programs.boxes import Box, joint_demands, whole, work
from numtoolkit._engine.programs.problem import BOUND, ProgramProblem
from numtoolkit._engine.programs.tiling import Evaluator
from numtoolkit._engine.verdicts import judge
from numtoolkit._floats.rounding import round_to
from numtoolkit._program.stages import Stage, apply, table, walk

# Work is counted in elements, so that the verdict does not depend on the machine.
_MOST_WORK = 1 << 27  # for one pass over one choice
_PER_STAGE, _PER_LINE = 1 << 12, 1 << 10  # what Python adds to a trial
_NONE, _SEVERAL = -1, -2  # in place of the line that an element depends on
_WORST_MISFIT = 1e12  # of a NaN or an infinity


class _AsWritten(Values):
    def compute(self, stage: Stage, args: list[Spread]) -> Spread:
        if stage.kind == "declare" and stage.format is not None:
            return Spread(round_to(args[0].value, stage.format))
        return super().compute(stage, args)


@dataclass(eq=False)
class _Search:
    """The search for one choice. Earlier ones are fixed, and later ones are made our way."""

    problem: ProgramProblem
    evaluator: Evaluator
    choice: Stage
    ways: Orders | Jumps
    best: np.ndarray  # (lines, length)
    doubtful: np.ndarray  # the numbers of the lines
    exhausted: Sequence[int] = ()  # the lines that are sure to be wrong
    _hit: np.ndarray | None = None  # the last form that fitted a line

    def __post_init__(self) -> None:
        self.roots = [self.problem.stage_of(output) for output in self.problem.actual]
        self.start, known, after = self.best.copy(), self.evaluator.known, {self.choice}
        for stage in walk(self.roots):  # what the choice does not change is computed once
            if stage is not self.choice and after.intersection(stage.args):
                after.add(stage)
                for arg in stage.args:
                    if arg not in after and arg.args and arg.kind != "arrange":
                        known[arg] = whole(arg.shape), self.evaluator(arg)
        self._fix(self.best)
        asked = joint_demands({r: whole(r.shape) for r in self.roots}, lambda s, _: s in known)
        self._cost = work(asked) + _PER_STAGE * len(asked)

    def _fix(self, lines: np.ndarray) -> None:
        self.evaluator.known[self.choice] = _known(from_lines(self.choice, lines))

    def misfits(self, lines: np.ndarray) -> np.ndarray:
        """Return each output element's squared error, or zero where it is inside its budget."""
        self._fix(lines)
        found = []
        for (output, actual), root in zip(self.problem.actual.items(), self.roots, strict=True):
            spread = self.evaluator(root)
            formula = self.problem.as_formula(output, spread)
            bound = formula.sources[BOUND].tensor  # type: ignore[union-attr]
            judged = judge(formula, Estimate(spread.value, bound), np.asarray(actual))
            typical = np.square(judged.actual[np.isfinite(judged.actual)]).sum() / max(root.size, 1)
            error = np.fmin((judged.actual - spread.value) ** 2 / (typical or 1), _WORST_MISFIT)
            found.append(np.where(judged.outside & ~np.isnan(spread.value), error + 1e-12, 0))
        return np.concatenate(found, None, dtype=float)

    def reached(self, lines: np.ndarray, labels: np.ndarray | float = 1.0) -> np.ndarray:
        """Return the largest label of these lines that each output element depends on, or 0."""
        marks = np.zeros(self.best.shape)
        marks[lines] = np.reshape(labels, (-1, 1))
        roots = alternatives.dependence(
            self.roots, self.choice, table(from_lines(self.choice, marks))
        )
        evaluator = Evaluator(self.problem.inputs, known=dict(self.evaluator.known))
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
                elif pending.pop(line) and self.ways.every(line, self.start[line]) is not None:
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
        yield from self.ways.every(line, self.start[line]) or ()

    def _guesses(self, line: int) -> Iterator[np.ndarray]:
        yield self.ways.as_written[line]
        yield from (self.ways.guided(line, hint[line]) for hint in self._hints)

    @cached_property
    def _hints(self) -> list[np.ndarray]:
        """A kernel may favour the first or the last. An output like the keys shows what it kept."""
        shape = self.choice.args[0].shape if self.choice.kind == "rank" else self.choice.shape
        hints = [np.broadcast_to(np.arange(self.best.shape[1]) + 1.0, self.best.shape)]
        for actual in self.problem.actual.values():
            if actual.size == self.best.size:
                x = as_lines(self.choice, np.asarray(actual).astype(float).reshape(shape))
                is_kept = (x != 0) & (abs(x) < alternatives.LEAST_MASK)
                hints += [np.where(is_kept, 1.0, -1.0), abs(x) + 1]
        return [sign * hint for hint in hints for sign in (1, -1)]


def _known(value: np.ndarray) -> tuple[Box, Spread]:
    return whole(value.shape), Spread(value)


def _searched(
    problem: ProgramProblem, choices: Sequence[Stage], thorough: Sequence[Stage]
) -> tuple[dict[Stage, _Search], np.ndarray]:
    """Return a search for each choice in doubt until all fits, and the elements still outside."""
    arithmetic = problem.arithmetic(problem.program.outputs.values(), Level.DECLARED, on_gpu=False)
    exact, searches, misfits = Evaluator(problem.inputs, arithmetic), {}, np.zeros(0)
    narrow = replace(exact, arithmetic=_AsWritten())
    for choice in choices:
        args, rounded = [*map(exact, choice.args)], [narrow(arg).value for arg in choice.args]
        ways = alternatives.alternatives(choice, args, rounded)
        if len(doubtful := np.flatnonzero(ways.in_doubt(best := ways.ours.copy()))):
            own = replace(exact, known=dict(exact.known))
            searches[choice] = _Search(problem, own, choice, ways, best, doubtful)
            misfits = searches[choice].run(len(choices) == 1, choice in thorough)
            exact.known[choice] = own.known[choice]
            if not misfits.any():
                break
    return searches, misfits > 0


def with_the_kernels_choices(problem: ProgramProblem) -> ProgramProblem:
    """Return a problem whose settled choices are the kernel's, where they can be found."""
    host = problem.on_host
    roots = [host.stage_of(output) for output in host.actual]
    choices = [stage for stage in walk(roots) if stage.name == SETTLED and stage.args]
    with np.errstate(all="ignore"):
        # At first the earlier choices get only guesses, since the misfit may be due to the last.
        searches, is_outside = _searched(host, choices, thorough=choices[-1:])
        if is_outside.any() and len(choices) > 1:
            searches, is_outside = _searched(host, choices, thorough=choices)
    if not searches:
        return problem
    unjudged, unsettled = np.zeros_like(is_outside), {}
    for choice, search in searches.items() if is_outside.any() else ():
        lines = np.setdiff1d(search.doubtful, search.exhausted).astype(np.int64)
        if _SEVERAL not in (blamed := search.owners(lines)[is_outside]):
            lines = np.intersect1d(lines, blamed)
        unsettled[choice] = lines
        unjudged |= search.reached(lines) > 0

    def change(old: Stage, new: Stage) -> Stage:
        """Lines that need no table keep their steps, so that a fault can be sought in them."""
        if (search := searches.get(old)) is None:
            return new
        is_open = np.isin(np.arange(len(search.best)), unsettled.get(old, ()))
        is_changed = (search.best != search.start).any(1)
        found, doubted = table(from_lines(old, search.best).astype(np.int64)), new.but(name="")
        for lines, stage in ((is_changed, found), (is_open, doubted)):
            if lines.any():
                mask = from_lines(old, np.broadcast_to(lines[:, None], search.best.shape))
                new = apply("where", table(mask.astype(np.int8)), stage, new)
        return new

    ends = list(itertools.accumulate(root.size for root in roots))
    parts = zip(host.actual, roots, np.split(unjudged, ends[:-1]), strict=True)
    masks = {output: part.reshape(root.shape) for output, root, part in parts if part.any()}
    return host.but(program=host.program.rewritten(change), unjudged=masks)
