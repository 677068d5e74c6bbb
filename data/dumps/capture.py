"""Make the dumps in this folder, on a Hopper GPU: python capture.py FOLDER [NAME ...]"""

import sys
from pathlib import Path

import torch
import triton
import triton.language as tl
from safetensors.torch import save_file
from torch import nn

TILE = 32


@triton.jit
def load_tile(head, rows, length, DIM: tl.constexpr):
    places = head + rows[:, None] * DIM + tl.arange(0, DIM)[None, :]
    return tl.load(places, mask=rows[:, None] < length, other=0.0)


@triton.jit
def store_tile(head, rows, length, tile, DIM: tl.constexpr):
    places = head + rows[:, None] * DIM + tl.arange(0, DIM)[None, :]
    tl.store(places, tile.to(tl.float16), mask=rows[:, None] < length)


@triton.jit
def forward(
    Q, K, V, Out, Lse, length, scale, BUG: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr
):
    head = tl.program_id(1) * length * DIM
    queries = tl.program_id(0) * TILE + tl.arange(0, TILE)
    q = load_tile(Q + head, queries, length, DIM)
    top = tl.full([TILE], float("-inf"), tl.float32)
    total = tl.zeros([TILE], tl.float32)
    acc = tl.zeros([TILE, DIM], tl.float32)
    for start in range(0, length, TILE):
        keys = start + tl.arange(0, TILE)
        scores = tl.dot(q, tl.trans(load_tile(K + head, keys, length, DIM))) * scale
        if not BUG:
            scores = tl.where(keys[None, :] < length, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * shrink + tl.sum(p, 1)
        v = load_tile(V + head, keys, length, DIM)
        acc = acc * shrink[:, None] + tl.dot(p.to(tl.float16), v)
        top = new_top
    store_tile(Out + head, queries, length, acc / total[:, None], DIM)
    tl.store(Lse + tl.program_id(1) * length + queries, top + tl.log(total), mask=queries < length)


@triton.jit
def backward(
    Q,
    K,
    V,
    Out,
    Lse,
    dOut,
    dQ,
    dK,
    dV,
    length,
    scale,
    BUG: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
):
    head = tl.program_id(1) * length * DIM
    keys = tl.program_id(0) * TILE + tl.arange(0, TILE)
    k, v = load_tile(K + head, keys, length, DIM), load_tile(V + head, keys, length, DIM)
    dk, dv = tl.zeros([TILE, DIM], tl.float32), tl.zeros([TILE, DIM], tl.float32)
    for start in range(0, length, TILE):
        queries = start + tl.arange(0, TILE)
        q = load_tile(Q + head, queries, length, DIM)
        dout = load_tile(dOut + head, queries, length, DIM)
        lse = tl.load(Lse + tl.program_id(1) * length + queries, mask=queries < length, other=0.0)
        p = tl.exp(tl.dot(q, tl.trans(k)) * scale - lse[:, None])
        p = tl.where(keys[None, :] < length, p, 0.0)
        dv += tl.dot(tl.trans(p.to(tl.float16)), dout)
        dp = tl.dot(dout, tl.trans(v))
        if not BUG:
            out = load_tile(Out + head, queries, length, DIM)
            dp -= tl.sum(dout.to(tl.float32) * out.to(tl.float32), 1)[:, None]
        ds = (p * dp * scale).to(tl.float16)
        dk += tl.dot(tl.trans(ds), q)
        places = dQ + head + queries[:, None] * DIM + tl.arange(0, DIM)[None, :]
        tl.atomic_add(places, tl.dot(ds, k), mask=queries[:, None] < length)
    store_tile(dK + head, keys, length, dk, DIM)
    store_tile(dV + head, keys, length, dv, DIM)


def flash_attention(device):
    """Both backward runs start from the mended forward one."""
    heads, length, dim = 2, 124, 32
    q, k, v, grad = torch.randn(4, 1, heads, length, dim).half().to(device)
    grid, lse = (triton.cdiv(length, TILE), heads), torch.empty(heads, length, device=device)
    tensors = {"q": q, "k": k, "v": v, "grad_output": grad}
    builds = {"buggy": True, "mended": False}
    for build, bug in builds.items():
        out = tensors[f"{build}.out"] = torch.empty_like(q)
        forward[grid](q, k, v, out, lse, length, dim**-0.5, bug, dim, TILE)
    for build, bug in builds.items():
        dq, dk, dv = torch.zeros_like(q).float(), torch.empty_like(k), torch.empty_like(v)
        backward[grid](q, k, v, out, lse, grad, dq, dk, dv, length, dim**-0.5, bug, dim, TILE)
        tensors |= {f"{build}.dq": dq.half(), f"{build}.dk": dk, f"{build}.dv": dv}
    return tensors


def quantise(x):
    scale = x.abs().max() / 448
    return (x / scale).to(torch.float8_e4m3fn), scale


def float8_linear(device):
    """A corner of a product large enough that cuBLAS does not split K."""
    a, a_scale = quantise(torch.randn(2048, 4096).relu().to(device))
    weight, b_scale = quantise(0.02 * torch.randn(2048, 4096).to(device))
    tensors = {"a": a[:32], "b": weight[:32].T, "a_scale": a_scale, "b_scale": b_scale}
    one = torch.ones_like(a_scale)
    for build, fast in {"fast": True, "default": False}.items():
        options = {"out_dtype": torch.float32, "use_fast_accum": fast}
        tensors[build] = torch._scaled_mm(a, weight.T, a_scale, b_scale, **options)[:32, :32]
        tensors[f"{build}.unscaled"] = torch._scaled_mm(a, weight.T, one, one, **options)[:32, :32]
    return tensors


class Norm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = Norm(), nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def small_model(device):
    """Random weights, with one channel made large, as trained language models have them."""
    model = nn.Sequential(nn.Embedding(100, 64), Block(), Block(), Norm(), nn.Linear(64, 100))
    model[2].down.weight.data[7] *= 600
    tokens = torch.randint(100, (48,)).to(device)
    model.requires_grad_(False).half().to(device)
    tensors = {f"weights.{name}": weight for name, weight in model.state_dict().items()}
    tensors |= {"tokens": tokens, "buggy.logits": model(tokens)}
    model[3].forward = lambda x: Norm()(x.float()).to(x.dtype)
    return tensors | {"mended.logits": model(tokens)}


def main(folder, *names, device="cuda"):
    captures = {make.__name__: make for make in (flash_attention, float8_linear, small_model)}
    origin = {"torch": str(torch.__version__), "triton": triton.__version__}
    origin["device"] = torch.cuda.get_device_name() if device == "cuda" else device
    for name in names or captures:
        torch.manual_seed(0)
        tensors = {key: x.cpu().contiguous().clone() for key, x in captures[name](device).items()}
        save_file(tensors, Path(folder, f"{name}.safetensors"), origin)
        print(name, origin)


if __name__ == "__main__":
    main(*sys.argv[1:])
