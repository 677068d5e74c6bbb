"""The command line and triage, for an op that is a function."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import numtoolkit as nt
from numtoolkit._cli import main

X, DY = np.random.default_rng(0).standard_normal((2, 6, 40), np.float32)
REFERENCES = """
import numpy as np
import torch

def gate(x, *, by=1.0):
    return torch.tanh(x) * by * np.sqrt(4.0)

def pair(x):
    return np.exp(x), x.sum(1)
"""


@pytest.fixture
def numtoolkit(tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("references.py").write_text(REFERENCES)
    arrays = {"x": X, "dy": DY, "y": 6 * np.tanh(X), "dx": 2 * DY / np.cosh(X) ** 2}
    for name, array in (arrays | {"exp": np.exp(X), "sum": X.sum(1), "a=b": np.exp(X)}).items():
        np.save(name, array)

    def call(line):
        status, (out, err) = (
            main(["investigate", *shlex.split(line), "--json"]),
            capsys.readouterr(),
        )
        return status, json.loads(out) if out else err

    return call


@pytest.mark.parametrize(
    ("op", "rest", "status"),
    [
        ("references.py:gate", "--actual y.npy --param by=3", 0),
        ("references.py:gate", "--actual y.npy --library torch", 1),
        ("references.py:gate", "grad_output=dy.npy --backward --actual x=dx.npy", 0),
        ("references.py:pair", "--actual 0=exp.npy 1=sum.npy", 0),
        ("references.py:pair", "--actual 1=sum.npy --actual 0=y.npy", 1),
        ("tanh", "grad_output=dy.npy --backward --actual x=dx.npy", 1),
        ("exp", "--actual a=b.npy", 0),
    ],
)
def test_a_function_is_judged_on_dumps(numtoolkit, op, rest, status):
    assert numtoolkit(f"--op {op} --input x=x.npy {rest}")[0] == status


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--op references.py:gate --library numpy", "--library torch"),
        ("--op references.py:gate --actual sum.npy", "has shape (6,)"),
        ("--op references.py:pair --actual exp.npy", "'0' and '1'"),
        ("--op references.py:pair --actual 0=exp.npy --actual sum.npy", "has no name"),
        ("--op references.py:gate --backward --actual x=dx.npy", "grad_output"),
        ("--op references.py:np", "Name a function"),
        ("--op references.py:gaet", "has no 'gaet'"),
        ("--op atention", "Did you mean 'attention'"),
    ],
)
def test_a_mistake_is_named(numtoolkit, line, words):
    status, said = numtoolkit(f"--input x=x.npy {line}")
    assert (status, words in said) == (2, True), said


def test_a_saved_function_takes_another_output_and_is_triaged(numtoolkit):
    def total(x):
        return x.sum(1)

    Path("cases").mkdir()
    nt.Case(total, {"x": X}, X[:, :32].sum(1)).save("cases/total.safetensors")
    assert numtoolkit("cases/total.safetensors")[1]["cause"] == "dropped_elements"
    assert numtoolkit("--actual sum.npy cases/total.safetensors")[0] == 0
    result = nt.triage("cases", workers=1)
    assert [(g.op, g.cause) for g in result.groups] == [("total", "dropped_elements")], (
        result.skipped
    )
