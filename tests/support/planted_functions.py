"""Reference functions, each with a kernel written separately that can be given a fault."""

import math

import torch
import torch.nn.functional as F

KERNELS = {}


def planted(reference, faults, backward=False, **shapes):
    """`shapes` gives each input's shape, or a function of a generator that makes it."""

    def register(kernel):
        KERNELS[kernel.__name__] = reference, kernel, faults, backward, shapes
        return kernel

    return register


def draw(shapes, dtype, seed=0):
    random = torch.Generator().manual_seed(seed)
    made = {
        name: shape(random) if callable(shape) else torch.randn(shape, generator=random)
        for name, shape in shapes.items()
    }
    return {name: x.to(dtype) if x.dtype == torch.float32 else x for name, x in made.items()}


def run(kernel, inputs, dtype, fault):
    """In float32, rounded once."""
    result = kernel(
        fault, **{n: x.float() if x.is_floating_point() else x for n, x in inputs.items()}
    )
    if isinstance(result, dict):
        return {name: x.to(dtype) for name, x in result.items()}
    return result.to(dtype)


def whole(high, *shape):
    return lambda random: torch.randint(high, shape, generator=random)


def positive(*shape, low=0.5, high=1.0):
    return lambda random: low + (high - low) * torch.rand(shape, generator=random)


def attention(q, k, v):
    k, v = k.repeat_interleave(2, 0), v.repeat_interleave(2, 0)
    scores = 5 * torch.tanh(q.float() @ k.float().mT / 4 / 5)
    keys, queries = torch.arange(72), torch.arange(32, 72)[:, None]
    scores = scores.masked_fill(keys > queries, -math.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


@planted(
    attention,
    {
        "one key too few": "wrong_mask",
        "top left": "wrong_mask",
        "mask before cap": "wrong_step",
        "no cap": "missing_step",
        "heads in turn": "wrong_layout",
        "stale output": "missing_rescale",
        "scale": "wrong_scale",
        "whole tiles": "dropped_elements",
    },
    q=(4, 40, 16),
    k=(2, 72, 16),
    v=(2, 72, 16),
)
def flash(fault, q, k, v):
    heads = torch.arange(4) % 2 if fault == "heads in turn" else torch.arange(4) // 2
    last = torch.arange(40)[:, None] + {"top left": 0, "one key too few": 31}.get(fault, 32)
    top, total, out = torch.full((4, 40, 1), -1e30), 0, 0
    for start in range(0, 64 if fault == "whole tiles" else 72, 16):
        keys = torch.arange(start, min(start + 16, 72))
        s = torch.einsum("hqd,hkd->hqk", q, k[heads][:, keys]) * (
            0.27 if fault == "scale" else 0.25
        )
        hide = torch.where(keys > last, -math.inf, 0)
        if fault == "mask before cap":
            s = 5 * ((s + hide) / 5).tanh()
        else:
            s = (s if fault == "no cap" else 5 * (s / 5).tanh()) + hide
        old, top = top, top.maximum(s.amax(-1, keepdim=True))
        p, shrink = (s - top).exp(), (old - top).exp()
        total = total * shrink + p.sum(-1, keepdim=True)
        out = out * (1 if fault == "stale output" else shrink) + p @ v[heads][:, keys]
    return out / total


@planted(
    lambda x, weight, bias: F.silu(F.group_norm(x, 3, weight, bias, eps=1e-5)),
    {
        "eps": "wrong_scale",
        "unbiased": "wrong_scale",
        "no bias": "missing_step",
        "bias first": "wrong_step",
        "no activation": "missing_step",
        "short": "dropped_elements",
    },
    x=lambda random: 0.05 * torch.randn(2, 6, 5, 4, generator=random) + 0.02,
    weight=(6,),
    bias=(6,),
)
def group_norm(fault, x, weight, bias):
    rows, weight, bias = x.reshape(2, 3, 40), weight[:, None, None], bias[:, None, None]
    seen = 32 if fault == "short" else 40
    centred = rows - rows[..., :seen].sum(-1, keepdim=True) / 40
    variance = centred[..., :seen].square().sum(-1, keepdim=True) / (40 - (fault == "unbiased"))
    y = (centred / (variance + (1e-3 if fault == "eps" else 1e-5)).sqrt()).reshape(x.shape)
    y = (y + bias) * weight if fault == "bias first" else y * weight + bias * (fault != "no bias")
    return y if fault == "no activation" else y / (1 + (-y).exp())


def recurrence(x, decay, read):
    state, outputs = torch.zeros(x.shape[1:]), []
    for step in range(len(x)):
        state = decay[step].float() * state + x[step].float()
        outputs.append(state * read[step])
    return torch.stack(outputs).to(x.dtype)


@planted(
    recurrence,
    {
        "chunks": "dropped_elements",
        "decays its input": "wrong_step",
        "late decay": "wrong_layout",
    },
    x=(24, 20),
    decay=positive(24, 20),
    read=(24, 20),
)
def linear_scan(fault, x, decay, read):
    out, h = torch.empty_like(x), 0
    for t in range(24):
        h = 0 if fault == "chunks" and t % 8 == 0 else h
        a = decay[max(t - 1, 0) if fault == "late decay" else t]
        h = a * (h + x[t]) if fault == "decays its input" else a * h + x[t]
        out[t] = h * read[t]
    return out


@planted(
    lambda table, ids: F.embedding(ids, table) * 8,
    {"overwrites": "dropped_elements", "no scale": "wrong_scale"},
    backward=True,
    table=(10, 24),
    ids=whole(10, 30),
    grad_output=(30, 24),
)
def embedding_gradient(fault, table, ids, grad_output):
    grad = torch.zeros_like(table)
    for row, token in zip(grad_output * (1 if fault == "no scale" else 8), ids, strict=True):
        grad[token] = row + grad[token] * (fault != "overwrites")
    return {"table": grad}


@planted(
    lambda x, weight: F.silu(F.conv1d(F.pad(x, (3, 0)), weight[:, None], groups=6)),
    {"reversed": "wrong_layout", "centred": "wrong_layout", "three taps": "dropped_elements"},
    x=(2, 6, 40),
    weight=(6, 4),
)
def causal_convolution(fault, x, weight):
    padded = F.pad(x, (2, 1) if fault == "centred" else (3, 0))
    taps = weight.flip(1) if fault == "reversed" else weight
    count = 3 if fault == "three taps" else 4
    y = sum(padded[..., tap : tap + 40] * taps[:, tap, None] for tap in range(count))
    return y * y.sigmoid()


def experts(x, w, chosen, gates):
    out = torch.zeros(x.shape[0], w.shape[1])
    for expert in range(len(w)):
        token, slot = torch.where(chosen == expert)
        out.index_add_(0, token, x[token].float() @ w[expert].float().T * gates[token, slot, None])
    return out.to(x.dtype)


@planted(
    experts,
    {"no gates": "missing_step", "slots swapped": "wrong_layout", "short": "dropped_elements"},
    x=(20, 40),
    w=(3, 16, 40),
    chosen=lambda random: torch.rand(20, 3, generator=random).argsort(1)[:, :2],
    gates=positive(20, 2, low=0.1),
)
def grouped_product(fault, x, w, chosen, gates):
    k = 32 if fault == "short" else 40
    gates = {"no gates": torch.ones_like(gates), "slots swapped": gates.flip(1)}.get(fault, gates)
    return torch.einsum("tk,tsnk,ts->tn", x[:, :k], w[chosen][..., :k], gates)


def int4_linear(x, packed, scales):
    codes = (packed[..., None] >> torch.arange(0, 32, 4) & 15).flatten(-2)
    return x @ ((codes - 8).to(x.dtype) * scales.repeat_interleave(32, -1)).T


@planted(
    int4_linear,
    {
        "high nibble first": "wrong_layout",
        "signed": "wrong_format",
        "zero point": "wrong_scale",
        "first scale": "wrong_layout",
        "scales transposed": "wrong_layout",
        "scales inverted": "wrong_scale",
    },
    x=(6, 128),
    packed=lambda random: torch.randint(-(2**31), 2**31, (12, 16), generator=random).int(),
    scales=positive(12, 4),
)
def dequantising_product(fault, x, packed, scales):
    weights = torch.empty(12, 128)
    for k in range(128):
        place = 7 - k % 8 if fault == "high nibble first" else k % 8
        code = packed[:, k // 8].long() % 2**32 // 16**place % 16
        signed = torch.where(code > 7, code - 16, code)
        weights[:, k] = signed if fault == "signed" else code - (9 if fault == "zero point" else 8)
    scales = {
        "first scale": scales[:, :1],
        "scales transposed": scales.reshape(4, 12).T,
        "scales inverted": 1 / scales,
    }.get(fault, scales)
    return x @ (weights.view(12, 4, 32) * scales[..., None]).view(12, 128).T


def float8(dtype, *shape):
    return lambda random: torch.randn(shape, generator=random).to(dtype)


@planted(
    lambda a, b, scales: (a.float() * scales.float().repeat_interleave(8, 1)) @ b.float(),
    {
        "swizzled": "wrong_layout",
        "next block": "wrong_layout",
        "e5m2": "wrong_format",
        "fnuz": "wrong_format",
    },
    a=float8(torch.float8_e4m3fn, 128, 32),
    b=float8(torch.float8_e4m3fn, 32, 8),
    scales=positive(128, 4, low=0.1),
)
def block_scaled_product(fault, a, b, scales):
    if fault == "swizzled":
        rows, columns = torch.arange(128)[:, None], torch.arange(4)
        scales = scales.flatten()[rows % 32 * 16 + rows // 32 * 4 + columns]
    scales = scales.roll(-1, 1) if fault == "next block" else scales
    if fault in ("e5m2", "fnuz"):
        other = torch.float8_e5m2 if fault == "e5m2" else torch.float8_e4m3fnuz
        a, b = ((x + 0.0).to(torch.float8_e4m3fn).view(other).float() for x in (a, b))
    return sum(a[:, k : k + 8] @ b[k : k + 8] * scales[:, k // 8, None] for k in range(0, 32, 8))


def mx_quantise(x):
    scale = torch.exp2(x.float().abs().amax(-1, keepdim=True).log2().floor() - 2)
    return ((x.float() / scale * 4).round() / 4 * scale).to(x.dtype)


@planted(
    mx_quantise,
    {"scale rounded up": "rounding_mode", "truncates": "rounding_mode"},
    x=(24, 32),
)
def quantiser(fault, x):
    exponent = x.abs().amax(1, keepdim=True).frexp().exponent - 1 + (fault == "scale rounded up")
    step = 2.0 ** (exponent - 4)
    return (torch.trunc if fault == "truncates" else torch.round)(x / step) * step


@planted(
    lambda x, weight, bias: F.linear(x, weight, bias).relu(),
    {
        "overlap": "extra_elements",
        "narrow total": "narrow_accumulator",
        "last block": "unwritten_output",
    },
    x=(20, 1024),
    weight=(24, 1024),
    bias=(24,),
)
def split_product(fault, x, weight, bias):
    total = 0
    for k in [*range(0, 1024, 32), *[512] * (fault == "overlap")]:
        total = total + x[:, k : k + 32] @ weight[:, k : k + 32].T
        total = total.bfloat16().float() if fault == "narrow total" else total
    out = (total + bias).clamp(min=0)
    out[16:] *= fault != "last block"
    return out


@planted(
    lambda gate, up: F.gelu(gate.float()) * up,
    {"silu": "wrong_step", "no inner term": "missing_step"},
    backward=True,
    gate=(8, 40),
    up=(8, 40),
    grad_output=(8, 40),
)
def geglu_gradient(fault, gate, up, grad_output):
    share = gate.sigmoid() if fault == "silu" else (1 + (gate / 2**0.5).erf()) / 2
    density = (-gate * gate / 2).exp() / math.sqrt(2 * math.pi)
    density = {"silu": share * (1 - share), "no inner term": 0}.get(fault, density)
    return {"gate": grad_output * up * (share + gate * density), "up": grad_output * gate * share}


@planted(
    lambda x: F.max_pool2d(x, 3, 2, 1),
    {"zeros": "bad_identity"},
    x=lambda random: torch.randn(1, 3, 9, 9, generator=random) - 1,
)
def max_pool(fault, x):
    padded = F.pad(x, (1, 1, 1, 1), value=0 if fault == "zeros" else -math.inf)
    return padded.unfold(2, 3, 2).unfold(3, 3, 2).amax((-1, -2))


def adamw(p, g, m, v):
    m, v = 0.9 * m.float() + 0.1 * g.float(), 0.99 * v.float() + 0.01 * g.float() ** 2
    step = m / (1 - 0.9**3) / ((v / (1 - 0.99**3)).sqrt() + 0.01)
    return (p.float() * (1 - 0.5 * 0.1) - 0.5 * step).to(p.dtype)


@planted(
    adamw,
    {"no correction": "wrong_scale", "eps inside": "wrong_step", "no momentum": "missing_step"},
    p=(300,),
    g=lambda random: 0.05 * torch.randn(300, generator=random),
    m=lambda random: 0.05 * torch.randn(300, generator=random),
    v=positive(300, low=0, high=1e-4),
)
def optimiser(fault, p, g, m, v):
    m = torch.lerp(m * (fault != "no momentum"), g, 0.1) / (
        1 if fault == "no correction" else 0.271
    )
    v = torch.lerp(v, g * g, 0.01) / (1 - 0.99**3)
    return 0.95 * p - 0.5 * m / ((v + 0.01).sqrt() if fault == "eps inside" else v.sqrt() + 0.01)
