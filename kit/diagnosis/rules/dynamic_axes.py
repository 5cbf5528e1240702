"""Trying the dynamic axes at other sizes: which they take, and what holds them to one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from kit.core.findings import Finding, Repair
from kit.core.specs import shape_text
from kit.diagnosis.causes.evidence import with_named_sizes
from kit.diagnosis.causes.held_lengths import FROM_SHAPE, cut_lengths, free_lengths, holder
from kit.diagnosis.causes.size_rules import SizeRule, advice, capped, rule_around
from kit.diagnosis.subject import Subject, finding_at, label, offer
from kit.graph.editing import edits
from kit.graph.shapes.facts import Fact
from kit.graph.shapes.propagation import Fault, Run
from kit.render.blocks import count, listed


@dataclass
class AxisSurvey:
    findings: list[Finding] = field(default_factory=list)
    tried: list[dict[str, int]] = field(default_factory=list)  # the sizes that worked


def survey_axes(subject: Subject, names: list[str], wanted: Mapping[str, int]) -> AxisSurvey:
    """`subject` works at its own sizes. `wanted` are the user's, which may not."""
    return _Surveyor(subject, wanted).survey(names)


class _Surveyor:
    def __init__(self, subject: Subject, wanted: Mapping[str, int]) -> None:
        self.subject, self.wanted = subject, wanted
        self.result = AxisSurvey(tried=[subject.sizes])
        # A length that spills into the batch axis is no size that works.
        stated = with_named_sizes(subject.run.program, subject.sizes)
        self.batches = {
            name: found.shape[0]
            for name, found in zip(subject.run.program.outputs, subject.run.outputs, strict=True)
            if found.shape and found.shape[1:] and (stated[name].shape or ())[:1] == found.shape[:1]
        }

    def run_at(self, sizes: Mapping[str, int]) -> Run:
        return self.subject.engine.run(self.subject.inputs_at(sizes), stop_at_fault=True)

    def survey(self, names: list[str]) -> AxisSurvey:
        sizes = self.subject.sizes
        rules: dict[tuple[str, ...], SizeRule] = {(n,): self.rule((n,)) for n in names}
        stuck = [name for name in names if rules[name,].is_fixed]
        for size in {sizes[name] for name in stuck}:
            tied = tuple(name for name in stuck if sizes[name] == size)
            if tied[1:]:
                rules = {group: r for group, r in rules.items() if group[0] not in tied}
                rules[tied] = self.rule(tied)
        asked = self.subject.at(self.wanted)
        fault = next(iter(asked.run.faults), None)
        fixed = [name for group, rule in rules.items() if rule.is_fixed for name in group]
        findings = self.result.findings
        if fixed:
            findings += self.held(fixed, rules, fault is not None)
        if fault and not any(finding.severity == "error" for finding in findings):
            findings[:] = [self.refused(asked, fault, rules)]
        elif not fault:
            findings += cut_lengths(self.subject, [name for name in names if name not in fixed])
            findings += self.noted(
                {g: r for g, r in rules.items() if not r.is_fixed and r.step > 1}
            )
        return self.result

    def rule(self, group: tuple[str, ...]) -> SizeRule:
        leads = any(axis == 0 for name in group for _, axis in self.subject.engine.axes[name])
        fitting: list[int] = []

        @cache
        def works(size: int) -> bool:
            run = self.run_at(dict.fromkeys(group, size))
            outputs = ((run.facts.get(n, Fact()), batch) for n, batch in self.batches.items())
            spills = any(f.shape and f.shape[0] not in (batch, None) for f, batch in outputs)
            if run.faults or (spills and not leads):
                return False
            fitting.append(size)
            return True

        rule = rule_around(works, self.subject.sizes[group[0]])
        rule = capped(rule, works, self.wanted.get(group[0], 0))
        # A length of 1 broadcasts against anything, which is no sign that it was meant.
        fitting = [size for size in fitting if size > 1 or rule.allows(size)]
        self.result.tried += [self.subject.sizes | dict.fromkeys(group, size) for size in fitting]
        return replace(rule, other=next((s for s in fitting if not rule.allows(s)), None))

    def input_of(self, axis: str) -> str:
        return self.subject.engine.axes[axis][0][0]

    def refused(
        self, asked: Subject, fault: Fault, rules: dict[tuple[str, ...], SizeRule]
    ) -> Finding:
        def fails(group: tuple[str, ...]) -> bool:
            return bool(self.run_at({name: asked.sizes[name] for name in group}).faults)

        failing = [group for group in rules if fails(group)] or list(rules)
        # Height and width usually share their rule, which is then told once.
        alike: dict[tuple[str, int], tuple[str, ...]] = {}
        for group in failing:
            key = str(rules[group]), asked.sizes[group[0]]
            alike[key] = alike.get(key, ()) + group
        rules = {
            axes: next(rules[g] for g in failing if g[0] == axes[0]) for axes in alike.values()
        }
        failing = list(rules)
        name = self.input_of(failing[0][0])
        reasons, fixes = [], []
        for group in failing:
            equal = ", and they must be equal" * (len({asked.sizes[axis] for axis in group}) > 1)
            reasons.append(f"for {listed(group)} the graph takes {rules[group]}{equal}")
            fixes.append(f"{listed(group)}: {advice(rules[group], asked.sizes[group[0]])}")
        shape = shape_text(asked.inputs[name].shape)
        return finding_at(
            fault.step.node,
            "input-size",
            fault.message,
            cause=name,
            reason=f'the input "{name}" is {shape}; {"; ".join(reasons)}',
            suggestion="\n".join(fixes),
            path=asked.flow.path(name, fault.step),
        )

    def noted(self, rules: dict[tuple[str, ...], SizeRule]) -> list[Finding]:
        if not rules:
            return []
        name = self.input_of(next(iter(rules))[0])
        takes = "; ".join(f"{listed(group)} takes {rule}" for group, rule in rules.items())
        message = f'at the input "{name}": {takes}'
        return [
            Finding(
                "size-rule",
                "info",
                name,
                name,
                message,
                suggestion="resize or pad your data to such a size",
            )
        ]

    def held(
        self, axes: list[str], rules: dict[tuple[str, ...], SizeRule], refused: bool
    ) -> list[Finding]:
        """Axes that are declared dynamic, and take one size."""
        base = self.subject
        other = {name: 2 * base.sizes[name] + 1 for name in axes}
        other |= {
            n: self.wanted[n]
            for n in axes
            if refused and self.wanted.get(n, base.sizes[n]) != base.sizes[n]
        }
        trial = base.at(other)
        if not trial.run.faults:
            return []
        fault, sizes = trial.run.faults[0], [base.sizes[name] for name in axes]
        rule = next(rule for group, rule in rules.items() if axes[0] in group)
        at = ", ".join(f"{name}={size}" for name, size in other.items())
        message = f"at {at}, {fault.message}"
        verb = "are" if axes[1:] else "is"
        takes = "one size" if len(set(sizes)) > 1 else str(rule)
        claim = f"{listed(axes)} {verb} declared dynamic, and the graph takes {takes}"
        if len(set(sizes)) > 1:
            claim += f": {shape_text(sizes)}"
        rewrites, complete = free_lengths(
            base, [other, {name: 4 * base.sizes[name] for name in axes}]
        )
        cause = rewrites[0].change.step if rewrites else holder(trial, fault, sizes)
        if cause is None:
            name = self.input_of(axes[0])
            reason = f"{claim}: the weights of {label(fault.step.node)} were made for that size"
            return [
                finding_at(
                    fault.step.node,
                    "length-fixed-inside",
                    message,
                    severity="warning",
                    cause=name,
                    reason=reason,
                    suggestion="pin the axes with kit.fix(inputs=...)",
                )
            ]
        facts = trial.flow.inputs(cause)
        constants = [
            facts[i]
            for i in range(len(facts))
            if trial.flow.is_constant(cause, i) and facts[i].elements
        ]
        holds = "".join(
            f" {list(f.numbers)}"
            if f.numbers and "int" in str(f)
            else f" of shape {shape_text(f.shape)}"
            for f in constants[-1:]
        )
        reason = f"{label(cause.node)} has a constant{holds}; {claim}"
        repairs, suggestion = [], FROM_SHAPE
        if complete:
            more = f", and likewise on {count(len(rewrites) - 1, 'later node')}" * (
                len(rewrites) > 1
            )
            repairs = [
                Repair(
                    rewrites[0].repair.description + more,
                    [*(e for c in rewrites for e in c.edits), edits.refresh_shapes()],
                )
            ]
            suggestion = offer(base.file, repairs[0])
        # With a table of positions, one size is all that the model was ever meant to take.
        learned = not rewrites and rule.least != rule.most
        return [
            finding_at(
                fault.step.node,
                "length-fixed-inside",
                message,
                severity="warning" if learned else "error",
                cause=cause.node,
                reason=reason,
                suggestion=suggestion,
                path=trial.flow.path(cause, fault.step),
                repairs=repairs,
            )
        ]
