"""Where a model's numbers and sizes escape into Python, which an exporter can't follow."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch

from kit.core.source import SourceLine, is_model_code, source_of_frame
from kit.models.calling.following import Following, Operation, made_by
from kit.models.calling.torch_runner import TorchRunner

READS_VALUES = {"__bool__", "item", "tolist", "__int__", "__float__", "__index__", "numpy"}
READS_VALUES |= {"__array__", "is_nonzero", "equal", "allclose", "__contains__"}
READS_SHAPE = {"zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones"}
READS_SHAPE |= {"new_full", "new_empty", "new_tensor"}


class WatchedRunner(TorchRunner):
    """A runner that notes, over all its runs, what the model's Python does with its tensors."""

    def __init__(self, runner: TorchRunner) -> None:
        vars(self).update(vars(runner))
        self.readings: set[SourceLine] = set()  # the lines that read a tensor's value
        self.operations: dict[str, SourceLine] = {}  # each operation's first use
        self.calls: dict[SourceLine, int] = {}  # operations that each line ran, in the last run
        self.length_readers: dict[int, dict[str, Any]] = {}  # globals of code that calls len()

    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        self.calls = {}
        with _Reads(self, tensors):
            return super().call(tensors)


class _Reads(Following):
    ends_trail = READS_SHAPE

    def __init__(self, notes: WatchedRunner, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__(inputs)
        self.notes = notes

    def observe(self, operation: Operation, run: Callable[[], Any]) -> Any:
        result, name, notes = run(), operation.name, self.notes
        frame: Any = operation.caller
        if name == "__len__":
            notes.length_readers |= callers_of(frame)
        if not (operation.behind and (source := source_of_frame(frame))):
            return result
        if made_by(operation, result):
            notes.operations.setdefault(name.strip("_"), source)
            notes.calls[source] = notes.calls.get(source, 0) + 1
        elif name in READS_VALUES:
            notes.readings.add(source)
        return result


def callers_of(frame: FrameType) -> dict[int, dict[str, Any]]:
    """The globals of all model code on the stack: len(boxes) may go through Boxes.__len__."""
    frames = (caller for caller, _ in traceback.walk_stack(frame))
    return {id(f.f_globals): f.f_globals for f in frames if is_model_code(f.f_code.co_filename)}


@contextmanager
def traceable_len(namespaces: Sequence[dict[str, Any]]) -> Iterator[None]:
    """Python's `len` turns a dynamic size into a number. This one leaves it dynamic."""

    def length(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.shape[0]
        return type(value).__len__(value) if hasattr(type(value), "__len__") else len(value)

    with ExitStack() as undo:
        for namespace in namespaces:
            if "len" not in namespace:
                namespace["len"] = length
                undo.callback(namespace.pop, "len")
        yield
