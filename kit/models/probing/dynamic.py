"""Reading the `dynamic` argument: which axes of which inputs may change."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kit.core.errors import KitError
from kit.models.calling import trees
from kit.models.calling.inputs import TensorInfo
from kit.models.probing.axes import axis_names
from kit.models.probing.batch import batch_axes, is_lone_picture
from kit.models.probing.example import Example, NamedAxes


def dynamic_axes(example: Example, dynamic: Any) -> tuple[list[dict[int, str]], str | None]:
    """Each input's dynamic axes by name, and the name that stands for the batch."""
    infos = example.inputs.tensors
    if dynamic is None or dynamic is False:
        return [{} for _ in infos], None
    if not isinstance(dynamic, Mapping) and dynamic not in ("batch", True):
        raise KitError(
            f'dynamic is None, "batch" or like {{"x": {{0: "batch"}}}}, not {dynamic!r}.'
        )
    batch = batch_axes(example.runner)
    for info, axis in zip(infos, batch, strict=True):
        info.batch_axis = axis
    if isinstance(dynamic, Mapping):
        axes = _from_mapping(example, dynamic)
    else:
        axes = [{} if axis is None else {axis: "batch"} for axis in batch]
        _free_lone_pictures(example, axes)
    for info, named in zip(infos, axes, strict=True):
        named.update(example.named_axes.get(info.name, {}))
    names = [named[axis] for named, axis in zip(axes, batch, strict=True) if axis in named]
    if names and not isinstance(dynamic, Mapping):  # one input's N is every input's batch
        chosen = next((name for name in names if name != "batch"), "batch")
        axes = [{a: chosen if n == "batch" else n for a, n in named.items()} for named in axes]
        names = [chosen]
    _require_one_size_per_name(infos, axes)
    return axes, next(iter(names), None)


def _free_lone_pictures(example: Example, axes: list[dict[int, str]]) -> None:
    """Images come in a list because their sizes differ, so free those if the model agrees."""
    found = list(trees.leaves((example.inputs.args, example.inputs.kwargs)))
    lone = [index for index, leaf in enumerate(found) if is_lone_picture(*leaf)]
    if len(lone) != 1:
        return
    names = axis_names(example.inputs.tensors[lone[0]])
    sides = {axis: name for axis, name in enumerate(names) if name != "channels"}
    tensors = [tensor.clone() for tensor in example.inputs.values]
    picture = tensors[lone[0]]
    shape = [size + 32 * (axis in sides) for axis, size in enumerate(picture.shape)]
    tensors[lone[0]] = picture.new_ones(shape)
    with suppress(KitError):
        example.runner.call(tensors)
        axes[lone[0]] = sides


def _from_mapping(example: Example, dynamic: Mapping) -> list[dict[int, str]]:
    infos = {info.name: info for info in example.inputs.tensors}
    if all(isinstance(key, int) for key in dynamic):
        dynamic = {
            name: {
                axis: label
                for axis, label in dynamic.items()
                if axis < len(info.shape) or len(infos) == 1
            }
            for name, info in infos.items()
        }
    axes: NamedAxes = {name: {} for name in infos}
    for name, wanted in dynamic.items():
        if name not in infos:
            if (
                name in example.runner.output_names
            ):  # as in torch's dynamic_axes; they follow anyway
                continue
            raise KitError(f"dynamic names {name!r}, and the inputs are: {', '.join(infos)}.")
        rank, usual = len(infos[name].shape), axis_names(infos[name])
        wanted = wanted if isinstance(wanted, Mapping | list | tuple) else [wanted]
        for axis in wanted:
            if not isinstance(axis, int) or not -rank <= axis < rank:
                raise KitError(f"{name} has axes 0 to {rank - 1}, so {axis!r} can't be dynamic.")
            axes[name][axis % rank] = (
                str(wanted[axis]) if isinstance(wanted, Mapping) else usual[axis]
            )
    return list(axes.values())


def _require_one_size_per_name(infos: list[TensorInfo], axes: list[dict[int, str]]) -> None:
    sizes: dict[str, int] = {}
    for info, named in zip(infos, axes, strict=True):
        for axis, name in named.items():
            if sizes.setdefault(name, info.shape[axis]) != info.shape[axis]:
                raise KitError(
                    f"The axis {name!r} is {sizes[name]} in one place and {info.shape[axis]} in "
                    f"{info.name}. Axes that may differ need different names."
                )
