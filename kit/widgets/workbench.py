"""Choose a model and export it, or an ONNX file and repair it."""

import re
from contextlib import suppress
from dataclasses import replace
from html import escape, unescape
from typing import Any

import ipywidgets as widgets
from IPython import get_ipython
from torch import nn

from kit.core import progress
from kit.core.errors import KitError
from kit.core.process.quiet import captured
from kit.exporting.export import export
from kit.graph.onnx_file import OnnxFile
from kit.models.generating import generates
from kit.models.loading.catalog import list_models
from kit.models.loading.load import is_outdated, weights_note
from kit.models.loading.saved import PROGRAM
from kit.models.probing.inference import infer_inputs
from kit.render.blocks import Block, Code, Fields, Note, count
from kit.render.calls import Call, Named
from kit.widgets.choice import ModelChoice, choice_of, variable_for
from kit.widgets.common import parts
from kit.widgets.common.advice import reworded
from kit.widgets.common.job import Job
from kit.widgets.common.parts import Column, busy, label, row, set_visible, styled
from kit.widgets.common.still import Still
from kit.widgets.panels.file_form import FileForm
from kit.widgets.panels.picker import Picker
from kit.widgets.panels.result_views import sections_of
from kit.widgets.panels.settings_form import SettingsForm
from kit.widgets.panels.steps import Step
from kit.widgets.panels.uploading import was_uploaded
from kit.widgets.state import Record


class Workbench(Still, Job):
    """`model` is a model, a source for `kit.load_model` or an ONNX file, to start with.

    `inputs` are its real arguments or its recorded calls, in place of typed shapes.
    """

    def __init__(self, model: Any = None, inputs: Any = None) -> None:
        # This refuses what is no model, before any widget is made.
        first = None if model is None else choice_of(model, "The Workbench")
        super().__init__("Export", "Check", "Fix")
        self.button, self.check_button, self.fix_button = self.buttons.values()
        self._given = None if inputs is None else Named(variable_for(inputs, "inputs"), inputs)
        self.model: nn.Module | None = None
        self._inputs_from: ModelChoice | None = None
        self._file = ""
        self.picker = Picker(self._load, self._refresh)
        self.form, self.file_form = SettingsForm(self._refresh), FileForm(self._refresh)
        self.back = parts.button("Back to the last file", self._go_back)
        self.unfolded = styled(widgets.ToggleButton(True, description="Settings"), "kit-fold")
        self._about = label("Choose a model or a file from the list.", "kit-hint")
        self._line = label("", "kit-line")
        self.page = set_visible(parts.Answering("page.js", self._hear), False)

        settings = [label("Inputs", "kit-heading"), self._about, self.form, self.file_form]
        cards = styled(row(self.picker, Column(settings, "kit-card", "kit-settings")), "kit-cards")
        bar = row(self.unfolded, self._line, self.progress, *self.buttons.values(), self.back)
        unseen = parts.style_sheet(), self.page
        self.top.children = *unseen, parts.shown_if(self.unfolded, cards), styled(bar, "kit-action")
        styled(self.check_button, "kit-check").button_style = ""
        self.add_class("kit-workbench")
        self._shell = get_ipython()
        if self._shell:
            self._shell.events.register("post_run_cell", self._after_cell)
        self._refresh()
        if first:
            self.picker.choose(first)

    @property
    def code(self) -> str:
        """The Python that repeats the last result."""
        return self.record.call.cell() if self.record else ""

    @property
    def stale(self) -> bool:
        """Whether the settings, the model, or a file that went into the result has changed."""
        return bool(self.mark(doubting=True))

    def close(self) -> None:
        if shell := getattr(self, "_shell", None):
            shell.events.unregister("post_run_cell", self._after_cell)
            self._shell = None
        super().close()

    def press(self, verb: str) -> None:
        # A click may already be on its way when a model fails to load.
        if self._is_outdated() or (self.model is None and not self._file and self.picker.choice):
            self._load()
            if self.model is None:
                return
        earlier = self.written
        super().press(verb)
        self.unfolded.value &= self.written is earlier
        self._refresh()
        self._refresh_still()

    def _outline(self) -> list[Block]:
        blocks = [*self.problem.blocks, *self.notice.blocks]
        if self.result:
            blocks += [*self.result.blocks(), Code(self.code)]
        elif self.picker.choice:
            blocks.append(Fields([("Model", unescape(self._about.value))]))
        invitation = "Workbench: run this cell in a notebook to choose a model and export it."
        return [*blocks, Note(invitation)]

    def _call(self, verb: str) -> Call:
        if self._file:
            return self.file_form.call(self._file, fixing=verb == "Fix")
        if not (self.model is not None and (choice := self.picker.choice)):
            raise KitError("Choose a model first.")
        return choice.call(export, self.model, **self.form.options(choice.file_name))

    def _draw(self, record: Record) -> list[Any]:
        typed = self.file_form.settings.controls["reference"]
        return sections_of(record, lambda: record.reference(typed.value))

    def _change_in(self, record: Record, doubting: bool) -> str:
        change = super()._change_in(record, doubting)
        return "The model's code or checkpoint has changed." if self._is_outdated() else change

    def _is_outdated(self) -> bool:
        """A notebook's own variable is left as it is, whatever became of its files."""
        choice, model = self.picker.choice, self.model
        return bool(choice and choice.module is None and model is not None and is_outdated(model))

    def _refresh(self, doubting: bool = False) -> None:
        """Bring every control and every mark into line with the state."""
        for part in (self.file_form, self.check_button, self.fix_button):
            set_visible(part, bool(self._file))
        set_visible(self.button, not self._file).disabled = self.model is None
        set_visible(self.form, self.model is not None)
        set_visible(self.back, self.written not in (None, self.record))
        words = [self.picker.choice.name] if self.picker.choice else []
        with suppress(KitError):  # half-typed text
            words += [f"{k} {v}" for k, v in self._call("Fix").options.items() if v and k != "path"]
        self._line.value = escape(re.sub("[{}']", "", " · ".join(words)))
        notice = self.notice.value
        for job in parts.within(self, Job):
            job.mark(doubting)
        if notice != self.notice.value:
            self._refresh_still()

    def _after_cell(self, _result: Any) -> None:
        if self._shell:  # an earlier listener to the same event may have closed it
            self.picker.follow_variables()
            self._refresh(doubting=True)

    def _hear(self, request: dict[str, Any]) -> str:
        """The reader has come back to the page, or has pressed a button of some advice."""
        if "set" in request:
            with busy(self, self.problem):
                self._follow_advice(request.get("step", False), *request["set"])
        self._refresh()
        return "ok"

    def _follow_advice(self, in_step: bool, keyword: str, value: Any) -> None:
        if keyword in ("pick", "keep_fp32") and self.stale:  # they may mean something else now
            raise KitError("That advice was for earlier settings.")
        step = next((s for s in parts.within(self, Step) if s.layout.display != "none"), None)
        if in_step and step and step.form.fill(keyword, value):
            step.press(step.verbs[0])
        elif (self.file_form if self._file else self.form).fill(keyword, value):
            self.press("Fix" if self._file else "Export")
        elif not any(form.fill(keyword, value) for form in (self.picker.zoo, self.picker.loading)):
            raise KitError("This page has no such field now. Save the file, and choose it above.")

    def _go_back(self) -> None:
        self.show(self.written)
        self._refresh(doubting=True)

    def _load(self) -> None:
        choice = self.picker.choice
        assert choice is not None
        if self._file or choice.is_onnx:  # another file's findings would mislead
            self.show(None)
        self.model, self._file, self._about.value = None, "", escape(choice.name)
        with self.working("Loading"), captured():
            if choice.is_onnx:
                self.file_form.show(OnnxFile.open(choice.name))
                self._file = choice.name
            else:
                self._load_model(choice)
        if self._file:
            self.press("Check")
        elif self.model is None:  # the remedy is usually among the loading options
            self.picker.matches.chosen = ""  # so that a click on it tries again
            self.unfolded.value = self.picker.unfolded.value = True
        self._refresh(doubting=True)
        self._refresh_still()

    def _load_model(self, choice: ModelChoice) -> None:
        programs = choice.untrusted_programs()
        if path := next(filter(was_uploaded, programs), None):
            raise KitError(f"{path.name} {PROGRAM}. If you trust it, pass trust=True.")
        model = choice.load()
        sizes = (p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
        about = [entry.about for entry in list_models(choice.name) if entry.source == choice.name]
        lines = [choice.name, " · ".join([*about, count(sum(sizes), "parameter")])]
        lines += [reworded(weights_note(model), {}), *(f"{p.name} {PROGRAM}." for p in programs)]
        self._about.value = escape("\n".join(filter(None, lines)))
        # Other weights take the same inputs, so what the user typed stays.
        if self._inputs_from != replace(choice, options={}):
            self.form.show(() if self._given else self._inputs_of(model), self._given)
            self._inputs_from, self._given = replace(choice, options={}), None
        set_visible(self.form.settings.controls["cache"], generates(model))
        self.model = model  # last, so that it never stands beside another model's inputs

    def _inputs_of(self, model: nn.Module) -> Any:
        progress.step("Finding the model's inputs")
        try:
            return infer_inputs(model).tensors
        except (Exception, KeyboardInterrupt) as error:
            self.problem.show(*parts.error_blocks(error), Note("Type the inputs above."))
            return ()
