"""A function's case for other inputs."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from numtoolkit._case.case import Case
from numtoolkit._case.function_case import FunctionCase
from numtoolkit._engine.programs.tiling import Evaluator
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array
from numtoolkit._graph.nodes import walk
from numtoolkit._graph.program import Program
from numtoolkit._importers.trace import Trace


def forward_program(case: FunctionCase, inputs: Mapping[str, Array]) -> Program | None:
    """None if the function refuses these inputs."""
    call = case._trace.call
    arguments = {name: inputs[name] for name in call.arguments}
    call = replace(call, inputs=arguments, gradients=None, follows_values=False, formats={})
    try:
        return replace(case._function, _earlier=None)._trace(call).program
    except InputError:
        return None


def with_inputs(
    case: FunctionCase, inputs: Mapping[str, np.ndarray], program: Program | None = None
) -> FunctionCase | None:
    """With no output. None if the inputs are not valid. A `program` stands in for a new trace."""
    function = case._function
    if program is not None:
        earlier = Trace(program, replace(case._trace.call, inputs=inputs))
        function = replace(function, _earlier=earlier)
    blank = dict.fromkeys(("actual", "expected", "destination"))
    try:
        made = case._replace(op=function, inputs={**case._absent, **inputs}, **blank)
        return made if _has_valid_indices(made) else None
    except InputError:
        return None


def _has_valid_indices(case: FunctionCase) -> bool:
    """Known before a kernel runs, since one on a GPU does not survive a stray index."""
    problem = case._problem.on_host
    for node in problem.program.nodes:
        if node.kind in ("gather", "scatter") and node.args[1].size:
            kinds = {one.kind for one in walk([node.args[1]])}
            if "input" in kinds and "argsort" not in kinds:
                length = (node.args[0] if node.kind == "gather" else node).shape[node.axis]
                index = Evaluator(problem.inputs)(node.args[1]).value
                if not 0 <= index.min() <= index.max() < length:
                    return False
    return True


def with_blank_outputs(case: Case, original: Case) -> Case:
    """With zeros that say which outputs are judged and in what types, as in the original."""
    nodes = case._program.outputs
    given = {name: tensor for name, tensor in original._outputs.items() if name in nodes}
    blanks = {name: np.zeros(nodes[name].shape, tensor.dtype) for name, tensor in given.items()}
    return case._replace(actual=case._structured(blanks)) if blanks else case
