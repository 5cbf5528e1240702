"""What the judges of many exercises need. Each raises Wrong in words that a learner can act on."""

import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from kit.core.errors import first_line
from kit.core.process.quiet import captured
from kit.core.specs import shape_text
from kit.course.exercise import Attempt, NotStarted, Wrong, is_blank
from kit.graph.onnx_file import OnnxFile
from kit.graph.walk import name_nodes
from kit.render.blocks import listed
from kit.runtimes.onnx_runtime import OrtRunner
from kit.runtimes.runner import RunError


@contextmanager
def wrong_if(kinds: Any, words: str) -> Iterator[None]:
    """An error of those kinds is the answer's fault. What it says follows `words`."""
    try:
        yield
    except kinds as error:
        said = f"{type(error).__name__}: {first_line(error).split(' [Caused by')[0]}"
        raise Wrong(f"{words}: {error if kinds in (RunError, Wrong) else said}") from error


def graph_from_text(text: str, **weights: Any) -> onnx.ModelProto:
    """A small graph to hand to an answer. Writing it as text needs no exporter."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    for name, values in weights.items():
        array = np.asarray(values)
        typed = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        model.graph.initializer.append(onnx.numpy_helper.from_array(typed, name))
    name_nodes(model)
    return model


def saved(attempt: Attempt, model: onnx.ModelProto | str, **weights: Any) -> Path:
    """A file to hand to an answer, from a graph or from its text and weights."""
    path = attempt.new_path()
    onnx.save(graph_from_text(model, **weights) if isinstance(model, str) else model, path)
    return path


def written_file(attempt: Attempt, *args: Any) -> OnnxFile:
    """Call `answer(*args, path)`, and open the ONNX file that it wrote or returned."""
    path = attempt.new_path("answer")
    result = attempt.call(*args, path)
    return OnnxFile.open(path) if path.exists() else file_of(attempt, result)


def file_of(attempt: Attempt, answer: Any) -> OnnxFile:
    """Open a path, a result of the kit, a ModelProto or the exporter's program."""
    answer = getattr(answer, "model_proto", answer)
    answer = saved(attempt, answer) if isinstance(answer, onnx.ModelProto) else answer
    if isinstance(answer, str | os.PathLike) or hasattr(answer, "path"):
        return OnnxFile.open(answer)
    raise Wrong("No ONNX file came of the answer. Save it to the path that your function is given.")


def run_file(file: OnnxFile | Path, *arrays: Any) -> list[np.ndarray]:
    """The file's outputs in ONNX Runtime, for one array or tensor per input."""
    file = file if isinstance(file, OnnxFile) else OnnxFile.open(file)
    feeds = [as_array(array) for array in arrays]
    if len(file.inputs) != len(feeds):
        takes = "; ".join(map(str, file.inputs)) or "nothing"
        raise Wrong(f"The file should have {len(feeds)} input(s). It takes {takes}.")
    with wrong_if(RunError, "ONNX Runtime can't load the file"):
        runner = OrtRunner(file, optimise=False)  # which renames nodes, and drops a live Dropout
    given = " and ".join(shape_text(feed.shape) for feed in feeds)
    with wrong_if(RunError, f"The file refuses an input of {given}"):
        return runner.run(feeds)


def expect_close(got: Any, wanted: Any, what: str, slips: Mapping[str, Any] | None = None) -> None:
    """`what` opens the sentence, as in "At batch 3, the file's output".

    `slips` holds the result of each usual mistake, under the sentence that explains it.
    """
    if is_blank(got):
        raise NotStarted
    got, wanted = as_array(got), as_array(wanted)
    if got.shape != wanted.shape:
        raise Wrong(f"{what} is {shape_text(got.shape)}, and should be {shape_text(wanted.shape)}.")
    scale = float(np.abs(wanted.astype(np.float64)).mean()) if wanted.size else 0.0
    is_close = partial(np.isclose, got, rtol=1e-3, atol=1e-4 * scale, equal_nan=True)
    if (off := ~is_close(wanted)).any():
        gap = np.abs(got.astype(np.float64) - wanted).max()
        causes = [cause for cause, slip in (slips or {}).items() if is_close(as_array(slip)).all()]
        raise Wrong(
            f"{what} has the right shape, but {off.mean():.0%} of its values are wrong: by up "
            f"to {gap:.3g}, where a usual value is {scale:.3g}. {''.join(causes[:1])}".rstrip()
        )


def expect_same(file: OnnxFile | Path, reference: Callable[..., Any], *cases: Any) -> str:
    """The file must equal `reference` on each case: an input, or a tuple. Returns their shapes."""
    calls = [case if isinstance(case, tuple) else (case,) for case in cases]
    shapes = [shape_text(inputs[0].shape) for inputs in calls]
    for at, inputs in zip(shapes, calls, strict=True):
        expect_close(run_file(file, *inputs)[0], reference(*inputs), f"At {at}, the file's output")
    return listed(shapes)


def values_in(file: OnnxFile, x: np.ndarray) -> dict[str, np.ndarray]:
    """The file's one input and every value that it works out, by name and in order."""
    made = [name for n in file.model.graph.node if n.op_type != "Constant" for name in n.output]
    values = OrtRunner(file, optimise=False, taps=made).run_by_name([x])
    return {file.inputs[0].name: x} | {name: values[name] for name in made}


def two_tensors(value: Any, which: str) -> Any:
    if is_blank(value):
        raise NotStarted
    if not isinstance(value, tuple | list) or [*map(torch.is_tensor, value)] != [True, True]:
        raise Wrong(f"Return two tensors, {which}, in place of a {type(value).__name__}.")
    return value


def as_array(value: Any) -> np.ndarray:
    return value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)


def built_module(attempt: Attempt, *args: Any) -> torch.nn.Module:
    """An instance of the learner's class, in eval mode."""
    model = attempt.answer if isinstance(attempt.answer, torch.nn.Module) else attempt.call(*args)
    if not isinstance(model, torch.nn.Module):
        raise Wrong(f"The answer should make an nn.Module, and makes a {type(model).__name__}.")
    return model.eval()


def traced(model: torch.nn.Module, *dummies: torch.Tensor, **options: Any) -> onnx.ModelProto:
    """Export by tracing, which is quick, and names each node after its module."""
    file: Any = io.BytesIO()
    with captured():  # when it fails, it prints its whole graph
        torch.onnx.export(model, dummies, file, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def exported_module(
    attempt: Attempt,
    model: torch.nn.Module,
    *dummies: torch.Tensor,
    free: tuple[int, ...] = (),
    trace: bool = True,
) -> OnnxFile:
    """Export the model, with the `free` axes of every input dynamic."""
    names = [f"input{index}" for index in range(len(dummies))]
    axes = {axis: f"axis{axis}" for axis in free}
    if trace:
        with suppress(RuntimeError):  # such as torch.cond, which only the default exporter takes
            dynamic = dict.fromkeys(names, axes)
            graph = traced(model, *dummies, input_names=names, dynamic_axes=dynamic)
            return file_of(attempt, graph)
    shapes = tuple(axes for _ in dummies) if free else None
    with captured():
        program = torch.onnx.export(model, dummies, dynamo=True, dynamic_shapes=shapes)
    return file_of(attempt, program)


def expect_exportable(
    attempt: Attempt,
    reference: Callable[[torch.Tensor], Any],
    cases: Mapping[str, torch.Tensor],
    *free: int,
) -> str:
    """The learner's module must equal `reference` on each case, and so must its traced file."""
    model, first = built_module(attempt), next(iter(cases))
    for case, x in reversed([*cases.items()]):  # the dummy comes last, and leaves any cache filled
        with wrong_if(RuntimeError, f"On {case}, PyTorch stops"):
            expect_close(model(x.clone()), reference(x), f"On {case}, PyTorch's output")
    file = exported_module(attempt, model, cases[first].clone(), free=free)
    for case, x in cases.items():
        what = f"Traced on {first} and run on {case}, the file's output"
        expect_close(run_file(file, x)[0], reference(x), what)
    return f"Traced on {first}, the file is also right on {listed(list(cases)[1:])}."
