"""The passes of a diagnosis over a whole tensor that is on a device."""

import contextvars
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._engine.boxes import Box
from numtoolkit._engine.evaluation import AWAITED, Delivery, Tile
from numtoolkit._engine.gpu.backend import Device, reducer
from numtoolkit._engine.gpu.verdicts import Outputs, in_groups
from numtoolkit._engine.passes import sweep
from numtoolkit._engine.plans import Room
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.tensors import own_jax_settings
from numtoolkit._engine.verdicts import Judged
from numtoolkit._floats.arrays import Array

FUSED = 1 << 26  # elements of a tile, of which XLA may hold a few float64 copies
_EXAMPLES = 8  # from each tile


def verdicts_on_device(problem: Problem, visit: Callable[[Box, Judged], Any]) -> Iterator[Any]:
    """Yield `visit(box, judged)` for each tile. Only what that turns to NumPy is downloaded."""
    judging = reducer(_judged, problem, is_small=False)
    for box, judged in sweep(problem, problem.budget(jnp), judging, backend=Device()):
        with own_jax_settings(), np.errstate(all="ignore"):
            found = visit(box, judged)
        yield found


def _judged(problem: Problem, tile: Tile) -> Judged:
    return Outputs.on(problem, tile).judged(problem)


def survey_on_device(problem: Problem, visit: Callable[[Judged], object]) -> bool:
    """Trace `visit` on the whole output as one tile. It must `deliver` what it finds.

    Return False, with nothing delivered, if the device lacks about 30 bytes for each element.
    """
    deliveries: list[Delivery] = []

    def survey(problem: Problem, tile: Tile) -> list[Array]:
        context = contextvars.copy_context()
        context.run(AWAITED.set, deliveries)
        context.run(visit, _judged(problem, tile))
        return [array for _, array in deliveries]

    device = Device(Room(sys.maxsize, sys.maxsize))
    surveyor = reducer(survey, problem, object())
    try:
        ((_, arrays),) = sweep(problem, problem.budget(jnp), surveyor, backend=device)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            return False
        raise
    for (take, _), array in zip(deliveries, arrays, strict=True):
        take(array)
    deliveries.clear()  # the compiled program outlives them
    return True


def counted(flags: Sequence[Array]) -> tuple[Array, Array]:
    """Return the count of each flag, and some places that have the last one, padded with -1."""
    places = jnp.where(flags[-1].ravel(), jnp.arange(flags[-1].size, dtype=np.int32), -1)
    examples = in_groups(places, -(-places.size // _EXAMPLES), -1).max(1)
    return jnp.stack([flag.sum(dtype=np.int32) for flag in flags]), examples
