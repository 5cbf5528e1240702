"""Trying one way of exporting after another, until a file is proved."""

import io
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kit.batching.rebatch import rebatch
from kit.core import foreign_text, progress
from kit.core.errors import ExportError, KitError
from kit.core.process.collector import collector_paused
from kit.core.process.quiet import captured
from kit.exporting import advice, finish
from kit.exporting.branches import Branches
from kit.exporting.exporters import Exporter
from kit.exporting.job import Job
from kit.exporting.result import Export
from kit.graph.onnx_file import OnnxFile
from kit.graph.walk import opsets_of
from kit.models.calling.borrowing import state_restored
from kit.models.calling.escapes import WatchedRunner, traceable_len
from kit.parity.comparison import Comparison
from kit.parity.judge import judge
from kit.parity.tolerance import Tolerance
from kit.parity.trials.plan import Plan
from kit.render.blocks import count
from kit.runtimes.onnx_runtime import OrtRunner
from kit.runtimes.runner import RunError

_CHEAP_INPUT = 200_000  # numbers


class Attempts:
    def __init__(self, job: Job, plan: Plan, tolerance: Tolerance | None) -> None:
        self.job, self.plan, self.tolerance = job, plan, tolerance
        self.watched = WatchedRunner(job.runner)
        self.log = io.StringIO()
        self.outcomes: list[tuple[str, Export | ExportError]] = []
        self.doubtful_sizes: list[dict[str, int]] = []  # one exporter's doubts hold for the next

    def best(self, exporters: list[Exporter]) -> Export:
        """The first file that doesn't fail, else the last. Raises ExportError if there is none."""
        for label, outcome in self._each(exporters):
            self.log.write(
                f"{outcome.log if isinstance(outcome, ExportError) else outcome.message}\n"
            )
            self.outcomes.append((label, outcome))
            if _usable(outcome):
                break
        outcomes = [outcome for _, outcome in self.outcomes]
        files = [outcome for outcome in outcomes if isinstance(outcome, Export)]
        best = files[-1] if files else outcomes[0]
        if not _usable(best):
            self._explain(best)
        best.log = self.log.getvalue()
        best.attempts = [
            f"{label}: {f'failed at {outcome.stage}' if outcome.stage else outcome.status}"  # type: ignore[union-attr]
            for label, outcome in self.outcomes
        ]
        if isinstance(best, ExportError):
            raise best
        return best

    def _each(self, exporters: list[Exporter]) -> Iterator[tuple[str, Export | ExportError]]:
        suffix = f", {self.job.enlarged}" if self.job.enlarged else ""
        for exporter in exporters:
            label = exporter.label + suffix
            outcome = self._export(exporter, label, [])
            yield label, outcome
            if isinstance(outcome, ExportError):  # a frozen length gives a wrong file, not an error
                continue
            self.watched.run([slot.example for slot in self.plan.slots])
            if readers := list(self.watched.length_readers.values()):
                label += ", with len() kept dynamic"
                yield label, self._export(exporter, label, readers)
        batch = self.plan.batch_axis
        for label, outcome in self.outcomes[::-1] if batch else ():
            if isinstance(outcome, Export) and self._failing_axis(outcome) == batch:
                yield f"{label}, then re-batched", self._rebatch(outcome)

    def _next_path(self) -> Path:
        folder = self.job.scratch / str(len(self.outcomes))
        (folder / "work").mkdir(parents=True)
        return folder / "model.onnx"

    def _export(self, exporter: Exporter, label: str, len_readers: list) -> Export | ExportError:
        progress.step(f"Exporting with {label}")
        self.log.write(f"===== {label} =====\n")
        path = self._next_path()
        job = replace(self.job, scratch=path.with_name("work"))
        try:
            with (
                captured(self.log),
                state_restored(job.runner.model),
                traceable_len(len_readers),
                collector_paused(),
            ):
                capture = exporter.capture(job)
            self.doubtful_sizes += [
                s for s in capture.doubtful_sizes if s not in self.doubtful_sizes
            ]
            progress.step("Storing shapes and saving")
            with captured(self.log):
                bare = finish.write(capture.model, job, path)
        except ExportError as error:
            return error
        del capture
        result = self._verified(path, exporter.name)
        if bare:
            result.notes.append(
                f"No shape is stored for {count(len(bare), 'value')}: the data decides it."
            )
        return result

    def _rebatch(self, failed: Export) -> Export | ExportError:
        progress.step("Re-batching the graph")
        path, file = self._next_path(), OnnxFile.open(failed.path)
        batch_axes = {
            name: next((a for a, label in axes.items() if label == self.plan.batch_axis), None)
            for name, axes in zip(self.job.input_names, self.job.axes, strict=True)
        }
        try:
            changes = rebatch(file, "dynamic", batch_axes)
        except KitError as error:
            return ExportError("re-batching", str(error), log=str(error))
        finish.store(file, self.job, path, refresh=True)
        result = self._verified(path, failed.exporter)
        if not _usable(result):
            return ExportError("verification", result.message, log=result.message)
        result.notes += changes
        return result

    def _verified(self, path: Path, exporter: str) -> Export:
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
            advice=advice.BRANCH if comparison.source in self.watched.readings else "",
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
        branches = Branches(self.watched, plan.slots, self.log.getvalue())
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
        numbers = sum(math.prod(slot.example.shape) for slot in self.plan.slots)
        for name, size in self.plan.sizes.items():
            far = max(4 * size, 64) + 1
            if numbers // size * far < _CHEAP_INPUT:
                yield {name: far}

    def _failing_axis(self, result: Export) -> str | None:
        """An axis with a size at which every trial fails, while others pass."""
        trials = result.comparison.trials
        for name in self.plan.sizes:
            failing = {trial.sizes[name] for trial in trials if trial.problem}
            passing = {trial.sizes[name] for trial in trials if not trial.problem}
            if failing and len(passing) <= 1 + len(failing) and not failing & passing:
                return name
        return None

    def _explain(self, best: Export | ExportError) -> None:
        outcomes = [outcome for _, outcome in self.outcomes]
        reasons = [o.reason if isinstance(o, ExportError) else o.message for o in outcomes]
        axis = self._failing_axis(best) if isinstance(best, Export) else None
        with captured(self.log):
            found = advice.advise(self.watched, self.plan.slots, reasons, axis)
        best.source = found.source or next((o.source for o in outcomes if o.source), None)
        best.advice = found.rewrite or best.advice


def _usable(outcome: Export | ExportError) -> bool:
    return isinstance(outcome, Export) and outcome.status != "failed"
