"""One row of further steps under a result. To add one, write its class and list it in STEPS."""

import os
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from kit.core.errors import KitError
from kit.core.process import interrupts
from kit.parity.compare import compare
from kit.render.blocks import Block, Code, Note
from kit.render.result import Result
from kit.targets import TARGETS, target_named
from kit.targets.checks import check_targets
from kit.targets.convert import convert
from kit.timing.time_it import time_it
from kit.widgets.data_fields import DataFields
from kit.widgets.parts import (
    Message,
    column,
    label,
    replace_children,
    row,
    section,
    set_visible,
    styled,
)
from kit.widgets.recipe import Named
from kit.widgets.saving import ConversionBar, ReportBar
from kit.widgets.subject import Subject
from kit.widgets.viewer import view
from kit.widgets.working import ProgressLine, Scratch, errors_shown_in, marked

Outcome = tuple[Result, list[Any]]  # a result, and the widgets that show it


class Step(widgets.VBox):
    """Controls, and under them the last result with its Python and its report."""

    title: str
    verb = "Run again"
    runs_when_opened = True

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.result: Result | None = None
        self.button = widgets.Button(description=self.verb)
        self.problem = Message()
        self._progress, self._shown, self._scratch = ProgressLine(), column(), Scratch()
        super().__init__([*self._controls(), self.problem, self._shown])
        styled(self, "kit-column", "kit-card", "kit-step")
        set_visible(self._shown, False)
        self.button.on_click(lambda _: self._run(self._work))

    def opened(self) -> None:
        if self.runs_when_opened and self.result is None:
            self._run(self._work)

    def close(self) -> None:
        self._scratch.clear()
        super().close()

    def _controls(self) -> list[Any]:
        return [row(self.button, self._progress)]

    def _work(self, folder: Path) -> Outcome:
        raise NotImplementedError

    def _run(self, work: Callable[[Path], Outcome]) -> None:
        """The last result stays until there is a new one."""
        self.problem.show()
        with (
            errors_shown_in(self.problem),
            marked(self, "kit-running"),
            self._progress.following("Starting", self.button),
            self._scratch.attempt() as folder,
        ):
            result, parts = work(folder)
            with interrupts.deferred():
                python = section("This step in Python", Message(Code(result.code)))
                report = section("This step's report", ReportBar(result))
                replace_children(self._shown, [*parts, python, report])
                set_visible(self._shown, True)
                self.result = result
                self._scratch.keep()
        if self.problem.blocks and self.result is not None:
            self.problem.show(*self.problem.blocks, Note("The result below is the earlier one."))

    def _message(self, folder: Path, *blocks: Block) -> Message:
        """Temporary folders mean nothing to the reader, so only their files' names are shown."""
        message = Message(*blocks)
        for hidden in (folder, *self.subject.hidden_folders()):
            message.value = message.value.replace(escape(f"{hidden}{os.sep}"), "")
        return message


class _Comparing(Step):
    def _compare(self, **options: Any) -> Any:
        subject, reference = self.subject, self.subject.needed_reference()
        sizes = subject.sizes(reference)
        result = subject.call(compare, reference, subject.file, **sizes, **options)
        if lowered := getattr(subject.result, "precision", None):
            result.notes.append(
                f"This file is {lowered.precision}, and the tolerances here are those of fp32."
            )
        return result


class Layers(_Comparing):
    title = "Compare layers"

    def _work(self, folder: Path) -> Outcome:
        result = self._compare(layers=True)
        parts = [self._message(folder, *result.summary())]
        if result.layers:
            by_depth, *_, table = result.layer_blocks()  # the graph shows the layer's own plots
            parts += [Message(by_depth, table), view(result, height=420)]
        return result, parts


class OwnData(_Comparing):
    title, verb, runs_when_opened = "Your own data", "Compare", False

    def _controls(self) -> list[Any]:
        self.fields = DataFields("Data", self.problem.show)
        return [self.fields, *super()._controls()]

    def _work(self, folder: Path) -> Outcome:
        options = self.fields.options("data")
        if "data" not in options:
            raise KitError("Type a folder, a file, or the name of one of the notebook's variables.")
        result = self._compare(**options)
        return result, [self._message(folder, *result.blocks())]


class Speed(Step):
    title = "Time it"

    def _work(self, folder: Path) -> Outcome:
        subject, reference = self.subject, self.subject.reference()
        result = subject.call(time_it, reference, subject.file, **subject.sizes(reference))
        return result, [self._message(folder, *result.blocks())]


class Targets(Step):
    title, verb, runs_when_opened = "Other runtimes", "Convert", False

    def _controls(self) -> list[Any]:
        options = [(t.title + " (not installed)" * (not t.installed), t.name) for t in TARGETS]
        self.target = styled(widgets.Dropdown(options=options, description="Target"), "kit-field")
        self.ask_all = widgets.Button(description="Which targets accept it?")
        self.install = Message()
        self.target.observe(lambda _: self._show_install(), "value")
        self.ask_all.on_click(lambda _: self._run(self._table))
        self._show_install()
        controls = row(self.target, self.button, self.ask_all, self._progress)
        return [styled(controls, "kit-wrap", "kit-options"), self.install]

    def _show_install(self) -> None:
        target = target_named(self.target.value)
        advice: list[Block] = [Note(f"To install {target.title}:"), Code(target.install)]
        self.install.show(*([] if target.installed else advice))

    def _work(self, folder: Path) -> Outcome:
        subject, target = self.subject, target_named(self.target.value)
        name = subject.result.path.stem + target.suffixes[0]
        path = Named(repr(name), folder / name)
        result = subject.call(convert, subject.file, target.name, path=path, **subject.sizes())
        parts = [self._message(folder, *result.blocks())]
        if result.path:
            bar = ConversionBar(result.path, subject.sources())
            parts.append(section(f"Keep the {target.title} result", bar))
        return result, parts

    def _table(self, folder: Path) -> Outcome:
        result = self.subject.call(check_targets, self.subject.file, **self.subject.sizes())
        return result, [self._message(folder, *result.blocks())]


STEPS: tuple[type[Step], ...] = (Layers, OwnData, Speed, Targets)
_REPORT = "Report"


class StepRow(widgets.VBox):
    """A button for each step. One is open at a time, and the others keep their results."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self.panes: dict[str, Any] = {}  # each is made when it is first opened
        titles = [*(step.title for step in STEPS), _REPORT]
        self.buttons = {title: widgets.ToggleButton(description=title) for title in titles}
        self._row = styled(row(*self.buttons.values()), "kit-wrap", "kit-steps")
        super().__init__([self._row])
        styled(self, "kit-column")
        for button in self.buttons.values():
            button.observe(self._toggled, "value")

    def _toggled(self, change: Any) -> None:
        title = change.owner.description
        if title not in self.panes:
            self.panes[title] = self._pane(title)
            self.children = (self._row, *self.panes.values())
        pane = self.panes[title]
        set_visible(pane, change.new)
        if change.new:
            for button in self.buttons.values():
                button.value = button is change.owner
            if isinstance(pane, Step):
                pane.opened()

    def _pane(self, title: str) -> Any:
        if title != _REPORT:
            return next(step for step in STEPS if step.title == title)(self._subject)
        about = label("One HTML page with this result, its code and the versions.", "kit-hint")
        return styled(column(about, ReportBar(self._subject.result)), "kit-card")
