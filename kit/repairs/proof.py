"""Running a fixed file, and finding how far that verifies it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kit.batching.plan import declare_batch, declared_batch, layouts
from kit.batching.stacking import StackedRunner
from kit.core import foreign_text
from kit.core.datafiles import fit_picture
from kit.core.errors import KitError
from kit.core.signature import Signature
from kit.core.specs import InputSpec
from kit.graph.onnx_file import OnnxFile
from kit.graph.storing.stored_shapes import store_shapes
from kit.parity.comparison import Comparison
from kit.parity.judge import judge
from kit.parity.sides import is_onnx_file, reference_side
from kit.parity.trials.file_inputs import signature_of
from kit.parity.trials.plan import Plan
from kit.render.result import Status
from kit.repairs.draft import Draft
from kit.repairs.result import Proof
from kit.runtimes.onnx_runtime import OrtRunner
from kit.runtimes.runner import RunError, Runner


class Verification(NamedTuple):
    status: Status
    proof: Proof
    message: str
    comparison: Comparison | None = None


class FixVerifier:
    """`fixed` is the draft as it was written to disk."""

    def __init__(self, original: OnnxFile, draft: Draft, fixed: OnnxFile, scratch: Path) -> None:
        self.original, self.draft, self.fixed, self.scratch = original, draft, fixed, scratch

    def verify(self, specs: Mapping[str, InputSpec], reference: Any) -> Verification:
        try:
            runner = OrtRunner(self.fixed, label="the fixed file")
        except RunError as error:
            return self._unloadable(error)
        try:
            samples = _samples(self.fixed, specs)
            signature = signature_of(self.fixed, samples)
        except KitError as error:
            return Verification("inconclusive", "none", f"The file was not run. {error}")
        if reference is None:
            return self._by_itself(runner, signature)
        found = self._against(reference, runner, samples, signature)
        # A reference may have been run at one batch size only.
        if found.status == "passed" and self.draft.plan and found.comparison:
            batches = {trial.batch for trial in found.comparison.trials}
            if len(batches) == 1 and signature.sizes:
                own = self._by_itself(runner, signature)
                return own if own.status == "failed" else found
        return found

    def _unloadable(self, error: RunError) -> Verification:
        message = f"ONNX Runtime can't load the fixed file: {error}"
        try:
            OrtRunner(self.original)
        except RunError as before:
            if str(before) == str(error) and foreign_text.lacks_operator(str(error)):
                return Verification("inconclusive", "none", f"The file was not run. {message}")
        return Verification("failed", "none", message)

    def _by_itself(self, runner: OrtRunner, signature: Signature) -> Verification:
        draft = self.draft
        try:
            original = self._runner_of(self.original, "the original")
            comparison = _compared(original, runner, signature)
            if comparison.ok or not draft.changes_numbers:
                return _verification(comparison, "stacked" if draft.plan else "original")
            why = "The repair changes what the original computes"
        except RunError:
            why = "The original doesn't run"
        # What was done after the repairs can still be held against the repaired graph.
        try:
            repaired: Runner = runner
            if draft.plan or not draft.only_repaired:
                repaired = self._runner_of(draft.repaired, "the repaired graph")
            comparison = _compared(repaired, runner, signature)
        except RunError as error:
            return Verification("failed", "none", f"The file still doesn't run: {error}")
        if comparison.status == "failed" or (draft.plan and not comparison.ok):
            return _verification(comparison, "none")
        if any(output.nan_counts[1] == output.candidate.size > 0 for output in comparison.outputs):
            return Verification("inconclusive", "none", "The file runs, and an output is all NaN.")
        message = (
            f"The shapes now fit and the file runs, and that is all that is verified. {why}, "
            "so there is nothing to compare the numbers with."
        )
        return Verification("passed", "shapes fit", message, comparison if draft.plan else None)

    def _runner_of(self, file: OnnxFile, label: str) -> Runner:
        """The file, at the batch that it was made for where the fix changed that."""
        plan = self.draft.plan
        is_mended = bool(self.draft.mender.made)
        restated = plan and (plan.batch != declared_batch(file, plan.axes) or is_mended)
        if restated or file is not self.original:
            file = file.copy()
            if plan:
                declare_batch(file, plan.axes, plan.batch)
            store_shapes(file, refresh=True)
            file.save(path := self.scratch / f"{label}.onnx")
            file = OnnxFile.open(path)
        runner = OrtRunner(file, label=label)
        return StackedRunner(runner, plan.batch, plan, runner.input_names) if plan else runner

    def _against(
        self, reference: Any, runner: OrtRunner, samples: Any, signature: Signature
    ) -> Verification:
        try:
            if stacked := self._stacked_reference(reference, runner):
                return _verification(_compared(stacked, runner, signature), "reference")
            with reference_side(reference, self.fixed, samples) as (theirs, their_signature):
                return _verification(_compared(theirs, runner, their_signature), "reference")
        except RunError as error:
            raise KitError(f"The reference can't be run on the file's input: {error}") from error

    def _stacked_reference(self, reference: Any, runner: OrtRunner) -> Runner | None:
        plan = self.draft.plan
        if not (plan and is_onnx_file(reference)):
            return None
        file = OnnxFile.open(reference)
        names = dict(zip(runner.input_names, file.inputs, strict=False))
        axes = {names[name].name: axis for name, axis in plan.axes.items() if name in names}
        if any(len(names[n].shape or ()) <= a for n, a in plan.axes.items() if n in names):
            return None
        batch = declared_batch(file, axes)
        if batch is None or batch == declared_batch(self.fixed, plan.axes):
            return None
        return StackedRunner(OrtRunner(file, label=file.name), batch, plan, runner.input_names)


def same_numbers(one: Path, other: Path, specs: Mapping[str, InputSpec]) -> bool:
    """Whether two files that both run are shown to give the same."""
    first, second = OnnxFile.open(one), OnnxFile.open(other)
    if first.inputs != second.inputs:
        return False
    signature = signature_of(first, _samples(first, specs))
    return _compared(OrtRunner(first), OrtRunner(second), signature).ok


def _compared(reference: Runner, candidate: Runner, signature: Signature) -> Comparison:
    # Against itself, a file only has to run.
    return judge(Plan(reference, signature, brief=reference is candidate), candidate)


def _verification(comparison: Comparison, proof: Proof) -> Verification:
    message = comparison.message[:1].upper() + comparison.message[1:]
    return Verification(comparison.status, proof if comparison.ok else "none", message, comparison)


def _samples(fixed: OnnxFile, specs: Mapping[str, InputSpec]) -> dict[str, np.ndarray] | None:
    """The real data among the given inputs, repeated or cut to the fixed file's batch."""
    axes, samples = next(layouts(fixed.inputs), {}), {}
    for port in fixed.inputs:
        spec = specs.get(port.name)
        if spec is None or spec.data is None:
            continue
        data = spec.data
        if spec.picture:
            usual = next(tensor for tensor in signature_of(fixed) if tensor.name == port.name)
            data = fit_picture(data, usual.example.shape, port.dtype)
        elif port.name in axes and data.ndim == len(port.shape or ()):
            size = (port.shape or ())[axes[port.name]]
            if isinstance(size, int):
                data = data.take(range(size), axes[port.name], mode="wrap")
        samples[port.name] = data
    return samples or None
