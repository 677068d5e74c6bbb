"""Locate the faults of an ONNX model as ONNX Runtime runs it."""

import copy
import tempfile
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from numtoolkit._engine.tensors import as_tensor, native
from numtoolkit._errors import InputError, unknown
from numtoolkit._files import onnx_tensor
from numtoolkit._files.buffers import contents, naming
from numtoolkit._floats.formats import format_of
from numtoolkit._graph.nodes import given
from numtoolkit._importers.onnx.graph import Graph, OnnxReader, name_of
from numtoolkit._importers.onnx.node import Tensor
from numtoolkit._importers.tracing import Tracing
from numtoolkit._models.graphs import GraphOp, Run, Tensors
from numtoolkit._models.judging import Judge
from numtoolkit._wording import listing
from numtoolkit.kernels._functions import run_session

try:
    import onnxruntime
except ImportError as error:
    raise InputError("An ONNX model needs ONNX Runtime. Run: pip install onnxruntime") from error

_MOST_TRIES = 16  # sessions, in the search for tensors that can be shown without a change
_ONLY_FUSED = "Alone, each node is right. This is seen when ONNX Runtime optimises the graph."


def examine(
    path: Path, providers: Sequence[Any] | None, judge: Judge, args: Any, kwargs: Any
) -> None:
    graph = Graph(_model_in(path), path.stem)
    session = _Sessions(
        graph, path, _feed(graph, args, kwargs), providers or "CPUExecutionProvider"
    )
    seen, constants = session.run(()), _constants(graph, path)
    nodes = [node for node in graph.model.graph.node if node.op_type != "Constant"]
    inner = [name for node in nodes for name in node.output if name and name not in seen]
    exposed = session.run(inner)
    tensors = {**constants, **session.feed, **exposed}
    run = Run(_ops(graph, nodes, tensors, constants), tensors)
    run.judge(judge, graph.outputs)
    judge.notes += [
        f"ONNX Runtime gave nodes of {listing(sorted(kinds), 12)} to {provider}, whose kernels "
        "were judged for them."
        for provider, kinds in session.passed_on.items()
    ]
    if _is_same(exposed, seen):
        return
    faithful = session.faithful(inner, seen)
    run.judge_fused(judge, {**constants, **session.feed, **faithful}, _ONLY_FUSED)
    judge.notes.append(
        "Showing every tensor changes the output, so a run that keeps the output and shows "
        f"{len(faithful) - len(seen):,} of {len(inner):,} was judged too. The error and the "
        "shares are those of the first."
    )


class _Sessions:
    def __init__(self, graph: Graph, path: Path, feed: Tensors, providers: Any) -> None:
        self.graph, self.path, self.feed = graph, path, feed
        self.providers = [providers] if isinstance(providers, str) else providers
        self.asked = [one if isinstance(one, str) else one[0] for one in self.providers]
        self.passed_on = defaultdict[str, set[str]](set)  # what the first did not run
        for name in self.asked:
            if name not in (available := onnxruntime.get_available_providers()):
                raise unknown("provider", name, available)

    def run(self, shown: Collection[str], optimised: str = "") -> dict[str, np.ndarray]:
        """Return the outputs and the `shown` tensors. The graph is saved to `optimised`."""
        model, options = copy.deepcopy(self.graph.model), onnxruntime.SessionOptions()
        model.graph.output.extend(type(model.graph.output[0])(name=name) for name in shown)
        options.log_severity_level, options.optimized_model_filepath = 4, optimised
        folder = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(folder, str(self.path.resolve().parent))
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        try:
            session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, self.providers
            )
            outputs = run_session(session, self.feed)
        except Exception as error:  # its errors have no common class
            raise InputError(f"ONNX Runtime cannot run {self.path}: {error}") from None
        self._check_who_ran(session)
        return outputs

    def _check_who_ran(self, session: Any) -> None:
        """ONNX Runtime goes on without a provider that fails, or that has no kernel for a node."""
        asked, started = self.asked, session.get_providers()
        if failed := [name for name in asked if name not in started]:
            raise InputError(
                f"{failed[0]} failed, and ONNX Runtime fell back to {listing(started)}. Mend what "
                "it printed, most often a missing library, or leave that provider out."
            )
        # Older releases do not say which provider got each node.
        parts: Sequence[Any] = getattr(session, "get_provider_graph_assignment_info", list)()
        if parts and not any(part.ep_name in asked for part in parts):
            raise InputError(
                f"{listing(asked)} took no node of {self.path}, so only {parts[0].ep_name} "
                "would be judged. Check the model's types and opset, or name that provider."
            )
        for part in (part for part in parts if part.ep_name != asked[0]):
            self.passed_on[part.ep_name].update(node.op_type for node in part.get_nodes())

    def faithful(self, inner: Sequence[str], seen: Tensors) -> Tensors:
        """Return a run with the bits that the user saw, and as many tensors as could be found."""
        kept = set(inner)
        with suppress(InputError), tempfile.TemporaryDirectory() as folder:  # not if it is compiled
            self.run((), file := f"{folder}/optimised.onnx")
            kept = {name for node in _model_in(Path(file)).graph.node for name in node.output}
        best, groups = seen, [[name for name in inner if name in kept]]
        for group in islice(groups, _MOST_TRIES):  # a group that spoils it comes back in halves
            shown = [name for name in best if name not in seen]
            if _is_same(found := self.run([*shown, *group]), seen):
                best = found
            elif group[1:]:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        return best


def _is_same(found: Tensors, seen: Tensors) -> bool:
    return all(found[name].tobytes() == tensor.tobytes() for name, tensor in seen.items())


def _model_in(path: Path) -> Any:
    with naming(path):
        return onnx_tensor.parsed("ModelProto", contents(path))


def _feed(graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensors:
    named = {**dict(zip(graph.inputs, args, strict=False)), **kwargs}
    if named.keys() != {*graph.inputs} or len(args) > len(graph.inputs):
        raise InputError(
            f"The model takes {listing(graph.inputs, 12) or 'no input'}, but was given "
            f"{listing(list(kwargs), 12) or len(args)}. Pass exactly those."
        )
    return {name: native(as_tensor(tensor, name)) for name, tensor in named.items()}


def _constants(graph: Graph, path: Path) -> dict[str, np.ndarray]:
    model, found = copy.deepcopy(graph.model), {}
    onnx_tensor.import_onnx().load_external_data_for_model(model, str(path.parent))
    for tensor in model.graph.initializer:
        with suppress(InputError):  # text, say; what reads it is not judged
            found[tensor.name] = onnx_tensor.array(tensor)
    tracing = Tracing(graph, {}, {})
    for node in (node for node in model.graph.node if node.op_type == "Constant"):
        with suppress(InputError):
            for name, (made, fmt) in OnnxReader(graph, tracing).read(node, {}).items():
                found[name] = np.asarray(tracing.estimate(made).value).astype(fmt.dtype)
    return found


def _ops(graph: Graph, nodes: Sequence[Any], tensors: Tensors, constants: Tensors) -> list[GraphOp]:
    formats = {name: format_of(tensor.dtype) for name, tensor in tensors.items()}
    known = {n: Tensor(given(n, tensors[n].shape, fmt), fmt) for n, fmt in formats.items()}
    known |= {name: Tensor.constant(tensors[name]) for name, x in constants.items() if x.size == 1}
    reader, ops = OnnxReader(graph, Tracing(graph, tensors, {})), []
    for node in nodes:
        try:
            outputs = {n: x.node for n, x in reader.read(node, known).items()}
            if any(n not in tensors or tensors[n].shape != s.shape for n, s in outputs.items()):
                raise InputError("Its output does not have the shape that ONNX defines.")
            ops.append(GraphOp(name_of(node), node.op_type, outputs))
        except InputError as error:
            refusal = str(error).replace(f" {name_of(node)!r}", "")
            ops.append(GraphOp(name_of(node), node.op_type, {}, refusal))
    return ops
