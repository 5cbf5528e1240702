"""What running a file would take, from its shapes alone: its memory, and room for its windows."""

from collections.abc import Mapping, Sequence

from onnx.helper import tensor_dtype_to_np_dtype

from kit.core.process.memory import Footprint
from kit.graph.shapes.operator_rules import TOO_SHORT
from kit.graph.shapes.propagation import Fault, Run, ShapeEngine
from kit.graph.walk import dtype_name


def run_on(engine: ShapeEngine, shapes: Mapping[str, Sequence[int]]) -> Run:
    return engine.run(engine.inputs_at({}, shapes))


def oversized_windows(engine: ShapeEngine, shapes: Mapping[str, Sequence[int]]) -> list[Fault]:
    """Only those for which ONNX Runtime would give an empty result, and not refuse or round."""
    faults = [fault for fault in run_on(engine, shapes).faults if TOO_SHORT in fault.message]
    are_new = engine.leave_to_runtime(fault.step for fault in faults)
    return oversized_windows(engine, shapes) if are_new else faults


def footprint_of(run: Run) -> Footprint:
    """A value lives until its last reader has run. One of unknown size counts for nothing."""
    program = run.program
    last_reader = {name: step for step in program.steps for name in step.reads}
    kept = {*program.inputs, *program.outputs}
    inner = {body: footprint_of(entered).peak for body, entered in run.inner.items()}
    alive = {name: bytes_of(run, [name]) for name in program.inputs}
    peak = total = sum(alive.values())
    for step in program.steps:
        for name in () if step.constant else step.outputs:
            alive[name] = bytes_of(run, [name])
            total += alive[name]
        peak = max(peak, total + max((inner.get(b, 0) for b in step.bodies.values()), default=0))
        for name in (*step.reads, *step.outputs):
            if name not in kept and last_reader.get(name, step) is step:
                total -= alive.pop(name, 0)
    return Footprint(peak, sum(max(fact.elements or 0, 0) for fact in run.outputs))


def bytes_of(run: Run, names: Sequence[str]) -> int:
    typed = (fact for fact in run.of(names) if dtype_name(fact.dtype) != "?")
    return sum(max(f.elements or 0, 0) * tensor_dtype_to_np_dtype(f.dtype).itemsize for f in typed)
