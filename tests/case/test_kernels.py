"""`nt.run`'s accumulator, order and fusion, against kernels written in exact fractions."""

from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from support.rationals import dtype_of, numbers_of, rounded

import numtoolkit as nt

FLAGSHIP = Path(__file__).parents[2] / "data" / "log_softmax_grad_miopen.safetensors"


def draw(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype_of(dtype))


def fractions(array):
    return np.array([Fraction(value) for value in numbers_of(array)]).reshape(array.shape)


def added(terms, accumulator, lanes):
    """Strided lanes and then a halving tree, rounding each addition."""
    totals = [Fraction(0)] * (1 << (lanes - 1).bit_length())
    for place, term in enumerate(terms):
        totals[place % lanes] = rounded(totals[place % lanes] + term, accumulator)
    while half := len(totals) // 2:
        totals = [rounded(totals[lane] + totals[lane + half], accumulator) for lane in range(half)]
    return totals[0]


@pytest.mark.parametrize(
    ("choice", "lanes"),
    [
        ({"order": "serial"}, 1),
        ({"order": "tree"}, 300),
        ({"order": "strided"}, 256),
        ({"lanes": 32}, 32),
        ({"lanes": 7}, 7),
    ],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_a_sum_has_the_chosen_accumulator_and_order(dtype, choice, lanes):
    x = draw((20, 3, 15), dtype)
    output = nt.run(nt.Case("sum", {"x": x}, axis=(0, 2)), accumulator=dtype, **choice)
    rows = fractions(x).transpose(1, 0, 2).reshape(3, -1)
    assert numbers_of(output) == [added(row, dtype, lanes) for row in rows]


def test_a_serial_float16_sum_of_ones_stalls():
    case = nt.Case("sum", {"x": np.ones(4096, np.float16)})
    assert nt.run(case, accumulator="float16", order="serial") == 2048
    assert nt.run(case, order="serial") == nt.run(case, accumulator="float16") == 4096


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_a_multiply_add_rounds_once_only_when_fused(dtype, fused):
    dy, y = draw((3, 40), dtype), draw((3, 40), dtype, 1)
    case = nt.Case("softmax_grad", {"dy": dy, "y": y})
    output = nt.run(case, accumulator=dtype, steps=dtype, lanes=4, fused=fused)
    right = []
    for dy_row, y_row in zip(fractions(dy), fractions(y), strict=True):
        dot = added([p if fused else rounded(p, dtype) for p in dy_row * y_row], dtype, 4)
        right += [rounded(b * rounded(a - dot, dtype), dtype) for a, b in zip(dy_row, y_row)]  # noqa: B905
    assert numbers_of(output) == right


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_blend_is_fused_only_when_asked(dtype, fused):
    x, prior = draw((200, 1), dtype), draw(200, dtype, 1)
    case = nt.Case("sum", {"x": x, "prior": prior}, axis=1, beta=0.3)
    products = rounded(0.3, dtype) * fractions(prior)
    products = products if fused else [rounded(product, dtype) for product in products]
    right = [rounded(value, dtype) for value in fractions(x[:, 0]) + products]
    assert numbers_of(nt.run(case, fused=fused)) == right


@pytest.mark.parametrize(
    ("dtype", "large", "small"),
    [("bfloat16", 1 + 2**-4, 2.0**-100), ("float32", 1 + 2**-12, 2.0**-100)],
)
def test_a_tiny_addend_breaks_a_fused_products_tie(dtype, large, small):
    a = np.array([[small, large]], dtype_of(dtype))
    b = np.array([[1], [large]], dtype_of(dtype))
    output = nt.run(nt.Case("matmul", {"a": a, "b": b}), accumulator=dtype, fused=True)
    right = rounded(Fraction(large) ** 2 + Fraction(small), dtype)
    assert numbers_of(output) == [right] != [rounded(Fraction(large) ** 2, dtype)]


@pytest.mark.parametrize("fused", [False, True])
def test_a_matmul_accumulates_as_chosen(fused):
    a, b = draw((2, 50), "float16"), draw((50, 3), "float16", 1)
    output = nt.run(nt.Case("matmul", {"a": a, "b": b}), accumulator="float16", fused=fused)
    products = (fractions(a)[:, None, :] * fractions(b).T).reshape(6, 50)
    terms = [[p if fused else rounded(p, "float16") for p in row] for row in products]
    assert numbers_of(output) == [added(row, "float16", 1) for row in terms]


def test_steps_and_accumulator_are_chosen_apart():
    x = draw((4, 30), "float32")
    output = nt.run(nt.Case("sum", {"x": x}, axis=1), steps="bfloat16", order="serial")
    rows = [[rounded(value, "bfloat16") for value in row] for row in fractions(x)]
    assert numbers_of(output) == [added(row, "float32", 1) for row in rows]


def test_the_float16_kernel_reproduces_miopens():
    case = nt.Case.load(FLAGSHIP)
    output = nt.run(case, accumulator="float16", steps="float16", lanes=256, fused=True)
    assert np.mean(output.view(np.uint16) == case.actual.view(np.uint16)) >= 0.9999
    assert not nt.check(case).passed
    assert nt.check(nt.Case(case.op, case.inputs, **case.params)).passed


def test_running_leaves_jaxs_settings_and_the_inputs_alone():
    import jax

    x = np.array([1 + 2.0**-40, 3])
    output = nt.run(nt.Case("cast", {"x": x}))
    output[1] = 7
    assert (x.tolist(), output[0]) == ([1 + 2.0**-40, 3], x[0])
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_default_kernel_adds_in_a_tree_at_the_working_precision(dtype):
    x = draw((5, 60), dtype)
    output = nt.run(nt.Case("sum", {"x": x}, axis=1, accumulate=dtype))
    assert numbers_of(output) == [added(row, dtype, 60) for row in fractions(x)]


def test_the_packages_kernel_ignores_jaxs_debugging_flags():
    jax = pytest.importorskip("jax")
    with jax.debug_nans(True), jax.debug_infs(True):
        for x, right in ((-1, np.nan), (np.inf, np.inf)):
            np.testing.assert_equal(nt.run(nt.Case("sqrt", {"x": np.float32([x])})), [right])
