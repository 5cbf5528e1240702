"""The changes that onnxscript makes: another opset, and a simpler graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import onnx
import onnx_ir as ir
from onnx import ModelProto, helper
from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from kit.core.errors import KitError, first_line
from kit.core.process.quiet import captured
from kit.graph.onnx_file import SINGLE_FILE_LIMIT, OnnxFile
from kit.graph.storing.stored_shapes import store_shapes
from kit.graph.walk import all_nodes, opsets_of, schema_of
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
    convert = partial(version_converter.convert_version, target_version=opset, fallback=True)
    converted = _passed_to(convert, file, refusal)
    # The converter may only log a failure, or relabel nodes that the other opset doesn't have.
    stayed = opsets_of(converted).get("") != opset
    if (obstacle := _obstacle(file.model if stayed else converted, opset)) or stayed:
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
    simpler = _passed_to(optimizer.optimize, file, f"onnxscript can't simplify {file.path.name}")
    was, now = (sum(1 for _ in all_nodes(proto)) for proto in (file.model, simpler))
    file.model = simpler
    return [f"simplified by onnxscript's optimizer: {count(now, 'node')}, was {was:,}"]


def _passed_to(change: Callable[[ir.Model], object], file: OnnxFile, refusal: str) -> ModelProto:
    model = ir.from_proto(file.with_weights() if file.size < SINGLE_FILE_LIMIT else file.model)
    if model.ir_version < 4:  # its weights are inputs too, which the libraries then won't touch
        RemoveInitializersFromInputsPass()(model)
        model.ir_version = 4
    try:
        with captured():
            change(model)
        return ir.to_proto(model)
    except Exception as error:  # its errors share no narrower base
        raise KitError(f"{refusal}: {first_line(error.__cause__ or error)}") from error


def _obstacle(model: ModelProto, opset: int) -> str:
    """The first node that this opset can't express as it stands."""
    for node in all_nodes(model):
        if node.domain not in ("", "ai.onnx") or not onnx.defs.has(node.op_type):
            continue
        if not (schema := schema_of(node.op_type, opset)):
            return f", which has no {node.op_type}"
        for name in (a.name for a in node.attribute if a.name not in schema.attributes):
            return f", whose {node.op_type} has no attribute {name}"
    return ""
