"""Whether printed digits pin down the bits, and if not, how far off a value may be.

A printer keeps a fixed count of decimals (%f, PyTorch), a fixed count of significant digits (%g,
%e), or as few digits as identify the value (Python; NumPy too, but eight decimals at most). The
text does not say which, so that is inferred from all of a tensor's numbers together.
"""

from dataclasses import dataclass

import numpy as np

from numtoolkit._floats.formats import Format
from numtoolkit._floats.printed import Uncertainty
from numtoolkit._floats.rounding import round_to, spacing

_NUMPY_DECIMALS = (8, 6)  # its limit by default, and in the messages of np.testing
_COINCIDENCE = 0.05
_SAMPLE = 1000  # tokens enough to tell one printer from another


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
        return cls(
            min(max(decimals, -308), 400), significant, is_padded, all("e" in t for t in tokens)
        )


def uncertainty_of(
    tokens: list[str], shown: np.ndarray, fmt: Format, writer: str
) -> Uncertainty | None:
    """How far the true values may be from `shown` rounded to `fmt`; None if they are those."""
    is_decimal = np.isfinite(shown) & np.array(["x" not in token for token in tokens], bool)
    if not is_decimal.any():
        return None
    digits = _Digits.of([token for token, keep in zip(tokens, is_decimal, strict=True) if keep])
    shown = np.abs(shown[is_decimal])
    if writer != "unknown" or digits.is_scientific or not digits.is_padded:
        shown = shown[shown != 0]  # these printers would have shown a tiny value with an exponent
    stored = round_to(shown, fmt)
    with np.errstate(all="ignore"):
        # The last place kept, under whichever of the two fixed rules is the coarser.
        by_decimals = 10.0**-digits.decimals
        by_significant = 10.0 ** (np.floor(np.log10(shown)) + 1 - digits.significant)
        place = np.maximum(by_decimals, by_significant)
        reach = place * 0.500001  # a hair over half, so that a tie counts
        gap_above = (stored - shown) + spacing(stored, fmt)
        gap_below = (shown - stored) + spacing(np.nextafter(stored, 0), fmt)
        is_open = np.minimum(gap_above, gap_below) <= reach
        if not is_open.any() or _is_complete(digits, shown, place, fmt, writer):
            return None
    distance = reach + np.abs(stored - shown)
    is_relative = is_open & (stored > 0) & (digits.is_scientific | (place > 2 * by_decimals))
    return Uncertainty(
        absolute=float(distance[is_open & ~is_relative].max(initial=0)),
        relative=float((distance[is_relative] / stored[is_relative]).max(initial=0)),
    )


def _is_complete(
    digits: _Digits, shown: np.ndarray, place: np.ndarray, fmt: Format, writer: str
) -> bool:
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
    is_binary = np.ldexp(shown, max(digits.decimals, 0)) % 1 == 0
    if digits.decimals < 16 and (is_binary & (stored == shown)).all():
        return True
    kept = digits.significant - 1 if digits.is_scientific else digits.decimals
    if (writer == "numpy" and kept in _NUMPY_DECIMALS) or not issubclass(fmt.dtype.type, np.number):
        return False
    shown, stored, place = shown[:_SAMPLE], stored[:_SAMPLE], place[:_SAMPLE]
    if not (is_aligned or (stored.astype(fmt.dtype).astype(str).astype(float) == shown).all()):
        return False
    # Each is as short as can be. But a value's shortest form ends by a given place only with the
    # chance spacing / place, so many numbers that all just reach that place were cut there.
    reaches_limit = np.rint(shown / place) % 10 != 0
    chances = np.minimum(spacing(stored, fmt) / place, 1)
    return bool(chances[reaches_limit].prod() > _COINCIDENCE)
