"""The result of `convert`."""

from dataclasses import dataclass, field
from pathlib import Path

from kit.core.findings import Finding
from kit.graph.onnx_file import Port
from kit.parity.comparison import Comparison
from kit.render.blocks import Block, Code, Fields, Folded, Note, Verdict
from kit.render.result import NOT_JSON, Result

_MAX_SHOWN = 12
_MAX_LOG = 20_000


@dataclass(repr=False, eq=False)
class Conversion(Result):
    message: str
    target: str
    path: Path | None = None  # None if nothing was built; NAME.failed.* if what was built is wrong
    edition: str = ""  # the tool that answered, with its version
    inputs: list[Port] = field(default_factory=list)  # as the converter reports them
    outputs: list[Port] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)  # made to a copy, before converting
    findings: list[Finding] = field(default_factory=list)
    comparison: Comparison | None = None  # None if the result was not run
    profile: dict[str, tuple[int, ...]] = field(default_factory=dict)  # min, opt and max, by axis
    command: str = ""
    notes: list[str] = field(default_factory=list)
    log: str = field(default="", metadata=NOT_JSON)

    def summary(self) -> list[Block]:
        """The verdict, any findings, and what was built."""
        ranges = ("{}: min {}, opt {}, max {}".format(n, *r) for n, r in self.profile.items())
        pairs = [
            ("file", self.path),
            ("built by", self.edition),
            ("inputs", "\n".join(map(str, self.inputs))),
            ("outputs", "\n".join(map(str, self.outputs))),
            ("profile", "\n".join(ranges)),
            ("changes", "\n".join(self.changes)),
            ("by hand", self.command),
        ]
        findings = [Code(str(finding)) for finding in self.findings[:_MAX_SHOWN]]
        notes = map(Note, self.notes)
        return [Verdict(self.status, self.message), *findings, Fields(pairs), *notes]

    def log_blocks(self) -> list[Block]:
        text = "(The start is in .log.)\n" * (len(self.log) > _MAX_LOG) + self.log[-_MAX_LOG:]
        return [Folded("The converter's log", [Code(text)])] if self.log else []

    def blocks(self) -> list[Block]:
        details = self.comparison.details() if self.comparison else []
        return self.summary() + details + self.log_blocks()
