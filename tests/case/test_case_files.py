"""Saved cases keep every bit, survive a failed save, and open for ever."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file
from support.rationals import FLOATS, INTEGERS, dtype_of

import numtoolkit as nt

# Written by format version 1. Never regenerate them: users' files are like these.
VERSION_1 = Path(__file__).parent / "version_1"
X = np.float32([[1, 5, 2], [7, 3, 7]])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "case.safetensors"


@pytest.mark.parametrize("name", FLOATS + INTEGERS)
def test_every_bit_of_every_format_is_kept(name, path):
    dtype = dtype_of(name)
    noise = np.random.default_rng(0).bytes(15 * 21 * dtype.itemsize)
    bits = np.frombuffer(noise, np.uint8) & (15 if name == "float4_e2m1fn" else 255)
    x = bits.view(dtype).reshape(15, 21).T
    nt.Case("cast", {"x": x}, x.copy("K")[::-1], to=name).save(path)
    loaded = nt.Case.load(path)
    assert (loaded.inputs["x"].dtype, loaded.actual.shape) == (dtype, (21, 15))
    assert loaded.inputs["x"].tobytes() == x.tobytes()
    assert loaded.actual.tobytes() == x[::-1].tobytes()
    assert loaded.params == {"to": name}


def test_every_argument_is_kept(path):
    case = nt.Case(
        "max",
        {"x": X},
        X.max(1),
        expected=X.max(1).astype(np.float64),
        indices=np.int32([1, 2]),
        tolerance=(1e-3, 0),
        note='naïve "note"\n<b>',
        axis=[np.int64(1)],
        ties="last",
        alpha=np.float32(1),
    )
    case.save(path, origin={"test": "test_max"})
    for loaded in (nt.Case.load(path), pickle.loads(pickle.dumps(case))):
        assert (loaded.op, loaded.tolerance, loaded.note) == ("max", (1e-3, 0), case.note)
        assert loaded.params == {"axis": (1,), "ties": "last", "alpha": 1}
        for name in ("actual", "expected", "indices"):
            np.testing.assert_array_equal(getattr(loaded, name), getattr(case, name), strict=True)
    assert nt.Case.load(path).origin == {"test": "test_max"}
    with safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["numtoolkit"])["version"] == 2
        np.testing.assert_array_equal(file.get_tensor("x"), X)


def test_version_1_files_open():
    selection = nt.Case.load(VERSION_1 / "selection.safetensors")
    assert repr(selection) == "max(x: bfloat16[2, 3], axis=(1,), ties='last') -> bfloat16[2]"
    assert (selection.indices.tolist(), selection.expected.tolist()) == ([1, 2], [5, 7])
    assert (selection.tolerance, selection.note) == ((1e-3, 1e-5), "a note")
    assert selection.origin == {"test": "test_max"}
    assert nt.check(selection).passed

    strided = nt.Case.load(VERSION_1 / "destination.safetensors")
    assert (strided.actual.dtype, strided.tolerance) == (dtype_of("float4_e2m1fn"), "torch")
    assert strided.actual.astype(float).tolist() == [1, -1.5, 6]
    assert (nt.check(strided).outside, nt.check(strided).stray_writes) == (0, 1)

    printed = nt.Case.load(VERSION_1 / "printed.safetensors")
    assert nt.check(printed).passed
    assert not nt.check(nt.Case("sqrt", printed.inputs, np.array(printed.actual))).passed

    assert nt.Case.load(VERSION_1 / "no_output.safetensors").actual is None


def test_a_case_can_be_saved_over_the_file_it_is_mapped_from(path):
    x = np.arange(1 << 23, dtype=np.float32)
    nt.Case("sum", {"x": x}).save(path)
    loaded = nt.Case.load(path)
    loaded.save(path)
    assert np.array_equal(loaded.inputs["x"], x)
    assert np.array_equal(nt.Case.load(path).inputs["x"], x)


def test_a_save_that_runs_out_of_room_leaves_the_old_file(path):
    pytest.importorskip("resource")
    nt.Case("sum", {"x": X}).save(path)
    old = path.read_bytes()
    script = """
import resource, sys, numpy as np, numtoolkit as nt
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
nt.Case("sum", {"x": np.ones(10_000)}).save(sys.argv[1])
"""
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert "InputError: Cannot write" in result.stderr
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], old)


def write_record(path, **changes):
    record = {"version": 1, "op": "sum", "inputs": ["x"], "params": {}, "tolerance": None}
    record |= {"note": None, "origin": {}, "uncertainty": {}} | changes
    save_file({"x": X, "actual": X[0]}, path, {"numtoolkit": json.dumps(record)})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3, "inputs": 0}, "version 3.*Upgrade"),
        ({"version": "1"}, "damaged"),
        ({"inputs": ["y"]}, "damaged"),
        ({"params": {"axis": 5}}, "axis 5"),
        ({"params": {"actual": 1}}, "'actual' cannot be a parameter"),
        ({"params": {"self": 1}}, "'self'"),
        ({"destination": {"shape": [3]}}, "damaged"),
    ],
)
def test_a_bad_record_is_refused_with_the_files_name(path, changes, message):
    write_record(path, **changes)
    with pytest.raises(nt.InputError, match=f"{path.name}.*{message}"):
        nt.Case.load(path)


def test_files_that_hold_no_case(path):
    with pytest.raises(nt.InputError, match=path.name):
        nt.Case.load(path)
    save_file({"weights": X}, path)
    with pytest.raises(nt.InputError, match=r"\(weights\) but no case"):
        nt.Case.load(path)
    path.with_suffix(".html").write_text("<p>Hello</p>")
    with pytest.raises(nt.InputError, match="embeds no case"):
        nt.Case.load(path.with_suffix(".html"))


@pytest.mark.filterwarnings("ignore:The op .* is not defined")
@pytest.mark.parametrize("name", ["selection", "destination", "printed"])
def test_a_damaged_file_opens_or_is_refused(name, path):
    whole, rng = (VERSION_1 / f"{name}.safetensors").read_bytes(), np.random.default_rng(0)
    for length in range(0, len(whole), 37):
        path.write_bytes(whole[:length])
        with pytest.raises(nt.InputError, match=path.name):
            nt.Case.load(path)
    refused = 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = rng.choice(list(b'019-e.x"[]{}'))
        path.write_bytes(damaged)
        try:
            nt.check(nt.Case.load(path))
        except nt.InputError:
            refused += 1
    assert 0 < refused < 300


def test_an_op_that_is_not_defined_here_still_gives_its_tensors(path):
    write_record(path, op="column_total", params={"axis": 0})
    with pytest.warns(UserWarning, match="'column_total' is not defined"):
        case = nt.Case.load(path)
    assert nt.compare(case.actual, case.inputs["x"][0]).max_ulp == 0
    for call in (nt.check, nt.run, nt.reference, nt.investigate):
        with pytest.raises(nt.InputError, match=r"@nt\.op and load the case again"):
            call(case)
    case.save(path)

    @nt.op
    def column_total(m, x):
        return m.sum(x)

    assert nt.reference(nt.Case.load(path)).tolist() == [8, 8, 9]
