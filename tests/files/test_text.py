"""Printouts, source code and tables. How far their digits can be trusted is in test_digits.py."""

import warnings

import ml_dtypes
import numpy as np
import pytest

import numtoolkit as nt

GRID = [[1.5, -2.25, 0.0], [0.125, 4.0, 6.5]]
FLAT = [1.5, -2.25, 0.0, 0.125, 4.0, 6.5]
LIST = "[[1.5, -2.25, 0.0], [0.125, 4.0, 6.5]]"
BRACES = "{{1.5, -2.25, 0}, {0.125, 4, 6.5}}"
CSV = "1.5,-2.25,0\n0.125,4,6.5\n"
COLUMN = "1.5\n-2.25\n0\n0.125\n4\n6.5\n"
NAN, INF = float("nan"), float("inf")


def load(*arguments, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*printed digits")
        return nt.load(*arguments, **options)


SPELLINGS = [
    ("[[ 1.5   -2.25   0.   ]\n [ 0.125  4.     6.5  ]]", "float64", GRID),
    (f"array({LIST},\n      dtype=float32)", "float32", GRID),
    (f"array({LIST}, dtype='>f4')", "float32", GRID),
    (f"array({LIST}, dtype=dtype(bfloat16))", "bfloat16", GRID),
    (f"Array({LIST}, dtype=bfloat16, weak_type=True)", "bfloat16", GRID),
    (f"tensor({LIST}, device='cuda:0', grad_fn=<AddBackward0>)", "float32", GRID),
    (f"Parameter containing:\ntensor({LIST}, requires_grad=True)", "float32", GRID),
    (f"tensor({LIST}, device='cuda:0',\n  dtype=torch.bfloat16)", "bfloat16", GRID),
    (f"tf.Tensor({LIST}, shape=(2, 3), dtype=float16)", "float16", GRID),
    (
        f"<tf.Tensor: shape=(2, 3), dtype=float32, numpy=\narray({LIST}, dtype=float32)>",
        "float32",
        GRID,
    ),
    (f"import numpy as np\nx = np.array({LIST}, np.float16)  # the input", "float16", GRID),
    (f'x = np.asarray({FLAT}).astype("float32").reshape(2, -1)', "float32", GRID),
    (f"np.array({FLAT}, dtype=float).reshape((2, 3));", "float64", GRID),
    (f"torch.tensor({LIST}, dtype=torch.float)", "float32", GRID),
    (f"torch.tensor({LIST}).cuda().half()", "float16", GRID),
    (f"torch.tensor({LIST}).to('cuda', dtype=torch.bfloat16)", "bfloat16", GRID),
    (f"torch.from_numpy(np.array({LIST})).float()", "float32", GRID),
    (f"nn.Parameter(torch.tensor({LIST}).to(x.device), requires_grad=False)", "float32", GRID),
    (f"torch.tensor({LIST}, device=torch.device('cuda'), dtype=torch.half)", "float16", GRID),
    (f"np.float16(np.array({LIST}, dtype=np.dtype('f4')))", "float16", GRID),
    (f"torch.HalfTensor({LIST})", "float16", GRID),
    (f"jnp.array({LIST})", "float32", GRID),
    (f"np.float32({LIST})", "float32", GRID),
    ("np.array(((1.5, -2.25, 0), (0.125, 4, 6.5)))", "float64", GRID),
    ("[np.float32(1.5), np.float32(nan)]", "float32", [1.5, NAN]),
    (
        "np.array([float('nan'), -np.inf, math.inf, float.fromhex('0x1p-2')])",
        "float64",
        [NAN, -INF, INF, 0.25],
    ),
    ("tensor([1, 2])", "int64", [1, 2]),
    ("torch.Tensor([1, 2])", "float32", [1, 2]),
    ("array([18446744073709551615], dtype=uint64)", "uint64", [2**64 - 1]),
    ("tensor([ True, False])", "bool", [True, False]),
    ("tensor(1.5000)", "float32", 1.5),
    ("np.float16(1.5)", "float16", 1.5),
    ("tensor([], size=(0, 3))", "float32", np.empty((0, 3))),
    ("array([], shape=(2, 0), dtype=int8)", "int8", np.empty((2, 0))),
    (f"In [3]: x\nOut[3]: \narray({LIST})", "float64", GRID),
    (f">>> print(x)\n{LIST}", "float64", GRID),
    (f"```python\n{LIST}\n```", "float64", GRID),
    ("[rank3]: tensor([[1.5, -2.25, 0.],\n[rank3]:   [0.125, 4., 6.5]])", "float32", GRID),
    ("E    ACTUAL: array([[1.5, -2.25, 0.],\nE        [0.125, 4., 6.5]])", "float64", GRID),
    (f"[INFO] [12:00:01] [0] logits [2, 3] (run 7):\n{LIST}", "float64", GRID),
    (f"shape: [2, 3], torch.Size([2, 3]), in [0, 1)\ndx = {LIST}", "float64", GRID),
    (f"(2, 3)\n{LIST}", "float64", GRID),
    (f"Output of softmax(x, axis=1) [float32]\n{LIST}", "float64", GRID),
    ("(1.5, \N{MINUS SIGN}2.25)", "float64", [1.5, -2.25]),
    (f'{{"name": "y", "shape": [2, 3], "data": {LIST}}}', "float64", GRID),
    ("f32[2,3] {\n  { 1.5, -2.25, 0 },\n  { 0.125, 4, 6.5 }\n}", "float32", GRID),
    (f"%c = bf16[2,3]{{1,0}} constant({BRACES})", "bfloat16", GRID),
    (f"f16[1,1,2,3]{{3,2,1,0}} {{ {{ /*i0=0*/ {BRACES} }} }}", "float16", [[GRID]]),
    ("s32[2]{0} {3, -4}", "int32", [3, -4]),
    ("f8e4m3fn[2] {1.5, nan(0x7f)}", "float8_e4m3fn", [1.5, NAN]),
    ("f32[] 3.5", "float32", 3.5),
    ("pred[2] {1, 0}", "bool", [True, False]),
    (f"static const float x[2][3] = {BRACES};", "float32", GRID),
    ("double x[2][3] = {\n 1.5, -2.25, 0, // row 0\n .125, 4., 65e-1,\n};", "float64", GRID),
    ("const __half h[] = {__float2half(1.5f), (half)-2.25F};", "float16", [1.5, -2.25]),
    ("std::vector<float> dY{1.5f, -INFINITY, NAN, 0x1.8p-1f};", "float32", [1.5, -INF, NAN, 0.75]),
    ("std::array<int8_t, 2> q = {{1, -2}};", "int8", [1, -2]),
    ("unsigned short bits[N] = {0x3c00, 7u};", "uint16", [0x3C00, 7]),
    ("{1.5f, 2.0f}", "float32", [1.5, 2]),
    ("0x1.8p+0 -0X1.2P+1 -nan(ind) 1.#INF 1D2", "float64", [1.5, -2.25, NAN, INF, 100]),
    ("1.5, -2.25", "float64", [1.5, -2.25]),
    ("x: 1.5 -2.25", "float64", [1.5, -2.25]),
    ("-0 1", "float64", [-0.0, 1]),
    (COLUMN, "float64", FLAT),
    (f"Run 3\n{COLUMN}", "float64", FLAT),
    (f"CUDA 12.4\nseed: 42\ndx (float32)\n-----\n{COLUMN}\n\n", "float64", FLAT),
    (f"# dx\n% comment\n{COLUMN}", "float64", FLAT),
    ("value\n" + COLUMN.replace(".", ",") + "-0,5", "float64", [*FLAT, -0.5]),
    ("".join(f"out[{i}] = {v}\n" for i, v in enumerate(FLAT)), "float64", FLAT),
    ("".join(f"{i}: {v}\n" for i, v in enumerate(FLAT)), "float64", FLAT),
    ("".join(f"[{i}] {v}\n" for i, v in enumerate(FLAT)), "float64", FLAT),
    ("index,value\n" + "".join(f"{i},{v}\n" for i, v in enumerate(FLAT)), "float64", FLAT),
    (CSV, "float64", GRID),
    (f"Results, run 3,\n,,\nc0,c1,c2\n{CSV},,\n", "float64", GRID),
    (f"Range [-1.0, 1.0]\nx[0],x[1],x[2]\n{CSV}", "float64", GRID),
    (f"Batch,2,\n{CSV}", "float64", GRID),
    ("sep=;\n" + CSV.replace(",", ";").replace(".", ","), "float64", GRID),
    ("layer 1 output\n" + CSV.replace(",", "\t"), "float64", GRID),
    (CSV.replace(",", " ").replace(".", ","), "float64", GRID),
    (CSV.replace(",", ",\t").replace("\n", ",\n"), "float64", GRID),
    ('"a","b","c"\n"1,5","-2,25","0"\n"0,125","4","6,5"', "float64", GRID),
    ('"1,234.5",2\n3,4', "float64", [[1234.5, 2], [3, 4]]),
    ("1.234,5;2\n3;4", "float64", [[1234.5, 2], [3, 4]]),
    (",0,1,2\n0,1.5,-2.25,0.0\n1,0.125,4.0,6.5\n", "float64", GRID),
    ("0,1,2\n1.5,-2.25,0.0\n0.125,4.0,6.5\n", "float64", GRID),
    ("0,1,2\n3,4,5\n", "int64", [[0, 1, 2], [3, 4, 5]]),
    ("shape: 2 2\n1 2\n3 4\n", "int64", [[1, 2], [3, 4]]),
    ("2 x 3\n" + CSV.replace(",", " "), "float64", GRID),
    (f"torch.tensor(data={LIST}, dtype=torch.half)", "float16", GRID),
    ("const float in[] = {1.5};", "float32", [1.5]),
    ("ARRAY([1.5E0, -INF], DTYPE=FLOAT32)", "float32", [1.5, -INF]),
    ("I0501 12:00:01.123 77 test.cc:45] f32[1] {1.5}", "float32", [1.5]),
    ("a,b\n1,2\n3,4\n", "int64", [[1, 2], [3, 4]]),
    ("row 0: 1.5 -2.25 0\nrow 1: 0.125 4 6.5", "float64", GRID),
    ("x  1.5 -2.25 0\n   0.125 4 6.5", "float64", GRID),
    ("| a | b | c |\n|---|---|---|\n| 1.5 | -2.25 | 0 |\n| 0.125 | 4 | 6.5 |", "float64", GRID),
]


@pytest.mark.parametrize(("text", "dtype", "values"), SPELLINGS)
def test_spellings_pasted_and_in_files(text, dtype, values, tmp_path):
    wanted = np.array(values, dtype)
    sources = [text]
    for encoding, line_end in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")):
        sources.append(tmp_path / f"{encoding}.TXT")
        sources[-1].write_bytes(text.replace("\n", line_end).encode(encoding))
    for source in sources:
        got = load(source)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert repr(got.tolist()) == repr(wanted.tolist())


@pytest.mark.parametrize(
    ("text", "mention"),
    [
        (repr(np.arange(2000.0)), r"'\.\.\.'"),
        (str(np.zeros((100, 100))), r"'\.\.\.'"),
        ("f32[1024] {...}", r"'\.\.\.'"),
        ("1.5\n...\n2.5", r"'\.\.\.'"),
        ("1.5 2.5 ... 3.5\n", r"'\.\.\.'"),
        ("[[1, 2],\n [3]]", "line 2.*ragged"),
        ("[[1, 2], 3]", "ragged"),
        ("1 2 3\n4 5\n6 7 8", "line 2.*ragged"),
        ("1.5,2.5,3.5\n4.5,5.5", "ragged"),
        ("1.5,,3\n4,5,6", "line 1"),
        ("1.5,2,3\n,5,6", "line 2"),
        ("1.5,oops,3\n4,5,6", "line 1.*'oops'"),
        ("oops,2.5,3\n4,5,6", "line 1.*'oops'"),
        ("1.5,2,3\noops,5.5,6\n7,8,9", "line 2.*'oops'"),
        ("1.5\n#DIV/0!\n2.5", "line 2.*DIV"),
        ("#N/A\n1.5\n2.5", "line 1.*N/A"),
        ("1.5\n2.5e", "line 2"),
        ("[[1.5, 2],\n [3, x]]", "line 2.*'x'"),
        ("[[1.5, 2], [3, 4", "cut short"),
        ("tensor([1.5, 2], dtype=torch.flo", "cut short"),
        ("2.5, 3],\n [4, 5]]", "cut"),
        ("[1,5 2,5]", "comma"),
        ("[, 2.5]", "comma"),
        ("f8e4m3b11fnuz[1] {0.1}", "Unknown dtype"),
        ("1,5\n2,25", "ambiguous"),
        ("1,234\t2\n3\t4", "ambiguous"),
        ("1,5;2.5\n3;4", "two ways"),
        ("f32[2,2] {1, 2, 3}", r"\(2, 2\).*3 values"),
        ("np.array([1.5, 2]) * 2", "never run"),
        ("-np.array([1.5, 2])", "never run"),
        ("np.array([1.5] * 4)", "never run"),
        ("np.array([1.5, 2]).T", "never run"),
        ("np.array([1.5, 2])[::-1]", "never run"),
        ("np.exp(np.array([1.5, 2]))", "never run"),
        ("np.array([1 / 3, 2, 3])", "never run"),
        ("np.zeros([3, 4])", "never run"),
        ("np.random.rand(3, 4)", "never run"),
        ("np.array([__import__('os').getcwd()])", "never run"),
        ("array([1.+2.j])", "not a number"),
        ("array([1.5], dtype=complex64)", "complex64"),
        ("array([70000.], dtype=float16)", "70000.*float16"),
        ("array([1.5], dtype=int32)", "1.5.*int32"),
        ("s8[1] {300}", "300.*int8"),
        ("{0x3c00, 0x4000}", "dtype="),
        ("[" * 100_000, "limit"),
        ("1\n" * 5_000_000, "limit"),
        ("[" * 40 + "1" + "]" * 40, "limit"),
        ("a = [1.5]\nb = [2.5]", "'a', 'b'"),
        ("[1.5, 2.5]\n3.5", "both"),
        ("only words\nhere", "No array"),
    ],
    ids=lambda value: value[:30],
)
def test_what_cannot_be_read_for_sure_is_refused(text, mention):
    with pytest.raises(nt.InputError, match=f"(?s)Pasted text.*{mention}"):
        load(text)


@pytest.mark.parametrize(
    "path", ["absent.npy", "dump/x[0].npy", "runs/run 1", "out (1).txt", "12", "dump_in", "a/1 2"]
)
def test_a_mistyped_path_is_not_taken_for_text(path):
    with pytest.raises(nt.InputError, match="No such file"):
        nt.load(path)


def test_the_remedies_work():
    assert load("1,5\n2,25", shape=2).tolist() == [1.5, 2.25]
    assert load("1,5\n2,25", shape=(2, 2)).tolist() == [[1, 5], [2, 25]]
    assert load("1.5 -2.25 0 0.125\n4 6.5", shape=(2, 3)).tolist() == GRID
    assert load("{0x3c00, 0xC000, 0}", dtype="half").tolist() == [1, -2, 0]
    assert load("uint16_t x[] = {0x3f80, 16384};", dtype="BF16").tolist() == [1, 2]


def test_dtype_overrides_a_default_but_not_a_statement():
    assert load("tensor([1.5])", dtype="fp16").dtype == np.float16
    assert load("[1, 2]", dtype=ml_dtypes.bfloat16).tolist() == [1, 2]
    with pytest.raises(nt.InputError, match="float32, but dtype= says float16"):
        load("array([1.5], dtype=float32)", dtype="fp16")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (" ACTUAL: array([1.5, 2.])\n DESIRED: array([3.5, 4.])", ["ACTUAL", "DESIRED"]),
        ("{'x': tensor([1.5, 2.]), 'y': tensor([3.5, 4.])}", ["x", "y"]),
        ("(tensor([1.5, 2.]), tensor([3.5, 4.]))", ["0", "1"]),
        ("(\nf32[2] {1.5, 2},\nf32[2] {3.5, 4}\n)", ["0", "1"]),
        ("float x[2] = {1.5, 2};\nfloat y[2] = {3.5, 4};", ["x", "y"]),
        ("x         1.5 2.0\nexpected  3.5 4.0", ["x", "expected"]),
        ("x:\n1.5\n2\n\ny:\n3.5\n4", ["x", "y"]),
    ],
)
def test_several_tensors_take_their_labels(text, names):
    with warnings.catch_warnings(action="ignore"):
        got = {name: array.tolist() for name, array in nt.load_all(text).items()}
    assert got == dict(zip(names, [[1.5, 2], [3.5, 4]], strict=True))
    assert load(text, names[1]).tolist() == [3.5, 4]


def test_decimals_are_rounded_once_and_python_source_as_python_does():
    # By way of float64, this decimal lands on a midpoint of float32 and goes the wrong way.
    assert load("[7.038531e-26]", dtype="float32").view("u4").tolist() == [0x15AE43FD]
    assert load("np.array([1.0000000596046448], np.float32)").tolist() == [1.0]


def test_indexed_lines_are_placed_by_their_indices():
    assert nt.load("out[1] = 1.5\nout[0] = 2.5").tolist() == [2.5, 1.5]
    grid = "c[1][0] = 3.5\nc[0][1] = 2.5\nc[1][1] = 4.5\nc[0][0] = 1.5"
    assert nt.load(grid).tolist() == [[1.5, 2.5], [3.5, 4.5]]


def test_a_shape_settles_separators_of_thousands():
    assert nt.load("1,234.5\n2,345.5", shape=(2,)).tolist() == [1234.5, 2345.5]
    assert nt.load("1,234.5\n2,345.5", shape=(2, 2)).tolist() == [[1, 234.5], [2, 345.5]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("out[0] = 1.5\nout[5] = 2.5", "every element once"),
        ("out[0] = 1.5\nout[1] = 2.5\nout[1] = 3.5", "every element once"),
        ("1,234.5\n2,345.5", "ambiguous"),
        ("int x[] = {010, 011};", "octal"),
        ("x = np.array([1., 2.]); x *= 2", "changed"),
        ("x = np.array([1., 2.])\nx[0] = 5", "changed"),
    ],
)
def test_text_that_would_be_misread_is_refused(text, cause):
    with pytest.raises(nt.InputError, match=cause):
        nt.load(text)


def test_a_float32_printout_with_no_dtype_does_not_blame_the_kernel():
    x = np.random.default_rng(0).standard_normal((3, 5), np.float32)
    with pytest.warns(UserWarning, match="digits"):
        case = nt.Case("exp", {"x": nt.load(str(x))}, nt.load(str(np.exp(x))))
    assert nt.investigate(case).verdict == "rounding"
