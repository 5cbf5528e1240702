"""Shapes node by node at given input sizes, going on past each fault.

engine = ShapeEngine(file)
run = engine.run(engine.inputs_at({"batch": 2}))
engine.rerun(run, [Change(step, attributes={"pads": [0, 0, 1, 1]})]).faults
"""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import numpy as np
from onnx import FunctionProto, TensorProto

from kit.core.limits import MAX_LOOP_ROUNDS
from kit.graph.editor import set_attribute
from kit.graph.onnx_file import OnnxFile
from kit.graph.shapes.facts import UNKNOWN, Fact, Inferred, Misfit
from kit.graph.shapes.operators import Operators
from kit.graph.shapes.program import FUNCTION_BODY, Program, Step, compile_graph
from kit.graph.walk import dims_of, fed_inputs

Scope = MutableMapping[str, Fact]
Shapes = Mapping[str, Sequence[int | None]]  # by input. They overrule what it declares
_TRUE = Fact(TensorProto.BOOL, (), (True,))


@dataclass(frozen=True)
class Fault:
    step: Step
    kind: str  # shape, type or definition
    message: str
    inputs: tuple[Fact, ...]


@dataclass(frozen=True)
class Change:
    """A what-if for one step. An attribute or input of None is removed. `inputs` go by position."""

    step: Step
    attributes: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[int, np.ndarray | Fact | None] = field(default_factory=dict)

    @cached_property
    def changed_step(self) -> Step:
        node = deepcopy(self.step.node)
        for name, value in self.attributes.items():
            set_attribute(node, name, value)
        for index, value in self.inputs.items():
            node.input.extend([""] * (index + 1 - len(node.input)))
            node.input[index] = "" if value is None else "changed"
        return Step(node, self.step.opsets, self.step.bodies)

    def changed_facts(self, facts: Sequence[Fact]) -> tuple[Fact, ...]:
        changed = [*facts, *[UNKNOWN] * (max(self.inputs, default=0) + 1 - len(facts))]
        for index, value in self.inputs.items():
            fact = Fact.of_array(value) if isinstance(value, np.ndarray) else value
            changed[index] = fact or UNKNOWN
        return tuple(changed if self.inputs else facts)


@dataclass
class Run:
    """One walk through a graph. `faults` and `not_checked` take in those of its subgraphs."""

    program: Program
    facts: Scope
    changes: Mapping[Step, Change] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)  # of the free axes, if it was made at any
    faults: list[Fault] = field(default_factory=list)
    not_checked: dict[Step, str] = field(default_factory=dict)
    inner: dict[Program, "Run"] = field(default_factory=dict)

    @property
    def outputs(self) -> list[Fact]:
        return list(self.of(self.program.outputs))

    def of(self, names: Iterable[str]) -> tuple[Fact, ...]:
        return tuple([self.facts.get(name, UNKNOWN) for name in names])

    def walk(self) -> Iterator["Run"]:
        """This run, and those of the subgraphs and functions that it entered."""
        yield self
        for run in self.inner.values():
            yield from run.walk()


class ShapeEngine:
    def __init__(self, file: OnnxFile, earlier: "ShapeEngine | None" = None) -> None:
        """`earlier`, made for this file before an edit, lends the answers that it remembers."""
        self.program = compile_graph(file)
        self.operators: Operators = earlier.operators if earlier else Operators()
        # Each free axis by name, with the inputs and positions that have it.
        self.axes: dict[str, list[tuple[str, int]]] = {}
        for value in fed_inputs(file.model.graph):
            for axis, dim in enumerate(dims_of(value) or ()):
                if not isinstance(dim, int):
                    name = dim if dim and dim != "?" else f"{value.name}_axis{axis}"
                    self.axes.setdefault(name, []).append((value.name, axis))
        # An axis that is called "past + new" has no size of its own.
        sums = [n for n in self.axes if "+" in n and {*_terms(n)} <= self.axes.keys()]
        self._sums = {name: self.axes.pop(name) for name in sums}

    def inputs_at(self, sizes: Mapping[str, int], shapes: Shapes | None = None) -> dict[str, Fact]:
        """The declared inputs at these sizes of the free axes. An axis left out is unknown."""
        facts = {name: self.program.declared[name] for name in self.program.inputs}
        known = (name for name in self._sums if {*_terms(name)} <= sizes.keys())
        sizes = {**sizes, **{name: sum(sizes[term] for term in _terms(name)) for name in known}}
        for dim, places in (self.axes | self._sums).items():
            for name, axis in places:
                shape = list(facts[name].shape or ())
                shape[axis : axis + 1] = [sizes.get(dim)]
                facts[name] = facts[name]._replace(shape=tuple(shape))
        return facts | {n: facts[n]._replace(shape=tuple(s)) for n, s in (shapes or {}).items()}

    def leave_to_runtime(self, steps: Iterable[Step], *, refused: bool = False) -> bool:
        """From now on these nodes are run, in place of being inferred. Says whether any is new."""
        new = {step.name for step in steps} - self.operators.to_run.keys()
        self.operators.to_run |= dict.fromkeys(new, refused)
        return bool(new)

    def attempt(self, sizes: Mapping[str, int], shapes: Shapes | None = None) -> Run:
        """A run at these sizes, as far as its first fault."""
        facts = self.program.constants | self.inputs_at(sizes, shapes)
        return self.walk(Run(self.program, facts, sizes=dict(sizes)), stop_at_fault=True)

    def run(self, inputs: Mapping[str, Fact]) -> Run:
        return self.walk(Run(self.program, {**self.program.constants, **inputs}))

    def rerun(
        self,
        before: Run,
        changes: Iterable[Change],
        inputs: Mapping[str, Fact] | None = None,
        *,
        give_up: Callable[[Fault], bool] | None = None,
    ) -> Run:
        """A whole, unchanged run with these changes. Only what they reach is inferred again.

        It stops early at a fault that `give_up` accepts.
        """
        run = Run(self.program, {**before.facts, **(inputs or {})}, {c.step: c for c in changes})
        faults = {fault.step: fault for fault in before.faults}
        altered, seen = set(inputs or ()), 0
        for step in self.program.steps:
            if step.bodies or step in run.changes or not altered.isdisjoint(step.reads):
                self._take(step, run)
                altered.update(n for n in step.outputs if run.facts.get(n) != before.facts.get(n))
            elif step in faults:
                run.faults.append(faults[step])
            elif step in before.not_checked:
                run.not_checked[step] = before.not_checked[step]
            if give_up and len(run.faults) > seen:
                if any(map(give_up, run.faults[seen:])):
                    break
                seen = len(run.faults)
        return run

    def outcome(self, change: Change, facts: Sequence[Fact]) -> Inferred:
        """What one changed step, with no subgraph, makes of these inputs."""
        return self.operators.apply(change.changed_step, change.changed_facts(facts))

    def walk(self, run: Run, stop_at_fault: bool = False) -> Run:
        for step in run.program.steps:
            self._take(step, run)
            if stop_at_fault and run.faults:
                break
        return run

    def _take(self, step: Step, run: Run) -> None:
        acting, facts = step, run.of(step.inputs)
        if change := run.changes.get(step):
            acting, facts = change.changed_step, change.changed_facts(facts)
        if step.constant:
            outcome = Inferred((step.constant,))
        elif step.bodies:
            try:
                outcome = self._control(acting, facts, run)
            except Misfit as misfit:
                outcome = Inferred(fault=(misfit.kind, str(misfit)))
            for inner in filter(None, map(run.inner.get, step.bodies.values())):
                run.faults += inner.faults
                run.not_checked.update(inner.not_checked)
        else:
            outcome = self.operators.apply(acting, facts)
        outputs = outcome.outputs
        if outcome.fault:
            run.faults.append(Fault(step, *outcome.fault, facts))
        elif outcome.not_checked:
            run.not_checked[step] = outcome.not_checked
            # A stated type lets later nodes be checked. Stated sizes may be stale.
            declared = run.program.declared
            outputs = outputs or tuple(Fact(declared.get(n, UNKNOWN).dtype) for n in step.outputs)
        for index, name in enumerate(step.outputs):
            if name:
                run.facts[name] = outputs[index] if index < len(outputs) else UNKNOWN

    def _enter(self, body: Program, inputs: Sequence[Fact], outer: Run) -> list[Fact]:
        """The outputs of a subgraph or function, whose run is noted in `outer`."""
        own = {**body.constants, **dict(zip(body.inputs, inputs, strict=False))}
        scope = own if isinstance(body.graph, FunctionProto) else ChainMap(own, outer.facts)
        outer.inner[body] = self.walk(Run(body, scope, outer.changes))
        return outer.inner[body].outputs

    def _control(self, step: Step, facts: tuple[Fact, ...], run: Run) -> Inferred:
        bodies = step.bodies
        if FUNCTION_BODY in bodies:
            return Inferred(tuple(self._enter(bodies[FUNCTION_BODY], facts, run)))
        if step.op == "If" and len(facts) == 1 and set(bodies) == {"then_branch", "else_branch"}:
            results = [self._enter(body, [], run) for body in branches(step, facts[0])]
            for body in bodies.values() if self.operators.types_everywhere else ():
                if body not in run.inner:  # the sizes here aren't meant for it, but the types are
                    types = {name: Fact(run.facts.get(name, UNKNOWN).dtype) for name in step.reads}
                    run.inner[body] = self.walk(Run(body, types | body.constants, run.changes))
            for a, b in zip(results[0], results[-1], strict=False):
                if a.dtype and b.dtype and a.dtype != b.dtype:
                    raise Misfit(f"one branch gives {a}, and the other {b}", "type")
            return Inferred(tuple(map(Fact.union, results[0], results[-1])))
        if step.op == "Loop" and len(facts) >= 2 and "body" in bodies:
            return self._loop(step, facts, run)
        if step.op == "Scan" and step.opsets.get("", 0) >= 9 and "body" in bodies:
            return self._scan(step, facts, run)
        return Inferred(not_checked=f"the graph inside {step.op} isn't followed")

    def _settle(
        self, body: Program, first: list[Fact], state: list[Fact], last: list[Fact], outer: Run
    ) -> tuple[list[Fact], list[Fact]]:
        """Walk a body, forgetting what its state changes, until the rest holds in every round."""
        while True:
            outputs = self._enter(body, [*first, *state, *last], outer)
            wider = list(map(Fact.union, state, outputs + [UNKNOWN] * len(state)))
            if wider == state or outer.inner[body].faults:
                return wider, outputs[len(state) :]
            state = wider

    def _loop(self, step: Step, facts: tuple[Fact, ...], run: Run) -> Inferred:
        body, limit = step.bodies["body"], facts[0].numbers
        if limit and limit[0] <= 0:
            return Inferred(facts[2:], not_checked="its body never runs")
        stated = body.declared[body.inputs[0]].shape if body.inputs else ()
        counter = Fact(TensorProto.INT64, () if not stated else None)
        state = [facts[1] if step.inputs[1] else _TRUE, *facts[2:]]
        (going, *state), each = self._settle(body, [counter], state, [], run)
        rounds = limit[0] if limit and going.numbers == (True,) else None
        endless = not step.inputs[0] and going.numbers == (True,)
        if endless or (rounds or 0) > MAX_LOOP_ROUNDS:
            end = "never ends" if endless else f"runs {rounds:,} times"
            raise Misfit(f"nothing stops it, so it {end}", "definition")
        return Inferred((*state, *(stacked(fact, 0, rounds) for fact in each)))

    def _scan(self, step: Step, facts: tuple[Fact, ...], run: Run) -> Inferred:
        attributes = step.attributes
        carried = len(facts) - attributes.get("num_scan_inputs", 0)
        if not 0 <= carried < len(facts):
            raise Misfit(f"num_scan_inputs must be from 1 to its {len(facts)} inputs", "definition")
        slices, lengths = [], set()
        input_axes = chain(attributes.get("scan_input_axes", ()), repeat(0))
        for fact, axis in zip(facts[carried:], input_axes, strict=False):
            if sizes := list(fact.shape or ()):
                lengths.add(sizes.pop(axis % len(sizes)))
            slices.append(Fact(fact.dtype, tuple(sizes) if fact.shape else None))
        if len(known := sorted(length for length in lengths if length is not None)) > 1:
            raise Misfit(f"its inputs differ in length: {known}")
        state, each = self._settle(step.bodies["body"], [], list(facts[:carried]), slices, run)
        axes = chain(attributes.get("scan_output_axes", ()), repeat(0))
        return Inferred((*state, *map(stacked, each, axes, repeat(known[0] if known else None))))


def _terms(axis: str) -> list[str]:
    return [term.strip() for term in axis.split("+")]


def branches(step: Step, condition: Fact) -> list[Program]:
    """Those that an If may take."""
    if known := condition.numbers:
        return [step.bodies["then_branch" if known[0] else "else_branch"]]
    return list(step.bodies.values())


def stacked(fact: Fact, axis: int, length: int | None) -> Fact:
    if fact.shape is None:
        return Fact(fact.dtype)
    axis %= len(fact.shape) + 1
    return Fact(fact.dtype, (*fact.shape[:axis], length, *fact.shape[axis:]))
