"""Choose a model and export it, or an ONNX file and repair it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from html import escape, unescape
from typing import Any

from torch import nn

from kit.core import progress
from kit.core.errors import ExportError, KitError
from kit.core.process import interrupts
from kit.core.process.quiet import captured
from kit.core.signature import Signature
from kit.diagnosis.report import Report
from kit.exporting.export import export
from kit.exporting.result import Export
from kit.graph.onnx_file import OnnxFile
from kit.models.loading.catalog import list_models
from kit.models.loading.origin import is_outdated, weights_note
from kit.models.loading.saved import PROGRAM
from kit.models.probing.inference import infer_inputs
from kit.render.blocks import Block, Code, Fields, Folded, Note, count
from kit.render.calls import Call, Named
from kit.repairs.result import Fix
from kit.widgets.choice import ModelChoice, choice_of, variable_for
from kit.widgets.common import parts
from kit.widgets.common.parts import Column, Message, button, error_blocks, label, row, styled
from kit.widgets.common.still import Still
from kit.widgets.common.working import ProgressLine, Scratch, busy
from kit.widgets.panels.file_form import FileForm
from kit.widgets.panels.picker import Picker
from kit.widgets.panels.result_views import ResultPanel
from kit.widgets.panels.settings_form import SettingsForm
from kit.widgets.panels.uploading import was_uploaded
from kit.widgets.state import Press


class Workbench(Still, Column):
    """`model` is a model, a source for `kit.load_model` or an ONNX file, to start with.

    `inputs` are its real arguments or its recorded calls, in place of typed shapes.
    """

    def __init__(self, model: Any = None, inputs: Any = None) -> None:
        self._given = None if inputs is None else Named(variable_for(inputs, "inputs"), inputs)
        # This refuses what is no model, before any widget is made.
        self._first = None if model is None else choice_of(model, "The Workbench")
        self.model: nn.Module | None = None
        self._inputs_from: ModelChoice | None = None
        self._file: str | None = None
        self._last: Press | None = None
        self._scratch = Scratch(self)

        self.picker = Picker(self._load)
        self.form = SettingsForm(self._mark_staleness)
        self.file_form = FileForm(self._mark_staleness)
        self.button = button("Export", lambda: self._press("Export"), "primary")
        self.check_button = button("Check", lambda: self._press("Check"))
        self.fix_button = button("Fix", lambda: self._press("Fix"), "primary")
        self._buttons = self.button, self.check_button, self.fix_button
        self.problem = Message()
        self.panel = ResultPanel()
        self._about = label("Choose a model or a file from the list.", "kit-hint")
        self._progress = ProgressLine()
        self._show_controls()

        action = styled(row(*self._buttons, self._progress), "kit-action")
        forms = [label("Inputs", "kit-heading"), self._about, self.form, self.file_form, action]
        cards = styled(row(self.picker, Column(forms, "kit-card", "kit-settings")), "kit-cards")
        super().__init__([parts.style_sheet(), cards, self.problem, self.panel], "kit-workbench")
        if model is not None:
            self.picker.choose(model)

    @property
    def result(self) -> Export | Report | Fix | None:
        """The last export, check or fix. A file that it wrote lasts until the next one."""
        return self._last.result if self._last else None

    @property
    def code(self) -> str:
        """The Python that repeats the last result."""
        return self._last.call.cell() if self._last else ""

    @property
    def stale(self) -> bool:
        """Whether the settings or the model's files have changed since the last result."""
        if not (last := self._last):
            return False
        try:
            settings = {key: value for key, value in last.call.options.items() if key != "pick"}
            shown = last.choice, replace(last.call, options=settings)
            changed = shown != (self.picker.choice, self._call(last.verb))
            model = last.call.arguments[0].value if last.verb == "Export" else None
            return changed or (model is not None and self._outdated(model))
        except KitError:
            return True

    def _outline(self) -> list[Block]:
        blocks = list(self.problem.blocks)
        if last := self._last:
            blocks += [*last.result.blocks(), Code(self.code)]
        elif self.picker.choice:
            blocks.append(Fields([("Model", unescape(self._about.value))]))
        invitation = "Workbench: run this cell in a notebook to choose a model and export it."
        return [*blocks, Note(invitation)]

    def _call(self, verb: str) -> Call:
        """What the button of that name would do now."""
        if self._file:
            return self.file_form.call(self._file, fixing=verb == "Fix")
        if not (choice := self.picker.choice):
            raise KitError("Choose a model first.")
        return choice.call(export, self.model, **self.form.options(choice.file_name))

    def _mark_staleness(self) -> None:
        self.panel.mark_stale(self._last.verb if self._last and self.stale else None)

    def _show_controls(self) -> None:
        for part in (self.file_form, self.check_button, self.fix_button):
            parts.set_visible(part, self._file is not None)
        parts.set_visible(self.button, self._file is None)
        parts.set_visible(self.form, self.model is not None)
        self.button.disabled = self.model is None

    @contextmanager
    def _working(self, first_step: str) -> Iterator[None]:
        """Show progress, and any error above the last result, which stays."""
        self.problem.show()
        try:
            with busy(self, self.problem), self._progress.following(first_step, *self._buttons):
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
            self.panel.show(None)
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
            self._press("Check")

    def _outdated(self, model: nn.Module) -> bool:
        """Whether its files have changed. A notebook's own variable is left as it is."""
        choice = self.picker.choice
        return choice is not None and choice.module is None and is_outdated(model)

    def _press(self, verb: str, **options: Any) -> None:
        if self.model is not None and self._outdated(self.model):
            self._load()
            if self.model is None:
                return
        with self._working(f"{verb}ing"), self._scratch.attempt() as folder:
            call = self._call(verb)
            call = replace(call, options={**call.options, **options})
            try:
                result = call.run(folder)
            except ExportError as error:
                python = Folded("The same in Python", [Code(call.cell())])
                earlier = [Note("The result below is the earlier one.")] if self._last else []
                self.problem.show(*error_blocks(error), python, *earlier)
                return
            progress.step("Drawing the result")
            reference = self.file_form.typed_reference
            actions = self._keep_in_fp32, self._pick
            press = Press(self.picker.choice, call, result, reference, *actions)
            with interrupts.deferred():
                self.panel.show(press)
                self._last = press
                if press.temporary:
                    self._scratch.keep()

    def _pick(self, numbers: list[int]) -> None:
        if self.stale:  # the numbers may mean other repairs
            self.problem.show(Note("Those candidates were found with earlier settings."))
        else:
            self._press("Fix", pick=numbers)

    def _keep_in_fp32(self, layers: list[str]) -> None:
        if self.stale:  # the names may be another model's
            self.problem.show(Note("Those layers were found with earlier settings."))
            return
        (self.file_form if self._file else self.form).precision.set_kept(layers)
        self._press("Fix" if self._file else "Export")

    def _load_model(self, choice: ModelChoice) -> None:
        with self._working("Loading the model"), captured(io.StringIO()):
            if path := next(filter(was_uploaded, choice.untrusted_programs()), None):
                raise KitError(
                    f"{path.name} {PROGRAM}. If you trust it, tick the box that says so."
                )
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
        if self._given and self._first and self._first.module in (model, None):
            self.form.show(Signature(), self._given)
            self._given = self._given if self._first.module is model else None
            return
        progress.step("Finding the model's inputs")
        try:
            tensors = infer_inputs(model).tensors
        except (Exception, KeyboardInterrupt) as error:
            tensors = Signature()
            self.problem.show(*error_blocks(error), Note("Type the inputs above, and export."))
        self.form.show(tensors)


def _describe(choice: ModelChoice, model: nn.Module) -> str:
    sizes = (p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
    about = [entry.about for entry in list_models(choice.name) if entry.source == choice.name]
    facts = [*about, count(sum(sizes), "parameter")]
    cautions = [f"{path.name} {PROGRAM}." for path in choice.untrusted_programs()]
    lines = [choice.name, " · ".join(facts), weights_note(model), *cautions]
    return "\n".join(filter(None, lines))
