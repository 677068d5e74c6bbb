"""Numbers short enough for a tick or a cell."""

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def power(base: int, exponent: int) -> str:
    """In full while that is short."""
    if 0.01 <= float(base) ** exponent <= 10_000:
        return f"{base**exponent:,g}"
    return f"{base}{str(exponent).translate(_SUPERSCRIPTS)}"


def short(value: float) -> str:
    plain = f"{value:.0f}" if 10 <= abs(value) < 1e5 else f"{value + 0:.2g}"
    return plain.replace("e+", "e").replace("e0", "e").replace("e-0", "e-").replace("-", "−")
