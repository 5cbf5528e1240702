"""Holding an exported file against the model."""

import io
from collections.abc import Callable
from pathlib import Path

from kit.exporting.job import Job
from kit.exporting.result import Export
from kit.graph.onnx_file import OnnxFile
from kit.graph.walk import opsets_of
from kit.models.calling.escapes import WatchedRunner
from kit.models.watching.reference import ModelReference
from kit.parity.compare import NO_KERNEL, compare_with
from kit.parity.comparison import Comparison
from kit.parity.doubts import BRANCH_UNTRIED
from kit.parity.measuring.tolerance import Tolerance
from kit.parity.trials.plan import Plan

BRANCH = (
    "Python decides here from a tensor's value, and a graph keeps only one outcome. "
    "Use torch.where(condition, a, b) or torch.cond, and keep .item() and .numpy() out of forward"
)
RARE_TYPE = "ONNX Runtime runs few operators in this type on a CPU. Export model.float()"
_ADVICE = ((BRANCH_UNTRIED, BRANCH), (NO_KERNEL, RARE_TYPE))


class Verifier:
    def __init__(self, job: Job, plan: Plan, tolerance: Tolerance | None, log: io.StringIO) -> None:
        self.plan, self.tolerance, self.log = plan, tolerance, log
        self.runner, self.initial = job.runner, job.initial
        self.watched = WatchedRunner(job.runner)
        self.doubtful_sizes: list[dict[str, int]] = []  # one exporter's doubts hold for the next

    def doubt(self, sizes: list[dict[str, int]]) -> None:
        for given in sizes:  # the axes of a model's state are not the trials' to choose
            own = {name: size for name, size in given.items() if name in self.plan.sizes}
            self.doubtful_sizes += [own] * (own not in [{}, *self.doubtful_sizes])

    def compared(self, file: OnnxFile) -> Comparison:
        reference = ModelReference(self.runner, self.initial)
        plan = Plan(reference, self.plan.signature, self.doubtful_sizes, is_export=True)
        return compare_with(plan, file, self.tolerance)[0]

    def verified(self, path: Path, exporter: str, compare: Callable[..., Comparison]) -> Export:
        file = OnnxFile.open(path)
        comparison = compare(file)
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
            advice=next((text for sign, text in _ADVICE if sign in comparison.message), ""),
        )

    def failing_axis(self, result: Export) -> str | None:
        """An axis with a size at which every trial fails, while others pass."""
        trials = result.comparison.trials
        for name in self.plan.sizes:
            failing = {trial.sizes[name] for trial in trials if trial.problem}
            passing = {trial.sizes[name] for trial in trials if not trial.problem}
            if failing and 0 < len(passing) <= 1 + len(failing) and not failing & passing:
                return name
        return None
