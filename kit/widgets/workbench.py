"""Choose a model and export it, or an ONNX file and repair it."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from html import escape, unescape

import ipywidgets as widgets
from torch import nn

from kit.core import progress
from kit.core.errors import ExportError, KitError
from kit.core.process import interrupts
from kit.core.process.quiet import captured
from kit.core.signature import Signature
from kit.diagnosis.report import Report
from kit.exporting.result import Export
from kit.graph.onnx_file import OnnxFile
from kit.models.loading.catalog import list_models
from kit.models.loading.code import names_code
from kit.models.probing.inference import infer_inputs
from kit.render.blocks import Block, Code, Fields, Folded, Note, count
from kit.repairs.result import Fix
from kit.widgets.file_form import FileForm
from kit.widgets.file_views import check_sections, fix_sections
from kit.widgets.parts import (
    Message,
    column,
    error_blocks,
    label,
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
from kit.widgets.working import ProgressLine, Scratch, errors_shown_in, marked


@dataclass(frozen=True)
class _Shown:
    """The last press of a button."""

    verb: str
    recipe: Recipe | FileRecipe
    result: Export | Report | Fix
    code: str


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
        self._scratch = Scratch()

        self.picker = Picker(self._load)
        self.form = SettingsForm(self._mark_staleness)
        self.button = widgets.Button(description="Export", button_style="primary", disabled=True)
        self.file_form = FileForm(self._mark_staleness)
        self.check_button = widgets.Button(description="Check")
        self.fix_button = widgets.Button(description="Fix", button_style="primary")
        self.problem = Message()
        self.panel = ResultPanel()
        self._about = label("Choose a model or a file from the list.", "kit-hint")
        self._progress = ProgressLine()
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

    def _release(self) -> None:
        self._scratch.clear()

    def _outline(self) -> list[Block]:
        blocks = list(self.problem.blocks)
        if last := self._last:
            blocks += [*last.result.blocks(), Code(last.code)]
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
        """Show progress, and any error above the last result, which stays."""
        buttons = self.button, self.check_button, self.fix_button
        self.problem.show()
        try:
            with (
                errors_shown_in(self.problem),
                marked(self, "kit-busy"),
                self._progress.following(first_step, *buttons),
            ):
                yield
        finally:
            self.button.disabled = self.model is None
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
        if self.model is None and self._file is None:
            self.picker.offer_again()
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
            with interrupts.deferred():
                self.panel.show_sections(check_sections(report, code, subject))
                self._last = _Shown("Check", recipe, report, code)

    def _fix(self) -> None:
        with self._working("Fixing"), self._scratch.attempt() as folder:
            assert self._file is not None
            recipe = self.file_form.recipe(self._file, fixing=True)
            fixed, code = recipe.fix(folder), recipe.code(fixing=True)
            progress.step("Drawing the result")
            subject = Subject(fixed, recipe.script(fixing=True), lambda: self._reference_for(fixed))
            with interrupts.deferred():
                self.panel.show_sections(fix_sections(fixed, code, subject, self._keep_in_fp32))
                self._last = _Shown("Fix", recipe, fixed, code)
                self._scratch.keep()

    def _reference_for(self, fixed: Fix) -> str | None:
        """With none typed, the original serves, if it is sound and takes the same inputs."""
        serves = not fixed.before.errors and fixed.before.inputs == fixed.after.inputs
        return self.file_form.typed_reference() or (self._file if serves else None)

    def _keep_in_fp32(self, layers: list[str]) -> None:
        if self.stale:  # the names may be another model's
            self.problem.show(Note("Those layers were found with earlier settings."))
            return
        form, run = (self.file_form, self._fix) if self._file else (self.form, self._export)
        form.precision.set_kept(layers)
        run()

    def _load_model(self, choice: Choice) -> None:
        with self._working("Loading the model"), captured(io.StringIO()):
            model = choice.load()
            self._about.value = escape(_describe(choice, model))
            # Other weights take the same inputs, so what the user typed stays.
            if self._inputs_from != replace(choice, options={}):
                self._find_inputs(model)
                self._inputs_from = replace(choice, options={})
            self.model = model  # last, so that it never stands beside another model's inputs
        if self.model is None:  # the remedy is usually one of these
            self.picker.loading.unfolded.value = True

    def _find_inputs(self, model: nn.Module) -> None:
        progress.step("Finding the model's inputs")
        try:
            tensors = infer_inputs(model).tensors
        except (Exception, KeyboardInterrupt) as error:
            tensors = Signature()
            self.problem.show(*error_blocks(error), Note("Type the inputs above, and export."))
        self.form.show(tensors)

    def _export(self) -> None:
        with self._working("Exporting"), self._scratch.attempt() as folder:
            recipe = self._recipe()
            assert self.model is not None
            try:
                export = recipe.run(self.model, folder)
            except ExportError as error:
                python = Folded("The same in Python", [Code(recipe.code())])
                earlier = [Note("The result below is the earlier one.")] if self._last else []
                self.problem.show(*error_blocks(error), python, *earlier)
                return
            progress.step("Drawing the result")
            with interrupts.deferred():
                self.panel.show(Run(recipe, export, self.model, self._keep_in_fp32))
                self._last = _Shown("Export", recipe, export, recipe.code())
                self._scratch.keep()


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
