"""What a model keeps between calls, as further inputs and outputs of its file.

To verify such a file, each trial is a sequence of calls, from the first on.
"""

import dis
import inspect
import json
import linecache
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from kit.core.errors import ExportError
from kit.core.limits import MAX_PATHS
from kit.core.source import SourceLine
from kit.exporting.job import Carried, Job
from kit.exporting.result import Rewrite, StatePair
from kit.exporting.rewrites.rewriter import Rewriter, as_tensor
from kit.exporting.sizes import general_job
from kit.graph.onnx_file import OnnxFile
from kit.graph.walk import unused_name
from kit.models.calling import torch_internals, trees
from kit.models.calling.torch_runner import TorchRunner, to_array
from kit.models.watching import values
from kit.models.watching.values import Place, Snapshot, attributes, fingerprint, mapped, matters
from kit.runtimes.onnx_runtime import OrtRunner
from kit.runtimes.runner import Arrays, RunError, Runner

METADATA_KEY = "kit.state"
_PROBING_CALLS = 4
_FACTORS = (1.0, 0.5, 2.0, 0.25, 1.5, 0.75, 1.25)  # so that no call is like the one before
_FEW_CALLS, _MANY_CALLS = 5, 70
_SMALL_MODEL = 2_000_000  # weights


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
            changed = values.changed_since(model, job.initial)
            seen.append({place: values.copied(now[place]) for place in changed})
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
    runs = [job.initial | run for run in _after_calls(job, range(_PROBING_CALLS))]
    if any(_tensors(runs[0], p).keys() != _tensors(runs[-1], p).keys() for p in places):
        runs = [job.initial | run for run in _after_calls(job, range(MAX_PATHS))]  # a list fills
    larger = {name: general_job(job, [], [name]) for name in job.sizes}
    resized = {name: _after_calls(other, range(len(runs)))[-1] for name, other in larger.items()}
    taken = {*job.input_names, *job.output_names}
    carried, tensors, axes = [], [], []

    def add(name: str, initial: torch.Tensor, sample: torch.Tensor, *where: Any) -> str:
        name = unused_name(name, taken)
        pair = StatePair(name, unused_name(f"{name}_out", taken), to_array(initial))
        carried.append(Carried(pair, *where))
        tensors.append(sample)
        axes.append(dict[int, str]())
        return name

    for place in places:
        forms = _until_settled(job.initial, runs, place)
        for path, sample in _tensors(runs[-1], place).items():
            initial = torch.zeros_like(sample) if forms[1:] else _tensors(job.initial, place)[path]
            name = add(_name((*place, *path)), initial, sample, place, path, forms)
            for dynamic, run in [*resized.items(), *(("", run) for run in runs)]:
                other = _tensors(run, place).get(path, sample)
                follows = dynamic and (job.sizes[dynamic], larger[dynamic].sizes[dynamic])
                for axis, sizes in enumerate(zip(sample.shape, other.shape, strict=False)):
                    if sizes[0] != sizes[1]:
                        axes[-1][axis] = dynamic if sizes == follows else f"{name}_axis{axis}"
    if any(item.forms[1:] for item in carried):
        add("first_calls", torch.tensor(0), torch.tensor(0), None)
    return replace(
        job,
        state=carried,
        tensors=(*job.tensors, *tensors),
        axes=job.axes + axes,
        input_names=job.input_names + [item.pair.input for item in carried],
        output_names=job.output_names + [item.pair.output for item in carried],
    )


def _until_settled(initial: Snapshot, runs: list[Snapshot], place: Place) -> list[Any]:
    """What the attribute holds before each call, up to the first with all that it will hold."""
    last = _tensors(runs[-1], place)
    if _form(_tensors(initial, place)) == _form(_tensors(runs[0], place)) == _form(last):
        return [runs[-1][place]]
    filling = [run.get(place) for run in runs if _tensors(run, place).keys() != last.keys()]
    grows = all(values.leaves(form).keys() < last.keys() for form in filling)
    if len(filling) == len(runs) - 1 or not grows:
        reason = f"{_name(place)} holds other items after each call, and a file's inputs are fixed"
        raise ExportError("state", reason, advice="keep it in one tensor, and grow that")
    return [None, *filling, runs[-1][place]]


def _tensors(run: Snapshot, place: Place) -> dict[tuple, torch.Tensor]:
    return {path: as_tensor(leaf) for path, leaf in values.leaves(run.get(place)).items()}


def _form(tensors: dict[tuple, torch.Tensor]) -> dict[tuple, Any]:
    return {path: (tensor.shape, tensor.dtype) for path, tensor in tensors.items()}


def _name(parts: Sequence[Any]) -> str:
    return "_".join(str(part).strip("_").replace(".", "_") for part in parts if part != "")


class State(Rewriter):
    """Gives the model its state from the graph's inputs, and returns what it leaves."""

    @contextmanager
    def while_running(self, inputs: Sequence[torch.Tensor]) -> Iterator[None]:
        model, state = self.job.runner.model, self.job.state
        keys = ((item.place, item.path) for item in state)
        given = dict(zip(keys, inputs[len(self.job.signature) :], strict=True))
        settled = max((len(item.forms) - 1 for item in state), default=0)
        # These are decisions, so each of the first calls gets a path of its own.
        calls = next((n for n in range(settled) if given[None, ()] == n), settled)
        for place, forms in {item.place: item.forms for item in state if item.place}.items():
            if calls == 0 and forms[1:]:
                values.reset(model, self.job.initial, [place])
            else:
                form = forms[min(calls, len(forms) - 1)]
                values.put(model, place, mapped(form, partial(_in_place_of, given, place)))
            what = f"{'.'.join(filter(None, place))} became an input and an output"
            why = "the model keeps it from one call to the next, and a graph keeps nothing"
            self.done.append(Rewrite("state", what, why, _first_use(model, place)))
        yield
        now = dict(attributes(model)) if state else {}
        for (home, path), tensor in given.items():
            left = values.leaves(now[home]).get(path, tensor) if home else min(calls + 1, settled)
            self.results.append(as_tensor(left).clone())

    def on_graph(self, model: ir.Model, kept: list[ir.Value]) -> None:
        if pairs := [{"input": i.pair.input, "output": i.pair.output} for i in self.job.state]:
            model.metadata_props[METADATA_KEY] = json.dumps(pairs)


def _in_place_of(given: dict, place: Place, path: tuple, like: Any) -> Any:
    tensor = given[place, path]
    if torch.is_tensor(like):
        return tensor.clone()  # the model may write to it
    number = tensor.item()
    if type(like) is int and like >= 0:  # a count or a position
        torch_internals.assume(number >= 0)
    return number


def _first_use(model: torch.nn.Module, place: Place) -> SourceLine | None:
    """The first line that names the attribute, in its module's forward or in another method."""
    kind = type(model.get_submodule(place[0]))
    methods = [kind.forward, *(f for name, f in vars(kind).items() if name != "__init__")]
    for code in (f.__code__ for f in methods if inspect.isfunction(f)):
        for step in dis.get_instructions(code):
            if step.argval == place[1] and step.positions and (line := step.positions.lineno):
                text = linecache.getline(code.co_filename, line).strip()
                return SourceLine(code.co_filename, line, text)
    return None


def for_call(data: Sequence[Any], call: int) -> list[Any]:
    """Copies of tensors or arrays, varied in the same way for both sides."""
    factor = _FACTORS[call % len(_FACTORS)]
    copies = [item.clone() if torch.is_tensor(item) else item for item in data]
    return [item * factor if "float" in str(item.dtype) else item for item in copies]


def calls_for(job: Job) -> int:
    """A position must get round its ring, and a window must fill."""
    arrays = [item.pair.initial for item in job.state]
    counts = any(i.forms[2:] or (i.place and i.pair.initial.dtype.kind == "i") for i in job.state)
    own = {name for axes in job.axes[: -len(arrays)] for name in axes.values()}
    weights = sum(weight.numel() for weight in job.runner.model.parameters())
    if not (counts or job.sizes.keys() - own) or weights > _SMALL_MODEL:
        return _FEW_CALLS
    return min(max([20, *(size + 3 for array in arrays for size in array.shape)]), _MANY_CALLS)


class ModelCalls(TorchRunner):
    """Each output holds those of all the calls."""

    def __init__(self, job: Job) -> None:
        vars(self).update(vars(job.runner))
        self.initial, self.calls = job.initial, calls_for(job)

    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        results = []
        with values.as_given(self.model, self.initial):
            for call in range(self.calls):
                result = super().call(for_call(tensors, call))
                results.append([tensor.clone() for _, tensor in trees.result_leaves(result)])
        return [_together(torch, parts) for parts in zip(*results, strict=True)]


class FileCalls(Runner):
    def __init__(self, file: OnnxFile, job: Job) -> None:
        self.runner, self.calls = OrtRunner(file), calls_for(job)
        self.initial = [item.pair.initial for item in job.state]
        self.label, self.float_types = self.runner.label, self.runner.float_types
        self.output_names = self.runner.output_names[: -len(self.initial)]
        self.constant_outputs = self.runner.constant_outputs

    def run(self, arrays: Arrays) -> list[np.ndarray]:
        state, results, own = self.initial, [], len(self.output_names)
        for call in range(self.calls):
            outputs = self.runner.run([*map(np.asarray, for_call(arrays, call)), *state])
            results.append(outputs[:own])
            state = outputs[own:]
        return [_together(np, parts) for parts in zip(*results, strict=True)]


def _together(library: Any, parts: Sequence[Any]) -> Any:
    if len({tuple(part.shape) for part in parts}) == 1:
        return library.stack(parts)
    return library.concatenate([part.reshape(-1) for part in parts])
