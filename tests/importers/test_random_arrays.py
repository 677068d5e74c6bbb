"""On random programs of mixed types, NumPy's and JAX's own results are judged to be right."""

import os
import re
from contextlib import suppress

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

import numtoolkit as nt

LENGTH = int(os.environ.get("NUMTOOLKIT_TEST_LENGTH", "1"))  # times as many programs

# Each step makes a 4 by 4 array from earlier ones, `a` and `b`, a number `n` and a type `t`.
OPERATORS = ("+", "-", "*", "/", "//", "%", "&", "|", "^", "<<", ">>", "==", "!=", "<", ">=")
BINARY = ("maximum", "minimum", "fmax", "fmod", "logical_xor")
UNARY = ("negative", "abs", "sign", "square", "invert", "floor", "round", "isnan", "tanh", "sqrt")
UNARY += ("reciprocal", "nan_to_num", "sort", "tril", "signbit")
TOTALS = ("sum", "prod", "mean")
REDUCTIONS = (*TOTALS, "max", "min", "argmax", "argmin", "any", "all", "count_nonzero")
SHARED = [
    *(form.format(op) for op in OPERATORS for form in ("a {} b", "a {} n")),
    *(f"xp.{name}(a, {other})" for name in BINARY for other in "bn"),
    *(f"xp.{name}(a)" for name in UNARY),
    *(f"xp.tile(xp.{name}(a, 0), (4, 1))" for name in REDUCTIONS),
    *(f"xp.tile(xp.{name}(a, 0, dtype=t), (4, 1))" for name in TOTALS),
    *("xp.cumsum(a, 1)", "xp.cumsum(a, 0, dtype=t)", "xp.cumprod(a, 1, dtype=t)"),
    *("a @ b", "xp.einsum('ij,kj->ik', a, b)", "xp.outer(a[0], b[1])", "a ** 2", "a ** 3"),
    *("a.astype(t)", "a.T", "xp.argsort(a, stable=True)", "xp.concatenate([a[:1], b[1:]])"),
    *("xp.where(a > 0, b, n)", "xp.where(a > 0, n, b) == n", "xp.where(a > 0, a, b)"),
    *("xp.clip(a, -2, n)", "xp.clip(a, None, n) >= n", "xp.full_like(a, n) == n"),
    *("xp.pad(a[1:], ((1, 0), (0, 0)), constant_values=n)", "xp.diff(xp.vstack([a, b[0]]), 1, 0)"),
    *("xp.take_along_axis(a, xp.argsort(b, stable=True), 1)", "xp.full((4, 4), n, t)"),
]
OWN = {
    np: [
        *("assigned(a.copy(), b[0])", "assigned(a.copy(), n)", "added_at(a.copy(), b)"),
        *("np.multiply(a, b, dtype=t, casting='unsafe')", "np.add.accumulate(a)"),
        *("np.add(a, b, out=np.zeros((4, 4), t), casting='unsafe')", "np.dot(a, b)"),
        *("np.stack([a[0], b[0]] * 2, dtype=t, casting='unsafe')", "a * b[0, 0]"),
        *("np.tile(a.max(0, initial=n), (4, 1))", "a * b[0, 1].item()"),
    ],
    jnp: [
        *("a.at[1].set(n)", "a.at[ROWS].add(b.astype(a.dtype))", "lax.top_k(a, 4)[0]"),
        *("a.at[ROWS].multiply(b.astype(a.dtype))", "jnp.sort(a, descending=True)"),
        *("lax.div(a, b.astype(a.dtype))", "lax.rem(a, b.astype(a.dtype))", "lax.cummax(a)"),
        *(
            "lax.shift_right_logical(a, b.astype(a.dtype))",
            "jnp.matmul(a, b, preferred_element_type=jnp.result_type(a, b, t))",
        ),
        *("lax.shift_right_arithmetic(a, b.astype(a.dtype))", "lax.round(a)"),
    ],
}
TYPES = ["float32", "float16", "bfloat16", "bool", "int8", "uint8", "int32", "uint32"]
NUMBERS = [0, 1, 3, -7, 33, 127, 2049, 1103515245, 0.1, -2.5, 0.3, -1e4, -1e30]
ROUNDING = r"^a [-+*/%@]|\bt\b|astype|assigned|set|sum|prod|mean|add|dot|outer|diff|tanh|sq|recip"
STEADY = r"^a [*/] |^a.T|abs|negative|tanh|\.sort|tril|concatenate|(max|min)imum|pad"
ROWS = np.array([2, 0, 2, 1])


def assigned(x, value):
    x[1] = value
    return x


def added_at(x, values):
    np.add.at(x, ROWS, values.astype(x.dtype))
    return x


def drawn(name, seed, has_nan):
    random, dtype = np.random.default_rng(seed), np.dtype(getattr(ml_dtypes, name, name))
    if dtype.kind in "iub":
        wide = random.integers(-(2**32), 2**32, (4, 4))
        return np.where(random.random((4, 4)) < 0.4, wide, random.integers(-2, 9, (4, 4))).astype(
            dtype
        )
    special = random.choice([0, 0.1, 0.3, -2.5, np.nan if has_nan else 1], (4, 4))
    return np.where(random.random((4, 4)) < 0.3, special, random.normal(0, 3, (4, 4))).astype(dtype)


def stepped(xp, values, step):
    text, first, second, n, name = step
    a, b = (values[-1 - back % len(values)] for back in (first, second))
    t = np.dtype(getattr(ml_dtypes, name, name))
    return a, b, eval(text, globals(), {"xp": xp, "lax": lax, "a": a, "b": b, "n": n, "t": t})


def is_beyond_a_truth(xp, step, a, b, result):
    """Whether C leaves the result open, or it has an error that a finding should name."""
    text, words = step[0], re.findall(r"\w+", step[0])
    used = [x for x, word in ((a, "a"), (b, "b"), (np.asarray(step[3]), "n")) if word in words]
    floats, integers = (
        np.concatenate([[0.0], *(np.ravel(x).astype(float) for x in used if is_whole(x) == kind)])
        for kind in (False, True)
    )
    if not is_whole(result):
        is_narrow = result.dtype.itemsize == 2
        overflows = np.isinf(np.asarray(result, float)).any() and not re.search("where|/", text)
        is_summed = is_narrow and re.search(r"sum|prod|mean|accumulate|added|ROWS", text)
        return overflows or is_summed or (abs(integers) > (256 if is_narrow else 2**24)).any()
    if result.dtype == bool:
        is_mixed = not all(map(is_whole, used))
        return is_mixed and xp is jnp and (abs(integers) > 256).any()
    limits = np.iinfo(result.dtype)
    is_cast = xp is np or "astype(t)" not in text
    if is_cast and "arg" not in text and not ((floats >= limits.min) & (floats < limits.max)).all():
        return True
    if "reciprocal" in text and not a.all():
        return True
    if len(floats) > 1 and abs(integers).max() > 2**24:
        return True
    # Float64 cannot carry these.
    is_long = re.search("@|einsum|dot|matmul|ROWS].mul|prod", text) or result.dtype.itemsize == 8
    return is_long and abs(integers).max() > 2**12


def is_whole(x):
    return x.dtype.kind in "iub"


def runnable(xp, steps, x, y):
    """The steps that the library takes, and its result."""
    kept, values, is_rounded = [], [x, y], False
    for step in steps:
        with suppress(TypeError, ValueError, OverflowError), np.errstate(all="ignore"):
            a, b, result = stepped(xp, values, step)
            # After a rounding, a jump or a cancellation leaves little that a truth could say.
            is_steady = not is_rounded or re.search(STEADY, step[0])
            if is_steady and not is_beyond_a_truth(xp, step, a, b, result):
                is_rounded |= not is_whole(result) and bool(re.search(ROUNDING, step[0]))
                kept.append(step)
                values.append(result)
    return kept, values[-1]


def is_followed(xp, steps, x, y, own):
    def function(x, y):
        values = [x, y]
        for step in steps:
            values.append(stepped(xp, values, step)[-1])
        return values[-1]

    case = nt.Case(function, {"x": x, "y": y}, own)
    # XLA divides by way of a reciprocal, and so may round twice.
    rtol = 0 if is_whole(own) else float(ml_dtypes.finfo(own.dtype).eps)
    truth = np.asarray(nt.reference(case), float)
    return np.allclose(np.asarray(own, float), truth, rtol, 0, True) or nt.check(case).passed


@pytest.mark.filterwarnings("ignore")  # of casts that the libraries frown on
@pytest.mark.parametrize(("xp", "count"), [(np, 200), (jnp, 20)], ids=["numpy", "jax"])
def test_random_programs(xp, count):
    places, types, numbers = st.integers(0, 3), st.sampled_from(TYPES), st.sampled_from(NUMBERS)
    step = st.tuples(st.sampled_from(SHARED + OWN[xp]), places, places, numbers, types)
    arrays = st.builds(drawn, types, st.integers(0, 9), st.booleans()).map(xp.asarray)

    @settings(max_examples=count * LENGTH, derandomize=True, database=None, deadline=None)
    @given(st.lists(step, min_size=2, max_size=4), arrays, arrays)
    def agrees(steps, x, y):
        kept, own = runnable(xp, steps, x, y)
        assume(kept)
        assert is_followed(xp, kept, x, y, own)

    agrees()
