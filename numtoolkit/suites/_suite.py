"""A list of cases that are made only when asked for."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import overload

from numtoolkit._case.case import Case
from numtoolkit._errors import InputError

_NAMES_SHOWN = 12


class Suite(Sequence[Case]):
    """Index it by position, slice or name. Each case is made afresh, with its name as `note`."""

    __module__ = "numtoolkit.suites"

    def __init__(self, recipes: Mapping[str, Callable[[], Case]]) -> None:
        self._recipes = dict(recipes)
        self.names = tuple(recipes)

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Case]:
        return (self[name] for name in self.names)

    @overload
    def __getitem__(self, key: int | str) -> Case: ...
    @overload
    def __getitem__(self, key: slice) -> "Suite": ...
    def __getitem__(self, key: int | str | slice) -> "Case | Suite":
        if isinstance(key, slice):
            return Suite({name: self._recipes[name] for name in self.names[key]})
        name = key if isinstance(key, str) else self.names[key]
        if name not in self._recipes:
            raise InputError(f"No case is named {name!r}. See `names`, or use `matching`.")
        return self._recipes[name]()._replace(note=name)

    def matching(self, *phrases: str) -> "Suite":
        """Return the cases whose names hold every phrase, as whole words and in any letter case.

        So "float16" does not match "bfloat16", nor "-R 0" match "-R 0,1".
        """
        patterns = [rf"(?<![a-z0-9,]){re.escape(phrase)}(?![a-z0-9,/^])" for phrase in phrases]
        names = [n for n in self.names if all(re.search(p, n, re.IGNORECASE) for p in patterns)]
        if not names:
            example = f" Names look like {self.names[0]!r}." if self.names else ""
            raise InputError(f"No case's name holds all of {list(phrases)}.{example}")
        return Suite({name: self._recipes[name] for name in names})

    def __repr__(self) -> str:
        more = [f"... and {len(self) - _NAMES_SHOWN:,} more"] if len(self) > _NAMES_SHOWN else []
        return "\n".join([f"Suite of {len(self):,}:", *self.names[:_NAMES_SHOWN], *more])
