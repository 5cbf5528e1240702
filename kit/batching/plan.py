"""Which axes are the batch, which batch the graph was made for, and where it holds that number."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, product
from typing import Any

from kit.batching.moves import PROBE, Axes, BatchPlan, Tracked
from kit.batching.unrolled import Unrolled, unrolled_loops
from kit.batching.walk import Walk, best_walk
from kit.graph.onnx_file import OnnxFile, Port
from kit.graph.shapes.facts import Fact
from kit.graph.shapes.flow import Flow
from kit.graph.shapes.program import Step
from kit.graph.shapes.propagation import Fault, Run, ShapeEngine, Shapes
from kit.graph.walk import declare, dims_of, fed_inputs

_BATCH_NAMES = (".*batch.*", "b|bs|bsz", "n")  # surest first
_HOLDING = ("shape", "sizes", "ends")  # the settings that may start with the batch
_TRIES = 8  # of batches
_MAX_LAYOUTS = 12


def is_batch_name(dim: Any) -> bool:
    return isinstance(dim, str) and bool(re.fullmatch("|".join(_BATCH_NAMES), dim, re.IGNORECASE))


def free_batch_axes(inputs: list[Port]) -> Axes:
    """The dynamic axes that are named most like a batch, or else those that lead."""
    dims = [
        (port.name, axis, dim)
        for port in inputs
        for axis, dim in enumerate(port.shape or ())
        # In 1 x N x 3, N counts points.
        if str(dim).lower() != "n" or not isinstance((port.shape or ())[0], int)
    ]
    for pattern in _BATCH_NAMES:
        if named := [item for item in dims if re.fullmatch(pattern, str(item[2]), re.IGNORECASE)]:
            return {name: axis for name, axis, _ in reversed(named)}
    leading = [(name, dim) for name, axis, dim in dims if axis == 0 and not isinstance(dim, int)]
    later = {name: axis for name, axis, dim in dims if dim and leading and dim == leading[0][1]}
    return later | {name: 0 for name, dim in leading if dim in (leading[0][1], None)}


def layouts(inputs: list[Port], is_recurrent: bool = False) -> Iterator[Axes]:
    """The ways in which the inputs may carry a batch, the most usual first."""
    free = free_batch_axes(inputs)
    shapes = {port.name: port.shape for port in inputs if port.shape}
    if not shapes:
        return
    main = max(shapes, key=lambda name: len(shapes[name]) > 1)
    names = [shapes[name][axis] for name, axis in free.items()]
    # Beside an image of batch 1, a list of N boxes is no batch.
    if main in free or any("batch" in str(name).lower() for name in names):
        yield free
        if any(map(is_batch_name, names)):
            return
    first = shapes[main]
    length_first = len(first) > 1 and (is_recurrent or first[0] != 1 == first[1])
    for place, size in enumerate(first[: 1 + length_first]):
        if isinstance(size, int):
            fit = {n: [a for a, dim in enumerate(s[:2]) if dim == size] for n, s in shapes.items()}
            choices = ([place] if name == main else [*fit[name], None] for name in shapes)
            for picked in islice(product(*choices), _MAX_LAYOUTS):
                yield {n: a for n, a in zip(shapes, picked, strict=True) if a is not None}


def with_size(shape: Sequence[Any] | None, axis: int | None, size: Any) -> tuple[Any, ...]:
    return tuple(size if at == axis else old for at, old in enumerate(shape or ()))


def batch_dims(file: OnnxFile, axes: Axes) -> list[int | str | None]:
    """What each input states for its batch."""
    return [(port.shape or ())[axes[port.name]] for port in file.inputs if port.name in axes]


def declared_batch(file: OnnxFile, axes: Axes) -> int | None:
    return size if axes and isinstance(size := batch_dims(file, axes)[0], int) else None


def declare_batch(file: OnnxFile, axes: Axes, size: int | str) -> None:
    for value in fed_inputs(file.model.graph):
        if value.name in axes:
            dims = with_size(dims_of(value), axes[value.name], size)
            declare(value, value.type.tensor_type.elem_type, dims)


def gives_declared(file: OnnxFile, shapes: list[Any]) -> bool:
    """Whether no output has a size other than the number that the file states for it."""
    return not any(
        isinstance(stated, int) and found is not None and stated != found
        for port, shape in zip(file.outputs, shapes, strict=True)
        for stated, found in zip(port.shape or (), shape or (), strict=False)
    )


class Planner:
    def __init__(self, file: OnnxFile, engine: ShapeEngine, shapes: Shapes) -> None:
        self.file, self.engine, self.shapes = file, engine, shapes

    def plan(self, axes: Axes) -> BatchPlan:
        declared = declared_batch(self.file, axes)
        if declared and self.is_consistent(axes, declared):
            return self._plan_at(axes, declared)
        plans, tried = [], dict[int, BatchPlan]()
        for batch in islice((n for n in self._batches(axes, declared) if n not in tried), _TRIES):
            plan = tried[batch] = self._plan_at(axes, batch)
            if not declared and plan.is_clean and not plan.holds:
                return plan
            if batch in (1, declared) or not plan.holds or _shows_batch(plan):
                plans.append(plan)
        return min(plans, key=self._badness)

    def run(self, axes: Axes, batch: int) -> Run:
        return self.engine.run(self._inputs_at(axes, batch))

    def is_consistent(self, axes: Axes, batch: int) -> bool:
        run = self.run(axes, batch)
        return not run.faults and gives_declared(self.file, [fact.shape for fact in run.outputs])

    def _inputs_at(self, axes: Axes, batch: int) -> dict[str, Fact]:
        shapes = {n: with_size(shape, axes.get(n), batch) for n, shape in self.shapes.items()}
        return self.engine.inputs_at({}, shapes)

    def _plan_at(self, axes: Axes, batch: int) -> BatchPlan:
        program = self.engine.program
        base, probe = self._inputs_at(axes, batch), self._inputs_at(axes, batch * PROBE)
        inputs = [Tracked(base[n], probe[n], axes.get(n), 1, True) for n in program.inputs]
        names = {dim for dim in batch_dims(self.file, axes) if isinstance(dim, str)}

        def plan_with(loops: dict[Step, Unrolled]) -> BatchPlan:
            walk = partial(Walk, axes, batch, operators=self.engine.operators, loops=loops)
            return best_walk(lambda picks: walk(picks=picks).through(program, inputs, names))

        plan = plan_with({})
        if not plan.is_clean and (loops := unrolled_loops(self.engine.run(base), batch)):
            return min(plan, plan_with(loops), key=self._badness)
        return plan

    def _batches(self, axes: Axes, declared: int | None) -> Iterator[int]:
        """Those that the graph may have been made for. At 2, no axis of size 1 is mistaken."""
        yield from (declared, 1, 2) if declared else (2, 1)
        leading = [port.shape[0] for port in self.file.outputs if port.shape]
        yield from (size for size in leading if isinstance(size, int) and size > 0)
        probed = self.run(axes, PROBE)
        # An output that stays at a small size whatever the batch is was made for that many samples.
        rows = (size for fact in probed.outputs for size in (fact.shape or ())[:1])
        yield from (size for size in rows if size and size < PROBE)
        run = self.run(axes, 1)
        for fault in (run.faults or probed.faults)[:1]:
            yield from _batches_behind(fault)
        for step, home in Flow(run).home.items():
            lists = (step.setting(name, home.of(step.inputs)) for name in _HOLDING)
            firsts = (numbers[0] for numbers in lists if numbers)
            yield from (n for n in firsts if type(n) is int and 0 < n <= 4096)

    def _badness(self, plan: BatchPlan) -> tuple[Any, ...]:
        outputs = plan.outputs
        unknown = sum(value.base.shape is None for value in outputs)
        return (
            (bool(plan.base_faults), unknown),
            len(plan.places_of("crash")),
            len(plan.places_of("output", "spoilt")),
            len(plan.places_of("mixing")),
            not gives_declared(self.file, [(None, *value.shape[1:]) for value in outputs]),
            sum(value.size != plan.batch for value in outputs),
            not gives_declared(self.file, [value.base.shape for value in outputs]),
            len(plan.holds),
        )


def _batches_behind(fault: Fault) -> Iterator[int]:
    """The batches that would explain a fault, met at batch 1 or at a prime."""
    first, *others = fault.inputs or [Fact()]
    for other in others:
        wanted = math.prod(other.numbers or ()) if fault.step.op == "Reshape" else 0
        if first.elements and wanted > 0 and wanted % first.elements == 0:
            yield wanted // first.elements
    for fact in (*others[::-1], first):
        numbers = (fact.value or fact.shape or ())[:2]
        yield from (n for n in numbers if type(n) is int and n > 0)


def _shows_batch(plan: BatchPlan) -> bool:
    """Sizes can divide by chance. The batch itself has to appear where it is said to be held."""
    return any(hold.output.size == plan.batch for hold in plan.holds) or (
        plan.is_clean and all(value.size == plan.batch for value in plan.outputs)
    )
