"""`fix`: repair a file, check the result, and prove as much of it as can be proved."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from onnx.external_data_helper import uses_external_data

from kit.core import progress
from kit.core.errors import KitError
from kit.core.files import PathLike, as_path, publish, staging
from kit.core.specs import InputSpec
from kit.diagnosis.examine import examine
from kit.diagnosis.report import Report
from kit.graph.onnx_file import OnnxFile
from kit.graph.walk import all_tensors
from kit.parity.file_inputs import slots_for, specs_for
from kit.parity.samples import Preprocess
from kit.render.blocks import count
from kit.render.calls import recorded
from kit.repairs.draft import Draft, Wishes
from kit.repairs.libraries import parse_opset
from kit.repairs.pinning import split_batch
from kit.repairs.rebatch import parse_batch
from kit.workflows.compare import is_onnx_file
from kit.workflows.fix_proof import Outcome, Prover
from kit.workflows.fix_result import Fix
from kit.workflows.lowering import Lowering, adopt

_MAX_ATTEMPTS = 32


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
    original = OnnxFile.open(file)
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
            from kit.workflows.load import load_model  # files alone need no torch

            reference = load_model(reference)
        progress.step(f"Checking {original.path.name}")
        before = examine(original)
        attempts = _attempts(original, wishes, specs, reference, scratch)
        chosen = next(attempts)
        if reference is not None and chosen.outcome.status == "failed":
            others = islice(attempts, _MAX_ATTEMPTS - 1)
            chosen = next((other for other in others if other.outcome.status != "failed"), chosen)
        destination = bad if chosen.outcome.status == "failed" else good
        # Saved again, since a weights file is referred to by its final name.
        (folder := scratch / "final").mkdir()
        chosen.draft.file.save(final := folder / destination.name)
        lowered = None
        if lowering and destination == good:
            lowered = lowering.apply(final, slots_for(OnnxFile.open(final), None))
            destination = bad if lowered.status == "failed" else good
        publish(final, destination)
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


def _attempts(
    original: OnnxFile, wishes: Wishes, specs: dict[str, InputSpec], reference: Any, scratch: Path
) -> Iterator[_Attempt]:
    """The best repairs first, then the runners-up, those that differ least before the others."""
    queue: list[tuple[int, ...]] = [()]
    for picks in queue:
        draft = Draft(original, wishes, picks)
        draft.file.save(staged := scratch / "fixed.onnx")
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
        good = good if good.suffix or good.is_dir() else good.with_suffix(".onnx")
    sources = [original]
    if reference is not None and is_onnx_file(reference):
        sources.append(OnnxFile.open(reference))
    kept = {source.path for source in sources}
    for source in sources:
        kept.update(
            source.locate(tensor)[0]
            for tensor in all_tensors(source.model)
            if uses_external_data(tensor)
        )

    def is_kept(candidate: Path) -> bool:
        written = (candidate, candidate.with_name(f"{candidate.name}.data"))
        return any(file.exists() and file.samefile(other) for file in written for other in kept)

    if good.is_dir():
        raise KitError(f"{good} is a folder. Give the name of the file to write.")
    if is_kept(good):
        raise KitError(f"Writing {good} would destroy a file that fix reads. Give another path.")
    bad = good.with_name(f"{good.stem.removesuffix('.fixed')}.failed.onnx")
    while is_kept(bad):
        bad = bad.with_name(f"{bad.stem}.failed.onnx")
    return good, bad
