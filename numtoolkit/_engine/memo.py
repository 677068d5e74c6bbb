"""Remember a closure's result by a key, without keeping the tensors that it closes over."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from numtoolkit._graph.nodes import Node

Result = TypeVar("Result")


class Memo:
    """Called with a key and `make`, it calls `make` unless the key is among the latest so many."""

    def __init__(self, most: int) -> None:
        self.slot_of: Any = functools.lru_cache(most)(lambda key: [])

    def __call__(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if not (slot := self.slot_of(key)):
            slot.append(make())
        return slot[0]

    def of_graph(self, roots: Iterable[Node], key: Hashable, make: Callable[[], Result]) -> Result:
        """Return the same for a key that holds nodes. A function's weights are not kept alive."""
        return make() if any(root.has_constants for root in roots) else self(key, make)
