"""Numbers as findings state them."""

import math
from typing import Any


def share(fraction: float) -> str:
    """A percentage that is never rounded to 0% or 100% unless it is."""
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    digits = 0
    while digits < 12 and round(100 * fraction, digits) in (0, 100):
        digits += 1
    return f"{100 * fraction:.{max(digits, int(fraction > 0.9 or fraction < 0.1))}f}%"


def amount(value: float) -> str:
    """Three digits, without an exponent up to a million."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.3g}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def json_ready(value: Any) -> Any:
    """Plain JSON, in which NaN and the infinities are the strings "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {str(key): json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
