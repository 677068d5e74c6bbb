"""A function's reproducer fails with the faulty kernel, and passes once that is mended."""

import runpy
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from support import tiled
from support.tiled import normal

import numtoolkit as nt

NORM = normal(x=(20, 4), weight=(4,), grad_output=(20, 4))
TARGETS = normal(logits=(6, 20)) | {"target": np.arange(6)}
QKV = normal(q=(1, 1, 72, 16), k=(1, 1, 72, 16), v=(1, 1, 72, 16))


def written(tmp_path, small):
    script = small.reproducer()
    assert "numtoolkit" not in script
    (path := tmp_path / "test_small.py").write_text(script)
    return path


def run(path):
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize(
    ("op", "inputs", "faulty", "mended"),
    [
        (tiled.attention, QKV, "flash_without_tail", "flash"),
        (tiled.cross_entropy, TARGETS, "cross_entropy_without_tail", "cross_entropy"),
        (
            nt.backward(tiled.rms_norm),
            NORM,
            "rms_norm_gradients_without_last_rows",
            "rms_norm_gradients",
        ),
    ],
)
def test_it_follows_the_fix(tmp_path, monkeypatch, op, inputs, faulty, mended):
    path = written(tmp_path, nt.bisect(nt.Case(op, inputs), getattr(tiled, faulty), calls=3))
    with pytest.raises(AssertionError, match="got"):
        run(path)
    monkeypatch.setattr(tiled, faulty, getattr(tiled, mended))
    run(path)


def test_it_fails_aloud_for_a_colleague_without_the_module(tmp_path):
    small = nt.bisect(
        nt.Case(tiled.cross_entropy, TARGETS), tiled.cross_entropy_without_tail, calls=3
    )
    command = [sys.executable, "-I", written(tmp_path, small)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    assert (done.returncode, "AssertionError: got" in done.stderr) == (1, True)
    assert "this tests the copy" in done.stdout


def test_a_dump_returns_what_was_observed(tmp_path):
    outputs = (None, tiled.cross_entropy_without_tail(**TARGETS)[1])
    path = written(tmp_path, nt.bisect(nt.Case(tiled.cross_entropy, TARGETS, outputs), calls=3))
    assert "return (None, OBSERVED)" in path.read_text()
    with pytest.raises(AssertionError, match="got"):
        run(path)


def test_a_pytorch_kernel_gets_several_gradients_and_its_settings(tmp_path):
    torch = pytest.importorskip("torch")

    def halves(x, scale):
        return x * scale, torch.exp(x)

    def kernel(x, grad_output, scale):
        first, second = grad_output
        return {"x": (first.float() * scale - second.float() * x.float().exp()).to(x.dtype)}

    x, first, second = (t.astype(ml_dtypes.bfloat16) for t in normal(a=8, b=8, c=8).values())
    op = nt.backward(nt.function(halves, "torch"))
    case = nt.Case(op, {"x": x, "grad_output": (first, second)}, scale=0.5)
    path = written(tmp_path, nt.bisect(case, nt.kernels.from_torch(kernel), calls=3))
    with pytest.raises(AssertionError, match="got"):
        run(path)
    path.write_text(path.read_text().replace("scale - second", "scale + second"))
    run(path)


def test_an_output_of_too_narrow_a_type_fails_until_it_is_widened(tmp_path):
    x = np.float32([1, 2, 3])  # whose squares float16 holds exactly
    case = nt.Case(lambda x: x * x, {"x": x}, (x * x).astype(np.float16))
    path = written(tmp_path, nt.bisect(case, calls=3))
    with pytest.raises(AssertionError, match="the output is float16, narrower"):
        run(path)
    path.write_text(path.read_text().replace("return OBSERVED", "return RIGHT.astype('f4')"))
    run(path)
