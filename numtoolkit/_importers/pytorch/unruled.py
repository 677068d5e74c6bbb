"""Operators that have neither a rule nor a decomposition, and so are left to PyTorch to run."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from numtoolkit._engine.tensors import as_tensor
from numtoolkit._errors import InputError
from numtoolkit._importers.pytorch.tensors import tensor_of
from numtoolkit._importers.tracing import Tracing, cannot_judge, current_origin, refusal
from numtoolkit._program import build
from numtoolkit._program.stages import Stage, table

# Each element of the result is one of the first argument's, or zero.
MOVES = (
    *("diagonal", "unfold", "im2col", "roll", "rot90", "pixel_shuffle", "pixel_unshuffle"),
    *(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)),
    *("channel_shuffle", "diag_embed"),
    *(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
)


def moved(func: Any, args: Sequence[Any], kwargs: Any) -> Callable[[Stage], Stage]:
    """Running such an operator on the numbers of the elements shows what it does."""
    shape = args[0].shape
    numbers = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64, device="cpu")
    picks = func(numbers.reshape(shape), *args[1:], **kwargs).numpy().astype(np.int64)
    return lambda x: build.take(build.pad(build.reshape(x, (x.size,)), 0, 1, 0), picks, 0)


def strided(x: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    """The same for `as_strided`, which reads memory as `x` lies in it."""

    def offsets(shape: Sequence[int], steps: Sequence[int], start: int) -> np.ndarray:
        grids = np.indices(shape, sparse=True)
        return np.asarray(sum((grid * n for grid, n in zip(grids, steps, strict=True)), start))

    own = offsets(x.shape, x.stride(), x.storage_offset()).reshape(-1)
    wanted = offsets(size, stride, x.storage_offset() if storage_offset is None else storage_offset)
    places = np.full(max(own.max(initial=0), wanted.max(initial=0)) + 1, -1)
    places[own] = np.arange(own.size)
    if (places[wanted] < 0).any():
        advice = "Call it on the whole tensor, and not on a view."
        raise refusal("reads outside a tensor by as_strided", current_origin(), advice)
    return lambda stage: build.take(build.reshape(stage, (stage.size,)), places[wanted], 0)


def opaque(
    tracing: Tracing, func: Any, arguments: Any, stage_of: Callable[[torch.Tensor], Stage]
) -> tuple[Any, list[Stage]]:
    """The results as meta tensors, in their structure, and a stage for each."""
    leaves, tree = tree_flatten(arguments)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    floats = (leaves[place].dtype for place in places if leaves[place].is_floating_point())
    own, layouts = next(floats, torch.float32), []
    reads_bits = func is torch.ops.aten.view.dtype

    def run(dtype: Any, *values: np.ndarray) -> list[np.ndarray]:
        wide, given = getattr(torch, np.dtype(dtype).name), list(leaves)
        for place, value in zip(places, values, strict=True):
            is_widened = leaves[place].is_floating_point() and not reads_bits
            given[place] = tensor_of(value, wide if is_widened else leaves[place].dtype)
        args, kwargs = tree_unflatten(tree_map_only(torch.device, lambda _: "cpu", given), tree)
        results = func(*args, **kwargs)
        layouts.append(tree_map_only(torch.Tensor, as_meta, results))
        return [as_tensor(x, "result") for x in tree_leaves(results) if torch.is_tensor(x)]

    def as_meta(x: torch.Tensor) -> torch.Tensor:
        is_widened = x.is_floating_point() and not reads_bits
        return torch.empty(x.shape, dtype=own if is_widened else x.dtype, device="meta")

    operands = [stage_of(leaves[place]) for place in places]
    try:
        if reads_bits or torch.Tag.data_dependent_output in func.tags:
            values = [np.asarray(tracing.estimate(operand).value) for operand in operands]
            stages = [table(result) for result in run(np.float64, *values)]
        else:
            stages = tracing.opaque(str(func), run, operands)
    except (RuntimeError, InputError) as error:
        raise cannot_judge(str(func), current_origin(), "PyTorch", error) from None
    return layouts[0], stages
