"""PyTorch's zip files, without PyTorch: a pickle of views, beside one member for each storage."""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files import npy
from numtoolkit._files.archive import Archive
from numtoolkit._files.buffers import (
    MAX_NESTING,
    Tensors,
    Unread,
    are_counts,
    damaged,
    packed,
    strided,
)
from numtoolkit._floats.formats import FLOAT4, FORMATS, dtype_named, format_of
from numtoolkit._floats.packing import from_codes, nibbles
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
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_FLOAT4_PAIRS = "float4_e2m1fn_x2"
_DTYPES = {name: fmt.storage for name, fmt in FORMATS.items()}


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


def _unpickled(data: memoryview) -> object:
    """Return the object, with each global replaced by its entry in `_ALLOWED` or a `Foreign`.

    Dictionary keys become text. `pickle.Unpickler` with a restricted `find_class` is not enough:
    it still sets attributes on whatever it is given, allocates any size that a file names, and
    overflows the C stack on a deeply nested key.
    """
    if len(data) > MAX_PICKLE_BYTES:
        raise InputError(
            f"Apart from tensors it holds {len(data)} bytes of Python objects; the limit is "
            f"{MAX_PICKLE_BYTES >> 20} MiB. Save only the tensors."
        )
    machine = _Machine()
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
    """A pickle reader that builds only plain data, and calls only what `_ALLOWED` lists."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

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
            case "GLOBAL" | "STACK_GLOBAL":
                name = ".".join(self._take(2) if argument is None else argument.split(" "))
                stack.append(_ALLOWED.get(name, Foreign(name)))
            case "BINPERSID":
                stack.append(_storage(stack.pop()))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                # Nothing is callable here but a `Foreign` and the entries of `_ALLOWED`.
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


def _key(key: object) -> str:
    parts = key[:8] if isinstance(key, tuple) else (key,)
    return ",".join(str(part) if isinstance(part, str | int | float) else "?" for part in parts)


_DTYPES |= {_FLOAT4_PAIRS: "uint8"}
# The kinds of storage are named after C's types, which `format_of` knows.
_KINDS = ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Bool")
_STORAGES = {kind: format_of(kind).name for kind in _KINDS} | {"Byte": "uint8"}


@dataclass(frozen=True)
class _Storage:
    dtype: str
    key: str
    count: int


@dataclass(frozen=True)
class _View:
    storage: _Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_negated: bool


def is_legacy(data: memoryview) -> bool:
    return _LEGACY_MAGIC in bytes(data[:32])


def read_archive(data: memoryview) -> Tensors:
    """Return the tensors of a `.pt` by their paths, such as `inputs.y`, or else a `.npz`'s."""
    archive = Archive(data)
    pickles = [name for name in archive.names if name.rpartition("/")[2] == "data.pkl"]
    if not pickles:
        return npy.read_archive(archive)
    folder = min(pickles, key=len).removesuffix("data.pkl")
    pickled = archive.member(f"{folder}data.pkl")
    order = f"{folder}byteorder"
    is_big_endian = order in archive.names and archive.member(order) == b"big"
    # A pickle can list one container many times over, so the walk gets a budget.
    views = _named_views(_unpickled(pickled), 100_000 + len(pickled))
    return {
        name: Unread(view.name)
        if isinstance(view, Foreign)
        else partial(_array, archive, folder, view, is_big_endian)
        for name, view in views.items()
    }


def _named_views(root: object, budget: int) -> dict[str, _View | Foreign]:
    views: dict[str, _View | Foreign] = {}
    pending: list[tuple[tuple[str, ...], object]] = [((), root)]
    while pending:
        path, item = pending.pop()
        if isinstance(item, _View) or (isinstance(item, Foreign) and item.is_built):
            if views.setdefault(".".join(path), item) is not item:
                raise InputError(f"Two tensors are named {'.'.join(path)!r}. Rename one key.")
        elif isinstance(item, dict | list | tuple):
            budget -= len(item)
            if len(path) >= MAX_NESTING or budget < 0:
                raise InputError(
                    f"Containers are nested more than {MAX_NESTING} deep, or hold each other "
                    "over and over. Save the tensors in a flat dict."
                )
            children = item.items() if isinstance(item, dict) else enumerate(item)
            pending += reversed([((*path, f"{key!s:.1000}"), child) for key, child in children])
    return views


def _array(archive: Archive, folder: str, view: _View, is_big_endian: bool) -> np.ndarray:
    storage, dtype = view.storage, dtype_named(_DTYPES[view.dtype])
    data = archive.member(f"{folder}data/{storage.key}")
    packed(data, dtype_named(_DTYPES[storage.dtype]), (storage.count,))
    flat = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    array = strided(flat, view.shape, view.strides, view.offset)
    if is_big_endian:
        array = array.view(f"u{dtype.itemsize}").byteswap().view(dtype)
    if view.dtype == _FLOAT4_PAIRS:
        return nibbles(array).view(FLOAT4.dtype)
    array = from_codes(array, format_of(dtype))
    return np.asarray(-array) if view.is_negated and dtype.kind != "b" else array


def _storage(reference: Any) -> _Storage | Foreign:
    _, dtype, key, _device, count = reference
    if isinstance(dtype, Foreign):
        return dtype()
    if not (_is_dtype(dtype) and isinstance(key, str) and are_counts([count])):
        raise damaged("A storage's description is impossible")
    return _Storage(dtype, key, count)


def _is_dtype(name: object) -> bool:
    return isinstance(name, str) and name in _DTYPES


def _tensor_v3(
    storage: Any, offset: Any, shape: Any, strides: Any, _grad: Any, _hooks: Any, dtype: Any,
    flags: Any = None,
) -> _View | Foreign:  # fmt: skip
    if isinstance(dtype, Foreign):
        return dtype()
    is_sound = isinstance(storage, _Storage) and _is_dtype(dtype) and are_counts([offset])
    if not (is_sound and are_counts(shape) and len(strides) == len(shape)):
        raise damaged("A tensor's shape, offset or dtype is impossible")
    if not all(are_counts([stride]) for stride in strides):
        raise damaged("A tensor's strides are impossible")
    is_negated = bool(flags and flags.get("neg"))
    return _View(storage, dtype, offset, tuple(shape), tuple(strides), is_negated)


def _tensor_v2(
    storage: Any, offset: Any, shape: Any, strides: Any, _grad: Any = None, _hooks: Any = None,
    flags: Any = None,
) -> _View | Foreign:  # fmt: skip
    dtype = storage if isinstance(storage, Foreign) else storage.dtype
    return _tensor_v3(storage, offset, shape, strides, None, None, dtype, flags)


def _subclassed(rebuild: Any, kind: Any, arguments: Any, _state: Any) -> _View | Foreign:
    for part in (kind, rebuild):  # a subclass may give the stored values another meaning
        if isinstance(part, Foreign):
            return part()
    if rebuild not in (_tensor_v2, _tensor_v3):
        raise damaged("A tensor's description is impossible")
    return rebuild(*arguments)


def _first(value: object, *_: object) -> object:
    return value


def _nothing(*_: object) -> None:
    """Stands in for what is harmless and holds no tensor, such as a device."""


_PLAIN = ("list", "dict", "set", "frozenset", "bytes", "bytearray", "complex", "range", "slice")
_MULTIARRAY = ("numpy.core.multiarray", "numpy._core.multiarray")
_ALLOWED: dict[str, object] = {
    **{f"torch.{name}": name for name in _DTYPES},
    **{f"torch.{kind}Storage": name for kind, name in _STORAGES.items()},
    **{f"torch.cuda.{kind}Storage": name for kind, name in _STORAGES.items()},
    "torch.storage.UntypedStorage": "uint8",
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._tensor._rebuild_from_type_v2": _subclassed,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch.jit._pickle.build_tensorlist": _first,  # these two come from C++'s pickle_save
    "torch.jit._pickle.restore_type_tag": _first,
    **{f"torch.return_types.{name}": _first for name in ("max", "min", "topk", "sort", "aminmax")},
    "collections.OrderedDict": lambda: {},
    "collections.defaultdict": lambda _factory=None: {},
    **dict.fromkeys(("torch.Tensor", "torch.Size", "torch.device"), _nothing),
    **dict.fromkeys(("_codecs.encode", "numpy.dtype"), _nothing),  # the first makes bytes
    **{f"{module}.scalar": _nothing for module in _MULTIARRAY},
    **{f"{module}._reconstruct": Foreign("numpy.ndarray") for module in _MULTIARRAY},
    **{f"{module}.{name}": _nothing for module in ("builtins", "__builtin__") for name in _PLAIN},
}
