"""Turn each ATen operator that a function calls into nodes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from numtoolkit._engine.memo import Memo
from numtoolkit._engine.tensors import as_tensor
from numtoolkit._errors import InputError
from numtoolkit._floats.formats import format_of
from numtoolkit._graph.gradient import gradients
from numtoolkit._graph.nodes import Node, Origin, broadcast, constant, number, written_at
from numtoolkit._graph.structure import wrapped_to
from numtoolkit._importers.pytorch import decompositions, promotion, tensors
from numtoolkit._importers.pytorch.rules import ON_INTEGERS, ON_TRUTHS, RULES
from numtoolkit._importers.pytorch.tensors import TracedTensor, layout_of, tensor_of
from numtoolkit._importers.tracing import (
    Tracing,
    cannot_judge,
    current_origin,
    is_random,
    leaves,
    mapped,
    refusal,
)
from numtoolkit._importers.views import Slot, picked, strided

aten = torch.ops.aten
_NOT_FOR_RULES = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
_FUSED = ("_scaled_dot_product_", "mkldnn_rnn_layer")  # PyTorch chooses these of its own accord
_VIEWS = {
    *("alias", "detach", "lift_fresh", "view", "_unsafe_view", "squeeze", "unsqueeze", "expand"),
    *("t", "transpose", "permute", "slice", "select", "diagonal", "unfold", "unbind"),
    *("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"),
}
_RESIZES = {
    *(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)),
    *(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
}
# Each element of the result is one of the first argument's, or zero.
_MOVES = {"im2col", "roll", "rot90", "diag_embed", "pixel_shuffle", "pixel_unshuffle"}
_MOVES |= {"channel_shuffle", *_RESIZES}
_AVERAGES = {f"{kind}avg_pool{rank}d" for kind in ("", "_adaptive_") for rank in (2, 3)}
_LINEAR = {*_RESIZES, *_AVERAGES, *decompositions.INTERPOLATIONS}
_recall = Memo(4096)


class TorchTracer(TorchDispatchMode):
    def __init__(self, tracing: Tracing, weights: Mapping[str, Any], refuses_fused: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracing, self.undo = tracing, ExitStack()
        self._refuses_fused, self.has_met_fused = refuses_fused, False
        self._names = {id(tensor): name for name, tensor in weights.items()}
        # A real tensor is never changed. What the function writes to it goes to its slot.
        self._real: dict[int, tuple[torch.Tensor, Slot]] = {}
        self._writes: dict[Any, list[Any]] = {}  # by storage
        self._open: list[Any] = []  # the operators that are being decomposed
        self._origins: dict[int, Origin] = {}  # by the number of autograd's node

    def given(self, name: str) -> TracedTensor:
        tracing, node = self._tracing, self._tracing.nodes[name]
        dtype = tensors.dtype_of(format_of(tracing.inputs[name].dtype))
        strides = tracing.strides.get((name, node.shape)) or None  # they say what is a copy
        device = tracing.devices.get(name, "cpu")
        return TracedTensor(tracing, Slot(node), strides=strides, dtype=dtype, device=device)

    def like(self, tensor: torch.Tensor, node: Node) -> TracedTensor:
        return TracedTensor(self._tracing, Slot(node), dtype=tensor.dtype, device=tensor.device)

    def node_of(self, tensor: torch.Tensor) -> Node:
        return self._slot(tensor).read()

    def rebind(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        """Have `tensor` stand for the memory of `source`, and leave its own to its views."""
        if isinstance(tensor, TracedTensor) and tensor.tracing is self._tracing:
            with no_dispatch():
                tensor.data = self._wrapped(source, [self._slot(source)], [source], {})
            tensor.slot = self._slot(source)
        elif (tensor.shape, tensor.dtype) == (source.shape, source.dtype):
            self._real[id(tensor)] = tensor, self._slot(source)
        else:
            advice = "Give the result a name of its own."
            raise refusal("changes the shape or type of an outer tensor", advice)

    def _slot(self, tensor: torch.Tensor) -> Slot:
        if isinstance(tensor, TracedTensor) and tensor.tracing is self._tracing:
            return tensor.slot
        if id(tensor) not in self._real:
            name = self._names.get(id(tensor), "")
            real = tensor.settled() if isinstance(tensor, TracedTensor) else tensor
            values = as_tensor(real, name or "a tensor that the function uses")
            node = constant(values, name) if values.ndim or name else number(float(values))
            writes = self._writes.setdefault(real.untyped_storage()._cdata, [])
            self._real[id(tensor)] = tensor, tensors.Outside(node, tensor=real, writes=writes)
            if tensor.requires_grad and tensor.is_leaf:  # the function may call .backward()
                self.undo.callback(setattr, tensor, "grad", tensor.grad)
        return self._real[id(tensor)][1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._refuses_fused and func.__name__.startswith(_FUSED):
            self.has_met_fused = True
            raise NotImplementedError(func)
        if torch.Tag.nondeterministic_seeded in func.tags and not _is_switched_off(func, args):
            raise is_random(str(func))
        if self._open:
            return self._call(func, args, kwargs or {})
        with written_at(self._origin(func)), torch._C.DisableTorchFunction():
            result = self._call(func, args, kwargs or {})
            # Inside one of its operators, PyTorch works in float32.
            for tensor in () if func.is_view else tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                    self._hold(tensor)
            return result

    def _origin(self, func: Any) -> Origin:
        origin, node = current_origin(), torch._C._current_autograd_node()
        if node is None:
            origin = origin or Origin(func.overloadpacket.__name__, "", 0)
            self._origins.setdefault(torch.autograd._get_sequence_nr() - 1, origin)  # type: ignore[attr-defined]
            return origin
        if isinstance(node, torch.autograd.function.BackwardCFunction) and origin is not None:
            return origin
        forward = self._origins.get(node._sequence_nr()) or Origin(node.name(), "", 0)
        return replace(forward, is_gradient=True)

    def _hold(self, tensor: torch.Tensor) -> torch.Tensor:
        slot = self._slot(tensor)
        if (held := promotion.held(slot.read(), tensor.dtype)) is not slot.read():
            slot.write(held)
        return tensor

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__ if func.namespace == "aten" else str(func)
        if func is aten.set_.source_Tensor:
            self.rebind(*args)
            return args[0]
        if func._schema.is_mutable and (twin := _out_of_place(func)) is not None:
            return self._in_place(func, twin, args, kwargs)
        if name in _VIEWS or name == "as_strided":
            slots = self._views(func, *args, **kwargs)
            return self._wrapped(_layouts(func, args, kwargs), slots, args, kwargs)
        if name in _MOVES:
            node = picked(_picks(func, *args, **kwargs)).show(self.node_of(args[0]))
            return self._wrapped(_layouts(func, args, kwargs), [Slot(node)], args, kwargs)
        if (forward := name.removesuffix("_backward")) != name and forward in _LINEAR:
            return self._transposed(forward, *args, **kwargs)
        if kwargs.get("rounding_mode") == "trunc" and torch.result_type(*args).is_floating_point:
            return self._decomposed(func, lambda a, b: self._hold(a / b).trunc(), args, {})
        if code := decompositions.ahead_of_rules(name, func, args):
            return self._decomposed(func, code, args, kwargs)
        for attempt in (self._by_rule, self._by_decomposition):
            if (result := attempt(name, func, args, kwargs)) is not NotImplemented:
                return result
        return self._opaque(func, args, kwargs)

    def _wrapped(self, layouts: Any, slots: Iterable[Slot], args: Any, kwargs: Any) -> Any:
        """Return an operator's results, with a traced tensor in place of each of `layouts`."""
        devices = [x.device for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        device = kwargs.get("device") or next((d for d in devices if d.type != "cpu"), "cpu")
        pending = iter(slots)

        def traced(x: torch.Tensor) -> TracedTensor:
            place = {"strides": x.stride(), "storage_offset": x.storage_offset(), "device": device}
            return TracedTensor(self._tracing, next(pending), dtype=x.dtype, **place)

        return mapped(traced, layouts, torch.Tensor)

    def _views(self, func: Any, x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Iterator[Slot]:
        (slot := self._slot(x)).read()
        if func is aten.view.dtype:
            yield slot.bits(partial(tensors.read_as, self._tracing), x.dtype, *args)
        elif func is aten.as_strided.default:
            if not (picks := tensors.numbers_in(x, *args, **kwargs)).all():
                advice = "Call it on the whole tensor, and not on a view."
                raise refusal("reads outside a tensor by as_strided", advice)
            yield slot.through(picked(picks))
        else:
            for y in leaves(_layouts(func, (torch.empty(x.shape, device="meta"), *args), kwargs)):
                yield slot.through(
                    strided((*x.shape,), (*y.shape,), y.stride(), y.storage_offset())
                )

    def _transposed(self, name: str, grad: torch.Tensor, *args: Any, **kwargs: Any) -> TracedTensor:
        """The gradient of the linear operator `name`, from that operator's own nodes."""
        if "upsample" in name:
            shape, settings = args[1], (args[0], *args[2:])
        else:
            shape = args[0].shape
            settings = args[1:] or (grad.shape[-int(name[-2]) :],)  # adaptive pools have none
        x = constant(np.broadcast_to(np.float32(0), tuple(shape)))
        result = self._call(getattr(aten, name).default, (self.like(grad, x), *settings), kwargs)
        return self.like(grad, *gradients({self.node_of(result): self.node_of(grad)}, [x]))

    def _in_place(self, func: Any, twin: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        outs = [a.name for a in func._schema.arguments if a.is_out]
        targets = tree_leaves([kwargs[name] for name in outs] or args[0])
        settings = {k: v for k, v in kwargs.items() if k not in outs}
        if any(a.name == "dtype" and a.kwarg_only for a in func._schema.arguments):
            settings["dtype"] = settings.get("dtype") or targets[0].dtype  # a sum is made in it
        results = self._call(twin, args, settings)
        for target, result in zip(targets, tree_leaves(results), strict=True):
            is_traced = isinstance(target, TracedTensor)
            if is_traced and (twin.is_view or target.shape != result.shape):
                with no_dispatch():  # its own shape changes
                    target.as_strided_(result.shape, result.stride(), result.storage_offset())
                target.slot = self._slot(result)
            elif twin.is_view:
                self.rebind(target, result)
            else:
                node = promotion.converted(self.node_of(result), result.dtype, target.dtype)
                self._slot(target).write(node)
        if not func._schema.returns:
            return None
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _by_rule(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name not in RULES:
            return NotImplemented
        layouts = _layouts(func, args, kwargs)
        settings = {key: value for key, value in kwargs.items() if key not in _NOT_FOR_RULES}
        dtype = next(x.dtype for x in leaves(layouts) if x is not None)
        special = ON_TRUTHS if dtype == torch.bool else ON_INTEGERS
        rule = RULES[name] if dtype.is_floating_point else special.get(name, RULES[name])
        operands = promotion.operands(func, args, dtype, self.node_of)
        result = rule(*operands, **mapped(self.node_of, settings, torch.Tensor))
        if result is NotImplemented:
            return result
        # In interpolation, a source on a boundary may go to either side.
        is_resampling = any("upsample" in outer.__name__ for outer in self._open)
        slots = []
        for layout, node in zip(leaves(layouts), leaves(result), strict=True):
            if layout is None:
                continue
            if name in promotion.MAY_WRAP and not layout.is_floating_point():
                node = wrapped_to(node, format_of(layout.dtype))
            if is_resampling and (name == "floor" or not layout.is_floating_point()):
                node = constant(self._tracing.values(node).astype(np.int64))
            slots.append(Slot(broadcast(node, layout.shape)))
        return self._wrapped(layouts, slots, args, kwargs)

    def _by_decomposition(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in self._open or name.startswith("as_strided"):
            return NotImplemented
        try:
            result = self._decomposed(func, decompositions.find(name, func), args, kwargs)
        except (RuntimeError, AssertionError, InputError):
            if func._schema.is_mutable or func.is_view:
                raise
            return NotImplemented
        if any(one.alias_info for one in func._schema.returns):
            return result
        clone = aten.clone.default  # since a decomposition may give back a view of an operand
        return tree_map_only(torch.Tensor, lambda x: self._call(clone, [x], {}), result)

    def _decomposed(self, func: Any, code: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._open.append(func)
        try:
            with self:
                return code(*args, **kwargs)
        finally:
            self._open.pop()

    def _opaque(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the results of an operator that is left to PyTorch to run."""
        if func._schema.is_mutable:
            raise cannot_judge(str(func), "PyTorch", InputError("It changes a tensor in place"))
        given = [x for x in leaves((args, kwargs)) if torch.is_tensor(x)]
        own = next((x.dtype for x in given if x.is_floating_point()), torch.float32)
        on_cpu, layouts = tree_map_only(torch.device, lambda _: "cpu", (args, kwargs)), []

        def run(dtype: Any, *values: np.ndarray) -> list[np.ndarray]:
            wide = getattr(torch, np.dtype(dtype).name)
            real = map(tensor_of, values, (_with_floats_in(wide, x) for x in given))
            operands, settings = tree_map_only(torch.Tensor, lambda _: next(real), on_cpu)
            results = func(*operands, **settings)
            layouts.append(tree_map_only(torch.Tensor, as_meta, results))
            return [as_tensor(x, "result") for x in tree_leaves(results) if torch.is_tensor(x)]

        def as_meta(x: torch.Tensor) -> torch.Tensor:
            return torch.empty(x.shape, dtype=_with_floats_in(own, x), device="meta")

        is_exact = torch.Tag.data_dependent_output in func.tags
        try:
            nodes = self._tracing.opaque(str(func), run, [*map(self.node_of, given)], is_exact)
        except (RuntimeError, InputError) as error:
            raise cannot_judge(str(func), "PyTorch", error) from None
        return self._wrapped(layouts[0], map(Slot, nodes), args, kwargs)


def _with_floats_in(dtype: torch.dtype, x: torch.Tensor) -> torch.dtype:
    return dtype if x.is_floating_point() else x.dtype


def _layouts(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The results as meta tensors, which PyTorch takes far longer to make than to look up."""

    def on_meta() -> Any:
        operands, settings = tree_map_only(torch.Tensor, layout_of, (args, kwargs))
        if any(argument.name == "device" for argument in func._schema.arguments):
            settings |= {"device": torch.device("meta"), "pin_memory": None}
        return func(*operands, **settings)

    key = func, torch.get_default_dtype(), _outline(args), _outline(list(kwargs.items()))
    return _recall(key, on_meta)


def _outline(x: Any) -> tuple[Any, ...]:
    """All of an argument that the layout of a result can depend on."""
    if isinstance(x, torch.Tensor):
        return x.shape, x.stride(), x.storage_offset(), x.dtype
    return tuple(map(_outline, x)) if isinstance(x, list | tuple) else (type(x), x)


def _picks(func: Any, x: torch.Tensor, /, *args: Any, **kwargs: Any) -> np.ndarray:
    """Return what an operator that moves elements makes of their numbers, counted from 1."""
    # Resizing finds a neighbour in the tensor's own precision, and float32 counts only so far.
    dtype, base = torch.float64 if x.dtype == torch.float64 else torch.float32, 2**24
    numbers = torch.arange(1, x.numel() + 1, device="cpu").reshape(x.shape)

    def run(digits: torch.Tensor) -> Any:
        given = torch.empty_like(layout_of(x), dtype=dtype, device="cpu").copy_(digits)
        return func(given, *args, **kwargs).numpy().astype(np.int64)

    return run(numbers) if x.numel() < base else run(numbers // base) * base + run(numbers % base)


def _is_switched_off(func: Any, args: Sequence[Any]) -> bool:
    named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False))
    return any(named.get(flag) is False for flag in ("train", "training"))


@cache
def _out_of_place(func: Any) -> Any:
    """The overload that returns what this one writes to its first argument, or to `out`."""
    name, arguments = func.overloadpacket.__name__, func._schema.arguments
    plain = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    kept = [(a.name, str(a.type)) for a in arguments if not a.is_out]
    packet = getattr(aten, plain, None) if func.namespace == "aten" else None
    for overload in (getattr(packet, one) for one in (packet.overloads() if packet else ())):
        schema = overload._schema
        if not schema.is_mutable and [(a.name, str(a.type)) for a in schema.arguments] == kept:
            return overload
    return None
