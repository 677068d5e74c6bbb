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

_NUMPY_DECIMALS = 8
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
        return cls(min(decimals, 400), significant, is_padded, all("e" in t for t in tokens))


def uncertainty_of(
    tokens: list[str], shown: np.ndarray, fmt: Format, writer: str
) -> Uncertainty | None:
    """How far the true values may be from `shown` rounded to `fmt`; None if they are those."""
    is_decimal = np.isfinite(shown) & np.array(["x" not in token for token in tokens], bool)
    tokens = [token for token, keep in zip(tokens, is_decimal, strict=True) if keep]
    shown = np.abs(shown[is_decimal])
    if not shown.any():
        return None
    digits, stored = _Digits.of(tokens), round_to(shown, fmt)
    if _is_complete(digits, shown, stored, fmt, writer):
        return None

    # Half a unit in the last place kept, under whichever of the two fixed rules is the coarser.
    with np.errstate(all="ignore"):
        by_decimals = 0.5 * 10.0**-digits.decimals
        by_significant = 0.5 * 10.0 ** (np.floor(np.log10(shown)) + 1 - digits.significant)
        reach = np.maximum(by_decimals, by_significant)
        gap_above = (stored - shown) + spacing(stored, fmt)
        gap_below = (shown - stored) + spacing(np.nextafter(stored, 0), fmt)
    is_open = np.minimum(gap_above, gap_below) <= reach
    if writer != "unknown" or digits.is_scientific or not digits.is_padded:
        is_open &= shown != 0  # these printers would have shown a tiny value with an exponent
    if not is_open.any():
        return None
    distance = reach + np.abs(stored - shown)
    is_relative = is_open & (stored > 0)
    if not digits.is_scientific:
        is_relative &= by_significant > 2 * by_decimals
    return Uncertainty(
        absolute=float(distance[is_open & ~is_relative].max(initial=0)),
        relative=float((distance[is_relative] / stored[is_relative]).max(initial=0)),
    )


def _is_complete(
    digits: _Digits, shown: np.ndarray, stored: np.ndarray, fmt: Format, writer: str
) -> bool:
    """Whether the printer stopped because it had said everything, and not at a limit."""
    if writer == "torch":
        return digits.decimals <= 0 and not digits.is_scientific  # only whole numbers print so
    usual = int(fmt.precision * np.log10(2))  # the fewest digits that an arbitrary value needs
    if writer == "numpy" and digits.is_scientific:
        return usual <= digits.significant <= _NUMPY_DECIMALS or digits.significant <= 2
    if digits.is_padded:
        return False
    # A decimal of d places is a binary fraction only if it is a multiple of 2^-d.
    if digits.decimals < 16 and (stored == shown).all():
        with np.errstate(all="ignore"):
            if (np.ldexp(shown, max(digits.decimals, 0)) % 1 == 0).all():
                return True
    if digits.significant <= 2 or (digits.significant == 3 and digits.decimals <= 2):
        return True  # typed in: nobody prints a dump so short
    if digits.decimals == _NUMPY_DECIMALS and writer == "numpy":
        return False
    if digits.significant < usual + (writer != "numpy") or fmt.dtype.kind != "f":
        return False
    shortest = stored[:_SAMPLE].astype(fmt.dtype).astype(str).astype(np.float64)
    return bool((shortest == shown[:_SAMPLE]).all())
