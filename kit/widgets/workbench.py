"""Choose a model, export it, and see the verdict, the graph and the differences."""

import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from html import escape
from pathlib import Path

import ipywidgets as widgets
from torch import nn

from kit.core import progress
from kit.core.errors import KitError
from kit.core.quiet import captured
from kit.models.catalog import list_models
from kit.models.inference import infer_inputs
from kit.render.blocks import Note, count
from kit.widgets.netron_bundle import static
from kit.widgets.parts import (
    Message,
    close_all,
    column,
    error_blocks,
    label,
    row,
    set_visible,
    styled,
)
from kit.widgets.picker import Picker
from kit.widgets.recipe import Choice, Recipe
from kit.widgets.result_panel import ResultPanel
from kit.widgets.result_views import Run
from kit.widgets.settings_form import SettingsForm
from kit.workflows.export_result import Export


class Workbench(widgets.VBox):
    """`model` is an `nn.Module`, or a source for `kit.load_model`, to start with."""

    def __init__(self, model: nn.Module | str | os.PathLike[str] | None = None) -> None:
        if not isinstance(model, nn.Module | str | os.PathLike | None):
            raise KitError(
                f"The Workbench takes an nn.Module or a model's name, not a {type(model).__name__}."
            )
        self.model: nn.Module | None = None
        self._inputs_from: Choice | None = None
        self._last: Run | None = None
        self._folder: tempfile.TemporaryDirectory[str] | None = None

        self.picker = Picker(self._load)
        self.form = SettingsForm(self._mark_staleness)
        self.button = widgets.Button(description="Export", button_style="primary", disabled=True)
        self.problem = Message()
        self.panel = ResultPanel()
        self._about = label("Choose a model from the list.", "kit-hint")
        self._progress = label("", "kit-progress")
        set_visible(self.form, False)
        self.button.on_click(lambda _: self._export())

        action = styled(row(self.button, self._progress), "kit-action")
        settings = column(label("Inputs", "kit-heading"), self._about, self.form, action)
        cards = styled(row(self.picker, styled(settings, "kit-card", "kit-settings")), "kit-cards")
        sheet = widgets.HTML(f"<style>{static('workbench.css')}</style>")
        set_visible(sheet, False)
        super().__init__([sheet, cards, self.problem, self.panel])
        styled(self, "kit-column", "kit-workbench")
        if model is not None:
            self.picker.choose(model if isinstance(model, nn.Module) else os.fspath(model))

    @property
    def result(self) -> Export | None:
        """The last export. Its file lasts until the next one."""
        return self._last.export if self._last else None

    @property
    def code(self) -> str:
        """The Python that repeats the last export."""
        return self._last.recipe.code() if self._last else ""

    @property
    def stale(self) -> bool:
        """Whether the settings differ from those of the result that is shown."""
        try:
            return self._last is not None and self._last.recipe != self._recipe()
        except KitError:
            return True

    def close(self) -> None:
        close_all(getattr(self, "children", ()))
        if folder := getattr(self, "_folder", None):
            folder.cleanup()
        super().close()

    def __repr__(self) -> str:
        return "Workbench: run this cell in a notebook to choose a model and export it."

    def _recipe(self) -> Recipe:
        if self.picker.choice is None:
            raise KitError("Choose a model first.")
        return Recipe(self.picker.choice, self.form.settings())

    def _mark_staleness(self) -> None:
        self.panel.mark_stale(self.stale)

    @contextmanager
    def _working(self, first_step: str) -> Iterator[None]:
        """Show progress. A callback's errors would go to a log that nobody reads, so show them."""

        def show(text: str) -> None:
            self._progress.value = f"{escape(text)}…" if text else ""

        self.button.disabled = True
        self.problem.show()
        self.add_class("kit-busy")
        show(first_step)
        try:
            with progress.reported_to(show):
                yield
        except (Exception, KeyboardInterrupt) as error:
            self.problem.show(*error_blocks(error))
        finally:
            show("")
            self.remove_class("kit-busy")
            self.button.disabled = self.model is None
            self._mark_staleness()

    def _load(self) -> None:
        choice = self.picker.choice
        assert choice is not None
        self.model = None
        self._about.value = escape(choice.name)
        with self._working("Loading the model"), captured(io.StringIO()):
            self.model = choice.load()
            self._about.value = escape(_describe(choice, self.model))
            # Other weights take the same inputs, so what the user typed stays.
            if self._inputs_from != Choice(choice.name, choice.module):
                self._find_inputs(self.model)
                self._inputs_from = Choice(choice.name, choice.module)
        set_visible(self.form, self.model is not None)

    def _find_inputs(self, model: nn.Module) -> None:
        progress.step("Finding the model's inputs")
        try:
            tensors = infer_inputs(model).tensors
        except Exception as error:
            tensors = []
            self.problem.show(*error_blocks(error), Note("Type the inputs above, and export."))
        self.form.show(tensors)

    def _export(self) -> None:
        with self._working("Exporting"):
            recipe = self._recipe()
            assert self.model is not None
            folder = tempfile.TemporaryDirectory(prefix="kit-", ignore_cleanup_errors=True)
            export = None
            try:
                export = recipe.run(self.model, Path(folder.name))
                verdict = export.summary()
            except KitError as error:
                verdict = error_blocks(error)
            progress.step("Drawing the result")
            self._last = Run(recipe, export)
            self.panel.show(self._last, verdict)
            if self._folder:
                self._folder.cleanup()
            self._folder = folder


def _describe(choice: Choice, model: nn.Module) -> str:
    sizes = (p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
    about = [entry.about for entry in list_models(choice.name) if entry.source == choice.name]
    facts = [*about, count(sum(sizes), "parameter")]
    if choice.in_zoo and not choice.options.get("pretrained"):
        facts.append("random weights")
    return f"{choice.name}\n{' · '.join(facts)}"
