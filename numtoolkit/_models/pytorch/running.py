"""Run a model with other weights or with code around its modules, and undo what the run changes."""

import functools
import random
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from numtoolkit._importers.pytorch.untraced import are_same, contents, reachable, restored
from numtoolkit._models.pytorch.tensors import Keeper, bits_of
from numtoolkit._process import silenced

Key = tuple[str, int]  # a module's name, and how many calls of it came before
Around = Callable[[Key, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_OF_OUR_MAKING = "None of the inputs have requires_grad"  # says a checkpoint, in a forward run
_BOOKKEEPING = set(vars(Module())) - {"training"}


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def own_weights(module: Module) -> dict[str, torch.Tensor]:
    """Return its parameters and buffers, without its children's."""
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
    """Send each call through `around`, inside `restored`. Return the counts of the calls.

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
    """Return the float type, of 16 bits or more, that most of the elements have."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.element_size() > 1:
            sizes[tensor.dtype] += tensor.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def converted(tensor: torch.Tensor, kind: torch.dtype) -> torch.Tensor:
    """Return floats in `kind`. One type's lowest number, as in a mask, becomes the other's."""
    if not tensor.is_floating_point() or tensor.dtype == kind:
        return tensor
    is_lowest = tensor == torch.finfo(tensor.dtype).min
    return tensor.to(kind).masked_fill(is_lowest, torch.finfo(kind).min)


class Saved:
    """A model and its inputs as they were. A run gets the real tensors, and so their aliases."""

    def __init__(self, keeper: Keeper, *roots: object) -> None:
        self._roots, tensors = roots, filter(_has_values, reachable(*roots))
        self._tensors = [(x, x.data, digest(x), keeper.copy(x)) for x in tensors]

    @contextmanager
    def restored(self) -> Iterator[None]:
        with restored(*self._roots), same_draws(), silenced(_OF_OUR_MAKING):
            try:
                yield
            finally:
                self._restore_tensors()

    def _restore_tensors(self) -> None:
        for tensor, memory, before, kept in self._tensors:
            if _place(tensor) != _place(memory):
                tensor.data = memory
            if digest(memory) != before:
                once = tuple(slice(None if step else 1) for step in memory.stride())
                with torch.inference_mode():
                    memory[once].copy_(kept.fetch()[once])


@contextmanager
def same_draws() -> Iterator[None]:
    """Put the global generators back, so that each run also draws the same numbers."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _has_values(item: Any) -> bool:
    """Return whether it is a tensor whose memory holds its elements as its strides say."""
    return (
        isinstance(item, torch.Tensor)
        and type(item).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and item.layout == torch.strided
        and not (item.is_meta or item.is_nested or item.is_quantized)
    )


def digest(tensor: torch.Tensor) -> int:
    """Return a checksum of the bits, since a write through `.data` leaves the version as it was."""
    if not _has_values(tensor):
        return 0
    bits = bits_of(tensor)
    if not bits.is_cpu:  # downloading it would take far longer
        rows = torch.atleast_2d(bits).flatten(0, -2)
        bits = torch.cat([rows.sum(0), rows.sum(1)]).cpu()
    return zlib.crc32(bits.contiguous().view(-1).numpy().data)


def plain_attributes(module: Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


class Changes:
    """The plain attributes that differ from what they were when this was made."""

    def __init__(self, modules: Iterable[Module]) -> None:
        self._before = {
            (module, name): _outline(value)
            for module in modules
            for name, value in plain_attributes(module).items()
        }

    def of(self, module: Module) -> dict[str, Any]:
        def is_as_before(name: str, value: Any) -> bool:
            now, before = _outline(value), self._before.get((module, name), ([], []))
            return are_same(now[0], before[0]) and now[1] == before[1]

        return {n: x for n, x in plain_attributes(module).items() if not is_as_before(n, x)}


def _outline(value: Any) -> tuple[list[Any], list[int]]:
    held = reachable(value, but_not=Module)
    inside = (part for item in held for part in contents(item))
    return [value, *inside], [digest(x) for x in held if isinstance(x, torch.Tensor)]


def backward(start: torch.Tensor, gradient: torch.Tensor | None, ours: Iterable[Any] = ()) -> None:
    """Run a backward pass that changes the `.grad` of `ours`, and of no tensor in a closure.

    `torch.autograd.grad` would do, but a reentrant checkpoint refuses it.
    """
    nodes, pending = set[Any](), [start.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [following for following, _ in node.next_functions]
    with ExitStack() as undo:
        for leaf in {node.variable for node in nodes if hasattr(node, "variable")} - set(ours):
            undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        start.backward(gradient)  # type: ignore[no-untyped-call]
