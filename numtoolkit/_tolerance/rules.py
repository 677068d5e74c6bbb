"""The pass rules of the test frameworks. docs/tolerances.md lists them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._floats.arrays import EXTENDED
from numtoolkit._floats.formats import BFLOAT16, FLOAT32, FLOAT64, Format
from numtoolkit._floats.rounding import encode, round_to
from numtoolkit._graph.program import SINGLE

# (rtol, atol) for an output of each of these types, and then for any other.
_TYPES = ("float16", "bfloat16", "float32", "float64")
_PAIRS: dict[str, list[tuple[float, float]]] = {
    "numpy": [(1e-7, 0)] * 5,
    "tvm": [(1e-7, 1e-7)] * 5,
    "polygraphy": [(1e-5, 1e-5)] * 5,
    "onnx": [(1e-3, 1e-7), (2**-6, 1e-7), (1e-3, 1e-7), (1e-3, 1e-7), (1e-3, 1e-7)],
    "torch": [(1e-3, 1e-5), (1.6e-2, 1e-5), (1.3e-6, 1e-5), (1e-7, 1e-7), (0, 0)],
    "jax": [(1e-3, 1e-3), (1e-2, 1e-2), (1e-6, 1e-6), (1e-15, 1e-15), (0.1, 0.1)],
    "onnxruntime": [(1e-3, 2.5e-3), (1e-2, 2e-2), (1e-4, 1e-5), (1e-5, 1e-5), (0, 0)],
    "onnxruntime_training": [(1e-3, 5e-3), (1e-2, 2e-2), (1e-4, 1e-3), (1e-5, 1e-5), (0, 0)],
    "ck": [(1e-3, 1e-3), (0.1, 1e-3), (1e-5, 3e-6), (1e-5, 3e-6), (1e-3, 1e-3)],
}
_COARSEST = {
    ("jax", "float4_e2m1fn"): (1, 1),
    ("jax", "float8_e8m0fnu"): (1, 1),
    ("ck", "float4_e2m1fn"): (0.5, 0.5),
}
_EXACT_FOR_INTEGERS = ("torch", "jax", "onnxruntime", "onnxruntime_training", "ck")
_FAILS_NAN = ("torch", "ck", "polygraphy")
_FAILS_INFINITY = ("ck", "polygraphy")


class RuleTally(NamedTuple):
    """What a rule needs to know of one part of a tensor."""

    failures: int = 0
    size: int = 0
    error_norm: float = 0.0
    largest: float = 0.0

    @classmethod
    def of(cls, parts: Iterable["RuleTally"]) -> "RuleTally":
        failures, sizes, norms, largest = zip(*parts, strict=True)
        return cls(sum(failures), sum(sizes), math.hypot(*norms), max(largest))


@dataclass(frozen=True)
class Rule:
    words: str
    kind: Literal["sum", "either", "steps", "rms"]
    rtol: float  # or the steps allowed, or the limit on the RMS error over the largest value
    atol: float = 0.0
    nan_passes: bool = True
    infinity_passes: bool = True
    counted_in: Format = FLOAT32  # for "steps"

    @np.errstate(all="ignore")
    def tally(self, actual: np.ndarray, expected: np.ndarray) -> RuleTally:
        """Return the tally of a part. A rule on the whole RMS fails only non-finite elements."""
        is_long = any(x.dtype in (EXTENDED, np.int64, np.uint64) for x in (actual, expected))
        carrier = EXTENDED if is_long else np.dtype(float)
        a, e = np.asarray(actual, carrier), np.asarray(expected, carrier)
        error = np.abs(a - e)
        if self.kind == "sum":
            close = error <= self.atol + self.rtol * np.abs(e)
        elif self.kind == "either":
            close = (error <= self.atol) | (error <= self.rtol * np.abs(e))
        elif self.kind == "steps":
            close = np.abs(_rank(a, self.counted_in) - _rank(e, self.counted_in)) <= self.rtol
        else:
            close = np.isfinite(error)
        agrees = (np.isnan(a) & np.isnan(e) & self.nan_passes) | ((a == e) & self.infinity_passes)
        failures = int(np.count_nonzero(~np.where(np.isfinite(a) & np.isfinite(e), close, agrees)))
        if self.kind != "rms" or failures:
            return RuleTally(failures, a.size)
        largest = float(max(np.abs(a).max(initial=0), np.abs(e).max(initial=0)))
        norm = largest * float(np.linalg.norm(error / (largest or 1)))  # lest a square overflow
        return RuleTally(0, a.size, norm, largest)

    def accepts(self, tally: RuleTally) -> bool:
        limit = self.rtol * tally.largest * math.sqrt(tally.size)
        return not tally.failures and tally.error_norm <= limit

    def passes(self, actual: np.ndarray, expected: np.ndarray) -> bool:
        return self.accepts(self.tally(actual, expected))


def _rank(values: np.ndarray, fmt: Format) -> np.ndarray:
    """Return each number's place among those of `fmt`, counted from zero."""
    bits = np.asarray(encode(round_to(np.abs(values), fmt), fmt)).view(fmt.bit_pattern)
    return np.asarray(np.copysign(bits.astype(np.longdouble), values))


def pair_rule(rtol: float, atol: float) -> Rule:
    return Rule(f"rtol={rtol:g}, atol={atol:g}", "sum", rtol, atol)


def rule_for(tolerance: str | tuple[float, float], case: Case, output: str = SINGLE) -> Rule:
    """Return the rule that a checked `tolerance` means for this case's output type."""
    if not isinstance(tolerance, str):
        return pair_rule(*tolerance)
    name, (shape, fmt) = tolerance, case._type_of(output)
    if (library := name.removesuffix("_unscaled")) in _PAIRS:
        dtype = fmt.dtype.name
        usual = _PAIRS[library][_TYPES.index(dtype) if dtype in _TYPES else -1]
        rtol, atol = _COARSEST.get((library, dtype), usual)
        if fmt.is_integer and library in _EXACT_FOR_INTEGERS:
            rtol, atol = 0, 0
        if name == "jax":  # check_close scales both by the number of elements
            rtol, atol = (limit * math.prod(shape) for limit in (rtol, atol))
        kind: Literal["sum", "either"] = "either" if name == "polygraphy" else "sum"
        words = f"{name}'s rtol={rtol:g}{' or' if kind == 'either' else ','} atol={atol:g}"
        return Rule(words, kind, rtol, atol, name not in _FAILS_NAN, name not in _FAILS_INFINITY)
    if fmt.is_integer:
        return Rule(f"{name}'s exact match", "sum", 0)
    if name == "gtest":
        counted_in = FLOAT64 if fmt is FLOAT64 else FLOAT32
        words = f"gtest's 4 steps of {counted_in}"
        return Rule(words, "steps", 4, nan_passes=False, counted_in=counted_in)
    limit = 80 * fmt.epsilon if name == "miopen" else _driver_limit(case, fmt)
    words = f"{name}'s limit of {limit:.3g} on the RMS error over the largest value"
    return Rule(words, "rms", limit, nan_passes=False, infinity_passes=False)


def _driver_limit(case: Case, fmt: Format) -> float:
    is_narrow = fmt.precision < FLOAT32.precision
    if "softmax" in case.op:
        return 0.4 if fmt is BFLOAT16 else 5e-2 if is_narrow else 1e-3
    return 6e-4 if is_narrow else 1.8e-3 if case.op == "norm2" and fmt is FLOAT32 else 1.5e-4
