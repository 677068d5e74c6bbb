"""The one run of the model under test, which keeps what each module got and gave."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from numtoolkit._errors import InputError
from numtoolkit._importers.pytorch.untraced import reachable
from numtoolkit._models.pytorch.running import (
    Changes,
    Key,
    Saved,
    backward,
    change_weights,
    digest,
    intercept,
    joined,
)
from numtoolkit._models.pytorch.tensors import Keeper, Kept
from numtoolkit._models.pytorch.trees import (
    Arguments,
    mapped_attributes,
    mapped_result,
    result_ports,
)

# Has each tensor that asked for a gradient: the one that this call alone gave it, if any.
Gradients = dict[str, Kept | None]


@dataclass(eq=False)
class Call:
    autocast: torch.dtype | None
    buffers: dict[str, Kept]  # its own, and parameters that the run has changed, as found
    ports: dict[str, Kept] = field(default_factory=dict)  # of its arguments
    state: dict[str, Kept] = field(default_factory=dict)
    outputs: dict[str, Kept] = field(default_factory=dict)
    written: dict[str, Kept] = field(default_factory=dict)  # the ports that it changed, afterwards
    port_gradients: Gradients = field(default_factory=dict)
    output_gradients: Gradients = field(default_factory=dict)
    weight_gradients: Gradients = field(default_factory=dict)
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
    modules: Mapping[str, Module]
    counterparts: Mapping[str, Module]  # which name the arguments
    keeper: Keeper
    with_gradients: bool
    _calls: dict[Key, Call] = field(default_factory=dict)
    _leaves: dict[tuple[Module, str], torch.Tensor] = field(default_factory=dict)
    _digests: dict[tuple[Module, str], int] = field(default_factory=dict)  # of the parameters
    _changes: Changes = field(init=False)
    _is_over: bool = False  # a checkpointed module runs again in the backward pass

    def run(self, given: Arguments, saved: Saved) -> dict[Key, Call]:
        def apart(tensor: torch.Tensor) -> torch.Tensor:
            """Return an alias, so that the user's tensor gets no `.grad`."""
            if not (self.with_gradients and tensor.requires_grad):
                return tensor
            alias = tensor.detach().requires_grad_()
            return torch.nn.Parameter(alias) if isinstance(tensor, torch.nn.Parameter) else alias

        def copied(_: str, tensor: torch.Tensor) -> torch.Tensor:
            return apart(tensor).clone()

        model = self.modules[""]
        with saved.restored(), torch.enable_grad() if self.with_gradients else torch.no_grad():
            change_weights(model, apart)
            for module in model.modules():
                for name, weight in module.named_parameters(recurse=False):
                    self._leaves[module, name], self._digests[module, name] = weight, digest(weight)
            self._changes = Changes(self.modules.values())
            intercept(self.modules, self._around)
            result = given.mapped(copied, copied).passed_to(model)
            self._is_over = True
            if self.with_gradients:
                _run_backward(result_ports(result))
        return self._calls

    def _around(self, key: Key, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._is_over:
            return inner(*args, **kwargs)
        module, keep = self.modules[key[0]], self.keeper.keep
        arguments = Arguments.of(self.counterparts[key[0]], args, kwargs)
        ports, buffers = arguments.ports(), dict(module.named_buffers(recurse=False))
        weights = module.named_parameters(recurse=False)
        buffers |= {n: x for n, x in weights if digest(x) != self._digests.get((module, n))}
        call = Call(_autocast(ports), {name: keep(x) for name, x in buffers.items()})
        mapped_attributes(self._changes.of(module), self._keeping(call.state), "self")
        arguments.mapped(self._keeping(call.ports), self._keeping(call.state))
        tapped = arguments.mapped(functools.partial(self._tapped, call.port_gradients))
        histories = {path: (x, x.grad_fn) for path, x in tapped.ports().items()}
        with self._tapped_weights(module, call):
            result = tapped.passed_to(inner)
        if self.with_gradients:
            leaves = (self._leaves.get((module, name)) for name in module._parameters)
            left = reachable(self._changes.of(module), module._buffers, *leaves, but_not=Module)
            call.has_side_gradient = any(torch.is_tensor(x) and not x.is_leaf for x in left)
        outputs = result_ports(result)
        call.outputs = {path: keep(x) for path, x in outputs.items()}
        after = {path: keep(x) for path, x in tapped.ports().items()}
        call.written = {path: x for path, x in after.items() if x is not call.ports[path]}
        self._calls[key] = call
        result = mapped_result(result, functools.partial(self._tapped, call.output_gradients))
        returned = {call.outputs[name]: x for name, x in result_ports(result).items()}
        for path, (x, history) in histories.items():
            if x.grad_fn is not history:  # changed in place, and the caller may go on with it
                if (now := returned.get(after[path])) is None:
                    now = self._tapped(call.output_gradients, path, x)
                ports[path].copy_(now)
        return result

    def _keeping(self, found: dict[str, Kept]) -> Callable[[str, torch.Tensor], torch.Tensor]:
        def keep(path: str, tensor: torch.Tensor) -> torch.Tensor:
            found[path] = self.keeper.keep(tensor)
            return tensor

        return keep

    def _tapped(self, found: Gradients, path: str, tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor

        def listen(gradient: torch.Tensor) -> None:
            found[path] = self.keeper.keep(gradient.to_dense())

        found[path], tapped = None, _Tap.apply(tensor, listen)
        self.keeper.share(tensor, tapped)
        return tapped

    @contextmanager
    def _tapped_weights(self, root: Module, call: Call) -> Iterator[None]:
        """Each call taps the weight itself, so a parent's gradient leaves out its children's."""
        before = []
        for inner, module in root.named_modules() if self.with_gradients else ():
            for name, weight in module._parameters.items():
                if (leaf := self._leaves.get((module, name))) is not None:
                    before.append((module, name, weight))
                    module._parameters[name] = self._tapped(
                        call.weight_gradients, joined(inner, name), leaf
                    )
        yield
        for module, name, weight in before:
            module._parameters[name] = weight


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


def _autocast(ports: Mapping[str, torch.Tensor]) -> torch.dtype | None:
    devices = (x.device.type for x in ports.values())
    return next(
        (torch.get_autocast_dtype(d) for d in devices if torch.is_autocast_enabled(d)), None
    )
