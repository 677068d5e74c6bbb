import os
import tracemalloc

import numpy as np
import pytest
import safetensors

import numtoolkit as nt
from numtoolkit._files.buffers import replacing
from numtoolkit._files.safetensors import read_safetensors, safetensors_bytes, write_safetensors
from numtoolkit._floats.formats import FORMATS


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=str)
def test_every_layout_keeps_its_bits_and_suits_the_library(fmt, tmp_path):
    top = 1 << min(fmt.bits, 8)
    noise = np.random.default_rng(0).integers(top, size=(3, 5 * fmt.dtype.itemsize), dtype="u1")
    base = noise.view(fmt.dtype)
    tensors = {
        "rows": base,
        "fortran": np.asfortranarray(base),
        "strided": base[::-1, ::2],
        "broadcast": np.broadcast_to(base[0], (2, 5)),
        "scalar": base[1, 1, ...],
        "empty": base[:0],
    }
    path = tmp_path / "t.safetensors"
    write_safetensors(path, tensors, {"note": "é"})
    theirs = dict(safetensors.deserialize(path.read_bytes()))
    ours, metadata = read_safetensors(path)
    assert metadata == {"note": "é"}
    for name, array in tensors.items():
        assert bytes(theirs[name]["data"]) == ours[name].tobytes() == array.tobytes()
        assert tuple(theirs[name]["shape"]) == ours[name].shape == array.shape
        assert ours[name].dtype == fmt.dtype
        assert not ours[name].flags.writeable


def test_big_endian_values_are_kept():
    tensors, _ = read_safetensors(safetensors_bytes({"x": np.array([1.5, -2], ">f4")}, {}))
    assert tensors["x"].tolist() == [1.5, -2]


def test_a_large_tensor_is_neither_copied_to_be_written_nor_to_be_read(tmp_path):
    tensor = np.broadcast_to(np.arange(4096, dtype="f4"), (2048, 4096))
    tracemalloc.start()
    write_safetensors(tmp_path / "t", {"x": tensor}, {})
    loaded = read_safetensors(tmp_path / "t")[0]["x"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tensor.nbytes / 2
    assert np.array_equal(loaded, tensor)


def test_every_cut_is_refused():
    data = safetensors_bytes({"x": np.ones(3), "y": np.ones(2, "i1")}, {"a": "b"})
    for length in range(len(data)):
        with pytest.raises(nt.InputError):
            read_safetensors(data[:length])


def test_a_failed_write_loses_nothing(tmp_path):
    path = tmp_path / "kept"
    path.write_bytes(b"old")
    with pytest.raises(nt.InputError, match="complex"):
        write_safetensors(path, {"x": np.ones(2, complex)}, {})
    assert os.listdir(tmp_path) == ["kept"]
    assert path.read_bytes() == b"old"


def test_a_new_file_has_ordinary_permissions(tmp_path):
    (tmp_path / "plain").write_bytes(b"")
    with replacing(tmp_path / "new") as file:
        file.write(b"x")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize("place", ["absent/file", "."])
def test_an_unwritable_place_is_named(place, tmp_path):
    with pytest.raises(nt.InputError, match="Cannot write"), replacing(tmp_path / place):
        pass
