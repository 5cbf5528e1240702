"""ONNX Runtime's converters, and the few edits that make a kept layer wholly fp32."""

from collections.abc import Collection, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
from onnx import ModelProto, NodeProto, TensorProto
from onnx_ir.passes.common import RemoveUnusedNodesPass

from kit.graph.editing.editor import remove
from kit.graph.walk import all_nodes, fed_inputs, opsets_of, unused_name

CONVOLUTIONS = ("Conv", "ConvTranspose")
_FOLDED = ("Relu", "MaxPool")


def int8_nodes(model: ModelProto, kept: Collection[str]) -> list[NodeProto]:
    """The nodes with weights that the quantiser takes. With a convolution, it works statically."""
    weights = {t.name for t in model.graph.initializer if t.data_type == TensorProto.FLOAT}
    nodes = [n for n in model.graph.node if n.name not in kept and weights & set(n.input[1:2])]
    kinds = ("MatMul", "Gemm", *(CONVOLUTIONS if has_convolution(nodes) else ("LSTM",)))
    return [node for node in nodes if node.op_type in kinds]


def has_convolution(nodes: Sequence[NodeProto]) -> bool:
    return any(node.op_type in CONVOLUTIONS for node in nodes)


def to_fp16(model: ModelProto, kept: Collection[str], path: Path) -> None:
    """Inputs and outputs stay fp32, so that the file can replace the original."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    _give_own_weights(model, kept)
    _drop_repeated_types(model)
    original = {node.name for node in all_nodes(model)}
    read = {name for node in all_nodes(model) if node.name in kept for name in node.input}
    held = (node for node in all_nodes(model) if node.op_type == "Constant")
    constants = [node.name for node in held if node.output[0] in read]
    blocked = [*kept, *constants]
    model = convert_float_to_float16(model, keep_io_types=True, node_block_list=blocked)
    # Between two fp32 nodes the converter casts down and up again, which would still overflow.
    casts = [node for node in all_nodes(model) if node.name not in original]
    down = {n.output[0]: n.input[0] for n in casts if n.attribute[0].i == TensorProto.FLOAT16}
    for node in casts:
        if node.attribute[0].i == TensorProto.FLOAT and node.input[0] in down:
            node.op_type, node.input[0] = "Identity", down[node.input[0]]
            del node.attribute[:]
    _save_tidy(model, path)


def to_int8(
    model: ModelProto,
    kept: Collection[str],
    calibration: Sequence[Sequence[np.ndarray]],
    path: Path,
) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static

    _give_own_weights(model, kept)
    nodes = int8_nodes(model, kept)
    names, kinds = [node.name for node in nodes], sorted({node.op_type for node in nodes})
    exact = exact_nodes(model, kept)
    reads = {node.name: list(node.input) for node in model.graph.node if node.name in exact}
    _drop_repeated_types(model)
    onnx.save(model, path)
    # Weights of 7 bits can't saturate the 16-bit sums of processors without VNNI.
    options = {"reduce_range": True, "per_channel": per_channel(model)}
    if not has_convolution(nodes):
        names += [f"{name}_MatMul" for name in names]
        quantize_dynamic(path, path, ["MatMul", "LSTM"], nodes_to_quantize=names, **options)
        return
    inputs = [value.name for value in fed_inputs(model.graph)]
    feeds = (dict(zip(inputs, arrays, strict=True)) for arrays in calibration)
    # These fold into the convolutions around them, which can then stay in integers.
    between = [n for n in model.graph.node if n.op_type in _FOLDED and n.name not in exact]
    quantize_static(
        path,
        path,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        op_types_to_quantize=[*kinds, *_FOLDED],
        nodes_to_quantize=names + [node.name for node in between],
        activation_type=QuantType.QUInt8,
        extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm", "ConvTranspose"]},
        **options,
    )
    model = onnx.load(path)
    _undo_rounding(model, reads)
    _save_tidy(onnx.shape_inference.infer_shapes(model), path)


def exact_nodes(model: ModelProto, kept: Collection[str]) -> set[str]:
    """The kept nodes, and all that lies between the last int8 layers and them or an output."""
    lowered = {node.name for node in int8_nodes(model, kept)}
    wanted, exact = {value.name for value in model.graph.output}, set()
    for node in reversed(model.graph.node):
        if node.name in kept or (node.name not in lowered and wanted & set(node.output)):
            exact.add(node.name)
            wanted.update(node.input)
    return exact


def _undo_rounding(model: ModelProto, reads: dict[str, list[str]]) -> None:
    """Give these nodes the inputs that they had, and the graph its outputs, unrounded."""
    outputs = {value.name for value in model.graph.output}
    rounding = (node for node in model.graph.node if node.op_type == "QuantizeLinear")
    added = {node.output[0]: node.input[0] for node in rounding if node.name not in reads}
    for node in model.graph.node:
        if node.name in reads:
            node.input[:] = reads[node.name]
        elif node.op_type == "DequantizeLinear" and node.output[0] in outputs:
            node.op_type, node.input[:] = "Identity", [added[node.input[0]]]
            del node.attribute[:]


def per_channel(model: ModelProto) -> bool:
    return opsets_of(model).get("", 0) >= 13


def _give_own_weights(model: ModelProto, kept: Collection[str]) -> None:
    """Copy each weight that a kept node shares with one that will be converted."""
    graph = model.graph
    shared = {name for node in all_nodes(model) if node.name not in kept for name in node.input}
    stored = {t.name: t for t in graph.initializer if t.data_type == TensorProto.FLOAT}
    taken = shared | set(stored)
    for node in graph.node:
        for index, name in enumerate(node.input):
            if node.name in kept and name in shared and name in stored:
                own = graph.initializer.add()
                own.CopyFrom(stored[name])
                own.name = node.input[index] = unused_name(f"{name}_fp32", taken)


def _drop_repeated_types(model: ModelProto) -> None:
    """The converters retype and transpose weights, and would leave a second record of one stale."""
    graph = model.graph
    declared = {value.name for value in (*graph.initializer, *graph.input, *graph.output)}
    remove(graph.value_info, lambda value: value.name in declared)


def _save_tidy(model: ModelProto, path: Path) -> None:
    tidy = ir.from_proto(model)
    tidy.graph.sort()
    RemoveUnusedNodesPass()(tidy)
    ir.save(tidy, path)
