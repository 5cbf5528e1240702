"""The small changes to one node that are worth trying against a fault."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, permutations
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from kit.core.findings import Edit, Repair
from kit.core.specs import shape_text
from kit.diagnosis.causes.attributes import other_values
from kit.diagnosis.causes.number_lists import LAYOUTS, Pairs, swapped_at, variants
from kit.diagnosis.causes.usual import CONVS, POOLS, SIZING_INPUTS, Habits, Window
from kit.graph.editing import edits
from kit.graph.shapes.facts import Fact, product
from kit.graph.shapes.flow import Flow
from kit.graph.shapes.program import Step
from kit.graph.shapes.propagation import Change, Fault
from kit.graph.walk import dtype_name

_WHOLE_TYPES = (TensorProto.INT64, TensorProto.BOOL, TensorProto.INT32)
_WEIGHT_LAYOUTS: dict[int, Any] = {2: [(1, 0)], 3: [(2, 0, 1)], 4: [(3, 2, 0, 1)]}


@dataclass
class Candidate:
    """`effort` is how unlikely a slip of this kind is. With no edits, no tool can make it."""

    change: Change
    effort: float
    description: str
    edits: list[Edit] = field(default_factory=list)

    @property
    def repair(self) -> Repair:
        return Repair(f'{self.description} on "{self.change.step.name}"', self.edits)


def with_attributes(step: Step, effort: float, **values: Any) -> Candidate:
    values = {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}
    stated = {attribute.name for attribute in step.node.attribute}
    values = {name: v for name, v in values.items() if v is not None or name in stated}
    words = " and ".join(f"{name}={value}" for name, value in values.items() if value is not None)
    words = f"set {words}" if words else f"remove {' and '.join(values)}"
    changes = [edits.set_attribute(step.name, name, value) for name, value in values.items()]
    return Candidate(Change(step, values), effort, words, changes)


def with_constant(step: Step, effort: float, index: int, like: Fact, numbers: Any) -> Candidate:
    array = np.array(numbers).astype(helper.tensor_dtype_to_np_dtype(like.dtype))
    array = array.reshape(like.array().shape) if array.size == like.elements else array
    words = f"set {input_role(step, index)}={array.tolist()}"
    edit = edits.set_constant(step.name, index, array)
    return with_input(step, effort, index, array, words, edit)


def with_input(step: Step, effort: float, index: int, new: Any, text: str, edit: Edit) -> Candidate:
    return Candidate(Change(step, inputs={index: new}), effort, text, [edit])


def _permuted(fact: Fact, perm: Sequence[int]) -> Fact:
    return Fact(fact.dtype, tuple((fact.shape or ())[axis] for axis in perm))


def input_role(step: Step, index: int) -> str:
    formal = step.schema.inputs if step.schema else ()
    named = len(formal) > max(index, 1) and len(formal[index].name) > 1
    return formal[index].name if named else f"input {index}"


def clashing_sizes(fault: Fault) -> list[tuple[int, int]]:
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


def shape_candidates(step: Step, flow: Flow, habits: Habits, pairs: Pairs) -> Iterator[Candidate]:
    facts = flow.inputs(step)
    if not facts or facts[0].shape is None:
        return
    rank = len(facts[0].shape)
    if step.op in POOLS or step.op in CONVS:
        yield from _window(step, facts, habits)
    else:
        yield from _like_siblings(step, flow, habits)
    if step.op == "Transpose":
        yield from _perms(step, rank)
    elif step.op not in (*POOLS, *CONVS):
        for effort, name, value in other_values(step, facts, pairs):
            usual = isinstance(value, str) and habits.all_say(step, name, value)
            yield with_attributes(step, effort - usual, **{name: value})
    for index, fact in enumerate(facts):
        # A shape that is computed, as in Concat(Shape(x)[0], [3, 7]), has its constants too.
        computed = step.op in ("Concat", "Mul", "Div", "Add", "Sub", "Gather") and all(
            f.value for f in facts
        )
        if not (fact.numbers and flow.is_constant(step, index)):
            continue
        if step.op == "Gather" and computed and fact.elements == 1 == index:
            for place in range(min(facts[0].elements or 0, 8)):  # which size is taken
                yield with_constant(step, 1.3, index, fact, [place])
        elif computed or index in SIZING_INPUTS.get(step.op, ()) or fact.dtype == TensorProto.INT64:
            role = "shape" if computed else input_role(step, index)
            for effort, numbers in variants(step.op, role, fact.numbers, facts[0], pairs):
                yield with_constant(step, effort + 0.3 * computed, index, fact, numbers)
    yield from _other_weights(step, flow, pairs)


def _window(step: Step, facts: Sequence[Fact], habits: Habits) -> Iterator[Candidate]:
    window = Window.of(step.attributes, facts)
    rank = len(window.kernel)
    if not rank:
        return
    amounts = range(min(max(window.reach) // 2 + 2, 5))
    pads = [window.same_pads, window.same_pads[rank:] + window.same_pads[:rank]]
    pads += [(a,) * rank + (b,) * rank for a in amounts for b in amounts if abs(a - b) < 2]
    pads += [tuple(dict(settings)["pads"]) for settings in habits.siblings(step)]
    pads += [(*window.reach, *[0] * rank)] * (rank == 1)  # causal
    # A file that pads by auto_pad was written that way throughout, and had no list of pads.
    has_mode = step.attributes.get("auto_pad", b"NOTSET") != b"NOTSET"
    by_mode = has_mode and not any(window.pads)
    if has_mode:
        yield with_attributes(step, 0.8 if by_mode else 0, auto_pad=None)
    for choice in dict.fromkeys(pads):
        yield with_attributes(step, 1 + has_mode, pads=choice, auto_pad=None)
    # At stride 1, these are the first two choices of pads again.
    for mode in ("SAME_UPPER", "SAME_LOWER") if by_mode or max(window.strides) > 1 else ():
        effort = (0.3 + 0.8 * (mode == "SAME_LOWER")) if by_mode else 1.2
        yield with_attributes(step, effort, auto_pad=mode, pads=None)
    for stride in {1, 2, 3, 4, window.kernel[0], *window.strides}:
        yield with_attributes(step, 1.1, strides=[stride] * rank)
    for dilation in {1, 2, *window.pads} - {0}:
        yield with_attributes(step, 1.1, dilations=[dilation] * rank)
    if step.op in POOLS:
        yield with_attributes(step, 1, ceil_mode=int(not window.ceil_mode))
        for size in {2, 3, window.strides[0], 2 * window.pads[0] + 1}:
            yield with_attributes(step, 1.5, kernel_shape=[size] * rank)
        if facts[0].elements and (whole := (facts[0].shape or ())[2:]):
            yield with_attributes(step, 2.2, kernel_shape=whole)
        return
    if step.op == "ConvTranspose":
        for extra in range(min(window.strides[0], 4)):
            yield with_attributes(step, 0.9, output_padding=[extra] * rank)
    channels, weight = (facts[0].shape or ())[1:2], facts[1].shape if facts[1:] else None
    if weight and weight[2:] and None not in weight:
        yield with_attributes(step, 0.5, kernel_shape=weight[2:])
        groups = {1, weight[0], *((c or 0) // (weight[1] or 1) for c in channels)} - {0}
        for group in groups:
            if (weight[0] or 0) % (group or 1) == 0:
                yield with_attributes(step, 1 if group in (1, weight[0]) else 2.2, group=group)


def _like_siblings(step: Step, flow: Flow, habits: Habits) -> Iterator[Candidate]:
    facts = flow.inputs(step)
    for settings in habits.siblings(step):
        for key, value in settings:
            if isinstance(key, str):
                if key != "to":
                    yield with_attributes(step, 1.2, **{key: value})
            elif flow.is_constant(step, key) and facts[key].numbers:
                yield with_constant(step, 1.4, key, facts[key], value)


def _perms(step: Step, rank: int) -> Iterator[Candidate]:
    now = list(step.attributes.get("perm") or range(rank)[::-1])
    swaps = [swapped_at(now, a, b) for a, b in combinations(range(len(now)), 2)]
    for perm in map(list, permutations(range(rank))) if rank <= 5 else swaps:
        yield with_attributes(step, 1.3 - 0.2 * (perm in swaps), perm=perm)


def _other_weights(step: Step, flow: Flow, pairs: Pairs) -> Iterator[Candidate]:
    """Weights in another layout, and weights of another size, which no tool can supply."""
    facts = flow.inputs(step)
    layouts = _WEIGHT_LAYOUTS if step.op in (*CONVS, "MatMul") else LAYOUTS
    for index, fact in enumerate(facts):
        shape = fact.shape
        if not (shape and "float" in dtype_name(fact.dtype) and flow.is_constant(step, index)):
            continue
        if index in SIZING_INPUTS.get(step.op, ()):
            continue
        for perm in layouts.get(len(shape), ()):
            moved = _permuted(fact, perm)
            edit = edits.transpose_input(step.name, index, perm)
            words = f"transpose the {shape_text(shape)} constant to {shape_text(moved.shape)}"
            yield with_input(step, 1.3, index, moved, words, edit)
        if len(shape) == 1 and fact.numbers and step.op in ("Add", "Sub", "Mul", "Div", "PRelu"):
            rank = max(len(other.shape or ()) for other in facts)
            array = fact.array().reshape(-1, *[1] * max(rank - 2, 0))
            words = f"reshape the constant from {shape[0]} to {shape_text(array.shape)}"
            edit = edits.set_constant(step.name, index, array)
            yield with_input(step, 1.2, index, array, words, edit)
        for old, new in (pair for a, b in pairs for pair in ((a, b), (b, a))):
            for axis in (axis for axis, size in enumerate(shape) if size == old):
                resized = {index: Fact(fact.dtype, (*shape[:axis], new, *shape[axis + 1 :]))}
                words = f"use weights of shape {shape_text(resized[index].shape)}"
                yield Candidate(Change(step, inputs=resized), 3, words)
                others = [i for i in range(index + 1, len(facts)) if facts[i].shape == (old,)]
                if others:
                    biases = dict.fromkeys(others, Fact(fact.dtype, (new,)))
                    yield Candidate(Change(step, inputs=resized | biases), 3.1, words)


def at_symptom(step: Step, flow: Flow, pairs: Pairs) -> Iterator[Candidate]:
    """For the failing step alone: a window's rarer settings, and a node missing before it."""
    if step.op in (*POOLS, *CONVS) and step.inputs:
        for effort, name, value in other_values(step, flow.inputs(step), pairs):
            yield with_attributes(step, effort + 0.5, **{name: value})
    for fact in flow.inputs(step)[: step.op in ("Gemm", "MatMul")]:
        if fact.shape and len(fact.shape) > 2:
            flat = Fact(fact.dtype, (fact.shape[0], product(fact.shape[1:])))
            edit = edits.flatten_input(step.name, 0)
            yield with_input(step, 2.4, 0, flat, "put a Flatten before input 0", edit)
    for index, fact in enumerate(flow.inputs(step)):
        if fact.shape and not flow.is_constant(step, index):
            rank = len(fact.shape)
            last_two = (
                [tuple(swapped_at(range(rank), -1, -2))] if step.op == "MatMul" and rank > 1 else []
            )
            for perm in (*LAYOUTS.get(rank, ()), *last_two):
                words = f"put a Transpose with perm={list(perm)} before input {index}"
                edit = edits.transpose_input(step.name, index, perm)
                yield with_input(step, 2.8, index, _permuted(fact, perm), words, edit)


def type_candidates(step: Step, flow: Flow, present: list[int], usual: int) -> Iterator[Candidate]:
    """`present` are the types at the fault, and `usual` is the graph's commonest float type."""
    facts = flow.inputs(step)
    for dtype in dict.fromkeys((*present, usual, *_WHOLE_TYPES)):
        name = dtype_name(dtype)
        effort = 0.3 * (dtype != usual) + 0.3 * (dtype not in present)
        if step.op == "Cast":
            edit = edits.set_attribute(step.name, "to", dtype)
            yield Candidate(Change(step, {"to": dtype}), 0.8 + effort, f"cast to {name}", [edit])
            continue
        wrong = [i for i, fact in enumerate(facts) if fact.dtype not in (0, dtype)]
        kinds = {facts[i].dtype for i in wrong}
        alike = [[i for i in wrong if facts[i].dtype == kind] for kind in kinds]
        for indices in dict.fromkeys(map(tuple, [*([i] for i in wrong), *alike])):
            constant = all(flow.is_constant(step, index) for index in indices)
            loses = "float" not in name and not all(_is_whole(facts[index]) for index in indices)
            cast = {index: _cast(facts[index], dtype) for index in indices}
            what = " and ".join(f'"{step.inputs[index]}"' for index in indices)
            yield Candidate(
                Change(step, inputs=cast),
                effort + (1 if constant else 2) + 1.5 * loses,
                f"{'store' if constant else 'cast'} {what} as {name}",
                [edits.cast_input(step.name, index, dtype) for index in indices],
            )


def _is_whole(fact: Fact) -> bool:
    return "float" not in dtype_name(fact.dtype) or all(n % 1 == 0 for n in fact.numbers or (0.5,))


def _cast(fact: Fact, dtype: int) -> Fact:
    if fact.numbers is None or dtype_name(dtype) == "string":
        return Fact(dtype, fact.shape)
    with np.errstate(all="ignore"):
        return Fact.of_array(fact.array().astype(helper.tensor_dtype_to_np_dtype(dtype)))
