"""Telling an output's unit and schedule. Kernels are built on `nt.emulate_matmul`."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from support.units import in_stretches, operands

import numtoolkit as nt
from numtoolkit._measure.products import Products

E4M3, BF16 = "float8_e4m3fn", ml_dtypes.bfloat16


def on(gpu, **options):
    return partial(nt.emulate_matmul, gpu=gpu, **options)


def replay(case):
    products = Products.of(case._problem_of(""))
    return products and products.replay()


def match(a, b, actual):
    return replay(nt.Case("matmul", {"a": a, "b": b}, actual))


@pytest.mark.parametrize(
    ("name", "kernel", "hardware"),
    [
        ("float16", on("V100"), "a Volta tensor core"),
        ("bfloat16", on("A100"), "an Ampere or Ada tensor core"),
        ("float16", on("RTX 5090"), "a Hopper or Blackwell tensor core"),
        ("float16", on("MI250"), "a CDNA2 matrix core"),
        ("bfloat16", on("MI300X"), "a CDNA3 matrix core"),
        (E4M3, on("L40S", promote_every=64), "an Ada tensor core"),
        ("float8_e5m2", on("B200"), "a Blackwell or RTX Blackwell tensor core"),
        ("float8_e5m2fnuz", on("MI300X"), "a CDNA3 matrix core"),
    ],
)
def test_a_healthy_unit_is_named(name, kernel, hardware):
    # Cubes span enough binades that even a wide unit must round their sum.
    a, b = ((np.float32(x) ** 3).astype(x.dtype) for x in operands(name, 24, 300, 20))
    found = match(a, b, kernel(a, b))
    assert (found.share, found.is_healthy, found.is_telling, found.fix) == (1, True, True, None)
    assert found.sentence.startswith(f"the output is bit for bit what {hardware} gives")
    is_recorded = kernel.keywords["gpu"] not in ("MI250", "MI300X", "B200")
    assert ("no recorded result" in found.evidence(480)) != is_recorded


def test_split_k_in_stretches_in_turns_and_with_the_short_tile_first():
    a, b = operands("float16", 8, 700, 8)
    found = match(a, b, in_stretches(on("A100"), a, b, 256))
    assert found.sentence.endswith("Ada tensor core gives, with K split in 3 parts of 256")
    even = np.arange(700) // 32 % 2 == 0
    found = match(a, b, on("H100")(a[:, even], b[even]) + on("H100")(a[:, ~even], b[~even]))
    assert found.sentence.endswith("with K split in 2 parts that take turns of 32")
    found = match(a, b, on("A100")(a[:, 60:], b[60:], on("A100")(a[:, :60], b[:60])))
    assert found.sentence.endswith("with the short tile of K taken first")


@pytest.mark.parametrize("output", [np.float32, BF16])
@pytest.mark.parametrize(
    ("run", "is_healthy"), [(32, True), (128, True), (256, False), (1024, False)]
)
def test_float8_must_be_promoted_every_128_products(run, is_healthy, output):
    a, b = operands(E4M3, 24, 1024, 24)
    found = match(a, b, in_stretches(on("H100"), a, b, run).astype(output))
    assert (found.share, found.run, found.is_healthy) == (1, run, is_healthy)
    assert found.cause == (None if is_healthy else "narrow_accumulator")


def test_promotion_inside_each_part_of_a_split():
    a, b = operands(E4M3, 8, 1024, 8, "random")
    found = match(a, b, in_stretches(on("H100", promote_every=128), a, b, 512))
    assert (found.share, found.is_healthy) == (1, True)


@pytest.mark.parametrize(("half", "verb"), [(0, "truncated"), (0x1000, "rounded")])
def test_the_ways_to_load_tf32(half, verb):
    a, b = operands("float32", 8, 100, 8)
    loaded = [((x.view("u4") + half) & 0xFFFFE000).view("f4") for x in (a, b)]
    found = match(a, b, on("A100")(*loaded))
    assert (found.share, found.cause) == (1, "narrow_intermediate")
    assert f"{verb} to TF32" in found.sentence
    assert match(*loaded, on("A100")(*loaded)).is_healthy
    assert not match(a, b, a @ b).fits


def test_evidence_counts_distinct_sums_and_not_distinct_outputs():
    a, b = operands(E4M3, 64, 256, 64, "random")  # the outputs take only a few bfloat16 values
    assert match(a, b, on("H100")(a, b).astype(BF16)).cause == "narrow_accumulator"
    a, b = np.repeat(a[:1], 64, 0), np.repeat(b[:, :1], 64, 1)
    repeated = match(a, b, on("H100")(a, b))
    assert (repeated.is_exact, repeated.is_telling) == (True, False)


def test_epilogues():
    a, b = operands(E4M3, 16, 512, 12)
    rows, columns = (np.random.default_rng(1).random(n, np.float32) for n in ((16, 1), 12))
    actual = on("H100")(a, b) * (rows * columns)
    inputs = {"a": a, "b": b, "rows": rows, "columns": columns}

    @nt.op
    def in_turn(m, a, b, rows, columns):
        return a @ b * rows * columns

    @nt.op
    def as_one(m, a, b, rows, columns):
        return a @ b * (rows * columns)

    near = replay(nt.Case(in_turn, inputs, actual))
    assert (near.is_exact, near.cause) == (False, "narrow_accumulator")
    assert "nearly what a Hopper" in near.sentence
    assert replay(nt.Case(as_one, inputs, actual)).is_exact


@pytest.mark.parametrize("seed", range(3))
def test_no_unit_is_claimed_for_a_processors_product(seed):
    for name, output in (("float16", np.float32), ("float16", np.float16), (E4M3, BF16)):
        a, b = operands(name, 40, 200 + seed * 150, 40, seed=seed)
        found = match(a, b, (np.float32(a) @ np.float32(b)).astype(output))
        assert not (found.fits and found.is_telling)
        assert found.errors == ("smaller" if name == E4M3 else None)


def test_products_that_no_unit_takes():
    a, b = operands("float64", 2, 8, 2)
    assert match(a, b, a @ b) is None
    a, b = operands("float16", 2, 0, 2)
    assert match(a, b, a @ b) is None
