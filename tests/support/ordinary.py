"""Every op as an engineer would write it in NumPy, in float32 (float64 for float64 data)."""

import numpy as np


def _softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _logsumexp(x, axis):
    top = x.max(axis, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    return np.squeeze(top + np.log(np.exp(x - top).sum(axis, keepdims=True)), axis)


def _layer_norm(x, axis):
    centred = x - x.mean(axis, keepdims=True)
    return centred / np.sqrt((centred**2).mean(axis, keepdims=True) + 1e-5)


FORMULAS = {
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "softmax_grad": lambda dy, y, axis: y * (dy - (dy * y).sum(axis, keepdims=True)),
    "log_softmax_grad": lambda dy, y, axis: dy - np.exp(y) * dy.sum(axis, keepdims=True),
    "sum": lambda x, axis: x.sum(axis),
    "prod": lambda x, axis: x.prod(axis),
    "mean": lambda x, axis: x.mean(axis),
    "norm1": lambda x, axis: abs(x).sum(axis),
    "norm2": lambda x, axis: np.sqrt((x * x).sum(axis)),
    "min": lambda x, axis: x.min(axis),
    "max": lambda x, axis: x.max(axis),
    "absmax": lambda x, axis: abs(x).max(axis),
    "argmin": lambda x, axis: x.argmin(axis),
    "argmax": lambda x, axis: x.argmax(axis),
    "argabsmax": lambda x, axis: abs(x).argmax(axis),
    "cast": lambda x, axis: x,
    "sqrt": lambda x, axis: np.sqrt(x),
    "rsqrt": lambda x, axis: 1 / np.sqrt(x),
    "exp": lambda x, axis: np.exp(x),
    "log": lambda x, axis: np.log(x),
    "tanh": lambda x, axis: np.tanh(x),
    "div": lambda x, y, axis: x / y,
    "var": lambda x, axis: x.var(axis),
    "logsumexp": _logsumexp,
    "layer_norm": _layer_norm,
    "rms_norm": lambda x, axis: x / np.sqrt((x * x).mean(axis, keepdims=True) + 1e-5),
    "matmul": lambda a, b, axis: a @ b,
}


def ordinary_kernel(op, axis, to, **inputs):
    wide = {n: t if t.dtype == np.float64 else t.astype(np.float32) for n, t in inputs.items()}
    with np.errstate(all="ignore"):
        return np.asarray(FORMULAS[op](**wide, axis=axis)).astype(to)
