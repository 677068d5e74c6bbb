"""PyTorch's zip files, without PyTorch: a pickle of views, beside one member for each storage."""

import io
import pickle
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from numtoolkit._errors import InputError
from numtoolkit._files import buffers, npy
from numtoolkit._files.archive import Archive
from numtoolkit._files.buffers import MAX_NESTING, Tensors, Unread, are_counts, damaged
from numtoolkit._floats.formats import FLOAT4, FORMATS, dtype_named, format_of, from_codes, nibbles
from numtoolkit._process import silenced

MAX_PICKLE_BYTES = 32 << 20

_STANDARD: dict[int, Any] = pickle._Unpickler.dispatch  # what each opcode does
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_FLOAT4_PAIRS = "float4_e2m1fn_x2"
_DTYPES = {name: fmt.storage for name, fmt in FORMATS.items()} | {_FLOAT4_PAIRS: "uint8"}
# The kinds of storage are named after C's types, which `format_of` knows.
_KINDS = ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Bool")
_STORAGES = {kind: format_of(kind).name for kind in _KINDS} | {"Byte": "uint8"}


@dataclass(frozen=True)
class Foreign:
    """A global that is not allowed, or what calling it would build. It does and keeps nothing."""

    name: str
    is_built: bool = False

    def __call__(self, *_: object) -> "Foreign":
        return Foreign(self.name, is_built=True)

    def extend(self, _items: object) -> None:
        """It may be a kind of list or dict."""

    append = update = extend


class _Unpickler(pickle._Unpickler):
    """A reader that builds only plain data, and calls only what `_ALLOWED` lists.

    Restricting `find_class` is not enough. The standard reader would still set attributes on what
    it is given, allocate any size that a file names, and overflow the C stack in hashing a deeply
    nested key. Only the one written in Python lets those opcodes be replaced.
    """

    def find_class(self, module: str, name: str) -> object:
        return _ALLOWED.get(f"{module}.{name}", Foreign(f"{module}.{name}"))

    def persistent_load(self, reference: Any) -> object:
        _, dtype, key, _device, count = reference
        return dtype() if isinstance(dtype, Foreign) else _Storage(dtype, key, count)

    def _call_without_keywords(self: Any) -> None:
        function, arguments, _ = self.stack[-3:]
        self.stack[-3:] = [function(*arguments)]

    def _set_items(self: Any, is_single: bool = False) -> None:
        items = [self.stack.pop(-2), self.stack.pop()] if is_single else self.pop_mark()
        self.stack[-1].update(zip(map(_key, items[::2]), items[1::2], strict=True))

    def _refuse(self: Any) -> None:
        raise InputError("The pickle is unusual. Save it with torch.save's default protocol.")

    dispatch = _STANDARD | {
        pickle.BUILD[0]: _STANDARD[pickle.POP[0]],
        pickle.NEWOBJ[0]: _STANDARD[pickle.REDUCE[0]],
        pickle.NEWOBJ_EX[0]: _call_without_keywords,
        pickle.BYTEARRAY8[0]: _STANDARD[pickle.BINBYTES8[0]],
        pickle.EMPTY_SET[0]: _STANDARD[pickle.EMPTY_LIST[0]],
        pickle.ADDITEMS[0]: _STANDARD[pickle.APPENDS[0]],
        pickle.FROZENSET[0]: _STANDARD[pickle.TUPLE[0]],
        pickle.SETITEM[0]: partial(_set_items, is_single=True),
        pickle.SETITEMS[0]: _set_items,
        **dict.fromkeys(pickle.DICT + pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _refuse),
    }


def _key(key: object) -> str:
    parts = key[:8] if isinstance(key, tuple) else (key,)
    return ",".join(str(part) if isinstance(part, str | int | float) else "?" for part in parts)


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
    if len(pickled) > MAX_PICKLE_BYTES:
        raise InputError(
            f"Apart from tensors it holds {len(pickled)} bytes of Python objects; the limit is "
            f"{MAX_PICKLE_BYTES >> 20} MiB. Save only the tensors."
        )
    with buffers.parsing("The pickle inside"), silenced():  # of bad escapes in a corrupt string
        root = _Unpickler(io.BytesIO(pickled), encoding="latin-1").load()
    order = f"{folder}byteorder"
    is_big_endian = order in archive.names and archive.member(order) == b"big"
    # A pickle can list one container many times over, so the walk gets a budget.
    views = _named_views(root, 100_000 + len(pickled))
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
    buffers.packed(data, dtype_named(_DTYPES[storage.dtype]), (storage.count,))
    flat = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    array = buffers.strided(flat, view.shape, view.strides, view.offset)
    if is_big_endian:
        array = array.view(f"u{dtype.itemsize}").byteswap().view(dtype)
    if view.dtype == _FLOAT4_PAIRS:
        return nibbles(array).view(FLOAT4.dtype)
    array = from_codes(array, format_of(dtype))
    return np.asarray(-array) if view.is_negated and dtype.kind != "b" else array


def _tensor_v3(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> _View | Foreign:
    _requires_grad, _hooks, dtype, *flags = rest
    if isinstance(dtype, Foreign):
        return dtype()
    are_named = all(isinstance(name, str) for name in (storage.key, storage.dtype, dtype))
    is_sound = are_named and {storage.dtype, dtype} <= {*_DTYPES} and len(strides) == len(shape)
    counts = [shape, *([count] for count in (offset, storage.count, *strides))]
    if not (is_sound and all(map(are_counts, counts))):
        raise damaged("A tensor's description is impossible")
    is_negated = any(flag and flag.get("neg") for flag in flags)
    return _View(storage, dtype, offset, tuple(shape), tuple(strides), is_negated)


def _tensor_v2(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> _View | Foreign:
    dtype = storage if isinstance(storage, Foreign) else storage.dtype
    return _tensor_v3(storage, offset, shape, strides, None, None, dtype, *rest[2:])


def _subclassed(rebuild: Any, kind: Any, arguments: Any, _state: Any) -> _View | Foreign:
    for part in (kind, rebuild):  # a subclass may give the stored values another meaning
        if isinstance(part, Foreign):
            return part()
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
