"""Where a function has several right answers each passes, and a wrong one does not."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from support.references import draw, passes

import numtoolkit as nt

SCORES = np.array([[1, 3, 3, 0, 3], [2, 5, 1, 2, 0]], np.float32)
TOP_TWO = {
    "torch": lambda x: tuple(x.topk(2)),
    "jax": lambda x: jax.lax.top_k(x, 2),
    "numpy": lambda x: (np.sort(x)[:, :-3:-1], np.argsort(x)[:, ::-1][:, :2]),
}
NAMESPACES = {"torch": torch, "jax": jnp, "numpy": np}


@pytest.mark.parametrize("library", TOP_TWO)
@pytest.mark.parametrize(
    ("indices", "is_right"),
    [
        ([[1, 2], [1, 0]], True),
        ([[4, 1], [1, 3]], True),
        ([[1, 1], [1, 0]], False),
        ([[1, 0], [1, 0]], False),
        ([[1, 2], [0, 1]], False),
        ([[1, 2], [1, 5]], False),
    ],
)
def test_top_k_may_break_ties_either_way(library, indices, is_right):
    values, function = (
        np.array([[3, 3], [5, 2]], np.float32),
        nt.function(TOP_TWO[library], library),
    )
    assert passes(function, {"x": SCORES}, (values, np.array(indices, np.int32))) is is_right


@pytest.mark.parametrize("library", NAMESPACES)
def test_argmax_may_be_any_of_the_largest(library):
    function = nt.function(lambda x: x.argmax(1), library)
    verdicts = [passes(function, {"x": SCORES}, np.array([first, 1])) for first in range(5)]
    assert verdicts == [False, True, True, False, True]


@pytest.mark.parametrize("library", NAMESPACES)
def test_later_steps_follow_the_kernels_choice(library):
    def routed(x, experts):
        chosen = x.argmax(1)
        return chosen, experts[chosen] * 2

    function, inputs = nt.function(routed, library), {"x": SCORES, "experts": draw(5, 4)}
    assert passes(function, inputs, (np.array([4, 1]), inputs["experts"][[4, 1]] * 2))
    assert not passes(function, inputs, (np.array([4, 1]), inputs["experts"][[1, 1]] * 2))


@pytest.mark.parametrize("library", NAMESPACES)
def test_rounding_may_go_either_way_only_at_a_midpoint(library):
    function = nt.function(lambda x, scale: (x / scale).round(), library)
    scale = np.array([0.3], np.float32)
    inputs = {"x": np.array([2.5, 7.5, 2.4], np.float32) * scale, "scale": scale}
    for answer, is_right in (
        ([2, 7, 2], True),
        ([3, 8, 2], True),
        ([2, 7, 3], False),
        ([5, 7, 2], False),
    ):
        assert passes(function, inputs, np.float32(answer)) is is_right


def test_quantising_by_a_reciprocal_passes_and_truncating_does_not():
    def quantised(x):
        return (x / (abs(x).max(1, keepdims=True) / 448)).astype(ml_dtypes.float8_e4m3fn)

    x = np.rint(draw(64, 256) * 32) / 16  # so that many quotients lie on a midpoint
    scaled = x * (448 / abs(x).max(1, keepdims=True))
    by_reciprocal = scaled.astype(ml_dtypes.float8_e4m3fn)
    assert (by_reciprocal != quantised(x)).any()
    assert passes(quantised, {"x": x}, by_reciprocal)
    cut = (scaled.view(np.int32) >> 20 << 20).view(np.float32)
    assert not passes(quantised, {"x": x}, cut.astype(ml_dtypes.float8_e4m3fn))


@pytest.mark.parametrize("library", NAMESPACES)
@pytest.mark.parametrize(
    "last",
    [lambda y: y.clip(0, None), lambda y: y.clip(None, 0), lambda y: y * y, lambda y: y * (y > 0)],
)
def test_a_sum_that_nearly_cancels_may_have_either_sign(library, last):
    x = draw(200, 64)
    x[:100, -1] -= x[:100].sum(1)
    function, sums = nt.function(lambda x: last(x.sum(1)), library), x[:, ::-1].cumsum(1)[:, -1]
    assert (np.sign(sums) != np.sign(x.sum(1, float))).any()
    assert passes(function, {"x": x}, last(sums))
    assert not passes(function, {"x": x}, last(sums + np.float32(0.01)))


@pytest.mark.parametrize("library", NAMESPACES)
def test_the_gradient_of_a_maximum_may_go_to_a_near_tie(library):
    function = nt.backward(nt.function(lambda x: NAMESPACES[library].amax(x.sum(1), 0), library))
    inputs = {
        "x": np.array([[1, 1e-9], [1, 0], [0.5, 0]], np.float32),
        "grad_output": np.float32(1),
    }
    for shares, is_right in (
        ([1, 0, 0], True),
        ([0.5, 0.5, 0], True),
        ([0, 1, 0], True),
        ([0, 0, 1], False),
    ):
        gradient = np.repeat(np.array(shares, np.float32)[:, None], 2, 1)
        assert passes(function, inputs, {"x": gradient}) is is_right
