"""The unpackers, against packers that place one value at a time."""

import math

import ml_dtypes
import numpy as np
import pytest

import numtoolkit as nt
from numtoolkit.quantised import unpack, unpack_awq, unpack_gptq, unswizzle

CODES = np.random.default_rng(0).integers(16, size=(32, 48))
ZEROS = np.random.default_rng(1).integers(1, 16, size=(4, 48))


def packed(codes, dtype, order=None):
    """Along the last axis. `order` says which value each nibble holds, lowest first."""
    count = 2 * np.dtype(dtype).itemsize
    words = [
        sum(group[value] << 4 * nibble for nibble, value in enumerate(order or range(count)))
        for group in codes.reshape(-1, count).tolist()
    ]
    return np.array(words, f"u{count // 2}").astype(dtype).reshape(len(codes), -1)


def meanings(name):
    if name != "float4_e2m1fn":
        return np.r_[0:8, -8:0] if name == "int4" else np.arange(16)
    gfloat, known = pytest.importorskip("gfloat"), pytest.importorskip("gfloat.formats")
    return gfloat.decode_ndarray(known.format_info_ocp_e2m1, np.arange(16))


@pytest.mark.parametrize("word", ["u1", "i1", "i2", "i4", ">u4", "i8"])
@pytest.mark.parametrize("name", ["float4_e2m1fn", "int4", "uint4"])
def test_words_of_any_width_in_either_order_along_either_axis(name, word):
    backwards = range(2 * np.dtype(word).itemsize)[::-1]
    for got in (
        unpack(packed(CODES, word), name),
        unpack(packed(CODES.T, word).T, name, axis=0),
        unpack(packed(CODES, word, backwards), name, high_first=True),
    ):
        assert (got.dtype.name, got.astype(float).tolist()) == (
            name,
            meanings(name)[CODES].tolist(),
        )


def test_pytorchs_pairs_along_any_axis():
    torch = pytest.importorskip("torch")
    pairs = torch.from_numpy(packed(CODES, "u1")).view(torch.float4_e2m1fn_x2)
    assert np.array_equal(unpack(pairs, "fp4").view("u1"), CODES)
    assert np.array_equal(unpack(pairs.T, "fp4", axis=0).view("u1"), CODES.T)


@pytest.mark.parametrize("version", [1, 2])
def test_gptq(version):
    stored = packed(ZEROS - (version == 1), "i4")
    weights, zeros = unpack_gptq(packed(CODES.T, "i4").T, stored, version=version)
    assert weights.dtype == ml_dtypes.uint4
    assert (weights - zeros.repeat(8, 0)).tolist() == (CODES - ZEROS.repeat(8, 0)).tolist()


@pytest.mark.parametrize("column", range(8))
def test_gptqs_zero_point_of_zero_is_refused_with_remedies_that_work(column):
    qweight, zeros = np.zeros((1, 8), "i4"), np.roll([[0, 5, 1, 1, 15, 8, 0, 1]], column)
    borrowed = (packed(zeros, "u4") - np.uint32(0x11111111)).view("i4")
    wrapped = packed((zeros - 1) % 16, "i4")
    for qzeros in (borrowed, wrapped):
        with pytest.raises(nt.InputError, match=r"stores 15.*qzeros \+ 0x11111111"):
            unpack_gptq(qweight, qzeros)
    assert np.array_equal(unpack_gptq(qweight, borrowed + 0x11111111, version=2)[1], zeros)
    assert np.array_equal((unpack_gptq(qweight, wrapped, version=2)[1] + 1) % 16, zeros)


def test_awq():
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    weights, zeros = unpack_awq(packed(CODES, "i4", order), packed(ZEROS, "i4", order))
    assert weights.dtype == ml_dtypes.uint4
    assert (weights.tolist(), zeros.tolist()) == (CODES.tolist(), ZEROS.tolist())


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (256, 8), (130, 5), (300, 3)])
@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.float8_e8m0fnu, ml_dtypes.float8_e4m3fn])
def test_unswizzle(shape, dtype):
    scales = np.random.default_rng(0).integers(1, 127, shape, "u1")
    across = math.ceil(shape[1] / 4)
    stored = np.zeros(512 * math.ceil(shape[0] / 128) * across, "u1")
    for (r, c), scale in np.ndenumerate(scales):
        tile = r // 128 * across + c // 4
        stored[512 * tile + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = scale
    for given in (stored, stored.reshape(-1, 16)):
        got = unswizzle(given.view(dtype), shape)
        assert (got.dtype, got.view("u1").tolist()) == (dtype, scales.tolist())


def words(*shape):
    return np.zeros(shape, "i4")


@pytest.mark.parametrize(
    ("call", "mention"),
    [
        (lambda: unpack(words(2), "int8"), "fp4, int4 or uint4"),
        (lambda: unpack(np.zeros(2, "f4"), "fp4"), "float32"),
        (lambda: unpack(np.zeros(2, ml_dtypes.float4_e2m1fn), "fp4"), "already unpacked"),
        (lambda: unpack([1, 2], "fp4"), "list"),
        (lambda: unpack(words(2), "fp4", axis=1), r"axis=1.*\(2,\)"),
        (lambda: unpack_gptq(words(32, 6), words(4, 6)), "suit unpack_awq"),
        (lambda: unpack_gptq(words(4, 48), words(4, 12)), r"\(groups, 6\).*number of bits"),
        (lambda: unpack_gptq(words(4, 48), words(4, 6), version=3), "gptq_v2"),
        (lambda: unpack_awq(words(4, 48), words(4, 6)), "suit unpack_gptq"),
        (lambda: unpack_awq(words(4, 6), words(32, 6)), "32 groups.*4 rows"),
        (lambda: unpack_awq(words(2, 32, 6), words(4, 6)), "one layer's"),
        (lambda: unpack_awq(words(32, 6), np.zeros((4, 48), "f2")), "qzeros.*float16"),
        (lambda: unswizzle(words(100, 6), (100, 6)), "1024 elements.*unswizzled already"),
        (lambda: unswizzle(words(512), (128, 128)), "K/32"),
        (lambda: unswizzle(words(512), 128), "rows, blocks"),
    ],
)
def test_bad_input_is_told_what_would_fit(call, mention):
    with pytest.raises(nt.InputError, match=mention):
        call()
