"""Dynamic axes of different inputs that are one size, though the file doesn't say so."""

from kit.graph.onnx_file import OnnxFile
from kit.graph.shapes.propagation import ShapeEngine
from kit.graph.walk import dims_of, fed_inputs

_ODD_SIZES = (7, 11)  # which no weight is likely to have
_MAX_GROUPS = 8  # that an axis is tried against


def name_equal_axes(file: OnnxFile, engine: ShapeEngine) -> bool:
    """Gives such axes one name in `file.model`, and says whether there were any."""
    ports = {value.name: value for value in fed_inputs(file.model.graph)}
    stated = {dim for value in ports.values() for dim in dims_of(value) or ()}

    def may_tie(one: str, other: str) -> bool:
        """Two named lengths, or two that lead, get the same size anyway."""
        places = engine.axes[one], engine.axes[other]
        leading = {at[0][1] == 0 for at in places}
        apart = dict(places[0]).keys().isdisjoint(dict(places[1]))
        return apart and (len(leading) > 1 or not {one, other} <= stated)

    groups: dict[str, list[str]] = {}
    for name in sorted(engine.axes, key=lambda name: name not in stated):
        near = [first for first in groups if may_tie(first, name)][:_MAX_GROUPS]
        first = next((first for first in near if _must_be_equal(engine, first, name)), name)
        groups.setdefault(first, []).append(name)
    tied = {first: names for first, names in groups.items() if len(names) > 1}
    for first, names in tied.items():
        for port, axis in (place for name in names for place in engine.axes[name]):
            ports[port].type.tensor_type.shape.dim[axis].dim_param = first
    return bool(tied)


def _must_be_equal(engine: ShapeEngine, one: str, other: str) -> bool:
    """Some node fails whenever they differ, and only then. All other axes are left unknown."""

    def failing(a: int, b: int) -> set[str]:
        run = engine.run(engine.inputs_at({one: a, other: b}))
        return {fault.step.name for fault in run.faults}

    a, b = _ODD_SIZES
    apart = failing(a, b)
    return bool(apart and (apart & failing(b, a)) - failing(a, a) - failing(b, b))
