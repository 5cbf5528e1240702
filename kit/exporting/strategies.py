"""The ways of exporting, in the order in which they are tried.

A strategy looks at the attempts so far, and yields its own if it has a chance.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from kit.batching.rebatch import rebatch
from kit.core import progress
from kit.core.errors import ExportError, KitError
from kit.core.process.quiet import captured
from kit.exporting import finish
from kit.exporting.advice import explain
from kit.exporting.attempts import Attempt, Attempts, NoFile, UsableFile, WrongFile
from kit.exporting.exporters import DYNAMO, EXPORTERS, IntricateSizes, exporters_for
from kit.exporting.reproducing import reproduction
from kit.exporting.result import Export
from kit.exporting.rewrites.state.finding import with_state
from kit.exporting.rewrites.strategy import rewritten
from kit.graph.onnx_file import OnnxFile

Strategy = Callable[[Attempts], Iterator[Attempt]]


def as_written(attempts: Attempts, choice: int) -> Iterator[Attempt]:
    job = attempts.job
    for exporter in exporters_for(job)[choice : choice + 1]:
        label = ", ".join(filter(None, [exporter.label, job.enlarged]))
        yield attempts.export(label, job, exporter.capture)


def with_dynamic_len(attempts: Attempts) -> Iterator[Attempt]:
    """A length that `len` froze gives a wrong file, and no error."""
    last = attempts.made[-1]
    if isinstance(last, WrongFile) and not last.job.length_readers:
        watched = attempts.verifier.watched
        watched.run(attempts.verifier.plan.signature.examples)
        if readers := list(watched.length_readers.values()):
            job = replace(last.job, length_readers=readers)
            label = f"{last.label}, with len() kept dynamic"
            yield attempts.export(label, job, EXPORTERS[last.result.exporter].capture)


def rebatched(attempts: Attempts) -> Iterator[Attempt]:
    """A file that is right at one batch size can be repaired as a graph."""
    batch = attempts.verifier.plan.batch_axis
    for wrong in attempts.made[::-1] if batch else ():
        if isinstance(wrong, WrongFile) and wrong.failing_axis == batch:
            yield _rebatch(attempts, wrong)


def _rebatch(attempts: Attempts, wrong: WrongFile) -> Attempt:
    progress.step("Re-batching the graph")
    label, job = f"{wrong.label}, then re-batched", wrong.job
    path, file = attempts.next_path(), OnnxFile.open(wrong.result.path)
    batch_axes = {
        name: next((a for a, called in axes.items() if called == wrong.failing_axis), None)
        for name, axes in zip(job.input_names, job.axes, strict=True)
    }
    try:
        changes = rebatch(file, "dynamic", batch_axes)
    except KitError as error:
        return NoFile(label, ExportError("re-batching", str(error), log=str(error)))
    finish.store(file, job, path, refresh=True)
    attempt = attempts.judged(label, job, path, wrong.result.exporter, changes)
    if isinstance(attempt, WrongFile):  # the exporter's own file is the one to show
        message = attempt.result.message
        return NoFile(label, ExportError("verification", message, log=message))
    return attempt


def patiently(attempts: Attempts) -> Iterator[Attempt]:
    """The slow capture that was put off, now that the quick ones have failed."""
    errors = [attempt.error for attempt in attempts.made if isinstance(attempt, NoFile)]
    if any(isinstance(error.__cause__, IntricateSizes) for error in errors):
        job = replace(attempts.job, patient=True)
        yield attempts.export(f"{DYNAMO.label}, however slow", job, DYNAMO.capture)


STRATEGIES: tuple[Strategy, ...] = (
    partial(as_written, choice=0),
    with_dynamic_len,
    partial(as_written, choice=1),
    with_dynamic_len,
    rebatched,
    patiently,
)


def _until_usable(strategies: tuple[Strategy, ...], attempts: Attempts) -> None:
    for attempt in (attempt for strategy in strategies for attempt in strategy(attempts)):
        attempts.made.append(attempt)
        said = attempt.error.log if isinstance(attempt, NoFile) else attempt.result.message
        attempts.log.write(f"{said}\n")
        if isinstance(attempt, UsableFile) and attempt.result.comparison.trials:
            return


def _is_settled(attempt: Attempt) -> bool:
    """A file that is inconclusive because of some line may be better for a rewrite."""
    return isinstance(attempt, UsableFile) and (attempt.result.ok or not attempt.result.source)


def _rewrite(attempts: Attempts) -> None:
    last = attempts.made[-1]
    try:
        with captured(attempts.log):
            attempts.job = with_state(attempts.job, isinstance(last, UsableFile) and last.result.ok)
    except ExportError as error:
        attempts.made.append(NoFile("with its state as inputs", error))
        return
    if attempts.job.state and isinstance(last, UsableFile) and last.result.ok:
        last.result.status = "inconclusive"
        last.result.message = "Not verified: the model keeps something from one call to the next."
    if attempts.job.state or not _is_settled(last):
        _until_usable((rewritten,), attempts)


def _in_brief(attempt: Attempt) -> str:
    end = attempt.error if isinstance(attempt, NoFile) else attempt.result
    how = attempt.result.status if isinstance(attempt, UsableFile) else f"failed at {end.stage}"
    return f"{attempt.label}: {how}"


def best_export(attempts: Attempts, rewrite: bool) -> Export:
    """The last file that doesn't fail, else the last of all. Raises ExportError if there's none."""
    _until_usable(STRATEGIES, attempts)
    plain = len(attempts.made)
    if rewrite:
        _rewrite(attempts)
    latest = attempts.made[::-1]
    files = (a for kind in (UsableFile, WrongFile) for a in latest if isinstance(a, kind))
    # What stopped a rewritten capture is what remains, once the rest has been dealt with.
    rewriting = iter(attempts.made[plain:])
    best = next(files, None) or next(rewriting, attempts.made[0])
    if not isinstance(best, UsableFile):
        explain(best, attempts)
    end = best.error if isinstance(best, NoFile) else best.result
    if not isinstance(best, UsableFile):
        with captured(attempts.log):
            end.script = reproduction(attempts.job, end.source)
    last = attempts.made[-1]
    if isinstance(end, Export) and isinstance(last, NoFile) and attempts.made[plain:]:
        at = f" At {last.error.source}" if last.error.source else ""
        end.notes.append(f"It could not be rewritten: {last.error.reason.rstrip('.')}.{at}")
    end.log, end.attempts = attempts.log.getvalue(), [*map(_in_brief, attempts.made)]
    if isinstance(end, ExportError):
        raise end
    return end
