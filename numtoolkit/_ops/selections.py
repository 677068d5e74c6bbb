"""Reductions that pick an element, by value or by index. They are exact."""

import math
from collections.abc import Callable

from numtoolkit._graph.formulas import POSITION, FormulaNode, step
from numtoolkit._ops.definition import built_in
from numtoolkit._ops.tracing import Steps, Term

_NAN = {"nan": ("propagate", "skip")}
_TIES = {"ties": ("first", "last", "any")}


def _define_pair(name: str, key: Callable[[Term], Term], largest: bool) -> None:
    def extreme(m: Steps, x: Term, nan: str) -> Term:
        return (m.max if largest else m.min)(key(x), skip_nan=nan == "skip")

    @built_in(name=name, axis=None, scaled=True, choices=_NAN, index_twin=f"arg{name}")
    def value(m: Steps, x: Term, *, nan: str = "propagate") -> Term:
        found = extreme(m, x, nan)
        # No magnitude is below zero, so zero is the largest of none.
        return m.maximum(found, 0) if key is abs else found

    @built_in(name=f"arg{name}", axis=None, choices=_NAN | _TIES, returns_indices=True)
    def index(m: Steps, x: Term, *, nan: str = "propagate", ties: str = "first") -> Term:
        is_extreme = key(x) == extreme(m, x, nan)
        if ties == "last":
            return m.max(m.where(is_extreme, m.position(), -math.inf))
        return m.min(m.where(is_extreme, m.position(), math.inf))


def accepting(formula: FormulaNode, chosen: FormulaNode) -> FormulaNode:
    """An index formula that answers `chosen` wherever that is one of the equal extremes."""
    is_extreme = formula.args[0].args[0]
    is_right = step("max", step("where", step("equal", POSITION, chosen), is_extreme, 0))
    return step("where", is_right, chosen, formula)


_define_pair("min", lambda x: x, largest=False)
_define_pair("max", lambda x: x, largest=True)
_define_pair("absmax", abs, largest=True)
