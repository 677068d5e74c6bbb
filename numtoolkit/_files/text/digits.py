"""Whether printed digits pin down the bits, and if not, how far off a value may be.

A printer keeps a fixed count of decimals (%f, PyTorch), a fixed count of significant digits (%g,
%e), or as few digits as identify the value (Python; NumPy too, but eight decimals at most). The
text does not say which, so that is inferred from all of a tensor's numbers together.
"""

import re
from dataclasses import dataclass

import numpy as np

from numtoolkit._floats.formats import FLOAT64, Format
from numtoolkit._floats.printed import Uncertainty
from numtoolkit._floats.rounding import round_to, spacing

_NUMPY_DECIMALS = (8, 6)  # its limit by default, and in the messages of np.testing
_COINCIDENCE = 0.05
_SAMPLE = 1000  # tokens enough to tell one printer from another
_BLOCK = 1 << 14  # values that stay in the cache
_MOST_DECIMALS = 400
_POWERS_OF_TEN = np.array([float(f"1e{power}") for power in range(-_MOST_DECIMALS, 310)])


@dataclass(frozen=True)
class _Digits:
    decimals: int  # the finest decimal place in any number
    significant: int  # the most significant digits in any number
    is_padded: bool  # some number ends in a zero that says nothing of its value
    is_scientific: bool  # every number has an exponent

    @classmethod
    def of(cls, tokens: list[str]) -> "_Digits":
        decimals, significant, is_padded = -400, 0, False
        for token in tokens:
            mantissa, _, exponent = token.partition("e")
            whole, _, fraction = mantissa.partition(".")
            is_padded = is_padded or (len(fraction) > 1 and fraction[-1] == "0")
            decimals = max(decimals, len(fraction) - int(exponent or 0))
            significant = max(significant, len((whole + fraction).lstrip("+-0")))
        decimals = min(max(decimals, -308), _MOST_DECIMALS)
        return cls(decimals, significant, is_padded, all("e" in token for token in tokens))

    def last_place(self, sizes: np.ndarray) -> np.ndarray:
        """Under whichever of the two fixed rules is the coarser."""
        powers = np.maximum(np.floor(np.log10(sizes)) + 1 - self.significant, -self.decimals)
        return _POWERS_OF_TEN[powers.astype(int) + _MOST_DECIMALS]


def uncertainty_of(
    tokens: list[str], shown: np.ndarray, fmt: Format, writer: str, decimals: int | None = None
) -> Uncertainty | None:
    """How far the true values may be from `shown` rounded to `fmt`; None if they are those.

    `decimals` is where the printer stopped, if that is known.
    """
    shown = np.abs(shown)
    telling = _telling(tokens, shown)
    if not telling:
        return None
    digits = _Digits.of(telling) if decimals is None else _Digits(decimals, 400, True, False)
    shown = shown[np.isfinite(shown)]
    if writer != "unknown" or digits.is_scientific or not digits.is_padded:
        shown = shown[shown != 0]  # these printers would have shown a tiny value with an exponent
    with np.errstate(all="ignore"):
        blocks = (shown[start : start + _BLOCK] for start in range(0, len(shown), _BLOCK))
        doubts = [doubt for block in blocks if (doubt := _doubt(digits, block, fmt))]
        if not doubts or _is_complete(digits, shown, fmt, writer):
            return None
    return Uncertainty(max(d.absolute for d in doubts), max(d.relative for d in doubts))


def _doubt(digits: _Digits, shown: np.ndarray, fmt: Format) -> Uncertainty | None:
    """None if no neighbour of any value would be printed as it is."""
    stored, place = round_to(shown, fmt), digits.last_place(shown)
    reach = place * 0.500001  # a hair over half, so that a tie counts
    gap_above = (stored - shown) + spacing(stored, fmt)
    gap_below = (shown - stored) + spacing(stored * (1 - FLOAT64.unit_roundoff), fmt)
    is_open = np.minimum(gap_above, gap_below) <= reach
    if not is_open.any():
        return None
    distance = reach + np.abs(stored - shown)
    is_relative = is_open & (stored > 0)
    is_relative &= digits.is_scientific | (place > 2 * 10.0**-digits.decimals)
    return Uncertainty(
        absolute=float(distance[is_open & ~is_relative].max(initial=0)),
        relative=float((distance[is_relative] / stored[is_relative]).max(initial=0)),
    )


def _telling(tokens: list[str], sizes: np.ndarray) -> list[str]:
    """The decimal tokens that show how all were printed. Any left out only widen the doubt."""
    chosen = np.flatnonzero(np.isfinite(sizes))
    if len(chosen) > _SAMPLE:
        smallest = np.where(sizes > 0, sizes, np.inf).argmin()  # under %g, it has the most decimals
        fractions = np.flatnonzero(np.floor(sizes) < sizes)
        spread = (part[:: len(part) // _SAMPLE + 1] for part in (chosen, fractions))
        chosen = np.concatenate([*spread, [smallest]])
    some = [*(tokens[index] for index in chosen), max(tokens, key=len, default="nan")]
    return [token for token in some if not re.search("[xn]", token)]


def _is_complete(digits: _Digits, shown: np.ndarray, fmt: Format, writer: str) -> bool:
    """Whether the printer stopped because it had said everything, and not at a limit."""
    if writer == "torch":
        return digits.decimals <= 0 and not digits.is_scientific  # only whole numbers print so
    is_aligned = writer == "numpy" and digits.is_scientific  # all are as long as the longest
    if digits.is_padded and not is_aligned:
        return False
    if digits.significant <= 2 or (digits.significant == 3 and digits.decimals <= 2):
        return True  # typed in: nobody prints a dump so short
    stored = round_to(shown, fmt)
    # A decimal of d places is a binary fraction only if it is a multiple of 2^-d.
    scaled = np.ldexp(shown, max(digits.decimals, 0))
    if digits.decimals < 16 and ((np.floor(scaled) == scaled) & (stored == shown)).all():
        return True
    kept = digits.significant - 1 if digits.is_scientific else digits.decimals
    if (writer == "numpy" and kept in _NUMPY_DECIMALS) or not issubclass(fmt.dtype.type, np.number):
        return False
    shown, stored, place = shown[:_SAMPLE], stored[:_SAMPLE], digits.last_place(shown[:_SAMPLE])
    if not (is_aligned or (stored.astype(fmt.dtype).astype(str).astype(float) == shown).all()):
        return False
    # Each is as short as can be. But a value's shortest form ends by a given place only with the
    # chance spacing / place, so many numbers that all just reach that place were cut there.
    reaches_limit = np.rint(shown / place) % 10 != 0
    chances = np.minimum(spacing(stored, fmt) / place, 1)
    return bool(chances[reaches_limit].prod() > _COINCIDENCE)
