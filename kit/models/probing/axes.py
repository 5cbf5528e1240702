"""Which sizes each axis of a working input may take, and why."""

import math
import textwrap
import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from kit.core.process.memory import TooLarge
from kit.core.signature import Axis, Signature
from kit.core.specs import shape_text
from kit.models.calling.arguments import make_tensor
from kit.models.calling.footprint import footprint_of, require_room
from kit.models.calling.torch_runner import TorchRunner
from kit.models.calling.watch import Outcome, watch

_UNPROBED = "not probed in the time and memory allowed"


class _OutOfTime(Exception):
    pass


def describe_axes(runner: TorchRunner, deadline: float) -> Signature:
    """The runner's inputs, with what each of their axes takes."""
    infos = runner.inputs.tensors
    names = [info.usual_names for info in infos]

    @cache
    def call(changes: tuple[tuple[int, int, int], ...]) -> Outcome:
        if time.monotonic() > deadline:
            raise _OutOfTime
        shapes = [list(info.shape) for info in infos]
        for index, axis, size in changes:
            shapes[index][axis] = size
        require_room(runner.model, shapes, footprint_of(runner.model, runner.inputs, shapes))
        tensors = [
            make_tensor(shape, info.dtype).to(example.device)
            for shape, info, example in zip(shapes, infos, runner.inputs.values, strict=True)
        ]
        args, kwargs = runner.inputs.arguments_with(tensors)
        outcome = watch(runner.model, tensors, lambda: runner.model(*args, **kwargs))
        outcome.result = None
        if outcome.error:
            outcome.error = _Refusal(outcome)
        return outcome

    found = {}
    for index, info in enumerate(infos):
        axes = []
        for axis, name in enumerate(names[index]):
            # Axes with one name and size, such as those of ids and their mask, change together.
            twins = [
                (i, a)
                for i, other in enumerate(infos)
                for a, size in enumerate(other.shape)
                if names[i][a] == name and size == info.shape[axis]
            ]

            def resized(size: int, twins: list[tuple[int, int]] = twins) -> Outcome:
                return call(tuple((i, a, size) for i, a in twins))

            try:
                described = _describe(name, info.shape[axis], resized, math.prod(info.shape))
            except (_OutOfTime, TooLarge):
                described = Axis(name, "unknown", _UNPROBED)
            axes.append(described)
        found[index] = _named_by_behaviour(axes) if "float" in info.dtype else tuple(axes)
    return infos.changed("axes", found)


class _Refusal(Exception):
    """A failure in words, without the traceback that holds the activations."""

    def __init__(self, outcome: Outcome) -> None:
        place = f" at {outcome.source}" if outcome.source else ""
        words = textwrap.shorten(outcome.reason.partition(": ")[2], 130)
        if outcome.layer and len(outcome.operands) > 1:
            given, weight = map(shape_text, outcome.operands[:2])
            words = f"{outcome.layer} can't join {given} and {weight}"
        super().__init__(words + place)


def _describe(name: str, size: int, resized: Callable[[int], Outcome], elements: int) -> Axis:
    def takes(other: int) -> bool:
        return other == size or (other > 0 and resized(other).ok)

    if name == "batch":
        if takes(size + 1):
            return Axis(name, "free", f"runs at {size} and {size + 1}")
        return Axis(name, "fixed", f"{size + 1} fails: {resized(size + 1).error}")
    wide = [s for s in (32, 64, 14, 56) if size >= 28]
    step = next((s for s in (1, *wide, size) if takes(size + s) or takes(size - s)), None)
    if step is None:
        return Axis(name, "fixed", f"{size + 1} fails: {resized(size + 1).error}")
    if step > 1:
        step = next(
            s for s in range(2, step + 1) if step % s == 0 and (takes(size + s) or takes(size - s))
        )
    elif not (takes(size + 1) and takes(size + 2) and takes(size + 5)):
        # Rounding down can hide a rule from the nearest sizes.
        step = next(
            (s for s in (2, 4, 8, 16, 32, 64) if takes(size + s) and takes(size + 3 * s)), 1
        )
    lowest = last_taken(takes, range(size, 0, -step))
    far = 600 * 2 if elements <= 64 else 2 * size + 40  # only a short sequence is cheap to stretch
    larger = range(size, max(far, size + step) + 1, step)
    highest = last_taken(takes, larger)
    rules = [f"at least {lowest}"] if lowest > step else []
    if step > 1:
        rules.insert(0, f"a multiple of {step}" + (f", plus {size % step}" if size % step else ""))
    most = highest if highest < larger[-1] else None
    if most:
        rules.append(
            f"at most {highest}, since {highest + step} fails: {resized(highest + step).error}"
        )
    if rules:
        return Axis(name, "rule", "; ".join(rules), lowest, most, step)
    return Axis(name, "free", f"runs from 1 to {highest}, the largest tried")


def last_taken(takes: Callable[[int], bool], sizes: range) -> int:
    """The last of `sizes` that is taken. The first one is, and none after a refusal."""
    if takes(sizes[-1]):
        return sizes[-1]
    return sizes[bisect_left(sizes, True, 1, len(sizes) - 1, key=lambda size: not takes(size)) - 1]


def _named_by_behaviour(axes: list[Axis]) -> tuple[Axis, ...]:
    """A (fixed, free) pair of floats is channels by length, and a lone free axis is a length."""
    rest = [axis for axis in axes if axis.name != "batch"]
    better = {}
    if rest and rest[-1].kind != "fixed":
        if [axis.name for axis in rest] == ["features"]:
            better = {"features": "length"}
        elif len(rest) == 2 and rest[0].kind == "fixed":
            better = {rest[0].name: "channels", rest[1].name: "length"}
    return tuple(replace(axis, name=better.get(axis.name, axis.name)) for axis in axes)
