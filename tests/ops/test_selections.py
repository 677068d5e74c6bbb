"""Minima, maxima and their indices, under each NaN and tie policy."""

import numpy as np
import pytest

import numtoolkit as nt

KEYS = {"min": lambda value: -value, "max": lambda value: value, "absmax": abs}


def winners(op, row, nan):
    """The positions that a correct kernel may choose."""
    nans = [place for place, value in enumerate(row) if value != value]
    if nans and nan == "propagate":
        return nans
    best = max(KEYS[op](value) for value in row if value == value)
    return [place for place, value in enumerate(row) if KEYS[op](value) == best]


@pytest.fixture(scope="module")
def x():
    """Few values, so that ties are common, with NaN in some of the rows along axes 0 and 2."""
    values = np.random.default_rng(0).integers(-3, 4, (3, 8, 5)).astype(np.float32)
    values[1, ::3, 2] = values[2, 3, 4] = np.nan
    return values


@pytest.mark.parametrize("nan", ["propagate", "skip"])
@pytest.mark.parametrize("op", KEYS)
def test_values_and_indices(x, op, nan):
    rows = x.transpose(1, 0, 2).reshape(8, -1)
    allowed = [winners(op, row, nan) for row in rows.tolist()]
    first, last = (np.array([places[end] for places in allowed]) for end in (0, -1))
    values = (abs(rows) if op == "absmax" else rows)[np.arange(8), first]
    params = {"axis": (2, 0), "nan": nan}

    for name, ties, right in [
        (op, {}, values),
        (f"arg{op}", {}, first),
        (f"arg{op}", {"ties": "last"}, last),
    ]:
        case = nt.Case(name, {"x": x}, **params, **ties)
        np.testing.assert_array_equal(nt.reference(case), right)
        np.testing.assert_array_equal(nt.run(case), right, strict=True)

    def wrong(indices, ties):
        alone = nt.check(nt.Case(f"arg{op}", {"x": x}, indices, ties=ties, **params))
        paired = nt.check(nt.Case(op, {"x": x}, values, indices=indices, ties=ties, **params))
        assert alone.outside == paired.wrong_indices
        assert alone.passed == paired.passed
        return alone.outside

    assert wrong(first, "first") == wrong(last, "last") == 0
    assert wrong(first, "any") == wrong(last.astype(np.int32), "any") == 0
    assert wrong(last, "first") == np.count_nonzero(first != last) > 0
    losers = np.array([min(set(range(15)) - set(places)) for places in allowed])
    assert wrong(losers, "any") == wrong(first + 15, "any") == wrong(first - 15, "any") == 8


def test_the_runner_up_fails_however_close():
    x = np.array([1, np.nextafter(1, 0), 0.5])
    assert not nt.check(nt.Case("max", {"x": x}, x[1].copy())).passed


def test_one_nan_in_a_long_row_is_kept():
    x = np.ones(8192, np.float32)
    x[5000] = np.nan
    assert np.isnan(nt.run(nt.Case("max", {"x": x})))
    assert nt.run(nt.Case("argmin", {"x": x})) == 5000


@pytest.mark.parametrize(
    ("op", "x", "right"),
    [
        ("max", np.array([2**63 - 2, 2**63 - 1]), 2**63 - 1),
        ("argmax", np.array([2**64 - 2, 2**64 - 1, 0], np.uint64), 1),
        ("argmin", np.array([2**62 + 1, 2**62]), 1),
        ("argabsmax", np.array([127, -128], np.int8), 1),
        ("argabsmax", np.array([2**62, -(2**63)]), 1),
    ],
)
def test_integers_are_selected_exactly(op, x, right):
    case = nt.Case(op, {"x": x})
    assert nt.run(case) == right
    assert nt.check(case).passed
