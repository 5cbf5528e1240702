"""Following which tensors come from a model's inputs."""

import sys
from collections.abc import Callable, Collection, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from kit.models.calling import trees


class Operation(NamedTuple):
    name: str
    args: tuple
    kwargs: dict[str, Any]
    tensors: list[torch.Tensor]  # among its arguments
    behind: frozenset[int]  # the inputs that those come from
    caller: FrameType


class Following(TorchFunctionMode):
    """A subclass sees each operation in `observe`."""

    ends_trail: Collection[str] = ()  # operations whose results don't count as the inputs'

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.origins = WeakIdKeyDictionary({t: frozenset([i]) for i, t in enumerate(inputs)})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.follow(getattr(func, "__name__", ""), func, args, kwargs or {})

    def follow(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = trees.tensors((args, kwargs))
        behind = frozenset[int]().union(*(self.origins.get(tensor, ()) for tensor in tensors))
        operation = Operation(name, args, kwargs, tensors, behind, sys._getframe(2))
        result = self.observe(operation, lambda: func(*args, **kwargs))
        if behind and name not in self.ends_trail:
            self.origins.update(dict.fromkeys(made_by(operation, result), behind))
        return result

    def observe(self, operation: Operation, run: Callable[[], Any]) -> Any:
        return run()


def made_by(operation: Operation, result: Any) -> list[torch.Tensor]:
    return trees.tensors(operation.args[0] if operation.name == "__setitem__" else result)
