"""How each elementwise op passes on its operands' errors, and what it adds of its own."""

import functools
from typing import Any

import numpy as np

from numtoolkit._floats.arrays import Array, total
from numtoolkit._graph.primitives import ELEMENTWISE


def own_error(op: str, value: Array, operands: list[Array], unit: float) -> Array:
    """What an op inside a kernel may add; for an exact op, what holding its result does."""
    allowance = ELEMENTWISE[op].allowance
    return unit * (abs(value) if allowance is None else allowance(value, *operands))


def inherited_error(
    xp: Any, op: str, value: Array, operands: list[Array], errors: list[Array | None]
) -> Array | None:
    """How far the exact op moves when each operand moves by its error."""
    if all(error is None for error in errors):
        return None
    if op in ("mul", "fma"):
        a, b = (abs(operand) for operand in operands[:2])
        first = None if errors[0] is None else errors[0] * total(b, errors[1])
        return total(first, None if errors[1] is None else errors[1] * a, *errors[2:])
    if op == "div":
        if errors[1] is None:
            return errors[0] / abs(operands[1])
        least = _least(xp, operands[1], errors[1])
        moved = total(errors[0], abs(value) * errors[1])
        # A divisor that a whole row shares is inverted once.
        return moved * (1 / least) if least.size < moved.size else moved / least
    if op in ("equal", "less"):  # 1 where the comparison could go either way
        return (abs(operands[0] - operands[1]) < total(*errors)).astype(value.dtype)
    if op == "where":
        doubt, if_true, if_false = (0.0 if error is None else error for error in errors)
        chosen = xp.where(operands[0] != 0, if_true, if_false)
        return xp.where(doubt > 0, abs(operands[1] - operands[2]) + if_true + if_false, chosen)
    if op in ("maximum", "minimum"):
        return functools.reduce(xp.fmax, [error for error in errors if error is not None])
    if op in ("add", "sub", "neg", "abs", "copy", "flush", "mod"):
        return total(*errors)
    if op in ("finite", "square", "exp", "exp2", "tanh", "sqrt", "rsqrt", "log", "log2"):
        return _through_function(xp, op, value, operands[0], errors[0])
    return moved_by(xp, op, value, operands, errors)


def moved_by(
    xp: Any, op: str, value: Array, operands: list[Array], errors: list[Array | None]
) -> Array:
    """The same for any op, from its values at the two ends of each operand's range."""

    def at(place: int, offset: Array) -> Array:
        shifted = [*operands[:place], operands[place] + offset, *operands[place + 1 :]]
        return xp.fmax(abs(ELEMENTWISE[op].compute(xp, *shifted) - value), 0.0)

    uncertain = ((place, error) for place, error in enumerate(errors) if error is not None)
    return total(*(xp.maximum(at(place, error), at(place, -error)) for place, error in uncertain))


def _through_function(xp: Any, op: str, value: Array, operand: Array, error: Array) -> Array:
    if op == "finite":
        return xp.where(xp.isfinite(operand), error, 0.0)
    if op == "square":
        return (2 * abs(operand) + error) * error
    if op in ("exp", "exp2"):
        return value * (error * (1 + error))
    if op == "tanh":
        return error * xp.minimum(1 - value * value + error, 1.0)
    least = _least(xp, operand, error)
    if op == "sqrt":
        return xp.fmin(error / (value + xp.sqrt(least)), xp.sqrt(error))
    if op == "rsqrt":
        return value * error / (2 * least)
    return error / least / (np.log(2) if op == "log2" else 1)


def _least(xp: Any, operand: Array, error: Array) -> Array:
    """The smallest magnitude that the operand could have."""
    return xp.maximum(abs(operand) - error, 0.0)
