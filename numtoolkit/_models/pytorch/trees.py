"""The tensors in a call's arguments and result, by path, such as "position_embeddings.0".

A *port* is a tensor that one module hands to another. *State* is any other tensor that an argument
holds, as a cache of keys and values does: whoever is handed it may change it.
"""

import copy
import dataclasses
import enum
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from numtoolkit._models.judging import OUTPUT

Change = Callable[[str, torch.Tensor], Any]


@dataclasses.dataclass(frozen=True)
class Arguments:
    positional: dict[str, Any]  # by the parameter's name, so that it matches a keyword
    keywords: dict[str, Any]

    @classmethod
    def of(
        cls, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> "Arguments":
        kind: Any = type(module)
        names = _parameters(kind)
        named = {names[n] if n < len(names) else f"args.{n}": arg for n, arg in enumerate(args)}
        return cls(named, kwargs)

    def mapped(self, port: Change, state: Change | None = None) -> "Arguments":
        """Return a copy throughout; without `state`, what holds state stays the same object."""
        walk = _Walk(port, state, dicts_are_state=True)
        sides = (self.positional, self.keywords)
        return Arguments(*({n: walk(item, n) for n, item in side.items()} for side in sides))

    def ports(self) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}
        self.mapped(found.setdefault)
        return found

    def passed_to(self, function: Callable[..., Any]) -> Any:
        return function(*self.positional.values(), **self.keywords)


def mapped_result(result: Any, port: Change, state: Change | None = None) -> Any:
    return _Walk(port, state, dicts_are_state=False)(result, OUTPUT)


def mapped_attributes(attributes: dict[str, Any], change: Change, prefix: str) -> dict[str, Any]:
    """Return a copy throughout. All that a module's attributes hold is state."""
    walk = _Walk(change, change, dicts_are_state=True)
    return {name: walk(item, f"{prefix}.{name}") for name, item in attributes.items()}


def result_ports(result: Any) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    mapped_result(result, found.setdefault)
    return found


@functools.cache
def _parameters(kind: type[torch.nn.Module]) -> list[str]:
    try:
        parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    except (TypeError, ValueError, AttributeError):  # scripted, with no signature to read
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


@dataclasses.dataclass
class _Walk:
    port: Change
    state: Change | None
    dicts_are_state: bool
    _copies: dict[int, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, item: Any, path: str, is_state: bool = False) -> Any:
        if isinstance(item, torch.Tensor):
            change = self.state if is_state and self.state else self.port
            is_dense = item.layout == torch.strided and not item.is_nested
            return change(path, item) if is_dense else item
        if isinstance(item, tuple | list):
            parts = [self(part, f"{path}.{n}", is_state) for n, part in enumerate(item)]
            if self.state is None and all(a is b for a, b in zip(parts, item, strict=True)):
                return item
            return getattr(item, "_make", type(item))(parts)
        is_opaque = callable(item) or isinstance(item, enum.Enum | types.ModuleType)
        if is_opaque or not (isinstance(item, dict) or hasattr(item, "__dict__")):
            return item
        is_record = dataclasses.is_dataclass(item)
        is_state |= not is_record and (self.dicts_are_state or not isinstance(item, dict))
        if is_state and self.state is None:
            return item
        if id(item) not in self._copies:
            self._copy(item, path, is_state)
        return self._copies[id(item)]

    def _copy(self, item: Any, path: str, is_state: bool) -> None:
        made = self._copies[id(item)] = copy.copy(item)
        old, new = (item, made) if isinstance(item, dict) else (vars(item), vars(made))
        changes = {key: self(part, f"{path}.{key}", is_state) for key, part in old.items()}
        changes = {key: part for key, part in changes.items() if part is not old[key]}
        for key, part in changes.items():
            new[key] = part
        if not changes and self.state is None:
            self._copies[id(item)] = item
