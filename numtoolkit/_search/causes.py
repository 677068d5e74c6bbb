"""The search for causes, whatever the op.

An output can be read in two ways. As one formula, a kernel's very bits can be replayed. As nodes,
a change can be tried at any step. The reading that the check used comes first. Unless that settles
the matter, the other has its turn, and the better evidence wins.
"""

import time
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel
from numtoolkit._case.plan import fused_plan
from numtoolkit._engine.programs.boxes import whole
from numtoolkit._engine.programs.problem import work_of
from numtoolkit._floats.store import Store
from numtoolkit._graph.nodes import Origin, walk
from numtoolkit._measure.check import check_case
from numtoolkit._results.check import Check
from numtoolkit._results.investigation import Investigation
from numtoolkit._search import replay_findings, rivalry, unit_findings
from numtoolkit._search.diagnosis import DEFAULT_SECONDS, has_cause
from numtoolkit._search.programs import findings as change_findings

_MOST_WORK = 1 << 25  # elements over all nodes; unlike a formula, they keep their output whole


def find(
    case: Case, check: Check, kernel: Kernel | None, seconds: float, explains: bool
) -> list[Investigation]:
    """A finding for each cause, or one that says how well a healthy kernel fits."""
    deadline = time.monotonic() + seconds
    found = _in_one_reading(case, check, kernel, seconds, explains)
    for output in check._outputs:
        own = [one for one in found if one._check._output == output and one.cause]
        if not own or rivalry.is_settled(own) or time.monotonic() > deadline:
            continue
        if (other := _read_otherwise(check, output)) is None:
            continue
        rivals = _in_one_reading(
            other.case, other, None, deadline - time.monotonic(), explains=False
        )
        if rivalry.outweighs(rivals, own):
            place = found.index(own[0])
            found = [one for one in found if one not in own]
            found[place:place] = [_retold(rival, check._about(output), own) for rival in rivals]
    return found


def shows_again(finding: Investigation, check: Check, output: str) -> bool:
    """Whether an output of another case has the finding's cause, or one that tied with it.

    Only those are tried, and in the way that found them. A change must be at the same step.
    """
    if finding.cause == "stray_write":
        return bool(check.stray_writes)
    if output in finding._check._wrong_types:
        return output in check._wrong_types
    if finding.cause == "unexplained":
        return bool(check._outputs[output].outside)
    rivals = [other.cause for other in finding.alternatives]
    causes = [str(finding.cause), *rivals]
    read = (
        check if finding._by_changes != bool(check.case._plans) else _read_otherwise(check, output)
    )
    if read is None or not finding._by_changes:
        return read is not None and has_cause(read, causes)
    found = _changed(read, output, causes)
    return found is not None and (found.cause in rivals or found.step == finding.step)


def _changed(check: Check, output: str, causes: Collection[str]) -> Investigation | None:
    if not check._has_errors:
        return None
    alone = replace(check._about(output), _outputs={output: check._outputs[output]})
    found = change_findings.find(alone, DEFAULT_SECONDS, causes)
    return next((finding for finding in found if finding.cause in causes), None)


def _in_one_reading(
    case: Case, check: Check, kernel: Kernel | None, seconds: float, explains: bool
) -> list[Investigation]:
    if not case._plans:
        return list(change_findings.find(check, seconds, explains=explains))
    search = partial(replay_findings.find, kernel=kernel, seconds=seconds)
    return unit_findings.find(case, check, search, explains)


def _read_otherwise(check: Check, output: str) -> Check | None:
    """Of that output alone. None unless it can be read the other way, and fails in both."""
    case = check.case
    if not check._outputs[output].outside:
        return None
    if (plan := case._plans.get(output)) is None:
        fused = fused_plan(case._problem, output)
        other = None if fused is None else case._with_plans({output: fused})
    else:
        store, root = plan.problem.store, case._program.outputs[output]
        is_plain = store == Store(store.format) and plan.problem.formula == plan.strict
        fits = is_plain and len(case._plans) == 1 and work_of(root, whole(root.shape)) <= _MOST_WORK
        other = case._with_plans({}) if fits else None
    read = None if other is None else check_case(other)
    return read if read is not None and read.outside else None


def _retold(finding: Investigation, check: Check, own: list[Investigation]) -> Investigation:
    """As a finding about the case that the user has."""
    blamed = (one.step for one in (finding, *own) if one.cause == finding.cause and one.step)
    return replace(
        finding,
        detail=change_findings.in_which(check) + finding.detail,
        observations=(*change_findings.about_outputs(check.case, check), *finding.observations),
        output=check._output or None,
        step=next(blamed, None) or _only_step(check),
        _check=check,
        _model=None,
    )


def _only_step(check: Check) -> Origin | None:
    """A replay is of the whole formula, so it can blame a step only if there is no other."""
    nodes = walk([check.case._program.outputs[check._output]])
    first, *others = {node.origin for node in nodes if node.args} or {None}
    return None if others else first
