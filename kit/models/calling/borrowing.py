"""Using the caller's model and giving it back as it was."""

import copy
import inspect
import itertools
import operator
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from kit.core import progress
from kit.core.errors import KitError, first_line, labelled
from kit.core.process import interrupts
from kit.core.source import source_of_error
from kit.models.calling import trees

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_PLAIN = (int, float, str, type(None))
_REFILLED = (dict, list, deque)
_DEEPEST = 4  # containers inside each other
_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def unwrap(model: Any, method: str = "forward") -> nn.Module:
    """The module inside DataParallel, torch.compile, or an object such as a pipeline."""
    if isinstance(model, type) and issubclass(model, nn.Module):
        raise KitError(f"{model.__name__} is a class. Pass an instance: {model.__name__}(...).")
    if not _is_network(model, method):
        return unwrap(_only_network(model, method), method)
    if isinstance(model, _WRAPPERS):
        return unwrap(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else unwrap(compiled)


def _is_network(value: Any, method: str) -> bool:
    """A trainer's base class may have a `forward` that only calls nn.Module's, which raises."""
    if not isinstance(value, nn.Module) or not callable(getattr(value, method, None)):
        return False
    written = [vars(at).get(method) for at in (value, *type(value).__mro__) if at is not nn.Module]
    names = (getattr(getattr(own, "__code__", None), "co_names", ()) for own in written if own)
    return method != "forward" or any(used != ("super", "forward") for used in names)


def _only_network(holder: Any, method: str) -> nn.Module:
    """Of the networks nearest to the surface, those that are no part of another."""
    level, kind = {"": holder}, type(holder).__name__
    for _ in range(_DEEPEST - 1):
        level = {f"{way}{step}": part for way in level for step, part in _parts_of(level[way])}
        found = {part: way for way, part in reversed(level.items()) if _is_network(part, method)}
        inner = {layer for part in found for layer in part.modules() if layer is not part}
        if whole := [part for part in found if part not in inner and [*weights_of(part)]]:
            if len(whole) == 1:
                return whole[0]
            ways = sorted(f"{found[part]} ({type(part).__name__})" for part in whole)
            raise KitError(
                f"This {kind} holds several networks: {', '.join(ways)}. "
                f"Pass one of them, as in: model{found[whole[-1]]}"
            )
    if isinstance(holder, nn.Module):
        raise KitError(f"{kind} has no method {method}, and holds no network that has.")
    raise KitError(
        f"Expected a torch.nn.Module, and got a {kind}. kit.load_model opens names and files."
    )


def _parts_of(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        return [(f"[{key!r}]", value[key]) for key in keys[:100]]
    children = dict(value.named_children()) if isinstance(value, nn.Module) else {}
    own = vars(value) if children or trees.is_object(value) else {}
    return [(f".{name}", part) for name, part in (children | own).items() if name != "_modules"]


def weights_of(model: nn.Module) -> Iterator[torch.Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


def device_of(model: nn.Module) -> torch.device:
    return next((weight.device for weight in weights_of(model)), torch.device("cpu"))


def float_type_of(model: nn.Module) -> torch.dtype:
    return next((w.dtype for w in weights_of(model) if w.is_floating_point()), torch.float32)


def parameters_of(model: nn.Module, method: str = "forward") -> list[inspect.Parameter]:
    if schema := getattr(getattr(model, method), "schema", None):  # TorchScript
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        return [
            inspect.Parameter(
                argument.name.replace(".", "_"),
                kind,
                default=argument.default_value if argument.has_default_value() else empty,
                annotation=str(argument.type),
            )
            for argument in schema.arguments[1:]
        ]
    return list(inspect.signature(getattr(model, method)).parameters.values())


@contextmanager
def seeded() -> Iterator[None]:
    """Repeatable random numbers, with the caller's random state put back afterwards."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
            seed(0)
        yield


class _Undoing(ExitStack):
    """Callbacks that an interrupt can't stop halfway."""

    def __exit__(self, *_: Any) -> None:
        with interrupts.deferred():
            super().__exit__(None, None, None)


@contextmanager
def state_restored(model: nn.Module) -> Iterator[None]:
    """Undo what running or tracing leaves on a model: cached grids, counters, fake tensors."""
    copies: dict[int, torch.Tensor] = {}
    empty: list[Any] = []  # each layer has a dozen tables of hooks, so these share one callback

    def protected(value: Any, depth: int) -> Any:
        """Containers are refilled afterwards. Tensors are copies meanwhile, safe to write to."""
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
            if id(value) not in copies:
                copies[id(value)] = value.clone()
            return copies[id(value)]
        if depth == _DEEPEST or callable(value):
            return value
        if isinstance(value, _REFILLED) and not value:
            empty.append(value)
        elif isinstance(value, _REFILLED):
            undo.callback(_refill, value, copy.copy(value))
            for key, part in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if (other := protected(part, depth + 1)) is not part:
                    value[key] = other
        elif type(value) is tuple:
            parts = tuple(protected(part, depth + 1) for part in value)
            return value if all(map(operator.is_, parts, value)) else parts
        elif any(map(torch.is_tensor, getattr(value, "__dict__", {}).values())):
            protected(vars(value), depth)
        return value

    with _Undoing() as undo:
        undo.callback(lambda: [holder.clear() for holder in empty if holder])
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                protected(vars(module), 0)
        yield


@contextmanager
def hooked(model: nn.Module, enter: Callable, leave: Callable) -> Iterator[None]:
    """`enter(name, module, args, kwargs)` and `leave(module, args, result)` around each layer."""
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                named = partial(enter, name)
                hooks.enter_context(module.register_forward_pre_hook(named, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
        yield


def _refill(holder: Any, content: Any) -> None:
    def items(container: Any) -> list[Any]:
        return [*container, *container.values()] if isinstance(container, dict) else container

    if len(holder) == len(content) and all(map(operator.is_, items(holder), items(content))):
        return  # some, such as a frozen configuration, refuse to be written to
    holder.clear()
    holder.update(content) if isinstance(holder, dict) else holder.extend(content)


@contextmanager
def borrowed(model: Any, method: str = "forward") -> Iterator[nn.Module]:
    """The unwrapped model in eval mode, computing as an exported graph would."""
    model = unwrap(model, method)
    modes = [(module, module.training) for module in model.modules()]
    with explained(model, "Preparing the model"), _Undoing() as undo:
        for module, training in modes:
            undo.callback(setattr, module, "training", training)
        undo.enter_context(seeded())
        undo.enter_context(state_restored(model))
        if any(training for _, training in modes):
            undo.callback(set_training, model, model.training)  # eval() may have merged weights
            set_training(model, False)
        _compute_as_a_file_does(undo, model)
        yield model


@contextmanager
def explained(model: nn.Module, stage: str) -> Iterator[None]:
    """Another library's code may raise anything, wherever the kit touches its model."""
    progress.step(stage)
    try:
        yield
    except (KitError, OSError, MemoryError):
        raise
    except Exception as error:
        raised = f"{type(error).__name__}: {first_line(error)}"
        headline = f"The work on {type(model).__name__} ended in {raised}"
        where = {"stage": progress.latest.get(), "at": source_of_error(error)}
        fix = "record real calls with kit.record(model), or pass a part of the model"
        raise KitError(labelled(headline, **where, fix=fix)) from error


def _compute_as_a_file_does(undo: ExitStack, model: nn.Module) -> None:
    backends: Any = torch.backends
    # The fused attention path can't be exported, and it zeroes padded positions.
    undo.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
    backends.mha.set_fastpath_enabled(False)
    # Training scripts often let float32 products run in TF32 or bfloat16. A file's never do.
    products = backends.cuda.matmul, backends.mkldnn.matmul
    if any(backend.fp32_precision in ("tf32", "bf16") for backend in products):
        for backend in products:
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        with suppress(RuntimeError):  # torch won't read this switch if the newer ones were used
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    if device_of(model).type == "cuda":  # TF32 keeps only three digits
        undo.enter_context(backends.cudnn.flags(enabled=True, allow_tf32=False))


def set_training(model: nn.Module, mode: bool) -> None:
    with suppress(NotImplementedError):  # an exported program has no modes
        model.train(mode)
