"""All the changes of one fix, made in order on a copy of the file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kit.batching.moves import BatchPlan
from kit.batching.plan import declared_batch, layouts
from kit.batching.rebatch import Batch, parse_batch, rebatch_with_plan
from kit.core import progress
from kit.core.findings import Finding, Repair
from kit.diagnosis.report import Report
from kit.diagnosis.rules import batch as batch_rule
from kit.graph.onnx_file import OnnxFile
from kit.graph.shapes.stored_shapes import store_shapes, without_shape
from kit.render.blocks import count, listed
from kit.repairs import libraries, pinning
from kit.repairs.mending import BOOKKEEPING, Mender, kinds_of

_KEEPS_NUMBERS = BOOKKEEPING | {"store_missing_shapes", "remove_nodes", "declare"}
_OBSTACLES = {
    "crash": "The batch can't be taken through {}.",
    "mixing": "The graph mixes samples at {}, so a batch is not its samples one by one.",
}


@dataclass(frozen=True)
class Wishes:
    batch: Batch | None
    shapes: pinning.Shapes
    opset: int | None
    simplify: bool

    @classmethod
    def of(cls, file: OnnxFile, specs: Any, batch: Any, opset: Any, simplify: bool) -> "Wishes":
        shapes, given_batch = pinning.split_batch(file, specs)
        batch = given_batch if batch is None else parse_batch(batch)
        return cls(batch, shapes, None if opset is None else libraries.parse_opset(opset), simplify)


class Draft:
    """`picks` says which repair to make for each finding in turn, if not the best."""

    def __init__(self, original: OnnxFile, wishes: Wishes, picks: Sequence[int] = ()) -> None:
        self.file = original.copy()
        self.mender = Mender(self.file, picks)
        self.plan: BatchPlan | None = None  # set if the original can't stand for the new batch
        self.changes = pinning.restate_fixed_sizes(self.file, wishes.shapes)
        # The sizes that the user asked for are not what a repair may change.
        self.resized = {port.name for port in self.file.inputs if port not in original.inputs}
        if self.resized:
            store_shapes(self.file, refresh=True)
        holds_batch = self._repair()
        self.repaired = self.file.copy()
        self.changes += pinning.pin(self.file, wishes.shapes)
        self._rebatch(wishes.batch, holds_batch)
        if holds_batch:
            self._repair()
        if wishes.opset:
            progress.step(f"Converting to opset {wishes.opset}")
            self.changes += libraries.change_opset(self.file, wishes.opset)
        if wishes.simplify:
            progress.step("Simplifying")
            self.changes += libraries.simplify(self.file)
        progress.step("Storing shapes")
        bare = store_shapes(self.file, refresh=bool(self.changes))
        if (added := len(without_shape(original.model)) - len(bare)) > 0:
            self.changes.append(f"shapes are stored for {count(added, 'more value')}")

    @property
    def changes_numbers(self) -> bool:
        kinds = kinds_of(*(repair for _, repair in self.mender.made))
        return bool(self.resized or kinds - _KEEPS_NUMBERS)

    @property
    def alternatives(self) -> list[str]:
        made = self.mender.made
        return [_in_words(f, other) for f, repair in made for other in f.repairs if other != repair]

    def _repair(self) -> bool:
        """Make the repairs that a check proposes. Returns whether the batch is fixed inside."""
        earlier = len(self.mender.made)
        report = self.mender.mend(self._is_due)
        self.changes += [_in_words(*made) for made in self.mender.made[earlier:]]
        return _holds_batch(report)

    def _is_due(self, finding: Finding, report: Report) -> bool:
        kinds = kinds_of(finding.repairs[0])
        # The stated outputs are evidence of what a batch that is fixed inside should give.
        waits = _holds_batch(report) and kinds <= {"declare", "refresh_shapes"}
        waits |= kinds <= {"store_missing_shapes"}  # that is done last
        return not waits and finding.cause not in self.resized

    def _rebatch(self, batch: Batch | None, holds_batch: bool) -> None:
        axes = next(layouts(self.file.inputs), {})
        stated: Batch = declared_batch(self.file, axes) or "dynamic"
        if not holds_batch and (batch is None or (axes and batch == stated)):
            return
        progress.step("Following the batch through the graph")
        changes, plan = rebatch_with_plan(self.file, batch or stated)
        self.changes += changes
        if plan.holds or declared_batch(self.repaired, plan.axes):
            self.plan = plan

    def obstacles(self) -> str:
        """What following the batch showed, to explain a proof that failed."""
        for kind, words in _OBSTACLES.items():
            if self.plan and (names := self.plan.places_of(kind)):
                return words.format(listed([f'"{name}"' for name in names[:3]]))
        return ""


def drafts(original: OnnxFile, wishes: Wishes) -> Iterator[Draft]:
    """The best repairs first, then the runners-up, those that differ least before the others."""
    queue: list[tuple[int, ...]] = [()]
    for picks in queue:
        yield (draft := Draft(original, wishes, picks))
        made = [finding.repairs.index(repair) for finding, repair in draft.mender.made]
        for turn, (finding, _) in list(enumerate(draft.mender.made))[len(picks) :]:
            queue += [(*made[:turn], pick) for pick in range(1, len(finding.repairs))]


def _in_words(finding: Finding, repair: Repair) -> str:
    named = not finding.cause or finding.cause in repair.description
    return repair.description if named else f'"{finding.cause}": {repair.description}'


def _holds_batch(report: Report) -> bool:
    return any(finding.code == batch_rule.CODE for finding in report.findings)
