"""Scaled dot-product attention, in the nodes that a traced reference has."""

import math
import numbers

import numpy as np

from numtoolkit._errors import InputError, checked_count
from numtoolkit._graph import build, composites
from numtoolkit._graph.nodes import Node, apply
from numtoolkit._ops.definition import built_in_program, step_named

_SHAPE = "(batch, heads, length, dim)"


@built_in_program
def attention(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Node:
    _check_shapes(q, k, v)
    _check_settings(causal, scale, window, softcap)
    groups = q.shape[1] // k.shape[1]
    with step_named("k, repeated for each head of q"):
        k = composites.repeated(k, 1, groups)
    with step_named("v, repeated for each head of q"):
        v = composites.repeated(v, 1, groups)
    with step_named("q @ k.T"):
        scores = composites.matmul(q, build.transpose(k))
    with step_named("scores * scale"):
        scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        with step_named("softcap * tanh(scores / softcap)"):
            scores = softcap * apply("tanh", scores / softcap)
    first = 0 if causal == "top_left" else k.shape[2] - q.shape[2]
    if causal:
        with step_named("where(key > query, -inf, scores)"):
            queries, keys = _positions(scores, first)
            scores = apply("where", keys > queries, -math.inf, scores)
    if window is not None:
        with step_named("where(key <= query - window, -inf, scores)"):
            queries, keys = _positions(scores, first)
            scores = apply("where", keys <= queries - window, -math.inf, scores)
    if mask is not None:
        scores = _masked(scores, mask)
    with step_named("softmax(scores)"):
        weights = composites.softmax(scores, -1, guarded=True)
    with step_named("weights @ v"):
        return composites.matmul(weights, v)


def _positions(scores: Node, first: int) -> tuple[Node, Node]:
    return build.positions(scores.shape[2], 0, 2, first), build.positions(scores.shape[3], 1, 2)


def _masked(scores: Node, mask: Node) -> Node:
    pairs = zip(reversed(mask.shape), reversed(scores.shape), strict=False)
    if mask.ndim > scores.ndim or any(have not in (1, want) for have, want in pairs):
        padding = scores.shape[0], 1, 1, scores.shape[3]
        raise InputError(
            f"`mask` has shape {mask.shape}, but must broadcast to (batch, heads, queries, keys), "
            f"which is {scores.shape}. A mask of padding is {padding}."
        )
    assert mask.format is not None
    if mask.format.is_bool:
        with step_named("where(~mask, -inf, scores)"):
            return apply("where", apply("not", mask), -math.inf, scores)
    if mask.format.is_integer:
        raise InputError(
            f"`mask` is {mask.format}, which could mean either kind of mask. Cast it to bool, true "
            "for the keys that are seen, or to a float type to have it added to the scores."
        )
    with step_named("scores + mask"):
        return scores + mask


def _check_shapes(q: Node, k: Node, v: Node) -> None:
    for name, x in {"q": q, "k": k, "v": v}.items():
        if x.ndim != 4 or not all(x.shape[1::2]):
            raise InputError(
                f"`{name}` has shape {x.shape}, but must be {_SHAPE}. Reshape it, with 1 for a "
                "single batch or head."
            )
    batch, heads, _, dim = q.shape
    order = f"Each is {_SHAPE}; transpose any that has its length before its heads."
    if (k.shape[0], k.shape[3]) != (batch, dim) or heads % k.shape[1]:
        raise InputError(
            f"`k` has shape {k.shape}, but with `q` of shape {q.shape} it must be ({batch}, heads, "
            f"length, {dim}), with heads that divide {heads}. {order}"
        )
    if v.shape[:3] != k.shape[:3]:
        raise InputError(
            f"`v` has shape {v.shape}, but with `k` of shape {k.shape} it must be "
            f"{(*k.shape[:3], v.shape[3])}. {order}"
        )


def _check_settings(causal: object, scale: object, window: object, softcap: object) -> None:
    if not (isinstance(causal, int | str | np.bool_) and causal in (False, True, "top_left")):
        raise InputError(
            f"causal={causal!r} must be False, True (the last query meets the last key) or "
            "'top_left' (the first meets the first)."
        )
    for name, value, least in (("scale", scale, -math.inf), ("softcap", softcap, 0)):
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if value is not None and not (is_number and math.isfinite(value) and value >= least):  # type: ignore[arg-type,operator]
            kind = "a finite number" if least else "a finite number, and not negative"
            raise InputError(f"{name}={value!r} must be {kind}. Leave it out for the default.")
    if window is not None:
        checked_count("window", window)
