"""Many small changes to a model, at the cost of one walk through it."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any

from onnx import NodeProto, TensorProto

from kit.core.errors import KitError
from kit.graph.onnx_file import OnnxFile
from kit.graph.walk import all_graphs, all_nodes, reads, unused_name


class Editor:
    """New nodes, and the removal of constants, wait for `settle`. Nodes have unique names."""

    def __init__(self, file: OnnxFile) -> None:
        self.file = file
        self.before: dict[str, list[NodeProto]] = defaultdict(list)  # by the name of a node
        self.after: dict[str, list[NodeProto]] = defaultdict(list)
        self.released: set[str] = set()  # values that have lost a reader

    @cached_property
    def _nodes(self) -> dict[str, tuple[Any, NodeProto]]:
        return {n.name: (graph, n) for graph in all_graphs(self.file.model) for n in graph.node}

    @cached_property
    def _tensors(self) -> dict[tuple[int, str], TensorProto]:
        found: dict[tuple[int, str], TensorProto] = {}
        for graph in {id(graph): graph for graph, _ in self._nodes.values()}.values():
            for node in (node for node in graph.node if node.op_type == "Constant"):
                held = (attribute.t for attribute in node.attribute if attribute.HasField("t"))
                found.update(zip(((id(graph), name) for name in node.output), held, strict=False))
            found.update({(id(graph), t.name): t for t in getattr(graph, "initializer", ())})
        return found

    @cached_property
    def _taken(self) -> set[str]:
        model = self.file.model
        taken = {n for node in all_nodes(model) for n in (node.name, *node.input, *node.output)}
        for graph in all_graphs(model):
            taken.update(getattr(value, "name", value) for value in graph.input)
            taken.update(tensor.name for tensor in getattr(graph, "initializer", ()))
        return taken

    def find(self, name: str) -> tuple[Any, NodeProto]:
        """A node, and the graph that holds it."""
        if name not in self._nodes:  # an earlier change may have added it
            self.settle()
        if name not in self._nodes:
            raise KitError(
                f"{self.file.path.name} has no node {name!r}. Was the repair made for another file?"
            )
        return self._nodes[name]

    def constant(self, graph: Any, name: str) -> TensorProto:
        """Raises KeyError if `graph`, which came from `find`, stores no such value."""
        return self._tensors[id(graph), name]

    def new_name(self, wanted: str) -> str:
        return unused_name(wanted, self._taken)

    def settle(self) -> None:
        for graph in list(all_graphs(self.file.model)):
            for index, name in reversed(list(enumerate(node.name for node in graph.node))):
                for node in self.after.pop(name, ()):
                    graph.node.insert(index + 1, node)
                for node in reversed(self.before.pop(name, [])):
                    graph.node.insert(index, node)
        for graph in list(all_graphs(self.file.model)) if self.released else ():
            _drop_unused(graph, self.released)
        self.released = set()
        for index_of_old_state in ("_nodes", "_tensors"):
            vars(self).pop(index_of_old_state, None)


def _drop_unused(graph: Any, names: set[str]) -> None:
    unused = names - {getattr(value, "name", value) for value in graph.output} - {""}
    unused -= {name for node in graph.node for name in reads(node)}
    remove(graph.node, lambda node: node.op_type == "Constant" and bool(unused & {*node.output}))
    if stored := unused & {tensor.name for tensor in getattr(graph, "initializer", ())}:
        for values in (graph.initializer, graph.input):
            remove(values, lambda value: value.name in stored)
    gone = unused - {name for node in graph.node for name in node.output}
    remove(graph.value_info, lambda value: value.name in gone)


def remove(items: Any, unwanted: Callable[[Any], bool]) -> None:
    for index in reversed(range(len(items))):
        if unwanted(items[index]):
            del items[index]
