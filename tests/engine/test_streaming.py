"""Passes over tensors that are far larger than the memory they may use."""

import io
import sys
import tracemalloc

import numpy as np
import pytest

import numtoolkit as nt
from numtoolkit._engine import threads
from numtoolkit._engine.passes import over_verdicts
from numtoolkit._engine.tensors import load_jax

LENGTH = 1 << 22


def softmax(x):
    weights = np.exp(x - x.max())
    return weights / weights.sum()


@pytest.fixture(scope="module", params=["softmax", softmax], ids=["op", "function"])
def long_row(request, tmp_path_factory):
    """One memory-mapped row, whose softmax is uniform but for a planted error."""
    folder = tmp_path_factory.mktemp("dump")
    x, actual = (
        np.lib.format.open_memmap(folder / name, "w+", np.float32, (LENGTH,)) for name in "xy"
    )
    x[:], actual[:] = 3, 1 / LENGTH
    actual[LENGTH - 7] *= 1.5
    return nt.Case(request.param, {"x": x}, actual)


def test_a_long_row_is_never_held_whole(long_row, on_path):
    with on_path("numpy", 1 << 13):
        nt.compare(np.ones(1), np.ones(1))  # what is allocated once is not the row's doing
        tracemalloc.start()
        result = nt.check(long_row)
        count = sum(
            tile.size for tile in over_verdicts(long_row._problem_of(""), lambda _, j: j.ulps)
        )
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert (result.outside, result.comparison.worst_index, count) == (1, (LENGTH - 7,), LENGTH)
    assert peak < 2 * LENGTH  # a quarter of the row in float64


def test_a_long_row_goes_to_the_device_in_slabs(long_row, on_path, monkeypatch):
    jax, sizes = load_jax(), []
    monkeypatch.setattr("numtoolkit._engine.gpu.backend._MOST_UPLOADED", LENGTH)
    put = jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x, *to: sizes.append(x.size) or put(x, *to))
    with on_path("xla", 300_000):
        result = nt.check(long_row)
    assert (result.outside, result.comparison.worst_index) == (1, (LENGTH - 7,))
    assert result.comparison.max_ulp == 2**22
    assert 1000 < max(sizes) <= 300_000


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "patience", "shown"),
    [(Terminal, 0, True), (Terminal, 600, False), (io.StringIO, 0, False)],
)
def test_only_long_passes_show_progress_and_never_in_a_log(
    stream, patience, shown, long_row, on_path, monkeypatch
):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(threads, "PATIENCE", patience)
    with on_path("numpy"):
        nt.check(long_row)
    assert ("%|" in sys.stderr.getvalue()) == shown


@pytest.mark.parametrize("wanted", [False, True])
def test_switching_progress_off_reaches_each_pass(wanted, monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(threads, "PATIENCE", 0)
    nt.sweep([nt.Case("sum", {"x": np.ones(9)})], lambda x: x.sum(), progress=wanted)
    assert bool(sys.stderr.getvalue()) == wanted
