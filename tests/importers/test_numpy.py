"""NumPy's own result is right for each function, and wrong once its largest element is 1% off."""

import math

import numpy as np
import pytest
import scipy.special
from scipy.special import logsumexp
from support.references import draw, is_judged_rightly, passes, steps_of

import numtoolkit as nt

ROWS = np.array([2, 0, 2, 5])
CODEBOOK = draw(16, seed=4)
GENERATOR = np.random.default_rng(0)


def into_a_buffer(x):
    x = np.asarray(x, dtype=np.float64)
    out, state = np.empty((len(x), 8)), np.zeros(8)
    for t, row in enumerate(x):
        state *= 0.5
        state += np.tanh(row)
        out[t] = state
    return np.array([out[0] + out[-1], out.sum(0)])


def through_views(x):
    y = x.copy()
    corner, flat, copy = y[1:4, ::2].T, y.reshape(-1), y.T.reshape(-1)
    corner *= 2
    flat[5:11] += x[0, :6]
    copy[:] = 0
    y[None, ..., -1] = y[:, 0]
    element, y[0, 0] = y[0, 0], 3
    return y + corner.sum() + element


def a_mask_made_in_a_loop(x):
    mask = np.ones((6, 8), bool)
    for i in range(6):
        mask[i, i + 1 :] = False
    before = np.where(mask, x, -np.inf)
    mask[:, 0] = False
    return scipy.special.softmax(before, axis=-1) + mask * x


def scatters(x):
    out = np.zeros_like(x)
    np.add.at(out, ROWS, x[:4])
    out[ROWS[1:], 2:5] = x[:3, :3] ** 2
    out[x > 1] = 0.5
    np.put_along_axis(out, x.argmax(1)[:, None], x[:, :1], 1)
    return np.divide(out, x, out=np.ones_like(x), where=abs(x) > 0.3)


def convolution(x):
    patches = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((1, 1), (0, 2))), (3, 2))
    return np.tensordot(patches[::2], x[:3, :2], 2)


DIFFERENTIABLE = {
    "arithmetic": lambda x: -(x**2) / (1 + np.exp(x)) + 2 ** abs(x) * np.logaddexp(0, x),
    "special": lambda x: x * scipy.special.erf(x) + scipy.special.expit(x) * scipy.special.ndtr(x),
    "scipy": lambda x: scipy.special.log_softmax(x, 0) + logsumexp(x, 1)[:, None],
    "norms": lambda x: (
        (x - x.mean(0)) / x.std(1, ddof=1, keepdims=True) / np.linalg.norm(x, axis=0)
    ),
    "reductions": lambda x: x.max(0) + x.prod(0) * np.add.reduce(x) + np.min(x) + x.cumsum(0)[3],
    "selections": lambda x: np.maximum(x, 0) + x.clip(-0.5, 1) * np.where(x > 0.2, x, 0.1),
    "products": lambda x: x.dot(x.T) @ np.outer(x[:, 0], x[0]) + np.inner(x[0], x[1]),
    "einsum": lambda x: np.einsum("...ij,jk,kk->...ki", x.reshape(2, 3, 8), x.T, x[:, :6]),
    "implicit einsum": lambda x: np.einsum("ba,bc", x, x) + np.einsum("ij->j", x),
    "shapes": lambda x: np.moveaxis(np.stack(np.split(np.flip(x, 0), 2, 1)), 0, -1).swapaxes(0, 1),
    "repeats": lambda x: np.repeat(x, 2, 0) * np.tile(np.roll(np.triu(x), 3, 1), (2, 1)),
    "joins": lambda x: np.vstack(
        [np.concatenate([x, np.ones((6, 1))], -1), np.pad(x[0], (1, 0), "edge")]
    ),
    "gathers": lambda x: x[ROWS][:, ROWS] + x[ROWS, ROWS - 3] + x.reshape(2, 4, 6)[1, :, ROWS],
    "sorts": lambda x: np.sort(x, 0)[:, :3] + np.take_along_axis(x, np.argsort(-x)[:, :3], 1),
    "masks": lambda x: x[x > 0].sum() * x[x[:, 0] < 0],
    "diagonals": lambda x: np.diag(x.diagonal(1)) + np.diff(x)[:, 1:],
    "branches": lambda x: x * 2 if x.sum() > 0 else np.sin(x),
    "buffer": into_a_buffer,
    "views": through_views,
    "mask in a loop": a_mask_made_in_a_loop,
    "scatters": scatters,
    "convolution": convolution,
}
OTHERS = {
    "integers": lambda x: x * ((x * 30).astype("b") * 3 // 7 % 5 - (~(x > 0)).sum()),
    "codebook": lambda x: x * CODEBOOK[(x > 0).astype(np.uint8) << 2 | 1],
    "bits": lambda x: x * (x.view(np.int32) >> 23 & 255),
    "a scale as a number": lambda x: np.round(x / (float(abs(x).max()) / 7)),
    "no rule": lambda x: scipy.special.gammaln(x * x + 1) + np.median(x, 0),
    "a seeded generator": lambda x: x * np.random.default_rng(1).standard_normal(8),
    "running maximum": lambda x: np.maximum.accumulate(x, 1) + np.nan_to_num(x),
}


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, *OTHERS])
def test_forward(name):
    function, x = (DIFFERENTIABLE | OTHERS)[name], draw(6, 8)
    actual = function(x.copy()).astype(np.float32)
    assert is_judged_rightly(function, {"x": x}, actual)
    assert np.array_equal(x, draw(6, 8))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_backward_agrees_with_finite_differences(name):
    function, x = DIFFERENTIABLE[name], draw(6, 8)
    seed, step = draw(*function(x).shape, seed=1), 1e-5
    nudges = step * np.eye(x.size).reshape(-1, *x.shape)
    slopes = [(seed * (function(x + d) - function(x - d))).sum() / (2 * step) for d in nudges]
    gradient = np.reshape(slopes, x.shape).astype(np.float32)
    assert is_judged_rightly(nt.backward(function), {"x": x, "grad_output": seed}, {"x": gradient})


def test_sixteen_bit_steps_may_be_rounded_or_not():
    def function(x):
        return np.tanh(x * 0.3 + 1) * x

    x = draw(999).astype(np.float16)
    assert steps_of(function, {"x": x}) == ["mul", "add", "tanh", "mul"]
    assert passes(function, {"x": x}, function(x))
    assert passes(function, {"x": x}, function(x.astype(np.float32)))
    assert not passes(function, {"x": x}, function(x) * np.float16(1.01))


def into_an_ordinary_array(x):
    np.eye(6, 8)[:] = x


def an_element_into_an_ordinary_array(x):
    np.arange(6.0)[0] = x.sum()


def added_to_an_ordinary_array(x):
    np.add(x, x, out=np.eye(6, 8))


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (into_an_ordinary_array, "ordinary array.*np.zeros"),
        (an_element_into_an_ordinary_array, "ordinary array.*np.zeros"),
        (added_to_an_ordinary_array, "ordinary array.*np.zeros"),
        (lambda x: x * math.exp(x.sum()), "ordinary array or number.*`math`"),
        (lambda x: x * np.random.rand(8), "is random.*np.random.rand"),
        (lambda x: x * np.random.default_rng().random(8), "is random"),
        (lambda x: np.fft.fft(x).real, "uses fft, which cannot be judged"),
        (lambda x: x @ x, "raised ValueError"),
    ],
)
def test_what_cannot_be_judged_is_refused_with_its_line(function, said):
    with pytest.raises(nt.InputError, match=said) as raised:
        nt.Case(function, {"x": draw(6, 8)})
    line = function.__code__.co_firstlineno + (function.__name__ != "<lambda>")
    assert f"test_numpy.py, line {line}" in str(raised.value)
    assert type(np) is type(np.random) is type(math)
    assert logsumexp is scipy.special.logsumexp


def test_a_generator_is_refused_and_left_as_it_was():
    state = GENERATOR.bit_generator.state
    with pytest.raises(nt.InputError, match=r"is random.*GENERATOR"):
        nt.Case(lambda x: x * GENERATOR.random(8), {"x": draw(8)})
    assert GENERATOR.bit_generator.state == state


@pytest.mark.parametrize("function", [lambda x: np.median(x) * x, lambda x: float(x.max()) * x])
def test_a_gradient_is_never_lost_in_silence(function):
    with pytest.raises(nt.InputError, match=r"gradient is not known|ordinary array"):
        nt.Case(nt.backward(function), {"x": draw(7), "grad_output": draw(7)})


def test_a_function_that_python_has_specialised_is_still_traced():
    x = draw(6, 8)
    for _ in range(40):
        assert nt.check(nt.Case(into_a_buffer, {"x": x}, into_a_buffer(x).astype(np.float32)))
