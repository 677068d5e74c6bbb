"""Behind a choice in doubt, each valid way of making it passes, and nothing else does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import numtoolkit as nt


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def outcome(function, inputs, actual):
    check = nt.check(nt.Case(function, inputs, actual))
    return "passed" if check.passed else "inconclusive" if check.inconclusive else "failed"


def tied(*shape):
    return (torch.randn(*shape) * 3).round() / 2


def mixed(x, experts):
    weights, chosen = x.topk(2)
    return (weights.softmax(-1)[..., None] * experts[chosen]).sum(1)


def mixed_in_jax(x, experts):
    weights, chosen = jax.lax.top_k(x, 2)
    return jnp.einsum("tk,tkd->td", jax.nn.softmax(weights), experts[chosen])


def mixed_in_numpy(x, experts):
    chosen = np.argsort(-x)[:, :2]
    weights = np.exp(np.take_along_axis(x, chosen, 1))
    return (weights[..., None] * experts[chosen]).sum(1) / weights.sum(1, keepdims=True)


def scattered(x, experts):
    weights, chosen = x.topk(2)
    return torch.full_like(x, -torch.inf).scatter(1, chosen, weights).softmax(-1) @ experts


def scattered_in_jax(x, experts):
    weights, chosen = jax.lax.top_k(x, 2)
    rows = jnp.arange(len(x))[:, None]
    return jnp.zeros_like(x).at[rows, chosen].set(jax.nn.softmax(weights)) @ experts


ROUTERS = {
    "torch": nt.function(mixed, "torch"),
    "jax": nt.function(mixed_in_jax, "jax"),
    "numpy": nt.function(mixed_in_numpy, "numpy"),
    "scatter": nt.function(scattered, "torch"),
    "scatter in jax": nt.function(scattered_in_jax, "jax"),
}


@pytest.mark.parametrize("router", ROUTERS)
def test_a_router_is_held_to_some_way_of_breaking_its_ties(router):
    x, experts, shuffle = tied(24, 12), torch.randn(12, 16), torch.randperm(12)
    x[0, :3] = 9
    inputs, right = {"x": x, "experts": experts}, mixed(x[:, shuffle], experts[shuffle])
    assert outcome(ROUTERS[router], inputs, right) == "passed"
    # All three tied experts at once lie between the valid results, and are none of them.
    for garbage in (1e4, torch.nan, 0.0, right[0] * 1.01, experts[:3].mean(0), experts[0]):
        wrong = right.clone()
        wrong[0] = garbage
        found = outcome(ROUTERS[router], inputs, wrong)
        assert found == "failed" or (router, found) == ("scatter in jax", "inconclusive")


def test_ties_are_followed_in_float64():
    x, experts = tied(24, 12).double(), torch.randn(12, 16).double()
    assert (
        outcome(mixed, {"x": x, "experts": experts}, mixed(x.flip(1), experts.flip(0))) == "passed"
    )


@settings(derandomize=True, database=None, deadline=None, max_examples=15)
@given(st.integers(1, 4), st.integers(4, 8), st.integers(0, 1000))
def test_any_tie_break_passes_and_a_worse_expert_does_not(k, count, seed):
    def summed(x, experts):
        return experts[x.topk(k).indices].sum(1)

    rng = np.random.default_rng(seed)
    x, experts = rng.integers(0, 3, (6, count + 1)), rng.standard_normal((count + 1, 32), "f")
    x[:, -1] = -1
    chosen = np.argsort(rng.random(x.shape) / 2 - x)[:, :k]
    function, inputs = nt.function(summed, "torch"), {"x": np.float32(x), "experts": experts}
    assert outcome(function, inputs, experts[chosen].sum(1)) == "passed"
    chosen[0, -1] = count
    assert outcome(function, inputs, experts[chosen].sum(1)) != "passed"


def test_too_many_ties_to_try_are_inconclusive_until_the_indices_are_given():
    def with_indices(x, experts):
        weights, chosen = x.topk(2)
        return (weights.softmax(-1)[..., None] * experts[chosen]).sum(1), chosen

    inputs = {"x": torch.zeros(200, 64), "experts": torch.randn(64, 16)}
    inputs["x"][0] = torch.randn(64)
    right, chosen = with_indices(**inputs)
    nt.assert_accurate(right, mixed, inputs)
    right[1:] = 0
    with pytest.raises(AssertionError, match=r"(?s)3,184 elements could not be judged.*indices"):
        nt.assert_accurate(right, mixed, inputs)
    assert outcome(with_indices, inputs, (right, chosen)) == "failed"


def test_a_near_tie_may_go_either_way_at_an_argmax():
    def routed(h, gate, experts):
        return experts[(h @ gate).argmax(-1)]

    h, gate, experts = (torch.randn(*s).bfloat16() for s in ((2048, 32), (32, 64), (64, 8)))
    inputs = {"h": h, "gate": gate, "experts": experts}
    narrow, wide = routed(**inputs), routed(h.float(), gate.float(), experts)
    differs = (narrow != wide).any(1)
    assert differs.any()
    assert outcome(routed, inputs, narrow) == outcome(routed, inputs, wide) == "passed"
    narrow[differs] = (narrow[differs] + wide[differs]) / 2
    assert outcome(routed, inputs, narrow) == "failed"


def test_gradients_follow_one_tie_break():
    x, experts, grad = tied(24, 12), torch.randn(12, 16), torch.randn(24, 16)
    x[0, :3], shuffle = 9, torch.randperm(12)
    inputs = {"x": x, "experts": experts, "grad_output": grad}
    leaves = [tensor.clone().requires_grad_() for tensor in (x, experts)]
    mixed(leaves[0][:, shuffle], leaves[1][shuffle]).backward(grad)
    right = {"x": leaves[0].grad, "experts": leaves[1].grad}
    for names in (["x"], ["experts"], ["x", "experts"]):
        actual = {name: right[name].clone() for name in names}
        assert outcome(nt.backward(mixed), inputs, actual) == "passed"
        actual[names[-1]][0] += 0.01
        assert outcome(nt.backward(mixed), inputs, actual) != "passed"


def nucleus(x, p=0.8):
    values, places = x.sort(descending=True)
    shares = values.softmax(-1)
    values = values.masked_fill(shares.cumsum(-1) - shares > p, -torch.inf)
    return values.scatter(-1, places, values)


@pytest.mark.parametrize("last", [lambda x: x, lambda x: x.softmax(-1)])
def test_top_p_may_keep_any_of_equal_values(last):
    x, shuffle = tied(4, 500), torch.randperm(500)
    right, too_many = (last(nucleus(x[:, shuffle], p))[:, shuffle.argsort()] for p in (0.8, 0.82))
    assert not torch.equal(right, last(nucleus(x)))
    assert outcome(lambda x: last(nucleus(x)), {"x": x}, right) == "passed"
    assert outcome(lambda x: last(nucleus(x)), {"x": x}, too_many) != "passed"


@pytest.mark.parametrize("fill", [-torch.inf, -1e9])
def test_a_threshold_may_go_either_way_only_when_close(fill):
    def min_p(x, p=0.25):
        shares = x.softmax(-1)
        return x.masked_fill(shares < p * shares.amax(-1, keepdim=True), fill).softmax(-1)

    x = torch.tensor([[8.0, 2, 1, 4], [8, 1, 3, 5]]).log()
    either = [min_p(x, p) for p in (0.24, 0.26)]
    for actual in either:
        nt.assert_accurate(actual, min_p, {"x": x})
    for actual in (sum(either) / 2, either[0] * torch.tensor([[2.0], [1]]), min_p(x, 0.1)):
        with pytest.raises(AssertionError):
            nt.assert_accurate(actual, min_p, {"x": x}, seconds=0.1)


@pytest.mark.parametrize("fill", [-torch.inf, 0.0])
def test_a_cut_at_the_kth_value_keeps_that_value(fill):
    def kept(x, k=5):
        x = x / 0.7
        return x.masked_fill(x < x.topk(k).values[:, -1:], fill)

    x = torch.randn(8, 32)
    assert [outcome(kept, {"x": x}, kept(x, k)) for k in (4, 5)] == ["failed", "passed"]


@pytest.mark.parametrize(
    "gated", [lambda s, y: y * (s / 0.1 > 3), lambda s, y: torch.where(s / 0.1 > 3, y, 0)]
)
def test_a_gate_in_doubt_is_open_or_shut_for_its_whole_row(gated):
    inputs = {"s": torch.tensor([[0.3], [0.5]]), "y": torch.randn(2, 4)}
    for factor, verdict in ((0, "passed"), (1, "passed"), (0.5, "failed"), (-0.1, "failed")):
        assert outcome(gated, inputs, inputs["y"] * torch.tensor([[factor], [1]])) == verdict


def test_a_lookup_may_take_either_side_of_a_boundary():
    def looked_up(x, entries):
        return entries[(x / 0.1).floor().long()]

    inputs = {"x": torch.tensor([0.3, 0.45, 0.7]), "entries": torch.randn(10, 4)}
    for places, verdict in (([2, 4, 7], "passed"), ([3, 4, 6], "passed"), ([4, 4, 7], "failed")):
        assert outcome(looked_up, inputs, inputs["entries"][places]) == verdict


def test_locate_blames_a_router_that_drops_tied_tokens():
    class Router(nn.Module):
        def forward(self, x, experts):
            return mixed(x, experts)

    class Dropping(nn.Module):
        def forward(self, x, experts):
            top = x.topk(3).values
            return mixed(x, experts) * (top[:, 1:2] != top[:, 2:])

    args, options = (tied(24, 12), torch.randn(12, 16)), {"progress": False, "seconds": 0.1}
    assert nt.locate(Dropping(), args, reference=Router(), **options).culprits
    healthy = nt.locate(Router(), args, **options)
    assert (healthy.culprits, healthy.unjudged) == ((), {})


def test_an_allowed_cause_does_not_excuse_what_was_not_judged():
    def scaled(x, experts, h, narrow=lambda y: y):
        return narrow(h.exp()) * experts[x.topk(4).indices].sum(1)

    inputs = {"x": torch.randn(64, 64), "experts": torch.randn(64, 16), "h": torch.randn(64, 16)}
    inputs["x"][0] = 0
    actual = scaled(**inputs, narrow=lambda y: y.bfloat16().float())
    actual[0] = 1e4
    case = nt.Case(scaled, inputs, actual, allow=["narrow_intermediate"])
    found = nt.investigate(case)
    assert (found.verdict, found.allowed) == ("inconclusive", ("narrow_intermediate",))


@pytest.mark.parametrize("descending", [False, True])
def test_sorted_values_do_not_depend_on_ties(descending):
    def ordered(x):
        return x.sort(descending=descending).values

    x = tied(2, 200)
    actual = ordered(x)
    assert outcome(ordered, {"x": x}, actual) == "passed"
    actual[0, 100] += 0.25
    assert outcome(ordered, {"x": x}, actual) == "failed"
