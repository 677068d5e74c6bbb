"""Operators that have neither a rule nor a decomposition, and so are left to PyTorch to run."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from numtoolkit._engine.tensors import as_tensor
from numtoolkit._errors import InputError
from numtoolkit._graph import indexing
from numtoolkit._graph.nodes import Node, constant
from numtoolkit._importers.pytorch.tensors import layout_of, tensor_of
from numtoolkit._importers.tracing import Tracing, cannot_judge, current_origin, refusal

# Each element of the result is one of the first argument's, or zero.
MOVES = (
    *("diagonal", "unfold", "im2col", "roll", "rot90", "pixel_shuffle", "pixel_unshuffle"),
    *(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)),
    *("channel_shuffle", "diag_embed"),
    *(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
)


def moved(func: Any, args: Sequence[Any], kwargs: Any) -> Callable[[Node], Node]:
    """Running such an operator on the numbers of the elements shows what it does."""
    x = args[0]
    # Resizing finds a neighbour in the tensor's own precision, and float32 counts only so far.
    dtype, base = torch.float64 if x.dtype == torch.float64 else torch.float32, 2**24
    numbers = torch.arange(1, x.numel() + 1, device="cpu").reshape(x.shape)

    def run(digits: torch.Tensor) -> Any:
        given = torch.empty_like(layout_of(x), dtype=dtype, device="cpu").copy_(digits)
        return func(given, *args[1:], **kwargs).numpy().astype(np.int64)

    picks = run(numbers) if x.numel() < base else run(numbers // base) * base + run(numbers % base)
    return lambda x: indexing.moved(x, picks)


def reinterpreted(tracing: Tracing, old: torch.dtype, new: torch.dtype, x: Node) -> Node:
    """Return a constant of the numbers of type `new` that have the bits of `x`."""
    values = np.asarray(tracing.estimate(x).value)
    if not old.is_floating_point and (abs(values) > 2**53).any():
        advice = "View them as 32-bit integers."
        raise refusal("reads the bits of integers past 2**53", current_origin(), advice)
    with _disable_current_modes():
        return constant(as_tensor(tensor_of(values, old).contiguous().view(new), "a view of bits"))


def opaque(
    tracing: Tracing, func: Any, arguments: Any, node_of: Callable[[torch.Tensor], Node]
) -> tuple[Any, list[Node]]:
    """The results as meta tensors, in their structure, and a node for each."""
    leaves, tree = tree_flatten(arguments)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    floats = (leaves[place].dtype for place in places if leaves[place].is_floating_point())
    own, layouts = next(floats, torch.float32), []

    def run(dtype: Any, *values: np.ndarray) -> list[np.ndarray]:
        wide, given = getattr(torch, np.dtype(dtype).name), list(leaves)
        for place, value in zip(places, values, strict=True):
            is_widened = leaves[place].is_floating_point()
            given[place] = tensor_of(value, wide if is_widened else leaves[place].dtype)
        args, kwargs = tree_unflatten(tree_map_only(torch.device, lambda _: "cpu", given), tree)
        results = func(*args, **kwargs)
        layouts.append(tree_map_only(torch.Tensor, as_meta, results))
        return [as_tensor(x, "result") for x in tree_leaves(results) if torch.is_tensor(x)]

    def as_meta(x: torch.Tensor) -> torch.Tensor:
        return torch.empty(x.shape, dtype=own if x.is_floating_point() else x.dtype, device="meta")

    operands = [node_of(leaves[place]) for place in places]
    try:
        if torch.Tag.data_dependent_output in func.tags:
            values = [np.asarray(tracing.estimate(operand).value) for operand in operands]
            nodes = [constant(result) for result in run(np.float64, *values)]
        else:
            nodes = tracing.opaque(str(func), run, operands)
    except (RuntimeError, InputError) as error:
        raise cannot_judge(str(func), current_origin(), "PyTorch", error) from None
    return layouts[0], nodes
