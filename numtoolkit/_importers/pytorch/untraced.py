"""Run a PyTorch function on real tensors, and leave those that it closes over as they were."""

import copy
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from numtoolkit._floats.formats import format_of
from numtoolkit._importers.pytorch.tensors import Traced, dtype_of
from numtoolkit._importers.tracing import Tracing, named_leaves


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
        tensor = tensor.settled() if isinstance(tensor, Traced) else tensor
        storage = tensor.untyped_storage()
        if (address := storage.data_ptr()) in self._made or not tensor.numel():
            return tensor
        if tensor.requires_grad and tensor.is_leaf:  # the function may call .backward()
            self._undo.callback(setattr, tensor, "grad", tensor.grad)
        if address not in self._copies:
            self._copies[address] = storage, storage.clone()  # type: ignore[no-untyped-call]
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(self._copies[address][1], *layout)


def run(call: Tracing) -> dict[str, torch.Tensor]:
    """Return the outputs by name, or for a backward pass the gradients."""
    weights = {}
    if isinstance(module := call.function, torch.nn.Module):
        # A forward pass may replace its attributes. The weights themselves need no second copy.
        weights = dict((*module.named_parameters(), *module.named_buffers()))
        call = replace(call, function=copy.deepcopy(module, {id(t): t for t in weights.values()}))
    wanted = call.gradients or ()
    with torch.inference_mode(False), torch.set_grad_enabled(bool(wanted)), ExitStack() as undo:
        given = {
            name: torch.tensor(x if format_of(x.dtype).bits > 32 else x.astype(float))
            .to(call.devices.get(name, "cpu"), dtype_of(format_of(x.dtype)))
            .requires_grad_(name in wanted)
            for name, x in call.inputs.items()
        }
        with _OnCopies(undo):
            result = call.call({name: given[name].clone() for name in call.arguments})
            outputs = {name: x.clone() for name, x in named_leaves(result) if torch.is_tensor(x)}
            if not wanted:
                return outputs
            seeds = {n: s.name for n, s in call.seeds(outputs).items() if outputs[n].requires_grad}
            found = torch.autograd.grad(
                [outputs[name] for name in seeds],
                [{**weights, **given}[name] for name in wanted],
                [given[seed].to(outputs[name]) for name, seed in seeds.items()],
                materialize_grads=True,
            )
    return dict(zip(wanted, found, strict=True))
