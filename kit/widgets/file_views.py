"""The sections that show a checked file, and a repaired one."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from kit.diagnosis.report import Report
from kit.render.blocks import Code, Table
from kit.repairs.result import Fix
from kit.widgets.findings_view import FindingsView
from kit.widgets.parts import Message, column, section, set_visible, styled
from kit.widgets.precision_form import KeepLayers, precision_view
from kit.widgets.saving import SaveBar
from kit.widgets.steps import StepRow
from kit.widgets.subject import Subject


def check_sections(report: Report, code: str, subject: Subject) -> list[Any]:
    return [FindingsView(report), section("Go further", StepRow(subject)), _python(code)]


def fix_sections(fix: Fix, code: str, subject: Subject, keep: KeepLayers) -> list[Any]:
    # The temporary folder means nothing to the reader.
    summary = replace(fix, path=Path(fix.path.name)).summary()
    proof = fix.comparison.details() if fix.comparison else []
    lowered = [precision_view(fix.precision, keep)] if fix.precision else []
    return [
        styled(Message(*summary, *proof), "kit-outcome"),
        *(section("Against fp32", figures) for figures in lowered),
        section("Keep the file", SaveBar(fix.path, subject.sources())),
        section("Go further", StepRow(subject)),
        section("Before and after", _before_and_after(fix)),
        _python(code),
    ]


def _python(code: str) -> Any:
    return section("The same in Python", styled(Message(Code(code)), "kit-python"))


def _facts(report: Report) -> dict[str, object]:
    return {
        "errors": len(report.errors),
        "warnings": sum(finding.severity == "warning" for finding in report.findings),
        "inputs": "; ".join(map(str, report.inputs)),
        "outputs": "; ".join(map(str, report.outputs)),
        "nodes": f"{len(report.nodes):,}",
        "opset": report.opsets.get("", ""),
    }


def _before_and_after(fix: Fix) -> Any:
    before, after = _facts(fix.before), _facts(fix.after)
    table = Table(["", "before", "after"], [(name, before[name], after[name]) for name in before])
    views = {"Before": FindingsView(fix.before), "After": FindingsView(fix.after)}
    switch = widgets.ToggleButtons(options=list(views), value="After")

    def show(_change: Any = None) -> None:
        for name, shown in views.items():
            set_visible(shown, name == switch.value)

    switch.observe(show, "value")
    show()
    return column(Message(table), switch, *views.values())
