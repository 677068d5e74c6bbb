"""Attention, scaled products, gradients of formulas, and formulas that become programs."""

import pickle

import numpy as np
import pytest
from support.rationals import dtype_of

import numtoolkit as nt
from numtoolkit._ops.definition import REGISTRY

torch = pytest.importorskip("torch")
F = torch.nn.functional


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def gradients_of(function, inputs, grad_output):
    leaves = {name: x.clone().requires_grad_() for name, x in inputs.items()}
    found = torch.autograd.grad(function(**leaves), list(leaves.values()), grad_output)
    return dict(zip(leaves, found, strict=True))


def assert_judged_as(op, function, inputs, **params):
    """PyTorch's float64 is the reference, its float32 passes, and 1% more does not."""
    wide = {name: x.double() for name, x in inputs.items()}
    case = nt.Case(op, inputs, output := function(**inputs), **params)
    np.testing.assert_allclose(nt.reference(case), function(**wide), 1e-6, 1e-7)
    assert nt.check(case)
    assert not nt.check(nt.Case(op, inputs, output * 1.01, **params))
    seed = normal(*output.shape, seed=9)
    actual, given = gradients_of(function, inputs, seed), inputs | {"grad_output": seed}
    case = nt.Case(nt.backward(op), given, actual, **params)
    for name, true in gradients_of(function, wide, seed.double()).items():
        np.testing.assert_allclose(nt.reference(case)[name], true, 1e-9, 1e-12)
        assert not nt.check(case._replace(actual={name: actual[name] * 1.01}))
    assert nt.check(case)


QKV = {"q": normal(2, 4, 5, 8), "k": normal(2, 2, 9, 8, seed=1), "v": normal(2, 2, 9, 6, seed=2)}
EVERY = torch.ones(5, 9, dtype=torch.bool)


def sdpa(q, k, v, mask=None, **options):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)


@pytest.mark.parametrize(
    ("params", "options"),
    [
        ({}, {}),
        ({"scale": 0.25}, {"scale": 0.25}),
        ({"causal": "top_left"}, {"is_causal": True}),
        ({"causal": True}, {"mask": EVERY.tril(4)}),
        ({"causal": True, "window": 3}, {"mask": EVERY.tril(4).triu(2)}),
        ({"causal": "top_left", "window": 2}, {"mask": EVERY.tril().triu(-1)}),
    ],
)
def test_attention_is_pytorchs(params, options):
    assert_judged_as("attention", lambda **x: sdpa(**x, **options), QKV, **params)


def test_attention_caps_its_scores_before_it_adds_a_mask():
    def capped(q, k, v, mask):
        scores = q @ k.repeat_interleave(2, 1).mT / 8**0.5
        return (2 * (scores / 2).tanh() + mask).softmax(-1) @ v.repeat_interleave(2, 1)

    assert_judged_as("attention", capped, QKV | {"mask": normal(4, 1, 9, seed=3)}, softcap=2.0)


def test_a_row_that_a_bool_mask_hides_gives_zeros():
    inputs = {name: x.bfloat16() for name, x in QKV.items()} | {"mask": EVERY.tril(-1)}
    assert not nt.reference(nt.Case("attention", inputs))[:, :, 0].any()
    assert nt.check(nt.Case("attention", inputs, sdpa(**inputs)))
    assert not nt.check(nt.Case("attention", inputs, sdpa(**inputs | {"mask": EVERY.tril()})))


@pytest.mark.parametrize(
    ("inputs", "params", "words"),
    [
        ({"q": normal(4, 5, 8)}, {}, r"must be \(batch, heads, length, dim\)"),
        ({"k": normal(2, 3, 9, 8)}, {}, "heads that divide 4"),
        ({"v": normal(2, 2, 8, 6)}, {}, r"must be \(2, 2, 9, 6\)"),
        ({"v": None}, {}, "needs the input 'v'"),
        ({"mask": normal(2, 9)}, {}, r"padding is \(2, 1, 1, 9\)"),
        ({"mask": EVERY.int()}, {}, "Cast it to bool"),
        ({"bias": EVERY}, {}, "Unknown input"),
        ({}, {"mask": EVERY}, "into `inputs`"),
        ({}, {"is_causal": True}, "Did you mean 'causal'"),
        ({}, {"causal": "left"}, "'top_left'"),
        ({}, {"window": 0}, "1 or more"),
        ({}, {"scale": float("nan")}, "finite"),
        ({}, {"softcap": -1}, "not negative"),
    ],
)
def test_attention_says_what_would_fit(inputs, params, words):
    with pytest.raises(nt.InputError, match=words):
        nt.Case("attention", QKV | inputs, **params)


A = normal(8, 64).numpy().astype(dtype_of("float8_e4m3fn"))
CODES = np.random.default_rng(0).integers(0, 16, (64, 12), np.uint8)


@pytest.mark.parametrize(
    ("a_blocks", "b_blocks"), [((), (1,)), ((8, 1), (1, 12)), ((8,), (12,)), ((8, 4), (2, 3))]
)
def test_scales_cover_their_operands_in_blocks(a_blocks, b_blocks):
    def spread(blocks, shape, vector):
        blocks = blocks.reshape(vector) if blocks.ndim < 2 else blocks
        return np.kron(blocks, np.ones(np.floor_divide(shape, blocks.shape), np.float32))

    a_scale, b_scale = (normal(*blocks, seed=1).exp().numpy() for blocks in (a_blocks, b_blocks))
    b_zero = np.arange(b_scale.size, dtype=np.uint8).reshape(b_blocks)
    a = A.astype(np.float32) * spread(a_scale, A.shape, (-1, 1))
    scale, zero = (spread(x, CODES.shape, (1, -1)) for x in (b_scale, b_zero))
    inputs = {"a": A, "b": CODES, "a_scale": a_scale, "b_scale": b_scale, "b_zero": b_zero}
    assert nt.check(nt.Case("scaled_matmul", inputs, a @ ((CODES - zero) * scale)))
    assert not nt.check(nt.Case("scaled_matmul", inputs, a @ ((CODES - zero - 1) * scale)))


def test_faults_in_the_scales_of_a_product_are_named():
    a, b, rows, columns = normal(12, 64), normal(64, 12, seed=1), *normal(2, 12, seed=2).exp()
    inputs = {"a": a, "b": b, "a_scale": rows[:, None], "b_scale": columns[None]}
    swapped = nt.investigate(nt.Case("scaled_matmul", inputs, a @ b * columns[:, None] * rows))
    assert "`a_scale` and `b_scale` are swapped" in swapped.detail
    doubled = nt.investigate(nt.Case("scaled_matmul", inputs, a @ b * rows[:, None] * columns * 2))
    assert doubled.cause == "wrong_scale"


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"b": CODES.T}, "Transpose `b`"),
        ({"b": CODES[:32]}, "unpack it"),
        ({"a": A[None]}, r"\(M, K\)"),
        ({"a_scale": normal(8, 3)}, r"\(8, 1\) for each row"),
        ({"b_scale": normal(12, 2)}, "transposing"),
        ({"b_zero": normal(5)}, r"\(64 / group, 12\)"),
        ({"a": A[:, :8], "b": CODES[:8], "a_scale": normal(8)}, r"\(8, 1\) for each row"),
    ],
)
def test_a_scaled_product_says_what_would_fit(inputs, words):
    with pytest.raises(nt.InputError, match=words):
        nt.Case("scaled_matmul", {"a": A, "b": CODES} | inputs)


X, Y, ROW = normal(6, 20).abs() + 0.5, normal(6, 20, seed=1), normal(20, seed=2)
BUILT_IN = {
    "softmax": (lambda x: x.softmax(0), {"x": Y}, {"axis": 0}),
    "log_softmax": (lambda x: x.log_softmax(-1), {"x": Y}, {}),
    "softmax_grad": (lambda dy, y: y * (dy - (dy * y).sum(-1, True)), {"dy": Y, "y": X}, {}),
    "log_softmax_grad": (lambda dy, y: dy - y.exp() * dy.sum(-1, True), {"dy": Y, "y": X}, {}),
    "logsumexp": (lambda x: x.logsumexp(1, True), {"x": Y}, {"axis": 1}),
    "sum": (
        lambda x, prior: 2 * x.sum(0) + 3 * prior,
        {"x": X, "prior": ROW},
        {"axis": 0, "alpha": 2.0, "beta": 3.0},
    ),
    "prod": (lambda x: x.prod(1), {"x": X}, {"axis": 1}),
    "mean": (lambda x: x.mean(), {"x": X}, {}),
    "norm1": (lambda x: x.abs().sum(), {"x": Y}, {}),
    "norm2": (lambda x: x.norm(dim=0), {"x": Y}, {"axis": 0}),
    "var": (lambda x: x.var(1), {"x": Y}, {"axis": 1, "ddof": 1}),
    "min": (lambda x: x.amin(1), {"x": Y}, {"axis": 1, "nan": "skip"}),
    "max": (lambda x: x.amax(), {"x": Y}, {}),
    "absmax": (lambda x: x.abs().amax(0), {"x": Y}, {"axis": 0}),
    "layer_norm": (
        lambda x, weight, bias: F.layer_norm(x, [20], weight, bias),
        {"x": Y, "weight": ROW, "bias": X[0]},
        {},
    ),
    "rms_norm": (lambda x, weight: F.rms_norm(x, [20], weight, 1e-5), {"x": Y, "weight": ROW}, {}),
    "matmul": (lambda a, b: a @ b, {"a": X.reshape(2, 3, 20), "b": Y.T}, {}),
    "cast": (lambda x: x * 3, {"x": X}, {"alpha": 3.0}),
    "div": (lambda x, y: x / y, {"x": Y, "y": X[0]}, {}),
    **{
        n: (lambda x, n=n: getattr(x.double(), n)().to(x.dtype), {"x": X}, {})
        for n in ["sqrt", "rsqrt", "exp", "log", "tanh"]
    },
}


@pytest.mark.parametrize("op", [name for name, one in REGISTRY.items() if one.is_built_in])
def test_every_built_in_op_has_pytorchs_gradient(op):
    if op.startswith("arg"):
        with pytest.raises(nt.InputError, match="no gradient"):
            nt.Case(nt.backward(op), {"x": X, "grad_output": X[0, 0]})
    else:
        function, inputs, params = BUILT_IN[op]
        assert_judged_as(op, function, inputs, **params)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("op", ["softmax", "log_softmax", "logsumexp", "norm2", "tanh", "exp"])
def test_a_gradient_may_come_from_the_output_as_it_was_stored(op, dtype):
    x, given = (3 * normal(64, 200)).to(dtype), {"axis": 1} if op not in ("tanh", "exp") else {}
    forward = {"norm2": lambda x: x.norm(dim=1), "tanh": torch.tanh, "exp": lambda x: x.exp()}
    x = x / 2 if op == "exp" else x
    y = forward.get(op, lambda x: getattr(x, op)(1))(x.float()).to(dtype).float()
    dy = normal(*y.shape, seed=1).to(dtype)
    wide, g = x.float(), dy.float()
    dx = {
        "softmax": lambda: y * (g - (g * y).sum(1, True)),
        "log_softmax": lambda: g - y.exp() * g.sum(1, True),
        "logsumexp": lambda: g[:, None] * (wide - y[:, None]).exp(),
        "norm2": lambda: wide * (g / y)[:, None],
        "tanh": lambda: g * (1 - y * y),
        "exp": lambda: g * y,
    }[op]()
    case = nt.Case(nt.backward(op), {"x": x, "grad_output": dy}, {"x": dx.to(dtype)}, **given)
    assert nt.check(case)
    assert not nt.check(case._replace(actual={"x": (dx * 1.5).to(dtype)}))


def test_a_formula_may_have_several_products_and_reductions():
    @nt.op(per_row="length")
    def padded_attention(m, q, k, v, length):
        normed = q * m.rsqrt(m.mean(q**2))
        scores = m.where(m.position() < length, normed @ k.T, -np.inf)
        weights = m.exp(scores - m.max(scores))
        return weights / m.sum(weights) @ v

    def function(q, k, v):
        return sdpa(F.rms_norm(q, [8], eps=0), k, v, EVERY[:, :8].tril(2), scale=1.0)

    inputs = {"q": normal(1, 5, 8), "k": normal(1, 8, 8, seed=1), "v": normal(1, 8, 3, seed=2)}
    length = {"length": torch.arange(3, 8)}
    case = nt.Case(padded_attention, inputs | length, function(**inputs))
    assert nt.check(case)
    assert not nt.check(case._replace(inputs=inputs | {"length": torch.arange(4, 9)}))
    assert "normed @ k.T" in [node.origin.text for node in case._program.nodes if node.origin]
    with pytest.raises(nt.InputError, match="rows of 7 and of 8"):
        nt.Case(padded_attention, {n: x[:, :7] for n, x in inputs.items()} | length)
    with pytest.raises(nt.InputError, match=r"normed @ k.T` cannot take the shapes"):
        nt.Case(padded_attention, inputs | length | {"k": normal(1, 8, 4)})


@pytest.mark.parametrize(
    ("formula", "function"),
    [
        (lambda m, x, y: m.mean(m.gelu(x @ y.T) @ y), lambda x, y: (F.gelu(x @ y.T) @ y).mean(-1)),
        (lambda m, x, y: m.silu(x) * m.erf(y), lambda x, y: F.silu(x) * y.erf()),
        (lambda m, x, y: m.sum(x**1.5 * 2**y), lambda x, y: (x**1.5 * 2**y).sum(-1)),
        (lambda m, x, y: m.arctan2(x, y) + x % 0.75, lambda x, y: x.atan2(y) + x % 0.75),
    ],
)
def test_a_formula_has_the_steps_of_a_function(formula, function):
    formula.__name__ = "trial"
    assert_judged_as(nt.op(formula), function, {"x": X, "y": Y})


def test_a_formula_may_declare_a_rounding():
    @nt.op
    def centred(m, x, *, narrow=False):
        return (m.cast(x * 3, "bfloat16") if narrow else x * 3) - m.mean(x)

    output = (X * 3).bfloat16() - X.mean(1, True)
    assert nt.check(nt.Case(centred, {"x": X}, output, narrow=True))
    assert not nt.check(nt.Case(centred, {"x": X}, output))
    huge = {"x": torch.tensor([[6e4, -6e4]])}
    clamped = torch.tensor([[65504, -65504]]).half()
    assert nt.check(nt.Case(centred, huge, clamped, narrow=True, clamp=True))
    assert not nt.check(nt.Case(centred, huge, clamped, narrow=True))


@pytest.mark.parametrize("length", [200, 10_000])
def test_a_long_chain_is_judged_shown_and_saved(length):
    def advance(x):
        y = x
        for _ in range(length // 2):
            y = y * 0.5 + x
        return y

    @nt.op
    def chain(m, x):
        return advance(x)

    x = X[:2, :3].numpy()
    case = nt.Case(chain, {"x": x}, advance(x))
    assert nt.check(pickle.loads(pickle.dumps(case)))
    assert length > 200 or nt.investigate(case._replace(actual=x), seconds=0).verdict == "wrong"
    assert len(repr(chain)) < 3000


def test_a_product_with_a_bias_stays_one_formula_with_all_its_options():
    @nt.op
    def with_bias(m, a, b, bias):
        return a @ b + bias

    a = np.float32([[1, 2], [3, 4]])
    case = nt.Case(with_bias, {"a": a, "b": a, "bias": a[0]}, to="int8", clamp=True)
    assert nt.run(case, order="serial").tolist() == [[8, 12], [16, 24]]
