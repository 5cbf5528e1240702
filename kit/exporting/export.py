"""`export`: try the exporters in turn, until a file is verified."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from kit.core import progress
from kit.core.errors import ExportError, KitError
from kit.core.files import PathLike, as_path, failed_path, staging, unquote
from kit.core.process import interrupts
from kit.core.process.memory import TooLarge
from kit.core.signature import Role, Signature, TensorSpec
from kit.exporting.advice import BATCH_OF_ONE
from kit.exporting.attempts import Attempts
from kit.exporting.exporters import EXPORTERS
from kit.exporting.job import Job
from kit.exporting.result import Export
from kit.exporting.strategies import best_export
from kit.graph.onnx_file import OnnxFile
from kit.graph.publishing import check_model_destination, publish_model
from kit.graph.walk import unused_name
from kit.models.calling.borrowing import borrowed, unwrap
from kit.models.calling.torch_runner import TorchRunner
from kit.models.loading.load import load_model
from kit.models.loading.origin import weights_note
from kit.models.probing.dynamic import with_dynamic_axes
from kit.models.probing.example import runner_for
from kit.models.watching.values import Snapshot, as_given, snapshot
from kit.parity.measuring.tolerance import Tolerance
from kit.parity.trials.plan import Plan
from kit.parity.trials.samples import Preprocess
from kit.precision.lowering import Lowering, adopt
from kit.render.calls import recorded
from kit.repairs.libraries import parse_opset
from kit.runtimes.runner import RunError


@recorded
def export(
    model: Any,
    inputs: Any = None,
    path: PathLike | None = None,
    *,
    dynamic: Any = "batch",
    opset: int | None = None,
    exporter: str | None = None,
    tolerance: Tolerance | None = None,
    precision: str | None = None,
    calibration: Any = None,
    preprocess: Preprocess | None = None,
    keep_fp32: Iterable[str] = (),
    rewrite: bool = True,
) -> Export:
    """Export `model` to one ONNX file, and verify it on new data at other sizes.

    A file that fails verification is written as `NAME.failed.onnx`, and `path` is left alone.
    Raises ExportError if no file could be written at all. `exporter` is "dynamo" or "torchscript";
    by default, both are tried. With `precision` "fp16" or "int8", the verified file is then
    converted, but for the layers in `keep_fp32`, and judged on any `calibration` data. Code that
    can't be exported as it stands is rewritten in the graph, unless `rewrite` is False.
    """
    if exporter not in (None, *EXPORTERS):
        raise KitError(f"exporter is {' or '.join(EXPORTERS)}, not {exporter!r}.")
    opset = None if opset is None else parse_opset(opset)
    lowering = Lowering.of(precision, calibration, preprocess, keep_fp32)
    destination = as_path(path) if path is not None else default_path(model)
    check_model_destination(destination)
    with progress.shown(), staging(destination) as scratch:
        loaded = load_model(model) if isinstance(model, str | Path) else model
        initial = snapshot(unwrap(loaded))
        with borrowed(loaded) as module, interrupts.never_lost():
            job, plan = _prepare(module, inputs, dynamic, opset, scratch, initial)
            job.exporter = exporter
            result = best_export(Attempts(job, plan, tolerance), rewrite)
            if lowering and result.status != "failed":
                _lower(result, lowering, plan)
        final = failed_path(destination) if result.status == "failed" else destination
        publish_model(result.path, final)
    result.path = final
    result.notes += filter(None, [job.runner.entry.note])
    result.message = f"{result.message} {weights_note(module)}".strip()
    return result


def _lower(result: Export, lowering: Lowering, plan: Plan) -> None:
    state = [
        TensorSpec(pair.input, (), pair.initial.dtype.name, role=Role.STATE).holding(pair.initial)
        for pair in result.state
    ]
    signature = Signature([*plan.signature.freed(None), *state]) if state else plan.signature
    adopt(result, lowering.apply(result.path, signature))
    lowered = OnnxFile.open(result.path)
    result.size, result.nodes = result.path.stat().st_size, len(lowered.model.graph.node)
    if result.status == "failed":
        result.stage = "precision"


def default_path(model: Any) -> Path:
    named = isinstance(model, str | Path)
    name = re.split(r"[:/\\]", unquote(str(model)))[-1] if named else type(unwrap(model)).__name__
    return Path(re.sub(r"[^\w.-]+", "_", name).lower() + ".onnx")


def _prepare(
    model: Any, inputs: Any, dynamic: Any, opset: int | None, scratch: Path, initial: Snapshot
) -> tuple[Job, Plan]:
    progress.step("Running the model")
    runner = runner_for(model, inputs)
    if not runner.output_paths:
        raise ExportError("input", "the model returns no tensor, so there is nothing to export")
    signature = with_dynamic_axes(runner, dynamic)
    axes = [tensor.dynamic for tensor in signature]
    taken: set[str] = set()
    input_names = [unused_name(tensor.name, taken) for tensor in signature]
    output_names = [
        unused_name(f"{n}_out" if n in taken else n, taken) for n in runner.output_names
    ]
    tensors = tuple(runner.tensors(_enlarged(runner, signature, initial)))
    job = Job(runner, tensors, axes, input_names, output_names, opset, scratch, initial=initial)
    if any(
        tensor.shape != given.shape
        for tensor, given in zip(tensors, runner.inputs.values, strict=True)
    ):
        job.enlarged = "on a larger example"
    return job, Plan(runner, signature)


def _enlarged(runner: TorchRunner, signature: Signature, initial: Snapshot) -> list[np.ndarray]:
    """The example with its dynamic axes at 2 or more, since exporters take a 1 for a constant."""
    arrays = signature.examples
    ones = {name for name, size in signature.sizes.items() if size == 1}
    for name in sorted(ones):
        larger = []
        for tensor, array in zip(signature, arrays, strict=True):
            repeats = [2 if tensor.dynamic.get(axis) == name else 1 for axis in range(array.ndim)]
            larger.append(np.tile(array, repeats))
        try:
            _run_from_any_state(runner, larger, initial)
            arrays = larger
        except TooLarge as error:
            advice = f"use a smaller one, or keep {name} fixed: a dynamic axis is exported at 2"
            raise TooLarge(error.what, error.shortage, advice) from error
        except RunError as error:
            if name == signature.batch:
                raise ExportError(
                    "input",
                    f"the model itself runs only at batch 1. At batch 2: {error}",
                    error.source,
                    BATCH_OF_ONE,
                ) from error
    return arrays


def _run_from_any_state(runner: TorchRunner, arrays: list[np.ndarray], initial: Snapshot) -> None:
    try:
        runner.run(arrays)
    except RunError:  # what the example's call left behind may have the example's size
        with as_given(runner.model, initial):
            runner.run(arrays)
