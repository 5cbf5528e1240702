"""The changes that a repair is made of: each as plain data, and how it is applied.

Nodes are found by the names that `name_nodes` gives them, in any subgraph or function.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import FunctionProto, NodeProto, TensorProto, helper, numpy_helper

from kit.core.errors import KitError
from kit.core.findings import Edit, Repair
from kit.graph import walk
from kit.graph.onnx_file import OnnxFile
from kit.graph.program import Step, in_running_order
from kit.graph.stored_shapes import store_shapes
from kit.graph.walk import all_graphs, all_nodes, name_nodes, reads, subgraphs, unused_name


def set_attribute(node: str, name: str, value: Any) -> Edit:
    """A value of None removes the attribute."""
    return {"kind": "set_attribute", "node": node, "name": name, "value": value}


def set_constant(node: str, index: int, array: np.ndarray) -> Edit:
    """Replace one input of one node. Other nodes that share the constant keep it."""
    numbers = {"dtype": array.dtype.name, "values": array.tolist()}
    return {"kind": "set_constant", "node": node, "index": index} | numbers


def set_input(node: str, index: int, name: str) -> Edit:
    """Make a node read another value. An empty name leaves an optional input out."""
    return {"kind": "set_input", "node": node, "index": index, "name": name}


def transpose_input(node: str, index: int, perm: Sequence[int]) -> Edit:
    return {"kind": "transpose_input", "node": node, "index": index, "perm": list(perm)}


def flatten_input(node: str, index: int) -> Edit:
    return {"kind": "flatten_input", "node": node, "index": index}


def cast_input(node: str, index: int, dtype: int) -> Edit:
    return {"kind": "cast_input", "node": node, "index": index, "dtype": dtype}


def cast_output(node: str, index: int, dtype: int) -> Edit:
    return {"kind": "cast_output", "node": node, "index": index, "dtype": dtype}


def declare(name: str, dtype: int, dims: Sequence[int | str | None] | None) -> Edit:
    """State the type and shape of an input or output of the main graph."""
    shape = None if dims is None else list(dims)
    return {"kind": "declare", "name": name, "dtype": dtype, "dims": shape}


def clear_training_mode(node: str) -> Edit:
    return {"kind": "clear_training_mode", "node": node}


def remove_nodes(nodes: Sequence[str]) -> Edit:
    return {"kind": "remove_nodes", "nodes": list(nodes)}


def set_ir_version(version: int) -> Edit:
    return {"kind": "set_ir_version", "version": version}


def set_opset(domain: str, version: int) -> Edit:
    """Change the stated version alone, or add it. No node is converted."""
    return {"kind": "set_opset", "domain": domain, "version": version}


def sort_nodes() -> Edit:
    return {"kind": "sort_nodes"}


def rename_duplicates() -> Edit:
    return {"kind": "rename_duplicates"}


def refresh_shapes() -> Edit:
    """Drop the stored shapes, and store those that the graph gives."""
    return {"kind": "refresh_shapes"}


def store_missing_shapes() -> Edit:
    return {"kind": "store_missing_shapes"}


def apply(file: OnnxFile, repair: Repair) -> None:
    """Change `file.model`. Every node gets a name of its own on the way."""
    name_nodes(file.model)
    for edit in repair.edits:
        arguments = dict(edit)
        _APPLY[arguments.pop("kind")](file, **arguments)


def _find(file: OnnxFile, name: str) -> tuple[Any, int, NodeProto]:
    for graph in all_graphs(file.model):
        for position, node in enumerate(graph.node):
            if node.name == name:
                return graph, position, node
    raise KitError(f"{file.path.name} has no node {name!r}. Was the repair made for another file?")


def _names_taken(file: OnnxFile) -> set[str]:
    taken = {n for node in all_nodes(file.model) for n in (node.name, *node.input, *node.output)}
    for graph in all_graphs(file.model):
        taken.update(getattr(value, "name", value) for value in graph.input)
        taken.update(tensor.name for tensor in getattr(graph, "initializer", ()))
    return taken


def _remove(items: Any, unwanted: Callable[[Any], bool]) -> None:
    for index in reversed(range(len(items))):
        if unwanted(items[index]):
            del items[index]


def _drop_if_unused(file: OnnxFile, name: str) -> None:
    for graph in all_graphs(file.model):
        outputs = [getattr(value, "name", value) for value in graph.output]
        if name in outputs or any(name in reads(node) for node in graph.node):
            continue
        _remove(graph.node, lambda node: node.op_type == "Constant" and name in node.output)
        if any(tensor.name == name for tensor in getattr(graph, "initializer", ())):
            for values in (graph.initializer, graph.input):
                _remove(values, lambda value: value.name == name)
        if not any(name in node.output for node in graph.node):
            _remove(graph.value_info, lambda value: value.name == name)


def _set_attribute(file: OnnxFile, node: str, name: str, value: Any) -> None:
    attributes = _find(file, node)[2].attribute
    _remove(attributes, lambda attribute: attribute.name == name)
    if value is not None:
        attributes.append(helper.make_attribute(name, value))


def _set_constant(file: OnnxFile, node: str, index: int, dtype: str, values: Any) -> None:
    _feed(file, node, index, np.array(values, dtype))


def _feed(file: OnnxFile, name: str, index: int, array: np.ndarray) -> None:
    graph, position, node = _find(file, name)
    node.input.extend([""] * (index + 1 - len(node.input)))
    old, new = node.input[index], unused_name(f"{name}_input{index}", _names_taken(file))
    node.input[index] = new
    tensor = numpy_helper.from_array(array, new)
    # Functions have no initializers, and in IR 3 each would have to be an input as well.
    if isinstance(graph, FunctionProto) or file.model.ir_version < 4:
        graph.node.insert(position, helper.make_node("Constant", [], [new], new, value=tensor))
    else:
        graph.initializer.append(tensor)
    if old:
        _drop_if_unused(file, old)


def _cast_input(file: OnnxFile, node: str, index: int, dtype: int) -> None:
    graph, _, found = _find(file, node)
    old = found.input[index]
    tensors = [tensor for tensor in getattr(graph, "initializer", ()) if tensor.name == old]
    makers = [other for other in graph.node if other.op_type == "Constant" and old in other.output]
    tensors += [a.t for maker in makers for a in maker.attribute if a.HasField("t")]
    if tensors:
        converted = file.array(tensors[0]).astype(helper.tensor_dtype_to_np_dtype(dtype))
        _feed(file, node, index, converted)
    else:
        _insert_before(file, node, index, "Cast", to=dtype)


def _transpose_input(file: OnnxFile, node: str, index: int, perm: list[int]) -> None:
    _insert_before(file, node, index, "Transpose", perm=perm)


def _flatten_input(file: OnnxFile, node: str, index: int) -> None:
    _insert_before(file, node, index, "Flatten")


def _insert_before(file: OnnxFile, node: str, index: int, op: str, **attributes: Any) -> None:
    graph, position, found = _find(file, node)
    old = found.input[index]
    found.input[index] = new = unused_name(f"{old}_{op.lower()}", _names_taken(file))
    graph.node.insert(position, helper.make_node(op, [old], [new], new, **attributes))


def _set_input(file: OnnxFile, node: str, index: int, name: str) -> None:
    inputs = _find(file, node)[2].input
    old, inputs[index] = inputs[index], name
    while inputs and not inputs[-1]:
        del inputs[-1]
    _drop_if_unused(file, old)


def _cast_output(file: OnnxFile, node: str, index: int, dtype: int) -> None:
    graph, position, found = _find(file, node)
    old, taken = found.output[index], _names_taken(file)
    found.output[index] = new = unused_name(f"{old}_uncast", taken)
    name = unused_name(f"{old}_cast", taken)
    graph.node.insert(position + 1, helper.make_node("Cast", [new], [old], name, to=dtype))


def _declare(file: OnnxFile, name: str, dtype: int, dims: list[Any] | None) -> None:
    graph = file.model.graph
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.name == name:
            walk.declare(value, dtype, None if dims is None else tuple(dims))


def _clear_training_mode(file: OnnxFile, node: str) -> None:
    found = _find(file, node)[2]
    if found.op_type == "Dropout":
        _feed(file, node, 2, np.array(False))
        return
    _set_attribute(file, node, "training_mode", None)
    statistics = set(found.output[1:])
    del found.output[1:]
    graph = _find(file, node)[0]
    _remove(graph.value_info, lambda value: value.name in statistics)


def _remove_nodes(file: OnnxFile, nodes: list[str]) -> None:
    names = set(nodes)
    for graph in list(all_graphs(file.model)):
        gone = {name for node in graph.node if node.name in names for name in node.output}
        _remove(graph.node, lambda node: node.name in names)
        _remove(graph.value_info, lambda value: value.name in gone)  # noqa: B023 (used at once)


def _set_ir_version(file: OnnxFile, version: int) -> None:
    file.model.ir_version = version


def _set_opset(file: OnnxFile, domain: str, version: int) -> None:
    same = ("", "ai.onnx") if not domain else (domain,)
    for owner in (file.model, *file.model.functions):
        stated = [opset for opset in owner.opset_import if opset.domain in same]
        for opset in stated:
            opset.version = version
        if owner is file.model and not stated:
            owner.opset_import.add(domain=domain, version=version)


def _sort_nodes(file: OnnxFile) -> None:
    for graph in reversed(list(all_graphs(file.model))):  # inner first: sorting copies nodes
        steps = in_running_order([Step(node, {}) for node in graph.node])
        ordered = [NodeProto.FromString(step.node.SerializeToString()) for step in steps]
        del graph.node[:]
        graph.node.extend(ordered)


def _rename_duplicates(file: OnnxFile) -> None:
    taken = _names_taken(file)
    for root in (file.model.graph, *file.model.functions):
        _rename_within(root, {}, taken)


def _rename_within(graph: Any, outer: dict[str, str], taken: set[str]) -> None:
    """A name that is written twice means its latest value, as a variable's does."""
    tensors: Sequence[TensorProto] = getattr(graph, "initializer", [])
    latest = {tensor.name: index for index, tensor in enumerate(tensors)}
    for index in reversed(range(len(tensors))):
        if latest[tensors[index].name] != index:
            del graph.initializer[index]
    own = [*latest, *(getattr(value, "name", value) for value in graph.input)]
    current = outer | {name: name for name in own}
    outputs = {getattr(value, "name", value) for value in graph.output}
    last_writer = {name: node.name for node in graph.node for name in node.output}
    for node in graph.node:
        node.input[:] = [current.get(name, name) for name in node.input]
        for body in subgraphs(node):
            _rename_within(body, current, taken)
        for index, name in enumerate(node.output):
            if name:
                # An output keeps its name, so there the earlier writers give way.
                early = name in outputs and last_writer[name] != node.name
                clashes = early or current.get(name) == name or name in own
                node.output[index] = current[name] = unused_name(name, taken) if clashes else name
                own += [name] if clashes and not early else []
    if not isinstance(graph, FunctionProto):
        for value in graph.output:
            value.name = current.get(value.name, value.name)


def _refresh_shapes(file: OnnxFile) -> None:
    store_shapes(file, refresh=True)


_APPLY: dict[str, Callable[..., object]] = {
    "set_attribute": _set_attribute,
    "set_constant": _set_constant,
    "set_input": _set_input,
    "transpose_input": _transpose_input,
    "flatten_input": _flatten_input,
    "cast_input": _cast_input,
    "cast_output": _cast_output,
    "declare": _declare,
    "clear_training_mode": _clear_training_mode,
    "remove_nodes": _remove_nodes,
    "set_ir_version": _set_ir_version,
    "set_opset": _set_opset,
    "sort_nodes": _sort_nodes,
    "rename_duplicates": _rename_duplicates,
    "refresh_shapes": _refresh_shapes,
    "store_missing_shapes": store_shapes,
}
