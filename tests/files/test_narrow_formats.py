"""Bool, E8M0 and the formats narrower than a byte, in every reader and in cases."""

import ml_dtypes
import numpy as np
import pytest
from support.rationals import dtype_of

import numtoolkit as nt

BITS = {
    "bool": 1,
    "int4": 4,
    "uint4": 4,
    "float4_e2m1fn": 4,
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
    "float8_e8m0fnu": 8,
}


def every_number(name):
    return np.arange(min(1 << BITS[name], 255), dtype="u1").view(dtype_of(name))


def assert_same(got, wanted):
    assert (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())


@pytest.mark.parametrize("name", BITS)
def test_every_number_comes_through_every_reader(name, tmp_path):
    x = every_number(name)
    wide = x.astype("f8" if "float" in name else "i1")
    np.savez(tmp_path / "x.npz", itself=x, wide=wide)
    for key in ("itself", "wide"):
        assert_same(nt.load(tmp_path / "x.npz", key, dtype=name), x)
    x.tofile(tmp_path / "x.bin")
    assert_same(nt.load(tmp_path / "x.bin", dtype=name), x)
    for text in (str(wide.tolist()), " ".join(map(hex, x.view("u1")))):
        assert_same(nt.load(text, dtype=name), x)
    nt.Case("cast", {"x": x}, x[::-1].copy()).save(tmp_path / "case.safetensors")
    assert_same(nt.Case.load(tmp_path / "case.safetensors").actual, x[::-1])
    assert_same(nt.load(tmp_path / "case.safetensors", "x"), x)


@pytest.mark.parametrize("name", ["bool", "int4", "uint4", "float8_e8m0fnu"])
def test_onnx_tensors(name, tmp_path):
    onnx, x = pytest.importorskip("onnx"), every_number(name)[1:]
    onnx.save_tensor(onnx.numpy_helper.from_array(x), tmp_path / "x.pb")
    assert_same(nt.load(tmp_path / "x.pb"), x)


def test_pytorchs_block_scaled_tensors_in_files_and_in_cases(tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file

    tensors = {
        "scales": torch.tensor([[0.25, 8.0]]).to(torch.float8_e8m0fnu),
        "pairs": torch.tensor([[0x21], [0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "mask": torch.tensor([True, False]),
    }
    torch.save(tensors, tmp_path / "x.pt")
    save_file(tensors, tmp_path / "x.safetensors")
    in_cases = {key: nt.Case("cast", {"x": tensor}).inputs["x"] for key, tensor in tensors.items()}
    for got in (nt.load_all(tmp_path / "x.pt"), nt.load_all(tmp_path / "x.safetensors"), in_cases):
        assert_same(got["scales"], np.array([[0.25, 8]], ml_dtypes.float8_e8m0fnu))
        assert_same(got["pairs"], np.array([[0.5, 1], [6, -6]], ml_dtypes.float4_e2m1fn))
        assert_same(got["mask"], np.array([True, False]))


@pytest.mark.parametrize(
    ("data", "options", "values"),
    [
        ([0x21, 0x8F], {"dtype": "int4"}, [1, 2, -1, -8]),
        ([0x21, 0x8F], {"dtype": "uint4"}, [1, 2, 15, 8]),
        ([0x01, 0xF8], {"dtype": "int4"}, [1, -8]),
        ([0x01, 0xF8], {"dtype": "int4", "shape": 4}, [1, 0, -8, -1]),
        ([0x01, 0x02], {"dtype": "fp4", "shape": (2, 2)}, [[0.5, 0], [1, 0]]),
    ],
)
def test_raw_bytes_hold_pairs_if_their_values_or_the_shape_say_so(data, options, values, tmp_path):
    (tmp_path / "x.bin").write_bytes(bytes(data))
    assert nt.load(tmp_path / "x.bin", **options).astype(float).tolist() == values


@pytest.mark.parametrize(
    ("file", "dtype", "mention"),
    [
        ("x.npy", "fp4", "0x72.*nt.quantised.unpack"),
        ("x.npy", "uint4", "114.0 is not a uint4"),
        ("x.npy", "bool", "114.0 is not a bool"),
        ("x.bin", "e2m3", "0x72"),
        ("x.bin", "bool", "0x72"),
        ("x.txt", "fp4", "0x72"),
        ("x.bin", "i4", "Unknown dtype"),
    ],
)
def test_spare_bits_in_use_are_refused(file, dtype, mention, tmp_path):
    np.save(tmp_path / "x.npy", np.uint8([1, 0x72]))
    (tmp_path / "x.bin").write_bytes(b"\x01\x72")
    (tmp_path / "x.txt").write_text("0x01 0x72")
    with pytest.raises(nt.InputError, match=mention):
        nt.load(tmp_path / file, dtype=dtype)


@pytest.mark.parametrize(
    ("text", "dtype", "values"),
    [
        ("s4[2] {-8, 7}", "int4", [-8, 7]),
        ("u4[2] {0, 15}", "uint4", [0, 15]),
        ("2xi4=-1 3", "int4", [-1, 3]),
        ("tensor([0.5, 4.], dtype=torch.float8_e8m0fnu)", "float8_e8m0fnu", [0.5, 4]),
        ("True,False", "bool", [1, 0]),
        ("float4 v = {0.25f, 1.25f, 8.0f, 9.0f};", "float32", [0.25, 1.25, 8, 9]),
        ("int4 v = {1, 2, 30, 400};", "int32", [1, 2, 30, 400]),
    ],
)
def test_types_that_a_text_states(text, dtype, values):
    got = nt.load(text + "\n")
    assert (got.dtype.name, got.astype(float).tolist()) == (dtype, values)


@pytest.mark.parametrize("name", BITS)
def test_they_are_judged_as_inputs(name):
    x = np.random.default_rng(0).uniform(1, 6, (8, 32)).astype(dtype_of(name))
    wide = x.astype("f4")
    assert nt.run(nt.Case("sum", {"x": x}, axis=1, to="f32")).tolist() == wide.sum(1).tolist()
    assert nt.check(nt.Case("matmul", {"a": x, "b": x.T}, wide @ wide.T)).passed
    found = nt.investigate(nt.Case("sum", {"x": x}, wide[:, :-1].sum(1), axis=1))
    assert found.verdict == "wrong"


@pytest.mark.parametrize(("name", "lowest"), [("int4", -8), ("uint4", 0)])
def test_four_bit_integers_wrap_or_saturate(name, lowest):
    x = np.arange(-40, 40, dtype="i4")
    wrapped, clamped = (x - lowest) % 16 + lowest, x.clip(lowest, lowest + 15)
    for clamp, right, other in ((False, wrapped, clamped), (True, clamped, wrapped)):
        assert nt.run(nt.Case("cast", {"x": x}, to=name, clamp=clamp)).tolist() == right.tolist()
        case = nt.Case("cast", {"x": x}, other.astype(dtype_of(name)), clamp=clamp)
        assert nt.investigate(case).cause == "overflow_policy"
