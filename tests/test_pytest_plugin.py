import os
import subprocess
import sys

import numpy as np
import pytest

import numtoolkit as nt

TESTS = """
import numpy as np, pytest, numtoolkit as nt

X = np.float32([1, 4, 9])

def off_by(error):
    nt.assert_accurate(np.sqrt(X) + np.float32(error), "sqrt", {"x": X})

@pytest.mark.parametrize("error", [0, 1, 2], ids=["right", "a/b", "a:b"])
def test_sqrt(error):
    off_by(error)

def test_wrapped():
    try:
        off_by(3)
    except AssertionError as error:
        raise RuntimeError("with context") from error

def test_meant_to_raise():
    with pytest.raises(AssertionError):
        off_by(1)

@pytest.mark.xfail
def test_known():
    off_by(1)

def test_other():
    assert 1 == 2
"""


def run_pytest(folder, *options, tests=TESTS):
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / "test_kernel.py").write_text(tests)
    # Loading by the entry point's name checks that it is installed, and leaves other plugins out.
    command = [sys.executable, "-m", "pytest", "-p", "numtoolkit", *options]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True
    ).stdout


def test_each_failing_case_is_saved_and_listed_under_xdist(tmp_path):
    pytest.importorskip("xdist")
    output = run_pytest(tmp_path, "-p", "xdist", "-n", "2")
    assert "4 failed, 2 passed, 1 xfailed" in output
    summary = output.partition("numtoolkit: failing cases")[2]
    errors = {}
    for path in (tmp_path / "numtoolkit-failures").iterdir():
        case = nt.Case.load(path)
        assert path.name in summary
        assert case.origin["numpy"] == np.__version__
        assert case.origin["device"]
        errors[case.origin["test"].removeprefix("test_kernel.py::")] = case.actual[0] - 1
    assert errors == {"test_sqrt[a/b]": 1, "test_sqrt[a:b]": 2, "test_wrapped": 3}


def test_a_report_on_request_in_a_chosen_folder(tmp_path):
    output = run_pytest(tmp_path, "-k", "wrapped", "--numtoolkit-dir=out/ci", "--numtoolkit-report")
    (report,) = (tmp_path / "out/ci").glob("*.html")
    assert report.name in output
    assert "sqrt" in report.read_text("utf-8")


def test_an_inconclusive_case_fails_and_is_saved(tmp_path):
    tests = """
import numpy as np, numtoolkit as nt
def test_zeros():
    x = np.float16(np.random.default_rng(0).normal(size=(4, 4096)))
    nt.assert_accurate(np.zeros(4, "f2"), "sum", {"x": x}, axis=1, accumulate="bfloat16")
"""
    assert "test_zeros: inconclusive\n" in run_pytest(tmp_path, tests=tests)
    assert len(list((tmp_path / "numtoolkit-failures").iterdir())) == 1


def test_a_folder_that_cannot_be_made_does_not_end_the_run(tmp_path):
    output = run_pytest(tmp_path, "-k", "wrapped or meant", "--numtoolkit-dir=pytest.ini/cases")
    assert "1 failed, 1 passed" in output
    assert "not saved" in output


def test_it_is_free_when_unused(tmp_path):
    tests = "import sys\ndef test(): assert not {'jax', 'matplotlib', 'numpy'} & {*sys.modules}"
    output = run_pytest(tmp_path, tests=tests)
    assert "1 passed" in output
    assert "failing cases" not in output
    assert not (tmp_path / "numtoolkit-failures").exists()


def test_a_failing_function_is_saved_with_its_program(tmp_path):
    tests = """
import numpy as np, numtoolkit as nt

def test_square():
    x = np.arange(32, dtype=np.float32)
    nt.assert_accurate((x * 3.125, x), lambda x, kind: (x * 3, x), {"x": x}, kind=np.float32)
"""
    assert "not saved" not in run_pytest(tmp_path, "--numtoolkit-report", tests=tests)
    for saved in sorted((tmp_path / "numtoolkit-failures").iterdir()):
        found = nt.investigate(nt.Case.load(saved))
        assert (found.cause, found.output) == ("wrong_scale", "0")
    assert saved.suffix == ".safetensors"
