"""Running a candidate on a plan's trials, and deciding how much that proves."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import numpy as np

from kit.core.source import SourceLine
from kit.parity.comparison import Comparison, OutputComparison, TrialResult
from kit.parity.detections import aligned
from kit.parity.difference import measure
from kit.parity.tolerance import EXACT, Tolerance, tolerance_for
from kit.parity.trials.plan import Plan, Trial
from kit.parity.worst_samples import results_for
from kit.render.blocks import count, listed
from kit.render.result import Status
from kit.runtimes.runner import RunError, Runner

Tolerances = Tolerance | Sequence[Tolerance] | None  # for the floats, for each output, or by type


@dataclass
class _Evidence:
    """What the trials so far show about one output."""

    worst: OutputComparison | None = None
    has_values: bool = False
    responds: bool = False
    first_at: dict[tuple, np.ndarray] = field(default_factory=dict)  # by the sizes of the input

    def add(self, trial: Trial, found: OutputComparison) -> None:
        def badness(output: OutputComparison) -> tuple:
            return output.tolerance_used, output.reference.size

        if self.worst is None or badness(found) > badness(self.worst):
            self.worst = found
        values = found.reference
        if not values.size or sum(found.nan_counts[:1] + found.inf_counts[:1]) == values.size:
            return
        self.has_values = True
        if not self.responds:
            # If another input's answer would have passed as this one's, nothing is proved yet.
            first = self.first_at.setdefault(tuple(trial.sizes.values()), values)
            self.responds = bool(measure(first, values, found.tolerance).problem)


def judge(plan: Plan, candidate: Runner, tolerance: Tolerances = None) -> Comparison:
    """Raises RunError if the reference refuses the example itself."""
    result = Comparison("passed", "", plan.reference.label, candidate.label)
    evidence: dict[str, _Evidence] = {}
    worst_own: tuple[float, Trial, str] | None = None
    for trial in plan.against(candidate):
        row = TrialResult(trial.label, trial.sizes, trial.sizes.get(plan.batch_axis or ""))
        result.trials.append(row)
        source: SourceLine | None = None
        try:
            outputs = _compare_outputs(plan.reference, candidate, trial, tolerance)
        except RunError as error:
            outputs, source = [], error.source
            row.problem = f"{candidate.label} fails: {error}"
        for output in outputs:
            evidence.setdefault(output.name, _Evidence()).add(trial, output)
            row.tolerance_used[output.name] = output.tolerance_used
            row.top1_agreement[output.name] = output.top1_agreement
            if output.problem and not row.problem:
                row.problem = f"{output.name} {output.problem}"
        if trial.samples:
            found = results_for(trial.samples, outputs, row.problem)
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
    result.outputs = [seen.worst for seen in evidence.values() if seen.worst]
    if plan.refused:
        result.notes.append(
            f"Not checked, as {result.reference} refuses it: {listed(plan.refused)}."
        )
    doubts = _for_lack_of_memory(plan, result) + _doubts(evidence, candidate, result.notes)
    for axis, refusal in plan.stuck.items():
        doubts.append(f"{result.reference} itself takes no other {axis} size ({refusal})")
    if result.ok and doubts:
        result.status, result.message = "inconclusive", f"Not proved: {doubts[0]}."
        result.source = next((error.source for error in plan.stuck.values()), None)
    elif result.ok:
        result.message = _passed_message(result)
    return result


def _for_lack_of_memory(plan: Plan, result: Comparison) -> list[str]:
    """Note the sizes that were skipped, and return the doubts that this leaves."""
    if not plan.too_large:
        return []
    first = next(iter(plan.too_large.values()))
    result.notes.append(
        f"Not checked, for lack of memory: {'; '.join(plan.too_large)}. The first {first.shortage}."
    )
    untried = [
        f"another {axis} size"
        for axis in plan.sizes
        if axis not in plan.stuck and len({trial.sizes[axis] for trial in result.trials}) == 1
    ]
    untried += ["a second input"] * (len(result.trials) == 1)
    return [f"there is no memory to try {what}. Give a smaller input" for what in untried]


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


def _compare_outputs(
    reference: Runner, candidate: Runner, trial: Trial, tolerance: Tolerances
) -> list[OutputComparison]:
    got, wanted = candidate.run(trial.arrays), trial.expected
    if len(got) != len(wanted):
        raise RunError(f"it gives {count(len(got), 'output')}, and should give {len(wanted)}")
    names = candidate.output_names
    if len(names) != len(got):
        names = [f"output_{index}" for index in range(len(got))]
    got = aligned(wanted, got, [name in candidate.unordered_outputs for name in names])
    outputs = []
    for index, (name, ours, theirs) in enumerate(zip(names, wanted, got, strict=True)):
        types = {*reference.float_types, *candidate.float_types, theirs.dtype.name}
        limit = tolerance_for(ours.dtype, types)
        if isinstance(tolerance, Sequence):
            limit = tolerance[index]
        elif tolerance and limit != EXACT:
            limit = tolerance
        found = measure(ours, theirs, limit)
        if name in candidate.unordered_outputs:  # a box's four sides are no class scores
            found.top1_agreement = found.top5_agreement = None
        status: Status = "failed" if found.problem else "passed"
        outputs.append(
            OutputComparison(
                **asdict(found),
                name=name,
                status=status,
                dtype=ours.dtype.name,
                tolerance=limit,
                trial=trial.label,
                reference=ours,
                candidate=theirs,
            )
        )
    return outputs


def _doubts(evidence: dict[str, _Evidence], candidate: Runner, notes: list[str]) -> list[str]:
    """Mark the outputs whose match says nothing, and return those that leave the whole open."""
    doubts = [] if evidence else ["there are no outputs to compare"]
    any_responds = any(seen.responds for seen in evidence.values())
    for name, seen in evidence.items():
        if seen.responds or seen.worst is None or seen.worst.problem:
            continue
        seen.worst.status = "inconclusive"
        if not seen.has_values:
            doubts.append(
                f"{name} was empty, NaN or Inf on every input. Give a real sample as the input"
            )
        elif any_responds and (name in candidate.constant_outputs or seen.worst.tolerance == EXACT):
            # A table of anchors, or a label beside its scores, is no sign of a dead model.
            notes.append(f"{name} matches, and was the same for every input.")
        else:
            doubts.append(
                f"{name} ignores the input, so any file that returns that constant would match. "
                "Load trained weights, or give a real sample as the input"
            )
    return doubts


def _passed_message(result: Comparison) -> str:
    tried = []
    for axis in result.trials[0].sizes:
        sizes = sorted({trial.sizes[axis] for trial in result.trials})
        tried.append(f"{axis} {listed(sizes)}")
    where = f", at {'; '.join(tried)}" if tried else ""
    runs = count(len(result.trials), "input")
    if result.samples:
        made_up = sum(not trial.own_data for trial in result.trials)
        runs = f"your {count(len(result.samples), 'sample')} and {count(made_up, 'other input')}"
    return f"{result.candidate} matches {result.reference} on {runs}{where}."
