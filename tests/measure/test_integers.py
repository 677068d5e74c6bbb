"""Arithmetic from integers to integers is judged exactly, however it is spelt."""

import numpy as np
import pytest

import numtoolkit as nt

X = np.random.default_rng(0).integers(1 << 20, 1 << 22, (6, 64), dtype=np.int32)
FUNCTIONS = {
    "a sum": lambda x: x.sum(1),
    "a running sum": lambda x: x.cumsum(1),
    "sums of sums": lambda x: x.reshape(6, 8, 8).sum(2).sum(0),
    "a matrix product": lambda x: (x >> 10) @ (x >> 10).T,
    "a product": lambda x: (x[:, :3] >> 12).prod(1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_integer_beyond_float32_must_be_exact(name):
    function = FUNCTIONS[name]
    right = function(X)
    assert right.flat[-1] > 1 << 24
    assert nt.check(nt.Case(function, {"x": X}, right)).passed
    nt.assert_accurate(right, function, {"x": X})
    right.flat[-1] += 1
    assert nt.check(nt.Case(function, {"x": X}, right)).outside == 1
    with pytest.raises(AssertionError):
        nt.assert_accurate(right, function, {"x": X}, seconds=0.1)


def test_a_float_sum_of_integers_may_round():
    rounded = X.astype(np.float32).cumsum(1)
    assert (rounded != X.cumsum(1)).any()
    assert nt.check(nt.Case(lambda x: x.astype(np.float32).cumsum(1), {"x": X}, rounded)).passed
