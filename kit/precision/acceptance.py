"""Whether a file of lower precision is close enough to the fp32 file."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kit.parity.detections import aligned
from kit.parity.difference import error_between, measure
from kit.parity.tolerance import EXACT
from kit.parity.trials.samples import Batch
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
        off = f"{self.name} is off by {self.error:.2%} on {self.sample}"
        if self.error > LIMITS[precision]:
            return f"{off}, and {precision} is allowed {LIMITS[precision]:.0%}"
        # A large bias would otherwise let a file pass that has lost all that follows the input.
        if self.response and self.error > self.response / 2:
            return f"{off}, and changes by only {self.response:.2%} from one sample to another"
        return ""


@dataclass
class _Measured:
    """One output on one sample. The figures are root mean squares."""

    sample: str
    batch: Batch
    size: float
    error: float
    response: float
    top1: float | None


def output_errors(
    exact: Runner, lowered: Runner, batches: Sequence[Batch]
) -> tuple[list[OutputError], Batch]:
    """Each output's error, and the batch with the largest."""
    found = []
    for name, rows in _measure_all(exact, lowered, batches).items():
        # An answer that happens to lie near zero is judged by the size that answers usually have.
        usual = float(np.median([row.size for row in rows]))
        scales = np.array([max(row.size, usual) or 1 for row in rows])
        errors = np.array([row.error for row in rows]) / scales
        response = np.array([row.response for row in rows]) / scales
        tops = [row.top1 for row in rows if row.top1 is not None]
        worst, top1 = rows[errors.argmax()], float(np.mean(tops)) if tops else None
        output = OutputError(name, float(errors.max()), worst.sample, float(response.max()), top1)
        found.append((output, worst.batch))
    telling = max(found, key=lambda pair: pair[0].error)[1] if found else batches[0]
    return [output for output, _ in found], telling


def _measure_all(
    exact: Runner, lowered: Runner, batches: Sequence[Batch]
) -> dict[str, list[_Measured]]:
    measured: dict[str, list[_Measured]] = {}
    first: dict[tuple, np.ndarray] = {}
    for batch in batches:
        wanted, got, names = exact.run(batch.arrays), lowered.run(batch.arrays), exact.output_names
        if len(got) != len(wanted):
            raise RunError(f"it gives {len(got)} outputs, and should give {len(wanted)}")
        if len(names) != len(wanted):
            names = [f"output_{index}" for index in range(len(wanted))]
        got = aligned(wanted, got, [name in exact.unordered_outputs for name in names])
        for name, all_ours, all_theirs in zip(names, wanted, got, strict=True):
            rows = [(batch.label, all_ours, all_theirs)]
            if all_ours.shape == all_theirs.shape and all_ours.shape[:1] == (batch.rows,):
                rows = list(zip(batch.names, all_ours[:, None], all_theirs[:, None], strict=False))
            for sample, ours, theirs in rows:
                size = _rms(ours[np.isfinite(ours)]) if ours.dtype.kind == "f" else 1
                response = _distance(ours, first.setdefault((name, ours.shape), ours))
                top1 = measure(ours, theirs, EXACT).top1_agreement
                row = _Measured(sample, batch, size, _distance(ours, theirs), response, top1)
                measured.setdefault(name, []).append(row)
    return measured


def _distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    if ours.shape != theirs.shape:
        return np.inf
    if ours.dtype.kind != "f":
        return float(np.mean(ours != theirs)) if ours.size else 0
    return _rms(error_between(ours, theirs))


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).mean())) if values.size else 0
