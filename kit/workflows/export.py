"""`export`: try the exporters in turn, until a file is proved."""

import gc
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from kit.core import progress
from kit.core.errors import ExportError, KitError
from kit.core.files import PathLike, as_path, publish, staging
from kit.core.quiet import captured
from kit.exporting import finish
from kit.exporting.exporters import EXPORTERS, Exporter, exporters_for
from kit.exporting.job import Job
from kit.graph.onnx_file import OnnxFile
from kit.graph.walk import opsets_of, unused_name
from kit.models.borrowing import borrowed, state_restored, unwrap
from kit.models.dynamic import dynamic_axes
from kit.models.example import example_for
from kit.models.torch_runner import TorchRunner
from kit.parity.comparison import Comparison
from kit.parity.data import Slot
from kit.parity.judge import judge
from kit.parity.tolerance import Tolerance
from kit.parity.trials import Plan
from kit.render.blocks import count
from kit.runtimes.onnx_runtime import OrtRunner
from kit.runtimes.runner import RunError
from kit.workflows.export_result import Export
from kit.workflows.load import load_model

_LOWEST_OPSET = 7


def export(
    model: Any,
    inputs: Any = None,
    path: PathLike | None = None,
    *,
    dynamic: Any = "batch",
    opset: int | None = None,
    exporter: str | None = None,
    tolerance: Tolerance | None = None,
) -> Export:
    """Export `model` to one ONNX file, and verify it on new data at other sizes.

    A file that fails verification is written as `NAME.failed.onnx`, and `path` is left alone.
    Raises ExportError if no file could be written at all. `exporter` is "dynamo" or
    "torchscript"; by default, both are tried.
    """
    _check_options(opset, exporter)
    with progress.shown():
        loaded = load_model(model) if isinstance(model, str | Path) else model
        with borrowed(loaded) as module:
            destination = as_path(path) if path is not None else default_path(model)
            with staging(destination) as scratch:
                job, plan = _prepare(module, inputs, dynamic, opset and int(opset), scratch)
                chosen = [e for e in EXPORTERS if e.name == exporter] or exporters_for(job)
                result = _best_attempt(chosen, job, plan, destination, tolerance)
                final = _failed(destination) if result.status == "failed" else destination
                publish(result.path, final)
    result.path = final
    return result


def _check_options(opset: Any, exporter: str | None) -> None:
    newest = onnx.defs.onnx_opset_version()
    if opset is not None and not (
        isinstance(opset, Integral) and _LOWEST_OPSET <= int(opset) <= newest
    ):
        raise KitError(f"opset is a number from {_LOWEST_OPSET} to {newest}, not {opset!r}.")
    names = [known.name for known in EXPORTERS]
    if exporter not in (None, *names):
        raise KitError(f"exporter is {' or '.join(names)}, not {exporter!r}.")


def default_path(model: Any) -> Path:
    named = isinstance(model, str | Path)
    name = re.split(r"[:/\\]", str(model))[-1] if named else type(unwrap(model)).__name__
    return Path(re.sub(r"[^\w.-]+", "_", name).lower() + ".onnx")


def _failed(path: Path) -> Path:
    return path.with_name(f"{path.stem}.failed{path.suffix}")


def _prepare(
    model: Any, inputs: Any, dynamic: Any, opset: int | None, scratch: Path
) -> tuple[Job, Plan]:
    progress.step("Running the model")
    example = example_for(model, inputs)
    runner = example.runner
    if not runner.output_paths:
        raise ExportError("input", "the model returns no tensor, so there is nothing to export")
    axes, batch = dynamic_axes(example, dynamic)
    slots = example.slots(axes)
    taken: set[str] = set()
    input_names = [unused_name(slot.name, taken) for slot in slots]
    output_names = [
        unused_name(f"{n}_out" if n in taken else n, taken) for n in runner.output_names
    ]
    tensors = tuple(runner.tensors(_enlarged(runner, slots, batch)))
    job = Job(runner, tensors, axes, input_names, output_names, opset, scratch)
    return job, Plan(runner, slots, batch)


def _enlarged(runner: TorchRunner, slots: list[Slot], batch: str | None) -> list[np.ndarray]:
    """The example with its dynamic axes at 2 or more, since exporters take a 1 for a constant."""
    arrays = [slot.example for slot in slots]
    ones = {name for s in slots for axis, name in s.axes.items() if s.example.shape[axis] == 1}
    for name in sorted(ones):
        larger = []
        for slot, array in zip(slots, arrays, strict=True):
            repeats = [2 if slot.axes.get(axis) == name else 1 for axis in range(array.ndim)]
            larger.append(np.tile(array, repeats))
        try:
            runner.run(larger)
            arrays = larger
        except RunError as error:
            if name == batch:
                raise ExportError(
                    "input",
                    f"the model itself runs only at batch 1. At batch 2: {error}",
                    error.source,
                    "where a shape starts with 1, write x.shape[0]; or export with dynamic=None",
                ) from error
    return arrays


def _best_attempt(
    exporters: list[Exporter], job: Job, plan: Plan, destination: Path, tolerance: Tolerance | None
) -> Export:
    log = io.StringIO()
    outcomes: list[Export | ExportError] = []
    attempts = []
    for exporter in exporters:
        log.write(f"===== {exporter.label} =====\n")
        folder = job.scratch / exporter.name
        (folder / "work").mkdir(parents=True)
        try:
            path = folder / destination.name
            outcome = _attempt(
                exporter, replace(job, scratch=folder / "work"), plan, path, tolerance, log
            )
        except ExportError as error:
            log.write(error.log)
            outcomes.append(error)
            attempts.append(f"{exporter.label}: failed at {error.stage}")
            continue
        log.write(f"{outcome.message}\n")
        outcomes.append(outcome)
        attempts.append(
            f"{exporter.label}: {'failed at verification' if outcome.stage else outcome.status}"
        )
        if outcome.status != "failed":
            break
    files = [outcome for outcome in outcomes if isinstance(outcome, Export)]
    best = files[-1] if files else next((error for error in outcomes if error.source), outcomes[0])
    best.attempts, best.log = attempts, log.getvalue()
    if isinstance(best, ExportError):
        raise best
    if best.status == "failed":
        best.source = next((outcome.source for outcome in outcomes if outcome.source), None)
    return best


def _attempt(
    exporter: Exporter,
    job: Job,
    plan: Plan,
    path: Path,
    tolerance: Tolerance | None,
    log: io.StringIO,
) -> Export:
    progress.step(f"Exporting with {exporter.label}")
    with captured(log), state_restored(job.runner.model), _without_garbage_collection():
        capture = exporter.capture(job)
    progress.step("Storing shapes and saving")
    with captured(log):
        bare = finish.write(capture.model, job, path)
    plan = replace(plan, also_at=capture.doubtful_sizes, stuck={}, refused=[])
    del capture
    file = OnnxFile.open(path)
    comparison = _verify(file, plan, tolerance)
    failed = comparison.status == "failed"
    return Export(
        comparison.status,
        ("Export failed at the verification stage. " if failed else "") + comparison.message,
        path,
        sum(part.stat().st_size for part in path.parent.iterdir() if part.is_file()),
        len(file.model.graph.node),
        opsets_of(file.model).get("", 0),
        exporter.name,
        file.inputs,
        file.outputs,
        comparison,
        stage="verification" if failed else None,
        source=comparison.source,
        notes=[f"No shape is stored for {count(len(bare), 'value')}: it depends on the data."]
        * bool(bare),
    )


def _verify(file: OnnxFile, plan: Plan, tolerance: Tolerance | None) -> Comparison:
    progress.step("Loading the file in ONNX Runtime")
    try:
        runtime = OrtRunner(file)
    except RunError as error:
        message = f"ONNX Runtime can't load the file: {error}"
        return Comparison(
            "failed", message, plan.reference.label, "ONNX Runtime", source=error.source
        )
    return judge(plan, runtime, tolerance)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Capture makes millions of small objects, and scanning them takes a fifth of its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
