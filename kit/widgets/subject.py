"""The file that further steps work on, and each step as a call and as its Python."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from kit.core.errors import KitError
from kit.core.files import as_path
from kit.diagnosis.report import Report
from kit.exporting.result import Export
from kit.graph.onnx_file import OnnxFile
from kit.graph.walk import unused_name
from kit.parity.sides import is_onnx_file
from kit.render.result import Result
from kit.repairs.result import Fix
from kit.widgets.recipe import Named, call_text, value_of, values_of

R = TypeVar("R", bound=Result)


@dataclass(frozen=True)
class Subject:
    result: Export | Report | Fix
    script: list[str]  # the lines that write the file
    reference: Callable[[], Named | str | None]  # read when a step runs
    inputs: Any = None

    @property
    def temporary(self) -> bool:
        return not isinstance(self.result, Report)

    @property
    def file(self) -> Named:
        """Pasted, the script writes a temporary file to the current folder."""
        path = self.result.path
        return Named(repr(path.name if self.temporary else str(path)), path)

    def sources(self) -> set[Path]:
        """The user's files behind this one, with their weights. Saving must leave them alone."""
        opened = self.result.original if isinstance(self.result, Fix) else self.result.path
        reference = self.reference()
        found = set()
        for path in (opened, as_path(reference)) if isinstance(reference, str) else (opened,):
            found.add(path)
            with suppress(KitError):  # no ONNX file, or one whose weights are missing
                found |= OnnxFile.open(path).files()
        return {path.absolute() for path in found}

    def sizes(self, reference: Named | str | None = None) -> dict[str, Any]:
        """The `inputs` argument, for a call on the file alone or beside `reference`."""
        if not self.inputs:
            return {}
        # A model has its own names for the inputs of a file that was opened.
        by_place = isinstance(reference, str) and not is_onnx_file(reference)
        if by_place and len(self.inputs) == len(getattr(self.result, "inputs", ())):
            return {"inputs": list(self.inputs.values())}
        return {"inputs": self.inputs}

    def needed_reference(self) -> Named | str:
        if reference := self.reference():
            return reference
        raise KitError("Type a Reference above: the file or model to compare this file with.")

    def call(self, verb: Callable[..., R], *arguments: Any, **options: Any) -> R:
        """Run `kit.VERB`. The result's code starts with the lines that write the file."""
        result = verb(*map(value_of, arguments), **values_of(options))
        name = unused_name("result", set(map(repr, (*arguments, *options.values()))))
        line = call_text(f"{name} = kit.{verb.__name__}", list(map(repr, arguments)), options)
        shown = f"display({name}, kit.view({name}))" if options.get("layers") else name
        imports = ["from IPython.display import display"] if options.get("layers") else []
        result.code = "\n".join([self.script[0], *imports, *self.script[1:], line, shown])
        result.folders |= self.result.folders
        return result

    def hidden_folders(self) -> list[Path]:
        return [self.result.path.parent] if self.temporary else []
