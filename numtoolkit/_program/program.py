"""A program: stages with named outputs. It is data, and holds no code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from numtoolkit._floats.formats import Format
from numtoolkit._program import build
from numtoolkit._program.stages import NEW, Stage, arrange, rewrite, walk, written_at
from numtoolkit._program.structure import softmaxes, undeclared, unviewed

SINGLE = ""  # the name of the output of a function that returns one tensor


@dataclass(frozen=True)
class Listing:
    """The source of a function, to show beside a finding."""

    file: str
    first_line: int
    text: str


@dataclass(frozen=True, eq=False)
class Program:
    outputs: Mapping[str, Stage]
    listing: Listing | None = None
    # Whether tracing read the inputs' values, so that it says nothing of other inputs.
    follows_values: bool = False
    formats: Mapping[str, Format] = field(default_factory=dict)  # as the function returns them

    @cached_property
    def stages(self) -> list[Stage]:
        return walk(self.outputs.values())

    def rewritten(self, change: Callable[[Stage, Stage], Stage]) -> "Program":
        roots = rewrite(list(self.outputs.values()), change)
        return replace(self, outputs=dict(zip(self.outputs, roots, strict=True)))

    def tidied(self) -> "Program":
        """With equal stages shared, and a softmax's gradient as fused kernels form it."""
        shared = self._shared()
        results = {found.result for found in softmaxes(shared.stages)}

        def change(old: Stage, new: Stage) -> Stage:
            terms = undeclared(old.args[0]) if old.kind == "reduce" and old.step == "sum" else old
            if terms is not old and terms.is_map("mul"):
                for side in (0, 1):
                    if unviewed(terms.args[side]) in results:
                        factors = undeclared(new.args[0]).args
                        with written_at(old.origin):
                            return _summed_last(new, factors[side], factors[1 - side])
            return new

        return shared.rewritten(change)._shared() if results else shared

    def _shared(self) -> "Program":
        seen: dict[tuple[Any, ...], Stage] = {}

        def change(_: Stage, s: Stage) -> Stage:
            # Equal numbers stay apart: a kernel can get one wrong and the others right.
            value = id(s.value) if s.kind == "table" else (repr(s.value), not s.args and s.origin)
            key = s.kind, s.args, s.shape, s.step, s.axes, s.name, s.format
            return seen.setdefault((*key, s.kind == "input" or value), s)

        return self.rewritten(change)


def _summed_last(total: Stage, weights: Stage, product: Stage) -> Stage:
    """`sum(weights * (g @ v.T))` as `sum(g * (weights @ v))`.

    A flash backward pass does so to use the output that the forward pass stored, rounded.
    """
    view = undeclared(product)
    if view.kind != "arrange" or len(total.axes) != 1 or weights.shape != view.shape:
        return total
    inner, keys = undeclared(view.args[0]), view.axes[total.axis]
    if inner.kind != "contract" or keys == NEW or inner.size != view.size:
        return total
    grad, values = sorted(inner.args, key=lambda operand: operand.shape[keys])
    if grad.shape[keys] != 1:
        return total
    back = [view.axes.index(axis) if axis in view.axes else NEW for axis in range(inner.ndim)]
    output = build.contract(arrange(weights, back), values, keys)
    return arrange(build.contract(grad, output, inner.axes), view.axes)
