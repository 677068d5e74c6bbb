"""A diagnosis of tensors that stay on their device finds what one on the host does."""

from dataclasses import replace

import numpy as np
import pytest

import numtoolkit as nt
from numtoolkit._case import case as case_module
from numtoolkit._diagnosis import weighing
from numtoolkit._engine import main_pass
from numtoolkit._engine.device import load_jax
from numtoolkit._engine.sources import Placed
from numtoolkit._hypotheses.sampled_rows import portion
from numtoolkit._measure.damage import has_gross_errors
from numtoolkit._measure.distributions import ByMagnitude, Histogram, Profile
from numtoolkit._measure.elements import Elements
from numtoolkit._measure.measures import MEASURES
from numtoolkit._measure.pattern import find_pattern
from numtoolkit._measure.pooling import Pool, View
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
    from numtoolkit._engine.gpu import diagnosing

    monkeypatch.setattr(main_pass, "DIAGNOSED_IN_PLACE", X.size)
    monkeypatch.setattr(diagnosing, "TILE_ELEMENTS", 8192)

    usual = case_module.as_tensor
    monkeypatch.setattr(
        case_module, "as_tensor", lambda t, name: t if isinstance(t, jax.Array) else usual(t, name)
    )

    def make(op, actual):
        return nt.Case(op, {"x": jax.numpy.asarray(X)}, jax.numpy.asarray(actual), axis=1)

    return make


@pytest.mark.parametrize("kernel", [dropped_tail, narrow_sum])
def test_a_cause_is_confirmed_in_place(kernel, resident, on_path, monkeypatch):
    op, actual = kernel()
    with on_path("numpy"):
        model = nt.investigate(nt.Case(op, {"x": X}, actual, axis=1))._model
        actual[69:] *= 2
        want = weighing.confirm(nt.Case(op, {"x": X}, actual, axis=1)._plan.problem, model, 0)
    monkeypatch.setattr(Placed, "on_host", None)
    with on_path("xla"):
        got = weighing.confirm(resident(op, actual)._plan.problem, model, 0)
    assert (got.size, got.matched, got.unexplained) == (want.size, want.matched, want.unexplained)
    assert got.unexplained == actual[69:].size
    assert {index * 70 // actual.size for index in got.counterexamples} == {69}


def test_failures_are_located_in_place(resident, on_path, monkeypatch):
    actual = np.float16(nt.reference(nt.Case("softmax", {"x": X})))
    actual[3::8, 190:] = 1
    monkeypatch.setattr(Placed, "on_host", None)
    with on_path("xla"):
        problem = resident("softmax", actual)._plan.problem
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
        pools = [Pool(view, measure, (9, 33)) for measure in MEASURES.values()]
        histogram, spread, profile = Histogram(), ByMagnitude(), Profile(X.shape, 0, 16)
        elements.survey(*pools, histogram, spread, profile)
        counts = histogram.everything, histogram.outside, spread.left_out, *spread.dots((50, 50))
        return *(pool.worst for pool in pools), *counts, *profile.lines()

    with on_path("numpy"):
        want = charts(nt.Case(op, {"x": X}, actual, axis=1))
    monkeypatch.setattr(Placed, "on_host", None)
    with on_path("xla"):
        got = charts(resident(op, actual))
    for one, other in zip(got, want, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5)


def test_the_finding_is_the_hosts_and_needs_no_download(resident, on_path, monkeypatch):
    op, actual = dropped_tail()
    with on_path("numpy"):
        want = nt.investigate(nt.Case(op, {"x": X}, actual, axis=1))
    monkeypatch.setattr(Placed, "on_host", None)
    monkeypatch.setattr(weighing, "portion", lambda problem, _: portion(problem, 2000))
    with on_path("xla"):
        got = nt.investigate(resident(op, actual))
    assert (got.cause, got.detail, got.replay) == ("dropped_elements", want.detail, want.replay)


def test_a_dump_is_shrunk_from_one_downloaded_row(resident, on_path, monkeypatch):
    op, actual = dropped_tail()
    with on_path("numpy"):
        finding = replace(nt.investigate(nt.Case(op, {"x": X}, actual, axis=1)), _model=None)
        want = shrink(finding.case, finding=finding)
        case = resident(op, actual)
        monkeypatch.setattr(candidate, "is_diagnosed_on_gpu", lambda _: True)
        monkeypatch.setattr(candidate, "native", lambda t: t if t.size < X.size else None)
        got = shrink(case, finding=replace(finding, _check=replace(finding._check, case=case)))
    assert got.original is case
    assert got.survivors == want.survivors != ()
