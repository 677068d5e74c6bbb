"""A module's own code as a function: its children's outputs go in, and their inputs come out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from numtoolkit._importers.pytorch.untraced import restored
from numtoolkit._models.judging import numbered
from numtoolkit._models.pytorch.recording import Gradients
from numtoolkit._models.pytorch.reference import Port, Reference, Visit
from numtoolkit._models.pytorch.running import (
    Key,
    intercept,
    joined,
    own_weights,
    plain_attributes,
    put_weight,
    same_draws,
)
from numtoolkit._models.pytorch.tensors import Kept
from numtoolkit._models.pytorch.trees import (
    Arguments,
    mapped_attributes,
    mapped_result,
    result_ports,
)
from numtoolkit._models.pytorch.weights import Weights

_PLAIN = (bool, int, float, str, tuple, type(None))


class OwnCode:
    """The reference's module as a function of named tensors, whose children only answer."""

    def __init__(
        self, visit: Visit, reference: Reference, weights: Weights, as_meant: bool
    ) -> None:
        self.visit, self._reference, self._modules = visit, reference, reference.modules
        self.__wrapped__: Module = reference.modules[visit.key[0]]  # which names it, and lists it
        self.inputs = {path: port.actual for path, port in visit.ports.items()} | visit.others
        self.outputs = visit.outputs | {
            path: Port(kept)
            for path, kept in visit.written.items()
            if _as_returned(visit, path) == path
        }
        self.absent: set[str] = set()  # what the model's children do not return
        names = [child.key[0].removeprefix(f"{visit.key[0]}.") for child in visit.children]
        self._labels = dict(zip(visit.children, numbered(names), strict=True))
        for child, label in self._labels.items():
            self.outputs |= {joined(label, path): port for path, port in child.ports.items()}
            for path, kept in child.written.items():
                self.inputs[joined(label, _as_returned(child, path))] = kept
            note = partial(self._note_answer, child, label)
            mapped_result(child.result, note, note)
            for one in child.family():
                mapped_attributes(one.left, self._note_absent, _after(one))
        self._weights: dict[str, tuple[Module, str]] = {}
        for inner, module in self.__wrapped__.named_modules():
            for name, meant in own_weights(module).items():
                kept = weights.for_tracing(joined(visit.key[0], inner, name), meant, as_meant)
                found = None if inner or as_meant else visit.call.buffers.get(name)
                label = joined(inner, name)
                label = f"self.{label}" if label in self.inputs else label
                self.inputs[label] = found if found and found.fits(meant) else kept
                self._weights[label] = module, name

    def _note_answer(self, child: Visit, label: str, path: str, hollow: torch.Tensor) -> Any:
        if path not in child.outputs:
            return self._note_absent(joined(label, path), hollow)
        self.inputs[joined(label, path)] = child.outputs[path].actual
        return hollow

    def _note_absent(self, name: str, hollow: torch.Tensor) -> Any:
        self.absent.add(name)
        self.inputs[name] = Kept.of(torch.zeros((), dtype=hollow.dtype).expand(hollow.shape))
        return hollow

    def __call__(self, /, **tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        made: dict[str, torch.Tensor] = {}
        waiting: dict[str, list[Visit]] = {}
        for child in self.visit.children:
            waiting.setdefault(child.key[0], []).append(child)

        def answer(key: Key, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            name, count = key
            child = waiting[name][count]
            label = self._labels[child]
            ports = Arguments.of(self._modules[name], args, kwargs).ports()
            made.update({joined(label, path): x.clone() for path, x in ports.items()})
            for path in child.written:
                ports[path].copy_(tensors[joined(label, _as_returned(child, path))])
            for one in child.family():
                _assign(self._modules[one.key[0]], mapped_attributes(one.left, own, _after(one)))

            def given(path: str, _: torch.Tensor) -> torch.Tensor:
                return tensors[joined(label, path)].clone()

            return mapped_result(child.result, given, given)

        def own(path: str, _: torch.Tensor) -> torch.Tensor:
            return tensors[path]

        module, autocast = self.__wrapped__, self.visit.call.autocast
        # A child may be held by another module than the one that calls it.
        with restored(module, *(self._modules[name] for name in waiting)), same_draws():
            for label, (holder, name) in self._weights.items():
                put_weight(holder, name, tensors[label])
            _assign(module, mapped_attributes(self.visit.found, own, "self"))
            intercept({name: self._modules[name] for name in waiting}, answer)
            with torch.autocast("cpu", autocast, autocast is not None, cache_enabled=False):
                result = self.visit.arguments.mapped(own, own).passed_to(module._call_impl)
                made |= result_ports(result)
        made |= {path: tensors[path] for path in self.visit.written}
        return {
            n: x for n, x in made.items() if n in self.outputs and self.outputs[n].actual.fits(x)
        }

    def gradients(self) -> tuple[Gradients, Gradients]:
        """Return those that came in at the outputs, and those that left at the inputs."""
        call = self.visit.call
        seeds, results = _of_outputs(self.visit), dict(call.port_gradients)
        for child, label in self._labels.items():
            seeds |= {joined(label, path): g for path, g in child.call.port_gradients.items()}
            results |= {joined(label, path): g for path, g in _of_outputs(child).items()}
        # A weight that a module without a counterpart uses got its gradient in that one's call.
        weights = {label: label.removeprefix("self.") for label in self._weights}
        results |= {
            label: call.weight_gradients[name]
            for label, name in weights.items()
            if name in call.weight_gradients
            and joined(self.visit.key[0], name) not in self._reference.unvisited_weights
        }
        return seeds, results

    def fingerprint(self) -> tuple[Any, ...] | None:
        """Return what is equal for modules that trace to one program; None if that is unknown."""
        module, visit = self.__wrapped__, self.visit
        hooks = module._forward_hooks or module._forward_pre_hooks
        arguments = [*visit.arguments.positional.values(), *visit.arguments.keywords.values()]
        is_plain = not (module._modules or visit.children or visit.found or hooks)
        if not is_plain or not all(map(torch.is_tensor, arguments)):
            return None
        settings = [
            (name, repr(value) if isinstance(value, _PLAIN) else id(value))
            for name, value in plain_attributes(module).items()
        ]
        tensors = {**self.inputs, **{f"-> {n}": port.actual for n, port in self.outputs.items()}}
        layouts = [(name, kept.shape, kept.kind) for name, kept in tensors.items()]
        return type(module), visit.call.autocast, *settings, *layouts


def _after(visit: Visit) -> str:
    name, count = visit.key
    return f"{name}(#{count + 1})" if count else f"{name}()"


def _assign(module: Module, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if name in own_weights(module):
            put_weight(module, name, value)
        else:
            vars(module)[name] = value


def _as_returned(visit: Visit, path: str) -> str:
    """Return the path of an argument changed in place: the output's, if it is that too."""
    same = (name for name, port in visit.outputs.items() if port.actual is visit.written[path])
    return next(same, path)


def _of_outputs(visit: Visit) -> Gradients:
    """Return the outputs' gradients, by the reference's paths where it has them."""
    call = visit.call
    theirs = {port.actual: path for path, port in visit.outputs.items()}
    others = call.outputs.keys() - visit.outputs.keys()
    return {
        theirs.get(call.outputs[path], path) if path in others else path: gradient
        for path, gradient in call.output_gradients.items()
    }
