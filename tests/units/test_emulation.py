"""`nt.emulate_matmul`, against an H200's outputs and against models in exact fractions."""

import re
from pathlib import Path

import numpy as np
import pytest
from support import units
from support.rationals import dtype_of

import numtoolkit as nt
from numtoolkit._interpreters.matrix_units import FAMILIES, UNITS

ROOT = Path(__file__).parents[2]
E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
HALVES = ("float16", "bfloat16")
HOPPER, AMPERE = (-133, -21), (-132, -20)
MODELS = [
    ("V100", None, ("float16",), units.nvidia(4, 23, (-999, -19))),
    *((gpu, None, HALVES, units.nvidia(8, 24, AMPERE)) for gpu in ("A100", "L40S")),
    *((gpu, None, ("tf32",), units.nvidia(4, 24, AMPERE)) for gpu in ("A100", "L40S")),
    ("L40S", None, (E4M3, E5M2), units.nvidia(16, 13, AMPERE)),
    *((gpu, None, HALVES, units.nvidia(16, 25, HOPPER)) for gpu in ("H100", "B200", "RTX 5090")),
    *((gpu, None, ("tf32",), units.nvidia(8, 25, HOPPER)) for gpu in ("H100", "B200", "RTX 5090")),
    ("H100", None, (E4M3, E5M2), units.nvidia(32, 13, HOPPER)),
    *((gpu, "mma.sync", (E4M3, E5M2), units.interleaved) for gpu in ("H100", "B200")),
    *((gpu, None, (E4M3, E5M2), units.nvidia(32, 25, HOPPER)) for gpu in ("B200", "RTX 5090")),
    *((gpu, None, ("float4_e2m1fn",), units.float4) for gpu in ("B200", "RTX 5090")),
    ("MI250", None, HALVES, units.cdna2),
    ("MI300X", None, HALVES, units.cdna3(8)),
    ("MI300X", None, ("tf32",), units.cdna3(4)),
    ("MI300X", None, ("float8_e4m3fnuz", "float8_e5m2fnuz"), units.cdna3(16, streams=2)),
]


def spread(rng, shape, name, low=-10, high=2):
    """Magnitudes of many binades, and some zeros."""
    values = rng.normal(size=shape) * 2.0 ** rng.integers(low, high, shape)
    return np.where(rng.random(shape) < 0.1, 0, values).astype(dtype_of(name))


def ones(shape, name="float16"):
    return np.ones(shape, dtype_of(name))


@pytest.mark.parametrize(
    ("name", "promote_every"),
    [
        ("float16_pytorch", None),
        ("bfloat16_triton", None),
        ("float32_triton", None),
        ("float8_pytorch", 128),
        ("float8_fast_pytorch", None),
    ],
)
def test_every_bit_of_an_h200(name, promote_every):
    case = nt.Case.load(ROOT / f"data/h200/matmul_{name}.safetensors")
    emulated = nt.emulate_matmul(**case.inputs, gpu="H200", promote_every=promote_every)
    assert emulated.tobytes() == case.actual.tobytes()
    other = nt.emulate_matmul(**case.inputs, gpu="Ada", promote_every=promote_every)
    assert np.mean(other == case.actual) < 0.5


@pytest.mark.parametrize(("gpu", "instruction", "names", "model"), MODELS)
def test_each_unit_agrees_with_exact_fractions(gpu, instruction, names, model):
    rng, options = np.random.default_rng(0), {"gpu": gpu, "instruction": instruction}
    for name in names:
        low, high = (0, 2) if name == "float4_e2m1fn" else (-10, 2)
        a, b = spread(rng, (3, 70), name, low, high), spread(rng, (70, 3), name, low, high)
        c = spread(rng, (3, 3), "float32", -30, 6)
        got = nt.emulate_matmul(a, b, c, **options)
        np.testing.assert_array_equal(got, units.product(model, a, b, c), strict=True)
        if name in ("float16", E4M3, E5M2) and not gpu.startswith("MI"):
            c = c.astype(np.float16)
            got = nt.emulate_matmul(a, b, c, accumulator="float16", **options)
            wanted = units.product(model, a, b, c, held="float16")
            np.testing.assert_array_equal(got, wanted, strict=True)
        if name in ("bfloat16", "tf32"):  # sums among float32's subnormals
            a, b = spread(rng, (2, 20), name, -72, -64), spread(rng, (20, 2), name, -72, -60)
            got = nt.emulate_matmul(a, b, **options)
            np.testing.assert_array_equal(got, units.product(model, a, b))


def test_the_two_float8_types_may_be_mixed():
    rng = np.random.default_rng(1)
    a, b = spread(rng, (3, 64), E4M3), spread(rng, (64, 3), E5M2)
    wanted = units.product(units.nvidia(32, 13, HOPPER), a, b)
    np.testing.assert_array_equal(nt.emulate_matmul(a, b, gpu="H100"), wanted)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 4, 5), (5,)),
        ((2, 1, 4, 5), (3, 5, 2)),
        ((0, 5), (5, 3)),
        ((4, 0), (0, 3)),
        ((37, 20), (20, 300)),
        ((5000, 1, 3), (5000, 3, 1)),
        ((17, 4100), (4100, 256)),
    ],
)
def test_shapes_are_numpys(left, right):
    rng = np.random.default_rng(2)
    a, b = rng.integers(-8, 8, left), rng.integers(-8, 8, right)  # every sum is exact
    c = rng.integers(-8, 8, np.shape(a @ b)[-1:])
    got = nt.emulate_matmul(np.float16(a), np.float16(b), np.float32(c), gpu="H100")
    np.testing.assert_array_equal(got, np.float32(a @ b + c), strict=True)


@pytest.mark.parametrize("gpu", ["A100", "H100", "MI250", "MI300X"])
def test_nan_infinity_and_overflow(gpu):
    a = np.array([[np.inf, 1], [np.inf, -np.inf], [np.nan, 1], [2.0**127, 2.0**127], [1, 1]])
    b = np.array([[1, 0, -1], [1, 1, -1]])
    a, b = a.astype(dtype_of("bfloat16")), b.astype(dtype_of("bfloat16"))
    with np.errstate(all="ignore"):
        wanted = np.float32((np.float64(a)[..., None] * np.float64(b)).sum(axis=1))
    np.testing.assert_array_equal(nt.emulate_matmul(a, b, gpu=gpu), wanted)


def test_products_past_float32_cancel_only_on_nvidia():
    a, b = np.float32([2.0**100, -(2.0**100)]), np.float32([2.0**100, 2.0**100])
    assert nt.emulate_matmul(a, b, gpu="H100") == 0
    assert np.isnan(nt.emulate_matmul(a, b, gpu="MI300X"))


@pytest.mark.parametrize(
    ("spelling", "family"),
    [
        ("NVIDIA H100 80GB HBM3", "Hopper"),
        ("NVIDIA A100-SXM4-40GB", "Ampere"),
        ("Tesla V100-PCIE-16GB", "Volta"),
        ("NVIDIA RTX 6000 Ada Generation", "Ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX Blackwell"),
        ("rtx blackwell", "RTX Blackwell"),
        ("rtx4090", "Ada"),
        ("sm90", "Hopper"),
        ("AMD Instinct MI250X/MI250", "CDNA2"),
        ("gfx942:sramecc+:xnack-", "CDNA3"),
    ],
)
def test_a_gpu_is_known_as_its_driver_names_it(spelling, family):
    with pytest.raises(nt.InputError, match=f"No model of {family}'s"):
        nt.emulate_matmul(ones(2, "float64"), ones(2, "float64"), gpu=spelling)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gpu": "T4"}, r"Unknown GPU 'T4'.*Hopper \(H100"),
        ({"gpu": "A1000"}, "Unknown GPU"),
        ({"gpu": None}, "Unknown GPU None"),
        ({"gpu": "A100 or H100"}, "names Ampere and Hopper"),
        ({"instruction": "tcgen05"}, "Choose from: wgmma, mma.sync"),
        ({"b": ones((3, 8))}, r"would need shape \(8, 8\). Does `b` need transposing"),
        ({"b": ones(7)}, r"would need shape \(8,\)"),
        ({"a": ones((2, 2, 8)), "b": ones((3, 8, 3))}, r"batch axes, \(2,\) and \(3,\)"),
        ({"a": ones(())}, "at least one axis"),
        ({"c": ones((3, 2))}, r"the product's, which is \(2, 3\)"),
        ({"c": ones((2, 3), "float64")}, "Cast `c` to float32"),
        ({"b": ones((8, 3), "bfloat16")}, "float16 by bfloat16. Give both"),
        ({"a": ones(8, E4M3), "b": ones(8, E4M3), "gpu": "A100"}, "suit Ada, Hopper"),
        ({"accumulator": "bfloat16"}, "accumulator='float32' or 'float16'"),
        ({"promote_every": 24}, "multiple of 16"),
        ({"promote_every": 0}, "whole number"),
        ({"a": [[1.0] * 8]}, "`a` is a list"),
    ],
)
def test_a_refusal_says_what_would_fit(changes, message):
    with pytest.raises(nt.InputError, match=message):
        nt.emulate_matmul(**{"a": ones((2, 8)), "b": ones((8, 3)), "gpu": "H100"} | changes)


def test_the_manual_lists_every_unit_and_marks_the_unconfirmed():
    page = (ROOT / "docs/matrix-units.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| ([^|]+) \|[^|]+\| (\d+) \|.* \| (yes|\*\*no\*\*) \|$", page, re.M)
    listed = [(names.split(" `")[0], int(block), mark == "yes") for names, block, mark in rows]
    held = [(", ".join(f.name for f in u.families), u.block, u.confirmed) for u in UNITS]
    assert sorted(listed) == sorted(held)
    assert [name for f in FAMILIES for name in f.members if name not in page] == []
