"""A diagnosis of tensors that stay on their device finds what one on the host does."""

from dataclasses import replace

import numpy as np
import pytest

import numtoolkit as nt
from numtoolkit._case import outputs
from numtoolkit._engine import placement, views
from numtoolkit._engine.passes import evaluated
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.replaying import Replay
from numtoolkit._engine.tensors import load_jax
from numtoolkit._faults import wrong_format
from numtoolkit._graph import build
from numtoolkit._interpreters.values import Values
from numtoolkit._measure.elements import MEASURES, Elements, find_pattern
from numtoolkit._measure.pooling import ByMagnitude, Histogram, Profile, View, WorstGrid
from numtoolkit._measure.screen import has_gross_errors
from numtoolkit._shrinking import candidate
from numtoolkit._shrinking.search import shrink

X = np.random.default_rng(0).normal(size=(70, 200)).astype(np.float16)


def dropped_tail():
    weights = np.exp(np.float32(X) - X.max(1, keepdims=True))
    return "softmax", np.float16(weights / weights[:, :192].sum(1, keepdims=True))


def narrow_sum():
    return "sum", np.add.accumulate(X, 1)[:, -1]


@pytest.fixture
def resident(monkeypatch):
    """A case whose tensors JAX holds, even if it has no GPU, and which counts as large."""
    jax = load_jax()
    monkeypatch.setattr(placement, "IN_PLACE", X.size)
    usual = outputs.as_tensor
    monkeypatch.setattr(
        outputs, "as_tensor", lambda t, name: t if isinstance(t, jax.Array) else usual(t, name)
    )

    def make(op, actual):
        return nt.Case(op, {"x": jax.numpy.asarray(X)}, jax.numpy.asarray(actual), axis=1)

    return make


@pytest.mark.parametrize("kernel", [dropped_tail, narrow_sum])
def test_a_cause_is_confirmed_in_place(kernel, resident, on_path, monkeypatch):
    def tally(case):
        problem = case._problem_of("")
        return Replay(problem.but(root=model.root), problem).tally()

    op, actual = kernel()
    with on_path("numpy"):
        model = nt.investigate(nt.Case(op, {"x": X}, actual, axis=1))._model
        actual[69:] *= 2
        want = tally(nt.Case(op, {"x": X}, actual, axis=1))
    monkeypatch.setattr(Problem, "on_host", None)
    with on_path("xla", 8192):
        got = tally(resident(op, actual))
    assert (got.size, got.matched, got.unexplained) == (want.size, want.matched, want.unexplained)
    assert got.unexplained == actual[69:].size
    assert {index * 70 // actual.size for index in got.counterexamples} == {69}


def test_failures_are_located_in_place(resident, on_path, monkeypatch):
    actual = np.float16(nt.reference(nt.Case("softmax", {"x": X})))
    actual[3::8, 190:] = 1
    monkeypatch.setattr(Problem, "on_host", None)
    with on_path("xla", 8192):
        problem = resident("softmax", actual)._problem_of("")
        pattern = find_pattern(problem, X.shape)
        assert has_gross_errors(problem)
    assert (pattern.count, pattern.first, pattern.last) == (90, 3 * 200 + 190, 68 * 200 - 1)
    assert [hit.tolist() for hit in pattern.hit.values()] == [
        [*range(3, 70, 8)],
        [*range(190, 200)],
    ]


def test_charts_are_pooled_in_place(resident, on_path, monkeypatch):
    op, actual = dropped_tail()
    actual[[0, 33, 69], [0, 100, 199]] = np.nan, np.inf, -1

    def charts(case):
        elements, view = Elements(nt.check(case).comparison), View.of(X.shape)
        pools = [WorstGrid(view, measure, (9, 33)) for measure in MEASURES.values()]
        histogram, spread, profile = Histogram(), ByMagnitude(), Profile(X.shape, 0, 16)
        elements.survey(*pools, histogram, spread, profile)
        counts = histogram.everything, histogram.outside, spread.left_out, *spread.dots((50, 50))
        return *(pool.worst for pool in pools), *counts, *profile.lines()

    with on_path("numpy"):
        want = charts(nt.Case(op, {"x": X}, actual, axis=1))
    monkeypatch.setattr(Problem, "on_host", None)
    with on_path("xla", 8192):
        got = charts(resident(op, actual))
    for one, other in zip(got, want, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5)


def test_the_finding_is_the_hosts_and_needs_no_download(resident, on_path, monkeypatch):
    op, actual = dropped_tail()
    with on_path("numpy"):
        want = nt.investigate(nt.Case(op, {"x": X}, actual, axis=1))
    monkeypatch.setattr(Problem, "on_host", None)
    monkeypatch.setattr(wrong_format, "LARGEST_COPIED", X.size - 1)
    monkeypatch.setattr(wrong_format, "native", None)
    with on_path("xla", 8192):
        got = nt.investigate(resident(op, actual))
    assert (got.cause, got.detail, got.replay) == ("dropped_elements", want.detail, want.replay)


def test_a_dump_is_shrunk_from_one_downloaded_row(resident, on_path, monkeypatch):
    op, actual = dropped_tail()
    with on_path("numpy"):
        finding = replace(nt.investigate(nt.Case(op, {"x": X}, actual, axis=1)), _model=None)
        want = shrink(finding.case, finding=finding)
        case = resident(op, actual)
        monkeypatch.setattr(candidate, "native", lambda t: t if t.size < X.size else None)
        got = shrink(case, finding=replace(finding, _check=replace(finding._check, case=case)))
    assert got.original is case
    assert got.survivors == want.survivors != ()


def test_a_function_is_judged_and_charted_in_place(resident, on_path, assert_same):
    def function(x):
        return abs(x.astype(np.float32) @ x.astype(np.float32).T / 200).cumsum(1)

    actual = function(X.astype(np.float32))
    actual[69, 69] += 1
    with on_path("numpy"):
        want = nt.check(nt.Case(function, {"x": X}, actual))
    with on_path("xla", 2048):
        got = nt.check(nt.Case(function, {"x": load_jax().numpy.asarray(X)}, actual))
        assert placement.is_diagnosed_on_gpu(got.comparison._problem)
        tile = Elements(got.comparison).at((range(70), range(70)))
    assert_same(got, want)
    assert np.argwhere(tile.outside).tolist() == [[69, 69]]
    bound = Elements(want.comparison).at(tile.box).bound
    np.testing.assert_allclose(tile.bound, bound, rtol=1e-9)


def test_a_whole_tensors_maximum_is_found_in_place(resident, on_path, monkeypatch):
    problem = resident(*dropped_tail())._problem_of("")
    monkeypatch.setattr(views, "elements_at", None)
    with on_path("xla", 4096):
        found = evaluated(problem, build.reduce("max", problem.leaves[0]), Values())
    assert found.value.item() == X.max()
