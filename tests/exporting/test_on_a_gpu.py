"""Models that live on an NVIDIA GPU. These skip without one."""

import copy

import numpy as np
import onnxruntime as ort
import pytest
import torch
from torch import nn

import kit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
MODELS = ["cnn", "mlp", "unet", "text", "lstm", "yolov3-tiny", "yolov5s"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("exporter", [None, "torchscript"])
@pytest.mark.parametrize("name", [*(f"gallery:{name}" for name in MODELS), "torchvision:resnet18"])
def test_it_exports_and_stays_there(name, exporter, path):
    on_cpu = kit.load_model(name)
    model = copy.deepcopy(on_cpu).cuda()
    state = torch.cuda.get_rng_state()
    result = kit.export(model, path=path, exporter=exporter)
    assert result.ok, result
    assert all(weight.is_cuda for weight in model.parameters())
    assert torch.equal(state, torch.cuda.get_rng_state())
    assert kit.compare(on_cpu, path).ok


@pytest.mark.parametrize("newer_switch", [False, True])
def test_tf32_is_off_meanwhile_and_on_again_afterwards(newer_switch, path, monkeypatch):
    layers = [nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(64 * 36, 512), nn.Linear(512, 512)]
    model, matmul = nn.Sequential(*layers).cuda(), torch.backends.cuda.matmul
    if newer_switch:
        monkeypatch.setattr(matmul, "fp32_precision", "tf32")
    else:
        monkeypatch.setattr(matmul, "allow_tf32", True)
    result = kit.export(model, torch.rand(8, 64, 8, 8).cuda(), path)
    assert result.ok, result
    assert matmul.fp32_precision == "tf32"


def test_data_parallel_in_half_precision(path):
    model = nn.DataParallel(kit.load_model("gallery:cnn").cuda().half())
    result = kit.export(model, "1x3x32x32", path)
    assert result.ok, result
    x = torch.rand(3, 3, 32, 32).half()
    session = ort.InferenceSession(path)
    got = session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]
    np.testing.assert_allclose(got, model(x.cuda()).detach().cpu(), atol=5e-3)


def test_inputs_shapes_layers_and_times(path):
    model = kit.load_model("gallery:unet").cuda()
    inputs = kit.infer_inputs(model)
    assert model(*inputs.args, **inputs.kwargs).is_cuda
    assert kit.trace_shapes(model, "1x3x64x64").ok
    assert kit.trace_shapes(model, "1x3x50x64").status == "failed"
    assert kit.export(model, torch.rand(1, 3, 64, 64), path).ok
    assert kit.time_it(model, path).ok
    model.head.bias.data += 0.1
    assert kit.compare(model, path, layers=True).first_divergence == "head"
