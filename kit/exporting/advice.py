"""The line to change after a failed export, and the usual way to rewrite it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from kit.core import foreign_text
from kit.core.source import SourceLine
from kit.models.calling.escapes import WatchedRunner
from kit.parity.trials.data import Slot
from kit.runtimes.runner import RunError

BRANCH = (
    "Python decides here from a tensor's value, and a graph keeps only one outcome. "
    "Use torch.where(condition, a, b) or torch.cond, and keep .item() and .numpy() out of forward"
)
BATCH_OF_ONE = "where a shape starts with 1, write x.shape[0]; or export with dynamic=None"
_LOOP = (
    "this line runs once for each item of {axis}, and a graph keeps the example's count. "
    "Work on the whole tensor at once (or use torch.vmap), or leave {axis} fixed"
)
_UNSUPPORTED = (
    "ONNX has no counterpart of {operation} here. Try a newer opset, write it with other "
    "operators, or move it outside the model"
)
_SIZE = (
    "the code depends on the size of {axis}. Use x.shape[...] without int(), give squeeze() its "
    "axis, and don't branch on a size; or leave {axis} fixed"
)


@dataclass
class Advice:
    source: SourceLine | None = None
    rewrite: str = ""


def advise(
    runner: WatchedRunner, slots: Sequence[Slot], reasons: Sequence[str], failing_axis: str | None
) -> Advice:
    """`reasons` are the attempts' errors; `failing_axis` is one at whose other sizes it failed."""
    example = [slot.example for slot in slots]
    runner.run(example)
    rare = runner.float_types & {"bfloat16", "float64"}
    if rare and any(re.search("can't load|bfloat16", reason) for reason in reasons):
        return Advice(None, f"ONNX Runtime runs few operators in {min(rare)}. Export model.float()")
    for reason in filter(foreign_text.is_unsupported, reasons):
        for operation in foreign_text.operators_in(reason):
            if operation in runner.operations:
                return Advice(
                    runner.operations[operation], _UNSUPPORTED.format(operation=operation)
                )
    if failing_axis and (line := _loop_over(runner, slots, failing_axis)):
        return Advice(line, _LOOP.format(axis=failing_axis))
    if runner.readings:
        varied = [line for line, seen in runner.readings.items() if len(seen) > 1]
        if varied or not failing_axis:
            return Advice(next(iter(varied or runner.readings)), BRANCH)
    if failing_axis:
        return Advice(runner.operations.get("squeeze"), _SIZE.format(axis=failing_axis))
    if any(map(foreign_text.is_unsupported, reasons)):
        return Advice(None, _UNSUPPORTED.format(operation="this operation"))
    if random := next((name for name in runner.operations if "rand" in name), None):
        return Advice(runner.operations[random], "draw random numbers outside, and pass them in")
    return Advice()


def _loop_over(runner: WatchedRunner, slots: Sequence[Slot], axis: str) -> SourceLine | None:
    """The first line that runs more often when the axis is longer."""
    before = dict(runner.calls)
    doubled = [
        np.tile(slot.example, [1 + (slot.axes.get(a) == axis) for a in range(slot.example.ndim)])
        for slot in slots
    ]
    with suppress(RunError):
        runner.run(doubled)
        return next((at for at, n in runner.calls.items() if n > before.get(at, n)), None)
    return None
