"""The arguments of `load_model`, folded away until they are wanted."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from kit.core.files import unquote
from kit.widgets.parts import column, label, row, set_visible, styled


class LoadOptions(widgets.VBox):
    """Calls `on_change` when the user has changed an option."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._resetting = False
        self.unfolded = widgets.Checkbox(description="More loading options", indent=False)
        self.arguments = _field("classes=10, width=0.5")
        self.weights = _field("A checkpoint's path")
        self.prefix = _field("Which weights in it, such as ema")
        self.repository = _field("The folder with a pickle's classes")
        self.trust = widgets.Checkbox(description="Trust this pickle to run code", indent=False)
        self._texts = {
            "Arguments": self.arguments,
            "Weights": self.weights,
            "Prefix": self.prefix,
            "Repository": self.repository,
        }
        lines = [row(label(name, "kit-caption"), field) for name, field in self._texts.items()]
        body = styled(column(*lines, self.trust), "kit-close")
        super().__init__([self.unfolded, body])
        styled(self, "kit-column", "kit-tight")
        set_visible(body, False)
        self.unfolded.observe(lambda change: set_visible(body, change.new), "value")
        for control in (*self._texts.values(), self.trust):
            control.observe(self._changed, "value")

    @property
    def options(self) -> dict[str, Any]:
        given = {
            "weights": unquote(self.weights.value.strip()),
            "prefix": self.prefix.value.strip(),
            "repository": unquote(self.repository.value.strip()),
            "trust": self.trust.value,
        }
        return {key: value for key, value in given.items() if value}

    def reset(self) -> None:
        self._resetting = True
        for field in self._texts.values():
            field.value = ""
        self.trust.value = False
        self._resetting = False

    def _changed(self, change: Any) -> None:
        if change.owner is self.weights and self.trust.value:
            self.trust.value = False  # it was given to another file; this reports the change
        elif not self._resetting:
            self._on_change()


def _field(placeholder: str) -> Any:
    return styled(widgets.Text(placeholder=placeholder, continuous_update=False), "kit-path")
