"""A program bound to tensors: all that the engine needs to judge a function's outputs."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from numtoolkit._engine.device import load_jax, own_jax_settings, suits_xla
from numtoolkit._engine.main_pass import forced_device
from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._engine.programs.boxes import Box, joint_demands, slices, whole, work
from numtoolkit._engine.programs.tiling import Evaluator
from numtoolkit._engine.sources import Placed
from numtoolkit._engine.tensors import is_resident, native
from numtoolkit._floats.arrays import Array, namespace
from numtoolkit._floats.formats import FLOAT32, FLOAT64, Format, format_of
from numtoolkit._floats.printed import Uncertainty
from numtoolkit._floats.store import Store
from numtoolkit._graph.formulas import FormulaNode
from numtoolkit._graph.nodes import Node, walk
from numtoolkit._graph.products import scaled_products
from numtoolkit._graph.program import Program
from numtoolkit._graph.structure import integer_nodes, is_held_by
from numtoolkit._interpreters.variance import (
    DEVIATIONS,
    UNKNOWN,
    Level,
    Precision,
    Spread,
    Variances,
)

VALUE, BOUND = "@value", "@bound"  # the inputs of the formula by which an output is judged
_WITHIN = FormulaNode(
    "within", (FormulaNode("input", name=VALUE), FormulaNode("input", name=BOUND))
)
_WORTH_A_GPU = 1 << 25  # elements over all nodes; below it, compiling takes longer than the CPU


@dataclass(frozen=True, eq=False)
class ProgramProblem:
    program: Program
    inputs: Mapping[str, Array]
    actual: Mapping[str, Array]  # for some or all of the program's outputs
    accumulate: Format | None = None
    float8_loss: float = 1.0
    # For tensors that were read from too few digits.
    printed_inputs: Mapping[str, Uncertainty] = field(default_factory=dict)
    printed_outputs: Mapping[str, Uncertainty] = field(default_factory=dict)
    # By output: the elements behind choices in doubt, of which the kernel's were not found.
    unjudged: Mapping[str, np.ndarray] = field(default_factory=dict)

    def but(self, **changes: Any) -> "ProgramProblem":
        return replace(self, **changes)

    @cached_property
    def _float_formats(self) -> list[Format]:
        tensors = (*self.inputs.values(), *self.actual.values())
        weights = (s.format for s in self.program.nodes if s.kind == "constant" and s.name)
        formats = (*(format_of(tensor.dtype) for tensor in tensors), *weights)
        return [fmt for fmt in formats if fmt is not None and not fmt.is_integer]

    @cached_property
    def working(self) -> Format:
        """float64 only if the case has nothing narrower."""
        declared = (s.format for s in self.program.nodes if s.kind == "cast")
        is_double = {*self._float_formats, *declared} == {FLOAT64}
        return self.accumulate or (FLOAT64 if is_double else FLOAT32)

    @cached_property
    def storage(self) -> Format | None:
        """The coarser of the case's 16-bit types."""
        narrow = (fmt for fmt in self._float_formats if fmt.dtype.itemsize == 2)
        return min(narrow, key=lambda fmt: fmt.precision, default=None)

    def format_of(self, output: str) -> Format:
        return format_of(self.actual[output].dtype)

    def node_of(self, output: str) -> Node:
        """Without a last rounding to the output's own type, which every budget allows for."""
        stage, views, fmt = self.program.outputs[output], [], self.format_of(output)
        while stage.kind in ("permute", "reshape"):
            views.append(stage)
            stage = stage.args[0]
        is_stored = stage.kind in ("cast", "convert") and stage.format is fmt and not stage.op
        if not is_stored or fmt.is_integer:
            return self.program.outputs[output]
        stage = stage.args[0]
        for view in reversed(views):
            stage = view.but(args=(stage,))
        return stage

    def levels(self, stage: Node) -> list[Level]:
        """Those at which a correct kernel may work and which differ here, the tightest first."""
        stages, storage = walk([stage]), self.storage
        products = [one for one in stages if one.kind == "contract" and storage is not None]
        differs = {
            Level.WORKING: True,
            Level.OPERANDS: any(not is_held_by(x, storage) for p in products for x in p.args),  # type: ignore[arg-type]
            Level.SCALED_OPERANDS: bool(products and scaled_products(stages)),
            Level.DECLARED: any(self._is_narrow(one) for one in stages),
        }
        return [level for level, is_new in differs.items() if is_new]

    def _is_narrow(self, stage: Node) -> bool:
        fmt = stage.format
        if stage.kind != "cast" or fmt is None or stage.op:
            return stage.kind == "map" and fmt is not None
        return not (fmt.holds(self.working) or is_held_by(stage, fmt))

    @cached_property
    def is_on_gpu(self) -> bool:
        choice = forced_device()
        is_there = choice != "cpu" and any(map(is_resident, self.inputs.values()))
        works = (work_of(stage, whole(stage.shape)) for stage in self.program.outputs.values())
        formats = (stage.format for stage in self.program.nodes if stage.format is not None)
        is_chosen = choice == "gpu" or (is_there and sum(works) >= 4 * _WORTH_A_GPU)
        return is_chosen and all(map(suits_xla, formats))

    @cached_property
    def on_host(self) -> "ProgramProblem":
        """The same, with every tensor downloaded."""

        def download(_: Node, stage: Node) -> Node:
            return stage.but(value=native(stage.value)) if is_resident(stage.value) else stage

        tensors = (*self.inputs.values(), *self.actual.values())
        if not any(map(is_resident, (*tensors, *(s.value for s in self.program.nodes)))):
            return self
        return self.but(
            program=self.program.rewritten(download),
            inputs={name: native(tensor) for name, tensor in self.inputs.items()},
            actual={name: native(tensor) for name, tensor in self.actual.items()},
        )

    def spread(self, stage: Node, level: Level, box: Box | None = None) -> Spread:
        """The value and variance of a node, or of a box of it."""
        on_gpu = self.is_on_gpu and (box is None or work_of(stage, box) >= _WORTH_A_GPU)
        with own_jax_settings() if on_gpu else nullcontext():
            return Evaluator(self.inputs, self.arithmetic([stage], level, on_gpu))(stage, box)

    def arithmetic(
        self, roots: Iterable[Node], level: Level, on_gpu: bool, kind: type[Variances] = Variances
    ) -> Variances:
        stages = walk(roots)
        precision = Precision(self.working, self.storage, level, self.float8_loss)
        xp = load_jax().numpy if on_gpu else np
        return kind(
            precision, integer_nodes(stages), scaled_products(stages), xp, self.printed_inputs
        )

    def as_formula(self, output: str, spread: Spread, box: Box | None = None) -> Problem:
        """The output, or the box of it that `spread` covers, for the pass that judges elements."""
        fmt, actual = self.format_of(output), self.actual[output]
        if box is not None and box != whole(actual.shape):
            actual = actual[slices(box)]
        shape, every = tuple(actual.shape), tuple(range(actual.ndim))
        with own_jax_settings() if is_resident(spread.value) else np.errstate(all="ignore"):
            parts = {VALUE: spread.value, BOUND: bound_of(spread, fmt)}
            if (mask := self.unjudged.get(output)) is not None:
                mask = mask if box is None else mask[slices(box)]
                parts[BOUND] = namespace(spread.value).where(mask, np.inf, parts[BOUND])
        return Problem(
            _WITHIN,
            {name: Placed(part, every, shape) for name, part in parts.items()},
            shape,
            (),
            self.working,
            Store(fmt, "toward_zero" if fmt.is_integer else "nearest_even"),
            Placed(actual, every, shape),
            {ACTUAL: self.printed_outputs[output]} if output in self.printed_outputs else {},
        )


def work_of(stage: Node, box: Box) -> int:
    return work(joint_demands({stage: box}))


def bound_of(spread: Spread, fmt: Format) -> Array:
    """How far from the value a correct kernel may be; infinite where nothing can be said."""
    xp = namespace(spread.value)
    if spread.variance is None:
        return xp.zeros_like(spread.value)
    bound = DEVIATIONS * xp.sqrt(spread.variance)
    # A doubt stays enormous, whatever ordinary factors it has met since.
    bound = xp.where(bound > UNKNOWN**0.25 * (1 + abs(spread.value)), np.inf, bound)
    return xp.asarray(xp.floor(bound) if fmt.is_integer else bound)
