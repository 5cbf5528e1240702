"""Published architectures with a free batch, height and width, held against PyTorch at other sizes.

    python benchmarks/rewrites.py swin
    python benchmarks/rewrites.py yolov5n PATH_TO_A_CLONE_OF_YOLOV5
    python benchmarks/rewrites.py yolov7-tiny PATH_TO_A_CLONE_OF_YOLOV7

A clone's own requirements must be installed. Weights are random, and calibrated on a photograph.
"""

import importlib
import sys
import tempfile
import time
from pathlib import Path

import onnxruntime
import torch

import kit
from kit.models.calling import trees
from kit.models.untrained import wake

CONFIGS = {"yolov5n": "models/yolov5n.yaml", "yolov7-tiny": "cfg/deploy/yolov7-tiny.yaml"}
FREE = {0: "batch", 2: "height", 3: "width"}


def build(name: str) -> torch.nn.Module:
    if name == "swin":
        timm = importlib.import_module("timm")
        return timm.create_model("swin_tiny_patch4_window7_224", strict_img_size=False).eval()
    sys.path.insert(0, sys.argv[2])
    model = importlib.import_module("models.yolo").Model(f"{sys.argv[2]}/{CONFIGS[name]}").eval()
    wake(model)
    return model


torch.manual_seed(0)
model, example = build(sys.argv[1]), torch.rand(1, 3, 224, 224)
with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
    model(example)  # as after validation, which leaves a detector's grid cached
    start = time.process_time()
    result = kit.export(model, example, Path(folder, "model.onnx"), dynamic=FREE)
    print(result, f"{time.process_time() - start:.0f} s of CPU", sep="\n")
    assert result.ok, result.log[-3000:]
    session = onnxruntime.InferenceSession(result.path)
    for shape in ((3, 3, 160, 288), (2, 3, 352, 256)):
        x = torch.rand(shape)
        got = session.run(None, {result.inputs[0].name: x.numpy()})
        for ours, theirs in zip(got, trees.tensors(model(x)), strict=True):
            error = (torch.from_numpy(ours) - theirs).abs().max() / theirs.abs().max()
            print(f"{shape}: off by {error:.1e} of the largest value")
            assert error < 1e-3
