"""The small changes to one node that are worth trying against a fault."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import TensorProto

from kit.core.findings import Edit, Repair
from kit.core.specs import shape_text
from kit.diagnosis import edits
from kit.diagnosis.causes.usual import CONVS, POOLS, SIZING, WINDOWS, Habits, Window
from kit.diagnosis.causes.values import LAYOUTS, Pairs, other_values, swapped_at, variants
from kit.diagnosis.subject import repair_on
from kit.graph.shapes.facts import Fact, product
from kit.graph.shapes.flow import Flow, Origin
from kit.graph.shapes.program import Step
from kit.graph.shapes.propagation import Change, Fault
from kit.graph.walk import attributes_of, dtype_name

_WHOLE_TYPES = (TensorProto.INT64, TensorProto.BOOL, TensorProto.INT32)
_SHAPE_ARITHMETIC = ("Concat", "Mul", "Div", "Add", "Sub", "Gather")
_WEIGHT_LAYOUTS: dict[int, Any] = {2: [(1, 0)], 3: [(2, 0, 1)], 4: [(3, 2, 0, 1)]}


@dataclass
class Candidate:
    """A what-if for a node or an input. `effort` is how unlikely a slip of this kind is."""

    cause: Origin
    effort: float
    repairs: list[Repair]  # no tool can make one that has no edits
    changes: list[Change] = field(default_factory=list)
    inputs: dict[str, Fact] = field(default_factory=dict)  # with any that share the input's sizes
    wording: dict[str, Any] = field(default_factory=dict)  # fields of a finding about an input
    cost: float = 0  # once it is tried. The lower, the likelier it was meant
    agrees: bool = False  # with every shape that the file states


def on_node(change: Change, effort: float, words: str, *made_by: Edit) -> Candidate:
    return Candidate(change.step, effort, [repair_on(change.step.name, words, *made_by)], [change])


def with_attributes(step: Step, effort: float, **values: Any) -> Candidate:
    values = {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}
    stated = {attribute.name for attribute in step.node.attribute}
    values = {name: v for name, v in values.items() if v is not None or name in stated}
    words = " and ".join(f"{name}={value}" for name, value in values.items() if value is not None)
    words = f"set {words}" if words else f"remove {' and '.join(values)}"
    changes = (edits.set_attribute(step.name, name, value) for name, value in values.items())
    return on_node(Change(step, values), effort, words, *changes)


def with_constant(step: Step, effort: float, index: int, like: Fact, numbers: Any) -> Candidate:
    shape = like.shape if len(numbers) == like.elements else (len(numbers),)
    array = Fact(like.dtype, shape, tuple(numbers)).array()
    words = f"set {_role(step, index)}={array.tolist()}"
    edit = edits.set_constant(step.name, index, array)
    return on_node(Change(step, inputs={index: array}), effort, words, edit)


def _transposing(step: Step, effort: float, index: int, fact: Fact, perm: Any) -> Candidate:
    moved = Fact(fact.dtype, tuple((fact.shape or ())[axis] for axis in perm))
    words = f"transpose input {index} from {shape_text(fact.shape)} to {shape_text(moved.shape)}"
    edit = edits.transpose_input(step.name, index, perm)
    return on_node(
        Change(step, inputs={index: moved}), effort, f"{words} (perm={list(perm)})", edit
    )


def _role(step: Step, index: int) -> str:
    named = len(step.roles) > max(index, 1) and len(step.roles[index]) > 1
    return step.roles[index] if named else f"input {index}"


def clashes(fault: Fault) -> list[tuple[int, int]]:
    """Pairs of sizes at a fault, one of which probably should be the other."""
    shapes = [fact.shape for fact in fault.inputs if fact.shape and fact.elements]
    pairs: list[tuple[Any, Any]] = []
    if fault.step.op in ("Reshape", "Expand", "Split") and shapes:
        wanted = fault.inputs[-1].numbers or fault.step.attributes.get("split") or ()
        room = int(np.prod([size for size in wanted if size > 0]))
        pairs.append((fault.inputs[0].elements, room))
        pairs += zip(shapes[0][::-1], wanted[::-1], strict=False)
        if fault.step.op == "Split":
            pairs = [(size, sum(wanted)) for size in shapes[0]]
    elif fault.step.op in (*CONVS, "Gemm", "MatMul") and len(shapes) > 1:
        group = fault.step.attributes.get("group", 1)
        have = shapes[0][1:2] if fault.step.op in CONVS else shapes[0][-1:]
        takes = shapes[1][:2] if fault.step.op in CONVS else shapes[1][-2:]
        pairs += [(a, b * scale) for a in have for b in takes if b for scale in {1, group}]
    else:
        for other in shapes[1:]:
            pairs += zip(shapes[0][::-1], other[::-1], strict=False)
            pairs += [(shapes[0][1], other[0])] if len(other) == 1 < len(shapes[0]) else []
    return list(dict.fromkeys((a, b) for a, b in pairs if a and b and a != b and min(a, b) > 0))[:4]


def shape_candidates(step: Step, habits: Habits, pairs: Pairs, fails: bool) -> Iterator[Candidate]:
    """The step that `fails` also gets the rarer ones, such as a node missing before it."""
    facts, constants = habits.flow.inputs(step), habits.flow.constants(step)
    is_window, is_shaped = step.op in WINDOWS, bool(facts) and facts[0].shape is not None
    if is_shaped:
        yield from _window(step, facts, habits) if is_window else _like_siblings(step, habits)
    if facts and (fails or (is_shaped and not is_window)):
        for name in sorted({*attributes_of(step.node), *getattr(step.schema, "attributes", ())}):
            for effort, value in other_values(step, name, facts, pairs):
                usual = isinstance(value, str) and habits.all_say(step, name, value)
                yield with_attributes(
                    step, effort + (0.5 if is_window else -usual), **{name: value}
                )
    # A shape that is computed, as in Concat(Shape(x)[0], [3, 7]), has its constants too.
    computed = step.op in _SHAPE_ARITHMETIC and all(fact.value for fact in facts)
    for index, fact in enumerate(facts):
        role = "shape" if computed else _role(step, index)
        if index not in constants:
            yield from _missing_nodes(step, index, fact) if fails and fact.shape else ()
        elif computed and step.op == "Gather" and fact.elements == 1 == index:
            for place in range(min(facts[0].elements or 0, 8)):  # which size is taken
                yield with_constant(step, 1.3, index, fact, [place])
        elif fact.numbers and (role in SIZING or fact.dtype == TensorProto.INT64):
            for effort, numbers in variants(step.op, role, fact.numbers, facts[0], pairs):
                yield with_constant(step, effort + 0.3 * computed, index, fact, numbers)
        elif fact.shape and "float" in dtype_name(fact.dtype) and role not in SIZING:
            yield from _other_weights(step, index, facts, pairs)


def _window(step: Step, facts: Sequence[Fact], habits: Habits) -> Iterator[Candidate]:
    window = Window.of(step, facts)
    if not (rank := len(window.kernel)):
        return
    amounts = range(min(max(window.reach) // 2 + 2, 5))
    pads = [window.same_pads, window.same_pads[rank:] + window.same_pads[:rank]]
    pads += [(a,) * rank + (b,) * rank for a in amounts for b in amounts if abs(a - b) < 2]
    pads += [tuple(dict(settings)["pads"]) for settings in habits.siblings(step)]
    pads += [(*window.reach, *[0] * rank)] * (rank == 1)  # causal
    # A file that pads by auto_pad was written that way throughout, and had no list of pads.
    word = step.attributes.get("auto_pad", b"NOTSET")
    has_mode = word != b"NOTSET"
    by_mode = has_mode and not any(window.pads)
    if has_mode:
        yield with_attributes(step, 0.8 if by_mode else 0, auto_pad=None)
    for choice in dict.fromkeys(pads):
        uneven = len({old for old, new in zip(window.pads, choice, strict=False) if old != new}) > 1
        found = with_attributes(step, 1 + has_mode + 1.5 * uneven, pads=choice, auto_pad=None)
        if uneven:
            found.repairs[0].doubt = "the pads were uneven, so no convention says where they belong"
        yield found
    to_same = 0.3 if re.search(b"(?i)same|valid", word) else 1  # any other word is no hint
    from_list = 1.2 + 1.5 * (len(set(window.pads) - {0}) > 1)
    # At stride 1, these are the first two choices of pads again.
    for mode in ("SAME_UPPER", "SAME_LOWER") if by_mode or max(window.strides) > 1 else ():
        effort = (to_same + 0.8 * (mode == "SAME_LOWER")) if by_mode else from_list
        yield with_attributes(step, effort, auto_pad=mode, pads=None)
    for stride in {1, 2, 3, 4, window.kernel[0], *window.strides}:
        yield with_attributes(step, 1.1, strides=[stride] * rank)
    for dilation in {1, 2, *window.pads} - {0}:
        yield with_attributes(step, 1.1, dilations=[dilation] * rank)
    if step.op in POOLS:
        yield with_attributes(step, 1, ceil_mode=int(not window.ceil_mode))
        for size in {2, 3, window.strides[0], 2 * window.pads[0] + 1, *window.kernel}:
            yield with_attributes(step, 1.5, kernel_shape=[size] * rank)
        if facts[0].elements and (whole := (facts[0].shape or ())[2:]):
            yield with_attributes(step, 2.2, kernel_shape=whole)
        return
    if step.op == "ConvTranspose":
        for extra in range(min(window.strides[0], 4)):
            yield with_attributes(step, 0.9, output_padding=[extra] * rank)
    channels, weight = (facts[0].shape or ())[1:2], facts[1].shape if facts[1:] else None
    if weight and weight[2:] and all(weight):
        yield with_attributes(step, 0.5, kernel_shape=weight[2:])
        for group in {1, weight[0], *((c or 0) // (weight[1] or 1) for c in channels)}:
            if group and (weight[0] or 0) % group == 0:
                yield with_attributes(step, 1 if group in (1, weight[0]) else 2.2, group=group)


def _like_siblings(step: Step, habits: Habits) -> Iterator[Candidate]:
    constants = habits.flow.constants(step)
    for name, value in (setting for settings in habits.siblings(step) for setting in settings):
        if name not in (*step.roles, "to"):
            yield with_attributes(step, 1.2, **{name: value})
        elif name != "to" and (index := step.roles.index(name)) in constants:
            yield with_constant(step, 1.4, index, constants[index], value)


def _other_weights(
    step: Step, index: int, facts: Sequence[Fact], pairs: Pairs
) -> Iterator[Candidate]:
    """Weights in another layout, and weights of another size, which no tool can supply."""
    fact, shape = facts[index], facts[index].shape or ()
    layouts = _WEIGHT_LAYOUTS if step.op in (*CONVS, "MatMul") else LAYOUTS
    yield from (_transposing(step, 1.3, index, fact, perm) for perm in layouts.get(len(shape), ()))
    if len(shape) == 1 and fact.numbers and step.op in ("Add", "Sub", "Mul", "Div", "PRelu"):
        rank = max(len(other.shape or ()) for other in facts)
        array = fact.array().reshape(-1, *[1] * max(rank - 2, 0))
        words = f"reshape the constant from {shape[0]} to {shape_text(array.shape)}"
        edit = edits.set_constant(step.name, index, array)
        yield on_node(Change(step, inputs={index: array}), 1.2, words, edit)
    for old, new in (pair for a, b in pairs for pair in ((a, b), (b, a))):
        for axis in (axis for axis, size in enumerate(shape) if size == old):
            resized = {index: Fact(fact.dtype, (*shape[:axis], new, *shape[axis + 1 :]))}
            words = f"use weights of shape {shape_text(resized[index].shape)}"
            yield on_node(Change(step, inputs=resized), 3, words)
            if others := [i for i in range(index + 1, len(facts)) if facts[i].shape == (old,)]:
                biases = dict.fromkeys(others, Fact(fact.dtype, (new,)))
                yield on_node(Change(step, inputs=resized | biases), 3.1, words)


def _missing_nodes(step: Step, index: int, fact: Fact) -> Iterator[Candidate]:
    shape = fact.shape or ()
    if step.op in ("Gemm", "MatMul") and index == 0 and len(shape) > 2:
        change = Change(step, inputs={0: Fact(fact.dtype, (shape[0], product(shape[1:])))})
        yield on_node(
            change, 2.4, "put a Flatten before input 0", edits.flatten_input(step.name, 0)
        )
    if step.op == "MatMul" and len(shape) > 1:
        yield _transposing(step, 2.8, index, fact, swapped_at(range(len(shape)), -1, -2))
    yield from (_transposing(step, 2.8, index, fact, perm) for perm in LAYOUTS.get(len(shape), ()))


def type_candidates(step: Step, flow: Flow, present: list[int], usual: int) -> Iterator[Candidate]:
    """`present` are the types at the fault, and `usual` is the graph's commonest float type."""
    facts = flow.inputs(step)
    for dtype in dict.fromkeys((*present, usual, *_WHOLE_TYPES)):
        name = dtype_name(dtype)
        effort = 0.3 * (dtype != usual) + 0.3 * (dtype not in present)
        if step.op == "Cast":
            edit = edits.set_attribute(step.name, "to", dtype)
            yield on_node(Change(step, {"to": dtype}), 0.8 + effort, f"cast to {name}", edit)
            continue
        wrong = [i for i, fact in enumerate(facts) if fact.dtype not in (0, dtype)]
        kinds = {facts[i].dtype for i in wrong}
        alike = [[i for i in wrong if facts[i].dtype == kind] for kind in kinds]
        for indices in dict.fromkeys(map(tuple, [*([i] for i in wrong), *alike])):
            constant = flow.constants(step).keys() >= set(indices)
            loses = "float" not in name and not all(_is_whole(facts[index]) for index in indices)
            cast = {index: _cast(facts[index], dtype) for index in indices}
            what = " and ".join(f'"{step.inputs[index]}"' for index in indices)
            yield on_node(
                Change(step, inputs=cast),
                effort + (1 if constant else 2) + 1.5 * loses,
                f"{'store' if constant else 'cast'} {what} as {name}",
                *(edits.cast_input(step.name, index, dtype) for index in indices),
            )


def _is_whole(fact: Fact) -> bool:
    return "float" not in dtype_name(fact.dtype) or all(n % 1 == 0 for n in fact.numbers or (0.5,))


def _cast(fact: Fact, dtype: int) -> Fact:
    known = fact.numbers is not None and dtype_name(dtype) != "string"
    return Fact.of_array(fact._replace(dtype=dtype).array()) if known else Fact(dtype, fact.shape)
