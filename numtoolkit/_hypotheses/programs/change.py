"""A guess at what a kernel does, as a change to some nodes of a program."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from numtoolkit._graph.nodes import Node, Origin, broadcast, rewrite, written_at

# Gets the node, with its operands already changed. Further arguments have defaults.
Edit: TypeAlias = Callable[..., Node]


@dataclass(frozen=True, eq=False)
class Change:
    detail: str  # what the kernel does, as a clause
    edits: Mapping[Node, Edit]
    rarity: float  # in nats: of two that fit alike, the commoner fault comes first
    origin: Origin | None = None
    fix: str = ""  # if the fault's usual fix is not the best advice
    reads_unknown_memory: bool = False  # its NaNs stand for values that no dump holds
    # For a change that only widens the budget: the least share of it that its errors would use.
    least_use: float | None = None
    # For a change that is no model of the kernel: what was seen instead.
    fingerprint: str = ""
    # What a kernel would do alike in each turn of a loop, such as use tiles of 64.
    habits: tuple[Hashable, ...] = ()

    def applied_to(self, root: Node) -> Node:
        def change(old: Node, new: Node) -> Node:
            if old not in self.edits:
                return new
            with written_at(old.origin):
                return broadcast(self.edits[old](new), old.shape)

        return rewrite([root], change)[0]


@dataclass(frozen=True, eq=False)
class Fit:
    """Changes that differ in one number, which the search fits to the output."""

    make: Callable[[float], Change]
    start: float  # at which nothing changes
    usual: Mapping[float, str]  # mistakes that are often made, with their names
    rarity: float


def at(sites: Iterable[Node], edit: Edit, detail: str, rarity: float, **rest: object) -> Change:
    """The same edit at each of some nodes."""
    edits = dict.fromkeys(sites, edit)
    return Change(detail, edits, rarity, next(iter(edits)).origin, **rest)  # type: ignore[arg-type]


def in_every_turn(changes: Iterable[Change | Fit]) -> Iterator[Change | Fit]:
    """The changes, and then as one those of a line that share a habit."""
    alike: dict[Hashable, list[Change]] = {}
    for change in changes:
        yield change
        if isinstance(change, Change):
            for habit in change.habits:
                alike.setdefault((change.origin, habit), []).append(change)
    for first, *rest in {tuple(group): group for group in alike.values()}.values():
        edits = {node: edit for one in (first, *rest) for node, edit in one.edits.items()}
        if len(edits) > len(first.edits):
            yield replace(first, detail=f"{first.detail}, and likewise in each turn", edits=edits)


def with_operand(node: Node, place: int, operand: Node) -> Node:
    given = broadcast(operand, node.args[place].shape)
    return node.but(args=(*node.args[:place], given, *node.args[place + 1 :]))
