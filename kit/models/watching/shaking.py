"""Running a model with other rounding errors, of the size that its own have.

Each operator is also run in float64, which shows how much it rounds. Noise of that size, `SHAKE`
times over, is added to the precise result. What comes out exactly, such as a copy, a maximum or a
whole number, stays as it is.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch

from kit.models.calling import trees
from kit.models.calling.torch_internals import every_operator
from kit.runtimes.runner import SHAKE

# Their results depend on the order of equal values, which nothing defines.
_RANKS = {"topk", "sort", "argmax", "argmin", "max", "min", "kthvalue", "median", "nanmedian"}
_RANKS |= {"cummax", "cummin", "nms", "max_pool2d_with_indices", "max_pool3d_with_indices"}
# Runtimes compute these to a rounding error of 1, however small the result.
_ABOUT_ONE = {"sigmoid", "tanh", "erf", "erfc", "gelu", "silu", "mish", "softplus", "sin", "cos"}
_ABOUT_ONE |= {"log", "log1p", "expm1", "log_sigmoid_forward", "elu", "celu", "sinh"}
# Nothing is lost without this list. It saves time.
_COPIES = {"clone", "_unsafe_view", "cat", "stack", "embedding", "index", "where", "relu", "neg"}


def shaking(seed: int) -> AbstractContextManager:
    generator, sign = torch.Generator().manual_seed(seed // 2), (-1) ** seed

    def noise(like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape).normal_(generator=generator).mul_(sign).to(like.device)

    def untied(keys: torch.Tensor) -> torch.Tensor:
        keys = keys.double().clamp(-1e300, 1e300)
        return keys + noise(keys) * (keys.abs() * 1e-11 + 1e-300)

    def shaken(own: Any, precise: Any, name: str) -> Any:
        if not (torch.is_tensor(own) and own.is_floating_point() and own.shape == precise.shape):
            return own
        error = (precise - own).to(torch.promote_types(own.dtype, torch.float32))
        error.nan_to_num_(0, 0, 0)
        step = own.abs().nan_to_num_(0, 0, 0).add_(name in _ABOUT_ONE).to(error.dtype)
        step.mul_(torch.finfo(own.dtype).eps / 2)
        size = torch.maximum(step, error.abs()).mul_(error != 0)
        error.addcmul_(size, noise(own), value=SHAKE)
        return torch.add(own, error, out=torch.empty_like(own))  # views expect its strides

    def handle(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        own, name = operator(*args, **kwargs), operator.overloadpacket.__name__
        given, made = trees.tensors((args, kwargs)), trees.tensors(own)
        ranks = name in _RANKS and made[-1].dtype == torch.int64 and not kwargs.get("stable")
        rounds = all(any(t.is_floating_point() for t in side) for side in (given, made))
        shared = operator.is_view or name.endswith("_") or any(m is g for m in made for g in given)
        if shared or name in _COPIES or not (ranks or rounds):
            return own
        try:
            wide = trees.map_tensors((args, kwargs), untied if ranks else _widened)
            precise = trees.tensors(operator(*wide[0], **wide[1]))
        except (RuntimeError, TypeError):  # no kernel for float64: assume one step of rounding
            precise = [t.double() * (1 + 1e-9) if t.is_floating_point() else t for t in made]
        results = iter(precise)
        if ranks:
            return trees.map_tensors(own, lambda like: _narrowed(next(results), like))
        return trees.map_tensors(own, lambda result: shaken(result, next(results), name))

    return every_operator(handle, "Measuring a model's rounding")


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.float64:  # there is no wider type, so its operands move by one step
        return torch.where(tensor == tensor.round(), tensor, tensor * (1 + 2**-52))
    return tensor.double() if tensor.is_floating_point() else tensor


def _narrowed(wide: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    is_whole = wide.is_floating_point() and not like.is_floating_point()
    return (wide.round() if is_whole else wide).to(like.dtype)
