"""The compiled passes: shared among shapes, kept on disk, and fit for a GPU."""

import ml_dtypes
import numpy as np
import pytest
from support.ordinary import ordinary_kernel

import numtoolkit as nt
from numtoolkit._api import judging
from numtoolkit._engine.problem import ACTUAL
from numtoolkit._engine.tensors import Borrowed, has_gpu, load_jax, own_jax_settings
from numtoolkit._engine.views import read
from numtoolkit._measure.compare import measure

jax = load_jax()

from numtoolkit._engine.gpu import executables  # noqa: E402

F32, BF16 = np.float32, ml_dtypes.bfloat16


def softmax(shape, dtype=F32):
    x = np.random.default_rng(shape).normal(size=shape).astype(dtype)
    return nt.Case("softmax", {"x": x}, ordinary_kernel("softmax", -1, dtype, x=x))


@pytest.fixture
def compilations(monkeypatch):
    """Each program that XLA compiles, in a process that has loaded none yet."""
    seen, compile_ = [], jax.stages.Lowered.compile
    executables._recall.slot_of.cache_clear()
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda *args: seen.append(args[0]) or compile_(*args)
    )
    return seen


def test_a_family_of_shapes_shares_one_program(on_path, compilations, monkeypatch):
    monkeypatch.setattr(judging, "investigate_case", None)
    with on_path("xla", 1 << 13):
        for shape in [(33, 17), (2, 64), (300, 40), (3, 1, 5, 63)]:
            case = softmax(shape)
            nt.assert_accurate(case.actual, "softmax", case.inputs)
    assert len(compilations) == 1


def later_process(factor):
    executables._recall.slot_of.cache_clear()
    return executables.run(factor, lambda x: factor * x, jax.numpy.ones(3)).tolist()


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "numtoolkit"


def test_a_later_process_loads_only_the_same_program(folder, compilations):
    settings = dict(jax.config.values)
    assert [later_process(factor) for factor in (2, 2, 3, 2)] == [[n] * 3 for n in (2, 2, 3, 2)]
    assert len(compilations) == len(list(folder.iterdir())) == 2
    assert jax.config.values == settings


def test_a_damaged_program_is_compiled_again(folder, compilations):
    later_process(2)
    (file,) = folder.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert later_process(2) == later_process(2) == [2] * 3
    assert len(compilations) == 2


def test_a_folder_that_others_can_write_to_is_not_used(folder, compilations):
    later_process(2)
    folder.chmod(0o777)
    assert later_process(2) == [2] * 3
    assert len(compilations) == 2


def test_programs_run_where_no_folder_can_be_made(folder):
    folder.write_text("a file is in the way")
    assert later_process(2) == [2] * 3


def test_only_the_newest_programs_are_kept(folder, monkeypatch):
    monkeypatch.setattr(executables, "_MOST_FILES", 2)
    for factor in range(4):
        later_process(factor)
    assert len(list(folder.iterdir())) == 2


class Lowered(Exception):
    pass


@pytest.mark.parametrize("op", ["softmax", "matmul"])
@pytest.mark.parametrize(
    "judge", [nt.check, lambda c: nt.assert_accurate(c.actual, c.op, c.inputs)]
)
def test_the_passes_lower_for_cuda_with_no_kernel_of_our_own(op, judge, on_path, monkeypatch):
    def lower(key, function, *args):
        traced = jax.jit(function).trace(*args)
        raise Lowered(traced.lower(lowering_platforms=("cuda",)).as_text())

    monkeypatch.setattr(executables, "run", lower)
    x = np.ones((50, 50), BF16)
    case = nt.Case(op, {"a": x, "b": x} if op == "matmul" else {"x": x}, x.copy())
    with on_path("xla"), pytest.raises(Lowered, match=r"stablehlo\.reduce") as lowered:
        judge(case)
    assert "custom_call" not in str(lowered.value)


def borrow(array):
    torch = pytest.importorskip("torch")
    bits = torch.from_numpy(np.ascontiguousarray(array.T).view(f"i{array.itemsize}"))
    strided = bits.permute(*reversed(range(array.ndim))).view(getattr(torch, array.dtype.name))
    return Borrowed.of(strided.cuda() if torch.cuda.is_available() and has_gpu() else strided)


@pytest.mark.parametrize("hold", [borrow, jax.numpy.asarray])
def test_resident_tensors_are_cut_and_gathered_where_they_are(hold, on_path, assert_same):
    case = softmax((3, 50, 40), BF16)
    case.actual[2, 49, 39] *= 2
    with on_path("plain"):
        want = nt.check(case)
    problem = case._problem_of("")
    with own_jax_settings():
        resident = problem.but(inputs={name: hold(x) for name, x in problem.inputs.items()})
    with on_path("xla", 1 << 13):
        assert_same(measure(resident, case.actual.shape), want.comparison)
    rows = read(resident.actual, ((0, 2), (3, 49), range(40)), resident.inputs)
    np.testing.assert_array_equal(rows, case.actual[::2, [3, 49]])
    np.testing.assert_array_equal(resident.on_host.inputs[ACTUAL], case.actual)


@nt.op
def engine_scaled_sum(m, x, *, n=3.0):
    return m.sum(x) * n


def test_a_parameter_is_not_taken_for_the_length_of_a_row(on_path):
    x = np.ones((5, 7), F32)
    with on_path("xla", 256):
        assert nt.check(nt.Case(engine_scaled_sum, {"x": x}, np.full(5, 21, F32), axis=1)).passed
