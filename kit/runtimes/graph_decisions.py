"""The comparisons, clips and branches of a graph, and how they come out in a run."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from onnx import NodeProto

from kit.graph.onnx_file import OnnxFile
from kit.graph.provenance import source_of
from kit.graph.walk import attributes_of, depending_on_data
from kit.runtimes.dataflow import inputs_behind
from kit.runtimes.runner import Decision

_COMPARES: dict[str, Callable[..., Any]] = {
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Equal": np.equal,
    "Clip": np.greater,
    "Max": np.greater,
    "Min": np.greater,
}
_TESTS = ("IsNaN", "IsInf")
GUARD = 1e4  # a bound from here on only keeps numbers finite


def threshold(
    key: Any, name: str, outcomes: Any, constant: Any, inputs: frozenset[int], source: Any
) -> Iterator[Decision]:
    """A value's comparison with a constant, as both files and models report it."""
    if not isinstance(constant, int | float) or abs(constant) < GUARD or isinstance(constant, int):
        text = name if constant is None else f"{name} at {constant:g}"
        yield Decision(key, "threshold", text, frozenset(outcomes), source, inputs, constant)


class GraphDecisions:
    """Those of the main graph. `taps` are the values that `read` needs."""

    def __init__(self, file: OnnxFile) -> None:
        self._behind, self._live = inputs_behind(file), depending_on_data(file.model.graph)
        nodes = ((node, self._operands(node)) for node in file.model.graph.node)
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
            bounds += attributes_of(node).values()  # an old Clip has them as attributes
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
