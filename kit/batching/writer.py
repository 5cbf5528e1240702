"""Writing the moves that free a batch into the graph."""

from itertools import chain
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from kit.batching.moves import Hold, Size, Stretch
from kit.graph.walk import all_graphs, all_nodes, opsets_of, reads, unused_name


class BatchWriter:
    """`batch` is None for a dynamic one, which is then read off `source`: an input and its axis."""

    def __init__(
        self, model: ModelProto, batch: int | None, source: tuple[str, int], is_static: bool
    ) -> None:
        self.model, self.batch, self.source = model, batch, source
        self.is_static = is_static  # no axis but the batch is dynamic
        self.opset = opsets_of(model).get("", 0)
        self.taken = {
            n for node in all_nodes(model) for n in (node.name, *node.input, *node.output)
        }
        self.taken.update(t.name for g in all_graphs(model) for t in getattr(g, "initializer", ()))
        self.replaced: set[str] = set()
        self._measured, self._last_place = "", 0
        self._pending: list[NodeProto] = []
        self._graph, self._prefix = model.graph, ""

    def write(self, hold: Hold) -> str:
        """Returns the change in words."""
        node, move, words = hold.step.node, hold.move, []
        self._graph, self._prefix = hold.program.graph, hold.step.name
        self.replaced.update(node.input)
        title = f'{node.op_type} "{hold.step.name}"'
        if move.passes_on:
            node.op_type = "Identity"
            del node.input[1:], node.attribute[:]
            words.append("now passes the batch on")
        for name, value in move.attributes.items():
            for old in [attribute for attribute in node.attribute if attribute.name == name]:
                node.attribute.remove(old)
            node.attribute.append(helper.make_attribute(name, value))
            words.append(f"{name} is now {value}")
        for index, numbers in move.lists.items():
            node.input.extend([""] * (index + 1 - len(node.input)))
            node.input[index] = self._constant(numbers)
            words.append(f"axes are now {numbers}")
        for index, sizes in move.sizes.items():
            words.append(self._resize(hold, index, dict(sizes)))
        for stretch in move.stretches:
            name = node.input[stretch.position]
            node.input[stretch.position] = self._stretch(hold, stretch)
            words.append(f'the first sample of "{name}" now serves the whole batch')
        if move.indexes:
            (self._gather_rows if node.op_type == "Gather" else self._scatter_rows)(hold)
            words.append("the first sample's indices now serve the whole batch")
        if self._pending:
            self._insert_pending(self._place_of(node))
        return f"{title}: {'; '.join(words)}"

    def _place_of(self, node: NodeProto) -> int:
        """Holds come in running order, so the search starts where the last one ended."""
        nodes = self._graph.node
        start = min(self._last_place, len(nodes))
        places = chain(range(start, len(nodes)), range(start))
        self._last_place = next(index for index in places if nodes[index].output == node.output)
        return self._last_place

    def drop_leftovers(self) -> None:
        """Remove what served only the inputs that were replaced."""
        for graph in reversed([g for g in all_graphs(self.model) if isinstance(g, GraphProto)]):
            used = {value.name for value in graph.output}
            for index in reversed(range(len(graph.node))):
                node = graph.node[index]
                if used.isdisjoint(node.output) and not self.replaced.isdisjoint(node.output):
                    self.replaced.update(node.input)
                    del graph.node[index]
                else:
                    used.update(reads(node))
            gone = ({tensor.name for tensor in graph.initializer} & self.replaced) - used
            for values in (graph.initializer, graph.input):
                for index in reversed(range(len(values))):
                    if values[index].name in gone:
                        del values[index]

    def _resize(self, hold: Hold, index: int, sizes: dict[int, Size]) -> str:
        node, given = hold.step.node, hold.inputs[index]
        old = list(given.base.value or ())
        dtype = helper.tensor_dtype_to_np_dtype(given.base.dtype)
        known = None not in old and (self.is_static or not given.from_inputs)
        if self.batch:
            sizes = {place: Size(size.at(self.batch)) for place, size in sizes.items()}
        elif hold.step.op == "Reshape":
            # One -1 is the form that every later tool reads.
            rest = [place for place, size in enumerate(old) if size == -1 and place not in sizes]
            if not rest or (self.is_static and known):
                sizes = {p: Size(-1) if size.per_sample else size for p, size in sizes.items()}
                sizes |= {place: Size(hold.output.shape[place]) for place in rest}
        places = range(len(old))
        fixed = {place: 0 if size.per_sample else size.number for place, size in sizes.items()}
        new = self._constant([fixed.get(p, old[p] if known else 0) for p in places], dtype)
        if not known:
            mask = self._constant([place not in sizes for place in places], dtype)
            new = self._node("Add", self._node("Mul", node.input[index], mask), new)
        if factors := {place: size.number for place, size in sizes.items() if size.per_sample}:
            times = self._constant([factors.get(place, 0) for place in places])
            new = self._node("Add", self._node("Mul", self._batch_size(), times), new)
        node.input[index] = new
        shown = [
            _text(sizes[p]) if p in sizes else "?" if old[p] is None else old[p] for p in places
        ]
        return f"{old} is now [{', '.join(map(str, shown))}]"

    def _stretch(self, hold: Hold, stretch: Stretch) -> str:
        name, shape = hold.step.inputs[stretch.position], hold.inputs[stretch.position].shape
        if shape[stretch.axis] != stretch.inner:
            bounds = {"starts": [0], "ends": [stretch.inner], "axes": [stretch.axis]}
            if self.opset < 10:
                name = self._node("Slice", name, **bounds)
            else:
                name = self._node("Slice", name, *map(self._constant, bounds.values()))
        if stretch.broadcasts or self.batch == 1:
            return name
        here = np.arange(len(shape)) == stretch.axis
        if self.batch:
            repeats = self._constant(np.where(here, self.batch, 1))
        else:
            times = self._node("Mul", self._batch_size(), self._constant(here))
            repeats = self._node("Add", times, self._constant(~here))
        return self._node(
            "Expand" if stretch.inner == 1 and self.opset > 7 else "Tile", name, repeats
        )

    def _gather_rows(self, hold: Hold) -> None:
        node = hold.step.node
        rows = self._node("Reshape", node.input[0], self._constant([-1, hold.inputs[0].inner]))
        node.input[:] = rows, self._node("Gather", node.input[1], self._constant(0))
        del node.attribute[:]
        node.attribute.append(helper.make_attribute("axis", 1))

    def _scatter_rows(self, hold: Hold) -> None:
        node, shape = hold.step.node, hold.inputs[1].shape
        zero, one = self._constant(0), self._constant(1)
        end = (
            self._constant(self.batch)
            if self.batch
            else self._node("Gather", self._batch_size(), zero)
        )
        column = self._constant([-1] + [1] * (len(shape) - 1))
        samples = self._node("Reshape", self._node("Range", zero, end, one), column)
        offsets = self._node("Mul", samples, self._constant(np.arange(shape[-1]) == 0))
        node.input[1] = self._node("Add", self._node("Gather", node.input[1], zero), offsets)

    def _batch_size(self) -> str:
        """A list of one number, made at the top of the main graph so that every node sees it."""
        if not self._measured:
            place = self._graph, self._prefix, self._pending
            self._graph, self._prefix, self._pending = self.model.graph, "batch", []
            name, axis = self.source
            self._measured = self._node("Gather", self._node("Shape", name), self._constant([axis]))
            self._insert_pending(0)
            self._graph, self._prefix, self._pending = place
        return self._measured

    def _insert_pending(self, position: int) -> None:
        while self._pending:
            self._graph.node.insert(position, self._pending.pop())

    def _node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = unused_name(f"{self._prefix}_{op_type.lower()}", self.taken)
        self._pending.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def _constant(self, numbers: Any, dtype: Any = np.int64) -> str:
        tensor = numpy_helper.from_array(np.array(numbers, dtype))
        if self.model.ir_version < 4:  # there an initializer would have to be an input too
            return self._node("Constant", value=tensor)
        tensor.name = unused_name(f"{self._prefix}_sizes", self.taken)
        self._graph.initializer.append(tensor)
        return str(tensor.name)


def _text(size: Size) -> str:
    if not size.per_sample:
        return str(size.number)
    return "batch" if size.number == 1 else f"{size.number}*batch"
