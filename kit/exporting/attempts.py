"""One try at an export, from capture to verdict, and the three ways in which it can end."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from kit.core import progress
from kit.core.errors import ExportError
from kit.core.process.collector import collector_paused
from kit.core.process.quiet import captured
from kit.exporting import finish
from kit.exporting.exporters import Capture
from kit.exporting.job import Job
from kit.exporting.result import Export
from kit.exporting.rewrites.state.sequence import compare_in_sequence
from kit.exporting.verifying import BRANCH, Verifier
from kit.models.calling.borrowing import state_restored
from kit.models.calling.escapes import traceable_len
from kit.parity.measuring.tolerance import Tolerance
from kit.parity.trials.plan import Plan
from kit.render.blocks import count

_UNREACHED = "Both sides are in the file. To verify the other one, give an example that takes it"


@dataclass
class NoFile:
    label: str
    error: ExportError


@dataclass
class WrongFile:
    label: str
    result: Export
    job: Job
    failing_axis: str | None  # one at whose other sizes it fails


@dataclass
class UsableFile:
    """Passed, or inconclusive."""

    label: str
    result: Export


Attempt = NoFile | WrongFile | UsableFile


class Attempts:
    """What strategies work with, and what they have come to so far."""

    def __init__(self, job: Job, plan: Plan, tolerance: Tolerance | None) -> None:
        self.job, self.log = job, io.StringIO()
        self.verifier = Verifier(job, plan, tolerance, self.log)
        self.made: list[Attempt] = []

    def next_path(self) -> Path:
        folder = self.job.scratch / str(len(self.made))
        (folder / "work").mkdir(parents=True, exist_ok=True)
        return folder / "model.onnx"

    def export(self, label: str, job: Job, capture: Callable[[Job], Capture]) -> Attempt:
        progress.step(f"Exporting with {label}")
        self.log.write(f"===== {label} =====\n")
        path = self.next_path()
        job = replace(job, scratch=path.with_name("work"))
        try:
            with (
                captured(self.log),
                state_restored(job.runner.model),
                traceable_len(job.length_readers),
                collector_paused(),
            ):
                graph = capture(job)
            self.verifier.doubt(graph.doubtful_sizes)
            progress.step("Storing shapes and saving")
            with captured(self.log):
                bare = finish.write(graph.model, job, path)
        except ExportError as error:
            return NoFile(label, error)
        exporter, rewrites = graph.exporter, graph.rewrites
        del graph
        notes = [f"No shape is stored for {count(len(bare), 'value')}: the data decides it."]
        attempt = self.judged(label, job, path, exporter, notes if bare else [])
        attempt.result.rewrites = finish.with_their_nodes(rewrites, path)
        if attempt.result.advice == BRANCH and any(r.kind == "branch" for r in rewrites):
            attempt.result.advice = _UNREACHED
        return attempt

    def judged(
        self, label: str, job: Job, path: Path, exporter: str, notes: list[str]
    ) -> WrongFile | UsableFile:
        in_sequence = partial(compare_in_sequence, job, self.verifier)
        compare = in_sequence if job.state else self.verifier.compared
        with state_restored(job.runner.model):  # or the next capture would find the trials' caches
            result = self.verifier.verified(path, exporter, compare)
        result.state = [carried.pair for carried in job.state]
        result.notes += notes
        if result.status == "failed":
            return WrongFile(label, result, job, self.verifier.failing_axis(result))
        return UsableFile(label, result)
