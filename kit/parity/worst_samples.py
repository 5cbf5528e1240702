"""Ranking people's own samples by how much the two sides differ on them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kit.parity.measuring.difference import OutputComparison, measure
from kit.parity.trials.samples import Batch
from kit.render.blocks import Block, Table

_SHOWN = 5


@dataclass
class SampleResult:
    """One sample, with the figures of the output on which it did worst."""

    name: str  # its file, or "sample 12"
    problem: str  # empty when it matches
    output: str = ""
    max_abs_error: float = np.nan
    relative_error: float = np.nan
    tolerance_used: float = np.inf


def results_for(
    batch: Batch, outputs: Sequence[OutputComparison], failure: str
) -> list[SampleResult]:
    def one(row: int, name: str, output: OutputComparison) -> SampleResult:
        ours, theirs, used = output.reference, output.candidate, output.used
        if ours.shape == theirs.shape and ours.shape[:1] == (batch.rows,):
            ours, theirs = ours[row : row + 1], theirs[row : row + 1]
            used = None if used is None else used[row : row + 1]
        found = measure(ours, theirs, output.tolerance, used)
        figures = found.max_abs_error, found.relative_error, found.tolerance_used
        return SampleResult(name, found.problem, output.name, *figures)

    def worst(row: int, name: str) -> SampleResult:
        found = [one(row, name, output) for output in outputs] or [SampleResult(name, failure)]
        return max(found, key=lambda result: result.tolerance_used)

    return [worst(row, name) for row, name in enumerate(batch.names)]


def worst_table(samples: Sequence[SampleResult]) -> list[Block]:
    rows = [
        (
            sample.name,
            sample.output,
            f"{sample.max_abs_error:.1e}",
            f"{sample.relative_error:.1e}",
            f"{sample.tolerance_used:.2g}",
            "failed" if sample.problem else "passed",
        )
        for sample in samples[:_SHOWN]
    ]
    header = ["worst samples", "output", "max error", "relative", "times the tolerance", "status"]
    return [Table(header, rows)] if rows else []
