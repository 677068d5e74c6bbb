"""Text must load as the bits that were printed, or else warn and cover them."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest

import numtoolkit as nt


def formatted(pattern):
    return lambda x: "\n".join(pattern % value for value in x.astype(float))


def with_precision(precision):
    return lambda x: np.array2string(x, precision=precision)


def torch_repr(x):
    torch = pytest.importorskip("torch")
    return repr(torch.tensor(x.astype(float)).to(getattr(torch, x.dtype.name)))


PRINTERS = {
    "repr": repr,
    "print": str,
    "torch": torch_repr,
    "list": lambda x: str(x.astype(float).tolist()),
    "each": lambda x: "\n".join(map(str, x)),
    "hex": lambda x: " ".join(value.hex() for value in x.astype(float)),
    **{f"precision={digits}": with_precision(digits) for digits in (4, 6)},
    **{p: formatted(p) for p in ("%g", "%f", "%.4f", "%.3e", "%.7g", "%.8g", "%.9g", "%.18e")},
}


def load_noting_warning(text, dtype=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        array = nt.load(text, dtype=dtype)
    assert bool(caught) == (getattr(array, "uncertainty", None) is not None)
    return array, bool(caught)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("printer", PRINTERS)
def test_the_true_value_is_loaded_or_covered(printer, dtype):
    rng = np.random.default_rng(0)
    for low, high in [(0, 1), (-3, 0), (-6, 3), (1, 2.5), (-7, -5)] * 4:
        x = (rng.choice([-1, 1], 24) * 10 ** rng.uniform(low, high, 24)).astype(dtype)
        text = PRINTERS[printer](x)
        got, warned = load_noting_warning(text, dtype)
        shown = np.asarray(got, float)
        slack = got.uncertainty.around(shown) * (1 + 1e-9) if warned else 0
        assert (np.abs(shown - x.astype(float)) <= slack).all(), text


@pytest.mark.parametrize(
    ("printer", "dtype"),
    [
        *((printer, "float32") for printer in ("repr", "print", "each", "hex", "%.9g", "list")),
        *((printer, "float64") for printer in ("each", "hex", "%.18e", "list")),
        *((printer, "float16") for printer in ("repr", "torch", "%g", "%f")),
        ("torch", "bfloat16"),
    ],
)
def test_enough_digits_give_no_warning(printer, dtype):
    x = np.random.default_rng(1).uniform(0.25, 9, 40).astype(dtype)
    assert nt.load(PRINTERS[printer](x), dtype=dtype).tobytes() == x.tobytes()


@pytest.mark.parametrize(
    "text",
    [
        "array([0.1, 0.25, 3.], dtype=float32)",
        "array([1.e-05, 1.e+03], dtype=float32)",
        "[-1.875 -1.5 0. 0.375]",
        "tensor([1., -2.])",
        "np.array([0.1234, 0.5678], np.float32)",
        "float x[] = {0.1234f, 0.5678f};",
        "f32[2] {0.1234, 0.5678}",
        repr(jnp.array([0.3, 1.7], jnp.bfloat16)),
    ],
)
def test_whole_values_and_source_code_give_no_warning(text):
    assert not load_noting_warning(text)[1]


def test_the_warning_points_at_the_caller_and_says_how_far():
    with pytest.warns(UserWarning, match=r"float32.*off by 5e-05") as caught:
        nt.load("tensor([0.1234, 0.5678])")
    assert caught[0].filename == __file__


def test_a_finding_does_not_blame_the_kernel_for_the_printout():
    x = np.random.default_rng(2).normal(size=16).astype("f4")
    y = (np.exp(x.astype(float)) / np.exp(x.astype(float)).sum()).astype("f4")

    def verdict(output, convert=lambda array: array):
        x_shown, shown = (
            convert(load_noting_warning(formatted("%.4f")(t), "float32")[0]) for t in (x, output)
        )
        return nt.investigate(nt.Case("softmax", {"x": x_shown}, shown)).verdict

    assert verdict(y) == "rounding"
    assert verdict(y, np.asarray) != "rounding"
    assert verdict(y * 1.05) != "rounding"
