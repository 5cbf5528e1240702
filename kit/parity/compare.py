"""`compare`: a model against a file, or two files."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from kit.core import progress
from kit.core.errors import KitError
from kit.core.files import system_errors_explained
from kit.graph.onnx_file import OnnxFile
from kit.graph.walk import all_tensors, dtype_name
from kit.parity import by_sample
from kit.parity.by_layer import add_layers
from kit.parity.by_sample import calibrated_ranges, judge_by_sample, stock_batches
from kit.parity.comparison import Comparison
from kit.parity.interface import with_outputs
from kit.parity.judge import judge
from kit.parity.measuring.tolerance import Tolerance
from kit.parity.sides import loaded, recipe_for, reference_side
from kit.parity.tasks.scoring import scorers_for
from kit.parity.tasks.task import Preprocess
from kit.parity.trials.plan import Plan
from kit.parity.trials.samples import Samples, first_of
from kit.render.calls import recorded
from kit.runtimes.onnx_runtime import OrtRunner, open_to_run
from kit.runtimes.runner import NoKernel, RunError, Runner, time_calls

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
    task: str | bool | None = None,
    metric: Any = None,
    outputs: Any = None,
    same_interface: bool = False,
    max_slowdown: float | None = None,
    provider: str | None = None,
) -> Comparison:
    """Run both sides on `inputs`, on new data, and at other sizes of every dynamic axis.

    `reference` is a PyTorch model or an ONNX file; `candidate` is an ONNX file. With `layers`,
    the result also names the first layer that differs. `data` adds your own samples: a folder, an
    array or an iterable, each put through `preprocess`, or else through the model's own. `task`
    says how to show and score the answers, if the model doesn't. `metric` decides in place of the
    tolerance: it is (function, threshold), or a threshold for the task's measure. `outputs` names
    the only ones to judge. `same_interface` and `max_slowdown` (a ratio) are further reasons to
    fail. `provider` is where ONNX Runtime runs the candidate, such as "cuda".
    """
    if hasattr(candidate, "forward") and not hasattr(reference, "forward"):
        raise KitError("The model goes first, and the file second: compare(model, file).")
    if preprocess and data is None and not task:
        raise KitError("preprocess is applied to data=, and none was given.")
    if max_slowdown is not None and not (isinstance(max_slowdown, Real) and max_slowdown > 0):
        raise KitError(f"max_slowdown is a ratio above 0, such as 1.5, not {max_slowdown!r}.")
    file = with_outputs(open_to_run(candidate), outputs)
    model = loaded(reference)
    with progress.shown(), reference_side(model, file, inputs, outputs) as (runner, signature):
        recipe = recipe_for(model, task, data, preprocess)
        scorers = scorers_for(recipe, metric)
        samples = None if data is None else Samples(data, signature, recipe)
        plan = Plan(runner, signature, brief=layers, own_data=samples or ())

        def on_samples(runtime: OrtRunner, precision: str) -> Comparison:
            notes, ranges = list[str](), calibrated_ranges(runtime.file)
            if samples:
                batches, is_real = first_of(samples, notes) if precision else samples, True
            else:
                batches, is_real = stock_batches(plan, recipe, notes, ranges)
            result, errors = judge_by_sample(plan.only(batches), runtime, precision, scorers)
            if errors and result.status == "failed" and ranges and not is_real:
                doubt = "Not verified: it was calibrated for real samples, so pass data=."
                result.status, result.message = "inconclusive", f"{doubt} {result.message}"
            result.notes += notes
            return result

        def verdict(runtime: OrtRunner) -> Comparison:
            precision = "" if tolerance else by_sample.lower_precision(runtime.file, runner)
            if precision or metric is not None:
                result = on_samples(runtime, precision)
            else:
                result = judge(plan, runtime, tolerance, scorers)
                if scorers and not samples and (recipe.is_asked or not layers):
                    result.task = by_sample.task_on_stock(plan, runtime, recipe, result.notes)
            if same_interface and result.interface_changes:
                _refuse(result, f"The interface changed: {result.interface_changes[0]}.")
            if max_slowdown and all(trial.tolerance_used for trial in result.trials):
                _limit_time(result, plan, runtime, max_slowdown)
            result.providers = runtime.placement.nodes
            return result

        result, file = _judged(runner, file, verdict, provider)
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


def _limit_time(result: Comparison, plan: Plan, candidate: Runner, most: float) -> None:
    progress.step("Timing both sides")
    trial = result.telling_trial  # the user's own sample, if there is one
    arrays = trial.arrays if trial else plan.signature.examples
    old, new = time_calls([plan.reference, candidate], arrays)
    result.slowdown = new.median / old.median
    data = trial.data if trial and trial.samples else "the example input"
    result.notes.append(f"Timed on {data}: {old} against {new}.")
    if result.slowdown > most:
        takes = f"takes {result.slowdown:.2f} times as long as {result.reference}"
        _refuse(result, f"{result.candidate} {takes}, and {most:g} is allowed.")


def _refuse(result: Comparison, reason: str) -> None:
    """A file whose numbers may well be right."""
    result.status, result.message = "failed", reason if result.ok else f"{result.message} {reason}"


def compare_with(plan: Plan, file: OnnxFile, tolerance: Tolerance | None = None) -> Comparison:
    return _judged(plan.reference, file, lambda runtime: judge(plan, runtime, tolerance))[0]


def _judged(
    reference: Runner,
    file: OnnxFile,
    verdict: Callable[[OrtRunner], Comparison],
    provider: str | None = None,
) -> tuple[Comparison, OnnxFile]:
    """The verdict, and the file with its inputs and outputs in the reference's order."""
    label = file.name if isinstance(reference, OrtRunner) else "ONNX Runtime"
    if label == reference.label:
        reference.label, label = "the reference", "the candidate"
    progress.step("Loading the file in ONNX Runtime")
    try:
        runtime = OrtRunner(file, label=label, provider=provider)
    except RunError as error:
        types = {dtype_name(tensor.data_type) for tensor in all_tensors(file.model)}
        rare = _RARE_TYPES & (types | {port.dtype for port in file.inputs})
        if rare and isinstance(error, NoKernel):
            message = f"Not verified: {NO_KERNEL} in {min(rare)}: {error}"
            return Comparison("inconclusive", message, reference.label, label), file
        message = f"ONNX Runtime can't load the file: {error}"
        return Comparison("failed", message, reference.label, label, source=error.source), file
    try:
        return verdict(runtime), runtime.file
    except RunError as error:
        raise KitError(f"The reference, {reference.label}, refuses the input: {error}") from error
