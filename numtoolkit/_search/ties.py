"""Settle a tie between causes, by running the live kernel on inputs where they differ."""

from collections.abc import Iterator

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, with_output_of
from numtoolkit._engine.tensors import native
from numtoolkit._errors import InputError
from numtoolkit._floats.formats import format_of
from numtoolkit._floats.rounding import encode, round_to
from numtoolkit._measure.check import check_case
from numtoolkit._search import weighing
from numtoolkit._search.diagnosis import has_cause
from numtoolkit._search.search import Explanation

_LARGEST_PROBE = 1 << 24


def _probes(case: Case) -> Iterator[Case]:
    """The same shapes and types, since kernels choose their path by those, with other values."""
    rng = np.random.default_rng(0)

    def like(tensor: np.ndarray, values: np.ndarray) -> np.ndarray:
        fmt = format_of(tensor.dtype)
        return tensor if fmt.is_integer else encode(round_to(values, fmt, saturate=True), fmt)

    changes = (
        lambda x: rng.permutation(x.ravel()).reshape(x.shape),
        lambda x: like(x, -x.astype(float)),
        lambda x: like(x, np.asarray(rng.normal(size=x.shape))),
        lambda x: like(x, np.asarray(rng.uniform(0.5, 2, x.shape))),
        lambda x: like(x, np.asarray(rng.normal(size=x.shape) * 100)),
    )
    for change in changes * 2:
        inputs = {name: np.asarray(change(native(t))) for name, t in case.inputs.items()}
        yield case._replace(inputs=inputs, expected=None, tolerance=None)


def _predicts(explanation: Explanation, probe: Case) -> bool:
    hypothesis = explanation.hypothesis
    check = check_case(probe)
    if not hypothesis.is_portable or probe.indices is not None:
        return check.passed or has_cause(check, [str(hypothesis.cause)])
    tally = weighing.confirm(probe._plan.problem, hypothesis, failing_share=0)
    return tally.unexplained <= weighing.LEFT_OVER * check.outside


def settle(
    case: Case, tied: tuple[Explanation, ...], kernel: Kernel
) -> tuple[tuple[Explanation, ...], list[str]]:
    """The explanations that also predict the kernel on other inputs, and what to say about it."""
    if len(tied) < 2 or max(tensor.size for tensor in case.inputs.values()) > _LARGEST_PROBE:
        return tied, []
    left, calls = tied, 0
    for probe in _probes(case):
        try:
            probe = with_output_of(kernel, probe)
        except InputError as error:
            return left, [f"The kernel could not be used to settle the tie. {error}"]
        calls += 1
        left = tuple(e for e in left if _predicts(e, probe)) or left
        if len(left) == 1:
            break
    beaten = ", ".join(str(e.hypothesis.cause) for e in tied if e not in left)
    outcome = f"ruled out {beaten}" if beaten else "did not settle the tie"
    return left, [f"Running the kernel on {calls} other input{'s' * (calls > 1)} {outcome}."]
