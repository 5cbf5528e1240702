"""The one judge: running a candidate on a plan's trials, and deciding what they show."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from kit.core.signature import Role
from kit.core.source import SourceLine
from kit.parity.comparison import Comparison
from kit.parity.interface import align
from kit.parity.measuring import difference
from kit.parity.measuring.difference import OutputComparison, TrialResult, measure, results_for
from kit.parity.measuring.tolerance import EXACT
from kit.parity.outputs import Examiner, Tolerances
from kit.parity.tasks.scoring import Scorer
from kit.parity.trials.maker import Trial
from kit.parity.trials.plan import Plan
from kit.parity.trials.reach import Seen
from kit.render.blocks import count, listed, some
from kit.runtimes.runner import RunError, Runner

Doubt = tuple[str, SourceLine | None]
_NEEDS_REAL = "Load trained weights, or give a real sample as the input"
_MOST_NAMED = 4
_MOST_FORCED = 8
BRANCH_UNTRIED = (
    "the model reads a tensor's value, and no test data gave anything but what the example gave"
)


@dataclass
class _Evidence:
    """What the trials so far show about one output."""

    worst: OutputComparison
    has_values: bool = False
    is_decided: bool = False  # on some trial, most of its values are beyond ties and chance
    responds: bool = False
    first_at: dict[tuple, np.ndarray] = field(default_factory=dict)  # by the sizes of the input

    def add(self, trial: Trial, found: OutputComparison) -> None:
        def badness(output: OutputComparison) -> tuple:
            floor = output.noise_floor is not None
            return bool(output.problem), floor, output.tolerance_used, output.reference.size

        self.worst = max(self.worst, found, key=badness)
        values = found.reference
        if values.size and sum(found.nan_counts[:1] + found.inf_counts[:1]) < values.size:
            self.has_values = True
        if 2 * found.undecided > values.size:
            return
        self.is_decided |= bool(values.size)
        if not self.responds and found.nan_counts[0] < max(values.size, 1):
            # If another input's answer would have passed as this one's, nothing is verified yet.
            first = self.first_at.setdefault(tuple(trial.sizes.values()), values)
            self.responds = bool(measure(first, values, found.tolerance).problem)


def judge(
    plan: Plan, candidate: Runner, tolerance: Tolerances = None, scorers: Mapping[str, Scorer] = {}
) -> Comparison:
    """`scorers` see the plan's own data. Raises RunError if the reference refuses the example."""
    result = Comparison("passed", "", plan.reference.label, candidate.label)
    result.interface_changes = align(plan.reference, candidate)
    examiner = Examiner(plan.reference, candidate, tolerance)
    evidence: dict[str, _Evidence] = {}
    worst_own: tuple[float, Trial, str] | None = None
    for trial in plan.against(candidate):
        row = TrialResult(trial.label, trial.sizes, trial.sizes.get(plan.batch_axis or ""))
        result.trials.append(row)
        source: SourceLine | None = None
        try:
            outputs = examiner.outputs(trial)
        except RunError as error:
            outputs, source = [], error.source
            row.problem = f"{candidate.label} fails: {error}"
        for output in outputs:
            evidence.setdefault(output.name, _Evidence(output)).add(trial, output)
            row.tolerance_used[output.name] = output.tolerance_used
            row.top1_agreement[output.name] = output.top1_agreement
            if output.problem and not row.problem:
                row.problem = f"{output.name} {output.problem}"
        if trial.samples:
            ours = {output.name: output.reference for output in outputs}
            theirs = {output.name: output.candidate for output in outputs}
            for scorer in scorers.values() if outputs else ():
                scorer.add(trial.samples, plan.signature.names, ours, theirs)
            found = results_for(trial.samples.names, trial.samples.rows, outputs, row.problem)
            result.samples += found
            row.own_data = True
            used = max(sample.tolerance_used for sample in found)
            if worst_own is None or used > worst_own[0]:
                worst_own = used, trial, row.problem
        if result.telling_trial is None or (row.problem and result.ok):
            result.telling_trial = trial
        if row.problem and result.ok:
            result.status, result.source = "failed", source
            result.message = f"On {trial.label}, {row.problem.rstrip('.')}."
    if worst_own:
        _lead_with_worst_sample(result, *worst_own[1:])
    result.outputs = [seen.worst for seen in evidence.values()]
    for name, scorer in scorers.items():
        setattr(result, name, scorer.result(result.reference, result.candidate))
    if plan.made_up:
        _conclude(result, plan, evidence, examiner)
    return result


def _conclude(
    result: Comparison, plan: Plan, evidence: dict[str, _Evidence], examiner: Examiner
) -> None:
    """Say what the trials left unchecked: as notes, and as doubts that hold back a pass."""
    about_outputs = _about_outputs(evidence, examiner, plan, result.notes)
    result.notes += plan.left_out()
    result.state = plan.reference.state(plan.signature.examples, plan.other_input())
    keeps = f"model keeps {listed(result.state[:3])} from one call to the next"
    state = [f"the {keeps}, which can change its answers, and the file keeps nothing"]
    texts = state * bool(result.state) + _for_lack_of_memory(plan, result) + about_outputs
    doubts: list[Doubt] = [(text, None) for text in texts]  # the gravest first
    doubts += [
        (f"{result.reference} itself takes no other {axis} size ({refusal})", refusal.source)
        for axis, refusal in plan.stuck.items()
    ]
    doubts += _not_reached(plan, result)
    if result.ok and doubts:
        text, result.source = doubts[0]
        result.status, result.message = "inconclusive", f"Not verified: {text}."
    elif result.ok:
        result.message = _passed_message(result)
    elif result.state:
        result.message += f" The {keeps}."
    elif plan.reference.random_outputs:
        result.notes.append(f"{result.reference} draws random numbers, and the file may not.")


def _lead_with_worst_sample(result: Comparison, trial: Trial, problem: str) -> None:
    """The user's own data tells more than made-up data, unless only the made-up data fails."""
    result.samples.sort(key=lambda sample: -sample.tolerance_used)
    worst = result.samples[0]
    if result.ok or problem or worst.problem:
        result.telling_trial = trial
    if worst.problem:
        failed = sum(bool(sample.problem) for sample in result.samples)
        what = f"{worst.output} {worst.problem}".strip(" .")
        result.status = "failed"
        result.message = (
            f"It differs on {failed:,} of your {count(len(result.samples), 'sample')}. "
            f"On the worst, {worst.name}, {what}."
        )


def _about_outputs(
    evidence: dict[str, _Evidence], examiner: Examiner, plan: Plan, notes: list[str]
) -> list[str]:
    """Mark the outputs whose match says nothing, and return those that leave the whole open."""
    found = [] if evidence else ["there are no outputs to compare"]
    any_responds = any(seen.responds for seen in evidence.values())
    for name, seen in evidence.items():
        if (seen.responds and seen.is_decided) or seen.worst.problem:
            continue
        seen.worst.status = "inconclusive"
        is_table = name in examiner.candidate.constant_outputs
        if plan.is_export and any_responds:  # such as the density of a distribution at its mean
            is_table |= name in examiner.candidate.cancelled_outputs
        if examiner.is_random(name):
            found.append(
                f"the model draws random numbers for {name}, so only its shape could be compared. "
                "To verify the rest, draw them outside and pass them in"
            )
        elif not seen.has_values:
            empty = f"{name} was empty, NaN or Inf on every input"
            found.append(f"{empty}. Give a real sample as the input")
        elif not seen.is_decided:
            found.append(f"ties or rounding decide most of {name}, on every input. {_NEEDS_REAL}")
        elif (is_table and plan.is_export) or (
            any_responds and (is_table or seen.worst.tolerance == EXACT)
        ):
            # A table of anchors, or a label beside its scores, is no sign of a dead model.
            # A dead model's export would still hold its operators.
            notes.append(f"{name} matches, and was the same for every input.")
        else:
            matches = "any file that returns that constant would match"
            found.append(f"{name} ignores the input, so {matches}. {_NEEDS_REAL}")
    return found


def _passed_message(result: Comparison) -> str:
    tried = {axis: {row.sizes[axis] for row in result.trials} for axis in result.trials[0].sizes}
    where = "; ".join(f"{axis} {listed(sorted(sizes))}" for axis, sizes in tried.items())
    runs = count(len(result.trials), "input")
    if result.samples:
        made_up = sum(not trial.own_data for trial in result.trials)
        runs = f"your {count(len(result.samples), 'sample')} and {count(made_up, 'other input')}"
    return f"{result.candidate} matches {result.reference} on {runs}{where and ', at '}{where}."


def _not_reached(plan: Plan, result: Comparison) -> list[Doubt]:
    """Python's own branches hold back a pass if they matter, since a file keeps only one side."""
    reach = plan.reach
    far = [seen for seen in reach.one_sided("size") if seen.too_far]
    untried = (s for s in [*reach.open_on_data(), *far] if s.decision.source or s.decision.text)
    result.not_reached = list(dict.fromkeys(map(str, untried)))
    if result.status == "failed":
        return []
    if names := result.not_reached:
        sides = "; ".join(some(names, _MOST_NAMED, "not_reached"))
        result.notes.append(f"No trial took the other side of: {sides}.")
    branches = {s.decision.source: s for s in reach.one_sided("branch")[::-1]}
    for seen in [*branches.values(), *far][:_MOST_FORCED]:
        if not seen.side and _other_side_matters(plan, seen):
            beyond = f"the model's code changes at {seen.too_far}, which is too large to try"
            return [(beyond if seen.too_far else BRANCH_UNTRIED, seen.decision.source)]
    return []


def _other_side_matters(plan: Plan, seen: Seen) -> bool:
    """It doesn't if it only raises, or changes nothing."""
    (outcome,), example = seen.outcomes, plan.signature.examples
    roles = {plan.signature[index].role for index in seen.decision.inputs}
    if roles == {Role.MASK}:  # it has met full, ragged, reversed and empty ones
        return False
    if not isinstance(outcome, bool):
        return seen.decision.kind == "branch"
    try:
        other = plan.reference.forced(example, {seen.decision.key: not outcome})
        return not difference.agree(plan.reference.forced(example, {}), other)
    except RunError:
        return False


def _for_lack_of_memory(plan: Plan, result: Comparison) -> list[str]:
    """Note the sizes that were skipped, and return the doubts that this leaves."""
    if not plan.too_large:
        return []
    first = next(iter(plan.too_large.values()))
    result.notes.append(
        f"Not checked, for lack of memory: {'; '.join(plan.too_large)}. The first {first.shortage}."
    )
    single = (a for a in plan.sizes if len({trial.sizes[a] for trial in result.trials}) == 1)
    untried = [f"another {axis} size" for axis in single if axis not in plan.stuck]
    untried += ["a second input"] * (len(result.trials) == 1)
    return [f"there is no memory to try {what}. Give a smaller input" for what in untried]
