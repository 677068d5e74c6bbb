"""Other tools' printouts and logs: every number is used or passed over by a rule, or refused."""

import numpy as np
import pytest

import numtoolkit as nt

pytestmark = pytest.mark.filterwarnings("ignore:.*printed digits")

SQUARE = [[1.5, 2.5], [3.5, 4.5]]
CUBE = np.arange(8).reshape(2, 2, 2).tolist()
MARGINS = [
    "09:00:1{} ",
    "09:00:1{},",
    "12:0{} ",
    "[12:00:0{}] ",
    "[  3.00{}s] ",
    "2024-01-02 12:00:01.12{} ",
    "2026-03-14T09:26:53.589793{}Z ",
    "2024-01-02 12:00:01,12{} - run - INFO - ",
    "I0501 12:00:01.12{} 77 test.cc:45] ",
    "(Worker pid=12) INFO 01-02 12:00:0{} [run.py:3] ",
]
PRINTOUTS = [
    ("2x2xf32=[1.5 2.5][3.5 4.5]", "float32", SQUARE),
    ("result[0]: hal.buffer_view\n2x2x2xi32=[[0 1][2 3]][[4 5][6 7]]", "int32", CUBE),
    ("2xf16=1.5 2.5", "float16", SQUARE[0]),
    (
        "ggml_debug: out-3 = (f32) ADD(a{2, 2, 1, 1}, b{2, 1, 1, 1}}) = {2, 2, 1, 1}\n"
        " [\n  [\n   [ 1.5000, 2.5000],\n   [ 3.5000, 4.5000],\n  ],\n ]\n sum = 12.000000",
        "float32",
        [[SQUARE]],
    ),
    ("2×2 Matrix{Float32}:\n 1.5  2.5\n 3.5  4.5", "float32", SQUARE),
    (
        "2×2×2 Array{Int64, 3}:\n[:, :, 1] =\n 0  2\n 4  6\n\n[:, :, 2] =\n 1  3\n 5  7",
        "int64",
        CUBE,
    ),
    ("2.5f-1 1.5\n2.5 3.5", "float32", [[0.25, 1.5], [2.5, 3.5]]),
    ("Float16[1.5 2.5; 3.5 4.5]", "float16", SQUARE),
    (
        "y =\n\n  1.0e+03 *\n\n  Columns 1 through 2\n\n  0.0015  0.0025\n  0.0035  0.0045\n\n"
        "  Column 3\n\n  1.0000\n  2.0000\n",
        "float64",
        [[1.5, 2.5, 1000], [3.5, 4.5, 2000]],
    ),
    (" 1.5000  2.5000\n 3.5000  4.5000\n[ CUDAHalfType{2,2} ]", "float16", SQUARE),
    ("     [,1] [,2]\n[1,]  1.5  2.5\n[2,]  3.5  4.5", "float64", SQUARE),
    (
        "pid (1, 0, 0) idx (1) x: 4.5\npid (0, 0, 0) idx (0) x: 1.5\n"
        "pid (1, 0, 0) idx (0) x: 3.5\npid (0, 0, 0) idx (1) x: 2.5",
        "float64",
        SQUARE,
    ),
    ("0 1\n0.25 0.75", "float64", [[0, 1], [0.25, 0.75]]),
    ("0;1\n0.25;0.75", "float64", [0.25, 0.75]),
    ("\n".join(f"{i}:12.5" for i in range(12)), "float64", [12.5] * 12),
    ("CUDA 12.4\n1.5\n2.5", "float64", SQUARE[0]),
]


@pytest.mark.parametrize(("text", "dtype", "values"), PRINTOUTS, ids=lambda value: str(value)[:20])
def test_printouts(text, dtype, values):
    got = nt.load(text + "\n")
    assert (got.dtype, got.tolist()) == (dtype, values)


@pytest.mark.parametrize("change", [str.upper, str.lower])
@pytest.mark.parametrize(("text", "dtype", "values"), PRINTOUTS[:-1], ids=lambda v: str(v)[:20])
def test_letter_case_changes_nothing(text, dtype, values, change):
    """But for the last, whose capitals tell a version from a value."""
    got = nt.load(change(text) + "\n")
    assert (got.dtype, got.tolist()) == (dtype, values)


@pytest.mark.parametrize("title", ["v1.2 results", "v1.2", "Results V1.2.3", "v1.2 vs v1.3"])
@pytest.mark.parametrize(
    "rows", ["1.5\n2.5", " 1.5\n-2.5", "1.5 2.5\n3.5 4.5", "1.5,2.5\n3.5,4.5", "1 2 3\n4 5 6"]
)
def test_a_version_is_a_title(title, rows):
    assert nt.load(f"{title}\n{rows}").tolist() == nt.load(rows).tolist()


def test_a_title_may_start_like_a_number():
    assert nt.load("0.5B model\n1 2 3\n4 5 6").tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("margin", MARGINS)
@pytest.mark.parametrize("text", ["1.5 2.5\n3.5 4.5", "tensor([[1.5, 2.5],\n     [3.5, 4.5]])"])
def test_a_margin_is_never_data(margin, text):
    logged = "\n".join(margin.format(at) + line for at, line in enumerate(text.split("\n")))
    assert nt.load(logged).tolist() == SQUARE


@pytest.mark.parametrize(
    ("text", "mention"),
    [
        ("2x3xf32=[1 2 3]", "line 1.*3 values"),
        ("3×2 Matrix{Float32}:\n 1.5 2.5\n 3.5 4.5", r"line 2.*\(3, 2\)"),
        ("Columns 1 through 2\n1.5 2.5", "cut short"),
        ("O.5,1.5\n2.5,3.5", "line 1.*'O.5'"),
        ("l.5\n2.5\n3.5", "line 1.*'l.5'"),
        ("-7..25\n2.5\n3.5", "line 1.*'-7..25'"),
        ("1.5\nv2.5\n3.5", "line 2.*'v2.5'"),
        ("v1.5 2.5\n3.5 4.5", "line 1.*'v1.5'"),
        ("1,O\n2,3\n4,5", "line 1.*'O'"),
        ("about 1.5\n2.25\n3.5", "line 1.*'about'"),
        ("1.5,2.5\n,\n3.5,4.5", "line 2.*empty"),
        ('1.5\n""\n2.5', "line 2.*empty"),
        (",2.5\n3.5,4.5", "line 1.*empty"),
        ("a,b\n1.5,2.5\n,\n", "line 3.*empty"),
        ("out[5] = 1.5", "line 1.*whole tensor"),
        ("out[-1] = 1.5\nout[-2] = 2.5", "line 1|No array"),
        ("9:01 1.5 2.5\n9:02 3.5 4.5", "line 1.*a time"),
        ("1700000000.125 1.5\n1700000001.125 2.5", "line 1.*a time"),
        ("[0.1234] 0.5", "line 1.*both"),
        ("[1.234] [5.678 1.   ]", "2 tensors"),
        ("[1.5, 2.5] 3.5", "line 1.*both"),
        ("0.5 [1.5, 2.5]", "line 1.*both"),
        ("out[0] != ref[0]: 1.5 != 2.5\nout[1] != ref[1]: 3.5 != 4.5", "line 1|No array"),
    ],
)
def test_numbers_that_no_rule_explains_are_refused(text, mention):
    with pytest.raises(nt.InputError, match=mention):
        nt.load(text + "\n")


def test_a_shape_passes_over_rows_of_empty_cells():
    assert nt.load("1.5,2.5\n,\n3.5,4.5", shape=(2, 2)).tolist() == SQUARE


@pytest.mark.parametrize("form", ["{a},{b}", "{a} {b}", "row {i}: {a} {b}", "out[{i}] = {a}, {b}"])
def test_a_long_table_is_read_whole_and_a_slip_anywhere_in_it_is_named(form):
    """Like lines are read in runs, which must hide nothing."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((400, 2))
    lines = [form.format(i=i, a=a, b=b) for i, (a, b) in enumerate(values)]
    np.testing.assert_array_equal(nt.load("\n".join(lines)), values)
    for at in (0, 399, *rng.integers(400, size=8)):
        damaged = [*lines[:at], lines[at].replace(".", ".O", 1), *lines[at + 1 :]]
        with pytest.raises(nt.InputError, match=f"line {at + 1}:"):
            nt.load("\n".join(damaged))
