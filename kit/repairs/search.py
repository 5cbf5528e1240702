"""Running drafts until one is verified, and finding whether another one holds as well."""

import shutil
import tempfile
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kit.batching.moves import BatchPlan
from kit.batching.plan import declare_batch, declared_batch, layouts
from kit.batching.stacking import StackedRunner
from kit.core import progress
from kit.core.datafiles import fit_picture
from kit.core.errors import KitError
from kit.core.signature import Signature
from kit.diagnosis.examine import examine
from kit.diagnosis.report import Report
from kit.graph.onnx_file import OnnxFile
from kit.graph.storing.stored_shapes import store_shapes
from kit.parity.comparison import Comparison
from kit.parity.judge import judge
from kit.parity.sides import is_onnx_file, reference_side
from kit.parity.trials.file_inputs import signature_of
from kit.parity.trials.plan import Plan
from kit.render.blocks import count
from kit.render.result import Status
from kit.repairs.draft import Draft, Picks, Wishes, in_words
from kit.repairs.result import Fix, FixCandidate, Proof
from kit.runtimes.onnx_runtime import OrtRunner
from kit.runtimes.runner import RunError, Runner

_MAX_DRAFTS = 32
_MAX_DRAFTS_UNAIDED = 6  # with no reference, a draft only has to run


@dataclass
class DraftSearch:
    """Each `Fix` that it gives has a file of its own, somewhere in `scratch`."""

    wishes: Wishes
    reference: Any
    scratch: Path

    def best(self, given: Picks) -> Fix:
        """The first draft that doesn't fail, else the first. The user's picks always stand."""
        queue, failed = [given], list[Fix]()
        for picks in islice(queue, _MAX_DRAFTS_UNAIDED if self.reference is None else _MAX_DRAFTS):
            draft, result = self._tried(picks)
            if result.ok and self.reference is None:
                self._doubt(draft, result, len(given))
            if result.status != "failed":
                return result
            if failed:
                shutil.rmtree(result.path.parent, ignore_errors=True)
            failed.append(result)
            # The runners-up follow, those that differ least before the rest.
            made = draft.mender.picked
            for turn, finding in list(enumerate(draft.mender.choices))[len(picks) :]:
                queue += [(*made[:turn], pick + 1) for pick in range(1, len(finding.repairs))]
        return failed[0]

    def _tried(self, picks: Picks) -> tuple[Draft, Fix]:
        original = self.wishes.original
        path = Path(tempfile.mkdtemp(dir=self.scratch), "fixed.onnx")
        # One check usually shows every fault. Only if more turn up is each repair checked singly.
        for at_once in (False,) if any(pick > 1 for pick in picks[:-1]) else (True, False):
            draft = Draft(self.wishes, picks, at_once)
            draft.file.save(path)
            progress.step("Checking the result")
            after = examine(fixed := OnnxFile.open(path))
            if not draft.leaves_work(after):
                break
        if len(picks) > len(choices := draft.mender.choices):
            leaves = f"{original.path.name} leaves {count(len(choices), 'choice')}"
            raise KitError(f"pick has {count(len(picks), 'number')}, and {leaves}.")
        status, proof, message, compared = _verify(draft, fixed, after, self.reference)
        message = f"{draft.obstacles()} {message}".strip() if status == "failed" else message
        made = draft.mender.made
        others = [in_words(f, other) for f, used in made for other in f.repairs if other != used]
        paths, reports = (path, original.path), (self.wishes.before, after)
        return draft, Fix(status, message, *paths, draft.changes, proof, others, *reports, compared)

    def _doubt(self, draft: Draft, result: Fix, settled: int) -> None:
        """Make the result inconclusive at the first choice that nothing settles."""
        made = draft.mender.picked
        for turn, finding in list(enumerate(draft.mender.choices))[settled:]:
            chosen, *later = finding.repairs[made[turn] - 1 :]
            candidates = [FixCandidate(in_words(finding, chosen), list(made[: turn + 1]))]
            for pick, repair in enumerate(later, made[turn] + 1):
                # Where the best repair failed, nothing says that the next one stands out.
                contends = repair.rival or made[turn] > 1
                if contends and self._differs(result, picks := (*made[:turn], pick)):
                    candidates.append(FixCandidate(in_words(finding, repair), list(picks)))
            doubt = finding.repairs[0].doubt
            if candidates[1:]:
                doubt = f"{len(candidates)} repairs fit, and they may give different numbers"
            if doubt:
                result.status, result.candidates = "inconclusive", candidates
                result.message = f"Not settled: {doubt}. The file has the first candidate."
                return

    def _differs(self, result: Fix, picks: Picks) -> bool:
        """Whether these picks give a file that works too, with other numbers."""
        _, other = self._tried(picks)
        differs = other.status != "failed"
        if differs and other.after.inputs == result.after.inputs:
            first, second = OnnxFile.open(result.path), OnnxFile.open(other.path)
            signature = signature_of(first, _samples(first, self.wishes))
            differs = not _compared(OrtRunner(first), OrtRunner(second), signature).ok
        shutil.rmtree(other.path.parent, ignore_errors=True)
        return differs


class Verification(NamedTuple):
    status: Status
    proof: Proof
    message: str
    comparison: Comparison | None = None


def _verify(draft: Draft, fixed: OnnxFile, after: Report, reference: Any) -> Verification:
    """`fixed` is the draft as it was written to disk, and `after` is its report."""
    if after.errors:
        errors = count(len(after.errors), "error")
        return Verification("failed", "none", f"Not repaired: the result has {errors}.")
    try:
        runner = OrtRunner(fixed, label="the fixed file")
    except RunError as error:
        message = f"ONNX Runtime can't load the fixed file: {error}"
        if any(finding.code == "unknown-operator" for finding in draft.wishes.before.findings):
            return Verification("inconclusive", "none", f"The file was not run. {message}")
        return Verification("failed", "none", message)
    try:
        samples = _samples(fixed, draft.wishes)
        signature = signature_of(fixed, samples)
    except KitError as error:
        return Verification("inconclusive", "none", f"The file was not run. {error}")
    if reference is None:
        return _by_itself(draft, runner, signature, fixed.path.parent)
    try:
        if stacked := _stacked_reference(reference, draft.plan, fixed):
            comparison = _compared(stacked, runner, signature)
        else:
            with reference_side(reference, fixed, samples) as (theirs, their_signature):
                comparison = _compared(theirs, runner, their_signature)
    except RunError as error:
        raise KitError(f"The reference can't be run on the file's input: {error}") from error
    # A reference may have been run at one batch size only.
    batches = {trial.batch for trial in comparison.trials}
    if comparison.ok and draft.plan and len(batches) == 1 and signature.sizes:
        own = _by_itself(draft, runner, signature, fixed.path.parent)
        if own.status == "failed":
            return own
    return _verification(comparison, "reference")


def _by_itself(draft: Draft, runner: Runner, signature: Signature, scratch: Path) -> Verification:
    plan, original = draft.plan, draft.wishes.original

    def against(file: OnnxFile, label: str) -> Comparison:
        """The file runs at the batch that it was made for, where the fix changed that."""
        restated = plan and (plan.batch != declared_batch(file, plan.axes) or draft.mender.made)
        if restated or file is not original:
            file = file.copy()
            if plan:
                declare_batch(file, plan.axes, plan.batch)
            store_shapes(file, refresh=True)
            file.save(path := scratch / f"{label}.onnx")
            file = OnnxFile.open(path)
        theirs = OrtRunner(file, label=label)
        stacked = plan and StackedRunner(theirs, plan.batch, plan, theirs.input_names)
        return _compared(stacked or theirs, runner, signature)

    try:
        comparison = against(original, "the original")
        if comparison.ok or not draft.changes_numbers:
            return _verification(comparison, "stacked" if plan else "original")
        why = "The repair changes what the original computes"
    except RunError:
        why = "The original doesn't run"
    # What was done after the repairs can still be held against the repaired graph.
    try:
        if plan or not draft.only_repaired:
            comparison = against(draft.repaired, "the repaired graph")
        else:
            comparison = _compared(runner, runner, signature)
    except RunError as error:
        return Verification("failed", "none", f"The file still doesn't run: {error}")
    if comparison.status == "failed" or (plan and not comparison.ok):
        return _verification(comparison, "none")
    if any(output.nan_counts[1] == output.candidate.size > 0 for output in comparison.outputs):
        return Verification("inconclusive", "none", "The file runs, and an output is all NaN.")
    message = (
        f"The shapes now fit and the file runs, and that is all that is verified. {why}, "
        "so there is nothing to compare the numbers with."
    )
    return Verification("passed", "shapes fit", message, comparison if plan else None)


def _stacked_reference(reference: Any, plan: BatchPlan | None, fixed: OnnxFile) -> Runner | None:
    """For a reference that is a file with another batch."""
    if not (plan and is_onnx_file(reference)):
        return None
    file, names = OnnxFile.open(reference), [port.name for port in fixed.inputs]
    ports = ((port, plan.axes.get(name)) for name, port in zip(names, file.inputs, strict=False))
    batch = next((dim for p, at in ports for a, dim in enumerate(p.shape or ()) if a == at), None)
    if not isinstance(batch, int) or batch == declared_batch(fixed, plan.axes):
        return None
    return StackedRunner(OrtRunner(file, label=file.name), batch, plan, names)


def _compared(reference: Runner, candidate: Runner, signature: Signature) -> Comparison:
    # Against itself, a file only has to run.
    return judge(Plan(reference, signature, brief=reference is candidate), candidate)


def _verification(comparison: Comparison, proof: Proof) -> Verification:
    message = comparison.message[:1].upper() + comparison.message[1:]
    return Verification(comparison.status, proof if comparison.ok else "none", message, comparison)


def _samples(fixed: OnnxFile, wishes: Wishes) -> dict[str, np.ndarray] | None:
    """The real data among the given inputs, repeated or cut to the fixed file's batch."""
    axes, samples = next(layouts(fixed.inputs), {}), {}
    for port in fixed.inputs:
        spec = wishes.specs.get(port.name)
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
