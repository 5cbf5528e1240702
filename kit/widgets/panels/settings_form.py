"""The export's settings: each input's shape and type, batch size, dynamic axes and opset."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import ipywidgets as widgets

from kit.core.errors import KitError
from kit.core.signature import TensorSpec
from kit.core.specs import DTYPES, InputSpec, parse_specs, shape_text
from kit.models.calling.inputs import Inputs
from kit.render.blocks import Block, Fields, Folded
from kit.render.calls import Named
from kit.widgets.common import parts
from kit.widgets.common.parts import Action, Column, Message, label, row, set_visible, styled, watch
from kit.widgets.panels.precision_form import PrecisionForm

_BATCH, _LENGTHS = "batch", {"sequence", "length"}


def opset_menu(unchanged: str) -> Any:
    opsets = ((str(opset), opset) for opset in range(23, 10, -1))
    return widgets.Dropdown(options=[(unchanged, 0), *opsets], description="Opset")


class InputRow(widgets.HBox):
    """One input. Its field takes any spec, or the path of a data file."""

    def __init__(self, tensor: TensorSpec) -> None:
        self.tensor = tensor
        self.shape = styled(
            widgets.Text(shape_text(tensor.shape), placeholder="Shape, or a data file"), "kit-shape"
        )
        types = list(dict.fromkeys([*DTYPES, tensor.dtype]))
        self.dtype = styled(widgets.Dropdown(options=types, value=tensor.dtype), "kit-dtype")
        super().__init__([label(tensor.name, "kit-name"), self.shape, self.dtype])
        styled(self, "kit-row")

    def spec(self) -> InputSpec:
        if not self.shape.value.strip():
            raise KitError(f"The input {self.tensor.name!r} needs a shape or a data file.")
        return parse_specs({self.tensor.name: self.shape.value})[0]

    def batch_size(self, spec: InputSpec) -> int | None:
        """The batch size that `spec` spells out, if it has the input's usual axes."""
        axis = self.tensor.batch_axis
        usual = spec.data is None and len(spec.shape) == len(self.tensor.shape)
        return spec.shape[axis] if usual and axis is not None else None

    def set_batch_size(self, size: int) -> None:
        with suppress(KitError):  # the text is reported when Export is pressed
            spec = self.spec()
            if self.batch_size(spec) not in (None, size):
                sizes = [
                    size if axis == self.tensor.batch_axis else old
                    for axis, old in enumerate(spec.shape)
                ]
                words = [_axis_text(spec.axes.get(axis), new) for axis, new in enumerate(sizes)]
                self.shape.value = (", " if spec.axes else "x").join(words)

    def text(self, spec: InputSpec, batch_size: int) -> str:
        """The spec for `kit.export`, with a number for each axis that was only named."""
        if spec.data is not None:
            return self.shape.value.strip()
        usual = dict(enumerate(self.tensor.shape))
        if self.tensor.batch_axis is not None:
            usual[self.tensor.batch_axis] = batch_size
        sizes = [size or usual.get(axis) for axis, size in enumerate(spec.shape)]
        return f"{shape_text(sizes)}:{self.dtype.value}"

    def free_axes(self) -> dict[int, str]:
        """The axes that may be made dynamic, with their suggested names."""
        axes = {i: axis.name for i, axis in enumerate(self.tensor.axes) if axis.kind != "fixed"}
        return axes if self.tensor.batch_axis is None else axes | {self.tensor.batch_axis: _BATCH}


def _axis_text(name: str | None, size: int | None) -> str:
    return "=".join(str(part) for part in (name, size) if part)


class SettingsForm(Column):
    def __init__(self, on_change: Action) -> None:
        self._on_change = on_change
        self.rows: list[InputRow] = []
        self._given: Named | None = None
        self.dynamic: dict[str, Any] = {}
        self.typed = widgets.Textarea(rows=3, placeholder="One input a line, such as 1x3x224x224")
        self.batch_size = widgets.BoundedIntText(1, min=1, max=2**28, description="Batch size")
        self.opset = opset_menu("Default")
        self._inputs, self._axes, self._limits = Column(), styled(row(), "kit-wrap"), Message()
        numbers = row(styled(self.batch_size, "kit-field"), styled(self.opset, "kit-field"))
        axes = Column([label("Dynamic axes", "kit-label"), self._axes], "kit-tight")
        self.precision = PrecisionForm(on_change)
        super().__init__([self._inputs, self.typed, numbers, axes, self._limits, self.precision])
        watch(self._spread_batch_size, self.batch_size)
        watch(on_change, self.typed, self.batch_size, self.opset)

    def show(self, tensors: Sequence[TensorSpec], given: Named | None = None) -> None:
        """Start again from a model's inputs. With none, they are typed or `given`."""
        self.rows, self.precision.keep.value, self._given = [], "", given
        sizes = [t.shape[t.batch_axis] for t in tensors if t.batch_axis is not None]
        self.batch_size.value = sizes[0] if sizes else 1
        set_visible(self.batch_size, bool(sizes))
        set_visible(self.typed, not (tensors or given))
        set_visible(self._inputs, bool(tensors))
        self.rows = [self._row(tensor) for tensor in tensors]
        parts.replace_children(self._inputs, self.rows)

        names = [name for line in self.rows for _, name in sorted(line.free_axes().items())]
        self.dynamic = {
            # ipywidgets 7 reads a description as HTML.
            name: parts.checkbox(re.sub(r"\W", "_", name), name in (_BATCH, *_LENGTHS))
            for name in dict.fromkeys(names if tensors else [_BATCH])
        }
        watch(self._on_change, *self.dynamic.values())
        boxes = self.dynamic.values() or [label("None found", "kit-hint")]
        parts.replace_children(self._axes, boxes)
        table = given.value.blocks() if given and isinstance(given.value, Inputs) else []
        self._limits.show(*table, *_limits_of(tensors))

    def options(self, path: str) -> dict[str, Any]:
        """The arguments of `kit.export`."""
        inputs, dynamic = self._inputs_and_axes()
        opset = {"opset": self.opset.value} if self.opset.value else {}
        options = {"inputs": inputs, "path": path, "dynamic": dynamic}
        return options | opset | self.precision.options()

    def _inputs_and_axes(self) -> tuple[Any, Any]:
        ticked = {name for name, box in self.dynamic.items() if box.value}
        if not self.rows:
            return self._given or self.typed.value.strip() or None, _BATCH if ticked else None
        inputs, axes, any_named = {}, {}, False
        for line in self.rows:
            spec, name = line.spec(), line.tensor.name
            inputs[name] = line.text(spec, self.batch_size.value)
            rank = len(spec.shape if spec.data is None else line.tensor.shape)
            chosen = {i: n for i, n in line.free_axes().items() if n in ticked and i < rank}
            any_named |= not spec.axes.keys() <= chosen.keys()
            # A ticked axis keeps its shared name, so that it stays tied to the other inputs.
            if both := spec.axes | chosen:
                axes[name] = dict(sorted(both.items()))
        is_usual = ticked == {_BATCH} and not (any_named or self.dynamic.keys() & _LENGTHS)
        return inputs, _BATCH if is_usual else axes or None

    def _row(self, tensor: TensorSpec) -> InputRow:
        line = InputRow(tensor)
        watch(lambda: self._follow_text(line), line.shape)
        watch(self._on_change, line.shape, line.dtype)
        return line

    def _follow_text(self, line: InputRow) -> None:
        with suppress(KitError):  # half-typed text
            spec = line.spec()
            line.dtype.disabled = spec.data is not None
            if spec.dtype in line.dtype.options:
                line.dtype.value = spec.dtype
            self.batch_size.value = line.batch_size(spec) or self.batch_size.value

    def _spread_batch_size(self) -> None:
        for line in self.rows:
            line.set_batch_size(self.batch_size.value)


def _limits_of(tensors: Sequence[TensorSpec]) -> list[Block]:
    axes = ((t.name, axis) for t in tensors for axis in t.axes if axis.kind != "free")
    limits = [(f"{name}, {axis.name}", axis.why) for name, axis in axes if axis.why]
    return [Folded("Sizes that the model restricts", [Fields(limits)])] if limits else []
