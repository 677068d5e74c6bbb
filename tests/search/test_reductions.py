"""A fault in a reduction has one name, whether the op is built in or is written as a function."""

import numpy as np
import pytest

import numtoolkit as nt

X = np.random.default_rng(0).standard_normal((8, 30, 50)).astype(np.float32)


def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def never_rescaled(x):
    tiles = x[..., :48].reshape(8, 30, 3, 16)
    running = np.maximum.accumulate(tiles.max(-1), -1)
    top = x.max(-1, keepdims=True)
    total = np.exp(tiles - running[..., None]).sum((-2, -1)) + np.exp(x - top)[..., 48:].sum(-1)
    return np.exp(x - top) / total[..., None]


FUNCTIONS = {
    "sum": lambda x, axis: x.sum(axis),
    "argmax": lambda x, axis: x.argmax(axis),
    "softmax": softmax,
}
KERNELS = [
    ("dropped_elements", "axis of 50", "sum", (1, 2), X[..., :48].sum((1, 2))),
    ("dropped_elements", "last 18 of 50", "argmax", 2, X[..., :32].argmax(2)),
    ("runner_up", "2nd largest", "argmax", 2, X.argsort(2)[..., -2]),
    ("extra_elements", "2 elements past", "sum", 1, X.sum(1) + np.roll(X, -1, 0)[:, :2].sum(1)),
    ("bad_identity", "zeros to 64", "softmax", 2, softmax(np.pad(X, (0, 14)), 2)[:8, :30, :50]),
    ("missing_rescale", "tiles of 16", "softmax", 2, never_rescaled(X)),
    ("wrong_axis", "over axis 1", "softmax", 2, softmax(X, 1)),
]


@pytest.mark.parametrize("is_function", [False, True])
@pytest.mark.parametrize(
    ("cause", "words", "op", "axis", "actual"), KERNELS, ids=[row[1] for row in KERNELS]
)
def test_a_fault_is_named_in_either_spelling(cause, words, op, axis, actual, is_function):
    if is_function:
        case = nt.Case(lambda x: FUNCTIONS[op](x, axis), {"x": X}, actual)
    else:
        case = nt.Case(op, {"x": X}, actual, axis=axis)
    found = nt.investigate(case)
    assert found.causes == (cause,)
    assert words in found.detail
