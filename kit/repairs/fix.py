"""`fix`: repair a file, check the result, and prove as much of it as can be proved."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from kit.batching.rebatch import parse_batch
from kit.core import progress
from kit.core.files import PathLike, as_path, failed_path, staging
from kit.core.process import interrupts
from kit.core.specs import InputSpec
from kit.diagnosis.examine import examine
from kit.diagnosis.report import Report
from kit.graph.onnx_file import OnnxFile
from kit.graph.publishing import check_model_destination, publish_model
from kit.parity.compare import is_onnx_file
from kit.parity.trials.file_inputs import slots_for, specs_for
from kit.parity.trials.samples import Preprocess
from kit.precision.lowering import Lowering, adopt
from kit.render.blocks import count
from kit.render.calls import recorded
from kit.repairs.draft import Draft, Wishes
from kit.repairs.libraries import parse_opset
from kit.repairs.pinning import split_batch
from kit.repairs.proof import Outcome, Prover
from kit.repairs.result import Fix
from kit.runtimes.opening import open_to_run

_MAX_ATTEMPTS = 32
_STAGED = "fixed.onnx"


@dataclass
class _Attempt:
    draft: Draft
    after: Report
    outcome: Outcome


@recorded
def fix(
    file: Any,
    path: PathLike | None = None,
    *,
    batch: int | str | None = None,
    inputs: Any = None,
    reference: Any = None,
    opset: int | None = None,
    simplify: bool = False,
    precision: str | None = None,
    calibration: Any = None,
    preprocess: Preprocess | None = None,
    keep_fp32: Iterable[str] = (),
) -> Fix:
    """Write a repaired copy of `file`, with every shape stored, to `path` or NAME.fixed.onnx.

    `batch` is a number or "dynamic". `inputs` pins dynamic axes. `reference`, a model or a file
    that is right, settles which of several repairs is the true one. A result that fails its proof
    is written as NAME.failed.onnx. `precision` and the options after it are as for `export`.
    """
    lowering = Lowering.of(precision, calibration, preprocess, keep_fp32)
    original = open_to_run(file)
    good, bad = _destinations(original, path, reference)
    specs = specs_for(original, inputs)
    shapes, given_batch = split_batch(original, specs)
    wishes = Wishes(
        given_batch if batch is None else parse_batch(batch),
        shapes,
        None if opset is None else parse_opset(opset),
        simplify,
    )
    with progress.shown(), staging(good) as scratch:
        if isinstance(reference, str | Path) and not is_onnx_file(reference):
            from kit.models.loading.load import load_model  # files alone need no torch

            reference = load_model(reference)
        progress.step(f"Checking {original.path.name}")
        before = examine(original)
        with interrupts.never_lost():
            chosen, staged = _best(original, wishes, specs, reference, scratch), scratch / _STAGED
            lowered = None
            if lowering and chosen.outcome.status != "failed":
                lowered = lowering.apply(staged, slots_for(OnnxFile.open(staged), None))
        destination = bad if (lowered or chosen.outcome).status == "failed" else good
        publish_model(staged, destination)
    chosen.after.path = destination
    outcome, draft = chosen.outcome, chosen.draft
    message = outcome.message
    if outcome.status == "failed":
        message = f"{draft.obstacles()} {message}".strip()
    result = Fix(
        outcome.status,
        message,
        destination,
        original.path,
        draft.changes,
        outcome.proof,
        draft.alternatives,
        before,
        chosen.after,
        outcome.comparison,
    )
    if lowered:
        adopt(result, lowered)
    return result


def _best(
    original: OnnxFile, wishes: Wishes, specs: dict[str, InputSpec], reference: Any, scratch: Path
) -> _Attempt:
    """The first attempt that doesn't fail, else the first. Its file is the one left staged."""
    attempts = _attempts(original, wishes, specs, reference, scratch)
    first = next(attempts)
    if reference is None or first.outcome.status != "failed":
        return first
    for other in islice(attempts, _MAX_ATTEMPTS - 1):
        if other.outcome.status != "failed":
            return other
    first.draft.file.save(scratch / _STAGED)
    return first


def _attempts(
    original: OnnxFile, wishes: Wishes, specs: dict[str, InputSpec], reference: Any, scratch: Path
) -> Iterator[_Attempt]:
    """The best repairs first, then the runners-up, those that differ least before the others."""
    queue: list[tuple[int, ...]] = [()]
    for picks in queue:
        draft = Draft(original, wishes, picks)
        draft.file.save(staged := scratch / _STAGED)
        fixed = OnnxFile.open(staged)
        progress.step("Checking the result")
        after = examine(fixed)
        if after.errors:
            message = f"Not repaired: the result has {count(len(after.errors), 'error')}."
            outcome = Outcome("failed", "none", message)
        else:
            outcome = Prover(original, draft, fixed, scratch).prove(specs, reference)
        yield _Attempt(draft, after, outcome)
        made = tuple(choice.pick for choice in draft.choices)
        for turn in range(len(picks), len(made)):
            runners_up = range(1, len(draft.choices[turn].finding.repairs))
            queue += [(*made[:turn], pick) for pick in runners_up]


def _destinations(original: OnnxFile, path: PathLike | None, reference: Any) -> tuple[Path, Path]:
    """Where a result goes, and where one that fails its proof goes."""
    if path is None:
        good = original.path.with_name(f"{original.path.stem}.fixed.onnx")
    else:
        good = as_path(path)
        if not (good.suffix or os.path.isdir(good)):  # noqa: PTH112 (never raises)
            good = good.with_suffix(".onnx")
    read = original.files()
    if reference is not None and is_onnx_file(reference):
        read |= open_to_run(reference).files()
    check_model_destination(good, read)
    bad = failed_path(good, read)
    return good, bad
