"""`trace_shapes`: every layer's shape at one size of input, and which sizes work."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kit.core.errors import KitError
from kit.core.process.quiet import captured
from kit.core.specs import shapes_text
from kit.models.calling.arguments import Arguments
from kit.models.calling.borrowing import borrowed, unwrap
from kit.models.calling.tracer import Failure, LayerShapes, Shape, Trace, Tracer
from kit.models.probing.example import form_of, plain_form
from kit.models.probing.inference import TIME_LIMIT, TRIES_TO_EXPLAIN, find_inputs
from kit.models.probing.size_search import OutOfTime, Shapes, SizeSearch, resized
from kit.models.tracing.formulas import Formulas, settings_of
from kit.render.blocks import Block, Fields, Table, Verdict, count, listed, megabytes
from kit.render.calls import recorded
from kit.render.figures import BLUE, INK, RED, Figure, new_figure
from kit.render.result import NOT_JSON, Result

_FORMULA_SECONDS = 6.0  # of computing; then each size is traced by a call instead


@recorded
def trace_shapes(model: Any, inputs: Any = None) -> "ShapeTrace":
    """Each layer's shapes, parameters and activation memory, or where and why the input fails."""
    with borrowed(model) as module:
        if plain := plain_form(module, inputs):  # the usual case, which takes one trace
            sizer = Sizer(module, plain)
            if not (trace := sizer.tracer.trace(plain.shapes)).failure:
                return sizer.described(plain.shapes, trace)
        form = form_of(module, inputs)
        return Sizer(module, form).trace(form.shapes)


class Sizer:
    """One model and one form of input, traced at one size after another."""

    def __init__(self, model: Any, form: Arguments) -> None:
        self.tracer = Tracer(unwrap(model), form)
        self.names = [info.name for info in form.tensors]
        self._ran: Shapes | None = None
        self._formulas: list[Formulas] = []
        self._settings: list[Any] = []  # of the model, when those were found

    def find_formulas(self, shapes: Shapes) -> None:
        """Make later traces quick. torch takes a size of 1 for a constant, so 2 is traced too."""
        places = [(i, t.batch_axis or 0) for i, t in enumerate(self.tracer.form.tensors) if t.shape]
        more = resized(shapes, [(i, axis) for i, axis in places if shapes[i][axis] == 1], 2)
        deadline = time.thread_time() + _FORMULA_SECONDS
        with borrowed(self.tracer.model), captured():
            starts = dict.fromkeys([shapes, more])
            self._formulas = [Formulas(self.tracer, start, deadline) for start in starts]
        self._settings = settings_of(self.tracer.model)

    def trace(self, shapes: Sequence[Shape]) -> "ShapeTrace":
        shapes = tuple(map(tuple, shapes))
        if self._formulas and self._settings == settings_of(self.tracer.model):
            for trace in filter(None, (formulas.at(shapes) for formulas in self._formulas)):
                return self.described(shapes, trace)
        with borrowed(self.tracer.model):
            return self.described(shapes, self.tracer.trace(shapes))

    def described(self, shapes: Shapes, trace: Trace) -> "ShapeTrace":
        result = ShapeTrace(
            "failed" if trace.failure else "passed",
            dict(zip(self.names, shapes, strict=True)),
            trace.layers,
            trace.outputs,
            trace.failure,
            on_meta=self.tracer.on_meta,
            sizer=self,
        )
        if not trace.failure:
            self._ran = shapes
            return result
        working = self._ran
        if working is None and self._found:
            if (
                len(self._found.tensors) == len(shapes)
                and not self.tracer.trace(self._found.shapes).failure
            ):
                working = self._found.shapes
            else:
                result.wants = self._found.as_python()
        search = SizeSearch(self.tracer, time.monotonic() + TIME_LIMIT)
        try:
            nearest = search.nearest(shapes, working) if working else []
        except OutOfTime:
            nearest, result.note = [working or ()], "The time to look for nearer sizes ran out."
        result.nearest = [dict(zip(self.names, other, strict=True)) for other in nearest]
        return result

    @cached_property
    def _found(self) -> Arguments | None:
        with suppress(KitError):
            return find_inputs(self.tracer.model, tries=TRIES_TO_EXPLAIN)
        return None

    def places(self, axis: str | int | Sequence[str | int]) -> list[tuple[int, int]]:
        """The (input, axis) pairs meant by names such as "height", or by the first input's axes."""
        wanted = [axis] if isinstance(axis, str | int) else list(axis)
        names = [info.axis_names for info in self.tracer.form.tensors]
        wanted = [
            names[0][a] if isinstance(a, int) and abs(a + 0.5) < len(names[0]) else a
            for a in wanted
        ]
        if unknown := [a for a in wanted if all(a not in own for own in names)]:
            raise KitError(f"There is no axis {unknown[0]!r}. The axes are: {', '.join(names[0])}.")
        axes = ((i, a) for i, own in enumerate(names) for a in range(len(own)))
        return [(index, axis) for index, axis in axes if names[index][axis] in wanted]


@dataclass(repr=False, eq=False)
class ShapeTrace(Result):
    inputs: dict[str, Shape]
    layers: list[LayerShapes]  # those that ran, in the order in which they finished
    outputs: list[Shape]
    failure: Failure | None
    on_meta: bool  # False if the model needed real values
    sizer: Sizer = field(metadata=NOT_JSON)
    nearest: list[dict[str, Shape]] = field(default_factory=list)  # inputs that work
    wants: str = ""  # a call that works, when the fault is in the input's structure
    note: str = ""

    def sizes_that_work(
        self, axis: str | int | Sequence[str | int] = -1, sizes: Iterable[int] | None = None
    ) -> dict[int, bool]:
        """Whether the model runs at each of `sizes` on `axis`. Other axes keep working sizes."""
        places = self.sizer.places(axis)
        now = list(self.inputs.values())[places[0][0]][places[0][1]]
        base = tuple((self.nearest[0] if self.nearest else self.inputs).values())
        tracer = self.sizer.tracer
        with borrowed(tracer.model):
            return {
                size: not tracer.trace(resized(base, places, size)).failure
                for size in (range(max(1, now - 32), now + 33) if sizes is None else sizes)
            }

    def plot(
        self, axis: str | int | Sequence[str | int] = -1, sizes: Iterable[int] | None = None
    ) -> Figure:
        """A strip that shows which sizes of `axis` work."""
        from matplotlib.ticker import MaxNLocator

        index, position = self.sizer.places(axis)[0]
        named = [axis] if isinstance(axis, str | int) else axis
        label = f"axis {position}" if isinstance(axis, int) else listed(named)
        now = list(self.inputs.values())[index][position]
        works = self.sizes_that_work(axis, sizes)
        good = [size for size, ok in works.items() if ok]
        bad = [size for size, ok in works.items() if not ok]
        with new_figure(9.5, 1.7) as figure:
            axes = figure.subplots()
            axes.scatter(good, [1] * len(good), color=BLUE, s=26)
            axes.scatter(bad, [0] * len(bad), color=RED, s=18, marker="x", linewidths=1)
            axes.axvline(now, color=INK, linestyle=":", label=f"now: {now}")
            axes.set(title="Which sizes work", xlabel=label, ylim=(-0.6, 1.6))
            axes.set_yticks([0, 1], ["fails", "works"])
            if 1 < len(good) <= 20 and bad:
                axes.set_xticks(good)
            else:
                axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            figure.legend(loc="outside upper right", fontsize=8)
        return figure

    def summary(self) -> list[Block]:
        given, failure = shapes_text(self.inputs.values()), self.failure
        if failure is None:
            parameters = sum({layer.name: layer.parameters for layer in self.layers}.values())
            memory = megabytes(sum(layer.activation_bytes for layer in self.layers))
            totals = f"{count(parameters, 'parameter')}, {memory} of activations"
            return [Verdict(self.status, f"{given} gives {shapes_text(self.outputs)}. {totals}.")]
        place = f"in {failure.layer}" if failure.layer else "in forward"
        fields: list[tuple[str, object]] = [
            ("error", failure.reason),
            ("at", failure.source),
            (f"{failure.operation or 'it'} got", shapes_text(failure.operands)),
            ("works", listed([shapes_text(other.values()) for other in self.nearest], "or")),
            ("wants", self.wants),
            ("note", self.note),
        ]
        headline = f"{given} fails {place}, after {count(len(self.layers), 'layer')}."
        return [Verdict(self.status, headline), Fields(fields)]

    def table(self) -> Table:
        rows = [
            (
                layer.name or "(model)",
                layer.kind,
                shapes_text(layer.inputs),
                shapes_text(layer.outputs),
                f"{layer.parameters:,}",
                megabytes(layer.activation_bytes) if layer.activation_bytes else "in place",
            )
            for layer in self.layers
        ]
        return Table(["layer", "type", "input", "output", "parameters", "activations"], rows)

    def blocks(self) -> list[Block]:
        return self.summary() + ([self.table()] if self.layers else [])
