"""From a case to a finding."""

import math

from numtoolkit._analysis.check import judge_case
from numtoolkit._analysis.finding import Finding, Verdict
from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel


def investigate_case(case: Case, kernel: Kernel | None, seconds: float | None) -> Finding:
    judgement = judge_case(case)
    summary, fmt = judgement.comparison._summary, case._plan.problem.store.format
    small = summary.error_norm < math.sqrt(fmt.epsilon) * summary.reference_norm
    verdict: Verdict = "rounding" if judgement.passed else "imprecise" if small else "wrong"
    share = judgement.comparison.correctly_rounded
    return Finding(
        verdict, None if judgement.passed else "unexplained", judgement._headline(), None, share,
        share, "", None, None, (), (), False, None, None, _judgement=judgement, _model=None,
    )  # fmt: skip
