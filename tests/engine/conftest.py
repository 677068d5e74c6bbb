import contextlib
import math

import pytest

from numtoolkit._engine import evaluation, passes, placement, replaying
from numtoolkit._engine.host import screen as host_screen
from numtoolkit._engine.host import threaded
from numtoolkit._engine.plans import Room
from numtoolkit._engine.problem import Problem
from numtoolkit._engine.tensors import has_gpu, load_jax
from numtoolkit._measure import screen

_ON_HOST = passes.summarise_on_host


@pytest.fixture
def on_path(monkeypatch, tmp_path):
    """A context in which the main pass takes one path, in tiles of some size.

    "plain" judges one tile with the general code. Without a GPU, "xla" runs on the CPU.
    "torch" gives the screen's arithmetic to PyTorch.
    """

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    @contextlib.contextmanager
    def forced(path, elements=None):
        with monkeypatch.context() as patch:
            patch.setenv("NUMTOOLKIT_DEVICE", "gpu" if path == "xla" else "cpu")
            patch.setattr(threaded, "has_threads", lambda: path == "torch")
            if path == "plain":
                patch.setattr(Problem, "rounds_plainly", property(lambda _: False))
                elements = 1 << 30
            if elements and path != "xla":
                room = Room(elements, 4 * elements)
                patch.setitem(vars(evaluation.HOST), "room", room)
                patch.setattr(host_screen, "Room", lambda *_: room)
            if path == "torch":
                pytest.importorskip("torch")
                patch.setattr(threaded, "LARGE", 8)
            elif path == "xla":
                _force_device(patch, elements)
            yield

    return forced


def _force_device(patch, elements):
    load_jax()
    from numtoolkit._engine.gpu import backend, executables, families

    def refuse(*_, **__):
        pytest.fail("The pass left the path under test.")

    def only_for_a_box(problem, box=None):
        return refuse() if box is None else _ON_HOST(problem, box)

    patch.setattr(placement, "has_gpu", lambda: True)
    patch.setattr(screen, "screen_on_host", refuse)
    patch.setattr(passes, "summarise_on_host", only_for_a_box)
    if not has_gpu():  # these tensors are too small to repay optimised code
        patch.setitem(executables._OPTIONS, "xla_backend_optimization_level", 0)
    for room in ("UPLOADED", "SHARED", "FUSED"):
        patch.setattr(families, room, elements or 1 << 16)
    patch.setattr(replaying, "_FUSED", elements or 1 << 16)
    patch.setattr(backend, "HELD", elements or 1 << 16)


@pytest.fixture
def assert_same():
    def compare(got, want):
        """Counts and places are equal. Figures may differ by float64's rounding of a reference."""
        assert getattr(got, "outside", None) == getattr(want, "outside", None)
        got, want = (getattr(result, "comparison", result) for result in (got, want))
        assert [element.index for element in got.worst] == [e.index for e in want.worst]
        assert [element.actual_bits for element in got.worst] == [e.actual_bits for e in want.worst]
        assert got.histogram == want.histogram
        for name, value in vars(want._summary).items():
            found = getattr(got._summary, name)
            if isinstance(value, int):
                assert found == value, name
            elif isinstance(value, float):
                # 2**-53 of a reference is 2**-29 of a float32 ULP, before any cancellation.
                slack = 1e-6 * want._summary.absolute_ulp_sum * (name == "signed_ulp_sum")
                assert math.isclose(found, value, rel_tol=1e-6, abs_tol=slack), name
        assert bool(got._summary.suspects) == bool(want._summary.outside)

    return compare
