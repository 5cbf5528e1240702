"""The last result and its sections. To add one, write its function and list it in VIEWS."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from kit.diagnosis.report import Report
from kit.exporting.result import Export
from kit.render.blocks import Code, Note, Plot, Table, Verdict
from kit.repairs.result import Fix
from kit.widgets.common import parts
from kit.widgets.common.parts import Column, Message, set_visible, styled
from kit.widgets.common.working import errors_shown_in
from kit.widgets.netron.view import view
from kit.widgets.panels.findings_view import FindingsView
from kit.widgets.panels.saving import SaveBar
from kit.widgets.panels.steps import StepRow
from kit.widgets.state import Press


def _outcome(result: Export | Report | Fix) -> Any:
    if isinstance(result, Report):
        return FindingsView(result)
    if isinstance(result, Export):
        return styled(Message(*result.summary()), "kit-outcome")
    # The temporary folder means nothing to the reader.
    summary = replace(result, path=Path(result.path.name)).summary()
    trials = result.comparison.details() if result.comparison else []
    return styled(Message(*summary, *trials), "kit-outcome")


def _candidates(press: Press) -> Any:
    rows = [
        parts.row(parts.button("Pick", partial(press.pick, c.pick)), Message(Note(c.description)))
        for c in getattr(press.result, "candidates", ())
    ]
    return Column(rows) if rows else None


def _precision(press: Press) -> Any:
    """The figures beside fp32's, and a button that keeps the layers that they blame."""
    if not (precision := getattr(press.result, "precision", None)):
        return None
    figures = Message(*precision.details())
    if precision.keep_fp32 == precision.kept:
        return figures
    words = "Keep the worst layers in fp32, and run again"
    again = parts.button(words, lambda: press.keep_in_fp32(precision.keep_fp32))
    return Column([parts.row(again), figures])


def _differences(press: Press) -> Any:
    if not isinstance(press.result, Export) or not press.result.comparison.outputs:
        return None
    comparison, plots = press.result.comparison, Message()
    names = [output.name for output in comparison.outputs]

    def draw(name: str) -> None:
        with errors_shown_in(plots):
            plots.show(Plot(f"Differences in {name}", lambda: comparison.plot(name)))

    about = [Note("These figures are from the file before its precision was lowered.")]
    figures = Message(*(about if press.result.precision else []), *comparison.details())
    draw(names[0])
    if len(names) == 1:
        return Column([figures, plots])
    chooser = styled(widgets.Dropdown(options=names, description="Output"), "kit-field")
    parts.watch(lambda: draw(chooser.value), chooser)
    return Column([figures, chooser, plots])


def _facts(report: Report) -> dict[str, object]:
    return {
        "errors": len(report.errors),
        "warnings": sum(finding.severity == "warning" for finding in report.findings),
        "inputs": "; ".join(map(str, report.inputs)),
        "outputs": "; ".join(map(str, report.outputs)),
        "nodes": f"{len(report.nodes):,}",
        "opset": report.opsets.get("", ""),
    }


def _before_and_after(press: Press) -> Any:
    if not isinstance(press.result, Fix):
        return None
    reports = {"Before": press.result.before, "After": press.result.after}
    before, after = map(_facts, reports.values())
    table = Table(["", "before", "after"], [(name, before[name], after[name]) for name in before])
    switch = widgets.ToggleButtons(options=list(reports), value="After")
    views = (parts.shown_if(switch, name, FindingsView(r)) for name, r in reports.items())
    return Column([Message(table), switch, *views])


# Each returns a widget, or None when the result has nothing for it.
VIEWS: dict[str, Callable[[Press], Any]] = {
    "Pick a repair": _candidates,
    "Against fp32": _precision,
    "Keep the file": lambda p: SaveBar(p.result.path, p.sources()) if p.temporary else None,
    "Go further": StepRow,
    "Graph": lambda p: view(p.result, height=420) if isinstance(p.result, Export) else None,
    "PyTorch against ONNX Runtime": _differences,
    "Before and after": _before_and_after,
    "The same in Python": lambda p: styled(Message(Code(p.call.cell())), "kit-python"),
}


class ResultPanel(Column):
    def __init__(self) -> None:
        self._notice, self._sections = Message(), Column([], "kit-sections")
        super().__init__([self._notice, self._sections], "kit-result")
        self.show(None)

    def show(self, press: Press | None) -> None:
        parts.replace_children(self._sections, _sections(press) if press else [])
        set_visible(self, press is not None)

    def mark_stale(self, verb: str | None) -> None:
        """`verb` is the button to press again, or None if the result is fresh."""
        notice = Verdict("stale", f"This result is for earlier settings. {verb} again.")
        self._notice.show(*([notice] if verb else []))
        (self.add_class if verb else self.remove_class)("kit-faded")


def _sections(press: Press) -> list[Any]:
    sections = [_outcome(press.result)]
    for title, build in VIEWS.items():
        try:
            body = build(press)
        except Exception as error:  # one view's failure must not cost the file
            body = Message(*parts.error_blocks(error))
        if body is not None:
            sections.append(parts.section(title, body))
    return sections
