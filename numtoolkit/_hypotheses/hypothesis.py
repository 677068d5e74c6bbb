"""A guess at what a kernel does, as edits of some nodes, and the faults that make such guesses."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import reduce
from operator import mul
from typing import Any, Literal, TypeAlias

from numtoolkit._engine.problem import ACTUAL, Problem
from numtoolkit._floats.arrays import Uncertainty
from numtoolkit._floats.formats import Format
from numtoolkit._floats.rounding import RoundingMode, Store
from numtoolkit._graph.nodes import Node, Operand, Origin, broadcast, rewrite, written_at
from numtoolkit._graph.primitives import ELEMENTWISE
from numtoolkit._graph.structure import number_in, subtracted_max, unviewed
from numtoolkit._wording import listing

# Gets the node, with its operands already edited. What it returns is broadcast to that shape.
Edit: TypeAlias = Callable[..., Node]
Verdict: TypeAlias = Literal["imprecise", "convention", "wrong"]
_LONGEST = 56  # characters
_NOUNS = {"sum": "sum", "dot": "sum", "prod": "product", "max": "maximum", "min": "minimum"}
_BINDING = {"add": 1, "sub": 1, "mul": 2, "div": 2, "mod": 2, "neg": 3, "square": 4}


class Site(tuple[Node, ...]):
    """Nodes that a kernel would get wrong together. In a sentence, the first stands for all."""

    def __str__(self) -> str:
        return as_written(self[0])


@dataclass(frozen=True, eq=False)
class Hypothesis:
    detail: str  # what the kernel does, as a clause
    edits: Mapping[Node, Edit | Node]  # a node takes the place of the old one
    prior: float  # in bits: 2 for an everyday mistake, and about 10 for a far-fetched one
    origin: Origin | None = None  # the step of the reference to blame
    _: KW_ONLY
    fitted: float = 0.0  # further bits that were read off this output, and must be paid for
    fix: str = ""  # if the fault's usual fix is not the best advice
    store: Store | None = None  # if the kernel stores its result in another way
    actual: Node | None = None  # the output, read in another order or as another type
    reads_unknown_memory: bool = False  # its NaNs stand for values that no dump holds
    # If its bits cannot be replayed: the sentence that says what was seen instead. Its numerics
    # then only widen the budget, which must hold the whole output.
    fingerprint: str = ""
    noise: Uncertainty | None = None  # a further allowance for each output of a fingerprint
    least_use: float | None = None  # the least share of that budget that its errors would use
    habits: tuple[Hashable, ...] = ()  # what a kernel would do alike in each iteration of a loop

    @property
    def bits(self) -> float:
        """How unlikely it is before the data are seen."""
        return self.prior + min(self.fitted, 30) + (2 if self.fingerprint else 0)

    def but(self, **changes: Any) -> "Hypothesis":
        return replace(self, **changes)

    def also(self, edits: Mapping[Node, Edit | Node], **changes: Any) -> "Hypothesis":
        return replace(self, edits={**self.edits, **edits}, **changes)

    def edited(self, root: Node) -> Node:
        def change(old: Node, new: Node) -> Node:
            if (edit := self.edits.get(old)) is None:
                return new
            with written_at(old.origin):
                return broadcast(edit(new) if callable(edit) else edit, old.shape)

        if self.edits.keys() == {root}:
            return change(root, root)
        return rewrite([root], change)[0] if self.edits else root

    def applied_to(self, problem: Problem) -> Problem:
        return problem.but(
            root=self.edited(problem.root),
            store=self.store or problem.store,
            actual=self.actual or problem.actual,
            printed={**problem.printed, ACTUAL: self.noise} if self.noise else problem.printed,
        )


@dataclass(frozen=True, eq=False)
class Family:
    """Hypotheses that take work to make, which is done only if the search gets as far as `bits`."""

    bits: float  # no more than those of any member
    proposals: "Proposals"  # a generator, which has done nothing yet
    is_long_shot: bool = False  # worth its time only if nothing else has explained the output


Proposal: TypeAlias = Hypothesis | Family
Proposals: TypeAlias = Iterator[Proposal]


@dataclass(frozen=True)
class Fault:
    """A cause, and the ways in which it could have made an output.

    Those are only suggestions: the search tests each, so a bad one cannot become a finding.
    """

    cause: str
    verdict: Verdict
    fix: str  # a template, in which {working} is the working precision
    propose: Callable[..., Iterable[Proposal]] = lambda _: ()  # given a `Sample`
    _: KW_ONLY
    fix_in_a_function: str = ""  # where the usual one speaks of a built-in op's parameters
    # Everyday instances, which a test's tolerance ought to catch.
    typical: Callable[[Problem], Iterable[Hypothesis]] = lambda _: ()
    leaves_blanks: bool = False  # whether zeros or NaN are a usual symptom
    is_in_the_formula: bool = False  # whether the reference itself has it, on some inputs
    can_hide: bool = False  # whether it is worth looking for inside the budget
    is_about_places: bool = False  # if so, it cannot be looked for in a part of the output

    def advice(self, working: Format, is_function: bool) -> str:
        text = self.fix_in_a_function if is_function and self.fix_in_a_function else self.fix
        return text.format(working=working.name)


def fault(verdict: Verdict, fix: str, **traits: Any) -> Callable[[Callable[..., Any]], Fault]:
    """Return the decorator that makes a fault of its proposals. Their function names the cause."""
    return lambda propose: Fault(propose.__name__, verdict, fix, propose, **traits)


def at(
    nodes: Iterable[Node], edit: Edit | Node, detail: str, prior: float, **rest: Any
) -> Hypothesis:
    """Return the same edit at each of some nodes. The first one's step is blamed."""
    edits = dict.fromkeys(nodes, edit)
    return Hypothesis(detail, edits, prior, rest.pop("origin", next(iter(edits)).origin), **rest)


def in_every_iteration(proposals: Iterable[Proposal]) -> Proposals:
    """Yield each proposal, then those that repeat a line's habit in every iteration of its loop."""
    alike: dict[Hashable, list[Hypothesis]] = {}
    for one in proposals:
        yield one
        if isinstance(one, Hypothesis):
            for habit in one.habits:
                alike.setdefault((one.origin, habit), []).append(one)
    for first, *rest in {tuple(group): group for group in alike.values()}.values():
        edits = {node: edit for one in (first, *rest) for node, edit in one.edits.items()}
        if len(edits) > len(first.edits):
            yield first.also(edits, detail=f"{first.detail}, and likewise in each iteration")


def with_operand(node: Node, place: int, operand: Operand) -> Node:
    given = broadcast(operand, node.args[place].shape)
    return node.but(args=(*node.args[:place], given, *node.args[place + 1 :]))


def on_operand(place: int, edit: Edit | Operand) -> Edit:
    """Return the edit that makes `edit` to one operand of a node, or puts a value in its place."""
    return lambda n: with_operand(n, place, edit(n.args[place]) if callable(edit) else edit)


def rounded_to(fmt: Format, mode: RoundingMode = "nearest_even") -> Edit:
    """Return the edit that rounds a node's result once more."""
    return lambda x: Node("map", (x,), x.shape, "copy").using(format=fmt, rounding_mode=mode)


def as_written(node: Node) -> str:
    """In backticks: down to the inputs if that is short, or else in the function's own words."""
    own = unviewed(node).origin
    ways = ((6, None), *((depth, own) for depth in (6, 5, 4, 3, 2)))
    texts = (_formula(node, depth, line)[0] for depth, line in ways)
    return f"`{next((t for t in texts if len(t) <= _LONGEST), _formula(node, 1, own)[0])}`"


def _formula(node: Node, depth: int, line: Origin | None) -> tuple[str, int]:
    """The text, and how tightly it binds. Given a `line`, what others made is quoted from them."""
    node = unviewed(node)
    if node.kind == "number":
        return node.name or f"{node.value:.6g}", 5
    if node.kind in ("input", "constant", "opaque", "positions"):
        return node.name or ("position" if node.kind == "positions" else "constant"), 5
    origin = node.origin
    is_quoted = line and origin and origin != line and origin.line and not origin.is_gradient
    if is_quoted and origin and len(origin.text) <= _LONGEST // 2:
        return origin.text, 0 if " " in origin.text.partition("(")[0] else 5
    if not depth:
        return "…", 5
    args = [arg for arg in node.args if node.kind != "concatenate" or number_in(arg) is None]
    if subtracted_max(node) is not None:
        return f"{_formula(args[0], depth - 1, line)[0]} - max", 1
    parts = [_formula(arg, depth - 1, line) for arg in args[:3]]
    binding = 2 if node.kind == "contract" else _BINDING.get(node.op, 0)
    texts = [
        f"({text})" if own < binding + (place > 0 and node.op != "add") else text
        for place, (text, own) in enumerate(parts)
    ]
    if node.kind == "contract":
        return " @ ".join(texts), 2
    if node.kind == "map":
        template = ELEMENTWISE[node.op].template
        return template.format(*texts), binding or (5 if template.endswith(")") else 0)
    if node.kind == "concatenate":
        return parts[0] if len(parts) == 1 else (f"cat({', '.join(texts)})", 5)
    names = {"scan": f"cum{node.op}", "convert": str(node.format), "argsort": "argsort"}
    name = names.get(node.kind, f"scatter_{node.op}" if node.kind == "scatter" else node.op)
    return f"{name}({texts[0]})", 5


def reduction_words(reductions: Sequence[Node]) -> str:
    """Return a phrase such as "the sum of `dy`"."""
    return listing([f"the {_NOUNS[n.op]} of {as_written(reduce(mul, n.args))}" for n in reductions])


def names_of(tensors: Sequence[Node]) -> str:
    """With the verb that follows."""
    return f"{listing([as_written(one) for one in tensors])} {'are' if tensors[1:] else 'is'}"
