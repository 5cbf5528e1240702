"""Putting a finished ONNX file in place, so that a kill at any moment leaves one whole model."""

import itertools
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import onnx
from onnx.external_data_helper import uses_external_data

from kit.core import files
from kit.core.errors import KitError
from kit.core.files import Format, format_of, in_utf8, is_among, put_in_place
from kit.core.process import interrupts
from kit.graph.onnx_file import OnnxFile, beside, location_of
from kit.graph.walk import all_tensors


def check_model_destination(path: Path, sources: Collection[Path] = ()) -> None:
    """A slip must not put a graph in the place of a checkpoint, a script or a picture."""
    files.check_destination(path, sources)
    if is_among(weights := beside(path, f"{in_utf8(path.name)}.data"), sources):
        raise KitError(f"Writing {path} would destroy {weights.name}. Give another path.")
    if not path.exists():
        return
    kind, named_onnx = format_of(path), path.resolve().suffix.lower() == ".onnx"
    if kind in files.CHECKPOINTS or not (named_onnx or kind in (Format.ONNX, Format.EMPTY)):
        raise KitError(
            f"Writing {path} would destroy a file that is no ONNX model. Give another path."
        )


def publish_model(staged: Path, destination: Path) -> None:
    """`staged` is as `OnnxFile.save` wrote it. Its weights file, if any, is renamed to suit."""
    name = in_utf8(destination.name)
    # Opening a graph takes time, and without a weights file near it there is nothing to lose.
    named = _weights_of(destination) if any(destination.parent.glob("*.data")) else ()
    earlier = {file for file in named if _is_named_for(file, destination)}
    split = _weights_of(staged) if any(staged.parent.glob("*.data")) else set()
    if not (earlier or split):
        put_in_place(staged, destination)
        return
    # A graph that was copied or renamed still reads the weights under their old name.
    read = [weights for graph in _graphs_near(destination) for weights in _weights_of(graph)]
    in_use = {file for file in destination.parent.glob("*.data") if is_among(file, read)}
    here = (file for file in read if file.absolute().parent == destination.absolute().parent)
    in_use |= {destination.with_name(file.name) for file in here}  # even if it is missing now
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    free = (file for n in names if (file := beside(destination, f"{n}.data")) not in in_use)
    with interrupts.deferred():
        if split:
            final, spare = next(free), next(f for f in free if f not in earlier)
            _switch(staged, split.pop(), destination, final, spare if final in earlier else None)
            in_use.add(final)
        else:
            put_in_place(staged, destination)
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
        put_in_place(twin, spare, like=final)
        put_in_place(interim, graph)
    put_in_place(weights, final, like=graph)
    put_in_place(finished, graph)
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


def _graphs_near(destination: Path) -> Iterator[Path]:
    """The other files that may read weights in this folder: any in it, and graphs above it."""
    folder = destination.absolute().parent
    above = (file for parent in folder.parents for file in parent.glob("*.[oO][nN][nN][xX]*"))
    for file in itertools.chain(folder.iterdir(), above):
        with suppress(OSError):
            other = file != folder / destination.name and file.is_file()
            if other and (file.suffix == ".onnx" or format_of(file) is Format.ONNX):
                yield file


def _weights_of(path: Path) -> set[Path]:
    """The other files that a graph names. What is no ONNX model names none."""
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
