"""Controls whose callbacks cannot fail unseen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ipywidgets as widgets
from markupsafe import Markup

from numtoolkit._errors import InputError


class Controls:
    """Makes buttons and fields, and shows in `status` whatever their callbacks raise."""

    def __init__(self) -> None:
        self.status = widgets.HTML()
        self._is_busy = False

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """Fields that are set in here do not call back."""
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    @contextmanager
    def acting(self) -> Iterator[None]:
        self.status.value = ""
        try:
            with self.quietly():
                yield
        except (Exception, KeyboardInterrupt) as error:
            text = str(error) if isinstance(error, InputError) else repr(error)
            self.status.value = Markup('<p class="nt-error" role="alert">{}</p>').format(text)

    def button(self, label: str, action: Callable[[], object], tooltip: str = "") -> widgets.Button:
        def press(_: object) -> None:
            button.disabled = True
            with self.acting():
                action()
            button.disabled = False

        button = widgets.Button(description=label, tooltip=tooltip, layout={"width": "auto"})
        button.on_click(press)
        return button

    def field(
        self,
        kind: type[widgets.Widget],
        label: str,
        action: Callable[[], object] | None = None,
        width: str = "auto",
        **traits: Any,
    ) -> Any:
        def change(_: object) -> None:
            if action is not None and not self._is_busy:
                with self.acting():
                    action()

        layout = {"width": width, "max_width": "calc(100% - 12px)", "margin": "2px 10px 2px 2px"}
        widget = kind(
            description=label, style={"description_width": "initial"}, layout=layout, **traits
        )
        widget.observe(change, "value")
        return widget
