"""Rows that carry their own index, as `out[3] = 1.5` does. GPU threads print them in any order."""

import math
import re

from numtoolkit._errors import InputError
from numtoolkit._files.text.cells import Line

_BRACKETED = re.compile(r"[\[(]([\d\s,]*\d[\d\s,]*)[\])]")


def in_index_order(lines: list[Line]) -> tuple[list[Line], tuple[int, ...]]:
    """The lines, sorted, and the shape that their indices fill; () if they have none."""
    indices = [
        tuple(map(int, re.findall(r"\d{1,18}", " ".join(_BRACKETED.findall(line.label)))))
        for line in lines
    ]
    if len(lines) < 2 or len({*map(len, indices)}) > 1 or len({*indices}) == 1:
        return lines, ()
    first = min(1, *map(min, indices))  # Fortran and MATLAB count from 1
    shape = tuple(max(column) + 1 - first for column in zip(*indices, strict=True))
    if not len({*indices}) == len(lines) == math.prod(shape):
        raise InputError(
            f"line {lines[0].number}: The indices span the shape {shape}, but {len(lines)} lines "
            f"give {len({*indices})} different ones. Print every element once."
        )
    order = sorted(range(len(lines)), key=indices.__getitem__)
    return [lines[place] for place in order], shape
