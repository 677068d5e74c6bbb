"""One function, written in three libraries, passes healthy kernels and fails a planted error."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import scipy.special
from support import tiled_kernels
from support.references import draw, is_judged_rightly, passes, spoilt
from torch.nn import functional

import numtoolkit as nt


class Torch:
    def attention(q, k, v, bias):
        return functional.scaled_dot_product_attention(q, k, v, bias)

    def layer_norm(x, weight):
        return functional.layer_norm(x, weight.shape, weight)

    def rms_norm(x, weight):
        return functional.rms_norm(x, weight.shape, weight, 1e-5)

    def cross_entropy(x, target):
        return functional.cross_entropy(x.float(), target, reduction="none")

    def mlp(x, gate, up, down):
        return (functional.silu(x @ gate) * (x @ up)) @ down

    def cumsum(x):
        return x.cumsum(1)

    def recurrence(x, decay):
        states = x.float().clone()
        for t in range(1, len(x)):
            states[t] += decay[t] * states[t - 1]
        return states


class Jax:
    def attention(q, k, v, bias):
        scores = jnp.einsum("qd,kd->qk", q, k, preferred_element_type="float32")
        return jax.nn.softmax(scores * q.shape[1] ** -0.5 + bias).astype(v.dtype) @ v

    def layer_norm(x, weight):
        x = x.astype("float32")
        return (x - x.mean(1, keepdims=True)) * jax.lax.rsqrt(x.var(1)[:, None] + 1e-5) * weight

    def rms_norm(x, weight):
        return x * jax.lax.rsqrt(jnp.square(x.astype("float32")).mean(1)[:, None] + 1e-5) * weight

    def cross_entropy(x, target):
        logs = jax.nn.log_softmax(x.astype("float32"))
        return -jnp.take_along_axis(logs, target[:, None], 1)[:, 0]

    def mlp(x, gate, up, down):
        return (jax.nn.silu(x @ gate) * (x @ up)) @ down

    def cumsum(x):
        return x.cumsum(1)

    def recurrence(x, decay):
        start = jnp.zeros(x.shape[1])
        return jax.lax.scan(lambda s, row: (row[1] * s + row[0],) * 2, start, (x, decay))[1]


class NumPy:
    def attention(q, k, v, bias):
        q, k, v, bias = (np.asarray(x, float) for x in (q, k, v, bias))
        scores = q @ k.T / np.sqrt(q.shape[1]) + bias
        weights = np.exp(scores - scores.max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True) @ v

    def layer_norm(x, weight):
        x = x.astype(float)
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * weight

    def rms_norm(x, weight):
        return x / np.sqrt((x.astype(float) ** 2).mean(1, keepdims=True) + 1e-5) * weight

    def cross_entropy(x, target):
        x = x.astype(float)
        return scipy.special.logsumexp(x, 1) - x[np.arange(len(x)), target]

    def mlp(x, gate, up, down):
        x = x.astype(float)
        return (x @ gate * scipy.special.expit(x @ gate) * (x @ up)) @ down

    def cumsum(x):
        return np.cumsum(x, 1, float)

    def recurrence(x, decay):
        states = np.array(x, float)
        for t in range(1, len(x)):
            states[t] += decay[t] * states[t - 1]
        return states


LIBRARIES = {"torch": Torch, "jax": Jax, "numpy": NumPy}
TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
DATA = {
    "normal": lambda x: x,
    "constant rows": lambda x: np.broadcast_to(x[:, :1], x.shape),
    "equal rows": lambda x: np.broadcast_to(x[:1], x.shape),
    "sorted": lambda x: np.sort(x, 1),
    "positive": abs,
    "offset": lambda x: x + 30,
    "outliers": lambda x: x * np.where(abs(x) > 2.5, 12, 1),
}
KERNELS = [
    *("attention", "attention_backward", "layer_norm", "layer_norm_backward", "rms_norm", "mlp"),
    *("cross_entropy", "cross_entropy_backward", "cumsum", "recurrence"),
]


def inputs_for(kernel, data, dtype, seed=0, length=160):
    def hard(*shape, offset):
        return DATA[data](draw(*shape, seed=seed + offset))

    x, weight = hard(24, 4 * length, offset=0), draw(4 * length, seed=seed + 1)
    match kernel.removesuffix("_backward"):
        case "attention":
            inputs = {name: hard(length, 48, offset=n) for n, name in enumerate("qkv")}
            inputs["bias"] = np.where(np.tri(length), 0, -np.inf)
            shape = length, 48
        case "layer_norm" | "rms_norm":
            inputs, shape = {"x": x, "weight": weight}, x.shape
        case "cross_entropy":
            inputs, shape = {"x": x, "target": np.arange(24) * 7}, (24,)
        case "mlp":
            inputs = {"x": x, "down": hard(96, 40, offset=4) / 8}
            for name in ("gate", "up"):
                matrix = hard(4 * length, 96, offset=len(name))
                inputs[name] = matrix * (4 / abs(x @ matrix).max())
        case "cumsum":
            inputs = {"x": x / 4}
        case "recurrence":
            inputs = {"x": x, "decay": scipy.special.expit(hard(*x.shape, offset=1) + 2)}
    if kernel.endswith("_backward"):
        inputs["grad_output"] = draw(*shape, seed=seed + 5)
    return {name: x if name == "target" else x.astype(TYPES[dtype]) for name, x in inputs.items()}


def reference(kernel, library):
    forward = nt.function(getattr(LIBRARIES[library], kernel.removesuffix("_backward")), library)
    return nt.backward(forward) if kernel.endswith("_backward") else forward


def run(kernel, inputs):
    with np.errstate(all="ignore"):
        return getattr(tiled_kernels, kernel)(**inputs)


def check(kernel, library, inputs, actual):
    return nt.check(nt.Case(reference(kernel, library), inputs, actual))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("dtype", TYPES)
def test_every_library_passes_the_kernel_and_fails_an_error(kernel, dtype):
    inputs = inputs_for(kernel, "normal", dtype, length=50)
    actual = run(kernel, inputs)
    # bfloat16 has steps of nearly 1%.
    wrong = spoilt(actual, 1.05 if dtype == "bfloat16" else 1.01)
    for library in LIBRARIES:
        assert passes(reference(kernel, library), inputs, actual), library
        assert check(kernel, library, inputs, wrong).outside == 1, library


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("data", list(DATA)[1:])
def test_hard_data_raise_no_false_alarm(kernel, data):
    turn = list(DATA).index(data)
    for place, dtype in enumerate(TYPES):
        inputs = inputs_for(kernel, data, dtype, seed=turn, length=100)
        library = list(LIBRARIES)[(turn + place) % 3]
        assert passes(reference(kernel, library), inputs, run(kernel, inputs)), (dtype, library)


@pytest.mark.parametrize("kernel", ["cross_entropy", "cross_entropy_backward"])
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_kernel_may_go_by_the_logsumexp_of_large_logits(kernel, library):
    inputs = inputs_for(kernel, "normal", "float32")
    inputs["x"] += 5000
    assert passes(reference(kernel, library), inputs, actual := run(kernel, inputs))
    assert check(kernel, library, inputs, spoilt(actual)).outside


@pytest.mark.parametrize("kernel", ["attention", "attention_backward"])
@pytest.mark.parametrize("mask", ["infinity", "lowest"])
@pytest.mark.parametrize("dtype", TYPES)
def test_rows_that_are_masked_throughout(kernel, mask, dtype):
    inputs = inputs_for(kernel, "normal", dtype, length=50)
    floor = -np.inf if mask == "infinity" else ml_dtypes.finfo(TYPES[dtype]).min
    inputs["bias"] = np.where(np.tri(50, k=-3), 0, floor).astype(TYPES[dtype])
    actual = run(kernel, inputs)
    for library in LIBRARIES:
        assert passes(reference(kernel, library), inputs, actual), library
        assert check(kernel, library, inputs, spoilt(actual, 1.05)).outside, library


def by_its_steps(scores):
    weights = (scores - scores.amax(1, keepdim=True)).exp()
    return weights / weights.sum(1, keepdim=True)


@pytest.mark.parametrize("softmax", [by_its_steps, lambda s: (s - s.logsumexp(1, True)).exp()])
def test_a_flash_gradient_passes_however_the_softmax_is_written(softmax):
    def attention(q, k, v, bias):
        return softmax(q.float() @ k.float().T * q.shape[1] ** -0.5 + bias) @ v.float()

    inputs = inputs_for("attention_backward", "sorted", "bfloat16")
    gradient = nt.backward(nt.function(attention, "torch"))
    assert passes(gradient, inputs, run("attention_backward", inputs))


@pytest.mark.parametrize("factor", [1e-4, 1e4])
def test_steps_on_a_scalar_scale_its_error(factor):
    def loss(x):
        return x.sum() * factor

    x = abs(draw(300))
    assert is_judged_rightly(loss, {"x": x}, x.cumsum()[-1] * np.float32(factor))


@pytest.mark.filterwarnings("ignore")
def test_a_real_models_activations_raise_no_false_alarm():
    transformers, name = (
        pytest.importorskip("transformers"),
        "sentence-transformers/all-MiniLM-L6-v2",
    )
    try:
        model = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
        tokenise = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    words = tokenise("The tide went out, and the boats lay on the mud. " * 6, return_tensors="pt")
    states = model(**words, output_hidden_states=True).hidden_states
    for depth, dtype in zip((0, 3, 5), TYPES.values(), strict=True):
        x, layer = states[depth][0], model.encoder.layer[depth].attention
        parts = zip("qkv", (layer.self.query, layer.self.key, layer.self.value), strict=True)
        heads = {name: part(x)[:, :32] for name, part in parts} | {
            "bias": x.new_zeros(len(x), len(x))
        }
        norm = {"x": x, "weight": layer.output.LayerNorm.weight}
        cases = {
            "attention": heads,
            "attention_backward": heads | {"grad_output": x[:, :32]},
            "layer_norm": norm,
            "layer_norm_backward": norm | {"grad_output": x.flip(0)},
        }
        for kernel, tensors in cases.items():
            inputs = {name: tensor.numpy().astype(dtype) for name, tensor in tensors.items()}
            assert passes(reference(kernel, "torch"), inputs, run(kernel, inputs)), (kernel, depth)
