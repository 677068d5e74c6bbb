"""The ops that `planted` has kernels for, as reference functions, and each way to spell a case."""

import numpy as np

import numtoolkit as nt


def wide(x):
    return x.astype(np.float64)


def log_softmax(x):
    shifted = wide(x) - wide(x).max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def softmax(x):
    weights = np.exp(wide(x) - wide(x).max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def logsumexp(x):
    top = wide(x).max(-1, keepdims=True)
    return np.squeeze(top + np.log(np.exp(wide(x) - top).sum(-1, keepdims=True)), -1)


def layer_norm(x, weight, bias):
    centred = wide(x) - wide(x).mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * weight + bias


def rms_norm(x, weight):
    return wide(x) / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + 1e-5) * weight


FUNCTIONS = {
    **{f.__name__: f for f in (softmax, log_softmax, logsumexp, layer_norm, rms_norm)},
    "sum": lambda x: wide(x).sum(-1),
    "mean": lambda x: wide(x).mean(-1),
    "norm1": lambda x: abs(wide(x)).sum(-1),
    "norm2": lambda x: np.sqrt((wide(x) ** 2).sum(-1)),
    "var": lambda x: wide(x).var(-1),
    "softmax_grad": lambda dy, y: y * (dy - (wide(dy) * y).sum(-1, keepdims=True)),
    "log_softmax_grad": lambda dy, y: dy - np.exp(wide(y)) * wide(dy).sum(-1, keepdims=True),
    "matmul": lambda a, b: wide(a) @ wide(b),
    "max": lambda x: x.max(-1),
    "min": lambda x: x.min(-1),
    "absmax": lambda x: abs(x).max(-1),
    "argmax": lambda x: x.argmax(-1),
}


def as_op(op, inputs, actual):
    return nt.Case(op, inputs, actual, **({} if op == "matmul" else {"axis": -1}))


def as_function(op, inputs, actual):
    return nt.Case(FUNCTIONS[op], inputs, actual)


def with_reshapes(op, inputs, actual):
    def reshaping(**tensors):
        again = {name: x.reshape(-1).reshape(x.shape) for name, x in tensors.items()}
        return FUNCTIONS[op](**again).reshape(-1)

    return nt.Case(reshaping, inputs, actual.reshape(-1))


SPELLINGS = as_op, as_function, with_reshapes
