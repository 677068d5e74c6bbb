"""PyTorch's zip files, without PyTorch: a pickle of views, beside one member for each storage.

Python's unpickler is not used. Even with `find_class` restricted, it sets attributes, allocates any
size that a file names, and overflows the C stack in hashing a deeply nested key.
"""

import pickletools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files import buffers, npy
from numtoolkit._files.archive import Archive
from numtoolkit._files.buffers import MAX_NESTING, Tensors, Unread, are_counts, damaged
from numtoolkit._floats.formats import FLOAT4, FORMATS, dtype_named, format_of, from_codes, nibbles
from numtoolkit._process import silenced

MAX_PICKLE_BYTES = 32 << 20
MAX_TENSORS = 1_000_000
LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

_MOST_ARGUMENTS = 8  # as a tensor has
_FLOAT4_PAIRS = "float4_e2m1fn_x2"
_DTYPES = {name: fmt.storage for name, fmt in FORMATS.items()} | {_FLOAT4_PAIRS: "uint8"}
# The kinds of storage are named after C's types, which `format_of` knows.
_KINDS = ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Bool")
_STORAGES = {kind: format_of(kind).name for kind in _KINDS} | {"Byte": "uint8"}


class _Foreign(Unread):
    """A global that is not allowed. It holds no tensor, but what a call of it builds may."""


class _Dict(list[object]):
    """Keys and values in turn, so that nothing from a file is hashed."""

    def items(self) -> Iterator[tuple[object, object]]:
        return zip(self[::2], self[1::2], strict=True)


@dataclass(frozen=True)
class _View:
    """A tensor as the pickle describes it. It is checked when it is read."""

    storage: Any  # "storage", then its dtype, member, device and number of elements
    offset: Any
    shape: Any
    strides: Any
    dtype: Any
    is_negated: bool


def read_archive(data: memoryview) -> Tensors:
    """Return the tensors of a `.pt` by their paths, such as `inputs.y`, or else a `.npz`'s."""
    archive = Archive(data)
    pickles = [name for name in archive.names if name.rpartition("/")[2] == "data.pkl"]
    if not pickles:
        return npy.read_archive(archive)
    folder = min(pickles, key=len).removesuffix("data.pkl")
    pickled = archive.member(f"{folder}data.pkl")
    if len(pickled) > MAX_PICKLE_BYTES:
        raise InputError(
            f"Apart from tensors it holds {len(pickled)} bytes of Python objects; the limit is "
            f"{MAX_PICKLE_BYTES >> 20} MiB. Save only the tensors."
        )
    with buffers.parsing("The pickle inside"), silenced():  # of bad escapes in a corrupt string
        # A pickle can list one container many times over, so the walk gets a budget.
        views = _named_views(_unpickled(bytes(pickled)), 100_000 + len(pickled))
    order = f"{folder}byteorder"
    is_big_endian = order in archive.names and archive.member(order) == b"big"
    member = cache(lambda key: archive.member(f"{folder}data/{key}"))  # many views may share one
    read = partial(_array, member, is_big_endian)
    return {name: v if isinstance(v, Unread) else partial(read, v) for name, v in views.items()}


def _unpickled(pickled: bytes) -> object:
    """Return the plain data. No step takes longer, or keeps more, for the size of an operand."""
    stack: list[object] = []
    marks: list[int] = []
    memo: dict[str, object] = {}
    for opcode, argument, _ in pickletools.genops(pickled):
        name, takes = opcode.name, opcode.stack_before
        if name in _LITERALS:
            stack.append(argument)
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            # As text, since a file could choose integers whose hashes collide.
            memo[str(len(memo) if argument is None else argument)] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[str(argument)])
        elif name == "MARK":
            marks.append(len(stack))
        elif name == "GLOBAL":
            stack.append(_global(*str(argument).split(" ")))
        elif name in _STEPS:
            mark = pickletools.markobject
            start = marks.pop() - takes.index(mark) if mark in takes else len(stack) - len(takes)
            stack[start:] = [_STEPS[name](*stack[start:])] if opcode.stack_after else []
        elif name != "STOP":
            raise InputError("The pickle is unusual. Save it with torch.save's default protocol.")
    return stack[-1]


def _named_views(root: object, budget: int) -> dict[str, _View | Unread]:
    views: dict[str, _View | Unread] = {}

    def visit(item: object, path: tuple[object, ...]) -> None:
        nonlocal budget
        if isinstance(item, _View | Unread) and not isinstance(item, _Foreign):
            if (name := ".".join(map(_key, path))[:1000]) in views:
                raise InputError(f"Two tensors are named {name!r}. Rename one key.")
            if len(views) == MAX_TENSORS:
                raise InputError(f"It has over {MAX_TENSORS:,} tensors. Save them stacked.")
            views[name] = item
        elif isinstance(item, list | tuple):
            budget -= len(item)
            if len(path) >= MAX_NESTING or budget < 0:
                raise InputError(
                    f"Containers are nested more than {MAX_NESTING} deep, or hold each other "
                    "over and over. Save the tensors in a flat dict."
                )
            for key, child in item.items() if isinstance(item, _Dict) else enumerate(item):
                visit(child, (*path, key))

    visit(root, ())
    return views


def _key(key: object) -> str:
    parts = key[:8] if isinstance(key, tuple) else (key,)
    return ",".join(f"{p!s:.1000}" if isinstance(p, str | int | float) else "?" for p in parts)


def _array(member: Callable[[str], memoryview], is_big_endian: bool, view: _View) -> np.ndarray:
    with buffers.parsing("A tensor's description"):
        _, kind, key, _device, count = view.storage
        stored, dtype = (dtype_named(_DTYPES[_key(name)]) for name in (kind, view.dtype))
        counts = (view.shape, *([n] for n in (view.offset, count, *view.strides)))
        if len(view.strides) != len(view.shape) or not all(map(are_counts, counts)):
            raise damaged("A tensor's description is impossible")
    data = member(_key(key))
    buffers.packed(data, stored, (count,))
    flat = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    array = buffers.strided(flat, view.shape, view.strides, view.offset)
    if is_big_endian:
        array = array.view(f"u{dtype.itemsize}").byteswap().view(dtype)
    if view.dtype == _FLOAT4_PAIRS:
        return nibbles(array).view(FLOAT4.dtype)
    array = from_codes(array, format_of(dtype))
    return np.asarray(-array) if view.is_negated and dtype.kind != "b" else array


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> _View | Unread:
    """After `requires_grad` and the hooks may come a dtype, and the flags that are set."""
    dtype = next((part for part in rest[2:] if isinstance(part, str | Unread)), storage[1])
    is_negated = any(isinstance(part, _Dict) and "neg" in part[:4] for part in rest[2:])
    view = _View(storage, offset, shape, strides, dtype, is_negated)
    return Unread(dtype.kind) if isinstance(dtype, Unread) else view


def _subclassed(rebuild: Any, kind: Any, arguments: Any, _state: Any) -> _View | Unread:
    for part in (kind, rebuild):  # a subclass may give the stored values another meaning
        if isinstance(part, Unread):
            return Unread(part.kind)
    return _tensor(*arguments[:_MOST_ARGUMENTS])


def _global(module: str, name: str) -> object:
    full_name = f"{module:.100}.{name:.100}"
    return _ALLOWED.get(full_name, _Foreign(full_name))


def _called(function: Any, arguments: Any, *_keywords: object) -> object:
    if isinstance(function, Unread):
        return Unread(function.kind)
    return function(*arguments[:_MOST_ARGUMENTS])


def _extended(container: object, *items: object) -> object:
    if isinstance(container, list):
        container.extend(items)
    return container


def _first(value: object, *_: object) -> object:
    return value


def _nothing(*_: object) -> None:
    """Stands in for what is harmless and holds no tensor, such as a device."""


_LITERALS = {
    *("NONE", "INT", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BYTEARRAY8"),
    *(f"{size}BIN{kind}" for size in ("", "SHORT_") for kind in ("UNICODE", "STRING", "BYTES")),
}
# What each other opcode makes of the operands that it takes from the stack.
_STEPS: dict[str, Callable[..., object]] = {
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_LIST": list,
    "EMPTY_SET": list,
    "EMPTY_DICT": _Dict,
    "STACK_GLOBAL": _global,
    "BINPERSID": _first,
    "BUILD": _first,
    **dict.fromkeys(("EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"), lambda *items: items),
    "FROZENSET": lambda *items: items,
    **dict.fromkeys(("APPEND", "APPENDS", "ADDITEMS", "SETITEM", "SETITEMS"), _extended),
    **dict.fromkeys(("REDUCE", "NEWOBJ", "NEWOBJ_EX"), _called),
    **dict.fromkeys(("PROTO", "FRAME", "POP", "POP_MARK", "LONG", "LONG4"), _nothing),
}
_PLAIN = ("list", "dict", "set", "frozenset", "bytes", "bytearray", "complex", "range", "slice")
_MULTIARRAY = ("numpy.core.multiarray", "numpy._core.multiarray")
_ALLOWED: dict[str, object] = {
    **{f"torch.{name}": name for name in _DTYPES},
    **{f"torch.{kind}Storage": name for kind, name in _STORAGES.items()},
    **{f"torch.cuda.{kind}Storage": name for kind, name in _STORAGES.items()},
    "torch.storage.UntypedStorage": "uint8",
    **{f"torch._utils._rebuild_tensor{version}": _tensor for version in ("", "_v2", "_v3")},
    "torch._tensor._rebuild_from_type_v2": _subclassed,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch.jit._pickle.build_tensorlist": _first,  # these two come from C++'s pickle_save
    "torch.jit._pickle.restore_type_tag": _first,
    **{f"torch.return_types.{name}": _first for name in ("max", "min", "topk", "sort", "aminmax")},
    "collections.OrderedDict": lambda: _Dict(),
    "collections.defaultdict": lambda _factory=None: _Dict(),
    **dict.fromkeys(("torch.Tensor", "torch.Size", "torch.device"), _nothing),
    **dict.fromkeys(("_codecs.encode", "numpy.dtype"), _nothing),  # the first makes bytes
    **{f"{module}.scalar": _nothing for module in _MULTIARRAY},
    **{f"{module}._reconstruct": _Foreign("numpy.ndarray") for module in _MULTIARRAY},
    **{f"{module}.{name}": _nothing for module in ("builtins", "__builtin__") for name in _PLAIN},
}
