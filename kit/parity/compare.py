"""`compare`: a model against a file, or two files."""

from collections.abc import Iterable
from typing import Any

from kit.core import progress
from kit.core.errors import KitError
from kit.core.files import system_errors_explained
from kit.core.signature import Signature
from kit.graph.onnx_file import OnnxFile
from kit.parity.by_layer import add_layers
from kit.parity.comparison import Comparison
from kit.parity.judge import judge
from kit.parity.sides import reference_side
from kit.parity.tolerance import Tolerance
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
    with progress.shown(), reference_side(reference, file, inputs) as (runner, signature):
        samples = None if data is None else Samples(data, signature, preprocess)
        result = compare_with(
            runner, signature, file, tolerance, brief=layers, own_data=samples or ()
        )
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
    signature: Signature,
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
        return judge(Plan(runner, signature, brief=brief, own_data=own_data), runtime, tolerance)
    except RunError as error:
        raise KitError(f"The reference, {runner.label}, refuses the input: {error}") from error
