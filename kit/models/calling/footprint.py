"""The memory that a call of a model would take, from a call on the meta device."""

import io
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from kit.core.foreign_text import needs_values
from kit.core.process.memory import Footprint, Shapes, inputs_text, is_everyday, require_memory
from kit.core.process.quiet import captured
from kit.models.calling import trees
from kit.models.calling.arguments import Arguments
from kit.models.calling.borrowing import device_of, seeded, state_restored

_READS_ONE = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.item.default)
_MAX_OPERATORS = 5000


def _alike(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Weights join the meta tensors that they meet."""
    if len({tensor.is_meta for _, tensor in trees.leaves((args, kwargs))}) < 2:
        return args, kwargs
    return trees.map_tensors((args, kwargs), lambda tensor: tensor.to("meta"))


class _OneDevice(TorchFunctionMode):
    """A recurrent layer compares devices before it calls any operator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").startswith(("lstm", "gru", "rnn")):
            args, kwargs = _alike(args, kwargs)
        return func(*args, **(kwargs or {}))


class _Meter(TorchDispatchMode):
    """Sees every operator, those inside attention and TorchScript too."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: set[int] = set()
        self.total = self.peak = self.guesses = self.operators = 0

    def count(self, tree: Any) -> None:
        for _, tensor in trees.leaves(tree):
            if (
                tensor.layout == torch.strided
                and id(held := tensor.untyped_storage()) not in self.alive
            ):
                self.alive.add(id(held))
                self.total += held.nbytes()
                weakref.finalize(held, self._release, id(held), held.nbytes())
        self.peak = max(self.peak, self.total)

    def _release(self, key: int, size: int) -> None:
        self.alive.discard(key)
        self.total -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.operators += 1
        if self.operators > _MAX_OPERATORS:  # a loop, whose later rounds take no more memory
            raise RuntimeError("too long a call for the meta device")
        operands = [tensor for _, tensor in trees.leaves((args, kwargs))]
        if not operands and "device" in kwargs:  # a mask that it makes for real may be the excess
            blank = func(*args, **kwargs | {"device": torch.device("meta")})
            self.peak = max(self.peak, self.total + blank.nbytes)
            require_memory(blank.nbytes, "A tensor")
        if func in _READS_ONE and operands[0].is_meta:
            self.guesses += 1  # a check such as `if x.max() > 1` must not end the estimate
            return torch.zeros((), dtype=operands[0].dtype).item()
        args, kwargs = _alike(args, kwargs)
        result = func(*args, **kwargs)
        if not func.is_view:
            self.count(result)
        return result


def rehearse(
    model: nn.Module, form: Arguments, shapes: Shapes, call: Callable[..., Any] | None = None
) -> tuple[Footprint, bool]:
    """The footprint as far as the call gets without values, and whether it failed for certain."""
    pairs = zip(shapes, form.values, strict=True)
    tensors = [torch.empty(tuple(shape), dtype=like.dtype, device="meta") for shape, like in pairs]
    args, kwargs = form.arguments_with(tensors)
    meter = _Meter()
    meter.count(tensors)
    with state_restored(model), seeded(), captured(io.StringIO()):
        try:
            with torch.no_grad(), _OneDevice(), meter:
                result = (call or model)(*args, **kwargs)
        except Exception as error:
            return Footprint(meter.peak), not (meter.guesses or needs_values(str(error)))
    return Footprint(meter.peak, sum(t.numel() for _, t in trees.result_leaves(result))), False


def footprint_of(
    model: nn.Module, form: Arguments, shapes: Shapes, call: Callable[..., Any] | None = None
) -> Footprint:
    if is_everyday(shapes):
        return Footprint()
    found = rehearse(model, form, shapes, call)[0]
    # A GPU that runs out raises an error, and the kernel lives on.
    return found if device_of(model).type == "cpu" else found._replace(peak=0)


def require_room(model: nn.Module, shapes: Sequence[Sequence[int]], found: Footprint) -> None:
    require_memory(found.bytes, f"Running {type(model).__name__} on {inputs_text(shapes)}")
