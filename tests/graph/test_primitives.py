"""Each step's derivatives against finite differences of its values."""

import numpy as np
import pytest

from numtoolkit._graph.primitives import ELEMENTWISE, on_arrays

NUDGE = 1e-6
# `where` gives how far its result would jump, and `flush` passes errors on regardless.
SLOPED = sorted(
    {name for name, step in ELEMENTWISE.items() if step.derivatives} - {"where", "flush"}
)


@pytest.mark.parametrize("name", SLOPED)
def test_a_slope_is_the_derivative(name):
    step, rng = ELEMENTWISE[name], np.random.default_rng(list(name.encode()))
    operands = list(rng.uniform(-3, 3, (step.arity, 200)))
    with np.errstate(all="ignore"):
        value = step.compute(np, *operands)
        for place, derivative in enumerate(step.derivatives):
            above, below = (
                step.compute(np, *operands[:place], operands[place] + by, *operands[place + 1 :])
                for by in (NUDGE, -NUDGE)
            )
            want = (above - below) / (2 * NUDGE)
            got = np.broadcast_to(derivative(on_arrays(np), value, *operands), want.shape)
            is_defined = np.isfinite(want)
            assert is_defined.sum() > 30
            np.testing.assert_allclose(got[is_defined], want[is_defined], rtol=1e-5, atol=1e-7)
