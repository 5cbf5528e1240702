"""A layer's weights as a file stores them, and which part of a fused layer has changed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from kit.models.calling.borrowing import BATCH_NORMS
from kit.models.calling.torch_runner import to_array

_CONVS = nn.Conv1d | nn.Conv2d | nn.Conv3d
_TRANSPOSED = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d


def is_conv_norm(*layers: Any) -> bool:
    kinds = _CONVS | _TRANSPOSED, BATCH_NORMS
    is_pair = len(layers) == 2 and all(map(isinstance, layers, kinds))
    return is_pair and layers[1].track_running_stats


def weights_as_exported(model: nn.Module, members: Sequence[str]) -> list[np.ndarray]:
    layers: list[Any] = [model.get_submodule(member) for member in members]
    if is_conv_norm(*layers):
        conv, norm = layers
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        fused = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics, conv.transposed)
        return [to_array(weight) for weight in fused]
    weights = (weight for layer in layers for weight in layer.state_dict().values())
    return [to_array(weight) for weight in weights if weight.is_floating_point()]


def norm_has_changed(
    model: nn.Module, members: Sequence[str], stored: Sequence[np.ndarray]
) -> bool:
    """BatchNorm can only scale and shift whole channels. Any other difference is the Conv's."""
    layers: list[Any] = [model.get_submodule(member) for member in members]
    if not is_conv_norm(*layers) or layers[0].transposed:
        return False
    weight, bias = weights_as_exported(model, members)
    theirs = next((array for array in stored if array.shape == weight.shape), None)
    if theirs is None:
        return False
    ours, theirs = weight.reshape(len(weight), -1), theirs.reshape(len(weight), -1)
    scales = (ours * theirs).sum(1) / np.maximum((ours * ours).sum(1), 1e-30)
    if np.abs(ours * scales[:, None] - theirs).max() > 1e-5 * np.abs(theirs).max():
        return False
    their_bias = next((array for array in stored if array.shape == bias.shape), 0 * bias)
    shifted = not np.allclose(bias, their_bias, rtol=1e-4, atol=1e-6)
    return bool(np.ptp(scales) > 1e-4 or (shifted and layers[0].bias is None))
