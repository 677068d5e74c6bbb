"""Trace an op that makes its nodes itself: a built-in program, or a lowered formula."""

import inspect

from numtoolkit._errors import InputError, unknown
from numtoolkit._floats.formats import FLOAT32, Format, format_of
from numtoolkit._graph import build
from numtoolkit._graph.composites import held
from numtoolkit._graph.gradient import gradients
from numtoolkit._graph.nodes import Node, substitute, written_at
from numtoolkit._graph.program import SINGLE
from numtoolkit._graph.structure import unviewed
from numtoolkit._importers.formula import Formula
from numtoolkit._importers.tracing import GRAD_OUTPUT, Tracing


def trace(tracing: Tracing) -> dict[str, Node]:
    if not isinstance(tracing.function, Formula):  # a case has checked a formula's
        _check_names(tracing)
    elif tracing.function.definition.returns_indices:
        raise InputError(f"{tracing.function.__name__} gives indices, which have no gradient.")
    result = tracing.call({name: tracing.nodes[name] for name in tracing.arguments})
    if tracing.gradients is None:
        tracing.formats = {SINGLE: _result_format(tracing)}
        return {SINGLE: result}
    wanted = tracing.checked_gradients()
    if (seed := tracing.nodes.get(GRAD_OUTPUT)) and differ_by_ones(seed.shape, result.shape):
        result = build.reshape(result, seed.shape)
    seeds = {result: tracing.seeds({SINGLE: result})[SINGLE]}
    tracing.formats = {name: format_of(tracing.inputs[name].dtype) for name in wanted}
    found = gradients(seeds, [tracing.nodes[name] for name in wanted])
    # A backward kernel reads the output that the forward one stored, rounded.
    output = unviewed(result)
    with written_at(output.origin):
        found = substitute(found, {output: held(output, _result_format(tracing))})
    return dict(zip(wanted, found, strict=True))


def differ_by_ones(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """As the output of a reduction that keeps its axes differs from one that drops them."""
    return len(a) != len(b) and [n for n in a if n != 1] == [n for n in b if n != 1]


def _check_names(tracing: Tracing) -> None:
    op, arguments = tracing.function.__name__, inspect.signature(tracing.function).parameters
    settings = [name for name, one in arguments.items() if one.kind is one.KEYWORD_ONLY]
    inputs = [name for name in arguments if name not in settings]
    for name in tracing.arguments:
        if name not in inputs:
            raise unknown(f"input of {op}:", name, inputs)
    for name, value in tracing.params.items():
        if name in inputs and value is not None:
            raise InputError(f"{name!r} is an input of {op}. Move it into `inputs`.")
        if name not in arguments:
            raise unknown(f"parameter of {op}:", name, [*settings, "accumulate", "allow"])
    for name in inputs:
        if arguments[name].default is inspect.Parameter.empty and name not in tracing.inputs:
            raise InputError(f"{op} needs the input {name!r}. Add it to `inputs`.")


def _result_format(tracing: Tracing) -> Format:
    """`to`, or else the first input's, unless that is a quantised one."""
    if to := tracing.params.get("to"):
        return format_of(to)
    first = next(n for n in inspect.signature(tracing.function).parameters if n in tracing.inputs)
    fmt = format_of(tracing.inputs[first].dtype)
    return FLOAT32 if fmt.is_integer or fmt.dtype.itemsize == 1 else fmt
