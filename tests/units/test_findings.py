"""Matrix units in findings: an H200's own outputs, and kernels built on `nt.emulate_matmul`."""

from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.units import in_stretches, operands

import numtoolkit as nt
from numtoolkit._interpreters.block_sums import Schedule

DATA = Path(__file__).parents[2] / "data/h200"
E4M3, BF16, F32 = "float8_e4m3fn", ml_dtypes.bfloat16, np.float32
fast = partial(nt.emulate_matmul, gpu="H100")
promoted = partial(fast, promote_every=128)


def product(a, b, actual, **params):
    return nt.Case("matmul", {"a": a, "b": b}, actual, **params)


@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [
        ("float16_pytorch", None, "bit for bit what a Hopper or Blackwell tensor core gives"),
        ("bfloat16_triton", None, "bit for bit what a Hopper or Blackwell tensor core gives"),
        ("float8_pytorch", None, "promoted to float32 every 128 products"),
        ("float8_fast_pytorch", "narrow_accumulator", "never promoted"),
        ("float32_triton", "narrow_intermediate", "truncated to TF32"),
        ("tf32_pytorch", "narrow_intermediate", "K split in 8 parts"),
    ],
)
def test_an_h200s_products_are_replayed(name, cause, words):
    case = nt.Case.load(DATA / f"matmul_{name}.safetensors")
    found = nt.investigate(case)
    assert (found.causes, found.replay) == ((cause,) if cause else (), 1)
    assert words in found.detail
    assert nt.check(case).passed == (cause is None)


@pytest.mark.parametrize("draw", ["standard_normal", "random"])
@pytest.mark.parametrize("output", [F32, BF16])
def test_the_two_kinds_of_float8_product(draw, output):
    a, b = operands(E4M3, 140, 512, 20, draw)
    inputs, unpromoted = {"a": a, "b": b}, fast(a, b).astype(output)
    nt.assert_accurate(promoted(a, b).astype(output), "matmul", inputs)
    with pytest.raises(AssertionError, match=r"(?s)use_fast_accum=False.*max_num_imprecise_acc"):
        nt.assert_accurate(unpromoted, "matmul", inputs)
    assert "never promoted" in repr(nt.check(product(a, b, unpromoted)))
    assert nt.check(product(a, b, unpromoted, allow=["narrow_accumulator"]))


def test_a_passing_test_replays_only_float8(monkeypatch):
    replayed, totals = [], Schedule.totals
    monkeypatch.setattr(Schedule, "totals", lambda s, *x: replayed.append(s) or totals(s, *x))
    for name in ("float16", "bfloat16", E4M3):
        a, b = operands(name, 8, 256, 8)
        nt.assert_accurate(promoted(a, b), "matmul", {"a": a, "b": b})
        assert bool(replayed) == (name == E4M3)


@pytest.mark.parametrize(
    ("kernel", "allow"),
    [(promoted, []), (fast, ["narrow_accumulator"])],
    ids=["healthy", "allowed"],
)
def test_a_replayed_sample_excuses_no_other_element(kernel, allow):
    a, b = operands(E4M3, 600, 256, 8)
    actual = kernel(a, b)
    actual[333, 5] += 8
    assert not nt.check(product(a, b, actual, allow=allow))


def test_another_fault_is_named_through_a_narrow_units_errors():
    a, b = operands(E4M3, 24, 400, 16)
    found = nt.investigate(product(a, b, promoted(a[:, :384], b[:384])))
    assert found.causes == ("dropped_elements",)
    # This one is inside the budget that any narrow unit gets.
    assert nt.investigate(product(a, b, promoted(a, b) * F32(1.005))).causes == ("wrong_scale",)


def test_constant_inputs_that_stall_a_narrow_sum():
    a = np.full((8, 1024), 1.875, ml_dtypes.float8_e4m3fn)
    b = a.T
    found = nt.investigate(product(a, b, fast(a, b)))
    assert (found.cause, found.replay) == ("narrow_accumulator", 1)
    assert found.support != "replayed"


def test_one_element_is_too_little_to_convict():
    a, b = operands(E4M3, 1, 512, 1)
    found = nt.investigate(product(a, b, fast(a, b)))
    assert (found.verdict, "could be chance" in found.observations[0]) == ("rounding", True)


def test_a_wide_float8_sum_keeps_float32s_budget():
    a, b = operands(E4M3, 24, 512, 16)
    actual = F32(a) @ F32(b)
    assert "tensor core" not in nt.investigate(product(a, b, actual)).detail
    actual[3, 3] += 0.02  # a tenth of what a narrow unit is allowed
    assert not nt.check(product(a, b, actual))


def test_an_unknown_order_is_judged_by_the_size_of_its_errors():
    a, b = operands(E4M3, 24, 768, 16)
    order = np.random.default_rng(0).permutation(768)
    found = nt.investigate(product(a, b, promoted(a[:, order], b[order])))
    assert (found.verdict, found.replay < 0.1) == ("rounding", True)
    assert "bit for bit" not in found.detail
    assert not nt.check(product(a, b, fast(a[:, order], b[order])))


@pytest.mark.parametrize(("name", "big", "small"), [(E4M3, 256, 2), ("float16", 2048, 0.3)])
def test_a_units_worst_case_is_healthy_when_it_is_replayed(name, big, small):
    a, b = operands(name, 12, 128, 12, "random")
    a, b = (
        (F32(a) * small + small / 2).astype(a.dtype),
        (F32(b) * small / 2 + small).astype(b.dtype),
    )
    a[:, 0], a[:, -1], b[[0, -1]] = big, -big, big  # each small term is lost beside the first
    assert nt.investigate(product(a, b, fast(a, b))).verdict == "rounding"


def test_batches_scales_and_two_products_in_a_formula():
    @nt.op
    def gated(m, x, up, gate, scale, bias):
        return (x @ up) * (x @ gate) * scale + bias

    x, up = operands(E4M3, 6 * 5, 384, 12)
    x, gate = x.reshape(2, 3, 5, 384), up[::-1].copy()
    scale, bias = np.random.default_rng(0).random((2, 12), F32)
    inputs = {"x": x, "up": up, "gate": gate, "scale": scale, "bias": bias}
    for kernel, cause in ((promoted, None), (fast, "narrow_accumulator")):
        found = nt.investigate(
            nt.Case(gated, inputs, kernel(x, up) * kernel(x, gate) * scale + bias)
        )
        assert (found.cause, found.replay) == (cause, 1)


def test_a_float16_accumulator_is_replayed():
    a, b = operands("float16", 16, 512, 16, "random")
    found = nt.investigate(
        product(a, b, nt.emulate_matmul(a, b, gpu="A100", accumulator="float16"))
    )
    assert (found.cause, found.support) == ("narrow_accumulator", "replayed")


def test_builds_that_differ_as_two_gpus_do():
    a, b = operands("bfloat16", 16, 512, 16)
    case, hopper = product(a, b, None), fast(a, b)

    def story(other):
        return " ".join(nt.compare_builds(case, hopper, other).summary)

    assert "only as two GPUs do" in (text := story(nt.emulate_matmul(a, b, gpu="A100")))
    assert "The second is bit for bit what an Ampere or Ada tensor core gives." in text
    assert "only in the order of their sums" in story(in_stretches(fast, a, b, 256))
    assert "differ only" not in story(F32(a) @ F32(b))


def test_bisecting_keeps_an_unpromoted_sum():
    case = nt.Case.load(DATA / "matmul_float8_fast_pytorch.safetensors")
    smallest = nt.bisect(case).case
    assert smallest.actual.size < case.actual.size / 8
    assert nt.investigate(smallest).cause == "narrow_accumulator"


@pytest.mark.parametrize(("build", "cause"), [("fast", "narrow_accumulator"), ("default", None)])
def test_an_h200s_scaled_products_are_replayed(build, cause):
    dump = nt.load_all(DATA.parent / "dumps/float8_linear.safetensors")
    inputs = {name: dump[name] for name in ("a", "b", "a_scale", "b_scale")}
    found = nt.investigate(nt.Case("scaled_matmul", inputs, dump[build]))
    assert (found.cause, found.replay) == (cause, 1)
