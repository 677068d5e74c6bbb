"""A formula before it has shapes, made by calling a function on terms that record what is done.

Each node's `op` is named as in a case file.
"""

import functools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn, TypeAlias, Union

from numtoolkit._errors import InputError
from numtoolkit._floats.formats import format_of
from numtoolkit._graph.nodes import LENGTH, REDUCTIONS, Arithmetic, Node, Origin, operators, walk
from numtoolkit._graph.numerics import Numerics
from numtoolkit._graph.primitives import ELEMENTWISE, IDENTITY

ROW, ONE = (2,), (1,)  # the only shapes: of what changes along a row, and of what does not
_KINDS: dict[str, Any] = {**dict.fromkeys(IDENTITY, "reduce"), "dot": "contract", "cast": "cast"}
_KINDS["transpose"] = "permute"
# A formula with any other step, or with a longer chain of them, is judged as a function is.
_ROW_STEPS = {
    *("input", "constant", "count", "position", *IDENTITY),
    *("add", "sub", "mul", "div", "square", "neg", "abs", "less", "equal", "where", "finite"),
    *("exp", "log", "sqrt", "rsqrt", "tanh", "maximum", "minimum"),
}
_LONGEST_CHAIN = 200
TermOrNumber: TypeAlias = Union["Term", float]

_FUNCTIONS = (
    *("exp", "log", "sqrt", "rsqrt", "tanh", "maximum", "minimum", "where"),
    *("relu", "sigmoid", "silu", "gelu", "gelu_tanh", "erf", "erfc", "erfinv"),
    *("exp2", "expm1", "log2", "log1p", "sin", "cos", "tan", "sinh", "cosh"),
    *("arcsin", "arccos", "arctan", "arctan2", "arcsinh", "arccosh", "arctanh"),
    *("floor", "ceil", "trunc", "rint", "sign"),
)
_WATCHER: ContextVar[Callable[[Node], object] | None] = ContextVar("watcher", default=None)

# How tightly each operator binds, and how tightly its operands must.
_INFIX_RANK = {"equal": 0, "less": 0, "add": 1, "sub": 1, "neg": 3}
_INFIX_RANK |= dict.fromkeys(("mul", "div", "mod", "floor_div"), 2)
_OPERAND_RANK = _INFIX_RANK | {"dot": 2, "square": 4, "transpose": 4}
_TEXTS = {name: one.template for name, one in ELEMENTWISE.items()}
_TEXTS |= {"dot": "sum({}*{})", "transpose": "{}.T"}

COUNT = Node("number", (), ONE, "count", name=LENGTH, origin=None)
POSITION = Node("positions", (), ROW, "position", name="position", origin=None)


def tensor(name: str, per_row: bool) -> Node:
    return Node("input", (), ONE if per_row else ROW, "input", name=name)


def scalar(value: float, name: str = "") -> Node:
    return Node("number", (), ONE, "constant", name=name, value=float(value))


def step(op: str, *args: Node, **fields: Any) -> Node:
    shape = ONE if op in IDENTITY else max(arg.shape for arg in args)
    return Node(_KINDS.get(op, "map"), args, shape, op, **fields)


def keeps_rows(root: Node) -> bool:
    """Return whether it has more than one value a row. A product's result has rows of its own."""
    if root.shape == ROW:
        return True
    outside = walk([root], stop=lambda node: node.kind == "reduce")
    return any(node.op in ("dot", "transpose") for node in outside)


@dataclass(frozen=True)
class Template:
    root: Node
    lines: Mapping[int, Origin | None] = field(default_factory=dict)  # by each step's `key`

    @cached_property
    def nodes(self) -> list[Node]:
        """One for each `key`, after its operands."""
        return list({node.key: node for node in walk([self.root])}.values())

    def find(self, *ops: str) -> list[Node]:
        return [node for node in self.nodes if node.op in ops]

    @cached_property
    def uses_axis(self) -> bool:
        by_length = not self.find("dot") and self.find("count", "position")
        return bool(by_length) or any(node.kind == "reduce" for node in self.nodes)

    @cached_property
    def sides(self) -> tuple[set[str], ...]:
        """The inputs to the left of its products, and those to the right."""
        operands = (walk(product.args[side] for product in self.find("dot")) for side in (0, 1))
        return tuple({node.name for node in nodes if node.kind == "input"} for nodes in operands)

    @cached_property
    def has_one_shape(self) -> bool:
        """Whether any products share one (..., M, N, K), with each input left, right or outside."""
        if not (products := self.find("dot", "transpose")):
            return True
        inside = walk(arg for product in products for arg in product.args)
        if self.find("transpose") or self.uses_axis or any(n.kind in REDUCTIONS for n in inside):
            return False
        left, right = self.sides
        outside = walk([self.root], stop=lambda node: node.op == "dot")
        varying = {node.name for node in outside if node.shape == ROW and not node.args}
        return not (left & right or varying & (left | right | {POSITION.name}))

    @cached_property
    def is_program(self) -> bool:
        """Whether it is more than steps and reductions along the rows of one shape."""
        is_plain = all(node.op in _ROW_STEPS for node in self.nodes)
        return not (is_plain and self.root.height <= _LONGEST_CHAIN and self.has_one_shape)

    def texts(self, longest: int) -> dict[int, str]:
        """Return each node's formula by its key, with "..." for an operand that is too long."""
        texts: dict[int, str] = {}
        for node in self.nodes:
            operands = [texts[a.key] if len(texts[a.key]) <= longest else "..." for a in node.args]
            for place, arg in enumerate(node.args):
                rank = _OPERAND_RANK.get(node.op, -1) + (place > 0 and node.op != "dot")
                if _INFIX_RANK.get(arg.op, 9) < rank:
                    operands[place] = f"({operands[place]})"
            text = _TEXTS.get(node.op, f"{node.op}({{}})").format(*operands) if operands else ""
            texts[node.key] = text or node.name or f"{node.value:.9g}"
        return texts

    def __str__(self) -> str:
        return self.texts(1000)[self.root.key]


@contextmanager
def watching(watcher: Callable[[Node], object]) -> Iterator[None]:
    """Call `watcher` with each step, while the line that makes it is running."""
    token = _WATCHER.set(watcher)
    try:
        yield
    finally:
        _WATCHER.reset(token)


def refuse(what: str, advice: str = "") -> NoReturn:
    steps = ", ".join(name for name in (*vars(Steps), *_FUNCTIONS) if not name.startswith("_"))
    raise InputError(
        f"A formula cannot use {what}. {advice + ' ' if advice else ''}It may use Python's "
        f"operators but for ~, abs() and .T, and these steps of its first argument: {steps}."
    )


def node_of(operand: object) -> Node:
    if isinstance(operand, Term):
        return operand._node
    if isinstance(operand, numbers.Real):
        return scalar(float(operand))
    if isinstance(operand, Steps):
        refuse("its first argument as a tensor", "Put `m` before the inputs: def name(m, x).")
    refuse(f"a value of type {type(operand).__name__}", "Pass tensors as the op's inputs.")


def _term(kind: str, *operands: object, **fields: Any) -> "Term":
    node = step(kind, *map(node_of, operands), **fields)
    if (watcher := _WATCHER.get()) is not None:
        for made in (node, *node.args):  # a number is first seen as an operand
            watcher(made)
    return Term(node)


def _function(name: str, *operands: object) -> "Term":
    if len(operands) != ELEMENTWISE[name].arity:
        refuse(f"m.{name} with {len(operands)} operands")
    return _term(name, *operands)


def _reduction(kind: str, *operands: object, **fields: Any) -> "Term":
    for node in map(node_of, operands):
        if not keeps_rows(node):
            refuse(f"{kind} on {Term(node)}, which has one value a row and nothing left to reduce")
    return _term(kind, *operands, **fields)


def _unsupported(what: str, advice: str = "") -> Any:
    return lambda *_, **__: refuse(what, advice)


class Term(Arithmetic):
    """A value inside a formula."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def __repr__(self) -> str:
        return str(Template(self._node))

    def _apply(self, op: str, *operands: object) -> "Term":
        return _term(op, *operands)

    __floordiv__, __rfloordiv__ = operators("floor_div")
    __mod__, __rmod__ = operators("mod")
    __lshift__, __rlshift__ = operators("shift_left")
    __rshift__, __rrshift__ = operators("shift_right")
    __rpow__ = operators("pow")[1]
    __and__ = __rand__ = operators("and")[0]
    __or__ = __ror__ = operators("or")[0]
    __xor__ = __rxor__ = operators("xor")[0]

    @property
    def T(self) -> "Term":
        """With the last two axes swapped."""
        return _term("transpose", self)

    def __eq__(self, other: object) -> "Term":  # type: ignore[override]
        # NaN equals NaN in a formula, but `x == x` keeps its usual meaning: x is not NaN.
        if node_of(other).key == self._node.key:
            return _term("where", _term("equal", self, math.nan), 0, 1)
        return _term("equal", self, other)

    def __ne__(self, other: object) -> "Term":  # type: ignore[override]
        return _term("where", self == other, 0, 1)

    def __mul__(self, other: TermOrNumber) -> "Term":
        same = node_of(other).key == self._node.key
        return _term("square", self) if same else _term("mul", self, other)

    def __le__(self, other: TermOrNumber) -> "Term":
        return _term("maximum", self < other, self == other)

    def __ge__(self, other: TermOrNumber) -> "Term":
        return _term("maximum", self > other, self == other)

    def __abs__(self) -> "Term":
        return _term("abs", self)

    def __matmul__(self, other: "Term") -> "Term":
        return _reduction("dot", self, other)

    def __pow__(self, exponent: TermOrNumber) -> "Term":
        node = node_of(exponent)
        power = node.value if node.op == "constant" else None
        if power in (0.5, -0.5):
            return _term("sqrt" if power == 0.5 else "rsqrt", self)
        if power is None or not (power.is_integer() and 1 <= abs(power) <= 8):
            return _term("pow", self, exponent)
        if power < 0:
            return 1 / self**-power
        return self if power == 1 else self ** (power - 1) * self

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: object, **_: object) -> "Term":
        # A NumPy scalar on the left of an operator arrives here.
        kind = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}
        if method == "__call__" and ufunc.__name__ in kind:
            return _term(kind[ufunc.__name__], *operands)
        refuse(f"numpy.{ufunc.__name__}")

    def __array_function__(self, function: Any, *_: object) -> NoReturn:
        refuse(f"numpy.{function.__name__}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse(f"the attribute .{name}")

    __bool__ = _unsupported("if, and, or, not, max() or min() on a tensor", "Try m.where.")
    __float__ = __index__ = _unsupported("a tensor as a Python number, as the math module does")
    __getitem__ = __iter__ = __len__ = _unsupported("indexing", "Try m.position() with m.where.")
    __invert__ = _unsupported("~", "Try x == 0.")


class Steps:
    """A formula's first argument. Reductions run along the case's `axis`."""

    def __getattr__(self, name: str) -> Callable[..., Term]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _FUNCTIONS:
            refuse(f"m.{name}")
        return functools.partial(_function, name)

    def sum(self, x: Term) -> Term:
        return _reduction("sum", x)

    def mean(self, x: Term) -> Term:
        return self.sum(x) / self.count()

    def prod(self, x: Term) -> Term:
        return _reduction("prod", x)

    def max(self, x: Term, *, skip_nan: bool = False) -> Term:
        return _reduction("max", x, numerics=Numerics(skips_nan=bool(skip_nan)))

    def min(self, x: Term, *, skip_nan: bool = False) -> Term:
        return _reduction("min", x, numerics=Numerics(skips_nan=bool(skip_nan)))

    def count(self) -> Term:
        """The length of a row."""
        return Term(COUNT)

    def position(self) -> Term:
        """Each element's index in its row, row-major over the reduced axes."""
        return Term(POSITION)

    def finite_or_zero(self, x: TermOrNumber) -> Term:
        """0 in place of NaN and infinities: the guard for subtracting a row's maximum."""
        return _term("finite", x)

    def cast(self, x: TermOrNumber, dtype: object) -> Term:
        """A rounding that the kernel may make; to integers, or 8 bits or less, one that it must."""
        return _term("cast", x, format=format_of(dtype))
