"""What one operator makes of what is known about its inputs.

onnx is asked first. For what it doesn't know, or gets wrong, the node is put to ONNX Runtime alone.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.checker import ValidationError
from onnx.external_data_helper import uses_external_data
from onnx.shape_inference import InferenceError, infer_node_outputs

from kit.core import foreign_text
from kit.core.errors import first_line
from kit.core.limits import MAX_PROBE_ELEMENTS
from kit.core.specs import shape_text
from kit.graph.probe.asking import Reply, ask, made_up
from kit.graph.shapes.facts import UNKNOWN, Fact, Inferred, Misfit, are_sized, product
from kit.graph.shapes.operator_rules import ELEMENTWISE, POOLS, RULES
from kit.graph.shapes.program import Step

# These only move the numbers of their first input (Concat: of any), so some may be unknown.
_MOVING = {"Cast", "Concat", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"}
_MOVING |= {"Squeeze", "Transpose", "Unsqueeze"}
_FOLDED = _MOVING | ELEMENTWISE
_FOLDED |= {"Abs", "CastLike", "Ceil", "Clip", "ConstantOfShape", "CumSum", "Expand", "Floor"}
_FOLDED |= {"GatherElements", "GatherND", "Neg", "Not", "Pad", "Range", "Reciprocal", "Relu"}
_FOLDED |= {"ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "Round", "Sign", "Sqrt", "Tile"}
_FOLDED |= {"ScatterElements", "ScatterND"}
Facts = Sequence[Fact]
SIZED_BY_DATA = "its size depends on the data"


class Operators:
    """Infers steps that have no subgraph, and remembers every answer."""

    def __init__(self) -> None:
        self.to_run: dict[str, bool] = {}  # nodes left to the runtime, and whether it refused them
        self.types_everywhere = False  # also in branches that aren't taken, which runtimes load
        self._outcomes: dict[Any, Inferred] = {}
        self._evaluators: dict[Any, Any] = {}

    def apply(self, step: Step, facts: tuple[Fact, ...]) -> Inferred:
        refused = self.to_run.get(step.name) if self.to_run else None
        key = (step.signature, facts, refused)
        if (outcome := self._outcomes.get(key)) is None:
            outcome = self._outcomes[key] = self._answer(step, facts, refused)
        return outcome

    def _answer(self, step: Step, facts: tuple[Fact, ...], refused: bool | None) -> Inferred:
        """onnx answers first, since it is quick. The runtime answers where onnx can't."""
        try:
            inferred = self._infer(step, facts)
        except Misfit as misfit:
            inferred = Inferred(fault=(misfit.kind, str(misfit)))
        if not all(fact.has_type for fact in step.given(facts)):
            return inferred
        if step.domain:
            is_typed = any(fact.has_type for fact in inferred.outputs)
            is_open = not (is_typed and are_sized(inferred.outputs))
        else:  # the runtime has a few operators of its own in the standard domain
            is_open = step.schema is None
        if is_open and not inferred.fault:
            inferred = by_loading(step, facts, inferred)
        return inferred if refused is None else by_running(step, facts, inferred, refused)

    def _infer(self, step: Step, facts: tuple[Fact, ...]) -> Inferred:
        if (schema := step.schema) is None:
            return Inferred(not_checked=f"{step.op} is an operator that onnx doesn't know")
        given = step.given(facts)
        if not schema.min_input <= len(facts) <= schema.max_input:
            raise Misfit(f"{step.op} doesn't take {len(facts)} inputs", "definition")
        if not all(fact.has_type for fact in given):
            return Inferred()
        if schema.deprecated:
            opset = step.opsets[step.domain]
            return Inferred(not_checked=f"{step.op} is deprecated in opset {opset}")
        try:
            shape = RULES[step.op](step, *facts) if step.op in RULES else None
        except (TypeError, LookupError, ZeroDivisionError, AttributeError) as error:
            raise Misfit("its attributes don't fit the operator", "definition") from error
        if step.op == "Range":  # runtimes take a list of one number for a scalar
            facts = tuple(fact._replace(shape=()) if fact.shape == (1,) else fact for fact in facts)
        if step.op == "STFT" and len(facts[0].shape or ()) == 2:  # and a real signal as 2-D
            facts = (facts[0]._replace(shape=(*(facts[0].shape or ()), 1)), *facts[1:])
        if step.op == "Pad" and len(facts) == 4 and facts[3].dtype == TensorProto.INT32:
            facts = (*facts[:3], facts[3]._replace(dtype=TensorProto.INT64))  # onnx reads no other
        node = with_plain_names(step)
        if step.op == "STFT" and "onesided" not in step.attributes:  # onnx 1.22 misses the default
            node.attribute.append(helper.make_attribute("onesided", 1))
        shaped = all(fact.shape is not None or fact.container for fact in given)
        if step.attributes.get("ceil_mode") and not step.domain:
            # Runtimes drop a last window that starts in the padding. onnx does from opset 22.
            schema = onnx.defs.get_schema(step.op, 22)
        try:
            asked = facts if shape is None else [Fact(fact.dtype) for fact in facts]
            outputs = _ask_onnx(schema, node, asked, step)
        except (InferenceError, ValidationError, ValueError, RuntimeError, IndexError) as error:
            message = re.sub(r"^\[\w+\] ", "", first_line(error))
            kind = "shape" if isinstance(error, InferenceError) else "definition"
            kind = "type" if foreign_text.is_type_fault(str(error)) else kind
            if kind == "shape" and not shaped:
                return Inferred(not_checked="the rank of an input is unknown")
            inputs = ", ".join(map(str, given))
            raise Misfit(f"{message} (inputs: {inputs})", kind) from error
        if shape is not None:
            outputs = [Fact(output.dtype, shape) for output in outputs]
        for output in outputs:
            if any(size is not None and size < 0 for size in output.shape or ()):
                raise Misfit(f"its result would be {shape_text(output.shape)}")
        if step.op in ("Shape", "Size"):
            outputs = [_measure(step, facts[0], output) for output in outputs]
        elif step.op in _FOLDED and all(output.is_small for output in outputs):
            outputs = self._fold(step, node, facts, outputs)
        if are_sized(given) and not are_sized(outputs):
            return Inferred(tuple(outputs), not_checked=SIZED_BY_DATA)
        return Inferred(tuple(outputs))

    def _fold(
        self, step: Step, node: NodeProto, facts: Sequence[Fact], outputs: list[Fact]
    ) -> list[Fact]:
        """The outputs with their numbers, as far as the inputs' numbers are known."""
        given = step.given(facts)
        moved = given if step.op == "Concat" else given[: step.op in _MOVING]
        if any(fact.numbers is None for fact in given[len(moved) :]):
            return outputs
        if not all(f.is_small for f in moved) or {f.value for f in moved} == {None}:
            return outputs
        from onnx.reference import ReferenceEvaluator  # slow to import, and many graphs need none

        try:
            if (key := step.signature) not in self._evaluators:
                graph = graph_of(node, facts)
                self._evaluators[key] = ReferenceEvaluator(graph, opsets={"": step.opsets[""]})
            # Whatever differs between two stand-ins for the unknown numbers is unknown.
            fillers = range(1 + any(fact.numbers is None for fact in moved))
            named = dict(zip(filter(None, node.input), given, strict=True))
            feeds = ({name: fact.array(n) for name, fact in named.items()} for n in fillers)
            with np.errstate(all="ignore"):
                trials = [self._evaluators[key].run(None, feed) for feed in feeds]
        except Exception:  # the reference implementation raises anything, on what it lacks
            return outputs
        folded = []
        for index, output in enumerate(outputs):
            first, last = (np.ravel(trial[index]).tolist() for trial in (trials[0], trials[-1]))
            value = tuple(a if a == b else None for a, b in zip(first, last, strict=True))
            folded.append(output._replace(value=value) if len(value) == output.elements else output)
        return folded


def _ask_onnx(schema: Any, node: NodeProto, facts: Sequence[Fact], step: Step) -> list[Fact]:
    given = [(name, fact) for name, fact in zip(node.input, facts, strict=True) if name]
    types = infer_node_outputs(
        schema,
        node,
        {name: fact.to_type() for name, fact in given},
        {name: numpy_helper.from_array(f.array()) for name, f in given if f.numbers is not None},
        opset_imports=[helper.make_opsetid(*opset) for opset in step.opsets.items()],
    )
    return [Fact.of_type(types[name]) if name in types else UNKNOWN for name in node.output]


def _measure(step: Step, source: Fact, output: Fact) -> Fact:
    if source.shape is None:
        return output
    if step.op == "Size":
        return Fact(output.dtype, (), (product(source.shape),))
    sizes = source.shape[step.attributes.get("start") : step.attributes.get("end")]
    return Fact(output.dtype, (len(sizes),), sizes)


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
    for value, fact in zip(list(graph.input), step.given(facts), strict=True):
        if fact.numbers is None:
            feeds[value.name] = made_up(fact, fill or 0)
        else:
            graph.initializer.append(numpy_helper.from_array(fact.array(), value.name))
            graph.input.remove(value)
    imports = [helper.make_opsetid(*opset) for opset in {step.domain: 1, **step.opsets}.items()]
    model = helper.make_model(graph, opset_imports=imports, ir_version=8)
    return ask(model, None if fill is None else feeds)


def refusal_of_types(step: Step, facts: Facts) -> str:
    """Why the node doesn't load with inputs of these types, whatever their shapes, or nothing."""
    return ask_alone(step, [Fact(fact.dtype, container=fact.container) for fact in facts]).refusal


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
    if reply.refusal and not reply.lacks_node:
        return _refused(reply, "definition" if refusal_of_types(step, facts) else "shape")
    if not any(dtype for dtype, _ in reply.outputs):
        return inferred
    loaded = Inferred(_outputs(step, reply))
    return loaded if are_sized(loaded.outputs) else by_running(step, facts, loaded)


def by_running(step: Step, facts: Facts, inferred: Inferred, was_refused: bool = False) -> Inferred:
    """`inferred` stands where the node can't be run. A huge size doesn't clear a refusal."""
    given = step.given(facts)
    if any(fact.elements is None for fact in given):
        return inferred
    if sum(fact.elements or 0 for fact in (*given, *inferred.outputs)) > MAX_PROBE_ELEMENTS:
        return Inferred(fault=("shape", "it is too large to be tried")) if was_refused else inferred
    ones, zeros = (ask_alone(step, facts, fill) for fill in (1, 0))
    # A complaint that names an attribute, whatever the numbers, isn't about those.
    named = any(foreign_text.mentions(ones.refusal, name) for name in step.attributes)
    is_steered = ones.loaded and steering(facts, inferred.not_checked)
    if ones.refusal and zeros.refusal and (not is_steered or (named and ones == zeros)):
        return _refused(ones, "shape" if ones.loaded else "definition")
    if not (ones.accepted and zeros.accepted) or inferred.not_checked == SIZED_BY_DATA:
        return inferred
    # A size that differs between the two runs depends on the data.
    outputs = tuple(map(Fact.union, _outputs(step, ones), _outputs(step, zeros)))
    if inferred.fault and step.op in POOLS and 0 in (outputs[0].shape or ())[2:]:
        return inferred  # with its optimiser on, the runtime crashes on such an empty result
    same = [fact.shape for fact in outputs] == [fact.shape for fact in inferred.outputs]
    return inferred if same else Inferred(outputs)


def _outputs(step: Step, reply: Reply) -> tuple[Fact, ...]:
    given = iter(reply.outputs)
    return tuple(Fact(*next(given)) if name else UNKNOWN for name in step.outputs)


def _refused(reply: Reply, kind: str) -> Inferred:
    return Inferred(fault=(kind, f"ONNX Runtime says: {foreign_text.runtime_says(reply.refusal)}"))
