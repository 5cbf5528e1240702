"""A network's numbers: read from a .weights file, or made up."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from kit.core.errors import KitError
from kit.core.files import system_errors_explained
from kit.models.calling.arguments import Arguments
from kit.models.calling.footprint import footprint_of, require_room
from kit.models.darknet.layers import Convolutional
from kit.parity.trials.data import PHOTO, draw

_CALIBRATION_SIDE = 256


def load_weights(model: nn.Module, path: Path, cfg_name: str) -> None:
    layers = [(n, layer) for n, layer in model.named_modules() if isinstance(layer, Convolutional)]
    tensors = [(name, tensor) for name, layer in layers for tensor in _stored(layer)]
    with system_errors_explained("read", path):
        data = path.read_bytes()
    major, minor = np.frombuffer(data[:8].ljust(8, b"\xff"), "<i4").tolist()
    if not (0 <= major < 1000 and 0 <= minor < 1000):
        raise KitError(f"{path} is no Darknet weights file: it starts with {data[:24]!r}.")
    header = 20 if major * 10 + minor >= 2 else 16  # the count of images seen grew to 64 bits
    ends = header + 4 * np.cumsum([0, *(tensor.numel() for _, tensor in tensors)])
    if len(data) != ends[-1]:
        problem = f"{path.name} has {len(data):,} bytes, and {cfg_name} needs {ends[-1]:,}"
        if len(data) > ends[-1] or not tensors:
            raise KitError(f"{problem}. They are for different networks or numbers of classes.")
        name = tensors[int(np.searchsorted(ends[1:], len(data), "right"))][0]
        raise KitError(
            f"{problem}: it ends in layer {name.rpartition('.')[2]}. It is cut short, holds only "
            "a backbone, or is for another network or number of classes."
        )
    with torch.no_grad():
        for (_, tensor), start in zip(tensors, ends, strict=False):
            numbers = np.frombuffer(data, "<f4", tensor.numel(), start).astype(np.float32)
            tensor.copy_(torch.from_numpy(numbers).view_as(tensor))


def _stored(layer: Convolutional) -> list[Tensor]:
    """In the file's order."""
    norm, first = layer.norm, [layer.conv.bias]
    if isinstance(norm, nn.BatchNorm2d):
        first = [norm.bias, norm.weight, norm.running_mean, norm.running_var]
    return [tensor for tensor in (*first, layer.conv.weight) if tensor is not None]


def calibrate(model: nn.Module, input_size: tuple[int, int, int]) -> None:
    """Fit BatchNorm to photographs, since an untrained detector otherwise ignores its input."""
    channels, *sides = input_size
    if not any(side % 32 for side in sides) and min(sides) > _CALIBRATION_SIDE:
        sides = [_CALIBRATION_SIDE] * 2
    shape = (2, channels, *sides)
    form = Arguments.of(model, [torch.empty(0)], {})
    require_room(model, [shape], footprint_of(model, form, [shape]))
    images = form.tensors[0].holding(np.zeros(shape, np.float32))
    photos = torch.from_numpy(draw(images, shape, PHOTO, np.random.default_rng(0)))
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    with torch.no_grad():
        for norm in norms:
            # Mostly on the straight part of the activation, where rounding errors don't grow.
            norm.weight.fill_(0.5)
            norm.bias.fill_(0.5)
            norm.momentum = 1.0
        model.train()(photos)
        for norm in norms:
            norm.momentum = 0.1
            if norm.running_var is not None:
                norm.running_var += 0.1 * norm.running_var.mean()
    model.eval()
