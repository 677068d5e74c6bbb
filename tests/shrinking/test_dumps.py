"""Bisecting with no kernel to run."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support.bisectable import sum_skipping_the_partial_tile, uniform

import numtoolkit as nt

MIOPEN = Path(__file__).parents[2] / "data" / "log_softmax_grad_miopen.safetensors"


def test_a_replayed_dump_is_shrunk_against_its_model_and_says_so():
    small = nt.bisect(nt.Case.load(MIOPEN))
    assert (small.method, small.cause) == ("model", "narrow_accumulator")
    assert small.case.inputs["dy"].size <= 4
    assert small.case.inputs["dy"].ndim == 3
    assert np.count_nonzero(small.case.inputs["dy"]) >= 2  # or there would be no sum to round
    assert small.case.origin["actual"] == "model"
    assert not nt.check(small.case).passed
    assert "model" in repr(small)
    assert "The kernel itself has not run" in small.reproducer()


def test_an_unexplained_dump_keeps_the_failing_row_with_its_own_output():
    x = uniform((5, 7, 60))
    expected = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    actual = expected.copy()
    actual[3, 4] += uniform(60, seed=1)
    small = nt.bisect(nt.Case("softmax", {"x": x}, actual, expected=expected))
    assert (small.method, small.cause) == ("rows", "unexplained")
    for kept, whole in [(small.case.actual, actual), (small.case.expected, expected)]:
        np.testing.assert_array_equal(kept, whole[3:4, 4:5])
    np.testing.assert_array_equal(small.case.inputs["x"], x[3:4, 4:5])
    assert small.survivors[0].original_index == (3, 4, 0)
    assert "actual" not in small.case.origin


def test_a_live_kernel_replaces_a_models_output():
    x = uniform((16, 1000))
    modelled = nt.Case("sum", {"x": x}, sum_skipping_the_partial_tile(x), axis=-1)
    modelled.origin["actual"] = "model"
    small = nt.bisect(modelled, sum_skipping_the_partial_tile)
    assert small.case.origin == {"bisected_for": "dropped_elements"}


def test_a_healthy_dump_is_refused():
    x = uniform((4, 100))
    with pytest.raises(nt.InputError, match="does not fail"):
        nt.bisect(nt.Case("sum", {"x": x}, x.sum(-1), axis=-1))
    with pytest.raises(nt.InputError, match="no `actual`"):
        nt.bisect(nt.Case("sum", {"x": x}, axis=-1))


def test_a_mapped_dump_is_not_loaded_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMTOOLKIT_DEVICE", "cpu")  # a GPU's tiles in flight could hold it all
    x = np.tile(uniform((16, 1000)), (2048, 1))  # far more than the tiles of eight threads
    nt.Case("sum", {"x": x}, sum_skipping_the_partial_tile(x), axis=-1).save(tmp_path / "big")
    case = nt.Case.load(tmp_path / "big")
    tracemalloc.start()
    try:
        small = nt.bisect(case, calls=5)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(small.case.inputs["x"]) == 1
    assert peak < x.nbytes / 2


def test_a_wrong_reduction_over_nothing_has_no_input_to_cut():
    case = nt.Case("sum", {"x": np.ones((4, 0, 6), "f4")}, np.ones((4, 6), "f4"), axis=1)
    assert "from 0 input elements to 0" in repr(nt.bisect(case))
