"""Each refusal is an `InputError` that names the offending value."""

import inspect

import numpy as np
import pytest

import numtoolkit as nt

X = np.ones((2, 3), np.float32)
SUM = nt.Case("sum", {"x": X})


def case(op="softmax", *rest, **params):
    return nt.Case(op, {"x": X}, *rest, **params)


REFUSALS = {
    "Did you mean 'softmax'": lambda: case("SoftMax"),
    "Did you mean 'dy'": lambda: nt.Case("softmax_grad", {"dY": X, "y": X}),
    "Did you mean 'axis'": lambda: case(axes=1),
    "Did you mean 'float16'": lambda: case(to="flaot16"),
    "Did you mean 'toward_zero'": lambda: case("cast", rounding="towards_zero"),
    "Did you mean 'torch'": lambda: case(tolerance="pytorch"),
    "Did you mean 'serial'": lambda: nt.run(SUM, order="seral"),
    "parameter of sqrt: 'axis'": lambda: case("sqrt", axis=0),
    "needs the input 'y'": lambda: case("div"),
    "must name each tensor": lambda: nt.Case("sum", X),
    "`y` has shape (1, 3)": lambda: nt.Case("softmax_grad", {"dy": X, "y": X[:1]}),
    "needs them to broadcast": lambda: nt.Case("div", {"x": X, "y": X.T}),
    "(..., M, K) and (..., K, N)": lambda: nt.Case("matmul", {"a": X, "b": X}),
    "`weight` has shape (2,)": lambda: nt.Case("rms_norm", {"x": X, "weight": X[:, 0]}),
    "`actual` has shape (3, 2)": lambda: case("softmax", X.T),
    "`actual` has shape (3,)": lambda: case("sum", X[0], axis=1),
    "`expected` has shape (6,)": lambda: case("softmax", X, expected=X.ravel()),
    "`prior` has shape (3,)": lambda: nt.Case("softmax", {"x": X, "prior": X[0]}, beta=1),
    "`reference` has shape (1, 3)": lambda: nt.compare(X, X[:1]),
    "axis 2 is out of range": lambda: case(axis=2),
    "axis -3 is out of range": lambda: case(axis=(0, -3)),
    "axis=(1, -1) repeats": lambda: case(axis=[1, -1]),
    "axis=1.0 must be a whole number": lambda: case(axis=1.0),
    "axis=True": lambda: case(axis=True),
    "dtype complex64": lambda: nt.Case("sum", {"x": X.astype(np.complex64)}),
    "`x` is a list": lambda: nt.Case("sum", {"x": [1.0]}),
    "masked array": lambda: nt.compare(np.ma.masked_array(X), X),
    "to='float16'": lambda: case("cast", X, to="float16"),
    "gives indices": lambda: case("argmax", X[0], axis=0),
    "no element to point at": lambda: nt.Case("argmax", {"x": X[:0]}),
    "indices up to 299": lambda: nt.Case("argmax", {"x": np.ones(300)}, np.int8(0)),
    "not with sum": lambda: case("sum", X.sum(), indices=np.int64(0)),
    "as 'prior'": lambda: case(beta=2),
    "alpha=nan": lambda: case(alpha=np.nan),
    "must be a finite number": lambda: case(alpha=10**400),
    "fused='no'": lambda: nt.run(SUM, fused="no"),
    "alpha='2'": lambda: case(alpha="2"),
    "clamp='no'": lambda: case("cast", clamp="no"),
    "nan: 'ignore'": lambda: case("max", nan="ignore"),
    "accumulate=int32": lambda: case(accumulate="int32"),
    "tolerance=0.001": lambda: case(tolerance=1e-3),
    "tolerance=(-1, 0)": lambda: case(tolerance=(-1, 0)),
    "lanes=0": lambda: nt.run(SUM, lanes=0),
    "lanes=4 goes with": lambda: nt.run(SUM, order="tree", lanes=4),
    "accumulator=int8": lambda: nt.run(SUM, accumulator="int8"),
    "Expected an nt.Case": lambda: nt.check(X),
    "reaches elements 1 to 6": lambda: nt.Destination(X, X, (2, 3), offset=1),
    "not what the destination's view holds": lambda: case(
        "cast", 2 * X, destination=nt.Destination(X, X, (2, 3))
    ),
    "path, not a dict": lambda: nt.Case.load({}),
    "path, not a NoneType": lambda: SUM.save(None),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises(nt.InputError) as refusal:
        REFUSALS[message]()
    assert message in str(refusal.value)
    assert isinstance(refusal.value, ValueError)


def test_a_case_cannot_be_changed_behind_its_checks():
    with pytest.raises(AttributeError, match=r"nt\.Case\(case\.op"):
        SUM.actual = X.sum()
    with pytest.raises(TypeError, match=r"nt\.Case\(case\.op"):
        SUM.params["axis"] = 0
    with pytest.raises(TypeError, match=r"nt\.Case\(case\.op"):
        SUM.inputs.update(x=X)
    assert nt.check(nt.Case(SUM.op, SUM.inputs, X.sum(0), **SUM.params | {"axis": 0})).passed


def test_help_shows_the_arguments_that_a_case_takes():
    shown = list(inspect.signature(nt.Case).parameters)
    assert shown[:5] == ["op", "inputs", "actual", "expected", "tolerance"]
