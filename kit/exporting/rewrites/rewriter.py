"""The steps of a capture at which a rewrite can act."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import onnx_ir as ir
import torch
from torch.overrides import TorchFunctionMode

from kit.exporting.job import Job
from kit.exporting.rewrites.record import Rewrite


class Rewriter:
    """Made anew for each capture. It acts only on what it meets, and notes that in `done`."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.done: list[Rewrite] = []
        self.results: list[torch.Tensor] = []  # further outputs of the file
        self.kept: list[torch.Tensor] = []  # tensors whose values `on_graph` needs to find

    def note(self, rewrite: Rewrite) -> None:
        if rewrite not in self.done:
            self.done.append(rewrite)

    def on_inputs(self, tensors: Sequence[torch.Tensor]) -> None:
        """The stand-ins that the model is about to get, whose dynamic sizes are symbols."""

    def while_running(self) -> AbstractContextManager:
        """Entered around the model's Python, as torch.export runs it."""
        return nullcontext()

    def on_program(self, program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
        return program

    def translations(self) -> dict[Any, Callable[..., Any]]:
        """For torch.onnx.export's `custom_translation_table`."""
        return {}

    def on_graph(self, model: ir.Model, kept: list[ir.Value]) -> None:
        """Before the graph is optimised. `kept` are the values of the tensors in `self.kept`."""


class Intercepting(TorchFunctionMode):
    """Hands torch's functions to `handlers` by name. One may decline with NotImplemented."""

    def __init__(
        self, handlers: Mapping[str, Callable[..., Any]], seen: Callable[[Any], None] | None = None
    ) -> None:
        super().__init__()
        self.handlers, self.seen = handlers, seen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler, kwargs = self.handlers.get(getattr(func, "__name__", "")), kwargs or {}
        result = handler(*args, **kwargs) if handler else NotImplemented
        if result is NotImplemented:
            result = func(*args, **kwargs)
        if self.seen:
            self.seen(result)
        return result
