"""Tensors as Python and C++ source, bit for bit. A value that fills most of one is written once."""

import base64
import textwrap
import zlib
from collections.abc import Iterator, Mapping, Sequence
from keyword import iskeyword
from typing import Any

import numpy as np

from numtoolkit._private_paths import without_folders
from numtoolkit._shrinking.candidate import bits_of, standing_out, widened

_MOST_READABLE = 1024  # values of one tensor; more are packed into one line of Python
_ONE_A_LINE = 12  # up to so many values each get a line, with the decimal beside the bits


def python_dtype(dtype: np.dtype[Any]) -> str:
    return f"{'np' if dtype.type.__module__ == 'numpy' else 'ml_dtypes'}.{dtype.name}"


def python_tensor(tensor: np.ndarray) -> str:
    """Return a call of the reproducer's `tensor` function, or of `unpacked` for many values."""
    if standing_out(tensor).sum() > _MOST_READABLE:
        text = base64.b64encode(zlib.compress(bits_of(tensor).tobytes())).decode()
        return f'unpacked({python_dtype(tensor.dtype)}, {tensor.shape}, "{text}")'
    listed, filler = _split(tensor)
    start = f"tensor({python_dtype(tensor.dtype)}, {tensor.shape}"
    if filler is None:
        entries = [(f"{_hex(tensor, i)},", i) for i in listed]
        return f"{start}, [\n{_lines(entries, tensor, '#')}\n])"
    if not listed:
        return f"{start}, [\n    {_hex(tensor, filler)},  # {tensor.flat[filler]!s} throughout\n])"
    entries = [(f"{i}: {_hex(tensor, i)},", i) for i in listed]
    start += f", [{_hex(tensor, filler)}], at={{  # {tensor.flat[filler]!s}, except:"
    return f"{start}\n{_lines(entries, tensor, '#')}\n}})"


def cpp_vector(name: str, tensor: np.ndarray) -> str:
    """Return hexadecimal floats where C++ has the type and the values, or else bit patterns."""
    is_native = tensor.dtype in (np.float32, np.float64) and np.isfinite(widened(tensor)).all()
    is_integer = tensor.dtype.kind in "iu" and tensor.itemsize < 8

    def literal(index: int) -> str:
        if not is_native:
            return str(tensor.flat[index]) if is_integer else _hex(tensor, index)
        digits, _, exponent = float(tensor.flat[index]).hex().partition("p")
        return f"{digits.rstrip('0').rstrip('.')}p{exponent}{'f' if tensor.itemsize == 4 else ''}"

    if is_native:
        kind = "float" if tensor.itemsize == 4 else "double"
    else:
        kind = f"std::{tensor.dtype.name if is_integer else f'uint{8 * tensor.itemsize}'}_t"
    about = f"// {tensor.dtype.name}{'' if is_native or is_integer else ' bits'}, {tensor.shape}"
    listed, filler = _split(tensor)
    start = f"{about}\nconst std::vector<{kind}> {name}"
    if filler is None:
        return f"{start} = {{\n{_lines([(f'{literal(i)},', i) for i in listed], tensor, '//')}\n}};"
    filled = f"({tensor.size}, {literal(filler)});"
    if not listed:
        return f"{start}{filled}  // {tensor.flat[filler]!s}"
    entries = [(f"std::vector<{kind}> v{filled}", filler)]
    entries += [(f"v[{i}] = {literal(i)};", i) for i in listed]
    return f"{start} = [] {{\n{_lines(entries, tensor, '//')}\n    return v;\n}}();"


def _split(tensor: np.ndarray) -> tuple[list[int], int | None]:
    """Return the flat indices to list, and one that holds the value which fills the rest."""
    stands_out = standing_out(tensor).reshape(-1)
    if tensor.size <= 4 or stands_out.all():
        return list(range(tensor.size)), None
    return np.flatnonzero(stands_out).tolist(), int(np.argmin(stands_out))


def _hex(tensor: np.ndarray, index: int) -> str:
    return f"0x{int(bits_of(tensor).flat[index]):0{2 * tensor.itemsize}x}"


def _lines(entries: Sequence[tuple[str, int]], tensor: np.ndarray, marker: str) -> str:
    if len(entries) <= _ONE_A_LINE:
        return "\n".join(f"    {code}  {marker} {tensor.flat[index]!s}" for code, index in entries)
    codes = [code for code, _ in entries]
    each = max(88 // (max(map(len, codes[1:])) + 1), 1)
    return "\n".join("    " + " ".join(codes[i : i + each]) for i in range(0, len(codes), each))


def quoted(key: object) -> str:
    return f'"{key}"' if isinstance(key, str) and key.isidentifier() else repr(key)


def nested(tree: Any, leaves: Iterator[str]) -> str:
    """Return the source of nested tuples and dicts, with the next of `leaves` for each tensor."""
    if isinstance(tree, Mapping):
        return f"{{{', '.join(f'{quoted(k)}: {nested(t, leaves)}' for k, t in tree.items())}}}"
    if isinstance(tree, tuple):
        items = ", ".join(nested(item, leaves) for item in tree)
        return f"({items},)" if len(tree) == 1 else f"({items})"
    return "None" if tree is None else next(leaves)


def comment(marker: str, text: str) -> list[str]:
    # In C++, a backslash at the end would make the next line a comment too.
    lines = textwrap.wrap(printable(text), 92)
    return [f"{marker} {line}." if line.endswith("\\") else f"{marker} {line}" for line in lines]


def printable(text: str) -> str:
    """Return text that cannot end the comment that it stands in, and names no folder."""
    return "".join(c if c.isprintable() else " " for c in without_folders(text))


def is_name(text: str) -> bool:
    """Return whether Python reads this as that very name. It normalises letters beyond ASCII."""
    return text.isascii() and text.isidentifier() and not iskeyword(text) and text != "__debug__"


def indented(text: str) -> str:
    return textwrap.indent(text, "    ")
