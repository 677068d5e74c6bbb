"""A small file cannot ask for great memory or time, and real cases are within the limits."""

import numpy as np
import pytest

import numtoolkit as nt
from numtoolkit._ops.definition import REGISTRY

X = np.ones(4, np.float32)


def spread(x, length):
    return x[:1] * np.arange(length // 1024, dtype="f")[:, None] * np.arange(1024, dtype="f")


def many_steps(x):
    wide = spread(x, 1 << 20)
    for _ in range(1000):
        wide = np.sin(wide)
    return wide.sum(1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sort(spread(x, 1 << 23).reshape(-1))[:1],
        lambda x: np.cumsum(spread(x, 1 << 23).reshape(-1))[-1:],
        lambda x: spread(x, 1 << 26).sum(),
        many_steps,
    ],
)
def test_a_costly_program_is_refused(function, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("numtoolkit._case.file.check_size", lambda *_: None)
        nt.Case(function, {"x": X}).save(tmp_path / "case.safetensors")
    with pytest.raises(nt.InputError, match="the limit for a case file"):
        nt.Case.load(tmp_path / "case.safetensors")


def outer_sum():
    @nt.op(broadcast=True)
    def outer_sum(m, a, b, c):
        return m.sum(a * b * c)

    del REGISTRY["outer_sum"]
    a = np.ones((1000, 1, 1), np.float32)
    return nt.Case(outer_sum, {"a": a, "b": a[:, 0], "c": a[:, 0, 0]}, X[0].copy(), axis=(0, 1, 2))


@pytest.mark.parametrize(
    "make",
    [
        outer_sum,
        lambda: nt.Case("matmul", {"a": np.ones((9**5, 1), "e"), "b": np.ones((1, 9**5), "e")}),
        lambda: nt.Case("sum", {"x": np.ones((1 << 40, 0), np.float32)}, axis=1),
    ],
)
def test_a_costly_formula_is_refused(make, tmp_path):
    make().save(tmp_path / "case.safetensors")
    with pytest.raises(nt.InputError, match="the limit for a case file"):
        nt.Case.load(tmp_path / "case.safetensors")


def attention(q, k, v):
    scores = np.exp(q @ k.T - (q @ k.T).max(1, keepdims=True))
    return scores / scores.sum(1, keepdims=True) @ v


def recurrence(q, k, v):
    state, rows = np.zeros((16, 16), np.float32), []
    for t in range(len(q)):
        state = 0.9 * state + k[t][:, None] * v[t]
        rows.append(q[t] @ state)
    return np.stack(rows)


@pytest.mark.parametrize(("function", "length"), [(attention, 1 << 16), (recurrence, 512)])
def test_real_cases_open(function, length, tmp_path):
    x = np.ones((length, 16), np.float16)
    nt.Case(function, dict.fromkeys("qkv", x), x.copy()).save(tmp_path / "case.safetensors")
    assert nt.Case.load(tmp_path / "case.safetensors").actual.shape == x.shape
