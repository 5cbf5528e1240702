"""PyTorch's two exporters. Each takes models that the other can't."""

import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import onnx_ir as ir
import torch

from kit.core.errors import ExportError, first_line
from kit.core.source import SourceLine, causes, source_in_text, source_of_error
from kit.exporting.job import Flat, Job

_DYNAMO_LOWEST_OPSET = 18
_TORCHSCRIPT_HIGHEST_OPSET = 20
_WORTH_TRYING = 128  # times the example's size
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


@dataclass
class Capture:
    model: ir.Model
    doubtful_sizes: list[dict[str, int]] = field(default_factory=list)


@dataclass(frozen=True)
class Exporter:
    name: str
    label: str
    capture: Callable[[Job], Capture]


def _dynamo(job: Job) -> Capture:
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in job.axes)
    with _stage("capture"), torch.no_grad():
        program = torch.export.export(
            Flat(job.runner), job.fresh_tensors(), dynamic_shapes=(shapes,), strict=False
        )
    doubtful = list(_sizes_beyond_guards(program, job))
    with _stage("translation"):
        exported = torch.onnx.export(program, opset_version=job.opset, verbose=False)
    assert exported is not None
    return Capture(exported.model, doubtful)


def _sizes_beyond_guards(
    program: torch.export.ExportedProgram, job: Job
) -> Iterator[dict[str, int]]:
    """`if x.shape[0] > 16` leaves a bound in the captured program, and none in the ONNX file."""
    names = program.graph_signature.user_inputs
    given = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    for fake, real, axes in zip(given, job.tensors, job.axes, strict=False):
        for axis, name in axes.items():
            size = fake.shape[axis]
            bounds = isinstance(size, torch.SymInt) and program.range_constraints.get(
                size.node.expr
            )
            if bounds and bounds.lower > 2:
                yield {name: int(bounds.lower) - 1}
            if bounds and bounds.upper < _WORTH_TRYING * real.shape[axis]:
                yield {name: int(bounds.upper) + 1}


def _torchscript(job: Job) -> Capture:
    path = job.scratch / "traced.onnx"
    model: torch.nn.Module = Flat(job.runner)
    with _stage("tracing"), torch.no_grad():
        if any(isinstance(module, torch.jit.ScriptModule) for module in model.children()):
            model = torch.jit.trace(model, job.fresh_tensors(), check_trace=False)
        torch.onnx.export(
            model,
            job.fresh_tensors(),
            str(path),
            dynamo=False,
            opset_version=job.opset,
            input_names=job.input_names,
            output_names=job.output_names,
            dynamic_axes=dict(zip(job.input_names, job.axes, strict=True)),
        )
    return Capture(ir.load(path))


EXPORTERS = (
    Exporter("dynamo", "dynamo=True", _dynamo),
    Exporter("torchscript", "dynamo=False", _torchscript),
)


def exporters_for(job: Job) -> list[Exporter]:
    """The exporters worth trying, the likeliest first."""
    if job.opset and job.opset > _TORCHSCRIPT_HIGHEST_OPSET:
        return list(EXPORTERS[:1])
    if isinstance(job.runner.model, torch.jit.ScriptModule):
        return list(EXPORTERS[1:])
    return list(EXPORTERS[:: -1 if job.opset and job.opset < _DYNAMO_LOWEST_OPSET else 1])


@contextmanager
def _stage(name: str) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        log = _COLOUR.sub("", "".join(traceback.format_exception(error)))
        reason = _COLOUR.sub("", first_line(causes(error)[-1]))
        source = source_of_error(error) if name != "translation" else None
        raise ExportError(name, reason, source or _source_of_node(error), log=log) from error


def _source_of_node(error: BaseException) -> SourceLine | None:
    """After capture the user's code is off the stack, but the node in hand remembers its line."""
    for cause in reversed(causes(error)):
        for frame, _ in reversed(list(traceback.walk_tb(cause.__traceback__))):
            for value in frame.f_locals.values():
                if type(value) is torch.fx.Node and (
                    source := source_in_text(value.stack_trace or "")
                ):
                    return source
    return None
