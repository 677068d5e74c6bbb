"""The kernel treats subnormal inputs or outputs as zero."""

from collections.abc import Iterator

from numtoolkit._arithmetic import rewrites
from numtoolkit._arithmetic.nodes import Node, step
from numtoolkit._arithmetic.order import SERIAL, TREE
from numtoolkit._engine.problem import Problem
from numtoolkit._faults import styles
from numtoolkit._faults.fault import Fault
from numtoolkit._faults.hypothesis import Hypothesis
from numtoolkit._faults.scene import Scene
from numtoolkit._floats.formats import Format


def _flushed(node: Node, fmt: Format) -> Node:
    return node if fmt.is_integer else step("flush", node, fmt.smallest_normal)


def with_steps_flushed(formula: Node, fmt: Format) -> Node:
    return formula.rewrite(lambda old, new: _flushed(new, fmt) if old.rounds else new)


def _propose(scene: Scene) -> Iterator[Hypothesis]:
    formula, output = scene.formula, scene.output
    read_as_zero = formula.substitute({n: _flushed(n, fmt) for n, fmt in scene.inputs.items()})
    ways = {"results": _flushed(formula, output), "inputs": read_as_zero}
    ways["inputs and results"] = _flushed(read_as_zero, output)
    ways["steps"] = with_steps_flushed(formula, scene.working)
    ways["inputs and steps"] = _flushed(with_steps_flushed(read_as_zero, scene.working), output)
    ways["inputs and steps "] = with_steps_flushed(read_as_zero, scene.working)
    if not output.is_integer:
        ways["results, once rounded,"] = _flushed(step("copy", formula, held_in=output), output)
    for rank, (what, flushed) in enumerate(ways.items()):
        yield Hypothesis(f"subnormal {what.strip()} are treated as zero", flushed, 2 + rank / 4)
    # A running product that passes through the subnormals never comes back from zero.
    for order in (SERIAL, TREE) if any(formula.find("prod")) else ():
        ordered = with_steps_flushed(rewrites.accumulated(read_as_zero, order), scene.working)
        if styles.is_affordable(scene, ordered):
            yield Hypothesis("subnormal products are treated as zero", ordered, rarity=4)


def _typical(problem: Problem) -> Iterator[Hypothesis]:
    yield Hypothesis(
        "subnormal results flushed to zero", _flushed(problem.formula, problem.store.format)
    )


FAULT = Fault(
    "flush_to_zero",
    "convention",
    "Switch flushing off (-ftz=false, no fast-math; XLA on a CPU always flushes), or give the test "
    "an atol of the smallest normal number.",
    _propose,
    _typical,
)
