"""A program's argument list, with placeholders for paths, shapes and parameters."""

import math
import string
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from numtoolkit._errors import InputError, unknown


def names_in(template: Sequence[str]) -> list[str]:
    try:
        parts = [part for argument in template for part in string.Formatter().parse(argument)]
    except ValueError as error:
        raise InputError(
            f"Cannot read the placeholders in {list(template)}: {error}. "
            "Write {{ and }} for braces that are meant for the program."
        ) from None
    for _, name, spec, conversion in parts:
        if spec or conversion:
            raise InputError(
                f"The placeholder for {name!r} has a format after its name, and none is taken. "
                "Leave it out, or write {{ and }} for braces that are meant for the program."
            )
    return [name for _, name, _, _ in parts if name is not None]


def facts_of(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> dict[str, Any]:
    lengths = {f"{name}.shape[{axis}]": shape[axis] for axis in range(-len(shape), len(shape))}
    whole = {"shape": shape, "size": math.prod(shape), "dtype": dtype}
    return {f"{name}.{fact}": value for fact, value in whole.items()} | lengths


def fill(template: Sequence[str], files: Sequence[str], facts: Mapping[str, Any]) -> list[str]:
    """The arguments with only `{folder}` left to fill in, by `str.format`."""

    def pieces(argument: str) -> Iterator[str]:
        for literal, name, _, _ in string.Formatter().parse(argument):
            yield _escaped(literal)
            if name is None:
                continue
            if name in files:
                yield f"{{folder}}/{name}.bin"
            elif name in facts:
                yield _escaped(_text(facts[name]))
            else:
                raise unknown("placeholder", name, [*files, *facts])

    return ["".join(pieces(argument)) for argument in template]


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_text, value))
    return str(int(value) if isinstance(value, bool) else value)


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
