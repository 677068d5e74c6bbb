"""Run PyTorch code, and put back what it changes: attributes, caches and closed-over tensors."""

import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from numtoolkit._floats.formats import format_of
from numtoolkit._graph.nodes import Node
from numtoolkit._importers.pytorch.tensors import TracedTensor, dtype_of
from numtoolkit._importers.tracing import Tracing, named_leaves
from numtoolkit._process import exclusive

_MUTABLE = dict, list, set, deque


def reachable(*roots: object, but_not: Any = ()) -> list[Any]:
    """Return the roots and all that they hold, in containers and in the attributes of objects.

    What is of the type `but_not` is left out, with all that it holds.
    """
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        if id(item := pending.pop()) not in found and not isinstance(item, but_not):
            found[id(item)] = item
            if isinstance(item, (*_MUTABLE, tuple)):
                pending += item.values() if isinstance(item, dict) else item
            elif _has_state(item):
                pending.append(vars(item))
    return list(found.values())


def _has_state(item: object) -> bool:
    """Python's own objects, such as loggers and queues, are shared with the rest of the program."""
    is_pythons = type(item).__module__.partition(".")[0] in sys.stdlib_module_names
    return isinstance(item, SimpleNamespace) or (
        not (is_pythons or isinstance(item, type | torch.Tensor)) and hasattr(item, "__dict__")
    )


@contextmanager
def restored(*roots: object) -> Iterator[None]:
    """Undo what happens to all that the roots hold, but for a tensor's values."""
    with exclusive():
        ways_back = list(filter(None, map(_way_back, reachable(*roots))))
        try:
            yield
        finally:
            for back in ways_back:
                back()


def _way_back(item: Any) -> Callable[[], object] | None:
    if isinstance(item, _MUTABLE):
        return partial(_refill, item, contents(item))
    if isinstance(item, torch.Tensor) and item.is_leaf:
        return partial(_as_leaf, item, item.requires_grad, item.grad)
    if type(item) is np.ndarray and item.flags.writeable:
        return partial(np.copyto, item, item.copy())
    if isinstance(item, np.random.Generator):
        return partial(setattr, item.bit_generator, "state", item.bit_generator.state)
    if isinstance(item, torch.Generator | np.random.RandomState):
        return partial(item.set_state, item.get_state())
    return partial(item.setstate, item.getstate()) if type(item) is random.Random else None


def _as_leaf(tensor: torch.Tensor, is_wanted: bool, gradient: torch.Tensor | None) -> None:
    if not tensor.is_leaf and tensor._base is None:  # it was changed in place, under autograd
        tensor.detach_()
    if tensor.is_leaf and (tensor.requires_grad != is_wanted or tensor.grad is not gradient):
        tensor.requires_grad, tensor.grad = is_wanted, gradient


def contents(item: Any) -> list[Any]:
    """Return what a container that can change holds directly. A dict's keys come first."""
    if isinstance(item, dict):
        return [*item.keys(), *item.values()]
    return list(item) if isinstance(item, _MUTABLE) else []


def are_same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _refill(item: Any, before: list[Any]) -> None:
    if are_same(contents(item), before):
        return
    item.clear()
    if isinstance(item, dict):
        for key, value in zip(before, before[len(before) // 2 :], strict=False):
            item[key] = value
    else:
        (item.update if isinstance(item, set) else item.extend)(before)


class _OnCopies(TorchDispatchMode):
    """Give each operator a copy of any memory that the run did not make.

    Copying only what is written would not do: batch norm's schema hides its writes.
    """

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._undo = undo
        self._made: set[int] = set()
        self._copies: dict[int, tuple[Any, Any]] = {}  # with the original, to keep its address

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, self.ours, (args, kwargs or {}))
        result = func(*args, **kwargs)
        tensors = filter(torch.is_tensor, tree_leaves(result))
        self._made.update(tensor.untyped_storage().data_ptr() for tensor in tensors)
        return result

    def ours(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.settled() if isinstance(tensor, TracedTensor) else tensor
        storage = tensor.untyped_storage()
        if (address := storage.data_ptr()) in self._made or not tensor.numel():
            return tensor
        if tensor.requires_grad and tensor.is_leaf:  # the function may call .backward()
            self._undo.callback(setattr, tensor, "grad", tensor.grad)
        if address not in self._copies:
            self._copies[address] = storage, storage.clone()  # type: ignore[no-untyped-call]
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(self._copies[address][1], *layout)


def weights_of(function: object) -> dict[str, torch.Tensor]:
    if not isinstance(function, torch.nn.Module):
        return {}
    return dict((*function.named_parameters(), *function.named_buffers()))


def outputs_of(
    call: Tracing, given: Mapping[str, torch.Tensor], seed_for: Callable[[Any, Node], torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return the outputs by name, or for a backward pass the gradients."""
    weights = weights_of(call.function)
    sources = {n: {**weights, **given}[n].requires_grad_() for n in call.checked_gradients(weights)}
    # A copy, since autograd does not let a function change a leaf in place.
    result = call.call({n: given[n].clone() if n in sources else given[n] for n in call.arguments})
    outputs = {name: x for name, x in named_leaves(result) if torch.is_tensor(x)}
    if call.gradients is None or not outputs:
        return outputs
    seeds = {n: seed for n, seed in call.seeds(outputs).items() if outputs[n].requires_grad}
    if not seeds:
        return {name: torch.zeros_like(x) for name, x in sources.items()}
    ends = [outputs[name] for name in seeds]
    flowing = list(map(seed_for, ends, seeds.values()))
    found = torch.autograd.grad(ends, list(sources.values()), flowing, materialize_grads=True)
    return dict(zip(sources, found, strict=True))


def run(call: Tracing) -> dict[str, torch.Tensor]:
    """Return `outputs_of` real tensors."""
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(bool(call.gradients)),
        restored(call.function if isinstance(call.function, torch.nn.Module) else None),
        ExitStack() as undo,
        _OnCopies(undo),
    ):
        given = {
            name: torch.tensor(x if format_of(x.dtype).bits > 32 else x.astype(float))
            .to(call.devices.get(name, "cpu"), dtype_of(format_of(x.dtype)))
            .clone()
            for name, x in call.inputs.items()
        }
        outputs = outputs_of(call, given, lambda output, seed: given[seed.name].to(output))
        return {name: x.clone() for name, x in outputs.items()}
