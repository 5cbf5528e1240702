"""Running every rule on a file.

The rules work on a copy, which takes the best repair of each fault as it is found. So one fault
gives one error, and the faults behind it show in the same run.
"""

from collections.abc import Callable
from typing import Any

from kit.core import progress
from kit.core.findings import Finding
from kit.core.process.memory import collector_paused
from kit.diagnosis import edits
from kit.diagnosis.report import NodeShapes, NotChecked, Report
from kit.diagnosis.rules import running, structure
from kit.diagnosis.rules.constants import constant_findings, training_findings
from kit.diagnosis.rules.forms import equivalent_of, other_opset_findings
from kit.diagnosis.rules.shape_faults import missing_findings
from kit.diagnosis.rules.shapes import Given, ShapeCheck, check_shapes, read_given
from kit.diagnosis.subject import Subject, offer
from kit.graph.onnx_file import OnnxFile
from kit.graph.shapes.propagation import ShapeEngine
from kit.graph.shapes.sizes import furthest_sizes, name_equal_axes
from kit.graph.walk import all_nodes, name_nodes, opsets_of
from kit.render.blocks import count
from kit.render.result import Status

# Faults that the shape engine can't work past, so their repairs are applied first.
FILE_RULES: tuple[Callable[[OnnxFile], list[Finding]], ...] = (
    structure.undefined_values,
    structure.unsorted_nodes,
    running.version_findings,
    other_opset_findings,
)
# These see the graph after its shape faults are repaired.
NODE_RULES: tuple[Callable[[Subject], list[Finding]], ...] = (training_findings,)
_MAX_DISPUTES = 6
_SEVERITIES = ("error", "warning", "info")


@collector_paused()
def examine(
    file: OnnxFile, inputs: Any = None, *, scan_weights: bool = False, run: bool = True
) -> Report:
    work = file.copy()
    name_nodes(work.model)
    order = {node.name: index for index, node in enumerate(all_nodes(work.model))}

    findings = _check_structure(work, file)
    about_constants, unread = constant_findings(work, scan_weights)
    engine = ShapeEngine(work)
    if name_equal_axes(work, engine):
        engine = ShapeEngine(work, engine)
    given = read_given(work, engine, inputs)
    findings += [*about_constants, *given.findings]
    run = run and not _has_error(findings)
    shapes, trial = _check_shapes_and_run(work, engine, given, run)
    findings += shapes.findings + _about_runtime(shapes.mended, trial)
    findings += [finding for rule in NODE_RULES for finding in rule(shapes.mended)]
    findings += missing_findings(shapes.asked)

    findings.sort(key=lambda f: (_SEVERITIES.index(f.severity), order.get(f.node, -1)))
    for finding in findings:
        if finding.severity == "error" and not finding.repairs:
            finding.repairs = equivalent_of(shapes.mended, finding.node)
            finding.suggestion = "" if finding.repairs else finding.suggestion
        if finding.repairs and not finding.suggestion:
            finding.suggestion = offer(file, *finding.repairs)
    unchecked, checked = _coverage(shapes.mended)
    if trial and not (trial.reply.loaded and trial.reply.stopped):  # unless it was only loaded
        checked = trial.reply.accepted
    status: Status = "passed" if checked else "inconclusive"
    return Report(
        "failed" if _has_error(findings) else status,
        file.path,
        findings,
        file.inputs,
        file.outputs,
        opsets_of(file.model),
        file.model.ir_version,
        shapes.asked.input_shapes,
        shapes.tried,
        _nodes(shapes.asked),
        [*unchecked[:1], *_not_run(trial, findings), *unchecked[1:], *unread],
    )


def _check_structure(work: OnnxFile, original: OnnxFile) -> list[Finding]:
    findings = []
    for rule in (lambda file: structure.duplicate_names(file, original.model), *FILE_RULES):
        for finding in rule(work):
            findings.append(finding)
            if finding.repairs:
                edits.apply(work, finding.repairs[0])
    if not any(finding.code == "undefined-value" for finding in findings):
        findings += structure.unused_nodes(work)
    return findings


def _check_shapes_and_run(
    file: OnnxFile, engine: ShapeEngine, given: Given, run: bool
) -> tuple[ShapeCheck, running.RealRun | None]:
    """Where inference and a real run disagree, the run wins, and the shapes are checked again."""
    trial = None
    for may_dispute in (*[run] * _MAX_DISPUTES, False):
        subject = Subject(file, engine, furthest_sizes(engine, given.sizes), given.shapes)
        if may_dispute and engine.leave_to_runtime(
            running.misjudged(subject.at(given.sizes), given)
        ):
            continue
        shapes = check_shapes(subject, given)
        if not run or _has_error(shapes.findings):
            return shapes, None
        progress.step("The shapes fit. Running the graph once in ONNX Runtime")
        latest = running.try_running(shapes.mended, given)
        trial = trial if trial and latest.reply.stopped else latest  # only a run clears a refusal
        if not engine.operators.types_everywhere and trial.is_in_untaken_branch:
            engine.operators.types_everywhere = True
        elif not engine.leave_to_runtime(trial.confirmed, refused=True):
            break
    return shapes, trial


def _about_runtime(subject: Subject, trial: running.RealRun | None) -> list[Finding]:
    if trial and not trial.reply.refusal:
        return []
    return running.kernel_findings(subject) or ([running.refusal_finding(trial)] if trial else [])


def _not_run(trial: running.RealRun | None, findings: list[Finding]) -> list[NotChecked]:
    if _has_error(findings) or (trial and trial.reply.accepted):
        return []
    why = "run=False" if trial is None else trial.reply.stopped or "see the warning"
    return [NotChecked("", f"whether it runs in ONNX Runtime: {why}")]


def _has_error(findings: list[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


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
            reason = "the file states no shape for this input; pass inputs="
            notes.insert(0, NotChecked(name, reason))
    vague = checked = 0
    for step in flow.home:
        facts = step.given(flow.inputs(step))
        known = all(fact.elements is not None or fact.container for fact in facts)
        vague += not known and step not in run.not_checked
        gives = flow.outputs(step)[:1]
        checked += known and step in flow.live and any(fact.shape is not None for fact in gives)
    if vague:
        notes.append(NotChecked("", f"{count(vague, 'node')} whose input sizes aren't all known"))
    unentered = sum(1 for _ in all_nodes(subject.file.model)) - len(flow.namesakes)
    if unentered > 0:
        reason = f"{count(unentered, 'node')} in branches and functions that don't run here"
        notes.append(NotChecked("", reason))
    return notes, bool(checked or (flow.home and not notes))
