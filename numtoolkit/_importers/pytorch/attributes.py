"""What a module holds, and putting it back. A forward pass may fill a cache, or count its calls."""

import operator
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from numtoolkit._process import exclusive

_MUTABLE = dict, list, set, deque


def reachable(*roots: object) -> list[Any]:
    """Return the roots and all that they hold, in containers and in the attributes of objects."""
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        if id(item := pending.pop()) not in found:
            found[id(item)] = item
            if isinstance(item, (*_MUTABLE, tuple)):
                pending += item.values() if isinstance(item, dict) else item
            elif _has_state(item):
                pending.append(vars(item))
    return list(found.values())


def _has_state(item: object) -> bool:
    """Python's own objects, such as loggers and queues, are shared with the rest of the program."""
    is_pythons = type(item).__module__.partition(".")[0] in sys.stdlib_module_names
    return isinstance(item, SimpleNamespace) or (
        not (is_pythons or isinstance(item, type | torch.Tensor)) and hasattr(item, "__dict__")
    )


@contextmanager
def restored(*roots: object) -> Iterator[None]:
    """Undo what happens to every attribute and container, but not to a tensor's values."""
    with exclusive():
        copies = [(x, _contents(x)) for x in reachable(*roots) if isinstance(x, _MUTABLE)]
        try:
            yield
        finally:
            for item, before in copies:
                if len(now := _contents(item)) != len(before) or any(
                    map(operator.is_not, now, before)
                ):
                    _refill(item, before)


def _contents(item: Any) -> list[Any]:
    return [*item.keys(), *item.values()] if isinstance(item, dict) else list(item)


def _refill(item: Any, contents: list[Any]) -> None:
    item.clear()
    if isinstance(item, dict):
        for key, value in zip(contents, contents[len(contents) // 2 :], strict=False):
            item[key] = value
    else:
        (item.update if isinstance(item, set) else item.extend)(contents)
