"""Blame by counterfactual: which single small change makes a fault go away?

What the file says about its own shapes, held against what the graph computes, is the evidence.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from onnx import TensorProto

from kit.core.findings import Repair
from kit.core.specs import shape_text
from kit.diagnosis.causes.candidates import Candidate, clashes, shape_candidates, type_candidates
from kit.diagnosis.causes.input_changes import InputChanges
from kit.diagnosis.causes.usual import Habits, scrambles
from kit.diagnosis.causes.values import Pairs
from kit.diagnosis.subject import Subject
from kit.graph.shapes.facts import UNKNOWN, Fact, shapes_differ
from kit.graph.shapes.operator_rules import ELEMENTWISE
from kit.graph.shapes.program import Program, Step
from kit.graph.shapes.propagation import Change, Fault, Run
from kit.graph.storing.stored_shapes import inferred_by_onnx
from kit.graph.walk import dims_of, dtype_name

_CLOSE = 1.5  # in cost, for a runner-up
_CLEAR_LEAD = 0.75  # in cost. A convention, such as padding a pool at its end, is worth more
_FAULT_PENALTY = 4.0
_MAX_SUSPECTS = 300
_MAX_RUNNERS_UP = 8
_WRAPPERS = ("Unsqueeze", "Concat", "Identity")


class Inquiry:
    """About one fault. With no fault, about stated shapes that go wrong at `symptom`."""

    def __init__(self, subject: Subject, symptom: Step, pairs: Pairs = ()) -> None:
        self.subject, self.symptom, self.flow = subject, symptom, subject.flow
        self.evidence, self.habits = Evidence(subject), Habits(self.flow)
        self.old_faults = {fault.step: fault for fault in subject.run.faults}
        self.fault = fault = self.old_faults.get(symptom)
        self.about_types = fault is not None and fault.kind == "type"
        self.pairs = clashes(fault) if fault else pairs
        self.upstream = self.flow.upstream(symptom)
        # The types that meet at the fault, and the float type that most of the graph computes in.
        self.present = [fact.dtype for fact in self.flow.inputs(symptom) if fact.dtype]
        dtypes = Counter(fact.dtype for fact in subject.run.facts.values()).most_common()
        self.usual = next((d for d, _ in dtypes if "float" in dtype_name(d)), TensorProto.FLOAT)
        self._best = float("inf")

    def explanations(self) -> list[Candidate]:
        """Those that clear the fault, best first."""
        return sorted([*self._on_nodes(), *self._on_inputs()], key=lambda found: found.cost)

    def _on_nodes(self) -> Iterator[Candidate]:
        steps = [s for s in self.upstream if isinstance(s, Step) and not (s.bodies or s.constant)]
        if not self.about_types:
            # A constant that is only wrapped up on its way is changed at the node that reads it.
            live = {*self.flow.live, self.symptom}
            steps = [step for step in steps if step in live or step.op not in _WRAPPERS]
        stale = [v.step for v in stale_values(self.subject.run) if v.step in self.upstream]
        trials, suspects = [], 0
        for distance, step in enumerate(dict.fromkeys((*stale[:1], *steps))):
            groups = []
            # Lists of the wrong length, or absurd numbers, are no small slip.
            with suppress(ArithmeticError, LookupError, ValueError):
                groups = [] if step.bodies else self._by_outcome(step, 1e-4 * distance)
            trials += groups
            if (suspects := suspects + bool(groups)) >= _MAX_SUSPECTS:
                break
        for best, *others in sorted(trials, key=lambda group: group[0].effort):
            if best.effort > self._best + _CLOSE:  # too unlikely even for a runner-up
                break
            (change,) = best.changes
            calls = self.flow.namesakes[change.step.name]
            if run := self._try([replace(change, step=step) for step in calls], {}):
                yield (best := self._scored(best, run))
                # These give the same shapes, so the run stands for them too.
                for other in (other for other in others if other.effort < best.effort + _CLOSE):
                    cost = best.cost + other.effort - best.effort
                    yield replace(other, cost=cost, agrees=best.agrees)

    def _by_outcome(self, step: Step, extra_effort: float) -> list[list[Candidate]]:
        """A step's candidates, the likeliest first, grouped by what the step then gives."""
        facts, now = self.flow.inputs(step), self.flow.outputs(step)
        groups: dict[tuple[Fact, ...], dict[str, Candidate]] = defaultdict(dict)
        is_ranked = step in self.flow.live and step.op != "Cast"
        before = self.habits.oddness(step, step, facts) if is_ranked else 0
        for candidate in sorted(self._candidates(step), key=lambda candidate: candidate.effort):
            (change,) = candidate.changes
            outcome = self.subject.engine.outcome(change, facts)
            if outcome.fault or outcome.outputs in ((), now):
                continue
            changed = change.changed_step, change.changed_facts(facts)
            after = self.habits.oddness(step, *changed) if is_ranked else 0
            candidate.effort += after - before + extra_effort
            groups[outcome.outputs].setdefault(candidate.repairs[0].description, candidate)
        return [sorted(group.values(), key=lambda one: one.effort) for group in groups.values()]

    def _candidates(self, step: Step) -> Iterator[Candidate]:
        if step in self.subject.run.not_checked and not self.flow.outputs(step)[0].shape:
            return
        # onnx words some faults of type as faults of shape, and the reverse.
        fails = self.fault is not None and step is self.symptom
        if fails or (self.fault and step.op == "Cast"):
            yield from type_candidates(step, self.flow, self.present, self.usual)
        if fails or not self.about_types:
            yield from shape_candidates(step, self.habits, self.pairs, fails)

    def _on_inputs(self) -> Iterator[Candidate]:
        for name in (origin for origin in self.upstream if isinstance(origin, str)):
            port, dtypes = InputChanges(self.subject, name), [*self.present, self.usual]
            sizes = port.shapes(self.pairs, self._passes) if self._best > 0.5 else ()
            changes = port.types(dtypes) if self.about_types else sizes
            yield from (self._scored(c, run) for c in changes if (run := self._try([], c.inputs)))

    def _passes(self, inputs: dict[str, Fact]) -> bool:
        """With sizes, a fault that moves further down is the same fault."""
        run = self._try([], inputs, strict=True)
        return run is not None and not self._only_by_broadcast(run)

    def _try(
        self, changes: list[Change], inputs: dict[str, Fact], strict: bool = False
    ) -> Run | None:
        """The run, if the fault is gone and none comes before it. `strict`: nor after it."""
        order = self.flow.order

        def is_fatal(fault: Fault) -> bool:
            early = order.get(fault.step, 0) < order[self.symptom]
            new = fault.step not in self.old_faults
            counts = early or (strict and fault.kind == "shape")
            return fault.step is self.symptom or (new and counts) or not self.fault

        run = self.subject.engine.rerun(self.subject.run, changes, inputs, give_up=is_fatal)
        return None if any(map(is_fatal, run.faults)) else run

    def _scored(self, candidate: Candidate, run: Run) -> Candidate:
        cost = candidate.effort + 2.5 * self._only_by_broadcast(run) + 1.2 * self._scrambles(run)
        penalty, agrees = self.evidence.against(run)
        if candidate.wording.get("code") == "input-size" and self._outputs_follow(candidate, run):
            penalty = max(penalty - 2.4, 0)
        if run.faults:
            # Another fault may lie ahead. The later it comes, the likelier it is its own.
            first = self.flow.order.get(run.faults[0].step, 0) / len(self.flow.order)
            penalty += _FAULT_PENALTY + 2 * (1 - 1 / len(run.faults)) + 2 * (1 - first)
        self._best = min(self._best, cost + penalty)
        return replace(candidate, cost=cost + penalty, agrees=agrees)

    def _scrambles(self, run: Run) -> bool:
        """Whether a Reshape that the change reaches fits only by its count of numbers."""
        reshapes = (step for step in run.program.steps if step.op == "Reshape")
        ends = ((*step.inputs[:1], *step.outputs[:1]) for step in reshapes)
        changed = (run.of(names) for names in ends if run.of(names) != self.subject.run.of(names))
        return any(scrambles(*pair) for pair in changed if pair[1:])

    def _outputs_follow(self, candidate: Candidate, run: Run) -> bool:
        """Whether the outputs state the input's own size, so that they were edited with it."""
        name, stated = str(candidate.cause), self.evidence.stated
        outputs = ((stated[output], *run.of([output])) for output in run.program.outputs)
        pairs = (self.subject.inputs[name], candidate.inputs[name]), *outputs
        (before, after), *others = ([(fact.shape or ())[2:] for fact in pair] for pair in pairs)
        return before != after and [before, after] in others

    def _only_by_broadcast(self, run: Run) -> bool:
        """Sizes that clashed can also be parted by shrinking one of them to 1."""
        if not self.fault or self.symptom.op not in (*ELEMENTWISE, "Expand"):
            return False
        program = self.flow.home[self.symptom].program
        home = next((inner for inner in run.walk() if inner.program is program), run)
        after = [fact.shape or () for fact in home.of(self.symptom.inputs)]
        before = [fact.shape or () for fact in self.fault.inputs]
        if list(map(len, after)) != list(map(len, before)):
            return False
        for axis in range(-1, -1 - max(map(len, before)), -1):
            old, new = ({s[axis] for s in shapes if len(s) >= -axis} for shapes in (before, after))
            if 1 not in old and len(old) > 1 and 1 in new and len(new) > 1:
                return True
        return False


def runners_up(best: Candidate, *others: Candidate) -> list[Repair]:
    """The repairs of the others, with those marked that come close to the best."""
    repairs: dict[str, Repair] = {}
    for other in (other for other in others if other.cost <= best.cost + _CLOSE):
        if other.changes or best.changes:  # else the finding names the input's other sizes
            given = (f'give "{n}" the shape {shape_text(f.shape)}' for n, f in other.inputs.items())
            repair = (*other.repairs, Repair(" and ".join(given)))[0]
            is_close = other.cost < best.cost + _CLEAR_LEAD
            repairs.setdefault(repair.description, replace(repair, rival=is_close))
    return list(repairs.values())[:_MAX_RUNNERS_UP]


class Stale(NamedTuple):
    name: str
    stated: Fact
    found: Fact
    run: Run

    @property
    def step(self) -> Step:
        return self.run.program.producers[self.name]

    @property
    def in_type(self) -> bool:
        return len({self.stated.dtype, self.found.dtype} - {0}) > 1


def contradicts(stated: Fact, found: Fact) -> bool:
    other_type = stated.dtype and found.dtype and stated.dtype != found.dtype
    return bool(other_type) or shapes_differ(stated.shape, found.shape)


def stale_values(run: Run) -> Iterator[Stale]:
    """In running order, the main graph first."""
    for inner in run.walk():
        declared = inner.program.declared
        for name in inner.program.producers:
            if name in declared and contradicts(declared[name], inner.facts.get(name, UNKNOWN)):
                yield Stale(name, declared[name], inner.facts[name], inner)


def with_named_sizes(program: Program, sizes: Mapping[str, int]) -> dict[str, Fact]:
    """The main graph's stated values, where a size named after an input's axis has its number."""
    stated = {}
    for value in (*program.graph.value_info, *program.graph.output):
        fact, dims = program.declared[value.name], dims_of(value)
        if dims is not None:
            shape = tuple(sizes.get(dim) if isinstance(dim, str) else dim for dim in dims)
            fact = fact._replace(shape=shape)
        stated[value.name] = fact
    return stated


class Evidence:
    """Scores a what-if by the stated shapes that it would contradict."""

    def __init__(self, subject: Subject) -> None:
        run = subject.run
        self.stated = with_named_sizes(run.program, subject.sizes)
        self.outputs, stale = run.program.outputs, list(stale_values(run))
        inside = [name for name in self.stated if name not in self.outputs]
        # Shapes that agree with a broken graph may have been stored after it broke.
        unreached = [name for name in inside if not run.facts.get(name, UNKNOWN).has_type]
        predate = any(value.name not in value.run.program.outputs for value in stale)
        if unreached and not predate:
            echoes = _inferred_regardless(subject)
            unreached = [name for name in unreached if name not in echoes]
        self.strong = inside if predate else unreached
        self.weak = inside if any(self.stated[name].shape for name in unreached) else []
        self.inner = {value.run.program for value in stale} - {run.program}

    def against(self, run: Run) -> tuple[float, bool]:
        """The penalty, and whether the run agrees with all the shapes that can be trusted."""
        inner = sum(v.run.program in self.inner for v in stale_values(run)) if self.inner else 0
        outputs, values = self._count(run, self.outputs), self._count(run, self.strong) + inner
        weak = not values and self._count(run, self.weak)
        levelling = sum(5 - 2 / count for count in (outputs, values) if count)
        return levelling + 1.5 * bool(weak), not levelling

    def _count(self, run: Run, names: list[str]) -> int:
        return sum(contradicts(self.stated[name], run.facts.get(name, UNKNOWN)) for name in names)


def _inferred_regardless(subject: Subject) -> set[str]:
    """Stored values that onnx's inference, which passes many faults, gives for the broken graph."""
    model, declared = subject.file.copy().model, subject.run.program.declared
    model.graph.ClearField("value_info")
    inferred = inferred_by_onnx(model).graph.value_info
    return {v.name for v in inferred if Fact.of_type(v.type) == declared.get(v.name)}
