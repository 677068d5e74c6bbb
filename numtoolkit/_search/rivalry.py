"""Which to believe, where replays and changes find different causes in one output."""

from collections.abc import Sequence

from numtoolkit._faults import FAULTS
from numtoolkit._hypotheses.fault import nothing
from numtoolkit._results.investigation import Investigation
from numtoolkit._search.findings import is_allowed
from numtoolkit._search.search import REPLAYED

Found = Sequence[Investigation]  # by one reading, the leading cause first

_TOLD_BY_SIZE = ("narrow_accumulator", "narrow_intermediate")  # when there is no model of them


def is_settled(found: Found) -> bool:
    """Whether the other reading need not be tried."""
    first = found[0]
    if (earlier := first.case._bisected_for) is not None:
        return first.cause == earlier
    if not first._by_changes:
        return any(map(_has_a_model, found))
    return (_is_beyond_replays(first) and first.support != "tied") or all(map(is_allowed, found))


def outweighs(rivals: Found, found: Found) -> bool:
    if not rivals or any(rival.cause in (None, "unexplained") for rival in rivals):
        return False
    first, are_replayed = found[0], all(rival.support == "replayed" for rival in rivals)
    if rivals[0].cause == first.case._bisected_for:  # a few numbers fit several causes
        return _strength(rivals) >= _strength(found)
    if not first._by_changes:
        if any(one.cause != "unexplained" for one in found):
            return are_replayed and not any(map(_has_a_model, found))
        # The replays have already judged the errors by their size, so that counts for nothing.
        return all(_has_a_model(rival) or rival.verdict != "imprecise" for rival in rivals)
    if {one.cause for one in found} == {rival.cause for rival in rivals}:
        return are_replayed and first.support != "replayed"
    is_fitted = rivals[0]._model is not None and rivals[0]._model.guessed > 0
    breaks_the_tie = any(tie.cause == rivals[0].cause for tie in first.alternatives)
    if is_fitted and _is_beyond_replays(first) and not breaks_the_tie:
        return _strength(rivals)[:2] > _strength(found)[:2]  # an imitation can give the bits too
    return _strength(rivals) >= _strength(found)  # among equals, the replays have ranked both


def _is_beyond_replays(finding: Investigation) -> bool:
    """A replay tells apart the causes that it knows, but could only imitate another."""
    return finding.cause in FAULTS and FAULTS[finding.cause].replays is nothing


def _has_a_model(finding: Investigation) -> bool:
    return finding.cause != "unexplained" and not finding._is_fingerprint


def _strength(found: Found) -> tuple[int, int, float]:
    """The weakest kind of evidence, then the fewer causes, then the bits that they give."""

    def kind(finding: Investigation) -> int:
        if finding.cause == "unexplained":
            return 0
        return 3 if _has_a_model(finding) else 1 if finding.cause in _TOLD_BY_SIZE else 2

    bits = min(found[-1].replay, REPLAYED) if _has_a_model(found[-1]) else 0.0
    return min(map(kind, found)), -len(found), bits
