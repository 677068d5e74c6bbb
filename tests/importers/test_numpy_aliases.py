"""A write reaches just the arrays that it reaches in NumPy, whatever their strides."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.references import draw, is_judged_rightly

import numtoolkit as nt

# Each gives a view or a copy, which may depend on how its argument lies in memory.
MADE = {
    "ascontiguousarray": lambda x: np.ascontiguousarray(x),
    "asfortranarray": lambda x: np.asfortranarray(x),
    "asarray in order": lambda x: np.asarray(x, order="C"),
    "astype": lambda x: x.astype(x.dtype, copy=False),
    "astype in order": lambda x: x.astype(x.dtype, "F", copy=False),
    "np.astype": lambda x: np.astype(x, x.dtype, copy=False),
    "reshape": lambda x: x.reshape(-1),
    "reshape by columns": lambda x: x.reshape(2, 8, order="F"),
    "ravel as it lies": lambda x: x.ravel("K"),
    "einsum diagonal": lambda x: np.einsum("ii->i", x),
    "einsum transpose": lambda x: np.einsum("ij->ji", x)[1],
    "einsum sum": lambda x: np.einsum("ij->i", x),
    "real": lambda x: np.real(x),
    "conj": lambda x: x.conj(),
    "rot90": lambda x: np.rot90(x)[1:],
    "hsplit": lambda x: np.hsplit(x, 2)[1],
    "unstack": lambda x: np.unstack(x, axis=1)[2],
    "atleast_3d": lambda x: np.atleast_3d(x),
    "view": lambda x: x.view(x.dtype),
    "nan_to_num": lambda x: np.nan_to_num(x, copy=False),
}
READ_ONLY = {
    "diagonal": lambda x: x.diagonal(),
    "diag": lambda x: np.diag(x, 1),
    "broadcast_to": lambda x: np.broadcast_to(x[0], (3, 4)),
    "windows": lambda x: sliding_window_view(x, 2, 1),
}
INPUTS = {
    "rows": lambda: draw(4, 4),
    "columns": lambda: draw(4, 4).T,
    "gaps": lambda: draw(4, 9)[::-1, 1::2],
}
SOURCES = {
    "input": lambda x: x,
    "product": lambda x: x * 2,
    "copy": lambda x: x.copy(),
    "np.copy": lambda x: np.copy(x),
    "buffer": lambda x: np.add(x, 1, out=np.zeros_like(x)),
}


def is_followed(function, make):
    return is_judged_rightly(function, {"x": make()}, np.array(function(make())))


@pytest.mark.parametrize("name", MADE)
def test_a_write_to_what_may_be_a_view(name):
    for source, make in itertools.product(SOURCES.values(), INPUTS.values()):

        def function(x, source=source):
            base = source(x)
            MADE[name](base)[...] *= 3
            return base

        assert is_followed(function, make)


@pytest.mark.parametrize("name", [*MADE, *READ_ONLY])
def test_a_write_to_its_base(name):
    def function(x):
        buffer = np.ones((4, 4), x.dtype)
        made = [(MADE | READ_ONLY)[name](base) for base in (x, buffer)]
        x *= 3
        buffer += x * x
        return made[0] + made[1]

    assert all(is_followed(function, make) for make in INPUTS.values())


def truncated(x):
    y = x.copy()
    y.view("u4")[...] &= np.uint32(0xFFF00000)
    return y


def bits_of_a_later_value(x):
    halves = x.view(np.int16)
    x[1:] = x[0]
    return halves[:, 1::2].astype(np.float32)


def a_buffer_of_bits(x):
    out = np.zeros(x.shape, np.float32)
    out.view(np.int32)[...] = x.view(np.int32) & -65536
    return out


def scalars_never_change(x):
    total = first = x[0, 0]
    total += x.max()
    count = (x > 0).sum()
    count /= 2
    kept = same = np.array(first)
    same += 5
    return x * first + total * count + kept


@pytest.mark.parametrize(
    "function", [truncated, bits_of_a_later_value, a_buffer_of_bits, scalars_never_change]
)
def test_bits_and_scalars(function):
    assert is_followed(function, INPUTS["rows"])


def through_a_view_with_no_rule(x):
    first, _ = np.broadcast_arrays(x, x)
    x += 1
    return first


def to_an_output_given_by_position(x):
    np.cumsum(x, 0, None, x)
    return x


def to_the_shape(x):
    x.shape = (16,)
    return x


@pytest.mark.parametrize(
    "function", [through_a_view_with_no_rule, to_an_output_given_by_position, to_the_shape]
)
def test_a_write_that_cannot_be_followed_is_refused(function):
    with pytest.raises(nt.InputError, match=r"test_numpy_aliases.py, line"):
        nt.Case(function, {"x": draw(4, 4)})
