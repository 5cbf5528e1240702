"""One capture by the default exporter, with rewriters at work."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from kit.exporting.exporters import Capture, captured_program, sizes_beyond_guards, stage
from kit.exporting.job import Flat, Job
from kit.exporting.rewrites.rewriter import Rewriter

REWRITERS: tuple[type[Rewriter], ...] = ()


class _Rewritten(Flat):
    def __init__(self, job: Job, rewriters: Sequence[Rewriter]) -> None:
        super().__init__(job.runner)
        # In a function, since torch.export takes the tensors in an attribute for the model's.
        self._rewriters = lambda: rewriters

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        with ExitStack() as running:
            for rewriter in self._rewriters():
                running.enter_context(rewriter.while_running())
            outputs = super().forward(*tensors)
        return *outputs, *(tensor for rewriter in self._rewriters() for tensor in rewriter.kept)


def capture_with(job: Job, rewriters: Sequence[Rewriter]) -> Capture:
    program = captured_program(_Rewritten(job, rewriters), job)
    doubtful = sizes_beyond_guards(program, job)
    with stage("translation"):
        for rewriter in rewriters:
            program = rewriter.on_program(program)
        table = {op: f for rewriter in rewriters for op, f in rewriter.translations().items()}
        exported = torch.onnx.export(
            program,
            opset_version=job.opset,
            custom_translation_table=table,
            optimize=False,
            verbose=False,
        )
        assert exported is not None
        outputs = exported.model.graph.outputs
        for rewriter in reversed(rewriters):
            kept = [outputs.pop() for _ in rewriter.kept][::-1]
            rewriter.on_graph(exported.model, kept)
        exported.optimize()
    done = [rewrite for rewriter in rewriters for rewrite in rewriter.done]
    return Capture(exported.model, "dynamo", doubtful, done)


def rewritten_capture(job: Job) -> Capture:
    return capture_with(job, [kind(job) for kind in REWRITERS])
