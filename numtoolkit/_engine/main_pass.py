"""Choose where the main pass runs: wherever it will be done sooner."""

import importlib.util
import math
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from numtoolkit._engine.device import has_gpu, suits_xla
from numtoolkit._engine.host.passes import over_verdicts, summarise_on_host
from numtoolkit._engine.host.screen import screen_on_host
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.screening import Bias, most_doubtful_rows
from numtoolkit._engine.sources import Box
from numtoolkit._engine.summary import Summary
from numtoolkit._engine.verdicts import Judged
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import format_of

DEVICE_VARIABLE = "NUMTOOLKIT_DEVICE"

# Rough costs in seconds, from docs/performance.md. Only their order of magnitude matters.
_START_JAX = 3.0
_COMPILE = 1.5
_LAUNCH = 1e-3
_UPLOAD_PER_BYTE = 1e-10
_HOST_PER_STEP = 1e-9  # for each element and node; judging an element counts as four more
_HOST_PER_MULTIPLY_ADD = 2e-11
_PATIENCE = 2e-2
_PATIENCE_OF_A_TEST = 1e-3  # which is run by the thousand

DIAGNOSED_IN_PLACE = 1 << 26  # elements
_FIRST_ROWS = 2  # of the doubtful ones, which are enough to show most faults

# For each kind of problem, the time that running it on the host has lost so far.
_regret: dict[Hashable, float] = {}


def summarise_problem(problem: Problem) -> Summary:
    """Reference, budget and statistics, in one pass."""
    if belongs_on_gpu(problem):
        from numtoolkit._engine.gpu.record import summarise_on_device

        summary = summarise_on_device(problem)
        # The device adds plain squares, which leave float64's range at about 1e±154.
        in_range = summary.error_norm < math.inf and summary.reference_norm < math.inf
        if in_range and not 0 < summary.max_absolute_error < 1e-140:
            return summary
    return summarise_on_host(problem)


def bias_if_usual(problem: Problem, by_row: bool) -> Bias | None:
    """None unless every element is sure to be inside the budget for unsorted terms.

    No axis may be empty. The rows that lean are counted only with `by_row`.
    """
    typical = problem.but(outlook="typical")
    if belongs_on_gpu(typical, _PATIENCE_OF_A_TEST):
        from numtoolkit._engine.gpu.screen import screen_on_device

        screening = screen_on_device(typical)
    else:
        screening = screen_on_host(typical, by_row)
    if screening is None:
        return None
    rows = screening.doubtful_rows
    affordable = rows[: most_doubtful_rows(problem)]
    for some in (affordable[:_FIRST_ROWS], affordable[_FIRST_ROWS:]):
        if some.size and _may_fail(typical, summarise_on_host(typical.rows(some))):
            return None
    is_settled = screening.is_complete and affordable.size == rows.size
    if not is_settled and _may_fail(typical, summarise_problem(typical)):
        return None
    return screening.bias if by_row else replace(screening.bias, leaning_rows=0, net_lean=0)


def has_unbounded(problem: Problem, summary: Summary) -> bool:
    """Return whether some element has a right answer, but a budget that is infinite."""
    return summary.unjudged > 0 and problem.store.format.has_nan and problem.store.format.has_zero


def _may_fail(problem: Problem, summary: Summary) -> bool:
    return summary.outside > 0 or has_unbounded(problem, summary)


def over_marks(
    problem: Problem, test: Callable[[Problem, Judged], Array]
) -> Iterator[tuple[Box, np.ndarray]]:
    """Each box of the output, and where in it `test` holds. That must run under JAX too."""
    if is_diagnosed_on_gpu(problem):
        from numtoolkit._engine.gpu.diagnosing import marks_on_device

        return marks_on_device(problem, test)
    return over_verdicts(problem, lambda box, judged: (box, np.asarray(test(problem, judged))))


def where_diagnosed(problem: Problem) -> Problem:
    return problem if is_diagnosed_on_gpu(problem) else problem.on_host()


def is_diagnosed_on_gpu(problem: Problem) -> bool:
    """Each pass of a diagnosis is compiled for its shape, which only a large tensor repays."""
    is_large = problem.elements_held >= DIAGNOSED_IN_PLACE
    return is_large and problem.is_resident and belongs_on_gpu(problem)


def forced_device() -> str:
    """What the user has asked for: "cpu", "gpu" or nothing."""
    choice = os.environ.get(DEVICE_VARIABLE, "").strip().lower()
    if choice not in ("", "cpu", "gpu"):
        raise InputError(
            f"{DEVICE_VARIABLE}={choice!r} names no device. Set it to cpu or gpu, or unset it."
        )
    if choice == "gpu" and not has_gpu():
        raise InputError(
            f"{DEVICE_VARIABLE}=gpu, but JAX finds no GPU. "
            "Install numtoolkit's `cuda` extra, or unset the variable."
        )
    return choice


def belongs_on_gpu(problem: Problem, patience: float = _PATIENCE) -> bool:
    """Tensors on a GPU are downloaded only if the host will take less than `patience` seconds."""
    choice = forced_device()
    if (
        choice == "cpu"
        or problem.carrier != np.float64
        or 0 in problem.shape
        or problem.spans_devices
        or not all(suits_xla(format_of(s.dtype)) for s in problem.sources.values())
    ):
        return False
    if choice == "gpu":
        return True
    saving = _seconds_saved(problem)
    is_due = (problem.is_resident and saving > patience) or _repays_compiling(problem, saving)
    return is_due and _jax_has_plugin() and has_gpu()


def _seconds_saved(problem: Problem) -> float:
    sources = problem.sources.values()
    on_host = problem.elements_held * _HOST_PER_STEP * (len(problem.formula.nodes) + 4)
    if problem.is_contraction:
        on_host += math.prod(problem.shape) * _HOST_PER_MULTIPLY_ADD
    transfer = _UPLOAD_PER_BYTE * sum(math.prod(s.shape) * s.dtype.itemsize for s in sources)
    return float(on_host - _LAUNCH + (transfer if problem.is_resident else -transfer))


def _repays_compiling(problem: Problem, saving: float) -> bool:
    """Like renting skis: pay for the compiler once going without it has cost as much."""
    if saving <= 0:
        return False
    family = tuple(size.bit_length() // 2 for size in problem.shape)
    types = (source.dtype for source in problem.sources.values())
    kind = problem.formula, family, problem.axes, problem.store, *types
    _regret[kind] = _regret.get(kind, 0.0) + saving
    return _regret[kind] > _COMPILE + (0 if "jax" in sys.modules else _START_JAX)


@cache
def _jax_has_plugin() -> bool:
    """JAX reaches a GPU through a plugin. Looking for one is far quicker than importing JAX."""
    return importlib.util.find_spec("jax_plugins") is not None
