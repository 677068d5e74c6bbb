"""The ONNX operators that make tensors or move their elements, as nodes."""

import math
from typing import Any

import numpy as np

from numtoolkit._floats.formats import format_of
from numtoolkit._graph import build, composites
from numtoolkit._graph.indexing import cut_to, scattered
from numtoolkit._graph.nodes import Node, broadcast, permute
from numtoolkit._importers.onnx.node import OnnxNode, Rule, Tensor, wrapping

_SCATTERS = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def _constant(node: OnnxNode) -> Tensor:
    ((name, value),) = node.attributes.items()
    dtype = None if name == "value" else np.float32 if "float" in name else np.int64
    return Tensor.constant(np.asarray(value, dtype))


def _filled(node: OnnxNode) -> Tensor:
    fill = node.get("value", np.zeros(1, np.float32))
    return Tensor(broadcast(float(fill.item()), node.integers(0)), format_of(fill.dtype))


def _range(node: OnnxNode) -> Node:
    start, stop, step = (node.numbers(position)[0] for position in range(3))
    count = max(math.ceil((stop - start) / step), 0)
    if count < 2 or (float(start).is_integer() and float(step).is_integer()):
        return build.positions(count) * step + start
    # ONNX defines it by a loop, whose roundings add up.
    return build.scan("sum", build.pad(broadcast(step, (count - 1,)), 0, 1, 0, start), 0)


def _reshape(node: OnnxNode) -> Node:
    x, copies = node[0], not node.get("allowzero")
    lengths = enumerate(node.integers(1, "shape"))
    return build.reshape(x, [x.shape[axis] if copies and not n else n for axis, n in lengths])


def flattened(x: Node, axis: int) -> Node:
    return build.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _unsqueeze(node: OnnxNode) -> Node:
    shape = np.expand_dims(np.broadcast_to(False, node[0].shape), node.integers(1, "axes")).shape
    return build.reshape(node[0], shape)


def _slice(node: OnnxNode) -> Node:
    x, starts, ends = node[0], node.integers(1, "starts"), node.integers(2, "ends")
    axes = node.integers(3, "axes") or range(len(starts))
    steps = node.integers(4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = build.sliced(x, axis, slice(max(start, -x.shape[axis]), end, step))
    return x


def _split(node: OnnxNode) -> list[Node]:
    x, axis = node[0], node.get("axis", 0)
    lengths = node.integers(1, "split") or [-(-x.shape[axis] // node.outputs)] * node.outputs
    ends = np.cumsum(lengths).tolist()
    return [build.sliced(x, axis, slice(e - n, e)) for e, n in zip(ends, lengths, strict=True)]


def _pad(node: OnnxNode) -> Node:
    x, pads, mode = node[0], node.integers(1, "pads"), node.get("mode", "constant")
    axes, fill = node.integers(3) or range(x.ndim), [*node.numbers(2, "value"), 0.0][0]
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        x = composites.padded(x, axis, (before, after), mode, fill)
    return x


def _index(node: OnnxNode) -> tuple[Node, int]:
    axis = node.get("axis", 0)
    return composites.wrapped(node[1], node[0].shape[axis]), axis


def _gather_elements(node: OnnxNode) -> Node:
    index, along = _index(node)
    return build.gather(cut_to(node[0], index.shape, along % index.ndim), index, along)


def _scatter_elements(node: OnnxNode) -> Node:
    index, along = _index(node)
    return scattered(node[0], index, node[2], along, _SCATTERS[node.get("reduction", "none")])


def _coordinates(node: OnnxNode) -> list[Node]:
    index = node[1]
    batch = [
        build.positions(index.shape[a], a, index.ndim - 1) for a in range(node.get("batch_dims", 0))
    ]
    return batch + [build.take(index, np.array(n), -1) for n in range(index.shape[-1])]


def _triangle(node: OnnxNode) -> Node:
    return composites.triangle(node[0], [*node.integers(1), 0][0], lower=not node.get("upper", 1))


def _depth_to_space(node: OnnxNode) -> Node:
    (batch, _, height, width), n = node[0].shape, node.get("blocksize")
    is_depth_last = node.get("mode", "DCR") == "DCR"
    x = build.reshape(
        node[0], (batch, *((n, n, -1) if is_depth_last else (-1, n, n)), height, width)
    )
    x = permute(x, (0, 3, 4, 1, 5, 2) if is_depth_last else (0, 1, 4, 2, 5, 3))
    return build.reshape(x, (batch, -1, height * n, width * n))


def _dropout(node: OnnxNode) -> Any:
    if any(node.numbers(2)):
        raise ValueError("it is random")
    mask = Tensor(broadcast(1, node[0].shape), format_of(np.dtype(bool)))
    return [node[0], mask] if node.opset >= 12 else node[0]  # which first defines the mask


RULES: dict[str, Rule] = {
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Range": _range,
    "Shape": lambda node: Tensor.constant(
        np.array(node[0].shape[node.get("start") : node.get("end")], np.int64)
    ),
    "Size": lambda node: Tensor.constant(np.array(node[0].size, np.int64)),
    "Identity": lambda node: node[0],
    "Dropout": _dropout,
    "Reshape": _reshape,
    "Flatten": lambda node: flattened(node[0], node.get("axis", 1)),
    "Squeeze": lambda node: build.squeeze(node[0], node.integers(1, "axes") or None),
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda node: permute(node[0], node.get("perm", range(node[0].ndim)[::-1])),
    "Expand": lambda node: broadcast(node[0], np.broadcast_shapes(node[0].shape, node.integers(1))),
    "Tile": lambda node: composites.tiled(node[0], node.integers(1)),
    "Concat": lambda node: build.concatenate(node.nodes, node.get("axis")),
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
    "Trilu": _triangle,
    "DepthToSpace": _depth_to_space,
    "Gather": lambda node: build.take(node[0], *_index(node)),
    "GatherElements": _gather_elements,
    "GatherND": lambda node: composites.pick(node[0], _coordinates(node)),
    "ScatterElements": wrapping(_scatter_elements),
    "ScatterND": wrapping(
        lambda node: composites.put(
            node[0], _coordinates(node), node[2], _SCATTERS[node.get("reduction", "none")]
        )
    ),
}
