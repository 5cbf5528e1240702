"""What a model or a file takes: the one description of its inputs.

Probing, typed shapes and files each make a `Signature`. Trials, exporters and widgets read it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal

import numpy as np

from kit.core.datafiles import channel_axis
from kit.core.specs import shape_text

Shape = tuple[int, ...]
MASK_FILL = -1e4  # and below: what models put where a mask says no
_SMALLEST_PICTURE = 32


class Role(StrEnum):
    IMAGE = "image"
    TOKEN_IDS = "token ids"  # rows of a table in the model
    MASK = "mask"
    INDEX = "index"  # places in another input
    STATE = "state"  # what an earlier call returned
    PLAIN = "plain"


@dataclass(frozen=True)
class Axis:
    # What probing found. An axis that wasn't probed has no name.
    name: str = ""
    kind: Literal["free", "fixed", "rule", "unknown"] = "unknown"
    why: str = ""
    least: int = 1
    most: int | None = None
    step: int = 1
    symbol: str = ""  # its name in a file, if it is dynamic there
    # How much it grows for each step of other dynamic axes. total = past + new has 1 for both.
    follows: Mapping[str, float] = field(default_factory=dict)

    def takes(self, size: int, example: int) -> bool:
        return self.least <= size <= (self.most or size) and (size - example) % self.step == 0


@dataclass(frozen=True, eq=False)
class TensorSpec:
    name: str
    shape: Shape  # of the example
    dtype: str
    batch_axis: int | None = None
    index_limit: int | None = None  # its integers stay below this
    scale: int = 1  # 255 for an image that the model itself divides down
    axes: tuple[Axis, ...] = ()  # empty until it is probed, or an axis is made dynamic
    role: Role = Role.PLAIN
    index_start: int = 0  # where its integers start, if they are limited
    special: tuple[Any, ...] = ()  # values that the model treats apart, such as a padding id
    example: np.ndarray = field(
        default_factory=lambda: np.empty(0), repr=False, metadata={"json": False}
    )
    recorded: tuple[np.ndarray, ...] = field(default=(), repr=False, metadata={"json": False})

    @property
    def is_float(self) -> bool:
        return "float" in self.example.dtype.name

    @property
    def dynamic(self) -> dict[int, str]:
        return {index: axis.symbol for index, axis in enumerate(self.axes) if axis.symbol}

    @property
    def axis_names(self) -> list[str]:
        """As probing named them, or else as they usually are with the batch first."""
        if any(axis.name for axis in self.axes):
            return [axis.name for axis in self.axes]
        return replace(self, batch_axis=0 if self.shape else None).usual_names

    @property
    def usual_names(self) -> list[str]:
        """The usual names for the axes of such a tensor."""
        rest = [size for axis, size in enumerate(self.shape) if axis != self.batch_axis]
        if "float" not in self.dtype and self.dtype != "uint8" and len(rest) == 1:
            names = ["sequence"]
        elif len(rest) == 3:
            last = channel_axis(rest) == -1
            names = ["height", "width", "channels"] if last else ["channels", "height", "width"]
        elif len(rest) == 4:
            lead = ["frames", "channels"] if rest[1] == 3 != rest[0] else ["channels", "depth"]
            names = [*lead, "height", "width"]
        else:
            names = {1: ["features"], 2: ["sequence", "features"]}.get(len(rest), [])
        names = names or [f"axis{axis}" for axis in range(len(rest))]
        if self.batch_axis is not None:
            names.insert(self.batch_axis, "batch")
        return names

    def shape_at(self, sizes: Mapping[str, int]) -> Shape:
        dynamic = self.dynamic
        return tuple(sizes.get(dynamic.get(a, ""), size) for a, size in enumerate(self.shape))

    def freed(self, symbols: Mapping[int, str]) -> "TensorSpec":
        """With these axes dynamic, and no others."""
        axes = self.axes if len(self.axes) == len(self.shape) else (Axis(),) * len(self.shape)
        named = (replace(axis, symbol=symbols.get(a, "")) for a, axis in enumerate(axes))
        return replace(self, axes=tuple(named)) if symbols or self.axes else self

    def holding(self, example: np.ndarray) -> "TensorSpec":
        """With this example, and the role that its numbers suggest."""
        spec = replace(self, example=example, shape=example.shape)
        return replace(spec, role=spec._likely_role()) if self.role == Role.PLAIN else spec

    def _likely_role(self) -> Role:
        example = self.example
        if self.index_limit:
            return Role.TOKEN_IDS
        if example.dtype.kind in "OSU" or not example.size:
            return Role.PLAIN
        if example.dtype == bool or self._holds_a_mask():
            return Role.MASK
        pixels = self.is_float or example.dtype == np.uint8
        is_one_sequence = len(self.shape) == 3 and self.shape[0] == 1
        if pixels and channel_axis(self.shape) is not None and not is_one_sequence:
            return Role.IMAGE if sorted(self.shape)[-2] >= _SMALLEST_PICTURE else Role.PLAIN
        return Role.PLAIN

    def _holds_a_mask(self) -> bool:
        ones, zeros = self.example == 1, self.example == 0
        if self.is_float:  # all ones is a dummy. A mask that is added has 0 and a large negative.
            other = self.example == self.example.min() if self.example.min() <= MASK_FILL else ones
            return bool(zeros.any() and other.any() and (zeros | other).all() and zeros.size > 3)
        if not (ones.any() and (ones | zeros).all()):
            return False
        return bool(zeros.any()) or self.example.ndim > 1  # a lone 1 is a length or a step

    def __str__(self) -> str:
        return f"{self.name}: {shape_text(self.shape)}, {self.dtype}"


class Signature(tuple[TensorSpec, ...]):
    """The tensors, in the order in which they are fed."""

    __slots__ = ()

    @property
    def names(self) -> list[str]:
        return [tensor.name for tensor in self]

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(tensor.shape for tensor in self)

    @property
    def examples(self) -> list[np.ndarray]:
        return [tensor.example for tensor in self]

    @property
    def recorded(self) -> list[list[np.ndarray]]:
        """The arrays of each real call that was recorded, and that the dynamic axes allow."""
        calls = map(list, zip(*(tensor.recorded for tensor in self), strict=False))
        pairs = ((call, [array.shape for array in call]) for call in calls)
        return [call for call, shapes in pairs if self.shapes_at(self.sizes_in(shapes)) == shapes]

    @property
    def sizes(self) -> dict[str, int]:
        """Of each dynamic axis, in the example."""
        return self.sizes_in(self.shapes)

    @property
    def batch(self) -> str | None:
        """The name of the dynamic axis that counts the samples."""
        batches = (t.dynamic.get(t.batch_axis) for t in self if t.batch_axis is not None)
        return next(filter(None, batches), None)

    def sizes_in(self, shapes: Iterable[Sequence[int]]) -> dict[str, int]:
        pairs = zip(self, shapes, strict=True)
        return {name: shape[a] for tensor, shape in pairs for a, name in tensor.dynamic.items()}

    def shapes_at(self, sizes: Mapping[str, int]) -> list[Shape]:
        return [tensor.shape_at(sizes) for tensor in self]

    def takes(self, name: str, size: int) -> bool:
        """Whether a dynamic axis may have this size, as far as its limits are known."""
        axes = (axis for tensor in self for axis in tensor.axes if axis.symbol == name)
        return all(axis.takes(size, self.sizes[name]) for axis in axes)

    def followers(self, name: str) -> dict[str, float]:
        return {a.symbol: a.follows[name] for t in self for a in t.axes if name in a.follows}

    def moved(self, sizes: Mapping[str, int], changes: Mapping[str, int]) -> dict[str, int]:
        """`sizes` with some changed, and with the axes that follow those changed as well."""
        moved, led = dict(sizes), {axis.symbol for t in self for axis in t.axes if axis.follows}
        for name, size in changes.items():
            if name in led and not self.followers(name):  # it has no size of its own
                continue
            for axis, factor in ({name: 1.0} | self.followers(name)).items():
                moved[axis] += round(factor * (size - sizes[name]))
        return moved

    def relating(self, follower: str, leader: str, factor: float) -> "Signature":
        def related(axis: Axis) -> Axis:
            is_it = axis.symbol == follower
            return replace(axis, follows={**axis.follows, leader: factor}) if is_it else axis

        return Signature(replace(t, axes=tuple(map(related, t.axes))) for t in self)

    def freed(self, axes: Iterable[Mapping[int, str]] | None) -> "Signature":
        """With each tensor's `axes` dynamic. None fixes them all."""
        pairs = zip(self, [{}] * len(self) if axes is None else axes, strict=True)
        return Signature(tensor.freed(symbols) for tensor, symbols in pairs)

    def changed(self, attribute: str, values: Mapping[int, Any]) -> "Signature":
        """With one attribute replaced in the tensors at some places."""
        return Signature(
            replace(tensor, **{attribute: values[index]}) if index in values else tensor
            for index, tensor in enumerate(self)
        )

    def with_usual_batch(self) -> "Signature":
        """For a file: the batch is the axis that is called so, or else a dynamic first axis."""
        named = [name for name in self.sizes if "batch" in name.lower()]
        batch = next(iter(named + [t.dynamic[0] for t in self if 0 in t.dynamic]), None)
        places = (next((a for a, n in t.dynamic.items() if n == batch), None) for t in self)
        return self.changed("batch_axis", dict(enumerate(places)))

    def __str__(self) -> str:
        return "; ".join(map(str, self))
