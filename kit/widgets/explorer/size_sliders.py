"""A slider for each named axis of a model's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import ipywidgets as widgets

from kit.core.signature import Axis, Signature
from kit.models.probing.size_search import Shapes
from kit.widgets.common.parts import Action, Column, checkbox, label, row, set_visible, styled

_SIDES = ("height", "width")


def with_named_axes(tensors: Signature, known: Signature) -> Signature:
    """Name the axes as in `known` where it fits. Axes share a name only if they share a size."""
    fits = [len(info.shape) for info in tensors] == [len(info.axes) for info in known]
    sizes: dict[str, int] = {}
    named = []
    for index, info in enumerate(tensors):
        axes = known[index].axes if fits else [Axis(name, "free", "") for name in info.axis_names]
        own = [
            axis
            if sizes.setdefault(axis.name, size) == size
            else replace(axis, name=f"{info.name} {axis.name}")
            for axis, size in zip(axes, info.shape, strict=True)
        ]
        named.append(replace(info, axes=tuple(own)))
    return Signature(named)


def _rule_of(axis: Axis) -> str:
    """Without the error that it was learned from, which a move of the slider shows."""
    if axis.kind == "rule":
        return axis.why.partition(", since")[0]
    return "fixed" if " fails" in axis.why else ""


class SizeSliders(Column):
    """Calls `on_change` once for each move, however many sliders follow it."""

    def __init__(self, tensors: Signature, live: bool, on_change: Action) -> None:
        self._tensors, self._on_change, self._moving = tensors, on_change, False
        self.sliders: dict[str, Any] = {}
        self._numbers: dict[str, Any] = {}
        self._ends: dict[str, int] = {}
        lines = [
            self._line(axis, size, live)
            for info in tensors
            for axis, size in zip(info.axes, info.shape, strict=True)
            if axis.name not in self.sliders
        ]
        sides = [self.sliders[name].value for name in _SIDES if name in self.sliders]
        square = len(sides) == 2 and sides[0] == sides[1]
        self.together = checkbox("Move height and width together", square)
        set_visible(self.together, len(sides) == 2)
        super().__init__([*lines, self.together], "kit-close", "kit-card")

    @property
    def shapes(self) -> Shapes:
        sizes = {name: slider.value for name, slider in self.sliders.items()}
        return tuple(tuple(sizes[axis.name] for axis in info.axes) for info in self._tensors)

    def moved_with(self, name: str) -> Sequence[str]:
        return _SIDES if name in _SIDES and self.together.value else [name]

    def sizes_of(self, shapes: Shapes) -> dict[str, int] | None:
        """Where the sliders must stand to give `shapes`, or None if they can't."""
        sizes: dict[str, int] = {}
        for info, shape in zip(self._tensors, shapes, strict=True):
            if len(shape) != len(info.axes):
                return None
            for axis, size in zip(info.axes, shape, strict=True):
                if sizes.setdefault(axis.name, size) != size:
                    return None
        return sizes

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
        least = min(size, 1)
        slider = widgets.IntSlider(
            size, min=least, max=max(3 * size, 16), readout=False, continuous_update=live
        )
        number = widgets.BoundedIntText(size, min=least, max=max(size, 2**28))
        self.sliders[axis.name], self._numbers[axis.name] = slider, number
        self._ends[axis.name] = slider.max

        def moved(change: Any) -> None:
            if not self._moving:
                sizes = dict.fromkeys(self.moved_with(axis.name), change.new)
                self.move_to(sizes, dragged=change.owner is slider)

        for control in (slider, number):
            control.observe(moved, "value")
        why = label(_rule_of(axis), "kit-hint")
        parts = label(axis.name, "kit-caption"), slider, styled(number, "kit-field"), why
        return styled(row(*parts), "kit-slider")
