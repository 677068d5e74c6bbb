"""Kernels with one planted fault each, written without the package."""

import numpy as np


def log_softmax_grad_narrow_on_long_rows(dy, y):
    """Rows past 2048 go to a second kernel, whose 256 lanes and tree add in float16."""
    length = dy.shape[-1]
    if length <= 2048:
        total = dy.astype(np.float32).sum(-1, keepdims=True)
    else:
        padded = np.zeros((*dy.shape[:-1], -(-length // 256) * 256), np.float16)
        padded[..., :length] = dy
        total = np.zeros((*dy.shape[:-1], 256), np.float16)
        for start in range(0, length, 256):
            total += padded[..., start : start + 256]
        while (half := total.shape[-1] // 2) > 0:
            total = total[..., :half] + total[..., half:]
    dx = dy.astype(np.float32) - np.exp(y.astype(np.float32)) * total.astype(np.float32)
    return dx.astype(np.float16)


def sum_skipping_the_partial_tile(x):
    length = x.shape[-1]
    return x[..., : length // 256 * 256 or length].sum(-1)


def max_comparing_in_float32(x):
    return x.flat[np.argmax(x.astype(np.float32))]


def max_ignoring_a_lane(lane, lanes=128):
    def kernel(x):
        return np.where(np.arange(x.shape[-1]) % lanes == lane, -np.inf, x).max(-1)

    return kernel


def uniform(shape, dtype=np.float32, low=-1.0, high=1.0, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(dtype)
