"""`compare`: a model against a file, or two files."""

from typing import Any

from kit.core import progress
from kit.core.errors import KitError
from kit.core.files import system_errors_explained
from kit.graph.onnx_file import OnnxFile
from kit.graph.walk import all_tensors, dtype_name
from kit.parity.by_layer import add_layers
from kit.parity.comparison import Comparison
from kit.parity.judge import judge
from kit.parity.measuring.tolerance import Tolerance
from kit.parity.sides import reference_side
from kit.parity.trials.plan import Plan
from kit.parity.trials.samples import Preprocess, Samples
from kit.render.calls import recorded
from kit.runtimes.onnx_runtime import OrtRunner
from kit.runtimes.opening import open_to_run
from kit.runtimes.runner import NoKernel, RunError

NO_KERNEL = "ONNX Runtime can't run the file"
_RARE_TYPES = {"bfloat16", "float64"}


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
        plan = Plan(runner, signature, brief=layers, own_data=samples or ())
        result, file = compare_with(plan, file, tolerance)
        result.path = file.path
        if samples:
            result.unreadable = samples.unreadable
            result.notes += samples.notes()
        if layers:
            add_layers(result, runner, file)
    result.message = f"{result.message} {runner.weights_note}".strip()
    if getattr(reference, "training", False):
        result.notes.append("The model is in train mode. It was compared in eval mode.")
    return result


def compare_with(
    plan: Plan, file: OnnxFile, tolerance: Tolerance | None = None
) -> tuple[Comparison, OnnxFile]:
    """The verdict, and the file with its inputs and outputs in the reference's order."""
    reference = plan.reference
    label = file.name if isinstance(reference, OrtRunner) else "ONNX Runtime"
    if label == reference.label:
        reference.label, label = "the reference", "the candidate"
    progress.step("Loading the file in ONNX Runtime")
    try:
        runtime = OrtRunner(file, label=label)
    except RunError as error:
        return _unloadable(error, file, reference.label, label), file
    try:
        return judge(plan, runtime, tolerance), runtime.file
    except RunError as error:
        raise KitError(f"The reference, {reference.label}, refuses the input: {error}") from error


def _unloadable(error: RunError, file: OnnxFile, reference: str, candidate: str) -> Comparison:
    types = {dtype_name(tensor.data_type) for tensor in all_tensors(file.model)}
    rare = _RARE_TYPES & (types | {port.dtype for port in file.inputs})
    if rare and isinstance(error, NoKernel):
        message = f"Not verified: {NO_KERNEL} in {min(rare)}: {error}"
        return Comparison("inconclusive", message, reference, candidate)
    message = f"ONNX Runtime can't load the file: {error}"
    return Comparison("failed", message, reference, candidate, source=error.source)
