"""Whether an output that is inside a wide budget deserves to pass. Tensors stay where they are."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from numtoolkit._engine.device import own_jax_settings
from numtoolkit._engine.programs.problem import BOUND, VALUE
from numtoolkit._engine.tensors import is_resident
from numtoolkit._floats.arrays import Array, namespace
from numtoolkit._results.comparison import Comparison

FEW_TELLING = 0.1  # the share of non-zero elements at which a useless budget still rejects zero
RUINED = 0.25  # a row's error, relative to its size
_MANY_ROWS = 0.25  # the share of rows that shows at which level a kernel works


@contextmanager
def _rows(errors: Comparison) -> Iterator[list[Array]]:
    """The true values, the bounds and the output, each as (rows, length)."""
    problem = errors._problem
    value, bound, actual = (problem.sources[n].tensor for n in (VALUE, BOUND, "actual"))  # type: ignore[union-attr]
    with own_jax_settings() if is_resident(value) else np.errstate(all="ignore"):
        tensors = value, bound, namespace(value).asarray(actual)
        yield [x.reshape(-1, errors.shape[-1] if errors.shape else 1) for x in tensors]


def admits_zeros(errors: Comparison) -> bool:
    least = errors._problem.store.format.smallest_subnormal / 2
    with _rows(errors) as (value, bound, _):
        size = abs(value)
        return bool((size > bound + least).sum() <= FEW_TELLING * (size > least).sum())


def is_unbounded(errors: Comparison) -> bool:
    """Return whether some element's budget is infinite."""
    with _rows(errors) as (_, bound, _):
        return bool((bound == np.inf).any())


def ruined_rows(errors: Comparison) -> np.ndarray:
    """Those whose error is a good part of their size, or of the typical row's."""
    typical = errors._summary.reference_norm / max(errors.size, 1) ** 0.5
    if errors.max_absolute_error <= RUINED * typical:
        return np.zeros(1, bool)
    with _rows(errors) as (value, _, actual):
        size = namespace(value).maximum((value * value).mean(1), typical**2)
        return np.asarray(((actual.astype(float) - value) ** 2).mean(1) > RUINED**2 * size)


def shows_the_level(tighter: Comparison, ruined: np.ndarray) -> bool:
    """Whether many rows meet this tighter budget, while a ruined one does not."""
    fmt = tighter._problem.store.format
    with _rows(tighter) as (value, bound, actual):
        stored = abs(value) * fmt.unit_roundoff + fmt.smallest_subnormal
        fails = np.asarray((abs(actual.astype(float) - value) > bound + stored).any(1))
        is_telling = np.asarray((value != 0).any(1))
    return bool(
        fails[ruined].any() and (~fails & is_telling).sum() >= _MANY_ROWS * is_telling.sum() > 0
    )
