"""JAX's own result is right for each function, and is wrong once its largest element is 1% off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.references import draw, is_judged_rightly, passes, steps_of

import numtoolkit as nt
from numtoolkit._graph.structure import softmaxes

ROWS = np.array([2, 0, 2, 5])
FILTERS = draw(4, 1, 3, 2, seed=3)


def compiled(function):
    """Quickly, as each runs once."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


@jax.custom_vjp
def clipped_gradient(x):
    return 2 * x


clipped_gradient.defvjp(lambda x: (2 * x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))


def recurrence(x):
    def step(state, row):
        state = jnp.tanh(0.5 * state + row)
        return state, state * 2

    last, states = lax.scan(step, x[0], x, reverse=True)
    return states + last


def in_blocks(x):
    def step(i, out):
        block = lax.dynamic_slice(x, (2 * i, 1), (2, 4))
        return lax.dynamic_update_slice(out, jnp.exp(block), (4 - 2 * i, i))

    return lax.fori_loop(0, 3, step, x)


def at_the_largest(x):
    row = jnp.argmax(x[:, 0])
    return lax.dynamic_update_slice(x, 2 * lax.dynamic_slice(x, (row, row), (2, 3)), (row + 1, row))


def convolution(x):
    settings = {"lhs_dilation": (1, 2), "rhs_dilation": (1, 2), "feature_group_count": 2}
    image, filters = x.reshape(1, 2, 4, 6), FILTERS * x[:4, :6].reshape(FILTERS.shape)
    return lax.conv_general_dilated(image, filters, (2, 1), ((1, 2), (0, 1)), **settings)


def pool(x, start, combine):
    return lax.reduce_window(
        x.reshape(1, 6, 4, 2), start, combine, (1, 3, 2, 1), (1, 2, 1, 1), "SAME"
    )


def routed(x):
    weights, experts = lax.top_k(jax.nn.softmax(x), 3)
    return weights * jnp.take_along_axis(x, experts, -1)


DIFFERENTIABLE = {
    "softmax": lambda x: jax.nn.softmax(x, 0) + jax.nn.softmax(x, where=np.arange(8) < 5),
    "log_softmax": lambda x: jax.nn.log_softmax(x) + jax.nn.logsumexp(x, 0),
    "activations": lambda x: jax.nn.gelu(x) + jax.nn.gelu(x, False) * jax.nn.silu(x),
    "more activations": lambda x: jax.nn.relu(x) + jax.nn.softplus(x) * jax.nn.elu(x),
    "norm": lambda x: jax.nn.standardize(x) + x * lax.rsqrt(x.var(0) + 1e-5),
    "products": lambda x: jnp.einsum(
        "bij,bjk,k->kbi", x.reshape(2, 6, 4), x.reshape(2, 4, 6), x[:, 0]
    ),
    "attention": lambda x: jax.nn.dot_product_attention(
        x.reshape(3, 4, 4), x[:3].reshape(3, 2, 4), x[3:].reshape(3, 2, 4), is_causal=True
    ),
    "shapes": lambda x: jnp.tile(jnp.stack(jnp.split(x[::-1, 1::2].T, 2), 1), (2, 1, 1)),
    "padding": lambda x: lax.pad(jnp.roll(jnp.triu(x), 3, 1), 0.5, ((1, -1, 1), (-2, 2, 0))),
    "scans": lambda x: x.cumsum(1) + lax.cumprod(x, 0, reverse=True) + lax.cummax(x, 1),
    "gathers": lambda x: x[ROWS][:, ROWS] + x[ROWS, ROWS - 3] + x[1:5, ROWS + 2],
    "out of range": lambda x: x.at[ROWS + 2].get(mode="fill", fill_value=3) + x[ROWS + 9],
    "scatters": lambda x: x.at[ROWS + 1].add(x[:4]).at[ROWS[1:], 2:5].set(x[:3, :3] ** 2),
    "segments": lambda x: (
        jax.ops.segment_max(x, np.arange(6) % 3, 3) * x[:3].at[0, 1].mul(2.0, unique_indices=True)
    ),
    "batched indices": lambda x: jax.vmap(lambda r, i: r.at[i].add(r[i + 1]))(x, np.arange(6)),
    "sorts": lambda x: jnp.sort(x, 0) + x[jnp.argsort(-x[:, 0])],
    "top_k": routed,
    "convolution": convolution,
    "max pool": lambda x: pool(x, -np.inf, lax.max),
    "average pool": lambda x: pool(x, 0.0, lax.add) / 6,
    "scan": recurrence,
    "fori_loop": in_blocks,
    "dynamic slices": at_the_largest,
    "cond": lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x) + lax.switch(1, [jnp.exp, abs], x),
    "jit and remat": jax.jit(jax.checkpoint(lambda x: jnp.sin(x) @ x.T)),
    "custom_vjp": lambda x: clipped_gradient(x) * lax.stop_gradient(x),
    "no rule": lambda x: jax.scipy.special.gammaln(x * x + 1),
}
OTHERS = {
    "while": lambda x: jax.vmap(lambda r: lax.while_loop(lambda s: s @ s < 99, lambda s: 2 * s, r))(
        x
    ),
    "integers": lambda x: x * ((x * 90).astype(jnp.int8) * 3 // 7 % 5 - (~(x > 0)).sum()),
    "bits": lambda x: x * lax.shift_right_logical((x * 40).astype(jnp.int8) << 1, jnp.int8(4)),
    "bitcast": lambda x: x * (lax.bitcast_convert_type(x, jnp.int32) >> 23 & 255),
    "rounding": lambda x: (
        lax.round(x * 3) + jnp.round(x) + x.astype(jnp.float8_e4m3fn).astype(x.dtype)
    ),
    "lexsort": lambda x: x[0][jnp.lexsort((x[1], x[2] > 0))],
    "vmap": jax.vmap(lambda x: x.cumsum(), in_axes=1),
    "grad": jax.grad(lambda x: jnp.tanh(x @ x.T).sum()),
    "one_hot": lambda x: jax.nn.one_hot(x.argmin(1), 8) * x,
    "resize": lambda x: jax.image.resize(x, (9, 5), "bilinear"),
    "ragged_dot": lambda x: lax.ragged_dot(x, x.reshape(2, 8, 3), np.array([2, 4], np.int32)),
}


@pytest.fixture(autouse=True)
def on_the_cpu():
    """On a GPU, JAX multiplies in TF32 and drops casts, which these tests would rightly find."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, *OTHERS])
def test_forward(name):
    function, x = (DIFFERENTIABLE | OTHERS)[name], jnp.asarray(draw(6, 8))
    assert is_judged_rightly(function, {"x": x}, compiled(function)(x))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_backward(name):
    function, x = DIFFERENTIABLE[name], jnp.asarray(draw(6, 8))
    seed = draw(*jax.eval_shape(function, x).shape, seed=1)
    (gradient,) = compiled(lambda x: jax.vjp(function, x)[1](seed))(x)
    assert is_judged_rightly(nt.backward(function), {"x": x, "grad_output": seed}, {"x": gradient})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("step", "function"),
    [
        ("gelu_tanh", jax.nn.gelu),
        ("gelu", lambda x: jax.nn.gelu(x, approximate=False)),
        ("silu", jax.nn.silu),
        ("sigmoid", jax.nn.sigmoid),
        ("relu", jax.nn.relu),
    ],
)
def test_an_activation_is_one_step_that_allows_for_jaxs_own(step, function, dtype):
    x = jnp.linspace(-8, 8, 2001).astype(dtype)
    assert steps_of(function, {"x": x}) == [step]
    assert passes(function, {"x": x}, function(x))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_softmax_and_its_gradient_are_whole(dtype):
    x = jnp.asarray(draw(6, 8), dtype)
    assert len(list(softmaxes(nt.Case(jax.nn.softmax, {"x": x})._program.nodes))) == 1
    steps = steps_of(nt.backward(jax.nn.softmax), {"x": x, "grad_output": x})
    assert sorted(steps) == ["div", "exp", "max", "mul", "mul", "sub", "sub", "sum", "sum"]


def test_a_number_may_be_rounded_to_the_arrays_type_or_not():
    def scaled(x):
        return (x * 0.1).astype(jnp.float32).sum()

    x = jnp.asarray(1 + abs(draw(4096)), jnp.bfloat16)
    assert passes(scaled, {"x": x}, scaled(x))
    assert passes(scaled, {"x": x}, np.float32(np.asarray(x, float).sum() * 0.1))
    assert not passes(scaled, {"x": x}, np.float32(np.asarray(x, float).sum() * 0.102))


def test_float64_is_traced_as_float64_and_the_setting_is_left_alone():
    x, function = draw(50).astype(float), nt.function(lambda x: jnp.exp(x * 0.1), "jax")
    assert passes(function, {"x": x}, np.exp(x * 0.1))
    assert not passes(function, {"x": x}, np.exp(x * 0.1) * (1 + 1e-11))
    assert not jax.config.jax_enable_x64


def test_lengths_may_be_read_in_python():
    def by_sequence(x, ends):
        return jnp.stack([x[int(ends[i]) : ends[i + 1]].sum(0) for i in range(2)])

    inputs = {"x": jnp.asarray(draw(6, 8)), "ends": jnp.array([0, 2, 6])}
    assert is_judged_rightly(by_sequence, inputs, by_sequence(**inputs))


def test_steps_know_their_lines_even_in_what_jax_has_cached():
    def twice(x):
        y = jax.nn.log_softmax(x)
        return jax.nn.log_softmax(y * 2)

    x, first = jnp.asarray(draw(6, 8)), twice.__code__.co_firstlineno
    nodes = nt.Case(twice, {"x": x})._program.nodes
    assert [s.origin.line - first for s in nodes if s.is_map("log")] == [1, 2]
    assert [s.origin.text for s in nodes if s.is_map("mul")] == ["y * 2"]
    nodes = nt.Case(nt.backward(twice), {"x": x, "grad_output": x})._program.nodes
    assert {s.origin.line - first for s in nodes if s.args and s.origin.is_gradient} == {1, 2}


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda x: x * jax.random.normal(jax.random.key(0), x.shape), "is random.*jax.random"),
        (lambda x: jnp.fft.fft(x).real, "cannot be judged.*jnp.fft.fft"),
        (lambda x: x if x.sum() > 0 else -x, "needs the values.*lax.cond"),
        (lambda x: jax.pure_callback(np.sin, x, x), "pure_callback"),
        (lambda x: lax.scan(lambda c, _: (c * c, None), x, length=10**7)[0], "500,000 steps"),
        (lambda x: x @ x, "raised TypeError.*x @ x"),
    ],
)
def test_what_cannot_be_judged_is_refused_with_its_line(function, said):
    with pytest.raises(nt.InputError, match=said) as raised:
        nt.Case(function, {"x": jnp.asarray(draw(6, 8))})
    assert f"test_jax.py, line {function.__code__.co_firstlineno}" in str(raised.value)
