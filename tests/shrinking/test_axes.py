"""Which axes of a function's inputs are cut together."""

import inspect

import numpy as np
import pytest
from support import tiled
from support.tiled import normal

import numtoolkit as nt
from numtoolkit._shrinking.axes import Axes
from numtoolkit._shrinking.candidate import Candidate, recorded


def rotary(x, cos, sin):
    first, second = np.split(x, 2, -1)
    return x * cos + np.concatenate([-second, first], -1) * sin


def pairs(x, angle):
    return x[..., ::2] * angle - x[..., 1::2]


def block_scaled(x, codes, scales):
    return x @ (codes * np.repeat(scales, 4, 1)).T


def shifted(logits, weights):
    return logits[:, :-1].sum(-1) * weights[:, 1:]


def merged_heads(x, w):
    return np.tanh(x.transpose(0, 2, 1, 3).reshape(len(x), x.shape[2], -1) @ w)


def masked(x, mask):
    return (x @ x.swapaxes(-1, -2) + mask).max(-1)


# The inputs' shapes; their factors, by letter or by a length that is fixed; the independent ones.
TABLE = [
    (tiled.attention, [(2, 6, 5, 4), *[(2, 3, 7, 4)] * 2], "a bc d e|a b f e|a b f e", "abcd"),
    (tiled.attention, [(2, 3, 7, 4)] * 3, "a b c d|a b c d|a b c d", "ab"),
    (rotary, [(3, 5, 8), (5, 8), (5, 8)], "a b 2c|b 2c|b 2c", "ab"),
    (pairs, [(3, 8), (4,)], "a b2|b", "a"),
    (block_scaled, [(3, 8), (5, 8), (5, 2)], "a bc|d bc|d b", "ad"),
    (shifted, [(3, 7, 5), (3, 7)], "a b c|a b", "a"),
    (merged_heads, [(2, 3, 5, 4), (12, 6)], "a b c d|bd e", "ace"),
    (masked, [(3, 5, 4), (5, 5)], "a b c|b b", "a"),
    (lambda a, b: a @ b, [(4, 4), (4, 4)], "a b|b c", "ac"),
    (lambda x: x.cumsum(1) + np.arange(len(x))[:, None], [(3, 5)], "a b", ""),
]


def drawn(function, shapes):
    return normal(**dict(zip(inspect.signature(function).parameters, shapes, strict=False)))


@pytest.mark.parametrize(("function", "shapes", "expected", "independent"), TABLE)
def test_factors(function, shapes, expected, independent):
    axes = Axes(nt.Case(function, drawn(function, shapes)))
    letters = dict(zip(axes.free, "abcdefgh", strict=False))

    def spelled(axis):
        return "".join(letters.get(factor) or str(axes.lengths[factor]) for factor in axis)

    assert "|".join(" ".join(map(spelled, own)) for own in axes.inputs.values()) == expected
    assert spelled(axes.independent([""])) == independent


@pytest.mark.parametrize("is_backward", [False, True])
@pytest.mark.parametrize(("function", "shapes"), [row[:2] for row in TABLE[:-1]])
def test_a_program_without_code_is_cut_as_the_function_is(tmp_path, function, shapes, is_backward):
    rng, inputs, output = np.random.default_rng(0), drawn(function, shapes), ""
    if is_backward:
        inputs |= normal(1, grad_output=function(**inputs).shape)
        function, output = nt.backward(function), list(inputs)[rng.integers(len(shapes))]
    true = nt.run(nt.Case(function, inputs))
    actual = {output: true[output]} if is_backward else true
    nt.Case(function, inputs, actual).save(tmp_path / "case.safetensors")
    whole = part = Candidate.of(nt.Case.load(tmp_path / "case.safetensors"), output)
    for axis in whole.independent:
        part = part.take({axis: np.sort(rng.permutation(whole.lengths[axis])[1:])})
    cut = recorded(part)
    assert nt.check(cut)
    assert nt.check(nt.Case(function, cut.inputs, cut.actual))
    assert (
        cut._outputs[output].size < whole.axes.case._outputs[output].size or not whole.independent
    )
