"""One-place changes to a graph, drawn from what the operators' schemas list.

Nothing here knows what the kit can find or repair.
"""

import random
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, ModelProto, NodeProto, helper, numpy_helper

from kit.graph.walk import graphs_in, opsets_of

_WORDS = ("SAME_UPPER", "VALID", "bilinear", "nearest", "reverse", "bidirectional", "zeros", "none")
_TYPES = {"double": np.float64, "float16": np.float16, "int32": np.int32, "float": np.float32}


class Planted(NamedTuple):
    model: ModelProto
    kind: str  # attribute, constant, type or weights
    node: str
    change: str


def planted_faults(model: ModelProto, rng: random.Random) -> Iterator[Planted]:
    """Without end. Each attribute or constant input of each operator is drawn equally often."""
    places, constants = defaultdict(list), _constants(model)
    for position, (_, node) in enumerate(_nodes(model)):
        for slot in _slots(_schema(model, node), node, constants):
            places[node.op_type, slot].append(position)
    while places:
        key = rng.choice(sorted(places, key=str))
        broken = ModelProto()
        broken.CopyFrom(model)
        graph, node = _nodes(broken)[rng.choice(places[key])]
        schema, slot = _schema(model, node), key[1]
        if isinstance(slot, str):
            kind, change = "attribute", _change_attribute(node, slot, schema, rng)
        else:
            old = numpy_helper.to_array(constants[node.input[slot]])
            kind, new = _other_constant(old, schema, rng)
            node.input[slot] = "planted"  # a constant of its own, since nodes may share one
            graph.initializer.append(numpy_helper.from_array(np.asarray(new), "planted"))
            broken.ir_version = max(broken.ir_version, 4)
            change = f"input {slot}: {_shown(old)} to {_shown(new)}"
        yield Planted(broken, kind, node.name, f"{node.op_type} {change}")


def _nodes(model: ModelProto) -> list[tuple[Any, NodeProto]]:
    return [(graph, node) for graph in graphs_in(model.graph) for node in graph.node]


def _constants(model: ModelProto) -> dict[str, Any]:
    held = {n.output[0]: n.attribute[0].t for _, n in _nodes(model) if n.op_type == "Constant"}
    held |= {t.name: t for graph in graphs_in(model.graph) for t in graph.initializer}
    return {name: tensor for name, tensor in held.items() if tensor.data_type and all(tensor.dims)}


def _schema(model: ModelProto, node: NodeProto) -> Any:
    known = node.op_type, opsets_of(model).get(node.domain, 0), node.domain
    return onnx.defs.get_schema(*known) if onnx.defs.has(*known) else None


def _slots(schema: Any, node: NodeProto, constants: dict[str, Any]) -> list[str | int]:
    if schema is None or node.op_type == "Constant":
        return []
    kinds = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.STRING)
    names = [name for name, formal in schema.attributes.items() if formal.type.value in kinds]
    return [*names, *(index for index, name in enumerate(node.input) if name in constants)]


def _change_attribute(node: NodeProto, name: str, schema: Any, rng: random.Random) -> str:
    stated = next((a for a in node.attribute if a.name == name), None)
    formal = schema.attributes[name]
    source = stated or formal.default_value
    old = helper.get_attribute_value(source) if source.type else None
    if stated:
        node.attribute.remove(stated)
        if rng.random() < 0.1:
            return f"{name}: {old} removed"
    if formal.type.value == AttributeProto.STRING:
        is_equation = name == "equation" and old
        new: Any = bytes(_swapped(list(old), rng)) if is_equation else rng.choice(_WORDS)
    elif formal.type.value == AttributeProto.INT:
        new = _other_number(old or 0, rng)
    else:
        new = _other_list(old or [1, 1], rng)
    node.attribute.append(helper.make_attribute(name, new))
    return f"{name}: {old} to {new}"


def _other_constant(old: np.ndarray, schema: Any, rng: random.Random) -> tuple[str, Any]:
    """Another type that the schema names anywhere, other numbers, or one row fewer."""
    if old.dtype.kind == "i" and old.size <= 8 and rng.random() < 0.8:
        return "constant", np.array(_other_list(old.ravel().tolist(), rng), old.dtype).reshape(
            old.shape
        )
    if old.dtype.kind == "f" and old.ndim and max(old.shape) > 2 and rng.random() < 0.3:
        axis = rng.choice([axis for axis, size in enumerate(old.shape) if size > 2])
        return "weights", np.delete(old, -1, axis)
    named = str([rule.allowed_type_strs for rule in schema.type_constraints])
    others = [dtype for name, dtype in _TYPES.items() if f"({name})" in named] or [np.float64]
    with np.errstate(all="ignore"):  # only a change that loses no number can be taken back
        exact = [t for t in (*others, np.float64) if np.array_equal(old.astype(t), old)]
        return "type", old.astype(rng.choice(exact or others))


def _other_number(old: int, rng: random.Random) -> int:
    near = {old + 1, old - 1, old * 2, old // 2, 0, 1}
    return rng.choice(sorted(n for n in near - {old} if abs(n) < 2**31))


def _other_list(old: list[int], rng: random.Random) -> list[int]:
    at, way = rng.randrange(len(old)), rng.random()
    if way < 0.25 and len(set(old)) > 1:
        return _swapped(old, rng)
    new = _other_number(old[at], rng)
    every = way < 0.5 and len(set(old)) == 1
    return [new if every or index == at else number for index, number in enumerate(old)]


def _swapped(items: list[int], rng: random.Random) -> list[int]:
    a, b = rng.sample(range(len(items)), 2)
    return [items[{a: b, b: a}.get(index, index)] for index in range(len(items))]


def _shown(array: np.ndarray) -> str:
    is_list = array.size <= 8 and array.dtype.kind == "i"
    return f"{array.dtype} {array.tolist() if is_list else array.shape}"
