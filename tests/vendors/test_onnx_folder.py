import contextlib
import itertools
import json
import random
import re
import warnings

import ml_dtypes
import numpy as np
import pytest

import numtoolkit as nt

onnx = pytest.importorskip("onnx")

OPERATORS = {
    *("Softmax", "LogSoftmax", "ArgMin", "ArgMax", "Cast", "CastLike", "Identity", "MatMul"),
    *("Sqrt", "Exp", "Log", "Tanh", "Div", "LayerNormalization", "RMSNormalization"),
    *(f"Reduce{name}" for name in ("Sum", "Prod", "Mean", "Min", "Max", "L1", "L2", "LogSumExp")),
}
OUT_OF_SCOPE = re.compile(r"INT2|identity_(sequence|opt)")
X = np.random.default_rng(0).uniform(-1, 1, (2, 3, 4)).astype("f4")


@pytest.fixture(scope="module")
def node_tests():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)
    return [test for test in tests if test.model and len(test.model.graph.node) == 1]


def write_folder(folder, model, inputs, outputs, data_set=0):
    data = folder / f"test_data_set_{data_set}"
    data.mkdir(parents=True)
    onnx.save(model, folder / "model.onnx")
    for kind, tensors in (("input", inputs), ("output", outputs)):
        for k, tensor in enumerate(tensors):
            if not isinstance(tensor, onnx.TensorProto):
                tensor = onnx.numpy_helper.from_array(np.asarray(tensor))
            onnx.save_tensor(tensor, data / f"{kind}_{k}.pb")
    return folder


def one_node(folder, op_type, inputs, output, opset=13, constants=(), data_set=0, **attributes):
    helper = onnx.helper
    names = [f"in{k}" for k in range(len(inputs))]
    initializers = [onnx.numpy_helper.from_array(c, f"c{k}") for k, c in enumerate(constants)]
    node = helper.make_node(op_type, names + [c.name for c in initializers], ["out"], **attributes)
    ends = [[helper.make_empty_tensor_value_info(n) for n in side] for side in (names, ["out"])]
    graph = helper.make_graph([node], "test", *ends, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    return write_folder(folder, model, inputs, [output], data_set)


def verdict_on_stored_output(folder):
    case = nt.Case.from_onnx(folder)
    return nt.investigate(
        case._replace(actual=case.expected, expected=None, tolerance=None)
    ).verdict


@pytest.mark.parametrize("operator", sorted(OPERATORS))
def test_the_stored_outputs_of_onnx_node_tests_are_rounding(operator, node_tests, tmp_path):
    verdicts = {}
    for test in node_tests:
        if test.model.graph.node[0].op_type == operator and not OUT_OF_SCOPE.search(test.name):
            folder = write_folder(tmp_path / test.name, test.model, *test.data_sets[0])
            verdicts[test.name] = verdict_on_stored_output(folder)
    assert verdicts
    assert {name: said for name, said in verdicts.items() if said != "rounding"} == {}


LAYERS = """Add Attention AveragePool BatchNormalization Clip Concat ConstantOfShape Conv
ConvTranspose CumSum DepthToSpace DequantizeLinear Einsum Expand Flatten Gather GatherElements
GatherND Gelu GlobalAveragePool GroupNormalization HardSwish If InstanceNormalization LeakyRelu
MatMulInteger MaxPool Pad Pow QuantizeLinear Range Reshape Resize RotaryEmbedding ScatterND
Shape Slice Softplus Split Squeeze Tile TopK Transpose Trilu Unsqueeze Where"""
# ONNX computes these with fewer digits, or by another rule than its runtime.
NOT_ITS_OWN_RULE = re.compile(
    r"ceil_last_window_starts_on_pad|dilations_large|down.*_scales.*align_corners"
)


def test_other_operators_are_functions_that_give_the_stored_outputs(node_tests, tmp_path):
    judged = {operator: [] for operator in LAYERS.split()}
    for test in random.Random(0).sample(node_tests, len(node_tests)):
        found = judged.get(test.model.graph.node[0].op_type)
        if found is None or len(found) >= 4 or NOT_ITS_OWN_RULE.search(test.name):
            continue
        with contextlib.suppress(nt.InputError):  # a setting that is not known
            case = nt.Case.from_onnx(
                write_folder(tmp_path / test.name, test.model, *test.data_sets[0])
            )
            found.append((test.name, nt.check(case._replace(actual=case.expected)).passed))
    assert [operator for operator, found in judged.items() if not found] == []
    assert [name for found in judged.values() for name, passed in found if not passed] == []


def test_operators_that_onnx_defines_by_integer_or_16_bit_steps(node_tests, tmp_path):
    tests = [t for t in node_tests if re.match(r"test_(pack|unpack|causal_conv.*fp16)", t.name)]
    assert len(tests) > 4
    for test in tests:
        folder = write_folder(tmp_path / test.name, test.model, *test.data_sets[0])
        assert verdict_on_stored_output(folder) == "rounding", test.name


def test_a_graph_of_many_nodes_is_a_function(tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 13]>
        graph (float[2, 3, 4] x) => (float[2, 3, 4] y) { s = Sigmoid(x)  y = Mul(x, s) }"""
    )
    case = nt.Case.from_onnx(write_folder(tmp_path, model, [X], [X / (1 + np.exp(-X))]))
    assert nt.check(case._replace(actual=case.expected))
    assert not nt.check(case._replace(actual=X / (1 + np.exp(X))))


def test_node_tests_out_of_scope_are_refused(node_tests, tmp_path):
    names = ("cast_FLOAT_to_INT2", "det_2d")
    by_name = {test.name: test for test in node_tests}
    for test in (by_name[f"test_{name}"] for name in names):
        with pytest.raises(nt.InputError):
            nt.Case.from_onnx(write_folder(tmp_path / test.name, test.model, *test.data_sets[0]))


@pytest.mark.parametrize(
    ("opset", "attributes", "axes"),
    [(11, {}, (1, 2)), (11, {"axis": -3}, (0, 1, 2)), (13, {}, 2), (13, {"axis": 1}, 1)],
)
def test_the_opset_decides_what_a_softmax_axis_means(opset, attributes, axes, tmp_path):
    powers = np.exp(X.astype(float))
    y = (powers / powers.sum(axes, keepdims=True)).astype("f4")
    folder = one_node(tmp_path, "Softmax", [X], y, opset, **attributes)
    assert verdict_on_stored_output(folder) == "rounding"


@pytest.mark.parametrize("is_log", [False, True])
@pytest.mark.parametrize(
    ("suffix", "attributes", "axes"),
    [("", {}, (1, 2)), ("", {"axis": 0}, (0, 1, 2)), ("_13", {}, 2), ("_13", {"axis": 0}, 0)],
)
def test_onnx_runtime_gradients(is_log, suffix, attributes, axes, tmp_path):
    dy, y = X.astype(float), X[::-1].astype(float)
    if is_log:
        dx = dy - np.exp(y) * dy.sum(axes, keepdims=True)
    else:
        dx = y * (dy - (y * dy).sum(axes, keepdims=True))
    name = "Log" * is_log + "SoftmaxGrad" + suffix
    one_node(tmp_path, name, [X, X[::-1]], dx.astype("f4"), domain="com.microsoft", **attributes)
    assert verdict_on_stored_output(tmp_path) == "rounding"


@pytest.mark.parametrize(
    "how", [{"opset": 11, "axes": [0, -1]}, {"opset": 18, "constants": [np.array([0, -1])]}]
)
def test_axes_as_attribute_or_initializer(how, tmp_path):
    one_node(tmp_path, "ReduceMax", [X], X.max((0, 2)), keepdims=0, **how)
    assert np.array_equal(nt.reference(nt.Case.from_onnx(tmp_path)), X.max((0, 2)))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    ("operator", "op", "count"),
    [
        *[("Softmax", "softmax", 1), ("LogSoftmax", "log_softmax", 1), ("Sqrt", "sqrt", 1)],
        *[("Exp", "exp", 1), ("Div", "div", 2), ("SoftmaxGrad_13", "softmax_grad", 2)],
        *[("ReduceSum", "sum", 1), ("ReduceMean", "mean", 1), ("ReduceL2", "norm2", 1)],
        *[("ReduceLogSumExp", "logsumexp", 1), ("MatMul", "matmul", 2)],
    ],
)
def test_a_lone_node_fails_where_the_built_in_op_does(operator, op, count, dtype, tmp_path):
    tensors = np.random.default_rng(1).uniform(0.5, 1, (count, 32, 32)).astype(dtype)
    names = {"div": "xy", "matmul": "ab", "softmax_grad": ("dy", "y")}.get(op, "x")
    built_in = nt.Case(op, dict(zip(names, tensors, strict=True)))
    right, case = nt.reference(built_in).astype(dtype), None
    for ulps in (0, 1, 2, 4, 16, 64):
        actual = np.asarray(right * (1 + ulps * np.finfo(dtype).eps), dtype)
        case = case or nt.Case.from_onnx(one_node(tmp_path, operator, tensors, right, keepdims=0))
        ours, theirs = (nt.check(one._replace(actual=actual)).outside for one in (case, built_in))
        assert ours == theirs, ulps


def test_a_gemm_that_only_transposes_is_a_matmul(tmp_path):
    product = (X[0].astype(float) @ X[1].T).astype("f4")
    assert verdict_on_stored_output(one_node(tmp_path, "Gemm", X, product, transB=1)) == "rounding"


def test_a_data_set_and_a_tolerance_can_be_chosen(tmp_path):
    for index in (0, 1):
        one_node(tmp_path, "Identity", [X[index]], X[index], data_set=index)
    assert nt.Case.from_onnx(tmp_path).tolerance == "onnx"
    assert np.array_equal(nt.Case.from_onnx(tmp_path).expected, X[0])
    (tmp_path / "data.json").write_text(json.dumps({"rtol": 0.01}))
    case = nt.Case.from_onnx(tmp_path / "test_data_set_1")
    assert case.tolerance == (0.01, 1e-7)
    assert np.array_equal(case.expected, X[1])


@pytest.mark.parametrize("lost", ["model.onnx", "input_0.pb", "output_0.pb"])
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_missing_or_cut_file_is_named(lost, is_cut, tmp_path):
    path = next(one_node(tmp_path, "Identity", [X], X).rglob(lost))
    if is_cut:
        path.write_bytes(path.read_bytes()[:20])
    else:
        path.unlink()
    with pytest.raises(nt.InputError, match=lost):
        nt.Case.from_onnx(tmp_path)


def test_a_damaged_model_gives_a_case_or_an_input_error(tmp_path):
    one_node(tmp_path, "ReduceSum", [X], X.sum(1), constants=[np.array([1])], keepdims=0)
    model, refusals = (tmp_path / "model.onnx").read_bytes(), 0
    for position, byte in itertools.product(range(len(model)), (0, 2, 0x10, 0xFF)):
        damaged = model[:position] + bytes([byte]) + model[position + 1 :]
        (tmp_path / "model.onnx").write_bytes(damaged)
        try:
            assert nt.Case.from_onnx(tmp_path).op == "ReduceSum"
        except nt.InputError:
            refusals += 1
    assert refusals > len(model)


def test_tensors_have_the_types_that_the_graph_declares(tmp_path):
    """ONNX 1.17 stores bfloat16 as uint16."""
    narrow = X.astype(ml_dtypes.bfloat16)
    one_node(tmp_path, "Identity", [narrow.view("u2")], narrow.view("u2"))
    model = onnx.load(tmp_path / "model.onnx")

    def declared_as(code):
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.elem_type = code
        onnx.save(model, tmp_path / "model.onnx")
        return nt.Case.from_onnx(tmp_path)

    (tmp_path / "data.json").write_text(json.dumps({"rtol": 0.001}))
    case = declared_as(onnx.TensorProto.BFLOAT16)
    assert case.inputs["in0"].tolist() == case.expected.tolist() == narrow.tolist()
    assert case.tolerance == (2**-6, 1e-7)
    with pytest.raises(nt.InputError, match=r"input_0.*uint16.*float32"):
        declared_as(onnx.TensorProto.FLOAT)
