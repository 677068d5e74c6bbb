"""Runs of the reference in a wide type, beside what was recorded of the model."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from numtoolkit._errors import InputError
from numtoolkit._models.judging import Difference, Shares, split
from numtoolkit._models.pytorch import running
from numtoolkit._models.pytorch.running import Around, Call, Key, Modules, Saved, own_weights
from numtoolkit._models.pytorch.tensors import Arguments, Kept, digest, joined, mapped, tensors_in

ROOT: Key = ("", 0)
_A_MASK = -1e8  # a number below this only shuts an element out of a softmax
_NOISE = 32  # epsilons, by which two runs of a model in one type may differ

Tensors = Mapping[str, torch.Tensor]


@dataclass(eq=False)
class Port:
    """A recorded tensor, against what the reference made of the same inputs."""

    actual: Kept
    size: float = 0.0  # of the error
    error: Kept | None = None
    norms: torch.Tensor | None = None  # of the reference's rows
    suspects: list[tuple[int, ...]] = field(default_factory=list)
    overflows: bool = False

    def added_to(self, x: torch.Tensor, factor: Any) -> torch.Tensor:
        """Return another run's tensor with a multiple of this error, or with these integers."""
        if self.error is not None and self.norms is not None:
            # A row that is smaller in that run would also have been rounded more finely.
            scale = (_norms(x) / self.norms).nan_to_num(1).clamp(max=1)
            return x + factor * (self.error.fetch().to(x.device) * scale).to(x.dtype)
        is_chosen = bool(self.size) and not x.is_floating_point()
        return self.actual.fetch().to(x.device, x.dtype, copy=True) if is_chosen else x


@dataclass(eq=False)
class Visit:
    """A call of the reference's module that has a counterpart in the model's run.

    What the reference passed, returned, found and left has meta tensors for the real ones.
    """

    key: Key
    call: Call
    caller: str | None
    arguments: Arguments
    found: dict[str, Any]  # the module's attributes that the run had changed by the call's start
    ports: dict[str, Port]  # the arguments that the model passed too
    others: dict[str, Kept]  # state, and the reference's own ports
    children: list["Visit"] = field(default_factory=list)
    result: Any = None
    left: dict[str, Any] = field(default_factory=dict)  # by its end, and weights that it changed
    outputs: dict[str, Port] = field(default_factory=dict)
    written: dict[str, Kept] = field(default_factory=dict)  # the ports that both changed in place

    @property
    def name(self) -> str:
        return self.key[0]

    @property
    def own_error(self) -> float:
        passed = (port for child in self.children for port in child.ports.values())
        return max((port.size for port in (*self.outputs.values(), *passed)), default=0.0)

    def family(self) -> list["Visit"]:
        """Return this call and all inside it, in the order in which they ended."""
        return [*(one for child in self.children for one in child.family()), self]


@dataclass
class Reference:
    saved: Saved
    modules: Modules  # those that the model has too, by its names
    calls: Mapping[Key, Call]
    weights: Tensors  # the model's, by the reference's paths
    narrow: torch.dtype  # the model's
    wide: torch.dtype | None  # None to leave every type as it is
    carried: dict[Key, float] = field(default_factory=dict)  # has the calls with a counterpart
    errors: dict[Kept, float] = field(default_factory=dict)  # the size that each tensor carries
    visits: dict[Key, Visit] = field(default_factory=dict)  # in the order in which they ended
    programs: dict[Any, Any] = field(default_factory=dict)  # of leaf modules, by their settings

    @contextmanager
    def _after_a_run(self, around: Around, with_gradients: bool = False) -> Iterator[Tensors]:
        """Yield the outputs, before the run is undone."""
        model, given = self.saved.model, self.saved.given
        home = next((weight.device for weight in model.parameters()), None)
        is_apart = home is not None and all(x.device != home for x in tensors_in(given).values())

        def widened(x: torch.Tensor) -> torch.Tensor:
            is_narrow = self.wide is not None and 1 < x.element_size() < self.wide.itemsize
            return x.detach().to(self.wide) if is_narrow and x.is_floating_point() else x.detach()

        def placed(_: str, x: torch.Tensor) -> torch.Tensor:
            x = x.detach().to(home if is_apart else x.device, copy=True)
            return _converted(x, self.wide or x.dtype)

        with self.saved.running(with_gradients), ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda") if self.wide else ()):
                stack.enter_context(torch.autocast(device, enabled=False))
            running.change_weights(model, widened)
            running.intercept(self.modules, around)
            if with_gradients:
                stack.enter_context(self._saving_to_the_keeper())
            yield tensors_in(mapped(given, placed, state=True).passed_to(model))

    def _run(self, around: Around) -> Tensors:
        with self._after_a_run(around) as outputs:
            return outputs

    def run_freely(self) -> Tensors:
        """Return the reference's outputs. Note the calls with a counterpart, and their errors."""
        counts: Counter[str] = Counter()

        def around(key: Key, inner: Callable[..., Any], arguments: Arguments) -> Any:
            counts[key[0]] += 1
            if (call := self.calls.get(key)) is None:
                return arguments.passed_to(inner)
            ports = tensors_in(arguments)
            for path, kept in _fitting(call.ports, ports).items():
                self._carried(kept, ports[path])
            outputs = tensors_in(result := arguments.passed_to(inner))
            pairs = _matched(call.outputs, outputs)
            sizes = [self._carried(kept, outputs[path]) for path, kept in pairs.items()]
            if _is_alike(call, ports, outputs) or (key == ROOT and pairs):
                self.carried[key] = sizes[0] if sizes else 0.0
            return result

        outputs = self._run(around)
        recorded, alike = (Counter(name for name, _ in keys) for keys in (self.calls, self.carried))
        paired = {name for name, count in alike.items() if count == counts[name] == recorded[name]}
        self.carried = {key: size for key, size in self.carried.items() if key[0] in paired}
        if ROOT not in self.carried or not outputs:
            sides = self.calls[ROOT].outputs, outputs
            given, meant = ([tuple(x.shape) for x in side.values()] for side in sides)
            raise InputError(
                f"The model gives tensors of shapes {given} and the reference {meant}. "
                "Both must return the same tensors."
            )
        return outputs

    def _carried(self, kept: Kept, truth: torch.Tensor) -> float:
        if kept not in self.errors and truth.is_floating_point():
            self.errors[kept] = _difference(kept.fetch(), truth).size
        return self.errors.get(kept, 0.0)

    def run_in_step(self) -> None:
        """Put each recorded tensor in the place of the reference's, which leaves own errors."""
        stack: list[Visit] = []

        def around(key: Key, inner: Callable[..., Any], arguments: Arguments) -> Any:
            if key not in self.carried:
                return arguments.passed_to(inner)
            call, module = self.calls[key], self.modules[key[0]]
            ports = {p: Port(x) for p, x in _fitting(call.ports, tensors_in(arguments)).items()}
            arguments = mapped(arguments, partial(self._forced, ports))
            found, caller = self.saved.changes(module), stack[-1].name if stack else None
            state = {p: x for p, x in running.state_of(arguments, found).items() if p not in ports}
            recorded = _fitting(call.state, state)
            others = {path: recorded.get(path) or self._narrowed(x) for path, x in state.items()}
            visit = Visit(key, call, caller, _hollow(arguments), _hollow(found), ports, others)
            passed = tensors_in(arguments)
            versions, weights = _versions(passed), _versions(own_weights(module))
            stack.append(visit)
            result = arguments.passed_to(inner)
            stack.pop()
            changed = _changed(own_weights(module), weights)
            visit.result = _hollow(result)
            visit.left = _hollow(self.saved.changes(module) | changed)
            written = _changed(passed, versions)
            visit.written = {p: x for p, x in call.written.items() if p in written and p in ports}
            if stack:
                stack[-1].children.append(visit)
            self.visits[key] = visit
            pairs = _matched(call.outputs, tensors_in(result))
            visit.outputs = {path: Port(kept) for path, kept in pairs.items()}
            return mapped(result, partial(self._forced, visit.outputs))

        self._run(around)

    def _narrowed(self, tensor: torch.Tensor) -> Kept:
        """Return the reference's own tensor, in the type that the model would give it."""
        kept = self.saved.keeper.keep(tensor)
        kind = self.narrow if tensor.is_floating_point() else tensor.dtype
        return Kept(kept.shape, kind, lambda: _converted(kept.fetch(), kind))

    def _forced(self, ports: Mapping[str, Port], path: str, truth: torch.Tensor) -> torch.Tensor:
        """Return the recorded tensor, if there is one, and measure its error."""
        if (port := ports.get(path)) is None:
            return truth
        actual = port.actual.fetch().to(truth.device)
        if torch.equal(actual.to(truth.dtype), truth):
            return truth
        difference = _difference(actual if actual.is_floating_point() else actual.float(), truth)
        port.size, port.suspects = difference.size, difference.suspects()
        if truth.is_floating_point() and math.isfinite(port.size):
            port.error = self.saved.keeper.copy(difference.error.bfloat16())  # three digits do
            port.norms = _norms(truth)
        elif truth.is_floating_point():
            # A sum with a mask overflows downwards, and does no harm unless the output shows it.
            beyond = difference.truth[actual.isinf()]
            beyond = beyond.abs() if math.isinf(self.carried[ROOT]) else beyond
            port.overflows = bool((beyond > torch.finfo(actual.dtype).max).any())
        return torch.empty_like(truth).copy_(actual)

    def shares(self, truth: Tensors) -> Shares:
        """Return those of the first output that is of floats; of a loss, if there is no other."""
        ports = self.visits[ROOT].outputs
        floats = [p for p in truth if p in ports and ports[p].actual.kind.is_floating_point]
        if not floats:
            return Shares()
        path = min(floats, key=lambda path: not ports[path].actual.shape)
        final = _difference(ports[path].actual.fetch(), truth[path])

        def rerun(names: Collection[str]) -> Difference:
            outputs = self._run(partial(self._adding_errors, dict.fromkeys(names, 1.0)))
            return _difference(outputs[path], truth[path])

        own = [(visit.name, visit.own_error) for visit in self.visits.values()]
        noise = _NOISE * torch.finfo(final.truth.dtype).eps
        return split(final, own, partial(self._derivatives, path), rerun, noise)

    def _derivatives(self, path: str, names: Collection[str], along: Any) -> dict[str, float]:
        """Return how fast each named module's own error moves an output along a direction."""
        # Halfway between the reference and the model, a derivative is right to second order.
        factors = {name: torch.tensor(0.5, requires_grad=True) for name in names}
        keys, repeated = dict[Any, Key](), {name for name, count in self.visits if count}

        def around(key: Key, inner: Callable[..., Any], arguments: Arguments) -> Any:
            """A checkpoint runs a call again in the backward pass. Its inputs say which one."""
            ports = tensors_in(arguments).values() if key[0] in repeated else ()
            first = keys.setdefault((key[0], *map(digest, ports)), key)
            return self._adding_errors(
                factors, key if key in self.calls else first, inner, arguments
            )

        try:
            with self._after_a_run(around, with_gradients=True) as outputs:
                running.backward(outputs[path], along.to(outputs[path].dtype), factors.values())
        except RuntimeError:  # a kernel with no gradient
            return dict.fromkeys(names, 0.0)
        return {name: float(factor.grad or 0) for name, factor in factors.items()}

    def _adding_errors(
        self, factors: Mapping[Any, Any], key: Key, inner: Callable[..., Any], arguments: Arguments
    ) -> Any:
        """Return a call's result. An error in what a module is passed is its caller's."""

        def add(ports: Mapping[str, Port], owner: str | None, path: str, x: torch.Tensor) -> Any:
            is_added = owner in factors and path in ports and ports[path].actual.fits(x)
            return ports[path].added_to(x, factors[owner]) if is_added else x

        if (visit := self.visits.get(key)) is None:
            return arguments.passed_to(inner)
        result = mapped(arguments, partial(add, visit.ports, visit.caller)).passed_to(inner)
        return mapped(result, partial(add, visit.outputs, visit.name))

    def _saving_to_the_keeper(self) -> Any:
        """Return hooks, without which what autograd saves would grow with the model's depth."""
        weights = *self.saved.model.parameters(), *self.saved.model.buffers()
        lasting = {weight.untyped_storage().data_ptr() for weight in weights}

        def pack(x: torch.Tensor) -> Any:
            if x.untyped_storage().data_ptr() in lasting:
                return x.detach
            # Fused kernels expect the same order of axes in memory.
            order = sorted(range(x.ndim), key=lambda axis: -(x.stride(axis) or math.inf))
            kept, device = self.saved.keeper.copy(x.permute(order)), x.device
            return lambda: kept.fetch().to(device).movedim(tuple(range(len(order))), order)

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())

    @cached_property
    def unvisited_weights(self) -> set[str]:
        calls = (pair for pair in self.calls.items() if pair[0] not in self.visits)
        return {joined(key[0], weight) for key, call in calls for weight in call.weight_gradients}


def _difference(actual: torch.Tensor, truth: torch.Tensor) -> Difference:
    lowest = torch.finfo(actual.dtype).min
    truth = truth.detach().to(torch.promote_types(truth.dtype, torch.float32))
    error = actual.to(truth.device).to(truth.dtype) - truth
    low, high = truth.aminmax() if truth.numel() else (0, 0)
    if not max(lowest / 2, _A_MASK) < low <= high < math.inf:
        is_mask = (truth < _A_MASK) | ((truth / lowest - 1).abs() < 0.01)
        is_idle = (is_mask & (error + truth < truth.clamp(min=-2e4) / 4)) | ~truth.isfinite()
        error, truth = error.masked_fill(is_idle, 0), truth.masked_fill(is_idle, 0)
    return Difference(error, truth, torch)


def _converted(tensor: torch.Tensor, kind: torch.dtype) -> torch.Tensor:
    """Return floats in `kind`. One type's lowest number, as in a mask, becomes the other's."""
    if not tensor.is_floating_point() or tensor.dtype == kind:
        return tensor
    is_lowest = tensor == torch.finfo(tensor.dtype).min
    return tensor.to(kind).masked_fill(is_lowest, torch.finfo(kind).min)


def _versions(tensors: Tensors) -> dict[str, tuple[int, int]]:
    return {name: (id(x), x.is_inference() or x._version) for name, x in tensors.items()}


def _changed(tensors: Tensors, before: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {n: tensors[n] for n, now in _versions(tensors).items() if now != before.get(n)}


def _norms(tensor: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(tensor.detach(), dim=-1, keepdim=True)


def _hollow(tree: Any) -> Any:
    return mapped(tree, lambda _, x: torch.empty(x.shape, dtype=x.dtype, device="meta"), state=True)


def _fitting(recorded: Mapping[str, Kept], tensors: Tensors) -> dict[str, Kept]:
    return {p: recorded[p] for p, x in tensors.items() if p in recorded and recorded[p].fits(x)}


def _matched(recorded: Mapping[str, Kept], outputs: Tensors) -> dict[str, Kept]:
    """Return the outputs by the reference's paths. One side may wrap what the other returns."""
    if recorded and outputs and not recorded.keys() & outputs.keys():
        recorded = {next(iter(outputs)): next(iter(recorded.values()))}
    return _fitting(recorded, outputs)


def _is_alike(call: Call, ports: Tensors, outputs: Tensors) -> bool:
    """Return whether two modules have the same job. A norm that adds a residual has not."""
    sides = (ports, _fitting(call.ports, ports)), (outputs, _matched(call.outputs, outputs))
    takes_more = len(call.ports) > len(ports) and len(call.outputs) > len(outputs)
    return not takes_more and all(next(iter(ours)) in paired for ours, paired in sides if ours)
