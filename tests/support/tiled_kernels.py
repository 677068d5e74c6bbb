"""Healthy kernels as a GPU runs them: float32 inside, in tiles, with products' operands narrow.

Each takes NumPy arrays of one type, and returns that type.
"""

import numpy as np

F32 = np.float32
TILE = 32


def wide(*arrays):
    return [x.astype(F32) for x in arrays]


def tiles(length):
    return [slice(start, start + TILE) for start in range(0, length, TILE)]


def row_sums(x):
    """Each of 32 lanes adds its share in order, and a tree joins them."""
    padded = np.pad(x, ((0, 0), (0, -x.shape[1] % TILE)))
    lanes = padded.reshape(len(x), -1, TILE).cumsum(1, F32)[:, -1]
    while lanes.shape[1] > 1:
        lanes = np.add(*np.split(lanes, 2, 1))
    return lanes


def product(a, b, dtype):
    a, b = wide(a.astype(dtype), b.astype(dtype))
    return sum(a[:, part] @ b[part] for part in tiles(len(b)))


def _scores(q, k, bias, keys):
    return product(q, k[keys].T, q.dtype) * F32(q.shape[1] ** -0.5) + bias[:, keys].astype(F32)


def _online(q, k, v, bias):
    top, total = np.full((len(q), 1), -np.inf, F32), np.zeros((len(q), 1), F32)
    out = np.zeros((len(q), v.shape[1]), F32)
    for keys in tiles(len(k)):
        scores = _scores(q, k, bias, keys)
        before, top = top, np.maximum(top, scores.max(1, keepdims=True))
        shift = np.where(np.isinf(top), 0, top)
        weights, rescale = np.exp(scores - shift), np.exp(before - shift)
        total = total * rescale + row_sums(weights)
        out = out * rescale + product(weights, v[keys], q.dtype)
    inverse = 1 / np.where(total == 0, 1, total)
    return (out * inverse).astype(q.dtype), shift, inverse


def attention(q, k, v, bias):
    return _online(q, k, v, bias)[0]


def attention_backward(q, k, v, bias, grad_output):
    out, shift, inverse = _online(q, k, v, bias)
    dtype, scale = q.dtype, F32(q.shape[1] ** -0.5)
    average = row_sums(np.multiply(*wide(out, grad_output)))
    dq, dk, dv = (np.zeros(x.shape, F32) for x in (q, k, v))
    for keys in tiles(len(k)):
        weights = np.exp(_scores(q, k, bias, keys) - shift) * inverse
        dv[keys] = product(weights.T, grad_output, dtype)
        of_scores = weights * (product(grad_output, v[keys].T, dtype) - average)
        dq += product(of_scores, k[keys], dtype)
        dk[keys] = product(of_scores.T, q, dtype)
    return {"q": (dq * scale).astype(dtype), "k": (dk * scale).astype(dtype), "v": dv.astype(dtype)}


def _normalised(x):
    share = F32(1 / x.shape[1])
    centred = x - row_sums(x) * share
    inverse = 1 / np.sqrt(row_sums(centred * centred) * share + F32(1e-5))
    return centred * inverse, inverse


def layer_norm(x, weight):
    return (_normalised(x.astype(F32))[0] * weight.astype(F32)).astype(x.dtype)


def layer_norm_backward(x, weight, grad_output):
    (normal, inverse), (scale, grad) = _normalised(x.astype(F32)), wide(weight, grad_output)
    scaled, count = grad * scale, F32(x.shape[1])
    dx = (scaled - (row_sums(scaled) + normal * row_sums(scaled * normal)) / count) * inverse
    return {"x": dx.astype(x.dtype), "weight": (grad * normal).sum(0).astype(x.dtype)}


def rms_norm(x, weight):
    row, scale = wide(x, weight)
    inverse = 1 / np.sqrt(row_sums(row * row) / F32(x.shape[1]) + F32(1e-5))
    return (row * (inverse * scale)).astype(x.dtype)


def _log_total(x):
    top, total = np.full((len(x), 1), -np.inf, F32), F32(0)
    for part in tiles(x.shape[1]):
        before, top = top, np.maximum(top, x[:, part].max(1, keepdims=True))
        total = total * np.exp(before - top) + row_sums(np.exp(x[:, part] - top))
    return top + np.log(total)


def cross_entropy(x, target):
    logits = x.astype(F32)
    return (_log_total(logits)[:, 0] - logits[np.arange(len(x)), target]).astype(x.dtype)


def cross_entropy_backward(x, target, grad_output):
    logits, grad = wide(x, grad_output)
    errors = np.exp(logits - _log_total(logits)) - (np.arange(x.shape[1]) == target[:, None])
    return {"x": (errors * grad[:, None]).astype(x.dtype)}


def mlp(x, gate, up, down):
    opened, raised = product(x, gate, x.dtype), product(x, up, x.dtype)
    with np.errstate(over="ignore"):
        hidden = opened * raised / (1 + np.exp(-opened))
    return product(hidden, down, x.dtype).astype(x.dtype)


def cumsum(x):
    sums, carry = x.astype(F32), F32(0)
    for part in tiles(x.shape[1]):
        sums[:, part] = sums[:, part].cumsum(1) + carry
        carry = sums[:, part][:, -1:]
    return sums.astype(x.dtype)


def recurrence(x, decay):
    """`state = decay * state + x` down the rows, by doubling the reach of each step."""
    states, factors = wide(x, decay)
    for reach in 2 ** np.arange(len(x).bit_length()):
        states[reach:] += factors[reach:] * states[:-reach]
        factors[reach:] = factors[reach:] * factors[:-reach]
    return states.astype(x.dtype)
