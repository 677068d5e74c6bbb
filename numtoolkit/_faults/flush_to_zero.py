"""The kernel treats subnormal inputs or outputs as zero."""

import numpy as np

from numtoolkit._engine.problem import Problem
from numtoolkit._floats.formats import FLOAT64
from numtoolkit._graph import rewrites
from numtoolkit._graph.nodes import Node, apply, number
from numtoolkit._hypotheses import Family, Hypothesis, Proposals, Sample, at, fault
from numtoolkit._hypotheses.precision import flushed


def _typical(problem: Problem) -> Proposals:
    if not (fmt := problem.store.format).is_integer:
        detail = "subnormal results flushed to zero"
        yield at([problem.root], lambda node: apply("flush", node, fmt.smallest_normal), detail, 2)


@fault(
    "convention",
    "Switch flushing off (-ftz=false, no fast-math; XLA on a CPU always flushes), or give the test "
    "an atol of the smallest normal number.",
    typical=_typical,
    leaves_blanks=True,
)
def flush_to_zero(sample: Sample) -> Proposals:
    yield Family(2, _ways(sample), is_long_shot=sample.rows is None)


def _ways(sample: Sample) -> Proposals:
    root, output, working = sample.root, sample.format, sample.working
    tensors = {node for node in sample.tensors if node not in sample.integers}
    read = rewrites.each(root, tensors.__contains__, lambda n: _flush(n, n.format.smallest_normal))  # type: ignore[union-attr]
    ways = {"inputs": read}
    if not output.is_integer:
        least = output.smallest_normal
        ways = {"results": _flush(root, least), **ways, "inputs and results": _flush(read, least)}
        ways["results, once rounded,"] = _flush(root, least - output.smallest_subnormal / 2)
    if not working.is_integer:
        ways |= {"steps": flushed(root, working), "inputs and steps": flushed(read, working)}
    # Hardware flushes float32. It takes code to flush a type with less range.
    prior = 2 if output.is_integer or output.min_exponent <= working.min_exponent else 4
    keeps_sign = np.signbit(sample.actual[sample.failing]).any()
    for rank, (what, model) in enumerate(ways.items()):
        if not keeps_sign:
            model = rewrites.each(model, lambda node: node.is_map("flush"), _to_positive_zero)
        yield Hypothesis(f"subnormal {what} are treated as zero", {root: model}, prior + rank / 8)


def _flush(node: Node, least: float) -> Node:
    return apply("flush", node, number(least).using(format=FLOAT64))


def _to_positive_zero(flush: Node) -> Node:
    value, least = flush.args
    return apply("where", apply("abs", value) < least, 0, value)
