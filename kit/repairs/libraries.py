"""The changes that onnxscript makes: another opset, and a simpler graph."""

import io
from typing import Any

import onnx
import onnx_ir as ir
from onnx import ModelProto, helper

from kit.core.errors import KitError, first_line
from kit.core.process.quiet import captured
from kit.graph.onnx_file import SINGLE_FILE_LIMIT, OnnxFile
from kit.graph.shapes.stored_shapes import store_shapes
from kit.graph.walk import all_nodes, fed_inputs, opsets_of
from kit.render.blocks import count

_OLDEST_OPSET = 7  # that ONNX Runtime runs


def parse_opset(opset: Any) -> int:
    newest, text = onnx.defs.onnx_opset_version(), str(opset).strip()
    if not text.isdecimal() or not _OLDEST_OPSET <= int(text) <= newest:
        raise KitError(f"The opset is a number from {_OLDEST_OPSET} to {newest}, not {opset!r}.")
    return int(text)


def change_opset(file: OnnxFile, opset: int) -> list[str]:
    from onnxscript import version_converter

    was = opsets_of(file.model).get("")
    if was == opset:
        return []
    refusal = f"{file.path.name} can't be converted from opset {was} to {opset}"
    model = _as_ir(file.with_weights() if file.size < SINGLE_FILE_LIMIT else file.model)
    try:
        with captured(io.StringIO()):
            version_converter.convert_version(model, opset, fallback=True)
        converted = ir.to_proto(model)
    except Exception as error:  # its errors share no narrower base
        raise KitError(f"{refusal}: {first_line(error.__cause__ or error)}") from error
    # The converter may only log a failure, or relabel nodes that the other opset doesn't have.
    if opsets_of(converted).get("") != opset:
        raise KitError(f"{refusal}{_obstacle(file.model, opset)}. Export it again at that opset.")
    if obstacle := _obstacle(converted, opset):
        raise KitError(f"{refusal}{obstacle}. Export it again at that opset.")
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", opset)], ignore_unknown=True)
    converted.ir_version = max(converted.ir_version, needed)
    file.model = converted
    return [f"the opset is now {opset}, was {was}"]


def simplify(file: OnnxFile) -> list[str]:
    from onnxscript import optimizer

    if file.size >= SINGLE_FILE_LIMIT:
        raise KitError(f"{file.path.name} is over 2 GB, too large to simplify. Leave that out.")
    store_shapes(file)  # the optimizer loses them at a computed Pad, and folds nothing after it
    model = _as_ir(file.with_weights())
    try:
        with captured(io.StringIO()):
            optimizer.optimize(model)
        simpler = ir.to_proto(model)
    except Exception as error:
        reason = first_line(error.__cause__ or error)
        raise KitError(f"onnxscript can't simplify {file.path.name}: {reason}") from error
    was, now = (sum(1 for _ in all_nodes(proto)) for proto in (file.model, simpler))
    file.model = simpler
    return [f"simplified by onnxscript's optimizer: {count(now, 'node')}, was {was:,}"]


def _as_ir(proto: ModelProto) -> ir.Model:
    """Old files list their weights as inputs, which the libraries then won't touch."""
    model = ir.from_proto(proto)
    if model.ir_version < 4:
        fed = {value.name for value in fed_inputs(proto.graph)}
        for value in [value for value in model.graph.inputs if value.name not in fed]:
            model.graph.inputs.remove(value)
        model.ir_version = 4
    return model


def _obstacle(model: ModelProto, opset: int) -> str:
    """The first node that this opset can't express as it stands."""
    for node in all_nodes(model):
        if node.domain not in ("", "ai.onnx") or not onnx.defs.has(node.op_type):
            continue
        if not onnx.defs.has(node.op_type, opset):
            return f", which has no {node.op_type}"
        known = onnx.defs.get_schema(node.op_type, opset).attributes
        for attribute in node.attribute:
            if attribute.name not in known:
                return f", whose {node.op_type} has no attribute {attribute.name}"
    return ""
