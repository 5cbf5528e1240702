"""What a graph tells the judge: about its inputs, its outputs, its decisions and its rounding."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from kit.graph import walk
from kit.graph.onnx_file import OnnxFile
from kit.graph.provenance import source_of
from kit.graph.shapes.facts import Fact
from kit.runtimes.runner import SHAKE, Clue, Decision

_REARRANGES = {"Cast", "Reshape", "Identity", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
_REARRANGES |= {"Slice", "Split", "Expand", "Tile", "Gather"}
_SHIFTS = {"Add", "Sub", "Mul", "Div", "Mod", "Clip", "Min", "Max", "Abs", "Neg", "Concat", "Where"}
_DRAWS = ("Random", "Bernoulli", "Multinomial")
_KEY_ATTRIBUTES = ("keys_", "cats_", "nodes_values", "stopwords", "pool_")
_MOST_KEYS = 4096
_COMPARES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["Greater", "Clip", "Max", "Min"], np.greater),
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Equal": np.equal,
}
_TESTS = ("IsNaN", "IsInf")
GUARD = 1e4  # a bound from here on only keeps numbers finite
_SUMS = {"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "AveragePool", "GlobalAveragePool"}
_SUMS |= {"ReduceSum", "ReduceMean", "ReduceL2", "CumSum", "LSTM", "GRU", "Resize", "GridSample"}
_ROUNDS = _SUMS | {"Softmax", "LogSoftmax", "Exp", "Pow", "Sqrt", "Div", "Attention", "DFT", "STFT"}
# Runtimes compute these to a rounding error of 1, however small the result.
_ABOUT_ONE = {"Sigmoid", "Tanh", "Erf", "Gelu", "Softplus", "Mish", "Sin", "Cos", "Log"}
_RANKS = {"TopK": 0, "ArgMax": 0, "ArgMin": 0, "NonMaxSuppression": 1}  # the input with the scores
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


def _inputs_behind(file: OnnxFile) -> dict[str, frozenset[int]]:
    """For each value of the main graph, the inputs whose numbers or shapes reach it."""
    behind = {port.name: frozenset([index]) for index, port in enumerate(file.inputs)}
    for node in file.model.graph.node:
        if found := frozenset[int]().union(*(behind.get(name, ()) for name in walk.reads(node))):
            behind |= dict.fromkeys(node.output, found)
    return behind


def clues_in(file: OnnxFile) -> dict[int, Clue]:
    held = [(node.output[0], key) for node in file.model.graph.node for key in _keys_of(node)]
    ports, behind = file.inputs, _inputs_behind(file) if held else {}
    keys: defaultdict[int, set[Any]] = defaultdict(set)
    for result, key in held:
        for index in behind.get(result, ()):
            if isinstance(key, str) == (ports[index].dtype == "string"):
                keys[index].add(key)
    clues = {i: Clue(keys=tuple(sorted(k)[:: len(k) // _MOST_KEYS + 1])) for i, k in keys.items()}
    for index, rows, direct in sorted(_lookups(file), reverse=True):  # the smallest table last
        known = clues.get(index, Clue())
        clues[index] = Clue(rows, direct and known.direct, known.keys)
    return clues


def _keys_of(node: NodeProto) -> Iterator[Any]:
    """The categories of an encoder, the words of a vectoriser, or a tree's thresholds."""
    for attribute in node.attribute[:]:
        if attribute.name.startswith(_KEY_ATTRIBUTES):
            yield from (text.decode(errors="replace") for text in attribute.strings)
            yield from (*attribute.ints, *attribute.floats)


def _tables(file: OnnxFile) -> dict[str, TensorProto]:
    held = map(walk.stored_tensors, walk.all_graphs(file.model))
    return {name: tensor for tensors in held for name, tensor in tensors.items()}


def _lookups(file: OnnxFile) -> Iterator[tuple[int, int, bool]]:
    """An integer input, the rows of a table that it looks up, and whether it arrives as it is."""
    origin = {port.name: (i, True) for i, port in enumerate(file.inputs) if "int" in port.dtype}
    if not origin:
        return
    tables, live = _tables(file), walk.depending_on_data(file.model.graph)
    for node in walk.all_nodes(file.model):
        first, second = [*node.input, "", ""][:2]
        operands = [name for name in node.input[node.op_type == "Where" :] if name in live]
        if node.op_type == "Gather" and second in origin and first in tables:
            sizes, axis = tables[first].dims or [0], walk.attributes_of(node).get("axis", 0)
            yield origin[second][0], max(sizes[axis % len(sizes)], 0), origin[second][1]
        elif node.op_type in _REARRANGES and first in origin:
            origin |= dict.fromkeys(node.output, origin[first])
        elif node.op_type in _SHIFTS and operands and all(name in origin for name in operands):
            origin |= dict.fromkeys(node.output, (origin[operands[0]][0], False))


def weights_in(file: OnnxFile) -> int:
    computing = (node for node in walk.all_nodes(file.model) if node.op_type != "Gather")
    used = {name for node in computing for name in node.input}
    return sum(math.prod(tensor.dims) for name, tensor in _tables(file).items() if name in used)


def _within(node: NodeProto) -> list[NodeProto]:
    return [node, *(n for body in walk.subgraphs(node) for own in body.node for n in _within(own))]


def random_outputs(file: OnnxFile) -> set[str]:
    def draws(node: NodeProto) -> bool:
        drops = node.op_type == "Dropout" and len(node.input) > 2
        return node.op_type.startswith(_DRAWS) or drops

    functions = {f.name for f in file.model.functions if any(map(draws, f.node))}
    reached: set[str] = set()
    for node in file.model.graph.node:
        own = any(draws(inner) or inner.op_type in functions for inner in _within(node))
        if own or (reached and not reached.isdisjoint(walk.reads(node))):
            reached.update(node.output)
    return reached & {port.name for port in file.outputs}


def float_types(file: OnnxFile, live: set[str]) -> dict[str, tuple[set[str], set[str]]]:
    """For each output: the types that it is computed in, and those that only store its weights."""
    computed = {port.name: _floats([port.dtype]) for port in file.inputs}
    stored = {name: _floats([walk.dtype_name(t.data_type)]) for name, t in _tables(file).items()}
    own = dict(stored)  # each constant's own type, after any Cast
    for node in file.model.graph.node:
        used, made = walk.reads(node), node.output[:]
        casts = (walk.attributes_of(n).get("to", 0) for n in _within(node) if n.op_type == "Cast")
        cast = _floats(map(walk.dtype_name, casts)) if node.attribute else set()
        kept = cast.union(*filter(None, map(stored.get, used)))
        stored |= {name: kept.union(stored.get(name, ())) for name in made}
        met = {kind for name in used for kind in own.get(name, ())}
        if live.isdisjoint(made):
            own |= {name: cast or met or own.get(name, set()) for name in made}
        else:
            computed |= dict.fromkeys(made, cast.union(met, *filter(None, map(computed.get, used))))
    return {p.name: (computed.get(p.name, set()), stored.get(p.name, set())) for p in file.outputs}


def _floats(names: Iterable[str]) -> set[str]:
    return {name for name in names if "float" in name}


def detections(file: OnnxFile) -> set[str]:
    """In a graph that suppresses boxes, the outputs whose length the data decides."""
    if not any(node.op_type == "NonMaxSuppression" for node in walk.all_nodes(file.model)):
        return set()
    given = {dim for port in file.inputs for dim in port.shape or () if dim}
    lengths = {port.name: (port.shape or [None])[0] for port in file.outputs}
    return {name for name, n in lengths.items() if not isinstance(n, int) and n not in given}


def threshold(
    key: Any, name: str, outcomes: Any, constant: Any, inputs: frozenset[int], source: Any
) -> Iterator[Decision]:
    """A value's comparison with a constant, as both files and models report it."""
    if not isinstance(constant, int | float) or abs(constant) < GUARD or isinstance(constant, int):
        text = name if constant is None else f"{name} at {constant:g}"
        yield Decision(key, "threshold", text, frozenset(outcomes), source, inputs, constant)


class GraphDecisions:
    """The main graph's comparisons, clips and branches. `read` needs the values of `taps`."""

    def __init__(self, file: OnnxFile) -> None:
        self._live = walk.depending_on_data(file.model.graph)
        nodes = [(node, names) for node in file.model.graph.node if (names := self._operands(node))]
        self._behind = _inputs_behind(file) if nodes else {}
        self._nodes = [(node, names) for node, names in nodes if any(map(self._behind.get, names))]
        self.taps = list(dict.fromkeys(name for _, names in self._nodes for name in names if name))

    def _operands(self, node: NodeProto) -> list[str]:
        if node.op_type == "If":
            return list(node.input[:1])
        if node.op_type in _TESTS:
            return list(node.output[:1])
        if node.op_type not in _COMPARES:
            return []
        # Between two values that both follow the data, ordinary data takes both sides.
        return list(node.input) if sum(name in self._live for name in node.input) < 2 else []

    def read(self, values: Mapping[str, Any]) -> Iterator[Decision]:
        for index, (node, operands) in enumerate(self._nodes):
            name, source = f"{node.op_type} {node.name or node.output[0]!r}", source_of(node)
            moving = next(operand for operand in operands if operand in self._behind)
            inputs, value = self._behind[moving], values[moving]
            if node.op_type not in _COMPARES:
                if node.op_type == "If" or moving in self._live:
                    yield from threshold((index,), name, np.unique(value), None, inputs, source)
                continue
            bounds = [values[other] for other in operands if other and other != moving]
            bounds += walk.attributes_of(node).values()  # an old Clip has them as attributes
            for place, bound in enumerate(map(np.asarray, bounds)):
                if bound.size != 1 or bound.dtype.kind not in "fiu":
                    continue
                pair = (value, bound) if moving == operands[0] else (bound, value)
                found, key = np.unique(_COMPARES[node.op_type](*pair)), (index, place)
                if moving in self._live:
                    yield from threshold(key, name, found, bound.item(), inputs, source)
                elif value.size == 1:
                    margin = value.item() - bound.item()
                    yield Decision(key, "size", name, frozenset(found), source, margin=margin)


def shaken_copy(file: OnnxFile, facts: Mapping[str, Fact]) -> OnnxFile:
    """One that rounds differently, and breaks its ties differently, in every run."""
    file = file.copy()
    graph, nodes = file.model.graph, []
    live = walk.depending_on_data(graph)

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
