"""A few lines that fail as a model's export did, with none of its weights or data."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import resolve_name

from kit.core import progress
from kit.core.source import SourceLine, source_of_frame
from kit.exporting.job import Job
from kit.models.calling import trees
from kit.models.calling.borrowing import state_restored
from kit.models.calling.following import Following, Operation, made_by
from kit.runtimes.runner import RunError

_MOST_TRIED = 6  # operations of the line
_LITERALS = (int, float, str, slice, torch.dtype, type(None), type(...))
_SCRIPT = """\
import torch  # {version}

class Model(torch.nn.Module):
    def forward(self, {names}):
        return {call}

inputs = ({inputs},)
program = torch.onnx.export(Model().eval(), inputs, dynamo=True{opset})
print(program(*inputs))"""


class _Code(str):
    """Shown without quotes."""

    __repr__ = str.__str__


class _OnLine(Following):
    def __init__(self, inputs: Sequence[torch.Tensor], line: SourceLine) -> None:
        super().__init__(inputs)
        self.line = line
        self.calls: dict[str, tuple[Any, Any, Any]] = {}  # by name, with tensors of no content

    def follow(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.func = func
        return super().follow(name, func, args, kwargs)

    def observe(self, operation: Operation, run: Callable[[], Any]) -> Any:
        result, source = run(), source_of_frame(operation.caller)
        is_here = source and source.place == self.line.place
        if is_here and operation.tensors and made_by(operation, result):
            blank = trees.map_tensors((operation.args, operation.kwargs), lambda t: t.to("meta"))
            self.calls.setdefault(resolve_name(self.func) or "", (self.func, *blank))
        return result


def reproduction(job: Job, line: SourceLine | None) -> str:
    """For the operation on `line` that fails to export by itself. Empty if there is none."""
    if line is None:
        return ""
    progress.step("Looking for the operation that fails")
    tensors = job.fresh_tensors()
    with suppress(RunError), state_restored(job.runner.model), _OnLine(tensors, line) as seen:
        job.runner.call(tensors)
    calls = [(name, call) for name, call in seen.calls.items() if name and _is_plain(call[1:])]
    for name, (func, args, kwargs) in calls[::-1][:_MOST_TRIED]:
        if _fails_alone(func, (args, kwargs), job.opset):
            return _script(name, args, kwargs, job.opset)
    return ""


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return torch.is_tensor(value) or isinstance(value, _LITERALS)


def _maker(like: torch.Tensor) -> Any:
    return torch.rand if like.is_floating_point() or like.is_complex() else torch.zeros


def _fails_alone(func: Any, arguments: Any, opset: int | None) -> bool:
    class Model(nn.Module):
        def forward(self, *tensors: torch.Tensor) -> Any:
            supply = iter(tensors)
            args, kwargs = trees.map_tensors(arguments, lambda _: next(supply))
            return func(*args, **kwargs)

    inputs = tuple(_maker(t)(t.shape, dtype=t.dtype) for t in trees.tensors(arguments))
    runs = False
    with suppress(Exception):  # such as a factorisation, which refuses random numbers
        runs = Model()(*inputs) is not None
    try:
        program = torch.onnx.export(Model().eval(), inputs, dynamo=True, opset_version=opset)
        if runs and program:
            program(*inputs)
    except Exception:
        return True
    return False


def _script(name: str, args: Any, kwargs: Any, opset: int | None) -> str:
    tensors = trees.tensors((args, kwargs))
    names = [_Code(f"x{index}") for index in range(len(tensors))]
    supply = iter(names)
    args, kwargs = trees.map_tensors((args, kwargs), lambda _: next(supply))
    words = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
    function = name if name.startswith("torch.") else f"torch.ops.{name}"
    makers = (f"torch.{_maker(t).__name__}({tuple(t.shape)}, dtype={t.dtype})" for t in tensors)
    return _SCRIPT.format(
        version=torch.__version__,
        names=", ".join(names),
        call=f"{function}({', '.join(words)})",
        inputs=", ".join(makers),
        opset=f", opset_version={opset}" if opset else "",
    )
