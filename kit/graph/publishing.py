"""Putting a finished ONNX file in place, so that a kill at any moment leaves one whole model."""

import itertools
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import onnx
from onnx.external_data_helper import uses_external_data

from kit.core.errors import KitError
from kit.core.files import check_destination, in_utf8, is_among
from kit.core.formats import CHECKPOINTS, Format, format_of
from kit.core.process import interrupts
from kit.graph.onnx_file import OnnxFile, beside, location_of
from kit.graph.walk import all_tensors


def check_model_destination(path: Path, sources: Collection[Path] = ()) -> None:
    """A slip must not put a graph in the place of a checkpoint, a script or a picture."""
    check_destination(path, sources)
    if is_among(weights := beside(path, f"{in_utf8(path.name)}.data"), sources):
        raise KitError(f"Writing {path} would destroy {weights.name}. Give another path.")
    if not path.exists():
        return
    kind, named_onnx = format_of(path), path.resolve().suffix.lower() == ".onnx"
    if kind in CHECKPOINTS or not (named_onnx or kind in (Format.ONNX, Format.EMPTY)):
        raise KitError(
            f"Writing {path} would destroy a file that is no ONNX model. Give another path."
        )


def publish_model(staged: Path, destination: Path) -> None:
    """`staged` is as `OnnxFile.save` wrote it. Its weights file, if any, is renamed to suit."""
    name = in_utf8(destination.name)
    earlier = {file for file in _weights_of(destination) if _is_named_for(file, destination)}
    split = _weights_of(staged)
    if not (earlier or split):
        staged.replace(destination)
        return
    # A graph that was copied or renamed still reads the weights under their old name.
    neighbours = (file for file in destination.parent.glob("*.onnx") if file != destination)
    in_use = {weights for file in neighbours for weights in _weights_of(file)}
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    free = (file for n in names if (file := beside(destination, f"{n}.data")) not in in_use)
    with interrupts.deferred():
        if split:
            final, spare = next(free), next(f for f in free if f not in earlier)
            _switch(staged, split.pop(), destination, final, spare if final in earlier else None)
            in_use.add(final)
        else:
            staged.replace(destination)
        for stale in earlier - in_use:
            with suppress(OSError):  # Windows keeps a file that is mapped
                stale.unlink()


def _switch(staged: Path, weights: Path, graph: Path, final: Path, spare: Path | None) -> None:
    """Two files can't be replaced at once. While `final` is, the graph reads `spare` instead."""
    finished = _reading(staged, final, "finished")
    if spare:
        interim = _reading(staged, spare, "interim")
        try:
            os.link(weights, twin := staged.with_name("twin"))
        except OSError:  # a file system without hard links
            shutil.copyfile(weights, twin)
        twin.replace(spare)
        interim.replace(graph)
    weights.replace(final)
    finished.replace(graph)
    if spare:
        spare.unlink()


def _reading(staged: Path, weights: Path, suffix: str) -> Path:
    """A copy of the graph that names another weights file."""
    model = onnx.ModelProto.FromString(staged.read_bytes())
    for entry in (entry for tensor in all_tensors(model) for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = in_utf8(weights.name)
    (copy := staged.with_name(f"graph.{suffix}")).write_bytes(model.SerializeToString())
    return copy


def _weights_of(path: Path) -> set[Path]:
    """The other files that a graph names. What is no ONNX model names none."""
    if not any(path.parent.glob("*.data")):
        return set()
    try:
        external = filter(uses_external_data, all_tensors(OnnxFile.open(path).model))
    except KitError:
        return set()
    locations = set(map(location_of, external)) - {in_utf8(path.name)}
    return {beside(path, location) for location in locations}


def _is_named_for(weights: Path, graph: Path) -> bool:
    prefix = beside(graph, f"{in_utf8(graph.name)}.").name
    here = weights.parent == graph.parent
    return here and weights.name.startswith(prefix) and weights.suffix == ".data"
