"""One node, put to ONNX Runtime by itself: for what onnx doesn't know, or gets wrong."""

from collections.abc import Sequence

from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from kit.core import foreign_text
from kit.core.limits import MAX_PROBE_ELEMENTS
from kit.graph.probe.asking import MadeUp, Reply, ask
from kit.graph.shapes.facts import UNKNOWN, Fact, Inferred, are_sized
from kit.graph.shapes.program import Step

Facts = Sequence[Fact]
SIZED_BY_DATA = "its size depends on the data"


def with_plain_names(step: Step) -> NodeProto:
    return NodeProto(
        op_type=step.node.op_type,
        domain=step.domain,
        input=[name and f"input{index}" for index, name in enumerate(step.inputs)],
        output=[name and f"output{index}" for index, name in enumerate(step.outputs)],
        attribute=step.node.attribute,
    )


def graph_of(node: NodeProto, facts: Facts) -> GraphProto:
    """A graph of this one node, with these inputs."""
    given = dict(zip(node.input, facts, strict=True))
    inputs = [helper.make_value_info(name, fact.to_type()) for name, fact in given.items() if name]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    return helper.make_graph([node], "alone", inputs, outputs)


def ask_alone(step: Step, facts: Facts, fill: int | None = None) -> Reply:
    """Loads the node. With `fill` it is also run, with that for the unknown numbers."""
    node = with_plain_names(step)
    if any(uses_external_data(t) for a in node.attribute for t in (a.t, *a.tensors)):
        return Reply(stopped="its attributes lie in a file")
    # For a run no shape is stated, so that the kernel judges and not the runtime's inference.
    graph = graph_of(node, facts if fill is None else [f._replace(shape=None) for f in facts])
    feeds = {}
    for value in list(graph.input):
        fact = facts[list(node.input).index(value.name)]
        if fact.numbers is None:
            feeds[value.name] = MadeUp(fact.dtype, fact.shape or (), fill or 0)
        else:
            graph.initializer.append(numpy_helper.from_array(fact.array(), value.name))
            graph.input.remove(value)
    imports = [helper.make_opsetid(*opset) for opset in {step.domain: 1, **step.opsets}.items()]
    model = helper.make_model(graph, opset_imports=imports, ir_version=8)
    return ask(model, None if fill is None else feeds)


def steering(facts: Facts, not_checked: str) -> list[int]:
    """The inputs, such as indices or sizes, for which made-up numbers may well be wrong ones."""
    return [
        index
        for index, fact in enumerate(facts)
        if fact.numbers is None
        if (index and fact.dtype in (TensorProto.INT32, TensorProto.INT64))
        or (fact.is_small and not_checked == SIZED_BY_DATA)
    ]


def by_loading(step: Step, facts: Facts, inferred: Inferred) -> Inferred:
    """The runtime's own inference, and a run where that says too little."""
    reply = ask_alone(step, facts)
    if foreign_text.lacks_kernel(reply.refusal) or foreign_text.lacks_operator(reply.refusal):
        return inferred
    if reply.refusal:
        return _refused(reply, "shape" if ask_alone(step, typed(facts)).accepted else "definition")
    if reply.stopped or not any(dtype for dtype, _ in reply.outputs):
        return inferred
    loaded = Inferred(_outputs(step, reply))
    return loaded if are_sized(_outputs(step, reply)) else by_running(step, facts, loaded)


def by_running(step: Step, facts: Facts, inferred: Inferred, was_refused: bool = False) -> Inferred:
    """`inferred` stands where the node can't be run. A huge size doesn't clear a refusal."""
    given = [fact for name, fact in zip(step.inputs, facts, strict=True) if name]
    if any(fact.elements is None for fact in given):
        return inferred
    if sum(fact.elements or 0 for fact in (*given, *inferred.outputs)) > MAX_PROBE_ELEMENTS:
        return Inferred(fault=("shape", "it is too large to be tried")) if was_refused else inferred
    replies = [ask_alone(step, facts, fill) for fill in (1, 0)]
    said = replies[0].refusal
    # A complaint that names an attribute, whatever the numbers, isn't about those.
    of_settings = said == replies[1].refusal and any(
        foreign_text.mentions(said, n) for n in step.attributes
    )
    is_steered = replies[0].loaded and steering(facts, inferred.not_checked) and not of_settings
    if all(reply.refusal for reply in replies) and not is_steered:
        return _refused(replies[0], "shape" if replies[0].loaded else "definition")
    if not all(reply.accepted for reply in replies) or inferred.not_checked == SIZED_BY_DATA:
        return inferred
    # A size that differs between the two runs depends on the data.
    outputs = tuple(map(Fact.union, *(_outputs(step, reply) for reply in replies)))
    same = [fact.shape for fact in outputs] == [fact.shape for fact in inferred.outputs]
    return inferred if same else Inferred(outputs)


def typed(facts: Facts) -> list[Fact]:
    return [Fact(fact.dtype, container=fact.container) for fact in facts]


def _outputs(step: Step, reply: Reply) -> tuple[Fact, ...]:
    given = iter(reply.outputs)
    return tuple(Fact(*next(given)) if name else UNKNOWN for name in step.outputs)


def _refused(reply: Reply, kind: str) -> Inferred:
    return Inferred(fault=(kind, f"ONNX Runtime says: {foreign_text.runtime_says(reply.refusal)}"))
