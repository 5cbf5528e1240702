"""Stating the sizes of a file's inputs."""

from collections.abc import Mapping

from kit.batching.plan import layouts
from kit.core.errors import KitError
from kit.core.specs import InputSpec, shape_text
from kit.graph.onnx_file import OnnxFile
from kit.graph.walk import Dims, declare, dims_of, fed_inputs

Shapes = dict[str, tuple[int | None, ...]]


def split_batch(file: OnnxFile, specs: Mapping[str, InputSpec]) -> tuple[Shapes, int | None]:
    """The sizes asked for with the batch left open, and that batch."""
    shapes = {name: spec.shape for name, spec in specs.items() if not spec.picture}
    ranks = {port.name: len(port.shape or ()) for port in file.inputs}
    batches = set()
    for name, axis in next(layouts(file.inputs), {}).items():
        if name in shapes and len(shapes[name]) == ranks[name]:
            batches.add(shapes[name][axis])
            shapes[name] = (*shapes[name][:axis], None, *shapes[name][axis + 1 :])
    if len(known := sorted(filter(None, batches))) > 1:
        raise KitError(f"The inputs were given different batch sizes: {known}.")
    return shapes, known[0] if known else None


def restate_fixed_sizes(file: OnnxFile, shapes: Shapes) -> list[str]:
    """Change the sizes that the file fixes at other numbers. Dynamic axes stay."""
    wanted: dict[str, Dims] = {}
    for port in file.inputs:
        shape = shapes.get(port.name)
        if shape is not None and port.shape is not None:
            if len(shape) != len(port.shape):
                wanted[port.name] = shape
                continue
            pairs = zip(port.shape, shape, strict=True)
            wanted[port.name] = tuple(b if b and isinstance(a, int) else a for a, b in pairs)
    return _state(file, wanted)


def pin(file: OnnxFile, shapes: Shapes) -> list[str]:
    """Fix dynamic axes. A size given for a named axis holds for every input with that name."""
    ports, named = file.inputs, dict[str | int | None, int]()
    for port in ports:
        for dim, size in zip(port.shape or (), shapes.get(port.name, ()), strict=False):
            if size and isinstance(dim, str) and named.setdefault(dim, size) != size:
                raise KitError(f"The axis {dim!r} was given two sizes: {named[dim]} and {size}.")
    wanted: dict[str, Dims] = {}
    for port in ports:
        given = shapes.get(port.name)
        if port.shape is not None:
            pairs = zip(port.shape, given or (None,) * len(port.shape), strict=False)
            wanted[port.name] = tuple(
                dim if isinstance(dim, int) else size or named.get(dim, dim) for dim, size in pairs
            )
        elif given is not None:
            wanted[port.name] = given
    return _state(file, wanted)


def _state(file: OnnxFile, wanted: Mapping[str, Dims]) -> list[str]:
    changes = []
    for value in fed_inputs(file.model.graph):
        old, new = dims_of(value), wanted.get(value.name)
        if new is not None and new != old:
            declare(value, value.type.tensor_type.elem_type, new)
            changes.append(f'"{value.name}" is now {shape_text(new)}, was {shape_text(old)}')
    return changes
