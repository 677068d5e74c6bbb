"""Run a model with code around its modules, record what they get and give, and undo the run."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from numtoolkit._errors import InputError
from numtoolkit._importers.pytorch.untraced import are_same, contents, reachable, restored
from numtoolkit._models.pytorch import tensors
from numtoolkit._models.pytorch.tensors import Arguments, Keeper, Kept, digest, mapped, tensors_in
from numtoolkit._process import silenced

Modules = Mapping[str, Module]
Key = tuple[str, int]  # a module's name, and how many calls of it came before
Around = Callable[[Key, Callable[..., Any], Arguments], Any]
# Has each tensor that asked for a gradient: the one that this call alone gave it, if any.
Gradients = dict[str, Kept | None]

_OF_OUR_MAKING = "None of the inputs have requires_grad"  # says a checkpoint, in a forward run
_BOOKKEEPING = {*vars(Module()), "_compiled_call_impl"} - {"training"}


def own_weights(module: Module) -> dict[str, torch.Tensor]:
    """Return its parameters and buffers, without its children's."""
    both = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in both.items() if tensor is not None}


def plain_attributes(module: Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def assign(module: Module, attributes: Mapping[str, Any]) -> None:
    """Set weights or plain attributes, without the checks and hooks of `setattr`."""
    for name, value in attributes.items():
        homes: tuple[Any, ...] = module._parameters, module._buffers
        next((home for home in homes if name in home), vars(module))[name] = value


def change_weights(root: Module, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Inside `undone`. Tied weights stay tied, and buffers are copies that a run may write to."""
    changed, cloned = cache(change), cache(torch.clone)
    for module in root.modules():
        for name, old in own_weights(module).items():
            assign(module, {name: changed(cloned(old) if name in module._buffers else old)})


def intercept(modules: Modules, around: Around, named_by: Modules | None = None) -> None:
    """Send each call through `around`, inside `undone`.

    A hook could not skip a call, and would turn off PyTorch's fused transformer layer.
    """
    counts: Counter[str] = Counter()

    def call(name: str, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        counts[name] += 1
        arguments = Arguments((named_by or modules)[name], args, kwargs)
        return around((name, counts[name] - 1), inner, arguments)

    for name, module in modules.items():
        inner = module._compiled_call_impl or module._call_impl
        vars(module)["_compiled_call_impl"] = partial(call, name, inner)


@contextmanager
def undone(*roots: object) -> Iterator[None]:
    """Put back all that the roots hold, and the global generators, so that runs draw alike."""
    generators = random._inst, torch.default_generator, *torch.cuda.default_generators
    with restored(*roots, *generators), ExitStack() as undo:
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        yield


class Saved:
    """A model and its inputs as they were. A run gets the real tensors, and so their aliases."""

    def __init__(self, keeper: Keeper, model: Module, given: Arguments) -> None:
        self.keeper, self.model, self.given = keeper, model, given
        held = filter(tensors.has_values, reachable(model, given))
        self._tensors = [(x, x.data, digest(x), keeper.copy(x)) for x in held]
        self._outlines = {module: _outlines(module) for module in model.modules()}

    @contextmanager
    def running(self, with_gradients: bool) -> Iterator[None]:
        with undone(self.model, self.given), silenced(_OF_OUR_MAKING), ExitStack() as stack:
            stack.callback(self._restore_tensors)
            stack.enter_context(torch.set_grad_enabled(with_gradients))
            yield

    def _restore_tensors(self) -> None:
        for tensor, memory, before, kept in self._tensors:
            if _place(tensor) != _place(memory):
                tensor.data = memory
            if digest(memory) != before:
                once = tuple(slice(None if step else 1) for step in memory.stride())
                with torch.inference_mode():
                    memory[once].copy_(kept.fetch()[once])

    def changes(self, module: Module) -> dict[str, Any]:
        """Return the plain attributes that are not as they were."""
        before = self._outlines[module]
        return {
            name: vars(module)[name]
            for name, (held, sums) in _outlines(module).items()
            if not (name in before and are_same(held, before[name][0]) and sums == before[name][1])
        }


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _outlines(module: Module) -> dict[str, tuple[list[Any], list[int]]]:
    """Return, for each plain attribute, the objects that it holds and its tensors' digests."""
    found = {}
    for name, value in plain_attributes(module).items():
        held = reachable(value, but_not=Module)
        inside = (part for item in held for part in contents(item))
        found[name] = [value, *inside], [digest(x) for x in held if torch.is_tensor(x)]
    return found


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


@dataclass(eq=False)
class Call:
    """What a module of the model under test got and gave."""

    autocast: torch.dtype | None
    weights: dict[str, Kept]  # its buffers, and parameters that the run has changed, as found
    ports: dict[str, Kept]  # of its arguments
    state: dict[str, Kept]  # with the ports
    outputs: dict[str, Kept] = field(default_factory=dict)
    written: dict[str, Kept] = field(default_factory=dict)  # the ports that it changed, afterwards
    port_gradients: Gradients = field(default_factory=dict)
    output_gradients: Gradients = field(default_factory=dict)
    weight_gradients: Gradients = field(default_factory=dict)
    resizes_a_list: bool = False  # among its arguments
    has_side_gradient: bool = False  # one can pass through an attribute, where nothing listens


class _Tap(torch.autograd.Function):
    """The same memory and strides, whose gradient is handed to `listen` on its way back."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, listen: Callable[..., None]) -> torch.Tensor:
        context.listen = listen
        context.set_materialize_grads(False)
        return tensor.data

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        if gradient is not None:
            context.listen(gradient)
        return gradient, None


@dataclass
class Recorder:
    """The one run of the model under test."""

    saved: Saved
    modules: Modules
    with_gradients: bool
    _calls: dict[Key, Call] = field(default_factory=dict)
    _leaves: dict[tuple[Module, str], torch.Tensor] = field(default_factory=dict)
    _digests: dict[tuple[Module, str], int] = field(default_factory=dict)  # of the parameters
    _is_over: bool = False  # a checkpointed module runs again in the backward pass

    def run(self, counterparts: Modules) -> dict[Key, Call]:
        model = self.saved.model
        with self.saved.running(self.with_gradients):
            change_weights(model, self._apart)
            for module in model.modules():
                for name, weight in module.named_parameters(recurse=False):
                    self._leaves[module, name], self._digests[module, name] = weight, digest(weight)
            intercept(self.modules, self._around, named_by=counterparts)
            given = mapped(self.saved.given, lambda _, x: self._apart(x).clone(), state=True)
            outputs, self._is_over = tensors_in(given.passed_to(model)), True
            if self.with_gradients:
                _run_backward(outputs)
        return self._calls

    def _apart(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return an alias, so that the user's tensor gets no `.grad`."""
        if not (self.with_gradients and tensor.requires_grad):
            return tensor
        alias = tensor.detach().requires_grad_()
        return torch.nn.Parameter(alias) if isinstance(tensor, torch.nn.Parameter) else alias

    def _kept(self, found: Mapping[str, torch.Tensor]) -> dict[str, Kept]:
        return {path: self.saved.keeper.keep(x) for path, x in found.items()}

    def _around(self, key: Key, inner: Callable[..., Any], arguments: Arguments) -> Any:
        if self._is_over:
            return arguments.passed_to(inner)
        module, ports = self.modules[key[0]], tensors_in(arguments)
        weights, own = dict(module.named_buffers(recurse=False)), module.named_parameters("", False)
        weights |= {name: x for name, x in own if digest(x) != self._digests.get((module, name))}
        state = self._kept(state_of(arguments, self.saved.changes(module)))
        casting = filter(torch.is_autocast_enabled, (x.device.type for x in ports.values()))
        autocast = next(map(torch.get_autocast_dtype, casting), None)
        call = Call(autocast, self._kept(weights), {p: state[p] for p in ports}, state)
        tapped = mapped(arguments, partial(self._tapped, call.port_gradients))
        histories = {path: (x, x.grad_fn) for path, x in tensors_in(tapped).items()}
        with self._tapped_weights(module, call):
            result = tapped.passed_to(inner)
        if self.with_gradients:
            leaves = (self._leaves.get((module, name)) for name in own_weights(module))
            left = reachable(self.saved.changes(module), module._buffers, *leaves, but_not=Module)
            call.has_side_gradient = any(torch.is_tensor(x) and not x.is_leaf for x in left)
        call.outputs, after = self._kept(tensors_in(result)), self._kept(tensors_in(tapped))
        call.written = {path: x for path, x in after.items() if x is not call.ports.get(path, x)}
        call.resizes_a_list = after.keys() != ports.keys()
        self._calls[key] = call
        result = mapped(result, partial(self._tapped, call.output_gradients))
        returned = {call.outputs[name]: x for name, x in tensors_in(result).items()}
        for path, (x, history) in histories.items():
            if x.grad_fn is not history:  # changed in place, and the caller may go on with it
                if (now := returned.get(after[path])) is None:
                    now = self._tapped(call.output_gradients, path, x)
                ports[path].copy_(now)
        return result

    def _tapped(self, found: Gradients, path: str, tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor

        def listen(gradient: torch.Tensor) -> None:
            found[path] = self.saved.keeper.keep(gradient.to_dense())

        found[path], tapped = None, _Tap.apply(tensor, listen)
        self.saved.keeper.share(tensor, tapped)
        return tapped

    @contextmanager
    def _tapped_weights(self, root: Module, call: Call) -> Iterator[None]:
        """Each call taps the weight itself, so a parent's gradient leaves out its children's."""
        with ExitStack() as undo:
            for inner, module in root.named_modules() if self.with_gradients else ():
                for name, weight in module._parameters.items():
                    if (leaf := self._leaves.get((module, name))) is not None:
                        undo.callback(assign, module, {name: weight})
                        path = tensors.joined(inner, name)
                        assign(module, {name: self._tapped(call.weight_gradients, path, leaf)})
            yield


def state_of(arguments: Arguments, attributes: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Return every tensor that a call finds, by path."""
    return tensors_in(attributes, "self", state=True) | tensors_in(arguments, state=True)


def _run_backward(outputs: Mapping[str, torch.Tensor]) -> None:
    """From the first output, which is the loss if the model computes one."""
    start = next((x for x in outputs.values() if x.requires_grad), None)
    if start is None:
        raise InputError(
            "No output of the model has a gradient. Call .requires_grad_() on the model or on an "
            "input, or leave `backward` out."
        )
    random = torch.randn(start.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    backward(start, random.to(start) if start.ndim else None)
