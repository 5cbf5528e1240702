"""Finding what a model carries between calls, by calling it a few times."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kit.core.errors import ExportError
from kit.exporting.job import Job
from kit.exporting.rewrites.record import Carried, StatePair
from kit.exporting.rewrites.sizes import general_job
from kit.exporting.rewrites.state import values
from kit.exporting.rewrites.state.carrying import as_tensor
from kit.exporting.rewrites.state.sequence import for_call
from kit.exporting.rewrites.state.values import Snapshot
from kit.graph.walk import unused_name
from kit.models.calling.torch_runner import to_array
from kit.models.watching.state import Place, attributes, fingerprint, matters
from kit.runtimes.runner import RunError

STARTED = "started"


def with_state(job: Job, has_passed: bool) -> Job:
    """The job with its model's state as further inputs and outputs, or as it is if there's none."""
    model = job.runner.model
    with suppress(RunError):
        if values.changed_since(model, job.initial) and (places := _places(job, has_passed)):
            return _extended(job, places)
    return job


def _after_calls(job: Job, calls: Sequence[int]) -> list[Snapshot]:
    """What has changed after each of some calls, from the first on."""
    model, seen = job.runner.model, []
    with values.as_given(model, job.initial):
        for call in calls:
            job.runner.call(for_call(job.fresh_tensors(), call))
            now = dict(attributes(model))
            seen.append(
                {p: values.copied(now[p]) for p in values.changed_since(model, job.initial)}
            )
    return seen


def _places(job: Job, has_passed: bool) -> list[Place]:
    """A cache is filled once, from sizes alone. A log goes on changing, and nothing reads it."""
    runs = _after_calls(job, range(3)) + _after_calls(job, [1])
    places = list(dict.fromkeys(place for run in runs for place in run))
    moving = [p for p in places if len({fingerprint(run.get(p)) for run in runs}) > 1]
    numbers = [p for p in places if all(isinstance(run.get(p, 0), int | float) for run in runs)]
    flags = [p for p in numbers if isinstance(runs[0].get(p), bool) and p not in moving]

    def answer() -> tuple:
        arrays = [to_array(tensor) for tensor in job.tensors]
        with suppress(RunError):
            return tuple(out.tobytes() for _ in range(2) for out in job.runner.run(arrays))
        return ()

    with values.as_given(job.runner.model, job.initial):
        answer()
        read = [place for place in moving + flags if matters(job.runner.model, place, answer)]
    # A count may matter only on a much later call.
    counts = [place for place in moving if place in numbers and (read or not has_passed)]
    return list(dict.fromkeys(read + counts))


def _extended(job: Job, places: list[Place]) -> Job:
    runs = [job.initial | run for run in _after_calls(job, range(4))]
    with values.as_given(job.runner.model, job.initial):
        larger = {name: general_job(job, [], [name]) for name in job.sizes}
    resized = {name: _after_calls(other, range(4))[-1] for name, other in larger.items()}
    taken = {*job.input_names, *job.output_names}
    carried, tensors, axes = [], [], []
    for place in places:
        forms = [
            {path: as_tensor(v) for path, v in values.leaves(r.get(place)).items()} for r in runs
        ]
        if any(form.keys() != forms[0].keys() for form in forms):
            reason = (
                f"{_name(place)} holds more items after each call, and a file's inputs are fixed"
            )
            raise ExportError("state", reason, advice="keep it in one tensor, and grow that")
        first = {path: as_tensor(v) for path, v in values.leaves(job.initial.get(place)).items()}
        is_ready = _form(first) == _form(forms[0]) == _form(forms[-1])
        for path, sample in forms[-1].items():
            name = unused_name(_name((*place, *path)), taken)
            changing = {
                axis: f"{name}_axis{axis}"
                for axis, size in enumerate(sample.shape)
                if any(form[path].shape[axis] != size for form in forms)
            }
            for dynamic, run in resized.items():
                other = as_tensor(values.leaves(run.get(place)).get(path, sample))
                for axis, sizes in enumerate(zip(sample.shape, other.shape, strict=True)):
                    follows = sizes == (job.sizes[dynamic], larger[dynamic].sizes[dynamic])
                    if sizes[0] != sizes[1]:
                        changing.setdefault(axis, dynamic if follows else f"{name}_axis{axis}")
            initial = first[path] if is_ready else torch.zeros_like(sample)
            pair = StatePair(name, unused_name(f"{name}_out", taken), to_array(initial))
            carried.append(Carried(pair, place, runs[-1][place], is_ready))
            tensors.append(sample)
            axes.append(changing)
    if not all(item.is_ready for item in carried):  # such as None, which no tensor stands for
        name = unused_name(STARTED, taken)
        pair = StatePair(name, unused_name(f"{name}_out", taken), np.array(False))
        carried.append(Carried(pair, None, None, True))
        tensors.append(torch.tensor(True))
        axes.append({})
    return replace(
        job,
        state=carried,
        tensors=(*job.tensors, *tensors),
        axes=job.axes + axes,
        input_names=job.input_names + [item.pair.input for item in carried],
        output_names=job.output_names + [item.pair.output for item in carried],
    )


def _form(tensors: dict[tuple, torch.Tensor]) -> dict[tuple, Any]:
    return {path: (tensor.shape, tensor.dtype) for path, tensor in tensors.items()}


def _name(parts: Sequence[Any]) -> str:
    return "_".join(str(part).strip("_").replace(".", "_") for part in parts if part != "")
