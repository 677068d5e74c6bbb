"""Hunts, sweeps and the estimate of flakiness."""

import gc
import itertools
import weakref

import ml_dtypes
import numpy as np
import pytest
from support.bisectable import (
    max_comparing_in_float32,
    max_ignoring_a_lane,
    sum_skipping_the_partial_tile,
    uniform,
)
from support.ordinary import FORMULAS, ordinary_kernel

import numtoolkit as nt


def causes(found):
    return [group.cause for group in found.findings]


@pytest.mark.parametrize("op", FORMULAS)
def test_a_correct_kernel_yields_no_finding(op):
    shapes = [(2, 3, 1), (5, 3, 257)] if op == "matmul" else [(3, 1), (3, 1025)]
    found = nt.hunt(op, ordinary_kernel, ["float32", "float16"], shapes=shapes, seed=1)
    assert found.passed, found
    assert len(found.rows) >= 30


@pytest.mark.parametrize(
    ("op", "dtype", "params"),
    [
        ("sum", "bfloat16", {"axis": 0}),
        ("mean", "int8", {"axis": (0, -1), "to": "float32"}),
        ("matmul", "float64", {}),
    ],
)
def test_the_usual_shapes_suit_any_axis(op, dtype, params):
    found = nt.hunt(op, ordinary_kernel, dtype, families="uniform", **params)
    assert found.passed, found
    assert any("8193" in row.name for row in found.rows)


def test_a_fault_at_a_tiles_edge_is_found_with_a_case_that_bisects():
    found = nt.hunt("sum", sum_skipping_the_partial_tile, families=["normal"])
    assert causes(found)[0] == "dropped_elements"
    assert not found.passed
    assert found.findings[0].finding.verdict == "wrong"
    small = nt.bisect(found.findings[0].case, sum_skipping_the_partial_tile)
    assert small.case.inputs["x"].shape == (1, 257)
    assert "dropped_elements" in found._repr_html_()


def _softmax_without_the_maximum(x):
    with np.errstate(all="ignore"):
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def _softmax_by_online_rescaling(x):
    with np.errstate(all="ignore"):
        top, total = x[:, :1], np.exp(x[:, :1] - x[:, :1])
        for column in x.T[1:, :, None]:
            higher = np.maximum(top, column)
            top, total = higher, total * np.exp(top - higher) + np.exp(column - higher)
        return np.exp(x - top) / total


def _through_float16(x):
    return x.astype(np.float16).astype(ml_dtypes.bfloat16)


def _flushing(x):
    return np.where(abs(x) < 2.0**-126, 0, x)


@pytest.mark.parametrize(
    ("op", "kernel", "family", "cause", "params"),
    [
        ("softmax", _softmax_without_the_maximum, "offset", "intermediate_overflow", {}),
        ("softmax", _softmax_by_online_rescaling, "masked", "nan_from_mask", {}),
        ("max", lambda x: x.max(-1, initial=0), "negative", "bad_identity", {"axis": -1}),
        ("max", lambda x: np.nanmax(x, -1), "nan", "nan_dropped", {"axis": -1}),
        ("argmax", lambda x: 39 - x[:, ::-1].argmax(-1), "ties", "tie_order", {"axis": -1}),
        ("cast", _through_float16, "midpoints", "double_rounding", {"to": "bfloat16"}),
        ("cast", _flushing, "subnormal", "flush_to_zero", {}),
    ],
)
def test_each_family_exposes_what_uniform_values_hide(op, kernel, family, cause, params):
    options = {"shapes": [(6, 40)], **params}
    assert causes(nt.hunt(op, kernel, families=family, **options)) == [cause]
    if family != "midpoints":
        assert nt.hunt(op, kernel, families="uniform", **options).passed


def test_faults_of_a_selection_are_found_unprompted():
    assert nt.hunt("max", max_ignoring_a_lane(37), axis=-1, families=["spike", "normal"]).findings
    assert nt.hunt("max", max_comparing_in_float32, "float64", shapes=[(1, 64)]).findings


def test_optional_inputs_and_the_prior_are_drawn_when_asked_for():
    seen = set()

    def rms_norm(x, weight):
        seen.add(weight.shape)
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight

    def blended(x, prior):
        seen.add(prior.shape)
        return x.sum(-1) + 2 * prior

    assert nt.hunt("rms_norm", rms_norm, shapes=[(3, 50)]).passed
    assert nt.hunt("sum", blended, shapes=[(3, 50)], axis=-1, beta=2).passed
    assert seen == {(50,), (3,)}


def test_a_case_depends_on_the_seed_and_not_on_the_rest_of_the_hunt():
    def inputs(**options):
        seen = []
        nt.hunt("sum", lambda x: seen.append(x.tobytes()) or x.sum(), **options)
        return set(seen)

    alone = inputs(shapes=[(1, 9)], families="wide")
    assert alone < inputs(shapes=[(1, 8), (1, 9)])
    assert alone != inputs(shapes=[(1, 9)], families="wide", seed=1)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"families": "nromal"}, "Did you mean 'normal'"),
        ({"dtypes": "float99"}, "Unknown dtype"),
        ({"dtypes": []}, "empty"),
        ({"shapes": (4, 8)}, "must list shapes"),
        ({"shapes": [(4, 0)]}, "1 or more"),
        ({"shapes": [(1 << 20, 1 << 20)]}, "Hunt with smaller"),
        ({"axis": 1.5}, "whole number"),
        ({"axes": 1}, "Unknown parameter"),
        ({"seed": -1}, "seed"),
        ({"families": "near_ties"}, "No family"),
    ],
)
def test_a_bad_hunt_is_refused(bad, message):
    with pytest.raises(nt.InputError, match=message):
        nt.hunt("sum", ordinary_kernel, **bad)


def row_sums(*lengths):
    return [nt.Case("sum", {"x": uniform((8, n))}, axis=-1, note=f"n={n}") for n in lengths]


def test_a_sweep_groups_by_cause_and_counts_the_kernels_errors():
    def kernel(x):
        assert x.shape[-1] != 13, "unlucky"
        return sum_skipping_the_partial_tile(x) * np.float32(3 if x.shape[-1] == 50 else 1)

    found = nt.sweep(row_sums(13, 50, 256, 600, 300), kernel)
    assert [row.verdict for row in found.rows] == ["error", "wrong", "rounding", "wrong", "wrong"]
    assert causes(found) == ["dropped_elements", "wrong_scale"]
    assert [row.name for row in found.findings[0].rows] == ["n=600", "n=300"]
    assert isinstance(found.findings[0].finding, nt.Investigation)
    assert "unlucky" in repr(found)
    assert not nt.sweep(row_sums(13, 256), kernel).passed
    with pytest.raises(nt.InputError, match=r"no output on any case.*unlucky"):
        nt.sweep(row_sums(13), kernel)


def test_a_sweep_without_a_kernel_judges_each_dump_or_runs_the_packages_own():
    x = uniform((8, 300))
    dump = nt.Case("sum", {"x": x}, sum_skipping_the_partial_tile(x), axis=-1)
    assert [row.cause for row in nt.sweep([dump, *row_sums(9)]).rows] == ["dropped_elements", None]


def test_a_sweep_keeps_one_case_a_cause():
    tensors = []

    def cases():
        for length in range(300, 304):
            (case,) = row_sums(length)
            tensors.append(weakref.ref(case.inputs["x"]))
            yield case

    found = nt.sweep(cases(), sum_skipping_the_partial_tile)
    gc.collect()
    assert len(found.findings) == 1
    assert not any(tensor() is not None for tensor in tensors)  # its finding holds a copy


def test_a_sweep_that_is_cut_short_keeps_its_rows_and_does_not_pass():
    count = itertools.count()

    def kernel(x):
        if next(count) == 2:
            raise KeyboardInterrupt
        return x.sum(-1)

    found = nt.sweep(row_sums(4, 5, 6, 7), kernel)
    assert (len(found.rows), found.stopped_by, found.passed) == (2, "interrupt", False)
    assert nt.sweep(row_sums(4), kernel, seconds=0).stopped_by == "seconds"


@pytest.mark.parametrize("cases", [[], "cases", ["case"], row_sums(4)[0]])
def test_a_bad_sweep_is_refused(cases):
    with pytest.raises(nt.InputError):
        nt.sweep(cases, ordinary_kernel)


def test_the_rate_of_a_known_coin_is_inside_the_interval():
    def wrong_a_fifth_of_the_time(x):
        return np.sqrt(x) * np.float32(1.01 if x[0] < 0.2 else 1)

    flaky = nt.flakiness(
        "sqrt",
        lambda rng: {"x": rng.random(4, np.float32)},
        wrong_a_fifth_of_the_time,
        tolerance=(1e-7, 0),
        trials=300,
    )
    low, high = flaky.interval
    assert low < 0.2 < high < low + 0.11
    assert (flaky.correct_failures, flaky.outside_budget) == (0, flaky.failures)
    assert flaky.case.inputs["x"][0] < 0.2
    assert "more than round" in repr(flaky)


def test_a_tolerance_that_a_correct_kernel_fails_is_blamed():
    def draw(rng):
        return {"x": rng.uniform(-1, 1, (1, 4)).astype(np.float32)}

    def plain(x):
        return np.log(np.exp(x) / np.exp(x).sum(-1, keepdims=True))

    options = {"expected": plain, "trials": 200}
    tight = nt.flakiness("log_softmax", draw, ordinary_kernel, tolerance=(1e-7, 0), **options)
    rng, failures = np.random.default_rng(0), 0
    for x in (draw(rng)["x"] for _ in range(200)):
        actual = ordinary_kernel("log_softmax", -1, np.float32, x=x)
        failures += not np.allclose(actual, plain(x).astype(np.float64), rtol=1e-7, atol=0)
    assert tight.failures == failures > 0
    assert (tight.correct_failures > 0, tight.outside_budget) == (True, 0)
    assert "too tight" in tight._repr_html_()
    loose = nt.flakiness("log_softmax", draw, tolerance="torch", **options)
    assert (loose.rate, loose.interval[0], loose.case) == (0, 0, None)


def test_flakiness_needs_a_way_to_draw_inputs():
    with pytest.raises(nt.InputError, match="lambda rng"):
        nt.flakiness("sqrt", {"x": uniform(4)}, tolerance="numpy")
