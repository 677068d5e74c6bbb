"""What the types of an operator's operands and result do to their values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from numtoolkit._floats.formats import FLOAT32, Format, format_of
from numtoolkit._graph import composites
from numtoolkit._graph.nodes import Node, apply, number
from numtoolkit._graph.structure import clamped, is_held_by, is_typed_as, sources_of
from numtoolkit._importers.elementwise import compared, stored
from numtoolkit._importers.tracing import mapped

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_JUMPS = (*_COMPARISONS, "remainder", "fmod")  # where the last bit of an operand decides
_BOUNDS = ("clamp", "clamp_min", "clamp_max")
_SUMS = ("add", "sub", "rsub")
_ACCUMULATIONS = ("sum", "prod", "mean", "cumsum", "cumprod")
# Each operator that stores a scalar, with the place of that argument.
_STORES = {("scalar_tensor", 0), ("full", 1), ("full_like", 1), ("fill", 1), ("new_full", 2)}
_STORES |= {("where", 1), ("where", 2), ("masked_fill", 2), ("constant_pad_nd", 2), ("scatter", 3)}
MAY_WRAP = {
    *("add", "sub", "rsub", "mul", "neg", "abs", "pow", "div", "floor_divide", "arange"),
    *("bitwise_not", "bitwise_left_shift", "__lshift__", *_ACCUMULATIONS),
    *("mm", "mv", "dot", "vdot", "bmm", "addmm", "addmv", "baddbmm", "addbmm", "convolution"),
    *("scatter", "scatter_add", "scatter_reduce", "index_put", "_index_put_impl"),
}


def operands(
    func: Any, args: Sequence[Any], result: torch.dtype, node_of: Callable[[torch.Tensor], Node]
) -> list[Any]:
    """Return a rule's arguments, with tensors as nodes in the type that `func` works in."""
    name, found = func.overloadpacket.__name__, mapped(node_of, list(args), torch.Tensor)
    common = torch.result_type(*args) if name in _COMPARISONS else result
    is_elementwise = torch.Tag.pointwise in func.tags or name in (*_SUMS, "floor_divide")
    # An elementwise result of truth values does not say in which type it was reached.
    promotes = name in _ACCUMULATIONS or (is_elementwise and common != torch.bool)
    for place, arg in enumerate(args):
        own = getattr(arg, "dtype", None)
        if name in _COMPARISONS and own:
            found[place] = compared(found[place])
        if name in _COMPARISONS and common.itemsize == 2 and own is common:
            found[place] = _with_bounds_rounded(found[place], format_of(common))
        if own is common or not isinstance(arg, torch.Tensor | int | float):
            continue
        if own is None and (name, place) in _STORES:
            found[place] = stored(number(arg), format_of(common))
        elif name in _JUMPS or (name, place) in _STORES:
            if own is None or not format_of(common).holds(format_of(own)):
                found[place] = composites.rounded(found[place], format_of(common))
        elif (name, place) in (("_to_copy", 0), ("copy", 1)) or (own and promotes):
            found[place] = converted(found[place], own or torch.float64, common)
        elif is_elementwise and name != "pow" and (place < 2 or name in _BOUNDS):
            found[place] = _scalar(name, found[place], format_of(common))
    return found


def _with_bounds_rounded(x: Node, fmt: Format) -> Node:
    """Return `x` for a comparison. Elsewhere a kernel may keep a clamp's bound in float32."""
    for bound in sources_of(x):
        if bound.kind == "number" and not fmt.is_integer and not is_held_by(bound, fmt):
            x = apply("where", apply("same", x, bound), composites.rounded(bound, fmt), x)
    return x


def _scalar(name: str, value: Any, fmt: Format) -> Any:
    """Return a scalar operand, rounded wherever a budget would not allow for that."""
    if isinstance(value, Node):
        return value
    is_long = abs(value) > 2**FLOAT32.precision  # and so would pass for an exact integer
    if fmt.is_integer or (fmt is FLOAT32 and (is_long or name in _BOUNDS)):
        return composites.rounded(value, fmt)
    # A CPU rounds the term of a 16-bit sum, and a GPU does not.
    return composites.held(number(value), fmt) if name in _SUMS else value


def converted(x: Node, old: torch.dtype, new: torch.dtype) -> Node:
    """Return `x.to(new)`."""
    if new == torch.float32 and x.kind == "number":
        return composites.rounded(x, FLOAT32)
    return composites.converted(_saturated(x, new), format_of(old), format_of(new))


def held(x: Node, dtype: torch.dtype) -> Node:
    """Return an operator's float result, as it is stored."""
    return composites.held(_saturated(x, dtype), format_of(dtype))


def _saturated(x: Node, dtype: torch.dtype) -> Node:
    fmt = format_of(dtype)
    if fmt.is_integer or fmt.has_infinity or is_typed_as(x, fmt) or not _saturates(dtype):
        return x
    return clamped(x, fmt.lowest, fmt.largest)


@functools.cache
def _saturates(dtype: torch.dtype) -> bool:
    """Return whether this PyTorch's cast clamps, as it does to float8_e4m3fn from 2.12 on."""
    with _disable_current_modes():
        return bool(torch.tensor(torch.inf, device="cpu").to(dtype).float().isfinite())
