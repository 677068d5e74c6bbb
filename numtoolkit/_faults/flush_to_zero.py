"""The kernel treats subnormal inputs or outputs as zero."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._floats.formats import FLOAT64
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import Node, apply, number
from numtoolkit._hypotheses import precision
from numtoolkit._hypotheses.hypothesis import Family, Fault, Hypothesis, at, instead
from numtoolkit._hypotheses.sample import Sample


def _propose(sample: Sample) -> Iterator[Family]:
    yield Family(2, partial(_ways, sample), is_long_shot=sample.rows is None)


def _ways(sample: Sample) -> Iterator[Hypothesis]:
    root, output, working = sample.root, sample.format, sample.working

    def flushed(node: Node, least: float) -> Node:
        return apply("flush", node, number(least).using(format=FLOAT64))

    tensors = {node for node in sample.tensors if node not in sample.integers}
    read = rewrites.each(root, tensors.__contains__, lambda n: flushed(n, n.format.smallest_normal))  # type: ignore[union-attr]
    ways = {"inputs": read}
    if not output.is_integer:
        least = output.smallest_normal
        ways = {"results": flushed(root, least), **ways, "inputs and results": flushed(read, least)}
    if not working.is_integer:
        ways["steps"] = precision.flushed(root, working)
        ways["inputs and steps"] = precision.flushed(read, working)
    if not output.is_integer:
        ways["results, once rounded,"] = flushed(root, least - output.smallest_subnormal / 2)
    # Hardware flushes float32. It takes code to flush a type with less range.
    prior = 2 if output.is_integer or output.min_exponent <= working.min_exponent else 4
    keeps_sign = np.signbit(sample.actual[sample.failing]).any()
    for rank, (what, model) in enumerate(ways.items()):
        if not keeps_sign:
            model = rewrites.each(model, lambda node: node.is_map("flush"), _to_positive_zero)
        yield instead(root, model, f"subnormal {what} are treated as zero", prior + rank / 8)


def _to_positive_zero(flush: Node) -> Node:
    value, least = flush.args
    return apply("where", apply("abs", value) < least, 0, value)


def _typical(problem: Problem) -> Iterator[Hypothesis]:
    if not (fmt := problem.store.format).is_integer:
        detail = "subnormal results flushed to zero"
        yield at([problem.root], lambda node: apply("flush", node, fmt.smallest_normal), detail, 2)


FAULT = Fault(
    "flush_to_zero",
    "convention",
    "Switch flushing off (-ftz=false, no fast-math; XLA on a CPU always flushes), or give the test "
    "an atol of the smallest normal number.",
    _propose,
    typical=_typical,
    leaves_blanks=True,
)
