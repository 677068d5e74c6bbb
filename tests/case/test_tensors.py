"""However a tensor is laid out, and whichever library holds it, the result is the same."""

import numpy as np
import pytest
from support.rationals import dtype_of

import numtoolkit as nt


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def in_jax(array):
    import jax

    with jax.enable_x64(True):
        return jax.numpy.array(array)


def in_torch(array):
    torch = pytest.importorskip("torch")
    bits = torch.from_numpy(array.view(f"i{array.itemsize}").T.copy())
    tensor = bits.view(getattr(torch, array.dtype.name)).T
    return tensor.to("cuda" if torch.cuda.is_available() else "cpu").requires_grad_()


KINDS = {
    "fortran": np.asfortranarray,
    "big_endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "strided": lambda array: np.repeat(array[::-1], 2, axis=1)[::-1, ::2],
    "read_only": read_only,
    "unaligned": unaligned,
    "jax": in_jax,
    "torch": in_torch,
}


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_tensor_gives_the_same_results(kind, dtype, tmp_path):
    if kind == "big_endian" and dtype not in ("float64", "float16"):
        pytest.skip("only NumPy's own types have a byte order")
    x = np.random.default_rng(0).standard_normal((5, 7)).astype(dtype_of(dtype))
    actual = nt.run(nt.Case("softmax", {"x": x}, axis=0))
    actual[3, 2] = 5
    plain = nt.Case("softmax", {"x": x}, actual, axis=0)
    case = nt.Case("softmax", {"x": KINDS[kind](x)}, KINDS[kind](actual), axis=0)

    result = nt.check(case)
    assert (result.outside, result.comparison.worst_index) == (1, (3, 2))
    np.testing.assert_allclose(nt.reference(case), nt.reference(plain), 1e-15)
    assert nt.run(case).tobytes() == nt.run(plain).tobytes()
    assert nt.compare(KINDS[kind](actual), actual).max_ulp == 0
    assert nt.compare(actual, KINDS[kind](x)).max_ulp == nt.compare(actual, x).max_ulp
    case.save(tmp_path / "case.safetensors")
    loaded = nt.Case.load(tmp_path / "case.safetensors")
    assert (loaded.actual.tobytes(), loaded.inputs["x"].tobytes()) == (
        actual.tobytes(),
        x.tobytes(),
    )


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0)])
@pytest.mark.parametrize("op", ["softmax", "sum", "sqrt", "layer_norm"])
def test_scalars_and_empty_tensors(op, shape):
    case = nt.Case(op, {"x": np.full(shape, 4, np.float32)})
    result = nt.check(case)
    right = {"softmax": 1, "sum": 0 if shape else 4, "sqrt": 2, "layer_norm": 0}[op]
    right = np.full(() if op == "sum" else shape, right, np.float32)
    np.testing.assert_array_equal(result.case.actual, right, strict=True)
    np.testing.assert_array_equal(nt.reference(case), right.astype(np.float64), strict=True)
    assert repr(result).startswith("passed")


def test_a_destination_is_judged_inside_and_outside_its_view():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    before = np.full(20, np.nan, np.float16)
    after = before.copy()
    after[[3, 5, 7, 11, 13, 15]] = x.ravel()

    def check():
        view = nt.Destination(before, after, shape=(2, 3), strides=(8, 2), offset=3)
        return nt.check(nt.Case("cast", {"x": x}, destination=view))

    assert check().passed
    after[4] = 0
    assert (check().passed, check().outside, check().stray_writes) == (False, 0, 1)
    after[13] = 0
    assert check().comparison.worst_index == (1, 1)


@pytest.mark.parametrize("library", ["numpy", "jax", "torch"])
def test_bool_tensors_are_judged_and_saved(library, tmp_path):
    mask = np.random.default_rng(0).random((6, 9)) < 0.5
    convert = {"numpy": np.array, "jax": in_jax}.get(library)
    given = (convert or pytest.importorskip("torch").from_numpy)(mask)
    nt.Case("sum", {"x": given}, mask.sum(1), axis=1).save(tmp_path / "case.safetensors")
    loaded = nt.Case.load(tmp_path / "case.safetensors")
    np.testing.assert_array_equal(loaded.inputs["x"], mask, strict=True)
    assert nt.check(loaded).passed
    assert nt.check(nt.Case("sum", {"x": given}, mask.sum(1) + 1, axis=1)).outside == 6
    assert (nt.compare(given, mask).max_ulp, nt.compare(given, ~mask).max_ulp) == (0, 1)


@pytest.mark.parametrize("x", [np.float32([0, -0.0, 0.25, -3, np.nan]), np.int32([0, 1, 2, -256])])
def test_whatever_is_not_zero_is_stored_as_true(x):
    case = nt.Case("cast", {"x": x}, x.astype(bool))
    assert nt.investigate(case).verdict == "rounding"
    np.testing.assert_array_equal(nt.run(case), x.astype(bool), strict=True)
    assert nt.investigate(nt.Case("cast", {"x": x}, ~x.astype(bool))).verdict == "wrong"
