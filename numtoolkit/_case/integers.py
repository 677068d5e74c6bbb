"""The size of a program's integers. They are carried in float64, which is exact below 2**53."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext

import numpy as np

from numtoolkit._engine.evaluation import Evaluator
from numtoolkit._engine.tensors import is_resident, own_jax_settings
from numtoolkit._engine.views import tensor_of
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import Array
from numtoolkit._floats.formats import Format
from numtoolkit._graph import build
from numtoolkit._graph.nodes import Node, apply, walk
from numtoolkit._graph.program import Program
from numtoolkit._graph.structure import integer_nodes, passed_on

_INEXACT = 2**53
_ON_BITS = ("and", "or", "xor", "shift_left", "shift_right", "mod", "floor_div")
_TRUTHS = ("less", "less_equal", "equal", "same", "not", "sign")
_FEW = 1 << 16  # elements, which are quicker to download than to compile a reduction for


def refuse_long_integers(program: Program, inputs: Mapping[str, Array]) -> None:
    """Raise `InputError` if an integer that the program reads or computes may not be exact."""
    for leaf in program.nodes:
        is_long = _is_integer_tensor(leaf) and leaf.format and leaf.format.largest > _INEXACT
        if is_long and _largest(tensor_of(leaf, inputs)) >= _INEXACT:
            raise _too_long(f"`{leaf.name}`" if leaf.name else "A tensor that the function uses")
    suspects = _kept_exact(program)
    for known in (None, inputs):  # the types alone clear most programs
        sizes = sizes_of(suspects, known)
        suspects = [node for node in suspects if sizes[node] >= _INEXACT]
    if suspects:
        peaks = [build.reshape(build.reduce("max", apply("abs", s)), (1,)) for s in suspects]
        with np.errstate(all="ignore"):
            found: Array = Evaluator(inputs)(build.concatenate(peaks, 0)).value
        for node, peak in zip(suspects, found, strict=True):
            if _INEXACT <= peak < math.inf:
                raise _too_long(f"An integer ({node.origin})" if node.origin else "An integer")


def _too_long(what: str) -> InputError:
    return InputError(
        f"{what} reaches 2**53 in size, and a function's integers are exact only below that. "
        "Test on smaller values, or hold the output to the function's own with nt.compare."
    )


def _kept_exact(program: Program) -> list[Node]:
    """Return the nodes that compute an integer on the way to an integer output or a bit step.

    A float that happens to be whole is not among them, nor a sentinel that is only passed on.
    """
    ends = [s for n, s in program.outputs.items() if (f := program.formats.get(n)) and f.is_integer]
    for node in program.nodes:
        if node.is_map(*_ON_BITS) or (node.kind == "convert" and _is_integer(node.format)):
            ends += node.args
    if not ends:
        return []
    whole, floats = integer_nodes(program.nodes), set[Node]()
    for node in program.nodes:
        is_float = node.kind == "cast" or (node.kind == "number" and abs(node.value) > 2**64)
        if node not in whole or is_float or (floats & set(node.args) and not _is_small(node)):
            floats.add(node)
    computed = [s for s in walk(ends, floats.__contains__) if s.args and not passed_on(s)]
    return [s for s in dict.fromkeys((*computed, *ends)) if s.size and s not in floats]


def sizes_of(roots: Sequence[Node], inputs: Mapping[str, Array] | None) -> dict[Node, float]:
    """Return a bound on each integer node's magnitude, from its tensors' values or their types."""
    sizes: dict[Node, float] = {}
    for node in walk(roots, _is_small):
        if _is_integer_tensor(node) and inputs is not None:
            sizes[node] = _largest(tensor_of(node, inputs))
        else:
            sizes[node] = min(_bounds(node, [sizes.get(arg, math.inf) for arg in node.args]))
    return sizes


def _bounds(node: Node, args: list[float]) -> Iterator[float]:
    yield math.inf
    if node.format is not None and node.format.is_integer:
        yield float(max(node.format.largest, -node.format.lowest))
    if node.kind in ("number", "positions"):
        yield abs(node.value) + node.size - 1
    elif _is_small(node):
        yield node.args[0].shape[node.axis] if node.kind == "argsort" else 1
    elif sources := passed_on(node):
        yield max(size for arg, size in zip(node.args, args, strict=True) if arg in sources)
    elif node.kind == "convert":  # of a float, it is as exact as that float was
        yield args[0] if args[0] < math.inf else 2.0**31
    elif node.is_map("shift_right", "floor_div", "mod"):
        yield args[node.op == "mod"]
    elif node.is_map("add", "sub", "and", "or", "xor"):
        yield sum(args)
    elif node.is_map("mul", "square") or node.kind == "contract":
        yield args[0] * args[-1] * node.length
    elif node.is_map("shift_left") and args[1] < 64:
        yield args[0] * 2.0 ** args[1]
    elif node.op == "sum":
        yield args[0] * node.length


def _is_small(node: Node) -> bool:
    return node.kind == "argsort" or node.is_map(*_TRUTHS)


def _is_integer(fmt: Format | None) -> bool:
    return fmt is not None and fmt.is_integer


def _is_integer_tensor(node: Node) -> bool:
    return node.kind in ("input", "constant") and _is_integer(node.format)


def _largest(tensor: Array) -> float:
    tensor = np.asarray(tensor) if tensor.size <= _FEW else tensor
    with own_jax_settings() if is_resident(tensor) else nullcontext():
        return float(max(int(tensor.max()), -int(tensor.min()))) if tensor.size else 0.0
