"""What building an If and building a Loop have in common."""

from collections.abc import Sequence

import onnx_ir as ir

from kit.core.source import SourceLine
from kit.graph.provenance import STACK_TRACE


def subgraph(
    inputs: Sequence[ir.Value], nodes: Sequence[ir.Node], results: Sequence[ir.Value]
) -> ir.Graph:
    """Its outputs are copies, since a subgraph can't return a value from outside as it is."""
    copies = [ir.node("Identity", [value]) for value in results]
    for value, copy in zip(results, copies, strict=True):
        copy.outputs[0].type = value.type
    outputs = [copy.outputs[0] for copy in copies]
    return ir.Graph(inputs, outputs, nodes=[*nodes, *copies], name="body")


def made_at(node: ir.Node, source: SourceLine | None) -> None:
    if source:
        frame = f'File "{source.file}", line {source.line}, in forward\n    {source.code}'
        node.metadata_props[STACK_TRACE] = frame


def forget_shapes(graph: ir.Graph) -> None:
    """Those of a capture hold for its own path or round only. They are found anew on saving."""
    for node in graph.all_nodes():
        for value in node.outputs:
            value.shape = None
