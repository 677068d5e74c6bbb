"""Reference functions, and kernels of them that work in tiles, each with a fault to switch on."""

import numpy as np

TILE = 16


def attention(q, k, v, causal=False):
    groups = q.shape[1] // k.shape[1]
    k, v = np.repeat(k, groups, 1), np.repeat(v, groups, 1)
    scores = q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5
    if causal:
        scores = np.where(np.arange(k.shape[2]) > np.arange(q.shape[2])[:, None], -np.inf, scores)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def flash(q, k, v, causal=False, stop=None):
    """An online softmax. Like most, it takes one length for the queries and the keys."""
    length, dim = q.shape[2:]
    if k.shape[2] != length or dim not in (4, 8, 16):
        raise ValueError(f"unsupported shapes {q.shape} and {k.shape}")
    k, v = (x[:, np.arange(q.shape[1]) * k.shape[1] // q.shape[1]] for x in (k, v))
    top = np.full((*q.shape[:3], 1), -np.inf, q.dtype)
    total, out, rows = np.zeros_like(top), np.zeros_like(q), np.arange(length)[:, None]
    for start in range(0, stop or length, TILE):
        keys = slice(start, start + TILE)
        scores = q @ k[:, :, keys].swapaxes(-1, -2) * dim**-0.5
        scores[:, :, causal & (np.arange(length)[keys] > rows)] = -np.inf
        higher = np.maximum(top, scores.max(-1, keepdims=True))
        weights, fading = np.exp(scores - higher), np.exp(top - higher)
        total = total * fading + weights.sum(-1, keepdims=True)
        out, top = out * fading + weights @ v[:, :, keys], higher
    return out / total


def flash_without_tail(q, k, v, causal=False):
    return flash(q, k, v, causal, stop=whole_tiles(q.shape[2]))


def whole_tiles(length):
    return length // TILE * TILE or length


def rms_norm(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def rms_norm_gradients(x, weight, grad_output, rows=None):
    scale = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(1e-6))
    unit, flowing = x * scale, grad_output * weight
    dx = scale * (flowing - unit * (flowing * unit).mean(-1, keepdims=True))
    return {"x": dx, "weight": (grad_output * unit)[:rows].sum(0)}


def rms_norm_gradients_without_last_rows(x, weight, grad_output):
    return rms_norm_gradients(x, weight, grad_output, whole_tiles(len(x)))


def cross_entropy(logits, target):
    top = logits.max(-1, keepdims=True)
    log_total = np.log(np.exp(logits - top).sum(-1)) + top[:, 0]
    return log_total - logits[np.arange(len(target)), target], log_total


def cross_entropy_without_tail(logits, target):
    assert 0 <= target.min() <= target.max() < logits.shape[1], "a target is out of range"
    top = logits.max(-1)
    log_total = (
        np.log(np.exp(logits - top[:, None])[:, : whole_tiles(logits.shape[1])].sum(-1)) + top
    )
    return log_total - np.take_along_axis(logits, target[:, None], 1)[:, 0], log_total


def normal(seed=0, **shapes):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
