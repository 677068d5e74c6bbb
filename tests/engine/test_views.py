"""Views that are read element by element."""

import numpy as np

import numtoolkit as nt


def test_a_long_row_is_read_whole_through_a_transposed_reshape():
    x = np.random.default_rng(0).integers(100, size=(64, 20_000)).astype(np.float64)
    case = nt.Case(lambda x: x.reshape(20_000, 64).T[3].sum(), {"x": x})
    assert nt.reference(case) == x.reshape(20_000, 64)[:, 3].sum()
