"""A batch size that is fixed inside a graph whose inputs say otherwise."""

from collections.abc import Mapping
from dataclasses import replace

from kit.batching.moves import BatchPlan, Hold
from kit.batching.plan import (
    Planner,
    declared_batch,
    free_batch_axes,
    is_batch_name,
    is_consistent,
    layouts,
)
from kit.core.findings import Finding
from kit.core.specs import shape_text
from kit.diagnosis.subject import finding_at, label
from kit.graph.onnx_file import OnnxFile
from kit.graph.shapes.flow import Flow
from kit.graph.shapes.program import Step
from kit.graph.shapes.propagation import Run, ShapeEngine
from kit.render.blocks import count, listed

CODE = "batch-fixed-inside"
_REPEATERS = ("Expand", "Tile", "ConstantOfShape")


def batch_findings(
    file: OnnxFile, engine: ShapeEngine, input_shapes: Mapping[str, tuple[int, ...]]
) -> list[Finding]:
    """At most one error, however many nodes hold the batch: they have one cause and one cure."""
    axes = next(layouts(file.inputs), None)
    if not axes or any(len(input_shapes.get(name, ())) <= axis for name, axis in axes.items()):
        return []
    planner, declared = Planner(file, engine, input_shapes), declared_batch(file, axes)
    name = next(iter(axes))
    asked = input_shapes[name][axes[name]]
    if declared and (asked != declared or is_consistent(file, planner.run(axes, asked))):
        return []
    plan = planner.plan(axes)
    holds = [hold for hold in plan.holds if not hold.move.follows]
    if not holds or plan.batch == declared or (declared and plan.places_of("crash")):
        return []
    # A run may also get through by luck, as when a -1 happens to divide.
    batch = asked if declared or asked != plan.batch else plan.batch + 1
    run = planner.run(axes, batch)
    if not (run.faults or declared or _is_surely_batch(file)):
        return []
    return [_finding(file, plan, holds, run, batch, declared)]


def _is_surely_batch(file: OnnxFile) -> bool:
    """A leading axis may be a length, which a graph is free to merge or cut."""
    axes = free_batch_axes(file.inputs)
    dims = {(port.shape or ())[axes[port.name]] for port in file.inputs if port.name in axes}
    leading = {port.shape[0] for port in file.outputs if port.shape}
    return any(map(is_batch_name, dims)) or not dims.isdisjoint(leading)


def _finding(
    file: OnnxFile, plan: BatchPlan, holds: list[Hold], run: Run, batch: int, declared: int | None
) -> Finding:
    first = holds[0]
    cause = _origin(first)
    reason = f"{label(first.step.node)} {first.move.reason}"
    if cause is not first.step:
        reason = f"{label(cause.node)} holds the batch {plan.batch}, so {reason}"
    if others := list(dict.fromkeys(f'"{hold.step.name}"' for hold in holds[1:])):
        named = listed(others) if len(others) < 4 else f"{', '.join(others[:3])} and others"
        reason += f"\nthe batch is also fixed in {count(len(others), 'later node')}: {named}"
    if run.faults:
        node, message = run.faults[0].step, f"at batch {batch}, {run.faults[0].message}"
    else:
        node, message = first.step, _silent_symptom(file, plan, first, run, batch)
    wanted = declared or '"dynamic"'
    rewrite = f"kit.fix({file.in_code}, batch={wanted})"
    suggestion = f"the graph was made for batch {plan.batch}. Rewrite it:  {rewrite}"
    finding = finding_at(node.node, CODE, message, cause=cause.node, reason=reason)
    return replace(finding, suggestion=suggestion, path=_path(Flow(run), cause, node))


def _silent_symptom(file: OnnxFile, plan: BatchPlan, first: Hold, run: Run, batch: int) -> str:
    start = f"batch {batch} runs with no error"
    harm = "merged" if first.step.op in ("Reshape", "Flatten") else "dropped"
    for port, got, right in zip(file.outputs, run.outputs, plan.outputs, strict=True):
        if right.axis is None:
            continue
        shape = list(right.shape)
        shape[right.axis] = right.size // plan.batch * batch
        if got.shape != tuple(shape):
            return (
                f'{start}, and samples are {harm}: "{port.name}" is {shape_text(got.shape)}, '
                f"not {shape_text(shape)}"
            )
    return f"{start}, and samples are {harm} on the way"


def _origin(hold: Hold) -> Step:
    """The node that repeats a constant for the batch, if the one that takes it isn't to blame."""
    for stretch in hold.move.stretches[:1]:
        name = hold.step.inputs[stretch.position]
        while (step := hold.program.producers.get(name)) and step.inputs:
            if step.op in _REPEATERS:
                return step
            if step.op not in ("Identity", "Cast", "Slice", "Split", "Transpose"):
                break
            name = step.inputs[0]
    return hold.step


def _path(flow: Flow, cause: Step, symptom: Step) -> list[str]:
    path = flow.path(cause, symptom) if symptom in flow.home else [cause.name]
    return list(dict.fromkeys((*path, symptom.name)))
