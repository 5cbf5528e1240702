"""The changes that a repair is made of: each as plain data, and how it is applied.

Nodes are found by the names that `name_nodes` gives them, in any subgraph or function.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import FunctionProto, NodeProto, TensorProto, helper, numpy_helper

from kit.core.errors import KitError
from kit.core.findings import Edit, Repair
from kit.graph import walk
from kit.graph.editing.editor import Editor, remove
from kit.graph.onnx_file import OnnxFile
from kit.graph.shapes.program import Step, in_running_order
from kit.graph.shapes.stored_shapes import store_shapes
from kit.graph.walk import all_graphs, name_nodes, subgraphs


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
    editor = Editor(file)
    for edit in repair.edits:
        arguments = dict(edit)
        if (kind := arguments.pop("kind")) in _ON_A_NODE:
            _ON_A_NODE[kind](editor, **arguments)
        else:
            editor.settle()
            _ON_THE_FILE[kind](file, **arguments)
    editor.settle()


def _set_attribute(editor: Editor, node: str, name: str, value: Any) -> None:
    attributes = editor.find(node)[1].attribute
    remove(attributes, lambda attribute: attribute.name == name)
    if value is not None:
        attributes.append(helper.make_attribute(name, value))


def _set_constant(editor: Editor, node: str, index: int, dtype: str, values: Any) -> None:
    _feed(editor, node, index, np.array(values, dtype))


def _feed(editor: Editor, name: str, index: int, array: np.ndarray) -> None:
    graph, node = editor.find(name)
    node.input.extend([""] * (index + 1 - len(node.input)))
    editor.released.add(node.input[index])
    node.input[index] = new = editor.new_name(f"{name}_input{index}")
    tensor = numpy_helper.from_array(array, new)
    # Functions have no initializers, and in IR 3 each would have to be an input as well.
    if isinstance(graph, FunctionProto) or editor.file.model.ir_version < 4:
        editor.before[name].append(helper.make_node("Constant", [], [new], new, value=tensor))
    else:
        graph.initializer.append(tensor)


def _cast_input(editor: Editor, node: str, index: int, dtype: int) -> None:
    graph, found = editor.find(node)
    try:
        array = editor.file.array(editor.constant(graph, found.input[index]))
        converted = array.astype(helper.tensor_dtype_to_np_dtype(dtype))
    except (KeyError, KitError, ValueError, TypeError):  # no constant, or none that is readable
        _insert_before(editor, node, index, "Cast", to=dtype)
    else:
        _feed(editor, node, index, converted)


def _insert_before(editor: Editor, node: str, index: int, op: str, **attributes: Any) -> None:
    found = editor.find(node)[1]
    old = found.input[index]
    found.input[index] = new = editor.new_name(f"{old}_{op.lower()}")
    editor.before[node].append(helper.make_node(op, [old], [new], new, **attributes))


def _set_input(editor: Editor, node: str, index: int, name: str) -> None:
    inputs = editor.find(node)[1].input
    editor.released.add(inputs[index])
    inputs[index] = name
    while inputs and not inputs[-1]:
        del inputs[-1]


def _cast_output(editor: Editor, node: str, index: int, dtype: int) -> None:
    found = editor.find(node)[1]
    old = found.output[index]
    found.output[index] = new = editor.new_name(f"{old}_uncast")
    name = editor.new_name(f"{old}_cast")
    editor.after[node].append(helper.make_node("Cast", [new], [old], name, to=dtype))


def _clear_training_mode(editor: Editor, node: str) -> None:
    found = editor.find(node)[1]
    if found.op_type == "Dropout":
        _feed(editor, node, 2, np.array(False))
        return
    _set_attribute(editor, node, "training_mode", None)
    editor.released.update(found.output[1:])
    del found.output[1:]


def _declare(file: OnnxFile, name: str, dtype: int, dims: list[Any] | None) -> None:
    graph = file.model.graph
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.name == name:
            walk.declare(value, dtype, None if dims is None else tuple(dims))


def _remove_nodes(file: OnnxFile, nodes: list[str]) -> None:
    names = set(nodes)
    for graph in list(all_graphs(file.model)):
        gone = {name for node in graph.node if node.name in names for name in node.output}
        remove(graph.node, lambda node: node.name in names)
        remove(graph.value_info, lambda value: value.name in gone)  # noqa: B023 (used at once)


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
    new_name = Editor(file).new_name
    for root in (file.model.graph, *file.model.functions):
        _rename_within(root, {}, new_name)


def _rename_within(graph: Any, outer: dict[str, str], new_name: Callable[[str], str]) -> None:
    """A name that is written twice means its latest value, as a variable's does."""
    tensors: Sequence[TensorProto] = getattr(graph, "initializer", [])
    latest = {tensor.name: index for index, tensor in enumerate(tensors)}
    for index in reversed(range(len(tensors))):
        if latest[tensors[index].name] != index:
            del graph.initializer[index]
    own = {*latest, *(getattr(value, "name", value) for value in graph.input)}
    current = outer | {name: name for name in own}
    outputs = {getattr(value, "name", value) for value in graph.output}
    last_writer = {name: node.name for node in graph.node for name in node.output}
    for node in graph.node:
        node.input[:] = [current.get(name, name) for name in node.input]
        for body in subgraphs(node):
            _rename_within(body, current, new_name)
        for index, name in enumerate(node.output):
            if name:
                # An output keeps its name, so there the earlier writers give way.
                early = name in outputs and last_writer[name] != node.name
                clashes = early or current.get(name) == name or name in own
                node.output[index] = current[name] = new_name(name) if clashes else name
                own.update([name] if clashes and not early else [])
    if not isinstance(graph, FunctionProto):
        for value in graph.output:
            value.name = current.get(value.name, value.name)


_ON_A_NODE: dict[str, Callable[..., None]] = {
    "set_attribute": _set_attribute,
    "set_constant": _set_constant,
    "set_input": _set_input,
    "transpose_input": partial(_insert_before, op="Transpose"),
    "flatten_input": partial(_insert_before, op="Flatten"),
    "cast_input": _cast_input,
    "cast_output": _cast_output,
    "clear_training_mode": _clear_training_mode,
}
_ON_THE_FILE: dict[str, Callable[..., object]] = {
    "declare": _declare,
    "remove_nodes": _remove_nodes,
    "set_ir_version": _set_ir_version,
    "set_opset": _set_opset,
    "sort_nodes": _sort_nodes,
    "rename_duplicates": _rename_duplicates,
    "refresh_shapes": partial(store_shapes, refresh=True),
    "store_missing_shapes": store_shapes,
}
