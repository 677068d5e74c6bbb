"""Find the cases under a folder."""

from collections import deque
from pathlib import Path

from numtoolkit._errors import InputError


def case_files(root: Path) -> tuple[list[str], dict[str, str]]:
    """The cases' paths from `root`, and the reason for each folder that could not be searched.

    Links are followed last, so a folder that has two names is searched once, under its own.
    """
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give the one in which the cases were saved.")
    files, unreadable = [], {}
    waiting, seen = deque([root]), set()
    while waiting:
        folder = waiting.popleft()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        try:
            for path in sorted(folder.iterdir()):
                if path.is_dir():
                    (waiting.append if path.is_symlink() else waiting.appendleft)(path)
                elif path.suffix.lower() == ".safetensors":
                    files.append(path)
                elif not (path.suffix or path.exists()):
                    unreadable[path] = (
                        f"It is a link to {path.readlink().name}, which is not there."
                    )
        except OSError as error:
            unreadable[folder] = f"Cannot search it: {error.strerror}."
    names = sorted(path.relative_to(root).as_posix() for path in files)
    return names, {path.relative_to(root).as_posix(): why for path, why in unreadable.items()}
