"""Each call of a module, and each weight that differs from the reference's, as a part to judge.

A module's own code is a function: its children's outputs go in, and their inputs come out.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._errors import InputError
from numtoolkit._floats.formats import format_of
from numtoolkit._graph.nodes import Node, apply, constant, given
from numtoolkit._graph.program import Program
from numtoolkit._graph.structure import integer_nodes
from numtoolkit._importers.function import Function
from numtoolkit._importers.pytorch.untraced import restored
from numtoolkit._importers.tracing import Tracing, seed_name
from numtoolkit._models.judging import GRADIENT, OUTPUT, Part, inputs_of, numbered
from numtoolkit._models.pytorch.recording import Gradients
from numtoolkit._models.pytorch.reference import ROOT, Port, Reference, Visit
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
from numtoolkit._wording import listing

_COMPUTED = 4 * 2.0**-23  # how far two devices may be apart on a buffer that each computes
_CHUNK = 1 << 22  # elements
_PLAIN = (bool, int, float, str, tuple, type(None))
_NEARER = 4  # how many times nearer an output must be to one order than the other order is


@dataclass
class Weights:
    model: Module
    reference: Module
    narrow: torch.dtype  # the model's

    @cached_property
    def _tested(self) -> dict[str, torch.Tensor]:
        modules = self.model.named_modules(remove_duplicate=False)
        return {joined(n, w): x for n, module in modules for w, x in own_weights(module).items()}

    def _counterpart(self, name: str, meant: torch.Tensor) -> torch.Tensor | None:
        """Return the model's own weight, unless it is packed or quantised."""
        tested = self._tested.get(name)
        if tested is None or type(tested) not in (torch.Tensor, torch.nn.Parameter):
            return None
        are_floats = all(x.is_floating_point() and x.element_size() > 1 for x in (tested, meant))
        is_alike = tested.shape == meant.shape and (are_floats or tested.dtype == meant.dtype)
        return tested if is_alike and not tested.is_meta else None

    def for_tracing(self, name: str, meant: torch.Tensor, is_as_meant: bool) -> Kept:
        """Return the model's, or else the reference's in the type that the model would give it."""
        if (tested := self._counterpart(name, meant)) is not None:
            return Kept.of(meant, tested.dtype) if is_as_meant else Kept.of(tested)
        is_cast = isinstance(meant, torch.nn.Parameter) and meant.is_floating_point()
        return Kept.of(meant, self.narrow if is_cast else None)

    def differing(self) -> Iterator[Part]:
        """Yield the loading of each that is further from the reference's than its rounding."""
        modules = self.reference.named_modules() if self.reference is not self.model else ()
        for name, module in modules:
            for weight, meant in own_weights(module).items():
                tested = self._counterpart(joined(name, weight), meant)
                is_counter = not meant.ndim and not meant.is_floating_point()
                if tested is None or is_counter or not _differs(tested.detach(), meant.detach()):
                    continue
                x, actual = Kept.of(meant).array(), {OUTPUT: Kept.of(tested).array()}
                copy = Program({OUTPUT: apply("copy", given(weight, x.shape, format_of(x.dtype)))})
                note = f"The input is the reference's `{weight}`, and the output is the model's."
                yield Part(name, "load", copy, {weight: x}, actual, notes=(note,), about=weight)


def _differs(tested: torch.Tensor, meant: torch.Tensor) -> bool:
    if torch.equal(tested, meant.to(tested.device, tested.dtype)):
        return False
    if not tested.is_floating_point():
        return True
    types = torch.finfo(tested.dtype), torch.finfo(meant.dtype)
    rtol, atol = max(_COMPUTED, *(t.eps for t in types)), max(t.tiny * t.eps for t in types)
    return not all(
        torch.allclose(a.double(), b.to(a.device, a.dtype).double(), rtol, atol, equal_nan=True)
        for a, b in zip(tested.flatten().split(_CHUNK), meant.flatten().split(_CHUNK), strict=True)
    )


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


@dataclass
class Parts:
    reference: Reference
    weights: Weights
    relaid: set[str] = field(default_factory=set)  # modules whose weights differ on purpose
    _programs: dict[tuple[Any, ...] | None, Program] = field(default_factory=dict)

    def of(self, visit: Visit, as_meant: bool = False) -> tuple[Part | None, str | None]:
        """Return the part, if it computes anything, and why some of its outputs cannot be judged.

        `as_meant` takes the reference's weights.
        """
        code = OwnCode(visit, self.reference, self.weights, as_meant)
        if not code.outputs:
            return None, "it returns no tensor"
        program, outputs, reason = self._traced(code), {}, None
        for name, node in program.outputs.items():
            used = inputs_of([node])
            if any(code.inputs[one] in self.reference.wrecked for one in used):
                reason = "its inputs already hold NaN or infinity"
            elif lacking := code.absent.intersection(used):
                reason = f"it uses {listing(sorted(lacking))}, which the model does not return"
            elif not _only_passes_on(node, code.inputs, code.outputs[name].actual):
                outputs[name] = node
        if not outputs:
            return None, reason
        inputs = {name: code.inputs[name].array() for name in inputs_of(list(outputs.values()))}
        actual = {name: code.outputs[name].actual.array() for name in outputs}
        # A sum with a mask overflows downwards and does no harm.
        is_wrecked = math.isinf(self.reference.carried[ROOT])
        beyond = [n for n in outputs if any(code.outputs[n].overflows[: 1 + is_wrecked])]
        part = Part(
            visit.key[0],
            type(code.__wrapped__).__name__,
            _with_settled_ties(replace(program, outputs=outputs), inputs, actual),
            inputs,
            actual,
            {name: code.outputs[name].suspects for name in outputs},
            tuple(_notes(visit)),
        )
        return part.overflowing(beyond), reason

    def gradient_of(self, visit: Visit) -> Part | None:
        """Return None if no gradient passes through its own code. Raise if that is not known."""
        code = OwnCode(visit, self.reference, self.weights, visit.key[0] in self.relaid)
        arrived, results = code.gradients()
        forward = self._traced(code).outputs
        used = inputs_of(list(forward.values()))
        if not arrived and any(name in results for name in used):
            raise InputError("The model's output here has none, although an input asks for one.")
        seeds = {name: kept for name, kept in arrived.items() if kept is not None}
        if lacking := seeds.keys() - forward.keys():
            raise InputError(f"The reference has no {listing(sorted(lacking))}.")
        wanted = [name for name in inputs_of([forward[one] for one in seeds]) if name in results]
        if not wanted:
            return None
        given = code.inputs | {seed_name(name): kept for name, kept in seeds.items()}
        program = Function(code, "torch")._trace(Tracing(code, given, {}, wanted)).program
        outputs = {
            n: s for n, s in program.outputs.items() if not _only_passes_on(s, given, results[n])
        }
        if not outputs:
            return None
        inputs = {name: given[name].array() for name in inputs_of(list(outputs.values()))}
        if not all(kept.fetch().isfinite().all() for kept in seeds.values()):
            raise InputError("The gradient that it got already holds NaN or infinity.")
        actual = {name: np.zeros(given[name].shape, given[name].dtype) for name in outputs}
        actual |= {name: kept.array() for name in outputs if (kept := results[name])}
        beyond = [n for n, x in actual.items() if x.dtype == np.float16 and np.isinf(x).any()]
        kind, program = type(code.__wrapped__).__name__, replace(program, outputs=outputs)
        return Part(visit.key[0], kind, program, inputs, actual, about=GRADIENT).overflowing(beyond)

    def _traced(self, code: OwnCode) -> Program:
        fingerprint = code.fingerprint()
        if fingerprint not in self._programs:
            program = Function(code, "torch")._trace(Tracing(code, code.inputs, {})).program
            if fingerprint is None or program.follows_values:
                return program
            self._programs[fingerprint] = program
        return self._programs[fingerprint]


def _only_passes_on(node: Node, inputs: Mapping[str, Kept], actual: Kept | None) -> bool:
    return node.kind == "input" and inputs[node.name] is actual


def _notes(visit: Visit) -> Iterator[str]:
    if lacking := [f"`{p}`" for p in visit.arguments.ports() if p not in visit.ports]:
        yield (
            f"It was judged with the reference's {listing(lacking)}, since the model passes none "
            "of that shape and kind. If it should have, its caller is at fault."
        )
    for child in visit.children:
        if changed := [f"`{path}`" for path in child.call.written if path not in child.written]:
            yield f"`{child.key[0]}` overwrites its {listing(changed)}; the reference's does not."


def _with_settled_ties(
    program: Program, inputs: Mapping[str, np.ndarray], actual: Mapping[str, np.ndarray]
) -> Program:
    """Return equal integers in PyTorch's order, if that is of no effect or the kernel used it.

    A mixture of experts sorts its tokens by expert, which would leave every element in doubt.
    """
    integers = integer_nodes(program.nodes)
    sorts = {
        s for s in program.nodes if s.kind == "argsort" and s.op == "any" and s.args[0] in integers
    }
    if not sorts:
        return program

    value: Evaluator[Any] = Evaluator(inputs)

    def ordered(sort: Callable[..., torch.Tensor]) -> dict[str, Node]:
        def change(old: Node, new: Node) -> Node:
            if old not in sorts:
                return new
            order = sort(torch.tensor(value(new.args[0]).value).long(), dim=new.axis)
            return constant(order.narrow(new.axis, 0, new.shape[new.axis]).numpy())

        return dict(program.rewritten(change).outputs)

    def holds(name: str, node: Node) -> bool:
        one, other = value(node).value, value(backwards[name]).value
        off, apart = (np.linalg.norm(x.astype(float) - one) for x in (actual[name], other))
        return bool(np.allclose(one, other, 1e-9, 1e-12) or _NEARER * off < apart)

    backwards = ordered(lambda x, dim: x.argsort(dim=dim, descending=True, stable=True).flip(dim))
    for stable in (True, False):  # as on a GPU, and as on a CPU
        outputs = ordered(partial(torch.argsort, stable=stable))
        if all(holds(name, node) for name, node in outputs.items()):
            return replace(program, outputs=outputs, follows_values=True)
    return program
