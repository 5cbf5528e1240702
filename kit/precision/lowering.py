"""The `precision=` of `export` and `fix`: convert a verified file, and judge the result by it."""

import io
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from onnx import TensorProto

from kit.core import progress
from kit.core.errors import KitError, first_line
from kit.core.process.quiet import captured
from kit.core.signature import Signature
from kit.graph.onnx_file import SINGLE_FILE_LIMIT, OnnxFile
from kit.graph.walk import all_tensors, name_nodes
from kit.parity.trials.plan import Plan
from kit.parity.trials.samples import Batch, Preprocess, Samples
from kit.precision.acceptance import LIMITS, output_errors
from kit.precision.convert import has_convolution, int8_nodes, to_fp16, to_int8
from kit.precision.losses import LayerLoss, layer_losses, nodes_named
from kit.precision.result import Precision
from kit.render.blocks import count, listed
from kit.render.result import worst
from kit.runtimes.onnx_runtime import OrtRunner
from kit.runtimes.runner import RunError
from kit.runtimes.stopwatch import time_calls

_NAMES = {"float32": "fp32", "float16": "fp16", "half": "fp16"}
_MOST_SAMPLES, _MOST_BYTES = 256, 2**28


@dataclass
class Lowering:
    precision: str
    calibration: Any
    preprocess: Preprocess | None
    keep: list[str]

    @classmethod
    def of(
        cls, precision: Any, calibration: Any, preprocess: Preprocess | None, keep: Iterable[str]
    ) -> "Lowering | None":
        """None where the file stays as it is."""
        name = str(precision or "fp32").strip().lower().removeprefix("torch.")
        name = _NAMES.get(name, name)
        names = [keep] if isinstance(keep, str) else [str(layer) for layer in keep or ()]
        if name not in ("fp32", *LIMITS):
            raise KitError(f"precision is fp32, fp16 or int8, not {precision!r}.")
        if name == "fp32" and (names or calibration is not None):
            raise KitError("calibration and keep_fp32 need a precision of fp16 or int8.")
        if preprocess and calibration is None:
            raise KitError("preprocess is applied to calibration data, and none was given.")
        return None if name == "fp32" else cls(name, calibration, preprocess, names)

    def apply(self, source: Path, signature: Signature) -> Precision:
        """Replace `source`, a staged file, with its form at the lower precision."""
        file = OnnxFile.open(source)
        name_nodes(file.model)
        kept = nodes_named(file.model, self.keep)
        method = self._method(file, kept, bool(signature.recorded))
        exact = OrtRunner(file)
        notes: list[str] = []
        batches = self._batches(exact, signature, notes)
        fitted = judged = batches
        if method == "static int8" and len(batches) >= 8:
            fitted, judged = [b for i, b in enumerate(batches) if i % 4 != 3], batches[3::4]
            notes.append("Every fourth batch was held back from calibration, to judge the file on.")
        elif method == "static int8":
            notes.append("With under 8 batches, it was judged on the data that calibrated it.")
        progress.step(f"Converting to {method}")
        staged = source.with_name("lowered.tmp.onnx")
        self._convert(file, kept, fitted, staged)
        sizes = staged.stat().st_size, source.stat().st_size
        result = Precision("passed", "", self.precision, method, *sizes, self.keep, notes=notes)
        result.keep_fp32 = list(self.keep)
        plan = Plan(exact, signature, own_data=judged, made_up=False)
        try:
            lowered = OrtRunner(OnnxFile.open(staged))
            result.outputs, telling = output_errors(plan, lowered, self.precision)
        except RunError as error:
            result.status, result.message = "failed", f"The {method} file doesn't run: {error}"
        else:
            calls = [partial(side.run, batches[0].arrays) for side in (exact, lowered)]
            result.fp32_latency, result.latency = time_calls(calls, warmup=2, seconds=1)
            progress.step("Measuring each layer's loss")
            arrays = [batch.arrays for batch in fitted]
            result.layers = layer_losses(file, self.precision, kept, arrays, telling)
            _decide(result, sum(len(batch.names) for batch in judged))
        staged.replace(source)
        return result

    def _method(self, file: OnnxFile, kept: set[str], is_recorded: bool) -> str:
        if file.size >= SINGLE_FILE_LIMIT:
            raise KitError(f"A file over 2 GB can't be converted to {self.precision} here.")
        if any(tensor.data_type == TensorProto.FLOAT16 for tensor in all_tensors(file.model)):
            raise KitError("The model is in fp16 already. Start from the fp32 one.")
        if self.precision == "fp16":
            return "fp16"
        nodes = int8_nodes(file.model, kept)
        if not nodes:
            raise KitError(
                "No convolution, linear layer or LSTM with fp32 weights is left for int8."
            )
        if has_convolution(nodes) and self.calibration is None and not is_recorded:
            raise KitError(
                "Convolutions need calibration data for int8, to learn the range of each layer. "
                "Pass calibration= (or --calibration): about 100 real samples, as a folder of "
                "pictures or arrays, an array, or a DataLoader. fp16 needs none."
            )
        return "static int8" if has_convolution(nodes) else "dynamic int8"

    def _batches(self, exact: OrtRunner, signature: Signature, notes: list[str]) -> list[Batch]:
        if self.calibration is None and signature.recorded:
            calls = enumerate(signature.recorded, 1)
            return [Batch([f"recorded call {number}"], arrays, 1) for number, arrays in calls]
        if self.calibration is None:
            notes.append("It was judged on made-up data. Pass calibration= to use real samples.")
            plan = Plan(exact, signature)
            rows = ((trial, trial.sizes.get(plan.batch_axis or "", 1)) for trial in plan.everyday())
            return [Batch([trial.label] * size, trial.arrays, size) for trial, size in rows]
        samples = Samples(self.calibration, signature, self.preprocess)
        batches, taken, size = [], 0, 0
        for batch in samples:
            if taken >= _MOST_SAMPLES or size >= _MOST_BYTES:
                notes.append(f"Only the first {count(taken, 'sample')} were read.")
                break
            try:
                exact.run(batch.arrays)
            except RunError as error:
                raise KitError(f"The fp32 file refuses {batch.label}: {error}") from error
            batches.append(batch)
            taken, size = taken + len(batch.names), size + sum(a.nbytes for a in batch.arrays)
        notes += samples.notes()
        return batches

    def _convert(self, file: OnnxFile, kept: set[str], batches: list[Batch], path: Path) -> None:
        try:
            with captured(io.StringIO()):
                if self.precision == "fp16":
                    to_fp16(file.with_weights(), kept, path)
                else:
                    # The quantiser takes only UTF-8 paths, which the user's folder may not be.
                    with tempfile.TemporaryDirectory() as folder:
                        arrays, made = [b.arrays for b in batches], Path(folder, path.name)
                        to_int8(file.with_weights(), kept, arrays, made)
                        shutil.move(made, path)
        except OSError:
            raise
        except Exception as error:  # its errors share no narrower base
            reason = first_line(error)
            raise KitError(f"ONNX Runtime can't convert to {self.precision}: {reason}") from error


def adopt(result: Any, precision: Precision) -> None:
    """The verdict of an export or a fix, now that its file has the lower precision."""
    result.precision = precision
    if precision.status == "failed":
        result.message = precision.message
    else:
        result.message = f"In fp32: {result.message} {precision.message}"
    result.status = worst([result.status, precision.status])


def _decide(result: Precision, samples: int) -> None:
    name = result.precision
    result.error = max((output.error for output in result.outputs), default=0)
    problems = [problem for output in result.outputs if (problem := output.problem(name))]
    if overflowing := [layer.name for layer in result.layers if layer.overflows]:
        more = [f"{len(overflowing) - 3} more"] if len(overflowing) > 3 else []
        result.status = "failed"
        result.message = f"fp16 overflows in {listed(overflowing[:3] + more)}."
        result.keep_fp32 += overflowing
        if not problems:
            result.notes.append("A CPU hides the overflow, as it computes most layers in fp32.")
    elif problems:
        result.status, result.message = "failed", f"In {name}, {problems[0]}."
        result.keep_fp32 += _losing_most(result.layers)
    elif not any(output.response for output in result.outputs):
        result.status = "inconclusive"
        need = "it needs two samples that give different outputs"
        result.message = f"{name} is not verified: {need}."
    else:
        result.message = (
            f"The {name} file is within {result.error:.2%} of fp32 on {count(samples, 'sample')}, "
            f"at {result.size / result.fp32_size:.0%} of the size."
        )


def _losing_most(layers: list[LayerLoss]) -> list[str]:
    return [layer.name for layer in layers[:5] if layer.loss > layers[0].loss / 3]
