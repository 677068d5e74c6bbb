"""Attention and recurrences."""

from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F

from .subject import Subject, bfloat16, normal, sigmoid


def paged_decode(q, k_cache, v_cache, table, lengths):
    group = q.shape[1] // k_cache.shape[2]
    k = k_cache[table].flatten(1, 2).repeat_interleave(group, dim=2).float()
    v = v_cache[table].flatten(1, 2).repeat_interleave(group, dim=2).float()
    scores = torch.einsum("bhd,bshd->bhs", q.float(), k) / q.shape[-1] ** 0.5
    beyond = torch.arange(k.shape[1]) >= lengths[:, None, None]
    weights = scores.masked_fill(beyond, float("-inf")).softmax(-1)
    return torch.einsum("bhs,bshd->bhd", weights, v).to(q.dtype)


def paged_decode_kernel(fault, q, k_cache, v_cache, table, lengths):
    out = np.zeros_like(q)
    _, page, kv_heads, width = k_cache.shape
    for b, h in np.ndindex(q.shape[:2]):
        kv = h % kv_heads if fault == "heads in turn" else h * kv_heads // q.shape[1]
        length = lengths[b] + (fault == "one key too many")
        if fault == "partial page skipped":
            length -= length % page
        top, total, acc = np.float32(-np.inf), 0, 0
        for start in range(0, length, page):
            place = table[b, start // page], slice(length - start), kv
            scores = k_cache[place] @ q[b, h] * width**-0.5
            new_top = max(top, scores.max())
            p, shrink = np.exp(scores - new_top), np.exp(top - new_top)
            total = total * shrink + p.sum()
            acc = acc * (1 if fault == "output not rescaled" else shrink) + p @ v_cache[place]
            top = new_top
        out[b, h] = acc / total
    return out


def alibi_sinks(q, k, v, slopes, sinks):
    places = torch.arange(q.shape[1])
    distance = places - places[:, None]
    logits = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    logits = logits + slopes.float()[:, None, None] * distance
    logits = logits.masked_fill(distance > 0, float("-inf"))
    sink = sinks.float()[:, None, None].expand(-1, q.shape[1], 1)
    weights = torch.cat([logits, sink], dim=-1).softmax(-1)[..., :-1]
    return (weights @ v.float()).to(q.dtype)


def alibi_sinks_kernel(fault, q, k, v, slopes, sinks):
    out, scale = np.zeros_like(q), q.shape[-1] ** -0.5
    exp = np.exp2 if fault == "exp2 without log2(e)" else np.exp
    for h, row in np.ndindex(q.shape[:2]):
        slope = slopes[-1 - h if fault == "slopes reversed" else h]
        bias = slope * np.arange(-row, 1, dtype=np.float32)
        dots = k[h, : row + 1] @ q[h, row]
        scores = (dots + bias) * scale if fault == "bias before scale" else dots * scale + bias
        top = max(scores.max(), sinks[h])
        p = exp(scores - top)
        total = p.sum() + (0 if fault == "no sink" else exp(sinks[h] - top))
        out[h, row] = p @ v[h, : row + 1] / total
    return out


def varlen_attention(q, k, v, cu_seqlens):
    outputs = []
    for start, end in pairwise(cu_seqlens.tolist()):
        heads = [x[start:end].transpose(0, 1).float() for x in (q, k, v)]
        outputs.append(F.scaled_dot_product_attention(*heads).transpose(0, 1))
    return torch.cat(outputs).to(q.dtype)


def varlen_attention_kernel(fault, q, k, v, cu_seqlens):
    out, width = np.zeros_like(q), q.shape[-1]
    for start, end in pairwise(cu_seqlens):
        for h in range(q.shape[1]):
            scores = q[start:end, h] @ k[start:end, h].T
            scores /= width if fault == "scale of 1/d" else width**0.5
            top = scores.max(1, keepdims=True)
            p = np.exp(scores - top)
            total = p.sum(1, keepdims=True)
            if fault == "padded keys score 0":
                total += int((start - end) % 16) * np.exp(-top)
            out[start:end, h] = p @ v[start:end, h] / total
    if fault == "last tile not launched":
        out[len(out) // 16 * 16 :] = 0
    return out


def merge_splits(parts, lse):
    weights = torch.exp(lse.float() - torch.logsumexp(lse.float(), dim=0))
    return (parts.float() * weights.unsqueeze(-1)).sum(0).to(parts.dtype)


def merge_splits_kernel(fault, parts, lse):
    if fault == "last split skipped":
        parts, lse = parts[:-1], lse[:-1]
    top = 0 if fault == "maximum not subtracted" else lse.max(0)
    total, acc = 0, 0
    for part, weight in zip(parts, np.exp(lse - top)[..., None], strict=True):
        total, acc = total + weight, acc + weight * part
    return acc / total


def delta_rule(q, k, v, beta, decay):
    dtype = v.dtype
    q, k, v, beta, decay = (x.float() for x in (q, k, v, beta, decay))
    state, outputs = q.new_zeros(q.shape[0], k.shape[-1], v.shape[-1]), []
    for t in range(q.shape[1]):
        state = state * decay[:, t, None, None].exp()
        change = (v[:, t] - (state * k[:, t, :, None]).sum(1)) * beta[:, t, None]
        state = state + k[:, t, :, None] * change[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", q[:, t], state))
    return torch.stack(outputs, dim=1).to(dtype)


def delta_rule_kernel(fault, q, k, v, beta, decay):
    out = np.zeros_like(v)
    for h, t in np.ndindex(q.shape[:2]):
        if t == 0 or (fault == "state lost between chunks" and t % 16 == 0):
            state = np.zeros((k.shape[-1], v.shape[-1]), np.float32)
        if fault != "no decay":
            state *= np.exp(decay[h, t])
        known = 0 if fault == "no correction" else k[h, t] @ state
        state += np.outer(beta[h, t] * k[h, t], v[h, t] - known)
        if fault == "narrow state":
            state = bfloat16(state)
        out[h, t] = q[h, t] @ state
    return out


def lstm_cell(x, h, c, w_ih, w_hh, b_ih, b_hh):
    gates = F.linear(x.float(), w_ih.float(), b_ih.float())
    gates = gates + F.linear(h.float(), w_hh.float(), b_hh.float())
    i, f, g, o = gates.chunk(4, dim=1)
    cell = f.sigmoid() * c.float() + i.sigmoid() * g.tanh()
    return {"h": (o.sigmoid() * cell.tanh()).to(x.dtype), "c": cell.to(x.dtype)}


def lstm_cell_kernel(fault, x, h, c, w_ih, w_hh, b_ih, b_hh):
    left, right = np.hstack([x, h]), np.hstack([w_ih, w_hh])
    if fault == "narrow operands (TF32)":
        left, right = ((m.view(np.int32) & -(2**13)).view(np.float32) for m in (left, right))
    gates = left @ right.T + (b_ih if fault == "one bias of two" else b_ih + b_hh)
    i, f, g, o = np.split(gates, 4, axis=1)
    if fault == "gates in another order":
        i, f = f, i
    cell = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return {"h": sigmoid(o) * (cell if fault == "no tanh" else np.tanh(cell)), "c": cell}


SUBJECTS = {
    "paged decoding": Subject(
        paged_decode,
        paged_decode_kernel,
        lambda rng: (
            normal(rng, q=(3, 8, 16), k_cache=(14, 16, 2, 16), v_cache=(14, 16, 2, 16))
            | {"table": rng.permutation(14)[:12].reshape(3, 4), "lengths": np.array([57, 21, 40])}
        ),
        {
            "one key too many": "wrong_mask extra_elements",
            "partial page skipped": "dropped_elements wrong_mask",
            "heads in turn": "wrong_layout",
            "output not rescaled": "missing_rescale",
        },
    ),
    "ALiBi and sinks": Subject(
        alibi_sinks,
        alibi_sinks_kernel,
        lambda rng: (
            normal(rng, q=(4, 40, 16), k=(4, 40, 16), v=(4, 40, 16), sinks=4)
            | {"slopes": 0.25 ** np.arange(1, 5)}
        ),
        {
            "no sink": "missing_step dropped_elements",
            "slopes reversed": "wrong_layout",
            "bias before scale": "wrong_step wrong_scale",
            "exp2 without log2(e)": "wrong_scale wrong_step",
        },
    ),
    "variable-length attention": Subject(
        varlen_attention,
        varlen_attention_kernel,
        lambda rng: (
            normal(rng, q=(75, 2, 16), k=(75, 2, 16), v=(75, 2, 16))
            | {"cu_seqlens": np.int32([0, 19, 56, 75])}
        ),
        {
            "scale of 1/d": "wrong_scale",
            "padded keys score 0": "bad_identity extra_elements wrong_mask",
            "last tile not launched": "unwritten_output",
        },
    ),
    "merging split attention": Subject(
        merge_splits,
        merge_splits_kernel,
        lambda rng: (
            normal(rng, parts=(5, 24, 32))
            | {"lse": rng.standard_normal((5, 24)) + np.linspace(0, 115, 24)}
        ),
        {
            "last split skipped": "dropped_elements",
            "maximum not subtracted": "intermediate_overflow",
        },
    ),
    "gated delta rule": Subject(
        delta_rule,
        delta_rule_kernel,
        lambda rng: (
            normal(rng, q=(2, 24, 16), v=(2, 24, 16))
            | {"k": rng.normal(0, 0.25, (2, 24, 16)), "beta": rng.random((2, 24))}
            | {"decay": -0.2 * rng.random((2, 24))}
        ),
        {
            "state lost between chunks": "dropped_elements",
            "no decay": "missing_step",
            "no correction": "missing_step",
            "narrow state": "narrow_accumulator narrow_intermediate",
        },
    ),
    "LSTM cell": Subject(
        lstm_cell,
        lstm_cell_kernel,
        lambda rng: (
            normal(rng, x=(12, 40), h=(12, 32), c=(12, 32), b_ih=128, b_hh=128)
            | {"w_ih": rng.normal(0, 0.15, (128, 40)), "w_hh": rng.normal(0, 0.15, (128, 32))}
        ),
        {
            "one bias of two": "missing_step",
            "gates in another order": "wrong_layout wrong_step",
            "no tanh": "missing_step",
            "narrow operands (TF32)": "narrow_intermediate",
        },
    ),
}
