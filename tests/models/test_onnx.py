"""ONNX models, as ONNX Runtime runs them."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import numtoolkit as nt
from numtoolkit._cli import main

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 6, 16))
NORM = """square = Mul(x, x)  mean = ReduceMean<axes = [-1]>(square)  root = Sqrt(mean)
          scaled = Div(x, root)  y = MatMul(scaled, w)"""
GELU = """product = MatMul(x, w)  sum = Add(product, b)  narrow = Div(sum, root)  erf = Erf(narrow)
    more = Add(erf, one)  both = Mul(sum, more)  half = Mul(both, point5)  y = Softmax(half)"""
CONVOLUTION = """image = Reshape(x, shape)  conv = Conv<pads = [1, 1, 1, 1]>(image, filters)
    normed = BatchNormalization(conv, b, b, b, variance)  relu = Relu(normed)
    y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1,
                    count_include_pad = 1>(relu)"""


def saved(folder, body, dtype=np.float32, **options):
    kind = "float16" if dtype == np.float16 else "float"
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> g ({kind}[2, 6, 16] x) => (y) {{ {body} }}'
    )
    weights = {"root": 2**0.5, "one": 1, "point5": 0.5, "variance": np.linspace(1, 2, 16)}
    weights |= {"w": RANDOM.normal(0, 0.3, (16, 16)), "b": RANDOM.normal(size=16)}
    weights |= {"filters": RANDOM.normal(size=(16, 2, 3, 3))}
    weights = {name: np.asarray(x, dtype) for name, x in weights.items()}
    weights["shape"] = np.array([1, 2, 6, 16])
    used = {name for node in model.graph.node for name in node.input}
    used -= {name for node in model.graph.node for name in node.output}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(weights[n], n) for n in used - {"x"}
    )
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("body", [NORM, GELU, CONVOLUTION], ids=["norm", "gelu", "convolution"])
def test_a_healthy_graph_has_no_culprit(body, dtype, tmp_path):
    located = nt.locate(saved(tmp_path, body, dtype), (X.astype(dtype),))
    assert (located.culprits, located.unjudged) == ((), {})
    assert 0 < located.error < 4 * np.finfo(dtype).eps
    assert sum(located.shares.values()) == pytest.approx(1, abs=0.05)


def test_a_square_in_float16_is_blamed_at_its_node(tmp_path, capsys):
    path, x = saved(tmp_path, NORM, np.float16), (200 * X).astype(np.float16)
    (culprit,) = nt.locate(path, {"x": x}).culprits
    assert (culprit.name, culprit.finding.cause) == ("square", "intermediate_overflow")
    np.save(tmp_path / "x.npy", x)
    given = ["locate", str(path), "--input", f"x={tmp_path}/x.npy"]
    assert main([*given, "--json", "--report", f"{tmp_path}/model.html"]) == 1
    assert json.loads(capsys.readouterr().out)["culprits"][0]["name"] == "square"
    assert "intermediate_overflow" in (tmp_path / "model.html").read_text()
    np.save(tmp_path / "x.npy", X.astype(np.float16))
    assert main(given) == 0


def test_a_fault_of_a_fusion_is_found_by_showing_fewer_tensors(tmp_path, monkeypatch):
    session = onnxruntime.InferenceSession

    def with_a_faulty_fusion(data, *rest):
        model = onnx.load_from_string(data)
        if "erf" not in [output.name for output in model.graph.output]:
            next(node for node in model.graph.node if node.op_type == "Erf").op_type = "Tanh"
        return session(model.SerializeToString(), *rest)

    monkeypatch.setattr(onnxruntime, "InferenceSession", with_a_faulty_fusion)
    (culprit,) = nt.locate(saved(tmp_path, GELU), (X.astype(np.float32),), seconds=1).culprits
    assert culprit.name == "more"
    assert "holds the steps `erf` and `more`" in repr(culprit)


def test_weights_may_be_in_another_file_and_unknown_nodes_are_listed(tmp_path):
    body = "product = MatMul(x, w)  y = Hardmax(product)"
    path = saved(tmp_path, body, save_as_external_data=True, size_threshold=0)
    located = nt.locate(path, (X.astype(np.float32),))
    assert (located.culprits, [*located.unjudged]) == ((), ["y"])


def test_a_provider_that_does_not_run_is_not_passed(tmp_path, monkeypatch):
    gpu, cpu = "CUDAExecutionProvider", "CPUExecutionProvider"
    path, x = saved(tmp_path, NORM), X.astype(np.float32)
    real = onnxruntime.InferenceSession

    def locate(started, placed):
        def on_the_cpu(data, options, _):
            session = real(data, options, [cpu])
            session.get_providers = lambda: started
            session.get_provider_graph_assignment_info = lambda: [
                SimpleNamespace(ep_name=name, get_nodes=[SimpleNamespace(op_type=kind)].copy)
                for kind, name in placed.items()
            ]
            return session

        monkeypatch.setattr(onnxruntime, "InferenceSession", on_the_cpu)
        return nt.locate(path, (x,), providers=[(gpu, {})])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [gpu, cpu])
    with pytest.raises(nt.InputError, match=f"{gpu} failed.*fell back to {cpu}"):
        locate([cpu], {})
    with pytest.raises(nt.InputError, match=f"{gpu} took no node"):
        locate([gpu, cpu], {"Mul": cpu})
    assert f"Sqrt to {cpu}" in locate([gpu, cpu], {"Mul": gpu, "Sqrt": cpu}).notes[0]
    assert not any(cpu in note for note in locate([gpu, cpu], {"Mul": gpu}).notes)


def test_bad_input_is_refused(tmp_path):
    path, x = saved(tmp_path, NORM), X.astype(np.float32)
    with pytest.raises(nt.InputError, match="takes x, but was given z"):
        nt.locate(path, {"z": x})
    with pytest.raises(nt.InputError, match="cannot run"):
        nt.locate(path, {"x": X})
    with pytest.raises(nt.InputError, match="CPUExecutionProvider"):
        nt.locate(path, {"x": x}, providers=["AbacusExecutionProvider"])
    with pytest.raises(nt.InputError, match=r"missing\.onnx"):
        nt.locate(tmp_path / "missing.onnx", {"x": x})
