"""Other ways to write valid nodes that ONNX Runtime lacks. Each gives the same numbers."""

import math

import numpy as np

from kit.core.findings import Edit, Finding, Repair
from kit.diagnosis.causes.usual import CONVS, POOLS, Window
from kit.diagnosis.subject import Subject
from kit.graph.editing import edits
from kit.graph.shapes.program import Step
from kit.render.blocks import count

Form = tuple[str, list[Edit]]  # what to change, in words and as edits


def add_equivalent(subject: Subject, finding: Finding) -> None:
    """Give the finding one repair for its node, and for all that can be rewritten alike."""
    steps = {name: calls[0] for name, calls in subject.flow.namesakes.items()}
    step = steps.pop(finding.node, None)
    for rewrite in _REWRITES:
        if step and (first := rewrite(subject, step)):
            later = [(name, form) for name in steps if (form := rewrite(subject, steps[name]))]
            finding.repairs = [as_one_repair([(finding.node, first), *later])]
            finding.suggestion = ""
            return


def as_one_repair(forms: list[tuple[str, Form]]) -> Repair:
    """`forms` go with the names of their nodes."""
    node, (words, _) = forms[0]
    more = f", and likewise on {count(len(forms) - 1, 'later node')}" if forms[1:] else ""
    return Repair(f'{words} on "{node}"{more}', [e for _, (_, changes) in forms for e in changes])


def _explicit_pads(subject: Subject, step: Step) -> Form | None:
    if step.op not in (*CONVS, *POOLS) or step.op == "ConvTranspose":
        return None
    facts = subject.flow.inputs(step)
    window, sizes = Window.of(step.attributes, facts), (facts[0].shape or ())[2:]
    if not window.auto_pad or set(window.dilations) == {1}:
        return None
    totals = window.reach
    if set(window.strides) != {1}:  # the padding then depends on the size, which must stay
        lengths = (axis for places in subject.engine.axes.values() for _, axis in places)
        if any(lengths) or not facts[0].elements:
            return None
        spare = [((size or 1) - 1) % s for size, s in zip(sizes, window.strides, strict=False)]
        totals = [max(total - rest, 0) for total, rest in zip(totals, spare, strict=False)]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    pads = less + more if window.auto_pad == "SAME_UPPER" else more + less
    changes = [edits.set_attribute(step.name, *new) for new in (("auto_pad", None), ("pads", pads))]
    return f"write {window.auto_pad} out as pads={pads}", changes


def _length_first(subject: Subject, step: Step) -> Form | None:
    if step.op not in ("RNN", "GRU", "LSTM") or step.attributes.get("layout") != 1:
        return None
    changes = [edits.set_attribute(step.name, "layout", None)]
    for index, name in enumerate(step.inputs):
        if name and index in (0, 5, 6):  # the sequence, and the first states
            changes.append(edits.transpose_input(step.name, index, (1, 0, 2)))
    for index, name in enumerate(step.outputs):
        if name:
            perm = (1, 0, 2) if index else (2, 0, 1, 3)
            changes.append(edits.transpose_output(step.name, index, perm))
    return "set layout=0, between Transposes,", changes


def _successor(subject: Subject, step: Step) -> Form | None:
    """For operators that were replaced. The first Resize was Upsample under a new name."""
    name, opset = step.name, step.opsets.get("", 0)
    if step.op == "Scatter" and opset >= 11:
        return "use ScatterElements", [edits.set_operator(name, "ScatterElements")]
    if opset < {"Upsample": 10, "Resize": 11}.get(step.op, math.inf) or len(step.inputs) != 2:
        return None
    if min(subject.flow.inputs(step)[1].numbers or (1,)) < 1:  # shrinking rounded another way
        return None
    changes = [edits.set_operator(name, "Resize")]
    if opset > 10:
        changes += [
            edits.set_input(name, 2, step.inputs[1]),
            edits.set_constant(name, 1, np.empty(0, np.float32)),
            edits.set_attribute(name, "coordinate_transformation_mode", "asymmetric"),
            edits.set_attribute(name, "nearest_mode", "floor"),
        ]
    return "use Resize, rounding as Upsample did,", changes


_REWRITES = (_explicit_pads, _length_first, _successor)
