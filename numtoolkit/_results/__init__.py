"""Results: plain data that can put itself into words.

None imports what draws it. They ask a `Display`, which `numtoolkit/__init__.py` attaches.
"""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

if TYPE_CHECKING:
    from ipywidgets import Widget


class Display(Protocol):
    def card(self, result: Any) -> str: ...
    def explorer(self, result: Any) -> "Widget": ...
    def save(self, result: Any, path: str | os.PathLike[str], values: bool) -> None: ...
    def reproducer(self, result: Any, language: str) -> str: ...


class Shown:
    """A result that a notebook shows as a card."""

    _display: ClassVar[Callable[[], Display]]

    def _repr_html_(self) -> str:
        return Shown._display().card(self)


class Explorable(Shown):
    def explore(self) -> "Widget":
        """Return a notebook widget that zooms into the errors and reads single elements.

        For a finding, it also tries tolerances and kernels, and bisects.
        """
        return Shown._display().explorer(self)

    def save(self, path: str | os.PathLike[str], *, values: bool = True) -> None:
        """Write a report: .html, .json or, except for a model, .md.

        `values=False` leaves out the values of tensors, and numbers fitted to them. A finding's
        HTML and Markdown include a short bisection, which calls the live kernel if there is one.
        """
        Shown._display().save(self, path, values)
