"""A reproducer runs for someone who has neither numtoolkit nor the kernel's module."""

import importlib
import runpy
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import numtoolkit as nt

X = np.random.default_rng(0).uniform(1, 2, (2, 40)).astype(np.float32)

# Each leaves out all but the first KEPT terms.
SOURCE = """
import functools
import numpy
from numpy import sum as total
import numtoolkit as nt

KEPT = 32
WEIGHTS = numpy.ones(99, "f4")

@functools.cache
def limit():
    return KEPT

def kernel(x, axis):
    return total(x[:, : limit()], axis)

def calls_kernel(x):
    return kernel(x, 1)

def closure():
    axis = -1
    def inner(x):
        return numpy.array([row[:KEPT].sum(axis) for row in x])
    return inner

def strided(x, destination):
    destination.view[...] = x[:, :KEPT].sum(1)

def with_weights(x):
    return (x * WEIGHTS[: x.shape[1]])[:, :32].sum(1)

def returns_bfloat16(x):
    import torch
    return torch.tensor(x.astype("f4"))[:, :KEPT].sum(1).bfloat16()

def through_torch():
    return nt.kernels.from_torch(lambda values, to: values[:, :KEPT].float().sum(1).to(to))
"""


@pytest.fixture
def reproduce(tmp_path, monkeypatch):
    """The path of a reproducer for a kernel of a module, which is then gone."""

    def write(expression, dtype=np.float32):
        (tmp_path / "theirs.py").write_text(SOURCE)
        with monkeypatch.context() as patch:
            patch.syspath_prepend(tmp_path)
            kernel = eval(expression, vars(importlib.import_module("theirs")).copy())
            case = nt.Case("sum", {"x": X.astype(dtype)}, axis=1)
            script = nt.bisect(case, kernel, calls=2).reproducer()
        del sys.modules["theirs"]
        (tmp_path / "theirs.py").unlink()
        assert "numtoolkit" not in script
        (tmp_path / "test_sum.py").write_text(script)
        return tmp_path / "test_sum.py"

    return write


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        ("kernel", np.float32),
        ("calls_kernel", np.float32),
        ("closure()", np.float32),
        ("strided", np.float16),
        ("returns_bfloat16", ml_dtypes.bfloat16),
        ("through_torch()", ml_dtypes.bfloat16),
        ("nt.kernels.from_torch(strided)", np.float32),
        ("nt.kernels.from_jax(closure())", np.float64),
    ],
)
def test_it_fails_until_the_copy_of_the_kernel_is_mended(reproduce, expression, dtype, capsys):
    if "torch" in expression or "bfloat16" in expression:
        pytest.importorskip("torch")
    path = reproduce(expression, dtype)
    with pytest.raises(AssertionError, match="got"):
        runpy.run_path(str(path), run_name="__main__")
    path.write_text(path.read_text().replace("KEPT = 32", "KEPT = 40"))
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out.endswith("passed\n")


def test_it_fails_aloud_under_plain_python(reproduce):
    result = subprocess.run([sys.executable, "-I", reproduce("kernel")], capture_output=True)
    assert (result.returncode, b"AssertionError: got" in result.stderr) == (1, True)
    assert b"No module named 'theirs', so this tests the copy" in result.stdout


def test_it_says_why_a_kernel_is_left_out(reproduce):
    path = reproduce("functools.partial(with_weights)")
    assert "could not be copied here: `under_test` is a partial" in path.read_text()
    with pytest.raises(AssertionError, match="got"):
        runpy.run_path(str(path), run_name="__main__")


def test_a_kernel_that_cannot_be_copied_is_still_imported(reproduce):
    with pytest.raises(ModuleNotFoundError, match="theirs"):
        runpy.run_path(str(reproduce("with_weights")))
