"""The truth follows NumPy's and JAX's types: what they store, promote, wrap and rank first."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from support.references import draw, passes

import numtoolkit as nt

LIBRARIES = pytest.mark.parametrize("xp", [np, jnp], ids=["numpy", "jax"])


def is_true(function, x):
    """Whether the truth has the library's very values, and the library's result passes."""
    with np.errstate(all="ignore"):
        own = function(x.copy())
    truth = nt.reference(nt.Case(function, {"x": x}))
    return np.array_equal(truth, np.asarray(own, float), True) and passes(function, {"x": x}, own)


def assigned(xp, x, value):
    if xp is jnp:
        return x.at[:2].set(value)
    x = x.copy()
    x[:2] = value
    return x


MASKED = {
    "where": lambda xp, x, n: xp.where(x < 0, n, x),
    "assigned": assigned,
    "padded": lambda xp, x, n: xp.pad(x[:, 1:], ((0, 0), (1, 0)), constant_values=n),
    "joined": lambda xp, x, n: xp.concatenate([xp.full_like(x[:1], n), x[1:]]),
    "filled": lambda xp, x, n: xp.where(x < 0, xp.full(x.shape, n, x.dtype), x),
    "clipped": lambda xp, x, n: xp.clip(xp.where(x < 0, -xp.inf, x), n, None),
    "cast": lambda xp, x, n: xp.where(x < 0, n, x.astype("f4")).astype(x.dtype),
    "maximum": lambda xp, x, n: xp.maximum(xp.where(x < 0, -xp.inf, x), n),
    "cleaned": lambda xp, x, n: xp.nan_to_num(xp.where(x < 0, -xp.inf, x), neginf=n),
}


@LIBRARIES
@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("name", MASKED)
@pytest.mark.parametrize(("dtype", "sentinel"), [("f4", -1e30), ("f2", -9999), ("f2", -1e30)])
def test_a_sentinel_equals_itself(xp, name, dtype, sentinel):
    def function(x):
        masked = MASKED[name](xp, x, sentinel)
        return xp.where(masked == sentinel, 7, masked)

    assert is_true(function, xp.asarray(draw(4, 6), dtype))


@LIBRARIES
def test_a_mask_swallows_what_it_is_added_to(xp):
    def function(x, n):
        return xp.where(x + xp.where(x < 0, n, 0.0).astype(x.dtype) == n, 7, x)

    for dtype, n in (("f4", -1e30), ("f2", -9999.0)):
        x = xp.asarray(draw(4, 6), dtype)
        assert passes(function, {"x": x}, function(x, n), n=n)
    assert is_true(lambda x: xp.where(x - 1e30 == -1e30, 7, x), xp.asarray(draw(4, 6)))


@LIBRARIES
def test_a_kernel_may_keep_the_ends_of_a_clamp_wide(xp):
    def function(x):
        return xp.clip(x, -1.7, 1.7) * xp.where(x > 1, 0.3, x) / xp.maximum(x, 0.1)

    x = xp.asarray(draw(999) * 2, "f2")
    assert passes(function, {"x": x}, function(x))
    assert passes(function, {"x": x}, function(x.astype("f4")).astype("f2"))


KEYS = [123456789, 4000000001, 0, 2**31]
INTEGERS = {
    "hash": ("u4", KEYS, lambda xp, x: (x ^ x >> 15) * xp.uint32(2654435761) % 1024),
    "rotation": ("u4", KEYS, lambda xp, x: x << 27 | x >> 5),
    "shift": ("i1", [-128, 3, 100], lambda xp, x: x << x),
    "cube": ("u4", KEYS, lambda xp, x: x**3),
    "product": ("u4", KEYS[:2] * 2, lambda xp, x: xp.cumprod(x, dtype=x.dtype)),
    "absolute": ("i1", [-128, -3], lambda xp, x: abs(x) * 1.0),
    "quotient": ("i4", [7, -7, 0], lambda xp, x: x // (x - 7)),
    "remainder": ("u1", [7, 9, 0], lambda xp, x: x % (x - 7)),
    "narrow sum": ("i1", [100, 100], lambda xp, x: x.sum(dtype=x.dtype) * 1.0),
    "sum of floats": ("f4", [0.9, 1.9], lambda xp, x: x.cumsum(dtype=xp.int32)),
    "outer": ("i1", [100, 3], lambda xp, x: xp.outer(x, x) * 1.0),
    "truths": ("?", [1, 1], lambda xp, x: (x @ x) * 1.0 + xp.dot(x, x) * 2.0),
}


@LIBRARIES
@pytest.mark.parametrize("name", INTEGERS)
def test_integers(xp, name):
    dtype, values, function = INTEGERS[name]
    assert is_true(lambda x: function(xp, x), xp.asarray(np.array(values, dtype)))


def split_mix(x):
    h = x.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    h ^= h >> 30
    h *= np.uint64(0xBF58476D1CE4E5B9)
    return h.astype(np.uint16)


@pytest.mark.parametrize("function", [split_mix, lambda x: (x * 2654435761)[1:] % 1021])
def test_numpy_keeps_all_64_bits(function):
    assert is_true(function, np.array(KEYS))


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: lax.top_k(x, 3)[0], np.float32([1, np.nan, np.inf, 2])),
        (lambda x: jnp.sort(x, descending=True), np.float32([1, np.nan, np.inf, 2])),
        (lambda x: jnp.argmax(x), np.float32([np.inf, np.nan, 2])),
        (lambda x: jnp.sign(x), np.float32([-1, np.nan])),
        (lambda x: lax.div(x, x - 7) + lax.rem(x, x - 7), np.int32([7, 9])),
        (lambda x: lax.shift_right_arithmetic(x, x % 3), np.uint8([200, 5])),
        (lambda x: x.at[np.array([0, 0])].add(x) * 1.0, np.int8([100, 100])),
    ],
)
def test_jax_primitives(function, x):
    assert is_true(function, jnp.asarray(x))


@LIBRARIES
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_a_float8_cast_out_of_range(xp, name):
    x = xp.asarray(np.float32([1, 464, 500, -1e3, 6e4, 1e6, np.inf]))
    assert is_true(lambda x: x.astype(getattr(ml_dtypes, name)).astype(x.dtype), x)


def test_an_item_takes_the_type_of_the_array_that_it_meets():
    def function(x, scale):
        return np.tanh(x * (1 / scale.max().item())) - x / 4

    inputs = {"x": draw(999).astype(np.float16), "scale": np.float32([3.7])}
    assert passes(function, inputs, function(**inputs))


@pytest.mark.parametrize("method", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(("old", "new"), [(2, 82), (14, 17), (10, 7)])
def test_resizing(method, old, new):
    def function(x):
        return jax.image.resize(x, (2, new), method)

    x = jnp.asarray(draw(2, old))
    own = function(x)
    # A position is rounded to float32, and is less than 100.
    assert np.allclose(nt.reference(nt.Case(function, {"x": x})), own, 0, 100 * 2.0**-22)
    assert passes(function, {"x": x}, own)
    assert not passes(function, {"x": x}, own[:, ::-1])
