"""The settings for an ONNX file: the sizes to check it at, and what Fix should change."""

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from kit.core.files import unquote
from kit.core.specs import shape_text
from kit.graph.onnx_file import Port
from kit.widgets.parts import column, label, replace_children, row, set_visible, styled
from kit.widgets.precision_form import PrecisionForm
from kit.widgets.recipe import FileRecipe
from kit.widgets.settings_form import OPSETS


class FileForm(widgets.VBox):
    """Calls `on_change` whenever a setting changes."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self.sizes: dict[str, Any] = {}
        self.batch = widgets.Dropdown(options=["Keep", "Number", "Dynamic"], description="Batch")
        self.batch_size = widgets.BoundedIntText(1, min=1, max=2**28)
        self.opset = widgets.Dropdown(
            options=[("Keep", 0), *((str(opset), opset) for opset in OPSETS)], description="Opset"
        )
        self.simplify = widgets.Checkbox(description="Simplify", indent=False)
        self.reference = widgets.Text(placeholder="Optional: a file or model that is right")
        self.precision = PrecisionForm(on_change)
        self._inputs = column()
        fields = (styled(part, "kit-field") for part in (self.batch, self.batch_size, self.opset))
        super().__init__(
            [
                self._inputs,
                label("What Fix changes, besides the errors", "kit-heading"),
                styled(row(*fields, self.simplify), "kit-wrap", "kit-options"),
                row(label("Reference", "kit-label"), styled(self.reference, "kit-path")),
                self.precision,
            ]
        )
        styled(self, "kit-column")
        set_visible(self.batch_size, False)
        for control in (self.batch, self.batch_size, self.opset, self.simplify, self.reference):
            control.observe(self._changed, "value")

    def show(self, inputs: Sequence[Port]) -> None:
        """Start again from a file's inputs."""
        self.sizes, self.reference.value, self.precision.keep.value = {}, "", ""
        for port in inputs:
            field = widgets.Text(placeholder=f"{shape_text(port.shape)}, or type other sizes")
            field.observe(self._changed, "value")
            self.sizes[port.name] = styled(field, "kit-shape")
        lines = [row(label(name, "kit-name"), field) for name, field in self.sizes.items()]
        replace_children(self._inputs, lines)

    def typed_reference(self) -> str | None:
        return unquote(self.reference.value.strip()) or None

    def recipe(self, file: str, fixing: bool) -> FileRecipe:
        sizes = {name: text for name, field in self.sizes.items() if (text := field.value.strip())}
        if not fixing:
            return FileRecipe(file, sizes)
        options = {
            "batch": {"Number": self.batch_size.value, "Dynamic": "dynamic"}.get(self.batch.value),
            "opset": self.opset.value,
            "simplify": self.simplify.value,
            "reference": self.typed_reference(),
        } | self.precision.options()
        return FileRecipe(file, sizes, {key: value for key, value in options.items() if value})

    def _changed(self, _change: Any) -> None:
        set_visible(self.batch_size, self.batch.value == "Number")
        self._on_change()
