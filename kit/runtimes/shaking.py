"""A copy of a graph that rounds differently, and breaks its ties differently, in every run."""

import zlib
from collections.abc import Mapping

import numpy as np
from onnx import NodeProto, TensorProto, helper

from kit.graph.onnx_file import OnnxFile
from kit.graph.shapes.facts import Fact
from kit.graph.walk import depending_on_data
from kit.runtimes.runner import SHAKE

_SUMS = {"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "AveragePool", "GlobalAveragePool"}
_SUMS |= {"ReduceSum", "ReduceMean", "ReduceL2", "CumSum", "LSTM", "GRU", "Resize", "GridSample"}
_ROUNDS = _SUMS | {"Softmax", "LogSoftmax", "Exp", "Pow", "Sqrt", "Div", "Attention", "DFT", "STFT"}
# Runtimes compute these to a rounding error of 1, however small the result.
_ABOUT_ONE = {"Sigmoid", "Tanh", "Erf", "Gelu", "Softplus", "Mish", "Sin", "Cos", "Log"}
_RANKS = {"TopK": 0, "ArgMax": 0, "ArgMin": 0, "NonMaxSuppression": 1}  # the input with the scores
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


def shaken_copy(file: OnnxFile, facts: Mapping[str, Fact]) -> OnnxFile:
    file = file.copy()
    graph, nodes = file.model.graph, []
    live = depending_on_data(graph)

    def ulp(name: str) -> float:
        if name not in live or name not in facts or facts[name].dtype not in _FLOATS:
            return 0
        return float(np.finfo(helper.tensor_dtype_to_np_dtype(facts[name].dtype)).eps)

    for index, node in enumerate(list(graph.node)):
        op, exact = node.op_type, f"kit shaken {index}"
        if op in _RANKS and (step := ulp(scores := node.input[_RANKS[op]])):
            nodes += _noise(scores, exact, step, 1e-30)
            node.input[_RANKS[op]] = exact
        nodes.append(node)
        rounds = op in _ROUNDS or op in _ABOUT_ONE or op.endswith("Normalization")
        if rounds and (step := SHAKE * ulp(node.output[0])):
            nodes += _noise(exact, node.output[0], step, step * (op in _ABOUT_ONE))
            node.output[0] = exact
    graph.ClearField("node")
    graph.node.extend(nodes)
    return file


def _noise(given: str, made: str, relative: float, absolute: float) -> list[NodeProto]:
    factor, scaled, offset = (f"{given} {made} {part}" for part in range(3))
    seed = zlib.crc32(factor.encode()) % 2**20  # so that a verdict can be repeated

    def draw(name: str, mean: float, scale: float) -> NodeProto:
        return helper.make_node(
            "RandomNormalLike", [given], [name], mean=mean, scale=scale, seed=seed + mean
        )

    nodes = [draw(factor, 1.0, relative), helper.make_node("Mul", [given, factor], [scaled])]
    if not absolute:
        return [*nodes, helper.make_node("Identity", [scaled], [made])]
    return [*nodes, draw(offset, 0.0, absolute), helper.make_node("Add", [scaled, offset], [made])]
