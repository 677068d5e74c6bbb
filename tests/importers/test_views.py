"""Any chain of views reads and writes the elements that it does in its library."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.lib.stride_tricks import sliding_window_view

import numtoolkit as nt


def views_of(shape):
    return st.one_of(
        arrays.basic_indices(shape, min_dims=1, allow_newaxis=True).map(lambda k: lambda x: x[k]),
        st.permutations(range(len(shape))).map(lambda order: lambda x: x.transpose(order)),
        st.just(lambda x: x.reshape(shape[::-1])),
        st.just(lambda x: np.flip(x, -1)),
        st.just(lambda x: x.diagonal() if x.ndim > 1 else x),
        st.just(lambda x: np.broadcast_to(x, (2, *shape))),
        st.just(lambda x: sliding_window_view(x, 2, 0) if shape[0] > 1 else x),
    )


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(arrays.array_shapes(max_dims=3, max_side=5), st.data())
def test_chains_of_views(shape, data):
    x = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
    chain, shown = [], x
    for _ in range(data.draw(st.integers(1, 3))):
        if (step := data.draw(views_of(shown.shape)))(shown).size:
            chain.append(step)
            shown = step(shown)

    def function(x):
        view = x
        for step in chain:
            view = step(view)
        x += 100
        if shown.flags.writeable:
            view *= -2
        return np.concatenate([x.ravel(), view.ravel()])

    assert np.array_equal(nt.reference(nt.Case(function, {"x": x})), function(x.copy()))


def bits(x):
    return x.view(torch.int32)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.expand(3, 4)[0, 1:].zero_(),
        lambda x: x.unfold(0, 2, 1)[0].mul_(2),
        lambda x: x.as_strided((3, 2), (1, 1))[0].mul_(2),
        lambda x: bits(x.expand(3, 4))[0].zero_(),
        lambda x: bits(x.expand(3, 4))[1, 1:3].bitwise_xor_(1 << 23),
        lambda x: bits(x.unfold(0, 2, 1))[0].add_(1 << 22),
    ],
)
def test_a_write_reaches_every_copy_of_an_element_in_pytorch(write):
    def function(x):
        seen = bits(x.expand(2, 4))
        write(x)
        return torch.cat([x[None], seen.view(torch.float32)])

    x = torch.tensor([1.0, 2.0, 3.0, 4.0])
    assert np.array_equal(nt.reference(nt.Case(function, {"x": x})), function(x.clone()))


def test_a_write_reaches_every_window_in_numpy():
    def function(x):
        sliding_window_view(x, 2, writeable=True)[0] = 0
        return x

    assert list(nt.reference(nt.Case(function, {"x": np.ones(4, np.float32)}))) == [0, 0, 1, 1]


def test_a_write_to_half_of_a_repeated_element_is_refused():
    def function(x):
        x.expand(3, 4).view(torch.int16)[0, 1] = 0
        return x

    with pytest.raises(nt.InputError, match="Copy that view"):
        nt.Case(function, {"x": torch.ones(4)})
