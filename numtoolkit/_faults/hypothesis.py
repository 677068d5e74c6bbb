"""A guess at what a kernel does, in a form that can be run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numtoolkit._arithmetic.nodes import Node
from numtoolkit._engine.problem import Problem


@dataclass(frozen=True, eq=False)
class Hypothesis:
    detail: str
    formula: Node
    complexity: float = 0.0  # in bits: roughly, how much was guessed, and how rare the fault is
    fix: str = ""  # if the fault's usual fix is not the best advice
    changes: Mapping[str, Any] = field(default_factory=dict)  # to the problem's other fields
    reads_unknown_memory: bool = False  # its NaNs stand for values that no dump holds
    # For a fault whose bits cannot be replayed: what was seen instead. The formula's own, wider
    # budget must then hold the output.
    fingerprint: str = ""
    cause: str | None = None  # None for a healthy kernel

    def applied_to(self, problem: Problem) -> Problem:
        return problem.but(formula=self.formula, **self.changes)

    @property
    def is_portable(self) -> bool:
        """Whether it predicts the output for other inputs, of any shape, too."""
        return not self.fingerprint and self.changes.keys() <= {"store"}
