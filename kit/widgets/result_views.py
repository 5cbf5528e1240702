"""The sections under a verdict. To add one, write its function and list it in VIEWS."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ipywidgets as widgets
from torch import nn

from kit.exporting.result import Export
from kit.render.blocks import Code, Note, Plot
from kit.widgets.parts import Message, column, styled
from kit.widgets.precision_form import KeepLayers, precision_view
from kit.widgets.recipe import Named, Recipe
from kit.widgets.saving import SaveBar
from kit.widgets.steps import StepRow
from kit.widgets.subject import Subject
from kit.widgets.viewer import view
from kit.widgets.working import errors_shown_in


@dataclass(frozen=True)
class Run:
    """A press of Export that made a file."""

    recipe: Recipe
    export: Export
    model: nn.Module
    keep: KeepLayers  # exports again, with these layers in fp32


def _precision(run: Run) -> Any:
    precision = run.export.precision
    return precision_view(precision, run.keep) if precision else None


def _steps(run: Run) -> Any:
    recipe, model = run.recipe, Named(run.recipe.choice.code()[1], run.model)
    return StepRow(Subject(run.export, recipe.script(), lambda: model, recipe.settings.inputs))


def _save(run: Run) -> Any:
    return SaveBar(run.export.path)


def _graph(run: Run) -> Any:
    return view(run.export, height=420)


def _differences(run: Run) -> Any:
    if not run.export.comparison.outputs:
        return None
    comparison = run.export.comparison
    names = [output.name for output in comparison.outputs]
    plots = Message()

    def draw(name: str) -> None:
        with errors_shown_in(plots):
            plots.show(Plot(f"Differences in {name}", lambda: comparison.plot(name)))

    about = [Note("These figures are from the file before its precision was lowered.")]
    parts: list[Any] = [
        Message(*(about if run.export.precision else []), *comparison.details()),
        plots,
    ]
    draw(names[0])
    if len(names) > 1:
        chooser = styled(widgets.Dropdown(options=names, description="Output"), "kit-field")
        chooser.observe(lambda change: draw(change.new), "value")
        parts.insert(1, chooser)
    return column(*parts)


def _python(run: Run) -> Any:
    return styled(Message(Code(run.recipe.code())), "kit-python")


# Each returns a widget, or None when the run has nothing for it.
VIEWS: tuple[tuple[str, Callable[[Run], Any]], ...] = (
    ("Against fp32", _precision),
    ("Keep the file", _save),
    ("Go further", _steps),
    ("Graph", _graph),
    ("PyTorch against ONNX Runtime", _differences),
    ("The same in Python", _python),
)
