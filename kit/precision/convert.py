"""ONNX Runtime's converters, and the few edits that make a kept layer wholly fp32."""

import shutil
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from kit.core.errors import failing_as
from kit.core.process.quiet import captured
from kit.graph.editor import remove
from kit.graph.walk import all_nodes, fed_inputs, opsets_of, unused_name
from kit.parity.by_sample import STAMP
from kit.runtimes.runner import Arrays

DYNAMIC, STATIC, FOR_TENSORRT = "dynamic int8", "static int8", "static int8 for TensorRT"
CONVOLUTIONS = ("Conv", "ConvTranspose")
_FOLDED = ("Relu", "MaxPool")
_TOP = 64  # weights of 7 bits can't saturate the 16-bit sums of processors without VNNI


def int8_nodes(model: ModelProto, kept: Collection[str], is_static: bool) -> list[NodeProto]:
    """The nodes with weights that the quantiser takes."""
    weights = {t.name for t in model.graph.initializer if t.data_type == TensorProto.FLOAT}
    nodes = [node for node in model.graph.node if node.name not in kept]
    kinds = ("MatMul", "Gemm", *(CONVOLUTIONS if is_static else ("LSTM",)))
    found = [node for node in nodes if node.op_type in kinds and weights & set(node.input[1:2])]
    # A table that another node reads too would be stored twice.
    tables = weights - {name for n in all_nodes(model) if n.op_type != "Gather" for name in n.input}
    lookups = [node for node in nodes if node.op_type == "Gather" and node.input[0] in tables]
    return found if is_static else found + lookups


def lowered(
    model: ModelProto, method: str, kept: Collection[str], calibration: Sequence[Arrays], path: Path
) -> None:
    marks = {entry.key: entry.value for entry in model.metadata_props}
    helper.set_model_props(model, marks | {STAMP: "fp16" if method == "fp16" else "int8"})
    _give_own_weights(model, kept)
    # The converters retype and transpose weights, and would leave a second record of one stale.
    graph = model.graph
    declared = {value.name for value in (*graph.initializer, *graph.input, *graph.output)}
    remove(graph.value_info, lambda value: value.name in declared)
    # The quantiser takes only UTF-8 paths, which the user's folder may not be.
    with captured(), tempfile.TemporaryDirectory() as folder:
        made = Path(folder, "lowered.onnx")
        with failing_as(f"ONNX Runtime can't make {method}"):
            if method == "fp16":
                _to_fp16(model, kept, made)
            else:
                _to_int8(model, method, kept, calibration, made)
        shutil.move(made, path)


def _to_fp16(model: ModelProto, kept: Collection[str], path: Path) -> None:
    """Inputs and outputs stay fp32, so that the file can replace the original."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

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


def _to_int8(
    model: ModelProto, method: str, kept: Collection[str], calibration: Sequence[Arrays], path: Path
) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static

    nodes = int8_nodes(model, kept, method != DYNAMIC)
    names, kinds = [node.name for node in nodes], sorted({node.op_type for node in nodes})
    exact = exact_nodes(model, kept)
    reads = {node.name: list(node.input) for node in model.graph.node if node.name in exact}
    kernels = {node.input[1] for node in nodes if node.op_type == "Conv"}
    for tensor in (t for t in model.graph.initializer if t.name in kernels and per_channel(model)):
        rounded = on_grid(numpy_helper.to_array(tensor), 0)
        tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))
    onnx.save(model, path)
    options = {"reduce_range": True, "per_channel": per_channel(model)}
    if method == DYNAMIC:
        names += [f"{name}_MatMul" for name in names]
        quantize_dynamic(path, path, [*kinds, "MatMul"], nodes_to_quantize=names, **options)
        return
    inputs = [value.name for value in fed_inputs(model.graph)]
    feeds = (dict(zip(inputs, arrays, strict=True)) for arrays in calibration)
    # These fold into the convolutions around them, which can then stay in integers.
    between = [n for n in model.graph.node if n.op_type in _FOLDED and n.name not in exact]
    extra: dict = {"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm", "ConvTranspose"]}
    if method == FOR_TENSORRT:  # it takes no zero point, and rounds only a layer's inputs
        extra["OpTypesToExcludeOutputQuantization"] += ["Conv"]
        extra |= {"ActivationSymmetric": True, "QuantizeBias": False}
    quantize_static(
        path,
        path,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        op_types_to_quantize=[*kinds, *_FOLDED],
        nodes_to_quantize=names + [node.name for node in between],
        activation_type=QuantType.QInt8 if method == FOR_TENSORRT else QuantType.QUInt8,
        extra_options=extra,
        **options,
    )
    model = onnx.load(path)
    _undo_rounding(model, reads)
    _save_tidy(onnx.shape_inference.infer_shapes(model), path)


def on_grid(weight: np.ndarray, axis: int | None) -> np.ndarray:
    """Rounded to the values that int8 will hold, with a scale for each channel along `axis`.

    Neighbouring pixels are alike, so a kernel's errors would add up. The fewest weights of each
    kernel are rounded the other way, until its errors cancel.
    """
    others = tuple(a for a in range(weight.ndim) if axis is None or a != axis % weight.ndim)
    step = np.abs(weight).max(others, keepdims=True) / _TOP
    exact = weight / np.where(step, step, 1)
    whole = np.round(exact)
    if weight.ndim > 2:
        size = weight[0, 0].size if weight[0, 0].size > 1 else weight[0].size
        errors = (exact - whole).reshape(-1, size)
        owed = np.round(errors.sum(1, keepdims=True))
        ranks = np.argsort(np.argsort(-errors * np.sign(owed)))
        whole += (np.sign(owed) * (ranks < abs(owed))).reshape(weight.shape)
    return (whole.clip(-_TOP, _TOP) * step).astype(np.float32)


def exact_nodes(model: ModelProto, kept: Collection[str]) -> set[str]:
    """The kept nodes, and all that lies between the last int8 layers and them or an output."""
    lowered = {node.name for node in int8_nodes(model, kept, True)}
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


def _save_tidy(model: ModelProto, path: Path) -> None:
    import onnx_ir as ir  # with sympy it takes half a second, and the viewer imports this module
    from onnx_ir.passes.common import RemoveUnusedNodesPass

    (tidy := ir.from_proto(model)).graph.sort()
    RemoveUnusedNodesPass()(tidy)
    ir.save(tidy, path)
