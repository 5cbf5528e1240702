"""One row of further steps under a result. To add one, write its class and list it in STEPS."""

import os
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from kit.core.errors import KitError
from kit.core.process import interrupts
from kit.parity.compare import compare
from kit.render.blocks import Block, Code, Note
from kit.render.calls import Call
from kit.render.result import Result
from kit.targets import TARGETS, target_named
from kit.targets.checks import check_targets
from kit.targets.convert import convert
from kit.timing.time_it import time_it
from kit.widgets.common import parts
from kit.widgets.common.parts import Column, Message, button, row, section, set_visible, styled
from kit.widgets.common.working import ProgressLine, Scratch, busy
from kit.widgets.netron.view import view
from kit.widgets.panels.data_fields import DataFields
from kit.widgets.panels.saving import ConversionBar, ReportBar
from kit.widgets.state import Press


class FurtherStep(Column):
    """Controls, and under them the last result with its Python and its report."""

    title: str
    verb = "Run again"
    runs_when_opened = True
    last_line = "{0}"  # of its Python, which shows the result

    def __init__(self, press: Press) -> None:
        self.press = press
        self.result: Result | None = None
        self.button = button(self.verb, self._run)
        self.problem = Message()
        self._progress, self._scratch = ProgressLine(), Scratch(self)
        self._shown = parts.hidden(Column())
        super().__init__([*self._controls(), self.problem, self._shown], "kit-card", "kit-step")

    def opened(self) -> None:
        if self.runs_when_opened and self.result is None:
            self._run()

    def _controls(self) -> list[Any]:
        return [row(self.button, self._progress)]

    def _call(self) -> Call:
        raise NotImplementedError

    def _views(self, result: Any, folder: Path) -> list[Any]:
        return [self._message(folder, *result.blocks())]

    def _run(self, call: Call | None = None) -> None:
        """The last result stays until there is a new one."""
        self.problem.show()
        with (
            busy(self, self.problem, "kit-running"),
            self._progress.following("Starting", self.button),
            self._scratch.attempt() as folder,
        ):
            call = call or self._call()
            result = call.run(folder)
            result.code = call.cell(self.last_line)
            result.folders |= self.press.result.folders
            lowered = getattr(self.press.result, "precision", None)
            if lowered and call.verb is compare:
                result.notes.append(
                    f"This file is {lowered.precision}, and the tolerances here are those of fp32."
                )
            views = self._views(result, folder)
            with interrupts.deferred():
                python = section("This step in Python", Message(Code(result.code)))
                report = section("This step's report", ReportBar(result))
                parts.replace_children(self._shown, [*views, python, report])
                set_visible(self._shown, True)
                self.result = result
                self._scratch.keep()
        if self.problem.blocks and self.result is not None:
            self.problem.show(*self.problem.blocks, Note("The result below is the earlier one."))

    def _message(self, folder: Path, *blocks: Block) -> Message:
        """Temporary folders mean nothing to the reader, so only their files' names are shown."""
        message, press = Message(*blocks), self.press
        for hidden in (folder, press.result.path.parent) if press.temporary else (folder,):
            message.value = message.value.replace(escape(f"{hidden}{os.sep}"), "")
        return message

    def _comparing(self, **options: Any) -> Call:
        if reference := self.press.reference():
            return self.press.then(compare, reference, self.press.file, **options)
        raise KitError("Type a Reference above: the file or model to compare this file with.")


class Layers(FurtherStep):
    title, last_line = "Compare layers", "display({0}, kit.view({0}))"

    def _call(self) -> Call:
        call = self._comparing(layers=True)
        first, *rest = call.setup
        return replace(call, setup=[first, "from IPython.display import display", *rest])

    def _views(self, result: Any, folder: Path) -> list[Any]:
        views = [self._message(folder, *result.summary())]
        if result.layers:
            by_depth, *_, table = result.layer_blocks()  # the graph shows the layer's own plots
            views += [Message(by_depth, table), view(result, height=420)]
        return views


class OwnData(FurtherStep):
    title, verb, runs_when_opened = "Your own data", "Compare", False

    def _controls(self) -> list[Any]:
        self.fields = DataFields("Data", self.problem.show)
        return [self.fields, *super()._controls()]

    def _call(self) -> Call:
        options = self.fields.options("data")
        if "data" not in options:
            raise KitError("Type a folder, a file, or the name of one of the notebook's variables.")
        return self._comparing(**options)


class Speed(FurtherStep):
    title = "Time it"

    def _call(self) -> Call:
        return self.press.then(time_it, self.press.reference(), self.press.file)


class Targets(FurtherStep):
    title, verb, runs_when_opened = "Other runtimes", "Convert", False

    def _controls(self) -> list[Any]:
        options = [(t.title + " (not installed)" * (not t.installed), t.name) for t in TARGETS]
        self.target = styled(widgets.Dropdown(options=options, description="Target"), "kit-field")
        asking = self.press.then(check_targets, self.press.file)
        self.ask_all = button("Which targets accept it?", lambda: self._run(asking))
        self.install = Message()
        parts.watch(self._show_install, self.target)
        self._show_install()
        controls = row(self.target, self.button, self.ask_all, self._progress)
        return [styled(controls, "kit-wrap", "kit-options"), self.install]

    def _show_install(self) -> None:
        target = target_named(self.target.value)
        advice: list[Block] = [Note(f"To install {target.title}:"), Code(target.install)]
        self.install.show(*([] if target.installed else advice))

    def _call(self) -> Call:
        target = target_named(self.target.value)
        name = self.press.result.path.stem + target.suffixes[0]
        return self.press.then(convert, self.press.file, target.name, path=name)

    def _views(self, result: Any, folder: Path) -> list[Any]:
        views = super()._views(result, folder)
        if path := getattr(result, "path", None):
            title = f"Keep the {target_named(self.target.value).title} result"
            views.append(section(title, ConversionBar(path, self.press.sources())))
        return views


def _report(press: Press) -> Any:
    about = parts.label("One HTML page with this result, its code and the versions.", "kit-hint")
    return Column([about, ReportBar(press.result)], "kit-card")


STEPS = {step.title: step for step in (Layers, OwnData, Speed, Targets)} | {"Report": _report}


class StepRow(Column):
    """A button for each step. One is open at a time, and the others keep their results."""

    def __init__(self, press: Press) -> None:
        self._press = press
        self.panes: dict[str, Any] = {}  # each is made when it is first opened
        self.buttons = {title: widgets.ToggleButton(description=title) for title in STEPS}
        self._row = styled(row(*self.buttons.values()), "kit-wrap", "kit-steps")
        super().__init__([self._row])
        for toggle in self.buttons.values():
            toggle.observe(self._toggled, "value")

    def _toggled(self, change: Any) -> None:
        title = change.owner.description
        if title not in self.panes:
            self.panes[title] = STEPS[title](self._press)
            self.children = (self._row, *self.panes.values())
        pane = self.panes[title]
        set_visible(pane, change.new)
        if change.new:
            for toggle in self.buttons.values():
                toggle.value = toggle is change.owner
            if isinstance(pane, FurtherStep):
                pane.opened()
