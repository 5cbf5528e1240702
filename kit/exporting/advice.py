"""The line to change after a failed export, and the usual way to rewrite it."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from kit.core import foreign_text
from kit.core.errors import ExportError
from kit.core.process.quiet import captured
from kit.core.signature import Signature
from kit.core.source import SourceLine
from kit.exporting.attempts import Attempts, NoFile, WrongFile
from kit.exporting.result import Export
from kit.exporting.verifying import BRANCH
from kit.models.calling.escapes import WatchedRunner
from kit.runtimes.runner import RunError

BATCH_OF_ONE = "where a shape starts with 1, write x.shape[0]; or export with dynamic=None"
_LOOP = (
    "this line runs once for each item of {axis}, and a graph keeps the example's count. "
    "Work on the whole tensor at once (or use torch.vmap), or leave {axis} fixed"
)
_RARE_TYPE = "ONNX Runtime runs few operators in {dtype}. Export model.float()"
_UNSUPPORTED = (
    "ONNX has no counterpart of {operation} here. Try a newer opset, write it with other "
    "operators, or move it outside the model"
)
_SIZE = (
    "the code depends on the size of {axis}. Use x.shape[...] without int(), give squeeze() its "
    "axis, and don't branch on a size; or leave {axis} fixed"
)


def explain(best: NoFile | WrongFile, attempts: Attempts) -> None:
    """Give the error or the result its line and its advice."""
    ends = [a.error if isinstance(a, NoFile) else a.result for a in attempts.made]
    reasons = [end.reason if isinstance(end, ExportError) else end.message for end in ends]
    axis, verifier = None if isinstance(best, NoFile) else best.failing_axis, attempts.verifier
    rare = verifier.watched.float_types & {"bfloat16", "float64"}
    unloadable = any(isinstance(end, Export) and not end.comparison.trials for end in ends)
    if rare and (unloadable or foreign_text.mentions(" ".join(reasons), "bfloat16")):
        source, advice = None, _RARE_TYPE.format(dtype=min(rare))
    else:
        with captured(attempts.log):
            source, advice = _advise(verifier.watched, verifier.plan.signature, reasons, axis)
    end = best.error if isinstance(best, NoFile) else best.result
    end.source = source or next((other.source for other in ends if other.source), None)
    end.advice = advice or end.advice


def _advise(
    runner: WatchedRunner, signature: Signature, reasons: Sequence[str], failing_axis: str | None
) -> tuple[SourceLine | None, str]:
    """`reasons` are the attempts' errors; `failing_axis` is one at whose other sizes it failed."""
    example = signature.examples
    runner.run(example)
    for reason in filter(foreign_text.is_unsupported, reasons):
        for operation in foreign_text.operators_in(reason):
            if operation in runner.operations:
                return runner.operations[operation], _UNSUPPORTED.format(operation=operation)
    if failing_axis and (line := _loop_over(runner, signature, failing_axis)):
        return line, _LOOP.format(axis=failing_axis)
    if runner.readings:
        varied = [line for line, seen in runner.readings.items() if len(seen) > 1]
        if varied or not failing_axis:
            return next(iter(varied or runner.readings)), BRANCH
    if failing_axis:
        return runner.operations.get("squeeze"), _SIZE.format(axis=failing_axis)
    if any(map(foreign_text.is_unsupported, reasons)):
        return None, _UNSUPPORTED.format(operation="this operation")
    if random := next((name for name in runner.operations if "rand" in name), None):
        return runner.operations[random], "draw random numbers outside, and pass them in"
    return None, ""


def _loop_over(runner: WatchedRunner, signature: Signature, axis: str) -> SourceLine | None:
    """The first line that runs more often when the axis is longer."""
    before = dict(runner.calls)
    doubled = [
        np.tile(
            tensor.example,
            [1 + (tensor.dynamic.get(a) == axis) for a in range(tensor.example.ndim)],
        )
        for tensor in signature
    ]
    with suppress(RunError):
        runner.run(doubled)
        return next((at for at, n in runner.calls.items() if n > before.get(at, n)), None)
    return None
