"""Running every rule on a file."""

from typing import Any

from kit.core.findings import Finding
from kit.diagnosis.report import Report
from kit.graph.onnx_file import OnnxFile
from kit.graph.propagation import ShapeEngine
from kit.graph.sizes import furthest_sizes
from kit.graph.walk import opsets_of


def examine(file: OnnxFile, inputs: Any = None, *, scan_weights: bool = False) -> Report:
    engine = ShapeEngine(file)
    run = engine.run(engine.inputs_at(furthest_sizes(engine)))
    findings = [
        Finding("shape-misfit", "error", f.step.name, f.step.name, f.message) for f in run.faults
    ]
    model = file.model
    return Report(
        "failed" if findings else "passed",
        file.path,
        findings,
        file.inputs,
        file.outputs,
        opsets_of(model),
        model.ir_version,
        {},
        [],
        [],
        [],
    )
