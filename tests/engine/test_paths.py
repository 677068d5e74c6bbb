"""Every path and tile size gives the same verdicts, worst elements and counts."""

import ml_dtypes
import numpy as np
import pytest

import numtoolkit as nt
from numtoolkit._engine.passes import collect
from numtoolkit._engine.tensors import has_gpu

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32
EDGES = (0, 255, 256, 511, 512, 1023, 1024, 2047, 2048, -1)  # of tiles and groups


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def planted(array, values, places=EDGES):
    flat = array.copy().reshape(-1)
    places = [place for place in places if place < flat.size]
    flat[places] = np.resize(np.array(values, array.dtype), len(places))
    return flat.reshape(array.shape)


def subnormal(dtype):
    return 3 * float(ml_dtypes.finfo(dtype).smallest_subnormal)


def damaged(op, inputs, dtype, specials=True, **params):
    """The right answer, with errors of every size and kind."""
    rng = np.random.default_rng(1)
    reference = nt.reference(nt.Case(op, inputs, **params))
    with np.errstate(all="ignore"):
        if np.dtype(dtype).kind == "i":
            actual = (reference + (rng.random(reference.shape) < 0.1)).astype(dtype)
        else:
            noise = rng.normal(size=reference.shape) * 2.0 ** rng.uniform(-30, -4, reference.shape)
            actual = np.asarray(reference * (1 + noise)).astype(dtype)
    if specials and actual.size > 1 and actual.dtype.kind != "i":
        actual = planted(actual, [np.nan, 0, np.inf, -0.0, subnormal(dtype)], (1, 3, 257, 513, -2))
    return nt.Case(op, inputs, actual, **params)


@nt.op
def engine_ramp(m, x):
    return m.maximum(x, 0) * m.position() / m.count() + m.tanh(m.min(x))


def softmax(shape, dtype, op="softmax", **params):
    x = planted(4 * normal(shape, dtype), [-np.inf, subnormal(dtype), -100, 7])
    return damaged(op, {"x": planted(x, [np.nan], [-3])}, dtype, **params)


def underflowing():
    x = 5 * normal((7, 900), F32)
    case = damaged("softmax", {"x": x}, F16, specials=False)
    return nt.Case("softmax", {"x": x}, planted(case.actual, [0, -0.0, subnormal(F16)]))


def gradient(shape):
    inputs = {"dy": normal(shape, F16), "y": -abs(4 * normal(shape, F16, 1))}
    return damaged("log_softmax_grad", inputs, F16, specials=False)


def cast(source, target, **params):
    tiny = subnormal(source)
    x = planted(normal(2500, source) * 100, [tiny, np.nan, -tiny, np.inf, 65520, -0.0, 2049, 1e-7])
    return damaged("cast", {"x": x}, target, **params)


def reduction(op, shape, dtype=F32, output=None, **params):
    x = planted(normal(shape, dtype), [subnormal(dtype), np.nan, 2.5, 2.5], (0, 511, 512, 513))
    return damaged(op, {"x": x}, output or dtype, **params)


def cancelling():
    x = normal((3, 3000), F32)
    x[:, 0], x[:, -1] = 2.0**60, -(2.0**60)
    x[:, 1:-1] = np.rint(x[:, 1:-1] * 8)
    return nt.Case("sum", {"x": x}, x[:, 1:-1].sum(1) + F32([0, 1, 0]), axis=1)


def layer_norm():
    inputs = {
        "x": normal((2, 9, 300), F32),
        "weight": normal(300, F32, 1),
        "bias": normal(300, F32),
    }
    inputs["x"][1, 4] = 0.3  # its mean must be exactly 0.3
    return damaged("layer_norm", inputs, BF16)


def matmul():
    a = planted(normal((2, 70, 300), F16), [np.nan, subnormal(F16)], (0, 511))
    return damaged("matmul", {"a": a, "b": normal((300, 50), F16, 1)}, F16)


# Each case, with a tile size that cuts it awkwardly.
CASES = {
    "softmax, short rows": (lambda: softmax((333, 10), F32), 1024),
    "softmax, long rows": (lambda: softmax((3, 5003), F16), 2048),
    "log-softmax, first axis": (
        lambda: softmax((200, 37), BF16, "log_softmax", axis=0),
        4096,
    ),
    "softmax, outer axes": (lambda: softmax((5, 7, 90), F32, axis=(0, 2)), 256),
    "softmax, all finite": (underflowing, 2048),
    "gradient": (lambda: gradient((9, 1000)), 4096),
    "cast to float16": (lambda: cast(F32, F16), 1024),
    "scaled cast": (lambda: cast(BF16, F32, alpha=0.3), 512),
    "cast to int8": (lambda: cast(F32, np.int8), 1024),
    "saturating cast": (lambda: cast(F32, ml_dtypes.float8_e4m3fn, clamp=True), 512),
    "sum of rows": (lambda: reduction("sum", (700, 33), axis=1), 8192),
    "mean of columns": (lambda: reduction("mean", (70, 333), F16, axis=0), 4096),
    "sum of everything": (lambda: damaged("sum", {"x": normal((50, 99), F32)}, F32), 256),
    "variance of narrow columns": (lambda: reduction("var", (6, 4), axis=0), 256),
    "product": (lambda: reduction("prod", (40, 30), axis=0), 256),
    "cancelling sum": (cancelling, 512),
    "max, skipping NaN": (lambda: reduction("max", (4, 700), axis=1, nan="skip"), 512),
    "argmax": (lambda: reduction("argmax", (30, 700), output=np.int64, axis=1), 256),
    "layer norm": (layer_norm, 1024),
    "own op": (lambda: softmax((60, 70), F32, engine_ramp), 512),
    "matmul": (matmul, 512),
}
# Compiling takes seconds a case, so a machine without a GPU runs only these.
ON_ANY_MACHINE = {
    "numpy": CASES.keys(),
    "xla": {"softmax, long rows", "cast to int8", "cancelling sum", "argmax", "matmul", "own op"},
}


def test_a_float8_product_is_replayed_from_the_device(on_path):
    import jax.numpy as jnp

    a, b = (normal(shape, ml_dtypes.float8_e4m3fn) for shape in ((24, 512), (512, 16)))
    inputs = {"a": jnp.asarray(a), "b": jnp.asarray(b)}
    with on_path("xla"):
        for run, passes in ((128, True), (None, False)):
            actual = jnp.asarray(nt.emulate_matmul(a, b, gpu="H100", promote_every=run))
            assert nt.check(nt.Case("matmul", inputs, actual)).passed == passes


@pytest.mark.parametrize("path", ["numpy", "xla"])
@pytest.mark.parametrize("name", CASES)
def test_check_is_the_same_on_every_path(name, path, on_path, assert_same):
    make, elements = CASES[name]
    if name not in ON_ANY_MACHINE[path] and not has_gpu():
        pytest.skip("this combination runs where there is a GPU")
    case = make()
    with on_path("plain"):
        want = nt.check(case)
    outside = collect(case._problem_of(""), lambda judged: judged.outside, bool).ravel()
    # Each shape costs a compilation.
    for size in {"numpy": (100, elements, None), "xla": (elements,)}[path]:
        with on_path(path, size):
            got = nt.check(case)
        assert_same(got, want)
        assert outside[list(got.comparison._summary.suspects)].all()


@pytest.mark.parametrize(("path", "elements"), [("numpy", 256), ("xla", 2048)])
def test_compare_finds_what_is_planted_at_tile_edges(path, elements, on_path):
    reference = np.ones(5000, F32)
    actual = reference + F32(2.0**-23)  # every element ties for the worst finite error
    tiny = subnormal(F32)
    actual[[255, 512, 2047, 2048, 4095, 4999]] = np.nan, 0, tiny, np.nan, -np.inf, -0.0
    reference[[512, 2047, 2048, 4999]] = tiny, tiny, np.nan, 0
    with on_path(path, elements):
        got = nt.compare(actual, reference)
    assert [element.index[0] for element in got.worst] == [255, 4095, 512, *range(7)]
    assert got.worst[2].ulps == -3
    assert (got.nan_mismatches, got.infinity_mismatches) == (1, 1)
    assert (got.flushed, got.signed_zero_mismatches) == (1, 1)
    assert list(got.histogram.values()) == [3, 4994, 0, 1, 0, 0, 0, 0, 2]
    assert got.correctly_rounded == 3 / 5000


@pytest.mark.parametrize(("dtype", "path"), [(F16, "numpy"), (BF16, "numpy"), (F16, "xla")])
def test_every_midpoint_rounds_to_even(dtype, path, on_path):
    bits = np.arange(np.array(np.inf, dtype).view(np.uint16), dtype=np.uint16)
    below, above = (b.view(dtype).astype(np.float64) for b in (bits, bits + 1))
    above[-1] = 2 * below[-1] - below[-2]  # where the next number would be, but for overflow
    middle = (below + above) / 2
    reference = np.concatenate([np.nextafter(middle, 0), middle, np.nextafter(middle, np.inf)])
    right = np.concatenate([bits, bits + bits % 2, bits + 1])
    wrong = np.concatenate([bits + 1, bits + 1 - bits % 2, bits])
    with on_path(path):
        assert nt.compare(right.view(dtype), reference).correctly_rounded == 1
        assert nt.compare(wrong.view(dtype), reference).correctly_rounded == 0


@pytest.mark.parametrize("seed", range(18))
def test_float32_statistics_agree_with_float64_at_every_limit(seed, on_path, assert_same):
    rng = np.random.default_rng(seed)
    dtype, wide = (F16, BF16, F32)[seed % 3], (F32, np.float64)[seed % 2]
    scale = 2.0 ** rng.choice([0, 0, 0, -12, 8, -70, 70] if dtype is not F16 else [0, -12])
    actual = (rng.normal(size=30_000) * scale).astype(dtype)
    actual[rng.integers(30_000, size=200)] = scale * rng.choice([1, -2, seed // 12 - 1], 200)
    # Errors at an edge of the histogram or a hair from it, some across a power of two.
    ulps = rng.choice([0, 0.5, 1, 2, 16, 256], 30_000) * (
        rng.random(30_000) < rng.choice([0.02, 1])
    )
    ulps *= rng.choice([-1, 1], 30_000) * (1 + rng.choice([0, -1e-9, 1e-9], 30_000))
    exact = actual.astype(np.float64)
    gap = 2.0 ** np.floor(np.log2(abs(exact) + 1e-30)) * float(ml_dtypes.finfo(dtype).eps)
    reference = (exact + ulps * gap).astype(wide)
    with on_path("plain"):
        want = nt.compare(actual, reference)
    for size in (5000, None):
        with on_path("numpy", size):
            got = nt.compare(actual, reference)
        assert_same(got, want)
        assert got.max_absolute_error == want.max_absolute_error
        assert got.max_relative_error == want.max_relative_error


def test_a_tile_padded_to_the_whole_shape_still_knows_its_place(on_path):
    actual = np.ones(64, F32)
    actual[60] = 2
    with on_path("xla", 48):
        assert nt.compare(actual, np.ones(64, F32)).worst_index == (60,)


def test_the_worst_are_found_among_many_groups(on_path, assert_same, monkeypatch):
    from numtoolkit._engine.gpu import record

    monkeypatch.setattr(record, "_RUN", 2)
    case = gradient((301, 100))
    with on_path("plain"):
        want = nt.check(case)
    with on_path("xla"):
        assert_same(nt.check(case), want)


@pytest.mark.parametrize("seed", range(4))
def test_the_largest_relative_error_is_found_at_any_scale(seed, on_path, assert_same):
    rng = np.random.default_rng(seed)
    reference = rng.normal(size=3000) * 10.0 ** rng.uniform(-40, 30, 3000)
    actual = (reference * (1 + 1e-3 * rng.normal(size=3000))).astype(F32)
    reference[rng.integers(3000, size=50)] = 0  # these have no relative error
    tiny = rng.integers(3000, size=seed)
    reference[tiny], actual[tiny] = 1e-300, 0
    with on_path("plain"):
        want = nt.compare(actual, reference)
    with on_path("xla", 4096):
        got = nt.compare(actual, reference)
    assert_same(got, want)
    assert got.max_relative_error == want.max_relative_error
