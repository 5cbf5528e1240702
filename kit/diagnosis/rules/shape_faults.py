"""Shapes and types that disagree at an operator, or with those stored, each traced to its cause."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, cast

from kit.core import foreign_text
from kit.core.findings import Finding, Repair
from kit.core.specs import shape_text
from kit.diagnosis import edits
from kit.diagnosis.causes.blame import Inquiry, Stale, runners_up, stale_values
from kit.diagnosis.causes.candidates import Candidate
from kit.diagnosis.causes.usual import WINDOWS, Window, settings_of
from kit.diagnosis.subject import Subject, finding_at, label, offer
from kit.graph.editor import Editor
from kit.graph.shapes.facts import Fact
from kit.graph.shapes.flow import Origin
from kit.graph.shapes.program import Step
from kit.graph.shapes.propagation import Change, Fault, ShapeEngine
from kit.graph.shapes.sizes import furthest_sizes
from kit.graph.walk import dtype_name
from kit.render.blocks import count

_MAX_TRACED = 25
_MAX_RUNNERS_UP = 4
_LIKELY = 3  # in cost. Parting the branches by a broadcast takes more
_FAR_FETCHED = 2.3  # in effort
_JOINS = ("Concat", "Add", "Sub", "Mul", "Div", "Sum", "Mean", "Max", "Min", "Where", "Pow")
_UNDOES_A_SLIP = 0.6  # below this effort, a change makes an odd node like the others


def shape_findings(subject: Subject) -> tuple[list[Finding], Subject]:
    """Also gives the subject as it is after the best repair of each fault."""
    findings: dict[tuple[str, str], Finding] = {}  # by cause and code
    reported: set[str] = set()
    stale_before = {value.name for value in stale_values(subject.run)}
    while fault := next((f for f in subject.run.faults if f.step.name not in reported), None):
        reported.add(fault.step.name)
        found = Inquiry(subject, fault.step).explanations() if len(findings) < _MAX_TRACED else []
        finding = explain(subject, fault, found) if found else _untraced(subject, fault)
        same = findings.setdefault((finding.cause, finding.code), finding)
        if same is not finding and same.repairs and finding.repairs:
            same.repairs[0].edits += finding.repairs[0].edits
        if found:
            subject = _after(subject, found[0])
            if subject.run.faults and subject.engine.axes:  # the fault hid which sizes work
                resized = subject.at(furthest_sizes(subject.engine, subject.sizes))
                subject = subject if resized.run.faults else resized
    mended = [finding for finding in findings.values() if finding.repairs]
    if mended and any(value.name not in stale_before for value in stale_values(subject.run)):
        for repair in mended[-1].repairs:
            repair.edits.append(edits.refresh_shapes())
    return list(findings.values()), subject


def slip_behind(trial: Subject, others: list[Subject]) -> Finding | None:
    """For branches that meet at a few sizes only: one change that lets them meet at the others."""
    fault = trial.run.faults[0]
    held = trial.flow.constants(fault.step).values()
    if fault.step.op not in _JOINS or any(fact.elements != 1 for fact in held):
        return None
    likely = (c for c in Inquiry(trial, fault.step).explanations() if c.cost < _LIKELY)
    likely = (candidate for candidate in likely if candidate.changes)
    found = [c for c in likely if not any(s.engine.rerun(s.run, c.changes).faults for s in others)]
    return explain(trial, fault, found) if found else None


def _after(subject: Subject, best: Candidate) -> Subject:
    file = subject.file.copy()
    if best.repairs and best.repairs[0].edits:
        edits.apply(file, best.repairs[0])
    elif best.changes:
        # Weights of the right size, with no numbers in them, let the rest of the graph be checked.
        editor, change = Editor(file), best.changes[0]
        node = editor.node(change.step.name)
        for index, fact in cast(dict[int, Any], change.inputs).items():
            node.input[index] = name = editor.new_name(node.input[index])
            dims = [size or 0 for size in fact.shape]
            file.model.graph.initializer.add(name=name, data_type=fact.dtype, dims=dims)
    reshaped = {n: f for n, f in best.inputs.items() if f.shape != subject.inputs[n].shape}
    shapes = subject.shapes | {n: tuple(s or 0 for s in f.shape or ()) for n, f in reshaped.items()}
    return Subject(file, ShapeEngine(file, subject.engine), subject.sizes, shapes)


def _finding(subject: Subject, fault: Fault, cause: Origin) -> Finding:
    step, message = fault.step, fault.message
    code = "reshape-impossible" if step.op == "Reshape" else "shape-misfit"
    if fault.kind == "definition":
        code = "malformed-node"
    elif fault.kind == "type":
        code, dtypes = "type-mismatch", [dtype_name(f.dtype) for f in fault.inputs if f.dtype]
        if refused := foreign_text.refused_type(message):
            message = f"it takes no {refused} there (inputs: {', '.join(map(str, fault.inputs))})"
        elif foreign_text.types_disagree(message) and len(set(dtypes)) > 1:
            message = " meets ".join(dict.fromkeys(dtypes))
    elif step.op in _JOINS and len(step.inputs) - len(subject.flow.constants(step)) > 1:
        code = "branch-shapes-differ"
    return subject.blame(cause, step, code, message)


def explain(subject: Subject, fault: Fault, found: list[Candidate]) -> Finding:
    best, others = found[0], runners_up(*found)
    repairs = [repair for repair in best.repairs if repair.edits]
    finding = replace(_finding(subject, fault, best.cause), **best.wording)
    for change in best.changes:
        finding.reason = describe(subject, change, fault.step)
        finding.suggestion = "" if repairs else f"export again, and {best.repairs[0].description}"
    lines = [finding.suggestion, offer(subject.file, *repairs) if repairs else ""]
    lines += [f"also fits: {repair.description}" for repair in others[:_MAX_RUNNERS_UP]]
    for repair in repairs:
        repair.doubt = repair.doubt or _doubt_about(best, others)
    if others and repairs:
        lines.append("these may give other numbers; pass reference= to kit.fix to settle it")
        repairs += [repair for repair in others if repair.edits]
    return replace(finding, suggestion="\n".join(filter(None, lines)), repairs=repairs)


def _doubt_about(best: Candidate, others: list[Repair]) -> str:
    """Why the best repair may be wrong, even if no other one can be made."""
    for other in (other for other in others if other.rival and not other.edits):
        return f"it may as well be right to {other.description}, which no tool can do"
    unusual = "the repair fits, but it is an unusual one, so the fault may lie elsewhere"
    return unusual if best.effort > _FAR_FETCHED else ""


def describe(subject: Subject, change: Change, symptom: Step) -> str:
    """What the blamed node does now."""
    step = change.step
    facts, result = subject.flow.inputs(step), subject.flow.outputs(step)[0]
    distance = len(subject.flow.path(step, symptom)) - 1
    who = label(step.node) + (f", {count(distance, 'node')} earlier," if distance else "")
    if step.op == "Cast" and "to" in change.attributes:
        return f"{who} casts to {dtype_name(result.dtype)}"
    for index, new in list(change.inputs.items())[:1]:
        old, is_constant = facts[index], index in subject.flow.constants(step)
        if isinstance(new, Fact) and new.dtype != old.dtype:
            what = "the constant " * is_constant
            return f'{who} reads {what}"{step.inputs[index]}", which is {dtype_name(old.dtype)}'
        if isinstance(new, Fact) and is_constant:
            return f"{who} has a constant of shape {shape_text(old.shape)}"
    before, after, settings = facts[0].shape, result.shape, _settings(step, facts)
    if after is None:
        return f"{who} gets {shape_text(before)}{settings and ', and has '}{settings}"
    verb = f"turns {shape_text(before)} into {shape_text(after)}"
    if step.op in WINDOWS and before and result.elements and facts[0].elements:
        was, now = shape_text(before[2:]), shape_text(after[2:])
        verb = "shrinks {} to {}" if (after[-1] or 0) < (before[-1] or 0) else "turns {} into {}"
        verb = f"leaves {was} as it is" if was == now else verb.format(was, now)
    return f"{who} {verb}{settings and ': '}{settings}"


def _settings(step: Step, facts: tuple[Fact, ...]) -> str:
    if step.op in WINDOWS:
        group = step.attributes.get("group", 1)
        return f"{Window.of(step, facts)}{f', group {group}' * (group != 1)}"
    settings = settings_of(step, facts)
    return ", ".join(f"{name}={list(v) if isinstance(v, tuple) else v}" for name, v in settings)


def _untraced(subject: Subject, fault: Fault) -> Finding:
    """No single change fits. Stored shapes may still show where things first go wrong."""
    step, upstream = fault.step, subject.flow.upstream(fault.step)
    given = [f'"{n}" {fact}' for n, fact in zip(step.inputs, fault.inputs, strict=False) if n]
    cause, reason = step, f"{label(step.node)} gets {', '.join(given) or 'no input'}"
    if value := next((v for v in stale_values(subject.run) if v.step in upstream), None):
        cause = value.step
        reason = f"{label(cause.node)} gives {value.found}, and the file says {value.stated}"
    advice = "no single small change repairs it. Correct the model, and export it again"
    return replace(_finding(subject, fault, cause), reason=reason, suggestion=advice)


def stale_findings(subject: Subject, among: Collection[str], sizes_given: bool) -> list[Finding]:
    """One finding for the stale values named in `among`: one edit leaves many of them."""
    stale = [v for v in stale_values(subject.run) if v.name in among and _matters(subject, v)]
    if not stale:
        return []
    first, step = stale[0], stale[0].step
    outputs = [v for v in stale if v.run is subject.run and v.name in v.run.program.outputs]
    retyped = [edits.declare(v.name, v.found.dtype, None) for v in outputs if v.in_type]
    refresh = Repair("store the shapes that the graph gives", [*retyped, edits.refresh_shapes()])
    what = "output" if first in outputs else "value"
    says = f'the file says that the {what} "{first.name}" is {first.stated}'
    message = f"{says}, and it is {first.found}"
    if stale[1:]:
        message += f" ({count(len(stale) - 1, 'later value')} too)"
    cause, repairs = step, [refresh]
    reason = f"{label(step.node)}, or what leads to it, changed after the shapes were stored"
    if not first.in_type and not subject.run.faults:
        pairs = zip(first.stated.shape or (), first.found.shape or (), strict=False)
        inquiry = Inquiry(subject, step, [(a, b) for a, b in pairs if a and b and a != b])
        found = [candidate for candidate in inquiry.explanations() if candidate.agrees]
        for best in (best for best in found[:1] if best.changes and best.repairs[0].edits):
            if best.effort < _UNDOES_A_SLIP:
                others = [repair for repair in runners_up(*found) if repair.edits]
                cause, repairs = best.changes[0].step, [*best.repairs, *others, refresh]
                reason = describe(subject, best.changes[0], step)
            else:
                repairs.append(replace(best.repairs[0], rival=True))
    # Runtimes only warn about an output's size, and the sizes tried here were nobody's wish.
    harmless = stale == outputs and not retyped and subject.engine.axes and not sizes_given
    if harmless and repairs[1:]:  # but a node may be to blame for one that is wrong at any size
        harmless = not any(stale_values(subject.engine.run(subject.engine.inputs_at({}))))
    finding = subject.blame(cause, step, "stale-shapes", message, reason=reason, repairs=repairs)
    return [replace(finding, severity="warning") if harmless and cause is step else finding]


def _matters(subject: Subject, value: Stale) -> bool:
    """Runtimes take a scalar for a list of one number, or the reverse, as a subgraph's result."""
    single = value.stated.elements == value.found.elements == 1
    return value.in_type or value.run is subject.run or not single


def missing_findings(subject: Subject) -> list[Finding]:
    run = subject.run
    stored = {name for name, fact in run.program.declared.items() if fact.shape is not None}
    known = {name for name, fact in run.facts.items() if fact.shape is not None} - stored
    bare = [step for name, step in run.program.producers.items() if name in known]
    bare = [step for step in bare if not step.constant]
    if not bare:
        return []
    repair = Repair("store every shape", [edits.store_missing_shapes()])
    message = f"no shape is stored for its result ({count(len(bare), 'value')} in all)"
    reason = "the exporter left them out. Runtimes don't mind; converters may fail on None"
    finding = finding_at(bare[0].node, "missing-shapes", message, reason=reason, repairs=[repair])
    return [replace(finding, severity="warning")]
