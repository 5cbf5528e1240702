"""Visiting a model, subgraphs and functions included. A field reads twice as fast with `[:]`."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

Dims = tuple[int | str | None, ...]
T = TypeVar("T")
_LITERALS = {"value_int": "i8", "value_ints": "i8", "value_float": "f4", "value_floats": "f4"}


def reachable(starts: Iterable[T], onward: Callable[[T], Iterable[T]]) -> dict[T, T | None]:
    """All that `onward` leads to, nearest first, each with the one that it was reached from."""
    found: dict[T, T | None] = dict.fromkeys(starts)
    pending = deque(found)
    while pending:
        here = pending.popleft()
        for there in onward(here):
            if there not in found:
                found[there] = here
                pending.append(there)
    return found


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [held.g for held in node.attribute[:] if held.type == AttributeProto.GRAPH]


def graphs_in(graph: Any) -> Iterator[Any]:
    """A graph or function, and every graph nested in it."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node) if node.attribute else ():
            yield from graphs_in(inner)


def all_graphs(model: ModelProto) -> Iterator[Any]:
    for root in (model.graph, *model.functions):
        yield from graphs_in(root)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    return (node for graph in all_graphs(model) for node in graph.node)


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    for graph in all_graphs(model):
        yield from getattr(graph, "initializer", ())
        for sparse in getattr(graph, "sparse_initializer", ()):
            yield from (sparse.values, sparse.indices)
        for node in graph.node:
            for attribute in node.attribute[:]:
                yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def constant_of(node: NodeProto) -> TensorProto | None:
    """What the node gives, if it is a Constant of numbers."""
    for held in node.attribute if node.op_type == "Constant" and node.output else ():
        if held.name == "value":
            return held.t
        if held.name in _LITERALS and held.name[6:].upper() == held.AttributeType.Name(held.type):
            numbers = np.array(onnx.helper.get_attribute_value(held), _LITERALS[held.name])
            return onnx.numpy_helper.from_array(numbers)
    return None


def stored_tensors(graph: Any) -> dict[str, TensorProto]:
    """The weights and the Constants of one graph, by name."""
    weights = {tensor.name: tensor for tensor in getattr(graph, "initializer", ())}
    return weights | {n.output[0]: tensor for n in graph.node if (tensor := constant_of(n))}


def names_of(values: Iterable[Any]) -> list[str]:
    """A function lists its inputs and outputs as plain names."""
    return [getattr(value, "name", value) for value in values]


def weight_names(graph: Any) -> set[str]:
    sparse = (tensor.values for tensor in getattr(graph, "sparse_initializer", ()))
    return {tensor.name for tensor in (*getattr(graph, "initializer", ()), *sparse)}


def reads(node: NodeProto) -> list[str]:
    """The values that a node uses, with those that its subgraphs take from outside."""
    names = [*filter(None, node.input[:])]
    for graph in subgraphs(node) if node.attribute else ():
        made = (name for inner in graph.node for name in inner.output)
        own = {*made, *names_of(graph.input), *weight_names(graph)}
        used = [name for inner in graph.node for name in reads(inner)]
        names += [name for name in (*used, *(v.name for v in graph.output)) if name not in own]
    return names


def fed_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """The inputs that a caller must supply. Old files list their weights as inputs too."""
    weights = weight_names(graph)
    return [value for value in graph.input if value.name not in weights]


def depending_on_data(graph: GraphProto, *, cancelling: bool = False) -> set[str]:
    """The values that the inputs' numbers can reach. Their shapes alone don't count."""
    reached = {value.name for value in fed_inputs(graph)}
    for node in graph.node:
        if cancelling and node.op_type == "Sub" and len(set(node.input)) == 1:
            continue
        if node.op_type not in ("Shape", "Size") and not reached.isdisjoint(reads(node)):
            reached.update(node.output[:])
    return reached


def dims_of(value: ValueInfoProto) -> Dims | None:
    """A declared shape: numbers, names, and None where it says nothing (or says -1)."""
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )


def declare(value: ValueInfoProto, dtype: int, dims: Dims | None) -> None:
    value.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, dims))


@cache
def dtype_name(dtype: int) -> str:
    if dtype == TensorProto.STRING:
        return "string"
    known = dtype in onnx.helper.get_all_tensor_dtypes()
    return onnx.helper.tensor_dtype_to_np_dtype(dtype).name if known else "?"


@cache
def schema_of(op: str, opset: int, domain: str = "") -> Any:
    """onnx's definition of the operator in this opset, or None."""
    return onnx.defs.get_schema(op, opset, domain) if onnx.defs.has(op, opset, domain) else None


def opsets_of(model: ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {  # onnx takes a version for a 32-bit number
        "" if opset.domain == "ai.onnx" else opset.domain: min(max(opset.version, -1), 2**31 - 1)
        for opset in model.opset_import
    }


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute if a.type}


def unused_name(wanted: str, taken: set[str], number: int = 1) -> str:
    """`wanted`, or the nearest name that is free. The name is added to `taken`."""
    name = wanted
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    taken.add(name)
    return name


def name_nodes(model: ModelProto) -> None:
    """Give every node a name of its own, so that findings and the viewer can point at it.

    An unnamed node takes the name of its first output, which is what other tools show.
    """
    taken, seen = {node.name for node in all_nodes(model)}, {""}
    repeats: Counter[str] = Counter()  # so that a thousand namesakes don't each count from 2
    for node in all_nodes(model):
        if node.name in seen:
            wanted = node.name or next(filter(None, node.output), node.op_type)
            repeats[wanted] += 1
            node.name = unused_name(wanted, taken, repeats[wanted])
        seen.add(node.name)
