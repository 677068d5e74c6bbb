"""NumPy's files, safetensors, ONNX tensors, Polygraphy's JSON and raw bytes."""

import base64
import io
import json
import sys
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import numtoolkit as nt
from numtoolkit._floats.formats import FORMATS

X = np.array([[0.5, 1, 1.5], [2, 3, 6]], "f4")  # numbers of every format with a fraction
FLOATS = [name for name, fmt in FORMATS.items() if fmt.precision > 1 and not fmt.is_integer]
FLOATS.remove("tf32")


def assert_same(got, wanted):
    assert (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())


def npy_bytes(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def written(path, data):
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_every_format_through_numpy_as_itself_and_as_bits(dtype, save, tmp_path):
    x = X.astype(dtype)
    bits = x.view(f"u{x.itemsize}")
    for stored in (x, np.asfortranarray(x), bits, bits.astype(bits.dtype.newbyteorder(">"))):
        with open(tmp_path / "dump", "wb") as file:
            save(file, stored)
        assert_same(nt.load(tmp_path / "dump", dtype=dtype), x)


@pytest.mark.parametrize("x", [X.astype(">f8"), X[0, 0, ...], X[:0], X > 1, X.astype("i8")])
def test_unusual_arrays_load_as_native_and_writable(x, tmp_path):
    got = nt.load(written(tmp_path / "x.npy", npy_bytes(x)))
    assert_same(got, x.astype(x.dtype.newbyteorder("=")))
    assert got.flags.writeable


def test_the_header_that_numpy_cannot_read(tmp_path):
    x = X.astype(ml_dtypes.float8_e5m2)
    path = written(tmp_path / "x.npy", npy_bytes(x.view("u1")).replace(b"|u1", b"<f1"))
    assert_same(nt.load(path, dtype="e5m2"), x)
    with pytest.raises(nt.InputError, match=r"dtype=.*float8_e5m2"):
        nt.load(path)


@pytest.mark.parametrize("name", ["BF16", "torch.bfloat16", "jnp.bfloat16", "__nv_bfloat16"])
def test_bfloat16_by_the_ways_out_of_pytorch(name, tmp_path):
    x = X.astype(ml_dtypes.bfloat16)
    for stored in (x.view("i2"), X):
        assert_same(nt.load(written(tmp_path / "x.npy", npy_bytes(stored)), dtype=name), x)


@pytest.mark.parametrize(
    ("stored", "dtype", "mention"),
    [
        (X, "float16", "float32, but dtype= says float16"),
        (X.astype("i4"), "float32", "int32, but"),
        (X / 7, "bfloat16", "not a bfloat16 number"),
        (X.astype(ml_dtypes.bfloat16), "float32", "2-byte"),
        (X.astype(complex), None, "c16"),
        (X.astype(object), None, "pickled"),
        (X, "flaot16", "Did you mean 'float16'"),
    ],
)
def test_nothing_is_converted_silently(stored, dtype, mention, tmp_path):
    with pytest.raises(nt.InputError, match=rf"x\.npy.*{mention}"):
        nt.load(written(tmp_path / "x.npy", npy_bytes(stored)), dtype=dtype)


def test_several_tensors_need_a_name_or_load_all(tmp_path):
    path, narrow = tmp_path / "run.npz", X.astype(ml_dtypes.bfloat16)
    np.savez(path, x=X, y=narrow, op="softmax")
    for name in (None, "z"):
        with pytest.raises(nt.InputError, match="'x', 'y'"):
            nt.load(path, name)
    assert_same(nt.load(path, "x"), X)
    everything = nt.load_all(path, dtype="bf16")
    assert list(everything) == ["x", "y"]
    assert_same(everything["x"], X)
    assert_same(everything["y"], narrow)
    assert list(nt.load_all(written(tmp_path / "dy.npy", npy_bytes(X)))) == ["dy"]


def test_safetensors_from_the_library(tmp_path):
    safetensors.numpy.save_file({"a": X, "b": X.astype("f2")}, tmp_path / "model.bin")
    assert_same(nt.load(tmp_path / "model.bin", "b"), X.astype("f2"))


@pytest.mark.parametrize(
    "dtype", [*(f for f in FLOATS if "float6_" not in f), "int4", "int8", "uint64"]
)
@pytest.mark.parametrize("raw", [False, True])
def test_onnx_tensors(dtype, raw, tmp_path):
    onnx = pytest.importorskip("onnx")
    x = X.astype(dtype)
    code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    proto = onnx.helper.make_tensor("layer/y:0", code, x.shape, x if raw else x.ravel(), raw)
    path = written(tmp_path / "layer_y_0.tensorproto", proto.SerializeToString())
    assert_same(nt.load(path, "layer/y:0"), x)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(nt.InputError, match="pip install onnx"):
        nt.load(written(tmp_path / "x.pb", b"\x08\x01"))


@pytest.mark.parametrize("is_old", [False, True])
def test_polygraphy_inputs_and_outputs(is_old, tmp_path):
    def tagged(kind, **fields):
        return fields | (
            {f"__polygraphy_encoded_{kind}": 1} if is_old else {"polygraphy_class": kind}
        )

    def array(x):
        return tagged("ndarray", array=base64.b64encode(npy_bytes(x)).decode())

    def run(x):
        return [tagged("IterationResult", outputs={"y": tagged("LazyArray", values=array(x))})]

    for saved, names in [
        ([{"a": array(X), "values": array(-X)}], ["a", "values"]),
        ([{"a": array(X)}, {"a": array(-X)}], ["0.a", "1.a"]),
        (tagged("RunResults", lst=[["trt", run(X)], ["ort", run(-X)]]), ["trt.y", "ort.y"]),
    ]:
        loaded = nt.load_all(written(tmp_path / "saved.json", json.dumps(saved).encode()))
        assert list(loaded) == names
        assert_same(loaded[names[1]], -X)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2", "int64"])
@pytest.mark.parametrize(
    ("layout", "picks"),
    [
        ({}, range(8)),
        ({"shape": (2, -1)}, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ({"shape": 3, "offset": 2}, [2, 3, 4]),
        ({"offset": 6}, [6, 7]),
        ({"shape": [2, 2], "strides": [1, 4], "offset": 1}, [[1, 5], [2, 6]]),
        ({"shape": (2, 2), "strides": (0, -3), "offset": 7}, [[7, 4], [7, 4]]),
    ],
)
def test_raw_views(dtype, layout, picks, tmp_path):
    flat = np.arange(8).astype(dtype)
    path = written(tmp_path / "buffer.dat", flat.tobytes())
    assert_same(nt.load(path, dtype=dtype, **layout), flat[np.array(picks)])


@pytest.mark.parametrize(
    ("options", "mention"),
    [
        ({}, "48 raw bytes.*dtype="),
        ({"dtype": "f32", "shape": (3, 5)}, r"60 bytes.*48 bytes.*\(3, 4\)"),
        ({"dtype": "f32", "shape": (3, 8)}, "dtype float16 or bfloat16"),
        ({"dtype": "f32", "shape": (2, 2), "strides": (16, 4)}, "0 to 20.*not bytes"),
        ({"dtype": "f32", "shape": (2,), "strides": (-1,)}, "-1 to 0"),
        ({"dtype": "f32", "shape": (2**20, 2**20), "strides": (0, 0)}, "limit"),
        ({"dtype": "f32", "shape": (2, 2), "strides": (1,)}, "strides"),
        ({"dtype": "f32", "offset": 13}, "offset"),
        ({"dtype": "f32", "offset": -1}, "offset"),
        ({"dtype": "f32", "shape": (1.5, 8)}, "whole"),
        ({"dtype": "f32", "shape": (-2, 6)}, "shape"),
    ],
)
def test_raw_bytes_that_do_not_fit(options, mention, tmp_path):
    with pytest.raises(nt.InputError, match=rf"x\.bin.*{mention}"):
        nt.load(written(tmp_path / "x.bin", bytes(48)), **options)


@pytest.mark.parametrize("suffix", ["npy", "npz", "pt", "safetensors", "pb", "json", "bin", "csv"])
def test_an_empty_file(suffix, tmp_path):
    with pytest.raises(nt.InputError, match="empty"):
        nt.load(written(tmp_path / f"x.{suffix}", b""), dtype="f32")


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


SAVERS = {
    "npy": np.save,
    "npz": np.savez,
    "bin": lambda path, x: x.tofile(path),
    "safetensors": lambda path, x: safetensors.numpy.save_file({"x": x}, path),
}


@pytest.mark.parametrize("suffix", SAVERS)
def test_a_large_file_is_mapped_only_when_asked(suffix, tmp_path):
    x, path = np.arange(5 << 20, dtype="f4"), tmp_path / f"x.{suffix}"
    SAVERS[suffix](path, x)
    assert peak_bytes(lambda: nt.load(path, dtype="f32", shape=(5, -1), mmap=True)) < x.nbytes / 10
    assert peak_bytes(lambda: nt.load_all(path, dtype="f32", mmap=True)) < x.nbytes / 10
    for loaded in (nt.load(path, dtype="f32"), *nt.load_all(path, dtype="f32").values()):
        assert loaded.flags.writeable
        SAVERS[suffix](path, loaded)
    mapped = nt.load(path, dtype="f32", mmap=True)
    assert_same(mapped, x)
    assert not mapped.flags.writeable


def test_a_small_file_is_mapped_when_asked(tmp_path):
    path = written(tmp_path / "x.bin", bytes(4))
    mapped = nt.load(path, dtype="u8", shape=2, strides=[2], mmap=True)
    with path.open("r+b") as file:
        file.write(b"\7")
    assert mapped.tolist() == [7, 0]


def test_what_would_crowd_the_memory_is_mapped_with_a_warning(tmp_path, monkeypatch):
    x, path = np.arange(3 << 20, dtype="f4"), tmp_path / "x.npz"
    np.savez(path, a=x, b=x)
    monkeypatch.setattr("numtoolkit._files.buffers.machine_bytes", lambda: 6 * x.nbytes)
    assert nt.load(path, "a").flags.writeable
    with pytest.warns(UserWarning, match="quarter.*mapped"):
        assert not nt.load_all(path)["a"].flags.writeable
    monkeypatch.setattr("numtoolkit._files.buffers.machine_bytes", lambda: 3 * x.nbytes)
    with pytest.warns(UserWarning, match="quarter.*mapped"):
        assert peak_bytes(lambda: nt.load(path, "a")) < x.nbytes / 10


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("fp8e4nv", "float8_e4m3fn"),
        ("fp8e5", "float8_e5m2"),
        ("fp8e4b8", "float8_e4m3fnuz"),
        ("fp8e5b16", "float8_e5m2fnuz"),
        ("fp32", "float32"),
    ],
)
def test_tritons_dtypes_and_their_printed_names(name, dtype):
    stand_in = type("dtype", (), {"__module__": "triton.language.core", "__str__": lambda _: name})
    for given in (name, stand_in()):
        assert nt.load("[1.5, 2.0]", dtype=given).dtype.name == dtype


def test_false_claims_and_bombs_are_refused_without_allocating(tmp_path):
    liar = npy_bytes(X).replace(b"(2, 3), }" + b" " * 10, b"(2000000, 300000),}")
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy_bytes(X))
        archive.getinfo("x.npy").file_size = 1 << 30

    def refuse():
        with pytest.raises(nt.InputError, match="2400000000000 bytes, but 24"):
            nt.load(written(tmp_path / "liar.npy", liar))
        with pytest.raises(nt.InputError, match="zip bomb"):
            nt.load(tmp_path / "bomb.npz")

    assert peak_bytes(refuse) < 32 << 20


def test_a_flipped_bit_in_an_archive_is_noticed(tmp_path):
    np.savez(tmp_path / "x.npz", np.arange(9999.0))
    data = bytearray((tmp_path / "x.npz").read_bytes())
    data[50_000] ^= 1
    with pytest.raises(nt.InputError, match="checksum"):
        nt.load(written(tmp_path / "x.npz", data))
