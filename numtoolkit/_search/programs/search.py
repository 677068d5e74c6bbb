"""Try changes to a program on a part of a failing output, and confirm the best on the whole."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from numtoolkit._hypotheses.fault import Fault
from numtoolkit._hypotheses.programs.change import Change, Fit, in_every_turn
from numtoolkit._hypotheses.programs.sampled_output import SampledOutput
from numtoolkit._search.programs.confirming import holds_elsewhere, holds_on_sample, on_the_whole
from numtoolkit._search.programs.fitting import fitted
from numtoolkit._search.programs.weighing import MENDED, Candidate, weigh, weigh_widened

# In nats.
_TIE = 1.0
_BEYOND_CHANCE = 8.0  # what a model must gain over its rarity, as a thousand are tried
_DECISIVE = 1.5  # of rarity, past which nothing can overtake a model that leaves only rounding

_LEAST_LEAD = 6  # the factor by which the first of two causes must shrink the errors
_MOST_PASSES = 8  # over the whole output
# A proposal may not suit every node, as when an index leaves its tensor.
_UNSUITED = (ValueError, IndexError, StopIteration)

Proposal = tuple[Fault, Change | Fit]


@dataclass
class Search:
    sampled: SampledOutput
    deadline: float
    favoured: Collection[str] = ()  # causes that win a tie
    tried: Counter[str] = field(default_factory=Counter)  # models, by cause
    nearest: Candidate | None = None  # of those that explain only a part
    leading: Candidate | None = None  # the one that shrinks the errors most, for its rarity
    timed_out: bool = False

    def run(self, faults: Iterable[Fault]) -> list[Candidate]:
        """The best explanation, and then one for each other cause that does as well."""
        exact: list[Proposal] = []
        loose: list[tuple[Fault, Change]] = []
        for fault in faults:
            with suppress(*_UNSUITED):
                proposals = () if self._is_late() else in_every_turn(fault.changes(self.sampled))
                for one in itertools.takewhile(lambda _: not self._is_late(), proposals):
                    if isinstance(one, Change) and one.least_use is not None:
                        loose.append((fault, one))
                    else:
                        exact.append((fault, one))
        costly: list[Proposal] = []
        found = self._confirmed(self._screened(exact, costly))
        found = found or self._confirmed(self._screened(costly, None))
        if found or not self.sampled.is_imprecise_throughout:
            return found
        return self._confirmed(self._widened(loose))

    def _is_late(self) -> bool:
        self.timed_out = self.timed_out or time.monotonic() > self.deadline
        return self.timed_out

    def _screened(
        self, proposals: list[Proposal], costly: list[Proposal] | None
    ) -> Iterator[Candidate]:
        """Those that are slow to try are put off, if there is a `costly` to take them."""
        enough = math.inf
        for fault, proposal in sorted(proposals, key=lambda pair: pair[1].rarity):
            if proposal.rarity > enough or self._is_late():
                break
            with suppress(*_UNSUITED):
                if (
                    costly is not None
                    and isinstance(proposal, Change)
                    and self.sampled.is_costly(proposal)
                ):
                    costly.append((fault, proposal))
                    continue
                changes = (
                    fitted(proposal, self.sampled) if isinstance(proposal, Fit) else [proposal]
                )
                for one in (weigh(self.sampled, fault, change) for change in changes):
                    self.tried[fault.cause] += 1
                    if one.left <= 1 - MENDED and one.cost < -_BEYOND_CHANCE:
                        yield replace(one, cost=one.cost - _TIE * (fault.cause in self.favoured))
                    if one.is_tight and holds_elsewhere(self.sampled, one):
                        enough = min(enough, max(one.change.rarity, proposal.rarity) + _DECISIVE)
                    if _lead(one) > _lead(self.leading):
                        self.leading = one
                    is_nearer = one.left < (self.nearest.left if self.nearest else 0.5)
                    self.nearest = one if is_nearer and not one.change.fingerprint else self.nearest

    def _widened(self, proposals: list[tuple[Fault, Change]]) -> Iterator[Candidate]:
        for fault, change in proposals:
            with suppress(*_UNSUITED):
                if not self._is_late():
                    self.tried[fault.cause] += 1
                    yield from filter(None, [weigh_widened(self.sampled, fault, change)])

    def _confirmed(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Once time is up, the best so far still gets its pass."""
        sampled, passes = self.sampled, 0
        found: list[Candidate] = []
        for one in sorted(candidates, key=lambda one: one.cost):
            is_over = passes >= _MOST_PASSES or (passes and self._is_late())
            if is_over or (found and one.cost > found[0].cost + _TIE):
                break
            if any(one.fault is other.fault for other in found):
                continue
            with suppress(*_UNSUITED):
                is_loose = one.change.least_use is not None
                if is_loose or (holds_on_sample(sampled, one) and holds_elsewhere(sampled, one)):
                    passes += 1
                    errors = on_the_whole(sampled, sampled.output, sampled.errors, one)
                    found += [replace(one, errors=errors)] * (not errors._summary.outside)
        return found


def _lead(one: Candidate | None) -> float:
    if one is None or one.shrinks < _LEAST_LEAD:
        return -math.inf
    return math.log(one.shrinks) - 0.02 * one.change.rarity
