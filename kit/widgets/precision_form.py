"""fp16 and int8: their settings, folded away until they are wanted, and their result."""

import ast
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ipywidgets as widgets

from kit.precision.result import Precision
from kit.widgets.data_fields import DataFields
from kit.widgets.parts import Message, column, label, row, set_visible, styled

KeepLayers = Callable[[list[str]], None]


class PrecisionForm(widgets.VBox):
    """Calls `on_change` whenever a setting changes. While it is folded, the file stays fp32."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.lower = widgets.Checkbox(description="Lower the precision from fp32", indent=False)
        self.precision = styled(widgets.Dropdown(options=["fp16", "int8"]), "kit-dtype")
        self.calibration = DataFields("Calibration", on_change)
        self.keep = styled(widgets.Textarea(rows=2, placeholder="Layers, one a line"), "kit-path")
        body = column(
            row(label("Precision", "kit-caption"), self.precision),
            self.calibration,
            row(label("Keep in fp32", "kit-caption"), self.keep),
        )
        super().__init__([self.lower, styled(body, "kit-close")])
        styled(self, "kit-column", "kit-tight")
        set_visible(body, False)
        self.lower.observe(lambda change: set_visible(body, change.new), "value")
        for control in (self.lower, self.precision, self.keep):
            control.observe(lambda _: on_change(), "value")

    def set_kept(self, layers: list[str]) -> None:
        self.keep.value = "\n".join(map(_as_line, layers))

    def options(self) -> dict[str, Any]:
        if not self.lower.value:
            return {}
        options = {"precision": self.precision.value} | self.calibration.options("calibration")
        kept = [name for line in self.keep.value.splitlines() if (name := _name_on(line))]
        return options | ({"keep_fp32": kept} if kept else {})


def _name_on(line: str) -> str:
    """A name in quotes is read as Python reads it."""
    line = line.strip()
    with suppress(SyntaxError, ValueError):
        if line.startswith(("'", '"')) and isinstance(name := ast.literal_eval(line), str):
            return name
    return line


def _as_line(name: str) -> str:
    return name if name.isprintable() and _name_on(name) == name else repr(name)


def precision_view(precision: Precision, keep: KeepLayers) -> Any:
    """The figures beside fp32's, and a button that keeps the layers that they blame."""
    figures = Message(*precision.details())
    if precision.keep_fp32 == precision.kept:
        return figures
    button = widgets.Button(description="Keep the worst layers in fp32, and run again")
    button.on_click(lambda _: keep(precision.keep_fp32))
    return column(row(button), figures)
