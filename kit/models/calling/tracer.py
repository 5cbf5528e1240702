"""A call's shapes and memory, found on the meta device, where tensors have no values."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from kit.core.errors import first_line
from kit.core.foreign_text import needs_values
from kit.core.process.memory import Footprint, Shapes, collector_paused, is_everyday, require_memory
from kit.core.process.quiet import captured
from kit.core.signature import Shape
from kit.core.source import SourceLine, source_of_error
from kit.core.specs import check_size, shapes_text
from kit.models.calling import torch_internals, trees
from kit.models.calling.arguments import Arguments, dummy_for
from kit.models.calling.borrowing import device_of, hooked, seeded, state_restored

_READS_ONE = ("_local_scalar_dense", "item")
_MAX_OPERATORS = 5000


@dataclass
class LayerShapes:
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
    layers: list[LayerShapes] = field(default_factory=list)
    outputs: list[Shape] = field(default_factory=list)
    failure: Failure | None = None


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
            trace = self.run(blanks(shapes, self.form.values))
            if not (trace.failure and needs_values(trace.failure.reason)):
                return trace
            self.on_meta = False
        require_room(self.model, shapes, footprint_of(self.model, self.form, shapes))
        tensors = []
        for shape, info, given in zip(shapes, self.form.tensors, self.form.values, strict=True):
            reuse = tuple(given.shape) == tuple(shape) and not given.is_meta
            tensor = given if reuse else dummy_for(replace(info, shape=tuple(shape)), self.model)
            tensors.append(tensor.to(device_of(self.model), copy=reuse))
        return self.run(tensors)

    def run(self, tensors: list[torch.Tensor], remember: bool = True) -> Trace:
        trace, mode = Trace(), OnMeta(remember)
        running: list[tuple[str, list[Shape], int]] = []

        def enter(name: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
            running.append((name, _shapes((args, kwargs)), len(trace.layers)))

        def leave(module: nn.Module, args: Any, result: Any) -> None:
            name, inputs, layers_before = running.pop()
            is_leaf = len(trace.layers) == layers_before
            parameters = sum(p.shape.numel() for p in module.parameters(recurse=is_leaf))
            if is_leaf or parameters:
                made = [tensor for _, tensor in trees.result_leaves(result)]
                # A layer that works in place takes no memory of its own.
                size = sum(t.numel() * t.itemsize for t in made if all(t is not a for a in args))
                kind = type(module).__name__
                layer = LayerShapes(name, kind, inputs, _shapes(made), parameters, size)
                trace.layers.append(layer)

        with collector_paused(), state_restored(self.model), hooked(self.model, enter, leave):
            try:
                with torch.no_grad(), mode:
                    result = self.form.call(self.model, tensors)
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


def blanks(shapes: Shapes, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    pairs = zip(shapes, like, strict=True)
    return [torch.empty(tuple(shape), dtype=other.dtype, device="meta") for shape, other in pairs]


def _joined(arguments: Any) -> Any:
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
        if name in ("__get__", "dim", "numel"):  # __get__ reads an attribute, such as .shape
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
        call, shapes = _joined(call), [tuple(tensor.shape) for tensor in tensors]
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


class _Meter:
    """Counts the bytes that are alive, operator by operator."""

    def __init__(self) -> None:
        self.alive: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self.peak = self.guesses = self.operators = 0

    def count(self, tree: Any) -> None:
        held = (t.untyped_storage() for t in trees.tensors(tree) if t.layout == torch.strided)
        self.alive.update({storage: storage.nbytes() for storage in held})
        self.peak = max(self.peak, sum(self.alive.values()))

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = trees.tensors((args, kwargs))
        if operands and not operands[0].is_meta and str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs)  # a weight's stand-in
        self.operators += 1
        if self.operators > _MAX_OPERATORS:  # a loop, whose later rounds take no more memory
            raise RuntimeError("too long a call for the meta device")
        if not operands and "device" in kwargs:  # a mask that it makes for real may be the excess
            size = func(*args, **kwargs | {"device": torch.device("meta")}).nbytes
            self.peak = max(self.peak, sum(self.alive.values()) + size)
            require_memory(size, "A tensor")
        if func.overloadpacket.__name__ in _READS_ONE and operands[0].is_meta:
            self.guesses += 1  # a check such as `if x.max() > 1` must not end the estimate
            return torch.zeros((), dtype=operands[0].dtype).item()
        args, kwargs = _joined((args, kwargs))
        result = func(*args, **kwargs)
        if not func.is_view:
            self.count(result)
        return result


def rehearse(model: nn.Module, form: Arguments, shapes: Shapes) -> tuple[Footprint, bool]:
    """The footprint as far as the call gets without values, and whether it failed for certain."""
    tensors = blanks(shapes, form.values)
    meter = _Meter()
    meter.count(tensors)
    metered = torch_internals.every_operator(meter.run, "Estimating memory")
    with state_restored(model), seeded(), captured():
        try:
            with torch.no_grad(), OnMeta(remember=False), metered:
                result = form.call(model, tensors)
        except Exception as error:
            return Footprint(meter.peak), not (meter.guesses or needs_values(str(error)))
    return Footprint(meter.peak, sum(t.numel() for _, t in trees.result_leaves(result))), False


def footprint_of(model: nn.Module, form: Arguments, shapes: Shapes) -> Footprint:
    if is_everyday(shapes):
        return Footprint()
    found = rehearse(model, form, shapes)[0]
    # A GPU that runs out raises an error, and the kernel lives on.
    return found if device_of(model).type == "cpu" else found._replace(peak=0)


def require_room(model: nn.Module, shapes: Shapes, found: Footprint) -> None:
    require_memory(found.bytes, f"Running {type(model).__name__} on {shapes_text(shapes)}")
