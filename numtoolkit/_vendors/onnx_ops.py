"""What each ONNX operator means, as one of our ops and its parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files.buffers import damaged
from numtoolkit._files.onnx_tensor import dtype_of
from numtoolkit._floats.formats import format_of

Value = TypeVar("Value")
Arguments = dict[str, Any]

_ONE_AXIS_SINCE = 13  # before this opset, a softmax runs over its axis and all later ones


@dataclass(frozen=True)
class OnnxNode:
    op_type: str
    opset: int
    inputs: list[np.ndarray | None]  # None for an optional one that is left out
    attributes: dict[str, Any]

    def optional(self, position: int) -> np.ndarray | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def input(self, position: int) -> np.ndarray:
        if (tensor := self.optional(position)) is None:
            raise damaged(f"{self.op_type} lacks its input {position}")
        return tensor

    def named(self, *names: str) -> dict[str, np.ndarray]:
        return {name: self.input(position) for position, name in enumerate(names)}

    def attribute(self, name: str, default: Value) -> Value:
        value = self.attributes.get(name, default)
        if type(value) is not type(default):
            raise damaged(f"The attribute {name} of {self.op_type} is {value!r:.60}")
        return value

    def axes_from(self, default: int) -> tuple[int, ...]:
        """The attribute `axis` and every axis after it."""
        axis, shape = self.attribute("axis", default), self.input(0).shape
        if not -len(shape) <= axis < len(shape):
            raise InputError(f"axis {axis} is out of range for shape {shape}. Mend the model.")
        return tuple(range(axis % len(shape), len(shape)))


def op_arguments(node: OnnxNode) -> Arguments:
    """`op`, `inputs` and the parameters. `keepdims` needs none, as a case takes either shape."""
    return OPERATORS[node.op_type](node)


def _plain(op: str, names: tuple[str, ...], node: OnnxNode) -> Arguments:
    return {"op": op, "inputs": node.named(*names)}


def _div(node: OnnxNode) -> Arguments:
    if node.attribute("broadcast", 0) and "axis" in node.attributes:
        raise InputError("Div broadcasts by the rule of opsets before 7. Convert the model.")
    return _plain("div", ("x", "y"), node)


def _softmax(op: str, node: OnnxNode) -> Arguments:
    is_one_axis = node.opset >= _ONE_AXIS_SINCE
    axis = node.attribute("axis", -1) if is_one_axis else node.axes_from(1)
    return _plain(op, ("x",), node) | {"axis": axis}


def _softmax_grad(op: str, node: OnnxNode) -> Arguments:
    """ONNX Runtime's gradients say which meaning of `axis` they have in their name."""
    axis = node.attribute("axis", -1) if node.op_type.endswith("_13") else node.axes_from(1)
    return _plain(op, ("dy", "y"), node) | {"axis": axis}


def _reduce(op: str, node: OnnxNode) -> Arguments:
    given = node.optional(1)
    axes = tuple(node.attribute("axes", []) if given is None else given.ravel().tolist())
    if not axes and not node.attribute("noop_with_empty_axes", 0):
        axes = tuple(range(node.input(0).ndim))
    return _plain(op, ("x",), node) | {"axis": axes}


def _arg(op: str, node: OnnxNode) -> Arguments:
    ties = "last" if node.attribute("select_last_index", 0) else "first"
    return _plain(op, ("x",), node) | {"axis": node.attribute("axis", 0), "ties": ties}


def _cast(node: OnnxNode) -> Arguments:
    is_like = node.op_type == "CastLike"
    to = format_of(node.input(1).dtype if is_like else dtype_of(node.attribute("to", 0)))
    arguments = _plain("cast", ("x",), node) | {"to": to.name}
    if not to.has_zero:
        arguments["rounding"] = _exponent_rounding(node)
    # `saturate` is for the one-byte floats alone; those without NaN have no other choice.
    if to.dtype.itemsize == 1 and not to.is_integer:
        arguments["clamp"] = bool(node.attribute("saturate", 1)) or not to.has_nan
    return arguments


def _exponent_rounding(node: OnnxNode) -> str:
    modes = {b"up": "toward_positive", b"down": "toward_zero", b"nearest": "nearest_away"}
    if (mode := node.attribute("round_mode", b"up")) not in modes:
        raise damaged(f"The attribute round_mode of {node.op_type} is {mode!r:.60}")
    return modes[mode]


def _norm(op: str, names: tuple[str, ...], node: OnnxNode) -> Arguments:
    axes, inputs = node.axes_from(-1), node.named("x")
    for position, name in enumerate(names, 1):
        if (tensor := node.optional(position)) is not None:
            leading = max(tensor.ndim - len(axes), 0)
            is_padded = tensor.shape[:leading] == (1,) * leading
            inputs[name] = tensor.reshape(tensor.shape[leading:]) if is_padded else tensor
    arguments = {"op": op, "inputs": inputs, "axis": axes, "eps": node.attribute("epsilon", 1e-5)}
    if (stash := dtype_of(node.attribute("stash_type", 1))) != np.float32:
        arguments["accumulate"] = stash.name
    return arguments


def _gemm(node: OnnxNode) -> Arguments:
    if node.optional(2) is not None or node.attribute("alpha", 1.0) != 1:
        raise InputError(
            "This Gemm scales its product or adds C, and matmul does neither. Read the tensors "
            "with nt.load and write the formula with @nt.op."
        )
    inputs = {
        name: tensor.T if node.attribute(f"trans{name.upper()}", 0) else tensor
        for name, tensor in node.named("a", "b").items()
    }
    return {"op": "matmul", "inputs": inputs}


OPERATORS: dict[str, Callable[[OnnxNode], Arguments]] = {
    "Softmax": partial(_softmax, "softmax"),
    "LogSoftmax": partial(_softmax, "log_softmax"),
    "SoftmaxGrad": partial(_softmax_grad, "softmax_grad"),
    "SoftmaxGrad_13": partial(_softmax_grad, "softmax_grad"),
    "LogSoftmaxGrad": partial(_softmax_grad, "log_softmax_grad"),
    "LogSoftmaxGrad_13": partial(_softmax_grad, "log_softmax_grad"),
    **{
        f"Reduce{name}": partial(_reduce, name.lower())
        for name in ("Sum", "Prod", "Mean", "Min", "Max", "LogSumExp")
    },
    "ReduceL1": partial(_reduce, "norm1"),
    "ReduceL2": partial(_reduce, "norm2"),
    "ArgMin": partial(_arg, "argmin"),
    "ArgMax": partial(_arg, "argmax"),
    "Cast": _cast,
    "CastLike": _cast,
    "Identity": partial(_plain, "cast", ("x",)),
    **{name: partial(_plain, name.lower(), ("x",)) for name in ("Sqrt", "Exp", "Log", "Tanh")},
    "Div": _div,
    "LayerNormalization": partial(_norm, "layer_norm", ("weight", "bias")),
    "RMSNormalization": partial(_norm, "rms_norm", ("weight",)),
    "SimplifiedLayerNormalization": partial(_norm, "rms_norm", ("weight",)),
    "MatMul": partial(_plain, "matmul", ("a", "b")),
    "Gemm": _gemm,
}
