"""A pickle reader that builds only plain data, and calls only what its caller lists.

`pickle.Unpickler` with a restricted `find_class` is not enough: it still sets attributes on
whatever it is given, allocates any size that a file names, and overflows the C stack on a deeply
nested key.
"""

import pickletools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numtoolkit._errors import InputError
from numtoolkit._files.buffers import damaged
from numtoolkit._process import silenced

MAX_PICKLE_BYTES = 32 << 20

_LITERAL_KINDS = ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTES", "BYTEARRAY")
_CONSTANTS: dict[str, Callable[[], object]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_DICT": dict,
    "EMPTY_LIST": list,
    "EMPTY_SET": list,
    "EMPTY_TUPLE": tuple,
}


@dataclass(frozen=True)
class Foreign:
    """A global that is not allowed, or what calling it would build. It does and keeps nothing."""

    name: str
    is_built: bool = False

    def __call__(self, *_: object) -> "Foreign":
        return Foreign(self.name, is_built=True)

    def extend(self, _items: object) -> None:
        """It may be a kind of list or dict."""

    update = extend


def unpickle(
    data: memoryview, allowed: Mapping[str, object], persistent: Callable[[Any], object]
) -> object:
    """The object in `data`, with each global replaced by its entry in `allowed` or a `Foreign`.

    Dictionary keys become text. `persistent` resolves references to data outside the pickle.
    """
    if len(data) > MAX_PICKLE_BYTES:
        raise InputError(
            f"Apart from tensors it holds {len(data)} bytes of Python objects; the limit is "
            f"{MAX_PICKLE_BYTES >> 20} MiB. Save only the tensors."
        )
    machine = _Machine(allowed, persistent)
    try:
        with silenced():  # of bad escapes in a corrupt string
            for opcode, argument, _ in pickletools.genops(bytes(data)):
                machine.step(opcode.name, argument)
        return machine.stack.pop()
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise damaged("The pickle inside cannot be read") from error


class _Machine:
    def __init__(self, allowed: Mapping[str, object], persistent: Callable[[Any], object]) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._allowed = allowed
        self._persistent = persistent

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "TUPLE" | "FROZENSET":
                stack.append(self._take())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(self._take(int(opcode[-1])))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._take(1 if opcode == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if opcode == "SETITEM" else None)
                stack[-1].update(zip(map(_key, items[::2]), items[1::2], strict=True))
            case "GLOBAL":
                stack.append(self._global(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(self._global(".".join(self._take(2))))
            case "BINPERSID":
                stack.append(self._persistent(stack.pop()))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                # Nothing is callable here but a `Foreign` and the entries of `allowed`.
                function, arguments, *_ = self._take(3 if opcode == "NEWOBJ_EX" else 2)
                stack.append(function(*arguments))
            case "BUILD":
                stack.pop()  # attributes, such as a state dict's version numbers
            case _ if opcode in _CONSTANTS:
                stack.append(_CONSTANTS[opcode]())
            case _ if any(kind in opcode for kind in _LITERAL_KINDS):
                stack.append(argument)
            case _:
                raise InputError(
                    f"The pickle uses {opcode}, which tensors do not need. Save them with "
                    "torch.save and its default protocol."
                )

    def _take(self, count: int | None = None) -> tuple[Any, ...]:
        """Pop `count` items, or else all since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError(start)
        items = tuple(self.stack[start:])
        del self.stack[start:]
        return items

    def _global(self, name: str) -> object:
        return self._allowed.get(name, Foreign(name))


def _key(key: object) -> str:
    parts = key[:8] if isinstance(key, tuple) else (key,)
    return ",".join(str(part) if isinstance(part, str | int | float) else "?" for part in parts)
