"""Try other inputs: bisect a case, hunt for failures, sweep a list, and estimate flakiness."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from numtoolkit._api.judging import require_case
from numtoolkit._case.case import Case
from numtoolkit._case.live import Kernel, require_kernel
from numtoolkit._engine.threads import progress_bar
from numtoolkit._errors import InputError, checked_count, checked_seconds, unknown
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import FLOAT32, format_of
from numtoolkit._hunting.cases import EXAMPLE, Variations, trials_of
from numtoolkit._hunting.families import FAMILIES
from numtoolkit._hunting.survey import estimate, survey
from numtoolkit._importers.function import Function, as_function
from numtoolkit._ops.definition import Op
from numtoolkit._process import interruptible
from numtoolkit._results.bisection import Bisection, Cut
from numtoolkit._results.sweep import Flakiness, Sweep
from numtoolkit._shrinking.search import shrink


@interruptible
def bisect(
    case: Case,
    kernel: Kernel | None = None,
    *,
    calls: int = 1000,
    seconds: float = 300.0,
    progress: bool = True,
) -> Bisection:
    """Shrink a failing case to the smallest input found that fails for the same cause.

    Without a `kernel`, the failing row is cut from the dump, and then shrunk against the model
    that replays it. When `calls` or `seconds` run out, or on an interrupt, the best so far is kept.
    """
    calls, seconds = checked_count("calls", calls), checked_seconds(seconds)
    with progress_bar(progress, calls, "call") as bar:

        def show(step: Cut) -> None:
            left = f"{step.elements:,} elements, {step.nonzero:,} non-zero"
            bar.set_postfix_str(left, refresh=False)
            bar.update(step.calls - bar.n)

        return shrink(require_case(case), kernel, calls=calls, seconds=seconds, on_step=show)


@interruptible
def sweep(
    cases: Iterable[Case],
    kernel: Kernel | None = None,
    *,
    seconds: float = math.inf,
    progress: bool = True,
) -> Sweep:
    """Run each case through `kernel`, investigate it, and group the failures by cause.

    Without a kernel, each case's own `actual` is judged, or else the package's JAX kernel runs.
    """
    if not isinstance(cases, Iterable) or isinstance(cases, str):
        raise InputError(f"`cases` is a {type(cases).__name__}. Pass a list of nt.Case.")
    kernel, seconds = None if kernel is None else require_kernel(kernel), checked_seconds(seconds)
    total = len(cases) if isinstance(cases, Sized) else None
    found = survey(map(require_case, cases), total, kernel, seconds, progress)
    if not (found.rows or found.stopped_by):
        raise InputError("There is no case to sweep. Check the filter that made the list.")
    return found


@interruptible
def hunt(
    op: str | Op | Case,
    kernel: Kernel,
    dtypes: object = None,
    *,
    shapes: Iterable[Sequence[int]] | None = None,
    families: str | Iterable[str] | None = None,
    seed: int = 0,
    seconds: float = 300.0,
    progress: bool = True,
    **params: Any,
) -> Sweep:
    """Look for inputs on which `kernel` fails, among shapes around tile boundaries.

    For a function, `op` is any case of it, whose lengths are then varied. `dtypes` is the inputs'
    type, or a list of them. `shapes` and `families` of values replace the usual ones. Other
    keywords are the op's parameters. A correct kernel yields no finding.
    """
    formats = [] if dtypes is None else [format_of(one) for one in _listed("dtypes", dtypes)]
    usual = [EXAMPLE] if isinstance(op, Case) else list(FAMILIES)
    names = usual if families is None else _listed("families", families)
    for name in names:
        if name not in (known := dict.fromkeys([*usual, *FAMILIES])):
            raise unknown("family", name, known)
    sizes = None if shapes is None else [_shape(shape) for shape in _listed("shapes", shapes)]
    seed, seconds = checked_count("seed", seed, 0), checked_seconds(seconds)
    varied: Mapping[str, tuple[str, int]] = {}
    if not isinstance(op, Case) and (formula := as_function(op)._formula):
        trials = trials_of(formula, kernel, formats or [FLOAT32], sizes, names, seed, params)
    else:
        variations = Variations(_example(op, sizes, params), seed)
        trials, varied = variations.trials(formats or [None], names), variations.varied
    cases = (make() for make in trials)
    found = survey(cases, len(trials), require_kernel(kernel), seconds, progress, quick=True)
    if not (found.rows or found.stopped_by):
        raise InputError(
            f"No family among {names} has a right answer within range for this op and type. "
            "Leave `families` out, or give a wider output type as `to`."
        )
    return replace(found, _varied=varied)


def _example(op: object, shapes: object, params: Mapping[str, Any]) -> Case:
    if not isinstance(op, Case):
        raise InputError(
            "A function does not say which inputs it takes, so a hunt needs an example: "
            "nt.hunt(nt.Case(function, inputs), kernel)."
        )
    if not op._is_function:
        raise InputError(f"A hunt of {op.op} makes its own inputs. Pass the op, and not a case.")
    if not op._has_code:
        raise InputError(
            f"{op.op} comes from a case file, whose program holds only for its own shapes. Make "
            "a case of the function itself: nt.Case(function, case.inputs, **case.params)."
        )
    for name in params if shapes is None else ["shapes"]:
        raise InputError(f"A hunt of a function takes `{name}` from its example. Set it there.")
    return op


@interruptible
def flakiness(
    op: str | Op | Function | Callable[..., Any],
    draw: Callable[[np.random.Generator], Mapping[str, Array]],
    kernel: Kernel | None = None,
    *,
    tolerance: tuple[float, float] | str,
    expected: Kernel | None = None,
    trials: int = 1000,
    seed: int = 0,
    progress: bool = True,
    **params: Any,
) -> Flakiness:
    """Run a test on random inputs many times, with `kernel` and with a correct kernel.

    `draw(rng)` gives the inputs as the test makes them. `expected` is a kernel for what the test
    compares with; by default that is the correctly rounded result.
    """
    if not callable(draw):
        raise InputError(
            f"`draw` is a {type(draw).__name__}, but must make new inputs for each trial: "
            "lambda rng: {'x': rng.random(8, np.float32)}."
        )
    if tolerance is None:
        raise InputError("Give the test's `tolerance`: (rtol, atol), or a name such as 'torch'.")
    trials = checked_count("trials", trials)
    rng = np.random.default_rng(checked_count("seed", seed, 0))
    cases = (Case(op, draw(rng), tolerance=tolerance, **params) for _ in range(trials))
    with progress_bar(progress, trials, "trial") as bar:
        return estimate(cases, kernel, expected, bar.update)


def _listed(name: str, given: Any) -> list[Any]:
    listed = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not listed:
        raise InputError(f"`{name}` is empty. Give at least one, or leave it out.")
    return listed


def _shape(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or isinstance(shape, str):
        raise InputError(f"`shapes` holds {shape!r}, but must list shapes, as in [(4, 1025)].")
    return tuple(checked_count("a length in `shapes`", length) for length in shape)
