import pytest
import torch
from torch import nn
from toy_models import Wrapped

import kit


@pytest.mark.parametrize("source", ["torchvision:resnet18", "gallery:unet", "gallery:lstm"])
def test_shapes_equal_those_of_a_real_run(source):
    model, real = kit.load_model(source), []
    x = torch.rand(3, 5, 6) if "lstm" in source else torch.rand(2, 3, 40, 72)
    trace = kit.trace_shapes(model, tuple(x.shape))
    for name, layer in model.named_modules():
        if not list(layer.children()):
            layer.register_forward_hook(
                lambda _, __, out, name=name: real.append(
                    (name, (out[0] if isinstance(out, tuple) else out).shape)
                )
            )
    model(x)
    assert trace.ok
    assert trace.on_meta
    assert [(layer.name, layer.outputs[0]) for layer in trace.layers] == real
    assert sum(layer.parameters for layer in trace.layers) == sum(
        p.numel() for p in model.parameters()
    )


def test_a_failing_size_gives_the_line_its_operands_and_the_nearest_sizes():
    trace = kit.trace_shapes(kit.load_model("gallery:unet"), "2x3x50x64")
    assert not trace.ok
    assert trace.layers[0].name == "down1.0"
    assert "torch.cat" in trace.failure.source.code
    assert trace.failure.operands == [(2, 16, 24, 32), (2, 16, 25, 32)]
    assert [other["image"] for other in trace.nearest] == [(2, 3, 48, 64), (2, 3, 52, 64)]
    works = trace.sizes_that_work("height", range(40, 61))
    assert [size for size, ok in works.items() if ok] == [40, 44, 48, 52, 56, 60]
    assert trace.plot("height", range(40, 50)).axes[0].get_xlabel() == "height"


def test_a_fixed_size_far_away():
    trace = kit.trace_shapes(kit.load_model("gallery:digits"), "4x3x224x224")
    assert trace.failure.layer == "conv"
    assert trace.nearest == [{"image": (4, 1, 28, 28)}]


def test_a_model_that_needs_values_gets_them():
    model = Wrapped(lambda m, x: m.fc(x[x[:, 0] >= 0]), fc=nn.Linear(4, 2))
    trace = kit.trace_shapes(model, "5x4")
    assert (trace.outputs, trace.on_meta) == ([(5, 2)], False)
    assert trace.layers[0].activation_bytes == 5 * 2 * 4
    assert model.training
    assert not model.fc._forward_hooks


def test_a_batch_norm_of_another_width_fails():
    trace = kit.trace_shapes(nn.Sequential(nn.BatchNorm2d(4)), torch.rand(1, 3, 8, 8))
    assert trace.failure.layer == "0"
