"""All the changes of one fix, made in order on a copy of the file."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kit.batching.plan import BatchPlan, declared_batch, layouts
from kit.batching.rebatch import Batch, rebatch_with_plan
from kit.core import progress
from kit.core.findings import Finding, Repair
from kit.diagnosis.examine import examine
from kit.diagnosis.rules import batch as batch_rule
from kit.graph.editing.edits import apply
from kit.graph.onnx_file import OnnxFile
from kit.graph.shapes.stored_shapes import store_shapes
from kit.graph.walk import dims_of, graphs_in
from kit.render.blocks import count, listed
from kit.repairs import libraries, pinning

_MAX_ROUNDS = 60
_ABOUT_STORED_SHAPES = {"declare", "refresh_shapes"}
_KEEPS_NUMBERS = {
    *("refresh_shapes", "store_missing_shapes", "sort_nodes", "rename_duplicates"),
    *("remove_nodes", "set_ir_version", "set_opset", "declare"),
}


@dataclass(frozen=True)
class Wishes:
    batch: Batch | None = None
    shapes: pinning.Shapes = field(default_factory=dict)
    opset: int | None = None
    simplify: bool = False


@dataclass
class Choice:
    """A finding, and which of its repairs was made."""

    finding: Finding
    pick: int

    @property
    def repair(self) -> Repair:
        return self.finding.repairs[self.pick]


class Draft:
    """`picks` says which repair to make for each finding in turn, if not the best."""

    def __init__(self, original: OnnxFile, wishes: Wishes, picks: Sequence[int] = ()) -> None:
        self.file, self.picks = original.copy(), picks
        self.choices: list[Choice] = []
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
        self.bare = store_shapes(self.file, refresh=bool(self.changes))
        if (added := _unshaped(original) - len(self.bare)) > 0:
            self.changes.append(f"shapes are stored for {count(added, 'more value')}")

    @property
    def changes_numbers(self) -> bool:
        kinds = {edit["kind"] for choice in self.choices for edit in choice.repair.edits}
        return bool(self.resized or kinds - _KEEPS_NUMBERS)

    @property
    def alternatives(self) -> list[str]:
        return [
            _in_words(choice.finding, repair)
            for choice in self.choices
            for repair in choice.finding.repairs
            if repair is not choice.repair
        ]

    def _repair(self) -> bool:
        """Make the repairs that a check proposes. Returns whether the batch is fixed inside."""
        for _ in range(_MAX_ROUNDS):
            findings = examine(self.file).findings
            holds_batch = any(finding.code == batch_rule.CODE for finding in findings)
            done = [choice.finding.repairs for choice in self.choices]
            for finding in findings:
                kinds = {edit["kind"] for repair in finding.repairs[:1] for edit in repair.edits}
                # The stated outputs are evidence of what a batch that is fixed inside should give.
                waits = holds_batch and kinds <= _ABOUT_STORED_SHAPES
                waits |= kinds <= {"store_missing_shapes"}  # that is done last
                if not (waits or finding.repairs in done or finding.cause in self.resized):
                    self._make(finding)
                    break
            else:
                break
        return holds_batch

    def _make(self, finding: Finding) -> None:
        turn = len(self.choices)
        pick = self.picks[turn] if turn < len(self.picks) else 0
        choice = Choice(finding, min(pick, len(finding.repairs) - 1))
        progress.step(f"Repairing {finding.cause}")
        apply(self.file, choice.repair)
        self.choices.append(choice)
        self.changes.append(_in_words(finding, choice.repair))

    def _rebatch(self, batch: Batch | None, holds_batch: bool) -> None:
        axes = next(layouts(self.file.inputs), None)
        declared = declared_batch(self.file, axes) if axes else None
        stated: Batch = declared or "dynamic"
        if not holds_batch and (batch is None or (axes and batch == stated)):
            return
        progress.step("Following the batch through the graph")
        changes, plan = rebatch_with_plan(self.file, batch or stated)
        self.changes += changes
        if plan.holds or declared_batch(self.repaired, plan.axes):
            self.plan = plan

    def obstacles(self) -> str:
        """What following the batch showed, to explain a proof that failed."""
        for kinds, words in (
            (("crash",), "The batch can't be taken through {}."),
            (
                ("mixing",),
                "The graph mixes samples at {}, so a batch is not its samples one by one.",
            ),
        ):
            if self.plan and (names := self.plan.places_of(*kinds)):
                return words.format(listed([f'"{name}"' for name in names[:3]]))
        return ""


def _in_words(finding: Finding, repair: Repair) -> str:
    named = not finding.cause or finding.cause in repair.description
    return repair.description if named else f'"{finding.cause}": {repair.description}'


def _unshaped(file: OnnxFile) -> int:
    total = 0
    for graph in graphs_in(file.model.graph):
        shaped = {v.name for v in (*graph.value_info, *graph.output) if dims_of(v) is not None}
        total += sum(name not in shaped for node in graph.node for name in node.output if name)
    return total
