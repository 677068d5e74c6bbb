"""The audit, the test's expected values, and two builds side by side."""

import numpy as np
import pytest
from support.planted import BF16, F16, F32, ORDERS, Kernel

import numtoolkit as nt

X = F32(np.random.default_rng(0).normal(size=(16, 700)))


def audit(actual, expected, tolerance):
    case = nt.Case("cast", {"x": expected}, actual, expected=expected, tolerance=tolerance)
    return nt.investigate(case, seconds=0).audit


# The largest error that each rule takes at an expected value of 2, from its documented limits.
@pytest.mark.parametrize(
    ("name", "dtype", "limit"),
    [
        ("numpy", np.float64, 2e-7),
        ("tvm", np.float64, 3e-7),
        ("torch", F32, 1.26e-5),
        ("torch", BF16, 3.2e-2),
        ("jax", F32, 4 * 3e-6),
        ("jax_unscaled", F32, 3e-6),
        ("onnx", F32, 2e-3),
        ("onnx", BF16, 2**-5),
        ("onnxruntime_training", F32, 1.2e-3),
        ("onnxruntime_training", F16, 7e-3),
        ("ck", BF16, 0.201),
        ("onnxruntime", F16, 4.5e-3),
        ("ck", F32, 2.3e-5),
        ("polygraphy", F32, 2e-5),
        ("gtest", F32, 4 * 2**-22),
        ("miopen", F32, 80 * 2**-23 * 2),
        ((1e-2, 1e-1), F32, 0.12),
    ],
)
def test_each_named_rule_has_its_own_limit(name, dtype, limit):
    expected = np.full(4, 2, dtype)
    for factor, passes in ((0.8, True), (1.3, False)):
        actual = np.full(4, 2 + factor * limit).astype(dtype)
        assert audit(actual, expected, name).passes is passes


@pytest.mark.parametrize(
    ("name", "nan", "infinity"),
    [("numpy", True, True), ("torch", False, True), ("ck", False, False)],
)
def test_rules_differ_on_nan_and_infinity(name, nan, infinity):
    for value, passes in ((np.nan, nan), (np.inf, infinity)):
        assert audit(F32([1, value]), F32([1, value]), name).passes is passes


def test_a_loose_atol_lets_an_all_zero_softmax_through():
    case = nt.Case("softmax", {"x": X}, Kernel()("softmax", x=X), tolerance=(0, 0.1))
    result = nt.investigate(case).audit
    assert (result.passes, result.too_tight) == (True, False)
    assert "an all-zero output" in result.lets_through
    assert "an all-zero output" not in result.suggested_lets_through


@pytest.mark.parametrize("op", ["softmax", "log_softmax", "sum", "var"])
@pytest.mark.parametrize("dtype", [F32, F16])
def test_the_suggestion_passes_correct_kernels_and_ignores_the_error_seen(op, dtype):
    x = X.astype(dtype)
    outputs = [Kernel(order=order)(op, x=x) for order in ORDERS]
    cases = [
        nt.Case(op, {"x": x}, y, tolerance="numpy", axis=-1) for y in (outputs[0], outputs[0] * 2)
    ]
    healthy, faulty = (nt.investigate(case, seconds=0).audit for case in cases)
    assert healthy.suggested == faulty.suggested
    assert healthy.too_tight or dtype is F16  # whose budgets may reach no other number
    for actual in outputs:
        names = {"np": np, "actual": np.float64(actual)}
        exec(
            healthy.suggested_line, names | {"expected": np.float64(dtype(nt.reference(cases[0])))}
        )


def test_it_says_when_no_pair_separates_correct_from_faulty():
    x = X.astype(F16)
    case = nt.Case("log_softmax", {"x": x}, Kernel()("log_softmax", x=x), tolerance="torch")
    result = nt.investigate(case).audit
    assert "a truncating store" in result.suggested_lets_through
    assert "cannot separate correct from faulty" in " ".join(result.summary)
    assert result.suggested_line.startswith("torch.testing.assert_close(")


@pytest.mark.parametrize("dtype", [F16, np.float64])
def test_expected_values_can_be_the_ones_at_fault(dtype):
    x = X.astype(F16)
    expected = Kernel("narrow_sum", "serial")("sum", x=x).astype(dtype)
    found = nt.investigate(
        nt.Case("sum", {"x": x}, Kernel()("sum", x=x), expected=expected, axis=1)
    )
    assert found.verdict == "rounding"
    assert (found.expected.closer, found.expected.at_fault) == ("actual", True)


def test_float64_expected_values_are_closer_than_the_kernel():
    expected = X.sum(1, dtype=np.float64)
    review = nt.investigate(nt.Case("sum", {"x": X}, X.sum(1), expected=expected, axis=1)).expected
    assert (review.closer, review.at_fault) == ("expected", False)


def test_two_builds():
    x = X.astype(F16)
    case = nt.Case("sum", {"x": x}, axis=-1)
    old, new = Kernel()("sum", x=x), Kernel("narrow_sum", "lanes")("sum", x=x)
    change = nt.compare_builds(case, old, new)
    assert (change.before.cause, change.after.cause) == (None, "narrow_accumulator")
    assert change.changed == np.count_nonzero(old != new)
    assert "brings in narrow_accumulator" in repr(change)
    assert "mends narrow_accumulator" in repr(nt.compare_builds(case, new, old))
    assert "nothing changed" in repr(nt.compare_builds(case, old, old))


def test_builds_that_differ_in_type_and_shape():
    old = X.sum(1)
    change = nt.compare_builds(nt.Case("sum", {"x": X}, axis=1), old, F16(old)[:, None])
    assert change.changed == np.count_nonzero(F16(old) != old)
    assert "from float32 to float16" in repr(change)


def test_a_rule_that_fails_a_right_nan_is_too_tight():
    x = F32([4, -1])
    result = nt.investigate(nt.Case("sqrt", {"x": x}, F32([2, np.nan]), tolerance="torch")).audit
    assert "NaN" in " ".join(result.summary)
    assert "equal_nan=True" in result.suggested_line


def test_no_tolerance_suits_indices_where_any_tie_will_do():
    case = nt.Case("argmax", {"x": F32([5, 5])}, np.int64(1), ties="any", tolerance="torch")
    result = nt.investigate(case).audit
    assert (result.passes, result.too_tight, result.suggested) == (False, True, None)


def test_the_suggested_line_runs_on_pytorchs_float8():
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X)
    actual = (x * x).to(torch.float8_e4m3fn)
    case = nt.Case("sqrt", {"x": x**4}, actual, tolerance="torch")
    line = nt.investigate(case, seconds=0).audit.suggested_line
    exec(line, {"torch": torch, "actual": actual, "expected": actual.clone()})
    with pytest.raises(AssertionError):
        exec(line, {"torch": torch, "actual": actual, "expected": torch.zeros_like(actual)})


def printed(values):
    with pytest.warns(UserWarning, match="printed digits"):
        return nt.load(f"tensor([{', '.join(f'{value:.4f}' for value in values)}])")


@pytest.mark.parametrize("which", ["x", "actual", "expected", "x actual expected"])
@pytest.mark.parametrize("op", ["sqrt", "exp", "softmax"])
def test_printed_digits_neither_fail_a_tolerance_nor_loosen_the_suggestion(op, which):
    x = abs(X[0, :12]) + 0.5
    y = F32(nt.reference(nt.Case(op, {"x": x})))

    def finding(tolerance, shift=0, which=which):
        given = {"x": x, "actual": y + F32(shift), "expected": y if "expected" in which else None}
        given |= {name: printed(given[name]) for name in which.split()}
        case = nt.Case(op, {"x": given.pop("x")}, **given, tolerance=tolerance)
        return nt.investigate(case, seconds=0)

    found, exact = finding((1e-6, 1e-7)), finding((1e-6, 1e-7), which="").audit
    assert (found.audit.passes, exact.passes) == (None, True)
    assert "digits cannot tell" in found.audit.summary[0]
    assert not any("too tight" in sentence for sentence in found.audit.summary)
    assert found.audit.suggested == pytest.approx(exact.suggested, rel=0.2, abs=1e-8)
    if found.expected:
        assert (found.expected.closer, found.expected.at_fault) == ("neither", False)
    assert finding((0, 1e-2)).audit.passes is True
    assert finding("torch", shift=1e-2).audit.passes is False


def test_models_of_the_start_of_a_huge_row_do_not_face_the_whole_rows_values(monkeypatch):
    monkeypatch.setattr("numtoolkit._tolerance.audit._LARGEST_KEPT", 512)
    monkeypatch.setattr("numtoolkit._tolerance.audit.LONGEST_WHOLE_ROW", 128)
    y = Kernel()("softmax", x=X[:1])
    case = nt.Case("softmax", {"x": X[:1]}, y, expected=y, tolerance=(0.02, 0))
    result = nt.investigate(case).audit
    assert "It is too tight" not in " ".join(result.summary)
    assert "every output 1% too large" in result.lets_through
