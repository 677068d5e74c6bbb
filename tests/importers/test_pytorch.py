"""PyTorch's own result is right for each function, and wrong once its largest element is 1% off."""

import copy
import functools

import pytest
import torch
import torch.utils.checkpoint
from support.references import draw, is_judged_rightly, passes
from torch import nn
from torch.nn import functional

import numtoolkit as nt

ROWS = torch.tensor([2, 0, 2, 5])


def tensor(*shape, seed=0):
    return torch.from_numpy(draw(*shape, seed=seed))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (4 * x).round() / 4

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0].abs() < 1)


def through_views(x):
    y = x.clone()
    corner, flat, (left, _) = y[1:4, ::2].T, y.view(-1), (y[:, :4], y[:, 4:])
    corner *= 2
    flat[5:11] += x[0, :6]
    left.neg_()
    y.diagonal().fill_(3)
    y[y > 1.5] = 0.25
    y.T.reshape(-1).zero_()  # a copy
    return y + corner.sum()


def in_place(x):
    y = torch.empty_like(x).copy_(x).mul_(2).addcmul_(x, x, value=0.5).clamp_(-1, 3)
    return y.masked_fill_(x < -1, 0).unsqueeze_(0).transpose_(1, 2).cumsum_(1)


def with_its_own_backward_pass(x):
    x = x.detach().requires_grad_()
    x.sin().square().sum().backward()
    return x.grad


def image(x):
    return x.reshape(1, 2, 4, 6)


def upsampled(mode, **options):
    return lambda x: functional.interpolate(image(x), (10, 9), mode=mode, **options)


DIFFERENTIABLE = {
    "max pool": lambda x: functional.max_pool2d(image(x), 3, 2, 1, ceil_mode=True),
    "dilated max pool": lambda x: functional.max_pool1d(x, 2, 1, dilation=3),
    "max pool 3d": lambda x: functional.max_pool3d(image(x), 2),
    "average pool": lambda x: functional.avg_pool2d(image(x), 3, 2, 1, ceil_mode=True),
    "average of the inside": lambda x: functional.avg_pool2d(image(x), 3, 2, 1, True, False),
    "average pool 3d": lambda x: functional.avg_pool3d(image(x), (1, 2, 3), divisor_override=5),
    "adaptive average": lambda x: functional.adaptive_avg_pool2d(image(x), (3, 4)),
    "adaptive max": lambda x: functional.adaptive_max_pool2d(image(x), (3, 4)),
    "nearest": upsampled("nearest"),
    "bilinear": upsampled("bilinear", align_corners=True),
    "bicubic": upsampled("bicubic"),
    "embedding": lambda x: functional.embedding(ROWS.view(2, 2), x, padding_idx=0),
    "index_add": lambda x: x.index_add(0, ROWS, x[:4], alpha=2).index_copy(1, ROWS[1:], x[:, :3]),
    "one_hot": lambda x: functional.one_hot(x.argmax(1), 8) * x,
    "scatters": lambda x: x.scatter_add(0, ROWS.view(2, 2), x[:2, :2]).scatter(
        1, ROWS[None, 1:], 0.5
    ),
    "masks": lambda x: x.masked_scatter(x > 0, torch.arange(48.0)) * x.masked_select(x < 0).sum(),
    "orders": lambda x: x.median(0).values + x.kthvalue(2, 0).values + x.cummax(1).values,
    "strides": lambda x: x[1:].as_strided((3, 4), (5, 2)) + x.unfold(1, 4, 2)[0],
    "elementwise": lambda x: torch.hypot(x, x + 1) + torch.fmax(x, -2 * x),
    "repeats": lambda x: x.repeat_interleave(torch.arange(6), 0),
    "views": through_views,
    "in place": in_place,
    "custom Function": StraightThrough.apply,
    "checkpoint": lambda x: torch.utils.checkpoint.checkpoint(
        torch.sin, x * x, use_reentrant=False
    ),
}
OTHERS = {
    "its own backward pass": with_its_own_backward_pass,
    "torch.func": lambda x: torch.func.vmap(torch.func.grad(lambda row: row.logsumexp(0)))(x),
    "inference mode": torch.inference_mode()(lambda x: (x + 1).mul_(2)[1:].softmax(1)),
    "out": lambda x: torch.mm(x, x.T, out=torch.empty(6, 6)),
    "branches": lambda x: x * x.abs().max().item() if x.sum() > 0 else x[x > 0],
    "quantile": lambda x: x[:5].quantile(0.5, 0),
    "unique": lambda x: x.round().unique(),
    "no rule": lambda x: torch.lgamma(x * x + 1),
    "numbers from tensors": lambda x: x * torch.tensor([x[0, 0], x[1, 1].exp()]).sum(),
}


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, *OTHERS])
def test_forward(name):
    code, x = (DIFFERENTIABLE | OTHERS)[name], tensor(6, 8)
    assert is_judged_rightly(lambda x: code(x), {"x": x}, code(x))
    assert torch.equal(x, tensor(6, 8))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_backward(name):
    code, x = DIFFERENTIABLE[name], tensor(6, 8).requires_grad_()
    seed, backward = tensor(*code(x).shape, seed=1), nt.backward(lambda x: code(x))
    (gradient,) = torch.autograd.grad(code(x), x, seed)
    case = nt.Case(backward, {"x": x, "grad_output": seed})
    assert is_judged_rightly(backward, case.inputs | {"x": x}, {"x": gradient})
    assert not [node for node in case._program.nodes if node.kind == "opaque"]
    assert x.grad is None


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(45, 4)
    )


@pytest.mark.parametrize("training", [True, False])
def test_a_module_is_judged_and_left_as_it_was(training):
    module, x, seed = network().train(training), tensor(5, 2, 4, 6), tensor(5, 4, seed=1)
    twin, state = copy.deepcopy(module), copy.deepcopy(module.state_dict())
    out, random = twin(x), torch.get_rng_state()
    out.backward(seed)
    assert is_judged_rightly(module, {"input": x}, out)
    gradients = {name: weight.grad for name, weight in twin.named_parameters()}
    assert is_judged_rightly(nt.backward(module), {"input": x, "grad_output": seed}, gradients)
    assert all(torch.equal(value, state[name]) for name, value in module.state_dict().items())
    assert all(weight.grad is None for weight in module.parameters())
    assert torch.equal(random, torch.get_rng_state())
    assert torch.is_grad_enabled()


def test_a_backward_pass_inside_the_function_leaves_no_gradient_behind():
    layer = nn.Linear(8, 3)

    def function(x):
        layer(x).square().sum().backward()
        return layer.weight.grad

    x = tensor(6, 8)
    expected = (2 * layer(x).T @ x).detach()
    assert is_judged_rightly(function, {"x": x}, expected)
    assert layer.weight.grad is None


def test_running_statistics_may_be_outputs():
    def function(x, mean, variance):
        return functional.batch_norm(x, mean, variance, training=True), mean, variance

    inputs = {"x": tensor(6, 8), "mean": tensor(8), "variance": torch.ones(8)}
    actual = function(**copy.deepcopy(inputs))
    assert passes(function, inputs, actual)
    assert not passes(function, inputs, (actual[0], inputs["mean"].clone(), actual[2]))


def test_what_the_function_caches_is_usable_afterwards():
    @functools.cache
    def angles(length):
        return torch.arange(length).cos()

    x = tensor(6, 8)
    for _ in range(2):
        assert is_judged_rightly(lambda x: x * angles(8), {"x": x}, x * torch.arange(8).cos())
    torch.testing.assert_close(angles(8) + 0, torch.arange(8).cos())
    assert angles(8).numpy()[0] == 1


def test_a_cache_that_the_function_writes_to_is_left_as_it_was():
    cache = torch.ones(9, 8)

    def function(x):
        cache[2:8] = x
        return cache.cumsum(0)

    x = tensor(6, 8)
    assert is_judged_rightly(function, {"x": x}, torch.cat([cache[:2], x, cache[8:]]).cumsum(0))
    assert cache.eq(1).all()


def test_autocast_declares_its_roundings():
    @torch.autocast("cpu", torch.bfloat16)
    def mixed(x, w):
        return (functional.gelu(x @ w) @ w.T).float()

    inputs = {"x": tensor(16, 32), "w": tensor(32, 32, seed=1)}
    actual = mixed(**inputs)
    assert passes(mixed, inputs, actual)
    assert not passes(mixed, inputs, actual * 1.1)
    assert not passes(mixed.__wrapped__, inputs, actual)


@pytest.mark.parametrize("count", [5, 4096])
@pytest.mark.parametrize(
    ("step", "ends"),
    [(torch.special.i1, (0.5, 60)), (torch.special.erfcx, (-9, 30)), (torch.lgamma, (3, 1e20))],
)
def test_the_large_results_of_a_step_without_a_rule_do_not_excuse_its_small_ones(step, ends, count):
    def function(x):
        return step(x)

    x = torch.linspace(*ends, count)
    actual = function(x.double()).float()
    assert passes(function, {"x": x}, actual)
    actual[actual.argmin()] *= 1.001
    assert not passes(function, {"x": x}, actual)


def test_a_step_without_a_rule_passes_on_sixteen_bit_errors():
    def function(x):
        return torch.lgamma(x * x + 1).float()

    x = tensor(6, 8).bfloat16()
    assert passes(function, {"x": x}, function(x))
    assert not passes(function, {"x": x}, function(x) + 0.5)


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda x: functional.dropout(x, 0.1), "is random: it uses aten.bernoulli"),
        (lambda x: x + torch.randn_like(x), "is random: it uses aten.randn_like"),
        (lambda x: torch.fft.fft(x).real, "uses aten._fft_r2c.*cannot be judged"),
        (lambda x: torch.from_numpy(x.numpy()), "memory to other code"),
        (lambda x: x[1:].as_strided((2,), (1,), 0), "as_strided"),
        (lambda x: x.to_sparse().to_dense(), "sparse.*cannot be judged"),
        (lambda x: x @ x, "raised RuntimeError"),
    ],
)
def test_what_cannot_be_judged_is_refused_with_its_line(function, said):
    with pytest.raises(nt.InputError, match=said) as raised:
        nt.Case(function, {"x": tensor(6, 8)})
    assert f"test_pytorch.py, line {function.__code__.co_firstlineno}" in str(raised.value)


def test_a_steps_type_follows_its_numbers_type_and_the_default_one():
    def returned(factor):
        case = nt.Case(lambda x: x * factor, {"x": torch.arange(3, dtype=torch.int32)})
        return str(*case._program.formats.values())

    assert [returned(1), returned(1.0)] == ["int32", "float32"]
    torch.set_default_dtype(torch.float16)
    try:
        assert returned(1.0) == "float16"
    finally:
        torch.set_default_dtype(torch.float32)
