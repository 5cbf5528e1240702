"""Move an input's sizes, and watch every layer's shape."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import ipywidgets as widgets
from torch import nn

from kit.core.errors import KitError
from kit.core.signature import Axis, Signature
from kit.core.specs import shape_text, shapes_text
from kit.models.calling import trees
from kit.models.calling.arguments import Arguments
from kit.models.calling.borrowing import borrowed
from kit.models.probing.example import form_of
from kit.models.probing.inference import infer_inputs
from kit.models.probing.size_search import Shapes
from kit.models.tracing.trace import ShapeTrace, Sizer, trace_shapes
from kit.render.blocks import Block, Code, Note, Plot, Table
from kit.render.calls import Named
from kit.widgets.choice import choice_of
from kit.widgets.common import parts
from kit.widgets.common.parts import Action, Column, Message, busy, button, label, row, styled
from kit.widgets.common.still import Still

_NAMING_TIME = 8.0
_SIDES = ("height", "width")


class SizeSliders(Column):
    """One for each named axis. Calls `on_change` once for each move, however many follow it."""

    def __init__(self, tensors: Signature, live: bool, on_change: Action) -> None:
        self._tensors, self._on_change, self._moving = tensors, on_change, False
        self.sliders: dict[str, Any] = {}
        self._numbers: dict[str, Any] = {}
        axes = (pair for info in tensors for pair in zip(info.axes, info.shape, strict=True))
        lines = [self._line(a, size, live) for a, size in axes if a.name not in self.sliders]
        self._ends = {name: slider.max for name, slider in self.sliders.items()}
        sides = [self.sliders[name].value for name in _SIDES if name in self.sliders]
        self.together = widgets.Checkbox(description="Move height and width together", indent=False)
        self.together.value = len(sides) == 2 and sides[0] == sides[1]
        parts.set_visible(self.together, len(sides) == 2)
        super().__init__([*lines, self.together], "kit-close", "kit-card")

    def shapes(self, sizes: Mapping[str, int] | None = None) -> Shapes:
        """Where the sliders stand, or would stand after a move to `sizes`."""
        sizes = {name: slider.value for name, slider in self.sliders.items()} | dict(sizes or {})
        return tuple(tuple(sizes[axis.name] for axis in info.axes) for info in self._tensors)

    def moved_with(self, name: str) -> Sequence[str]:
        return _SIDES if name in _SIDES and self.together.value else [name]

    def move_to(self, sizes: Mapping[str, int], dragged: bool = False) -> None:
        self._moving = True
        try:
            for name, size in sizes.items():
                slider = self.sliders[name]
                # A mistyped size mustn't stretch the slider for good.
                slider.max = max(slider.max if dragged else self._ends[name], size)
                slider.value = self._numbers[name].value = size
        finally:
            self._moving = False
        self._on_change()

    def _line(self, axis: Axis, size: int, live: bool) -> Any:
        least, most = min(size, 1), max(3 * size, 16)
        slider = widgets.IntSlider(size, least, most, readout=False, continuous_update=live)
        number = styled(widgets.BoundedIntText(size, least, max(size, 2**28)), "kit-field")
        self.sliders[axis.name], self._numbers[axis.name] = slider, number

        def moved(change: Any) -> None:
            if not self._moving:
                sizes = dict.fromkeys(self.moved_with(axis.name), change.new)
                self.move_to(sizes, dragged=change.owner is slider)

        for control in (slider, number):
            control.observe(moved, "value")
        # Without the error that the rule was learned from, which a move of the slider shows.
        rule = axis.why.partition(", since")[0]
        why = label(rule if axis.kind == "rule" else "fixed" * (" fails" in axis.why), "kit-hint")
        return styled(row(label(axis.name, "kit-caption"), slider, number, why), "kit-slider")


def _with_named_axes(tensors: Signature, known: Signature) -> Signature:
    """Name the axes as in `known` where it fits. Axes share a name only if they share a size."""
    fits = [len(info.shape) for info in tensors] == [len(info.axes) for info in known]
    sizes: dict[str, int] = {}
    named = []
    for index, info in enumerate(tensors):
        axes = [*known[index].axes] if fits else [Axis(n, "free", "") for n in info.axis_names]
        for place, axis in enumerate(axes):
            if sizes.setdefault(axis.name, info.shape[place]) != info.shape[place]:
                axes[place] = replace(axis, name=f"{info.name} {axis.name}")
        named.append(replace(info, axes=tuple(axes)))
    return Signature(named)


class ShapeExplorer(Still, Column):
    """`model` is an `nn.Module` or a source for `kit.load_model`. `inputs` is where to start."""

    def __init__(self, model: nn.Module | str | os.PathLike[str], inputs: Any = None) -> None:
        self._choice = choice_of(model, "ShapeExplorer")
        self.model = self._choice.load()
        self._given_objects = next(trees.leaves(inputs), None) is not None
        if inputs is None:
            form = infer_inputs(self.model).arguments
        else:
            with borrowed(self.model) as module:
                form = form_of(module, inputs)
        self._known = form.tensors if inputs is None else Signature()
        with suppress(KitError):  # the axes then get the usual names for their rank
            self._known = self._known or infer_inputs(self.model, time_limit=_NAMING_TIME).tensors
        first = self._first_trace(form)  # before any widget is made, since it may refuse

        self.nearest = styled(row(), "kit-wrap", "kit-options", "kit-nearest")
        self.plot_axis = styled(widgets.Dropdown(), "kit-field")
        self.plot_button = button("Plot which sizes work", self._draw_plot)
        self._controls, self._plot, self._python = Column(), Message(), parts.python("")
        self._verdict = styled(Message(), "kit-outcome")
        self._layers = styled(Message(), "kit-layers")
        plotting = row(self.plot_button, self.plot_axis), self._plot
        python = parts.section("The same in Python", self._python)
        answers = Column([self._verdict, self.nearest, self._layers, *plotting, python])
        children = parts.style_sheet(), self._controls, styled(answers, "kit-sections")
        super().__init__(children, "kit-workbench", "kit-explorer")
        self._start(first)

    @property
    def code(self) -> str:
        """The Python that repeats the trace on the page."""
        form, imports = self._resized(self.sizes.shapes()), []
        inputs: Any = {t.name: f"{shape_text(t.shape)}:{t.dtype}" for t in form.tensors}
        # Specs can't hold the numbers, text and lists that the user's own example may have.
        if self._given_objects and not (form.args and form.kwargs):
            arguments = form.as_python().removeprefix("model(").removesuffix(")")
            inputs = Named(f"({arguments},)" if form.args else f"dict({arguments})")
            imports = ["import torch"]
        first, *rest = self._choice.call(trace_shapes, self.model, inputs).lines()
        return "\n".join([first, *imports, *rest])

    def _outline(self) -> list[Block]:
        shown = self.result.blocks() if self.result else self._verdict.blocks
        return [*shown, Note("Run this cell in a notebook to move the sizes.")]

    def _resized(self, shapes: Shapes) -> Arguments:
        return self._form.noting("shape", dict(enumerate(shapes)))

    def _first_trace(self, form: Arguments) -> ShapeTrace:
        form = replace(form, tensors=_with_named_axes(form.tensors, self._known))
        first = Sizer(self.model, form).trace(form.shapes)
        if first.on_meta and first.ok:
            first.sizer.find_formulas(form.shapes)
        self._form, self._sizer = form, first.sizer
        return first

    def _start(self, first: ShapeTrace) -> None:
        # Real tensors are too slow to follow a slider while it is being dragged.
        self.sizes = SizeSliders(self._form.tensors, first.on_meta, self._trace)
        parts.replace_children(self._controls, [self.sizes])
        self.plot_axis.options = names = list(self.sizes.sliders)
        likeliest = (name for name in ("height", "sequence", *names[::-1]) if name in names)
        self.plot_axis.value = next(likeliest, None)
        self._show(first)

    def _trace(self) -> None:
        trace = None
        with busy(self, self._verdict):
            trace = self._sizer.trace(self.sizes.shapes())
        self._show(trace)

    def _show(self, trace: ShapeTrace | None) -> None:
        self.result = trace
        self._refresh_still()
        self._plot.show()
        self._python.show(Code(self.code))
        self.plot_button.disabled = trace is None or not self.sizes.sliders
        buttons = [self._button(tuple(other.values())) for other in trace.nearest] if trace else []
        title = [label("Nearest sizes that work", "kit-label")] if buttons else []
        parts.replace_children(parts.set_visible(self.nearest, bool(buttons)), title + buttons)
        if trace:
            self._verdict.show(*replace(trace, nearest=[]).summary())
        table = trace.table() if trace and trace.layers else None
        if table and trace and trace.failure:
            table = Table(["layer, the last one first", *table.header[1:]], table.rows[::-1])
        self._layers.show(*filter(None, [table]))

    def _button(self, shapes: Shapes) -> Any:
        return button(shapes_text(shapes), lambda: self._go_to(shapes), "primary")

    def _go_to(self, shapes: Shapes) -> None:
        names = (axis.name for info in self._form.tensors for axis in info.axes)
        if self.sizes.shapes(sizes := dict(zip(names, chain(*shapes), strict=False))) == shapes:
            self.sizes.move_to(sizes)
        else:  # they need other sliders
            with busy(self, self._verdict):
                self._start(self._first_trace(self._resized(shapes)))

    def _draw_plot(self) -> None:
        if trace := self.result:
            axes = self.sizes.moved_with(self.plot_axis.value)
            with busy(self, self._plot):
                self._plot.show(Plot("Which sizes work", lambda: trace.plot(axes)))
