"""JAX, PyTorch, Triton and ONNX Runtime as kernels."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from support.bisectable import uniform

import numtoolkit as nt

NARROW = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.float16]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["cpu", "cuda"])
def device(request, torch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def test_jax_gets_arrays_on_its_device_and_64_bits_only_for_64_bit_data():
    seen = []

    def function(x):
        seen.append((x.dtype, jnp.zeros(1).dtype, *(d.platform for d in x.devices())))
        return x

    kernel, x = nt.kernels.from_jax(function), np.array([1 + 2.0**-40])
    assert kernel(x=x) == x
    kernel(x=x.astype(ml_dtypes.bfloat16))
    platform = jax.default_backend()
    assert seen == [(np.float64, np.float64, platform), (jnp.bfloat16, np.float32, platform)]


def test_a_jitted_jax_kernel_is_bisected():
    @jax.jit
    def whole_tiles_only(x):
        return x[..., : x.shape[-1] // 16 * 16 or None].sum(-1)

    case = nt.Case("sum", {"x": uniform((3, 40))}, axis=-1)
    assert nt.bisect(case, nt.kernels.from_jax(whole_tiles_only)).case.inputs["x"].shape == (1, 17)


def test_a_library_function_gets_the_inputs_in_order_and_the_parameters_by_name():
    x, y = uniform((3, 5), np.float16), uniform((3, 5), np.float16, 1, 2)
    variance = nt.Case("var", {"x": x.astype(np.float32)}, axis=0, ddof=1)
    assert nt.sweep([variance], nt.kernels.from_jax(jnp.var)).passed
    difference = nt.op(_difference)
    case = nt.Case(difference, {"y": y, "x": x})
    assert nt.sweep([case], nt.kernels.from_jax(jnp.subtract)).passed


def _difference(m, x, y):
    return x - y


def test_hunting_finds_that_jax_drops_nan_from_a_long_maximum():
    row = np.ones(8192, np.float32)
    row[100] = np.nan
    if np.isnan(jnp.max(row)):
        pytest.skip("this JAX keeps NaN in a long maximum")
    hunted = nt.hunt("max", nt.kernels.from_jax(jnp.max))
    (found,) = (group for group in hunted.findings if group.cause == "nan_dropped")
    assert np.isnan(found.case.inputs["x"]).any()
    assert not np.isnan(jnp.max(found.case.inputs["x"], axis=-1)).any()


@pytest.mark.parametrize("dtype", [*NARROW, np.float64, np.int8, np.uint16])
def test_torch_gets_each_type_on_the_device_and_gives_it_back(torch, device, dtype):
    seen = []

    def function(x, to):
        seen.append((str(x.dtype), x.device.type, to))
        return x

    x = abs(uniform((3, 4)) * 100).astype(dtype)
    output = nt.kernels.from_torch(function, device=device)(x=x, to=x.dtype)
    assert (output.dtype, output.tobytes()) == (x.dtype, x.tobytes())
    assert seen == [(f"torch.{x.dtype.name}", device, getattr(torch, x.dtype.name))]


def test_torch_gives_values_with_indices(torch, device):
    kernel = nt.kernels.from_torch(lambda x, axis: torch.max(x, axis), device=device)
    assert nt.sweep([nt.Case("max", {"x": uniform((4, 9))}, axis=1)], kernel).passed


def test_torch_writes_into_a_strided_destination(device):
    def copy(x, destination):
        destination.view.copy_(x)

    def careless(x, destination):
        copy(x, destination)
        destination.buffer[destination.offset - 1] = 0

    cases = nt.suites.miopen_casts().matching("float32 to bfloat16", "alpha=1", "clamp=False")
    assert nt.sweep(cases, nt.kernels.from_torch(copy, device=device)).passed
    found = nt.sweep(cases, nt.kernels.from_torch(careless, device=device))
    assert [group.cause for group in found.findings] == ["stray_write"]


def test_torchs_bfloat16_softmax_backward_ends_at_four_elements_or_fewer(torch, device):
    def on_a_gpu(dy, y):
        return torch._softmax_backward_data(dy, y, -1, y.dtype)

    def imitation(dy, y):
        """The GPU's kernel is handed dy*y already rounded to bfloat16."""
        products = (dy * y).float()
        return (products - y.float() * products.sum(-1, keepdim=True)).bfloat16()

    logits, dy = torch.randn(2, 64, 1000, generator=torch.Generator().manual_seed(0))
    case = nt.Case("softmax_grad", {"dy": dy.bfloat16(), "y": logits.softmax(-1).bfloat16()})
    function = on_a_gpu if device == "cuda" else imitation
    small = nt.bisect(case, nt.kernels.from_torch(function, device=device))
    assert small.cause == "narrow_intermediate"
    assert small.case.inputs["dy"].size <= 4
    assert small.calls <= 1000
    assert not nt.check(small.case).passed


def test_a_triton_launcher_is_bisected(torch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    pytest.importorskip("triton")
    from support.triton_kernels import sum_of_one_block

    case = nt.Case("sum", {"x": uniform((8, 1000), ml_dtypes.bfloat16)}, axis=-1)
    small = nt.bisect(case, nt.kernels.from_torch(sum_of_one_block))
    assert (small.cause, small.case.inputs["x"].shape) == ("dropped_elements", (1, 257))


def test_triton_attention_shrinks_to_one_head_and_one_key_past_a_tile(torch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    pytest.importorskip("triton")
    from support.triton_kernels import attention_without_tail

    def attention(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    torch.manual_seed(0)
    inputs = {name: torch.randn(2, 8, 1000, 64, device="cuda").half() for name in "qkv"}
    small = nt.bisect(nt.Case(attention, inputs), nt.kernels.from_torch(attention_without_tail))
    assert (small.cause, small.case.inputs["k"].shape[:3]) == ("dropped_elements", (1, 1, 65))
    assert nt.investigate(small.case).cause == "dropped_elements"


def session_of(node, inputs, output, **attributes):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    helper = onnx.helper

    def declare(name, dtype):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None
        )

    nodes = [helper.make_node(node, list(inputs), ["out"], **attributes)]
    declared = [declare(*pair) for pair in inputs.items()]
    graph = helper.make_graph(nodes, "kernel", declared, [declare("out", output)])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString())


def test_onnxruntime_matches_inputs_by_name_or_else_by_order():
    x, y = np.float32([6]), np.float32([3])
    by_order = session_of("Div", {"A": np.float32, "B": np.float32}, np.float32)
    assert nt.kernels.from_onnxruntime(by_order)(x=x, y=y) == 2
    by_name = session_of("Div", {"Y": np.float32, "X": np.float32}, np.float32)
    assert nt.kernels.from_onnxruntime(by_name)(x=x, y=y) == 0.5


def test_onnxruntime_asks_for_the_graphs_other_inputs():
    session = session_of("ReduceSum", {"data": np.float32, "axes": np.int64}, np.float32)
    cases = [nt.Case("sum", {"x": uniform((4, 50))}, axis=1)]
    with pytest.raises(nt.InputError, match="feed="):
        nt.sweep(cases, nt.kernels.from_onnxruntime(session))
    kernel = nt.kernels.from_onnxruntime(session, feed={"axes": np.int64([1])})
    assert nt.sweep(cases, kernel).passed
    with pytest.raises(nt.InputError, match="InferenceSession"):
        nt.kernels.from_onnxruntime("model.onnx")


def test_onnxruntime_takes_and_gives_narrow_types_and_is_bisected():
    bfloat16, e4m3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
    kernel = nt.kernels.from_onnxruntime(session_of("Cast", {"x": bfloat16}, e4m3, to=17))
    x = (uniform((5, 20)) * 900).astype(bfloat16)
    assert nt.sweep([nt.Case("cast", {"x": x}, clamp=True)], kernel).passed
    small = nt.bisect(nt.Case("cast", {"x": x}), kernel)  # ONNX saturates by default
    assert (small.cause, small.case.inputs["x"].size) == ("overflow_policy", 1)
