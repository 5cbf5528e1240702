"""ONNX Runtime loads the graph and runs it once. It has the last word on what is a fault.

Its answer goes back to the shape engine, which from then on puts those nodes to the runtime. So
the cause of a refusal is searched for like that of any other fault. The runtime is also asked
which versions and kernels it has, since every release differs.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from kit.core import foreign_text
from kit.core.findings import Finding, Repair, Severity
from kit.core.limits import MAX_PROBE_BYTES
from kit.diagnosis import edits
from kit.diagnosis.causes.blame import stale_values
from kit.diagnosis.rules.shapes import Given
from kit.diagnosis.subject import Subject, finding_at, finding_on, offer
from kit.graph.onnx_file import OnnxFile
from kit.graph.probe.asking import Reply, ask, made_up, runtime_name, with_stand_ins
from kit.graph.shapes.facts import Fact, Inferred
from kit.graph.shapes.footprint import footprint_of
from kit.graph.shapes.operators import by_running, graph_of, refusal_of_types, steering
from kit.graph.shapes.program import Step
from kit.graph.walk import all_nodes, dtype_name, graphs_in, opsets_of, schema_of
from kit.render.blocks import count, listed

_SMALL = (4, 32)  # lengths at which a run is quick
_LARGE = (16384, 1024, 256)  # a window or a padding may need one of these
_OLDEST_OPSET = 7


@dataclass
class RealRun:
    subject: Subject
    reply: Reply
    has_real_data: bool = False

    @cached_property
    def step(self) -> Step | None:
        """Where it was refused. An inner node comes before its holder, and a crash names none."""
        steps = self.subject.flow.home if self.reply.refusal else {}
        named = foreign_text.nodes_named(self.reply.refusal)
        refused = (step for step in steps if _alone(self.subject, step).fault)
        return next(chain((step for step in steps if step.name in named), refused), None)

    @cached_property
    def is_fault(self) -> bool:
        """Whether it was refused, and not perhaps because of made-up numbers."""
        step, flow, said = self.step, self.subject.flow, self.reply.refusal
        if not step or not self.reply.loaded or self.has_real_data:
            return bool(said) and (not self.reply.loaded or self.has_real_data)
        sized = all(fact.elements is not None for fact in step.given(flow.inputs(step)))
        sized |= foreign_text.is_unsupported(said)  # a gap is there at any size
        indices = steering(flow.inputs(step), self.subject.run.not_checked.get(step, ""))
        is_free = sized and not step.bodies and flow.constants(step).keys() >= set(indices)
        return is_free or bool(_alone(self.subject, step).fault)

    @property
    def is_in_untaken_branch(self) -> bool:
        named = foreign_text.nodes_named(self.reply.refusal) - self.subject.flow.namesakes.keys()
        return bool(named) and any(n.name in named for n in all_nodes(self.subject.file.model))

    @property
    def alike(self) -> list[Step]:
        """The refused node, and all that do the same."""
        signature = self.step and self.step.signature
        return [step for step in self.subject.flow.home if step.signature == signature]

    @property
    def confirmed(self) -> list[Step]:
        """`alike`, if the node is refused by itself too, for something other than a gap."""
        step = self.step if self.is_fault and not (self.reply.lacks_node or self.is_valid) else None
        return self.alike if step and _alone(self.subject, step).fault else []

    @property
    def is_valid(self) -> bool:
        """Whether the node follows onnx's schema, and the runtime says that it lacks something."""
        if not (step := self.step) or not (schema := step.schema):
            return False
        words = [(key, word) for key, word in step.attributes.items() if isinstance(word, bytes)]
        return foreign_text.is_unsupported(self.reply.refusal) and all(
            word.decode(errors="replace") in f"{schema.attributes[key].description} {schema.doc}"
            for key, word in words
        )


def try_running(subject: Subject, given: Given) -> RealRun:
    """The dynamic axes that the user gave no size get any with which the graph runs."""
    branches, refused = any(node.op_type == "If" for node in all_nodes(subject.file.model)), []
    for sized in _sizes_to_run(subject, given.sizes):
        trial = _run(sized, given, 1)
        # Zeros are a second chance, and may take an If's other branch.
        if trial.reply.loaded and not trial.reply.stopped and (branches or trial.reply.refusal):
            both = trial, _run(sized, given, 0)
            trial = min(both, key=lambda t: (not (branches and t.is_fault), bool(t.reply.refusal)))
        if not (trial.reply.loaded and trial.reply.refusal):
            return trial
        refused.append(trial)
    if not refused:
        return _only_loaded(subject, "at these sizes it would take too much memory")
    # A size may be wrong for one node, so the run that got furthest tells most.
    best = max(refused, key=lambda t: t.subject.flow.order[t.step] if t.step else -1)
    best.is_fault &= all(
        t.is_fault or t.reply == best.reply for t in refused if t.step is best.step
    )
    return best


def _sizes_to_run(subject: Subject, wanted: Mapping[str, int]) -> Iterator[Subject]:
    subject = subject if subject.at(wanted).run.faults else subject.at(wanted)
    free = {name: at for name, at in subject.engine.axes.items() if name not in wanted}

    def at(length: int | None) -> Subject:
        sizes = {name: length or subject.sizes[name] for name in free}
        return subject.at(sizes | {name: 1 for name in free if free[name][0][1] == 0})

    seen = []
    for options in (map(at, (*_SMALL, None)), [subject], map(at, _LARGE)):
        fitting = (option for option in options if not option.run.faults and _has_room(option))
        if (option := next(fitting, None)) and option.sizes not in seen:
            seen.append(option.sizes)
            yield option


def _has_room(subject: Subject) -> bool:
    return footprint_of(subject.run).bytes <= MAX_PROBE_BYTES


def _run(subject: Subject, given: Given, fill: int, optimise: bool = True) -> RealRun:
    feeds = {name: _feed(fact, given.data.get(name), fill) for name, fact in subject.inputs.items()}
    if any(feed is None for feed in feeds.values()):
        return _only_loaded(subject, "an input has no known shape")
    model, stand_ins = with_stand_ins(subject.file)
    reply = ask(model, feeds | stand_ins, optimise=optimise)
    if optimise and reply.refusal:  # the optimiser renames nodes
        blamed = reply._replace(refusal=f"with its optimiser on, {reply.refusal}")
        reply = plain if (plain := ask(model, feeds | stand_ins)).refusal else blamed
    return RealRun(subject, reply, not stand_ins and given.data.keys() >= feeds.keys())


def _only_loaded(subject: Subject, why: str) -> RealRun:
    reply = ask(with_stand_ins(subject.file)[0])
    return RealRun(subject, reply._replace(stopped=why) if reply.accepted else reply)


def _feed(fact: Fact, data: np.ndarray | None, fill: int) -> Any:
    if data is not None and data.shape == fact.shape:
        return data
    kind = fact.to_type()
    kind = kind.optional_type.elem_type if kind.HasField("optional_type") else kind
    is_list = kind.HasField("sequence_type")
    fact = Fact.of_type(kind.sequence_type.elem_type if is_list else kind)
    return None if fact.elements is None else made_up(fact, fill, is_list)


def _alone(subject: Subject, step: Step) -> Inferred:
    """What the runtime makes of one step, by itself."""
    flow, reason = subject.flow, subject.run.not_checked.get(step, "")
    inferred = Inferred(flow.outputs(step), not_checked=reason)
    return (
        inferred if step.bodies or step.constant else by_running(step, flow.inputs(step), inferred)
    )


def misjudged(subject: Subject, given: Given) -> list[Step]:
    """Where shapes seem not to fit, the nodes that inference got wrong, going by a run."""
    flow, run = subject.flow, subject.run
    suspects = [fault.step for fault in run.faults[:1] if fault.step.op != "Loop"]  # may never end
    suspects += [value.step for value in stale_values(run)][:1]
    if not suspects or not _has_room(subject):
        return []
    if not (trial := _run(subject, given, 1, optimise=False)).reply.accepted:
        named = foreign_text.nodes_named(trial.reply.refusal)
        return [] if named <= {fault.step.name for fault in run.faults} else trial.confirmed
    answers = ((s, _alone(subject, s)) for s in flow.upstream(suspects[0]) if isinstance(s, Step))
    return [s for s, answer in answers if not answer.fault and answer.outputs != flow.outputs(s)]


def refusal_finding(trial: RealRun) -> Finding:
    """For a refusal that no other rule explains."""
    file, said = trial.subject.file, foreign_text.runtime_says(trial.reply.refusal)
    message = f"{runtime_name()} can't {'run' if trial.reply.loaded else 'load'} it: {said}"
    # The runtime also loads the branches that aren't taken here.
    named = {trial.step and trial.step.name, *foreign_text.nodes_named(trial.reply.refusal)}
    finding = finding_on(file.path.name, "runtime-refuses", message)
    for node in (node for node in all_nodes(file.model) if node.name in named):
        finding = finding_at(node, finding.code, message)  # the innermost comes last
    if not trial.is_fault:
        finding.severity = "warning"
        finding.reason = "the inputs were made up, and their numbers or sizes may be the cause"
        finding.suggestion = "pass real data as inputs="
    elif trial.is_valid:
        finding.code = "runtime-lacks"
        more = f" ({count(len(trial.alike), 'such node')} in all)" * (len(trial.alike) > 1)
        finding.reason = f"the node is valid ONNX, and this runtime lacks it{more}"
        finding.suggestion = "write it in another form, or use a runtime that has this one"
    return finding


def _loads(ir: int, domain: str, version: int) -> bool:
    graph = graph_of(helper.make_node("Identity", ["x"], ["y"]), [Fact(TensorProto.FLOAT)])
    imports = [helper.make_opsetid(*opset) for opset in {"": 13, domain: version}.items()]
    is_old = 3 <= ir <= 9 and 7 <= version <= 19 and not domain  # no need to wait for an answer
    return is_old or not ask(helper.make_model(graph, opset_imports=imports, ir_version=ir)).refusal


def version_findings(file: OnnxFile) -> list[Finding]:
    model, name, findings = file.model, file.path.name, []
    if model.ir_version < 3 or not _loads(model.ir_version, "", 13):
        newest = next(ir for ir in range(onnx.IR_VERSION + 4, 2, -1) if _loads(ir, "", 13))
        both = min(newest, onnx.IR_VERSION)  # on Colab, onnx is older than the runtime
        reads = f"{runtime_name()} reads 3 to {newest}"
        message = f"the file has IR version {model.ir_version}, and {reads}"
        repair = Repair(f"set the IR version to {both}", [edits.set_ir_version(both)])
        findings.append(finding_on(name, "ir-version", message, repairs=[repair]))
    opsets = opsets_of(model)
    if "" not in opsets and any(node.domain in ("", "ai.onnx") for node in model.graph.node):
        findings.append(finding := finding_on(name, "opset-version", "the file states no opset"))
        finding.suggestion = "add the opset that it was written for to opset_import"
    for domain, version in opsets.items():
        if domain in ("", "ai.onnx.ml") and not _loads(8, domain, version):
            findings.append(_too_new(file, domain, version))
    nodes = [node for graph in graphs_in(model.graph) for node in graph.node]
    strays = {n.domain: n for n in reversed(nodes) if n.domain not in ("", "ai.onnx", *opsets)}
    return findings + [_not_imported(node) for node in strays.values()]


def _not_imported(node: NodeProto) -> Finding:
    message = f'the file doesn\'t import its domain "{node.domain}"'
    version = _since(node.op_type, node.domain, 3) or 1  # ai.onnx.ml deprecates much after 3
    repair = Repair(f'import "{node.domain}"', [edits.set_opset(node.domain, version)])
    # The runtime takes its own domains for granted, and other tools don't.
    is_own = node.domain.startswith(("com.microsoft", "ai.onnx"))
    severity: Severity = "warning" if is_own else "error"
    return finding_at(node, "missing-domain", message, severity=severity, repairs=[repair])


def _too_new(file: OnnxFile, domain: str, version: int) -> Finding:
    start = min(version, onnx.defs.onnx_opset_version() + 4)
    newest = next((v for v in range(start, 0, -1) if _loads(8, domain, v)), 1)
    message = f"{domain or 'the'} opset is {version}, and {runtime_name()} reads up to {newest}"
    finding = finding_on(file.path.name, "opset-version", message)
    used = {n.op_type for n in all_nodes(file.model) if n.domain in (domain, domain or "ai.onnx")}
    if all(_since(op, domain, version) == _since(op, domain, newest) for op in used):
        words = f"state opset {newest}, in which the same operators mean the same"
        return replace(finding, repairs=[Repair(words, [edits.set_opset(domain, newest)])])
    convert = f"kit.fix({file.in_code}, opset={newest})"
    return replace(finding, suggestion=f"upgrade onnxruntime, or convert it:  {convert}")


def _since(op: str, domain: str, version: int) -> int | None:
    return getattr(schema_of(op, version, domain), "since_version", None)


def kernel_findings(subject: Subject) -> list[Finding]:
    flow, faulty = subject.flow, {fault.step for fault in subject.run.faults}
    lacking: dict[tuple[str, str], list[Step]] = defaultdict(list)  # by code, and type or operator
    refusals: dict[Any, str] = {}
    for step in flow.home:
        if step.bodies or step.op == "Constant" or step in faulty:
            continue
        facts, results = flow.inputs(step), flow.outputs(step)
        is_standard = onnx.defs.has(step.node.op_type, step.domain)
        known = all(fact.has_type for fact in step.given(facts))
        if is_standard and not (known and step.opsets.get(step.domain)):
            continue
        # To ask whether an operator exists, any type will do.
        facts = facts if known else (Fact(TensorProto.FLOAT),) * len(facts)
        if (key := (step.signature, *(fact.dtype for fact in facts))) not in refusals:
            refusals[key] = refusal_of_types(step, facts)
        if foreign_text.lacks_operator(refusals[key]):
            code = "operator-not-in-opset" if is_standard else "unknown-operator"
            lacking[code, step.op].append(step)
        elif known and foreign_text.lacks_kernel(refusals[key]):
            dtype = (*facts, *results)[step.op == "Where"].dtype
            lacking["no-kernel", dtype_name(dtype)].append(step)
    return [_lacking(subject, code, what, steps) for (code, what), steps in lacking.items()]


def _lacking(subject: Subject, code: str, what: str, steps: list[Step]) -> Finding:
    step = steps[0]
    version = step.opsets.get(step.domain, 0)
    more = f" ({count(len(steps), 'node')} in all)" * (len(steps) > 1)
    if code == "unknown-operator":
        message = f"neither onnx nor {runtime_name()} knows {what}, so it is not checked{more}"
        suggestion = "register the library that implements it, or export with standard operators"
        return finding_at(step.node, code, message, severity="warning", suggestion=suggestion)
    if code == "operator-not-in-opset":
        later = range(version + 1, onnx.defs.onnx_opset_version() + 1)
        exists = _since(step.node.op_type, step.domain, version)
        first = next((v for v in later if _since(step.node.op_type, step.domain, v)), None)
        reason = f"it was removed in opset {exists}" if exists else f"it came in opset {first}"
        suggestion = "export again at the opset that you need. Editing the number converts no node"
        message = f"opset {version} has no {what}{more}"
        return finding_at(step.node, code, message, reason=reason, suggestion=suggestion)
    ops = listed(list(dict.fromkeys(other.op for other in steps))[:5])
    message = f"{runtime_name()} has no CPU kernel for {ops} on {what} in opset {version}{more}"
    casts = [_cast_around(subject, other, what) for other in {s.name: s for s in steps}.values()]
    if all(casts):
        words = f"compute {count(len(casts), 'node')} in another type, between Casts"
        repair = Repair(words, [edit for cast in casts for edit in cast])
        other_way = "\nor call model.float(), and export again" * (what == "float64")
        finding = finding_at(step.node, code, message, reason=_type_origin(subject, step, what))
        finding.suggestion, finding.repairs = offer(subject.file, repair) + other_way, [repair]
        return finding
    suggestion = "use another operator, opset or type, or a runtime that has this one"
    if version < _OLDEST_OPSET:
        suggestion = f"convert it:  kit.fix({subject.file.in_code}, opset=13)"
    return finding_at(step.node, code, message, suggestion=suggestion)


def _cast_around(subject: Subject, step: Step, dtype: str) -> list[Any]:
    facts, results = subject.flow.inputs(step), subject.flow.outputs(step)
    wider = [TensorProto.FLOAT] if "float" in dtype else [TensorProto.INT32, TensorProto.INT64]
    if dtype in ("int64", "uint64", "uint32"):
        wider = [TensorProto.INT64] * (dtype == "uint32")  # anything else would lose digits
    inputs = [index for index, fact in enumerate(facts) if dtype_name(fact.dtype) == dtype]
    outputs = [(i, fact.dtype) for i, fact in enumerate(results) if dtype_name(fact.dtype) == dtype]
    for other in wider:
        cast = [Fact(other) if index in inputs else fact for index, fact in enumerate(facts)]
        if inputs and not refusal_of_types(step, cast):
            before = [edits.cast_input(step.name, index, other) for index in inputs]
            return before + [edits.cast_output(step.name, *output) for output in outputs]
    return []


def _type_origin(subject: Subject, step: Step, dtype: str) -> str:
    for origin in subject.flow.upstream(step):
        if isinstance(origin, str):
            if dtype_name(subject.inputs[origin].dtype) == dtype:
                return f'the {dtype} comes from the input "{origin}"'
        elif origin.op == "Cast" and dtype_name(origin.attributes.get("to", 0)) == dtype:
            return f'the {dtype} comes from Cast "{origin.name}"'
    return ""
