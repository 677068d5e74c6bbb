"""From the spellings of numbers to an array, and how far off a printed value may be.

A printer keeps a fixed count of decimals (%f, PyTorch), a fixed count of significant digits (%g,
%e), or as few digits as identify the value (Python; NumPy too, but eight decimals at most). The
text does not say which, so that is inferred from all of a tensor's numbers together.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Literal

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Uncertainty, with_uncertainty
from numtoolkit._floats.formats import BOOL, FLOAT32, FLOAT64, INT64, Format, format_of, from_codes
from numtoolkit._floats.rounding import encode, round_to, spacing

_NUMPY_DECIMALS = (8, 6)  # its limit by default, and in the messages of np.testing
_COINCIDENCE = 0.05
_SAMPLE = 1000  # tokens enough to tell one printer from another
_BLOCK = 1 << 14  # values that stay in the cache
_MOST_DECIMALS = 400
_POWERS_OF_TEN = np.array([float(f"1e{power}") for power in range(-_MOST_DECIMALS, 310)])
_HEX = r"0x(?:[\da-f]++\.?+[\da-f]*+|\.[\da-f]++)(?:p[-+]?\d{1,5}+)?"
# Julia writes a float32's exponent with an f.
_DECIMAL = r"(?:(?:\d++\.?+\d*+|\.\d++)(?:[ed][-+]?\d{1,5}+)?|\d++\.\d++f[-+]?\d{1,2}+)"
_SPECIAL = r"inf(?:inity|16|32)?|[qs]?nan(?:16|32)?|1\.\#(?:inf|ind|[qs]nan)0*"
_C_SUFFIX = r"(?:b?f16|f32|f64|[fh]|u?l{0,2})"
NUMBER = rf"(?a:(?i:[-+]?(?:{_HEX}{_C_SUFFIX}|{_DECIMAL}{_C_SUFFIX}|{_SPECIAL})|true|false))"
COMMA_DECIMAL = r"[-+]?(?:\d{1,3}(?:[. ']\d{3})+|\d*),\d+(?:[eE][-+]?\d{1,5})?"
THOUSANDS = r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?"
is_number = re.compile(NUMBER).fullmatch
is_whole = re.compile(r"[-+]?\d+").fullmatch

_PARTS = re.compile(rf"([-+]?(?:{_HEX}|{_DECIMAL}))({_C_SUFFIX})")
_PLAIN = b"0123456789-+.e "
_JULIA = "f exponent"
_SIZED = {"f16", "bf16", "f32", "f64"}
ELIDED = (
    "The printout is elided with '...', so values are missing. Print it in full, after "
    "np.set_printoptions(threshold=sys.maxsize) or torch.set_printoptions(profile='full'), or save "
    "the tensor to a file."
)
ABOUT_SHAPE = re.compile(r"(?i)(?<![a-z])(?:shape|size|dims?|strides?|axes|axis)\W*$")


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


@dataclass(frozen=True)
class Declared:
    """What the words around an array say of it."""

    # Python source, C source and XLA give exact values; the others may have cut digits off.
    writer: Literal["python", "exact", "numpy", "torch", "unknown"] = "unknown"
    formats: tuple[Format, ...] = ()  # its own, and then those that it is cast to
    defaults: tuple[Format, Format] = (FLOAT64, INT64)  # the writer's float and integer types
    shape: tuple[int, ...] | None = None
    decimals: int | None = None  # where the printer is known to have stopped


def stated(statement: re.Match[str]) -> Declared:
    """Return what a match with the groups `dtype` and `lengths` declares."""
    fmt = type_named(statement["dtype"])
    return Declared(formats=(fmt,) if fmt else (), shape=lengths(statement["lengths"]))


def type_named(name: str) -> Format | None:
    with suppress(InputError):  # IREE and XLA count bits
        return format_of({"i4": "int4", "u4": "uint4"}.get(name.lower(), name))
    return None


def lengths(text: str) -> tuple[int, ...]:
    return tuple(int(length) for length in re.findall(r"-?\d{1,18}", text))


def to_array(tokens: list[str], said: Declared, asked: Format | None) -> np.ndarray:
    """Return the values in the type that is stated, or else `asked`, or else the writer's default.

    A value that the type cannot hold is refused.
    """
    tokens, suffixes = _plain(tokens, said)
    given = said.formats or ((asked,) if asked else ())
    fmt, *casts = given or [_default(tokens, suffixes, said.defaults)]
    if BOOL in said.formats:
        return _floats(tokens) != 0
    is_bits = all(re.fullmatch(r"0x[\da-f]+|0", token) for token in tokens)
    is_bits = is_bits and any(token != "0" for token in tokens)
    if is_bits and not given:
        raise InputError(f"{tokens[0]:.40} looks like a bit pattern. Say of what, with dtype=.")
    uncertainty = None
    if is_bits and not (said.formats and fmt.is_integer):
        array = from_codes(_integers(tokens, format_of(fmt.bit_pattern)), fmt)
    elif fmt.is_integer:
        array = _integers(tokens, fmt)
    else:
        shown = _floats(tokens)
        exact = shown if said.writer == "python" else _off_midpoints(shown, tokens, fmt)
        array = _rounded(exact, tokens, fmt)
        if said.writer not in ("python", "exact") and not suffixes - {"", _JULIA}:
            uncertainty = uncertainty_of(tokens, shown, fmt, said.writer, said.decimals)
        if uncertainty and fmt is FLOAT64 and not given:
            # NumPy's print does not say that its values were float32, and they often were.
            uncertainty = replace(uncertainty, relative=uncertainty.relative + 4 * FLOAT32.epsilon)
    for cast in casts:
        array = _rounded(array.astype(np.float64), tokens, cast)
    return array if uncertainty is None else with_uncertainty(array, uncertainty)


def _plain(tokens: list[str], said: Declared) -> tuple[list[str], set[str]]:
    """Return the tokens as Python spells them, and the kinds of suffix that they had."""
    joined = " ".join([*tokens, ""]).encode()
    if not joined.translate(None, _PLAIN):
        return tokens, set()
    if b"," in joined:
        return _plain(with_points(tokens), said)
    lowered = joined.lower()
    if not lowered.replace(b"inf ", b"").replace(b"nan ", b"").translate(None, _PLAIN):
        return lowered.decode().split(), set()
    pairs = [_split_suffix(token.lower()) for token in tokens]
    suffixes = {suffix for _, suffix in pairs}
    if _JULIA in suffixes or (said.writer == "unknown" and said.formats):
        # Among Julia's numbers, the f16 of 1.5f16 is no C suffix.
        return [n + s.replace("f", "e") if s in _SIZED else n for n, s in pairs], suffixes - _SIZED
    return [number for number, _ in pairs], suffixes


def with_points(values: list[str]) -> list[str]:
    """Return the values with a point for decimals, and no separators of thousands."""
    with_comma = [value for value in values if "," in value]
    if all(map(re.compile(THOUSANDS).fullmatch, with_comma)):
        if not with_comma or any("." in value or value.count(",") > 1 for value in values):
            return [value.replace(",", "") for value in values]
        raise InputError(
            f"The comma in {with_comma[0]!r} is ambiguous: it may mark decimals or thousands. "
            "Save the numbers with a decimal point and no separator of thousands."
        )
    is_alike = re.compile(rf"{COMMA_DECIMAL}|[-+]?[1-9]\d{{0,2}}(?:\.\d{{3}})+|[^.,]*").fullmatch
    if odd := next((value for value in values if not is_alike(value)), None):
        raise InputError(
            f"Decimals are marked in two ways, as in {with_comma[0]!r} and {odd!r}. Use a point "
            "throughout."
        )
    return [re.sub(r"[. ']", "", value).replace(",", ".") for value in values]


def _split_suffix(token: str) -> tuple[str, str]:
    if token in ("true", "false"):
        return str(int(token == "true")), "bool"
    if not (parts := _PARTS.fullmatch(token)):
        special = "inf" if "inf" in token else "nan"
        return f"-{special}" if token.startswith("-") else special, ""
    if "x" in token:
        return parts[1], parts[2]
    return re.sub("[df]", "e", parts[1]), _JULIA if "f" in parts[1] else parts[2]


def _default(tokens: list[str], suffixes: set[str], defaults: tuple[Format, Format]) -> Format:
    if suffixes & {"f", _JULIA}:
        return FLOAT32
    if suffixes & _SIZED or suffixes == {"bool"}:
        return format_of(max(suffixes & _SIZED, default="bool"))
    are_integers = tokens and all(map(is_whole, tokens)) and "-0" not in tokens
    return defaults[1] if are_integers else defaults[0]


def _floats(tokens: list[str]) -> np.ndarray:
    with suppress(ValueError):  # hex floats
        return np.fromiter(map(float, tokens), np.float64, len(tokens))
    try:
        return np.array([float.fromhex(t) if "x" in t else float(t) for t in tokens], np.float64)
    except OverflowError:
        raise InputError("A hex float is beyond the range of float64. Check the text.") from None


def _integers(tokens: list[str], fmt: Format) -> np.ndarray:
    with suppress(ValueError, OverflowError):  # other spellings, and values to refuse
        plain = np.fromiter(map(int, tokens), np.int64, len(tokens))
        if fmt.lowest <= int(plain.min()) and int(plain.max()) <= fmt.largest:
            return plain.astype(fmt.dtype)
    values = []
    for token in tokens:
        is_hex = re.fullmatch(r"[-+]?0x[\da-f]{1,32}", token)
        value = Decimal(int(token, 16) if is_hex else "nan" if "x" in token else token)
        in_range = value.is_finite() and int(fmt.lowest) <= value <= int(fmt.largest)
        if not in_range or value != int(value):
            raise _unfit(token, fmt)
        values.append(int(value))
    return np.array(values, fmt.dtype)


def _off_midpoints(shown: np.ndarray, tokens: list[str], fmt: Format) -> np.ndarray:
    """Move a decimal that float64 put on a midpoint of `fmt` back to its own side.

    Otherwise it would be rounded twice: float32's 7.038531e-26 would come back as its neighbour.
    """
    if fmt is FLOAT64:
        return shown
    moved = shown.copy()
    with np.errstate(all="ignore"):
        steps = shown / spacing(shown, fmt)
        on_midpoint = steps - np.floor(steps) == 0.5
    for index in np.flatnonzero(on_midpoint):
        if "x" not in tokens[index]:
            side = Decimal(tokens[index]).compare(Decimal(shown[index]))
            moved[index] += float(side) * abs(np.spacing(shown[index]))
    return moved


def _rounded(values: np.ndarray, tokens: list[str], fmt: Format) -> np.ndarray:
    rounded = round_to(values, fmt, "toward_zero" if fmt.is_integer else "nearest_even")
    if fmt.has_nan:
        suspects = np.flatnonzero(~np.isfinite(rounded))
        spellings = ("nan", "inf") if fmt.has_infinity else ("nan",)
        unfit = [index for index in suspects if not tokens[index].endswith(spellings)]
    else:
        unfit = list(np.flatnonzero(~(np.abs(rounded - values) < spacing(values, fmt) / 2 + 0.5)))
    if unfit:
        raise _unfit(tokens[unfit[0]], fmt)
    return encode(rounded, fmt)


def _unfit(token: str, fmt: Format) -> InputError:
    kind = "whole numbers" if fmt.is_integer else "numbers"
    return InputError(
        f"The value {token:.40} does not fit {fmt}, which holds "
        f"{kind} from {fmt.lowest} to {fmt.largest}. Check the dtype."
    )
