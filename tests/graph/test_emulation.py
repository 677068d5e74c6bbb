"""A node's numerics give the bits of a kernel that is written out in NumPy."""

import numpy as np
import pytest

from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._floats.formats import FLOAT32
from numtoolkit._graph import build
from numtoolkit._graph.nodes import constant
from numtoolkit._graph.numerics import SERIAL
from numtoolkit._interpreters.emulation import Emulation


def truncated_running_totals(x):
    totals = [np.zeros(len(x), np.float32)]
    for column in x.T:
        exact = totals[-1].astype(float) + column
        nearest = exact.astype(np.float32)
        totals.append(np.where(nearest > exact, np.nextafter(nearest, np.float32(0)), nearest))
    return np.stack(totals[1:], 1)


@pytest.mark.parametrize("length", [5, 300])
def test_a_rounding_mode_holds_for_every_addition(length):
    x = np.random.default_rng(0).random((8, length), np.float32)
    truncating = {"accumulator": FLOAT32, "order": SERIAL, "rounding_mode": "toward_zero"}
    evaluate, totals = Evaluator({}, Emulation(FLOAT32)), truncated_running_totals(x)
    total, scan = build.reduce("sum", constant(x), 1), build.scan("sum", constant(x), 1)
    np.testing.assert_array_equal(evaluate(total.using(**truncating)).value, totals[:, -1:])
    np.testing.assert_array_equal(evaluate(scan.using(**truncating)).value, totals)
