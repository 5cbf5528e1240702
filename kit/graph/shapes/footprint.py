"""The memory that running a file would take, from its shapes alone."""

from collections.abc import Mapping, Sequence

from onnx import helper

from kit.core.process.memory import Footprint
from kit.graph.shapes.propagation import Run, ShapeEngine


def run_on(engine: ShapeEngine, shapes: Mapping[str, Sequence[int]]) -> Run:
    facts = engine.inputs_at({})
    return engine.run(facts | {n: facts[n]._replace(shape=tuple(s)) for n, s in shapes.items()})


def footprint_of(run: Run) -> Footprint:
    """A value lives until its last reader has run. One of unknown size counts for nothing."""
    program = run.program
    last_reader = {name: step for step in program.steps for name in step.reads}
    kept = {*program.inputs, *program.outputs}
    inner = {body: footprint_of(entered).peak for body, entered in run.inner.items()}
    alive = {name: bytes_of(run, [name]) for name in program.inputs}
    peak = total = sum(alive.values())
    for step in program.steps:
        if not step.constant:
            made = {name: bytes_of(run, [name]) for name in step.outputs}
            alive |= made
            total += sum(made.values())
        peak = max(peak, total + max((inner.get(b, 0) for b in step.bodies.values()), default=0))
        for name in (*step.reads, *step.outputs):
            if name not in kept and last_reader.get(name, step) is step:
                total -= alive.pop(name, 0)
    return Footprint(peak, sum(max(fact.elements or 0, 0) for fact in run.outputs))


def bytes_of(run: Run, names: Sequence[str]) -> int:
    known = (fact for fact in run.of(names) if fact.dtype in helper.get_all_tensor_dtypes())
    return sum(
        max(fact.elements or 0, 0) * helper.tensor_dtype_to_np_dtype(fact.dtype).itemsize
        for fact in known
    )
