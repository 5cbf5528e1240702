"""The Workbench's last result, and the further calls that can be made on its file."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kit.core.errors import KitError
from kit.core.files import as_path
from kit.diagnosis.report import Report
from kit.exporting.result import Export
from kit.graph.onnx_file import OnnxFile
from kit.parity.sides import is_onnx_file
from kit.render.calls import Call, Named
from kit.repairs.result import Fix
from kit.widgets.choice import ModelChoice


@dataclass(frozen=True)
class Press:
    """A press of Export, Check or Fix, and what came of it."""

    choice: ModelChoice | None
    call: Call
    result: Export | Report | Fix
    typed_reference: Callable[[], str | None]  # read when a step runs
    keep_in_fp32: Callable[[list[str]], None]  # presses again, with these layers in fp32
    pick: Callable[[list[int]], None]  # presses Fix again, with one of its candidates

    @property
    def verb(self) -> str:
        return self.call.verb.__name__.title()

    @property
    def temporary(self) -> bool:
        return not isinstance(self.result, Report)

    @property
    def file(self) -> Named:
        """Pasted, the code writes a temporary file to the current folder."""
        path = self.result.path
        return Named(repr(path.name if self.temporary else str(path)), path)

    def reference(self) -> Named | str | None:
        """With none typed, a fix's original serves, if it is sound and takes the same inputs."""
        result, source = self.result, self.call.arguments[0]
        if isinstance(result, Export):
            return source
        if typed := self.typed_reference():
            return typed
        if isinstance(result, Fix) and not result.before.errors:
            return source if result.before.inputs == result.after.inputs else None
        return None

    def sources(self) -> set[Path]:
        """The user's files behind this one, with their weights. Saving must leave them alone."""
        named = self.call.arguments[0], self.reference()
        found = {as_path(path) for path in named if isinstance(path, str)}
        for path in list(found):
            with suppress(KitError):  # no ONNX file, or one whose weights are missing
                found |= OnnxFile.open(path).files()
        return {path.absolute() for path in found}

    def then(self, verb: Callable[..., Any], *arguments: Any, **options: Any) -> Call:
        """A further call at the same sizes, after the lines that write the file."""
        setup = self.call.lines() if self.temporary else self.call.setup
        if inputs := not isinstance(self.result, Fix) and self.call.options.get("inputs"):
            # A model has its own names for the inputs of a file that was opened.
            by_place = isinstance(arguments[0], str) and not is_onnx_file(arguments[0])
            ports = getattr(self.result, "inputs", ())
            complete = isinstance(inputs, dict) and len(inputs) == len(ports)
            options = {"inputs": [*inputs.values()] if by_place and complete else inputs} | options
        return Call(verb, arguments, options, setup)
