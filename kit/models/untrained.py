"""Making an untrained network respond to its input.

Many start with a layer of zeros, or fade to a constant in eval mode. Comparing such a network with
its export shows nothing.
"""

from contextlib import suppress

import numpy as np
import torch
from torch import nn

from kit.core.errors import KitError
from kit.models.calling.borrowing import BATCH_NORMS
from kit.models.probing.example import runner_for
from kit.parity.trials.data import PHOTO, draw_all


def wake(model: nn.Module) -> None:
    with torch.no_grad():
        for module in model.modules():
            weight = getattr(module, "weight", None)
            if isinstance(weight, nn.Parameter) and weight.is_floating_point() and not weight.any():
                weight.normal_(std=0.02) if weight.ndim > 1 else weight.fill_(0.2)
    if any(isinstance(module, BATCH_NORMS) for module in model.modules()):
        with suppress(KitError):
            _calibrate_if_faded(model)


def _calibrate_if_faded(model: nn.Module) -> None:
    runner, rng = runner_for(model, None), np.random.default_rng(0)
    signature = runner.signature.freed({0: "n"} if len(s) > 3 else {} for s in runner.inputs.shapes)
    first, second = (runner.run(draw_all(signature, {"n": 1}, PHOTO, rng))[0] for _ in range(2))
    if first.shape != second.shape or (
        first.size and np.std(first - second) > 0.003 * np.std(first) > 1e-7
    ):
        return
    layers = {layer: layer.momentum for layer in model.modules() if isinstance(layer, BATCH_NORMS)}
    try:
        for layer in layers:
            layer.momentum, layer.training = 1.0, True
        runner.run(draw_all(signature, {"n": 4}, PHOTO, rng))
    finally:
        for layer, momentum in layers.items():
            layer.momentum, layer.training = momentum, False
            if layer.running_var is not None:
                # A channel that happened to be still would multiply rounding errors a thousandfold.
                layer.running_var += 0.3 * layer.running_var.mean()
