"""Remember a closure's result by a key, without keeping the tensors that it closes over."""

import functools
from collections.abc import Callable, Hashable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any


@dataclass(unsafe_hash=True)
class Keyed:
    """A function that a cache knows by `key`. Close it once the cache has seen it."""

    key: Hashable
    function: Callable[..., Any] | None = field(compare=False)

    def __call__(self, *args: Any) -> Any:
        assert self.function is not None
        return self.function(*args)

    def close(self) -> None:
        self.function = None


def memo(most: int) -> Callable[[Hashable, Callable[[], Any]], Any]:
    """`recall(key, make)`, which calls `make` unless `key` is among the latest so many."""
    cached = functools.lru_cache(most)(Keyed.__call__)

    def recall(key: Hashable, make: Callable[[], Any]) -> Any:
        with closing(Keyed(key, make)) as keyed:
            return cached(keyed)

    return recall
