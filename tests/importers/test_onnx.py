"""The ONNX importer, against ONNX Runtime on small graphs."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import numtoolkit as nt

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)


class Graph:
    """A chain of nodes from the input `x`, which ONNX Runtime runs as it grows."""

    def __init__(self, x, opset=19):
        self.x, self.y, self.opset, self.nodes, self.weights = x, x, opset, [], []

    def __repr__(self):
        return onnx.printer.to_text(self.model())

    def add(self, op, *constants, **attributes):
        """A constant of None is left out, and so is an attribute."""
        names = [f"t{len(self.nodes) - 1}" if self.nodes else "x"]
        for constant in constants:
            names.append("" if constant is None else f"c{len(self.weights)}")
            if constant is not None:
                self.weights.append(onnx.numpy_helper.from_array(np.asarray(constant), names[-1]))
        self.nodes.append(onnx.helper.make_node(op, names, [f"t{len(self.nodes)}"], **attributes))
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(self.model().SerializeToString(), options)
        (self.y,) = session.run(None, {"x": self.x})
        return self

    def model(self):
        helper = onnx.helper
        kind = helper.np_dtype_to_tensor_dtype(self.x.dtype)
        x = helper.make_tensor_value_info("x", kind, self.x.shape)
        y = helper.make_empty_tensor_value_info(self.nodes[-1].output[0])
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(self.nodes, "graph", [x], [y], self.weights)
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def case(self):
        return case_of(self.model(), self.x, self.y)


def case_of(model, x, y):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder, "model.onnx"))
        for name, tensor in (("input", x), ("output", y)):
            onnx.save_tensor(onnx.numpy_helper.from_array(tensor), Path(folder, f"{name}_0.pb"))
        return nt.Case.from_onnx(folder)


def passes(case, y):
    return nt.check(case._replace(actual=y)).passed


def assert_agrees(graph):
    """ONNX Runtime's output passes, and an output of integers fails if any one is changed."""
    case = graph.case()
    assert passes(case, graph.y), graph
    if graph.y.dtype.kind in "iu" and graph.x.dtype.kind in "iu":
        assert np.array_equal(nt.reference(case), graph.y), graph
        for place, step in ((graph.y.argmax(), -1), (graph.y.argmin(), 1)):
            wrong = graph.y.copy()
            wrong.flat[place] = (wrong.ravel()[[place]] + np.array(step).astype(wrong.dtype))[0]
            assert not passes(case, wrong), graph


class Draws:
    """Settings and constants that suit the tensor `x`."""

    def __init__(self, random, x):
        self.random, self.x = random, x
        self.axis = self.integer(-x.ndim, x.ndim - 1)
        self.length = x.shape[self.axis]

    def integer(self, low, high):
        return int(self.random.integers(low, high + 1))

    def integers(self, low, high, count):
        return [self.integer(low, high) for _ in range(count)]

    def one_of(self, *choices):
        return choices[self.integer(0, len(choices) - 1)]

    def flag(self):
        return self.one_of(None, 0, 1)

    def tensor(self, *shape):
        if self.x.dtype.kind == "f":
            return self.random.standard_normal(shape).astype(self.x.dtype)
        return self.random.choice([-7, -4, -1, 1, 2, 3, 4, 50], shape).astype(self.x.dtype)

    def operand(self):
        return self.tensor(*self.x.shape[self.integer(0, self.x.ndim) :])

    def indices(self):
        """For the elements along `axis`, with none twice."""
        order = self.random.random(self.x.shape).argsort(self.axis) - self.one_of(0, self.length)
        return order[tuple(slice(self.integer(1, n)) for n in order.shape)]


def arithmetic(graph, d):
    op = d.one_of("Add", "Sub", "Mul", "Div", "Div", "Max", "Min", "Mod", "Neg", "Abs", "Pow")
    if op == "Mod":
        return graph.add(op, d.operand(), fmod=1 if d.x.dtype.kind == "f" else d.flag())
    if op == "Pow":
        assume(abs(d.x).max() < 1000)  # ONNX leaves a power that overflows undefined
        return graph.add(op, d.random.integers(0, 4, d.one_of((), d.x.shape)).astype(d.x.dtype))
    return graph.add(op) if op in ("Neg", "Abs") else graph.add(op, d.operand())


def reduction(graph, d):
    op = d.one_of("Sum", "Mean", "Mean", "Max", "Min", "L1", "SumSquare", "CumSum", "MatMul")
    assume(abs(d.x).max() < 1000)
    if op == "CumSum":
        return graph.add(op, d.axis, exclusive=d.flag(), reverse=d.flag())
    if op == "MatMul":
        return graph.add(op, d.tensor(d.x.shape[-1], 3))
    return graph.add(f"Reduce{op}", d.one_of(None, [d.axis]), noop_with_empty_axes=d.flag())


def move(graph, d):
    axis, n, index = [d.axis], d.length, d.indices()
    ends, step = d.integers(-n - 2, n + 2, 2), d.one_of(1, 2, -1, -2)
    mode, combine = d.one_of(None, "edge", "wrap"), d.one_of(None, "add", "mul", "max")
    op, constants, attributes = d.one_of(
        ("Slice", (ends[:1], ends[1:], axis, [step]), {}),
        ("Pad", (d.integers(0, n, 2), d.one_of(None, d.tensor()), axis), {"mode": mode}),
        ("Gather", (d.integers(-n, n - 1, 3),), {"axis": d.axis}),
        ("GatherElements", (index,), {"axis": d.axis}),
        (
            "ScatterElements",
            (index, d.tensor(*index.shape)),
            {"axis": d.axis, "reduction": combine},
        ),
        ("Transpose", (), {"perm": d.one_of(None, d.random.permutation(d.x.ndim).tolist())}),
        ("Trilu", (d.one_of(None, ends[0]),), {"upper": d.flag()}),
        ("Tile", (d.integers(1, 2, d.x.ndim),), {}),
        ("Clip", (d.one_of(None, d.tensor()), d.one_of(None, d.tensor())), {}),
    )
    return graph.add(op, *constants, **attributes)


def activation(graph, d):
    op = d.one_of(
        *("Relu", "LeakyRelu", "Elu", "Selu", "Celu", "HardSigmoid", "HardSwish", "Softplus"),
        *("Softsign", "Mish", "Shrink", "Tanh", "Erf", "QuickGelu", "FastGelu", "BiasGelu"),
        *("Softmax", "LogSoftmax"),
    )
    if op.endswith("Gelu"):
        bias = [] if op == "QuickGelu" else [d.tensor(d.x.shape[-1])]
        return graph.add(op, *bias, domain="com.microsoft")
    return graph.add(op, axis=d.one_of(None, d.axis) if op.endswith("max") else None)


def norm(graph, d):
    epsilon, channels = d.one_of(None, 0.01), d.x.shape[1]
    op = d.one_of("Layer", "SimplifiedLayer", "Instance", "Batch") + "Normalization"
    if "Layer" in op:
        return graph.add(op, d.tensor(*d.x.shape[d.axis :]), axis=d.axis, epsilon=epsilon)
    weights = abs(d.tensor(4 if "Batch" in op else 2, channels))
    return graph.add(op, *weights, epsilon=epsilon)


def window(graph, d):
    op = d.one_of("Conv", "ConvTranspose", "MaxPool", "AveragePool")
    sizes, channels = [d.integer(1, min(n, 3)) for n in d.x.shape[2:]], d.x.shape[1]
    how = {"kernel_shape": sizes, "strides": [d.integer(1, size) for size in sizes]}
    if auto := op != "ConvTranspose" and d.one_of(None, None, "SAME_UPPER", "SAME_LOWER", "VALID"):
        how["auto_pad"] = auto
    else:
        how["pads"] = [d.integer(0, size // 2) for size in sizes * 2]
        how["strides"], how["dilations"] = d.integers(1, 3, 2), [min(size, 2) for size in sizes]
        assume(all(n > 2 * (size - 1) for n, size in zip(d.x.shape[2:], sizes, strict=True)))
    if op.endswith("Pool"):
        counted = d.flag() if op == "AveragePool" else None
        return graph.add(op, ceil_mode=d.flag(), count_include_pad=counted, **how)
    groups = d.one_of(1, channels)
    return graph.add(op, d.tensor(channels, channels // groups, *sizes), group=groups, **how)


def resize(graph, d):
    scales = np.float32([1, 1, *(d.integer(5, 30) / 10 for _ in "hw")])
    sizes = [*d.x.shape[:2], *d.integers(1, 24, 2)]
    coordinates = d.one_of(None, "pytorch_half_pixel", "asymmetric", "align_corners")
    graph.add(
        "Resize",
        None,
        *d.one_of((scales,), (None, sizes)),
        mode=d.one_of(None, "linear"),
        nearest_mode=d.one_of(None, "round_prefer_ceil", "floor", "ceil"),
        coordinate_transformation_mode=coordinates,
    )
    assume(graph.y.shape != d.x.shape)  # ONNX Runtime then copies, whatever the scales


EXACT = [arithmetic, reduction, move]
ALL = [*EXACT, activation, norm, window, resize]
FAMILIES = [(family, "float32") for family in ALL]
FAMILIES += [(family, dtype) for family in EXACT for dtype in ("int32", "int64")]
FAMILIES += [(arithmetic, "int8"), (arithmetic, "uint8"), (move, "int8")]


@pytest.mark.parametrize(("last", "dtype"), FAMILIES)
@SEEDED
@given(seed=st.integers(0, 2**32), depth=st.integers(0, 2))
def test_random_graphs(last, dtype, seed, depth):
    random = np.random.default_rng(seed)
    shape = *random.integers(1, 4, 2), *random.integers(1, 15, 2)
    is_float = dtype == "float32"
    x = random.standard_normal(shape) if is_float else random.integers(-128, 128, shape)
    graph = Graph(x.astype(dtype))
    for family in (*random.choice([move, window, activation] if is_float else EXACT, depth), last):
        try:
            family(graph, Draws(random, graph.y))
        except Exception as error:
            assume(not any(s in str(error) for s in ("NOT_IMPLEMENTED", "Type Error")))
            raise
        assume(graph.y.size)
    assert_agrees(graph)


X = np.random.default_rng(0).standard_normal((2, 3, 3)).astype("f4")
SMALL, CONTRIB = X / 100, {"domain": "com.microsoft"}
NODES = {
    "skip norm": (SMALL, 19, "SkipLayerNormalization", (SMALL, X[0, 0]), CONTRIB),
    "skip RMS norm": (SMALL, 19, "SkipSimplifiedLayerNormalization", (SMALL, X[0, 0]), CONTRIB),
    "statistics for each place": (X, 7, "BatchNormalization", abs(X[[0, 1] * 2]), {"spatial": 0}),
    "seven tenths of ten": (np.arange(10, dtype="f4"), 19, "Resize", (None, np.float32([0.7])), {}),
    "batched trace": (X, 19, "Einsum", (), {"equation": "...ii->..."}),
    "three factors": (X, 19, "Einsum", (X[0], X[1]), {"equation": "bij,jk,kl"}),
    "long range": (np.zeros((), "f4"), 19, "Range", np.float32([100, 0.1]), {}),
    "one limit": (np.float32([-np.inf, 0, 2]), 19, "Clip", (None, np.float32(1)), {}),
    "least over minus one": (np.int8([-128, 5]), 19, "Div", (np.int8(-1),), {}),
    "large quotients": (np.array([3, -6]) * 10**12, 19, "Div", (3,), {}),
    "far exponents": (np.array([0, -1, -1, 2, 3]), 19, "Pow", ([64, 65, -2, -1, 21],), {}),
}


@pytest.mark.parametrize("name", NODES)
def test_defaults_and_edges(name):
    x, opset, op, constants, attributes = NODES[name]
    assert_agrees(Graph(x, opset).add(op, *constants, **attributes))


@pytest.mark.parametrize(("op", "constant"), [("Div", 4), ("ReduceMean", [1])])
def test_a_lone_node_divides_integers_exactly(op, constant):
    graph = Graph(np.array([[8, 40, 402], [-4, 3, 7]])).add(op, constant)
    case = case_of(graph.model(), graph.x, graph.y)
    assert [passes(case, graph.y + step) for step in (-1, 0, 1)] == [False, True, False]


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric"])
@pytest.mark.parametrize(("old", "new"), [(7, 9), (14, 18), (14, 17), (26, 22), (6, 12), (12, 6)])
def test_only_a_rounded_coordinate_may_pick_either_neighbour(old, new, coordinates, rounding):
    def resized(rounding):
        how = {"nearest_mode": rounding, "coordinate_transformation_mode": coordinates}
        return Graph(np.arange(old, dtype="f4")).add("Resize", None, None, [new], **how)

    graph = resized(rounding)
    case = graph.case()
    assert passes(case, graph.y)
    for other in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"):
        if 12 in (old, new):  # every coordinate is exact
            assert passes(case, y := resized(other).y) == np.array_equal(y, graph.y)
    assert not passes(case, np.roll(graph.y, 1))


def test_a_branch_of_a_function_has_its_callers_attributes():
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["own" : 1]>
        g (float[2, 3, 3] x) => (y) { y = own.f<along = 1>(x) }
        <domain: "own", opset_import: ["" : 13]>
        f<along>(x) => (y) {
            yes = Constant<value = bool {1}>()
            y = If<then_branch = a () => (z) { z = Softmax<axis: int = @along>(x) },
                   else_branch = b () => (z) { z = Identity(x) }>(yes) }"""
    )
    y = np.exp(X) / np.exp(X).sum(1, keepdims=True)
    assert passes(case_of(model, X, y), y)


@pytest.mark.parametrize("op", ["Add", "Pow", "Less"])
def test_the_broadcasting_of_early_opsets_is_refused(op):
    model = onnx.parser.parse_model(
        f"""<ir_version: 3, opset_import: ["" : 6]> g (float[2, 3, 3] x) => (y) {{
        k = Constant<value = float[3] {{1, 2, 3}}>()  y = {op}<broadcast = 1, axis = 1>(x, k) }}"""
    )
    with pytest.raises(nt.InputError, match="before 7"):
        case_of(model, X, X)
