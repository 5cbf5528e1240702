"""Example inputs for an ONNX file, from what it declares and what the user gave."""

from typing import Any

import numpy as np

from kit.core.datafiles import fit_picture
from kit.core.errors import KitError
from kit.core.process.memory import require_dummy, require_memory
from kit.core.signature import Signature, TensorSpec
from kit.core.specs import InputSpec, match_names, parse_specs, shape_text, shapes_text
from kit.graph.onnx_file import OnnxFile, Port
from kit.graph.shapes.footprint import footprint_of, run_on
from kit.graph.shapes.propagation import ShapeEngine
from kit.graph.shapes.sizes import furthest_sizes, name_equal_axes
from kit.runtimes.dataflow import clues_in


def axis_names(port: Port) -> dict[int, str]:
    """The dynamic axes. An unnamed first axis is taken for the batch."""
    free = {a: dim for a, dim in enumerate(port.shape or ()) if not isinstance(dim, int)}
    return {a: dim or (f"{port.name}[{a}]" if a else "batch") for a, dim in free.items()}


def specs_for(file: OnnxFile, given: Any) -> dict[str, InputSpec]:
    if given is None:
        return {}
    specs = parse_specs(given.values if hasattr(given, "kwargs") else given)
    return match_names(specs, [port.name for port in file.inputs], file.path.name)


def signature_of(file: OnnxFile, given: Any = None) -> Signature:
    """The dynamic axes that `given` leaves open get sizes that the graph takes."""
    file = file.copy()
    if name_equal_axes(file, engine := ShapeEngine(file)):
        engine = ShapeEngine(file, engine)
    specs, ports = specs_for(file, given), file.inputs
    limits = {ports[i].name: c.rows or None for i, c in clues_in(file).items() if c.direct}
    sizes = sizes_given(file, specs)
    working = engine.inputs_at(furthest_sizes(engine, sizes))
    axes = ((port.name, *axis) for port in ports for axis in axis_names(port).items())
    sizes = {name: (working[port].shape or ())[axis] or 1 for port, axis, name in axes} | sizes
    shapes = {port.name: _shape(port, specs.get(port.name), sizes) for port in file.inputs}
    needed = footprint_of(run_on(engine, shapes)).bytes
    require_memory(needed, f"Running {file.path.name} on {shapes_text(shapes.values())}")
    rng, tensors = np.random.default_rng(1), []
    for port in file.inputs:
        spec = specs.get(port.name)
        example = _example(port, spec, shapes[port.name], limits.get(port.name), rng)
        tensor = TensorSpec(port.name, (), port.dtype, index_limit=limits.get(port.name))
        tensors.append(tensor.holding(example).freed(axis_names(port)))
    recorded = {i: t.recorded for i, t in enumerate(getattr(given, "tensors", ()))}
    return Signature(tensors).changed("recorded", recorded).with_usual_batch()


def sizes_given(file: OnnxFile, specs: dict[str, InputSpec]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for port in file.inputs:
        spec = specs.get(port.name)
        if spec and not spec.picture and len(spec.shape) == len(port.shape or ()):
            sizes |= {name: size for a, name in axis_names(port).items() if (size := spec.shape[a])}
    return sizes


def _shape(port: Port, spec: InputSpec | None, sizes: dict[str, int]) -> list[int]:
    if port.dtype in ("sequence", "map", "optional", "sparse_tensor", "?"):
        raise KitError(f"The input {port.name!r} is a {port.dtype}. Only tensors can be fed.")
    if spec is None and port.shape is None:
        raise KitError(f"The file gives {port.name!r} the shape {shape_text(None)}. Pass inputs=.")
    axes = axis_names(port)
    declared = enumerate(port.shape or ())
    shape = [sizes.get(axes[axis], 1) if axis in axes else int(dim or 0) for axis, dim in declared]
    if spec is None or spec.picture:
        return shape
    usual = shape if len(shape) == len(spec.shape) else [1] * len(spec.shape)
    return [other if size is None else size for size, other in zip(spec.shape, usual, strict=True)]


def _example(
    port: Port, spec: InputSpec | None, shape: list[int], limit: int | None, rng: Any
) -> np.ndarray:
    dtype = "object" if port.dtype == "string" else port.dtype
    if spec and spec.data is not None and not spec.picture:
        fits = np.can_cast(spec.data.dtype, dtype, "same_kind")
        return spec.data.astype(dtype) if fits else spec.data
    require_dummy(shape, 8)
    if spec and spec.data is not None:
        return fit_picture(spec.data, shape, dtype)
    if dtype == "object":
        return np.full(shape, "text", object)
    if "float" in dtype:
        return np.asarray(rng.random(shape, np.float32)).astype(dtype)
    if limit or dtype == "uint8":
        return np.asarray(rng.integers(0, limit or 256, shape)).astype(dtype)
    return np.ones(shape, dtype)
