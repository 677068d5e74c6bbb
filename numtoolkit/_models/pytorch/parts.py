"""Judge a PyTorch model: each call of a module, and each weight that is not the reference's.

A module's own code is a function: its children's outputs go in, and their inputs come out.
"""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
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
from numtoolkit._importers.tracing import Tracing, seed_name
from numtoolkit._models.judging import GRADIENT, OUTPUT, Judge, Part, inputs_of, numbered
from numtoolkit._models.pytorch import running
from numtoolkit._models.pytorch.reference import ROOT, Port, Reference, Tensors, Visit
from numtoolkit._models.pytorch.running import Gradients, Key, Recorder, Saved, assign, own_weights
from numtoolkit._models.pytorch.tensors import Arguments, Keeper, Kept, joined, mapped, tensors_in
from numtoolkit._results.located import CallError
from numtoolkit._wording import listing

_ONE_AT_A_TIME = threading.RLock()  # a model that another thread is running has other weights
_ROOM_BESIDE_A_GPU = 8 << 30  # bytes of the host's memory, which such a model does not need
_COMPUTED = 4 * 2.0**-23  # how far two devices may be apart on a buffer that each computes
_CHUNK = 1 << 22  # elements
_PLAIN = (bool, int, float, str, tuple, type(None))
_NEARER = 4  # how many times nearer an output must be to one order than the other order is


def examine(
    model: Module, meant: Module | None, backward: bool, judge: Judge, args: Any, kwargs: Any
) -> None:
    if not isinstance(meant, Module | None):
        raise InputError(
            f"`reference` is a {type(meant).__name__}, but must be a torch.nn.Module with the "
            "model's module names. For one function, use nt.Case."
        )
    meant = model if meant is None else meant
    given = Arguments(meant, args, kwargs)
    room = 0 if all(weight.is_cpu for weight in model.parameters()) else _ROOM_BESIDE_A_GPU
    with _ONE_AT_A_TIME, torch.inference_mode(False), closing(Keeper(room)) as keeper:
        narrow = _commonest_type(tensors_in(given).values(), torch.float32)
        narrow = _commonest_type(model.parameters(), narrow)
        wide = torch.float64 if meant is model and narrow.itemsize > 2 else torch.float32
        wide = torch.promote_types(wide, _commonest_type(meant.parameters(), narrow))
        modules, counterparts = _counterparts(model, meant)
        saved = Saved(keeper, model, given)
        calls = Recorder(saved, modules, backward).run(counterparts)
        saved = saved if meant is model else Saved(keeper, meant, given)
        weights = _paired_weights(model, meant)
        in_type = partial(Reference, saved, counterparts, calls, weights, narrow)
        try:
            truth = (reference := in_type(wide)).run_freely()
        except (RuntimeError, AssertionError, TypeError):  # a kernel that takes one type only
            truth = (reference := in_type(None)).run_freely()
            judge.notes.append(f"The reference does not run in {wide}, so its errors are left out.")
        reference.run_in_step()
        if len(reference.visits) == 1 < len(list(model.modules())):
            judge.notes.append("No inner module has a counterpart, so the model is one part.")
        judge.expect(len(reference.visits) * (1 + backward) + 1)
        judge.has_nan_output = any(x.fetch().isnan().any() for x in calls[ROOT].outputs.values())
        relaid = _judge_outputs(judge, reference)
        if backward:
            _judge_gradients(judge, reference, relaid)
        judge.advance("shares")
        judge.shares = reference.shares(truth)


def _commonest_type(tensors: Iterable[torch.Tensor], default: torch.dtype) -> torch.dtype:
    """Return the float type, of 16 bits or more, that most of the elements have."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.element_size() > 1:
            sizes[tensor.dtype] += tensor.numel()
    return max(sizes, key=sizes.__getitem__, default=default)


def _counterparts(model: Module, meant: Module) -> tuple[dict[str, Module], dict[str, Module]]:
    """Return the modules that both have, by name. What is compiled as one is judged as one."""
    theirs, seen = dict(meant.named_modules(remove_duplicate=False)), set()
    modules = {}
    for name, module in model.named_modules():
        if name in theirs and id(theirs[name]) not in seen and "_orig_mod" not in name.split("."):
            modules[name] = module
            seen.add(id(theirs[name]))
    return modules, {name: theirs[name] for name in modules}


def _judge_outputs(judge: Judge, reference: Reference) -> set[str]:
    """Return the modules whose weights differ from the reference's on purpose."""
    relaid, unused = set[str](), dict(_differing_weights(reference))
    for (name, _), visit in reference.visits.items():
        judge.rows.append(CallError(name, visit.own_error, reference.carried[visit.key]))
        try:
            part, reason = _OwnCode(reference, visit).forward()
        except InputError as error:
            part, reason = None, str(error)
        if reason is not None:
            judge.skip(name, reason)
        used = {path: unused.pop(path) for path in [*unused] if _may_use(name, part, reason, path)}
        is_right = part is None or judge.passes(part)
        if not is_right and name in {*relaid, *(weight.name for weight in used.values())}:
            # A kernel may want its weights in another layout, or with a constant folded in.
            meant, _ = _OwnCode(reference, visit, as_meant=True).forward()
            if meant is not None and judge.passes(meant):
                relaid.add(name)
                said = "differs from the reference's, but the module gives the reference's result."
                judge.notes += [f"`{path}` {said}" for path in used]
                used, is_right = {}, True
        for weight in used.values():
            judge.blame(weight)
        if part is not None:
            judge.record(part, is_right)
        judge.advance(name)
    if names := listing([f"`{path}`" for path in unused]):
        judge.notes.append(f"Not the reference's, but not used in this run either: {names}.")
    return relaid


def _may_use(name: str, part: Part | None, reason: str | None, weight: str) -> bool:
    if name and not weight.startswith(f"{name}."):
        return False
    if reason is not None or (part and any(s.kind == "opaque" for s in part.program.nodes)):
        return True
    inner = weight.removeprefix(f"{name}.")
    return part is not None and not part.inputs.keys().isdisjoint((inner, f"self.{inner}"))


def _judge_gradients(judge: Judge, reference: Reference, relaid: set[str]) -> None:
    done = judge.settled
    for (name, _), visit in reversed(reference.visits.items()):
        try:
            if name not in done and (part := _OwnCode(reference, visit, name in relaid).backward()):
                is_right = judge.passes(part)
                if not is_right and any(one.call.has_side_gradient for one in visit.family()):
                    raise InputError("Some of it may pass through an attribute of a module.")
                judge.record(part, is_right)
        except InputError as error:
            judge.skip(name, f"Its gradient was not judged. {error}")
        judge.advance(name)


def _paired_weights(model: Module, reference: Module) -> Tensors:
    """Return the model's weight for each name of the reference's, but for packed or coded ones."""

    def by_name(root: Module) -> Tensors:
        modules = root.named_modules(remove_duplicate=False)
        return {joined(n, w): x for n, module in modules for w, x in own_weights(module).items()}

    def is_alike(tested: torch.Tensor, meant: torch.Tensor) -> bool:
        is_plain = type(tested) in (torch.Tensor, torch.nn.Parameter) and not tested.is_meta
        are_floats = all(x.is_floating_point() and x.element_size() > 1 for x in (tested, meant))
        is_typed = are_floats or tested.dtype == meant.dtype
        return is_plain and is_typed and tested.shape == meant.shape

    theirs = by_name(reference)
    return {n: x for n, x in by_name(model).items() if n in theirs and is_alike(x, theirs[n])}


def _differing_weights(reference: Reference) -> Iterator[tuple[str, Part]]:
    """Yield the path and the loading of each that differs by more than its rounding."""
    for name, module in reference.saved.model.named_modules():
        for weight, meant in own_weights(module).items():
            tested = reference.weights.get(path := joined(name, weight), meant)
            is_counter = not meant.ndim and not meant.is_floating_point()
            if tested is meant or is_counter or not _differs(tested.detach(), meant.detach()):
                continue
            x, actual = Kept.of(meant).array(), {OUTPUT: Kept.of(tested).array()}
            copy = Program({OUTPUT: apply("copy", given(weight, x.shape, format_of(x.dtype)))})
            note = f"The input is the reference's `{weight}`, and the output is the model's."
            yield path, Part(name, "load", copy, {weight: x}, actual, notes=(note,), about=weight)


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


class _OwnCode:
    """The reference's module as a function of named tensors, whose children only answer.

    It has the model's weights, or `as_meant` the reference's in the same types.
    """

    def __init__(self, reference: Reference, visit: Visit, as_meant: bool = False) -> None:
        self._visit, self._reference = visit, reference
        self.__wrapped__: Module = reference.modules[visit.name]  # which names it, and lists it
        self._inputs = {path: port.actual for path, port in visit.ports.items()} | visit.others
        self._outputs = {p: Port(x) for p, x in _written(visit).items()} | visit.outputs
        names = [child.name.removeprefix(f"{visit.name}.") for child in visit.children]
        self._children = dict(zip(numbered(names), visit.children, strict=True))
        hollow: dict[str, torch.Tensor] = {}
        for label, child in self._children.items():
            answers = _written(child) | {path: port.actual for path, port in child.outputs.items()}
            self._inputs |= {joined(label, path): kept for path, kept in answers.items()}
            self._outputs |= {joined(label, path): port for path, port in child.ports.items()}
            hollow |= tensors_in(child.result, joined(label, OUTPUT), state=True)
            for one in child.family():
                hollow |= tensors_in(one.left, _after(one), state=True)
        # What the model's children do not return.
        self._absent = {path: x for path, x in hollow.items() if path not in self._inputs}
        for path, x in self._absent.items():
            self._inputs[path] = Kept.of(torch.zeros((), dtype=x.dtype).expand(x.shape))
        self._weights: dict[str, tuple[Module, str]] = {}
        for inner, module in self.__wrapped__.named_modules():
            for name, meant in own_weights(module).items():
                if (tested := reference.weights.get(joined(visit.name, inner, name))) is not None:
                    kept = Kept.of(meant if as_meant else tested, tested.dtype)
                else:
                    is_cast = isinstance(meant, torch.nn.Parameter) and meant.is_floating_point()
                    kept = Kept.of(meant, reference.narrow if is_cast else None)
                found = None if inner or as_meant else visit.call.weights.get(name)
                label = joined(inner, name)
                label = f"self.{label}" if label in self._inputs else label
                self._inputs[label] = found if found and found.fits(meant) else kept
                self._weights[label] = module, name

    def __call__(self, /, **tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        visit, module, modules = self._visit, self.__wrapped__, self._reference.modules
        made: dict[str, torch.Tensor] = {}
        waiting: dict[str, list[tuple[str, Visit]]] = {}
        for label, child in self._children.items():
            waiting.setdefault(child.name, []).append((label, child))

        def filled(tree: Any, name: str = "self") -> Any:
            return mapped(tree, lambda path, _: tensors[path], name, state=True)

        def answer(key: Key, inner: Callable[..., Any], arguments: Arguments) -> Any:
            (label, child), ports = waiting[key[0]][key[1]], tensors_in(arguments)
            made.update({joined(label, path): x.clone() for path, x in ports.items()})
            for path in child.written:
                ports[path].copy_(tensors[joined(label, _as_returned(child, path))])
            for one in child.family():
                assign(modules[one.name], filled(one.left, _after(one)))
            result = filled(child.result, joined(label, OUTPUT))
            return mapped(result, lambda _, x: x.clone(), state=True)

        # A child may be held by another module than the one that calls it.
        children, autocast = {name: modules[name] for name in waiting}, visit.call.autocast
        with running.undone(module, *children.values()):
            for label, (holder, name) in self._weights.items():
                assign(holder, {name: tensors[label]})
            assign(module, filled(visit.found))
            running.intercept(children, answer)
            with torch.autocast("cpu", autocast, autocast is not None, cache_enabled=False):
                made |= tensors_in(filled(visit.arguments).passed_to(module._call_impl))
        made |= {path: tensors[path] for path in visit.written}
        return {
            n: x for n, x in made.items() if n in self._outputs and self._outputs[n].actual.fits(x)
        }

    def _traced(self, inputs: Mapping[str, Kept], gradients: list[str] | None = None) -> Program:
        return Function(self, "torch")._trace(Tracing(self, inputs, {}, gradients)).program

    def _program(self) -> Program:
        """Return the forward pass. Leaf modules with equal settings and shapes are traced once."""
        module, visit = self.__wrapped__, self._visit
        hooks = module._forward_hooks or module._forward_pre_hooks
        is_plain = not (module._modules or visit.children or visit.found or hooks)
        if not (is_plain and all(map(torch.is_tensor, visit.arguments.values()))):
            return self._traced(self._inputs)
        attributes = running.plain_attributes(module).items()
        settings = [(name, repr(x) if isinstance(x, _PLAIN) else id(x)) for name, x in attributes]
        tensors = self._inputs | {f"-> {name}": port.actual for name, port in self._outputs.items()}
        layouts = [(name, kept.shape, kept.kind) for name, kept in tensors.items()]
        key = type(module), visit.call.autocast, *settings, *layouts
        program = self._reference.programs.get(key) or self._traced(self._inputs)
        if not program.follows_values:
            self._reference.programs[key] = program
        return program

    def _part(
        self, program: Program, tensors: Mapping[str, Kept], actual: Mapping[str, np.ndarray]
    ) -> Part:
        """Return the part that has only the outputs in `actual`."""
        program = replace(program, outputs={name: program.outputs[name] for name in actual})
        inputs = {name: tensors[name].array() for name in inputs_of(*program.outputs.values())}
        return Part(self._visit.name, type(self.__wrapped__).__name__, program, inputs, actual)

    def forward(self) -> tuple[Part | None, str | None]:
        """Return the part, if it computes anything, and why some outputs cannot be judged."""
        if not self._outputs:
            return None, "it returns no tensor"
        if any(child.call.resizes_a_list for child in self._visit.children):
            return None, "a child adds to a list that it is passed, or takes from it"
        program, ports, reason = self._program(), {}, None
        for name, node in program.outputs.items():
            used = inputs_of(node)
            if any(self._reference.errors.get(self._inputs[one]) == math.inf for one in used):
                reason = "its inputs already hold NaN or infinity"
            elif lacking := self._absent.keys() & used:
                reason = f"it uses {listing(sorted(lacking))}, which the model does not return"
            elif not _only_passes_on(node, self._inputs, self._outputs[name].actual):
                ports[name] = self._outputs[name]
        if not ports:
            return None, reason
        part = self._part(program, self._inputs, {n: x.actual.array() for n, x in ports.items()})
        suspects, notes = {n: port.suspects for n, port in ports.items()}, _notes(self._visit)
        part = replace(part, program=_with_settled_ties(part), suspects=suspects, notes=(*notes,))
        return part.overflowing([name for name, port in ports.items() if port.overflows]), reason

    def backward(self) -> Part | None:
        """Return None if no gradient passes through this code. Raise if that is not known."""
        arrived, results = self._gradients()
        forward = self._program().outputs
        if not arrived and any(name in results for name in inputs_of(*forward.values())):
            raise InputError("The model's output here has none, although an input asks for one.")
        seeds = {name: kept for name, kept in arrived.items() if kept is not None}
        if lacking := seeds.keys() - forward.keys():
            raise InputError(f"The reference has no {listing(sorted(lacking))}.")
        wanted = [name for name in inputs_of(*(forward[one] for one in seeds)) if name in results]
        if not wanted:
            return None
        given = self._inputs | {seed_name(name): kept for name, kept in seeds.items()}
        program = self._traced(given, wanted)
        actual = {
            name: kept.array() if (kept := results[name]) else np.zeros(x.shape, given[name].dtype)
            for name, x in program.outputs.items()
            if not _only_passes_on(x, given, results[name])
        }
        if not actual:
            return None
        if not all(kept.fetch().isfinite().all() for kept in seeds.values()):
            raise InputError("The gradient that it got already holds NaN or infinity.")
        beyond = [n for n, x in actual.items() if x.dtype == np.float16 and np.isinf(x).any()]
        return replace(self._part(program, given, actual), about=GRADIENT).overflowing(beyond)

    def _gradients(self) -> tuple[Gradients, Gradients]:
        """Return those that came in at the outputs, and those that left at the inputs."""
        call = self._visit.call
        seeds, results = _of_outputs(self._visit), dict(call.port_gradients)
        for label, child in self._children.items():
            seeds |= {joined(label, path): g for path, g in child.call.port_gradients.items()}
            results |= {joined(label, path): g for path, g in _of_outputs(child).items()}
        for label in self._weights:
            name = label.removeprefix("self.")
            # A weight that a module without a counterpart uses got its gradient in that one's call.
            is_elsewhere = joined(self._visit.name, name) in self._reference.unvisited_weights
            if name in call.weight_gradients and not is_elsewhere:
                results[label] = call.weight_gradients[name]
        return seeds, results


def _after(visit: Visit) -> str:
    name, count = visit.key
    return f"{name}(#{count + 1})" if count else f"{name}()"


def _as_returned(visit: Visit, path: str) -> str:
    """Return the path of an argument changed in place: the output's, if it is that too."""
    same = (name for name, port in visit.outputs.items() if port.actual is visit.written[path])
    return next(same, path)


def _written(visit: Visit) -> dict[str, Kept]:
    return {_as_returned(visit, path): kept for path, kept in visit.written.items()}


def _of_outputs(visit: Visit) -> Gradients:
    """Return the outputs' gradients, by the reference's paths where it has them."""
    call = visit.call
    theirs = {port.actual: path for path, port in visit.outputs.items()}
    others = call.outputs.keys() - visit.outputs.keys()
    return {
        theirs.get(call.outputs[path], path) if path in others else path: gradient
        for path, gradient in call.output_gradients.items()
    }


def _only_passes_on(node: Node, inputs: Mapping[str, Kept], actual: Kept | None) -> bool:
    return node.kind == "input" and inputs[node.name] is actual


def _notes(visit: Visit) -> Iterator[str]:
    if lacking := [f"`{p}`" for p in tensors_in(visit.arguments) if p not in visit.ports]:
        yield (
            f"It was judged with the reference's {listing(lacking)}, since the model passes none "
            "of that shape and kind. If it should have, its caller is at fault."
        )
    for child in visit.children:
        if changed := [f"`{path}`" for path in child.call.written if path not in child.written]:
            yield f"`{child.name}` overwrites its {listing(changed)}; the reference's does not."


def _with_settled_ties(part: Part) -> Program:
    """Return equal integers in PyTorch's order, if that is of no effect or the kernel used it.

    A mixture of experts sorts its tokens by expert, which would leave every element in doubt.
    """
    program, value = part.program, Evaluator[Any](part.inputs)
    integers = integer_nodes(program.nodes)
    sorts = {
        s for s in program.nodes if s.kind == "argsort" and s.op == "any" and s.args[0] in integers
    }
    if not sorts:
        return program

    def ordered(sort: Callable[..., torch.Tensor]) -> dict[str, Node]:
        def change(old: Node, new: Node) -> Node:
            if old not in sorts:
                return new
            order = sort(torch.tensor(value(new.args[0]).value).long(), dim=new.axis)
            return constant(order.narrow(new.axis, 0, new.shape[new.axis]).numpy())

        return dict(program.rewritten(change).outputs)

    def holds(name: str, node: Node) -> bool:
        one, other = value(node).value, value(backwards[name]).value
        off, apart = (np.linalg.norm(x.astype(float) - one) for x in (part.actual[name], other))
        return bool(np.allclose(one, other, 1e-9, 1e-12) or _NEARER * off < apart)

    backwards = ordered(lambda x, dim: x.argsort(dim=dim, descending=True, stable=True).flip(dim))
    for stable in (True, False):  # as on a GPU, and as on a CPU
        outputs = ordered(partial(torch.argsort, stable=stable))
        if all(holds(name, node) for name, node in outputs.items()):
            return replace(program, outputs=outputs, follows_values=True)
    return program
