"""Paths as users give them, and writing to one so that a failure leaves the old file as it was."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from numtoolkit._errors import InputError


def checked_path(path: object, subject: str = "A file or folder") -> str:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"{subject} is named by a path, not a {type(path).__name__}.")
    return os.path.expanduser(path)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of `path` once the block ends without error."""
    target = Path(os.path.realpath(os.path.expanduser(path)))  # write through a symbolic link
    # Not `tempfile`, whose files only their owner may read.
    draft = target.parent / f".numtoolkit-{secrets.token_hex(8)}.part"
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"Cannot write {path}: it is a folder or a device. Give a file name.")
        with open(draft, "xb") as file:
            yield file
        with suppress(FileNotFoundError):
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. "
            f"Check that the folder {target.parent} exists, is writable and has room."
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()
