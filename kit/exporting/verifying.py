"""Holding an exported file against the model."""

import io
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kit.core import foreign_text, progress
from kit.exporting.branches import BRANCH, Branches
from kit.exporting.job import Job
from kit.exporting.result import Export
from kit.graph.onnx_file import OnnxFile
from kit.graph.walk import opsets_of
from kit.models.calling.escapes import WatchedRunner
from kit.parity.comparison import Comparison
from kit.parity.judge import judge
from kit.parity.tolerance import Tolerance
from kit.parity.trials.plan import Plan
from kit.runtimes.onnx_runtime import OrtRunner
from kit.runtimes.runner import RunError

_CHEAP_INPUT = 200_000  # numbers


class Verifier:
    def __init__(self, job: Job, plan: Plan, tolerance: Tolerance | None, log: io.StringIO) -> None:
        self.plan, self.tolerance, self.log = plan, tolerance, log
        self.watched = WatchedRunner(job.runner)
        self.doubtful_sizes: list[dict[str, int]] = []  # one exporter's doubts hold for the next

    def doubt(self, sizes: list[dict[str, int]]) -> None:
        self.doubtful_sizes += [size for size in sizes if size not in self.doubtful_sizes]

    def verified(self, path: Path, exporter: str) -> Export:
        file = OnnxFile.open(path)
        comparison = self._compare(file, traced=exporter == "torchscript")
        failed = comparison.status == "failed"
        return Export(
            comparison.status,
            ("Export failed at the verification stage. " if failed else "") + comparison.message,
            path,
            sum(part.stat().st_size for part in path.parent.iterdir() if part.is_file()),
            len(file.model.graph.node),
            opsets_of(file.model).get("", 0),
            exporter,
            file.inputs,
            file.outputs,
            comparison,
            stage="verification" if failed else None,
            source=comparison.source,
            advice=BRANCH if comparison.source in self.watched.readings else "",
        )

    def _compare(self, file: OnnxFile, traced: bool) -> Comparison:
        progress.step("Loading the file in ONNX Runtime")
        try:
            runtime = OrtRunner(file)
        except RunError as error:
            message = f"ONNX Runtime can't load the file: {error}"
            return Comparison("failed", message, "PyTorch", "ONNX Runtime", source=error.source)
        plan = replace(self.plan, also_at=self.doubtful_sizes, stuck={}, refused=[])
        if not (traced and foreign_text.tracer_froze_a_value(self.log.getvalue())):
            return judge(plan, runtime, self.tolerance)
        # The tracer froze something that Python read from a tensor: a value, or a size.
        branches = Branches(self.watched, plan.signature, self.log.getvalue())
        plan.reference, plan.also_on = self.watched, branches.data_for_other_sides()
        plan.also_at = [*plan.also_at, *self._far_sizes()]
        result = judge(plan, runtime, self.tolerance)
        if result.ok and (line := branches.unproved()):
            result.status, result.source = "inconclusive", line
            result.message = (
                "Not proved: the model reads a tensor's value, the file keeps what the example "
                "gave, and no test data gave anything else."
            )
        return result

    def _far_sizes(self) -> Iterator[dict[str, int]]:
        numbers = sum(math.prod(tensor.shape) for tensor in self.plan.signature)
        for name, size in self.plan.sizes.items():
            far = max(4 * size, 64) + 1
            if numbers // size * far < _CHEAP_INPUT:
                yield {name: far}

    def failing_axis(self, result: Export) -> str | None:
        """An axis with a size at which every trial fails, while others pass."""
        trials = result.comparison.trials
        for name in self.plan.sizes:
            failing = {trial.sizes[name] for trial in trials if trial.problem}
            passing = {trial.sizes[name] for trial in trials if not trial.problem}
            if failing and len(passing) <= 1 + len(failing) and not failing & passing:
                return name
        return None
