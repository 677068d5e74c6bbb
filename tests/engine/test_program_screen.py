"""The screen of a function says yes only where its check does, in NumPy and through XLA."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support import tiled_kernels

import numtoolkit as nt
from numtoolkit._api import judging
from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._engine.problem import ACTUAL
from numtoolkit._engine.tensors import load_jax, own_jax_settings
from numtoolkit._interpreters.variance import Level, LowerVariance, Variance
from numtoolkit._measure import screen
from numtoolkit._measure.screen import surely_passes

BF16, F32 = ml_dtypes.bfloat16, np.float32
PATHS = ["numpy", "torch", "xla"]


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention(q, k, v):
    k, v = (np.repeat(x.astype(F32), len(q) // len(k), 0) for x in (k, v))
    scores = q.astype(F32) @ k.swapaxes(1, 2) * q.shape[2] ** -0.5
    places = np.arange(q.shape[1])
    return softmax(np.where(places > places[:, None], -np.inf, scores)) @ v


def mlp(x, up, down):
    hidden = x @ up
    return (np.maximum(hidden, 0) * np.tanh(hidden)) @ down


def centred(x, weight):
    shifted = x * weight
    return (shifted - shifted.mean(1, keepdims=True))[::-1].cumsum(1) / abs(shifted).max()


def draw(seed=0, dtype=BF16, **shapes):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


HEADS = {"q": (8, 24, 8), "k": (4, 24, 8), "v": (4, 24, 8)}
FUNCTIONS = {
    "attention": (attention, HEADS),
    "gradients": (nt.backward(attention), HEADS | {"grad_output": HEADS["q"]}),
    "mlp": (mlp, {"x": (150, 8), "up": (8, 16), "down": (16, 6)}),
    "uncut": (centred, {"x": (30, 40), "weight": (40,)}),
}


@pytest.fixture
def on_path(on_path):
    """With small tiles."""
    return lambda path: on_path(path, 1 << (11 if path == "xla" else 9))


@pytest.fixture
def swept(monkeypatch):
    """How many tiles each interpreter has been given."""
    counts, made = {Variance: 0, LowerVariance: 0}, screen.Tile

    def counted(evaluator, *boxes):
        if type(evaluator.interpreter) in counts:
            counts[type(evaluator.interpreter)] += 1
        return made(evaluator, *boxes)

    monkeypatch.setattr(screen, "Tile", counted)
    return counts


def is_screened(function, inputs, actual):
    return surely_passes(list(nt.Case(function, inputs, actual)._problems.values()))


def problems_of(function, inputs):
    """Their outputs are float32, so that their own rounding hides nothing."""
    case = nt.Case(function, inputs)
    shapes = {name: root.shape for name, root in case._program.outputs.items()}
    return {name: case._problem_of(name, actual=np.zeros(s, F32)) for name, s in shapes.items()}


def spread_of(problem, level, lower=False):
    budget = problem.but(level=level).budget(lower=lower)
    return Evaluator(problem.inputs, budget)(problem.root)


@pytest.mark.parametrize(
    ("name", "path"),
    [*itertools.product(FUNCTIONS, ("numpy", "torch")), ("gradients", "xla"), ("mlp", "xla")],
)
def test_an_error_just_outside_the_budget_is_never_passed(name, path, on_path):
    function, shapes = FUNCTIONS[name]
    problems, random = problems_of(function, inputs := draw(**shapes)), np.random.default_rng(0)
    truths = {name: spread_of(problem, problem.levels[-1]) for name, problem in problems.items()}
    for _ in range(5):
        output, sign = random.choice(list(truths)), random.choice([-1, 1])
        value, variance, _ = truths[output]
        index = tuple(random.choice(np.argwhere(abs(value) > 0.01)))
        for share, is_inside in ((0.97, True), (1.003, False)):
            actual = {name: truth.value.astype(F32) for name, truth in truths.items()}
            actual[output][index] += sign * share * 6 * variance[index] ** 0.5
            with on_path(path):
                changed = [
                    p.but(inputs=p.inputs | {ACTUAL: actual[n]}) for n, p in problems.items()
                ]
                assert surely_passes(changed) == is_inside
        with on_path("numpy"):
            assert not nt.check(nt.Case(function, inputs, actual.get("", actual)))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_the_lower_bound_is_under_the_budget_at_every_level(name, dtype):
    function, shapes = FUNCTIONS[name]
    for seed, (scale, offset) in enumerate([(1, 0), (6, 0), (1, 5), (1e-3, 0)]):
        drawn = draw(seed, F32, **shapes).items()
        inputs = {n: (x * scale + offset).astype(dtype) for n, x in drawn}
        for problem in problems_of(function, inputs).values():
            least, budget = (
                [spread_of(problem, n, lower) for n in Level] for lower in (True, False)
            )
            for low, high in zip(least, budget, strict=True):
                np.testing.assert_array_equal(low.value, high.value)
                if low.variance is not None:
                    assert (low.variance <= (1 + 1e-9) * high.variance).all()
                    assert (low.variance <= (1 + 1e-9) * budget[-1].variance).all()


@pytest.mark.parametrize("exponent", [0, -66, -130, 40, 200])
def test_a_lower_bounds_product_on_tensor_cores_is_never_too_large(exponent):
    # Each factor is just past a midpoint of bfloat16, and so rounds up as far as any can.
    a, b = (
        np.full((3, 50), 1.0041 * 2.0**exponent),
        np.full((50, 2), 1.0041 * 2.0 ** -abs(exponent)),
    )
    least = LowerVariance(None, None, xp=load_jax().numpy)
    with own_jax_settings():
        share = np.asarray(least._summed_squares(a[..., None], b[None], (1,))[:, 0]) / (a @ b)
    assert (share <= 1).all()
    assert (share > 0.98).all() == (exponent in (0, 40))


@pytest.mark.parametrize("path", PATHS)
def test_a_healthy_flash_kernel_needs_little_more_than_the_lower_bound(
    path, on_path, swept, monkeypatch
):
    monkeypatch.setattr(judging, "investigate_case", pytest.fail)
    inputs = draw(**dict.fromkeys(["q", "k", "v", "grad_output"], (16, 40, 16)))
    heads = [[x[head] for x in inputs.values()] for head in range(16)]
    mask = np.where(np.tri(40), 0, -np.inf)
    out = np.stack([tiled_kernels.attention(*head[:3], mask) for head in heads])
    each = [tiled_kernels.attention_backward(*head[:3], mask, head[3]) for head in heads]
    gradients = {name: np.stack([one[name] for one in each]) for name in "qkv"}
    with on_path(path):
        nt.assert_accurate(out, attention, {name: inputs[name] for name in "qkv"})
        nt.assert_accurate(gradients, nt.backward(attention), inputs)
    assert 4 * swept[Variance] < swept[LowerVariance]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("stray", [np.nan, np.inf, 0])
def test_the_last_element_of_a_ragged_tile_is_seen(stray, path, on_path):
    inputs = draw(x=(37, 51), dtype=F32)
    actual = np.exp(inputs["x"]) * inputs["x"]
    with on_path(path):
        assert is_screened(lambda x: np.exp(x) * x, inputs, actual)
        actual[-1, -1] = stray
        assert not is_screened(lambda x: np.exp(x) * x, inputs, actual)


@pytest.mark.parametrize("shape", [(), (40, 40), (80, 80)])
def test_an_output_behind_a_sum_over_all_of_it_is_screened(shape, on_path):
    def normalised(x):
        return x / abs(x).max()

    inputs = draw(x=shape, dtype=F32)
    with on_path("numpy"):
        assert is_screened(normalised, inputs, normalised(**inputs))
        assert not is_screened(normalised, inputs, normalised(**inputs) * F32(1.001))


def test_a_budget_that_admits_zeros_is_left_to_the_check():
    def cancelling(x):
        return (x + 4096) - 4096

    inputs = draw(x=(64, 64))
    assert nt.check(nt.Case(cancelling, inputs, inputs["x"] * 1.0625)).inconclusive
    with pytest.raises(AssertionError, match="inconclusive"):
        nt.assert_accurate(inputs["x"] * 1.0625, cancelling, inputs)


def test_a_row_that_pleads_a_level_alone_is_left_to_the_check():
    def shifted(x, offset):
        return (x + offset) - offset

    inputs = draw(x=(64, 64)) | {"offset": (4096 * np.eye(64, 1, -40)).astype(BF16)}
    actual = inputs["x"].copy()
    assert is_screened(shifted, inputs, actual)
    actual[40] = 0
    assert not nt.check(nt.Case(shifted, inputs, actual))
    assert not is_screened(shifted, inputs, actual)


def test_a_float8_product_is_left_to_its_replay():
    inputs = draw(a=(24, 256), b=(256, 16), dtype=ml_dtypes.float8_e4m3fn)
    actual = nt.emulate_matmul(*inputs.values(), gpu="H100", promote_every=None)
    with pytest.raises(AssertionError, match="narrow_accumulator"):
        nt.assert_accurate(actual, lambda a, b: a.astype(F32) @ b.astype(F32), inputs)


def test_a_product_that_only_one_output_scales_widens_only_that_one():
    def both(a, b, c):
        product = a.astype(F32) @ b.astype(F32)
        return product * 0.3, product + (c.astype(F32) @ b.astype(F32)) * 0.3

    inputs = draw(a=(20, 16), b=(16, 20)) | {"c": np.zeros((20, 16), BF16)}
    right = both(**inputs)
    assert is_screened(both, inputs, right)
    wrong = right[0], right[1] * F32(1.001)
    assert not nt.check(nt.Case(both, inputs, wrong))
    assert not is_screened(both, inputs, wrong)


@pytest.mark.parametrize("path", PATHS)
def test_what_a_function_closes_over_may_change_between_calls(path, on_path):
    inputs = draw(x=(96, 32), dtype=F32)
    state = {"weight": np.full(32, 3, F32), "order": np.arange(96), "factor": 2.0, "first": 0}

    def function(x):
        picked = x[state["order"]] * state["weight"] * state["factor"]
        return picked + np.arange(state["first"], state["first"] + 32, dtype=F32)

    changes = {"weight": np.full(32, 5, F32), "order": np.arange(96)[::-1], "factor": 7.0}
    with on_path(path):
        assert is_screened(function, inputs, function(**inputs))
        for name, changed in (changes | {"first": 4}).items():
            stale, state[name] = function(**inputs), changed
            assert not is_screened(function, inputs, stale)
            assert is_screened(function, inputs, function(**inputs))


def test_the_screen_lowers_for_cuda_once_for_all_its_tiles(on_path, monkeypatch):
    jax, texts = load_jax(), {}
    from numtoolkit._engine.gpu import executables

    def lower(key, function, *args):
        if key not in texts:
            traced = jax.jit(function).trace(*args)
            texts[key] = traced.lower(lowering_platforms=("cuda",)).as_text()
        return np.array([[0, 0, 1e3, 1, 0]])  # which leave nothing in doubt

    monkeypatch.setattr(executables, "run", lower)
    with on_path("xla"):
        assert is_screened(attention, draw(**HEADS), np.zeros(HEADS["q"], BF16))
    budget, least = texts.values()
    assert "custom_call" not in budget + least
    assert least.count("dot_general") == 3 < budget.count("dot_general")
