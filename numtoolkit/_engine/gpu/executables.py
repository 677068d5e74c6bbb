"""Compile a function once, and keep it on disk for later processes.

JAX's own cache is a setting of the whole process, which is the user's to choose.
"""

import contextlib
import hashlib
import os
import threading
import zlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax.experimental import serialize_executable

from numtoolkit._engine.memo import Memo
from numtoolkit._errors import InputError
from numtoolkit._files.buffers import replacing

_MOST_FILES = 1000
_recall = Memo(512)
_COMPILING = threading.Lock()
# Trying kernels against one another takes seconds, and would gain microseconds.
_OPTIONS: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def run(key: Hashable, function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, compiled for the first array's device. `key` names the function."""
    leaves, tree = jax.tree.flatten(args)
    form = tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves), leaves[0].device
    with _COMPILING:  # or each thread that uploads a tile would compile it
        executable = _recall((key, form), lambda: _executable(function, *form))
    return executable(*args)


def _executable(function: Callable[..., Any], tree: Any, types: Any, device: Any) -> Any:
    sharding = jax.sharding.make_single_device_sharding(device)
    args = tree.unflatten(jax.ShapeDtypeStruct(*each, sharding=sharding) for each in types)
    lowered = jax.jit(function, keep_unused=True).lower(*args)
    # The name covers all that is compiled, and with what, so no file can be stale.
    tools = jax.__version__, jaxlib.__version__, device.client.platform_version, _OPTIONS
    facts = lowered.as_text(), tools, os.environ.get("XLA_FLAGS"), device.device_kind, device.id
    name = hashlib.sha256(repr(facts).encode()).hexdigest()
    with contextlib.suppress(Exception):  # a file that is missing or damaged is made afresh
        code = zlib.decompress((_folder() / name).read_bytes())
        return serialize_executable.deserialize_and_load(
            code, lowered.in_tree, lowered.out_tree, device.client, [device]
        )
    executable = lowered.compile(_OPTIONS)
    with contextlib.suppress(OSError, InputError, RuntimeError):
        with replacing(_folder() / name) as file:  # other processes see all of it or none
            file.write(zlib.compress(serialize_executable.serialize(executable)[0], 1))
        kept = sorted(_folder().glob("[0-9a-f]" * len(name)), key=os.path.getmtime)
        for old in kept[:-_MOST_FILES]:
            old.unlink()
    return executable


def _folder() -> Path:
    """Its files are code, so it must be one that nobody else can write to."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "numtoolkit"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if not hasattr(os, "getuid") or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(folder)
    return folder
