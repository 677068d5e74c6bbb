"""Run a model with other weights, or with code around its modules."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.nn import Module

Key = tuple[str, int]  # a module's name, and how many calls of it came before
Around = Callable[[Key, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def own_weights(module: Module) -> dict[str, torch.Tensor]:
    """Its parameters and buffers, without its children's."""
    both = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in both.items() if tensor is not None}


def put_weight(module: Module, name: str, tensor: torch.Tensor) -> None:
    (module._parameters if name in module._parameters else module._buffers)[name] = tensor


def change_weights(root: Module, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Inside `restored`. Tied weights stay tied, and buffers are copies that a run may write to."""
    done: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for module in root.modules():
        for name, old in own_weights(module).items():
            if id(old) not in done:
                done[id(old)] = old, change(old.clone() if name in module._buffers else old)
            put_weight(module, name, done[id(old)][1])


def intercept(modules: Mapping[str, Module], around: Around) -> Counter[str]:
    """Inside `restored`: send each call through `around`. The result counts the calls.

    A hook could not skip a call, and would turn off PyTorch's fused transformer layer.
    """
    counts: Counter[str] = Counter()

    def call(name: str, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        counts[name] += 1
        return around((name, counts[name] - 1), inner, args, kwargs)

    for name, module in modules.items():
        inner = module._compiled_call_impl or module._call_impl
        vars(module)["_compiled_call_impl"] = functools.partial(call, name, inner)
    return counts


def commonest_type(tensors: Iterable[torch.Tensor]) -> torch.dtype | None:
    """The float type, of 16 bits or more, that most of the elements have."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.element_size() > 1:
            sizes[tensor.dtype] += tensor.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def converted(tensor: torch.Tensor, kind: torch.dtype) -> torch.Tensor:
    """Floats only. One type's lowest number, as in a mask, becomes the other's."""
    if not tensor.is_floating_point() or tensor.dtype == kind:
        return tensor
    is_lowest = tensor == torch.finfo(tensor.dtype).min
    return tensor.to(kind).masked_fill(is_lowest, torch.finfo(kind).min)
