"""Joining the graphs of a model's paths into one, with an If where they part."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes import common as passes

from kit.exporting.job import Job
from kit.exporting.rewrites.decisions import Turn
from kit.exporting.rewrites.graphs import forget_shapes, made_at, subgraph


@dataclass
class Path:
    model: ir.Model
    conditions: list[ir.Value]  # one for each decision
    decisions: list[Turn]


@dataclass
class Fork:
    decision: Turn
    condition: ir.Value
    if_true: "Fork | Path"
    if_false: "Fork | Path"


def joined(tree: Fork | Path, job: Job) -> ir.Model:
    paths = list(_paths(tree))
    model = paths[0].model
    if isinstance(tree, Fork):
        # Holders keep these values in use, and follow them as equal nodes are merged.
        held: dict[int, ir.Node] = {}
        for part in _parts(tree):
            ends = [_condition(part)] if isinstance(part, Fork) else part.model.graph.outputs
            held[id(part)] = ir.node("Hold", list(ends))
        _pool(model, [path.model for path in paths], job)
        branches: set[ir.Graph] = set()
        model.graph.outputs.extend(_outputs(tree, held, model.graph, branches))
        for holder in held.values():
            holder.resize_inputs(0)
        model.graph.sort()
        passes.RemoveUnusedNodesPass()(model)
        sink(model.graph, branches)
        forget_shapes(model.graph)
        passes.NameFixPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    return model


def _parts(tree: Fork | Path) -> Iterator[Fork | Path]:
    yield tree
    if isinstance(tree, Fork):
        yield from _parts(tree.if_true)
        yield from _parts(tree.if_false)


def _paths(tree: Fork | Path) -> Iterator[Path]:
    return (part for part in _parts(tree) if isinstance(part, Path))


def _condition(fork: Fork) -> ir.Value:
    """On the side where a size equals a number, the condition has become a constant."""
    if fork.decision.on_sizes is None:
        return fork.condition
    computed = (
        condition
        for path in _paths(fork)
        for condition, decision in zip(path.conditions, path.decisions, strict=True)
        if decision.on_sizes == fork.decision.on_sizes
        and ir.convenience.get_const_tensor(condition) is None
    )
    return next(computed, fork.condition)


def _pool(model: ir.Model, models: Sequence[ir.Model], job: Job) -> None:
    """Put all the nodes in one graph, where equal weights and equal steps are one."""
    graph = model.graph
    for number, other in enumerate(models):
        other.graph.outputs.clear()
        if other is model:
            continue
        ir.convenience.replace_all_uses_with(list(other.graph.inputs), list(graph.inputs))
        nodes, weights = list(other.graph), list(other.graph.initializers.values())
        other.graph.remove(nodes)
        other.graph.initializers.clear()
        graph.extend(nodes)
        for weight in weights:
            weight.name = f"{weight.name}_path{number}"
            graph.register_initializer(weight)
        model.opset_imports.update(other.opset_imports)
    for value, axes in zip(graph.inputs, job.axes, strict=True):
        value.shape = ir.Shape([axes.get(a, size) for a, size in enumerate(value.shape or ())])
    passes.DeduplicateHashedInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)


def _outputs(
    tree: Fork | Path, held: dict[int, ir.Node], graph: ir.Graph, branches: set[ir.Graph]
) -> list[ir.Value]:
    ends = [value for value in held[id(tree)].inputs if value]
    if isinstance(tree, Path):
        return ends
    sides = [_outputs(side, held, graph, branches) for side in (tree.if_true, tree.if_false)]
    pairs = list(zip(*sides, strict=True))
    same, different = _matched(pairs)
    merged: dict[tuple, ir.Value] = {}
    if different:
        then, otherwise = (subgraph([], [], values) for values in zip(*different, strict=True))
        branches.update((then, otherwise))
        attributes = {"then_branch": then, "else_branch": otherwise}
        choice = ir.node("If", ends, attributes, num_outputs=len(different), graph=graph)
        made_at(choice, tree.decision.source)
        merged.update(zip(different, choice.outputs, strict=True))
    copies = {}
    for one, other in same:
        copies[one, other] = copy = ir.Node(
            one.domain, one.op_type, one.inputs, one.attributes, num_outputs=len(one.outputs)
        )
        copy.name = one.name
        copy.metadata_props.update(one.metadata_props)
        graph.append(copy)
        merged.update(zip(zip(one.outputs, other.outputs, strict=True), copy.outputs, strict=True))
    for (one, other), copy in copies.items():
        for index, pair in enumerate(zip(one.inputs, other.inputs, strict=True)):
            copy.replace_input_with(index, merged.get(pair, pair[0]))
    for (value, _), result in merged.items():
        result.type, result.shape = value.type, value.shape
    return [merged.get(pair, pair[0]) for pair in pairs]


def _matched(ends: Sequence[tuple]) -> tuple[list[tuple], list[tuple]]:
    """From the outputs back: the nodes that both sides share, and the values where that ends."""
    same: dict[tuple, None] = {}
    different: dict[tuple, None] = {}
    waiting = list(ends)
    while waiting:
        a, b = waiting.pop()
        if a is b or (nodes := (a.producer(), b.producer())) in same:
            continue
        if all(nodes) and a.index() == b.index() and _alike(*nodes):
            same[nodes] = None
            waiting += zip(nodes[0].inputs, nodes[1].inputs, strict=True)
        else:
            different[a, b] = None
    return list(same), list(different)


def _alike(one: ir.Node, other: ir.Node) -> bool:
    """The same step, on values that one If could give."""

    def form(node: ir.Node) -> tuple:
        settings = {name: attribute.value for name, attribute in node.attributes.items()}
        inputs = [
            v if v is None or v.is_initializer() or v.shape is None else (v.dtype, v.shape.rank())
            for v in node.inputs
        ]
        return node.op_type, len(node.outputs), settings, inputs

    return form(one) == form(other)


def sink(graph: ir.Graph, branches: set[ir.Graph]) -> None:
    """Move each node into the innermost branch that holds all its readers."""
    attributes = ((node, a) for node in graph.all_nodes() for a in node.attributes.values())
    owners = {a.value: node for node, a in attributes if a.type == ir.AttributeType.GRAPH}

    def around(inner: ir.Graph | None) -> list[ir.Graph]:
        if inner not in owners:
            return []
        return around(owners[inner].graph) + ([inner] if inner in branches else [])

    for node in list(reversed(graph)):
        if not any(value.is_graph_output() for value in node.outputs):
            homes = zip(*(around(reader.graph) for reader in node.successors()), strict=False)
            if shared := [level[0] for level in homes if len(set(level)) == 1]:
                graph.remove(node)
                shared[-1].insert_before(shared[-1][0], node)
