"""Recording each layer's shapes in one call, without computing where that is possible."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from kit.core.errors import first_line
from kit.core.foreign_text import needs_values
from kit.core.process.collector import collector_paused
from kit.core.source import SourceLine, source_of_error
from kit.core.specs import check_size
from kit.models.calling import trees
from kit.models.calling.arguments import Arguments, dummy_for
from kit.models.calling.borrowing import device_of, state_restored
from kit.models.calling.footprint import footprint_of, require_room

Shape = tuple[int, ...]


@dataclass
class Layer:
    name: str
    kind: str
    inputs: list[Shape]
    outputs: list[Shape]
    parameters: int
    activation_bytes: int


@dataclass
class Failure:
    reason: str
    layer: str  # the innermost module that was running; "" is the model itself
    operation: str
    operands: list[Shape]
    source: SourceLine | None


@dataclass
class Trace:
    layers: list[Layer] = field(default_factory=list)
    outputs: list[Shape] = field(default_factory=list)
    failure: Failure | None = None


class _ShapeMode(TorchFunctionMode):
    """Lets weights meet meta tensors, and answers an operation that it has seen from memory."""

    def __init__(self) -> None:
        super().__init__()
        self.failed: tuple[str, list[Shape]] = ("", [])
        self.known: dict[Any, Any] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors: list[torch.Tensor] = []
        call = args, kwargs or {}
        key = (func, _describe(call, tensors))
        on_meta = any(tensor.is_meta for tensor in tensors)
        if on_meta and key in self.known:
            if self.known[key] is None:
                return args[0]
            shape, stride, dtype = self.known[key]
            return torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        if on_meta and _is_plain_batch_norm(func, tensors, call[1]):
            return torch.empty_like(tensors[0])
        if on_meta and not all(tensor.is_meta for tensor in tensors):
            call = trees.map_tensors(call, lambda tensor: tensor.to("meta"))
        shapes = [tuple(tensor.shape) for tensor in tensors]
        try:
            result = func(*call[0], **call[1])
        except Exception:
            self.failed = getattr(func, "__name__", "").strip("_"), shapes
            raise
        self.failed = ("", [])
        # Small real tensors may hold sizes or indices, whose values the key doesn't cover.
        by_shape_alone = all(tensor.is_meta or tensor.is_floating_point() for tensor in tensors)
        if on_meta and by_shape_alone and isinstance(result, torch.Tensor) and result.is_meta:
            if not args or result is not args[0]:
                self.known[key] = result.shape, result.stride(), result.dtype
            elif result.shape == shapes[0]:
                self.known[key] = None  # in place
        return result


def _is_plain_batch_norm(func: Any, tensors: list[torch.Tensor], options: dict[str, Any]) -> bool:
    """On the meta device, torch spends most of a CNN's time on these, in a dozen steps each."""
    if func is not nn.functional.batch_norm or options.get("training", True):
        return False
    return all(
        t.shape == tensors[0].shape[1:2] and t.dtype == tensors[0].dtype for t in tensors[1:]
    )


def _describe(value: Any, tensors: list[torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return value.shape, value.stride() if value.layout == torch.strided else None, value.dtype
    if isinstance(value, tuple | list):
        return tuple(_describe(item, tensors) for item in value)
    if isinstance(value, dict):
        return tuple((key, _describe(item, tensors)) for key, item in value.items())
    return repr(value)


class Tracer:
    """Traces a borrowed model at any sizes of one form of input."""

    def __init__(self, model: nn.Module, form: Arguments) -> None:
        self.model, self.form = model, form
        # An index past the end of a table, such as a text that is too long, needs real values.
        opaque = (nn.Embedding, torch.jit.ScriptModule)
        self.on_meta = not any(isinstance(module, opaque) for module in model.modules())

    def trace(self, shapes: Sequence[Shape]) -> Trace:
        for shape in shapes:
            check_size(shape)
        if self.on_meta:
            pairs = zip(shapes, self.form.values, strict=True)
            trace = self._run(
                [torch.empty(s, dtype=like.dtype, device="meta") for s, like in pairs]
            )
            if not (trace.failure and needs_values(trace.failure.reason)):
                return trace
            self.on_meta = False
        require_room(self.model, shapes, footprint_of(self.model, self.form, shapes))
        tensors = []
        for shape, info, given in zip(shapes, self.form.tensors, self.form.values, strict=True):
            reuse = tuple(given.shape) == tuple(shape) and not given.is_meta
            tensor = given.clone() if reuse else dummy_for(info, shape)
            tensors.append(tensor.to(device_of(self.model)))
        return self._run(tensors)

    def _run(self, tensors: list[torch.Tensor]) -> Trace:
        trace, mode = Trace(), _ShapeMode()
        running: list[tuple[str, list[Shape], int]] = []
        args, kwargs = self.form.arguments_with(tensors)

        def hook(name: str, module: nn.Module) -> tuple[Any, Any]:
            def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
                with torch._C.DisableTorchFunction():
                    running.append((name, _shapes((args, kwargs)), len(trace.layers)))

            def leave(_module: nn.Module, args: Any, result: Any) -> None:
                _, inputs, layers_before = running.pop()
                is_leaf = len(trace.layers) == layers_before
                with torch._C.DisableTorchFunction():
                    parameters = sum(p.numel() for p in module.parameters(recurse=is_leaf))
                    if is_leaf or parameters:
                        made = [tensor for _, tensor in trees.result_leaves(result)]
                        # A layer that works in place takes no memory of its own.
                        size = sum(t.nbytes for t in made if all(t is not a for a in args))
                        kind = type(module).__name__
                        trace.layers.append(
                            Layer(name, kind, inputs, _shapes(made), parameters, size)
                        )

            return enter, leave

        with collector_paused(), state_restored(self.model), ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    enter, leave = hook(name, module)
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(leave))
            try:
                with torch.no_grad(), mode:
                    result = self.model(*args, **kwargs)
                trace.outputs = [tuple(t.shape) for _, t in trees.result_leaves(result)]
            except Exception as error:
                reason = f"{type(error).__name__}: {first_line(error)}"
                layer, inputs, _ = running[-1] if running else ("", [], 0)
                operation, operands = mode.failed
                trace.failure = Failure(
                    reason, layer, operation, operands or inputs, source_of_error(error)
                )
        return trace


def _shapes(tree: Any) -> list[Shape]:
    return [tuple(tensor.shape) for _, tensor in trees.leaves(tree)]
