"""One output of a kernel, beside the graph that it should equal: all that a pass needs to know."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from numtoolkit._engine.tensors import is_resident, native
from numtoolkit._engine.views import tensor_of
from numtoolkit._errors import InputError
from numtoolkit._floats.arrays import EXTENDED, Array, Shape, Uncertainty
from numtoolkit._floats.formats import FLOAT64, TF32, Format
from numtoolkit._floats.rounding import Store
from numtoolkit._graph import build
from numtoolkit._graph.nodes import REDUCTIONS, Node, substitute, walk
from numtoolkit._graph.patterns import bare
from numtoolkit._graph.rows import Rows, finds_a_position, gives_positions
from numtoolkit._graph.structure import integer_nodes, is_held_by, scaled_products
from numtoolkit._interpreters.bound import Bound, Outlook
from numtoolkit._interpreters.emulation import Emulation
from numtoolkit._interpreters.lazy_bound import LowerBound
from numtoolkit._interpreters.values import FLOAT64_CARRIER, Interpreter
from numtoolkit._interpreters.variance import Level, LowerVariance, Variance

ACTUAL = "@actual"  # the input that holds the kernel's output; no op's input can be so named
_KEEP_POSITIVE = ("add", "mul", "div", "sum", "sqrt", "rsqrt", "square", "abs")


@dataclass(frozen=True, eq=False)
class Problem:
    """Make one with `binding.bind`, which also chooses `rows` and `is_bounded` from the graph."""

    root: Node
    inputs: Mapping[str, Array]
    actual: Node | None  # a stored node of the root's shape
    store: Store
    working: Format
    storage: Format | None = None  # the case's 16-bit type, if it has one
    rows: Rows | None = None  # if the root is in normal form
    is_bounded: bool = False  # whether its budget is a `Bound`, and not six deviations
    level: Level = Level.WORKING
    outlook: Outlook = "likely"
    float8_loss: float = 1.0
    printed: Mapping[str, Uncertainty] = field(default_factory=dict)  # tensors that lost digits
    is_comparison: bool = False  # the root is a given reference, so every element has an answer

    def but(self, **changes: Any) -> "Problem":
        return replace(self, **changes)

    @property
    def shape(self) -> Shape:
        return self.root.shape

    @property
    def output(self) -> Node:
        """The kernel's, in a problem that has one."""
        assert self.actual is not None
        return self.actual

    @property
    def frame(self) -> Rows:
        """The rows of a problem that is in normal form."""
        assert self.rows is not None
        return self.rows

    @cached_property
    def nodes(self) -> list[Node]:
        """Those of the root, each after its operands."""
        return walk([self.root])

    @cached_property
    def reductions(self) -> list[Node]:
        """Those over the data along `rows`, as against those that look for a position."""
        found = (n for n in self.nodes if n.kind in REDUCTIONS and Rows.of(n) == self.rows)
        return [node for node in found if not finds_a_position(node)]

    @cached_property
    def leaves(self) -> list[Node]:
        """The tensors that a pass reads, the kernel's output among them."""
        nodes = self.nodes if self.actual is None else [*self.nodes, *walk([self.actual])]
        return [node for node in dict.fromkeys(nodes) if node.kind in ("input", "constant")]

    @cached_property
    def tensors(self) -> list[Array]:
        return [tensor_of(leaf, self.inputs) for leaf in self.leaves]

    def reshaped(self, shape: Shape) -> "Problem":
        """Return the same elements in another shape, such as the one that the user has."""
        if shape == self.shape:
            return self
        actual = self.actual and build.reshape(self.actual, shape)
        return self.but(root=build.reshape(self.root, shape), actual=actual, rows=None)

    @cached_property
    def last(self) -> Node:
        """The node whose result is stored."""
        node = self.root
        while node.kind in ("permute", "reshape"):
            node = node.args[0]
        return node

    @cached_property
    def computes(self) -> bool:
        """Whether any node can round."""
        return any(node.rounds for node in self.nodes)

    @cached_property
    def stands_alone(self) -> bool:
        """Whether it is at most one elementwise op on its inputs, as the op `sqrt` is."""
        last = self.last
        return last.is_stored or (last.kind == "map" and all(arg.is_stored for arg in last.args))

    @cached_property
    def gives_positions(self) -> bool:
        return gives_positions(self.root)

    @cached_property
    def rounds_plainly(self) -> bool:
        """Whether the output is the usual kind: an IEEE float below 64 bits, rounded to nearest."""
        store = self.store
        plain = store.rounding_mode == "nearest_even" and store.overflow == "default"
        narrow = store.format.has_infinity and store.format not in (FLOAT64, TF32)
        return plain and narrow and self.carrier == np.float64 and ACTUAL not in self.printed

    @cached_property
    def may_divide_by_zero(self) -> bool:
        """Whether rounding could leave zero in a divisor, or less under a root or a logarithm."""
        guarded: set[Node] = set()  # computed without cancellation
        for node in self.nodes if self.is_bounded else ():
            is_positive = node.op == "exp" or (node.kind == "number" and node.value > 0)
            passes_on = node.op in _KEEP_POSITIVE or node.kind == "permute"
            squares = node.op == "sum" and bare(node.args[0]).op in ("square", "abs")
            if is_positive or squares or (passes_on and guarded.issuperset(node.args)):
                guarded.add(node)
        divisors = (n.args[-1] for n in self.nodes if n.is_map("div", "sqrt", "rsqrt", "log"))
        return self.is_bounded and any(not (x.is_stored or x in guarded) for x in divisors)

    @cached_property
    def _has_long_integers(self) -> bool:
        # A label is held in its own type, and only meets positions, which float64 holds.
        data = [n.format for n in self.nodes if n.format and not (n.args or n.numerics.format)]
        formats = data if self.gives_positions else [*data, self.store.format]
        return any(fmt.precision > FLOAT64.precision for fmt in formats)

    @cached_property
    def carrier(self) -> np.dtype[Any]:
        """The dtype of the reference: for a bound, wider than float64 if that is no better."""
        is_double = self.working is FLOAT64 and self.computes
        is_wide = self.is_bounded and (is_double or self._has_long_integers)
        return EXTENDED if is_wide else FLOAT64_CARRIER

    def refuse_unrepresentable(self) -> None:
        """Without a type wider than float64, integers past 2**53 cannot be judged exactly."""
        if EXTENDED.itemsize > 8 or not self._has_long_integers:
            return
        for leaf, tensor in zip(self.leaves, self.tensors, strict=True):
            if tensor.dtype.kind in "iu":
                values = native(tensor)
                largest = max(int(values.max(initial=0)), -int(values.min(initial=0)))
                if largest > 2**53:
                    raise InputError(
                        f"`{leaf.name.lstrip('@')}` reaches {largest} in size, and NumPy on this "
                        "platform has no type that holds that exactly beside fractions. Run this "
                        "case on Linux."
                    )

    @cached_property
    def levels(self) -> list[Level]:
        """Those at which a correct kernel may work and which differ here, the tightest first."""
        storage = self.storage
        products = [node for node in self.nodes if node.kind == "contract" and storage]
        operands = (arg for product in products for arg in product.args)
        differs = {
            Level.WORKING: True,
            Level.OPERANDS: storage and any(not is_held_by(x, storage) for x in operands),
            Level.SCALED_OPERANDS: products and scaled_products(self.nodes),
            Level.DECLARED: any(is_narrow(node, self.working) for node in self.nodes),
        }
        return [level for level, is_new in differs.items() if is_new]

    def budget(
        self, xp: Any = np, *, lower: bool = False, others: Iterable[Node] = ()
    ) -> Interpreter[Any]:
        """Return the interpreter that says how far off a correct kernel may be.

        With `lower` it gives a cheap lower bound on that. It can evaluate the roots `others` too.
        """
        if self.is_bounded:
            is_alone = self.stands_alone
            settings = self.last, is_alone, self.computes and not is_alone, self.outlook
            kind = LowerBound if lower else Bound
            return kind(self.working, *settings, self.printed, xp, self.carrier)
        nodes = walk([self.root, *others]) if others else self.nodes
        marks = integer_nodes(nodes), scaled_products(nodes), self.float8_loss
        variance = LowerVariance if lower else Variance
        rest = self.printed, xp, self.store.format.is_integer
        return variance(self.working, self.storage, self.level, *marks, *rest)

    def emulation(self, xp: Any = np) -> Emulation:
        """Return the interpreter that gives the bits of the kernel that the numerics describe.

        Only in rows can its roundings to the working precision be guessed; elsewhere none is made.
        """
        rounds = self.computes and not self.working.is_integer
        working = self.working if self.is_bounded or self.rows else FLOAT64
        return Emulation(working, self.computes, xp, FLOAT64_CARRIER if rounds else self.carrier)

    @cached_property
    def is_resident(self) -> bool:
        """Whether the largest tensor is on a GPU."""
        sizes = [leaf.size for leaf in self.leaves]
        return bool(sizes) and is_resident(self.tensors[sizes.index(max(sizes))])

    @cached_property
    def on_host(self) -> "Problem":
        """The same, with its tensors downloaded."""
        if not any(map(is_resident, self.tensors)):
            return self
        used = {leaf.name for leaf in self.leaves if leaf.kind == "input"}
        inputs = {name: native(t) if name in used else t for name, t in self.inputs.items()}
        weights = {n: n.but(value=native(n.value)) for n in self.leaves if is_resident(n.value)}
        (root,) = substitute([self.root], weights) if weights else [self.root]
        return self.but(root=root, inputs=inputs)


def is_narrow(node: Node, working: Format) -> bool:
    """Whether the function holds a node in a type that loses something of the working precision."""
    if node.kind != "cast" or node.format is None:
        return node.kind == "map" and node.format is not None
    return not (node.format.holds(working) or is_held_by(node, node.format))
