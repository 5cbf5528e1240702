"""Output shapes where onnx's inference says too little, or differs from what runtimes do."""

from collections.abc import Callable, Sequence

import numpy as np

from kit.core.specs import shape_text
from kit.graph.shapes.facts import MAX_INTEGERS, Fact, Misfit, Shape, product
from kit.graph.shapes.operator_checks import broadcast
from kit.graph.shapes.program import Step

Facts = Sequence[Fact]


def own_shape(step: Step, facts: Facts) -> Shape | None:
    """The shape of a step's outputs, or None to leave it to onnx."""
    return _SHAPES[step.op](step, facts) if step.op in _SHAPES and facts else None


def _as_shape(fact: Fact) -> Shape | None:
    if fact.value is not None:
        return tuple(None if size is None else int(size) for size in fact.value)
    length = fact.elements
    return (None,) * length if length is not None and length <= MAX_INTEGERS else None


def _reshape(step: Step, facts: Facts) -> Shape | None:
    wanted = step.attributes.get("shape") if len(facts) < 2 else _as_shape(facts[1])
    if wanted is None:
        return None
    source, sizes = facts[0].shape, list(wanted)
    refusal = f"{shape_text(source)} can't be reshaped to {list(wanted)}"
    if sizes.count(-1) > 1 or any(size is not None and size < -1 for size in sizes):
        raise Misfit(f"{refusal}: only one size may be negative, and it must be -1")
    for axis, size in enumerate(wanted):
        if size == 0 and not step.attributes.get("allowzero"):
            if source is not None and axis >= len(source):
                raise Misfit(f"{refusal}: there is no axis {axis} to copy")
            sizes[axis] = None if source is None else source[axis]
    count, room = product(source), product([size for size in sizes if size != -1])
    if -1 in sizes:
        if count and room and count % room:
            raise Misfit(f"{refusal}: {count:,} numbers don't divide by {room:,}")
        sizes[sizes.index(-1)] = count // room if count is not None and room else None
    elif count is not None and room is not None and count != room:
        raise Misfit(f"{refusal}: it has {count:,} numbers, not {room:,}")
    return tuple(sizes)


def _expand(step: Step, facts: Facts) -> Shape | None:
    source, wanted = facts[0].shape, _as_shape(facts[-1])
    return None if source is None or wanted is None else broadcast([source, wanted])


def _slice(step: Step, facts: Facts) -> Shape | None:
    """With unknown bounds, onnx forgets the axes that aren't sliced too."""
    shape = facts[0].shape
    if not shape or len(facts) < 4 or facts[3].numbers is None:
        return None
    if all(fact.numbers is not None for fact in facts[1:] if fact.has_type):
        return None
    sliced = {axis % len(shape) for axis in facts[3].numbers}
    return tuple(None if axis in sliced else size for axis, size in enumerate(shape))


def _resize(step: Step, facts: Facts) -> Shape | None:
    """By scales as runtimes round them, with sizes known in part, or nothing but the rank."""
    shape = facts[0].shape
    if shape is None or all(fact.numbers is not None for fact in facts[1:] if fact.has_type):
        return _scaled(step, shape, facts) if shape else None
    if len(facts) == 4 and not {"axes", "keep_aspect_ratio_policy"} & step.attributes.keys():
        return _as_shape(facts[3]) or (None,) * len(shape)
    return (None,) * len(shape)


def _scaled(step: Step, shape: Shape, facts: Facts) -> Shape | None:
    """Runtimes multiply in float32, where 0.7 of 20 is 14. In onnx's float64 it falls short."""
    has_roi = step.op == "Resize" and step.opsets[""] > 10
    scales, *sizes = [fact.numbers or () for fact in facts[1 + has_roi :]] or [()]
    axes = [axis % len(shape) for axis in step.attributes.get("axes", range(len(shape)))]
    if any(sizes) or len(scales) != len(axes) or not all(0 < scale < 2**31 for scale in scales):
        return None
    by_axis = dict(zip(axes, map(np.float32, scales), strict=True))
    return tuple(
        int(np.float32(size) * by_axis[axis]) if size and by_axis.get(axis, 1) != 1 else size
        for axis, size in enumerate(shape)
    )


def _comparison(step: Step, facts: Facts) -> Shape | None:
    shapes = [fact.shape for fact in facts if fact.shape is not None]
    return broadcast(shapes) if len(shapes) == len(facts) else None


_SHAPES: dict[str, Callable[[Step, Facts], Shape | None]] = {
    op: rule
    for ops, rule in (
        ("Reshape", _reshape),
        ("Expand", _expand),
        ("ConstantOfShape", lambda step, facts: _as_shape(facts[0])),
        ("Slice", _slice),
        ("Resize Upsample", _resize),
        ("LessOrEqual GreaterOrEqual", _comparison),
        ("GroupNormalization MeanVarianceNormalization", lambda step, facts: facts[0].shape),
    )
    for op in ops.split()
}
