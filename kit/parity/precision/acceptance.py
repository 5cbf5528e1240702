"""Whether a file of lower precision is close enough to the fp32 file."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kit.parity.detections import aligned
from kit.parity.difference import error_between, measure
from kit.parity.samples import Batch
from kit.parity.tolerance import EXACT
from kit.runtimes.runner import Runner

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
        off = f"{self.name} is off by {self.error:.2%} on {self.sample}"
        if self.error > LIMITS[precision]:
            return f"{off}, and {precision} is allowed {LIMITS[precision]:.0%}"
        # A large bias would otherwise let a file pass that has lost all that follows the input.
        if self.response and self.error > self.response / 2:
            return f"{off}, and changes by only {self.response:.2%} from one sample to another"
        return ""


def output_errors(
    exact: Runner, lowered: Runner, batches: Sequence[Batch]
) -> tuple[list[OutputError], Batch]:
    """Each output's error, and the batch with the largest."""
    outputs: dict[str, OutputError] = {}
    first: dict[tuple, np.ndarray] = {}
    agreements: dict[str, list[float]] = {}
    worst, largest = batches[0], 0.0
    for batch in batches:
        wanted, got, names = exact.run(batch.arrays), lowered.run(batch.arrays), exact.output_names
        if len(names) != len(wanted):
            names = [f"output_{index}" for index in range(len(wanted))]
        got = aligned(wanted, got, [name in exact.unordered_outputs for name in names])
        for name, all_ours, all_theirs in zip(names, wanted, got, strict=True):
            output = outputs.setdefault(name, OutputError(name))
            rows = [(batch.label, all_ours, all_theirs)]
            if all_ours.shape == all_theirs.shape and all_ours.shape[:1] == (batch.rows,):
                rows = list(zip(batch.names, all_ours[:, None], all_theirs[:, None], strict=False))
            for sample, ours, theirs in rows:
                error = _distance(ours, theirs)
                if error >= output.error:
                    output.error, output.sample = error, sample
                if error > largest:
                    worst, largest = batch, error
                other = first.setdefault((name, ours.shape), ours)
                output.response = max(output.response, _distance(ours, other))
                if (top1 := measure(ours, theirs, EXACT).top1_agreement) is not None:
                    agreements.setdefault(name, []).append(top1)
    for name, shares in agreements.items():
        outputs[name].top1_agreement = float(np.mean(shares))
    return list(outputs.values()), worst


def _distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    if ours.shape != theirs.shape:
        return np.inf
    if ours.dtype.kind != "f":
        return float(np.mean(ours != theirs)) if ours.size else 0
    error = float(np.linalg.norm(error_between(ours, theirs)))
    size = float(np.linalg.norm(ours[np.isfinite(ours)].astype(np.float64)))
    return error / size if size else error
