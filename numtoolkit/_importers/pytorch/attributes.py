"""What a module holds, and putting it back. A forward pass may fill a cache, or count its calls."""

import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from numtoolkit._process import exclusive

_MUTABLE = dict, list, set, deque


def reachable(*roots: object, but_not: Any = ()) -> list[Any]:
    """Return the roots and all that they hold, in containers and in the attributes of objects.

    What is of the type `but_not` is left out, with all that it holds.
    """
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        if id(item := pending.pop()) not in found and not isinstance(item, but_not):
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
    """Undo what happens to all that the roots hold, but for a tensor's values."""
    with exclusive():
        ways_back = list(filter(None, map(_way_back, reachable(*roots))))
        try:
            yield
        finally:
            for back in ways_back:
                back()


def _way_back(item: Any) -> Callable[[], object] | None:
    if isinstance(item, _MUTABLE):
        return partial(_refill, item, contents(item))
    if isinstance(item, torch.Tensor) and item.is_leaf:
        return partial(_as_leaf, item, item.requires_grad, item.grad)
    if type(item) is np.ndarray and item.flags.writeable:
        return partial(np.copyto, item, item.copy())
    if isinstance(item, np.random.Generator):
        return partial(setattr, item.bit_generator, "state", item.bit_generator.state)
    if isinstance(item, torch.Generator | np.random.RandomState):
        return partial(item.set_state, item.get_state())
    return partial(item.setstate, item.getstate()) if type(item) is random.Random else None


def _as_leaf(tensor: torch.Tensor, is_wanted: bool, gradient: torch.Tensor | None) -> None:
    if not tensor.is_leaf and tensor._base is None:  # it was changed in place, under autograd
        tensor.detach_()
    if tensor.is_leaf and (tensor.requires_grad != is_wanted or tensor.grad is not gradient):
        tensor.requires_grad, tensor.grad = is_wanted, gradient


def contents(item: Any) -> list[Any]:
    """Return what a container that can change holds directly. A dict's keys come first."""
    if isinstance(item, dict):
        return [*item.keys(), *item.values()]
    return list(item) if isinstance(item, _MUTABLE) else []


def are_same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _refill(item: Any, before: list[Any]) -> None:
    if are_same(contents(item), before):
        return
    item.clear()
    if isinstance(item, dict):
        for key, value in zip(before, before[len(before) // 2 :], strict=False):
            item[key] = value
    else:
        (item.update if isinstance(item, set) else item.extend)(before)
