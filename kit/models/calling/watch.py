"""Watching one call of a model: how far each input gets, and what it meets."""

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from kit.core.errors import first_line
from kit.core.source import SourceLine, causes, source_of_error
from kit.models.calling import trees

_SPATIAL = re.compile(r"(?:conv(?:_transpose)?|(?:adaptive_)?(?:max|avg)_pool)([123])d")
_ARITHMETIC = {"sub", "div", "truediv", "add", "mul"}
_KEEPS_VALUES = {
    "float",
    "view",
    "reshape",
    "to",
    "long",
    "int",
    "__getitem__",
    "contiguous",
    "t",
    "clone",
}
_KEEPS_VALUES |= {"squeeze", "unsqueeze", "transpose", "permute", "flatten", "unbind", "expand"}


class WrongRank(Exception):
    """A layer that would silently take one sample without its batch axis."""


@dataclass
class Outcome:
    error: Exception | None = None
    source: SourceLine | None = None  # of the error
    result: Any = None
    weights_met: int = 0
    lines_reached: int = 0
    operation: str = ""  # the one that failed
    layer: str = ""  # whose weight that operation used
    operands: list[tuple[int, ...]] = field(default_factory=list)
    blamed: frozenset[int] = frozenset()  # the inputs behind the last operation
    index_limits: dict[int, int] = field(default_factory=dict)
    first_weight: dict[int, str] = field(default_factory=dict)  # by input: "Conv2d 'stem'"
    byte_scaled: set[int] = field(default_factory=set)  # floats that run from 0 to 255
    iterated: set[int] = field(default_factory=set)

    @property
    def ok(self) -> bool:
        return self.error is None

    @property
    def reason(self) -> str:
        return f"{type(self.error).__name__}: {first_line(self.error)}" if self.error else ""

    def release(self) -> None:
        """Let go of the error's frames, which hold every activation."""
        for error in causes(self.error) if self.error else ():
            error.__traceback__ = None


class _Watcher(TorchFunctionMode):
    def __init__(self, model: nn.Module, inputs: Sequence[torch.Tensor], batched: bool) -> None:
        super().__init__()
        self.outcome, self.batched = Outcome(), batched
        self.owners = {
            id(weight): f"{type(module).__name__} {name!r}" if name else type(module).__name__
            for name, module in model.named_modules()
            for weight in module.parameters(recurse=False)
        }
        # For each tensor: the inputs behind it, and whether it still holds their very values.
        self.origins = WeakIdKeyDictionary(
            {t: (frozenset([i]), True) for i, t in enumerate(inputs)}
        )
        self.raised: Exception | None = None
        self.weights: set[int] = set()
        self.lines: set[object] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, caller = getattr(func, "__name__", ""), sys._getframe(1)
        if self.batched and name == "unsqueeze" and caller.f_globals is vars(nn.modules.rnn):
            raise WrongRank("a recurrent layer added the batch axis itself")
        self.note_indices(name, args, kwargs or {})
        return self.follow(name, func, args, kwargs or {}, (caller.f_code, caller.f_lasti))

    def follow(self, name: str, func: Any, args: Any, kwargs: dict, place: object) -> Any:
        outcome = self.outcome
        tensors = [tensor for _, tensor in trees.leaves((args, kwargs))]
        origins = [self.origins[tensor] for tensor in tensors if tensor in self.origins]
        behind = frozenset().union(*(inputs for inputs, _ in origins))
        outcome.blamed = behind or outcome.blamed
        try:
            if behind and self.batched:
                _require_batch_axis(name, tensors[0])
            result = func(*args, **kwargs)
            if name.strip("_") in _ARITHMETIC and len(origins) == 1 and self._is_raw(args[0]):
                self._note_normalising(args, result, behind)
        except Exception as error:
            self.raised = error
            outcome.layer = next((self.owners[id(t)] for t in tensors if id(t) in self.owners), "")
            outcome.operation, outcome.operands = name, [tuple(t.shape) for t in tensors]
            raise
        made = [tensor for _, tensor in trees.leaves(result)]
        if behind and made:
            self.lines.add(place)
            met = [id(tensor) for tensor in tensors if id(tensor) in self.owners]
            self.weights.update(met)
            for index in behind if met else ():
                outcome.first_weight.setdefault(index, self.owners[met[0]])
            unchanged = name in _KEEPS_VALUES and len(origins) == 1 and self._is_raw(tensors[0])
            if unchanged and name == "unbind":
                outcome.iterated |= behind
            for tensor in made:
                self.origins[tensor] = (behind, unchanged)
        return result

    def _note_normalising(self, args: tuple, result: Any, behind: frozenset[int]) -> None:
        """`x - mean` shows the scale of the pixels, and may hide missing axes by broadcasting."""
        if not (len(args) > 1 and args[0].is_floating_point() and torch.is_tensor(result)):
            return
        if self.batched and args[0].ndim < result.ndim > 2:
            raise WrongRank("the input was broadcast to more axes")
        constant = torch.as_tensor(args[1])
        if args[0].ndim > 2 and constant.numel() <= 4 and 50 < constant.float().mean() <= 256:
            self.outcome.byte_scaled |= behind

    def _is_raw(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and self.origins.get(value, (None, False))[1]

    def note_indices(self, name: str, args: tuple, kwargs: dict[str, Any]) -> None:
        if name in ("embedding", "embedding_bag") and len(args) > 1:
            indices, limit = args[0], args[1].shape[0]
        elif name == "one_hot":
            indices, limit = args[0], args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
        elif name == "__getitem__" and self._is_raw(args[1]) and args[1].dtype != torch.bool:
            indices, limit = args[1], len(args[0])
        else:
            return
        if self._is_raw(indices) and limit > 0:
            for index in self.origins[indices][0]:
                limits = self.outcome.index_limits
                limits[index] = min(limits.get(index, limit), limit)


class _ScriptWatcher(TorchDispatchMode):
    """TorchScript calls no Python function, and is seen only operator by operator."""

    def __init__(self, watcher: _Watcher) -> None:
        super().__init__()
        self.watcher = watcher

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if self.watcher.batched and name == "unsqueeze" and args[1] == 0 and not self.watcher.lines:
            self.watcher.raised = WrongRank("a layer added the batch axis itself")
            raise self.watcher.raised
        args_by_role = (args[1], args[0]) if name == "embedding" else args
        self.watcher.note_indices(name, args_by_role, {})
        return self.watcher.follow(name, func, args, kwargs or {}, len(self.watcher.lines))


def _require_batch_axis(operation: str, operand: torch.Tensor) -> None:
    spatial = _SPATIAL.fullmatch(operation)
    if spatial and "pool" in operation:  # pooling over channels is a known idiom
        wrong = operand.ndim < int(spatial[1]) + 2 and operand.ndim < 3 + (spatial[1] != "1")
    else:
        wrong = bool(spatial and operand.ndim != int(spatial[1]) + 2)
    if wrong or (operation == "multi_head_attention_forward" and operand.ndim == 2):
        raise WrongRank(f"{operation} got {operand.ndim} axes")


def watch(
    model: nn.Module, inputs: Sequence[torch.Tensor], call: Callable[[], Any], batched: bool = False
) -> Outcome:
    """Run `call`, which passes `inputs` to `model`. With `batched`, unbatched use is a failure."""
    watcher = _Watcher(model, inputs, batched)
    outcome = watcher.outcome
    is_script = isinstance(model, torch.jit.ScriptModule)
    try:
        with torch.no_grad(), _ScriptWatcher(watcher) if is_script else watcher:
            outcome.result = call()
    except Exception as error:
        outcome.error = (is_script and watcher.raised) or error  # TorchScript drops the message
        outcome.source = source_of_error(outcome.error)
    outcome.weights_met, outcome.lines_reached = len(watcher.weights), len(watcher.lines)
    return outcome
