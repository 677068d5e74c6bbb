"""JAX functions, equation by equation."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numtoolkit as nt

RANDOM = np.random.default_rng(0)
X, WEIGHTS = RANDOM.standard_normal((4, 16)), RANDOM.normal(0, 0.3, (2, 16, 16))


@jax.jit
def network(params, x):
    def layer(x, weight):
        with jax.named_scope("norm"):
            squares = x * x
            normed = x * jax.lax.rsqrt(squares.mean(-1, keepdims=True) + 1e-3)
        return x + jax.nn.silu(normed @ weight), x.max()

    return jax.lax.scan(layer, x, params["weights"])


def inputs(dtype, x=X):
    return {"params": {"weights": WEIGHTS.astype(dtype)}, "x": x.astype(dtype)}


@pytest.fixture(autouse=True)
def on_the_cpu():
    """On a GPU, JAX multiplies in TF32 and drops casts, which these tests would rightly find."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_a_healthy_function_has_no_culprit(dtype):
    located = nt.locate(network, inputs(dtype))
    assert (located.culprits, located.unjudged) == ((), {})
    assert 0 < located.error < 4 * float(jnp.finfo(dtype).eps)
    assert sum(located.shares.values()) == pytest.approx(1, abs=0.05)


def test_an_overflow_is_named_by_its_scope_and_line():
    located = nt.locate(network, inputs(jnp.float16, 200 * X), seconds=1)
    culprit, line = located.culprits[0], network.__wrapped__.__code__.co_firstlineno + 4
    assert culprit.name == f"scan[0]/norm/mul (test_jax.py:{line})"
    assert culprit.finding.cause == "intermediate_overflow"


def test_what_cannot_be_judged_is_listed():
    def noisy(x):
        return x + jax.random.normal(jax.random.key(0), x.shape)

    located = nt.locate(noisy, (X.astype(np.float32),))
    assert not located.culprits
    assert any(re.match("random_bits", name) for name in located.unjudged)
