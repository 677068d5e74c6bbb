"""Turn each ATen operator that a function calls into nodes."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from numtoolkit._engine.memo import Memo
from numtoolkit._engine.tensors import as_tensor
from numtoolkit._errors import InputError
from numtoolkit._graph.gradient import gradients
from numtoolkit._graph.nodes import Node, Origin, broadcast, constant, number, written_at
from numtoolkit._importers.pytorch import promotion, unruled, views
from numtoolkit._importers.pytorch.rules import ON_INTEGERS, ON_TRUTHS, RULES
from numtoolkit._importers.pytorch.tensors import TracedTensor, dtype_of, layout_of
from numtoolkit._importers.pytorch.views import PIECES, VIEWS, merged
from numtoolkit._importers.slots import Slot, written_through
from numtoolkit._importers.tracing import Tracing, current_origin, is_random, refusal

aten = torch.ops.aten
_NOT_FOR_RULES = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
_FUSED = ("_scaled_dot_product_", "mkldnn_rnn_layer")  # PyTorch chooses these of its own accord
_TAKE_MASKS = ("index", "index_put", "_index_put_impl")
_INTERPOLATIONS = [f"upsample_{n}" for n in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")]
_LINEAR = {
    *(name for name in unruled.MOVES if "_pad" in name or "upsample" in name),
    *_INTERPOLATIONS,
    *(f"{kind}avg_pool{rank}d" for kind in ("", "_adaptive_") for rank in (2, 3)),
}
_recall = Memo(4096)


class TorchTracer(TorchDispatchMode):
    refuses_fused = has_met_fused = False

    def __init__(self, tracing: Tracing, weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracing, self.undo = tracing, ExitStack()
        self._names = {id(tensor): name for name, tensor in weights.items()}
        # A real tensor is never changed. What the function writes to it goes to its slot.
        self._real: dict[int, tuple[torch.Tensor, Slot]] = {}
        self._writes: dict[Any, views.Writes] = {}  # by storage
        self._open: list[Any] = []  # the operators that are being decomposed
        self._origins: dict[int, Origin] = {}  # by the number of autograd's node

    def given(self, name: str) -> TracedTensor:
        node = self._tracing.nodes[name]
        assert node.format is not None
        layout = torch.empty(node.shape, dtype=dtype_of(node.format), device="meta")
        if strides := self._tracing.strides.get((name, node.shape)):  # they say what is a copy
            layout = torch.empty_strided(node.shape, strides, dtype=layout.dtype, device="meta")
        return TracedTensor.of(
            layout, self._tracing.devices.get(name, "cpu"), Slot(node), self._tracing
        )

    def like(self, tensor: torch.Tensor, node: Node) -> TracedTensor:
        layout = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return TracedTensor.of(layout, tensor.device, Slot(node), self._tracing)

    def node_of(self, tensor: torch.Tensor) -> Node:
        return self._slot(tensor).read()

    def rebind(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        """Have `tensor` stand for the memory of `source`, and leave its own to its views."""
        if isinstance(tensor, TracedTensor) and tensor.tracing is self._tracing:
            with no_dispatch():
                tensor.data = self._wrapped(layout_of(source), [self._slot(source)], [source], {})
            tensor.slot = self._slot(source)
        elif (tensor.shape, tensor.dtype) == (source.shape, source.dtype):
            self._real[id(tensor)] = tensor, self._slot(source)
        else:
            advice = "Give the result a name of its own."
            raise refusal("changes the shape or type of an outer tensor", current_origin(), advice)

    def _slot(self, tensor: torch.Tensor) -> Slot:
        if isinstance(tensor, TracedTensor) and tensor.tracing is self._tracing:
            return tensor.slot
        if id(tensor) not in self._real:
            name = self._names.get(id(tensor), "")
            real = tensor.settled() if isinstance(tensor, TracedTensor) else tensor
            values = as_tensor(real, name or "a tensor that the function uses")
            is_number = not values.ndim and not name
            node = number(float(values)) if is_number else constant(values, name)
            writes = self._writes.setdefault(real.untyped_storage()._cdata, [])
            self._real[id(tensor)] = tensor, views.Outside(node, tensor=real, writes=writes)
            if tensor.requires_grad and tensor.is_leaf:  # the function may call .backward()
                self.undo.callback(setattr, tensor, "grad", tensor.grad)
        return self._real[id(tensor)][1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.refuses_fused and func.__name__.startswith(_FUSED):
            self.has_met_fused = True
            raise NotImplementedError(func)
        if torch.Tag.nondeterministic_seeded in func.tags and not _is_switched_off(func, args):
            raise is_random(str(func), current_origin())
        if self._open:
            return self._call(func, args, kwargs)
        with written_at(self._origin(func)), torch._C.DisableTorchFunction():
            result = self._call(func, args, kwargs)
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

    def _hold(self, tensor: torch.Tensor) -> None:
        slot = self._slot(tensor)
        if (held := promotion.held(slot.read(), tensor.dtype)) is not slot.read():
            slot.write(held)

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__ if func.namespace == "aten" else str(func)
        if func is aten.set_.source_Tensor:
            self.rebind(*args)
            return args[0]
        if func._schema.is_mutable and (twin := _out_of_place(func)) is not None:
            return self._in_place(func, twin, args, kwargs)
        if func is aten.view.dtype:
            return self._bits(*args)
        if name in VIEWS:
            return self._view(func, args, kwargs, lambda x: VIEWS[name](x, *args[1:], **kwargs))
        if name in unruled.MOVES and func.is_view:
            return self._view(func, args, kwargs, unruled.moved(func, args, kwargs))
        if name == "as_strided":
            return self._view(func, args, kwargs, views.strided(*args, **kwargs))
        if name.removesuffix("_backward") in _LINEAR and name.endswith("_backward"):
            return self._transposed(name.removesuffix("_backward"), *args, **kwargs)
        if code := self._rewritten(name, func, args, kwargs):
            return self._decomposed(func, code, args, kwargs)
        for attempt in (self._by_rule, self._by_decomposition):
            if (result := attempt(name, func, args, kwargs)) is not NotImplemented:
                return result
        if func._schema.is_mutable:
            advice = "Write that step in plainer operators."
            raise refusal(f"uses {func}, which cannot be judged", current_origin(), advice)
        layouts, nodes = unruled.opaque(self._tracing, func, (args, kwargs), self.node_of)
        return self._wrapped(layouts, [Slot(node) for node in nodes], args, kwargs)

    def _rewritten(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return our own decomposition of this call, if PyTorch's would not do."""
        if name.endswith("shift__") and args[0].dtype == torch.bool != torch.result_type(*args):
            return lambda a, b: func(a.to(torch.result_type(a, b)), b)
        if name == "div" and kwargs.get("rounding_mode") == "trunc":
            return self._truncated_quotient if torch.result_type(*args).is_floating_point else None
        if name in _TAKE_MASKS and any(_is_mask(index) for index in args[1]):
            return partial(_by_mask, func)
        return _masked_select if name == "masked_select" else PIECES.get(name)

    def _layouts(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The results as meta tensors, which PyTorch takes far longer to make than to look up."""

        def on_meta() -> Any:
            operands, settings = tree_map_only(torch.Tensor, layout_of, (args, kwargs))
            if any(argument.name == "device" for argument in func._schema.arguments):
                settings |= {"device": torch.device("meta"), "pin_memory": None}
            return func(*operands, **settings)

        key = func, torch.get_default_dtype(), _outline(args), _outline(list(kwargs.items()))
        return _recall(key, on_meta)

    def _wrapped(self, layouts: Any, slots: Sequence[Slot], args: Any, kwargs: Any) -> Any:
        devices = [x.device for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        device = kwargs.get("device") or next((d for d in devices if d.type != "cpu"), "cpu")
        (leaves, tree), pending = tree_flatten(layouts), iter(slots)
        made = [
            TracedTensor.of(x, device, next(pending), self._tracing) if torch.is_tensor(x) else x
            for x in leaves
        ]
        return tree_unflatten(made, tree)

    def _view(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], show: Any) -> Any:
        layout, parent = self._layouts(func, args, kwargs), self._slot(args[0])
        merge = partial(merged, func.overloadpacket.__name__, show, args[1:])
        shown = show(parent.read())
        if 0 in args[0].stride() and parent.parent and parent.show:
            # A write must go around an expanded tensor, whose other copies would undo it.
            outer, inner = show, parent.show
            show, parent = lambda x: outer(inner(x)), parent.parent
            merge = partial(written_through, show)
        slot = Slot(shown, parent, show, merge, parent.read())
        return self._wrapped(layout, [slot], args, kwargs)

    def _bits(self, x: torch.Tensor, dtype: torch.dtype) -> Any:
        """Return `x.view(dtype)`, which holds the bits that `x` has on these inputs."""
        if dtype == x.dtype:
            return self._call(aten.alias.default, [x], {})
        layout, parent = self._layouts(aten.view.dtype, (x, dtype), {}), self._slot(x)
        show = partial(unruled.reinterpreted, self._tracing, x.dtype, dtype)
        back = partial(unruled.reinterpreted, self._tracing, dtype, x.dtype)
        slot = Slot(show(parent.read()), parent, show, lambda _, part: back(part), parent.read())
        return self._wrapped(layout, [slot], [x], {})

    def _truncated_quotient(self, a: torch.Tensor, b: Any, **_: Any) -> torch.Tensor:
        self._hold(quotient := a / b)
        return quotient.trunc()

    def _transposed(self, name: str, grad: torch.Tensor, *args: Any, **kwargs: Any) -> TracedTensor:
        """The gradient of the linear operator `name`, from that operator's own nodes."""
        if "upsample" in name:
            shape, settings = args[1], (args[0], *args[2:])
        else:
            shape = args[0].shape
            settings = args[1:] or (grad.shape[-int(name[-2]) :],)  # adaptive pools have none
        source = constant(np.broadcast_to(np.float32(0), tuple(shape)))
        layout = torch.empty(source.shape, dtype=grad.dtype, device="meta")
        x = TracedTensor.of(layout, grad.device, Slot(source), self._tracing)
        result = self._call(getattr(aten, name).default, (x, *settings), kwargs)
        return self.like(x, *gradients({self.node_of(result): self.node_of(grad)}, [source]))

    def _in_place(self, func: Any, twin: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        outs = [a.name for a in func._schema.arguments if a.is_out]
        targets = tree_leaves([kwargs[name] for name in outs] or args[0])
        settings = {k: v for k, v in kwargs.items() if k not in outs}
        if any(a.name == "dtype" and a.kwarg_only for a in func._schema.arguments):
            settings["dtype"] = settings.get("dtype") or targets[0].dtype  # a sum is made in it
        results = self._call(twin, args, settings)
        for target, result in zip(targets, tree_leaves(results), strict=True):
            if twin.is_view and not isinstance(target, TracedTensor):
                self.rebind(target, result)
            elif isinstance(target, TracedTensor) and (
                twin.is_view or target.shape != result.shape
            ):
                with no_dispatch():  # its own shape changes
                    target.as_strided_(result.shape, result.stride(), result.storage_offset())
                target.slot = self._slot(result)
            else:
                node = promotion.converted(self.node_of(result), result.dtype, target.dtype)
                self._slot(target).write(node)
        if not func._schema.returns:
            return None
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _by_rule(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name not in RULES and name not in unruled.MOVES:
            return NotImplemented
        layouts = self._layouts(func, args, kwargs)
        if name in unruled.MOVES:
            result = unruled.moved(func, args, kwargs)(self.node_of(args[0]))
        else:
            settings = {key: value for key, value in kwargs.items() if key not in _NOT_FOR_RULES}
            dtype = next(x.dtype for x in tree_leaves(layouts) if x is not None)
            operands = promotion.operands(func, args, dtype, self.node_of)
            settings = tree_map_only(torch.Tensor, self.node_of, settings)
            special = ON_TRUTHS if dtype == torch.bool else ON_INTEGERS
            rule = RULES[name] if dtype.is_floating_point else special.get(name, RULES[name])
            result = rule(*operands, **settings)
        if result is NotImplemented:
            return result
        slots = []
        for layout, node in zip(tree_leaves(layouts), tree_leaves(result), strict=True):
            if layout is not None:
                typed = promotion.wrapped(name, node, layout.dtype)
                if self._is_resampling and (name == "floor" or not layout.is_floating_point()):
                    typed = constant(np.asarray(self._tracing.estimate(typed).value, np.int64))
                slots.append(Slot(broadcast(typed, layout.shape)))
        return self._wrapped(layouts, slots, args, kwargs)

    @property
    def _is_resampling(self) -> bool:
        """Whether this is interpolation, where a source on a boundary may go to either side."""
        return any("upsample" in func.__name__ for func in self._open)

    def _by_decomposition(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # A primitive runs as the ATen operator that may have been decomposed to it.
        code = decomposition_table.get(func) or getattr(func, "impl_aten", func.decompose)
        code = _grouped_product if name == "_grouped_mm" else code
        if func in self._open or name.startswith("as_strided"):
            return NotImplemented
        if name in _INTERPOLATIONS:
            args = _without_idle_scales(name, *args)
        try:
            result = self._decomposed(func, code, args, kwargs)
        except (RuntimeError, AssertionError, InputError):
            if func._schema.is_mutable or func.is_view:
                raise
            return NotImplemented
        is_fresh = not any(one.alias_info for one in func._schema.returns)
        return tree_map_only(torch.Tensor, self._own_copy, result) if is_fresh else result

    def _own_copy(self, x: torch.Tensor) -> TracedTensor:
        """Return `x` in memory of its own: a decomposition may give back a view of an operand."""
        layout = self._layouts(aten.clone.default, [x], {})
        return TracedTensor.of(layout, x.device, Slot(self.node_of(x)), self._tracing)

    def _decomposed(self, func: Any, code: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._open.append(func)
        try:
            with self:
                return code(*args, **kwargs)
        finally:
            self._open.pop()


def _outline(x: Any) -> tuple[Any, ...]:
    """All of an argument that the layout of a result can depend on."""
    if isinstance(x, torch.Tensor):
        return x.shape, x.stride(), x.storage_offset(), x.dtype
    return tuple(map(_outline, x)) if isinstance(x, list | tuple) else (type(x), x)


def _grouped_product(
    a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """Each group of rows times its expert's matrix."""
    if (a.ndim, b.ndim) != (2, 3) or offs is None or bias is not None or out_dtype is not None:
        return NotImplemented
    ends = [0, *offs.tolist()]
    products = [a[ends[n] : ends[n + 1]] @ b[n] for n in range(len(b)) if ends[n] < ends[n + 1]]
    return torch.cat([*products, a.new_zeros(len(a) - ends[-1], b.shape[-1])])


def _without_idle_scales(name: str, x: Any, size: Any, corners: bool, *scales: Any) -> Any:
    """Return the arguments of an interpolation, with no scale for an axis that PyTorch copies."""
    is_kept = [old == new for old, new in zip(x.shape[2:], size or (), strict=False)]
    if x.is_cuda:
        is_kept = [all(is_kept)] * len(is_kept)
    if size and (x.is_cuda or "cubic" not in name):
        scales = tuple(None if kept else s for kept, s in zip(is_kept, scales, strict=False))
    return x, size, corners, *scales


def _is_switched_off(func: Any, args: Sequence[Any]) -> bool:
    named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False))
    return any(named.get(flag) is False for flag in ("train", "training"))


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


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _by_mask(func: Any, x: torch.Tensor, indices: Any, *rest: Any) -> Any:
    if rest and len(indices) == 1 and rest[0].numel() == 1 and not any(rest[1:2]):
        mask = indices[0].reshape(indices[0].shape + (1,) * (x.ndim - indices[0].ndim))
        return torch.where(mask.bool(), rest[0].reshape(()), x)
    spread = [index.nonzero().unbind(1) if _is_mask(index) else [index] for index in indices]
    return func(x, [index for group in spread for index in group], *rest)


def _masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]
