"""Any chain of views reads and writes the elements that it does in NumPy."""

import numpy as np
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
