"""Faults in the stored numbers: data that is missing or short, NaN and Inf, and training mode."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import NodeProto
from onnx.external_data_helper import uses_external_data

from kit.core.errors import KitError
from kit.core.findings import Finding, Repair
from kit.diagnosis import edits
from kit.diagnosis.report import NotChecked
from kit.diagnosis.subject import Subject, finding_at
from kit.graph.onnx_file import OnnxFile, expected_bytes, location_of
from kit.graph.shapes.flow import Flow
from kit.graph.shapes.program import Step
from kit.graph.walk import all_graphs, all_nodes, dtype_name, names_of, reads, stored_tensors
from kit.render.blocks import count

SCAN_LIMIT = 2**20
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN", "PRelu"}
_LAYERS |= {f"{kind}Normalization" for kind in ("Batch", "Instance", "Layer", "Group", "RMS")}
# These compare or select, where NaN and Inf are ordinary markers.
_SELECTING = {"Where", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "IsNaN"}
_SELECTING |= {"IsInf", "Clip", "Min", "Max", "Pad", "Shape"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Pow", "Sum"}


def constant_findings(file: OnnxFile, scan_weights: bool) -> tuple[list[Finding], list[NotChecked]]:
    readers: dict[str, list[NodeProto]] = defaultdict(list)
    for node in all_nodes(file.model):
        for name in node.input:
            readers[name].append(node)
    unreadable: dict[str, list[tuple[str, str]]] = defaultdict(list)  # by the file that holds them
    findings, skipped = [], 0
    tensors = (item for graph in all_graphs(file.model) for item in stored_tensors(graph).items())
    for name, tensor in tensors:
        try:
            size = expected_bytes(tensor)
            if uses_external_data(tensor) and (length := file.locate(tensor)[2]) < size:
                raise ValueError(length)
            if size > SCAN_LIMIT and not scan_weights:
                skipped += "float" in dtype_name(tensor.data_type)
                continue
            array = file.array(tensor)
        except (KitError, ValueError, KeyError, TypeError) as error:
            place = location_of(tensor)
            short = f'"{name}" does not hold the {math.prod(tensor.dims):,} numbers of its shape'
            unreadable[place].append((name, str(error) if isinstance(error, KitError) else short))
            continue
        if "float" in array.dtype.name and readers[name] and not np.isfinite(array).all():
            findings.append(_not_finite(name, array, readers[name]))
    for (name, message), *others in unreadable.values():
        at = readers[name][0].name if readers[name] else name
        reason = f'{count(1 + len(others), "weight")} can\'t be read, "{name}" first'
        suggestion = "copy the model again, with every file that was saved beside it"
        findings.append(Finding("weights-missing", "error", at, at, message, reason, suggestion))
    way = f"kit.check({file.in_code}, scan_weights=True) reads them"
    note = f"NaN and Inf in {count(skipped, 'weight')} over 1 MiB; {way}"
    return findings, [NotChecked("", note)] * bool(skipped)


def _not_finite(name: str, array: Any, readers: list[NodeProto]) -> Finding:
    nans, highs = int(np.isnan(array).sum()), int((array == np.inf).sum())
    lows = int((array == -np.inf).sum())

    def harms(node: NodeProto) -> bool:
        if node.op_type in _LAYERS:
            return True
        if nans:
            is_data = array.size > 1 and node.op_type not in _SELECTING
            return node.op_type in _ARITHMETIC or is_data
        masks = (node.op_type == "Add" and not highs) or (node.op_type == "Sub" and not lows)
        return array.size > 1 and node.op_type in (*_ARITHMETIC, "Gather") and not masks

    harmed = next(filter(harms, readers), None)
    held = " and ".join(f"{n:,} {what}" for n, what in ((nans, "NaN"), (highs + lows, "Inf")) if n)
    message = f'the constant "{name}" holds {held} among {count(array.size, "number")}'
    if harmed is None:
        message += ", as a mask or a limit would"
        return finding_at(readers[0], "not-finite", message, severity="info")
    reason = "the numbers were NaN when they were saved, as after training that diverged"
    reason = "training diverged, or a cast to a smaller type overflowed" if highs + lows else reason
    suggestion = "export again from a checkpoint whose weights are finite"
    return finding_at(harmed, "not-finite", message, reason=reason, suggestion=suggestion)


def training_findings(subject: Subject) -> list[Finding]:
    model, flow = subject.file.model, subject.flow
    if not (training := [step for step in flow.home if _is_training(step, flow)]):
        return []
    # A graph that hands its statistics on is meant for training.
    used = {name for node in all_nodes(model) for name in reads(node)}
    used.update(name for graph in all_graphs(model) for name in names_of(graph.output))
    meant = any(s.op != "Dropout" and not used.isdisjoint(s.outputs[1:]) for s in training)
    drops = training[0].op == "Dropout"
    effect = "drops values at random" if drops else "normalises by each batch's own statistics"
    finding = finding_at(training[0].node, "training-mode", f"it is in training mode, and {effect}")
    finding.reason = "the model was exported without model.eval()"
    if meant:
        return [
            replace(finding, severity="warning", suggestion="call model.eval(), and export again")
        ]
    changes = list(map(edits.clear_training_mode, dict.fromkeys(step.name for step in training)))
    repair = Repair(f"switch {count(len(changes), 'node')} to inference", changes)
    return [replace(finding, repairs=[repair])]


def _is_training(step: Step, flow: Flow) -> bool:
    if step.op == "BatchNormalization":
        return bool(step.attributes.get("training_mode")) or any(step.outputs[1:])
    mode = step.op == "Dropout" and step.setting("training_mode", flow.inputs(step))
    return any(mode or ()) and flow.inputs(step)[1].numbers != (0,)
