"""Making the repairs that a check proposes, one after another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kit.core import progress
from kit.core.findings import Finding, Repair
from kit.diagnosis.examine import examine
from kit.diagnosis.report import Report
from kit.graph.editing import edits
from kit.graph.onnx_file import OnnxFile

BOOKKEEPING = {"refresh_shapes", "sort_nodes", "rename_duplicates", "set_ir_version", "set_opset"}
_MAX_ROUNDS = 60


@dataclass
class Mender:
    file: OnnxFile
    picks: Sequence[int] = ()  # which repair to make for each finding in turn, if not the best
    made: list[tuple[Finding, Repair]] = field(default_factory=list)

    def mend(self, is_due: Callable[[Finding, Report], bool]) -> Report:
        """Returns the report on what is left."""
        for _ in range(_MAX_ROUNDS):
            report, done = examine(self.file), [finding.repairs for finding, _ in self.made]
            untried = (f for f in report.findings if f.repairs and f.repairs not in done)
            if not (finding := next((f for f in untried if is_due(f, report)), None)):
                break
            pick = self.picks[len(done)] if len(done) < len(self.picks) else 0
            progress.step(f"Repairing {finding.cause}")
            edits.apply(self.file, repair := finding.repairs[: pick + 1][-1])
            self.made.append((finding, repair))
        return report


def kinds_of(*repairs: Repair) -> set[str]:
    return {edit["kind"] for repair in repairs for edit in repair.edits}
