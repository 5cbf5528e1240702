"""`compare`: a model against a file, or two files."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from kit.core import progress
from kit.core.errors import KitError
from kit.core.files import existing_file, system_errors_explained, unquote
from kit.core.formats import Format, format_of
from kit.graph.onnx_file import OnnxFile
from kit.parity.by_layer import add_layers
from kit.parity.comparison import Comparison
from kit.parity.judge import judge
from kit.parity.tolerance import Tolerance
from kit.parity.trials.data import Slot
from kit.parity.trials.file_inputs import axis_names, batch_name, slots_for
from kit.parity.trials.plan import Plan
from kit.parity.trials.samples import Batch, Preprocess, Samples
from kit.render.calls import recorded
from kit.runtimes.onnx_runtime import OrtRunner
from kit.runtimes.opening import open_to_run
from kit.runtimes.runner import RunError, Runner


@recorded
@system_errors_explained()
def compare(
    reference: Any,
    candidate: Any,
    inputs: Any = None,
    *,
    layers: bool = False,
    data: Any = None,
    preprocess: Preprocess | None = None,
    tolerance: Tolerance | None = None,
) -> Comparison:
    """Run both sides on `inputs`, on new data, and at other sizes of every dynamic axis.

    `reference` is a PyTorch model or an ONNX file; `candidate` is an ONNX file. With `layers`,
    the result also names the first layer that differs. `data` adds your own samples: a folder, an
    array or an iterable, each put through `preprocess`.
    """
    if hasattr(candidate, "forward") and not hasattr(reference, "forward"):
        raise KitError("The model goes first, and the file second: compare(model, file).")
    if preprocess and data is None:
        raise KitError("preprocess is applied to data=, and none was given.")
    file = open_to_run(candidate)
    with progress.shown(), reference_side(reference, file, inputs) as (runner, slots):
        samples = None if data is None else Samples(data, slots, preprocess)
        result = compare_with(runner, slots, file, tolerance, brief=layers, own_data=samples or ())
        result.path = file.path
        if samples:
            result.unreadable = samples.unreadable
            result.notes += samples.notes()
        if layers:
            add_layers(result, runner, file)
    if getattr(reference, "training", False):
        result.notes.append("The model is in train mode. It was compared in eval mode.")
    return result


def compare_with(
    runner: Runner,
    slots: list[Slot],
    file: OnnxFile,
    tolerance: Tolerance | None = None,
    *,
    brief: bool = False,
    own_data: Iterable[Batch] = (),
) -> Comparison:
    label = file.name if isinstance(runner, OrtRunner) else "ONNX Runtime"
    if label == runner.label:
        runner.label, label = "the reference", "the candidate"
    progress.step(f"Loading {file.path.name}")
    try:
        runtime = OrtRunner(file, label=label)
    except RunError as error:
        message = f"ONNX Runtime can't load {file.path.name}: {error}"
        return Comparison("failed", message, runner.label, label, source=error.source)
    try:
        return judge(
            Plan(
                runner, slots, batch_name([s.axes for s in slots]), brief=brief, own_data=own_data
            ),
            runtime,
            tolerance,
        )
    except RunError as error:
        raise KitError(f"The reference, {runner.label}, refuses the input: {error}") from error


def is_onnx_file(side: Any) -> bool:
    if not isinstance(side, str | Path):
        return hasattr(side, "status")
    with suppress(KitError):  # it may be a model's name
        if format_of(existing_file(side)) is Format.ONNX:
            return True
    return unquote(str(side)).lower().endswith(".onnx")


@contextmanager
def reference_side(side: Any, file: OnnxFile, inputs: Any) -> Iterator[tuple[Runner, list[Slot]]]:
    """A runner for the reference, and example inputs for it and for `file`."""
    if is_onnx_file(side):
        yield _file_side(open_to_run(side), file, inputs)
        return
    from kit.models.calling.borrowing import borrowed  # two files need no torch
    from kit.models.loading.load import load_model

    with borrowed(load_model(side) if isinstance(side, str | Path) else side) as model:
        yield _model_side(model, file, inputs)


def _file_side(reference: OnnxFile, file: OnnxFile, inputs: Any) -> tuple[Runner, list[Slot]]:
    try:
        runner = OrtRunner(reference, label=reference.name)
    except RunError as error:
        raise KitError(f"ONNX Runtime can't load {reference.path.name}: {error}") from error
    # An axis is free only if it is free in both, and one file's fixed size serves the other.
    both = reference.copy()
    for value, port in zip(both.inputs, file.inputs, strict=False):
        declared = next(v for v in both.model.graph.input if v.name == value.name)
        for dim, theirs in zip(declared.type.tensor_type.shape.dim, port.shape or (), strict=False):
            if isinstance(theirs, int) and dim.dim_value <= 0:
                dim.dim_value = theirs
    return runner, slots_for(both, inputs)


def _model_side(model: Any, file: OnnxFile, inputs: Any) -> tuple[Runner, list[Slot]]:
    from kit.models.probing.example import example_for

    if inputs is None:
        declared = [slot.example for slot in slots_for(file, None)]
        example = example_for(model, _by_name_if_known(model, file, declared))
    else:
        example = example_for(model, inputs)
    ports = file.inputs
    axes = [axis_names(port) for port in ports]
    if len(ports) != len(example.inputs.tensors):
        return example.runner, example.slots([{}] * len(example.inputs.tensors))
    slots = example.slots(axes)
    return example.runner, [
        replace(slot, axes={a: n for a, n in slot.axes.items() if a < slot.example.ndim})
        for slot in slots
    ]


def _by_name_if_known(model: Any, file: OnnxFile, arrays: list) -> Any:
    from kit.models.calling.borrowing import parameters_of

    names = [port.name for port in file.inputs]
    known = {parameter.name for parameter in parameters_of(model)}
    return dict(zip(names, arrays, strict=True)) if known.issuperset(names) else arrays
