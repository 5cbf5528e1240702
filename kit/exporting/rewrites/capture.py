"""One capture by the default exporter, with rewriters at work."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch.fx.experimental.symbolic_shapes import DimConstraints

from kit.exporting.exporters import Capture, captured_program, sizes_beyond_guards, stage
from kit.exporting.job import Flat, Job
from kit.exporting.rewrites.lines import Lines
from kit.exporting.rewrites.loops import Loops
from kit.exporting.rewrites.numbers import Numbers
from kit.exporting.rewrites.operators.translating import Translating
from kit.exporting.rewrites.record import Rewrite
from kit.exporting.rewrites.rewriter import Rewriter
from kit.exporting.rewrites.state.carrying import State
from kit.models.calling.borrowing import state_restored

REWRITERS: tuple[type[Rewriter], ...] = (Translating, Lines, Numbers, Loops, State)


class _Rewritten(Flat):
    def __init__(self, job: Job, rewriters: Sequence[Rewriter]) -> None:
        super().__init__(job.runner)
        # In a function, since torch.export takes the tensors in an attribute for the model's.
        self._rewriters = lambda: rewriters

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        # A cache that the model fills meanwhile is none of the exporter's business.
        with state_restored(self), ExitStack() as running:
            for rewriter in self._rewriters():
                rewriter.on_inputs(tensors)
                running.enter_context(rewriter.while_running())
            outputs = super().forward(*tensors)
        results = [tensor for rewriter in self._rewriters() for tensor in rewriter.results]
        kept = [tensor for rewriter in self._rewriters() for tensor in rewriter.kept]
        return *outputs, *results, *kept


def _unsolved_rules_allowed(notes: Rewriter) -> AbstractContextManager:
    """A skip connection across pooling ties sizes together in a way that sympy gives up on."""
    plain = DimConstraints.solve

    def solve(rules: DimConstraints) -> None:
        try:
            plain(rules)
        except NotImplementedError:
            what = "PyTorch's summary of the sizes that the model takes was skipped"
            why = "it can't work that out, and the graph doesn't need it"
            notes.note(Rewrite("size", what, why))

    return patch.object(DimConstraints, "solve", solve)


def capture_with(job: Job, rewriters: Sequence[Rewriter]) -> Capture:
    with _unsolved_rules_allowed(rewriters[0]):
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
    return Capture(exported.model, "dynamo", doubtful)
