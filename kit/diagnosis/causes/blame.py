"""Blame by counterfactual: which single small change makes a fault go away?"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from onnx import TensorProto

from kit.diagnosis.causes import candidates
from kit.diagnosis.causes.candidates import Candidate
from kit.diagnosis.causes.evidence import Evidence
from kit.diagnosis.causes.input_changes import InputChange, InputChanges
from kit.diagnosis.causes.number_lists import Pairs
from kit.diagnosis.causes.usual import Habits, scrambles
from kit.diagnosis.subject import Subject
from kit.graph.shapes.facts import Fact
from kit.graph.shapes.program import Step
from kit.graph.shapes.propagation import Change, Fault, Run
from kit.graph.walk import dtype_name

Facts = dict[str, Fact]
CLOSE = 1.5  # in cost, for a runner-up
_MAX_SUSPECTS = 300
_WRAPPERS = ("Unsqueeze", "Concat", "Identity")
_FAULT_PENALTY = 4.0
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "Where", "Max", "Min", "Sum", "Mean", "Expand")


@dataclass
class Explanation:
    """A what-if that clears the fault. The lower its cost, the likelier it was meant."""

    what_if: Candidate | InputChange
    effort: float
    cost: float
    run: Run

    @property
    def cause(self) -> Step | str:
        what_if = self.what_if
        return what_if.name if isinstance(what_if, InputChange) else what_if.change.step


class Inquiry:
    """About one fault. With no fault, about stated shapes that go wrong at `symptom`."""

    def __init__(
        self, subject: Subject, symptom: Step, fault: Fault | None, pairs: Pairs = ()
    ) -> None:
        self.subject, self.symptom, self.fault = subject, symptom, fault
        self.flow, self.evidence = subject.flow, Evidence(subject)
        self.habits = Habits(self.flow)
        self.about_types = fault is not None and fault.kind == "type"
        self.pairs = candidates.clashing_sizes(fault) if fault else pairs
        self.upstream = self.flow.upstream(symptom)
        self._old_faults = {old.step for old in subject.run.faults}
        self._best = float("inf")

    def explanations(self) -> list[Explanation]:
        """Best first."""
        found = [*self._on_nodes(), *self._on_inputs()]
        return sorted(found, key=lambda found: found.cost)

    def _on_nodes(self) -> Iterator[Explanation]:
        steps = [s for s in self.upstream if isinstance(s, Step) and not (s.bodies or s.constant)]
        if not self.about_types:
            # A constant that is only wrapped up on its way is changed at the node that reads it.
            live = {*self.flow.live, self.symptom}
            steps = [step for step in steps if step in live or step.op not in _WRAPPERS]
        first_stale = [step for step in self.evidence.stale_steps if step in self.upstream][:1]
        trials, suspects = [], 0
        for distance, step in enumerate(dict.fromkeys((*first_stale, *steps))):
            try:
                groups = self._by_outcome(step) if not step.bodies else []
            except (ArithmeticError, LookupError, ValueError):
                groups = []  # lists of the wrong length, or absurd numbers: no small slip
            trials += [(group[0][0] + 1e-4 * distance, group) for group in groups]
            if (suspects := suspects + bool(groups)) >= _MAX_SUSPECTS:
                break
        for effort, group in sorted(trials, key=lambda trial: trial[0]):
            if effort > self._best + CLOSE:  # too unlikely even for a runner-up
                break
            best = group[0][1]
            calls = self.flow.namesakes[best.change.step.name]
            if run := self._try([replace(best.change, step=step) for step in calls], {}):
                found = self._explanation(best, effort, run)
                yield found
                # These give the same shapes, so the run stands for them too.
                for more, other in ((cost - group[0][0], other) for cost, other in group[1:]):
                    if more < CLOSE:
                        yield Explanation(other, effort + more, found.cost + more, run)

    def _by_outcome(self, step: Step) -> list[list[tuple[float, Candidate]]]:
        """A step's candidates with their efforts, grouped by what the step then gives."""
        facts, now = self.flow.inputs(step), self.flow.outputs(step)
        groups: dict[tuple[Fact, ...], dict[str, tuple[float, Candidate]]] = defaultdict(dict)
        known = step in self.flow.live
        before = self.habits.oddness(step, step.attributes, facts) if known else 0
        for candidate in self._candidates(step):
            change = candidate.change
            outcome = self.subject.engine.outcome(change, facts)
            if outcome.fault or outcome.outputs in ((), now):
                continue
            effort = candidate.effort
            if known and step.op != "Cast":
                attributes = {**step.attributes, **change.attributes}
                effort += self.habits.oddness(step, attributes, change.changed_facts(facts))
                effort -= before
            group = groups[outcome.outputs]
            if effort < group.get(candidate.description, (float("inf"),))[0]:
                group[candidate.description] = effort, candidate
        return [sorted(group.values(), key=lambda pair: pair[0]) for group in groups.values()]

    def _candidates(self, step: Step) -> Iterable[Candidate]:
        if step in self.subject.run.not_checked and not self.flow.outputs(step)[0].shape:
            return ()
        # onnx words some faults of type as faults of shape, and the reverse.
        is_symptom, found = self.fault is not None and step is self.symptom, list[Candidate]()
        if is_symptom or (self.fault and step.op == "Cast"):
            found += candidates.type_candidates(step, self.flow, *self._dtypes)
        if is_symptom or not self.about_types:
            found += candidates.shape_candidates(step, self.flow, self.habits, self.pairs)
        if is_symptom:
            found += candidates.at_symptom(step, self.flow, self.pairs)
        return found

    @cached_property
    def _dtypes(self) -> tuple[list[int], int]:
        """Those that meet at the fault, and the float type that most of the graph computes in."""
        dtypes = Counter(fact.dtype for fact in self.subject.run.facts.values())
        floats = (dtype for dtype, _ in dtypes.most_common() if "float" in dtype_name(dtype))
        present = [fact.dtype for fact in self.flow.inputs(self.symptom) if fact.dtype]
        return present, next(floats, TensorProto.FLOAT)

    def _on_inputs(self) -> Iterator[Explanation]:
        for name in (origin for origin in self.upstream if isinstance(origin, str)):
            port = InputChanges(self.subject, name)
            if self.about_types:
                changes = port.types([*self._dtypes[0], self._dtypes[1]])
            elif self._best > 0.5:
                changes = port.shapes(self.pairs, self._passes)
            else:
                continue
            for change in changes:
                if run := self._try([], change.facts):
                    yield self._explanation(change, change.effort, run)

    def _passes(self, inputs: Facts) -> bool:
        """With sizes, a fault that moves further down is the same fault."""
        run = self._try([], inputs, strict=True)
        return run is not None and not self._only_by_broadcast(run)

    def _try(self, changes: list[Change], inputs: Facts, strict: bool = False) -> Run | None:
        """The run, if the fault is gone and none comes before it. `strict`: nor after it."""
        order = self.flow.order

        def is_fatal(fault: Fault) -> bool:
            early = order.get(fault.step, 0) < order[self.symptom]
            new = fault.step not in self._old_faults
            counts = early or (strict and fault.kind == "shape")
            return fault.step is self.symptom or (new and counts) or not self.fault

        run = self.subject.engine.rerun(self.subject.run, changes, inputs, give_up=is_fatal)
        return None if any(map(is_fatal, run.faults)) else run

    def _explanation(
        self, what_if: Candidate | InputChange, effort: float, run: Run
    ) -> Explanation:
        cost = effort + 2.5 * self._only_by_broadcast(run) + 1.2 * self._scrambles(run)
        penalty = self.evidence.penalty(run)
        if isinstance(what_if, InputChange) and self._outputs_follow(what_if, run):
            penalty = max(penalty - 2.4, 0)
        if run.faults:
            # Another fault may lie ahead. The later it comes, the likelier it is its own.
            first = self.flow.order.get(run.faults[0].step, 0) / len(self.flow.order)
            penalty += _FAULT_PENALTY + 2 * (1 - 1 / len(run.faults)) + 2 * (1 - first)
        self._best = min(self._best, cost + penalty)
        return Explanation(what_if, effort, cost + penalty, run)

    def _scrambles(self, run: Run) -> bool:
        """Whether a Reshape that the change reaches fits only by its count of numbers."""
        for step in (step for step in run.program.steps if step.op == "Reshape"):
            names = *step.inputs[:1], *step.outputs[:1]
            now, was = ([r.facts.get(n, Fact()) for n in names] for r in (run, self.subject.run))
            if now != was and now[1:] and scrambles(*now):
                return True
        return False

    def _outputs_follow(self, change: InputChange, run: Run) -> bool:
        """Whether the outputs state the input's own size, so that they were edited with it."""
        before = (self.subject.inputs[change.name].shape or ())[2:]
        after = (change.facts[change.name].shape or ())[2:]
        pairs = zip(self.evidence.outputs, run.outputs, strict=True)
        sizes = ((self.evidence.stated[name].shape, got.shape) for name, got in pairs)
        follows = (before, after) in [((a or ())[2:], (b or ())[2:]) for a, b in sizes]
        return change.code == "input-size" and before != after and follows

    def _only_by_broadcast(self, run: Run) -> bool:
        """Sizes that clashed can also be parted by shrinking one of them to 1."""
        if not self.fault or self.symptom.op not in _BROADCASTING:
            return False
        program = self.flow.home[self.symptom].program
        home = next((inner for inner in run.walk() if inner.program is program), run)
        after = [home.facts.get(name, Fact()).shape or () for name in self.symptom.inputs]
        before = [fact.shape or () for fact in self.fault.inputs]
        if list(map(len, after)) != list(map(len, before)):
            return False
        for axis in range(-1, -1 - max(map(len, before)), -1):
            old, new = ({s[axis] for s in shapes if len(s) >= -axis} for shapes in (before, after))
            if 1 not in old and len(old) > 1 and 1 in new and len(new) > 1:
                return True
        return False
