"""A graph as plain Python steps in running order, which are far quicker to walk than protos."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, TensorProto, helper

from kit.core.errors import KitError
from kit.graph.onnx_file import OnnxFile
from kit.graph.shapes.facts import UNKNOWN, Fact
from kit.graph.walk import constant_of, graphs_in, names_of, opsets_of, reads, schema_of

FUNCTION_BODY = "function"


@dataclass(eq=False)
class Step:
    node: NodeProto
    opsets: Mapping[str, int]
    bodies: dict[str, "Program"] = field(default_factory=dict)  # by attribute, or FUNCTION_BODY
    constant: Fact | None = None

    def __post_init__(self) -> None:
        node = self.node
        self.domain = "" if node.domain == "ai.onnx" else node.domain
        self.op = f"{self.domain}.{node.op_type}" if self.domain else node.op_type
        self.inputs, self.outputs = tuple(node.input[:]), tuple(node.output[:])
        self.reads = tuple(reads(node))
        self.schema = schema_of(node.op_type, self.opsets.get(self.domain, 0), self.domain)

    @property
    def name(self) -> str:
        return self.node.name or next(filter(None, self.outputs), self.op)

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """Those that the operator has, if of the right type. onnx reports any other."""
        formal = self.schema.attributes if self.schema and self.node.attribute else {}
        is_foreign = self.domain and not self.schema  # the runtime checks its own operators
        return {
            a.name: helper.get_attribute_value(a)
            for a in self.node.attribute
            if a.type and not a.ref_attr_name
            if is_foreign or (a.name in formal and formal[a.name].type.value == a.type)
        }

    @cached_property
    def signature(self) -> tuple[Any, ...]:
        """Equal for steps that do the same to the same inputs."""
        attributes = tuple(attribute.SerializeToString() for attribute in self.node.attribute[:])
        ports = tuple(map(bool, self.inputs)), tuple(map(bool, self.outputs))
        return self.op, self.opsets.get(self.domain), attributes, *ports

    @cached_property
    def roles(self) -> list[str]:
        """The names that the schema gives its inputs."""
        return [port.name for port in self.schema.inputs] if self.schema else []

    def given(self, facts: Sequence[Fact]) -> list[Fact]:
        """Without the optional inputs that are left out."""
        return [fact for name, fact in zip(self.inputs, facts, strict=True) if name]

    def setting(self, name: str, facts: Sequence[Fact]) -> list[Any] | None:
        """A list that old opsets hold in an attribute, and new ones in an input."""
        held = dict(zip(self.roles, facts, strict=False)).get(name, UNKNOWN).value
        value = self.attributes.get(name, held)
        return None if value is None else list(value)


@dataclass(eq=False)
class Program:
    graph: Any  # a GraphProto or a FunctionProto
    inputs: list[str]
    outputs: list[str]
    constants: dict[str, Fact]
    steps: list[Step]

    @cached_property
    def producers(self) -> dict[str, Step]:
        return {name: step for step in self.steps for name in step.outputs if name}

    @cached_property
    def declared(self) -> dict[str, Fact]:
        """The types and sizes that the file states, which may be stale."""
        graph = self.graph
        ports = () if isinstance(graph, FunctionProto) else (*graph.input, *graph.output)
        return {value.name: Fact.of_type(value.type) for value in (*graph.value_info, *ports)}


def compile_graph(file: OnnxFile) -> Program:
    functions = {(f.domain, f.name, f.overload): f for f in file.model.functions}

    def program_of(graph: Any, opsets: Mapping[str, int]) -> Program:
        steps = [step_of(node, opsets) for node in in_running_order(list(graph.node))]
        constants = {tensor.name: fact_of(tensor) for tensor in getattr(graph, "initializer", ())}
        for sparse in getattr(graph, "sparse_initializer", ()):
            constants[sparse.values.name] = Fact(sparse.values.data_type, tuple(sparse.dims))
        inputs = [name for name in names_of(graph.input) if name not in constants]
        return Program(graph, inputs, names_of(graph.output), constants, steps)

    def step_of(node: NodeProto, opsets: Mapping[str, int]) -> Step:
        if function := functions and functions.get((node.domain, node.op_type, node.overload)):
            body = program_of(bound_to(function, node), {**opsets, **opsets_of(function)})
            return Step(node, opsets, {FUNCTION_BODY: body})
        graphs = (a for a in node.attribute[:] if a.type == AttributeProto.GRAPH)
        step = Step(node, opsets, {a.name: program_of(a.g, opsets) for a in graphs})
        if step.op == "Constant" and (tensor := constant_of(node)):
            step.constant = fact_of(tensor)
        return step

    def fact_of(tensor: TensorProto) -> Fact:
        fact = Fact(tensor.data_type, tuple(tensor.dims)) if tensor.data_type else UNKNOWN
        with suppress(KitError, ValueError):  # missing or short data still has a shape
            fact = Fact.of_array(file.array(tensor)) if fact.is_small else fact
        return fact

    return program_of(file.model.graph, opsets_of(file.model))


def bound_to(function: FunctionProto, call: NodeProto) -> FunctionProto:
    """A copy of the function with this call's attributes filled in."""
    given = {a.name: a for a in (*function.attribute_proto, *call.attribute)}
    bound = deepcopy(function)
    for node in [node for graph in graphs_in(bound) for node in graph.node]:
        for index, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[index]
    return bound


def in_running_order(nodes: list[NodeProto]) -> list[NodeProto]:
    """The file's order if it works. Nodes in or after a cycle come last."""
    if not first_early(nodes):
        return nodes
    first = {name: i for i, node in reversed(list(enumerate(nodes))) for name in node.output[:]}
    needs = ({first[name] for name in reads(node) if name in first} for node in nodes)
    sorter, order = TopologicalSorter(dict(enumerate(needs))), list[int]()
    with suppress(CycleError):  # it still gives all that no cycle holds up
        sorter.prepare()
    while ready := sorter.get_ready():
        order += ready
        sorter.done(*ready)
    return [nodes[index] for index in dict.fromkeys((*order, *range(len(nodes))))]


def first_early(nodes: list[NodeProto]) -> tuple[NodeProto, str, NodeProto] | None:
    """A node that reads a value before it is made, with that value and its maker."""
    first = {name: i for i, node in reversed(list(enumerate(nodes))) for name in node.output[:]}
    for index, node in enumerate(nodes):
        for name in reads(node):
            if first.get(name, -1) >= index:
                return node, name, nodes[first[name]]
    return None


def cycle_in(graph: Any) -> tuple[NodeProto, str, NodeProto] | None:
    """As `first_early`, for a node that no order of the graph can serve."""
    nodes = list(graph.node)
    return first_early(nodes) and first_early(in_running_order(nodes))
