"""Runs of the reference in a wide type, beside what was recorded of the model."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.nn import Module

from numtoolkit._errors import InputError
from numtoolkit._models.pytorch.recording import Call
from numtoolkit._models.pytorch.running import (
    Around,
    Changes,
    Key,
    Saved,
    backward,
    change_weights,
    converted,
    digest,
    intercept,
    joined,
    own_weights,
)
from numtoolkit._models.pytorch.tensors import Difference, Keeper, Kept
from numtoolkit._models.pytorch.trees import (
    Arguments,
    mapped_attributes,
    mapped_result,
    result_ports,
)

ROOT: Key = ("", 0)


@dataclass(eq=False)
class Port:
    """A recorded tensor, against what the reference made of the same inputs."""

    actual: Kept
    size: float = 0.0  # of the error
    error: Kept | None = None
    norms: torch.Tensor | None = None  # of the reference's rows
    suspects: list[tuple[int, ...]] = field(default_factory=list)
    overflows: tuple[bool, bool] = (False, False)  # upwards, downwards


@dataclass(eq=False)
class Visit:
    """A call of the reference's module that has a counterpart in the model's run."""

    key: Key
    call: Call
    parent: "Visit | None"
    children: list["Visit"] = field(default_factory=list)
    # What the reference passed and returned, with meta tensors in place of the real ones.
    arguments: Arguments = field(default_factory=lambda: Arguments({}, {}))
    result: Any = None
    ports: dict[str, Port] = field(default_factory=dict)  # the arguments that the model passed too
    others: dict[str, Kept] = field(default_factory=dict)  # state, and the reference's own ports
    outputs: dict[str, Port] = field(default_factory=dict)
    written: dict[str, Kept] = field(default_factory=dict)  # the ports that both changed in place
    # The module's attributes that the run had changed by the call's start, and by its end.
    found: dict[str, Any] = field(default_factory=dict)
    left: dict[str, Any] = field(default_factory=dict)  # with the weights that the call changed

    @property
    def own_error(self) -> float:
        passed = (port for child in self.children for port in child.ports.values())
        return max((port.size for port in (*self.outputs.values(), *passed)), default=0.0)

    def family(self) -> list["Visit"]:
        """Return this call and all inside it, in the order in which they ended."""
        return [*(one for child in self.children for one in child.family()), self]


@dataclass
class Reference:
    modules: Mapping[str, Module]  # those that the model has too, by its names
    given: Arguments
    saved: Saved
    wide: torch.dtype | None  # None to leave every type as it is
    narrow: torch.dtype  # the model's
    calls: Mapping[Key, Call]
    keeper: Keeper
    carried: dict[Key, float] = field(default_factory=dict)  # has the calls with a counterpart
    wrecked: set[Kept] = field(default_factory=set)  # not finite, where the reference's is
    visits: dict[Key, Visit] = field(default_factory=dict)  # in the order in which they ended
    _sizes: dict[Kept, float] = field(default_factory=dict)  # of the error that each carries

    def _widened(self, tensor: torch.Tensor) -> torch.Tensor:
        is_narrow = self.wide is not None and 1 < tensor.element_size() < self.wide.itemsize
        is_changed = is_narrow and tensor.is_floating_point()
        return tensor.detach().to(self.wide) if is_changed else tensor.detach()

    @contextmanager
    def _running(self, around: Around, with_gradients: bool = False) -> Iterator[Counter[str]]:
        mode = torch.enable_grad if with_gradients else torch.no_grad
        with self.saved.restored(), mode(), ExitStack() as stack:
            for device in ("cpu", "cuda") if self.wide else ():
                if torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, enabled=False))
            change_weights(self.modules[""], self._widened)
            yield intercept(self.modules, around)

    def _run(self) -> Any:
        root = self.modules[""]
        home = next((weight.device for weight in root.parameters()), None)
        is_apart = home is not None and all(x.device != home for x in self.given.ports().values())

        def placed(_: str, tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor.detach().to(home if is_apart else tensor.device, copy=True)
            return converted(tensor, self.wide or tensor.dtype)

        return self.given.mapped(placed, placed).passed_to(root)

    def run_freely(self) -> dict[str, torch.Tensor]:
        """Return the reference's outputs. Note the calls with a counterpart, and their errors."""

        def around(key: Key, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if (call := self.calls.get(key)) is None:
                return inner(*args, **kwargs)
            ports = Arguments.of(self.modules[key[0]], args, kwargs).ports()
            for path, x in ports.items():
                if path in call.ports and call.ports[path].fits(x):
                    self._carried(call.ports[path], x)
            result = inner(*args, **kwargs)
            outputs = result_ports(result)
            pairs = _matched(call.outputs, outputs)
            sizes = [self._carried(kept, outputs[path]) for path, kept in pairs.items()]
            if _is_alike(call, ports, outputs, pairs) or (key == ROOT and pairs):
                self.carried[key] = sizes[0] if sizes else 0.0
            return result

        with self._running(around) as counts:
            outputs = result_ports(self._run())
        recorded = Counter(name for name, _ in self.calls)
        alike = Counter(name for name, _ in self.carried)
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
        if kept not in self._sizes and truth.is_floating_point():
            self._sizes[kept] = Difference.of(kept.fetch(), truth).size
            if math.isinf(self._sizes[kept]):
                self.wrecked.add(kept)
        return self._sizes.get(kept, 0.0)

    def run_in_step(self) -> None:
        """Put each recorded tensor in the place of the reference's, which leaves own errors."""
        stack: list[Visit] = []

        def forced(recorded: Mapping[str, Kept], found: dict[str, Port]) -> Any:
            def force(path: str, truth: torch.Tensor) -> torch.Tensor:
                if path not in recorded or not recorded[path].fits(truth):
                    return truth
                actual = recorded[path].fetch().to(truth.device)
                found[path] = Port(recorded[path])
                if torch.equal(actual.to(truth.dtype), truth):
                    return truth
                self._measure(found[path], actual, truth)
                return torch.empty_like(truth).copy_(actual)

            return force

        def around(key: Key, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if key not in self.carried:
                return inner(*args, **kwargs)
            call = self.calls[key]
            visit, module = Visit(key, call, stack[-1] if stack else None), self.modules[key[0]]
            found, weights = changes.of(module), _versions(module)
            visit.found = mapped_attributes(found, self._noting(visit, call.state), "self")
            arguments = Arguments.of(self.modules[key[0]], args, kwargs)
            arguments = arguments.mapped(forced(call.ports, visit.ports))
            visit.arguments = arguments.mapped(
                self._noting(visit, {}), self._noting(visit, call.state)
            )
            versions = {path: (x, x._version) for path, x in arguments.ports().items()}
            stack.append(visit)
            result = arguments.passed_to(inner)
            stack.pop()
            changed = {name for name, *_ in _versions(module) - weights}
            left = changes.of(module) | {name: own_weights(module)[name] for name in changed}
            visit.left = mapped_attributes(left, _hollow, "self")
            for path, (x, version) in versions.items():
                if x._version != version and path in visit.ports and path in call.written:
                    visit.written[path] = call.written[path]
            visit.result = mapped_result(result, _hollow, _hollow)
            if visit.parent is not None:
                visit.parent.children.append(visit)
            self.visits[key] = visit
            recorded = _matched(call.outputs, result_ports(result))
            return mapped_result(result, forced(recorded, visit.outputs))

        with self._running(around):
            changes = Changes(self.modules.values())
            self._run()

    def _noting(self, visit: Visit, recorded: Mapping[str, Kept]) -> Any:
        def note(path: str, tensor: torch.Tensor) -> torch.Tensor:
            if path in recorded and recorded[path].fits(tensor):
                visit.others[path] = recorded[path]
            elif path not in visit.ports:
                kept, kind = self.keeper.keep(tensor), self.narrow
                kind = kind if tensor.is_floating_point() else tensor.dtype
                visit.others[path] = Kept(kept.shape, kind, lambda: converted(kept.fetch(), kind))
            return _hollow(path, tensor)

        return note

    def _measure(self, port: Port, actual: torch.Tensor, truth: torch.Tensor) -> None:
        difference = Difference.of(actual if actual.is_floating_point() else actual.float(), truth)
        port.size, port.suspects = difference.size, difference.suspects()
        if not truth.is_floating_point():
            return
        if math.isfinite(port.size):
            port.error = self.keeper.copy(difference.error.bfloat16())  # three digits are enough
            port.norms = _norms(truth)
        elif (limit := torch.finfo(actual.dtype).max) < torch.finfo(truth.dtype).max:
            beyond = difference.truth[actual.isinf()]
            port.overflows = bool((beyond > limit).any()), bool((beyond < -limit).any())

    def run_with_errors(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        """Return the outputs, with each named module's own error added."""
        with self._running(self._adding_errors(dict.fromkeys(names, 1.0))):
            return result_ports(self._run())

    def derivatives(
        self, names: Collection[str], path: str, direction: torch.Tensor
    ) -> list[float]:
        """Return how fast each named module's own error moves an output along `direction`."""
        # Halfway between the reference and the model, a derivative is right to second order.
        factors = {name: torch.tensor(0.5, requires_grad=True) for name in names}
        adding, keys, is_over = self._adding_errors(factors), dict[Any, Key](), False
        repeated = {name for name, count in self.visits if count}

        def around(key: Key, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            """A checkpoint runs a call again in the backward pass. Its inputs say which one."""
            ports = Arguments.of(self.modules[key[0]], args, kwargs).ports()
            mark = key[0], *map(digest, ports.values() if key[0] in repeated else ())
            keys.setdefault(mark, key)
            return adding(keys[mark] if is_over else key, inner, args, kwargs)

        with self._running(around, with_gradients=True), self._saving_to_the_keeper():
            output, is_over = result_ports(self._run())[path], True
            backward(output, direction.to(output.dtype), factors.values())
        return [float(factor.grad or 0) for factor in factors.values()]

    def _adding_errors(self, factors: Mapping[str, Any]) -> Around:

        def added(ports: Mapping[str, Port], owner: Visit | None) -> Any:
            def add(path: str, x: torch.Tensor) -> torch.Tensor:
                port = ports.get(path)
                if not (owner and owner.key[0] in factors and port and port.actual.fits(x)):
                    return x
                if port.error is not None and port.norms is not None:
                    # A row that is smaller in this run would also have been rounded more finely.
                    scale = (_norms(x) / port.norms).nan_to_num(1).clamp(max=1)
                    error = (port.error.fetch().to(x.device) * scale).to(x.dtype)
                    return x + factors[owner.key[0]] * error
                is_chosen = bool(port.size) and not x.is_floating_point()
                return port.actual.fetch().to(x.device, x.dtype, copy=True) if is_chosen else x

            return add

        def around(key: Key, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if (visit := self.visits.get(key)) is None:
                return inner(*args, **kwargs)
            arguments = Arguments.of(self.modules[key[0]], args, kwargs)
            result = arguments.mapped(added(visit.ports, visit.parent)).passed_to(inner)
            return mapped_result(result, added(visit.outputs, visit))

        return around

    def _saving_to_the_keeper(self) -> Any:
        """Return hooks, without which what autograd saves would grow with the model's depth."""
        weights = (w for m in self.modules[""].modules() for w in own_weights(m).values())
        lasting = {weight.untyped_storage().data_ptr() for weight in weights}

        def pack(x: torch.Tensor) -> Any:
            if x.untyped_storage().data_ptr() in lasting:
                return x.detach
            # Fused kernels expect the same order of axes in memory.
            order = sorted(range(x.ndim), key=lambda axis: -(x.stride(axis) or math.inf))
            kept, device = self.keeper.copy(x.permute(order)), x.device
            return lambda: kept.fetch().to(device).movedim(tuple(range(len(order))), order)

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())

    @cached_property
    def unvisited_weights(self) -> set[str]:
        unvisited = ((key[0], call) for key, call in self.calls.items() if key not in self.visits)
        return {
            joined(name, weight) for name, call in unvisited for weight in call.weight_gradients
        }

    def final_output(self, outputs: Collection[str]) -> str | None:
        """Return the first that is a tensor of floats; a loss, only if there is no other."""
        ports = self.visits[ROOT].outputs
        floats = [p for p in outputs if p in ports and ports[p].actual.kind.is_floating_point]
        return min(floats, key=lambda path: not ports[path].actual.shape, default=None)


def _versions(module: Module) -> set[tuple[str, int, int]]:
    weights = own_weights(module).items()
    return {(name, id(x), x.is_inference() or x._version) for name, x in weights}


def _norms(tensor: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(tensor.detach(), dim=-1, keepdim=True)


def _hollow(_: str, tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _matched(recorded: Mapping[str, Kept], outputs: Mapping[str, torch.Tensor]) -> dict[str, Kept]:
    """Return the outputs by the reference's paths. One side may wrap what the other returns."""
    if recorded and outputs and not recorded.keys() & outputs.keys():
        recorded = {next(iter(outputs)): next(iter(recorded.values()))}
    return {p: recorded[p] for p, x in outputs.items() if p in recorded and recorded[p].fits(x)}


def _is_alike(
    call: Call,
    ports: Mapping[str, torch.Tensor],
    outputs: Mapping[str, torch.Tensor],
    pairs: Mapping[str, Kept],
) -> bool:
    """Return whether two modules have the same job. A norm that adds a residual has not."""
    first = next(iter(ports), None)
    takes_the_same = first is None or (first in call.ports and call.ports[first].fits(ports[first]))
    takes_more = len(call.ports) > len(ports) and len(call.outputs) > len(outputs)
    return takes_the_same and not takes_more and (not outputs or next(iter(outputs)) in pairs)
