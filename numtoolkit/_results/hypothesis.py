"""A guess at what a kernel does, in a form that can be run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numtoolkit._engine.problem import Problem
from numtoolkit._graph.formulas import FormulaNode

# The input through which a formula reads the kernel's own output. No op's input can be so named.
OBSERVED = "@actual"


@dataclass(frozen=True, eq=False)
class Hypothesis:
    detail: str
    formula: FormulaNode
    rarity: float = 0.0  # in bits: of two that fit alike, the commoner fault comes first
    guessed: float = 0.0  # the bits that were fitted to this output, which evidence must outweigh
    fix: str = ""  # if the fault's usual fix is not the best advice
    changes: Mapping[str, Any] = field(default_factory=dict)  # to the problem's other fields
    reads_unknown_memory: bool = False  # its NaNs stand for values that no dump holds
    # For a fault whose bits cannot be replayed: the sentence that says what was seen instead.
    # The formula's own, wider budget must then hold the output.
    fingerprint: str = ""
    cause: str | None = None  # None for a healthy kernel

    def applied_to(self, problem: Problem) -> Problem:
        uncertainty = {**problem.uncertainty, **self.changes.get("uncertainty", {})}
        changed = problem.but(formula=self.formula, **{**self.changes, "uncertainty": uncertainty})
        if changed.actual is None or not self.reads_output:
            return changed
        return changed.but(inputs={**changed.inputs, OBSERVED: changed.actual})

    @property
    def reads_output(self) -> bool:
        return any(node.name == OBSERVED for node in self.formula.nodes)

    @property
    def is_portable(self) -> bool:
        """Whether it predicts the output for other inputs, of any shape, too."""
        return not self.fingerprint and self.changes.keys() <= {"store"}
