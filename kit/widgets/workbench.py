"""Choose a model and export it, or an ONNX file and repair it."""

import io
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from html import escape, unescape
from pathlib import Path

import ipywidgets as widgets
from torch import nn

from kit.core import progress
from kit.core.errors import KitError
from kit.core.quiet import captured
from kit.diagnosis.report import Report
from kit.graph.onnx_file import OnnxFile
from kit.models.catalog import list_models
from kit.models.inference import infer_inputs
from kit.models.loading.code import names_code
from kit.render.blocks import Block, Code, Fields, Note, count
from kit.widgets.file_form import FileForm
from kit.widgets.file_views import check_sections, fix_sections
from kit.widgets.parts import (
    Message,
    close_all,
    column,
    error_blocks,
    label,
    new_folder,
    row,
    set_visible,
    style_sheet,
    styled,
)
from kit.widgets.picker import Picker
from kit.widgets.recipe import Choice, FileRecipe, Recipe
from kit.widgets.result_panel import ResultPanel
from kit.widgets.result_views import Run
from kit.widgets.settings_form import SettingsForm
from kit.widgets.still import Still
from kit.widgets.subject import Subject
from kit.workflows.export_result import Export
from kit.workflows.fix_result import Fix


@dataclass(frozen=True)
class _Shown:
    """The last press of a button."""

    verb: str
    recipe: Recipe | FileRecipe
    result: Export | Report | Fix | None
    code: str
    verdict: Sequence[Block] = ()  # all there is of an export that failed


class Workbench(Still, widgets.VBox):
    """`model` is an `nn.Module`, a source for `kit.load_model` or an ONNX file, to start with."""

    def __init__(self, model: nn.Module | str | os.PathLike[str] | None = None) -> None:
        if not isinstance(model, nn.Module | str | os.PathLike | None):
            raise KitError(
                f"The Workbench takes an nn.Module or a model's name, not a {type(model).__name__}."
            )
        self.model: nn.Module | None = None
        self._inputs_from: Choice | None = None
        self._file: str | None = None
        self._last: _Shown | None = None
        self._folder: tempfile.TemporaryDirectory[str] | None = None

        self.picker = Picker(self._load)
        self.form = SettingsForm(self._mark_staleness)
        self.button = widgets.Button(description="Export", button_style="primary", disabled=True)
        self.file_form = FileForm(self._mark_staleness)
        self.check_button = widgets.Button(description="Check")
        self.fix_button = widgets.Button(description="Fix", button_style="primary")
        self.problem = Message()
        self.panel = ResultPanel()
        self._about = label("Choose a model or a file from the list.", "kit-hint")
        self._progress = label("", "kit-progress")
        self._show_controls()
        self.check_button.on_click(lambda _: self._check())
        self.fix_button.on_click(lambda _: self._fix())
        self.button.on_click(lambda _: self._export())

        action = styled(
            row(self.button, self.check_button, self.fix_button, self._progress), "kit-action"
        )
        settings = column(
            label("Inputs", "kit-heading"), self._about, self.form, self.file_form, action
        )
        cards = styled(row(self.picker, styled(settings, "kit-card", "kit-settings")), "kit-cards")
        super().__init__([style_sheet(), cards, self.problem, self.panel])
        styled(self, "kit-column", "kit-workbench")
        if model is not None:
            self.picker.choose(model)

    @property
    def result(self) -> Export | Report | Fix | None:
        """The last export, check or fix. A file that it wrote lasts until the next one."""
        return self._last.result if self._last else None

    @property
    def code(self) -> str:
        """The Python that repeats the last result."""
        return self._last.code if self._last else ""

    @property
    def stale(self) -> bool:
        """Whether the settings differ from those of the result that is shown."""
        if self._last is None:
            return False
        try:
            if self._file:
                fixing = self._last.verb == "Fix"
                return self._last.recipe != self.file_form.recipe(self._file, fixing)
            return self._last.recipe != self._recipe()
        except KitError:
            return True

    def close(self) -> None:
        close_all(getattr(self, "children", ()))
        if folder := getattr(self, "_folder", None):
            folder.cleanup()
        super().close()

    def _outline(self) -> list[Block]:
        blocks: list[Block] = []
        if last := self._last:
            blocks += [*(last.result.blocks() if last.result else last.verdict), Code(last.code)]
        elif self.picker.choice:
            blocks.append(Fields([("Model", unescape(self._about.value))]))
        invitation = "Workbench: run this cell in a notebook to choose a model and export it."
        return [*blocks, Note(invitation)]

    def _recipe(self) -> Recipe:
        if self.picker.choice is None:
            raise KitError("Choose a model first.")
        return Recipe(self.picker.choice, self.form.settings())

    def _mark_staleness(self) -> None:
        self.panel.mark_stale(self.stale, self._last.verb if self._last else "")

    def _show_controls(self) -> None:
        for part in (self.file_form, self.check_button, self.fix_button):
            set_visible(part, self._file is not None)
        set_visible(self.button, self._file is None)
        set_visible(self.form, self.model is not None)

    @contextmanager
    def _working(self, first_step: str) -> Iterator[None]:
        """Show progress. A callback's errors would go to a log that nobody reads, so show them."""

        def show(text: str) -> None:
            self._progress.value = f"{escape(text)}…" if text else ""

        self.button.disabled = self.check_button.disabled = self.fix_button.disabled = True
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
            self.check_button.disabled = self.fix_button.disabled = False
            self._mark_staleness()
            self._refresh_still()

    def _load(self) -> None:
        choice = self.picker.choice
        assert choice is not None
        if self._file or choice.is_onnx:  # another file's findings would mislead
            self._last = None
            self.panel.show_sections([])
        self.model = self._file = None
        self._about.value = escape(choice.name)
        if choice.is_onnx:
            self._open(choice.name)
        else:
            self._load_model(choice)
        self._show_controls()

    def _open(self, file: str) -> None:
        with self._working("Opening the file"):
            self.file_form.show(OnnxFile.open(file).inputs)
            self._file = file
        if self._file:
            self._check()

    def _check(self) -> None:
        with self._working("Checking"):
            assert self._file is not None
            recipe = self.file_form.recipe(self._file, fixing=False)
            report, code = recipe.check(), recipe.code(fixing=False)
            subject = Subject(
                report, ["import kit", ""], self.file_form.typed_reference, recipe.inputs
            )
            self.panel.show_sections(check_sections(report, code, subject))
            self._last = _Shown("Check", recipe, report, code)

    def _fix(self) -> None:
        with self._working("Fixing"):
            assert self._file is not None
            recipe, folder = self.file_form.recipe(self._file, fixing=True), new_folder()
            fixed, code = recipe.fix(Path(folder.name)), recipe.code(fixing=True)
            progress.step("Drawing the result")
            subject = Subject(fixed, recipe.script(fixing=True), lambda: self._reference_for(fixed))
            self.panel.show_sections(fix_sections(fixed, code, subject, self._keep_in_fp32))
            self._last = _Shown("Fix", recipe, fixed, code)
            self._keep(folder)

    def _reference_for(self, fixed: Fix) -> str | None:
        """With none typed, the original serves, if it is sound and takes the same inputs."""
        serves = not fixed.before.errors and fixed.before.inputs == fixed.after.inputs
        return self.file_form.typed_reference() or (self._file if serves else None)

    def _keep_in_fp32(self, layers: list[str]) -> None:
        if self.stale:  # the names may be another model's
            self.problem.show(Note("Those layers were found with earlier settings."))
            return
        form, run = (self.file_form, self._fix) if self._file else (self.form, self._export)
        form.precision.keep.value = "\n".join(layers)
        run()

    def _load_model(self, choice: Choice) -> None:
        with self._working("Loading the model"), captured(io.StringIO()):
            self.model = choice.load()
            self._about.value = escape(_describe(choice, self.model))
            # Other weights take the same inputs, so what the user typed stays.
            if self._inputs_from != replace(choice, options={}):
                self._find_inputs(self.model)
                self._inputs_from = replace(choice, options={})
        if self.model is None:  # the remedy is usually one of these
            self.picker.loading.unfolded.value = True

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
            folder = new_folder()
            export = None
            try:
                export = recipe.run(self.model, Path(folder.name))
                verdict = export.summary()
            except KitError as error:
                verdict = error_blocks(error)
            progress.step("Drawing the result")
            self._last = _Shown("Export", recipe, export, recipe.code(), verdict)
            self.panel.show(Run(recipe, export, self.model, self._keep_in_fp32), verdict)
            self._keep(folder)

    def _keep(self, folder: tempfile.TemporaryDirectory[str]) -> None:
        if self._folder:
            self._folder.cleanup()
        self._folder = folder


def _describe(choice: Choice, model: nn.Module) -> str:
    sizes = (p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
    about = [entry.about for entry in list_models(choice.name) if entry.source == choice.name]
    facts = [*about, count(sum(sizes), "parameter")]
    if choice.module is None and not choice.options.keys() & {"pretrained", "weights"}:
        if choice.in_zoo:
            facts.append("random weights")
        elif not about and (names_code(choice.name) or choice.name.endswith(".cfg")):
            facts.append("no weights file, so probably random weights")
    return f"{choice.name}\n{' · '.join(facts)}"
