"""Cases of functions to draw. Each kernel is written apart from its reference."""

import numpy as np

import numtoolkit as nt

MARKUP = '</div><img src=x onerror="alert(1)"> ``` $x$ | {{ 7 * 7 }}'


def drawn(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def attention(q, k, v, places):
    # </div><img src=x onerror="alert(1)"> ``` $x$ | {{ 7 * 7 }}
    q, k, v = (x.astype(np.float32) for x in (q, k, v))
    scores = np.where(places > places[:, None], -np.inf, q @ k.mT / 4)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    total = weights.sum(-1, keepdims=True)
    return {"out": (weights @ v / total).astype(np.float16), MARKUP: (q * k).sum(-1)}


def flash(extra_keys=0, **more):
    """It rounds its weights to float16, as a correct kernel may."""
    q, k, v = drawn(3, 2, 24, 16, dtype=np.float16)
    scores = np.einsum("hqd,hkd->hqk", q, k, dtype=float)
    weights = np.tril(np.exp(scores / 4), extra_keys)
    out = weights.astype(np.float16).astype(float) @ v / weights.sum(-1)[..., None]
    actual = {"out": out.astype(np.float16), MARKUP: np.einsum("hqq->hq", scores).astype("f4")}
    return nt.Case(attention, {"q": q, "k": k, "v": v, "places": np.arange(24)}, actual, **more)


def _gate(x):
    return np.tanh(x * 3)


def gated(x, y):
    return _gate(x) * y


def wrong_in_a_helper():
    x, y = drawn(2, 6, 20)
    return nt.Case(gated, {"x": x, "y": y}, np.tanh(x * 6) * y)


def awkward_functions():
    x, y = drawn(2, 6, 20)
    typed = eval("lambda x: np.tanh(x * 3)")
    after = np.float32([*np.exp(x[0, :3]), 9])
    stray = nt.Destination(0 * after, after, (3,))

    def top(x):
        return np.sort(x)[:, -3:], np.argsort(x)[:, -3:], x > 0

    def mixed(x):
        return x.sum(), x[:0], x.max(1), x * 2, x + 1, x - 1

    best, places, signs = top(x)
    parts = [np.float32(7), *mixed(x)[1:]]
    gradient = {"x": y * np.exp(x) * 2}
    return {
        "healthy": flash(),
        "with a tolerance": flash(1, tolerance="torch", expected=flash().actual),
        "no listing": nt.Case(typed, {"x": x}, np.tanh(x * 6)),
        "integers": nt.Case(top, {"x": x}, (best, places[:, ::-1], signs)),
        "truth values": nt.Case(top, {"x": x}, (None, None, ~signs)),
        "scalar, empty and many": nt.Case(mixed, {"x": x}, parts),
        "empty": nt.Case(gated, {"x": x[:0], "y": y[:0]}, x[:0]),
        "all NaN": nt.Case(gated, {"x": x, "y": y}, x * np.nan),
        "backward": nt.Case(nt.backward("exp"), {"x": x, "grad_output": y}, gradient),
        "stray write": nt.Case(lambda x: np.exp(x), {"x": x[0, :3]}, destination=stray),
    }
