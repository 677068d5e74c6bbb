"""Settle a tie between causes, by running the live kernel on inputs where they differ."""

from collections.abc import Callable, Collection, Iterator
from typing import TypeAlias

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, with_output_of
from numtoolkit._engine.replaying import Replay
from numtoolkit._engine.tensors import native
from numtoolkit._errors import InputError
from numtoolkit._floats.formats import format_of
from numtoolkit._floats.rounding import encode, round_to
from numtoolkit._measure.check import check_case
from numtoolkit._results.check import Check
from numtoolkit._search.score import LEFT_OVER
from numtoolkit._search.search import Explanation
from numtoolkit._wording import counted

HasCause: TypeAlias = Callable[[Check, Collection[str]], bool]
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


def _predicts(explanation: Explanation, probe: Check, has_cause: HasCause) -> bool:
    """A model that holds no tensor of its own applies as it is to other inputs of these shapes."""
    trial, problem = explanation.trial, probe.comparison._problem
    is_own = all(leaf.kind == "input" or leaf.name for leaf in trial.model.leaves)
    if explanation.tally is None or not is_own or probe.case._program.follows_values:
        return probe.passed or has_cause(probe, [trial.fault.cause])
    model = trial.model.but(inputs=problem.inputs)
    tally = Replay(model, problem, trial.hypothesis.reads_unknown_memory).tally()
    return tally.unexplained <= LEFT_OVER * probe._own.outside


def settle(
    check: Check, tied: tuple[Explanation, ...], kernel: Kernel, has_cause: HasCause
) -> tuple[tuple[Explanation, ...], list[str]]:
    """Return the explanations that also predict the kernel on other inputs, and what to say."""
    case = check.case
    if len(tied) < 2 or max(tensor.size for tensor in case.inputs.values()) > _LARGEST_PROBE:
        return tied, []
    left, calls = tied, 0
    for probe in _probes(case):
        try:
            checked = check_case(with_output_of(kernel, probe))._about(check._output)
        except InputError as error:
            return left, [f"The kernel could not be used to settle the tie. {error}"]
        calls += 1
        left = tuple(e for e in left if _predicts(e, checked, has_cause)) or left
        if len(left) == 1:
            break
    beaten = ", ".join(e.trial.fault.cause for e in tied if e not in left)
    outcome = f"ruled out {beaten}" if beaten else "did not settle the tie"
    return left, [f"Running the kernel on {counted(calls, 'other input')} {outcome}."]
