"""Running every rule on a file.

The rules work on a copy, which takes the best repair of each fault as it is found. So one fault
gives one error, and the faults behind it show in the same run.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kit.batching.plan import Planner, layouts
from kit.core.findings import Finding
from kit.diagnosis.causes.evidence import stale_values
from kit.diagnosis.report import NodeShapes, NotChecked, Report
from kit.diagnosis.rules import structure
from kit.diagnosis.rules.batch import batch_findings
from kit.diagnosis.rules.constants import constant_findings, training_findings
from kit.diagnosis.rules.dynamic_axes import survey_axes
from kit.diagnosis.rules.given_inputs import Given, read_given
from kit.diagnosis.rules.runtime_limits import kernel_findings, version_findings
from kit.diagnosis.rules.shape_faults import shape_findings
from kit.diagnosis.rules.stated_shapes import missing_findings, stale_findings
from kit.diagnosis.subject import Subject
from kit.graph.editing import edits
from kit.graph.onnx_file import OnnxFile
from kit.graph.shapes.propagation import ShapeEngine
from kit.graph.shapes.sizes import furthest_sizes
from kit.graph.walk import all_nodes, name_nodes, opsets_of
from kit.render.blocks import count
from kit.render.result import Status

# Faults that the shape engine can't work past, so their repairs are applied first.
FILE_RULES: tuple[Callable[[OnnxFile], list[Finding]], ...] = (
    structure.undefined_values,
    structure.unsorted_nodes,
    version_findings,
)
# These see the graph after its shape faults are repaired.
NODE_RULES: tuple[Callable[[Subject], list[Finding]], ...] = (
    kernel_findings,
    training_findings,
)
_SEVERITIES = ("error", "warning", "info")
_ORDINARY = 64
_TINY = 8  # at sizes below this, branches that differ may meet by broadcasting


@dataclass
class _Shapes:
    """What the rules about shapes found."""

    asked: Subject  # the file as it is, at the sizes to show
    mended: Subject
    findings: list[Finding] = field(default_factory=list)
    tried: list[dict[str, int]] = field(default_factory=list)


def examine(file: OnnxFile, inputs: Any = None, *, scan_weights: bool = False) -> Report:
    work = file.copy()
    name_nodes(work.model)
    order = {node.name: index for index, node in enumerate(all_nodes(work.model))}
    findings = _mending(work, structure.duplicate_names(work, file.model))
    for rule in FILE_RULES:
        findings += _mending(work, rule(work))
    if not any(finding.code == "undefined-value" for finding in findings):
        findings += structure.unused_nodes(work)
    about_constants, not_checked = constant_findings(work, scan_weights)
    engine = ShapeEngine(work)
    given = read_given(work, engine, inputs)
    shapes = _check_shapes(work, engine, given)
    findings += [*about_constants, *given.findings, *shapes.findings]
    findings += [finding for rule in NODE_RULES for finding in rule(shapes.mended)]
    findings += missing_findings(shapes.asked)
    findings.sort(key=lambda f: (_SEVERITIES.index(f.severity), order.get(f.node, -1)))
    unchecked, checked = _coverage(shapes.mended)
    status: Status = "passed" if checked else "inconclusive"
    return Report(
        "failed" if any(finding.severity == "error" for finding in findings) else status,
        file.path,
        findings,
        file.inputs,
        file.outputs,
        opsets_of(file.model),
        file.model.ir_version,
        shapes.asked.input_shapes,
        shapes.tried,
        _nodes(shapes.asked),
        unchecked + not_checked,
    )


def _mending(work: OnnxFile, findings: list[Finding]) -> list[Finding]:
    for finding in findings:
        if finding.repairs:
            edits.apply(work, finding.repairs[0])
    return findings


def _check_shapes(file: OnnxFile, engine: ShapeEngine, given: Given) -> _Shapes:
    subject = Subject(file, engine, furthest_sizes(engine, given.sizes), given.shapes)
    result = _Shapes(subject.at(given.sizes), subject)
    batch_axes = {n for n, places in engine.axes.items() if _batch_places(file) & {*places}}
    lengths = [name for name in engine.axes if name not in batch_axes]
    wanted = {name: given.sizes[name] for name in lengths if name in given.sizes}
    stale = {value.name for value in stale_values(result.asked.run)}
    if subject.run.faults or _fits_by_luck(subject, lengths):
        # No size helps, so the fault is explained at the user's sizes, or at ordinary ones.
        subject = subject.at(_ordinary(subject, lengths) | wanted)
    elif _is_channels_last(as_image := subject.at(dict.fromkeys(lengths, _ORDINARY) | wanted)):
        subject = as_image
    batches = {name: given.sizes[name] for name in batch_axes if name in given.sizes}
    batch, subject = _check_batch(subject, batches)
    faults, subject = shape_findings(subject)
    if faults and not batch:
        batch, subject = _check_batch(subject, {})
    result.findings = batch + faults
    if engine.axes and not subject.run.faults:
        axes = subject.engine.axes
        free = [n for n in lengths if n in axes and subject.shapes.keys().isdisjoint(dict(axes[n]))]
        survey = survey_axes(subject, free, {name: wanted[name] for name in free if name in wanted})
        result.findings += survey.findings
        result.tried = [] if batch or faults else survey.tried
    # Stated shapes that a wrong batch or input explains are part of that fault.
    causes = {finding.cause for finding in result.findings if finding.severity == "error"}
    if not batch and causes.isdisjoint(subject.inputs) and not (causes and subject.run.faults):
        at = subject if subject.at(given.sizes).run.faults else subject.at(given.sizes)
        result.findings += stale_findings(at, stale, bool(given.sizes))
    result.mended = subject
    return result


def _batch_places(file: OnnxFile) -> set[tuple[str, int]]:
    return set(next(layouts(file.inputs), {}).items())


def _ordinary(subject: Subject, lengths: list[str]) -> dict[str, int]:
    """Ordinary sizes for the axes of an image that are tiny now."""
    ranks = {name: len(fact.shape or ()) for name, fact in subject.inputs.items()}
    return {
        name: _ORDINARY
        for name in lengths
        if subject.sizes[name] < _TINY
        and any(axis > 1 and ranks[port] > 3 for port, axis in subject.engine.axes[name])
    }


def _fits_by_luck(subject: Subject, lengths: list[str]) -> bool:
    """Whether two branches, with no constant in play, meet at tiny sizes only."""
    larger = subject.at(_ordinary(subject, lengths))
    return any(
        not any(larger.flow.is_constant(fault.step, i) for i in range(len(fault.inputs)))
        for fault in larger.run.faults[:1]
    )


def _is_channels_last(subject: Subject) -> bool:
    """A dynamic height lets an NHWC input pass for NCHW, at a height of 3."""
    for name, shape in subject.input_shapes.items():
        if len(shape) == 4 and 0 < shape[3] <= 4 < shape[1] and subject.run.faults:
            moved = subject.inputs[name]._replace(shape=(shape[0], shape[3], *shape[1:3]))
            return not subject.engine.run(subject.inputs | {name: moved}).faults
    return False


def _check_batch(subject: Subject, wanted: dict[str, int]) -> tuple[list[Finding], Subject]:
    """After a finding, the other rules go on at the batch that the graph was made for."""
    asked = subject.at(wanted)
    findings = batch_findings(asked.file, asked.engine, asked.input_shapes)
    if not findings:
        return [], asked
    axes, shapes = next(layouts(asked.file.inputs)), asked.input_shapes
    batch = Planner(asked.file, asked.engine, shapes).plan(axes).batch
    places = set(axes.items())
    sizes = {name: batch for name, at in asked.engine.axes.items() if places.intersection(at)}
    free = {
        name for at in asked.engine.axes.values() for name, axis in at if (name, axis) in places
    }
    fixed = {
        n: (*shapes[n][:axis], batch, *shapes[n][axis + 1 :]) for n, axis in places if n not in free
    }
    return findings, Subject(asked.file, asked.engine, asked.sizes | sizes, asked.shapes | fixed)


def _nodes(subject: Subject) -> list[NodeShapes]:
    nodes = []
    for name, (step, *_) in subject.flow.namesakes.items():
        facts = subject.flow.outputs(step)
        text = ", ".join(str(fact) if fact.has_type else "?" for fact in facts)
        nodes.append(NodeShapes(name, step.op, [fact.shape for fact in facts], text))
    return nodes


def _coverage(subject: Subject) -> tuple[list[NotChecked], bool]:
    """What was not checked, and whether any node that the inputs reach was."""
    flow, run = subject.flow, subject.run
    notes = [NotChecked(step.name, reason) for step, reason in run.not_checked.items()]
    for name, fact in subject.inputs.items():
        if fact.shape is None and not fact.container:
            notes.insert(
                0, NotChecked(name, "the file states no shape for this input; pass inputs=")
            )
    vague = checked = 0
    for step in flow.home:
        facts = [f for name, f in zip(step.inputs, flow.inputs(step), strict=True) if name]
        known = all(fact.elements is not None or fact.container for fact in facts)
        vague += not known and step not in run.not_checked
        checked += (
            known
            and step in flow.live
            and flow.outputs(step)[:1] != ()
            and flow.outputs(step)[0].shape is not None
        )
    if vague:
        notes.append(NotChecked("", f"{count(vague, 'node')} whose input sizes aren't all known"))
    unentered = sum(1 for _ in all_nodes(subject.file.model)) - len(flow.namesakes)
    if unentered > 0:
        notes.append(
            NotChecked(
                "",
                f"{count(unentered, 'node')} in branches and functions that don't run here",
            )
        )
    return notes, bool(checked or (flow.home and not notes))
