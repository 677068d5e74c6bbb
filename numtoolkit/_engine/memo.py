"""Remember a closure's result by a key, without keeping the tensors that it closes over."""

import functools
from collections.abc import Callable, Hashable
from typing import Any


class Memo:
    """Called with a key and `make`, it calls `make` unless the key is among the latest so many."""

    def __init__(self, most: int) -> None:
        self.slot_of: Any = functools.lru_cache(most)(lambda key: [])

    def __call__(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if not (slot := self.slot_of(key)):
            slot.append(make())
        return slot[0]
