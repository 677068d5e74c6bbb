"""A formula is an immutable graph of nodes. A model of a kernel is a formula with annotations."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Generic, TypeVar

from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import RoundingMode
from numtoolkit._graph.order import Order
from numtoolkit._graph.primitives import ACCUMULATIONS, ELEMENTWISE, IDENTITY

_INFIX_RANK = {"equal": 0, "less": 0, "add": 1, "sub": 1, "mul": 2, "div": 2, "mod": 2, "neg": 3}
_INFIX_RANK |= {"floor_div": 2}
_TEMPLATES = {"dot": "sum({}*{})", "transpose": "{}.T", "cast": "cast({})"}
_OPERAND_RANK = {"dot": 2, "square": 4, "transpose": 4}
_KEEP_POSITIONS = ("where", "add", "sub", "mul", "mod", "min", "max")
_Value = TypeVar("_Value")


class _from_operands(Generic[_Value]):
    """A cached property that reads its operands' own. They get theirs first, in a loop."""

    def __init__(self, compute: Callable[["FormulaNode"], _Value]) -> None:
        self._compute, self._name = compute, compute.__name__

    def __get__(self, root: "FormulaNode", _: object) -> _Value:
        name, pending = self._name, [root]
        while pending:
            if missing := [arg for arg in pending[-1].args if name not in arg.__dict__]:
                pending += missing
            else:
                node = pending.pop()
                value = node.__dict__[name] = self._compute(node)
        return value


@dataclass(frozen=True, eq=False, repr=False)
class FormulaNode:
    """One step. The leaves are `input`, `constant`, `count` (row length) and `position`."""

    op: str
    args: tuple["FormulaNode", ...] = ()
    name: str = ""  # of an input, or of the parameter that a constant came from
    value: float = 0.0
    per_row: bool = False  # an input with one value for each row
    skips_nan: bool = False  # a max or min that ignores NaN
    truncates: bool = False  # a dot that may run on tensor cores
    narrow_run: int = 0  # float8 products that such a dot may sum in 14 bits before it promotes
    narrow_share: float = 1.0  # how much of the budget for that is granted
    # What a particular kernel does here. The defaults describe the declared working precision.
    held_in: Format | None = None
    rounding_mode: RoundingMode = "nearest_even"
    accumulator: Format | None = None
    order: Order | None = None  # None adds exactly and rounds once
    fused: bool = False  # a dot that does not round its products
    products_in: Format | None = None  # what a dot rounds them to, if not its accumulator
    slack: float = 0.0  # further relative error that the budget allows a rough function

    @cached_property
    def _key(self) -> tuple[Any, ...]:
        # As text, NaN equals itself and the two zeros differ.
        return repr(self.value), len(self.args), _other_fields(self)

    @_from_operands
    def _hash(self) -> int:
        return hash((self._key, self.args))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, FormulaNode) or self._hash != other._hash:
            return self is other
        pending, seen = [(self, other)], set()
        while pending:
            a, b = pending.pop()
            if a is not b and (pair := (id(a), id(b))) not in seen:
                if a._key != b._key:
                    return False
                seen.add(pair)
                pending += zip(a.args, b.args, strict=True)
        return True

    @property
    def reduces(self) -> bool:
        return self.op in IDENTITY

    @_from_operands
    def varies(self) -> bool:
        """Whether the value changes along a row."""
        if self.op == "input":
            return not self.per_row
        return self.op == "position" or (not self.reduces and any(a.varies for a in self.args))

    @_from_operands
    def is_index(self) -> bool:
        """Whether this is whole-number arithmetic on positions and lengths, which is exact."""
        if self.op == "constant":
            return not self.name and self.value.is_integer()
        if self.op in ("add", "sub", "mul", "mod"):
            return all(arg.is_index for arg in self.args)
        return self.op in ("count", "position")

    @_from_operands
    def _made_of(self) -> frozenset[str]:
        """What reaches its value otherwise than through a condition."""
        if self.op in _KEEP_POSITIONS:
            return frozenset().union(*(arg._made_of for arg in self.args[self.op == "where" :]))
        # Under a name that no op has, a guess reads the kernel's own output.
        is_neither = self.op in ("constant", "count") or self.name.startswith("@")
        return frozenset(() if is_neither else [self.op])

    @property
    def gives_positions(self) -> bool:
        """Whether the data only choose among places in the row, as in an argmax."""
        return self._made_of == {"position"}

    @cached_property
    def rounds(self) -> bool:
        if self.op in ELEMENTWISE:
            return ELEMENTWISE[self.op].rounds and not self.is_index
        return self.op in ACCUMULATIONS

    @_from_operands
    def height(self) -> int:
        """The steps in its longest chain."""
        return max((arg.height + 1 for arg in self.args), default=0)

    @_from_operands
    def depth(self) -> int:
        """How many passes over a row must end before this value is known."""
        return max((arg.depth for arg in self.args), default=0) + self.reduces

    @cached_property
    def nodes(self) -> tuple["FormulaNode", ...]:
        """Every distinct node of the formula, each after its operands."""
        done: dict[FormulaNode, None] = {}
        pending = [(self, iter(self.args))]
        while pending:
            for arg in pending[-1][1]:
                if arg not in done:
                    pending.append((arg, iter(arg.args)))
                    break
            else:
                done[pending.pop()[0]] = None
        return tuple(done)

    @cached_property
    def stands_alone(self) -> bool:
        """Whether the formula is one elementwise step on its inputs, as the op `sqrt` is."""
        return not self.reduces and not any(arg.args for arg in self.args)

    @cached_property
    def may_divide_by_zero(self) -> bool:
        """Whether rounding could leave zero in a divisor, or less under a root or a logarithm."""
        guarded: set[FormulaNode] = set()  # computed without cancellation
        for node in self.nodes:
            is_positive = node.op in ("exp", "count") or node.value > 0
            passes_on = node.op in ("add", "mul", "div", "sum", "sqrt", "rsqrt", "square", "abs")
            squares = node.op == "sum" and node.args[0].op in ("square", "abs")
            if is_positive or squares or (passes_on and guarded.issuperset(node.args)):
                guarded.add(node)
        divisors = (node.args[-1] for node in self.find("div", "sqrt", "rsqrt", "log"))
        return any(node.args and node not in guarded for node in divisors)

    def find(self, *steps: str) -> Iterator["FormulaNode"]:
        return (node for node in self.nodes if node.op in steps)

    def but(self, **changes: Any) -> "FormulaNode":
        # The search makes nodes by the ten thousand, and dataclasses.replace is most of the cost.
        copy = object.__new__(FormulaNode)
        copy.__dict__.update(zip(_FIELDS, _all_fields(self), strict=True), **changes)
        return copy

    def rewrite(
        self, change: Callable[["FormulaNode", "FormulaNode"], "FormulaNode"]
    ) -> "FormulaNode":
        """Rebuild from the leaves up: `change(old, new)` gets `new` with rebuilt operands."""
        done: dict[FormulaNode, FormulaNode] = {}
        for old in self.nodes:
            args = tuple(done[arg] for arg in old.args)
            same = all(a is b for a, b in zip(args, old.args, strict=True))
            done[old] = change(old, old if same else old.but(args=args))
        return done[self]

    def substitute(self, replacements: dict["FormulaNode", "FormulaNode"]) -> "FormulaNode":
        return self.rewrite(lambda old, new: replacements.get(old, new))

    def texts(self, longest: int) -> dict["FormulaNode", str]:
        """Each node's formula, with "..." for an operand that takes more characters than so."""
        texts: dict[FormulaNode, str] = {}
        for node in self.nodes:
            operands = (texts[arg] if len(texts[arg]) <= longest else "..." for arg in node.args)
            texts[node] = node._text(list(operands))
        return texts

    def _text(self, operands: list[str]) -> str:
        if self.op == "constant":
            return self.name or f"{self.value:.9g}"
        if not self.args:
            return self.name or {"count": "n"}.get(self.op, self.op)
        if self.reduces and self.op != "dot":
            return f"{self.op}({operands[0]})"
        rank = _OPERAND_RANK.get(self.op, _INFIX_RANK.get(self.op, -1))
        for place, arg in enumerate(self.args):
            if _INFIX_RANK.get(arg.op, 9) < rank + (place > 0 and self.op != "dot"):
                operands[place] = f"({operands[place]})"
        return (_TEMPLATES.get(self.op) or ELEMENTWISE[self.op].template).format(*operands)

    def __str__(self) -> str:
        return self.texts(1000)[self]

    __repr__ = __str__


_FIELDS = [field.name for field in fields(FormulaNode)]
_all_fields = operator.attrgetter(*_FIELDS)
_other_fields = operator.attrgetter(*(name for name in _FIELDS if name not in ("value", "args")))


COUNT = FormulaNode("count")
POSITION = FormulaNode("position")


def formula_constant(value: float, name: str = "") -> FormulaNode:
    return FormulaNode("constant", value=float(value), name=name)


def step(kind: str, *args: FormulaNode | float, **annotations: Any) -> FormulaNode:
    operands = tuple(arg if isinstance(arg, FormulaNode) else formula_constant(arg) for arg in args)
    return FormulaNode(kind, operands, **annotations)
