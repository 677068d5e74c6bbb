"""Reductions with many results, which read each element once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numtoolkit._floats.arrays import Array, Shape

# Lists of terms to add, and of sizes of which to keep the largest. No size is negative or NaN.
Statistics = tuple[list[Array], list[Array]]


def in_groups(values: Array, length: int, padding: Array = 0) -> Array:
    flat = values.ravel()
    filler = np.asarray(padding, flat.dtype)
    return jnp.pad(flat, (0, -flat.size % length), constant_values=filler).reshape(-1, length)


def tally(measure: Callable[[Any], Statistics], elements: Any, axes: Shape) -> Statistics:
    """Reduce what `measure` makes of a tree of arrays. It must make zeros of zeros.

    XLA counts a step once for each result that needs it, and would rather store it than pay that
    price. So `measure` is hidden inside the reduction: an operand holds an element that is yet to
    be measured, beside the totals so far.
    """
    if not axes:
        return measure(elements)

    def joined(a: Statistics, b: Statistics) -> Statistics:
        larger = [jnp.where(x > y, x, y) for x, y in zip(a[1], b[1], strict=True)]
        return list(map(jnp.add, a[0], b[0])), larger

    def settled(operand: tuple[Any, Statistics]) -> Statistics:
        return joined(measure(operand[0]), operand[1])

    def merge(a: Any, b: Any) -> Any:
        return nothing[0], joined(settled(a), settled(b))

    totals = jax.tree.map(jnp.zeros_like, jax.eval_shape(measure, elements))
    nothing = jax.tree.map(lambda array: array.dtype.type(0), (elements, totals))
    return settled(jax.lax.reduce((elements, totals), nothing, merge, axes))
