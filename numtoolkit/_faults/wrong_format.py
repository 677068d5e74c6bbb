"""The kernel reads or writes the bits as another type."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from numtoolkit._engine.tensors import native
from numtoolkit._engine.views import tensor_of
from numtoolkit._floats.formats import FORMATS, TF32, Format
from numtoolkit._floats.rounding import Store
from numtoolkit._graph import build, rewrites
from numtoolkit._graph.nodes import Node, apply, constant
from numtoolkit._graph.structure import number_in
from numtoolkit._hypotheses import Family, Hypothesis, Proposals, Sample, at, fault
from numtoolkit._hypotheses.hypothesis import Edit, names_of
from numtoolkit._hypotheses.readings import LARGEST_COPIED
from numtoolkit._hypotheses.sample import alone_and_together

_MOST_TRIED_SINGLY = 4  # tensors of one type


@fault(
    "wrong",
    "Make the kernel, its dispatch and the dump agree on the type and its sign. Of two types of "
    "one size, such as float16 and bfloat16 or the fn and fnuz float8s, neither can stand for the"
    " other.",
)
def wrong_format(sample: Sample) -> Proposals:
    yield from _nibbles(sample)
    for site in sample.sites(lambda node: node.kind == "convert" and node not in sample.integers):
        for other in _others(own, math.inf) if (own := site[0].format) else ():
            if not other.is_integer:
                detail = f"the kernel converts to {other}, not to {own}"
                yield at(site, partial(Node.but, format=other), detail, 6.5)
    # Misread bits give all sorts of values. Zero and NaN look the same in most types.
    seen = sample.actual[sample.failing]
    if (np.isfinite(seen) & (seen != 0)).any() or not sample.problem.is_bounded:
        yield Family(3, _tensors(sample), is_long_shot=_can_wait(sample))


def _can_wait(sample: Sample) -> bool:
    """Whether to put off downloading large tensors. Misread wide floats seldom err by a little."""
    formats = {sample.format, *(tensor.format for tensor in sample.tensors if tensor.format)}
    are_wide_floats = all(not fmt.is_integer and fmt.dtype.itemsize > 1 for fmt in formats)
    is_large = any(tensor.size > LARGEST_COPIED for tensor in sample.tensors)
    return is_large and are_wide_floats and not sample.is_gross


def _others(fmt: Format, size: float) -> Iterator[Format]:
    """Yield the types that a tensor could be taken for. One of another width needs a copy."""
    for other in FORMATS.values():
        width = other.dtype.itemsize
        is_wide_float = width > 1 and not other.is_integer and size <= LARGEST_COPIED
        is_whole_bytes = other is not TF32 and not other.spare_bits and other.dtype != fmt.dtype
        # Exponents alone are often kept as integers, but pass for no other float.
        is_plausible = (other.has_zero or fmt.is_integer) and not (fmt.is_bool or other.is_bool)
        if is_whole_bytes and is_plausible and (width == fmt.dtype.itemsize or is_wide_float):
            yield other


def _tensors(sample: Sample) -> Proposals:
    values_of = cache(lambda leaf: native(tensor_of(leaf, sample.problem.inputs)))
    output = sample.format

    def read_as(fmt: Format, tensor: Node) -> Node:
        values = values_of(tensor)
        if fmt.dtype.itemsize == values.itemsize:
            return constant(values.view(fmt.dtype), tensor.name)
        raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        found = constant(raw[: raw.size - raw.size % fmt.dtype.itemsize].view(fmt.dtype))
        padded = build.pad(found, 0, 0, tensor.size - found.size, math.nan)
        return build.reshape(padded, tensor.shape)

    def written_as(fmt: Format, hypothesis: Hypothesis) -> Hypothesis:
        actual = rewrites.each(sample.observed, lambda node: not node.args, partial(read_as, fmt))
        return hypothesis.but(actual=actual, store=_storing(sample.problem.store, fmt))

    def misread(site: Sequence[Node], fmt: Format, other: Format) -> Proposals:
        detail, edit = f"{names_of(site)} {fmt}, but read as {other}", partial(read_as, other)
        found = at(site, edit, detail, 3, origin=sample.first_use(site[0]))
        yield found.but(reads_unknown_memory=other.dtype.itemsize > fmt.dtype.itemsize)
        if other.dtype.itemsize != fmt.dtype.itemsize:
            return
        if other.has_nan and not other.has_negative_zero:  # whose bits are its NaN
            yield found.also(dict.fromkeys(site, partial(_without_nan, edit)), prior=5)
        # Any wrong bits would match as NaN.
        if fmt == output and not np.isnan(sample.stored[sample.failing].view(other.dtype)).all():
            yield written_as(other, found.but(detail=f"{detail}, and written so", prior=4))

    for fmt in dict.fromkeys(tensor.format for tensor in sample.tensors if tensor.format):
        alike = (tensor for tensor in sample.tensors if tensor.format == fmt)
        for site in alone_and_together(alike, _MOST_TRIED_SINGLY):
            for other in _others(fmt, max(tensor.size for tensor in site)):
                yield from misread(site, fmt, other)
    for other in _others(output, sample.root.size):
        if other.dtype.itemsize <= output.dtype.itemsize:
            detail = f"the output holds {other} bits, where the case says {output}"
            yield written_as(other, Hypothesis(detail, {}, 3))


def _storing(store: Store, fmt: Format) -> Store:
    if fmt.is_integer == store.format.is_integer:
        return replace(store, format=fmt)
    return Store(fmt, "toward_zero", "wrap") if fmt.is_integer else Store(fmt)


def _without_nan(read: Edit, tensor: Node) -> Node:
    return apply("where", apply("same", found := read(tensor), found), found, 0)


def _nibbles(sample: Sample) -> Proposals:
    def is_nibble(node: Node) -> bool:
        if node.is_map("and"):
            return 15 in map(number_in, node.args)
        is_last = not any(reader.is_map("and") for reader in sample.readers[node])
        return node.is_map("shift_right") and number_in(node.args[1]) == 4 and is_last

    if nibbles := list(filter(is_nibble, sample.nodes)):
        for words, edit in {
            "signed, where the function takes them as unsigned": lambda x: x - 16 * (x >= 8),
            "two's complement, where the function offsets them by 8": lambda x: apply("xor", x, 8),
        }.items():
            yield at(nibbles, edit, f"the 4-bit values are read as {words}", 5)
