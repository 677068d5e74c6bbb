"""Slips in indexing, combining and approximating, each with what its finding must say."""

import ml_dtypes
import numpy as np
import pytest
from support.planted import BF16, F16, F32, F64, add_as_tree, add_in_order, in_groups

import numtoolkit as nt

RNG = np.random.default_rng(5)
X, WEIGHT = F32(RNG.normal(size=(24, 1100))), F32(RNG.normal(size=1100))
PLACE = np.arange(1100)
SQUARE = np.ascontiguousarray(X[:, :128].reshape(96, 32)[:64].reshape(32, 64))


def investigate(op, actual, x=X, **rest):
    inputs = {"x": x} | {name: rest.pop(name) for name in ("y", "weight") if name in rest}
    axis = {} if op in ("cast", "div", "exp", "tanh") else {"axis": -1}
    return nt.investigate(nt.Case(op, inputs, actual, **axis, **rest))


def assert_found(found, cause, said):
    assert found.cause == cause, found
    assert said in found.detail


def halved(totals):
    """for (s = n / 2; s > 0; s /= 2) t[i] += t[i + s], which is right only for powers of two."""
    while (half := totals.shape[-1] // 2) > 0:
        totals = totals[:, :half] + totals[:, half : 2 * half]
    return totals[:, 0]


SUMS = {
    "element 2 of every 3": ("dropped_elements", lambda: halved(in_groups(X, 192).sum(1))),
    "64 to 127 of every 256": ("dropped_elements", lambda: X[:, PLACE // 64 % 4 != 1].sum(1)),
    "220 to 439": ("dropped_elements", lambda: X[:, PLACE // 220 != 1].sum(1)),
    "overwrites": ("dropped_elements", lambda: X[:, 1024:].sum(1)),
    "blocks of 275 meet": ("extra_elements", lambda: X.sum(1) + X[:, 275::275].sum(1)),
    "last tile of 32": ("extra_elements", lambda: X[:, :1088].sum(1) + X[:, -32:].sum(1)),
    "once in 4 rows": ("bad_identity", lambda: X.sum(1).reshape(-1, 4).cumsum(1).ravel()),
}


@pytest.mark.parametrize("said", SUMS)
def test_sums(said):
    cause, kernel = SUMS[said]
    assert_found(investigate("sum", kernel()), cause, said)


def test_a_product_that_repeats_its_last_factor():
    x = np.sign(X[:, :125]) * (1 + X[:, :125] / 50)
    actual = np.pad(x, ((0, 0), (0, 3)), "edge").prod(1)
    assert_found(investigate("prod", actual, x), "extra_elements", "3 more times")


def test_a_variance_of_whole_tiles_only():
    assert_found(investigate("var", X[:, :1024].var(1)), "dropped_elements", "and of the count")


def test_a_softmax_whose_running_total_starts_at_one():
    actual = np.exp(X) / (1 + np.exp(X).sum(1, keepdims=True))
    assert_found(investigate("softmax", actual), "bad_identity", "one more element")


INDICES = {
    "from 1": lambda best: best + 1,
    "tile of 256": lambda best: best % 256,
    "tensor's start": lambda best: best + 1100 * np.arange(24),
}


@pytest.mark.parametrize("said", INDICES)
def test_an_index_counted_from_elsewhere(said):
    assert_found(investigate("argmax", INDICES[said](X.argmax(1))), "wrong_layout", said)


def test_an_index_past_the_rows_end():
    x = np.ascontiguousarray(X.reshape(-1, 50)[:60])
    memory = np.append(x, np.full(14, -9, F32))
    actual = np.array([memory[start : start + 64].argmax() for start in range(0, x.size, 50)])
    assert_found(investigate("argmax", actual, x), "extra_elements", "14 elements past")


LAYOUTS = {
    "each 2 neighbours": lambda x: x.reshape(-1, 2)[:, ::-1],
    "16×16 tile": lambda x: np.block([[t.T for t in np.hsplit(r, 4)] for r in np.vsplit(x, 2)]),
    "right values in the wrong places": lambda x: x[:, np.arange(64) ^ 4],
}


@pytest.mark.parametrize("said", LAYOUTS)
def test_values_stored_elsewhere(said):
    actual = F16(LAYOUTS[said](SQUARE)).reshape(SQUARE.shape)
    assert_found(investigate("cast", actual, SQUARE), "wrong_layout", said)


def test_a_divisor_broadcast_the_wrong_way():
    x, y = SQUARE[:, :32], WEIGHT[:32, None]
    assert_found(investigate("div", x / y.T, x, y=y), "wrong_layout", "broadcast along axis 1")


def magic_rsqrt(x):
    estimate = (0x5F3759DF - (x.view(np.int32) >> 1)).view(F32)
    return estimate * (F32(1.5) - F32(0.5) * x * estimate * estimate)


ROWS = X[:8, :200]
MEAN_SQUARE = (ROWS**2).mean(1, keepdims=True)
ROOT = np.sqrt(MEAN_SQUARE + 1e-5)
NORMS = {
    "tile of 64": ("wrong_layout", lambda: ROWS / ROOT * WEIGHT[PLACE[:200] % 64]),
    "not under it": ("wrong_scale", lambda: ROWS / (np.sqrt(MEAN_SQUARE) + 1e-2) * WEIGHT[:200]),
    "one Newton": ("approximate_function", lambda: ROWS * magic_rsqrt(ROOT**2) * WEIGHT[:200]),
}


@pytest.mark.parametrize("said", NORMS)
def test_norms(said):
    cause, kernel = NORMS[said]
    eps = 1e-2 if cause == "wrong_scale" else 1e-5
    assert_found(investigate("rms_norm", kernel(), ROWS, weight=WEIGHT[:200], eps=eps), cause, said)


def test_a_rough_float32_root_in_a_float64_kernel():
    x = F64(ROWS)
    scale = F32(1 / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5))
    rough = (scale.view(np.int32) + np.int32([[1], [-1], [0], [2]] * 2)).view(F32)
    found = investigate("rms_norm", x * rough, x)
    assert (found.cause, found.support) == ("narrow_intermediate", "fits")
    assert "are float32 numbers" in found.evidence


def test_the_bit_trick_for_exp_is_replayed():
    rough = np.int32(F32(12102203) * ROWS + F32(1064866805)).view(F32)
    found = nt.investigate(nt.Case("exp", {"x": ROWS}, rough))
    assert (found.cause, found.support) == ("approximate_function", "replayed")


def test_rough_steps_in_a_softmax():
    shifted = ROWS - ROWS.max(1, keepdims=True)
    weights = np.int32(F32(12102203) * shifted + F32(1064866805)).view(F32)
    found = investigate("softmax", weights / weights.sum(1, keepdims=True), ROWS)
    assert_found(found, "approximate_function", "Schraudolph")

    inverse = ((1 / np.exp(shifted).sum(1, keepdims=True)).view(np.int32) & -1024).view(F32)
    found = investigate("softmax", np.exp(shifted) * inverse, ROWS)
    assert_found(found, "approximate_function", "reciprocal of 14 bits")


def test_a_mean_in_place_of_a_sum():
    y = np.log(np.exp(X) / np.exp(X).sum(1, keepdims=True))
    actual = X - np.exp(y) * X.mean(1, keepdims=True)
    found = nt.investigate(nt.Case("log_softmax_grad", {"dy": X, "y": y}, actual))
    assert_found(found, "wrong_scale", "the sum of `dy` is multiplied by 1/n")


def test_narrow_lanes_or_narrow_combining():
    x = X.astype(BF16)
    lanes = in_groups(x, 64).swapaxes(1, 2)
    found = investigate("sum", add_as_tree(add_in_order(lanes, BF16), F32), x)
    assert_found(found, "narrow_accumulator", "64 strided lanes, but not while they are combined")
    found = investigate("sum", add_as_tree(add_in_order(lanes, F32), BF16), x)
    assert_found(found, "narrow_accumulator", "only while 64 strided lanes are combined")


def test_narrow_products_or_narrow_parts_of_a_matrix_product():
    a, b = F16(X[:12, :192]), F16(X[12:, :192].T)

    def found(actual):
        return nt.investigate(nt.Case("matmul", {"a": a, "b": b}, F16(actual)))

    assert_found(found(add_in_order(a[:, None] * b.T, F32)), "narrow_intermediate", "each product")
    parts = [F32(F16(F64(a[:, k : k + 48]) @ F64(b[k : k + 48]))) for k in range(0, 192, 48)]
    assert_found(found(sum(parts)), "narrow_accumulator", "4 parts of 48 terms")


def test_an_exponent_scaled_in_float16():
    x = F16(ROWS * 2)
    actual = F16(np.exp2(F32(x * F16(np.log2(np.e)))))
    assert_found(investigate("exp", actual, x), "narrow_intermediate", "exp2(x*log2(e))")


def test_nan_that_follows_the_values_is_not_an_unwritten_marker():
    with np.errstate(all="ignore"):
        power = np.exp(2 * F64(30 * ROWS))
        actual = F32(np.where(power < np.finfo(F32).max, np.tanh(F64(30 * ROWS)), np.nan))
    assert investigate("tanh", actual, 30 * ROWS).cause == "intermediate_overflow"

    masked = np.where(ROWS > 1, -np.inf, ROWS)
    actual = np.where(ROWS > 1, np.nan, np.exp(ROWS))
    assert investigate("exp", actual, masked).cause == "nan_from_mask"
    assert investigate("exp", actual, ROWS).cause == "unexplained"


def test_zeros_that_follow_the_values_are_flushed_and_not_unwritten():
    rounded = F16(ROWS / 4096)
    found = investigate("cast", rounded * (abs(rounded) >= 2**-14), ROWS / 4096)
    assert (found.cause, found.alternatives) == ("flush_to_zero", ())


@pytest.mark.parametrize("start", [-1e4, np.finfo(F32).min])
def test_a_start_value_that_beats_every_element(start):
    x = X - 2e4 if start == -1e4 else np.where(np.arange(24)[:, None] % 5, X, -np.inf)
    assert investigate("max", x.max(1, initial=start), x).cause == "bad_identity"


def test_conversions():
    fp8 = (ROWS * 200).clip(-240, 240).astype(ml_dtypes.float8_e4m3fn)
    assert_found(investigate("cast", fp8, ROWS * 200, clamp=True), "overflow_policy", "±240")

    truncated = (ROWS.view(np.int32) & -8192).view(F32)
    assert_found(investigate("cast", truncated, ROWS), "double_rounding", "truncated to tf32")

    levels = np.int8(np.rint(ROWS / 4 * 128))
    found = investigate("cast", levels, ROWS / 4, alpha=127, rounding="nearest_even")
    assert_found(found, "wrong_scale", "alpha=127 is taken as 128")


def test_stochastic_rounding():
    noise = RNG.integers(0, 1 << 16, ROWS.shape, np.int32)
    actual = ((ROWS.view(np.int32) + noise) >> 16).astype(np.int16).view(BF16)
    assert_found(investigate("cast", actual, ROWS), "rounding_mode", "stochastic")


def test_a_start_value_that_is_read_off_the_output():
    assert_found(investigate("max", X.max(1, initial=3.21)), "bad_identity", "starts at 3.21")


def chopped(x, bits):
    return (x.view(np.int32) & -(1 << bits)).view(F32)


def test_inputs_that_are_loaded_as_for_a_matrix_unit():
    found = investigate("sum", chopped(X, 13).sum(1))
    assert_found(found, "narrow_intermediate", "`x` is truncated to TF32")


E4M3 = ml_dtypes.float8_e4m3fn
BELOW = np.tri(8, 200, 20, bool)
FUNCTIONS = {
    "1 less a number": (
        "narrow_intermediate",
        lambda x: x * x * 0.001,
        lambda x: x * x * (1 - F32(0.999)),
    ),
    "the cast to bfloat16 truncates": (
        "rounding_mode",
        lambda x: np.square(x.astype(BF16).astype(F32)).sum(1),
        lambda x: np.square(chopped(x, 16)).sum(1),
    ),
    "where the function saturates": (
        "overflow_policy",
        lambda x: np.clip(x * 256, -448, 448).astype(E4M3),
        lambda x: (x * 256).astype(E4M3),
    ),
    "where the mask leaves zeros": (
        "wrong_mask",
        lambda x: np.where(BELOW, np.exp(x), 0),
        lambda x: np.where(BELOW, np.exp(x), np.sin(7 * x)),
    ),
}


@pytest.mark.parametrize("said", FUNCTIONS)
def test_functions(said):
    cause, function, kernel = FUNCTIONS[said]
    assert_found(nt.investigate(nt.Case(function, {"x": ROWS}, kernel(ROWS))), cause, said)
