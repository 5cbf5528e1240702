"""Calling a model on the meta device, where tensors have shapes and no values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from kit.models.calling import trees


def blanks(shapes: Sequence[Sequence[int]], like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    pairs = zip(shapes, like, strict=True)
    return [torch.empty(tuple(shape), dtype=other.dtype, device="meta") for shape, other in pairs]


def joined(arguments: Any) -> Any:
    """Weights join the meta tensors that they meet."""
    if len({tensor.is_meta for tensor in trees.tensors(arguments)}) < 2:
        return arguments
    return trees.map_tensors(arguments, lambda tensor: tensor.to("meta"))


class OnMeta(TorchFunctionMode):
    """Lets weights meet meta tensors. With `remember`, it answers a repeated operation at once."""

    def __init__(self, remember: bool) -> None:
        super().__init__()
        self.remember = remember
        self.failed: tuple[str, list[tuple[int, ...]]] = ("", [])  # the last operation, if it did
        self.known: dict[Any, Any] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":  # such as .shape
            return func(*args)
        tensors: list[torch.Tensor] = []
        call = args, kwargs or {}
        key = (func, _describe(call, tensors))
        remembers = self.remember and any(tensor.is_meta for tensor in tensors)
        if remembers and key in self.known:
            if self.known[key] is None:
                return args[0]
            shape, stride, dtype = self.known[key]
            return torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        if remembers and _is_plain_batch_norm(func, tensors, call[1]):
            return torch.empty_like(tensors[0])
        call, shapes = joined(call), [tuple(tensor.shape) for tensor in tensors]
        self.failed = name.strip("_"), shapes
        result = func(*call[0], **call[1])
        self.failed = ("", [])
        # Small real tensors may hold sizes or indices, whose values the key doesn't cover.
        by_shape_alone = all(tensor.is_meta or tensor.is_floating_point() for tensor in tensors)
        if remembers and by_shape_alone and isinstance(result, torch.Tensor) and result.is_meta:
            if not args or result is not args[0]:
                self.known[key] = result.shape, result.stride(), result.dtype
            elif result.shape == shapes[0]:
                self.known[key] = None  # in place
        return result


def _is_plain_batch_norm(func: Any, tensors: list[torch.Tensor], options: dict[str, Any]) -> bool:
    """On the meta device, torch spends most of a CNN's time on these, in a dozen steps each."""
    if func is not nn.functional.batch_norm or options.get("training", True):
        return False
    x, *weights = tensors
    return all(weight.shape == x.shape[1:2] and weight.dtype == x.dtype for weight in weights)


def _describe(value: Any, tensors: list[torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return value.shape, value.stride() if value.layout == torch.strided else None, value.dtype
    if isinstance(value, tuple | list):
        return tuple(_describe(item, tensors) for item in value)
    if isinstance(value, dict):
        return tuple((key, _describe(item, tensors)) for key, item in value.items())
    return repr(value)
