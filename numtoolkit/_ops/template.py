"""A formula before it has shapes. Each node's `op` names its step, as a case file does."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from numtoolkit._graph.nodes import LENGTH, REDUCTIONS, Node, walk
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
_INFIX_RANK = {"equal": 0, "less": 0, "add": 1, "sub": 1, "neg": 3}
_INFIX_RANK |= dict.fromkeys(("mul", "div", "mod", "floor_div"), 2)
_OPERAND_RANK = _INFIX_RANK | {"dot": 2, "square": 4, "transpose": 4}
_TEXTS = {"dot": "sum({}*{})", "transpose": "{}.T"} | {
    n: s.template for n, s in ELEMENTWISE.items()
}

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
    """Two are equal if they take the same steps."""

    root: Node = field(compare=False)
    key: int

    @classmethod
    def of(cls, root: Node) -> "Template":
        return cls(root, root.key)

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
        if self.find("transpose") or not (products := self.find("dot")):
            return not self.find("transpose")
        inside = walk(arg for product in products for arg in product.args)
        if self.uses_axis or any(node.kind in REDUCTIONS for node in inside):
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
            text = _TEXTS.get(node.op, f"{node.op}({{}})")
            texts[node.key] = (
                text.format(*operands) if operands else node.name or f"{node.value:.9g}"
            )
        return texts

    def __str__(self) -> str:
        return self.texts(1000)[self.key]
