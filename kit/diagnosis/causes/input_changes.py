"""What-ifs for a graph's inputs: another layout, rank, type or size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from math import log2

from kit.core.findings import Repair
from kit.core.specs import shape_text
from kit.diagnosis.causes.number_lists import Pairs
from kit.diagnosis.causes.size_rules import advice, rule_around
from kit.diagnosis.subject import Subject
from kit.graph.editing import edits
from kit.graph.shapes.facts import Fact
from kit.graph.walk import dims_of, dtype_name

_CHANNELS_FIRST = {3: "NCL", 4: "NCHW", 5: "NCDHW"}
_USUAL_SIZES = (28, 32, 64, 96, 112, 128, 224, 227, 256, 299, 320, 384, 416, 512, 608, 640)
_NEAR = 8
Passes = Callable[[dict[str, Fact]], bool]


@dataclass
class InputChange:
    name: str
    facts: dict[str, Fact]  # of that input, and of any that share its sizes
    effort: float
    code: str
    reason: str
    suggestion: str
    repairs: list[Repair]


def input_changes(
    subject: Subject, name: str, pairs: Pairs, passes: Passes
) -> Iterator[InputChange]:
    """`passes` says whether the fault is gone with other inputs."""
    fact = subject.inputs[name]
    if not fact.shape or not fact.elements:
        return
    shape = tuple(size or 0 for size in fact.shape)
    yield from _layouts(subject, name, shape)
    yield from _ranks(subject, name, shape)
    if len(shape) > 1:
        groups = [[axis] for axis in range(1, len(shape))]
        if len(shape) > 3:
            groups = [list(range(2, len(shape))), *groups]
            groups += [list(range(1, len(shape) - 1))] if shape[-1] <= 4 < shape[1] else []
        for axes in groups:
            yield from _resized(subject, name, shape, axes, pairs, passes)


def type_changes(subject: Subject, name: str, dtypes: list[int]) -> Iterator[InputChange]:
    fact = subject.inputs[name]
    for dtype in dict.fromkeys(dtypes):
        if dtype and dtype != fact.dtype and not fact.container:
            wanted = dtype_name(dtype)
            casts = [edits.cast_input(node, i, dtype) for node, i in _readers(subject, name)]
            declare = edits.declare(name, dtype, _declared_dims(subject, name))
            repairs = [
                Repair(f'declare "{name}" as {wanted}', [declare]),
                Repair(f'keep "{name}" as it is, and cast it to {wanted} in the graph', casts),
            ]
            reason = f'the input "{name}" is {dtype_name(fact.dtype)}, and the graph takes {wanted}'
            effort = 1.4 if wanted == "float32" else 2.4
            yield InputChange(
                name,
                {name: fact._replace(dtype=dtype)},
                effort,
                "type-mismatch",
                reason,
                "",
                repairs,
            )


def _declared_dims(subject: Subject, name: str) -> tuple[int | str | None, ...] | None:
    return next(dims_of(value) for value in subject.file.model.graph.input if value.name == name)


def _readers(subject: Subject, name: str) -> list[tuple[str, int]]:
    steps = subject.flow.consumers.get(name, ())
    places = ((s.name, i) for s in steps for i, read in enumerate(s.inputs) if read == name)
    return list(dict.fromkeys(places))


def _redeclare(subject: Subject, name: str, dims: list[int | str | None]) -> Repair:
    edit = edits.declare(name, subject.inputs[name].dtype, dims)
    return Repair(f'declare "{name}" as {shape_text(dims)}', [edit])


def _layouts(subject: Subject, name: str, shape: tuple[int, ...]) -> Iterator[InputChange]:
    rank, dims = len(shape), _declared_dims(subject, name) or shape
    if rank not in _CHANNELS_FIRST:
        return
    first = _CHANNELS_FIRST[rank]
    last = f"N{first[2:]}C"
    for has, wants in ((last, first), (first, last)):
        perm = [has.index(letter) for letter in wants]
        moved = tuple(shape[axis] for axis in perm)
        inserted = [edits.transpose_input(node, i, perm) for node, i in _readers(subject, name)]
        repairs = [
            _redeclare(subject, name, [dims[axis] for axis in perm]),
            Repair(f'keep "{name}" as {has}, and put a Transpose after it', inserted),
        ]
        reason = (
            f'the input "{name}" is {shape_text(shape)}, which is {has}, '
            f"and the graph takes {wants}: {shape_text(moved)}"
        )
        facts = {name: subject.inputs[name]._replace(shape=moved)}
        effort = 0.6 if shape[has.index("C")] <= 4 else 1.6
        if not any(isinstance(dim, int) for dim in dims[1:]):  # the file takes either
            suggestion, repairs = f"make your data {wants}:  .transpose{tuple(perm)}", []
        else:
            suggestion = ""
        yield InputChange(name, facts, effort, "input-layout", reason, suggestion, repairs)


def _ranks(subject: Subject, name: str, shape: tuple[int, ...]) -> Iterator[InputChange]:
    dims = list(_declared_dims(subject, name) or shape)
    options: list[tuple[tuple[int, ...], list[int | str | None], str]] = [
        ((1, *shape), [1, *dims], "lacks the batch axis"),
        ((shape[0], 1, *shape[1:]), [dims[0], 1, *dims[1:]], "lacks the channel axis"),
    ]
    if len(shape) == 3:
        options.append(((1, shape[2], *shape[:2]), [1, dims[2], *dims[:2]], "is HWC, not NCHW"))
    for axis in (axis for axis, size in enumerate(shape) if size == 1):
        without = (*shape[:axis], *shape[axis + 1 :])
        options.append((without, [*dims[:axis], *dims[axis + 1 :]], "has one axis too many"))
    for changed, declared, words in options:
        reason = (
            f'the input "{name}" {words}: it is {shape_text(shape)}, and {shape_text(changed)} fits'
        )
        facts = {name: subject.inputs[name]._replace(shape=changed)}
        repairs = [_redeclare(subject, name, declared)]
        yield InputChange(name, facts, 1.4, "input-layout", reason, "", repairs)


def _resized(
    subject: Subject,
    name: str,
    shape: tuple[int, ...],
    axes: list[int],
    pairs: Pairs,
    passes: Passes,
) -> Iterator[InputChange]:
    size, fact = shape[axes[-1]], subject.inputs[name]
    dims = list(_declared_dims(subject, name) or shape)
    free = {dim for axis in axes if isinstance(dim := dims[axis], str)}

    def facts_at(new: int) -> dict[str, Fact]:
        shared = subject.inputs_at(dict.fromkeys(free, new))
        resized = tuple(new if axis in axes else old for axis, old in enumerate(shape))
        changed = {other: f for other, f in shared.items() if f != subject.inputs[other]}
        return changed | {name: fact._replace(shape=resized)}

    works = cache(lambda new: new > 0 and passes(facts_at(new)))
    ratios = [ratio for a, b in pairs for ratio in (a / b, b / a)]
    guesses = [round(size * ratio ** (1 / power)) for ratio in ratios for power in {1, len(axes)}]
    guesses += [size + sign * (a - b) for a, b in pairs for sign in (1, -1)]
    guesses += [(size // step + up) * step for step in (2, 4, 8, 16, 32, 64) for up in (0, 1)]
    if len(axes) > 1 or len(shape) < 4:
        guesses += [*_USUAL_SIZES, *range(size - _NEAR, size + _NEAR + 1)]
    guesses += [shape[axis] for axis in axes]
    plausible = (n for n in dict.fromkeys(guesses) if size / 16 <= n <= size * 16 and n > 0)
    found = next(filter(works, sorted(plausible, key=lambda n: abs(log2(n / size)))), None)
    if found is None:
        return
    rule = rule_around(works, found)
    choices = rule.nearest(size)
    if rule.is_fixed:
        choices = [max(range(rule.least, (rule.most or 0) + 1, rule.step), key=_roundness)]
    channels = axes == [1] and len(shape) > 3
    what = "channel count" if channels else "size" if axes[1:] else f"axis {axes[0]}"
    reason = f'the input "{name}" is {shape_text(shape)}, and for its {what} the graph takes {rule}'
    for new in filter(works, choices):
        declared = [
            new if axis in axes and not isinstance(d, str) else d for axis, d in enumerate(dims)
        ]
        repairs = [] if declared == dims else [_redeclare(subject, name, declared)]
        # A usual size was probably meant, and an odd one that replaces it probably wasn't.
        effort = (
            1.75 + 0.3 * abs(log2(new / size)) + 0.8 * (_roundness(new) < _roundness(size) > (0, 4))
        )
        effort += 0.9 * (
            len(axes) == 1 and len(shape) > 3 and not channels and shape[-1] == shape[-2]
        )
        effort += 0.3 * (len(axes) == 1 and not channels)
        effort -= 0.3 * (_roundness(new) > _roundness(size))
        suggestion = f"use {new}" if rule.is_fixed else advice(rule, size)
        yield InputChange(name, facts_at(new), effort, "input-size", reason, suggestion, repairs)


def _roundness(size: int) -> tuple[int, int]:
    return size in (1, 3, 28, 224, 299, 416, 640), min(size & -size, 8)
