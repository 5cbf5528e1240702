"""The settings for an ONNX file: the sizes to check it at, and what Fix should change."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from kit.core.files import unquote
from kit.core.specs import shape_text
from kit.diagnosis.check import check
from kit.graph.onnx_file import Port
from kit.render.calls import Call
from kit.repairs.fix import fix
from kit.widgets.common import parts
from kit.widgets.common.parts import Action, Column, label, row, styled, text_field, watch
from kit.widgets.panels.precision_form import PrecisionForm
from kit.widgets.panels.settings_form import opset_menu


class FileForm(Column):
    def __init__(self, on_change: Action) -> None:
        self._on_change = on_change
        self.sizes: dict[str, Any] = {}
        self.batch = widgets.Dropdown(options=["Keep", "Number", "Dynamic"], description="Batch")
        number = widgets.BoundedIntText(1, min=1, max=2**28)
        self.batch_size = parts.shown_if(self.batch, "Number", number)
        self.opset = opset_menu("Keep")
        self.simplify = parts.checkbox("Simplify")
        self.reference = text_field("Optional: a file or model that is right")
        self.precision = PrecisionForm(on_change)
        self._inputs = Column()
        fields = (styled(part, "kit-field") for part in (self.batch, self.batch_size, self.opset))
        heading = label("What Fix changes, besides the errors", "kit-heading")
        changes = styled(row(*fields, self.simplify), "kit-wrap", "kit-options")
        reference = row(label("Reference", "kit-label"), self.reference)
        super().__init__([self._inputs, heading, changes, reference, self.precision])
        watch(on_change, self.batch, self.batch_size, self.opset, self.simplify, self.reference)

    def show(self, inputs: Sequence[Port]) -> None:
        """Start again from a file's inputs."""
        self.sizes, self.reference.value, self.precision.keep.value = {}, "", ""
        for port in inputs:
            field = widgets.Text(placeholder=f"{shape_text(port.shape)}, or type other sizes")
            self.sizes[port.name] = styled(field, "kit-shape")
        watch(self._on_change, *self.sizes.values())
        lines = [row(label(name, "kit-name"), field) for name, field in self.sizes.items()]
        parts.replace_children(self._inputs, lines)

    def typed_reference(self) -> str | None:
        return unquote(self.reference.value) or None

    def call(self, file: str, fixing: bool) -> Call:
        sizes = {name: text for name, field in self.sizes.items() if (text := field.value.strip())}
        if not fixing:
            return Call(check, [file], {"inputs": sizes} if sizes else {})
        options = {
            "inputs": sizes,
            "path": f"{Path(file).stem}.fixed.onnx",
            "batch": {"Number": self.batch_size.value, "Dynamic": "dynamic"}.get(self.batch.value),
            "opset": self.opset.value,
            "simplify": self.simplify.value,
            "reference": self.typed_reference(),
        } | self.precision.options()
        return Call(fix, [file], {key: value for key, value in options.items() if value})
