"""The tolerance that a lower precision is given, and what the judge finds with it."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from kit.parity.judge import judge
from kit.parity.measuring.difference import error_between
from kit.parity.measuring.tolerance import SampleTolerance, ordinary, sizes_of
from kit.parity.trials.plan import Plan
from kit.runtimes.runner import RunError, Runner

LIMITS = {"fp16": 0.01, "int8": 0.05}


@dataclass
class OutputError:
    name: str
    error: float = 0  # on the worst sample: relative, or for integers the share that differs
    sample: str = ""
    response: float = 0  # the same measure between fp32's answers to different samples
    top1_agreement: float | None = None

    def problem(self, precision: str) -> str:
        if np.isinf(self.error):
            return f"{self.name} has NaN, Inf or another shape on {self.sample}"
        if self.error <= _allowed(precision, self.response):
            return ""
        off = f"{self.name} is off by {self.error:.2%} on {self.sample}"
        if self.error > LIMITS[precision]:
            return f"{off}, and {precision} is allowed {LIMITS[precision]:.0%}"
        return f"{off}, and changes by only {self.response:.2%} from one sample to another"


def _allowed(precision: str, response: float) -> float:
    """A large bias would otherwise let a file pass that has lost all that follows the input."""
    return min(LIMITS[precision], response / 2 or np.inf)


def output_errors(
    plan: Plan, lowered: Runner, precision: str
) -> tuple[list[OutputError], list[np.ndarray]]:
    """Each output's error on the plan's own data, and the input with the largest."""
    usual = _usual_answers(plan)
    limits = [replace(limit, rtol=_allowed(precision, response)) for limit, response in usual]
    comparison, found = judge(plan, lowered, limits), []
    if failure := next((t.problem for t in comparison.trials if not t.tolerance_used), None):
        raise RunError(failure.removeprefix(f"{lowered.label} fails: "))
    batches = {t.label: batch for t, batch in zip(comparison.trials, plan.own_data, strict=True)}
    for output, limit, (_, response) in zip(comparison.outputs, limits, usual, strict=True):
        batch = batches[output.trial]
        sample, ours, theirs = batch.label, output.reference, output.candidate
        if limit.by_row and ours.size and ours.shape == theirs.shape:
            errors = limit.errors(ours, error_between(ours, theirs))
            sample = batch.names[errors[: len(batch.names)].argmax()]
        tops = [trial.top1_agreement[output.name] for trial in comparison.trials]
        top1 = None if None in tops else float(np.mean(np.array(tops)))
        error = output.tolerance_used * limit.rtol
        if ours.dtype.kind != "f":  # a label flips where two scores nearly tie, so all count as one
            used = [trial.tolerance_used[output.name] for trial in comparison.trials]
            error, sample = float(np.mean(used)) * limit.rtol, "all samples together"
        found.append(OutputError(output.name, error, sample, response, top1))
    assert comparison.telling_trial
    return found, comparison.telling_trial.arrays


def _usual_answers(plan: Plan) -> list[tuple[SampleTolerance, float]]:
    """For each output of fp32: how a sample is measured, and how far its samples lie apart."""
    sizes, changes = defaultdict(list), defaultdict(list)
    first: dict[tuple, np.ndarray] = {}
    by_row: dict[int, bool] = {}
    floats: dict[int, bool] = {}
    for batch in plan.own_data:
        for index, output in enumerate(plan.reference.run(batch.arrays)):
            by_row[index] = by_row.get(index, True) and output.shape[:1] == (batch.rows,)
            for row in output[:, None] if by_row[index] else [output]:
                other = first.setdefault((index, row.shape), row)
                is_known = row.dtype.kind != "f"
                unmasked = is_known or ~np.isnan(ordinary(row) + ordinary(other))
                change = np.where(unmasked, error_between(row, other), 0)
                is_float = floats[index] = row.dtype.kind == "f"
                sizes[index].append(sizes_of(row, 1)[0] if is_float else 1)
                changes[index].append(sizes_of(change, 1)[0] if is_float else np.mean(change > 0))
    found = []
    for index, own in sizes.items():
        usual = float(np.median(own))
        scales = np.maximum(own, usual)
        response = float(np.max(changes[index] / np.where(scales, scales, 1)))
        found.append((SampleTolerance(0, 0, usual, by_row[index] and floats[index]), response))
    return found
