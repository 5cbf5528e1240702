"""Which sizes each axis of a working input may take, and why."""

import math
import textwrap
from dataclasses import replace
from functools import partial

from torch import nn

from kit.core.process.memory import TooLarge
from kit.core.signature import Axis, Signature
from kit.core.size_rules import capped, rule_around
from kit.core.specs import shape_text
from kit.models.calling.tracer import Failure, Tracer
from kit.models.probing.size_search import OutOfTime, Places, SizeSearch, resized

_LONG_SEQUENCE = 1200
_UNPROBED = "not probed in the time and memory allowed"


def describe_axes(tracer: Tracer, deadline: float) -> Signature:
    """The tracer's inputs, with what each of their axes takes."""
    infos, search = tracer.form.tensors, SizeSearch(tracer, deadline)
    names = [info.usual_names for info in infos]
    if any(isinstance(module, nn.RNNBase) for module in tracer.model.modules()):
        tracer.on_meta = False  # where each step of a sequence is a dozen operators
    found = {}
    for index, info in enumerate(infos):
        axes = []
        for name, size in zip(names[index], info.shape, strict=True):
            # Axes with one name and size, such as those of ids and their mask, change together.
            places = ((i, a) for i, other in enumerate(infos) for a in range(len(other.shape)))
            twins = [(i, a) for i, a in places if (names[i][a], infos[i].shape[a]) == (name, size)]
            try:
                axes.append(_describe(search, name, twins))
            except (OutOfTime, TooLarge):
                axes.append(Axis(name, "unknown", _UNPROBED))
        found[index] = _named_by_behaviour(axes) if "float" in info.dtype else tuple(axes)
    return infos.changed("axes", found)


def _describe(search: SizeSearch, name: str, places: Places) -> Axis:
    shapes, (index, axis) = search.tracer.form.shapes, places[0]
    size, takes = shapes[index][axis], partial(search.runs, shapes, places)

    def refusal(other: int) -> str:
        takes(other)
        failure = search.failures[resized(shapes, places, other)]
        return f"{other} fails: {failure and _in_words(search.tracer.model, failure)}"

    if name == "batch":
        if takes(size + 1):
            return Axis(name, "free", f"runs at {size} and {size + 1}")
        return Axis(name, "fixed", refusal(size + 1))
    steps = (1, 32, 64, 14, 56, size) if size >= 28 else (1, size)
    if not any(takes(size + step) or (step < size and takes(size - step)) for step in steps):
        return Axis(name, "fixed", refusal(size + 1))  # most axes, after few tries
    # Only a short sequence is cheap to stretch.
    far = _LONG_SEQUENCE if math.prod(shapes[index]) <= 64 else 2 * size + 40
    rule = capped(rule_around(takes, size, reach=0), takes, far)
    if rule.least == rule.most:
        return Axis(name, "fixed", refusal(size + 1))
    step = rule.step
    rules = [f"at least {rule.least}"] if rule.least > step else []
    if step > 1:
        rules.insert(0, f"a multiple of {step}" + (f", plus {size % step}" if size % step else ""))
    if rule.most:
        rules.append(f"at most {rule.most}, since {refusal(rule.most + step)}")
    if rules:
        return Axis(name, "rule", "; ".join(rules), rule.least, rule.most, step)
    largest = max(tried[index][axis] for tried, failure in search.failures.items() if not failure)
    return Axis(name, "free", f"runs from 1 to {largest}, the largest tried")


def _in_words(model: nn.Module, failure: Failure) -> str:
    words = textwrap.shorten(failure.reason.partition(": ")[2], 130)
    layer = model.get_submodule(failure.layer)
    if hasattr(layer, "weight") and len(failure.operands) > 1:
        given, weight = map(shape_text, failure.operands[:2])
        words = f"{type(layer).__name__} {failure.layer!r}".removesuffix(" ''")
        words += f" can't join {given} and {weight}"
    return words + (f" at {failure.source}" if failure.source else "")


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
