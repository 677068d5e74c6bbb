"""Paths as users give them."""

import os

from numtoolkit._errors import InputError


def checked_path(path: object, subject: str = "A file or folder") -> str:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"{subject} is named by a path, not a {type(path).__name__}.")
    return os.path.expanduser(path)
