"""`numtoolkit investigate` and `numtoolkit compare`, as a user types them."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import numtoolkit as nt
from numtoolkit._case.file import Undefined
from numtoolkit._cli import main

FLAGSHIP = Path(__file__).parents[1] / "data" / "log_softmax_grad_miopen.safetensors"
X = np.random.default_rng(0).standard_normal((2, 3, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def _dumps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    np.save("x.npy", X)
    np.save("sum.npy", X.sum((0, 2)))
    np.savez("both.npz", **{"onnx::x,1": X, "off": np.nextafter(X, 9)})
    X.astype(ml_dtypes.bfloat16).tofile("x.bin")
    nt.Case("sum", {"x": X}, X.sum((0, 2)), axis=(0, 2)).save("sum.safetensors")


@pytest.fixture
def numtoolkit(capsys):
    def call(line):
        return main(shlex.split(line)), *capsys.readouterr()

    return call


def test_the_main_job_in_a_process_of_its_own():
    command = [sys.executable, "-m", "numtoolkit", "investigate", FLAGSHIP]
    result = subprocess.run([*command, "--json", "--report", "report.html"], capture_output=True)
    facts = json.loads(result.stdout)
    assert (result.returncode, facts["version"], facts["verdict"]) == (1, 1, "imprecise")
    assert {"cause", "replay"} <= facts.keys()
    assert "imprecise" in Path("report.html").read_text(encoding="utf-8")


def test_a_closed_pipe_loses_neither_the_report_nor_the_status():
    command = [sys.executable, "-m", "numtoolkit", "investigate", "sum.safetensors"]
    with subprocess.Popen([*command, "--report", "report.json"], stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0
    assert json.loads(Path("report.json").read_text())["verdict"] == "rounding"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_one_line_and_loses_no_report():
    command = [sys.executable, "-m", "numtoolkit", "investigate", "sum.safetensors", "--json"]
    with open("/dev/full", "w") as full:
        result = subprocess.run([*command, "--report", "r.md"], stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 2
    assert (
        result.stderr == b"numtoolkit: Cannot write to standard output: No space left on device.\n"
    )
    assert "sum.safetensors" in Path("r.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("sum.safetensors", 0),
        ("sum.safetensors --param alpha=2", 1),
        ("--op sum --input x=x.npy --actual sum.npy --param axis=0,2", 0),
        ("--op sum --input x=x.npy --actual sum.npy --param 'axis=[0, -1]' alpha=3/3", 0),
        ("--op mean --input x=x.npy --actual sum.npy --param axis=0,2 --param alpha=8", 0),
        ("--op norm1 --input x=x.npy --actual sum.npy --param axis=0,2", 1),
        ("--op cast --input x=x.npy --actual x.bin:dtype=bf16:shape=2,3,4 --param clamp=true", 0),
    ],
)
def test_the_status_follows_the_verdict(numtoolkit, line, status):
    found, out, _ = numtoolkit(f"investigate {line}")
    assert (found, out.startswith("rounding")) == (status, status == 0)


def test_expected_tolerance_and_indices(numtoolkit):
    np.savez("max.npz", values=X.max(2), right=X.argmax(2), wrong=X.argmin(2))
    line = "investigate --op max --input x=x.npy --param axis=2 --actual max.npz:name=values --json"
    assert numtoolkit(f"{line} --indices max.npz:name=right")[0] == 0
    assert json.loads(numtoolkit(f"{line} --indices max.npz:name=wrong")[1])["wrong_indices"] == 6

    case = nt.Case("max", {"x": X}, X.max(2), expected=X.max(2), tolerance=(1e-3, 1e-5), axis=2)
    _, out, _ = numtoolkit(f"{line} --expected max.npz:name=values --tolerance 1e-3,1e-5")
    assert json.loads(out) == nt.investigate(case).to_dict()


def test_judging_our_own_kernel_is_pointed_out(numtoolkit):
    status, _, err = numtoolkit("investigate --op cast --input x=x.npy")
    assert (status, "package's own kernel" in err) == (0, True)


@pytest.mark.parametrize("module", ["my_ops", "my_ops.py"])
def test_a_users_op_is_imported_on_request(numtoolkit, module):
    name = f"triple_from_{module.replace('.', '_')}"
    source = f"import numtoolkit as nt\nprint('hello')\n@nt.op\ndef {name}(m, x): return 3 * x"
    Path("my_ops.py").write_text(source)
    case = nt.Case("sqrt", {"x": np.float32(2)}, np.float32(6))
    case._replace(op=Undefined(name)).save("mine.safetensors")  # as version 1 held a user's op

    status, _, err = numtoolkit("investigate mine.safetensors")
    assert (status, "--import" in err, err.count("\n")) == (2, True, 1)
    status, out, _ = numtoolkit(f"investigate mine.safetensors --import {module} --json")
    assert (status, json.loads(out)["op"]) == (0, name)


@pytest.mark.parametrize(
    ("line", "status", "max_ulp"),
    [
        ("x.npy both.npz:name=onnx::x,1", 0, 0),
        ("both.npz:name=off x.npy", 1, 1),
        ("both.npz:name=off x.npy --max-ulp 1", 0, 1),
        ("x.bin:dtype=BF16:shape=2x3x4 x.npy", 0, pytest.approx(0.25, abs=0.25)),
        ("'x.bin,Dtype=torch.bfloat16,shape=(2, 3, 4)' x.npy", 0, pytest.approx(0.25, abs=0.25)),
        ("view.npy x.npy:shape=3,2:strides=4,2:offset=12", 0, 0),
        ("run:shape=1.npy x.npy", 0, 0),
    ],
)
def test_compare(numtoolkit, line, status, max_ulp):
    np.save("view.npy", X[1, :, ::2])
    np.save("run:shape=1.npy", X)
    found, out, err = numtoolkit(f"compare {line} --json")
    assert (found, json.loads(out)["max_ulp"], err) == (status, max_ulp, "")


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_line_beside_the_result(numtoolkit):
    Path("printed.txt").write_text("tensor([1.4142, 1.7321])")
    _, out, err = numtoolkit("compare printed.txt printed.txt")
    assert out.startswith("2 elements of float32")
    assert err.startswith("numtoolkit: warning: printed.txt")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("investigate", "Give a CASE file"),
        ("investigate missing.safetensors", "missing.safetensors"),
        ("investigate x.npy", "not a safetensors file"),
        ("investigate --op summ --input x=x.npy", "Did you mean 'sum'"),
        ("investigate --op sum --input x.npy", "--input x=x.npy"),
        ("investigate --op sum --input x=x.npy x=x.npy", "x twice"),
        ("investigate --op sum", "needs the input 'x'"),
        ("investigate sum.safetensors --param axis=7", "axis 7"),
        ("investigate sum.safetensors --param alpha=1/0", "alpha='1/0'"),
        ("investigate sum.safetensors --param actual=1", "cannot be a parameter"),
        ("investigate sum.safetensors --tolerance 1e-3", "(rtol, atol)"),
        ("investigate sum.safetensors --seconds -1", "seconds=-1"),
        ("investigate sum.safetensors --import missing.py", "Cannot import missing.py"),
        ("investigate sum.safetensors --report missing/report.json", "missing/report.json"),
        ("bisect sum.safetensors --out small.html", "name in .safetensors"),
        ("bisect sum.safetensors --out small --kernel a:b --command c", "Keep one"),
        ("investigate missing.safetensors --report report.pdf", "End it in .html"),
        ("compare x.npy sum.npy", "shape (3,)"),
        ("compare x.bin x.npy", ":dtype=bf16:shape="),
        ("compare both.npz x.npy", ":name="),
        ("compare both.npz:off x.npy", "both.npz:name=off"),
        ("compare x.bin:dtpye=bf16 x.npy", "Did you mean 'dtype'"),
        ("compare x.bin:dtype=bf16:shape=two x.npy", "shape=two"),
        ("compare x.npy x.npy --max-ulp nan", "--max-ulp nan"),
    ],
)
def test_bad_input_is_explained_without_a_traceback(numtoolkit, line, message):
    status, _, err = numtoolkit(line)
    assert (status, message in err, "Traceback" in err) == (2, True, False), err
