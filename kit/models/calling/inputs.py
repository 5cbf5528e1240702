"""The arguments that a model is called with, and what is known about each tensor in them."""

import inspect
import keyword
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from kit.core.process.memory import require_dummy
from kit.core.specs import shape_text
from kit.models.calling import trees
from kit.models.calling.borrowing import parameters_of
from kit.render.blocks import Block, Code, Note, Table, Verdict
from kit.render.result import NOT_JSON, Result, Status


@dataclass
class Axis:
    name: str
    kind: Literal["free", "fixed", "rule", "unknown"]
    why: str


@dataclass
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    dtype: str
    batch_axis: int | None = None
    index_limit: int | None = None  # its integers must be below this
    scale: int = 1  # 255 for an image that the model itself divides down
    axes: list[Axis] = field(default_factory=list)  # empty unless the model was probed

    def dummy(self, shape: Sequence[int] | None = None) -> torch.Tensor:
        tensor = make_tensor(self.shape if shape is None else shape, self.dtype, self.index_limit)
        return tensor * self.scale if self.scale != 1 and tensor.is_floating_point() else tensor


@dataclass(repr=False, eq=False)
class Inputs(Result):
    """`model(*inputs.args, **inputs.kwargs)` runs."""

    status: Status = field(default="passed", kw_only=True)
    args: tuple[Any, ...] = field(default=(), metadata=NOT_JSON)
    kwargs: dict[str, Any] = field(default_factory=dict, metadata=NOT_JSON)
    tensors: list[TensorInfo] = field(default_factory=list)
    call: str = ""  # the call as Python

    @classmethod
    def of(cls, model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> "Inputs":
        """Name the tensors after `forward`'s parameters and the keys of dicts."""
        named = dict(zip(_argument_names(model, len(args)), args, strict=True)) | kwargs
        found = list(trees.leaves(named))
        names = trees.names_for([path for path, _ in found], "input")
        tensors = [
            TensorInfo(name, tuple(tensor.shape), dtype_name(tensor.dtype))
            for name, (_, tensor) in zip(names, found, strict=True)
        ]
        return cls(tuple(args), dict(kwargs), tensors)

    @property
    def values(self) -> list[torch.Tensor]:
        return [tensor for _, tensor in trees.leaves((self.args, self.kwargs))]

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(info.shape for info in self.tensors)

    def dummies(self) -> list[torch.Tensor]:
        """New tensors of the right shapes, types and ranges."""
        pairs = zip(self.tensors, self.values, strict=True)
        return [info.dummy().to(like.device) for info, like in pairs]

    def arguments_with(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple, dict[str, Any]]:
        """The same structure around other tensors."""
        supply = iter(tensors)
        return trees.map_tensors((self.args, self.kwargs), lambda _: next(supply))

    def as_python(self) -> str:
        infos = iter(self.tensors)
        args, kwargs = trees.map_tensors((self.args, self.kwargs), lambda _: _Maker(next(infos)))
        words = list(map(repr, args))
        for key, value in kwargs.items():
            is_name = key.isidentifier() and not keyword.iskeyword(key)
            words.append(f"{key}={value!r}" if is_name else f"**{{{key!r}: {value!r}}}")
        return f"model({', '.join(words)})"

    def blocks(self) -> list[Block]:
        takes = "; ".join(f"{t.name}: {shape_text(t.shape)}, {t.dtype}" for t in self.tensors)
        rows = [
            (tensor.name, f"{index} ({axis.name})", tensor.shape[index], axis.kind, axis.why)
            for tensor in self.tensors
            for index, axis in enumerate(tensor.axes)
        ]
        ranges = [
            Note(f"{tensor.name} holds indices from 0 to {tensor.index_limit - 1:,}.")
            for tensor in self.tensors
            if tensor.index_limit
        ]
        table = [Table(["input", "axis", "size", "kind", "why"], rows)] if rows else []
        verdict = Verdict(self.status, f"The model takes {takes or 'no tensors'}.")
        return [verdict, Code(self.call or self.as_python()), *table, *ranges]


class _Maker:
    """Prints as the code that makes a tensor."""

    def __init__(self, info: TensorInfo) -> None:
        self.info = info

    def __repr__(self) -> str:
        info = self.info
        dtype = "" if info.dtype == "float32" else f", dtype=torch.{info.dtype}"
        if info.index_limit:
            return f"torch.randint({info.index_limit}, {info.shape}{dtype})"
        scaled = f" * {info.scale}" if info.scale != 1 else ""
        sizes = ", ".join(map(str, info.shape)) or "()"
        return f"torch.{'rand' if 'float' in info.dtype else 'ones'}({sizes}{dtype}){scaled}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def make_tensor(shape: Sequence[int], dtype: str, index_limit: int | None = None) -> torch.Tensor:
    """Dummy data: indices within their range, floats from 0 to 1, and masks of ones."""
    kind = getattr(torch, dtype)
    require_dummy(shape, 8 + kind.itemsize)
    if index_limit or kind == torch.uint8:
        return torch.randint(index_limit or 256, tuple(shape)).to(kind)
    return (torch.rand if kind.is_floating_point else torch.ones)(tuple(shape)).to(kind)


def _argument_names(model: nn.Module, number: int) -> list[str]:
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [p.name for p in parameters_of(model) if p.kind in kinds][:number]
    spare = ["input"] if number == 1 else [f"input_{index}" for index in range(number)]
    return names + spare[len(names) :]
