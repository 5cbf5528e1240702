"""What one operator makes of what is known about its inputs."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError, infer_node_outputs

from kit.core import foreign_text
from kit.core.errors import first_line
from kit.core.specs import shape_text
from kit.graph.shapes.alone import SIZED_BY_DATA, by_loading, by_running, graph_of, with_plain_names
from kit.graph.shapes.facts import UNKNOWN, Fact, Inferred, Misfit, are_sized, product
from kit.graph.shapes.operator_checks import check_sizes
from kit.graph.shapes.operator_shapes import own_shape
from kit.graph.shapes.program import Step

# These only move the numbers of their first input (Concat: of any), so some may be unknown.
_MOVING = {"Cast", "Concat", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"}
_MOVING |= {"Squeeze", "Transpose", "Unsqueeze"}
_FOLDED = _MOVING | {
    *("Abs", "Add", "And", "CastLike", "Ceil", "Clip", "ConstantOfShape", "CumSum", "Div"),
    *("Equal", "Expand", "Floor", "GatherElements", "GatherND", "Greater", "GreaterOrEqual"),
    *("Less", "LessOrEqual", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pad", "Pow"),
    *("Range", "Reciprocal", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "Relu"),
    *("Round", "ScatterElements", "ScatterND", "Sign", "Sqrt", "Sub", "Sum", "Tile", "Where"),
}


class Operators:
    """Infers steps that have no subgraph, and remembers every answer."""

    def __init__(self) -> None:
        self.to_run: dict[str, bool] = {}  # nodes left to the runtime, and whether it refused them
        self._outcomes: dict[Any, Inferred] = {}
        self._evaluators: dict[Any, Any] = {}

    def apply(self, step: Step, facts: tuple[Fact, ...]) -> Inferred:
        refused = self.to_run.get(step.name) if self.to_run else None
        key = (step.signature, tuple(map(bool, step.inputs)), facts, refused)
        if (outcome := self._outcomes.get(key)) is None:
            outcome = self._outcomes[key] = self._answer(step, facts, refused)
        return outcome

    def _answer(self, step: Step, facts: tuple[Fact, ...], refused: bool | None) -> Inferred:
        """onnx answers first, since it is quick. The runtime answers where onnx can't."""
        try:
            inferred = self._infer(step, facts)
        except Misfit as misfit:
            inferred = Inferred(fault=(misfit.kind, str(misfit)))
        if not all(fact.has_type for name, fact in zip(step.inputs, facts, strict=True) if name):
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
        given = [fact for name, fact in zip(step.inputs, facts, strict=True) if name]
        if not all(fact.has_type for fact in given):
            if not schema.min_input <= len(step.inputs) <= schema.max_input:
                raise Misfit(f"{step.op} doesn't take {len(step.inputs)} inputs", "definition")
            return Inferred()
        if schema.deprecated:
            opset = step.opsets[step.domain]
            return Inferred(not_checked=f"{step.op} is deprecated in opset {opset}")
        try:
            check_sizes(step, facts)
            shape = own_shape(step, facts)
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
        try:
            asked = facts if shape is None else [Fact(fact.dtype) for fact in facts]
            outputs = _ask_onnx(schema, node, asked, step)
            if step.attributes.get("ceil_mode") and not step.domain:
                # Runtimes drop a last window that starts in the padding. onnx does from opset 22.
                outputs = _ask_onnx(onnx.defs.get_schema(step.op, 22), node, asked, step)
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
        given = {name: fact for name, fact in zip(node.input, facts, strict=True) if name}
        vague = [name for name, fact in given.items() if fact.numbers is None]
        if vague:
            movable = list(given) if step.op == "Concat" else list(given)[:1]
            if step.op not in _MOVING or not set(vague) <= set(movable):
                return outputs
            if not all(given[name].is_small for name in vague):
                return outputs
            if all(given[name].value is None for name in movable):
                return outputs
            for name in vague:
                holes = (None,) * (given[name].elements or 0)
                given[name] = given[name]._replace(value=given[name].value or holes)
        try:
            # Whatever differs between two stand-ins for the unknown numbers is unknown.
            fillers = range(1 + bool(vague))
            trials = [self._evaluate(step, node, given, filler) for filler in fillers]
        except Exception:  # the reference implementation raises anything, on what it lacks
            return outputs
        folded = []
        for index, output in enumerate(outputs):
            first, last = (np.ravel(trial[index]).tolist() for trial in (trials[0], trials[-1]))
            value = tuple(a if a == b else None for a, b in zip(first, last, strict=True))
            folded.append(output._replace(value=value) if len(value) == output.elements else output)
        return folded

    def _evaluate(self, step: Step, node: NodeProto, given: dict[str, Fact], filler: int) -> Any:
        from onnx.reference import ReferenceEvaluator  # slow to import, and many graphs need none

        key = (step.signature, tuple(node.input))
        if key not in self._evaluators:
            graph = graph_of(node, [given.get(name, UNKNOWN) for name in node.input])
            self._evaluators[key] = ReferenceEvaluator(graph, opsets={"": step.opsets[""]})
        feeds = {name: fact.array(filler) for name, fact in given.items()}
        with np.errstate(all="ignore"):
            return self._evaluators[key].run(None, feeds)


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
