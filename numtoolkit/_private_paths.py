"""Absolute paths name people and projects, so a saved file keeps only their last part."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import PureWindowsPath
from typing import Any

_FOLDERS = re.compile(
    r"""(?<![^\s'"`=(\[,;:])(?!/dev/)(?P<root>/[\w.-]+/|[A-Za-z]:[\\/]+)([^\s/\\'"`,;:]+[\\/]+)*"""
)
CELL = "<ipython-input"  # how the file name of a notebook's cell starts


def without_folders(value: Any) -> Any:
    """Return text, or the dicts and tuples that hold it, with each absolute path cut to a name."""

    def cut(found: re.Match[str]) -> str:
        is_quoted = found.string.endswith(("'", '"'), 0, found.start())
        return "" if is_quoted or os.path.isdir(found["root"]) else found[0]  # or else `a /b/c`

    if isinstance(value, Mapping):
        return {key: without_folders(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(without_folders, value))
    return _FOLDERS.sub(cut, value) if isinstance(value, str) else value


def file_names(files: Iterable[str]) -> dict[str, str]:
    """Return a name without folders for each source file. Different files get different names."""
    names: dict[str, str] = {}
    for file in dict.fromkeys(files):
        path = PureWindowsPath(file)  # which takes either kind of slash
        name = f"{CELL}-{path.stem}>" if path.parent.name.startswith("ipykernel_") else path.name
        names[file] = f"{name} ({len(names) + 1})" if name in names.values() else name
    return names
