"""A saved function or formula is judged without its code, and a damaged one is refused."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import numtoolkit as nt
from numtoolkit._case.file import _checksum
from numtoolkit._case.live import with_output_of
from numtoolkit._files.safetensors import read_safetensors, write_safetensors
from numtoolkit._ops.definition import REGISTRY

# Written by format version 2. Never regenerate them: users' files are like these.
VERSION_2 = Path(__file__).parent / "version_2"
SAMPLES = ["every_kind", "gradient", "formula", "two_products", "attention"]
X = np.random.default_rng(0).standard_normal((4, 300), np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "case.safetensors"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _own_registry():
    before = dict(REGISTRY)
    yield
    REGISTRY.clear()
    REGISTRY.update(before)


def described(case):
    nodes = case._program.nodes
    places = {s: s.origin and (str(s.origin), Path(s.origin.file).name) for s in nodes}
    return [(s.kind, s.op, s.shape, s.axes, s.name, s.format, places[s]) for s in nodes]


def lookup(actual, indices, mask, *, dtype, offset, axes=(1,), scale=2.0):
    rows = (actual[indices] * scale + offset).to(dtype)
    return {"rows": rows, 7: (rows.float().sum(axes), None)}


def test_all_of_a_function_case_is_kept(torch, path):
    inputs = {"actual": torch.tensor(X), "indices": torch.tensor([3, 0]), "mask": None}
    params = {"dtype": torch.bfloat16, "offset": torch.ones(300), "axes": [1]}
    output = lookup(**inputs, **params)
    expected = {"rows": output["rows"].double()}
    case = nt.Case(lookup, inputs, output, expected=expected, allow="flush_to_zero", **params)
    case.save(path)
    for loaded in (nt.Case.load(path), pickle.loads(pickle.dumps(case))):
        assert repr(loaded) == repr(case).replace("[1]", "(1,)")
        assert "dtype=torch.bfloat16, offset=float32[300]" in repr(loaded)
        assert described(loaded) == described(case)
        assert loaded._program.listing.text.startswith("def lookup(")
        assert (loaded.allow, loaded.actual["7"][1]) == (("flush_to_zero",), None)
        np.testing.assert_array_equal(loaded.inputs["actual"], X, strict=True)
        np.testing.assert_array_equal(loaded.expected["rows"], expected["rows"].numpy())
        np.testing.assert_array_equal(nt.reference(loaded)["7"][0], nt.reference(case)[7][0])
        assert nt.check(loaded)
        assert loaded._to_bytes() == case._to_bytes()


def test_a_loaded_case_gives_a_kernel_only_the_settings_that_it_kept(torch):
    def kernel(actual, indices, scale, offset=1):
        return {"rows": actual[indices] * np.float32(scale) + offset, 7: None}

    inputs = {"actual": torch.tensor(X), "indices": torch.tensor([3, 0]), "mask": None}
    case = copy.copy(nt.Case(lookup, inputs, dtype=torch.float32, offset=torch.ones(300)))
    assert nt.check(with_output_of(kernel, case))


def test_a_loaded_program_serves_only_the_inputs_that_it_holds_for(torch):
    x = {"x": torch.ones(2)}
    loaded = copy.copy(nt.Case(lambda x, by: x * by, x, by=3))
    assert nt.reference(loaded._replace(inputs={"x": np.float32([2, 5])})).tolist() == [6, 15]
    for changes, words in [
        ({"inputs": {"x": np.ones(3, np.float32)}}, r"`x` as float32\[2\], not float32\[3\]"),
        ({"inputs": {"x": np.ones(2, np.float16)}}, "not float16"),
        ({"inputs": {"y": np.ones(2, np.float32)}}, "the inputs x"),
        ({"params": {"by": 4}}, "by=3"),
        ({"params": {}}, "with `by`"),
    ]:
        with pytest.raises(nt.InputError, match=f"not its code.*{words}"):
            loaded._replace(**changes)
    branching = copy.copy(nt.Case(lambda x: x + 1 if x.sum() > 0 else x, x))
    assert nt.check(branching._replace(actual=np.float32([2, 2])))
    with pytest.raises(nt.InputError, match="depend on the values"):
        branching._replace(inputs={"x": -np.ones(2, np.float32)})


def test_version_2_files_are_judged_with_neither_their_code_nor_pytorch():
    script = """
import sys, pathlib, numtoolkit as nt
sys.modules["torch"] = None
for file in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    found = nt.investigate(nt.Case.load(file))
    print(found.case.op, found.verdict)
"""
    command = [sys.executable, "-W", "error", "-c", script, VERSION_2]
    assert subprocess.check_output(command, text=True).splitlines() == [
        "attention rounding",
        "every_kind rounding",
        "spread imprecise",
        "backward(gated) rounding",
        "two_layers rounding",
    ]


def define_spread(root=0.5):
    @nt.op(along_axis="weight")
    def spread(m, x, weight=None, *, eps=1e-5, centred=True):
        return (m.mean((x - m.mean(x)) ** 2 if centred else x**2) + eps) ** root

    @spread.form("the variance is taken in one pass", fix="Subtract the mean first.")
    def _(m, x, weight, eps, centred):
        return (m.mean(x**2) - m.mean(x) ** 2 + eps) ** root

    return spread


def test_a_formula_is_judged_alike_with_its_code_and_without(path):
    x = 100 + X.reshape(40, 30)
    one_pass = np.sqrt((x * x).mean(1) - x.mean(1) ** 2 + np.float32(1e-3))
    case = nt.Case(define_spread(), {"x": x}, one_pass, eps=1e-3)
    case.save(path)
    assert nt.Case.load(path)._function._definition is case._function._definition
    del REGISTRY["spread"]
    loaded = nt.Case.load(path)
    assert nt.investigate(case).cause == "unstable_formula"
    assert nt.investigate(loaded).detail == nt.investigate(case).detail
    assert nt.check(loaded._replace(inputs={"x": X[:2, :9]}, actual=None))
    assert "spread" not in REGISTRY
    for change in ({"eps": 1.0}, {"eps": 1e-3, "centred": False}):
        with pytest.raises(nt.InputError, match=r"Define the op with @nt\.op"):
            loaded._replace(params=change)


def test_another_op_of_the_same_name_does_not_change_a_saved_case(path):
    nt.Case(define_spread(), {"x": X}, X.std(1), eps=0.0).save(path)
    define_spread(root=-0.5)
    with pytest.warns(UserWarning, match="another formula for 'spread'"):
        assert nt.check(nt.Case.load(path))


def record_in(path):
    return json.loads(read_safetensors(path)[1]["numtoolkit"])


@pytest.mark.parametrize(
    ("x", "params"),
    [(X, {"to": "float16"}), (X, {"allow": ["flush_to_zero"]}), (X > 0, {}), (X, {"to": "bool"})],
)
def test_a_built_in_op_is_saved_by_its_name(x, params, path):
    case = nt.Case("cast", {"x": x}, **params)
    case.save(path)
    assert not {"formula", "program"} & record_in(path).keys()
    assert repr(nt.Case.load(path)) == repr(case)


def test_a_name_in_version_1_is_a_users_op_and_a_built_in_program_stays_ours(path):
    nt.Case("sqrt", {"x": X}).save(path)
    write_safetensors(
        path, {"x": X}, {"numtoolkit": json.dumps(record_in(path) | {"op": "attention"})}
    )
    with pytest.warns(UserWarning, match="'attention' is not defined"):
        undefined = nt.Case.load(path)
    with pytest.raises(nt.InputError, match="not defined"):
        nt.check(undefined._replace(note="a copy"))

    @nt.op
    def attention(m, x):
        return 2 * x

    for case in (nt.Case.load(path), nt.Case("attention", {"x": X})):
        np.testing.assert_array_equal(nt.reference(case), 2 * X)
    ours = nt.Case.load(VERSION_2 / "attention.safetensors")
    shorter = {name: tensor[:, :, :2] for name, tensor in ours.inputs.items() if name != "mask"}
    assert nt.reference(ours._replace(inputs=shorter, actual=None)).shape == (1, 2, 2, 4)


def rewritten(name, path, change, mends_checksum=True):
    tensors, metadata = read_safetensors(VERSION_2 / f"{name}.safetensors")
    record = json.loads(metadata["numtoolkit"])
    change(record)
    if mends_checksum:
        record["checksum"] = _checksum(record)
    write_safetensors(path, tensors, {"numtoolkit": json.dumps(record)})
    return path


def test_a_changed_digit_is_not_taken_for_another_function(path):
    def change(record):
        next(row for row in record["program"]["stages"] if row["kind"] == "number")["value"] = "7"

    with pytest.raises(nt.InputError, match="checksum"):
        nt.Case.load(rewritten("gradient", path, change, mends_checksum=False))


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([0] * 250_000, "may hold 250,000"),
        ([{"kind": "positions", "shape": [1 << 30]}], "at once"),
        ([{"kind": "arrange", "args": [0], "shape": [0, 1 << 40], "axes": [-1, -1]}], "limit"),
        (
            [{"kind": "arrange", "args": [0], "shape": [1 << 20] * 2, "axes": [-1, -1]}],
            "operations",
        ),
        ([{"kind": "map", "step": "neg", "args": [1], "shape": []}], "node 1 lacks 1"),
        ([{"kind": "map", "step": "__import__", "args": [0], "shape": []}], "op is unknown"),
        ([{"kind": "reshape", "args": [0], "shape": [2]}], "does not follow"),
    ],
)
def test_an_oversized_or_senseless_program_is_refused(rows, words, path):
    def change(record):
        record["program"] |= {
            "stages": [{"kind": "number", "shape": []}, *rows],
            "outputs": {"x": 0},
        }

    with pytest.raises(nt.InputError, match=f"{path.name}.*{words}"):
        nt.Case.load(rewritten("gradient", path, change))


def places_in(tree):
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    for key, item in items:
        yield tree, key
        if isinstance(item, dict | list):
            yield from places_in(item)


ROUNDS = 120
STRANGERS = [
    None,
    True,
    -1,
    0,
    1,
    2,
    3,
    10**12,
    0.5,
    1e400,
    "",
    "sum",
    "gather",
    "int8",
    [],
    [0],
    {},
]


def mutate(record, rng):
    places = list(places_in(record))
    tree, key = places[rng.integers(len(places))]
    peers = [other[name] for other, name in places if name == key]
    if rng.random() < 0.15:
        del tree[key]
    else:
        choices = peers if rng.random() < 0.5 else STRANGERS
        tree[key] = copy.deepcopy(choices[rng.integers(len(choices))])


@pytest.mark.filterwarnings("ignore:The op .* is not defined")
@pytest.mark.parametrize("name", SAMPLES)
def test_a_mutated_record_is_judged_or_refused(name, path):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(ROUNDS):
        try:
            case = nt.Case.load(rewritten(name, path, lambda record: mutate(record, rng)))
            nt.reference(case)
            case.actual is None or nt.check(case)
        except nt.InputError:
            refused += 1
    assert ROUNDS / 4 < refused < ROUNDS
