"""Hunts, sweeps and flaky tests of functions."""

import numpy as np
import pytest
from support import tiled
from support.tiled import TILE, normal

import numtoolkit as nt


def short(function, axis):
    """The function, for lengths that keep a hunt quick."""

    def limited(**inputs):
        assert max(next(iter(inputs.values())).shape[axis:]) <= 65
        return function(**inputs)

    return limited


RAGGED = (17, 31, 33, 63, 65)
NORM = normal(x=(40, 6), weight=(6,), grad_output=(40, 6))


def test_a_hunt_reports_the_lengths_that_fail():
    case = nt.Case(nt.backward(short(tiled.rms_norm, 0)), NORM)
    found = nt.hunt(case, tiled.rms_norm_gradients_without_last_rows)
    assert [group.cause for group in found.findings] == ["dropped_elements"]
    assert found.failing_lengths == {"axis 0 of x": RAGGED, "axis 1 of x": ()}
    assert "axis 0 of x: fails at 17, 31, 33, 63 and 65; passes at 1, 2, 3, 7, 15, 16" in repr(
        found
    )


def test_a_correct_kernel_yields_no_finding():
    inputs = normal(q=(1, 4, 20, 8), k=(1, 2, 20, 8), v=(1, 2, 20, 8))

    def attention(q, k, v):
        assert q.shape[3] in (4, 8, 16)
        return tiled.attention(q, k, v)

    found = nt.hunt(
        nt.Case(short(attention, 2), inputs), tiled.flash, families=["example", "spike"]
    )
    assert found.passed
    assert {"spike, axis 2 of q, k and v at 65", "example, axis 1 of q at 14"} <= {
        row.name for row in found.rows
    }


def test_targets_are_drawn_for_each_length_and_types_are_replaced():
    inputs, seen = normal(logits=(3, 40)) | {"target": np.array([39, 0, 38])}, set()

    def kernel(logits, target):
        seen.add((logits.dtype.name, logits.shape[1], int(target.max())))
        return tiled.cross_entropy(logits, target)

    assert nt.hunt(nt.Case(short(tiled.cross_entropy, 0), inputs), kernel, "float64").passed
    assert {("float64", length, length - 1) for length in (1, 2, *RAGGED)} <= seen


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        (tiled.rms_norm, {}, "needs an example"),
        ("attention", {}, "needs an example"),
        (nt.Case("sum", normal(x=(2, 2))), {}, "Pass the op"),
        (nt.Case(nt.backward(tiled.rms_norm), NORM), {"shapes": [(2, 2)]}, "from its example"),
    ],
)
def test_a_hunt_says_what_it_needs(op, options, message):
    with pytest.raises(nt.InputError, match=message):
        nt.hunt(op, tiled.rms_norm, **options)


def test_a_sweep_groups_functions_by_cause():
    backward = nt.backward(tiled.rms_norm)
    cases = [
        nt.Case(backward, normal(x=(n, 6), weight=(6,), grad_output=(n, 6))) for n in (TILE, 20)
    ]
    found = nt.sweep(cases, tiled.rms_norm_gradients_without_last_rows)
    assert [row.cause for row in found.rows] == [None, "dropped_elements"]


def test_flakiness_tells_a_tight_tolerance_from_a_fault():
    def draw(rng):
        return normal(rng, x=(20, 6), weight=(6,), grad_output=(20, 6))

    def rate(kernel, tolerance, **options):
        backward = nt.backward(tiled.rms_norm)
        return nt.flakiness(backward, draw, kernel, tolerance=tolerance, trials=5, **options)

    tight = rate(tiled.rms_norm_gradients, (0, 0))
    assert (tight.failures, tight.correct_failures, tight.outside_budget) == (5, 5, 0)
    faulty = rate(tiled.rms_norm_gradients_without_last_rows, "torch")
    assert (faulty.failures, faulty.correct_failures, faulty.outside_budget) == (5, 0, 5)
    assert not nt.check(faulty.case)
    itself = rate(tiled.rms_norm_gradients, (0, 0), expected=tiled.rms_norm_gradients)
    assert (itself.failures, itself.correct_failures) == (0, 5)
    assert rate(None, "torch").failures == 0
