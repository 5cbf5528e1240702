"""Files from PyTorch's two exporters, with PyTorch as the judge."""

import numpy as np
import onnx
import pytest
import torch
from graphs import run
from torchvision import models
from toy_models import unpad_the_pool

from kit.models.gallery import yolo
from kit.repairs.fix import fix

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def vit():
    return models.VisionTransformer(32, 8, num_layers=2, num_heads=4, hidden_dim=32, mlp_dim=48)


def shufflenet():
    model = models.ShuffleNetV2([2, 2, 1], [8, 16, 32, 64, 64], num_classes=10)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_var.fill_(0.3)  # or the signal fades on the way
    return model


class InPlace(torch.nn.Conv2d):
    """YOLOv5's head as it was first written, then a pool on channels-last memory."""

    def __init__(self):
        super().__init__(3, 6, 1)

    def forward(self, x):
        y = super().forward(x).permute(0, 2, 3, 1).sigmoid()
        y[..., :2] = y[..., :2] * 2 - 0.5
        y[..., 5] = 1
        pooled = torch.nn.functional.adaptive_avg_pool2d(y.contiguous().permute(0, 3, 1, 2), 1)
        return pooled.flatten(1)


def exported(model, shape, path, dynamo=False):
    torch.onnx.export(
        model.eval(),
        (torch.rand(shape),),
        path,
        input_names=["images"],
        dynamo=dynamo,
        verbose=False,
    )
    return path


def assert_like(model, path, shape):
    x = torch.rand(shape)
    with torch.no_grad():
        wanted = model(x).numpy()
    np.testing.assert_allclose(run(path, x.numpy()), wanted, rtol=1e-3, atol=1e-4 * wanted.max())


@pytest.mark.parametrize(("dynamo", "traced"), [(False, 1), (True, 1), (False, 2)])
@pytest.mark.parametrize("build", [vit, shufflenet, InPlace])
def test_a_fixed_batch_becomes_dynamic(tmp_path, build, dynamo, traced):
    model = build().eval()
    with torch.no_grad():
        if build is vit:
            model.heads.head.weight.normal_()
    result = fix(
        exported(model, (traced, 3, 32, 32), tmp_path / "net.onnx", dynamo), batch="dynamic"
    )
    assert result.proof == "stacked", result
    assert 3 in {trial.batch for trial in result.comparison.trials}
    assert result.after.outputs[0].shape[0] == "batch"
    assert_like(model, result.path, (3, 3, 32, 32))


def test_yolov5_switched_to_batch_8(tmp_path):
    model = yolo.YoloV5s()
    path = exported(model, (1, 3, 160, 160), tmp_path / "yolov5s.onnx")
    edited = onnx.load(path)
    edited.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 8
    onnx.save(edited, path)
    result = fix(path)
    assert [error.code for error in result.before.errors] == ["batch-fixed-inside"]
    assert result.proof == "stacked" and result.after.outputs[0].shape == (8, 1575, 85)


def test_yolov3_tiny_with_an_unpadded_pool(tmp_path):
    model = yolo.YoloV3Tiny()
    path = exported(model, (1, 3, 416, 416), tmp_path / "tiny.onnx")
    pool = unpad_the_pool(path)
    result = fix(path, reference=model)
    assert result.before.errors[0].cause == pool.name
    assert result.proof == "reference", result
    assert_like(model, result.path, (1, 3, 416, 416))


def test_yolov7_with_no_stored_shapes(tmp_path):
    path = exported(yolo.YoloV7Tiny(), (1, 3, 160, 160), tmp_path / "yolov7.onnx")
    assert not onnx.load(path).graph.value_info
    result = fix(path)
    graph = onnx.load(result.path).graph
    stored = {value.name: value.type.tensor_type for value in (*graph.value_info, *graph.output)}
    for name in (name for node in graph.node for name in node.output):
        assert stored[name].HasField("shape")
        assert all(dim.HasField("dim_value") for dim in stored[name].shape.dim)
    assert result.proof == "original"
