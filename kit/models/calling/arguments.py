"""The arguments that a model is called with, and what is known about each tensor in them."""

import inspect
import keyword
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from kit.core.process.memory import require_dummy
from kit.core.signature import Signature, TensorSpec
from kit.models.calling import trees
from kit.models.calling.borrowing import parameters_of
from kit.render.calls import Named


@dataclass(frozen=True, eq=False)
class Arguments:
    """For `model(*args, **kwargs)`. `tensors` describes the tensors in them, depth first."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: Signature

    @classmethod
    def of(cls, model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> "Arguments":
        """Name the tensors after `forward`'s parameters and the keys of dicts."""
        named = dict(zip(_argument_names(model, len(args)), args, strict=True)) | kwargs
        found = list(trees.leaves(named))
        names = trees.names_for([path for path, _ in found], "input")
        tensors = [
            TensorSpec(name, tuple(tensor.shape), dtype_name(tensor.dtype))
            for name, (_, tensor) in zip(names, found, strict=True)
        ]
        return cls(tuple(args), dict(kwargs), Signature(tensors))

    @property
    def values(self) -> list[torch.Tensor]:
        return trees.tensors((self.args, self.kwargs))

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return self.tensors.shapes

    def dummies(self) -> list[torch.Tensor]:
        """New tensors of the right shapes, types and ranges."""
        pairs = zip(self.tensors, self.values, strict=True)
        return [dummy_for(info).to(like.device) for info, like in pairs]

    def arguments_with(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple, dict[str, Any]]:
        """The same structure around other tensors."""
        supply = iter(tensors)
        return trees.map_tensors((self.args, self.kwargs), lambda _: next(supply))

    def holding(self, tensors: Sequence[torch.Tensor]) -> "Arguments":
        return Arguments(*self.arguments_with(tensors), self.tensors)

    def noting(self, attribute: str, values: Mapping[int, Any]) -> "Arguments":
        """With one more fact about the tensors at some places."""
        return replace(self, tensors=self.tensors.changed(attribute, values))

    def as_python(self) -> str:
        infos = iter(self.tensors)
        args, kwargs = trees.map_tensors((self.args, self.kwargs), lambda _: _maker(next(infos)))
        words = list(map(repr, args))
        for key, value in kwargs.items():
            is_name = key.isidentifier() and not keyword.iskeyword(key)
            words.append(f"{key}={value!r}" if is_name else f"**{{{key!r}: {value!r}}}")
        return f"model({', '.join(words)})"


def _maker(info: TensorSpec) -> Named:
    """Prints as the code that makes a tensor."""
    dtype = "" if info.dtype == "float32" else f", dtype=torch.{info.dtype}"
    if info.index_limit:
        return Named(f"torch.randint({info.index_limit}, {info.shape}{dtype})")
    scaled = f" * {info.scale}" if info.scale != 1 else ""
    sizes = ", ".join(map(str, info.shape)) or "()"
    return Named(f"torch.{'rand' if 'float' in info.dtype else 'ones'}({sizes}{dtype}){scaled}")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dummy_for(spec: TensorSpec, shape: Sequence[int] | None = None) -> torch.Tensor:
    tensor = make_tensor(spec.shape if shape is None else shape, spec.dtype, spec.index_limit)
    return tensor * spec.scale if spec.scale != 1 and tensor.is_floating_point() else tensor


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
