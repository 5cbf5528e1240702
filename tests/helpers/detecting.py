"""Making an untrained Mask R-CNN detect things, and judging its file without the kit."""

import numpy as np
import torch
from torchvision import models, ops
from torchvision.models.detection import backbone_utils, faster_rcnn, mask_rcnn
from toy_models import run_file

from kit.core.datafiles import fit_picture, sample_photo


def slim_mask_rcnn(**options):
    """torchvision's Mask R-CNN with all its stages, on a shallow backbone and narrow heads."""
    body = models.ResNet(models.resnet.BasicBlock, [1] * 4, norm_layer=ops.FrozenBatchNorm2d)
    stages = {f"layer{index + 1}": str(index) for index in range(4)}
    backbone = backbone_utils.BackboneWithFPN(body, stages, [64, 128, 256, 512], 32)
    heads = {
        "box_predictor": faster_rcnn.FastRCNNPredictor(1024, 5),
        "mask_head": mask_rcnn.MaskRCNNHeads(32, (32, 32), 1),
        "mask_predictor": mask_rcnn.MaskRCNNPredictor(32, 32, 5),
    }
    return mask_rcnn.MaskRCNN(backbone, **heads, **options).eval()


def photos(scale=1.0):
    """Three different crops of one photograph, at three sizes."""
    photo = sample_photo()
    crops = [
        (photo, (192, 160)),
        (photo[50:350, 100:], (160, 224)),
        (photo[250:, ::-1], (130, 170)),
    ]
    return [torch.from_numpy(fit_picture(c, (3, *size), "float32")) * scale for c, size in crops]


def normalise_each_layer(model, call):
    """Scale every layer to unit output on real data, so that the picture reaches the heads."""

    def normalise(layer, _, output):
        if layer not in done and output.numel() and output.std() > 0:
            done.add(layer)
            spread = output.std()
            layer.weight /= spread
            if layer.bias is not None:
                layer.bias /= spread
            return output / spread

    done = set()
    kinds = (torch.nn.Conv2d, torch.nn.Linear, torch.nn.ConvTranspose2d)
    skipped = ("bbox_pred", "anchor_deltas")
    layers = [
        m for n, m in model.named_modules() if isinstance(m, kinds) and not n.endswith(skipped)
    ]
    hooks = [layer.register_forward_hook(normalise) for layer in layers]
    with torch.no_grad():
        call()
    for hook in hooks:
        hook.remove()


def assert_same_detections(path, image, wanted):
    """`wanted` lists the model's outputs, boxes first. Returns the number of detections."""
    got, wanted = run_file(path, image), [tensor.detach().numpy() for tensor in wanted]
    assert [array.shape for array in got] == [array.shape for array in wanted]
    keys = [np.column_stack([a for a in side if a.ndim < 3]) for side in (wanted, got)]
    order = np.abs(keys[0][:, None] - keys[1][None]).sum(2).argmin(1)
    assert len(set(order)) == len(order)
    for ours, theirs in zip(wanted, got, strict=True):
        np.testing.assert_allclose(theirs[order], ours, rtol=1e-3, atol=1e-4 * np.abs(ours).max())
    return len(order)


def threshold_between(scores):
    """A score threshold, far from any score, that leaves each photo another number of boxes."""
    pooled = torch.cat(scores).sort(descending=True).values[:60]
    for gap in (pooled[:-1] - pooled[1:]).argsort(descending=True):
        threshold = float(pooled[gap : gap + 2].mean())
        counts = {int((found > threshold).sum()) for found in scores}
        if len(counts) == len(scores) and min(counts) > 1:
            return threshold
    raise AssertionError("the photos are too alike")
