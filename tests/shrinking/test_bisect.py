"""Bisecting against a live kernel."""

import itertools

import numpy as np
import pytest
from support.bisectable import (
    log_softmax_grad_narrow_on_long_rows,
    max_comparing_in_float32,
    max_ignoring_a_lane,
    sum_skipping_the_partial_tile,
    uniform,
)

import numtoolkit as nt


def tile_case(shape=(16, 1000), **params):
    return nt.Case("sum", {"x": uniform(shape)}, **({"axis": -1} | params))


def assert_sound(small, kernel):
    """The result is the kernel's own output, fails for the cause, and its neighbour passes."""
    assert small.method == "kernel"
    assert small.calls <= 1000
    assert small.stopped_by is None
    np.testing.assert_array_equal(small.case.actual, kernel(**small.case.inputs))
    assert not nt.check(small.case).passed
    found = nt.investigate(small.case)
    assert small.cause in {found.cause, *(other.cause for other in found.alternatives)}
    assert nt.check(small.nearest_passing.case).passed


def test_a_narrow_accumulator_past_2048_ends_at_2049():
    shape, kernel = (8, 16, 3000), log_softmax_grad_narrow_on_long_rows
    inputs = {"dy": uniform(shape, np.float16), "y": uniform(shape, np.float16, seed=1)}
    small = nt.bisect(nt.Case("log_softmax_grad", inputs), kernel)
    assert small.cause == "narrow_accumulator"
    assert small.case.inputs["dy"].shape == (1, 1, 2049)
    assert np.count_nonzero(small.case.inputs["dy"]) <= 4
    assert small.nearest_passing.description == "fails at length 2049, passes at 2048"
    assert_sound(small, kernel)


@pytest.mark.parametrize("length", [1000, 769, 4099])
def test_a_skipped_partial_tile_ends_at_257(length):
    small = nt.bisect(tile_case((16, length)), sum_skipping_the_partial_tile)
    assert small.cause == "dropped_elements"
    assert small.case.inputs["x"].shape == (1, 257)
    assert np.count_nonzero(small.case.inputs["x"]) <= 2
    assert_sound(small, sum_skipping_the_partial_tile)


def test_a_maximum_that_compares_in_float32_ends_at_two_elements():
    x = uniform((64, 3, 280, 81), np.float64, 0, 0.99)
    x[5, 1, 17, 3], x[40, 2, 200, 60] = 0.9999971234, 0.9999971299
    small = nt.bisect(nt.Case("max", {"x": x}), max_comparing_in_float32)
    assert small.case.inputs["x"].size == 2
    assert small.case.inputs["x"].ndim == 4
    assert [s.original_index for s in small.survivors] == [(5, 1, 17, 3), (40, 2, 200, 60)]
    assert [s.original_value for s in small.survivors] == [0.9999971234, 0.9999971299]
    assert_sound(small, max_comparing_in_float32)


@pytest.mark.parametrize(
    ("lane", "lanes", "low", "high"), [(37, 128, -1, 1), (127, 128, 0, 1), (70, 96, -9, -2)]
)
def test_an_ignored_lane_ends_at_a_row_that_just_reaches_it(lane, lanes, low, high):
    kernel = max_ignoring_a_lane(lane, lanes)
    case = nt.Case("max", {"x": uniform((512, 1000), low=low, high=high)}, axis=-1)
    small = nt.bisect(case, kernel)
    assert small.case.inputs["x"].shape == (1, lane + 1)
    assert_sound(small, kernel)


def test_the_length_is_freed_from_the_product_of_several_axes():
    def kernel(x):
        return sum_skipping_the_partial_tile(x.reshape(-1))

    small = nt.bisect(tile_case((7, 11, 13), axis=None), kernel)
    assert small.case.inputs["x"].size == 257
    assert_sound(small, kernel)


def test_an_inner_axis_and_kept_dimensions():
    def kernel(x):
        return sum_skipping_the_partial_tile(np.moveaxis(x, 1, -1))[:, None]

    small = nt.bisect(tile_case((3, 600, 5), axis=1), kernel)
    assert small.case.inputs["x"].shape == (1, 257, 1)
    assert small.case.actual.shape == (1, 1, 1)


def test_a_matrix_product_is_cut_along_all_three_axes():
    def kernel(a, b):
        depth = a.shape[-1] // 16 * 16 or a.shape[-1]
        return a[:, :depth] @ b[:depth]

    small = nt.bisect(nt.Case("matmul", {"a": uniform((9, 70)), "b": uniform((70, 6))}), kernel)
    assert (small.case.inputs["a"].shape, small.case.inputs["b"].shape) == ((1, 17), (17, 1))
    assert_sound(small, kernel)


def test_a_weight_and_a_prior_are_cut_with_their_axes():
    def rms_norm(x, weight):
        mean = sum_skipping_the_partial_tile(x * x)[..., None] / x.shape[-1]
        return x / np.sqrt(mean + 1e-5) * weight

    case = nt.Case("rms_norm", {"x": uniform((4, 700)), "weight": uniform(700, seed=1)})
    assert nt.bisect(case, rms_norm).case.inputs["weight"].shape == (257,)

    def blended(x, prior, alpha, beta):
        return alpha * sum_skipping_the_partial_tile(x) + beta * prior

    case = nt.Case("sum", {"x": uniform((4, 700)), "prior": uniform(4)}, axis=-1, alpha=2, beta=3)
    small = nt.bisect(case, blended)
    assert (small.case.inputs["x"].shape, small.case.inputs["prior"].shape) == ((1, 257), (1,))
    assert small.case.params == case.params


def test_a_user_defined_op():
    @nt.op
    def weighted_total(m, x, w):
        return m.sum(x * w)

    case = nt.Case(weighted_total, {"x": uniform((4, 600)), "w": uniform((4, 600), seed=1)})
    small = nt.bisect(case, lambda x, w: sum_skipping_the_partial_tile(x * w))
    assert small.case.inputs["w"].shape == (1, 257)


def test_an_elementwise_fault_ends_at_one_value_beside_one_that_passes():
    def truncating(x):
        return (x.view(np.uint32) & 0xFFFFE000).view(np.float32).astype(np.float16)

    small = nt.bisect(nt.Case("cast", {"x": uniform((9, 40), low=1, high=2)}), truncating)
    assert small.cause == "rounding_mode"
    assert small.case.inputs["x"].shape == (1, 1)
    assert_sound(small, truncating)


def test_wrong_indices_are_bisected_with_their_values():
    def last_of_the_ties(x):
        return x.max(-1), x.shape[-1] - 1 - x[..., ::-1].argmax(-1)

    x = np.round(uniform((6, 90)) * 4)
    small = nt.bisect(nt.Case("max", {"x": x}, axis=-1), last_of_the_ties)
    assert small.cause == "tie_order"
    assert small.case.inputs["x"].shape == (1, 2)
    assert small.case.indices.tolist() == [1]


def test_a_rule_for_ties_stays_with_the_indices():
    def first_of_the_ties(x):
        return x.max(-1), x.argmax(-1)

    x = np.round(uniform((6, 90)) * 4)
    values, indices = first_of_the_ties(x)
    case = nt.Case("max", {"x": x}, values, indices=indices, axis=-1, ties="last")
    small = nt.bisect(case, first_of_the_ties)
    assert (small.case.inputs["x"].shape, small.kernel_errors) == ((1, 2), 0)
    assert nt.bisect(case).case.indices.shape == (1,)


@pytest.mark.parametrize("shape", [(), (1,), (3, 0)])
def test_a_case_with_nothing_to_cut(shape):
    case = nt.Case("sum", {"x": np.full(shape, 0.3, np.float32)}, axis=-1)
    small = nt.bisect(case, lambda x: np.atleast_1d(x).sum(-1) + np.float32(5))
    assert small.case.inputs["x"].size <= 1
    assert not nt.check(small.case).passed
    compile(small.reproducer(), "test_small.py", "exec")


def test_the_search_does_not_slip_into_another_fault():
    def two_faults(x):
        return sum_skipping_the_partial_tile(x) * np.float32(3 if x.shape[-1] < 100 else 1)

    assert nt.bisect(tile_case(), two_faults).case.inputs["x"].shape == (1, 257)


@pytest.mark.parametrize("seed", range(6))
def test_survivors_name_their_place_in_the_original(seed):
    """The kernel drops one marked NaN, wherever that is, so the survivor must point at it."""
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(2, 9, size=rng.integers(2, 5)).tolist())
    axes = tuple(rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)].tolist())
    x, place = uniform(shape, seed=seed), tuple(rng.integers(shape).tolist())
    x[place] = np.nan

    def kernel(x, axis):
        return np.fmax.reduce(x, axis)

    small = nt.bisect(nt.Case("max", {"x": x}, axis=axes), kernel)
    assert small.case.inputs["x"].size == 2
    assert [s.original_index for s in small.survivors if np.isnan(s.value)] == [place]


def test_calls_are_counted_and_steps_only_shrink():
    seen = []

    def counting(x):
        seen.append(x.shape)
        return sum_skipping_the_partial_tile(x)

    small = nt.bisect(tile_case(), counting)
    assert small.calls == len(seen)
    sizes = [(step.elements, step.nonzero) for step in small.steps]
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[-1] == (257, 1)


@pytest.mark.parametrize("calls", [1, 4, 20])
def test_a_budget_of_calls_is_kept_and_reported(calls):
    small = nt.bisect(tile_case(), sum_skipping_the_partial_tile, calls=calls)
    assert small.calls <= calls
    assert small.stopped_by == "calls"
    assert "ran out" in repr(small)
    assert not nt.check(small.case).passed


def test_no_time_gives_the_original():
    small = nt.bisect(tile_case(), sum_skipping_the_partial_tile, seconds=0)
    assert (small.stopped_by, small.case.inputs["x"].shape) == ("seconds", (16, 1000))


def test_an_interrupt_keeps_the_best_so_far():
    count = itertools.count()

    def interrupted(x):
        if next(count) == 30:
            raise KeyboardInterrupt
        return sum_skipping_the_partial_tile(x)

    small = nt.bisect(tile_case(), interrupted)
    assert (small.stopped_by, small.case.inputs["x"].shape) == ("interrupt", (1, 257))
    assert not nt.check(small.case).passed


def _raises(x):
    raise RuntimeError("needs 300 or more")


@pytest.mark.parametrize(
    "misbehave",
    [_raises, lambda x: x, lambda x: None, lambda x: x.sum(-1).astype(np.float16), SystemExit],
    ids=["raises", "shape", "nothing", "dtype", "object"],
)
def test_a_kernel_that_fails_on_a_candidate_only_loses_that_candidate(misbehave):
    def kernel(x):
        return misbehave(x) if x.shape[-1] < 300 else sum_skipping_the_partial_tile(x)

    small = nt.bisect(tile_case(), kernel)
    assert small.case.inputs["x"].shape == (1, 300)
    assert small.kernel_errors > 0
    assert f"{small.kernel_errors} candidates" in repr(small)


def test_a_kernel_that_fails_on_the_original_is_an_error_in_its_own_words():
    with pytest.raises(nt.InputError, match="RuntimeError: needs 300 or more"):
        nt.bisect(tile_case(), _raises)


def test_a_nondeterministic_kernel_is_reported_and_retried():
    count = itertools.count()

    def every_other_time(x):
        return sum_skipping_the_partial_tile(x) if next(count) % 2 else x.sum(-1)

    small = nt.bisect(tile_case(), every_other_time)
    assert small.nondeterministic
    assert "nondeterministic" in repr(small)
    assert small.case.inputs["x"].shape == (1, 257)
    assert not nt.bisect(tile_case(), sum_skipping_the_partial_tile).nondeterministic


def test_a_kernel_that_overwrites_its_inputs_harms_nothing():
    def destructive(x):
        total = sum_skipping_the_partial_tile(x)
        x[...] = np.nan
        return total

    case = tile_case()
    small = nt.bisect(case, destructive)
    np.testing.assert_array_equal(case.inputs["x"], uniform((16, 1000)))
    assert_sound(small, sum_skipping_the_partial_tile)


def test_a_case_that_does_not_fail_is_refused():
    with pytest.raises(nt.InputError, match="does not fail"):
        nt.bisect(tile_case(), lambda x: x.sum(-1))
    x = uniform((4, 1000))
    dump = nt.Case("sum", {"x": x}, sum_skipping_the_partial_tile(x), axis=-1)
    with pytest.raises(nt.InputError, match="although the case's own `actual` does"):
        nt.bisect(dump, lambda x: x.sum(-1))


@pytest.mark.parametrize(
    "bad", [{"calls": 0}, {"calls": 2.5}, {"seconds": -1}, {"seconds": np.nan}, {"kernel": "sum"}]
)
def test_bad_arguments(bad):
    with pytest.raises(nt.InputError):
        nt.bisect(tile_case(), **({"kernel": sum_skipping_the_partial_tile} | bad))


def test_a_stray_write_is_bisected_inside_its_buffer():
    def one_past_each_row(x, destination):
        destination.view[...] = x
        rows, (row_stride, _) = np.arange(len(x)), destination.strides
        destination.buffer[destination.offset + rows * row_stride + x.shape[1]] = 0

    buffer = np.full(200, 7, np.float32)
    view = nt.Destination(buffer, buffer, (6, 10), (16, 1), 11)
    small = nt.bisect(nt.Case("cast", {"x": uniform((6, 10))}, destination=view), one_past_each_row)
    assert small.cause == "stray_write"
    assert small.case.destination.shape == (1, 1)
    assert np.flatnonzero(small.case.destination.after != 7).tolist() == [11, 12]
    assert (buffer == 7).all()


def test_the_result_displays_and_its_case_saves(tmp_path):
    small = nt.bisect(tile_case(note="<b>"), sum_skipping_the_partial_tile)
    assert "Fails at length 257, passes at 256." in small._repr_html_()
    small.case.save(tmp_path / "small.safetensors")
    assert nt.investigate(nt.Case.load(tmp_path / "small.safetensors")).verdict == "wrong"
