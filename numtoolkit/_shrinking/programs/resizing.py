"""A program for shorter inputs, where there is no code to trace again."""

from dataclasses import replace

from numtoolkit._floats.arrays import Shape
from numtoolkit._graph.nodes import Node, broadcast, compact
from numtoolkit._graph.program import Program
from numtoolkit._shrinking.programs.axes import Axes, shape_of


def resized(axes: Axes, output: str, lengths: Shape) -> Program:
    """The program for other lengths of its independent factors."""
    program = axes.case._program
    if axes.case._is_backward:
        program = replace(program, outputs={output: program.outputs[output]})

    def change(old: Node, new: Node) -> Node:
        if (own := axes.of_node(old)) is None:
            return new
        shape = shape_of(own, lengths)

        def fitted(before: Node, arg: Node) -> Node:
            """A constant does not vary along what is cut, but may have been broadcast along it."""
            if axes.of_node(before) is not None:
                return arg
            sizes = enumerate(zip(arg.shape, shape, strict=True))
            return broadcast(
                compact(arg), [n if p in old.axes else min(n, m) for p, (n, m) in sizes]
            )

        return new.but(shape=shape, args=tuple(map(fitted, old.args, new.args)))

    return program.rewritten(change)
